"""The check in a target: does a model run there, and give what its reference gives in onnxruntime?"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.formats.meaning import Meaning, recorded
from graphopt.graph.dtypes import FLOATS, HALVES, NATIVE, DType
from graphopt.graph.ir import Model, Node, Port, Value
from graphopt.parity.comparison import NOISE_MARGIN, PERTURBATIONS
from graphopt.parity.difference import CONVERTED, Difference, Tolerance, differences
from graphopt.parity.formats import checks_for
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.given import save_feed
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import masks_of, output_types
from graphopt.parity.outcomes import Outcome
from graphopt.parity.verdict import Feed, Settings, Status, cannot_run
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.targets.features import depends_on_data
from graphopt.runtimes.targets.running import AbsentError, Running, running
from graphopt.runtimes.targets.table import Target

#: For float32. Each runtime approximates Exp, Erf and the like in its own way, and sums in another order.
TOLERANCE = 1e-3
#: Runtimes differ on NaN, on overflow and on empty tensors in any model, so those are not compared.
_PROBES = {Kind.UNUSUAL, Kind.ZEROS, Kind.LARGE, Kind.ENDS}


@dataclass(frozen=True, slots=True)
class TargetVerdict:
    status: Status
    #: A whole sentence, unless it is verified.
    reason: str = ""
    #: The first node that the target refuses or gets wrong.
    node: Node | None = None
    #: Whether the target runs the model and gives wrong results. Otherwise a mismatch is a refusal.
    is_silent: bool = False
    #: The release that the model ran in, if it did.
    release: str | None = None
    max_error: float | None = None
    input_sets: int = 0
    notes: tuple[str, ...] = ()

    @property
    def has_run(self) -> bool:
        return self.release is not None


def check_in_target(
    reference: Model,
    model: Model,
    target: Target,
    settings: Settings,
    runtime: Runtime,
    external: bool | None = None,
) -> TargetVerdict:
    """`model` is inferred, has no functions, and takes the reference's inputs."""
    try:
        with running(target, settings) as there:
            settings.progress(f"Running in {there}")
            return _Check(reference, model, target, settings, runtime, there, external).judge()
    except AbsentError as error:
        return TargetVerdict("unverified", str(error))
    finally:
        runtime.unload()


