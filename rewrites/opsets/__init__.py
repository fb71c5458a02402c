"""Move a model to another opset, node for node, or say which node cannot move and why.

A node takes the steps that `changes` lists for each version that it crosses. Then `signatures` holds it to
the target's attributes, inputs and types. Inference has already made inputs of what `MOVED` lists.
"""

from graphopt.errors import UsageError
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.signatures import NEWEST_OPSET, data_type, schema
from graphopt.graph.vendors import ML
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.draft import OLDEST_OPSET, Draft
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import RuleIndex, try_rules
from graphopt.rewrites.interface import declare_output_sizes
from graphopt.rewrites.opsets.changes import steps_for
from graphopt.rewrites.opsets.constants import Constants
from graphopt.rewrites.opsets.control import declare_results
from graphopt.rewrites.opsets.loop_ranks import infer_with_loop_ranks
from graphopt.rewrites.opsets.move import Move, NoEquivalentError
from graphopt.rewrites.opsets.signatures import conform, unwritable_output
from graphopt.rewrites.passes.redundancy import remove_dead_code
from graphopt.rewrites.promotion.validity import well_typed
from graphopt.runtimes.support import ONNXRUNTIME

#: The oldest IR version that may hold each opset, from the opset on which it is needed.
_IR_VERSIONS = {9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}
_ML_IR_VERSIONS = {2: 6, 3: 8, 4: 9, 5: 10}
#: The same for element types, which ONNX numbers in the order in which they came.
_TYPE_IR_VERSIONS = {
    DType.FLOAT8_E4M3FN: 9,
    DType.UINT4: 10,
    DType.FLOAT4_E2M1FN: 11,
    DType.FLOAT8_E8M0FNU: 12,
    DType.UINT2: 13,
    DType.FLOAT6_E2M3FN: 14,
}
#: ONNX has retired these operators, and a move replaces them with their successors.
_REPLACED = {"Scatter", "Upsample"}


def convert_opset(model: Model, target: int, log: Log | None = None) -> None:
    """Change an inlined model in place. After a UsageError it is half converted, and of no use.

    `log` gets the rules that fire for nodes which lose their kernel.
    """
    if not OLDEST_OPSET <= target <= NEWEST_OPSET:
        raise UsageError(f"--opset must be between {OLDEST_OPSET} and {NEWEST_OPSET}")
    source = model.opsets.get("", target)
    if source > NEWEST_OPSET:
        raise UsageError(
            f"the model's opset {source} is newer than graphopt knows, so it cannot be converted"
        )
    infer_with_loop_ranks(model)
    if source != target:
        _convert_nodes(model, source, target, log or Log())
    model.opsets[""] = target
    model.ir_version = max(model.ir_version, _ir_version_for(target))


def lower_ir_version(model: Model) -> None:
    """To the oldest that holds the model's opset and all else that is in it."""
    needed = [_ir_version_for(model.opset), 4]  # before IR 4, each weight has to be an input too
    needed += [6] * bool(getattr(model.graph.source, "sparse_initializer", ()))
    needed += [10] * bool(model.functions) + [11] * bool(getattr(model.source, "configuration", ()))
    needed += [_ML_IR_VERSIONS.get(model.opsets.get(ML, 1), 0)]
    # An operator of another domain may take a type that the standard ones gain only later.
    values = (v for node in model.graph.walk() for v in (*node.inputs, *node.outputs) if v)
    for dtype in {value.dtype for value in (*values, *model.graph.inputs)}:
        needed += (ir for first, ir in _TYPE_IR_VERSIONS.items() if dtype >= first)
    model.ir_version = min(model.ir_version, max(needed))


def newest_ml_opset(ir_version: int) -> int:
    """Of the domain ai.onnx.ml, for a runtime that loads this IR version."""
    return max((opset for opset, ir in _ML_IR_VERSIONS.items() if ir <= ir_version), default=1)


def _ir_version_for(opset: int) -> int:
    return max((ir for first, ir in _IR_VERSIONS.items() if first <= opset), default=0)


