"""Helpers for lists, numbers and the model itself."""

import math
from itertools import islice
from typing import Any

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.ir import Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import HEAVY, record_of
from graphopt.graph.shapes.facts import UnknownError, at, paired, require
from graphopt.graph.signatures import versions
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language import values

_NEARBY = 24


def opset(draft: Draft) -> int:
    """The model's opset."""
    return draft.opset


def root(draft: Draft) -> Value:
    """The value that the rule replaces."""
    return draft.root.output


def output_count(draft: Draft) -> int:
    """How many outputs the outermost node of the left side has."""
    return len(draft.root.outputs)


def cost(condition: Any) -> bool:
    """The condition, marked as one of cost and not of truth. Without it the rule would still be right, but
    slower, larger, less accurate or of no use."""
    return values.truth(condition)


def default(given: Any, fallback: Any) -> Any:
    """`given`, or `fallback` if it is an optional input or step that is not there."""
    return fallback if values.stated(given) is None else given


def is_const(x: Value | None) -> bool:
    """Whether `x` is a constant, or is left out."""
    return x is None or x.const is not None


def used_once(x: Value) -> bool:
    """Whether one node alone reads `x`."""
    return len(x.uses) == 1


def number(x: Any) -> Any:
    """The one element of a constant."""
    return values.number(x)


def items(x: tuple[Any, ...]) -> tuple[Any, ...]:
    """The elements of a small constant, or of a tensor that is computed from shapes."""
    return x


def len_(x: tuple[Any, ...]) -> int:
    """The length of a list."""
    return len(x)


def repeat(item: Any, count: int) -> tuple[Any, ...]:
    """A list that holds `item` `count` times."""
    if count > values.MAX_LIST:
        raise UnknownError
    return (item,) * max(count, 0)


def range_(start: int, stop: int) -> tuple[int, ...]:
    """The integers from `start` up to, and without, `stop`."""
    if stop - start > values.MAX_LIST:
        raise UnknownError
    return tuple(range(start, stop))


def sorted_(x: tuple[int, ...]) -> tuple[int, ...]:
    """A list in rising order."""
    return tuple(sorted(x))


def all_equal(x: tuple[Any, ...] | None, item: Any) -> bool:
    """Whether every element is `item`; true of a list that is left out."""
    return all(values.equal(element, item) for element in x or ())


def same(a: Any, b: Any) -> bool:
    """Whether `a == b` is known to hold. Unlike the comparison, it is false and not unknown otherwise."""
    try:
        return values.equal(a, b)
    except UnknownError:
        return False


def disjoint(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """Whether two lists have no element in common."""
    return set(a).isdisjoint(b)


def plus(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The sums of two lists' elements."""
    return tuple(x + y for x, y in paired(a, b))


def product(x: Shape) -> Dim:
    """The product of a list's elements."""
    return dims.product(x)


def least(x: tuple[int, ...]) -> int:
    """The smallest element of a list."""
    return at(sorted(x), 0)


def min_(a: float, b: float) -> float:
    """The smaller of two numbers."""
    return min(a, b)


def max_(a: float, b: float) -> float:
    """The larger of two numbers."""
    return max(a, b)


def abs_(a: float) -> float:
    """A number without its sign."""
    return abs(a)


def is_negative_zero(a: float | None) -> bool:
    """Whether a number is -0, which `==` cannot tell from 0. One that is left out is not."""
    return a is not None and a == 0 and math.copysign(1, a) < 0


def union(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The elements of either list, sorted."""
    return tuple(sorted({*a, *b}))


def greatest(x: tuple[int, ...]) -> int:
    """The largest element of a list."""
    return at(sorted(x), -1)


def without(x: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    """A list without the element at one position."""
    return x[:index] + x[index:][1:]


def available(draft: Draft, op: str) -> bool:
    """Whether the model's opset has an operator. Asking first saves building its operands in vain."""
    require(versions(op))
    draft.schema(op)
    return True


def made_by(x: Value, op: str) -> bool:
    """Whether `x` is the result of this operator."""
    return x.producer is not None and op in (x.producer.op, x.producer.qualified)


def read_by(x: Value, op: str) -> bool:
    """Whether a node of this operator is among the first readers of `x`."""
    return any(user.qualified == op for user in islice(x.uses, _NEARBY))


def feeds_layer_norm(x: Value) -> bool:
    """Whether a LayerNormalization reads `x`, or the mean and the difference that one starts with."""
    return read_by(x, "LayerNormalization") or (read_by(x, "ReduceMean") and read_by(x, "Sub"))


def becomes_angle(x: Value) -> bool:
    """Whether `x` reaches a Sin, Cos or Tan within a few cheap steps, which would magnify its rounding.

    A periodic function turns the absolute error of its operand into an error of its result, so a rounding
    that is harmless elsewhere grows with the operand. A MatMul or Conv on the way ends the search, since its
    own rounding already depends on the runtime.
    """
    pending = [*islice(x.uses, _NEARBY)]
    for node in islice(pending, _NEARBY):
        if Trait.PERIODIC in record_of(node).traits:
            return True
        if node.op not in HEAVY:
            pending += (user for value in node.outputs[:_NEARBY] for user in islice(value.uses, _NEARBY))
    return False
