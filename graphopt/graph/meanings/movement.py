"""The meanings of the operators that move, cut or make data."""

from collections.abc import Callable
from itertools import accumulate

from graphopt.graph.dtypes import DType
from graphopt.graph.meanings.call import Call, Input, Meaning, Output
from graphopt.graph.meanings.elements import Element, choose, constant
from graphopt.graph.meanings.elementwise import broadcast, require_single
from graphopt.graph.meanings.sizes import (
    Dim,
    Index,
    NoMeaningError,
    both,
    distinct,
    either,
    entry,
    equal,
    implies,
    inside,
    larger,
    pick,
    product,
    quotient,
    smaller,
)

_LARGEST_ENDS = 2**31 - 1, 2**63 - 1


def from_front(call: Call, position: Dim, count: Dim) -> Dim:
    """An axis or an index, which may count from the end."""
    call.require(both(position >= -count, position < count))
    return pick(position < 0, position + count, position)


def axis_of(call: Call, rank: int) -> int:
    return int(from_front(call, call.integer("axis"), rank))


def axes_of(call: Call, listed: Index, rank: int, may_repeat: bool = False) -> list[int]:
    """The axes that a list names, in rising order."""
    named = [from_front(call, axis, rank) for axis in listed]
    call.require(may_repeat or distinct(named))
    return [k for k in range(rank) if either(*(axis == k for axis in named))]


def replaced(index: Index, axis: int, *entries: Dim) -> tuple[Dim, ...]:
    return *index[:axis], *entries, *index[axis + 1 :]


def reshaped(x: Input, sizes: Index, rank: Dim | None = None) -> Output:
    return Output(sizes, lambda index: x.viewed(index, sizes), rank, x.viewed)


@Meaning
def reshape(call: Call) -> Output:
    x, target, literal = call[0], call.items(call[1]), call.flag("allowzero")
    own = x.shape if not literal and any((size == 0) is not False for size in target) else ()
    call.require(
        both(*(size >= -1 for size in target), *(size != 0 for size in target[len(own) :] if not literal))
    )
    call.require(both(*(either(a != -1, b != -1) for k, a in enumerate(target) for b in target[:k])))
    sizes = [pick(size == 0, own[k], size) if k < len(own) else size for k, size in enumerate(target)]
    rest = product(pick(size == -1, 1, size) for size in sizes)
    call.require(implies(either(*(size == -1 for size in target)), rest != 0))
    missing = call.exact_quotient(product(x.dims), rest)
    sizes = [pick(asked == -1, missing, size) for asked, size in zip(target, sizes, strict=True)]
    call.require(product(sizes) == product(x.dims))
    return reshaped(x, sizes)


@Meaning
def flatten(call: Call) -> Output:
    shape, axis = call[0].shape, call.integer("axis")
    call.require(both(axis >= -len(shape), axis <= len(shape)))
    axis = int(pick(axis < 0, axis + len(shape), axis))
    return reshaped(call[0], (product(shape[:axis]), product(shape[axis:])))


@Meaning
def squeeze(call: Call) -> Output:
    x, listed = call[0], call.optional(1)
    named = call.items(listed) if listed else ()
    if named:
        axes = axes_of(call, named, len(x.shape), may_repeat=True)
    else:
        axes = [k for k, size in enumerate(x.shape) if size == 1]
    call.require(both(*(x.shape[k] == 1 for k in axes)))
    return reshaped(x, [size for k, size in enumerate(x.shape) if k not in axes])


@Meaning
def unsqueeze(call: Call) -> Output:
    sizes, named = [*call[0].shape], call.items(call[1])
    for axis in axes_of(call, named, len(sizes) + len(named)):
        sizes.insert(axis, 1)
    return reshaped(call[0], sizes)


@Meaning
def transpose(call: Call) -> Output:
    x, rank = call[0], len(call[0].shape)
    given = call.integers("perm", rank)
    perm = range(rank)[::-1] if given is None else given
    call.require(both(inside(perm, [rank] * rank), distinct(perm)))

    def at(index: Index) -> Element:
        source = [index[-1]] * rank if rank else []
        for position, axis in zip(index[:-1], perm, strict=False):
            source = [pick(axis == k, position, other) for k, other in enumerate(source)]
        return x.at(source)

    return Output([entry(x.shape, axis) for axis in perm], at)


