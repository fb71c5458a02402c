"""With `--max-error`, choose the parts of a model that a conversion to half precision leaves in float32."""

from collections.abc import Callable, Mapping, Set

from graphopt.graph.ir import Model, Node
from graphopt.graph.records import HEAVY
from graphopt.parity.budget import Budget, Error
from graphopt.precision.calibration import Calibration
from graphopt.precision.narrow import narrowed_copy
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import Convert
from graphopt.precision.search import Change, Search
from graphopt.runtimes.runtime import Runtime

#: Each part takes a conversion and a run to measure, so a deep model's layers are taken several at a time.
_MOST_PARTS = 24

Part = frozenset[Node]


def kept_for(
    budget: Budget,
    model: Model,
    ranges: Ranges,
    measured: Calibration,
    wide: Set[Node],
    convert: Convert,
    runtime: Runtime,
    progress: Callable[[str], None],
) -> tuple[set[Node], Error]:
    """The nodes that keep float32 besides the `wide` ones, and the error then, perhaps over the budget."""
    parts = _parts(model)

    def kept(choice: Mapping[Part, bool]) -> set[Node]:
        return {node for part in parts if part not in choice for node in part}

    def outputs(choice: Mapping[Part, bool]) -> list[dict[str, object]]:
        progress(f"Trying {len(choice)} of {len(parts)} parts in {ranges.half}")
        return runtime.run_model(
            narrowed_copy(model, ranges, {*wide, *kept(choice)}, convert), measured.feeds
        )

    def error(choice: Mapping[Part, bool]) -> Error:
        return budget.error(measured.outputs, outputs(choice))

    if (whole := error(dict.fromkeys(parts, True))).bound <= budget.limit:
        return set(), whole
    changes = [
        Change(part, True, _bytes(part), budget.damage(measured.outputs, outputs({part: True})))
        for part in parts
    ]
    best = Search(changes, error, budget.limit).best()
    return kept(best.choice), best.error


def _parts(model: Model) -> list[Part]:
    """Runs of nodes that each start at a layer."""
    nodes = [*model.graph.walk()]
    layers = [k for k, node in enumerate(nodes) if node.op in HEAVY]
    starts = layers[:: -(-len(layers) // _MOST_PARTS) or 1][1:]
    return [frozenset(nodes[a:b]) for a, b in zip([0, *starts], [*starts, len(nodes)], strict=True)]


def _bytes(part: Part) -> int:
    return len(part) + sum(
        value.const.nbytes for node in part for value in node.inputs if value and value.const
    )
