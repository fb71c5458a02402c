"""Move a model to another opset, node for node, or say which node cannot move and why.

A node takes the steps that `changes` lists for each version that it crosses. Then `signatures` holds it to
the target's attributes, inputs and types. `normal_form` already hides the attributes that became inputs.
"""

from graphopt.errors import UsageError
from graphopt.formats.graph import Model, Node
from graphopt.formats.operators import NEWEST_OPSET, schema
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.draft import OLDEST_OPSET, Draft
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.engine import RuleIndex, try_rule
from graphopt.rewrites.interface import declare_output_sizes
from graphopt.rewrites.opsets.changes import steps_for
from graphopt.rewrites.opsets.control import declare_results
from graphopt.rewrites.opsets.knowledge import Constants, infer_with_loop_ranks
from graphopt.rewrites.opsets.move import Move, NoEquivalentError
from graphopt.rewrites.opsets.signatures import conform, unwritable_output
from graphopt.rewrites.passes.redundancy import remove_dead_code
from graphopt.rewrites.promotion.missing_kernels import data_type, lacks_kernel
from graphopt.rewrites.promotion.validity import well_typed
from graphopt.rewrites.shapes import MALFORMED, infer

#: The oldest IR version that may hold each opset, from the opset on which it is needed.
_IR_VERSIONS = {9: 4, 10: 5, 11: 6, 12: 7, 15: 8, 19: 9, 21: 10, 23: 11, 24: 12, 25: 13, 28: 14}

#: The last opset in which onnxruntime runs each of these operators.
STRANDED = {
    **dict.fromkeys(("Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"), 21),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 21),
    "Swish": 24,
}


def loadable_opset(model: Model, target: int) -> tuple[int, list[str]]:
    """The opset nearest to `target` at which onnxruntime still loads the model, and why if it is another."""
    ops = {node.op for node in model.graph.walk() if not node.domain} & STRANDED.keys()
    last = min([target, *(STRANDED[op] for op in ops if STRANDED[op] >= model.opset)])
    if last == target:
        return target, []
    why = (
        f"onnxruntime cannot run {', '.join(sorted(op for op in ops if STRANDED[op] == last))} in a later one"
    )
    return last, [f"The model has opset {last}, not {target}: {why}."]


def convert_opset(model: Model, target: int) -> None:
    """Change an inlined model in place. After a UsageError it is half converted, and of no use."""
    if not OLDEST_OPSET <= target <= NEWEST_OPSET:
        raise UsageError(f"--opset must be between {OLDEST_OPSET} and {NEWEST_OPSET}")
    source = model.opsets.get("", target)
    if source > NEWEST_OPSET:
        raise UsageError(
            f"the model's opset {source} is newer than graphopt knows, so it cannot be converted"
        )
    infer_with_loop_ranks(model)
    nodes = [n for n in model.graph.walk() if not n.domain and schema(n.op, source) and source != target]
    resized = source < 22 <= target and any(node.attrs.get("ceil_mode") for node in nodes)
    ran = [node for node in nodes if target < source and not lacks_kernel(node, source)]
    for node in nodes if target < source else ():
        declare_results(node)
    constants = Constants(nodes, source)
    refusals = {node: reason for node in nodes if (reason := _convert(node, constants, source, target))}
    if refusals:  # a node that no output depends on does not stop the move
        remove_dead_code(Editor(model, Target(), Log()))
    model.opsets[""] = target
    model.ir_version = max([model.ir_version, *(ir for first, ir in _IR_VERSIONS.items() if first <= target)])
    refusals |= _keep_kernels(model, [node for node in ran if node.alive and node not in refusals])
    if left := [message for node, message in refusals.items() if node.alive]:
        more = len(left) - 1
        raise UsageError(left[0] + f" ({more} more node{'s' * (more > 1)} cannot move either)" * bool(more))
    if target < source and (reason := unwritable_output(model)):
        raise UsageError(reason)
    if resized:  # the outputs' sizes may have been declared with a window that opset 22 does not count
        infer(model)
        declare_output_sizes(model)


def _convert(node: Node, constants: Constants, source: int, target: int) -> str | None:
    """Move one node. Returns the start of a message if it has no equivalent."""
    if schema(node.op, source) is schema(node.op, target):
        return None
    name, results = str(node), [*node.outputs]
    move = Move(node, Draft(node, target), constants, node.op, source, target)
    # A node that is ill-typed already is left to `promote-types`, which runs after a move up.
    typed = target < source or well_typed(node, source)
    try:
        for version in range(source + 1, target + 1) if move.up else range(source, target, -1):
            for step in steps_for(node.op, version, move.up):
                step(move)
        conform(move, typed)
    except NoEquivalentError as error:
        reason = str(error)
    except MALFORMED:
        reason = "its inputs or attributes do not fit the operator there"
    else:
        return None
    return None if constants.fold(results, node) else f"{name} has no equivalent in opset {target}: {reason}"


def _keep_kernels(model: Model, nodes: list[Node]) -> dict[Node, str]:
    """Give the nodes that onnxruntime ran in the newer opset a form that it runs in the older one."""
    refusals, opset = {}, model.opset
    if lost := [node for node in nodes if lacks_kernel(node, opset)]:
        index, editor = RuleIndex(topic_rules("kernels")), Editor(model, Target(), Log())
        for node in lost:
            if node.alive and not any(try_rule(editor, rule, node, k) for rule, k in index.candidates(node)):
                refusals[node] = (
                    f"{node} has no equivalent in opset {opset}: onnxruntime cannot run it there on "
                    f"{data_type(node, opset)}"
                )
    return refusals
