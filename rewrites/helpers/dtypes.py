"""Helpers for element types, and for the values that a type or a constant holds."""

import math

import numpy as np

from graphopt.formats.dtypes import FLOATS, HALVES, INTEGERS, LARGEST, PRECISION, SIGNED, DType
from graphopt.formats.tensor import Tensor


def dtype(x: DType) -> DType:
    """The element type of `x`."""
    return x


def is_float(x: DType) -> bool:
    """Whether a value or type is float16, bfloat16, float32 or float64."""
    return x in FLOATS


def is_half(x: DType) -> bool:
    """Whether a value or type is float16 or bfloat16."""
    return x in HALVES


def is_integer(x: DType) -> bool:
    """Whether a value or type is an integer of 8 to 64 bits."""
    return x in INTEGERS


def largest(x: DType) -> float:
    """The largest finite value of a type."""
    return LARGEST[x] if x in FLOATS else int(np.iinfo(x.numpy).max)


def lossless(source: DType, target: DType) -> bool:
    """Whether `target` holds every value of `source`."""
    if source is target or (source is DType.BOOL and target in FLOATS | INTEGERS):
        return True
    if source in FLOATS and target in FLOATS:
        return PRECISION[source] <= PRECISION[target] and LARGEST[source] <= LARGEST[target]
    if source not in INTEGERS:
        return False
    digits = source.bits - (source in SIGNED)
    if target in FLOATS:
        return digits <= PRECISION[target]
    return (
        target in INTEGERS
        and digits <= target.bits - (target in SIGNED)
        and (source in SIGNED) <= (target in SIGNED)
    )


def finite(x: Tensor) -> bool:
    """Whether a constant holds no NaN and no infinity."""
    return x.dtype in INTEGERS or (x.dtype in FLOATS and bool(np.isfinite(x.array()).all()))


def nonzero(x: Tensor) -> bool:
    """Whether a constant holds no zero."""
    return bool(x.array().all())


def positive(x: Tensor) -> bool:
    """Whether every element of a constant is above zero."""
    return bool((x.array() > 0).all())


def power_of_two(x: float) -> bool:
    """Whether a number is a power of two whose reciprocal every float type holds, or the negative of one."""
    return math.frexp(abs(x))[0] == 0.5 and 2**-14 <= abs(x) <= 2**14
