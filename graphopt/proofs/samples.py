"""The values on which the two sides of a rule are compared."""

import numpy as np

from graphopt.graph.dtypes import FLOATS, LARGEST, PRECISION, Array, DType

Generator = np.random.Generator


def ordinary(dtype: DType, shape: tuple[int, ...], rng: Generator) -> Array:
    """Values of both signs and of moderate size, none of them zero."""
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in FLOATS:
        return np.asarray(rng.uniform(0.1, 3, shape) * rng.choice((-1, 1), shape)).astype(dtype.numpy)
    return np.asarray(rng.integers(1, 10, shape) * rng.choice((-1, 1), shape)).astype(dtype.numpy)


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


def every_float16() -> Array:
    return np.arange(2**16, dtype=np.uint16).view(np.float16)
