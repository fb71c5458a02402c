"""What is known of a tensor's elements, and how rounding widens it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, LARGEST, PRECISION, Array, DType
from graphopt.graph.ir import Node

#: Below this, a kernel may give 0. Subnormal float16 numbers are kept, since kernels compute them in float32.
TINY = {
    DType.FLOAT16: 2.0**-24,
    DType.BFLOAT16: 2.0**-126,
    DType.FLOAT32: 2.0**-126,
    DType.FLOAT64: 2.0**-1022,
}
#: The distance between neighbours near 0.
SMALLEST = TINY | {DType.BFLOAT16: 2.0**-133, DType.FLOAT32: 2.0**-149, DType.FLOAT64: 2.0**-1074}


@dataclass(frozen=True, slots=True)
class Rows:
    """What holds of each row along some axes, which count from the end, unless the row has a NaN."""

    axes: tuple[int, ...]
    #: Some element is at least this.
    peak: float = -math.inf
    #: No element is negative, and their sum is at most this.
    total: float = math.inf


@dataclass(frozen=True, slots=True, eq=False)
class Range:
    """The arrays broadcast to the tensor's shape. A bound that is infinite says that an element may be."""

    low: Array
    high: Array
    nan: Array
    #: No element is nearer to 0 than this.
    least: Array
    #: No element but 0 is nearer to 0 than this.
    grain: float = 0.0
    rows: Rows | None = None
    #: Whether an element may be a wrong number that came of NaN or Inf, as x / Inf or an integer cast of NaN.
    spoilt: bool = False
    #: The first nodes that may have made it NaN, infinite or spoilt. A constant that is so has no cause.
    causes: tuple[Node, ...] = ()

    @property
    def lowest(self) -> float:
        return float(self.low.min())

    @property
    def highest(self) -> float:
        return float(self.high.max())

    @property
    def may_be_nan(self) -> bool:
        return bool(self.nan.any())

    @property
    def is_finite(self) -> bool:
        return not self.may_be_nan and -math.inf < self.lowest and self.highest < math.inf

    @property
    def size(self) -> Array:
        """The largest absolute value."""
        return np.asarray(np.maximum(-self.low, self.high))

    @property
    def distance(self) -> Array:
        """The smallest absolute value."""
        return np.asarray(np.maximum(np.maximum(self.low, -self.high), self.least))

    @property
    def number(self) -> float | None:
        """The one number that every element is, if there is one."""
        return self.lowest if self.lowest == self.highest and not self.may_be_nan else None

    def peak(self, axes: tuple[int, ...]) -> float:
        """A number that some element of each row along these axes reaches."""
        own = float(self.low.max(present(axes, self.low)).min())
        return max(own, self.rows.peak) if self.rows and {*self.rows.axes} <= {*axes} else own

    def moved(self, move: Callable[[Array], Array]) -> Range:
        """With the elements in other places."""
        low = move(self.low)
        high = low if self.high is self.low else move(self.high)
        nan, least = (part if part.ndim == 0 else move(part) for part in (self.nan, self.least))
        return Range(low, high, nan, least, self.grain)

    def across(self, axes: Sequence[int] | None = None) -> Range:
        """The same for every position along these axes, which count from the end, or along all."""

        def fold(part: Array, function: Any) -> Array:
            if axes is None:
                return np.asarray(function(part))
            return np.asarray(function(part, present(axes, part), keepdims=True))

        low, high = fold(self.low, np.min), fold(self.high, np.max)
        return replace(self, low=low, high=high, nan=fold(self.nan, np.any), least=fold(self.least, np.min))


def present(axes: Iterable[int], array: Array) -> tuple[int, ...]:
    """Those of the axes, counted from the end, that an array has."""
    return tuple(axis for axis in axes if axis >= -array.ndim)


def between(low: Any, high: Any, nan: Any = False, least: Any = 0.0, **facts: Any) -> Range:
    """A bound that is NaN, as Inf - Inf is, bounds nothing."""
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    return Range(low, high, _plain(np.asarray(nan, bool)), _plain(np.asarray(least, np.float64)), **facts)


def _plain(array: Array) -> Array:
    return array if array.any() else np.zeros((), array.dtype)


def anything(dtype: DType) -> Range:
    if dtype in INTEGERS:
        return between(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max, grain=1.0)
    return between(0, 1, grain=1.0) if dtype is DType.BOOL else between(-np.inf, np.inf, nan=True)


