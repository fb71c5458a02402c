"""Compute now what would be the same on every run."""

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, HALVES
from graphopt.graph.ir import Node, constant
from graphopt.graph.records import BROADCASTING, REDUCTIONS, UNARY
from graphopt.graph.shapes.facts import MAX_ELEMENTS
from graphopt.graph.signatures import signature_of
from graphopt.graph.tensor import LARGE, Tensor
from graphopt.rewrites.editor import MAX_GROWTH_EACH
from graphopt.rewrites.evaluate import evaluate
from graphopt.rewrites.passes import NodePass, Sweep

_NO_ARITHMETIC = {"Abs", "Cast", "Identity", "Neg", "Where"}
_ARITHMETIC = (UNARY | BROADCASTING | REDUCTIONS | {"MatMul", "Softmax"}) - _NO_ARITHMETIC


def _is_dequantization(node: Node) -> bool:
    """A Cast that widens 8-bit weights, which must stay as small as they are."""
    source = node.inputs[0]
    if node.op != "Cast" or source is None or source.const is None or node.output.dtype not in FLOATS:
        return False
    return source.dtype.bits <= 8 and source.dtype.name != "BOOL" and source.const.size > MAX_ELEMENTS


def _rounds_midway(node: Node) -> bool:
    """Whether more arithmetic reads this result in halves. A GPU rounds in between, and a CPU may not."""
    result = node.output
    if result.dtype not in HALVES or node.op not in _ARITHMETIC or dims.product(result.shape or ()) == 1:
        return False
    return any(user.op in _ARITHMETIC for user in result.uses)


def _fold(sweep: Sweep, node: Node) -> bool:
    editor, inputs = sweep.editor, node.inputs
    if not inputs or not node.outputs or node.pinned or node.malformed:
        return False
    tensors = None
    if (contents := dims.static(node.output.elements)) is not None and len(node.outputs) == 1:
        # ONNX forbids this target. onnxruntime runs it if it is computed, and refuses it as a constant.
        if {0, -1} <= {*contents} and any(user.attrs.get("allowzero") for user in node.output.uses):
            return False
        tensors = [Tensor.of(np.reshape(contents, dims.static(node.output.shape) or ()), node.output.dtype)]
    elif any(v is not None and v.const is None for v in inputs) or signature_of(node, editor.opset) is None:
        return False
    elif not _is_dequantization(node) and not _rounds_midway(node) and _bounded(node):
        tensors = evaluate(node, editor.opset)
    if tensors is None:
        return False
    pairs = [(old, constant(tensor)) for old, tensor in zip(node.outputs, tensors, strict=True) if old.uses]
    if not pairs or any(old.pinned for old, _ in pairs):
        return False
    if node.op == "Identity" and node.graph.sink in node.output.uses and tensors[0].nbytes >= LARGE:
        return False  # it gives a weight an output's name, where a copy would store it twice
    if not editor.affords([new.const for _, new in pairs if new.const], [node]):
        return False
    editor.commit(FOLD_CONSTANTS.name, [node], pairs)
    return True


def _bounded(node: Node) -> bool:
    """Whether the result could be small enough to keep, which is known before it is computed."""
    count = sum(dims.product(dims.static(v.shape) or ()) for v in node.outputs)
    return dims.at_most(count, MAX_GROWTH_EACH + 8 * sum(v.const.size for v in node.inputs if v and v.const))


FOLD_CONSTANTS = NodePass(
    "fold-constants",
    "folding",
    "Replace a node with its result when its inputs are constant, or when shapes decide it. One fold adds at "
    "most 256 KiB to the file and all of them 768 KiB. Random operators and quantized weights stay.",
    _fold,
)
