"""What a condition says of the values that it tests, in the places where it holds or does not."""

from dataclasses import replace

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, PRECISION, Array, DType
from graphopt.graph.ir import Value
from graphopt.graph.ranges.arithmetic import negated
from graphopt.graph.ranges.interval import SMALLEST, Range, between
from graphopt.graph.ranges.relations import source
from graphopt.graph.ranges.step import Known

_DEPTH = 8
#: Each comparison as an order: whether its operands are swapped, and whether it is strict.
_ORDERS = {
    "Less": (False, True),
    "LessOrEqual": (False, False),
    "Greater": (True, True),
    "GreaterOrEqual": (True, False),
}


class Assumptions:
    """Narrower ranges, by original value."""

    def __init__(self, known: Known) -> None:
        self.known, self.ranges = known, dict[Value, Range]()

    def _of(self, value: Value) -> Range:
        return self.ranges.get(source(self.known, value)[0]) or self.known.of(value)

    def assume(self, condition: Value, holds: bool, depth: int = _DEPTH) -> None:
        _, node = source(self.known, condition)
        if node is None or not depth or (x := node.input(0)) is None:
            return
        y = node.input(1) or x
        if node.op == "Not":
            self.assume(x, not holds, depth - 1)
        elif node.op == ("And" if holds else "Or"):
            self.assume(x, holds, depth - 1)
            self.assume(y, holds, depth - 1)
        elif node.op == "Cast" and condition.dtype is DType.BOOL:
            if holds:
                self._unequal(x, 0)
            else:
                self._narrow(x, between(0, 0))
        elif node.op == "IsNaN" and not holds:
            self._narrow(x, between(-np.inf, np.inf))
            if (
                (inner := source(self.known, x)[1])
                and inner.op == "Sub"
                and inner.inputs[0] is inner.inputs[1]
            ):
                self._narrow(inner.inputs[0] or x, between(-LARGEST[x.dtype], LARGEST[x.dtype]))
        elif node.op == "IsInf" and not holds and x.dtype in FLOATS:
            low, high = (
                LARGEST[x.dtype] if node.attrs.get(f"detect_{side}", 1) else np.inf
                for side in ("negative", "positive")
            )
            self._narrow(x, between(-low, high, nan=True))
        elif node.op == "Equal":
            for a, b in ((x, y), (y, x)):
                if holds:
                    self._narrow(a, between(self._of(b).low, self._of(b).high))
                elif (number := self._of(b).number) is not None:
                    self._unequal(a, number)
        elif node.op in _ORDERS:
            is_swapped, is_strict = _ORDERS[node.op]
            self._order(*((y, x) if is_swapped == holds else (x, y)), is_strict == holds, holds)

    def _order(self, lower: Value, upper: Value, is_strict: bool, holds: bool) -> None:
        """A comparison that does not hold may also have met a NaN."""
        a, b = self._of(lower), self._of(upper)
        if holds or not b.may_be_nan:
            high = -_above(-b.high, lower.dtype) if is_strict else b.high
            self._narrow(lower, between(-np.inf, high, nan=not holds))
        if holds or not a.may_be_nan:
            low = _above(a.low, upper.dtype) if is_strict else a.low
            self._narrow(upper, between(low, np.inf, nan=not holds))

    def _unequal(self, value: Value, number: float) -> None:
        x = self._of(value)
        if value.dtype not in FLOATS | INTEGERS:
            return
        low = np.where(x.low == number, _above(x.low, value.dtype), x.low)
        high = np.where(x.high == number, -_above(-x.high, value.dtype), x.high)
        least = max(x.grain, SMALLEST.get(value.dtype, 1)) if number == 0 else 0
        self._narrow(value, between(low, high, True, least))

    def _narrow(self, value: Value, limit: Range, depth: int = _DEPTH) -> None:
        old, (value, node) = self._of(value), source(self.known, value)
        if value.const is not None:
            return
        low, high = np.maximum(old.low, limit.low), np.minimum(old.high, limit.high)
        least = np.maximum(old.least, limit.least)
        least = np.where((least > 0) | (low > 0) | (high < 0), np.maximum(least, old.grain), 0)
        low, high = (
            np.where(low > -least, np.maximum(low, least), low),
            np.where(high < least, np.minimum(high, -least), high),
        )
        # Where nothing is left the branch is not taken, and any range will do.
        low, high = np.where(low <= high, low, old.low), np.where(low <= high, high, old.high)
        new = self.ranges[value] = replace(
            old, low=low, high=high, nan=old.nan & limit.nan, least=least, rows=None
        )
        if node and depth and (inner := node.input(0)) and value.dtype in FLOATS:
            if node.op == "Neg":
                self._narrow(inner, negated(new), depth - 1)
            elif node.op == "Abs":
                self._narrow(inner, between(-new.high, new.high, new.nan, new.distance), depth - 1)


def _above(numbers: Array, dtype: DType) -> Array:
    """No more than the next larger number of a type. The numbers are of that type."""
    if dtype not in FLOATS:
        return np.asarray(numbers + (abs(numbers) < 2**53))
    step = np.maximum(np.abs(numbers) * 2.0 ** -PRECISION[dtype], SMALLEST[dtype])
    return np.where(numbers == -np.inf, -LARGEST[dtype], numbers + step)
