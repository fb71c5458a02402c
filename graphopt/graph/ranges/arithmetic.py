"""The ranges of arithmetic, comparisons, logic and casts."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, PRECISION, Array, DType
from graphopt.graph.ranges.interval import Range, Rows, anything, between, clipped, fitted, loosened, union
from graphopt.graph.ranges.relations import at_least, inverse, is_same, quotient_bound, row_statistic
from graphopt.graph.ranges.step import RangeFunction, Step
from graphopt.graph.shapes.facts import UnknownError

_EXPONENTIALS = ("Cosh", "Exp", "Expm1", "Sinh")


def negated(x: Range) -> Range:
    return Range(-x.high, -x.low, x.nan, x.least, x.grain)


def absolute(x: Range) -> Range:
    return between(np.maximum(x.distance, 0), x.size, x.nan, grain=x.grain)


def plus(a: Range, b: Range) -> Range:
    cancels = ((a.high == np.inf) & (b.low == -np.inf)) | ((a.low == -np.inf) & (b.high == np.inf))
    peaks = [Rows(x.rows.axes, x.rows.peak + y.lowest) for x, y in ((a, b), (b, a)) if x.rows]
    rows = max((found for found in peaks if found.peak > -math.inf), key=lambda r: r.peak, default=None)
    return between(a.low + b.low, a.high + b.high, a.nan | b.nan | cancels, rows=rows)


def _corners(a: Range, b: Range, function: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
    """A corner such as 0 * Inf counts as 0. Its neighbours give the infinities."""
    corners = [
        np.nan_to_num(function(x, y), posinf=np.inf, neginf=-np.inf)
        for x in (a.low, a.high)
        for y in (b.low, b.high)
    ]
    return reduce(np.minimum, corners), reduce(np.maximum, corners)


def times(a: Range, b: Range) -> Range:
    undefined = ((a.distance <= 0) & (b.size == np.inf)) | ((b.distance <= 0) & (a.size == np.inf))
    peaks = [
        Rows(x.rows.axes, x.rows.peak * k)
        for x, y in ((a, b), (b, a))
        if x.rows and 0 < (k := y.number or 0) < math.inf
    ]
    least = np.nan_to_num(a.distance * b.distance)
    return between(
        *_corners(a, b, np.multiply), a.nan | b.nan | undefined, least, rows=next(iter(peaks), None)
    )


def squared(x: Range) -> Range:
    return between(x.distance**2, x.size**2, x.nan)


def over(a: Range, b: Range) -> Range:
    """A divisor of 0 may have either sign."""
    gap, is_signed = b.distance, (b.low > 0) | (b.high < 0)
    low, high = _corners(a, b, np.divide)
    is_zero = (a.size == 0) & (gap > 0)
    size = np.where(is_zero, 0, np.nan_to_num(a.size / gap, nan=np.inf, posinf=np.inf))
    low, high = np.where(is_signed, low, -size), np.where(is_signed, high, size)
    undefined = ((a.distance <= 0) & (gap <= 0)) | ((a.size == np.inf) & (b.size == np.inf))
    rows = a.rows and 0 < (k := b.number or 0) < math.inf and Rows(a.rows.axes, a.rows.peak / k)
    least = np.nan_to_num(a.distance / b.size)
    return between(low, high, a.nan | b.nan | undefined, least, rows=rows or None, spoilt=loses_size(b))


def loses_size(divisor: Range) -> bool:
    """Whether dividing by it may give 0 because it has overflowed. 1 / (1 + exp(x)) has the right limit."""
    return may_have_overflowed(divisor) and any(node.op not in _EXPONENTIALS for node in divisor.causes)


def may_have_overflowed(x: Range) -> bool:
    """An infinity that a constant brings has no cause, and is meant."""
    return bool(x.causes) and bool((x.size == np.inf).any())


def _bounded(x: Range, size: float, where: Any = True) -> Range:
    limit = np.where(where, size, np.inf)
    return clipped(x, -limit, limit)


def add(step: Step) -> Range:
    return _with_grain(step, plus(step[0], step[1]))


def _with_grain(step: Step, result: Range) -> Range:
    """A sum with a constant is 0, or at least half of that constant's last digit."""
    constant = max(abs(x.number or 0) for x in step.operands)
    is_plain = step.dtype in FLOATS and constant < math.inf
    return replace(result, grain=constant * 2.0 ** (-1 - PRECISION[step.dtype])) if is_plain else result


