"""Helpers for the tables of cosines and sines that RotaryEmbedding takes."""

from typing import NamedTuple

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import BROADCASTING, UNARY, VIEWS
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    attribute,
    axis_of,
    numbers,
    rank_of,
    require,
    shape_of,
    static_size,
)
from graphopt.graph.shapes.layout import slice_axes
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.views import with_rank

#: How many nodes are searched for the place where a table repeats its angles.
_STEPS = 24
#: No head is wider.
_WIDEST = 1 << 16


class _Twins(NamedTuple):
    """Pairs of positions along one axis of a tensor, at which it should hold the same."""

    tensor: Value
    axis: int
    #: The first of each pair in one row, and the second in another. On an axis of dynamic size, 0 and 1 stand
    #: for its halves.
    places: Array


def _columns(x: Value) -> Array:
    width = static_size(x, -1)
    require(width % 2 == 0 and width <= _WIDEST)
    return np.arange(width)


def doubled(x: Value) -> bool:
    """Whether the two halves of the last axis of `x` are the same on every run."""
    columns = _columns(x) if dims.static(shape_of(x)[-1:]) else np.arange(2)
    return _are_alike(_Twins(x, rank_of(x) - 1, np.stack(np.split(columns, 2))))


def doubled_in_pairs(x: Value) -> bool:
    """Whether each odd column of the last axis of `x` repeats the one before it, on every run."""
    columns = _columns(x)
    return _are_alike(_Twins(x, rank_of(x) - 1, np.stack([columns[::2], columns[1::2]])))


def _are_alike(twins: _Twins) -> bool:
    """Follow the pairs back until both of each come from one place, or from a constant."""
    for _ in range(_STEPS):
        x, axis, (first, second) = twins
        if np.array_equal(first, second):
            return True
        if x.const is not None:
            array = x.const.array()
            return bool(array.take(first, axis).tobytes() == array.take(second, axis).tobytes())
        node = x.producer
        if node is None or node.domain or node.malformed or not (earlier := _before(node, twins)):
            return False
        twins = earlier
    return False


def _before(node: Node, twins: _Twins) -> _Twins | None:
    """The pairs of an input of `node` that these pairs of its result are computed from."""
    x, axis, places = twins
    from_end, source = axis - rank_of(x), node.input(0)
    if node.op in BROADCASTING:
        varying = {v for v in node.inputs if v and rank_of(v) >= -from_end and shape_of(v)[from_end] != 1}
        source = varying.pop() if len(varying) == 1 else None
    if source is None:
        return None
    if node.op in UNARY | BROADCASTING | {"Expand", "Tile"} and rank_of(source) >= -from_end:
        return _before_repeats(source, rank_of(source) + from_end, twins)
    if node.op == "Concat" and axis_of(node) == axis and {*node.inputs} == {source}:
        return _before_repeats(source, axis, twins)
    if node.op == "Transpose":
        return _Twins(source, at(attribute(node, "perm"), axis), places)
    if node.op == "Slice" and all(cut != axis for cut, *_ in slice_axes(node)):
        return _Twins(source, axis, places)
    if node.op == "Gather" and axis_of(node) < rank_of(source) + from_end:
        return _Twins(source, rank_of(source) + from_end, places)
    if node.op == "GatherND" and axis == 0 and not node.attrs.get("batch_dims"):
        indices = node.input(1)  # PyTorch's repeat_interleave picks from a doubled axis
        if indices and indices.const and rank_of(indices) == 2:
            return _along_one_axis(source, 0, np.moveaxis(indices.const.array()[places], -1, 0))
    return _before_view(source, twins) if node.op in VIEWS else None


def _before_repeats(source: Value, axis: int, twins: _Twins) -> _Twins | None:
    """The axis of the pairs is this one of `source`, once or several times in a row."""
    size, whole = shape_of(source)[axis], shape_of(twins.tensor)[twins.axis]
    if size == whole:
        return _Twins(source, axis, twins.places)
    if isinstance(size, int) and isinstance(whole, int) and size > 0:
        return _Twins(source, axis, twins.places % size)
    # Both halves of a dynamic axis are the whole of `source`.
    return _Twins(source, axis, np.zeros_like(twins.places)) if 2 * size == whole else None


def _before_view(source: Value, twins: _Twins) -> _Twins | None:
    """The axis of the pairs must be some whole axes of `source`."""
    own, (size, *later) = shape_of(source), shape_of(twins.tensor)[twins.axis :]
    for end in range(len(own), 0, -1):
        if dims.product(own[end:]) == dims.product(later):
            for start in range(end - 1, -1, -1):
                if own[start:end] == (size,):
                    return _Twins(source, start, twins.places)
                if dims.product(own[start:end]) == size:
                    places = np.unravel_index(twins.places, numbers(own[start:end]))
                    return _along_one_axis(source, start, np.stack(places))
    return None


def _along_one_axis(x: Value, start: int, places: Array) -> _Twins | None:
    """`places` has the pairs for each axis from `start` on. They may differ along only one."""
    differing = [k for k, (first, second) in enumerate(places) if (first != second).any()] or [0]
    if len(differing) > 1 or not places.size or places.min() < 0:
        return None
    axis = start + differing[0]
    require(places[differing[0]].max() < static_size(x, axis))
    return _Twins(x, axis, places[differing[0]])


def angle_table(draft: Draft, table: Value, x: Value) -> Value:
    """The first half of a table that all heads of `x` share, with a row for each position of each batch."""
    return _angles(draft, table, x, static_size(x, 3) // 2, 1)


def paired_angle_table(draft: Draft, table: Value, x: Value) -> Value:
    """Like `angle_table`, with the even columns in place of the first half."""
    return _angles(draft, table, x, static_size(x, 3), 2)


def _angles(draft: Draft, table: Value, x: Value, end: int, step: int) -> Value:
    batch, _, length, width = shape_of(x, 4)
    table = with_rank(draft, table, 4)
    if shape_of(table)[1] != 1 or shape_of(table)[3] != width:
        raise UnknownError
    steps = [(step,)] if step > 1 else []
    half = draft.add("Slice", draft.add("Squeeze", table, (1,)), (0,), (end,), (2,), *steps)
    if shape_of(half)[:2] == (batch, length):
        return half
    sizes = draft.add("Shape", x, end=1), draft.add("Shape", x, start=2, end=3)
    return draft.add("Expand", half, draft.add("Concat", *sizes, (1,), axis=0))
