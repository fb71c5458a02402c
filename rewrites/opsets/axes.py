"""Steps for axes, indices and shapes."""

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import UNSIGNED, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import REARRANGING
from graphopt.graph.shapes.facts import normal_axes, normal_axis
from graphopt.graph.signatures import MOVED
from graphopt.rewrites.opsets.move import Move, NoEquivalentError, require


def positive_axis(move: Move) -> None:
    """Make a negative axis positive. Others stay as they are, since Flatten's may equal the rank."""
    node = move.node
    if (axis := node.attrs.get("axis", 0)) < 0:
        ranked = [k for k, v in enumerate(node.inputs) if node.op == "Concat" and v and v.shape is not None]
        node.attrs["axis"] = normal_axis(axis, len(move.shape(*ranked[:1])))


def last_axis_by_default(move: Move) -> None:
    """TopK's default is -1 in every opset, so that axis needs no rank."""
    if move.node.attrs.get("axis") == -1:
        del move.node.attrs["axis"]
    positive_axis(move)


def positive_axes(move: Move) -> None:
    """Make the axes positive. Sort them too, or ONNX infers the wrong shape for an older Squeeze."""
    node, index = move.node, MOVED[move.node.op][1]["axes"]
    if node.input(index):
        axes = given = move.ints(index)
        if min(axes, default=0) < 0:
            axes = [*normal_axes(axes, len(move.shape()) + len(axes) * (node.op == "Unsqueeze"))]
        if (axes := axes if node.op == "Slice" else sorted(axes)) != given:
            move.put(index, axes, move.dtype(index))


def positive_scan_axes(move: Move) -> None:
    node = move.node
    for name, values in (("scan_input_axes", node.inputs), ("scan_output_axes", node.outputs)):
        if min(axes := node.attrs.get(name, ()), default=0) < 0:
            positive = []
            for axis, value in zip(axes, values[-len(axes) :], strict=True):
                if axis >= 0:
                    positive.append(axis)
                elif value and value.shape is not None:
                    positive.append(normal_axis(axis, len(value.shape)))
                else:
                    raise NoEquivalentError(f"its {name} are negative, and the ranks are not known")
            node.attrs[name] = tuple(positive)


def positive_indices(move: Move) -> None:
    """Older opsets do not mention negative indices, and runtimes take them. Known ones are made positive."""
    data, indices = move.node.input(0), move.known(1)
    if data and data.shape and indices is not None and (indices < 0).any():
        size = data.shape[move.node.attrs.get("axis", 0)]
        if isinstance(size, int) and indices.min() >= -size:
            move.put(1, indices % size, move.dtype(1))


def one_hot(move: Move) -> None:
    """A negative index counts from the end from opset 11 on. Before, it is not allowed."""
    node, indices = move.node, move.known(0)
    if (axis := node.attrs.pop("axis", -1)) != -1:
        node.attrs["axis"] = axis if axis >= 0 else normal_axis(axis, len(move.shape()) + 1)
    if indices is None:
        require(_not_negative(node.input(0)), "its indices may be negative, which came with opset 11")
    elif (indices < 0).any():
        whole, depth = np.trunc(indices) if indices.dtype.kind == "f" else indices, move.ints(1)[0]
        move.put(0, np.select([whole < -depth, whole < 0], [depth, whole + depth], whole), move.dtype())


def _not_negative(value: Value | None) -> bool:
    while value and value.producer and not value.producer.domain and value.dtype not in UNSIGNED:
        if value.producer.op not in REARRANGING:
            return value.producer.op in ("Abs", "ArgMax", "ArgMin", "NonZero", "Relu", "Shape", "Size")
        value = value.producer.input(0)
    return value is not None and value.dtype in UNSIGNED


def unit_steps(move: Move) -> None:
    if move.node.input(4):
        require(set(move.ints(4)) <= {1}, "Slice takes no steps before opset 10")
    move.keep_inputs(4)


# What each reduction does to one element.
_WITHOUT_AXES = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceSumSquare": "Mul"}


def reduction_axes(move: Move) -> None:
    """Where `axes` is an attribute, an empty list means every axis, so a no-op must become another node."""
    node = move.node
    nothing = node.attrs.pop("noop_with_empty_axes", 0)
    if node.input(1) is None or not move.ints(1):
        move.keep_inputs(1)
        if nothing:
            op = _WITHOUT_AXES.get(node.op, "Identity")
            move.become(op, *node.inputs * (1 + (op == "Mul")))


def pad_every_axis(move: Move) -> None:
    if move.node.input(3):
        rank = len(move.shape())
        if (axes := normal_axes(move.ints(3), rank)) != tuple(range(rank)):
            pads = np.zeros((2, rank), np.int64)
            pads[:, axes] = move.array(1).reshape(2, -1)
            move.put(1, pads.ravel())
    move.keep_inputs(3)


def whole_shape(move: Move) -> None:
    attrs = move.node.attrs
    if attrs.get("start") or "end" in attrs:
        axes = range(len(move.shape()))
        whole = axes[attrs.pop("start", 0) : attrs.pop("end", None)] == axes
        require(whole, "Shape gives all dimensions before opset 15, and this one gives some")


