"""Helpers for cutting and joining."""

from itertools import accumulate, pairwise
from typing import Any

from graphopt.formats import dims
from graphopt.formats.dims import Dim
from graphopt.formats.graph import Value
from graphopt.rewrites.language.values import Ints, items, number
from graphopt.rewrites.shapes.facts import UnknownError, axis_of, normal_axis, numbers, rank_of, shape_of
from graphopt.rewrites.shapes.layout import slice_bound, slice_range

_END = 2**63 - 1


def steps(first: Ints | None, first_starts: Ints, second: Ints | None, second_starts: Ints) -> Ints | None:
    """The steps of two Slices as one list, or nothing if they are all 1."""
    joined = (first or (1,) * len(first_starts)) + (second or (1,) * len(second_starts))
    return None if set(joined) == {1} else joined


def slice_of_slice(size: Dim, first: tuple[Any, ...], second: tuple[Any, ...]) -> Ints:
    """The start, end and step that do two Slices of one axis, each given as start, end and step."""
    (a, b, c), (d, e, f) = (numbers(map(number, cut)) for cut in (first, second))
    if isinstance(size, int):
        outer = slice_range(size, a, b, c)
        inner = slice_range(len(outer), d, e, f)
        if not inner:
            return 0, 0, 1
        start, last, step = outer[inner[0]], outer[inner[-1]], c * f if len(inner) > 1 else 1
        return start, last + 1 if step > 0 else last - 1 if last else -_END, step
    if min(a, b, d, e) < 0 or c != 1 or f < 1:
        raise UnknownError
    return min(a + d, _END), min(b, a + e), f


def piece(pieces: tuple[Any, ...], axis: int, start: Dim, end: Dim) -> Value:
    """The operand of a Concat that lies exactly between two positions."""
    edges: list[Dim] = [0, *accumulate(shape_of(value)[axis] for value in pieces)]
    wanted = slice_bound(edges[-1], start), slice_bound(edges[-1], end)
    found: Value = pieces[[*pairwise(edges)].index(wanted)]
    return found


def whole(pieces: tuple[Any, ...], axis: int) -> Value:
    """The input of the Split, along this axis, whose outputs these all are."""
    split = pieces[0].producer
    if split is None or (split.op, split.domain) != ("Split", "") or split.outputs != [*pieces]:
        raise UnknownError
    data: Value = split.inputs[0]
    if split.attrs.get("axis", 0) != axis and axis_of(split) != normal_axis(axis, rank_of(data)):
        raise UnknownError
    return data


def output(x: Value, index: int) -> Value:
    """Another output of the node that gives `x`."""
    if x.producer is None:
        raise UnknownError
    return x.producer.outputs[index]


def piece_bounds(size: Dim, sizes: Value, index: int) -> Ints:
    """Where a piece of a SplitToSequence starts and ends."""
    if rank_of(sizes):
        edges = [0, *accumulate(items(sizes))]
        return [*pairwise(edges)][index]
    step = number(sizes)
    start = index * step if index >= 0 else range(0, numbers([size])[0], step)[index]
    if step < 1 or start + step >= dims.HUGE:
        raise UnknownError
    return start, start + step


def spatial_pads(pads: Ints, own: Ints | None) -> Ints:
    """A Pad's amounts for the spatial axes, added to an operator's own. It may do nothing else."""
    rank = len(pads) // 2
    if min(pads) < 0 or any(pads[:2] + pads[rank : rank + 2]):
        raise UnknownError
    spatial = pads[2:rank] + pads[rank + 2 :]
    return tuple(a + b for a, b in zip(spatial, own or (0,) * len(spatial), strict=True))
