"""The forms that multiply in 8 bits, with the range of a linear layer's input found on each run."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import rank_of
from graphopt.graph.tensor import Tensor
from graphopt.precision.quantize.building import ArrayFile, Builder
from graphopt.precision.quantize.layers import Layer, bias_after
from graphopt.precision.quantize.rounding import Rounded

#: Keeps a row of zeros from being divided by 0.
_TINY = 1e-30


@dataclass(frozen=True, slots=True, eq=False)
class Smoothing:
    """Evens out the features of an input, so that a few large ones do not take all of its 8 bits.

    The centre goes into the bias, which also corrects the mean error of the rounded weights. The factors go
    into the weights, as in SmoothQuant.
    """

    centre: Tensor
    factors: Tensor

    @staticmethod
    def of(rows: Array, matrices: Iterable[Array]) -> "Smoothing":
        """For an input with these typical rows, and all the layers that read it."""
        sizes = abs(rows).max(1).astype(np.float64) + _TINY
        # Some rows are many times larger than the rest, and would drag the centre along.
        centre = np.average(rows, 0, weights=np.maximum(sizes, np.median(sizes)) ** -2.0).astype(np.float32)
        moved = rows - centre
        moved /= np.maximum(np.sqrt(np.square(moved).mean(1, keepdims=True)), _TINY)
        inputs = np.square(np.square(moved)).mean(0) ** 0.25
        weights = np.sqrt(
            np.mean(
                [np.einsum("kn,kn->k", w, w) / max(np.einsum("kn,kn->", w, w), _TINY) for w in matrices], 0
            )
        )
        # A feature that was quiet on these rows need not be on others.
        inputs, weights = (x + 0.2 * x.mean() + _TINY for x in (inputs, weights))
        factors = np.sqrt(weights / weights.mean() * inputs.mean() / inputs)
        return Smoothing(Tensor.of(centre, DType.FLOAT32), Tensor.of(factors, DType.FLOAT32))

    def applied(self, rows: Array) -> Array:
        return np.asarray((rows - self.centre.array()) * self.factors.array())

    def weights(self, matrix: Array) -> Array:
        return np.asarray(matrix / self.factors.array()[:, None])


def quantized_rows(rows: Array, by_row: bool) -> Array:
    """What one run makes of smoothed rows."""
    sizes = abs(rows).max(1, keepdims=True) + _TINY if by_row else np.float32(1)
    unit = rows / sizes
    step = (unit.max(initial=0) - unit.min(initial=0)) / 255 or 1
    return np.asarray(np.rint(unit / step) * step * sizes)


@dataclass(frozen=True, slots=True, eq=False)
class Dynamic:
    layer: Layer
    smoothing: Smoothing
    #: By input and output. For a table they lie the other way round, and the runtime transposes them once.
    codes: Tensor
    scales: Tensor
    #: The product of the centre and the float weights.
    offset: Array

    @staticmethod
    def of(
        layer: Layer, smoothing: Smoothing, matrix: Array, rounded: Rounded, scratch: ArrayFile
    ) -> "Dynamic":
        codes = scratch.keep(rounded.codes.T if _is_table(layer) else rounded.codes)
        return Dynamic(
            layer, smoothing, codes, scratch.keep(rounded.scales[0]), smoothing.centre.array() @ matrix
        )

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + 2 * (self.scales.nbytes + self.smoothing.centre.nbytes)

    def whole(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        return self._built(build, node, by_row=False)

    def by_row(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        return self._built(build, node, by_row=True)

    def _built(self, build: Builder, node: Node, by_row: bool) -> tuple[Value, Value]:
        if self.layer.looks_up(node):
            return node.output, self._lookup(build, node.inputs[1])
        x = node.inputs[0]
        codes, step, zero, sizes = build.once(
            (x, self.smoothing, by_row), lambda: self._input(build, x, by_row)
        )
        weights: Value | Tensor = self.codes
        if _is_table(self.layer):
            weights = build.decoded(self, lambda outer: outer.add("Transpose", self.codes, perm=(1, 0)))
        # onnxruntime fuses these four nodes, and the Add after them.
        product = build.add("Cast", build.add("MatMulInteger", codes, weights, zero), to=DType.FLOAT32)
        result = build.add("Mul", product, build.add("Mul", step, self.scales))
        result = build.add("Mul", result, sizes) if sizes else result
        third, (last, bias) = node.input(2), bias_after(node) or (node, None)
        if bias is None and third and third.const and third.const.shape == self.offset.shape:
            bias, third = third, None
        offset = self.offset + bias.const.array() if bias and bias.const else self.offset
        # A Sum was put there to keep onnxruntime from a slow fusion. Only an Add fuses with the product.
        result = build.add(
            "Sum" if sizes and last.op == "Sum" else "Add", result, Tensor.of(offset, DType.FLOAT32)
        )
        return last.output, build.add("Add", result, third) if third else result

    def _input(
        self, build: Builder, x: Value | None, by_row: bool
    ) -> tuple[Value, Value, Value, Value | None]:
        smooth, sizes = build.once((x, self.smoothing), lambda: self._smoothed(build, x)), None
        if by_row:
            sizes = build.add("Add", build.add("ReduceMax", build.add("Abs", smooth), axes=(-1,)), _TINY)
            smooth = build.add("Div", smooth, sizes)
        codes, step, zero = build.several("DynamicQuantizeLinear", 3, smooth)
        return codes, step, zero, sizes

    def _smoothed(self, build: Builder, x: Value | None) -> Value:
        centre, factors = self.smoothing.centre, self.smoothing.factors
        return build.add("Mul", build.add("Sub", x, centre), factors)

    def _lookup(self, build: Builder, indices: Value | None) -> Value:
        numbers = build.add("Cast", build.add("Gather", self.codes, indices), to=DType.FLOAT32)
        scales = build.add("Unsqueeze", build.add("Gather", self.scales, indices), (rank_of(indices),))
        return build.add("Mul", build.add("Mul", numbers, scales), self.smoothing.factors)


def _is_table(layer: Layer) -> bool:
    return any(layer.looks_up(node) for node, _ in layer.readers)
