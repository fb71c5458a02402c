"""The form of a convolution that runs in 8 bits, with the ranges of its input and its result fixed ahead."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.tensor import Tensor
from graphopt.precision.quantize.building import ArrayFile, Builder
from graphopt.precision.quantize.rounding import Rounded

#: A range may be cut to these shares of what was seen, if finer steps are worth the clipping.
_CUTS = (1.1, 0.9, 0.75, 0.6)
_SAMPLE = 1 << 19
#: Other inputs have larger peaks than those that were seen, so clipping counts this many times.
_CLIPPING = 4


@dataclass(frozen=True, slots=True)
class Grid:
    """The 256 values that a tensor is rounded to."""

    step: float
    zero: int

    @staticmethod
    def of(arrays: list[Array]) -> "Grid":
        low, high = min(float(x.min(initial=0)) for x in arrays), max(float(x.max(initial=0)) for x in arrays)
        if high - low < 1e-30:
            return Grid(1, 0)
        # An odd stride meets every channel and position.
        sample = np.concatenate([x.ravel()[:: x.size * len(arrays) // _SAMPLE | 1] for x in arrays])
        grids = [Grid((high - low) * cut / 255, round(-255 * low / (high - low))) for cut in _CUTS]
        return min(grids, key=lambda grid: grid._error(sample))

    def rounded(self, x: Array) -> Array:
        return np.asarray(np.rint(x / self.step).clip(-self.zero, 255 - self.zero) * self.step)

    def _error(self, sample: Array) -> float:
        gaps = abs(self.rounded(sample) - sample)
        return float(np.square(gaps * np.where(gaps > self.step, _CLIPPING**0.5, 1)).sum())


def result_of(conv: Node) -> Value:
    """The value that is quantized after a convolution. A Relu costs nothing there, and halves the range."""
    user = conv.only_reader()
    if user is None or user.qualified not in ("Relu", "Clip"):
        return conv.output
    is_free = not (user.pinned or user.output.pinned) and all(v is None or v.const for v in user.inputs[1:])
    return user.output if is_free else conv.output


def patches(conv: Node, kernel: tuple[int, ...], x: Array, count: int) -> Array:
    """Some of the first group's windows, as rows with the channels last, as runtimes order them."""
    rank = len(kernel) - 2
    pads, dilations = conv.attrs.get("pads", (0,) * 2 * rank), conv.attrs.get("dilations", (1,) * rank)
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel[2:], dilations, strict=True)]
    ends = [
        (pads[k], max(pads[rank + k], span - size - pads[k]))
        for k, (span, size) in enumerate(zip(spans, x.shape[2:], strict=True))
    ]
    padded = np.pad(x[:, : kernel[1]], [(0, 0), (0, 0), *ends])
    windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
    steps = [slice(None, None, gap) for gap in (*[1] * (2 + rank), *dilations)]
    windows = np.moveaxis(windows[tuple(steps)], 1, -1)
    total = int(np.prod(places := windows.shape[: 1 + rank]))
    chosen = np.random.default_rng(0).choice(total, min(count, total), replace=False)
    return np.asarray(windows[np.unravel_index(chosen, places)]).reshape(len(chosen), -1)


def channels_last(weights: Array) -> Array:
    """A convolution's weights as a matrix whose rows go with those of `patches`."""
    return np.moveaxis(weights, 1, -1).reshape(len(weights), -1).T


@dataclass(frozen=True, slots=True, eq=False)
class Static:
    before: Grid
    after: Grid
    codes: Tensor
    scales: Array
    #: In steps of the input's scale times each channel's.
    bias: Tensor

    @staticmethod
    def of(
        grids: tuple[Grid, Grid], rounded: Rounded, kernel: tuple[int, ...], bias: Array, scratch: ArrayFile
    ) -> "Static | None":
        """None if the bias does not fit 32 bits."""
        codes = np.moveaxis(rounded.codes.T.reshape(kernel[0], *kernel[2:], kernel[1]), -1, 1)
        # A channel whose weights are nearly 0 is only its bias, which then sets the scale.
        least = abs(bias) / (grids[0].step * 2**30)
        scales = np.maximum(rounded.scales[0], least).astype(np.float32)
        kept = (rounded.scales[0] / scales).reshape(-1, *[1] * (len(kernel) - 1))
        steps = np.rint(bias / (scales * np.float32(grids[0].step)))
        if not np.isfinite(steps).all():
            return None
        return Static(
            *grids, scratch.keep(np.rint(codes * kept).astype(np.int8)), scales, Tensor.of(steps, DType.INT32)
        )

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + 4 * self.bias.nbytes

    def built(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        x = on_grid(build, node.inputs[0], self.before)
        zeros, scales = Tensor.of(np.zeros(len(self.scales)), DType.INT8), Tensor.of(self.scales)
        weights = build.add("DequantizeLinear", self.codes, scales, zeros, axis=0)
        steps = Tensor.of(self.scales * np.float32(self.before.step))
        y = build.add(
            "Conv", x, weights, build.add("DequantizeLinear", self.bias, steps, axis=0), **node.attrs
        )
        if (old := result_of(node)) is not node.output and old.producer:
            y = build.add(old.producer.op, y, *old.producer.inputs[1:])
        return old, on_grid(build, y, self.after)


def on_grid(build: Builder, x: Value | None, grid: Grid) -> Value:
    """The value through a QuantizeLinear and a DequantizeLinear, which runtimes fuse with a layer."""

    def both() -> Value:
        step, zero = Tensor.of(grid.step, DType.FLOAT32), Tensor.of(grid.zero, DType.UINT8)
        found = build.add("DequantizeLinear", build.add("QuantizeLinear", x, step, zero), step, zero)
        build.shared[found, grid] = found
        return found

    return build.once((x, grid), both)


def join_sums(nodes: list[Node]) -> None:
    """Let an Add between quantized layers read quantized operands, so that it runs in 8 bits too."""
    for add in (node for node in nodes if node.qualified == "Add" and node.alive and not node.pinned):
        twins = [_dequantized(value, add) for value in add.inputs]
        if all(twins) and _dequantized(result_of(add), add):
            add.set_inputs(twins)


def _dequantized(value: Value | None, near: Node) -> Value | None:
    if value is None or (value.producer and value.producer.op == "DequantizeLinear"):
        return value
    quantizers = (user for user in value.uses if user.op == "QuantizeLinear" and user.graph is near.graph)
    return next((reader.output for user in quantizers for reader in user.output.uses), None)
