"""Run two models on the same inputs, and decide what a difference between them means."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Model
from graphopt.parity.activations import sample
from graphopt.parity.difference import CONVERTED, Difference, Tolerance, difference
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.generator import shapes_of
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import has_steps, nudged, working_types
from graphopt.parity.regions import SMALL_REGION, Region, Survey, survey
from graphopt.parity.verdict import Feed, Settings, Status, Verdict
from graphopt.runtimes import instrument
from graphopt.runtimes.runtime import CrashError, HangError, Runtime
from graphopt.runtimes.session import LoadError, RunError
from graphopt.runtimes.worker import Worker

#: Regions whose errors are under this share of their tolerance differ by rounding alone.
_ROUNDING = 0.1
#: A difference is noise if it is at most this many times what nudging the first model makes.
_NOISE_MARGIN, _NUDGES = 4, 3
#: Two ways of rounding one model are about equally far from its exact result.
_AS_CLOSE = 1.5
# The operators allow empty tensors; only these kernels do not.
_NEVER_EMPTY = {"Attention", "LayerNormalization", "RMSNormalization", "RotaryEmbedding"}


@dataclass(frozen=True, slots=True)
class _Outcome:
    """One output on one input set."""

    trial: Trial
    output: str
    difference: Difference
    #: The second model's result, if it differs.
    got: Any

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
    #: Why `b` does not load.
    unloadable: LoadError | None = None
    #: Whether the outputs themselves agree, and not only the regions.
    outputs_agree: bool = False

    def judge(self) -> Verdict:
        first, second = _output_types(self.a), _output_types(self.b)
        self._tolerances = {n: Tolerance.fit_for(first[n], second[n], self.settings) for n in first}
        self._halves = {name: dtype for name, dtype in first.items() if dtype in HALVES}
        if any(tolerance.whole for tolerance in self._tolerances.values()):
            self.kinds = self.kinds - {Kind.LARGE, Kind.HUGE, Kind.ZEROS}  # a narrower type has other corners
        inputs = Inputs(self.a, self.settings, self.b.graph.input_ports, self.notes)
        try:
            self._run_first(inputs)
        except RunError as error:
            return self._without_reference(inputs, error)
        usual = [trial.results for trial in self.trials if trial.kind in (Kind.ORDINARY, Kind.UNUSUAL)]
        self._tolerances = {
            n: fit.given([results[n] for results in usual]) for n, fit in self._tolerances.items()
        }
        self.settings.progress(f"Running the {self.settings.second}")
        program = self.runtime.compile(self.b, self.observe)
        outcomes: list[_Outcome] = []
        for trial in self.trials:
            try:
                self.runtime.load(program)
                observe = () if outcomes else self.observe
                results, seen = self.runtime.call(run_observing, trial.feed, [*self._tolerances], observe)
            except RunError as error:
                if trial.kind is Kind.EMPTY and error.operator in _NEVER_EMPTY:
                    self.notes.append(
                        f"onnxruntime's {error.operator} refuses the empty batch "
                        f"that the {self.settings.first} takes."
                    )
                    continue
                return self._second_fails(trial, error)
            self.observed = self.observed or seen
            found = {
                n: difference(trial.results[n], results[n], fit, trial.kind)
                for n, fit in self._tolerances.items()
            }
            outcomes += [
                _Outcome(trial, name, d, results[name] if d.fault else None) for name, d in found.items()
            ]
        self.runtime.unload()
        outcomes = self._allowing_for_guards(self._allowing_for_fusion(outcomes))
        if failures := [outcome for outcome in outcomes if outcome.difference.fault]:
            return self._explain(failures)
        told = {outcome.output for outcome in outcomes if outcome.difference.telling}
        blind = [name for name in self._tolerances if name not in told and self._varies(name)]
        if blind or not outcomes:
            what = f"the output {blind[0]!r} is always empty or not finite" if blind else "there is no output"
            return self._from_regions(
                f"The comparison could not have failed: {what}. Give --inputs.", self._sets()
            )
        self.outputs_agree = True
        return _verdict("verified", "The outputs agree.", reduce(or_, (o.difference for o in outcomes)))

    def _run_first(self, inputs: Inputs) -> None:
        self.settings.progress(f"Running the {self.settings.first}")
        program = self.runtime.compile(self.a)
        runs = self.runtime.runs
        self.trials = inputs.ordinary(program, self.runtime)
        self.trials += inputs.probes(self.trials, self.kinds, program, self.runtime)
        if self.runtime.runs - runs > len(self.trials) and instrument.random_nodes(self.a):
            self.runtime.unload()  # the attempts that failed drew numbers that the second model will not
            self.trials = [replace(t, results=self.runtime.run(program, t.feed)) for t in self.trials]

    def _allowing_for_fusion(self, outcomes: list[_Outcome]) -> list[_Outcome]:
        """A fused half-precision node skips the roundings between its steps, and any overflow in them."""
        failed = [o for o in outcomes if o.difference.fault and self._halves.get(o.output)]
        if not failed or self.settings.sets_tolerance or instrument.random_nodes(self.a):
            return outcomes
        program, exact, better = self.runtime.compile(self.a, rounded=False), {}, {}
        for outcome in failed:
            trial, name = outcome.trial, outcome.output
            try:
                if id(trial) not in exact:
                    exact[id(trial)] = self.runtime.run(program, trial.feed)
            except RunError:
                continue
            fit = Tolerance(CONVERTED[self._halves[name]], whole=True)
            first, second = (
                difference(exact[id(trial)][name], x, fit, trial.kind)
                for x in (trial.results[name], outcome.got)
            )
            if not second.fault and second.error <= _AS_CLOSE * first.error:
                better[id(outcome)] = replace(outcome, difference=second)
        self.runtime.unload()
        if better:
            self.notes.append(
                f"The models round to half precision at different places; the {self.settings.second} is as "
                f"close as the {self.settings.first} to what they would give without that rounding."
            )
        return [better.get(id(outcome), outcome) for outcome in outcomes]

    def _allowing_for_guards(self, outcomes: list[_Outcome]) -> list[_Outcome]:
        """A guard turns Inf into the largest number, and where that overflows depends on the rounding."""
        failed = {id(o.trial): o.trial for o in outcomes if o.difference.fault}
        if {trial.kind for trial in failed.values()} != {Kind.NON_FINITE}:
            return outcomes
        found = self._survey(self._sets([*failed.values()]))
        if not found or found.culprit or not found.complete:
            return outcomes
        if not any(region.difference and region.difference.saturated for region in found.regions):
            return outcomes
        self.notes.append(
            "The model turns Inf into numbers that overflow later, so on NaN and Inf "
            "each changed region was checked by itself, unless it computes with such numbers."
        )
        return [replace(o, difference=Difference()) if o.difference.fault else o for o in outcomes]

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
        self.settings.progress("Checking region by region")
        try:
            return survey(self.a, self.b, sets, self.settings, self.runtime, improvise)
        except CrashError as error:
            self.notes.append(f"The regions could not be checked: {error}.")
            return None

    def _without_reference(self, inputs: Inputs, error: RunError) -> Verdict:
        if isinstance(error, LoadError):
            reason = f"onnxruntime cannot load the {self.settings.first}: {error}."
            if "not a registered" in reason or "No Op registered" in reason:
                reason += " A library of custom operators can be given with --custom-ops."
        else:
            advice = "" if self.settings.inputs or isinstance(error, CrashError) else " Give --inputs."
            reason = f"The {self.settings.first} does not run: {error}.{advice}"
        if isinstance(error, CrashError) or (isinstance(error, LoadError) and error.too_new):
            return Verdict("unverified", reason)
        try:
            return self._from_regions(
                reason, [(Kind.ORDINARY, feed) for feed in inputs.untried()], improvise=True
            )
        except CannotVerifyError:
            return Verdict("unverified", reason)

    def _from_regions(self, reason: str, sets: list[tuple[Kind, Feed]], improvise: bool = False) -> Verdict:
        """Where the whole cannot be compared, regions can show a fault but cannot prove there is none."""
        found = self._survey(sets, improvise)
        if found and (culprit := found.culprit):
            self.failing = sets[0][1]
            return _blaming(culprit, "", None)
        if found and found.regions:
            agree = sum(bool(region.difference and region.difference.telling) for region in found.regions)
            self.notes.append(
                f"Checked by themselves, {agree} of the {len(found.regions)} changed regions agree"
                + ("." if agree == len(found.regions) else "; the others could not be compared.")
            )
        return Verdict("unverified", reason)

    def _second_fails(self, trial: Trial, error: RunError) -> Verdict:
        if isinstance(error, LoadError) and error.too_new:
            reason = f"The {self.settings.second} is too new for this onnxruntime: {error}."
            return Verdict("unverified", reason)
        self.failing, self.unloadable = trial.feed, error if isinstance(error, LoadError) else None
        how = "does not load" if isinstance(error, LoadError) else f"fails on {trial.kind.value}"
        reason = f"The {self.settings.first} runs, but the {self.settings.second} {how}: {error}."
        found = None if isinstance(error, HangError) else self._survey(self._sets([trial]))
        node = found and found.culprit and found.culprit.partner.producer
        reason += f" They first part at {node}." if node else ""
        return Verdict("mismatch", reason, node.name if node else None, error=str(error))

    def _explain(self, failures: list[_Outcome]) -> Verdict:
        """Tell a fault from amplified rounding, and find where it lies."""
        # A corner that shows a new NaN or Inf is a fault, whatever else rounding does.
        first = next((f for f in failures if f.difference.at_edge), failures[0])
        failed = [*{id(f.trial): f.trial for f in (first, *failures)}.values()]
        found = self._survey(self._sets(failed[:1] if first.difference.at_edge else failed))
        excusable = not (self.settings.sets_tolerance or first.difference.at_edge)
        if found and not found.culprit and found.complete and excusable:
            worst = reduce(or_, (r.difference for r in found.regions if r.difference), Difference())
            outputs = reduce(or_, (failure.difference for failure in failures))
            if self._is_rounding(failures, worst, bool(found.regions)):
                self.notes.append(
                    f"The model amplifies rounding (outputs move by {_size(outputs)}), "
                    f"so each of the {len(found.regions)} changed regions was checked by itself."
                )
                verdict = _verdict("verified", "Every changed region agrees.", outputs)
                return replace(verdict, tolerance=worst.tolerance or None, region_error=worst.error)
        elif excusable and _is_coarse(found) and self._is_noise(first):
            reason = (
                "The two differ by no more than the model amplifies rounding, and have too little in common"
            )
            return _verdict("unverified", f"{reason} to be checked in regions.", first.difference)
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

    def _is_rounding(self, failures: list[_Outcome], worst: Difference, changed: bool) -> bool:
        """Every region agrees. Is the difference at the outputs no more than their rounding, amplified?"""
        slight = worst.error <= _ROUNDING * worst.tolerance and changed and has_steps(self.a)
        for failure in {(f.trial.kind, f.output): f for f in reversed(failures)}.values():
            if self._tolerances[failure.output].whole:
                evident = math.isinf(failure.difference.error)  # an index or a size that a near tie decides
            else:  # nudging may flip no quantization bucket where the rewrite happened to flip one
                evident = slight and failure.trial.kind is not Kind.ZEROS
            if not (evident or self._is_noise(failure)):
                return False
        return True

    def _is_noise(self, failure: _Outcome) -> bool:
        self.settings.progress(f"Measuring the {self.settings.first}'s rounding noise")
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


def run_observing(
    worker: Worker, feed: Feed, outputs: Sequence[str], observe: Sequence[str]
) -> tuple[Feed, Feed]:
    """The outputs, and a sample of each observed value."""
    results = worker.run(feed, [*outputs, *observe])
    return {name: results[name] for name in outputs}, {name: sample(results[name]) for name in observe}


def _output_types(model: Model) -> dict[str, DType]:
    found = {}
    if instrument.types_named(model) & (HALVES | {DType.FLOAT64}):
        instrument.infer_types(model := model.clone())
        found = working_types(model)
    outputs = zip(model.graph.output_ports, model.graph.outputs, strict=True)
    return {port.name: found.get(value, DType.FLOAT32) for port, value in outputs}


def _is_coarse(found: Survey | None) -> bool:
    return not found or not found.culprit or len(found.culprit.nodes) > SMALL_REGION


def _verdict(status: Status, reason: str, found: Difference | None) -> Verdict:
    if found is None or math.isinf(found.error):
        return Verdict(status, reason)
    return Verdict(status, reason, max_error=found.error, tolerance=found.tolerance)


def _blaming(region: Region, lead: str, found: Difference | None) -> Verdict:
    node = region.partner.producer
    if node is None or region.difference is None:
        return _verdict("mismatch", lead.strip() or f"The value {region.partner.name!r} differs.", found)
    reason = f"{lead}The models first part at {node}: given the same operands, {region.difference.fault}."
    return replace(_verdict("mismatch", reason, found), node=node.name, suspects=(node, *region.nodes))


def _size(found: Difference) -> str:
    return "a whole step, in an index or a size" if math.isinf(found.error) else f"{found.error:.2g}"
