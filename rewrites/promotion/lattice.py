"""PyTorch's `result_type`, for any file format."""

from collections.abc import Iterable
from enum import IntEnum
from functools import reduce

from graphopt.graph.dtypes import COMPLEX, FLOATS, HALVES, SIGNED, UNSIGNED, DType
from graphopt.graph.ir import Value

#: What integers become in a function of real numbers, and what a Python float counts as.
DEFAULT_FLOAT = DType.FLOAT32


class Priority(IntEnum):
    """Within one kind of type, an operand decides only if none has a higher priority."""

    PYTHON_SCALAR = 0
    ZERO_DIM = 1
    DIMENSIONED = 2


class NoCommonTypeError(Exception):
    def __init__(self, a: DType, b: DType) -> None:
        super().__init__(f"{a} and {b} have no common type")


_NARROW_FLOATS = frozenset(t for t in DType if t.name.startswith("FLOAT")) - FLOATS
_KINDS = (
    {DType.BOOL: 0}
    | dict.fromkeys((t for t in DType if "INT" in t.name), 1)
    | dict.fromkeys(FLOATS | _NARROW_FLOATS, 2)
    | dict.fromkeys(COMPLEX, 3)
)
_PROMOTABLE = FLOATS | COMPLEX | SIGNED | {DType.BOOL, DType.UINT8}
_OF_PYTHON_SCALAR = (DType.BOOL, DType.INT64, DEFAULT_FLOAT, DType.COMPLEX64)


def promote_types(a: DType, b: DType) -> DType:
    """The type of two operands of the same priority."""
    if a is b:
        return a
    pair = {a, b}
    if not pair <= _PROMOTABLE:
        # uint16, uint32 and uint64 yield to a float, and mix with nothing else.
        if pair & UNSIGNED and pair & FLOATS:
            return a if a in FLOATS else b
        raise NoCommonTypeError(a, b)
    if pair == HALVES:
        return DType.FLOAT32
    if pair == {DType.UINT8, DType.INT8}:
        return DType.INT16
    if pair == {DType.FLOAT64, DType.COMPLEX64}:
        return DType.COMPLEX128
    return max(a, b, key=lambda t: (_KINDS[t], t.bits))


def result_type(operands: Iterable[tuple[DType, Priority]]) -> DType:
    """The type that PyTorch computes in. A Python scalar is given as any type of its kind."""
    groups: dict[Priority, list[DType]] = {}
    for dtype, priority in operands:
        counted = _OF_PYTHON_SCALAR[_KINDS[dtype]] if priority is Priority.PYTHON_SCALAR else dtype
        groups.setdefault(priority, []).append(counted)
    rising = [reduce(promote_types, groups[priority]) for priority in sorted(groups)]
    return reduce(lambda lower, higher: _outranked(higher, lower), rising)


def tensors_type(values: Iterable[Value]) -> DType:
    """A value of unknown rank counts as having dimensions, and one of unknown type does not count."""
    ranked = [
        (v.dtype, Priority.ZERO_DIM if v.shape == () else Priority.DIMENSIONED) for v in values if v.dtype
    ]
    return result_type(ranked) if ranked else DType.UNKNOWN


def _outranked(higher: DType, lower: DType) -> DType:
    """An operand of lower priority counts only if it is of a higher kind."""
    if higher is lower:
        return higher
    if higher not in _KINDS or lower not in _KINDS:
        raise NoCommonTypeError(higher, lower)
    if _KINDS[lower] <= _KINDS[higher]:
        return higher
    if lower in COMPLEX:
        # A float keeps its precision. ONNX has no complex32, so a half gets complex64.
        if higher in FLOATS:
            return DType.COMPLEX128 if higher is DType.FLOAT64 else DType.COMPLEX64
        return lower
    return promote_types(higher, lower)
