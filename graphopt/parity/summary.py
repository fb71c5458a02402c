"""The range of every value in a model's main graph, measured without holding the values all at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Value
from graphopt.parity.stepper import Stepper, key, prepared
from graphopt.parity.verdict import Feed
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.worker import Worker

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
    sample = flat[np.arange(_SAMPLE) * 2654435761 % flat.size] if flat.size > _SAMPLE else flat.copy()
    low, high = (float(flat.min()), float(flat.max())) if flat.size else (math.nan, math.nan)
    if not flat.size or (math.isfinite(low) and math.isfinite(high)):
        return Summary(array.shape, low, high, 0, 0, 0, sample)
    finite = flat[np.isfinite(flat)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (math.nan, math.nan)
    nan, plus, minus = (int(np.count_nonzero(m)) for m in (np.isnan(flat), flat == np.inf, flat == -np.inf))
    return Summary(array.shape, low, high, nan, plus, minus, sample)


def summarize(model: Model, feeds: Sequence[Feed], runtime: Runtime) -> dict[str, list[Summary]]:
    """By value name, a summary for each feed: of the inputs and of each node's numeric results.

    Half-precision nodes round truly. Raises `RunError` if a node cannot run.
    """
    stepper = Stepper(prepared(model, feeds[0]), feeds, runtime)
    found = summarize_steps(stepper)
    for error in stepper.broken.values():
        raise error
    return {value.name: summaries for value, summaries in found.items()}


def summarize_steps(stepper: Stepper) -> dict[Value, list[Summary]]:
    graph = stepper.model.graph
    wanted = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    found: dict[Value, list[Summary]] = {}
    fresh = [*graph.inputs]
    for nodes in stepper.steps(wanted):
        fresh += [value for node in nodes for value in node.outputs]
        summaries = stepper.runtime.call(_summarize, [key(value) for value in fresh])
        found |= {value: summary for value, summary in zip(fresh, summaries, strict=True) if summary}
        wanted.difference_update(fresh)
        fresh = []
    return found


def _summarize(worker: Worker, names: list[str]) -> list[list[Summary]]:
    def numeric(array: object) -> bool:
        return isinstance(array, np.ndarray) and array.dtype.kind not in "OSUc"

    return [
        [summary_of(values[name]) for values in worker.values]
        if all(numeric(values.get(name)) for values in worker.values)
        else []
        for name in names
    ]