@Meaning
def expand(call: Call) -> Output:
    x, target = call[0], call.items(call[1])
    call.require(both(*(size >= 0 for size in target)))
    return Output(broadcast(call, x.dims, target), x.spread, larger(x.rank, len(target)))


@Meaning
def tile(call: Call) -> Output:
    x, repeats = call[0], call.items(call[1], len(call[0].shape))
    call.require(both(*(count >= 0 for count in repeats)))
    return Output(
        [size * count for size, count in zip(x.shape, repeats, strict=True)],
        lambda index: x.at([i - quotient(i, size) * size for i, size in zip(index, x.shape, strict=True)]),
    )


@Meaning
def concat(call: Call) -> Output:
    first = call[0].shape
    axis = axis_of(call, len(first))
    for piece in call.inputs:
        call.require(piece.rank == len(first))
        call.require(equal(replaced(piece.shape, axis), replaced(first, axis)))

    def at(index: Index, number: int = 0) -> Element:
        piece, position = call.inputs[number], index[axis]
        return call.select(
            number == len(call.inputs) - 1 or position < piece.shape[axis],
            lambda: piece.at(index),
            lambda: at(replaced(index, axis, position - piece.shape[axis]), number + 1),
        )

    return Output(replaced(first, axis, sum(piece.shape[axis] for piece in call.inputs)), at)


@Meaning
def split(call: Call) -> list[Output]:
    x, count, listed = call[0], call.output_count(), call.optional(1)
    axis = axis_of(call, len(x.shape))
    if listed:
        sizes = call.items(listed, count)
    else:
        most = quotient(x.shape[axis] + (count - 1), count)
        sizes = [*[most] * (count - 1), x.shape[axis] - most * (count - 1)]
        call.require(not call.before(18) or sizes[-1] == most)
    call.require(both(sum(sizes) == x.shape[axis], *(size >= 0 for size in sizes)))

    def piece(start: Dim, size: Dim) -> Output:
        return Output(replaced(x.shape, axis, size), lambda i: x.at(replaced(i, axis, i[axis] + start)))

    return [*map(piece, [0, *accumulate(sizes)], sizes)]


