"""Floats as real numbers that never round, with NaN and the two infinities. A zero has no known sign."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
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
#: For a function of a result `c` of `a` and `b`: how those are related, and how the function's values are.
_LAWS: dict[tuple[str, str], tuple[Callable[..., Any], Callable[..., Any]]] = {
    ("Exp", "Add"): (lambda c, a, b: c == a + b, lambda c, a, b: c == a * b),
    ("Exp", "Neg"): (lambda c, a: c == -a, lambda c, a: c * a == 1),
    ("Log", "Mul"): (lambda c, a, b: c == a * b, lambda c, a, b: c == a + b),
    ("Log", "Div"): (lambda c, a, b: c * b == a, lambda c, a, b: c == a - b),
}
_CONTEXT = z3.main_ctx()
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
        """A plain truth value for a numeral, which keeps formulas small."""
        return (
            self.number.as_fraction() == 0 if isinstance(self.number, z3.RatNumRef) else self.number == _ZERO
        )


def _joined(make: Any, conditions: Sequence[Any], neutral: bool) -> Any:
    """z3's own `And` and `Or` spend most of their time checking types."""
    rest = [condition for condition in conditions if condition is not neutral]
    if any(condition is (not neutral) for condition in rest):
        return not neutral
    if len(rest) < 2:
        return rest[0] if rest else neutral
    operands = (z3.Ast * len(rest))(*(condition.ast for condition in rest))
    return z3.BoolRef(make(_CONTEXT.ref(), len(rest), operands), _CONTEXT)


def _any(*conditions: Any) -> Any:
    return _joined(z3.Z3_mk_or, conditions, False)


def _all(*conditions: Any) -> Any:
    return _joined(z3.Z3_mk_and, conditions, True)


def _not(condition: Any) -> Any:
    if isinstance(condition, bool):
        return not condition
    return z3.BoolRef(z3.Z3_mk_not(_CONTEXT.ref(), condition.ast), _CONTEXT)


def _if(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, bool) or a is b:
        return a if condition is not False else b
    a, b = _formula(a), _formula(b)
    kind = z3.BoolRef if isinstance(a, z3.BoolRef) else z3.ArithRef
    return kind(z3.Z3_mk_ite(_CONTEXT.ref(), condition.ast, a.ast, b.ast), _CONTEXT)


def _formula(condition: Any) -> Any:
    return z3.BoolVal(condition) if isinstance(condition, bool) else condition


def _add(a: Real, b: Real) -> Real:
    cancels = _all(a.inf, b.inf) is not False and _all(a.inf, b.inf, (a.number > _ZERO) != (b.number > _ZERO))
    number = _if(a.inf, a.number, _if(b.inf, b.number, a.number + b.number))
    return Real(number, _any(a.nan, b.nan, cancels), _any(a.inf, b.inf))


def _mul(a: Real, b: Real) -> Real:
    undefined = (x.inf is not False and _all(x.inf, y.zero) for x, y in ((a, b), (b, a)))
    return Real(a.number * b.number, _any(a.nan, b.nan, *undefined), _any(a.inf, b.inf))


def _less(a: Real, b: Real) -> Any:
    by_sign = _any(
        _all(a.inf, a.number < _ZERO, _not(_all(b.inf, b.number < _ZERO))),
        _all(b.inf, b.number > _ZERO, _not(_all(a.inf, a.number > _ZERO))),
    )
    return _all(_not(_any(a.nan, b.nan)), _if(_any(a.inf, b.inf), by_sign, a.number < b.number))


def _equal(a: Real, b: Real) -> Any:
    both_infinite = _all(a.inf, b.inf) is not False and _all(
        a.inf, b.inf, (a.number > _ZERO) == (b.number > _ZERO)
    )
    return _all(_not(_any(a.nan, b.nan)), _if(_any(a.inf, b.inf), both_infinite, a.number == b.number))


