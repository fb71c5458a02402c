"""Steps for arithmetic, normalization, casts and quantizers."""

import math

import numpy as np

from graphopt.formats.onnx.messages import pb
from graphopt.graph import dims
from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.shapes.facts import normal_axis
from graphopt.rewrites.opsets.move import Move, NoEquivalentError, exactly, require

#: The most elements that a constant is broadcast to.
_MAX_BROADCAST = 1 << 16


def align_at_the_end(move: Move) -> None:
    """Before opset 7 the second operand could be aligned at any axis."""
    move.node.attrs.pop("broadcast", None)
    if "axis" in move.node.attrs:
        _align(move, move.node.attrs.pop("axis"))


def slope_for_each_channel(move: Move) -> None:
    """Before opset 7 a PRelu's list of slopes ran along the channels."""
    if len(slopes := move.shape(1)) == 1 and slopes != (1,) and len(move.shape()) > 2:
        _align(move, 1)


def _align(move: Move, axis: int) -> None:
    rank, own = len(move.shape()), len(move.shape(1))
    if (missing := rank - normal_axis(axis, rank) - own) > 0:
        axes = tuple(range(own, own + missing))
        move.node.set_input(1, move.draft.add("Unsqueeze", move.node.inputs[1], axes))


def without_broadcasting(move: Move) -> None:
    """Max, Min, Mean and Sum take operands of one shape before opset 8."""
    node = move.node
    shapes = {value.shape if value else None for value in node.inputs}
    if len(set(node.inputs)) == 1 or (len(shapes) == 1 and None not in shapes):
        return
    if node.op == "Sum" and len(node.inputs) == 2:
        node.op = "Add"
        return
    if node.op in ("Max", "Min") and len(node.inputs) == 2 and _as_clip(move):
        return
    shape = dims.static(node.output.shape)
    reason = f"its operands may differ in shape, and {node.op} does not broadcast before opset 8"
    for k, value in enumerate(node.inputs):
        if value and (shape is None or value.shape != shape):
            if shape is None or math.prod(shape) > _MAX_BROADCAST or (array := move.known(k)) is None:
                raise NoEquivalentError(reason)
            move.put(k, np.broadcast_to(array, shape).copy(), value.dtype)


def _as_clip(move: Move) -> bool:
    """Turn a Max or Min with a scalar into a Clip. Its other bound is Inf, as the default is finite."""
    node = move.node
    for k in (0, 1):
        data, bound = node.inputs[1 - k], move.known(k)
        if data is None or data.dtype is not DType.FLOAT32 or bound is None or bound.size != 1:
            continue
        if bound.ndim <= len(data.shape or ()) and not math.isnan(number := bound.item()):
            low, high = (number, math.inf) if node.op == "Max" else (-math.inf, number)
            move.become("Clip", data)
            move.put(1, low, DType.FLOAT32)
            move.put(2, high, DType.FLOAT32)
            return True
    return False


def gemm_with_bias(move: Move) -> None:
    if move.node.input(2) is None:
        move.node.attrs.pop("beta", None)
        move.put(2, [0], move.dtype())


def gemm_of_matrices(move: Move) -> None:
    node, rank = move.node, len(move.shape())
    if rank != 2:
        transposed = node.attrs.get("transB") or (node.attrs.get("transA") and rank > 1)
        plain = node.input(2) is None and node.attrs.get("alpha", 1) == 1 and not transposed
        require(plain, f"its first operand has rank {rank}, and Gemm takes only matrices before opset 29")
        move.become("MatMul", *node.inputs[:2])


def retype(move: Move, indices: list[int], to: DType = DType.UNKNOWN) -> None:
    """Convert constant inputs to a type, by default that of the first input, if it holds their values."""
    dtype = to or (data.dtype if (data := move.node.input(0)) else DType.UNKNOWN)
    for k in indices:
        value = move.node.input(k)
        if value and dtype and value.dtype is not dtype and (array := move.known(k)) is not None:
            converted = exactly(array, dtype)
            require(converted is not None, f"{move.label(k)} would have to be {dtype}, which cannot hold it")
            move.put(k, converted, dtype)


def clip_with_bounds(move: Move) -> None:
    """A bound that is left out is float32's largest number before opset 11, and then that of the input."""
    data = move.node.input(0)
    if data and data.dtype in (DType.FLOAT16, DType.FLOAT64):
        bound = LARGEST[DType.FLOAT32 if move.up else data.dtype]
        for k, sign in ((1, -1), (2, 1)):
            if move.node.input(k) is None:
                with np.errstate(over="ignore"):
                    move.put(k, sign * bound, data.dtype)


def half_clip_with_bounds(move: Move) -> None:
    """Before opset 12 onnxruntime clips float16 in float32, and takes float32's bounds for missing ones."""
    if (data := move.node.input(0)) and data.dtype is DType.FLOAT16:
        clip_with_bounds(move)