def sub(step: Step) -> Range:
    a, b, known = step.value(0), step.value(1), step.known
    result = _with_grain(step, plus(step[0], negated(step[1])))
    if at_least(known, a, b):
        result = clipped(result, 0, np.inf)
    if at_least(known, b, a):
        result = clipped(result, -np.inf, 0)
        row = row_statistic(known, b)
        if row and row.node.op == "ReduceMax" and is_same(known, row.value(0), a):
            result = replace(result, rows=Rows(row.reduced_axes(), 0.0))
    return result


def mul(step: Step) -> Range:
    a, b = step.value(0), step.value(1)
    if is_same(step.known, a, b):
        return squared(step[0])
    result = times(step[0], step[1])
    for x, factor, own in ((a, b, step[1]), (b, a, step[0])):
        if found := inverse(step.known, factor):
            size = quotient_bound(step.known, x, *found) * (1 + 2.0 ** (4 - PRECISION[step.dtype]))
            result = _bounded(result, size, own.size < np.inf)
    return result


def div(step: Step) -> Range:
    a, b = step[0], step[1]
    result = over(a, b)
    if step.dtype in INTEGERS:  # a divisor of 0 stops the run
        size = np.where(b.distance > 0, result.size, a.size)
        return between(np.trunc(np.maximum(result.low, -size)), np.trunc(np.minimum(result.high, size)))
    result = _bounded(result, quotient_bound(step.known, step.value(0), step.value(1)), b.distance > 0)
    # Over an exponential that has overflowed, 0 is right only if the dividend is far smaller.
    is_large = step[0].size.max() > math.sqrt(LARGEST.get(step.dtype, math.inf))
    return replace(result, spoilt=True) if is_large and may_have_overflowed(b) else result


def reciprocal(step: Step) -> Range:
    return over(between(1, 1), step[0])


def power(step: Step) -> Range:
    x, exponent = step[0], step[1]
    if (number := exponent.number) == 2:
        return squared(x)
    if step.dtype not in FLOATS and exponent.lowest < 0:
        raise UnknownError
    base = absolute(x)
    sizes = [np.power(a, b) for a in (base.low, base.high) for b in (exponent.low, exponent.high)]
    low, high = reduce(np.minimum, sizes), reduce(np.maximum, sizes)
    is_whole = step.value(1).dtype in INTEGERS or ((exponent.low == exponent.high) & (exponent.low % 1 == 0))
    is_even = (exponent.low == exponent.high) & (exponent.low % 2 == 0)
    # A -0 keeps its sign under an odd power, and a negative power then makes it -Inf.
    is_signed = ~is_even & ((x.low < 0) | ((x.low <= 0) & (exponent.low < 0))) & (is_whole | (number is None))
    nan = x.nan | exponent.nan | ((x.low < 0) & ~np.asarray(is_whole))
    result = loosened(between(np.where(is_signed, -high, low), high, nan), 8 * step.roundoff)
    result = _bounded(result, 1, (x.size <= 1) & (exponent.low >= 0))
    is_root = bool((exponent.distance < 1).any()) and may_have_overflowed(x)
    is_garbage = step.dtype not in FLOATS and not result.is_finite
    return replace(result, spoilt=is_root or is_garbage or (exponent.lowest < 0 and loses_size(x)))


def mod(step: Step) -> Range:
    a, b = step[0], step[1]
    nan = step.dtype in FLOATS and a.nan | b.nan | (a.size == np.inf) | (b.distance <= 0)
    signs = a if step.attr("fmod") else b
    size = np.minimum(a.size, b.size) if step.attr("fmod") else b.size
    return between(np.where(signs.low < 0, -size, 0), np.where(signs.high > 0, size, 0), nan)


def maximum(a: Range, b: Range) -> Range:
    rows = a.rows and Rows(a.rows.axes, a.rows.peak)
    return replace(union(a, b), low=np.maximum(a.low, b.low), high=np.maximum(a.high, b.high), rows=rows)


def minimum(a: Range, b: Range) -> Range:
    return negated(maximum(negated(a), negated(b)))


def clip(step: Step) -> Range:
    """Without a bound, onnxruntime clips to the largest finite value and PyTorch does not."""
    x, low, high = step[0], step.optional(1), step.optional(2)
    if any(name in step.node.attrs for name in ("min", "max")) or any(
        b and b.may_be_nan for b in (low, high)
    ):
        raise UnknownError
    x = maximum(x, low.across()) if low else x
    x = minimum(x, high.across()) if high else x
    largest = LARGEST.get(step.dtype, np.inf)
    return replace(x, low=np.minimum(x.low, largest), high=np.maximum(x.high, -largest))


