"""What --sanitize-relu and --propagate-nan mean, spelled out in the plainest operators."""

import math

from graphopt.graph.dtypes import FLOATS, LARGEST, DType
from graphopt.graph.ir import Node, Value
from graphopt.parity.reference.graft import Graft, number


def guard_relu(node: Node, opset: int) -> None:
    """`nan_to_num(relu(x))`."""
    if node.op != "Relu" or (dtype := node.output.dtype) not in FLOATS:
        return
    op, largest = Graft(node, opset), number(LARGEST[dtype], dtype)

    def nan_to_num(y: Value) -> Value:
        return op(
            "Where", op("IsNaN", y), number(0, dtype), op("Where", op("Greater", y, largest), largest, y)
        )

    op.finish(0, nan_to_num)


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


def tie_masks(nodes: list[Node]) -> list[Node]:
    """Each Equal of a tensor and one number, whose hits are counted to divide by, as amax's are not."""
    found: dict[Node, None] = {}
    for node in nodes:
        count = _before_casts(node.input(1)) if node.op == "Div" else None
        if (
            count is None
            or count.op != "ReduceSum"
            or (_lists_axes(count) and count.attrs.get("keepdims", 1))
        ):
            continue
        mask = _before_casts(count.input(0))
        sides = [v for v in mask.inputs if v and v.const is None] if mask and mask.op == "Equal" else []
        if mask and len(sides) == 2 and sides[0].dtype in FLOATS and any(map(_single, sides)):
            found[mask] = None
    return [*found]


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
    return node is not None and node.op in ("ReduceMax", "ReduceMin") and not _lists_axes(node)
