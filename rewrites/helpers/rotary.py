"""Helpers for the operands of RotaryEmbedding."""

from typing import NamedTuple

import numpy as np

from graphopt.graph.ir import Value
from graphopt.graph.records import BROADCASTING, UNARY, VIEWS
from graphopt.graph.shapes.facts import (
    UndefinedError,
    UnknownError,
    at,
    attribute,
    axis_of,
    numbers,
    only,
    rank_of,
    require,
    shape_of,
)
from graphopt.graph.shapes.layout import slice_axes, slice_range
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.views import with_rank

#: Exporters put a few steps between a value and its use.
_STEPS = 16


class _Part(NamedTuple):
    """Some neighbouring columns of a tensor's last axis."""

    whole: Value
    start: int
    stop: int


def _width(x: Value) -> int:
    return only(numbers(shape_of(x)[-1:]))


def _cut(x: Value) -> _Part | None:
    """What a Slice or Split of the last axis alone takes from its input."""
    node = x.producer
    if node is None or node.qualified not in ("Slice", "Split") or node.malformed:
        return None
    whole, last = node.input(0), rank_of(x) - 1
    if whole is None or not isinstance(at(shape_of(whole), -1), int):
        return None
    if node.op == "Split":
        if axis_of(node) != last:
            return None
        start = sum(map(_width, node.outputs[: node.outputs.index(x)]))
        return _Part(whole, start, start + _width(x))
    (axis, first, end, step), *others = slice_axes(node) or [(-1, 0, 0, 0)]
    if others or axis != last or step != 1:
        return None
    first, end = numbers((first, end))
    taken = slice_range(_width(whole), first, end, step)
    return _Part(whole, taken.start, taken.start + len(taken))


def _origin(x: Value) -> _Part:
    """Where the columns of `x` lie in the tensor that they were first cut from."""
    part = _Part(x, 0, _width(x))
    for _ in range(_STEPS):
        if not (outer := _cut(part.whole)):
            break
        part = _Part(outer.whole, outer.start + part.start, outer.start + part.stop)
    return part


def is_half_of(part: Value, index: int) -> bool:
    """Whether a Slice or Split gives the first (0) or second (1) half of its input's last axis."""
    if part.producer is None or part.producer.malformed:
        raise UndefinedError
    cut, half = _cut(part), _width(part)
    return cut is not None and _width(cut.whole) == 2 * half and cut.start == index * half


def are_halves(low: Value, high: Value, x: Value) -> bool:
    """Whether `low` and `high` are the two halves of the last axis of `x`, however they were cut."""
    whole, start, stop = _origin(x)
    middle = start + _width(low)
    return _width(low) == _width(high) and (_origin(low), _origin(high)) == (
        (whole, start, middle),
        (whole, middle, stop),
    )


def rejoined(draft: Draft, first: Value, second: Value) -> Value:
    """The Concat of two neighbouring cuts of one tensor's last axis, as that tensor or one Slice of it."""
    (whole, start, middle), after = _origin(first), _origin(second)
    require((after.whole, after.start) == (whole, middle))
    if after.stop - start == _width(whole):
        return whole
    return draft.add("Slice", whole, (start,), (after.stop,), (rank_of(whole) - 1,))


def doubled(x: Value) -> bool:
    """Whether the two halves of the last axis of `x` are the same on every run."""
    axis = rank_of(x) - 1
    for _ in range(_STEPS):
        if x.const is not None:
            require(at(x.const.shape, axis) % 2 == 0)
            first, second = np.split(x.const.array(), 2, axis)
            return first.tobytes() == second.tobytes()
        node = x.producer
        if node is None or node.domain or node.malformed:
            return False
        if node.op == "Concat" and axis_of(node) == axis:
            return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
        data = [v for v in node.inputs if v and v.shape != ()] if node.op in BROADCASTING else node.inputs[:1]
        if len(data) != 1 or (source := data[0]) is None:
            return False
        if node.op == "Transpose":
            axis = at(attribute(node, "perm"), axis)
        elif node.op in UNARY | BROADCASTING and shape_of(source) == shape_of(x):
            pass
        elif axis == rank_of(x) - 1 and _keeps_rows(x, source):
            axis = rank_of(source) - 1
        else:
            return False
        x = source
    return False


def _keeps_rows(x: Value, source: Value) -> bool:
    """Whether each row of `x`, along its last axis, is a whole row of `source`."""
    node, last = x.producer, rank_of(source) - 1
    assert node is not None
    return shape_of(source)[-1:] == shape_of(x)[-1:] and (
        node.op in VIEWS | {"Expand"}
        or (node.op == "Gather" and axis_of(node) < last)
        or (node.op == "Slice" and all(axis < last for axis, *_ in slice_axes(node)))
    )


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
