"""Helpers for the operands of Attention and RotaryEmbedding."""

import numpy as np

from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.ir import Value
from graphopt.graph.records import BROADCASTING, UNARY, VIEWS
from graphopt.graph.shapes.facts import (
    UndefinedError,
    UnknownError,
    at,
    axis_of,
    numbers,
    only,
    rank_of,
    require,
    shape_of,
)
from graphopt.graph.shapes.layout import slice_axes, slice_range
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import finite
from graphopt.rewrites.helpers.views import with_rank

_LOWEST = -LARGEST[DType.FLOAT32]
_ABOVE_LOWEST = float(np.nextafter(np.float32(_LOWEST), np.float32(0)))


def joined(x: Value) -> Shape:
    """The shape of `x` with its last two axes as one."""
    require(rank_of(x) >= 2)
    *lead, heads, width = shape_of(x)
    return *lead, heads * width


def attention_mask(
    draft: Draft, mask: Value | None, bias: Value | None, q: Value, keys: Value
) -> Value | None:
    """The mask with which Attention gives what adding `bias` and `mask` before a Softmax did.

    Attention gives zeros on a row that is all -Inf or all the lowest value, where the steps give NaN and the
    mean of the values. So the lowest value is raised by one step, and a row of -Inf becomes NaN.
    """
    if mask is None:
        return None
    require(mask.const is None or (mask.const.size and mask.dtype is not DType.STRING))
    node = mask.producer
    if (
        bias is None
        and node
        and node.qualified == "Where"
        and not node.malformed
        and all(v and v.const and finite(v.const) for v in node.inputs[1:])
    ):
        mask = draft.add(
            "Where", node.inputs[0], *(draft.add("Max", v, _ABOVE_LOWEST) for v in node.inputs[1:])
        )
    elif bias is not None or mask.const is None or not mask.const.array().min() > _LOWEST:
        mask = mask if bias is None else draft.add("Add", bias, mask)
        zero_or_nan = draft.add("Mul", draft.add("ReduceMax", with_rank(draft, mask, 4), axes=(-1,)), 0)
        raised = draft.add("Where", draft.add("Equal", mask, _LOWEST), _ABOVE_LOWEST, mask)
        mask = draft.add("Add", raised, zero_or_nan)
    mask = with_rank(draft, mask, 4)
    if shape_of(mask)[2:] == (at(shape_of(q), 2), at(shape_of(keys), 3)):
        return mask
    # onnxruntime broadcasts a mask over batch and heads only.
    lengths = draft.add("Shape", q, start=2, end=3), draft.add("Shape", keys, start=3)
    return draft.add("Expand", mask, draft.add("Concat", *lengths, axis=0))


def is_half_of(part: Value, index: int) -> bool:
    """Whether a Slice or Split gives the first (0) or second (1) half of its input's last axis."""
    node = part.producer
    if node is None or node.malformed:
        raise UndefinedError
    whole = shape_of(node.input(0))
    size = only(numbers(whole[-1:]))
    if size % 2 or shape_of(part) != (*whole[:-1], size // 2):
        return False
    if node.op == "Split":
        return len(node.outputs) == 2 and at(node.outputs, index) is part
    _, start, end, step = only(slice_axes(node))
    start, end = numbers((start, end))
    return slice_range(size, start, end, step) == range(index * size // 2, (index + 1) * size // 2)


def doubled(x: Value) -> bool:
    """Whether the two halves of the last axis of `x` are the same on every run."""
    for _ in range(16):  # exporters put a few steps between the angles and their use
        if x.const is not None:
            require(at(x.const.shape, -1) % 2 == 0)
            first, second = np.split(x.const.array(), 2, -1)
            return first.tobytes() == second.tobytes()
        node, last = x.producer, rank_of(x) - 1
        if node is None or node.domain or node.malformed:
            return False
        if node.op == "Concat" and axis_of(node) == last:
            return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        data = [v for v in node.inputs if v and v.shape != ()] if node.op in BROADCASTING else node.inputs[:1]
        rowwise = (
            node.op in UNARY | VIEWS | BROADCASTING | {"Expand"}
            or (node.op == "Gather" and axis_of(node) < rank_of(data[0]) - 1)
            or (node.op == "Slice" and all(axis < last for axis, *_ in slice_axes(node)))
        )
        if not rowwise or len(data) != 1 or data[0] is None or shape_of(data[0])[-1:] != shape_of(x)[-1:]:
            return False
        x = data[0]
    return False


def angle_table(draft: Draft, table: Value, x: Value) -> Value:
    """The first half of a table that all heads of `x` share, with a row for each position of each batch."""
    batch, _, length, width = shape_of(x, 4)
    table = with_rank(draft, table, 4)
    if shape_of(table)[1] != 1 or shape_of(table)[3] != width:
        raise UnknownError
    half = draft.add("Slice", draft.add("Squeeze", table, (1,)), (0,), (numbers([width])[0] // 2,), (2,))
    if shape_of(half)[:2] == (batch, length):
        return half
    sizes = draft.add("Shape", x, end=1), draft.add("Shape", x, start=2, end=3)
    return draft.add("Expand", half, draft.add("Concat", *sizes, (1,), axis=0))