def _cut(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first position that a Slice takes from an axis, and how many it takes."""
    backwards = step < 0
    # ONNX makes a reversed Slice to the largest integer empty, and onnxruntime runs it to the start.
    to_start = both(backwards, either(*(end == largest for largest in _LARGEST_ENDS)))
    start, end = (pick(position < 0, position + size, position) for position in (start, end))
    top = pick(backwards, size - 1, size)
    start = smaller(larger(start, 0), top)
    end = pick(to_start, -1, smaller(larger(end, pick(backwards, -1, 0)), top))
    span = pick(backwards, start - end, end - start)
    return start, pick(span <= 0, 0, quotient(span - 1, abs(step)) + 1)


@Meaning
def slice_(call: Call) -> Output:
    x, starts, rank = call[0], call.items(call[1]), len(call[0].shape)
    ends, listed, stepped = call.items(call[2], len(starts)), call.optional(3), call.optional(4)
    named = call.items(listed, len(starts)) if listed else range(len(starts))
    steps = call.items(stepped, len(starts)) if stepped else [1] * len(starts)
    axes = [from_front(call, axis, rank) for axis in named]
    call.require(both(rank > 0, distinct(axes), *(step != 0 for step in steps)))
    firsts: list[Dim] = [0] * rank
    strides: list[Dim] = [1] * rank
    sizes = [*x.shape]
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first, count = _cut(entry(x.shape, axis), start, end, step)
        for found, new in ((firsts, first), (strides, step), (sizes, count)):
            found[:] = [pick(axis == k, new, old) for k, old in enumerate(found)]
    return Output(
        sizes, lambda index: x.at([a + i * s for a, i, s in zip(firsts, index, strides, strict=True)])
    )


@Meaning
def gather(call: Call) -> Output:
    x, indices = call[0], call[1]
    axis = axis_of(call, len(x.shape))
    size, stop = x.shape[axis], axis + len(indices.shape)
    call.require_everywhere(indices, lambda position: both(position >= -size, position < size))

    def at(index: Index) -> Element:
        position = call.as_size(indices.at(index[axis:stop]))
        return x.at((*index[:axis], pick(position < 0, position + size, position), *index[stop:]))

    return Output(replaced(x.shape, axis, *indices.shape), at)


@Meaning
def gather_elements(call: Call) -> Output:
    x, indices = call[0], call[1]
    axis = axis_of(call, len(x.shape))
    size = x.shape[axis]
    call.require(indices.rank == len(x.shape))
    pairs = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True)
    call.require(both(*(taken <= own for taken, own in pairs)))
    call.require_everywhere(indices, lambda position: both(position >= -size, position < size))

    def at(index: Index) -> Element:
        position = call.as_size(indices.at(index))
        return x.at(replaced(index, axis, pick(position < 0, position + size, position)))

    return Output(indices.shape, at)


@Meaning
def scatter_nd(call: Call) -> Output:
    x, indices, updates = call[0], call[1], call[2]
    if call.word("reduction", "none", "add", "mul", "max", "min") != "none":
        raise NoMeaningError("ScatterND with a reduction has no meaning")
    call.require(both(indices.rank >= 1, indices.dims[-1] <= x.rank) if indices.dims else False)
    depth = int(indices.shape[-1])
    call.require(updates.rank == len(indices.shape) - 1 + len(x.shape) - depth)
    call.require(equal(updates.shape, (*indices.shape[:-1], *x.shape[depth:])))
    # This is weaker than each entry's being in the range of its own axis, unless there is one such axis.
    call.require_everywhere(indices, lambda p: either(*(both(p >= -n, p < n) for n in x.shape[:depth])))
    call.require(either(both(*(n > 0 for n in x.shape[:depth])), *(n == 0 for n in indices.shape)))

    def at(index: Index) -> Element:
        def hits(row: Index) -> Element:
            given = [call.as_size(indices.at((*row, k))) for k in range(depth)]
            target = [pick(p < 0, p + size, p) for p, size in zip(given, x.shape, strict=False)]
            return call.select(equal(target, index[:depth]), _truth(True), _truth(False))

        rows = indices.shape[:-1]
        if either(*(size == 0 for size in rows)):
            return x.at(index)
        row = call.best(rows, hits, least=False, last=True)
        return choose(hits(row), updates.at((*row, *index[depth:])), x.at(index))

    return Output(x.shape, at)


def _truth(value: bool) -> Callable[[], Element]:
    return lambda: constant(value, DType.BOOL)


@Meaning
def pad(call: Call) -> Output:
    x, fill, listed, rank = call[0], call.optional(2), call.optional(3), len(call[0].shape)
    axes = [from_front(call, axis, rank) for axis in call.items(listed)] if listed else [*range(rank)]
    amounts = call.items(call[1], 2 * len(axes))
    before, after = (
        [
            sum(pick(axis == k, amount, 0) for axis, amount in zip(axes, side, strict=True))
            for k in range(rank)
        ]
        for side in (amounts[: len(axes)], amounts[len(axes) :])
    )
    mode = call.word("mode", "constant", "edge", "reflect", "wrap")
    # A negative amount cuts, and that comes first.
    cuts = [larger(-amount, 0) for amount in before]
    kept = [size - cut + smaller(end, 0) for size, cut, end in zip(x.shape, cuts, after, strict=True)]
    sizes = [size + a + b for size, a, b in zip(x.shape, before, after, strict=True)]
    call.require(both(rank > 0, distinct(axes), *(size >= 0 for size in sizes)))
    if fill:
        call.require(equal(fill.dims, [1] * len(fill.dims)))
    if mode != "constant":
        limits = [size >= 1 for size in kept]
        if mode == "reflect":
            limits += [amount < size for amount, size in zip(before + after, kept * 2, strict=True)]
        # Of an empty tensor onnxruntime asks only that each empty axis stays so, but it does not wrap one.
        call.require(either(both(*limits), *(size == 0 for size in x.shape if mode != "wrap")))
        call.require(both(*(implies(old == 0, new == 0) for old, new in zip(x.shape, sizes, strict=True))))

    def at(index: Index) -> Element:
        moved = [i - larger(amount, 0) for i, amount in zip(index, before, strict=True)]
        source = [cut + _BORDERS[mode](i, size) for cut, i, size in zip(cuts, moved, kept, strict=True)]
        return call.select(
            mode != "constant" or inside(moved, kept),
            lambda: x.at(source),
            lambda: fill.at(()) if fill else constant(0, x.type),
        )

    return Output(sizes, at)


#: Which position of an axis of this size a Pad reads for one that may lie outside it.
_BORDERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "constant": lambda i, size: i,
    "edge": lambda i, size: smaller(larger(i, 0), size - 1),
    "reflect": lambda i, size: pick(i >= size, 2 * (size - 1) - i, abs(i)),
    "wrap": lambda i, size: i - quotient(i, size) * size,
}


@Meaning
def trilu(call: Call) -> Output:
    x, diagonal, upper = call[0], call.optional(1), call.flag("upper")
    call.require(x.rank >= 2)
    if diagonal:
        require_single(call, diagonal)

    def at(index: Index) -> Element:
        offset = index[-1] - index[-2] - (call.as_size(diagonal.at(())) if diagonal else 0)
        return call.select(
            offset >= 0 if upper else offset <= 0, lambda: x.at(index), lambda: constant(0, x.type)
        )

    return Output(x.dims, at, x.rank)


@Meaning
def reverse_sequence(call: Call) -> Output:
    x, lengths, batch, time = call[0], call[1], call.integer("batch_axis"), call.integer("time_axis")
    call.require(both(x.rank >= 2, lengths.rank == 1, inside((batch, time), (2, 2)), batch != time))
    across, axis = int(batch), int(time)
    call.require(lengths.shape[0] == x.shape[across])
    call.require_everywhere(lengths, lambda length: both(length >= 0, length <= x.shape[axis]))

    def at(index: Index) -> Element:
        step, length = index[axis], call.as_size(lengths.at([index[across]]))
        return x.at(replaced(index, axis, pick(step < length, length - 1 - step, step)))

    return Output(x.shape, at)


def _blocks(call: Call) -> tuple[Dim, bool]:
    """The size of a block, and whether the channel comes before the place in the block."""
    block = call.integer("blocksize")
    call.require(both(call[0].rank == 4, block >= 1))
    return block, call.word("mode", "DCR", "CRD") == "CRD"


def _divided(position: Dim, size: Dim) -> tuple[Dim, Dim]:
    return quotient(position, size), position - quotient(position, size) * size


@Meaning
def depth_to_space(call: Call) -> Output:
    block, channel_first = _blocks(call)
    batch, depth, height, width = call[0].shape
    channels = call.exact_quotient(depth, block * block)
    call.require(channels * block * block == depth)

    def at(index: Index) -> Element:
        (row, down), (column, across) = _divided(index[2], block), _divided(index[3], block)
        place = down * block + across
        channel = index[1] * block * block + place if channel_first else place * channels + index[1]
        return call[0].at((index[0], channel, row, column))

    return Output((batch, channels, height * block, width * block), at)


@Meaning
def space_to_depth(call: Call) -> Output:
    block, channel_first = _blocks(call)
    batch, channels, *image = call[0].shape
    sizes = [call.exact_quotient(size, block) for size in image]
    call.require(equal([size * block for size in sizes], image))

    def at(index: Index) -> Element:
        channel, place = (
            _divided(index[1], block * block) if channel_first else _divided(index[1], channels)[::-1]
        )
        down, across = _divided(place, block)
        return call[0].at((index[0], channel, index[2] * block + down, index[3] * block + across))

    return Output((batch, channels * block * block, *sizes), at)


@Meaning
def constant_of_shape(call: Call) -> Output:
    sizes, fill = call.items(call[0]), call.tensor("value")
    call.require(both(*(size >= 0 for size in sizes)))
    if fill:
        call.require(both(fill.rank == 1, equal(fill.dims, [1] * len(fill.dims))))
    return Output(sizes, lambda _: fill.at(()) if fill else constant(0, call.type))


@Meaning
def shape(call: Call) -> Output:
    sizes, end = call[0].shape, call.optional_integer("end")
    start, stop = (
        smaller(larger(pick(position < 0, position + len(sizes), position), 0), len(sizes))
        for position in (call.integer("start"), len(sizes) if end is None else end)
    )
    return Output(
        [larger(stop - start, 0)], lambda index: call.as_element(entry(sizes or [0], start + index[0]))
    )


@Meaning
def size(call: Call) -> Output:
    return Output((), lambda _: call.as_element(product(call[0].dims)))
