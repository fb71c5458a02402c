"""Helpers that compute sizes and positions in the graph, as constants wherever shapes allow that."""

from functools import partial, reduce

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import at, normal_axis, numbers, paired, rank_of, require, shape_of
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language.values import Ints

#: The longest list of positions that is stored.
_MAX_STORED = 1 << 16
#: The most axes that get a list or nodes of their own.
MAX_AXES = 16


def size_of(draft: Draft, x: Value, axis: int) -> Value:
    """The size of an axis of `x`, as an int64 scalar."""
    if x.shape is not None and isinstance(size := at(x.shape, axis), int):
        return draft.constant(size, DType.INT64)
    return draft.add(
        "Gather", draft.add("Shape", x), axis if x.shape is None else normal_axis(axis, len(x.shape))
    )


def positions(draft: Draft, x: Value, axis: int) -> Value:
    """The int64 numbers from 0 up to the size of an axis of `x`."""
    size = size_of(draft, x, axis)
    if size.const is not None and (count := size.const.array().item()) <= _MAX_STORED:
        return draft.constant(Tensor.of(np.arange(count), DType.INT64))
    return draft.add_node("Range", [0, size, 1], {}).output


def _crossed(draft: Draft, op: str, a: Value, b: Value) -> Value:
    """Two constants along different axes make a far larger one, which is left to the model's run."""
    if a.const is not None and b.const is not None and a.const.size * b.const.size > _MAX_STORED:
        return draft.add_node(op, [a, b], {}).output
    return draft.add(op, a, b)


def diagonals(draft: Draft, x: Value) -> Value:
    """For each place in the last two axes of `x`, its column less its row, as int64."""
    return _crossed(
        draft, "Sub", positions(draft, x, -1), draft.add("Unsqueeze", positions(draft, x, -2), (1,))
    )


def zeros(draft: Draft, x: DType, sizes: Value) -> Value:
    """Zeros of the type of `x`. They are made when the model runs, and take no room in the file."""
    return draft.add_node("Expand", [draft.constant(0, x), sizes], {}).output


def along(draft: Draft, vector: Value, x: Value, axis: int) -> Value:
    """A vector in the shape with which it broadcasts along one axis of `x`. One number becomes a scalar."""
    require(rank_of(vector) <= 1)
    if dims.product(shape_of(vector)) == 1:
        return draft.add("Squeeze", vector, (0,)) if rank_of(vector) else vector
    after = rank_of(x) - 1 - normal_axis(axis, rank_of(x))
    return draft.add("Unsqueeze", vector, tuple(range(1, after + 1))) if after else vector


def cropped(draft: Draft, x: Value, pads: Ints) -> Value:
    """`x` without what a Pad's negative amounts take away."""
    rank = len(pads) // 2
    require(len(pads) == 2 * rank and (x.shape is None or len(x.shape) == rank))
    starts = tuple(max(-pad, 0) for pad in pads[:rank])
    ends = tuple(pad if pad < 0 else 2**63 - 1 for pad in pads[rank:])
    return draft.add("Slice", x, starts, ends, tuple(range(rank)))


def padded_from_itself(draft: Draft, x: Value, pads: Ints, mode: str) -> Value:
    """A `wrap`, `reflect` or `edge` Pad, as a Gather along each axis. Only `wrap` takes dynamic sizes."""
    require(mode in ("wrap", "reflect", "edge") and min(pads, default=-1) >= 0 and any(pads))
    rank = len(pads) // 2
    require(rank <= MAX_AXES and max(pads) <= _MAX_STORED)
    for axis, (size, before, after) in enumerate(paired(shape_of(x), pads[:rank], pads[rank:])):
        if not (before or after):
            continue
        if isinstance(size, int):
            require(0 < size <= _MAX_STORED)
            listed = np.pad(np.arange(size), (int(before), int(after)), mode)  # type: ignore[call-overload]
            places = draft.constant(Tensor.of(listed, DType.INT64))
        else:
            require(mode == "wrap")
            length = size_of(draft, x, axis)
            # They start a whole number of turns above 0, since runtimes differ on a negative remainder.
            start = draft.add("Sub", draft.add("Mul", length, before), before)
            end = draft.add("Add", draft.add("Mul", length, before + 1), after)
            places = draft.add("Mod", draft.add("Range", start, end, 1), length)
        x = draft.add("Gather", x, places, axis=axis)
    return x


def _from_front(draft: Draft, picks: Value, size: Value) -> Value:
    picks = picks if picks.dtype is DType.INT64 else draft.add("Cast", picks, to=DType.INT64)
    return draft.add("Where", draft.add("Less", picks, 0), draft.add("Add", picks, size), picks)


def flat_places(draft: Draft, x: Value, picks: Value, axis: int) -> Value:
    """Where in the flattened `x` a GatherElements finds each element."""
    require(rank_of(x) == rank_of(picks) <= MAX_AXES)
    axis, place = normal_axis(axis, rank_of(x)), None
    for k in range(rank_of(x)):
        size = size_of(draft, x, k)
        own = (
            _from_front(draft, picks, size)
            if k == axis
            else along(draft, positions(draft, picks, k), picks, k)
        )
        place = own if place is None else _crossed(draft, "Add", draft.add("Mul", place, size), own)
    assert place is not None
    return place


def gathered_rows(draft: Draft, x: Value, picks: Value) -> Value:
    """A GatherND without batch axes, as a Gather from `x` with the indexed axes as one."""
    depth, place = numbers([at(shape_of(picks), -1)])[0], None
    require(0 < depth <= rank_of(x) <= MAX_AXES)
    for k in range(depth):
        size = size_of(draft, x, k)
        own = _from_front(draft, draft.add("Gather", picks, k, axis=-1), size)
        place = own if place is None else draft.add("Add", draft.add("Mul", place, size), own)
    return draft.add("Gather", _merged(draft, x, depth), place)


def _merged(draft: Draft, x: Value, count: int) -> Value:
    """`x` with its first axes as one. A Reshape cannot find a -1 beside a size that may be 0."""
    rest = shape_of(x)[count:]
    if count == 1:
        return x
    if (known := dims.static(rest)) is not None and all(known):
        return draft.add("Reshape", x, (-1, *known))
    if len(rest) == 1:
        return draft.add("Flatten", x, axis=count)
    rows = reduce(partial(draft.add, "Mul"), (size_of(draft, x, k) for k in range(count)))
    tail = draft.add("Slice", draft.add("Shape", x), (count,), (rank_of(x),))
    sizes = draft.add("Concat", draft.add("Unsqueeze", rows, (0,)), tail, axis=0)
    return draft.add("Reshape", x, sizes, allowzero=1)


def accumulated(draft: Draft, x: Value, axis: int, is_product: int, exclusive: int, reverse: int) -> Value:
    """A CumSum or CumProd along an axis of fixed size. Each step doubles how far every element has got."""
    rank, axis = rank_of(x), normal_axis(axis, rank_of(x))
    size = numbers([shape_of(x)[axis]])[0]
    require(rank <= MAX_AXES and size > 1)

    def shifted(y: Value, steps: int) -> Value:
        kept = draft.add(
            "Slice", y, (steps if reverse else 0,), (size if reverse else size - steps,), (axis,)
        )
        pads = tuple(steps * (k == axis + rank * bool(reverse)) for k in range(2 * rank))
        return draft.add("Pad", kept, pads, int(is_product))

    x = shifted(x, 1) if exclusive else x
    for power in range((size - 1).bit_length()):
        x = draft.add("Mul" if is_product else "Add", x, shifted(x, 2**power))
    return x