def total(step: Step) -> Range:
    """Sum and Mean."""
    result = reduce(lambda a, b: fitted(plus(a, b), step.dtype), operands := step.operands)
    if len(operands) > 2:  # the order is the kernel's
        result = loosened(
            result, 0, len(operands) * 2.0 ** -PRECISION[step.dtype] * sum(x.size for x in operands)
        )
    count = len(operands) if step.node.op == "Mean" else 1
    return loosened(over(result, between(count, count)), 2 * step.roundoff)


def cast(step: Step) -> Range:
    x, source, target = step[0], step.value(0).dtype, step.dtype
    if source not in FLOATS | INTEGERS | {DType.BOOL}:
        raise UnknownError
    if target is DType.BOOL:
        return between(x.distance > 0, (x.size > 0) | x.nan)
    if target in FLOATS or source not in FLOATS:
        return x
    if not x.is_finite:
        return replace(anything(target), spoilt=True)
    return between(np.trunc(x.low), np.trunc(x.high))


def _comparison(
    surely: Callable[[Range, Range], Array], maybe: Callable[[Range, Range], Array]
) -> RangeFunction:
    def compare(step: Step) -> Range:
        a, b = step[0], step[1]
        if step.value(0).dtype not in FLOATS and max(a.size.max(), b.size.max()) >= 2**53:
            return between(0, 1)
        return between(surely(a, b) & ~(a.nan | b.nan), maybe(a, b))

    return compare


def where(step: Step) -> Range:
    condition, known = step[0], step.known
    a, b = (known.given(step.value(0), holds, step.value(k)) for k, holds in ((1, True), (2, False)))
    taken = [x for x, is_taken in ((a, condition.highest > 0), (b, condition.lowest < 1)) if is_taken]
    both = union(*taken)

    def chosen(part: Callable[[Range], Array]) -> Array:
        return np.where(condition.low > 0, part(a), np.where(condition.high < 1, part(b), part(both)))

    parts = (
        chosen(part) for part in (lambda x: x.low, lambda x: x.high, lambda x: x.nan, lambda x: x.distance)
    )
    causes = tuple(node for x in (*taken, condition) for node in x.causes)
    return between(*parts, grain=both.grain, spoilt=any(x.spoilt for x in (*taken, condition)), causes=causes)


def prelu(step: Step) -> Range:
    x = step[0]
    return union(clipped(x, 0, np.inf), times(clipped(x, -np.inf, 0), step[1]))


def nan_to_num(step: Step) -> Range:
    x = clipped(step[0], -LARGEST.get(step.dtype, np.inf), LARGEST.get(step.dtype, np.inf))
    return between(
        np.where(x.nan, np.minimum(x.low, 0), x.low), np.where(x.nan, np.maximum(x.high, 0), x.high)
    )


def dequantize(step: Step) -> Range:
    x, zero = step[0].across(), step.optional(2)
    if step.value(0).dtype not in INTEGERS:
        raise UnknownError
    return loosened(
        times(plus(x, negated(zero.across())) if zero else x, step[1].across()), 4 * step.roundoff
    )


def quantize(step: Step) -> Range:
    return replace(anything(step.dtype), spoilt=step[0].may_be_nan)


def abs_(step: Step) -> Range:
    return absolute(step[0])


def neg(step: Step) -> Range:
    return negated(step[0])


def largest(step: Step) -> Range:
    return reduce(maximum, step.operands)


def smallest(step: Step) -> Range:
    return reduce(minimum, step.operands)


def relu(step: Step) -> Range:
    return maximum(step[0], between(0, 0))


def and_(step: Step) -> Range:
    return minimum(step[0], step[1])


def not_(step: Step) -> Range:
    return between(1 - step[0].high, 1 - step[0].low)


def is_nan(step: Step) -> Range:
    return between(0, step[0].nan)


def is_inf(step: Step) -> Range:
    return between(0, step[0].size == np.inf)


LESS = _comparison(lambda a, b: a.high < b.low, lambda a, b: a.low < b.high)
LESS_OR_EQUAL = _comparison(lambda a, b: a.high <= b.low, lambda a, b: a.low <= b.high)
GREATER = _comparison(lambda a, b: a.low > b.high, lambda a, b: a.high > b.low)
GREATER_OR_EQUAL = _comparison(lambda a, b: a.low >= b.high, lambda a, b: a.high >= b.low)
EQUAL = _comparison(
    lambda a, b: (a.low >= b.high) & (a.high <= b.low), lambda a, b: (a.low <= b.high) & (a.high >= b.low)
)
