"""Run two models on the same inputs, and decide what a difference between them means."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.graph.dtypes import HALVES, DType
from graphopt.parity.activations import sample
from graphopt.parity.difference import CONVERTED, ELEMENTWISE, Difference, Tolerance, difference, differences
from graphopt.parity.evidence import Evidence
from graphopt.parity.formats import checks_for
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.generator import elements_in
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.interface import Interface
from graphopt.parity.noise import is_in_half, masks_of, output_types
from graphopt.parity.outcomes import Outcome, mismatch_at, size_of, verdict_on
from graphopt.parity.regions.checker import is_large
from graphopt.parity.regions.edits import is_same_graph, misrounded
from graphopt.parity.regions.kinds import computes, decides
from graphopt.parity.regions.search import RegionResults
from graphopt.parity.stabilized import stable_difference
from graphopt.parity.verdict import Coverage, Feed, Settings, Verdict, cannot_run
from graphopt.runtimes.executor import Executor, UnavailableError
from graphopt.runtimes.runtime import CrashError, HangError
from graphopt.runtimes.session import LoadError, RunError

#: A difference is noise if it is at most this many times what one of so many perturbed runs makes.
NOISE_MARGIN, PERTURBATIONS = 4, 3
#: How many differences in one batch of a search are looked into.
_EXPLAINED = 3
#: Two ways of rounding one model are about equally far from its exact result.
_AS_CLOSE = 1.5
# ONNX allows these operators empty tensors, but onnxruntime's kernels for them do not.
_NEVER_EMPTY = {"Attention", "LayerNormalization", "RMSNormalization", "RotaryEmbedding"}


@dataclass
class Comparison:
    """`first` is the reference. `judge` gives the verdict, and leaves the other fields filled in."""

    first: Executor
    second: Executor
    interface: Interface
    settings: Settings
    #: The kinds of input on which the two must agree.
    kinds: set[Kind]
    #: Values of the second model to keep from its first run.
    observe: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    #: Whether an opt-in rule has changed what happens where the first model gives NaN or Inf.
    lenient: bool = False
    #: Which of the two, 0 or 1, alone was written with --stabilize.
    stabilized: int | None = None
    trials: list[Trial] = field(default_factory=list)
    observed: Feed = field(default_factory=dict)
    #: Where one is stabilized, the second model's results by the `id` of their trial.
    _own_results: dict[int, Feed] = field(default_factory=dict)
    #: The inputs that show a mismatch.
    failing: Feed | None = None
    #: Why the second model does not load.
    unloadable: LoadError | None = None
    #: Whether the outputs themselves agree, and not only the regions.
    outputs_agree: bool = False

    def judge(self) -> Verdict:
        self._checks, self._runtime = checks_for(self.first.model), self.first.runtime
        self._is_random = self._checks.is_random(self.first.model)
        if self._is_random and self.first.name != self.second.name:
            raise UnavailableError(f"{self.first.name} and {self.second.name} draw different random numbers")
        self._choose_tolerances()
        also = [port for _, port in self.interface.inputs]
        inputs = Inputs(self.first, self.settings, self._checks.generator, also, self.notes)
        self._evidence = Evidence(
            self.first, self.second, self.interface, self.settings, inputs, self._is_conversion, self.lenient
        )
        try:
            self._run_first(inputs)
        except RunError as error:
            return self._without_reference(inputs, error)
        self.settings.progress(f"Running the {self.settings.second}")
        outcomes = self._outcomes(self.trials)
        if isinstance(outcomes, Verdict):
            return outcomes
        if failures := [outcome for outcome in outcomes if outcome.difference.fault]:
            verdict = self._explain(failures)
        else:
            self.outputs_agree = True
            worst = reduce(or_, (outcome.difference for outcome in outcomes), Difference())
            verdict = verdict_on("verified", "The outputs agree.", worst)
        if verdict.status != "verified":
            return verdict
        return self._by_regions(verdict) if self._has_structure else self._as_a_whole(verdict, outcomes)

    def cheapest(self, trials: list[Trial]) -> list[Trial]:
        """For the steps that only ask whether a file works: a costly model gets its smallest ordinary set."""
        ordinary = [trial for trial in trials if trial.kind is Kind.ORDINARY]
        if ordinary and self._evidence.is_costly:
            return [min(ordinary, key=lambda trial: elements_in(trial.feed))]
        return trials

    def expected(self, trial: Trial) -> Feed:
        """What the second model's file must give, once the two are known to agree."""
        return trial.results if self.stabilized is None else self._own_results.get(id(trial), {})

    @property
    def _has_structure(self) -> bool:
        """Whether the verdict rests on regions. After a conversion of type or format, every node differs."""
        is_alike = self.first.model.format == self.second.model.format
        return is_alike and not self._is_conversion and self.stabilized is None

    def _outcomes(self, trials: Sequence[Trial], closely: bool = False) -> list[Outcome] | Verdict:
        """Run the second model. With `closely`, even a lone small element is judged on its own scale."""
        outcomes: list[Outcome] = []
        for trial in trials:
            try:
                results = self._run_second(trial)
            except RunError as error:
                if trial.kind is Kind.EMPTY and error.operator in _NEVER_EMPTY:
                    self.notes.append(
                        f"{self.second.name}'s {error.operator} refuses the empty batch "
                        f"that the {self.settings.first} takes."
                    )
                    continue
                return self._second_fails(trial, error)
            if self.stabilized is not None:
                self._own_results[id(trial)] = results
            kind = Kind.LARGE if self.lenient and trial.kind in (Kind.ZEROS, Kind.UNUSUAL) else trial.kind
            found = differences(trial.results, results, self._tolerance, kind)
            if closely and not self.settings.sets_tolerance and not any(d.fault for d in found.values()):
                found = differences(trial.results, results, lambda n: self._tolerance(n).closer(), kind)
            outcomes += [Outcome(trial, n, d, results.get(n) if d.fault else None) for n, d in found.items()]
        self._runtime.unload()
        return self._allowing_for_guards(self._allowing_for_fusion(self._allowing_for_mends(outcomes)))

    def _by_regions(self, verdict: Verdict) -> Verdict:
        """The outputs agree so far. Test each region, and try to bring a difference to an output."""
        evidence = self._evidence
        found = evidence.survey(self.trials, self.settings.sets_tolerance and (verdict.max_error or 0) > 1e-6)
        for batch in evidence.witnesses(found, self.trials):
            self.settings.progress("Searching for inputs that show a region's difference")
            outcomes = self._outcomes(self._in_step(evidence.inputs.that_run(batch)), closely=True)
            if isinstance(outcomes, Verdict):
                return outcomes
            failures = [outcome for outcome in outcomes if outcome.difference.fault]
            for failure in sorted(failures, key=lambda f: f.trial.kind is not Kind.UNUSUAL)[:_EXPLAINED]:
                notes = [*self.notes]
                if (shown := self._explain([failure])).status == "mismatch":
                    return shown
                self.notes[:] = notes
        coverage = evidence.coverage(found, self.trials)
        if not coverage.unchecked:
            return replace(verdict, coverage=coverage)
        first, more = coverage.unchecked[0], len(coverage.unchecked) - 1
        others = f" In all, {more + 1} regions are unchecked." * bool(more)
        if self.settings.inputs:
            names = ", ".join(text.partition(": ")[0] for text in coverage.unchecked[:8])
            self.notes.append(
                f"The given inputs do not reach all of what differs at {names}{', ...' * (more > 7)}."
            )
            return replace(verdict, coverage=replace(coverage, tested=len(found.findings), unchecked=()))
        node = next((region.partner.producer for region in evidence.gaps), None)
        reason = f"The outputs agree on the inputs that ran, but there is no evidence for {first}.{others}"
        return replace(
            verdict, status="unverified", reason=reason, coverage=coverage, node=node.name if node else None
        )

    def _as_a_whole(self, verdict: Verdict, outcomes: list[Outcome]) -> Verdict:
        compared = {outcome.output for outcome in outcomes if outcome.difference.conclusive}
        blank = [name for name in self._varying_outputs() if name not in compared]
        if blank or not outcomes:
            what = f"the output {blank[0]!r} is always empty or not finite" if blank else "there is no output"
            return self._from_regions(
                f"The comparison could not have failed: {what}. Give --inputs.", self._sets()
            )
        if self._is_conversion and not (self.settings.is_rewrite or self.settings.inputs):
            names = misrounded(self.first.model, self.second.model)
            if places := tuple(
                f"the weight {name!r}: parts of it differ by more than rounding" for name in names
            ):
                reason = (
                    f"The outputs agree on the inputs that ran, but there is no evidence for {places[0]}."
                )
                return replace(verdict, status="unverified", reason=reason, coverage=Coverage(0, 1, places))
        inputs = "inputs like the given ones" if self.settings.inputs else "ordinary inputs"
        if self.stabilized is not None:
            why = "a stabilized model is judged as a whole, where its original is finite and accurate"
            return replace(verdict, coverage=Coverage(0, 1, (), (f"{inputs}, since {why}",)))
        change = "another type" if self._is_conversion else "another format"
        return replace(
            verdict,
            coverage=Coverage(0, 1, (), (f"{inputs}, since a conversion to {change} is judged as a whole",)),
        )

    def _choose_tolerances(self) -> None:
        ours, theirs = output_types(self.first), output_types(self.second)
        asked = is_in_half(self.second.model) if self.settings.converts is None else self.settings.converts
        # A model that already computes in the narrower type somewhere was not converted to it.
        may_be_converted = asked and (self._checks.has_narrowing or ours[""] is not theirs[""])
        self._types, self._tolerances = ours, {}
        for one, other in self.interface.outputs:
            dtype = theirs[other.name] if may_be_converted else ours[one.name]
            self._tolerances[one.name] = Tolerance.fit_for(ours[one.name], dtype, self.settings)
            if self.settings.narrows_float64 and (ours[one.name], dtype) == (DType.FLOAT64, DType.FLOAT32):
                self._tolerances[one.name] = replace(
                    Tolerance.fit_for(dtype, dtype, self.settings), whole=True
                )
        narrowed = (
            ELEMENTWISE[theirs[b.name]] > ELEMENTWISE[ours[a.name]] and theirs[b.name] in HALVES
            for a, b in self.interface.outputs
        )
        self._is_conversion = bool(self.settings.converts) or (may_be_converted and any(narrowed))
        if self._checks.has_narrowing and any(tolerance.whole for tolerance in self._tolerances.values()):
            # A narrower type overflows and underflows at other numbers.
            self.kinds = self.kinds - {Kind.LARGE, Kind.HUGE, Kind.ZEROS}

    def _tolerance(self, name: str) -> Tolerance:
        dtype = self._types[name]
        return self._tolerances.get(name) or Tolerance.fit_for(dtype, dtype, self.settings)

    def _run_first(self, inputs: Inputs) -> None:
        self.settings.progress(f"Running the {self.settings.first}")
        if self._has_structure:
            self._evidence.structure  # noqa: B018 - it needs the worker, which would otherwise load the model twice
        self._counted = self._runtime.runs
        self.trials = inputs.ordinary(sparing=self._has_structure)
        kinds = self.kinds
        if self._has_structure and self._evidence.is_costly:
            # Only a region that decides can treat NaN in another way, and arithmetic hands it on.
            nodes = (node for region in self._evidence.structure.regions for node in region.nodes)
            if not any(decides(node) and computes(node) for node in nodes):
                kinds = kinds - {Kind.NON_FINITE}
        self.trials += inputs.probes(self.trials, kinds)
        if self._has_structure and Kind.UNUSUAL in self.kinds:
            self.trials += self._evidence.aimed(self.trials)
        self.trials = self._in_step(self.trials)
        usual = [trial.results for trial in self.trials if trial.kind in (Kind.ORDINARY, Kind.UNUSUAL)]
        for name, fit in self._tolerances.items() if self._checks.has_narrowing else ():
            self._tolerances[name] = fit.with_floor([results[name] for results in usual])

    def _in_step(self, trials: list[Trial]) -> list[Trial]:
        """Run a random model again: the attempts that failed drew numbers that the second model will not."""
        if not self._is_random or self._runtime.runs - self._counted == len(trials):
            return trials
        self._runtime.unload()
        return [replace(trial, results=self.first.run(trial.feed)) for trial in trials]

    def _run_second(self, trial: Trial) -> Feed:
        """Return its results under the first model's names."""
        try:
            feed = self.interface.feed(trial.feed)
        except UsageError as error:
            raise RunError(str(error)) from None
        if self.observe and trial is self.trials[0]:
            results, self.observed = self.second.observe(feed, self.observe, sample)
        else:
            results = self.second.run(feed)
        return self.interface.results(results) | {
            name: trial.results[name] for name in self.interface.dropped
        }

    def _allowing_for_mends(self, outcomes: list[Outcome]) -> list[Outcome]:
        """A stabilized model may differ where the other is not finite, or far from its result in float64."""
        failed = [outcome for outcome in outcomes if outcome.difference.fault]
        if self.stabilized is None or not failed:
            return outcomes
        plain = self.first if self.stabilized else self.second
        wide = None if self._is_random else checks_for(plain.model).in_float64(plain)
        exact: dict[int, Feed] = {}
        for trial in {id(outcome.trial): outcome.trial for outcome in failed}.values() if wide else ():
            with suppress(RunError):
                if wide and self.stabilized:
                    exact[id(trial)] = wide.run(trial.feed)
                elif wide:
                    exact[id(trial)] = self.interface.results(wide.run(self.interface.feed(trial.feed)))
        self._runtime.unload()
        judged = {}
        for outcome in failed:
            trial, name = outcome.trial, outcome.output
            sides = (trial.results.get(name), outcome.got)[:: 1 if self.stabilized else -1]
            known = exact.get(id(trial), {}).get(name)
            if found := stable_difference(sides[0], sides[1], known, self._tolerance(name), trial.kind):
                judged[id(outcome)] = replace(outcome, difference=found)
        return [judged.get(id(outcome), outcome) for outcome in outcomes]

    def _allowing_for_fusion(self, outcomes: list[Outcome]) -> list[Outcome]:
        """A fused half-precision node skips the roundings between its steps, and any overflow in them."""
        failed = [o for o in outcomes if o.difference.fault and self._types[o.output] in HALVES]
        unrounded = self.first.unrounded()
        if not (failed and unrounded) or self.settings.sets_tolerance or self._is_random:
            return outcomes
        exact, better = {}, {}
        for outcome in failed:
            trial, name = outcome.trial, outcome.output
            try:
                if id(trial) not in exact:
                    exact[id(trial)] = unrounded.run(trial.feed)
            except RunError:
                continue
            fit = Tolerance(CONVERTED[self._types[name]], whole=True)
            first, second = (
                difference(exact[id(trial)][name], x, fit, trial.kind)
                for x in (trial.results[name], outcome.got)
            )
            if not second.fault and second.error <= _AS_CLOSE * first.error:
                better[id(outcome)] = replace(outcome, difference=second)
        self._runtime.unload()
        if better:
            self.notes.append(
                f"The models round to half precision at different places; the {self.settings.second} is as "
                f"close as the {self.settings.first} to what they would give without that rounding."
            )
        return [better.get(id(outcome), outcome) for outcome in outcomes]

    def _allowing_for_guards(self, outcomes: list[Outcome]) -> list[Outcome]:
        """A guard turns Inf into the largest number, and where that overflows depends on the rounding."""
        failed = {id(o.trial): o.trial for o in outcomes if o.difference.fault}
        if {trial.kind for trial in failed.values()} != {Kind.NON_FINITE}:
            return outcomes
        found = self._regions(self._sets([*failed.values()]))
        if not found or found.faults or not found.complete:
            return outcomes
        if not any(finding.difference.saturated for finding in found.findings):
            return outcomes
        self.notes.append(
            "The model turns Inf into numbers that overflow later, so on NaN and Inf "
            "each changed region was checked by itself, unless it computes with such numbers."
        )
        return [replace(o, difference=Difference()) if o.difference.fault else o for o in outcomes]

    def _varying_outputs(self) -> Iterator[str]:
        """Yield the outputs that other inputs could give something to compare."""
        for port, value in self.first.outputs:
            declared_empty = any(0 in (p.shape or ()) for p in (port, *self.first.inputs))
            empty = all(getattr(trial.results[port.name], "size", 1) == 0 for trial in self.trials)
            if value and value.const is None and not (declared_empty and empty):
                yield port.name

    def _sets(self, trials: Sequence[Trial] = ()) -> list[tuple[Kind, Feed]]:
        return [(t.kind, t.feed) for t in trials or self.trials if trials or t.kind is Kind.ORDINARY]

    def _regions(self, sets: list[tuple[Kind, Feed]], stub: bool = False) -> RegionResults | None:
        if self.first.model.format != self.second.model.format or self.stabilized is not None:
            return None
        self.settings.progress("Checking region by region")
        try:
            return self._evidence.regions(sets, stub=stub)
        except RunError as error:
            self.notes.append(f"The regions could not be checked: {error}.")
            return None

    def _without_reference(self, inputs: Inputs, error: RunError) -> Verdict:
        reason = cannot_run(error, self.first, self.settings.first, self.settings)
        # A rewrite's verdict also says that the written file runs, which cannot be shown here.
        is_enough = self._has_structure and not self.settings.is_rewrite
        if is_enough and not self._evidence.structure.regions and not self._evidence.unchecked():
            self.notes.append(reason)
            coverage = Coverage(self._evidence.structure.identical, 0)
            return Verdict("verified", "The models are identical, node for node.", coverage=coverage)
        if isinstance(error, CrashError) or (isinstance(error, LoadError) and error.too_new):
            return Verdict("unverified", reason)
        try:
            return self._from_regions(reason, [(Kind.ORDINARY, feed) for feed in inputs.untried()], stub=True)
        except CannotVerifyError:
            return Verdict("unverified", reason)

    def _from_regions(self, reason: str, sets: list[tuple[Kind, Feed]], stub: bool = False) -> Verdict:
        """Where the whole cannot be compared, regions can show a fault but cannot prove there is none."""
        found = self._regions(sets, stub)
        if found and found.faults:
            self.failing = None if stub else sets[0][1]
            if stub:
                self.notes.append(f"No input is known that shows this at an output. {reason}")
            return mismatch_at(found.faults[0], "", None)
        if not (found and found.findings):
            return Verdict("unverified", reason)
        agree, total = sum(finding.difference.conclusive for finding in found.findings), len(found.findings)
        self.notes.append(
            f"Checked by themselves, {agree} of the {total} changed regions agree"
            + ("." if agree == total else "; the others could not be compared.")
        )
        unchecked = tuple(
            f"{finding.region}: no run of the whole model reached it" for finding in found.findings
        )
        return Verdict(
            "unverified", reason, coverage=Coverage(self._evidence.structure.identical, 0, unchecked)
        )

    def _second_fails(self, trial: Trial, error: RunError) -> Verdict:
        if isinstance(error, LoadError) and error.too_new:
            reason = f"The {self.settings.second} is too new for this {self.second.name}: {error}."
            return Verdict("unverified", reason)
        self.failing, self.unloadable = trial.feed, error if isinstance(error, LoadError) else None
        how = "does not load" if isinstance(error, LoadError) else f"fails on {trial.kind.value}"
        reason = f"The {self.settings.first} runs, but the {self.settings.second} {how}: {error}."
        found = None if isinstance(error, HangError) else self._regions(self._sets([trial]))
        node = found.faults[0].region.partner.producer if found and found.faults else None
        reason += f" They first part at {node}." if node else ""
        return Verdict("mismatch", reason, node.name if node else None, error=str(error))

    def _explain(self, failures: list[Outcome]) -> Verdict:
        """Tell a fault from amplified rounding, and find where it lies."""
        # A NaN or Inf on one side only is a fault, whatever else rounding does.
        first = next((f for f in failures if f.difference.inexcusable), failures[0])
        failed = [*{id(f.trial): f.trial for f in (first, *failures)}.values()]
        found = self._regions(self._sets(failed[:1] if first.difference.inexcusable else failed))
        excusable = not (self.settings.sets_tolerance or first.difference.inexcusable)
        if found and not found.faults and found.complete and excusable:
            worst = reduce(or_, (finding.difference for finding in found.findings), Difference())
            outputs = reduce(or_, (failure.difference for failure in failures))
            if self._is_rounding(failures, found):
                if any(failure.trial.kind is Kind.ORDINARY for failure in failures):
                    self.notes.append(
                        f"The model amplifies rounding (outputs move by {size_of(outputs)}), "
                        f"so each of the {len(found.findings)} changed regions was checked by itself."
                    )
                verdict = verdict_on("verified", "Every changed region agrees.", outputs)
                return replace(verdict, tolerance=worst.tolerance or None, region_error=worst.error)
        elif excusable and _is_coarse(found) and all(map(self._is_noise, [first] if found else failures)):
            reason = (
                "The two differ by no more than the model amplifies rounding, and have too little in common"
            )
            return verdict_on("unverified", f"{reason} to be checked in regions.", first.difference)
        self.failing = first.trial.feed
        if found and found.faults:
            is_finite = any(failure.trial.kind is not Kind.NON_FINITE for failure in failures)
            return mismatch_at(
                found.faults[0],
                f"{first} " + "No finite input showed it. " * (not is_finite),
                first.difference,
            )
        verdict = verdict_on("mismatch", str(first), first.difference)
        nearest = max(found.findings if found else (), key=lambda f: f.difference.error, default=None)
        if nearest and (node := nearest.region.partner.producer):
            reason = f"{first} No single region is past the tolerance; they differ most at {node}."
            return replace(verdict, reason=reason, node=node.name)
        return verdict

    def _is_rounding(self, failures: list[Outcome], found: RegionResults) -> bool:
        """Every region keeps to its rounding. Do the outputs differ by no more than that, amplified?"""
        if not self._checks.has_narrowing:  # calls share memory, which a region by itself does not show
            return all(map(self._is_noise, failures))
        if not self._is_conversion:
            # The same operators give another result only with another constant, whose errors may all add up.
            moved = [f.region for f in found.findings if f.difference.error or f.difference.rounds]
            is_regrouped = bool(moved) and not any(map(is_same_graph, moved))
            return is_regrouped or all(map(self._is_noise, failures))
        return all(
            math.isinf(failure.difference.error) or self._is_noise(failure)  # a near tie decides an index
            for failure in {(f.trial.kind, f.output): f for f in reversed(failures)}.values()
        )

    def _is_noise(self, failure: Outcome) -> bool:
        self.settings.progress(f"Measuring the {self.settings.first}'s rounding noise")
        trial, masks = failure.trial, masks_of(self.first.model)
        try:
            self._runtime.unload()  # random nodes start afresh, as they do in each perturbed run
            still = self.first.run(trial.feed) if self._is_random else trial.results
            for seed in range(PERTURBATIONS):
                moved = self.first.perturbed(seed, masks).run(trial.feed)
                noise = differences(still, moved, self._tolerance, trial.kind)[failure.output]
                if not noise.inexcusable and failure.difference.error <= NOISE_MARGIN * noise.error:
                    return True
        except RunError:
            return False
        return False


def _is_coarse(found: RegionResults | None) -> bool:
    """Whether the regions are missing, or too large to tell a fault from amplified rounding."""
    return not found or not found.faults or is_large(found.faults[0].region)
