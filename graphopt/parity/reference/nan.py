"""What --sanitize-relu and --propagate-nan mean, spelled out in the plainest operators."""

import math

from graphopt.graph.dtypes import FLOATS, LARGEST, DType
from graphopt.graph.ir import Node, Value
from graphopt.parity.reference.graft import Graft, number

_EXTREMES = ("ReduceMax", "ReduceMin")


def guard_relu(node: Node, opset: int) -> None:
    """`nan_to_num(relu(x))`."""
    if node.op == "Relu" and node.output.dtype in FLOATS:
        nan_to_num(node, opset)


def nan_to_num(node: Node, opset: int) -> None:
    """Follow a node, whose result is never -Inf, with torch's `nan_to_num`."""
    op, dtype = Graft(node, opset), node.output.dtype
    zero, top = number(0, dtype), number(LARGEST[dtype], dtype)
    op.finish(0, lambda y: op("Where", op("IsNaN", y), zero, op("Where", op("Greater", y, top), top, y)))


def keep_nan(node: Node, opset: int) -> None:
    """Where a reduction meets a NaN, its value is NaN, and its index that of a NaN."""
    x, op, attrs = node.inputs[0], Graft(node, opset), node.attrs
    reduces = node.op in ("ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin")
    if not reduces or x is None or x.dtype not in FLOATS:
        return
    nans = op.cast(op("IsNaN", x), DType.FLOAT32)
    answers = [number(math.nan, x.dtype)]
    if node.op.startswith("Reduce"):
        met = op("ReduceSum", nans, *node.inputs[1:], **attrs)
    elif node.op.startswith("Arg"):
        met = op(
            "ReduceSum", nans, number([attrs.get("axis", 0)], DType.INT64), keepdims=attrs.get("keepdims", 1)
        )
        answers = [op("ArgMin", op("Neg", nans), **attrs)]
    else:
        met = op(node.op, nans, **attrs)
        if len(node.outputs) > 1 and node.outputs[1].uses:  # the last NaN of a window wins
            one = number(1, DType.INT64)
            places = op("Reshape", op("Range", one, op("Add", op("Size", x), one), one), op("Shape", x))
            ranked = op("Where", op("IsNaN", x), op.cast(places, DType.FLOAT64), number(0, DType.FLOAT64))
            answers.append(op("MaxPool", ranked, output=1, **attrs))
    found = op("Less", number(0, DType.FLOAT32), met)
    for index, answer in enumerate(answers):
        op.finish(index, lambda plain, answer=answer: op("Where", found, answer, plain))  # type: ignore[misc]


def tie_masks(nodes: list[Node], along_axes: bool) -> list[Node]:
    """Each Equal of a tensor and one number, whose hits are counted to divide by.

    With `along_axes`, the number may also be the tensor's extremes, and the count may keep given axes.
    """
    found: dict[Node, None] = {}
    for node in nodes:
        count = _before_casts(node.input(1)) if node.op == "Div" else None
        if count is None or count.op != "ReduceSum":
            continue
        mask = _before_casts(count.input(0))
        sides = [v for v in mask.inputs if v and v.const is None] if mask and mask.op == "Equal" else []
        if not mask or len(sides) != 2 or sides[0].dtype not in FLOATS:
            continue
        if along_axes:
            sides = [*map(_unshaped, sides)]
            reductions = [v.producer for v in sides if v.producer and v.producer.op in _EXTREMES]
            is_tie = any(_unshaped(x) in sides for r in reductions for x in r.inputs[:1] if x)
            is_tie |= any(v.const is None and _single(v) for v in sides)
        else:
            is_tie = any(map(_single, sides)) and not (_lists_axes(count) and count.attrs.get("keepdims", 1))
        if is_tie:
            found[mask] = None
    return [*found]


def _unshaped(value: Value) -> Value:
    """Look through reshapes, and through the Where of a reduction that already keeps NaN."""
    if (node := value.producer) is None:
        return value
    if node.op in ("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return _unshaped(node.input(0) or Value())
    fill = node.input(1) if node.op == "Where" else None
    if fill and fill.const and str(fill.const.array().ravel()) == "[nan]":
        return _unshaped(node.input(2) or Value())
    return value


def tie_nans(mask: Node, opset: int) -> None:
    op = Graft(mask, opset)
    op.finish(0, lambda equal: op("Or", equal, op("And", *(op("IsNaN", side) for side in mask.inputs))))


def _before_casts(value: Value | None) -> Node | None:
    while value and value.producer and value.producer.op in ("Cast", "CastLike", "Identity"):
        value = value.producer.input(0)
    return value.producer if value and value.producer and not value.producer.domain else None


def _lists_axes(node: Node) -> bool:
    return any(axes and axes.shape != (0,) for axes in node.inputs[1:])


def _single(value: Value) -> bool:
    node = value.producer
    if node and node.op == "Expand" and (source := node.input(0)):
        return _single(source)
    if value.shape is not None:
        return all(size == 1 for size in value.shape)
    return node is not None and node.op in _EXTREMES and not _lists_axes(node)
