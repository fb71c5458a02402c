"""Helpers that say which features of a head a rotation takes."""

from typing import NamedTuple

from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import (
    UndefinedError,
    at,
    axis_of,
    numbers,
    rank_of,
    require,
    shape_of,
    static_size,
)
from graphopt.graph.shapes.layout import slice_axes, slice_range
from graphopt.rewrites.draft import Draft

#: Exporters put a few steps between a value and its use.
_STEPS = 16


class _Part(NamedTuple):
    """Some evenly spaced columns of a tensor's last axis."""

    whole: Value
    columns: range


def _width(x: Value) -> int:
    return static_size(x, -1)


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
        return _Part(whole, range(start, start + _width(x)))
    (axis, first, end, step), *others = slice_axes(node) or [(-1, 0, 0, 0)]
    if others or axis != last or step not in (1, 2):
        return None
    first, end = numbers((first, end))
    return _Part(whole, slice_range(_width(whole), first, end, step))


def _origin(x: Value) -> _Part:
    """Where the columns of `x` lie in the tensor that they were first cut from."""
    part = _Part(x, range(_width(x)))
    for _ in range(_STEPS):
        if not (outer := _cut(part.whole)):
            break
        taken = part.columns
        part = _Part(outer.whole, outer.columns[taken.start : taken.stop : taken.step])
    return part


def is_half_of(part: Value, index: int) -> bool:
    """Whether a Slice or Split gives the first (0) or second (1) half of its input's last axis."""
    if part.producer is None or part.producer.malformed:
        raise UndefinedError
    cut, half = _cut(part), _width(part)
    wanted = range(index * half, (index + 1) * half)
    return cut is not None and _width(cut.whole) == 2 * half and cut.columns == wanted


def are_halves(low: Value, high: Value, x: Value) -> bool:
    """Whether `low` and `high` are the two halves of the last axis of `x`, however they were cut."""
    (whole, columns), half = _origin(x), _width(low)
    return half == _width(high) and (_origin(low), _origin(high)) == (
        (whole, columns[:half]),
        (whole, columns[half:]),
    )


def are_alternate(even: Value, odd: Value, x: Value) -> bool:
    """Whether `even` and `odd` take turns along the last axis of `x`, however they were cut."""
    whole, columns = _origin(x)
    return _width(even) == _width(odd) and (_origin(even), _origin(odd)) == (
        (whole, columns[::2]),
        (whole, columns[1::2]),
    )


def rejoined(draft: Draft, first: Value, second: Value) -> Value:
    """The Concat of two neighbouring cuts of one tensor's last axis, as that tensor or one Slice of it."""
    (whole, before), after = _origin(first), _origin(second)
    both = range(before.start, before.start + len(before) + _width(second))
    require(before == both[: len(before)] and after == (whole, both[len(before) :]))
    if len(both) == _width(whole):
        return whole
    if (cut := _cut(second)) and _origin(cut.whole) == (whole, both):
        return cut.whole
    return draft.add("Slice", whole, (both.start,), (both.stop,), (rank_of(whole) - 1,))
