"""Run a conversion under true rounding, and if it loses too much, find what else must keep float32."""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import PRECISION, DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import EXACT, HEAVY
from graphopt.parity.difference import Tolerance, difference
from graphopt.precision.amplifiers import amplifiers
from graphopt.precision.calibration import Calibration
from graphopt.precision.formulas import formulas
from graphopt.precision.ranges import Ranges
from graphopt.runtimes.runtime import Runtime

#: Short of the target, more float32 is worth having only if it divides the error by this much.
_GAIN = 1.3
_HOPELESS = 8
_STRETCHES = 10


@dataclass(frozen=True, slots=True)
class Trial:
    #: The nodes that keep float32 besides those that must.
    kept: frozenset[Node]
    error: float


def best_trial(
    model: Model,
    ranges: Ranges,
    measured: Calibration,
    convert: Callable[[Set[Node]], Model],
    runtime: Runtime,
) -> Trial | None:
    """`convert` makes a converted copy in which some more nodes keep float32. None if nothing could run."""
    target = target_error(ranges.half)
    gains: list[Trial] = []
    try:
        for stage in (_nothing, _suspects, _light_nodes, _stretches):
            base, trials = gains[-1].kept if gains else frozenset[Node](), []
            for nodes in stage(model, ranges):
                kept = base | nodes
                trials.append(Trial(kept, _error(convert(kept), measured, runtime)))
                if trials[-1].error <= target:
                    return trials[-1]
            found = min(trials, key=lambda trial: trial.error, default=None)
            if found and (not gains or found.error * _GAIN < gains[-1].error):
                gains.append(found)
    except CannotVerifyError:  # the check will say why
        pass
    # A model that is far off whatever is done amplifies any rounding, and more float32 only costs.
    return gains[-1 if gains[-1].error < _HOPELESS * target else 0] if gains else None


def target_error(half: DType) -> float:
    """The relative L2 error that is good enough: 30 roundings, or 1.5e-2 for float16."""
    return 30 * 2.0 ** -PRECISION[half]


def _error(model: Model, measured: Calibration, runtime: Runtime) -> float:
    fit = Tolerance(0.0, whole=True)
    runs = zip(measured.outputs, runtime.run_model(model, measured.feeds), strict=True)
    return max((difference(want[k], got[k], fit).error for want, got in runs for k in want), default=0)


def _nothing(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    yield set()


def _suspects(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    suspects = amplifiers(model, ranges)
    for count in sorted({math.ceil(len(suspects) / part) for part in (8, 3, 1)} - {0}):
        yield set[Node]().union(*suspects[:count])


def _light_nodes(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    """Activations and residual sums, whose roundings add up in a deep model."""
    if activations := {node for formula in formulas(model) for node in formula}:
        yield activations
    light = {node for node in model.graph.walk() if node.op not in HEAVY | EXACT}
    yield {node for node in light if _is_residual(node) or node.op.endswith("Normalization")}
    yield light


def _is_residual(node: Node) -> bool:
    return node.op in ("Add", "Sum") and all(value and value.const is None for value in node.inputs)


def _stretches(model: Model, ranges: Ranges) -> Iterator[set[Node]]:
    """Each tenth of the layers, with the nodes between them."""
    nodes = [*model.graph.walk()]
    layers = [k for k, node in enumerate(nodes) if node.op in HEAVY]
    starts = layers[:: max(len(layers) // _STRETCHES, 1)][1:]
    if starts:
        yield from ({*nodes[a:b]} for a, b in zip([0, *starts], [*starts, len(nodes)], strict=True))