@dataclass
class _Check:
    reference: Model
    model: Model
    target: Target
    settings: Settings
    runtime: Runtime
    there: Running
    external: bool | None

    def judge(self) -> TargetVerdict:
        ports = (*self.model.graph.input_ports, *self.model.graph.output_ports)
        # Only onnxruntime takes strings and sequences from Python.
        others = {DType.STRING, DType.UNKNOWN}
        carried = NATIVE | others if self.target.runtime == "onnxruntime" else NATIVE - others
        if odd := next((port for port in ports if port.dtype not in carried), None):
            advice = "; --io-dtype float32 changes that" if odd.dtype is DType.BFLOAT16 else ""
            reason = f"The model was not run in {self.there}, because of the type of {odd.name!r}{advice}."
            return TargetVerdict("unverified", reason)
        checks = checks_for(self.reference)
        self._executor = checks.executor(self.reference, Meaning(), self.runtime)
        self._types = output_types(checks.executor(self.model, Meaning(), self.runtime))
        inputs = Inputs(self._executor, self.settings, checks.generator, self.model.graph.input_ports)
        try:
            trials = inputs.ordinary()
            is_repeatable = not checks.is_random(self.reference) or self._repeats(trials)
            probes = inputs.probes(trials, _PROBES | self._guarded()) if is_repeatable else []
        except RunError as error:
            return TargetVerdict("unverified", cannot_run(error, self._executor, "model", self.settings))
        # Only onnxruntime lets a caller override a weight.
        weights = {port.name for port in self.model.graph.input_ports if port.default is not None}
        trials += [
            t
            for t in probes
            if weights.isdisjoint(t.feed) and (t.kind is not Kind.NON_FINITE or _is_finite(t.results))
        ]
        self.runtime.unload()
        self.there.load(self.model, self.external)
        verdict = self._compare(trials, is_repeatable)
        return replace(verdict, release=self.there.release, input_sets=len(trials))

    def _repeats(self, trials: list[Trial]) -> bool:
        """Whether the random numbers have no effect on these inputs, as when their scale is 0."""
        again = (differences(t.results, self._executor.run(t.feed), self._tolerance, t.kind) for t in trials)
        return not any(found.fault or found.error for each in again for found in each.values())

    def _guarded(self) -> set[Kind]:
        """A model that asks for NaN or Inf is meant for such inputs."""
        asks = any(node.op in ("IsNaN", "IsInf") for node in self.reference.graph.walk())
        return {Kind.NON_FINITE} if asks and not recorded(self.model).assumes_finite else set()

    def _compare(self, trials: list[Trial], is_repeatable: bool) -> TargetVerdict:
        worst, doubt, compared = Difference(), None, set()
        for trial in trials:
            try:
                results = _like(trial.results, self.there.run(trial.feed))
            except RunError as error:
                if trial.kind is Kind.ORDINARY:
                    return self._fails(trial, f"{self.there} refuses the model: {error}.", is_silent=False)
                doubt = doubt or TargetVerdict(
                    "unverified", f"{self.there} fails on {trial.kind.value}: {error}."
                )
                continue
            kind = trial.kind if is_repeatable else Kind.EMPTY
            for name, found in differences(trial.results, results, self._tolerance, kind).items():
                if not found.fault:
                    worst |= found
                    compared |= {name} if found.conclusive else set()
                elif is_repeatable and (doubt is None or trial.kind is Kind.ORDINARY):
                    doubt = self._explain(Outcome(trial, name, found, None))
                    if doubt.status == "mismatch":
                        return doubt
        if not is_repeatable:
            return TargetVerdict(
                "unverified",
                f"The model runs in {self.there}, which draws other random numbers than onnxruntime.",
            )
        if blank := [
            port.name
            for port, v in self._executor.outputs
            if v and v.const is None and port.name not in compared
        ]:
            what = f"the output {blank[0]!r} is always empty or not finite"
            doubt = doubt or TargetVerdict(
                "unverified", f"The comparison in {self.there} could not have failed: {what}. Give --inputs."
            )
        return doubt or self._unreached() or TargetVerdict("verified", max_error=worst.error)

    def _explain(self, outcome: Outcome) -> TargetVerdict:
        trial, text = outcome.trial, str(outcome)
        if self._is_noise(outcome):
            return TargetVerdict(
                "unverified",
                f"The results in {self.there} differ by no more than the model amplifies rounding. {text}",
            )
        found = self._fails(
            trial, f"{self.there} gives other results than onnxruntime. {text}", is_silent=True
        )
        # A model that is right on ordinary inputs is still of use.
        return found if trial.kind is Kind.ORDINARY else replace(found, status="unverified")

    def _is_noise(self, outcome: Outcome) -> bool:
        trial, masks = outcome.trial, masks_of(self._executor.model)
        if outcome.difference.inexcusable or self.settings.sets_tolerance:
            return False
        with suppress(RunError):
            for seed in range(PERTURBATIONS):
                moved = self._executor.perturbed(seed, masks).run(trial.feed)
                noise = differences(trial.results, moved, self._tolerance, trial.kind)[outcome.output]
                if not noise.inexcusable and outcome.difference.error <= NOISE_MARGIN * noise.error:
                    return True
        return False

    def _unreached(self) -> TargetVerdict | None:
        """A known fault may show only on other inputs, above all at a node that picks by its values."""
        # Taken apart, a dynamic quantizer still has the division whose ties a target may round otherwise.
        quantizers = (node for node in self.reference.graph.walk() if node.op == "DynamicQuantizeLinear")
        for node in () if self.settings.inputs else (*self.model.graph.walk(), *quantizers):
            fault = self.target.fault_of(node, self.model.opset)
            values = (value for value in (*node.inputs, *node.outputs) if value and value.dtype not in FLOATS)
            if fault and fault.is_silent and (fault.is_certain or any(map(depends_on_data, values))):
                doubt = f"{self.target} {fault.phrase(node.qualified)}, as at {node}"
                return TargetVerdict("unverified", f"The outputs agree, but {doubt}. Give --inputs.")
        return None

    def _tolerance(self, name: str) -> Tolerance:
        return self._tolerance_in(self._types[name])

    def _tolerance_in(self, dtype: DType) -> Tolerance:
        if self.settings.sets_tolerance:
            return Tolerance.fit_for(DType.FLOAT32, dtype, self.settings)
        # Runtimes round to half precision at different places.
        return Tolerance(CONVERTED[dtype], whole=True) if dtype in HALVES else Tolerance(TOLERANCE)

    def _fails(self, trial: Trial, reason: str, is_silent: bool) -> TargetVerdict:
        self.settings.progress(f"Looking for the first node at fault in {self.there}")
        if node := self._first_at_fault(trial, is_silent):
            reason += f" It first {'goes wrong' if is_silent else 'fails'} at {node}."
        self.there.load(self.model, self.external)
        notes = []
        if self.settings.save_inputs:
            save_feed(trial.feed, self.settings.save_inputs)
            notes.append(f"The inputs that show it are in {self.settings.save_inputs}.")
        return TargetVerdict("mismatch", reason, node, is_silent, notes=tuple(notes))

    def _first_at_fault(self, trial: Trial, is_silent: bool) -> Node | None:
        """Bisect over the model's beginnings, so that a fault of several nodes together is found too."""
        self.model.graph.sort()
        nodes = [*self.model.graph.nodes]
        good, bad = 0, len(nodes)
        if not nodes or not self._goes_wrong(nodes, trial, is_silent):
            return None
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (
                (good, middle) if self._goes_wrong(nodes[:middle], trial, is_silent) else (middle, bad)
            )
        return nodes[bad - 1]

    def _goes_wrong(self, nodes: list[Node], trial: Trial, is_silent: bool) -> bool:
        part = _beginning(self.model, nodes)
        if not part.graph.output_ports:
            return False
        self.there.load(part)
        try:
            got = self.there.run(trial.feed)
        except RunError:
            return not is_silent
        with suppress(CannotVerifyError):
            if is_silent:
                executor: Executor = checks_for(part).executor(part, Meaning(), self.runtime)
                want, types = (
                    executor.run(
                        {p.name: trial.feed[p.name] for p in executor.inputs if p.name in trial.feed}
                    ),
                    output_types(executor),
                )
                found = differences(
                    want, _like(want, got), lambda name: self._tolerance_in(types[name]), trial.kind
                )
                return bool(reduce(or_, found.values()).fault)
        return False


