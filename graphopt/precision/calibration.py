"""Measure how large a model's float32 values get, those in subgraphs included."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.records import REARRANGING
from graphopt.graph.tensor import Tensor
from graphopt.parity.inputs import input_sets
from graphopt.parity.stepper import Stepper, key, prepared
from graphopt.parity.verdict import Feed, Settings
from graphopt.precision.hazards import pole_operand
from graphopt.precision.operands import among, operator, upstream
from graphopt.precision.ranges import Span, span_of
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.worker import Worker

#: The peak of a value in a branch that was not taken.
_UNSEEN = -1.0


@dataclass(frozen=True, slots=True)
class Calibration:
    spans: dict[Value, Span]
    feeds: Sequence[Feed] = ()
    #: What the model gave for each feed.
    outputs: Sequence[Feed] = ()
    #: Why some or all of the model could not run.
    failure: str = ""


def calibrate(model: Model, settings: Settings, runtime: Runtime) -> Calibration:
    """Run an inferred model on the given inputs, or on generated ones."""
    found = Calibration({})
    try:
        found = _measure(model, input_sets(model, settings), runtime)
        if found.failure and not settings.inputs:  # searching for inputs that the model takes costs more runs
            found = _measure(model, input_sets(model, settings, runtime), runtime)
    except CannotVerifyError as error:
        return replace(found, failure=found.failure or str(error))
    return found


def _measure(model: Model, feeds: Sequence[Feed], runtime: Runtime) -> Calibration:
    copy = prepared(model, feeds[0])
    twins = [*zip(_values(copy.graph), _values(model.graph), strict=True)]
    original = dict(twins)
    watched = {v for v in _own_values(copy.graph) if operator(v.producer) not in REARRANGING}
    poles = upstream(filter(None, map(pole_operand, copy.graph.nodes)), among(REARRANGING))
    reports = dict(filter(None, (_report_peaks(node, copy.opset) for node in [*copy.graph.nodes])))
    spans = {
        value: span
        for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True)
        if port.default is not None
        and port.dtype is DType.FLOAT32
        and (span := span_of(port.default.array()))
    }
    ports = zip(copy.graph.output_ports, copy.graph.outputs, strict=True)
    results = {port.name: value for port, value in ports if value.producer}
    stepper, wanted, fresh = (
        Stepper(copy, feeds, runtime),
        {*watched, *reports, *results.values()},
        [*copy.graph.inputs],
    )
    for nodes in stepper.steps(wanted):
        fresh += [value for node in nodes for value in node.outputs]
        plain = [value for value in fresh if value in watched]
        for value, span in zip(
            plain, runtime.call(_spans, [(key(v), v in poles) for v in plain]), strict=True
        ):
            spans |= {original[value]: span} if span else {}
        for report in reports.keys() & set(fresh):
            peaks = runtime.call(_peaks, key(report), len(reports[report]))
            spans |= {
                original[v]: Span(peak) for v, peak in zip(reports[report], peaks, strict=True) if peak >= 0
            }
        wanted.difference_update({*fresh} - {*results.values()})
        fresh = []
    outputs = runtime.call(_take, {name: key(value) for name, value in results.items()})
    return Calibration(spans, feeds, outputs, next(map(str, stepper.broken.values()), ""))


def _values(graph: Graph) -> list[Value]:
    return [v for g in graph.graphs() for v in (*g.inputs, *(v for node in g.nodes for v in node.outputs))]


def _own_values(graph: Graph) -> list[Value]:
    results = (v for node in graph.nodes for v in node.outputs if v.uses)
    return [value for value in (*graph.inputs, *results) if value.dtype is DType.FLOAT32]


def _report_peaks(node: Node, opset: int) -> tuple[Value, list[Value]] | None:
    """Give an If, Loop or Scan one more result, whose last axis holds the peaks of the values inside it."""
    if operator(node) not in ("If", "Loop", "Scan") or opset < 9:
        return None
    parts = {graph: _peaks_in(graph, opset) for graph in node.subgraphs()}
    covered = [value for part in parts.values() for _, values in part for value in values]
    if not covered:
        return None
    for graph in parts:
        pieces = [
            peaks if owner is graph else _floats([_UNSEEN] * len(values))
            for owner, part in parts.items()
            for peaks, values in part
        ]
        graph.add_output(graph.add("Concat", pieces, {"axis": 0}).output, Port("peaks", DType.FLOAT32))
    for name in node.attrs.keys() & {"scan_output_axes", "scan_output_directions"}:
        node.attrs[name] += (0,)
    node.outputs.append(report := Value("", node))
    report.dtype = DType.FLOAT32
    return report, covered


def _peaks_in(graph: Graph, opset: int) -> list[tuple[Value, list[Value]]]:
    """Vectors of peaks, each with the values that it describes."""

    def add(op: str, *operands: Value, **attrs: Any) -> Value:
        return graph.add(op, operands, attrs).output

    def columns(rows: Value, width: int) -> Value:
        table = add("Reshape", rows, _integers([-1, width]))
        padded = add("Concat", table, _floats([[_UNSEEN] * width]), axis=0)
        return add("ReduceMax", padded, _integers([0]), keepdims=0)

    own = _own_values(graph)
    reports = filter(None, [_report_peaks(node, opset) for node in [*graph.nodes]])
    found = [(columns(report, len(values)), values) for report, values in reports]
    for value in own:
        size = add("Abs", value)
        finite = add("Where", add("Less", size, _floats(np.inf)), size, _floats(_UNSEEN))
        found.append((columns(finite, 1), [value]))
    return found


def _floats(values: Any) -> Value:
    return constant(Tensor.of(values, DType.FLOAT32))


def _integers(values: list[int]) -> Value:
    return constant(Tensor.of(values, DType.INT64))


def _spans(worker: Worker, names: list[tuple[str, bool]]) -> list[Span | None]:
    found = []
    for name, with_least in names:
        spans = [span for run in worker.values if name in run and (span := span_of(run[name], with_least))]
        found.append(reduce(or_, spans) if spans else None)
    return found


def _take(worker: Worker, names: dict[str, str]) -> list[Feed]:
    runs, worker.values = worker.values, []
    return [{name: run[held] for name, held in names.items() if held in run} for run in runs]


def _peaks(worker: Worker, name: str, width: int) -> list[float]:
    tables = [run[name].reshape(-1, width) for run in worker.values if name in run]
    peaks: list[float] = np.concatenate([np.full((1, width), _UNSEEN), *tables]).max(axis=0).tolist()
    return peaks
