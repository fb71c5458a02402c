"""What an ill-typed node means, as docs/numerics.md states it.

Nothing here reads a rule, a helper, the lattice or an operator's kind of promotion.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.ir import Value
from graphopt.graph.meanings.elements import Element, apply, cast, choose, equals, variable
from graphopt.parity.reference.promoted import NORMS, SUMS, is_real, result_type

_BOOL, _F32 = DType.BOOL, DType.FLOAT32
_LOGIC: dict[str, Callable[..., Element]] = {
    "And": lambda a, b: a & b,
    "Not": lambda a: ~a,
    "Or": lambda a, b: a | b,
    "Xor": lambda a, b: ~equals(a, b),
}
#: What these operators compute on 0 and 1. A bool has one bit, so BitwiseNot turns only that one.
_ARITHMETIC: dict[str, Callable[..., Element]] = {
    "Add": lambda a, b: a + b,
    "BitwiseAnd": lambda a, b: apply("BitwiseAnd", a, b),
    "BitwiseNot": lambda a: apply("BitwiseXor", a, 1),
    "BitwiseOr": lambda a, b: apply("BitwiseOr", a, b),
    "BitwiseXor": lambda a, b: apply("BitwiseXor", a, b),
    "Max": lambda a, b: choose(a < b, b, a),
    "Min": lambda a, b: choose(a < b, a, b),
    "Mul": lambda a, b: a * b,
}
_SCALING = ("Div", "Mul")


class Kind(Enum):
    DEFAULT = auto()
    INT_TO_FLOAT = auto()
    ACCUMULATING = auto()
    LOGICAL = auto()
    FIRST = auto()
    NORMALIZING = auto()
    ROUNDING = auto()


@dataclass(frozen=True, slots=True)
class Computation:
    """One operator between casts."""

    op: str
    #: An element of each operand, as it reaches the operator.
    operands: tuple[Element, ...]
    #: The type that the result is cast to, or UNKNOWN if it is left as it is.
    result: DType = DType.UNKNOWN

    def spelled(self) -> "Computation":
        """The form in which two are compared.

        Runtimes compute a product or a quotient of halves in float32, and round it once. A normalization
        gives its operands' type, so a cast to that does nothing.
        """
        half = next((t for t in HALVES if all(x.type is t for x in self.operands)), None)
        if self.op.startswith(NORMS) and self.result is half:
            return replace(self, result=DType.UNKNOWN)
        if half is None or self.op not in _SCALING or self.result:
            return self
        return replace(self, operands=tuple(cast(x, _F32) for x in self.operands), result=half)

    def formula(self) -> Element | None:
        """The result's element. None where the operator is known only by its name."""
        if self.op == "Identity" and len(self.operands) == 1:
            found = self.operands[0]
        elif any(x.type is not _BOOL for x in self.operands) or not _has_formula(self.op, len(self.operands)):
            return None
        elif self.op in _LOGIC:
            found = _LOGIC[self.op](*self.operands)
        else:
            found = cast(_ARITHMETIC[self.op](*(cast(x, DType.INT32) for x in self.operands)), _BOOL)
        return cast(found, self.result or found.type)


def _has_formula(op: str, count: int) -> bool:
    return (op in _LOGIC or op in _ARITHMETIC) and count == (1 if op.endswith("Not") else 2)


@cache
def kind_of(op: str) -> Kind:
    tests = {
        Kind.LOGICAL: op in _LOGIC,
        Kind.FIRST: op == "Pad",
        Kind.ROUNDING: op in ("Ceil", "Floor", "Round"),
        Kind.NORMALIZING: op.startswith(NORMS),
        Kind.INT_TO_FLOAT: is_real(op) and op not in ("IsInf", "IsNaN"),
        Kind.ACCUMULATING: op.startswith(SUMS),
    }
    return next((kind for kind, fits in tests.items() if fits), Kind.DEFAULT)


def likeness(op: str, count: int) -> Kind | str:
    """All that this module reads of an operator with so many operands."""
    return op if op in _SCALING or _has_formula(op, count) else kind_of(op)


def element(value: Value) -> Element:
    return variable(value.name, value.dtype)


def meaning(op: str, values: Sequence[Value], declared: DType) -> Computation | None:
    """None if the operands have no common type. `declared` is the type that the file gives the result."""
    kind, first = kind_of(op), values[0].dtype
    dtype = _BOOL if kind is Kind.LOGICAL else first if kind is Kind.FIRST else result_type(values)
    if not dtype:
        return None
    if dtype not in FLOATS:
        if kind is Kind.ROUNDING:
            op = "Identity"
        elif kind is Kind.ACCUMULATING:
            dtype = DType.INT64
        elif kind in (Kind.INT_TO_FLOAT, Kind.NORMALIZING) and not (op == "Div" and declared in INTEGERS):
            dtype = _F32
    if op in _SCALING and dtype in HALVES:
        narrow = [element(v) if v.shape == () else cast(element(v), dtype) for v in values]
        return Computation(op, tuple(cast(x, _F32) for x in narrow), dtype)
    is_mixed = kind is Kind.NORMALIZING and first in HALVES and {v.dtype for v in values[1:]} == {_F32}
    result = first if is_mixed and dtype is _F32 else DType.UNKNOWN
    return Computation(op, tuple(cast(element(v), dtype) for v in values), result)
