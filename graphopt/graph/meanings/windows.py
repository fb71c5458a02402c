"""The meanings of convolutions and pools."""

from collections.abc import Callable
from dataclasses import dataclass

from graphopt.graph.dtypes import DType
from graphopt.graph.meanings.call import Call, Meaning, Output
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
from graphopt.graph.meanings.sums import extreme, total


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


def _sliding(call: Call, kernel: Index, rounds_up: bool = False) -> tuple[list[_Axis], list[Dim]]:
    """The axes, and how many windows there are along each."""
    axes, mode = _axes(call, kernel)
    if mode.startswith("SAME"):
        counts = [quotient(a.size + a.stride - 1, a.stride) for a in axes]
        call.require(both(*(a.size >= 1 for a in axes)))
        needed = [(n - 1) * a.stride + a.reach - a.size for a, n in zip(axes, counts, strict=True)]
        return [_padded(a, amount, mode) for a, amount in zip(axes, needed, strict=True)], counts
    counts = []
    for a in axes:
        room = a.size + a.before + a.after - a.reach
        call.require(room >= 0)
        last = quotient(room + (a.stride - 1 if rounds_up else 0), a.stride)
        # A window that rounding up adds must start before the padding at the end.
        counts.append(pick(rounds_up and last * a.stride >= a.size + a.before, last, last + 1))
    return axes, counts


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
    axes, counts = _sliding(call, kernel)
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
        axes = [_padded(a, whole - size, mode) for a, whole, size in zip(axes, full, sizes, strict=True)]
    else:
        if mode.startswith("SAME"):
            axes = [_padded(a, whole - a.size * a.stride, mode) for a, whole in zip(axes, full, strict=True)]
        sizes = [whole - a.before - a.after for a, whole in zip(axes, full, strict=True)]
    depth = call.exact_quotient(x.shape[1], group)
    call.require(both(x.shape[1] == w.shape[0], depth * group == x.shape[1], *(more >= 0 for more in extra)))
    call.require(both(*(size >= 1 for size in (*sizes, *x.shape[2:]))))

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


def _pool(call: Call) -> tuple[Index, list[_Axis], Index]:
    """The kernel, the axes and the result's shape."""
    x = call[0]
    call.require(x.rank >= 3)
    kernel = call.integers("kernel_shape", len(x.shape) - 2) or ()
    call.require(both(len(kernel) > 0, *(size >= 1 for size in x.shape[1:])))
    axes, counts = _sliding(call, kernel, call.flag("ceil_mode"))
    call.require(both(*(both(a.before < a.kernel, a.after < a.kernel) for a in axes)))
    return kernel, axes, (*x.shape[:2], *counts)


def _average_pool(call: Call) -> Output:
    (kernel, axes, sizes), counts_padding = _pool(call), call.flag("count_include_pad")
    zero, one = (constant(number, call[0].type) for number in (0, 1))

    def at(index: Index) -> Element:
        def counted(offsets: Index) -> Element:
            place = [*map(_Axis.source, axes, index[2:], offsets)]
            padded = both(*(i < a.size + a.after for a, i in zip(axes, place, strict=True)))
            return call.select(
                padded if counts_padding else inside(place, call[0].shape[2:]), lambda: one, lambda: zero
            )

        read = _window(call, axes, index, zero)
        return total(call, kernel, lambda k: read(index[1], k)) / total(call, kernel, counted)

    return Output(sizes, at)


def _max_pool(call: Call) -> list[Output]:
    x, (kernel, axes, sizes) = call[0], _pool(call)

    def largest(index: Index) -> Element:
        read = _window(call, axes, index, constant("bottom", x.type))
        found = extreme(call, kernel, lambda k: read(index[1], k))
        # Some of onnxruntime's kernels start from the lowest finite value, and so never give -Inf.
        return choose((found < "lowest") & POOL_STAYS_FINITE, "lowest", found)

    return [Output(sizes, largest)]


POOL_STAYS_FINITE = variable("MaxPool never gives -Inf", DType.BOOL)
AVERAGE_POOL = Meaning(_average_pool, exact=False)
CONV = Meaning(_conv, exact=False)
CONV_TRANSPOSE = Meaning(_conv_transpose, exact=False)
MAX_POOL = Meaning(_max_pool)
