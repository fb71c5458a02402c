"""Run the model on the input sets, and hand over each layer's input as the run passes it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Value
from graphopt.parity.verdict import Feed
from graphopt.precision.quantize import equalizing, static
from graphopt.precision.quantize.building import ArrayFile
from graphopt.precision.quantize.dynamic import Smoothing
from graphopt.precision.quantize.forms import Sample
from graphopt.precision.quantize.layers import Layer, find_layers
from graphopt.runtimes.executor import key
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.stepper import Stepper, prepared
from graphopt.runtimes.worker import Worker

#: A layer is calibrated on about so many rows, and its noise is measured on so many others.
_ROWS, _TEST_ROWS = 4096, 512


@dataclass(frozen=True, slots=True)
class Sampler:
    model: Model
    #: With no sets to calibrate on, no layer gets a sample.
    calibration: Sequence[Feed]
    held_out: Sequence[Feed]
    runtime: Runtime

    def equalize(self, scratch: ArrayFile) -> None:
        """Even out the channels between the model's convolutions, in place."""
        convolutions = {layer.readers[0][0] for layer in find_layers(self.model) if len(_watched(layer)) == 2}
        if self.calibration and (groups := equalizing.find_groups(self.model, convolutions)):
            read = {(node.inputs[0],): None for group in groups for node in group.readers if node.inputs[0]}
            found = self._stream([*read], _channel_peaks)
            peaks = {value: np.max(each[0][: len(self.calibration)], 0) for (value,), each in found}
            for group in groups:
                equalizing.equalize(group, peaks, scratch)

    def samples(self, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Sample | None]]:
        siblings: dict[tuple[Value, ...], list[Layer]] = {}
        for layer in layers:
            siblings.setdefault(_watched(layer) if self.calibration else (), []).append(layer)
        yield from ((layer, None) for layer in siblings.pop((), []))
        for values, arrays in self._stream([*siblings]):
            sample = self._sample(siblings[values], arrays)
            yield from ((layer, sample) for layer in siblings[values])

    def _sample(self, layers: list[Layer], arrays: list[list[Array]]) -> Sample | None:
        """Linear layers that read one input share its smoothing, and so its quantized form."""
        if not all(x.size and np.isfinite(x).all() for each in arrays for x in each):
            return None
        first, count = layers[0], len(self.calibration)

        def rows(sets: list[Array], total: int) -> list[Array]:
            each = -(-total // len(sets))
            if first.is_convolution:
                return [static.patches(first.readers[0][0], first.shape, x, each) for x in sets]
            return [_some(x.reshape(-1, x.shape[-1]), each) for x in sets]

        seen, held_out = np.concatenate(rows(arrays[0][:count], _ROWS)), rows(arrays[0][count:], _TEST_ROWS)
        usual = float(np.mean([x.size / x.shape[1 if first.is_convolution else -1] for x in arrays[-1]]))
        if first.is_convolution:
            before, after = (static.Grid.of(each[:count]) for each in arrays)
            return Sample(seen, held_out, usual, grids=(before, after))
        return Sample(seen, held_out, usual, Smoothing.of(seen, (layer.matrix() for layer in layers)))

    def _stream(
        self, waiting: list[tuple[Value, ...]], reduce: Callable[[Array], Array] = np.asarray
    ) -> Iterator[tuple[tuple[Value, ...], list[list[Array]]]]:
        """Yield each tuple of values with their contents on each input set, as soon as the run has them."""
        if not waiting:
            return
        feeds = [*self.calibration, *self.held_out]
        copy = prepared(self.model, feeds[0])
        twins = dict(zip(_values(self.model), _values(copy), strict=True))
        stepper, kept = Stepper(copy, feeds, self.runtime), {twins[v] for values in waiting for v in values}
        for _ in stepper.steps(kept):
            if stepper.broken:
                raise next(iter(stepper.broken.values()))
            ready = [values for values in waiting if all(twins[v] in stepper.ready for v in values)]
            for values in ready:
                yield values, [self.runtime.call(_fetch, key(twins[value]), reduce) for value in values]
            waiting = [values for values in waiting if values not in ready]
            kept.intersection_update(twins[v] for values in waiting for v in values)


def _watched(layer: Layer) -> tuple[Value, ...]:
    """A linear layer's input, or a convolution's input and result. A run shows no value of a subgraph."""
    nodes = layer.products or [
        node for node, _ in layer.readers if node.op == "Conv" and len(layer.readers) == 1
    ]
    if len(nodes) != 1 or nodes[0].graph.parent or (x := nodes[0].inputs[0]) is None or x.const:
        return ()
    if nodes[0].op != "Conv":
        return (x,)
    return (x, static.result_of(nodes[0])) if (bias := nodes[0].input(2)) is None or bias.const else ()


def _some(rows: Array, count: int) -> Array:
    """Evenly spaced, and with the first, which in a language model is unlike the others."""
    return rows[:: -(-len(rows) // count)]


def _values(model: Model) -> list[Value]:
    return [*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs)]


def _channel_peaks(x: Array) -> Array:
    return np.asarray(abs(x).max((0, *range(2, x.ndim)), initial=0))


def _fetch(worker: Worker, name: str, reduce: Callable[[Array], Array]) -> list[Array]:
    return [reduce(values[name]) for values in worker.values]
