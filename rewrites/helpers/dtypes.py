"""Helpers for element types, and for the values that a type or a constant holds."""

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, LARGEST, PRECISION, SIGNED, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import require
from graphopt.graph.tensor import LARGE, Tensor
from graphopt.rewrites.draft import Draft, all_finite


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
    require(x in FLOATS | INTEGERS)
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
    return all_finite(x)


def lowest(x: DType) -> float:
    """The lowest finite value of a type."""
    require(x in FLOATS | INTEGERS)
    return -LARGEST[x] if x in FLOATS else int(np.iinfo(x.numpy).min)


def ordinary(x: Tensor) -> bool:
    """Whether every element of a float constant is finite, and too large to have lost digits."""
    smallest = 2.0**-14 if x.dtype is DType.FLOAT16 else 2.0**-126
    return x.dtype in FLOATS and finite(x) and bool((np.abs(x.array()) >= smallest).all())


def like(draft: Draft, x: DType, number: float) -> Value:
    """A number as a constant of the type of `x`."""
    return draft.constant(number, x)


def filler(draft: Draft, value: Tensor | None) -> Value:
    """The `value` attribute of a ConstantOfShape, as a constant."""
    return draft.constant(value or Tensor.of([0], DType.FLOAT32))


def widened(draft: Draft, x: Value) -> Value:
    """`x` as float32 if it is a half, so that constants are combined before they are rounded."""
    return draft.add("Cast", x, to=DType.FLOAT32) if x.dtype in HALVES else x


def cast_like(draft: Draft, x: Value, to: DType) -> Value:
    """`x` in the type of another value, with no Cast if it has that already."""
    return x if x.dtype is to else draft.add("Cast", x, to=to)


def cast_late(draft: Draft, x: Value, to: DType) -> Value:
    """`x` in another type.

    A weight that would grow is cast when the model runs, and stays as narrow in the file.
    """
    if x.const is not None and x.const.nbytes >= LARGE and to.bits > x.dtype.bits:
        return draft.add_node("Cast", [x], {"to": to}).output
    return draft.add("Cast", x, to=to)


def bits(x: DType) -> int:
    """How many bits an element takes."""
    return x.bits
