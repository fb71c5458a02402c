"""A helper that writes a GridSample as Gathers and weighted sums."""

import itertools
from functools import partial, reduce

from graphopt.graph import dims
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import at, rank_of, require, shape_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.places import along, positions, size_of

#: Along one axis: the index of an element, whether it lies inside the input, and its weight.
_Tap = tuple[Value, Value | None, Value | None]


def sampled(draft: Draft, x: Value, grid: Value, mode: str, padding: str, align: int) -> Value:
    """What a GridSample makes of `x`, in the nearest or the linear mode."""
    count, add = rank_of(x) - 2, draft.add
    require(0 < count <= 3 and rank_of(grid) == count + 2 and grid.dtype is x.dtype)
    require(mode in ("nearest", "linear", "bilinear") and padding in ("zeros", "border", "reflection"))
    points = add("Unsqueeze", grid, (1,))
    sizes = [size_of(draft, x, 2 + axis) for axis in range(count)]
    taps = []
    for axis, size in enumerate(sizes):
        # Between the corners of an axis of size 1 there is nothing to reflect in.
        require(padding != "reflection" or not align or dims.lowest(at(shape_of(x), 2 + axis)) > 1)
        length = add("Cast", size, to=x.dtype)
        place = _place(draft, add("Gather", points, count - 1 - axis, axis=count + 2), length, padding, align)
        taps.append(_taps(draft, place, length, mode == "nearest", padding == "zeros"))
    # Where each channel of each image starts in the flattened input.
    images, channels = (along(draft, positions(draft, x, axis), x, axis) for axis in (0, 1))
    starts = reduce(
        partial(add, "Mul"), sizes, add("Add", add("Mul", images, size_of(draft, x, 1)), channels)
    )
    flat = add("Reshape", x, (-1,))
    terms = []
    for corner in itertools.product(*taps):
        index = corner[0][0]
        for (own, _, _), size in zip(corner[1:], sizes[1:], strict=True):
            index = add("Add", add("Mul", index, size), own)
        term = add("Gather", flat, add("Add", starts, index))
        if inside := [tap[1] for tap in corner if tap[1]]:
            term = add("Where", reduce(partial(add, "And"), inside), term, 0)
        if weights := [tap[2] for tap in corner if tap[2]]:
            term = add("Mul", term, reduce(partial(add, "Mul"), weights))
        terms.append(term)
    return reduce(partial(add, "Add"), terms)


def _place(draft: Draft, share: Value, length: Value, padding: str, align: int) -> Value:
    """From -1 and 1 at the two ends to a count of elements. The order of steps is onnxruntime's."""
    add = draft.add
    shifted, last = add("Add", share, 1), add("Sub", length, 1)
    if align:
        place = add("Mul", add("Div", shifted, 2), last)
    else:
        place = add("Div", add("Sub", add("Mul", shifted, length), 1), 2)
    # onnxruntime takes a place that is NaN, or too large for an index, to be the first edge.
    place = add("Where", add("Less", add("Abs", place), 2.0**62), place, 0 if align else -0.5)
    if padding != "reflection":
        return place
    span, margin = (last, 0) if align else (length, 0.5)
    period, place = add("Mul", span, 2), add("Add", place, margin)
    within = add("Sub", place, add("Mul", add("Floor", add("Div", place, period)), period))
    return add("Sub", add("Sub", span, add("Abs", add("Sub", within, span))), margin)


def _taps(draft: Draft, place: Value, length: Value, is_nearest: bool, has_zeros: bool) -> list[_Tap]:
    add = draft.add
    if is_nearest:
        pairs: list[tuple[Value, Value | None]] = [(add("Round", place), None)]
    else:
        before = add("Floor", place)
        after = add("Add", before, 1)
        pairs = [(before, add("Sub", after, place)), (after, add("Sub", place, before))]
    found: list[_Tap] = []
    for wanted, weight in pairs:
        kept = add("Max", add("Min", wanted, add("Sub", length, 1)), 0)
        found.append(
            (add("Cast", kept, to=DType.INT64), add("Equal", kept, wanted) if has_zeros else None, weight)
        )
    return found
