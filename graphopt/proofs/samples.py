"""The values on which the two sides of a rule are compared."""

from collections.abc import Sequence

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, PRECISION, SIGNED, Array, DType

Generator = np.random.Generator


def ordinary(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Values of both signs and of moderate size, none of them zero."""
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    sizes = rng.uniform(0.1, 3, shape) if dtype in FLOATS else rng.integers(1, 10, shape)
    return np.asarray(sizes * (2 * rng.integers(2, size=shape) - 1)).astype(dtype.numpy)


def positive(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    return np.asarray(np.abs(ordinary(dtype, shape, rng)))


def non_finite(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Ordinary values with one or two NaN or infinities among them."""
    values = ordinary(dtype, shape, rng)
    if dtype in FLOATS and values.size and rng.random() < 0.7:
        count = max(values.size // 16, 1)
        values.flat[rng.integers(values.size, size=count)] = rng.choice((np.nan, np.inf, -np.inf), count)
    return values


def edges(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Zeros, ones, the extremes and what is not a number, mixed with ordinary values."""
    values = ordinary(dtype, shape, rng)
    if dtype in FLOATS:
        smallest = 2.0 ** (2 - np.frexp(LARGEST[dtype])[1])
        subnormal = smallest * 2.0 ** (1 - PRECISION[dtype])
        special = [0, 1, 0.5, 6, 100, LARGEST[dtype], smallest, subnormal, np.inf]
        pool = np.array([*special, *(-np.array(special)), np.nan]).astype(dtype.numpy)
    elif dtype is DType.BOOL:
        return values
    else:
        limits = np.iinfo(dtype.numpy)
        # The lowest value is left out: divided by -1, it stops the process on x86.
        pool = np.array([0, 1, limits.max, limits.max // 2 + 1, limits.min + 1], dtype.numpy)
    return np.asarray(np.where(rng.random(shape) < 0.7, rng.choice(pool, shape), values))


def extremes(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Like `edges`, with the lowest integer and -1 too."""
    values = edges(dtype, shape, rng)
    if dtype not in INTEGERS:
        return values
    pool = np.array([np.iinfo(dtype.numpy).min, -1 if dtype in SIGNED else 2], dtype.numpy)
    return np.asarray(np.where(rng.random(shape) < 0.3, rng.choice(pool, shape), values))


def ties(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """A few small numbers, so that many are zero, equal, or halfway between two whole ones."""
    if dtype not in FLOATS:
        return np.asarray(rng.integers(-2 * (dtype in SIGNED), 3, shape)).astype(dtype.numpy)
    pool = np.array([0.0, -0.0, 1, -1, 0.0, 2, -2, 0.5, -0.5, 1.5, 2.5, -2.5])
    return np.asarray(pool[rng.integers(rng.choice((5, len(pool))), size=shape)]).astype(dtype.numpy)


def any_size(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Values of every magnitude that the type holds, with all their digits in use."""
    if dtype in INTEGERS:
        bits = np.asarray(rng.integers(-(2**63), 2**63, shape)) >> (
            64 - rng.integers(1, dtype.bits + 1, shape)
        )
        return np.asarray(bits).astype(dtype.numpy)
    if dtype not in FLOATS:
        return ordinary(dtype, shape, rng)
    top = np.frexp(LARGEST[dtype])[1] - 1
    reach = np.where(rng.random(shape) < 0.5, top, min(top, PRECISION[dtype] + 2))
    sizes = 2.0 ** (reach * rng.uniform(-1, 1, shape))
    return np.asarray(np.copysign(sizes, rng.random(shape) - 0.5)).astype(dtype.numpy)


def scaled(factor: float, dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Ordinary values, the floats among them times a factor as far as their type allows."""
    if dtype not in FLOATS:
        return ordinary(dtype, shape, rng)
    factor = min(max(factor, 4 / LARGEST[dtype]), LARGEST[dtype] / 4)
    return np.asarray(ordinary(DType.FLOAT64, shape, rng) * factor).astype(dtype.numpy)


def around(numbers: Sequence[float], dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """The numbers themselves, their neighbours, and values of their order of magnitude."""
    if dtype not in FLOATS | INTEGERS or not numbers:
        return ties(dtype, shape, rng)
    centres = np.array(numbers, np.float64)[rng.integers(len(numbers), size=shape)]
    if dtype in INTEGERS:
        near = np.clip(centres, -(2.0**62), 2.0**62).astype(np.int64) + rng.integers(-1, 2, shape)
        return np.asarray(near).astype(dtype.numpy)
    step = 2.0 ** (1 - PRECISION[dtype])
    factors = np.array([1, 1, 1, -1, 1 + step, 1 - step, 1.01, 0.99, 0.5, 2, -2, 10])
    values = centres * factors[rng.integers(len(factors), size=shape)]
    values = values + (rng.random(shape) < 0.2) * rng.uniform(-1, 1, shape)
    return np.asarray(np.clip(values, -LARGEST[dtype], LARGEST[dtype])).astype(dtype.numpy)


def every_float16() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16)
