"""Floats as IEEE 754 has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import z3

from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, PRECISION, DType
from graphopt.graph.meanings.elements import Element
from graphopt.proofs.solver.theory import Theory, bits_of, is_signed, is_whole, type_of

_NEAREST = z3.RNE()
_SORTS = {dtype: z3.FPSort(dtype.bits - PRECISION[dtype], PRECISION[dtype]) for dtype in FLOATS}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "Abs": z3.fpAbs,
    "Neg": z3.fpNeg,
    "Add": lambda a, b: z3.fpAdd(_NEAREST, a, b),
    "Mul": lambda a, b: z3.fpMul(_NEAREST, a, b),
    "Div": lambda a, b: z3.fpDiv(_NEAREST, a, b),
    "Sqrt": lambda a: z3.fpSqrt(_NEAREST, a),
    "Ceil": lambda a: z3.fpRoundToIntegral(z3.RTP(), a),
    "Floor": lambda a: z3.fpRoundToIntegral(z3.RTN(), a),
    "Round": lambda a: z3.fpRoundToIntegral(_NEAREST, a),
    "Equal": z3.fpEQ,
    "Less": z3.fpLT,
    "LessOrEqual": z3.fpLEQ,
    "IsNaN": z3.fpIsNaN,
    "IsFinite": lambda a: z3.Not(z3.Or(z3.fpIsNaN(a), z3.fpIsInf(a))),
    "Unsigned": lambda a, drops: z3.If(z3.And(drops, z3.fpIsZero(a)), z3.fpPlusZero(a.sort()), a),
}
#: The operations that take z3 long, since it spells them out bit by bit.
COSTLY = frozenset({"Add", "Div", "Mul", "Sqrt"})


def float_number(text: str, dtype: DType) -> float:
    named = {"top": np.inf, "bottom": -np.inf, "largest": LARGEST[dtype], "lowest": -LARGEST[dtype]}
    return named[text] if text in named else float(text)


class Ieee(Theory):
    """With `is_rough`, sums, products and quotients are known only where they need no rounding."""

    def __init__(self, is_rough: bool) -> None:
        super().__init__()
        self.is_rough = is_rough

    def variable(self, name: str, dtype: DType) -> Any:
        return z3.FP(name, _SORTS[dtype]) if dtype in FLOATS else super().variable(name, dtype)

    def float_operation(self, element: Element, args: list[Any]) -> Any:
        op, dtype = element.op, type_of(element)
        if op == "Constant":
            return _constant(float_number(element.label, dtype), dtype)
        if op == "Cast":
            return self._cast(element, args[0])
        if op == "Pow":
            return z3.If(args[1] == 1, args[0], self.unknown(element, args))
        if op == "Function" and element.label == element.kernel == "Exp":
            found = self.unknown(element, args)
            self.facts.append(z3.If(z3.fpIsNaN(args[0]), z3.fpIsNaN(found), z3.fpIsPositive(found)))
            return found
        if element.kernel or op not in _OPERATIONS:
            return None
        if self.is_rough and op in COSTLY:
            return None if op == "Sqrt" else (self._sum if op == "Add" else self._scaled)(element, *args)
        return _OPERATIONS[op](*args)

    def _sum(self, element: Element, a: Any, b: Any) -> Any:
        is_ordered, nan, zero = z3.fpLEQ(a, b), z3.fpNaN(a.sort()), z3.fpPlusZero(a.sort())
        rounded = self.unknown(element, [z3.If(is_ordered, a, b), z3.If(is_ordered, b, a)])
        self.facts.append(z3.Not(z3.fpIsNaN(rounded)))
        return _first(
            (z3.Or(z3.fpIsNaN(a), z3.fpIsNaN(b)), nan),
            (a == z3.fpNeg(b), z3.If(z3.fpIsInf(a), nan, zero)),
            (z3.Or(z3.fpIsInf(a), z3.fpIsZero(b)), a),
            (z3.Or(z3.fpIsInf(b), z3.fpIsZero(a)), b),
            (True, rounded),
        )

    def _scaled(self, element: Element, a: Any, b: Any) -> Any:
        """A product or a quotient, whose size does not depend on the signs."""
        x, y, sort, divides = z3.fpAbs(a), z3.fpAbs(b), a.sort(), element.op == "Div"
        grows, shrinks = (z3.fpIsZero(y), z3.fpIsInf(y)) if divides else (z3.fpIsInf(y), z3.fpIsZero(y))
        is_inf, is_zero = z3.Or(z3.fpIsInf(x), grows), z3.Or(z3.fpIsZero(x), shrinks)
        is_ordered = z3.Or(divides, z3.fpLEQ(x, y))
        rounded = self.unknown(element, [z3.If(is_ordered, x, y), z3.If(is_ordered, y, x)])
        self.facts.append(z3.fpIsPositive(rounded))
        size = _first(
            (z3.Or(z3.fpIsNaN(a), z3.fpIsNaN(b), z3.And(is_inf, is_zero)), z3.fpNaN(sort)),
            (is_inf, z3.fpPlusInfinity(sort)),
            (is_zero, z3.fpPlusZero(sort)),
            (y == 1, x),
            (z3.And(not divides, x == 1), y),
            (True, rounded),
        )
        return z3.If(z3.fpIsNegative(a) == z3.fpIsNegative(b), size, z3.fpNeg(size))

    def _cast(self, element: Element, x: Any) -> Any:
        source, target = type_of(element.args[0]), type_of(element)
        if source is DType.BOOL:
            return z3.If(x, _constant(1, target), _constant(0, target))
        if target is DType.BOOL:
            return z3.Not(z3.fpIsZero(x))
        if is_whole(target):
            return self._truncated(element, x, target)
        if target not in FLOATS or not (source in FLOATS or is_whole(source)):
            return None
        # Runtimes reach a half through float32, which can round twice.
        first = _SORTS[DType.FLOAT32 if target in HALVES else target]
        convert = (
            z3.fpFPToFP if source in FLOATS else z3.fpSignedToFP if is_signed(source) else z3.fpUnsignedToFP
        )
        x = x if x.sort() == first else convert(_NEAREST, x, first)
        return z3.fpFPToFP(_NEAREST, x, _SORTS[target]) if target in HALVES else x

    def _truncated(self, element: Element, x: Any, target: DType) -> Any:
        """Out of the integer's range the result is not defined."""
        bits, signed = bits_of(target), is_signed(target)
        wide = x if x.sort() == _SORTS[DType.FLOAT64] else z3.fpFPToFP(_NEAREST, x, _SORTS[DType.FLOAT64])
        low, high = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1)) if signed else (0.0, 2.0**bits)
        fits = z3.And(
            z3.Or(wide > _constant(low - 1, DType.FLOAT64), wide == _constant(low, DType.FLOAT64)),
            wide < _constant(high, DType.FLOAT64),
        )
        whole = (z3.fpToSBV if signed else z3.fpToUBV)(z3.RTZ(), x, z3.BitVecSort(bits))
        return z3.If(fits, whole, self.unknown(element, [x]))

    def value(self, model: Any, element: Element) -> Any:
        if (dtype := type_of(element)) not in FLOATS:
            return super().value(model, element)
        if (found := model.eval(self(element), model_completion=True)).isNaN():
            return np.nan
        bits = z3.simplify(z3.fpToIEEEBV(found)).as_long()
        return float(np.array(bits, f"u{dtype.bits // 8}").view(dtype.numpy))


def _constant(number: float, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        bits = np.array(number, np.float64).astype(dtype.numpy).view(f"u{dtype.bits // 8}")
    return z3.simplify(z3.fpBVToFP(z3.BitVecVal(int(bits), dtype.bits), _SORTS[dtype]))


def _first(*cases: tuple[Any, Any]) -> Any:
    """The result of the first case whose condition holds."""
    found = cases[-1][1]
    for condition, result in reversed(cases[:-1]):
        found = z3.If(condition, result, found)
    return found