def exactly(array: Array, dtype: DType) -> Range:
    """A constant. A large one is not copied."""
    if not array.size:
        return between(0, 0)
    if dtype not in (DType.FLOAT32, DType.FLOAT64) or array.size < 1 << 16:
        array = array.astype(np.float64 if dtype.bits > 16 else np.float32)
    if (nan := np.isnan(array)).any():
        return between(np.where(nan, 0, array), np.where(nan, 0, array), nan)
    array = array.astype(np.float64) if array.size < 1 << 16 else array
    return Range(array, array, np.zeros((), bool), np.zeros(()), float(dtype not in FLOATS))


def union(*ranges: Range) -> Range:
    low, high = reduce(np.minimum, (r.low for r in ranges)), reduce(np.maximum, (r.high for r in ranges))
    nan, least = (
        reduce(np.logical_or, (r.nan for r in ranges)),
        reduce(np.minimum, (r.distance for r in ranges)),
    )
    return between(low, high, nan, least, grain=min(map(grain_of, ranges)))


def grain_of(x: Range) -> float:
    return math.inf if x.number == 0 else max(x.grain, float(x.distance.min()))


def clipped(x: Range, low: Any, high: Any) -> Range:
    """With bounds that are known from elsewhere."""
    return replace(x, low=np.asarray(np.clip(x.low, low, high)), high=np.asarray(np.clip(x.high, low, high)))


def roundoff(dtype: DType) -> float:
    """The relative error of one step inside a kernel. Kernels compute halves in float32."""
    return 2.0 ** -PRECISION[DType.FLOAT32 if dtype in HALVES else dtype] if dtype in FLOATS else 2.0**-52


def loosened(x: Range, relative: float, absolute: Any = 0.0) -> Range:
    """For a kernel that is not correctly rounded."""
    low = np.where(np.isinf(x.low), x.low, x.low - np.abs(x.low) * relative - absolute)
    high = np.where(np.isinf(x.high), x.high, x.high + np.abs(x.high) * relative + absolute)
    return between(low, high, x.nan, np.maximum(x.least * (1 - relative) - absolute, 0))


def rounded_down(numbers: Any, dtype: DType) -> Array:
    """No more than what a float type makes of these numbers, whether it rounds at once or later."""
    numbers, largest = np.asarray(numbers, np.float64), LARGEST[dtype]
    if dtype is DType.FLOAT64:  # the bound was rounded as the element is, and rounding keeps order
        down = numbers
    else:
        step = np.maximum(np.ldexp(1.0, np.frexp(numbers)[1] - PRECISION[dtype]), SMALLEST[dtype])
        limit = largest * (1 + 2.0 ** -PRECISION[dtype] / 2)
        down = np.where(numbers <= -limit, -np.inf, np.maximum(np.floor(numbers / step) * step, -largest))
    down = np.where(numbers == np.inf, np.inf, np.minimum(down, largest))
    # Kernels are careless with subnormal numbers, so no bound lies among them.
    return np.where(np.abs(down) < TINY[dtype], np.where(down < 0, -TINY[dtype], 0.0), down)


def fitted(x: Range, dtype: DType) -> Range:
    """Rounded outward to a type. A float may overflow, and an integer that may wrap can be any."""
    if dtype in FLOATS:
        low, high = rounded_down(x.low, dtype), -rounded_down(-x.high, dtype)
        rows = x.rows and Rows(
            x.rows.axes,
            float(rounded_down(x.rows.peak, dtype)),
            x.rows.total * (1 + 2.0 ** (1 - PRECISION[dtype])),
        )
        least, grain = (rounded_down(np.minimum(size, LARGEST[dtype]), dtype) for size in (x.least, x.grain))
        return replace(x, low=low, high=high, least=least, grain=float(grain), rows=rows)
    whole = anything(dtype)
    if dtype not in INTEGERS and dtype is not DType.BOOL:
        return replace(whole, spoilt=x.spoilt)
    # float64 does not hold every 64-bit integer, so large bounds get some room.
    low, high = (
        np.where(abs(end) < 2**53, end, end + sign * abs(end) * 2.0**-50)
        for end, sign in ((x.low, -1), (x.high, 1))
    )
    wraps = x.nan | (low < whole.low) | (high > whole.high) | ((high == whole.high) & (dtype.bits == 64))
    low, high = np.where(wraps, whole.low, np.floor(low)), np.where(wraps, whole.high, np.ceil(high))
    return between(low, high, least=np.where(wraps, 0, np.floor(x.least)), grain=1.0, spoilt=x.spoilt)
