"""Recognize the mask of ties in the gradient of max, min or median, in ONNX nodes and in torch calls."""

import math

from graphopt.graph import dims
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import record_of


def marks_ties(mask: Value) -> bool:
    """Whether this Equal compares a tensor with its extremes or one number, and its count is a divisor."""
    sides = [v for v in mask.producer.inputs if v and v.const is None] if mask.producer else []
    if len(sides) != 2:
        return False
    a, b = map(_source, sides)
    if not (_is_extreme(a, b) or _is_extreme(b, a) or _is_one_number(a) or _is_one_number(b)):
        return False
    counts = [node.output for node, _ in _readers(mask) if _name(node) in ("ReduceSum", "sum")]
    return any(_name(n) in ("Div", "div") and n.input(1) is read for c in counts for n, read in _readers(c))


def _name(node: Node | None) -> str:
    return node.op.partition(".")[0] if node and node.domain in ("", "aten") else ""


def _is_cast(node: Node) -> bool:
    return Trait.CONVERTS in record_of(node).traits or _name(node) == "Identity"


def _source(value: Value) -> Value:
    """Look through reshapes, casts and copies, and through the Where that makes a reduction keep NaN."""
    while node := value.producer:
        fill = node.input(1) if _name(node) == "Where" else None
        if fill and fill.const and fill.const.size == 1 and math.isnan(fill.const.array().item()):
            before = node.input(2)
        else:
            copies = _name(node) in ("Expand", "alias", "clone", "detach", "expand")
            before = node.input(0) if copies or _is_cast(node) or record_of(node).kind is Kind.VIEW else None
        if before is None:
            break
        value = before
    return value


def _is_extreme(result: Value, x: Value) -> bool:
    operand = result.producer.input(0) if result.producer else None
    is_reduction = _name(result.producer) in ("ReduceMax", "ReduceMin", "amax", "amin")
    return is_reduction and operand is not None and _source(operand) is x


def _is_one_number(value: Value) -> bool:
    if value.shape is not None:
        return value.const is None and dims.product(value.shape) == 1
    axes = value.producer.input(1) if value.producer else None
    return _name(value.producer) in ("ReduceMax", "ReduceMin") and (axes is None or axes.shape == (0,))


def _readers(value: Value) -> list[tuple[Node, Value]]:
    """The nodes that read a value or a cast of it, each with what it reads."""
    found = [(node, value) for node in value.uses if node.outputs]
    for node, read in found:
        if _is_cast(node) and (node.input(0) is read or read is value):
            found += [(user, node.output) for user in node.output.uses if user.outputs]
    return found
