"""A number that a guard reads from a constant or an attribute, and that may be any."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.meanings.elements import ROUNDING, WHOLE, Element, Type, cast, constant, equals, parts
from graphopt.graph.meanings.sizes import NoMeaningError, is_open
from graphopt.proofs.solver.paths import Choice, Path


class Number:
    """It behaves as Python's float or int would. A comparison is followed both ways."""

    def __init__(self, path: Path, element: Element) -> None:
        self.path, self.element = path, element

    @staticmethod
    def read(path: Path, element: Element, type: Choice) -> Number:
        kind = path.split(lambda t: t in FLOATS or (None if t in INTEGERS | {DType.BOOL} else ""), type)
        if kind == "":
            raise NoMeaningError(f"a guard's reading of {type.own.options[0]} has no meaning")
        return Number(path, cast(element, DType.FLOAT64 if kind else WHOLE))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float if self.is_float else int

    @property
    def is_float(self) -> bool:
        return self.element.type is DType.FLOAT64

    def as_type(self, type: Type) -> Element:
        is_widened = self.element.op == "Cast" and self.element.args[0].type == type
        return self.element.args[0] if is_widened else cast(self.element, type)

    def _pair(self, other: Any) -> tuple[Element, Element]:
        """Both as floats, unless both are whole."""
        if is_open(other):
            raise NoMeaningError("comparing a size with an element has no meaning")
        is_float = self.is_float or isinstance(other, float)
        common = DType.FLOAT64 if is_float else WHOLE
        theirs = cast(other.element, common) if type(other) is Number else constant(other, common)
        return cast(self.element, common), theirs

    def _compare(self, other: Any, test: Callable[[Any, Any], Any], rounded: Callable[[float], int]) -> bool:
        if type(other) is float and not self.is_float:  # Python compares an int with a float exactly
            if not abs(other) < 2.0**100:
                return bool(test(0, other))
            other = rounded(other)
        return self._holds(other, test)

    def _holds(self, other: Any, test: Callable[[Any, Any], Any]) -> bool:
        """A guard compares the very numbers, which for a rounded one the reals cannot follow."""
        a, b = self._pair(other)
        if (
            not self.path.explorer.is_exact
            and any(part.op in ROUNDING for part in parts(a, b))
            and a.type in FLOATS
        ):
            return self.path.choose((True, False))
        literal = (
            Element.of("Constant", b.type, label=b.label, kernel="guard") if type(other) is not Number else b
        )
        return self.path.holds(test(a, literal))

    def __lt__(self, other: Any) -> bool:
        return self._compare(other, lambda a, b: a < b, math.ceil)

    def __le__(self, other: Any) -> bool:
        return self._compare(other, lambda a, b: a <= b, math.floor)

    def __gt__(self, other: Any) -> bool:
        return self._compare(other, lambda a, b: a > b, math.floor)

    def __ge__(self, other: Any) -> bool:
        return self._compare(other, lambda a, b: a >= b, math.ceil)

    def __eq__(self, other: Any) -> bool:
        if type(other) is float and not self.is_float:
            return self <= other and self >= other
        return isinstance(other, int | float) and self._holds(other, equals)

    def __bool__(self) -> bool:
        return self != 0

    def _with(self, other: Any, operation: Callable[[Element, Element], Element]) -> Number:
        return Number(self.path, operation(*self._pair(other)))

    def __add__(self, other: Any) -> Number:
        return self._with(other, Element.__add__)

    def __sub__(self, other: Any) -> Number:
        return self._with(other, Element.__sub__)

    def __rsub__(self, other: Any) -> Number:
        return self._with(other, lambda a, b: b - a)

    def __mul__(self, other: Any) -> Number:
        if not self.is_float and not isinstance(other, float):
            raise NoMeaningError("a guard's product of integer elements has no meaning")
        return self._with(other, Element.__mul__)

    def __truediv__(self, other: Any) -> Number:
        return Number(self.path, cast(self.element, DType.FLOAT64))._with(other, Element.__truediv__)

    def __rtruediv__(self, other: Any) -> Number:
        return Number(self.path, cast(self.element, DType.FLOAT64))._with(other, lambda a, b: b / a)

    def __neg__(self) -> Number:
        return Number(self.path, -self.element)

    def __abs__(self) -> Number:
        return Number(self.path, abs(self.element))

    def _refuse(self, *_: Any) -> Any:
        raise NoMeaningError("this use of a constant's element in a rule has no meaning")

    __radd__ = __add__
    __rmul__ = __mul__
    __index__ = __float__ = __hash__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refuse