def _convert_nodes(model: Model, source: int, target: int, log: Log) -> None:
    names = {node: str(node) for node in model.graph.walk()}
    resized = source < 22 <= target and any(node.attrs.get("ceil_mode") for node in names)
    if refusals := move_nodes(model, target, log):
        (first, reason), more = next(iter(refusals.items())), len(refusals) - 1
        others = f" ({more} more node{'s' * (more > 1)} cannot move either)" * bool(more)
        raise UsageError(f"{names[first]} has no equivalent in opset {target}: {reason}{others}")
    if target < source and (message := unwritable_output(model)):
        raise UsageError(message)
    if resized:  # the outputs' sizes may have been declared with a window that opset 22 does not count
        infer(model)
        declare_output_sizes(model)


def move_nodes(model: Model, target: int, log: Log) -> dict[Node, str]:
    """Move each node of an inferred model. Returns those that cannot move, each with the reason."""
    source = model.opset
    nodes = [node for node in model.graph.walk() if not node.domain and schema(node.op, source)]
    # An ill-typed node is left to `promote-types`, which runs after a move up and before a move down.
    typed = {node for node in nodes if target < source or well_typed(node, source)}
    ran = [node for node in nodes if node in typed and _runs(node, source)]
    constants, refusals = Constants(nodes, source), {}
    for node in nodes:
        if target < source:
            declare_results(node)
        # A node in a subgraph is gone if the node that held the subgraph was folded away.
        if node.alive and schema(node.op, source) is not schema(node.op, target):
            move = Move(node, Draft(node, target), constants, node.op, source, target)
            if reason := _convert(move, node in typed):
                refusals[node] = reason
    if refusals:  # a node that no output depends on does not stop the move
        remove_dead_code(Editor(model, Constraints(), Log()))
    model.opsets[""] = target
    refusals |= _keep_running(model, [node for node in ran if node.alive and node not in refusals], log)
    return {node: reason for node, reason in refusals.items() if node.alive}


def _convert(move: Move, typed: bool) -> str | None:
    """Move one node. If it has no equivalent and cannot be folded to constants, return the reason."""
    node, results = move.node, [*move.node.outputs]
    crossed = range(move.source + 1, move.target + 1) if move.up else range(move.source, move.target, -1)
    try:
        for version in crossed:
            for step in steps_for(node.op, version, move.up):
                step(move)
        conform(move, typed)
    except NoEquivalentError as error:
        reason = str(error)
    except (UnknownError, LookupError, TypeError, ValueError):  # a wrong rank, or an attribute's length
        reason = "its inputs or attributes do not fit the operator there"
    else:
        return None
    return None if move.constants.fold(results, node) else reason


def loadable_opset(model: Model, target: int) -> tuple[int, list[str]]:
    """The opset nearest to `target` at which onnxruntime still loads the model, and why if it is another."""
    ops = {node.op for node in model.graph.walk() if not node.domain} - _REPLACED
    last = min([target, *(opset for opset in map(ONNXRUNTIME.last_opset, ops) if opset >= model.opset)])
    if last == target or target > NEWEST_OPSET:  # `convert_opset` refuses the latter
        return target, []
    names = ", ".join(sorted(op for op in ops if ONNXRUNTIME.last_opset(op) == last))
    return last, [f"The model has opset {last}, not {target}: onnxruntime cannot run {names} in a later one."]


def _runs(node: Node, opset: int) -> bool:
    return opset >= ONNXRUNTIME.opsets[0] and not ONNXRUNTIME.lacks_kernel(node, opset)


def _keep_running(model: Model, nodes: list[Node], log: Log) -> dict[Node, str]:
    """Rewrite the nodes that have no kernel in the new opset. Returns a reason for each that remains."""
    # An operator that runs in no type at all is for `loadable_opset` to avoid, if the caller wants that.
    lost = [n for n in nodes if not _runs(n, model.opset) and ONNXRUNTIME.forms(n.op, model.opset)]
    if lost:
        index, editor = RuleIndex(topic_rules("kernels")), Editor(model, Constraints(), log)
        for node in lost:
            if node.alive:
                try_rules(editor, index, node)
    return {n: f"onnxruntime cannot run it there on {data_type(n, model.opset)}" for n in lost if n.alive}
