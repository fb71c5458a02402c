"""The runs that say nothing about a rule: those that ONNX forbids, and those that onnxruntime dies of."""

import numpy as np

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import having
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.stepping import Arrays

LAYERS = (
    having(Kind.HEAVY, Kind.NORMALIZATION, Kind.POOL, Trait.WINDOWED)
    | {"BatchNormalization", "LRN", "RotaryEmbedding"}
) - {"Gemm", "LogSoftmax", "MatMul", "Softmax"}
_SHORTENING = frozenset({"ConstantOfShape", "Expand", "Pad", "Slice", "Split", "Tile"})
#: onnxruntime runs them on some shapes that ONNX forbids.
LENIENT = frozenset({"Attention", "Concat", "ConcatFromSequence"})


def may_trap(node: Node) -> bool:
    return node.qualified in ("Div", "Mod") and node.output.dtype in (DType.INT32, DType.INT64)


def may_make_empty(node: Node) -> bool:
    """Whether an empty tensor can come of the node though no input of the model is empty."""
    return node.op in _SHORTENING or any(v and v.const and not v.const.size for v in node.inputs)


def is_fatal(node: Node, operands: Arrays) -> bool:
    """Whether running the node may stop or hang the process.

    The lowest integer divided by -1 traps on x86. A layer's kernel takes an empty batch, but may crash or
    never return on an empty image or on empty weights.
    """
    if may_trap(node):
        dividend, divisor = operands
        return bool((dividend == np.iinfo(dividend.dtype).min).any() and (divisor == -1).any())
    if node.qualified not in LAYERS:
        return False
    first, *others = (array for array in operands if array is not None)
    return 0 in first.shape[1:] or not all(array.size for array in others)


def has_misfits(node: Node, operands: Arrays) -> bool:
    """Whether a lenient operator's operands have shapes that do not go together."""
    if node.qualified not in LENIENT:
        return False
    if node.op == "Attention":
        return len({operand.shape[:1] for operand in operands[:3]}) > 1
    # onnxruntime concatenates an empty tensor of any shape, and leaves a part of the result unwritten.
    shapes = [[*piece.shape] for piece in (operands if node.op == "Concat" else operands[0])]
    if not node.attrs.get("new_axis"):
        for shape in filter(None, shapes):
            del shape[node.attrs.get("axis", 0) % len(shape)]
    return any(shape != shapes[0] for shape in shapes)


def is_valid(found: Counterexample) -> bool:
    """Whether ONNX's own inference accepts the left side at the shapes of the counterexample's inputs."""
    import onnx  # takes a second, so only a rule that is about to fail pays for it

    model = onnx.load_from_string(found.left)
    for port in [*model.graph.input]:
        array = found.feed[port.name]
        port.CopyFrom(
            onnx.helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, array.shape)
        )
        if array.dtype.kind == "i":  # inference reads sizes and axes only from constants
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return False
    values = (*inferred.graph.value_info, *inferred.graph.output)
    return all(dim.dim_value >= 0 for value in values for dim in value.type.tensor_type.shape.dim)
