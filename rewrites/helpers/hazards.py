"""Helpers that ask whether the ranges of `--stabilize` leave a hazard open."""

import math

import numpy as np

from graphopt.graph import domains
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Value
from graphopt.graph.records import record_of
from graphopt.graph.shapes.facts import UnknownError, rank_of
from graphopt.rewrites.bounds import range_of

#: How many nodes before a Softmax its mask is looked for.
_MASK_DEPTH = 8


def may_vanish(x: Value) -> bool:
    """False only if the ranges show that `x` is never 0."""
    return (found := range_of(x)) is None or bool(found.distance.min() <= 0)


def may_overflow(x: Value) -> bool:
    """False only if the ranges show that `x` is never infinite."""
    return (found := range_of(x)) is None or bool(found.size.max() == math.inf)


def may_be_negative(x: Value) -> bool:
    """False only if the ranges show that `x` is never below 0."""
    return (found := range_of(x)) is None or found.lowest < 0


def may_exceed_one(x: Value) -> bool:
    """False only if the ranges show that `x` stays between -1 and 1."""
    return (found := range_of(x)) is None or bool(found.size.max() > 1)


def is_really_nonnegative(x: Value) -> bool:
    """Whether only rounding can take `x` below 0, as in a squared distance by expansion."""
    return domains.is_nonnegative(x)


def is_really_within_one(x: Value) -> bool:
    """Whether only rounding can take `x` outside -1 to 1, as in a product of unit vectors."""
    return domains.is_within_one(x)


def is_shifted(x: Value) -> bool:
    """Whether a maximum has been subtracted from `x`, as a stable softmax does."""
    node = x.producer
    top = node.input(1) if node and node.qualified == "Sub" else None
    for _ in range(_MASK_DEPTH):
        if top is None or (node := top.producer) is None:
            break
        if node.op in ("Max", "ReduceMax"):
            return True
        top = node.inputs[-1] if node.op == "Where" else node.input(0) if record_of(node).moves else None
    return False


def may_mask_row(weights: Value) -> bool:
    """Whether a mask may put -Inf in a whole row of this Softmax, and no reader deals with that."""
    node = weights.producer
    if node is None or (x := node.input(0)) is None:
        raise UnknownError
    if any(user.op == "IsNaN" for user in weights.uses) or _is_zeroed(weights, x):
        return False
    axis = node.attrs.get("axis", -1)
    return _may_mask_row(x, axis - rank_of(x) if axis >= 0 else axis)


def _is_zeroed(weights: Value, x: Value) -> bool:
    tests = [c.producer if user.op == "Where" and (c := user.input(0)) else None for user in weights.uses]
    tops = [top.producer if test and (top := test.input(0)) else None for test in tests]
    return all(top and top.op == "ReduceMax" and top.input(0) is x for top in tops)


def _may_mask_row(x: Value, axis: int) -> bool:
    """Where scores and one mask are added, the mask's rows decide, whatever is known of the scores."""
    if (found := range_of(x)) and found.peak((axis,)) > -math.inf:
        return False
    if (node := x.producer) and node.qualified == "Add":
        masks = [operand for operand in node.inputs if operand and _holds_mask(operand, _MASK_DEPTH)]
        return _may_mask_row(masks[0], axis) if len(masks) == 1 else bool(masks)
    return _holds_mask(x, _MASK_DEPTH)


def _holds_mask(x: Value, depth: int) -> bool:
    """Whether a constant -Inf can reach the value. An overflow is no mask."""
    if x.dtype not in FLOATS:
        return False
    if x.const is not None:
        return bool((x.const.array() == -np.inf).any())
    if (node := x.producer) is None or node.domain or not depth:
        return False
    if node.op == "ConstantOfShape":
        return "value" in node.attrs and bool((node.attrs["value"].array() == -np.inf).any())
    hands_on = record_of(node).moves or node.op in ("Add", "Cast", "CastLike", "Div", "Mul", "Trilu", "Where")
    return hands_on and any(_holds_mask(operand, depth - 1) for operand in node.inputs if operand)
