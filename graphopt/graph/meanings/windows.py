"""The meanings of convolutions and pools."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from graphopt.graph.dtypes import DType
from graphopt.graph.meanings.call import Body, Call, Meaning, Output
from graphopt.graph.meanings.elements import Element, choose, constant, variable
from graphopt.graph.meanings.sizes import (
    Dim,
    Index,
    both,
    equal,
    inside,
    larger,
    pick,
    quotient,
)
from graphopt.graph.meanings.sums import Reducer, pooled_maximum, require_poolable, total

#: Where a window is larger than the padded input, only some of onnxruntime's kernels divide by all of it.
COUNTS_OVERHANG = variable("AveragePool counts what overhangs", DType.BOOL)


@dataclass(frozen=True, slots=True)
class _Axis:
    """How a window slides along one spatial axis."""

    size: Dim
    kernel: Dim
    stride: Dim
    dilation: Dim
    before: Dim = 0
    after: Dim = 0

    @property
    def reach(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def room(self) -> Dim:
        """How far a window can move. It is negative if even the first one overhangs."""
        return self.size + self.before + self.after - self.reach

    def source(self, position: Dim, offset: Dim) -> Dim:
        return position * self.stride + offset * self.dilation - self.before


def _axes(call: Call, kernel: Index) -> tuple[list[_Axis], str]:
    """The axes with the padding that is stated, and the kind of automatic padding."""
    count, mode = len(kernel), call.word("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    strides, dilations = (
        call.integers(name, count, usual=1) or [1] * count for name in ("strides", "dilations")
    )
    pads = call.integers("pads", 2 * count, usual=0) or [0] * 2 * count
    call.require(both(*(n >= 1 for n in (*kernel, *strides, *dilations)), *(n >= 0 for n in pads)))
    call.require(mode == "NOTSET" or both(*(n == 0 for n in pads)))
    return [*map(_Axis, call[0].shape[2:], kernel, strides, dilations, pads, pads[count:])], mode


def _padded(axis: _Axis, amount: Dim, mode: str) -> _Axis:
    amount = larger(amount, 0)
    before = quotient(amount + (mode != "SAME_UPPER"), 2)
    return _Axis(axis.size, axis.kernel, axis.stride, axis.dilation, before, amount - before)


def _same_padding(axis: _Axis) -> Dim:
    """The padding that leaves one window for each stride. onnxruntime takes no dilation into account."""
    return (quotient(axis.size + axis.stride - 1, axis.stride) - 1) * axis.stride + axis.kernel - axis.size


def _truncated(a: Dim, b: Dim) -> Dim:
    """`a / b` for a positive `b`, rounded toward zero."""
    return pick(a < 0, -quotient(-a, b), quotient(a, b))


def _window(call: Call, axes: list[_Axis], index: Index, outside: Element) -> Callable[[Dim, Index], Element]:
    """The elements of one channel in the window at an index, by their offsets."""

    def read(channel: Dim, offsets: Index) -> Element:
        place = [*map(_Axis.source, axes, index[2:], offsets)]
        x = call[0]
        return call.select(
            inside(place, x.shape[2:]), lambda: x.at((index[0], channel, *place)), lambda: outside
        )

    return read


def _weights(call: Call) -> tuple[Dim, Index]:
    """The number of groups, and the kernel's sizes."""
    x, w, group = call[0], call[1], call.integer("group")
    call.require(both(x.rank >= 3, w.rank == len(x.shape), group >= 1))
    stated = call.integers("kernel_shape", len(w.shape) - 2, usual=-1)
    call.require(stated is None or equal(stated, w.shape[2:]))
    return group, w.shape[2:]


def _biased(call: Call, channels: Dim, sizes: Index, products: Callable[[Index], Element]) -> Output:
    if bias := call.optional(2):
        call.require(bias.rank == 1)
        call.require(bias.shape[0] == channels)
    return Output(
        (call[0].shape[0], channels, *sizes), lambda i: products(i) + bias.at(i[1:2]) if bias else products(i)
    )


def _conv(call: Call) -> Output:
    group, kernel = _weights(call)
    x, w = call[0], call[1]
    axes, mode = _axes(call, kernel)
    if mode.startswith("SAME"):
        call.require(both(*(a.dilation == 1 for a in axes)))
        axes = [_padded(a, _same_padding(a), mode) for a in axes]
    call.require(both(*(a.room >= 0 for a in axes)))
    counts = [quotient(a.room, a.stride) + 1 for a in axes]
    width = call.exact_quotient(w.shape[0], group)
    call.require(both(x.shape[1] == w.shape[1] * group, width * group == w.shape[0]))

    def products(index: Index) -> Element:
        read, first = _window(call, axes, index, constant(0, x.type)), quotient(index[1], width) * w.shape[1]
        return total(call, w.shape[1:], lambda k: read(first + k[0], k[1:]) * w.at((index[1], *k)))

    return _biased(call, w.shape[0], counts, products)


