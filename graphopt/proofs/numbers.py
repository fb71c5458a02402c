"""Other values for a constant: near misses of the one it has, and those that rules forget."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np

from graphopt.graph.dtypes import FLOATS, LARGEST, Array, DType
from graphopt.proofs import samples
from graphopt.proofs.operands import END

_SMALL = (0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, 0.1, -0.3, 1.5, 7.0, 100.0, -100.0)


def other_float(
    now: float, numbers: Sequence[float], rng: Random, finite: bool, dtype: DType = DType.FLOAT32
) -> float:
    roll, most = rng.random(), LARGEST[dtype]
    if roll < 0.25 and numbers:
        return rng.choice(numbers) * rng.choice((1, 1, 1, -1, 0.5, 2, 0.999, 1.001)) + rng.choice(
            (0, 0, 0, 1, -1)
        )
    if roll < 0.4 and math.isfinite(now):
        return now * rng.choice((-1, -1, 2, 0.5, 1e-3))
    if roll < 0.55 and not finite:
        return rng.choice((math.nan, math.inf, -math.inf))
    if roll < 0.7:
        return rng.choice((1, -1)) * float(rng.choice((most, most**0.6, most**-0.6, 1 / most, 1e-6, 1e4)))
    return rng.choice(_SMALL)


def other_array(now: Array, numbers: Sequence[float], rng: Random, finite: bool = False) -> Array:
    """Data of the same type and shape, with one element changed or all."""
    dtype, generator = DType.of(now), np.random.default_rng(rng.getrandbits(32))
    if dtype in FLOATS:
        if now.size > 1 and rng.random() < 0.3:
            return rng.choice((samples.ordinary, samples.ties))(dtype, now.shape, generator)
        number = other_float(float(now.flat[0]) if now.size else 1.0, numbers, rng, finite, dtype)
        other = np.full(now.shape, np.clip(number, -LARGEST[dtype], LARGEST[dtype]) if finite else number)
    elif rng.random() < 0.3:
        other = samples.around(numbers, dtype, now.shape, generator)
    else:
        other = rng.choice((samples.ties, samples.extremes, samples.any_size))(dtype, now.shape, generator)
    result = now.copy()
    place = rng.randrange(now.size) if now.size and rng.random() < 0.4 else slice(None)
    result.flat[place] = other.astype(now.dtype).flat[place]
    return result


def other_indices(now: Array, sizes: Sequence[int], unbounded: bool, rng: Random) -> Array:
    """Axes, indices, bounds or sizes for an operand whose rank and lengths are `sizes`.

    With `unbounded`, the operator clamps them, so that they may be huge.
    """
    flat = now.ravel().tolist()
    roll = rng.random()
    if roll < 0.2 and len(flat) > 1:
        flat = rng.choice(
            (flat[::-1], rng.sample(flat, len(flat)), [*flat[1:], flat[0]], [flat[0], *flat[:-1]])
        )
    elif roll < 0.35 and now.ndim == 1:
        place = rng.randint(0, len(flat))
        flat[place : place + 1] = rng.choice(([], [rng.choice((0, 1, 1, 2, -1)), *flat[place : place + 1]]))
        return np.array(flat, now.dtype)
    elif flat:
        place, size = rng.randrange(len(flat)), rng.choice(sizes)
        old = flat[place]
        choices = [old + 1, old - 1, -old, 0, 1, -1, 2, -2, old - size, old + size, size, size - 1, -size]
        limit = min(END, int(np.iinfo(now.dtype).max))
        choices += [limit, -limit, -size - 1, size + 1, 1000] if unbounded else []
        flat[place] = min(max(rng.choice(choices), -limit), limit)
    return np.array(flat).astype(now.dtype).reshape(now.shape)
