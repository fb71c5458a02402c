"""Keep a model that onnxruntime ran running in its new opset, whose operators may have fewer kernels."""

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.draft import OLDEST_OPSET
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.engine import RuleIndex, try_rule
from graphopt.rewrites.promotion.missing_kernels import data_type, lacks_kernel

#: The last opset in which onnxruntime runs each of these operators.
STRANDED = {
    **dict.fromkeys(("Bernoulli", "GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign"), 21),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), 21),
    "Swish": 24,
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), 27),
    **dict.fromkeys(("Optional", "OptionalGetElement", "OptionalHasElement"), 27),
}
# These have no float64 kernel. onnxruntime runs their definitions instead, which exist in a few opsets only.
_FLOAT64_OPSETS = {
    **dict.fromkeys(("Elu", "HardSigmoid", "HardSwish", "Mish", "Selu"), range(18, 19)),
    **dict.fromkeys(("Softplus", "Softsign", "ThresholdedRelu"), range(18, 19)),
    **dict.fromkeys(("LeakyRelu", "PRelu"), range(16, 19)),
}


def loadable_opset(model: Model, target: int) -> tuple[int, list[str]]:
    """The opset nearest to `target` at which onnxruntime still loads the model, and why if it is another."""
    ops = {node.op for node in model.graph.walk() if not node.domain} & STRANDED.keys()
    last = min([target, *(STRANDED[op] for op in ops if STRANDED[op] >= model.opset)])
    if last == target:
        return target, []
    names = ", ".join(sorted(op for op in ops if STRANDED[op] == last))
    return last, [f"The model has opset {last}, not {target}: onnxruntime cannot run {names} in a later one."]


def runs(node: Node, opset: int) -> bool:
    if node.op in _FLOAT64_OPSETS and data_type(node, opset) is DType.FLOAT64:
        return opset in _FLOAT64_OPSETS[node.op]
    return opset >= OLDEST_OPSET and not lacks_kernel(node, opset)


def keep_running(model: Model, nodes: list[Node]) -> dict[Node, str]:
    """Rewrite those of these moved nodes that lost their kernel. Returns a reason for each that remains."""
    lost = [node for node in nodes if not runs(node, model.opset)]
    if lost:
        index, editor = RuleIndex(topic_rules("kernels")), Editor(model, Target(), Log())
        for node in lost:
            for rule, output in index.candidates(node):
                if not node.alive or try_rule(editor, rule, node, output):
                    break
    return {n: f"onnxruntime cannot run it there on {data_type(n, model.opset)}" for n in lost if n.alive}