def _conv_transpose(call: Call) -> Output:
    group, kernel = _weights(call)
    x, w = call[0], call[1]
    axes, mode = _axes(call, kernel)
    extra = call.integers("output_padding", len(axes), usual=0) or [0] * len(axes)
    full = [(a.size - 1) * a.stride + a.reach + more for a, more in zip(axes, extra, strict=True)]
    if (sizes := call.integers("output_shape", len(axes))) is not None:
        call.require(both(*(a.size >= 1 for a in axes)))
        axes = [_padded(a, whole - size, mode) for a, whole, size in zip(axes, full, sizes, strict=True)]
    else:
        if mode.startswith("SAME"):
            axes = [_padded(a, whole - a.size * a.stride, mode) for a, whole in zip(axes, full, strict=True)]
        sizes = [whole - a.before - a.after for a, whole in zip(axes, full, strict=True)]
    depth = call.exact_quotient(x.shape[1], group)
    call.require(both(x.shape[1] == w.shape[0], depth * group == x.shape[1]))
    # A Conv of the result must give the input's sizes again.
    rooms = [
        replace(a, size=size).room - (a.size - 1) * a.stride for a, size in zip(axes, sizes, strict=True)
    ]
    call.require(inside(rooms, [a.stride for a in axes]))
    call.require(inside(extra, [larger(a.stride, a.dilation) for a in axes]))
    call.require(both(*(size >= 1 for size in sizes)))

    def products(index: Index) -> Element:
        part = quotient(index[1], w.shape[1])

        def term(k: Index) -> Element:
            spread = [
                i + a.before - offset * a.dilation
                for a, i, offset in zip(axes, index[2:], k[1:], strict=True)
            ]
            place = [quotient(i, a.stride) for a, i in zip(axes, spread, strict=True)]
            lands = equal([i * a.stride for a, i in zip(axes, place, strict=True)], spread)
            channel = part * depth + k[0]
            return call.select(
                both(lands, inside(place, x.shape[2:])),
                lambda: (
                    x.at((index[0], channel, *place)) * w.at((channel, index[1] - part * w.shape[1], *k[1:]))
                ),
                lambda: constant(0, x.type),
            )

        return total(call, (depth, *kernel), term)

    return _biased(call, w.shape[1] * group, sizes, products)


def _window_count(axis: _Axis, rounds_up: bool) -> Dim:
    """onnxruntime runs a pool whose window is too large, and gives one window or none."""
    if not rounds_up:
        return _truncated(axis.room, axis.stride) + 1
    last = quotient(axis.room + axis.stride - 1, axis.stride)
    # A window that rounding up adds must start before the padding at the end.
    return pick(last * axis.stride >= axis.size + axis.before, last, last + 1)


def _pool(call: Call) -> tuple[Index, list[_Axis], Index]:
    """The kernel, the axes and the result's shape."""
    x = call[0]
    require_poolable(call)
    kernel = call.integers("kernel_shape", len(x.shape) - 2) or ()
    call.require(len(kernel) > 0)
    (axes, mode), rounds_up = _axes(call, kernel), call.flag("ceil_mode")
    call.require(both(*(both(a.before < a.kernel, a.after < a.kernel) for a in axes)))
    if mode.startswith("SAME"):  # unlike a Conv's, this padding may be negative
        amounts = [*map(_same_padding, axes)]
        firsts = [_truncated(amount + (mode == "SAME_LOWER"), 2) for amount in amounts]
        axes = [replace(a, before=n, after=m - n) for a, n, m in zip(axes, firsts, amounts, strict=True)]
    counts = [_window_count(a, rounds_up) for a in axes]
    call.require(both(*(count >= 0 for count in counts)))
    return kernel, axes, (*x.shape[:2], *counts)


def _over(reducer: Reducer, call: Call, kernel: Index, body: Body) -> Element:
    """A window whose last size is stated as 1 has the very terms of one without that axis."""
    if len(kernel) > 1 and (kernel[-1] == 1) is True:
        return reducer(call, kernel[:-1], lambda k: body((*k, 0)))
    return reducer(call, kernel, body)


def _average_pool(call: Call) -> Output:
    (kernel, axes, sizes), counts_padding = _pool(call), call.flag("count_include_pad")
    zero, one = (constant(number, call[0].type) for number in (0, 1))
    beyond = zero if call.flag("ceil_mode") else choose(COUNTS_OVERHANG, one, zero)

    def at(index: Index) -> Element:
        def counted(offsets: Index) -> Element:
            place = [*map(_Axis.source, axes, index[2:], offsets)]
            padded = both(*(i < a.size + a.after for a, i in zip(axes, place, strict=True)))
            if counts_padding:
                return call.select(padded, lambda: one, lambda: beyond)
            return call.select(inside(place, call[0].shape[2:]), lambda: one, lambda: zero)

        read = _window(call, axes, index, zero)
        return _over(total, call, kernel, lambda k: read(index[1], k)) / _over(total, call, kernel, counted)

    return Output(sizes, at)


def _max_pool(call: Call) -> list[Output]:
    x, (kernel, axes, sizes) = call[0], _pool(call)

    def largest(index: Index) -> Element:
        read = _window(call, axes, index, constant("bottom", x.type))
        return _over(pooled_maximum, call, kernel, lambda k: read(index[1], k))

    return [Output(sizes, largest)]


AVERAGE_POOL = Meaning(_average_pool, exact=False)
CONV = Meaning(_conv, exact=False)
CONV_TRANSPOSE = Meaning(_conv_transpose, exact=False)
MAX_POOL = Meaning(_max_pool)