def _beginning(model: Model, nodes: list[Node]) -> Model:
    """The first nodes of a model. Its outputs are the values that the rest needs, as floats."""
    copies: dict[Value, Value] = {}
    part, taken = model.clone(copies), {*nodes}
    graph, later = part.graph, [node for node in model.graph.nodes if node not in taken]
    needed = {value for node in (*later, model.graph.sink) for value in node.reads()}
    outputs: list[tuple[Value, Port]] = []
    for value in (
        copies[v]
        for node in nodes
        for v in node.outputs
        if v in needed and v.dtype in NATIVE - {DType.STRING}
    ):
        if value.dtype is not DType.FLOAT32:
            shape, value = value.shape, graph.add("Cast", [value], {"to": int(DType.FLOAT32)}).output
            value.dtype, value.shape = DType.FLOAT32, shape
        sizes = None if value.shape is None else tuple(d if isinstance(d, int) else None for d in value.shape)
        outputs.append((value, Port(f"graphopt_{len(outputs)}", value.dtype, sizes)))
    graph.sink.set_inputs(())
    graph.output_ports = []
    graph.set_outputs(outputs)
    for node in reversed([*graph.nodes]):
        if not any(value.uses for value in node.outputs):
            graph.remove(node)
    used = [pair for pair in zip(graph.inputs, graph.input_ports, strict=True) if pair[0].uses]
    used = used or [*zip(graph.inputs[:1], graph.input_ports, strict=False)]
    graph.inputs, graph.input_ports = [value for value, _ in used], [port for _, port in used]
    return part


def _like(want: Feed, got: Mapping[str, Any]) -> dict[str, Any]:
    """Runtimes differ in how they hand back a scalar or a vector, and in the type of truth values."""

    def fitted(a: Any, b: Any) -> Any:
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return b
        b = b.astype(bool) if a.dtype == bool and b.dtype == np.uint8 else b
        return b.reshape(a.shape) if a.ndim < 2 and a.size == b.size == max(b.shape, default=1) else b

    return {name: fitted(want.get(name), result) for name, result in got.items()}


def _is_finite(results: Feed) -> bool:
    return all(
        np.isfinite(x).all() for x in results.values() if isinstance(x, np.ndarray) and x.dtype.kind == "f"
    )
