"""Keep a model that onnxruntime ran running in its new opset, whose operators may have fewer kernels."""

from graphopt.graph.ir import Model, Node
from graphopt.graph.signatures import NEWEST_OPSET, data_type
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.engine import RuleIndex, try_rule
from graphopt.runtimes.support import ONNXRUNTIME

#: ONNX has retired these operators, and a move replaces them with their successors.
_REPLACED = {"Scatter", "Upsample"}


def loadable_opset(model: Model, target: int) -> tuple[int, list[str]]:
    """The opset nearest to `target` at which onnxruntime still loads the model, and why if it is another."""
    ops = {node.op for node in model.graph.walk() if not node.domain} - _REPLACED
    last = min([target, *(opset for opset in map(ONNXRUNTIME.last_opset, ops) if opset >= model.opset)])
    if last == target or target > NEWEST_OPSET:  # `convert_opset` refuses the latter
        return target, []
    names = ", ".join(sorted(op for op in ops if ONNXRUNTIME.last_opset(op) == last))
    return last, [f"The model has opset {last}, not {target}: onnxruntime cannot run {names} in a later one."]


def runs(node: Node, opset: int) -> bool:
    return opset >= ONNXRUNTIME.opsets[0] and not ONNXRUNTIME.lacks_kernel(node, opset)


def keep_running(model: Model, nodes: list[Node]) -> dict[Node, str]:
    """Rewrite those of these moved nodes that lost their kernel. Returns a reason for each that remains."""
    # An operator that runs in no type at all is for `loadable_opset` to avoid, if the caller wants that.
    lost = [n for n in nodes if not runs(n, model.opset) and ONNXRUNTIME.forms(n.op, model.opset)]
    if lost:
        index, editor = RuleIndex(topic_rules("kernels")), Editor(model, Target(), Log())
        for node in lost:
            for rule, output in index.candidates(node):
                if not node.alive or try_rule(editor, rule, node, output):
                    break
    return {n: f"onnxruntime cannot run it there on {data_type(n, model.opset)}" for n in lost if n.alive}