def reshape_without_allowzero(move: Move) -> None:
    """Without `allowzero`, a size of 0 copies the input's dimension at that place."""
    data, target = move.node.inputs
    if not move.node.attrs.pop("allowzero", 0):
        return
    assert data is not None and target is not None
    sizes = target.elements or (None if move.known(1) is None else tuple(move.ints(1)))
    reason = "it has allowzero=1, and a size that may be 0 would copy a dimension there"
    if sizes is None:
        raise NoEquivalentError(reason)
    if -1 in sizes:  # with allowzero, a 0 beside it is an error
        return
    same = [k for k, size in enumerate(data.shape or ()) if sizes[k : k + 1] == (size,)]
    if doubtful := [k for k, size in enumerate(sizes) if dims.lowest(size) < 1 and k not in same]:
        others = [size for k, size in enumerate(sizes) if k != doubtful[0]]
        require(all(isinstance(size, int) and size > 0 for size in others), reason)
        move.put(1, [-1 if k == doubtful[0] else size for k, size in enumerate(sizes)])


def count_outputs(move: Move) -> None:
    if move.node.input(1) is None:
        move.node.attrs["num_outputs"] = len(move.node.outputs)


def split_sizes(move: Move) -> None:
    """With `num_outputs` the last part may be shorter. Before opset 18, parts without sizes are equal."""
    node = move.node
    if node.attrs.pop("num_outputs", None) is None or (parts := len(node.outputs)) == 1:
        return
    size = move.shape()[node.attrs.get("axis", 0)]
    if dims.exact_quotient(size, parts) is None:
        if not isinstance(size, int):
            raise NoEquivalentError(
                f"its axis has a dynamic size, which may not divide into {parts} equal parts"
            )
        most = -(-size // parts)
        move.put(1, [min(most, max(size - most * k, 0)) for k in range(parts)])


def softmax_of_one_axis(move: Move) -> None:
    """Before opset 13, Softmax, LogSoftmax and Hardmax span every axis from `axis` on."""
    node, draft = move.node, move.draft
    data, axis = node.inputs[0], node.attrs.setdefault("axis", 1)
    assert data is not None
    if axis == -1:
        return
    if data.shape is not None:
        first = normal_axis(axis, len(data.shape))
        if len(wide := [k for k in range(first, len(data.shape)) if data.shape[k] != 1]) <= 1:
            node.attrs["axis"] = axis if wide in ([], [first]) else wide[0]
            return
    node.set_inputs([draft.add("Flatten", data, axis=axis)])
    node.attrs["axis"] = 1
    move.finish_with(lambda flat: _reshape_like(move, flat, data))


def _reshape_like(move: Move, flat: Value, like: Value) -> Node:
    """Give a flattened tensor its shape back. In opset 13, a size of 0 always copies a dimension."""
    draft = move.draft
    if draft.opset >= 14:
        return draft.add_node("Reshape", [flat, draft.add("Shape", like)], {"allowzero": 1})
    if like.shape is not None and sum(not isinstance(d, int) or d == 0 for d in like.shape) <= 1:
        sizes = tuple(d if isinstance(d, int) and d else -1 for d in like.shape)
        return draft.add_node("Reshape", [flat, sizes], {})
    # A column of the full rank, tiled 0 times along each empty axis, has a 0 wherever one will be copied.
    shape = draft.add("Shape", like)
    if like.shape is None:
        ones = draft.add("Slice", draft.add("Clip", shape, 1, 1), (1,), (dims.HUGE,))
        column = draft.add("Reshape", flat, draft.add("Concat", (-1,), ones, axis=0))
    else:
        column = draft.add("Reshape", flat, (-1, *[1] * (len(like.shape) - 1)))
    return draft.add_node("Reshape", [draft.add("Tile", column, draft.add("Sign", shape)), shape], {})


def softmax_of_trailing_axes(move: Move) -> None:
    """Transpose the axis to the end, where the older Softmax, which spans all later axes, is the same."""
    node, draft = move.node, move.draft
    if (axis := node.attrs.setdefault("axis", -1)) == -1:
        return
    shape = move.shape()
    if all(size == 1 for size in shape[normal_axis(axis, len(shape)) + 1 :]):
        return
    perm = [*range(len(shape))]
    perm[axis], perm[-1] = perm[-1], perm[axis]
    node.set_inputs([draft.add("Transpose", node.inputs[0], perm=tuple(perm))])
    node.attrs["axis"] = len(shape) - 1
    move.finish_with(lambda result: draft.add_node("Transpose", [result], {"perm": tuple(perm)}))


def dft_axis_as_input(move: Move) -> None:
    move.put(2, move.node.attrs.pop("axis", 1), DType.INT64)


def dft_axis_as_attribute(move: Move) -> None:
    move.node.attrs["axis"] = move.ints(2)[0] if move.node.input(2) else -2
    move.keep_inputs(2)
