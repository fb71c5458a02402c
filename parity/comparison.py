"""Run two models on the same inputs, and decide what a difference between them means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.formats.dtypes import HALVES, DType
from graphopt.formats.graph import Model
from graphopt.parity import instrument
from graphopt.parity.difference import Difference, Tolerance, difference
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.generator import shapes_of
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import nudged, working_types
from graphopt.parity.regions import SMALL_REGION, Region, Survey, survey
from graphopt.parity.runtime import CrashError, HangError, Runtime
from graphopt.parity.session import LoadError, RunError
from graphopt.parity.verdict import Feed, Settings, Status, Verdict

#: Regions whose errors are under this share of their tolerance differ by rounding alone.
_ROUNDING = 0.1
#: A difference is noise if it is at most this many times what nudging the first model makes.
_NOISE_MARGIN, _NUDGES = 4, 3


@dataclass(frozen=True, slots=True)
class _Failure:
    trial: Trial
    output: str
    difference: Difference

    def __str__(self) -> str:
        shapes = ", ".join(str(list(shape)) for shape in shapes_of(self.trial.feed)[:4])
        where = f"{self.trial.kind.value} of shape {shapes}" if shapes else "every run"
        return f"The output {self.output!r} differs on {where}: {self.difference.fault}."


@dataclass
class Comparison:
    """`a` is the reference. `judge` gives the verdict, and leaves the other fields filled in."""

    a: Model
    b: Model
    settings: Settings
    runtime: Runtime
    #: The kinds of input on which the two must agree.
    kinds: set[Kind]
    #: Values of `b` to keep from its first run.
    observe: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    observed: Feed = field(default_factory=dict)
    #: The inputs that show a mismatch.
    failing: Feed | None = None

    def judge(self) -> Verdict:
        self._tolerances = _tolerances(self.a, self.b, self.settings)
        if any(tolerance.whole for tolerance in self._tolerances.values()):
            self.kinds = self.kinds - {Kind.LARGE, Kind.HUGE, Kind.ZEROS}  # a narrower type has other corners
        inputs = Inputs(self.a, self.settings, self.b.graph.input_ports, self.notes)
        try:
            self._run_first(inputs)
        except RunError as error:
            return self._without_reference(inputs, error)
        self.settings.progress("running the second model")
        program = self.runtime.compile(self.b, self.observe)
        totals = dict.fromkeys(self._tolerances, Difference())
        failures: list[_Failure] = []
        for trial in self.trials:
            try:
                results = self.runtime.run(program, trial.feed)
            except RunError as error:
                return self._second_fails(trial, error)
            self.observed = self.observed or {name: results[name] for name in self.observe}
            found = self._differences(trial.results, results, trial.kind)
            if any(d.fault for d in found.values()):
                found = self._allowing_for_overflow(trial, results, found)
            failures += [_Failure(trial, name, d) for name, d in found.items() if d.fault]
            totals = {name: totals[name] | d for name, d in found.items()}
        self.runtime.unload()
        if failures:
            return self._explain(failures)
        blind = [name for name, total in totals.items() if not total.telling and self._varies(name)]
        total = reduce(or_, totals.values(), Difference())
        if blind or not totals:
            what = (
                f"the output {blind[0]!r} is empty or not finite on every input set"
                if blind
                else "it has no output"
            )
            return self._from_regions(
                f"The comparison could not have failed: {what}. Give --inputs.", self._sets()
            )
        return _verdict("verified", "The outputs agree.", total)

    def _run_first(self, inputs: Inputs) -> None:
        self.settings.progress("running the first model")
        program = self.runtime.compile(self.a)
        runs = self.runtime.runs
        self.trials = inputs.ordinary(program, self.runtime)
        self.trials += inputs.probes(self.trials, self.kinds, program, self.runtime)
        if self.runtime.runs - runs > len(self.trials) and instrument.random_nodes(self.a):
            self.runtime.unload()  # the attempts that failed drew numbers that the second model will not
            self.trials = [replace(t, results=self.runtime.run(program, t.feed)) for t in self.trials]

    def _differences(self, want: dict[str, Any], got: dict[str, Any], kind: Kind) -> dict[str, Difference]:
        return {name: difference(want[name], got[name], fit, kind) for name, fit in self._tolerances.items()}

    def _allowing_for_overflow(
        self, trial: Trial, results: dict[str, Any], found: dict[str, Difference]
    ) -> dict[str, Difference]:
        """A fused node skips the roundings between its steps, and any overflow in them."""
        if (
            self.settings.sets_tolerance
            or not instrument.types_named(self.a) & HALVES
            or instrument.random_nodes(self.a)
        ):
            return found
        try:
            exact = self.runtime.run(self.runtime.compile(self.a, rounded=False), trial.feed)
        except RunError:
            return found
        closer = self._differences(exact, results, trial.kind)
        mended = {name: d for name, d in closer.items() if found[name].fault and not d.fault and d.telling}
        if mended:
            self.notes.append(
                "The second model agrees with the first as computed without rounding between nodes."
            )
        return found | mended

    def _varies(self, name: str) -> bool:
        """Whether other inputs could give an output something to compare."""
        graph = self.a.graph
        port, value = next(
            pair for pair in zip(graph.output_ports, graph.outputs, strict=True) if pair[0].name == name
        )
        declared_empty = any(0 in (p.shape or ()) for p in (port, *graph.input_ports))
        empty = all(getattr(trial.results[name], "size", 1) == 0 for trial in self.trials)
        return value.const is None and not (declared_empty and empty)

    def _sets(self, trials: Sequence[Trial] = ()) -> list[tuple[Kind, Feed]]:
        return [(t.kind, t.feed) for t in trials or self.trials if trials or t.kind is Kind.ORDINARY]

    def _survey(self, sets: list[tuple[Kind, Feed]], improvise: bool = False) -> Survey | None:
        self.settings.progress("checking region by region")
        try:
            return survey(self.a, self.b, sets, self.settings, self.runtime, improvise)
        except CrashError as error:
            self.notes.append(f"The regions could not be checked: {error}.")
            return None

    def _without_reference(self, inputs: Inputs, error: RunError) -> Verdict:
        if isinstance(error, LoadError):
            reason = f"onnxruntime cannot load the first model: {error}."
            if "not a registered" in reason or "No Op registered" in reason:
                reason += " A library of custom operators can be given with --custom-ops."
        else:
            reason = f"The first model does not run: {error}." + " Give --inputs." * (
                not self.settings.inputs
            )
        if isinstance(error, CrashError) or (isinstance(error, LoadError) and error.too_new):
            return Verdict("unverified", reason)
        try:
            return self._from_regions(
                reason, [(Kind.ORDINARY, feed) for feed in inputs.untried()], improvise=True
            )
        except CannotVerifyError:
            return Verdict("unverified", reason)

    def _from_regions(self, reason: str, sets: list[tuple[Kind, Feed]], improvise: bool = False) -> Verdict:
        """The models cannot be compared whole. Regions can still show a fault, but not prove there is none."""
        found = self._survey(sets, improvise)
        if found and (culprit := found.culprit):
            self.failing = sets[0][1]
            return _blaming(culprit, "", culprit.difference)
        if found and found.regions:
            agree = sum(bool(region.difference and region.difference.telling) for region in found.regions)
            self.notes.append(
                f"Checked by themselves, {agree} of the {len(found.regions)} changed regions agree."
            )
        return Verdict("unverified", reason)

    def _second_fails(self, trial: Trial, error: RunError) -> Verdict:
        if isinstance(error, LoadError) and error.too_new:
            return Verdict("unverified", f"The second model is too new for this onnxruntime: {error}.")
        self.failing = trial.feed
        how = "does not load" if isinstance(error, LoadError) else f"fails on {trial.kind.value}"
        reason = f"The first model runs, but the second {how}: {error}."
        found = None if isinstance(error, HangError) else self._survey(self._sets([trial]))
        node = found and found.culprit and found.culprit.partner.producer
        return Verdict(
            "mismatch", reason + (f" They first part at {node}." if node else ""), node.name if node else None
        )

    def _explain(self, failures: list[_Failure]) -> Verdict:
        """Tell a fault from amplified rounding, and find where it lies."""
        # A corner that shows a new NaN or Inf is a fault, whatever else rounding does.
        first = next((f for f in failures if f.difference.at_edge), failures[0])
        failed = [*{id(f.trial): f.trial for f in (first, *failures)}.values()]
        found = self._survey(self._sets(failed[:1] if first.difference.at_edge else failed))
        excusable = not (self.settings.sets_tolerance or first.difference.at_edge)
        if found and not found.culprit and found.complete and excusable:
            worst = reduce(or_, (r.difference for r in found.regions if r.difference), Difference())
            if self._is_rounding(failures, worst, bool(found.regions)):
                self.notes.append(
                    f"The model amplifies rounding (outputs move by {_size(first.difference)}), "
                    f"so each of the {len(found.regions)} changed regions was checked by itself."
                )
                return _verdict("verified", "Every changed region agrees.", worst)
        elif excusable and (not found or not found.culprit or len(found.culprit.nodes) > SMALL_REGION):
            if self._is_noise(first):
                reason = "The model amplifies rounding as much as the two differ, and cannot be checked in regions."
                return _verdict("unverified", reason, first.difference)
        self.failing = first.trial.feed
        if found and found.culprit:
            return _blaming(found.culprit, f"{first} ", first.difference)
        verdict = _verdict("mismatch", str(first), first.difference)
        checked = [region for region in (found.regions if found else ()) if region.difference]
        nearest = max(checked, key=lambda r: r.difference.error if r.difference else 0, default=None)
        if nearest and (node := nearest.partner.producer):
            reason = f"{first} No single region is past the tolerance; they differ most at {node}."
            return replace(verdict, reason=reason, node=node.name)
        return verdict

    def _is_rounding(self, failures: list[_Failure], worst: Difference, changed: bool) -> bool:
        """Every region agrees. Is the difference at the outputs no more than their rounding, amplified?"""
        slight = changed and worst.error <= _ROUNDING * worst.tolerance
        for failure in {(f.trial.kind, f.output): f for f in reversed(failures)}.values():
            if self._tolerances[failure.output].whole:
                evident = math.isinf(failure.difference.error)  # an index or a size that a near tie decides
            else:  # nudging may flip no quantization bucket where the rewrite happened to flip one
                evident = slight and failure.trial.kind is not Kind.ZEROS
            if not (evident or self._is_noise(failure)):
                return False
        return True

    def _is_noise(self, failure: _Failure) -> bool:
        self.settings.progress("measuring the first model's rounding noise")
        trial, name = failure.trial, failure.output
        try:
            still = (
                self.runtime.run_model(self.a, [trial.feed])[0]
                if instrument.random_nodes(self.a)
                else trial.results
            )
            for seed in range(_NUDGES):
                moved = self.runtime.run_model(nudged(self.a, seed), [trial.feed])[0]
                noise = difference(still[name], moved[name], self._tolerances[name], trial.kind)
                if not noise.at_edge and failure.difference.error <= _NOISE_MARGIN * noise.error:
                    return True
        except RunError:
            return False
        return False


def _tolerances(a: Model, b: Model, settings: Settings) -> dict[str, Tolerance]:
    types = []
    for model in (a, b):
        found = {}
        if instrument.types_named(model) & (HALVES | {DType.FLOAT64}):
            instrument.infer_types(model := model.clone())
            found = working_types(model)
        types.append([found.get(value, DType.FLOAT32) for value in model.graph.outputs])
    ports = a.graph.output_ports
    return {port.name: Tolerance.fit_for(m, n, settings) for port, m, n in zip(ports, *types, strict=True)}


def _verdict(status: Status, reason: str, found: Difference | None) -> Verdict:
    if found is None or math.isinf(found.error):
        return Verdict(status, reason)
    return Verdict(status, reason, max_error=found.error, tolerance=found.tolerance)


def _blaming(region: Region, lead: str, found: Difference | None) -> Verdict:
    node = region.partner.producer
    if node is None or region.difference is None:
        return _verdict("mismatch", lead.strip() or f"The value {region.partner.name!r} differs.", found)
    reason = f"{lead}The models first part at {node}: given the same operands, {region.difference.fault}."
    return replace(_verdict("mismatch", reason, found), node=node.name)


def _size(found: Difference) -> str:
    return "a whole step" if math.isinf(found.error) else f"{found.error:.2g}"
