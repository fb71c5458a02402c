"""Run a conversion with every node's result rounded, and if it is far off, find what else needs float32."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import PRECISION, DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import EXACT, HEAVY
from graphopt.parity.difference import Tolerance, difference
from graphopt.precision.calibration import Calibration
from graphopt.precision.formulas import formulas
from graphopt.precision.narrow import narrowed_copy
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import Convert
from graphopt.precision.sensitivity import sensitive_places
from graphopt.runtimes.runtime import Runtime

#: Where the target is out of reach, more float32 must divide the error by this much to be worth its cost.
_MIN_GAIN = 1.3
#: A model that stays this many times above the target amplifies any rounding, and more float32 only costs.
_UNSTABLE = 8
_SEGMENTS = 10


@dataclass(frozen=True, slots=True)
class Trial:
    #: The nodes that keep float32 besides those that must.
    kept: frozenset[Node]
    error: float


def best_trial(
    model: Model, ranges: Ranges, measured: Calibration, wide: Set[Node], convert: Convert, runtime: Runtime
) -> Trial | None:
    """Try keeping ever more nodes in float32 besides the `wide` ones. None if no trial could run."""
    target = target_error(ranges.half)
    improved: list[Trial] = []
    try:
        for stage in (_no_more, _sensitive, _light_nodes, _segments):
            base, trials = improved[-1].kept if improved else frozenset[Node](), []
            for nodes in stage(model, ranges):
                kept = base | nodes
                copy = narrowed_copy(model, ranges, {*wide, *kept}, convert)
                trials.append(Trial(kept, _error(copy, measured, runtime)))
                if trials[-1].error <= target:
                    return trials[-1]
            found = min(trials, key=lambda trial: trial.error, default=None)
            if found and (not improved or found.error * _MIN_GAIN < improved[-1].error):
                improved.append(found)
    except CannotVerifyError:  # the check will say why
        pass
    return improved[-1 if improved[-1].error < _UNSTABLE * target else 0] if improved else None


def target_error(half: DType) -> float:
    """The relative L2 error that is good enough: 30 roundings, or 1.5e-2 for float16."""
    return 30 * 2.0 ** -PRECISION[half]


def _error(model: Model, measured: Calibration, runtime: Runtime) -> float:
    fit = Tolerance(0.0, whole=True)
    runs = zip(measured.outputs, runtime.run_model(model, measured.feeds), strict=True)
    return max((difference(want[k], got[k], fit).error for want, got in runs for k in want), default=0)


def _no_more(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    yield set()


def _sensitive(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    places = sensitive_places(model, ranges)
    for count in sorted({math.ceil(len(places) / part) for part in (8, 3, 1)} - {0}):
        yield set[Node]().union(*places[:count])


def _light_nodes(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    """Activations and residual sums, whose roundings add up in a deep model."""
    if activations := {node for formula in formulas(model) for node in formula}:
        yield activations
    light = {node for node in model.graph.walk() if node.op not in HEAVY | EXACT}
    yield {node for node in light if _is_residual(node) or node.op.endswith("Normalization")}
    yield light


def _is_residual(node: Node) -> bool:
    return node.op in ("Add", "Sum") and all(value and value.const is None for value in node.inputs)


def _segments(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    """Each tenth of the layers, with the nodes between them."""
    nodes = [*model.graph.walk()]
    layers = [k for k, node in enumerate(nodes) if node.op in HEAVY]
    starts = layers[:: max(len(layers) // _SEGMENTS, 1)][1:]
    if starts:
        yield from ({*nodes[a:b]} for a, b in zip([0, *starts], [*starts, len(nodes)], strict=True))
