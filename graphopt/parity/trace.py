"""Error and value range at each node of a model, for plotting."""

import numpy as np

from graphopt.graph.ir import Model
from graphopt.parity.difference import Tolerance, difference
from graphopt.parity.pairing import pair
from graphopt.parity.stepper import Stepper, prepared
from graphopt.parity.summary import Summary, summarize_steps
from graphopt.parity.verdict import Feed, TracePoint
from graphopt.runtimes.runtime import Runtime


def trace(a: Model, b: Model | None, feed: Feed, runtime: Runtime) -> tuple[TracePoint, ...]:
    """Each model runs by itself, so errors build up as in use. They are measured on a sample of elements."""
    a = prepared(a, feed)
    first = summarize_steps(Stepper(a, [feed], runtime))
    second = {}
    if b is not None:
        b = prepared(b, feed)
        pairing = pair(a, b)
        summaries = summarize_steps(Stepper(b, [feed], runtime))
        second = {
            u: summaries[v][0] for v, u in (*pairing.partners.items(), *pairing.claims) if v in summaries
        }
    points = []
    for node in a.graph.nodes:
        for value in node.outputs[:1]:
            if value in first and (own := first[value][0]).sample.dtype.kind == "f":
                error = _error(own, second[value]) if value in second else None
                points.append(TracePoint(node.name, node.op, own.low, own.high, own.non_finite, error))
    return tuple(points)


def _error(want: Summary, got: Summary) -> float:
    if want.shape != got.shape or bool(want.non_finite) != bool(got.non_finite):
        return np.inf
    return difference(want.sample, got.sample, Tolerance(0.0, whole=True)).error
