"""Helpers for cutting and joining."""

from itertools import accumulate, pairwise
from typing import Any, cast

from graphopt.graph import dims
from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    axis_of,
    normal_axis,
    numbers,
    paired,
    rank_of,
    require,
    shape_of,
)
from graphopt.graph.shapes.layout import slice_axes, slice_bound, slice_range
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language.values import Ints, Operands, items, number

_END = 2**63 - 1
# A longer Concat stays whole, or a chain of them would be copied once for each link.
_MAX_SPLICED = 64


def steps(first: Ints | None, first_starts: Ints, second: Ints | None, second_starts: Ints) -> Ints | None:
    """The steps of two Slices as one list, or nothing if they are all 1."""
    joined = (first or (1,) * len(first_starts)) + (second or (1,) * len(second_starts))
    return None if set(joined) == {1} else joined


def slice_of_slice(size: Dim, first: tuple[Any, ...], second: tuple[Any, ...]) -> Ints:
    """The start, end and step that do two Slices of one axis, each given as start, end and step."""
    cuts = numbers(map(number, (*first, *second)))
    require(len(first) == len(second) == 3 and all(isinstance(n, int) for n in cuts))
    a, b, c, d, e, f = cuts
    if isinstance(size, int):
        require(size <= _END)
        outer = slice_range(size, a, b, c)
        inner = slice_range(len(outer), d, e, f)
        if not inner:
            return 0, 0, 1
        start, last, step = outer[inner[0]], outer[inner[-1]], c * f if len(inner) > 1 else 1
        return start, last + 1 if step > 0 else last - 1 if last else -_END, step
    if min(a, b, d, e) < 0 or c != 1 or f < 1:
        raise UnknownError
    return min(a + d, _END), min(b, a + e), f


def plain_ends(y: Value) -> Ints:
    """The ends of the Slice that gives `y`, where the largest integer on a reversed axis becomes "the start".

    Only axes of a fixed size change, and there must be one. A model that reads the result's size, or declares
    an empty output, may rely on ONNX's reading of that end, and is left alone.
    """
    node = y.producer
    if node is None or node.op != "Slice":
        raise UnknownError
    given, ends = slice_axes(node), []
    for axis, _, end, step in given:
        size = shape_of(node.inputs[0])[axis]
        ends.append(-size - 1 if step < 0 and end in (2**31 - 1, _END) and isinstance(size, int) else end)
    if ends == [end for _, _, end, _ in given] or any(user.op in ("Shape", "Size") for user in y.uses):
        raise UnknownError
    if any(0 in (port.shape or ()) for port in node.graph.output_ports):
        raise UnknownError
    return numbers(ends)


def piece(pieces: tuple[Value, ...], axis: int, start: Dim, end: Dim) -> Value:
    """The operand of a Concat that lies exactly between two positions."""
    derived = pieces.derived if isinstance(pieces, Operands) else {}
    if (key := ("places", axis)) not in derived:
        derived[key] = _places(pieces, axis)
    total, places = derived[key]
    found: Value | None = places.get((slice_bound(total, start), slice_bound(total, end)))
    if found is None:
        raise UnknownError
    return found


def _places(pieces: tuple[Value, ...], axis: int) -> tuple[Dim, dict[tuple[Dim, Dim], Value]]:
    """The joined size, and each operand by its start and end. There are none if a size is not known."""
    if any(value.shape is None or not -len(value.shape) <= axis < len(value.shape) for value in pieces):
        return 0, {}
    edges: list[Dim] = [0, *accumulate(shape_of(value)[axis] for value in pieces)]
    return edges[-1], dict(zip(pairwise(edges), pieces, strict=True))


def spliced(draft: Draft, pieces: tuple[Value, ...], axis: int) -> tuple[Value, ...]:
    """A Concat's operands, where a short Concat on the same axis that nothing else reads gives its own."""

    def parts(value: Value) -> list[Any]:
        node = value.producer
        if node is None or (node.qualified, node.graph) != ("Concat", draft.root.graph):
            return [value]
        if node.pinned or node.malformed or len(value.uses) > 1 or len(node.inputs) > _MAX_SPLICED:
            return [value]
        from_other_end = axis + rank_of(value) * (1 if axis < 0 else -1) if value.shape else axis
        return node.inputs if node.attrs.get("axis") in (axis, from_other_end) else [value]

    return tuple(part for value in pieces for part in parts(value))


def without_empty(pieces: tuple[Value, ...], axis: int) -> tuple[Value, ...]:
    """A Concat's operands, without the constants that have size 0 on its axis."""
    return tuple(value for value in pieces if value.const is None or at(shape_of(value), axis) != 0)


def whole(pieces: tuple[Value, ...], axis: int) -> Value:
    """The input of the Split, along this axis, whose outputs these all are."""
    split = at(pieces, 0).producer
    if split is None or split.qualified != "Split" or split.malformed or split.outputs != [*pieces]:
        raise UnknownError
    data = split.inputs[0]
    if split.attrs.get("axis", 0) != axis and axis_of(split) != normal_axis(axis, rank_of(data)):
        raise UnknownError
    return cast(Value, data)


def output(x: Value, index: int) -> Value:
    """Another output of the node that gives `x`."""
    if x.producer is None:
        raise UnknownError
    return at(x.producer.outputs, index)


def piece_bounds(size: Dim, sizes: Value, index: int) -> Ints:
    """Where a piece of a SplitToSequence starts and ends."""
    if sizes.dtype not in (DType.INT32, DType.INT64):
        raise UnknownError
    if rank_of(sizes):
        edges = [0, *accumulate(items(sizes))]
        return at([*pairwise(edges)], index)
    step = number(sizes)
    require(isinstance(step, int) and step > 0)
    start = index * step if index >= 0 else at(range(0, min(numbers([size])[0], _END), step), index)
    if start + step >= dims.HUGE:
        raise UnknownError
    return start, start + step


def spatial_pads(pads: Ints, own: Ints | None) -> Ints:
    """A Pad's amounts for the spatial axes, added to an operator's own. It may do nothing else."""
    rank = len(pads) // 2
    if at(sorted(pads), 0) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        raise UnknownError
    spatial = pads[2:rank] + pads[rank + 2 :]
    return tuple(a + b for a, b in paired(spatial, own or (0,) * len(spatial)))


def fills_window(x: Value, pads: Ints, kernel: Ints) -> bool:
    """Whether on every run each spatial axis of `x` that is padded has an element, and all hold a window."""
    ends = paired(shape_of(x)[2:], pads[: len(kernel)], pads[len(kernel) :], kernel)
    for size, before, after, window in ends:
        # Where a pool's own input is empty, it fails with or without a Pad.
        least = max(dims.lowest(size), 1 if before + after == 0 or _is_convolved(x, size) else 0)
        if least < 1 or least + before + after < window:
            return False
    return True


def _is_convolved(x: Value | None, size: Dim) -> bool:
    """Whether a Conv shortly before `x` gives this spatial size. A Conv fails rather than give 0."""
    for _ in range(16):
        if x is None or x.producer is None:
            break
        if x.producer.qualified == "Conv" and size in (x.shape or ())[2:]:
            return True
        x = x.producer.input(0)
    return False
