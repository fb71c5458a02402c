"""Measure how large a model's float32 values get, those in subgraphs included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.properties import Kind
from graphopt.graph.records import REARRANGING, having
from graphopt.graph.tensor import Tensor
from graphopt.parity.inputs import input_sets, sets_at_ends
from graphopt.parity.verdict import Feed, Settings
from graphopt.precision.hazards import pole_operand
from graphopt.precision.operands import among, standard_op, upstream
from graphopt.precision.ranges import Stats, merged, stats_of
from graphopt.runtimes.executor import key
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.stepper import Stepper, prepared
from graphopt.runtimes.worker import Worker

_CONTROL_FLOW = having(Kind.CONTROL)
#: Stands for the absmax of a value in a branch that was not taken.
_UNSEEN = -1.0


@dataclass(frozen=True, slots=True)
class Calibration:
    stats: dict[Value, Stats]
    feeds: Sequence[Feed] = ()
    #: What the model gave for each feed.
    outputs: Sequence[Feed] = ()
    #: Why some or all of the model could not run.
    failure: str = ""


def calibrate(model: Model, settings: Settings, runtime: Runtime) -> Calibration:
    """Run an inferred model on the given inputs, or on generated ones, which reach the ends of any ranges."""
    found = Calibration({})
    try:
        found = _measure(model, input_sets(model, settings), runtime)
        if found.failure and not settings.inputs:  # searching for inputs that the model takes costs more runs
            found = _measure(model, input_sets(model, settings, runtime), runtime)
        # These only widen the ranges. Results on them are often rounding noise, and so judge no trial.
        for feed in sets_at_ends(model, settings, found.feeds):
            seen = _measure(model, [feed], runtime).stats
            widened = {v: both for v, stats in seen.items() if (both := merged([stats, found.stats.get(v)]))}
            found = replace(found, stats=found.stats | widened)
    except CannotVerifyError as error:
        return replace(found, failure=found.failure or str(error))
    return found


def _measure(model: Model, feeds: Sequence[Feed], runtime: Runtime) -> Calibration:
    copy = prepared(model, feeds[0])
    original = dict(zip(_values(copy.graph), _values(model.graph), strict=True))
    watched = {v for v in _own_values(copy.graph) if standard_op(v.producer) not in REARRANGING}
    poles = upstream(filter(None, map(pole_operand, copy.graph.nodes)), among(REARRANGING))
    reports = dict(filter(None, (_add_absmax_output(node, copy.opset) for node in [*copy.graph.nodes])))
    inputs = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    defaults = {v: port.default for v, port in inputs if port.default and port.dtype is DType.FLOAT32}
    measured = {value: stats for value, tensor in defaults.items() if (stats := stats_of(tensor.array()))}
    ports = zip(copy.graph.output_ports, copy.graph.outputs, strict=True)
    results = {port.name: value for port, value in ports if value.producer}
    stepper, fresh = Stepper(copy, feeds, runtime), [*copy.graph.inputs]
    wanted = {*watched, *reports, *results.values()}
    for nodes in stepper.steps(wanted):
        fresh += [value for node in nodes for value in node.outputs]
        plain = [value for value in fresh if value in watched]
        found = runtime.call(_read_stats, [(key(v), v in poles) for v in plain])
        measured |= {original[value]: stats for value, stats in zip(plain, found, strict=True) if stats}
        for report in reports.keys() & set(fresh):
            inner = zip(
                reports[report], runtime.call(_read_absmax, key(report), len(reports[report])), strict=True
            )
            measured |= {original[value]: Stats(absmax) for value, absmax in inner if absmax >= 0}
        wanted.difference_update({*fresh} - {*results.values()})
        fresh = []
    outputs = runtime.call(_take_outputs, {name: key(value) for name, value in results.items()})
    return Calibration(measured, feeds, outputs, next(map(str, stepper.broken.values()), ""))


def _values(graph: Graph) -> list[Value]:
    return [v for g in graph.graphs() for v in (*g.inputs, *(v for node in g.nodes for v in node.outputs))]


def _own_values(graph: Graph) -> list[Value]:
    results = (v for node in graph.nodes for v in node.outputs if v.uses)
    return [value for value in (*graph.inputs, *results) if value.dtype is DType.FLOAT32]


def _add_absmax_output(node: Node, opset: int) -> tuple[Value, list[Value]] | None:
    """Give an If, Loop or Scan one more result, since a runtime returns no value from inside a subgraph.

    Returns that result, and the values whose absmax its last axis holds.
    """
    if standard_op(node) not in _CONTROL_FLOW or opset < 9:
        return None
    parts = {graph: _add_absmax_nodes(graph, opset) for graph in node.subgraphs()}
    covered = [value for part in parts.values() for _, values in part for value in values]
    if not covered:
        return None
    for graph in parts:
        pieces = [
            maxima if owner is graph else _constant([_UNSEEN] * len(values))
            for owner, part in parts.items()
            for maxima, values in part
        ]
        graph.add_output(graph.add("Concat", pieces, {"axis": 0}).output, Port("peaks", DType.FLOAT32))
    for name in node.attrs.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attrs[name] += (0,)
    node.outputs.append(report := Value("", node))
    report.dtype = DType.FLOAT32
    return report, covered


def _add_absmax_nodes(graph: Graph, opset: int) -> list[tuple[Value, list[Value]]]:
    """Add nodes that compute the absmax of a subgraph's values. Returns each vector with its values."""

    def add(op: str, *operands: Value, **attrs: Any) -> Value:
        return graph.add(op, operands, attrs).output

    def columns(rows: Value, width: int) -> Value:
        table = add("Reshape", rows, _constant([-1, width], DType.INT64))
        padded = add("Concat", table, _constant([[_UNSEEN] * width]), axis=0)
        return add("ReduceMax", padded, _constant([0], DType.INT64), keepdims=0)

    own = _own_values(graph)
    reports = filter(None, [_add_absmax_output(node, opset) for node in [*graph.nodes]])
    found = [(columns(report, len(values)), values) for report, values in reports]
    for value in own:
        size = add("Abs", value)
        finite = add("Where", add("Less", size, _constant(np.inf)), size, _constant(_UNSEEN))
        found.append((columns(finite, 1), [value]))
    return found


def _constant(values: Any, dtype: DType = DType.FLOAT32) -> Value:
    return constant(Tensor.of(values, dtype))


def _read_stats(worker: Worker, names: list[tuple[str, bool]]) -> list[Stats | None]:
    runs = worker.values
    return [merged(stats_of(run[name], with_min) for run in runs if name in run) for name, with_min in names]


def _take_outputs(worker: Worker, names: dict[str, str]) -> list[Feed]:
    runs, worker.values = worker.values, []
    return [{name: run[held] for name, held in names.items() if held in run} for run in runs]


def _read_absmax(worker: Worker, name: str, width: int) -> list[float]:
    tables = [run[name].reshape(-1, width) for run in worker.values if name in run]
    maxima: list[float] = np.concatenate([np.full((1, width), _UNSEEN), *tables]).max(axis=0).tolist()
    return maxima