def ordered_bounds(move: Move) -> None:
    """A Clip with min above max gives max everywhere, but onnxruntime refuses it before opset 11."""
    low, high = move.known(1), move.known(2)
    if low is not None and high is not None and (low > high).any():
        move.node.set_input(1, move.node.inputs[2])


def celu_as_elu(move: Move) -> None:
    if move.node.attrs.get("alpha", 1) == 1:
        move.node.op = "Elu"


def dropout_without_mask(move: Move) -> None:
    """Dropout's mask cannot move: its type changed with opset 10, and its contents with opset 12."""
    require(move.node.attrs.pop("is_test", 1), "it is in training mode")
    require(move.drop_unused_outputs(1), "its mask is used, and that differs between the opsets")


def dropout_for_inference(move: Move) -> None:
    node, ratio = move.node, move.known(1)
    if node.input(2) and (ratio is None or ratio.any()):
        require(not move.array(2).any(), "it is in training mode, which came with opset 12")
    node.attrs.pop("seed", None)
    move.keep_inputs(2 if ratio is not None and move.dtype(1) is DType.FLOAT32 else 1)
    dropout_without_mask(move)


def batch_norm_for_inference(move: Move) -> None:
    """In training mode, the outputs that follow the first one differ between the opsets."""
    node = move.node
    node.attrs.pop("is_test", None)
    training = node.attrs.get("training_mode") or len(node.outputs) - len(node.omitted) > 1
    reason = "it is in training mode, whose outputs differ there"
    require(not training and move.drop_unused_outputs(1), reason)


def group_norm_by_channel(move: Move) -> None:
    """Scale and bias have an element for each group before opset 21, and then one for each channel."""
    node = move.node
    channels, groups = move.shape()[1], node.attrs["num_groups"]
    if not isinstance(channels, int):
        raise NoEquivalentError("that needs the number of channels, which is dynamic")
    group_of_channel = tuple(c * groups // channels for c in range(channels))
    for k in (1, 2):
        node.set_input(k, move.draft.add("Gather", node.inputs[k], group_of_channel))
    if move.dtype() is DType.FLOAT64:  # the new default would compute in float32
        node.attrs["stash_type"] = int(DType.FLOAT64)


def group_norm_as_instance_norm(move: Move) -> None:
    node, shape = move.node, move.shape()
    single = len(shape) > 2 and node.attrs["num_groups"] == shape[1]
    require(single, "ONNX has withdrawn the GroupNormalization of opsets 18 to 20")
    move.become("InstanceNormalization", *node.inputs, epsilon=node.attrs.get("epsilon", 1e-5))


def cast_to_number(move: Move) -> None:
    """Before opset 6, Cast's `to` is the name of a type."""
    if isinstance(name := move.node.attrs["to"], str):
        move.node.attrs["to"] = pb.TensorProto.DataType.Value(name.upper())


def cast_like_as_cast(move: Move) -> None:
    move.become("Cast", move.node.inputs[0], to=int(move.dtype(1)))


def quantize_whole_tensor(move: Move) -> None:
    """Before opset 13 the scale and the zero point are scalars."""
    move.node.attrs.pop("axis", None)
    for k in (1, 2):
        if (value := move.node.input(k)) and value.shape != ():
            array = move.known(k)
            if array is None or len(np.unique(array)) != 1:
                raise NoEquivalentError(f"{move.label(k)} must be one scalar before opset 13")
            move.put(k, array.flat[0], value.dtype)


def quantize_by_zero_point(move: Move) -> None:
    """Before opset 21 only a zero point can ask for another type than uint8."""
    node = move.node
    dtype = DType.from_code(node.attrs.pop("output_dtype", 0))
    if node.input(2) is None and dtype not in (DType.UNKNOWN, DType.UINT8):
        shape = dims.static(move.shape(1))
        require(shape is not None, "it needs a zero point there, and the shape of its scale is dynamic")
        move.put(2, np.zeros(shape or (), dtype.numpy), dtype)


def as_type_of_scale(move: Move, attribute: str) -> None:
    if given := move.node.attrs.pop(attribute, 0):
        require(given == move.dtype(1), f"its {attribute} is not its scale's type, as it must be there")


def attention_with_whole_mask(move: Move) -> None:
    """Opset 24 pads a mask that is shorter than the keys, where opset 23 broadcasts one of length 1."""
    mask = move.node.input(3)
    if mask is None or (move.up and (not mask.shape or mask.shape[-1] != 1)):
        return
    keys = move.shape(1)[-2] + (move.shape(4)[-2] if move.node.input(4) else 0)
    require(move.shape(3)[-1:] == (keys,), "its mask may be shorter than its keys, which differs there")
