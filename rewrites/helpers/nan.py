"""Helpers that tell where a NaN or an infinity can be, and that reduce over NaN."""

from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.nonfinite import possible
from graphopt.graph.properties import Special
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.rewrites.draft import Draft


def may_be_nan(x: Value) -> bool:
    """False only if `x` provably holds no NaN."""
    return Special.NAN in possible(x)


def may_be_posinf(x: Value) -> bool:
    """False only if `x` provably holds no +Inf."""
    return Special.POSINF in possible(x)


def may_be_neginf(x: Value) -> bool:
    """False only if `x` provably holds no -Inf."""
    return Special.NEGINF in possible(x)


def drops_nan(result: Value) -> bool:
    """Whether a NaN can reach this reduction, and no Where after it puts another result in such places."""
    node = result.producer
    if node is None or (x := node.input(0)) is None:
        raise UnknownError
    return may_be_nan(x) and not all(_overrides(user, result, node, x) for user in result.uses)


def _overrides(where: Node, result: Value, reduction: Node, x: Value) -> bool:
    """Whether it is `Where(Greater(Max(Cast(IsNaN(x))), 0), _, result)`, over the same windows."""
    if where.op != "Where" or where.domain or result in where.inputs[:2]:
        return False
    chain = [where]
    for ops in (("Greater",), ("ReduceMax", "MaxPool", "GlobalMaxPool"), ("Cast",), ("IsNaN",)):
        step = (value := chain[-1].input(0)) and value.producer
        if not step or step.op not in ops or step.domain:
            return False
        chain.append(step)
    bound = chain[1].input(1)
    zero = bound is not None and bound.const is not None and not bound.const.array().any()
    return zero and chain[-1].input(0) is x and _window(chain[2]) == _window(reduction)


def _window(node: Node) -> Any:
    if node.op.endswith("Pool"):
        return node.attrs
    if node.op.startswith("Arg"):
        return [node.attrs.get("axis", 0)], node.attrs.get("keepdims", 1), 0
    axes = node.input(1)
    listed = axes.const.array().tolist() if axes and axes.const else axes
    return listed, node.attrs.get("keepdims", 1), node.attrs.get("noop_with_empty_axes", 0)


def pool_indices(draft: Draft, x: Value, kernel_shape: Any, attributes: Any) -> Value:
    """The second output of a new MaxPool."""
    require(isinstance(attributes, dict))
    return draft.add_node("MaxPool", [x], attributes | {"kernel_shape": kernel_shape}, outputs=2).outputs[1]


def places_of(draft: Draft, mask: Value) -> Value:
    """In float64: 0 where a mask is false, and elsewhere numbers that rise in the order of the elements."""
    ones = draft.add("Cast", mask, to=DType.INT64)
    counts = draft.add("CumSum", draft.add("Reshape", ones, (-1,)), draft.constant(0, DType.INT64))
    places = draft.add("Mul", ones, draft.add("Reshape", counts, draft.add("Shape", mask)))
    return draft.add("Cast", places, to=DType.FLOAT64)
