"""Floats as real numbers that never round, with NaN and the two infinities. A zero has no known sign."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import z3

from graphopt.graph.dtypes import FLOATS, LARGEST, DType
from graphopt.graph.meanings.elements import Element
from graphopt.proofs.solver.ieee import float_number
from graphopt.proofs.solver.theory import Theory, is_signed, is_whole, type_of

#: How near a constant must be to the number that it stands for. It is what `near` allows in float32.
_NEAR = 2e-6
#: Irrational numbers that formulas use. A constant may stand for one of them or for its reciprocal.
_IRRATIONAL = {
    "root of 2": math.sqrt(2),
    "root of 2 / pi": math.sqrt(2 / math.pi),
    "pi": math.pi,
    "log of 2": math.log(2),
}
_ZERO, _ONE = z3.RealVal(0), z3.RealVal(1)


@dataclass(frozen=True, slots=True)
class Real:
    """`nan` outweighs `inf`. An infinity has the sign of `number`, which is then not 0."""

    number: Any
    nan: Any = False
    inf: Any = False

    @property
    def finite(self) -> Any:
        return _not(_any(self.nan, self.inf))

    @property
    def zero(self) -> Any:
        return _decided(self.number == 0)


def _decided(condition: Any) -> Any:
    """A plain truth value for a comparison of two numerals, which keeps formulas small."""
    if all(z3.is_rational_value(side) for side in condition.children()):
        return z3.is_true(z3.simplify(condition))
    return condition


def _any(*conditions: Any) -> Any:
    rest = [condition for condition in conditions if condition is not False]
    return True if any(c is True for c in rest) else z3.Or(rest) if rest[1:] else rest[0] if rest else False


def _all(*conditions: Any) -> Any:
    rest = [condition for condition in conditions if condition is not True]
    return False if any(c is False for c in rest) else z3.And(rest) if rest[1:] else rest[0] if rest else True


def _not(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else z3.Not(condition)


def _if(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool):
        return a if condition else b
    return a if a is b else z3.If(condition, a, b)


def _formula(condition: Any) -> Any:
    return z3.BoolVal(condition) if isinstance(condition, bool) else condition


def _add(a: Real, b: Real) -> Real:
    cancels = _all(a.inf, b.inf) is not False and _all(a.inf, b.inf, (a.number > 0) != (b.number > 0))
    number = _if(a.inf, a.number, _if(b.inf, b.number, a.number + b.number))
    return Real(number, _any(a.nan, b.nan, cancels), _any(a.inf, b.inf))


def _mul(a: Real, b: Real) -> Real:
    undefined = (x.inf is not False and _all(x.inf, y.zero) for x, y in ((a, b), (b, a)))
    return Real(a.number * b.number, _any(a.nan, b.nan, *undefined), _any(a.inf, b.inf))


def _less(a: Real, b: Real) -> Any:
    by_sign = _any(
        _all(a.inf, a.number < 0, _not(_all(b.inf, b.number < 0))),
        _all(b.inf, b.number > 0, _not(_all(a.inf, a.number > 0))),
    )
    return _all(_not(_any(a.nan, b.nan)), _if(_any(a.inf, b.inf), by_sign, a.number < b.number))


def _equal(a: Real, b: Real) -> Any:
    both_infinite = _all(a.inf, b.inf) is not False and _all(a.inf, b.inf, (a.number > 0) == (b.number > 0))
    return _all(_not(_any(a.nan, b.nan)), _if(_any(a.inf, b.inf), both_infinite, a.number == b.number))


class Reals(Theory):
    """`finite` names the variables that are known to be so. With `has_range`, elements fit their types."""

    def __init__(self, finite: Collection[str], has_range: bool) -> None:
        super().__init__()
        self.finite, self.has_range = finite, has_range

    def variable(self, name: str, dtype: DType) -> Any:
        if dtype not in FLOATS:
            return super().variable(name, dtype)
        number = z3.Real(name)
        if self.has_range and "[" in name:
            self.facts += [number <= _exactly(LARGEST[dtype]), number >= _exactly(-LARGEST[dtype])]
        if name in self.finite:
            return Real(number)
        found = Real(number, z3.Bool(f"{name} is NaN"), z3.Bool(f"{name} is infinite"))
        self.facts.append(z3.Implies(found.inf, number != 0))
        return found

    def same(self, a: Any, b: Any, dtype: DType) -> Any:
        return _formula(_any(_all(a.nan, b.nan), _equal(a, b))) if dtype in FLOATS else a == b

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        return Real(
            *(_if(condition, x, y) for x, y in ((a.number, b.number), (a.nan, b.nan), (a.inf, b.inf)))
        )

    def float_operation(self, element: Element, args: list[Any]) -> Any:
        x = args[0] if args else None
        match element.op:
            case "Constant":
                return self._constant(float_number(element.label, type_of(element)))
            case "Cast":
                return self._cast(element, x)
            case "Add":
                return _add(*args)
            case "Mul":
                return _mul(*args)
            case "Div":
                return self._div(*args)
            case "Neg":
                return Real(-x.number, x.nan, x.inf)
            case "Abs":
                return Real(z3.If(x.number < 0, -x.number, x.number), x.nan, x.inf)
            case "Unsigned":
                return x
            case "Sqrt":
                return self._root(x)
            case "Pow":
                return self._power(element, *args)
            case "Less":
                return _formula(_less(*args))
            case "LessOrEqual":
                return _formula(_any(_less(*args), _equal(*args)))
            case "Equal":
                return _formula(_equal(*args))
            case "IsNaN":
                return _formula(x.nan)
            case "IsFinite":
                return _formula(x.finite)
            case "Ceil" | "Floor" | "Round":
                whole = self._real_function(element.op, x.number)
                low, high = {"Ceil": (0, 1), "Floor": (-1, 0), "Round": (-0.5, 0.5)}[element.op]
                self.facts += [whole >= x.number + low, whole <= x.number + high]
                return Real(_if(x.inf, x.number, whole), x.nan, x.inf)
            case "Function" if element.label in ("Erf", "Exp", "Log", "Tanh"):
                return self._rising(element.label, x)
        return None

    def _constant(self, number: float) -> Real:
        """The number that a constant stands for: 0.7071068 is the reciprocal of the root of 2."""
        if not math.isfinite(number):
            return Real(z3.RealVal(-1 if number < 0 else 1), math.isnan(number), True)
        with np.errstate(over="ignore"):
            text = str(np.float32(number)) if float(np.float32(number)) == number else repr(number)
        if float(f"{number:.5g}") == float(text) or float(f"{number:.5g}") == number or abs(number) >= 1000:
            return Real(_exactly(number) if abs(number) >= 1000 else z3.RealVal(str(Fraction(text))))
        for name, value in _IRRATIONAL.items():
            for power in (1, -1):
                if math.isclose(abs(number), value**power, rel_tol=_NEAR):
                    symbol = z3.Real(name)
                    self.facts += [symbol > _exactly(value - 1e-3), symbol < _exactly(value + 1e-3)]
                    self.facts += [symbol * symbol == 2] * (name == "root of 2")
                    size = symbol if power == 1 else 1 / symbol
                    return Real(size if number > 0 else -size)
        simple = Fraction(number).limit_denominator(100)
        return Real(
            z3.RealVal(str(simple if math.isclose(simple, number, rel_tol=_NEAR) else Fraction(text)))
        )

    def _cast(self, element: Element, x: Any) -> Any:
        source, target = type_of(element.args[0]), type_of(element)
        if source in FLOATS and target in FLOATS:
            return x
        if source is DType.BOOL:
            return Real(z3.If(x, _ONE, _ZERO))
        if target is DType.BOOL:
            return _formula(_any(x.nan, _not(x.zero)))
        return Real(z3.ToReal(z3.BV2Int(x, is_signed(source)))) if is_whole(source) else None

    def _div(self, a: Real, b: Real) -> Real:
        is_positive = b.zero is not False and z3.Bool(f"zero {b.number.get_id()} is positive")
        by_zero = _if(is_positive, a.number, -a.number)
        number = _if(b.inf, _ZERO, _if(b.zero, by_zero, a.number / b.number))
        return Real(number, _any(a.nan, b.nan, _all(a.inf, b.inf), _all(b.zero, a.zero)), _any(a.inf, b.zero))

    def _real_function(self, name: str, x: Any) -> Any:
        earlier = self.uses.setdefault(name, [])
        result = z3.Real(f"{name} {len(earlier)}")
        self.facts += [z3.Implies(x == other, result == found) for (other,), found in earlier]
        earlier.append(([x], result))
        return result

    def _root(self, x: Real) -> Real:
        root = self._real_function("Sqrt", x.number)
        self.facts.append(z3.Implies(x.number >= 0, z3.And(root >= 0, root * root == x.number)))
        return Real(root, _any(x.nan, x.number < 0), x.inf)

    def _power(self, element: Element, x: Real, exponent: Real) -> Any:
        is_known = z3.is_rational_value(exponent.number) and exponent.finite is True
        number = exponent.number.as_fraction() if is_known else None
        if (
            number is None
            or abs(number) > 8
            or number.denominator > 2
            or (number.denominator == 2 and abs(number) > 1)
        ):
            unknown = self.unknown(element, [x, exponent])
            return self.choose(_formula(_equal(exponent, Real(_ONE))), x, unknown)
        if number.denominator == 2:  # unlike Sqrt, Pow takes -Inf for +Inf
            found = self._root(Real(_if(x.inf, _ONE, x.number), x.nan, x.inf))
        else:
            found = reduce(_mul, [x] * int(abs(number)), Real(_ONE))
        return self._div(Real(_ONE), found) if number < 0 else found

    def _rising(self, name: str, x: Real) -> Real:
        at = x.number
        result = self._real_function(name, at)
        for (other,), found in self.uses[name][:-1]:
            order = z3.And((at < other) == (result < found), (at > other) == (result > found))
            self.facts.append(z3.Implies(z3.And(at > 0, other > 0), order) if name == "Log" else order)
        for (other,), found in self.uses.get({"Exp": "Log", "Log": "Exp"}.get(name, ""), ()):
            self.facts.append(
                z3.Implies((at if name == "Log" else other) > 0, (at == found) == (result == other))
            )
        if name == "Exp":
            self.facts += [result > 0, result >= at + 1, (at > 0) == (result > 1), (at == 0) == (result == 1)]
            return Real(_if(_all(x.inf, at < 0), _ZERO, result), x.nan, _all(x.inf, at > 0))
        if name == "Log":
            self.facts.append(z3.Implies(at > 0, z3.And(result <= at - 1, (at >= 1) == (result >= 0))))
            return Real(
                _if(x.inf, _ONE, _if(x.zero, -_ONE, result)), _any(x.nan, at < 0), _any(x.inf, x.zero)
            )
        self.facts += [result > -1, result < 1, (at > 0) == (result > 0), (at == 0) == (result == 0)]
        self.facts += [z3.Implies(at == -other, result == -found) for (other,), found in self.uses[name][:-1]]
        return Real(_if(x.inf, z3.If(at > 0, _ONE, -_ONE), result), x.nan)

    def value(self, model: Any, element: Element) -> Any:
        if type_of(element) not in FLOATS:
            return super().value(model, element)
        x = self(element)
        nan, inf, number = (
            model.eval(part, model_completion=True) for part in (*map(_formula, (x.nan, x.inf)), x.number)
        )
        exact = (number.approx(20) if z3.is_algebraic_value(number) else number).as_fraction()
        found = float(max(min(exact, Fraction(10**308)), Fraction(-(10**308))))
        return math.nan if z3.is_true(nan) else math.copysign(math.inf, found) if z3.is_true(inf) else found


def _exactly(number: float) -> Any:
    return z3.RealVal(str(Fraction(number)))
