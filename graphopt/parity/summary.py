"""Summarize a tensor by its range, and trace range and error along a model's main graph."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Value
from graphopt.parity.difference import Tolerance, difference
from graphopt.parity.verdict import Feed, TracePoint
from graphopt.runtimes.executor import Executor

_SAMPLE = 256


@dataclass(frozen=True, slots=True)
class Summary:
    """One numeric tensor on one input set."""

    shape: tuple[int, ...]
    #: The range of the finite elements; NaN if there are none.
    low: float
    high: float
    nan: int
    plus_inf: int
    minus_inf: int
    #: Some elements, from the same places in any tensor of this size.
    sample: Array

    @property
    def non_finite(self) -> int:
        return self.nan + self.plus_inf + self.minus_inf


def summary_of(array: Array) -> Summary:
    flat = array.ravel()
    flat = flat.astype(np.float32) if flat.dtype == np.float16 or flat.dtype.isbuiltin == 2 else flat
    # A large prime stride spreads the sample over all axes.
    sample = flat[np.arange(_SAMPLE) * 2654435761 % flat.size] if flat.size > _SAMPLE else flat.copy()
    low, high = (float(flat.min()), float(flat.max())) if flat.size else (math.nan, math.nan)
    if not flat.size or (math.isfinite(low) and math.isfinite(high)):
        return Summary(array.shape, low, high, 0, 0, 0, sample)
    finite = flat[np.isfinite(flat)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (math.nan, math.nan)
    nan, plus, minus = (int(np.count_nonzero(m)) for m in (np.isnan(flat), flat == np.inf, flat == -np.inf))
    return Summary(array.shape, low, high, nan, plus, minus, sample)


def trace(
    first: Executor,
    second: Executor | None,
    feed: Feed,
    partners: Callable[[Model, Model], dict[Value, Value]],
) -> tuple[TracePoint, ...]:
    """Each model runs by itself, so errors build up as in use. They are measured on a sample of elements."""
    a, ours = first.measure([feed], summary_of, partial=True)
    theirs = {}
    if second is not None:
        b, found = second.measure([feed], summary_of, partial=True)
        theirs = {partner: found[value][0] for value, partner in partners(a, b).items() if value in found}
    points = []
    for node in a.graph.nodes:
        for value in node.outputs[:1]:
            if value in ours and (own := ours[value][0]).sample.dtype.kind == "f":
                error = _error(own, theirs[value]) if value in theirs else None
                points.append(TracePoint(node.name, node.op, own.low, own.high, own.non_finite, error))
    return tuple(points)


def _error(want: Summary, got: Summary) -> float:
    if want.shape != got.shape or bool(want.non_finite) != bool(got.non_finite):
        return math.inf
    return difference(want.sample, got.sample, Tolerance(0.0, whole=True)).error
