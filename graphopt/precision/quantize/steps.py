"""The steps of `--quantize`: make the forms, measure what each layer does to the outputs, and search."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.dtypes import HALVES
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.parity.budget import Budget, Error, has_numbers
from graphopt.parity.verdict import Feed
from graphopt.precision.quantize.applying import SWITCH, applied, nodes_of, switched
from graphopt.precision.quantize.building import ArrayFile
from graphopt.precision.quantize.forms import Maker
from graphopt.precision.quantize.layers import Form, Kind, Layer, find_layers
from graphopt.precision.quantize.sampling import Sampler
from graphopt.precision.search import Change, Point, Search, ladder
from graphopt.runtimes.executor import executor_for
from graphopt.runtimes.runtime import Runtime

#: What a share of the bytes is worth beside the same share of the time. Who asks for 4 bits wants a small
#: file.
_BYTES_WORTH = {8: 3, 4: 10}
#: Each layer's effect is measured on one input set, or on more while that takes no more runs than this in
#: all.
_PROBES = 120
#: A trial that passes must also keep to the budget on so many of the sets that it was calibrated on.
_SEEN = 2

Choice = Mapping[Layer, Form]


@dataclass(frozen=True, slots=True)
class Outcome:
    #: If it is over the budget, it has the least error that can be had with any gain.
    chosen: Point[Layer, Form]
    is_within: bool
    #: Every choice that was run.
    points: list[Point[Layer, Form]]


@dataclass(eq=False)
class Quantizer:
    """`model` is inferred, and may be changed in ways that keep its results."""

    model: Model
    bits: int
    budget: Budget
    calibration: Sequence[Feed]
    held_out: Sequence[Feed]
    is_for_onnxruntime: bool
    #: Whether a node of a form may be written.
    allows: Callable[[Node], bool]
    runtime: Runtime
    progress: Callable[[str], None]

    def __post_init__(self) -> None:
        self.decodes = _has_cache(self.model)
        self.layers: list[Layer] = []
        self._wanted: list[Feed] = []
        self._wanted_seen: list[Feed] = []
        self._effects: dict[Layer, float] = {}
        self._trials = 0

    def prepare(self) -> None:
        """Raises `UsageError` if there is nothing to quantize, or no error that can be measured."""
        self.progress("Running the float model")
        results = self._run(self.model, [*self.held_out, *self.calibration[:_SEEN]])
        self._wanted, self._wanted_seen = results[: len(self.held_out)], results[len(self.held_out) :]
        if not has_numbers(self._wanted):
            raise UsageError("the model gives no finite floats on these inputs, so no error can be measured")
        if (least := self.budget.error(self._wanted, self._wanted).bound) > self.budget.limit:
            raise UsageError(
                f"too few inputs: the {round(1 / least):,} rows that are held out cannot show a top1 "
                "error as low as "
                f"{self.budget.limit:g}, which takes {math.ceil(1 / self.budget.limit):,}; give more "
                "--inputs, or use --metric kl"
            )
        sampler = Sampler(self.model, self.calibration, self.held_out, self.runtime)
        maker = Maker(self.bits, self.is_for_onnxruntime, self.decodes, ArrayFile())
        sampler.equalize(maker.scratch)
        self.layers = find_layers(self.model)
        for k, (layer, sample) in enumerate(sampler.samples(self.layers), 1):
            self.progress(f"Rounding the weights, layer {k} of {len(self.layers)}")
            maker.make_forms(layer, sample)
        infer(self.model)
        for layer in self.layers:
            layer.forms = [
                form for form in layer.forms if form.nbytes < layer.nbytes and self._is_allowed(layer, form)
            ]
        if not any(layer.forms for layer in self.layers):
            is_half = any(value.dtype in HALVES for value in self.model.constants())
            raise UsageError(
                "there is nothing to quantize: no table, and no second operand of a layer, is a float32 "
                "constant "
                "of 1,024 elements or more that 8 bits would make smaller" + "; add --dtype float32" * is_half
            )
        self._measure_effects()

    def search(self, without: Collection[Kind] = ()) -> Outcome:
        changes = [change for layer in self._effects for change in ladder(self.changes_of(layer, without))]
        search = Search(changes, self._error, self.budget.limit)
        best = search.best()
        return Outcome(best, bool(best.choice) and best.error.bound <= self.budget.limit, search.points)

    def changes_of(self, layer: Layer, without: Collection[Kind] = ()) -> list[Change[Layer, Form]]:
        """From float to each of the layer's forms."""
        time, size = self._totals
        return [
            Change(
                layer,
                form,
                (layer.time - form.time) / time
                + _BYTES_WORTH[self.bits] * (layer.nbytes - form.nbytes) / size,
                self._effects.get(layer, math.inf) * form.noise,
            )
            for form in layer.forms
            if form.kind not in without
        ]

    @cached_property
    def _totals(self) -> tuple[float, int]:
        """The time and the bytes of all layers in float, which `prepare` settles."""
        return sum(each.time for each in self.layers) or 1, sum(each.nbytes for each in self.layers) or 1

    def _is_allowed(self, layer: Layer, form: Form) -> bool:
        return all(node is not None and self.allows(node) for node in nodes_of(self.model, layer, form))

    def _measure_effects(self) -> None:
        """Quantize each layer alone in its noisiest form. Its other forms are taken to harm in proportion."""
        probes = {
            layer: max(layer.forms, key=lambda form: form.noise) for layer in self.layers if layer.forms
        }
        count = max(_PROBES // len(probes), 1)
        feeds, wanted = self.held_out[:count], self._wanted[:count]
        executor = executor_for(switched(self.model, probes), self.runtime)
        for k, (layer, form) in enumerate(probes.items()):
            self.progress(f"Measuring each layer's effect, {k + 1} of {len(probes)}")
            got = [executor.run({**feed, SWITCH: np.array(k, np.int64)}) for feed in feeds]
            damage = self.budget.damage(wanted, got)
            # A layer that these inputs did not reach, as in another branch, keeps its mildest form.
            if damage == 0 < form.noise:
                layer.forms = [each for each in layer.forms if each.kind is Kind.STORED_8]
            self._effects[layer] = damage / max(form.noise, 1e-30)
        self.runtime.unload()

    def _error(self, choice: Choice) -> Error:
        self._trials += 1
        self.progress(f"Trial {self._trials}: {len(choice)} of {len(self.layers)} layers quantized")
        executor = executor_for(applied(self.model, choice), self.runtime)
        with self.runtime.optimizing():
            error = self.budget.error(self._wanted, [executor.run(feed) for feed in self.held_out])
            if error.bound > self.budget.limit or not has_numbers(self._wanted_seen):
                return error
            # The sets that are held out may happen to be the easy ones.
            seen = self.budget.error(
                self._wanted_seen, [executor.run(feed) for feed in self.calibration[:_SEEN]]
            )
        return Error(error.value, max(error.bound, seen.value))

    def _run(self, model: Model, feeds: Sequence[Feed]) -> list[Feed]:
        executor = executor_for(model, self.runtime)
        try:
            return [executor.run(feed) for feed in feeds]
        finally:
            self.runtime.unload()


def _has_cache(model: Model) -> bool:
    """Whether the model appends to keys and values that it is given, and so mostly runs on one token."""
    inputs = {value for value in model.graph.inputs if len(value.shape or ()) == 4}
    return any(
        node.op in ("Attention", "Concat", "GroupQueryAttention", "MultiHeadAttention")
        and any(
            node.graph.sink in value.uses and len(value.shape or ()) in (0, 4) for value in node.outputs[-1:]
        )
        and (node.attrs.get("axis") in (2, -2) or len(node.outputs) > 2)
        for value in inputs
        for node in value.uses
    )
