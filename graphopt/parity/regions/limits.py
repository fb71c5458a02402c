"""Keep a region's made-up operands to what the model's own values can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.inputs.ranged import clipped
from graphopt.parity.regions.variants import LARGEST

if TYPE_CHECKING:
    from graphopt.graph.ranges.interval import Range


@dataclass(frozen=True, slots=True)
class Limits:
    """A proved range without its nodes, so that it can go to the worker."""

    low: Array
    high: Array
    may_be_nan: bool

    @staticmethod
    def of(x: Range | None) -> Limits | None:
        return Limits(x.low, x.high, x.may_be_nan) if x else None

    @property
    def span(self) -> tuple[float, float]:
        return float(self.low.min()), float(self.high.max())

    @property
    def sort(self) -> tuple[bool, ...]:
        """What a rewrite may rely on: no NaN, no infinity, or a sign."""
        low, high = self.span
        return self.may_be_nan, math.isinf(low), math.isinf(high), low >= 0, low > 0, high <= 0

    def confined(self, array: Array, rng: np.random.Generator) -> Array:
        """The array itself if it keeps to the limits. Half of the other elements go to the nearer end."""
        low, high = self.low, self.high
        if not all(_fits(bound.shape, array.shape) for bound in (low, high)):  # the operand was cropped
            low, high = map(np.asarray, self.span)
        with np.errstate(all="ignore"):
            inside = (array >= low) & (array <= high) | (np.isnan(array) & self.may_be_nan)
            if inside.all():
                return array
            first, last = (np.clip(end, low, high) for end in (-LARGEST, LARGEST))
            share = rng.random(array.shape)
            is_drawn = np.isnan(array) | (rng.random(array.shape) < 0.5)
            moved = np.where(is_drawn, first * (1 - share) + last * share, np.clip(array, low, high))
        return np.asarray(np.where(inside, array, clipped(moved, self.span, array.dtype)))


def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, other) for size, other in pairs)


def hull(limits: Sequence[Limits]) -> Limits:
    if len(limits) == 1:
        return limits[0]
    lows, highs = zip(*(x.span for x in limits), strict=True)
    return Limits(np.asarray(min(lows)), np.asarray(max(highs)), any(x.may_be_nan for x in limits))
