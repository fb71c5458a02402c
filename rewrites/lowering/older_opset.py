"""Move a model to an older opset, and take apart the nodes that have no equivalent there."""

from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Log
from graphopt.rewrites.lowering.candidate import abandon
from graphopt.rewrites.lowering.retyping import Retyping
from graphopt.rewrites.lowering.search import Search
from graphopt.rewrites.opsets import convert_opset, move_nodes
from graphopt.rewrites.opsets.loop_ranks import infer_with_loop_ranks
from graphopt.rewrites.passes.folding import FOLD_CONSTANTS
from graphopt.rewrites.simplify import apply_rules


def lower_opset(model: Model, opset: int, selection: Selection, log: Log) -> None:
    """The model is inlined. Raises `UsageError` for a node that can neither move nor be replaced."""

    def immovable(part: Model) -> dict[Node, float]:
        copy = part.clone()
        originals = dict(zip(copy.graph.walk(), part.graph.walk(), strict=True))
        infer_with_loop_ranks(copy)
        stuck = move_nodes(copy, opset, Log())
        abandon(copy.graph)
        return {node: 1.0 for twin, node in originals.items() if twin in stuck}

    if immovable(model):
        if FOLD_CONSTANTS in selection:  # most replacements need their settings constant
            log.extend(apply_rules(model, [FOLD_CONSTANTS]))
        infer_with_loop_ranks(model)
        # Only a target is reason enough to change the meaning.
        Search(immovable, selection.without_liberties(), Retyping(model, {}, narrows=False)).lower(model, log)
        infer(model)
    convert_opset(model, opset, log)