class Reals(Theory):
    """`finite` names the variables that are known to be so. With `has_range`, elements fit their types."""

    def __init__(self, finite: Collection[str], has_range: bool, knows_laws: bool = False) -> None:
        super().__init__()
        self.finite, self.has_range, self.knows_laws = finite, has_range, knows_laws

    def variable(self, name: str, dtype: DType) -> Any:
        if dtype not in FLOATS:
            return super().variable(name, dtype)
        number = z3.Real(name)
        if self.has_range and "[" in name:
            self.facts += [number <= _exactly(LARGEST[dtype]), number >= _exactly(-LARGEST[dtype])]
        if name in self.finite:
            return Real(number)
        found = Real(number, z3.Bool(f"{name} is NaN"), z3.Bool(f"{name} is infinite"))
        self.facts.append(z3.Implies(found.inf, number != _ZERO))
        return found

    def same(self, a: Any, b: Any, dtype: DType) -> Any:
        return _formula(_any(_all(a.nan, b.nan), _equal(a, b))) if dtype in FLOATS else a == b

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        return Real(
            *(_if(condition, x, y) for x, y in ((a.number, b.number), (a.nan, b.nan), (a.inf, b.inf)))
        )

    def float_operation(self, element: Element, args: list[Any]) -> Any:
        x: Any = args[0] if args else None
        match element.op:
            case "Constant":
                return self._constant(float_number(element.label, type_of(element)), bool(element.kernel))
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
                return Real(z3.If(x.number < _ZERO, -x.number, x.number), x.nan, x.inf)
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
                if self.knows_laws:
                    self._state_law(element.label, element.args[0])
                return self._rising(element.label, x)
        return None

    def _constant(self, number: float, is_literal: bool = False) -> Real:
        """The number that a constant stands for: 0.7071068 is the reciprocal of the root of 2.

        It never stands for one that a float holds, since 0.999999 is written to stay below 1.
        """
        if not math.isfinite(number):
            return Real(z3.RealVal(-1 if number < 0 else 1), math.isnan(number), True)
        if is_literal or abs(number) >= 1000:
            return Real(_exactly(number))
        text = str(np.float32(number)) if float(np.float32(number)) == number else repr(number)
        written = Real(z3.RealVal(str(Fraction(text))))
        if float(f"{number:.5g}") in (float(text), number):
            return written
        for (name, value), power in itertools.product(_IRRATIONAL.items(), (1, -1)):
            if math.isclose(abs(number), value**power, rel_tol=_NEAR):
                symbol = z3.Real(name)
                self.facts += [symbol > _exactly(value - 1e-3), symbol < _exactly(value + 1e-3)]
                self.facts += [symbol * symbol == 2] if name == "root of 2" else []
                size = symbol if power == 1 else 1 / symbol
                return Real(size if number > 0 else -size)
        simple = Fraction(number).limit_denominator(100)
        is_meant = math.isclose(simple, number, rel_tol=_NEAR) and simple != float(simple)
        return Real(z3.RealVal(str(simple))) if is_meant else written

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
        self.facts.append(z3.Implies(x.number >= _ZERO, z3.And(root >= 0, root * root == x.number)))
        return Real(root, _any(x.nan, x.number < _ZERO), x.inf)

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

    def _state_law(self, name: str, operand: Element) -> None:
        """An exponential turns a sum into a product, and a logarithm turns that back."""
        if (name, operand.op) not in _LAWS:
            return
        numbers = [self(part).number for part in (operand, *operand.args)]
        combine, law = _LAWS[name, operand.op]
        whole, *results = (self._rising(name, Real(number)).number for number in numbers)
        in_domain = [number > _ZERO for number in numbers if name == "Log"]
        self.facts.append(z3.Implies(z3.And(combine(*numbers), *in_domain), law(whole, *results)))

    def state_factors(self) -> None:
        """The laws of exponentials and logarithms, however their operands are spelled."""
        powers, logs = self.uses["Exp"], self.uses["Log"]
        for ((a,), first), ((b,), second) in itertools.combinations(powers, 2):
            self.facts.append(z3.Implies(a == -b, first * second == 1))
            self.facts += [z3.Implies(c == a + b, third == first * second) for (c,), third in powers]
        for ((whole,), large), ((part,), small) in itertools.permutations(logs, 2):
            self.facts.append(z3.Implies(z3.And(part > 0, whole * part == 1), large == -small))
            self.facts += [
                z3.Implies(z3.And(part > 0, whole == part * power), large == small + exponent)
                for (exponent,), power in powers
            ]

    def _rising(self, name: str, x: Real) -> Real:
        at = x.number
        result = self._real_function(name, at)
        for (other,), found in self.uses[name][:-1]:
            order = z3.And((at < other) == (result < found), (at > other) == (result > found))
            self.facts.append(z3.Implies(z3.And(at > _ZERO, other > 0), order) if name == "Log" else order)
        for (other,), found in self.uses.get({"Exp": "Log", "Log": "Exp"}.get(name, ""), ()):
            self.facts.append(
                z3.Implies((at if name == "Log" else other) > 0, (at == found) == (result == other))
            )
        if name == "Exp":
            self.facts += [
                result > 0,
                result >= at + 1,
                (at > _ZERO) == (result > 1),
                (at == _ZERO) == (result == 1),
            ]
            return Real(_if(_all(x.inf, at < _ZERO), _ZERO, result), x.nan, _all(x.inf, at > _ZERO))
        if name == "Log":
            self.facts.append(z3.Implies(at > _ZERO, z3.And(result <= at - 1, (at >= 1) == (result >= 0))))
            return Real(
                _if(x.inf, _ONE, _if(x.zero, -_ONE, result)), _any(x.nan, at < _ZERO), _any(x.inf, x.zero)
            )
        self.facts += [result > -1, result < 1, (at > _ZERO) == (result > 0), (at == _ZERO) == (result == 0)]
        self.facts += [z3.Implies(at == -other, result == -found) for (other,), found in self.uses[name][:-1]]
        return Real(_if(x.inf, z3.If(at > _ZERO, _ONE, -_ONE), result), x.nan)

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
