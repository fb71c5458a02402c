"""Make a layer's forms from a sample of its input, each with its size, its time and its noise."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.precision.quantize import blocks, costs, rounding, static
from graphopt.precision.quantize.building import ArrayFile
from graphopt.precision.quantize.dynamic import Dynamic, Smoothing, quantized_rows
from graphopt.precision.quantize.layers import Build, Form, Kind, Layer

#: A layer's noise is measured on at most so many of its outputs.
_TEST_COLUMNS = 1024
#: Where no run shows how many rows a layer gets.
_USUAL_ROWS = 64

#: A form's kind, bytes, noise and nodes.
_Offer = tuple[Kind, int, float, Build]


@dataclass(frozen=True, slots=True)
class Sample:
    """Rows of a layer's input: those to calibrate on, and those of each set that is held out."""

    seen: Array
    held_out: list[Array]
    #: How many rows a run has.
    count: float
    #: For a linear layer.
    smoothing: Smoothing | None = None
    #: For a convolution's input and result.
    grids: tuple[static.Grid, static.Grid] | None = None


@dataclass(frozen=True, slots=True)
class Maker:
    bits: int
    #: Whether onnxruntime's own operators may be used.
    is_for_onnxruntime: bool
    #: Whether a run usually has one row, whatever the given inputs have.
    decodes: bool
    scratch: ArrayFile

    def make_forms(self, layer: Layer, sample: Sample | None) -> None:
        matrix = layer.matrix()
        (depth, width), rows = matrix.shape, 1 if self.decodes else sample.count if sample else _USUAL_ROWS
        is_table = all(node.op == "Gather" for node, _ in layer.readers)

        def time(kind: Kind) -> float:
            return 0 if is_table else costs.time_of(kind, depth, width, rows)

        layer.time = time(Kind.FLOAT)
        if np.isfinite(matrix).all():
            offers = self._offers(layer, matrix, sample)
            with np.errstate(all="ignore"):  # the squares of huge weights overflow
                forms = [Form(kind, size, time(kind), noise, build) for kind, size, noise, build in offers]
            layer.forms = [form for form in forms if np.isfinite(form.noise)]

    def _offers(self, layer: Layer, matrix: Array, sample: Sample | None) -> Iterator[_Offer]:
        if sample and sample.grids:
            yield from self._static(layer, sample, sample.grids)
            # The patches have their channels last, and the weights in the file have them first.
            order = np.moveaxis(np.arange(len(matrix)).reshape(*layer.shape[2:], -1), -1, 0).ravel()
            sample = replace(
                sample, seen=sample.seen[:, order], held_out=[x[:, order] for x in sample.held_out]
            )
        feedback = rounding.feedback_for(sample.seen) if sample and _may_compensate(layer) else None
        for bits in (8, 4) if self.bits == 4 and len(matrix) % 2 == 0 else (8,):
            yield from self._blocks(layer, matrix, sample, bits, feedback)
        # For one row MatMulNBits is as fast, and its error does not depend on the rest of the batch.
        if sample and sample.smoothing and not (self.decodes and self.is_for_onnxruntime):
            yield from self._dynamic(layer, matrix, sample, sample.smoothing)

    def _blocks(
        self, layer: Layer, matrix: Array, sample: Sample | None, bits: int, feedback: Array | None
    ) -> Iterator[_Offer]:
        rounded = rounding.in_blocks(matrix, bits, blocks.block_for(len(matrix), bits), feedback)
        made = blocks.Blocks.of(layer, rounded, bits, self.scratch)
        stored, computed = (Kind.STORED_4, Kind.BLOCKS_4) if bits == 4 else (Kind.STORED_8, Kind.BLOCKS_8)
        yield stored, made.nbytes, _noise(matrix, rounded, sample), made.stored
        if not (layer.products and blocks.runs_in_blocks(len(matrix), bits)):
            return
        noise = _noise(matrix, rounded, sample, lambda x: _rounded_in_blocks(x, len(rounded.scales)))
        if self.is_for_onnxruntime:
            yield computed, made.nbytes, noise, made.computed
        elif bits == 4 and len(layer.readers) == 1:
            yield computed, made.nbytes, noise, blocks.StandardBlocks.of(rounded, self.scratch).computed

    def _dynamic(self, layer: Layer, matrix: Array, sample: Sample, smoothing: Smoothing) -> Iterator[_Offer]:
        feedback = rounding.feedback_for(smoothing.applied(sample.seen)) if _may_compensate(layer) else None
        rounded = rounding.for_products(smoothing.weights(matrix), feedback)
        made = Dynamic.of(layer, smoothing, matrix, rounded, self.scratch)

        def noise(by_row: bool) -> float:
            return _noise(
                matrix, rounded, sample, lambda x: quantized_rows(smoothing.applied(x), by_row), made.offset
            )

        yield Kind.DYNAMIC, made.nbytes, noise(False), made.whole
        yield Kind.DYNAMIC_ROWS, made.nbytes, noise(True), made.by_row

    def _static(
        self, layer: Layer, sample: Sample, grids: tuple[static.Grid, static.Grid]
    ) -> Iterator[_Offer]:
        """The bias takes the mean error of the rounded weights.

        The sample shows only the first of several groups.
        """
        assert layer.weight.const is not None
        matrix, is_whole = static.channels_last(layer.weight.const.array()), _may_compensate(layer)
        rounded = rounding.for_products(matrix, rounding.feedback_for(sample.seen) if is_whole else None)
        shift = sample.seen.mean(0) @ (matrix - rounded.weights()) * is_whole
        given = layer.readers[0][0].input(2)
        bias = shift + given.const.array() if given and given.const else shift
        if made := static.Static.of(grids, rounded, layer.shape, bias, self.scratch):
            noise = _noise(matrix, rounded, sample, grids[0].rounded, shift, grids[1].step ** 2 / 12)
            yield Kind.STATIC, made.nbytes, noise, made.built


def _may_compensate(layer: Layer) -> bool:
    """A table's rows are also read by themselves, and each group of a convolution has other inputs."""
    return all(node.op != "Gather" and node.attrs.get("group", 1) == 1 for node, _ in layer.readers)


def _noise(
    matrix: Array,
    rounded: rounding.Rounded,
    sample: Sample | None,
    inputs: Callable[[Array], Array] = np.asarray,
    offset: Array | None = None,
    added: float = 0,
) -> float:
    """`inputs` gives the rows that the rounded weights multiply.

    `added` is the variance of a later rounding.
    """
    columns = slice(None, None, -(-matrix.shape[1] // _TEST_COLUMNS))
    exact, near = np.ascontiguousarray(matrix[:, columns]), rounded.weights(columns)
    if sample is None:
        return float(np.square(near - exact).sum() / max(np.square(exact).sum(), 1e-30))
    shares = []
    for rows in sample.held_out:
        want, got = rows @ exact, inputs(rows) @ near + (0 if offset is None else offset[columns])
        sizes = np.square(want).mean(1)
        shares.append((np.square(got - want).mean(1) + added) / (np.maximum(sizes, np.median(sizes)) + 1e-30))
    return float(np.concatenate(shares).mean())


def _rounded_in_blocks(rows: Array, count: int) -> Array:
    parts = rows.reshape(len(rows), count, -1)
    steps = abs(parts).max(2, keepdims=True) / 127 + 1e-30
    return np.asarray(np.rint(parts / steps) * steps).reshape(rows.shape)
