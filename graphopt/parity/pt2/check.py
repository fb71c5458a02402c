"""Does an exported program agree with another, or with an ONNX model? Is it sound by itself?"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.formats.format import Stored
from graphopt.formats.meaning import Meaning, recorded
from graphopt.formats.pt2.program import Program
from graphopt.formats.pt2.screen import UntrustedError
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Port, Value
from graphopt.parity.births import births
from graphopt.parity.default_session import judge_default_session
from graphopt.parity.difference import ELEMENTWISE, Difference, Tolerance, difference
from graphopt.parity.inputs import Trial
from graphopt.parity.inputs.generator import shapes_of
from graphopt.parity.inputs.given import given_feed, save_feed
from graphopt.parity.inputs.probes import Kind, probes
from graphopt.parity.pt2.inputs import AS_EXPORTED, ProgramInputs, sample_feed, user_feed, user_ports
from graphopt.parity.pt2.interface import interface_difference, result_values, working_types
from graphopt.parity.pt2.runner import Runner, runner_for
from graphopt.parity.pt2.sketch import sketch
from graphopt.parity.reference import reference_model
from graphopt.parity.releases import excuse, excused
from graphopt.parity.verdict import Feed, Settings, TracePoint, Verdict, meaning_notes
from graphopt.rewrites.aten.memory import is_random
from graphopt.runtimes.instrument import types_named
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import LoadError, RunError

#: An error is put down to rounding only if nudging the first program moves it at least this share as far.
_NOISE_SHARE = 0.1
_OVERFLOWING = {Kind.NON_FINITE, Kind.LARGE, Kind.HUGE}
_AT_EDGES = {Kind.ZEROS, Kind.NON_FINITE, Kind.LARGE, Kind.HUGE}


def compare_program(
    a: Model,
    b: Model,
    settings: Settings,
    runtime: Runtime,
    trust: bool,
    observe: Iterable[str] = (),
    stored: Stored | None = None,
) -> Verdict:
    """`a` is a program, and `b` a program or an ONNX model.

    `observe` names values of a program `b`, and `stored` is the file of an ONNX one.
    """
    if reason := interface_difference(a, b):
        return Verdict("mismatch", reason)
    check = _Check(a, settings, runtime, trust)
    verdict = check.finish(lambda: check.compare(b, [*observe]))
    if isinstance(b.source, Program):
        return verdict
    if stored and verdict.status != "mismatch":
        feeds = verdict.feeds if verdict.status == "verified" else ()
        trials = [Trial(Kind.ORDINARY, _onnx_feed(feed, _required(b)), {}) for feed in feeds]
        verdict = judge_default_session(verdict, (None, stored), b, trials, runtime)[0]
    return excused(verdict, excuse(verdict, [b], check.failing, runtime))


def _onnx_feed(feed: Feed, ports: list[Port]) -> Feed:
    """A program's inputs for the model that it was converted to, by name or else by position."""
    names = [port.name for port in ports]
    return given_feed(
        feed if feed.keys() == set(names) else dict(zip(names, feed.values(), strict=True)), ports
    )


def check_program(
    model: Model, settings: Settings, runtime: Runtime, trust: bool, observe: Iterable[str] = ()
) -> Verdict:
    """Whether torch loads and runs a program, and its numbers stay finite. A finding is a "mismatch"."""
    check = _Check(model, settings, runtime, trust)
    return check.finish(lambda: check.alone([*observe]))


def _lacking(own: Model, other: Model) -> Meaning:
    names = [name for name in recorded(other).names() if name not in recorded(own).names()]
    return Meaning(**dict.fromkeys(names, True))


@dataclass
class _Check:
    model: Model
    settings: Settings
    runtime: Runtime
    trust: bool
    notes: list[str] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    failing: Feed | None = None
    stack: ExitStack = field(default_factory=ExitStack)

    def finish(self, judge: Callable[[], Verdict]) -> Verdict:
        try:
            with self.stack:
                verdict = judge()
        except UntrustedError as error:
            reason = f"The program was not run, because {error}. If you trust the file, pass --trust."
            verdict = Verdict("unverified", reason)
        except LoadError as error:
            verdict = Verdict("unverified", f"torch cannot load the program: {error}.")
        except CannotVerifyError as error:
            advice = " Give --inputs." * (type(error) is RunError and not self.settings.inputs)
            verdict = Verdict("unverified", f"The check could not be done: {error}.{advice}")
        if self.failing is not None and self.settings.save_inputs:
            save_feed(self.failing, self.settings.save_inputs)
            self.notes.append(f"The inputs that show it are in {self.settings.save_inputs}.")
        feeds = tuple(trial.feed for trial in self.trials if trial.kind is Kind.ORDINARY)
        return replace(verdict, input_sets=len(self.trials), feeds=feeds, notes=(*dict.fromkeys(self.notes),))

    @cached_property
    def outline(self) -> Model:
        return sketch(self.model)

    def runner(self, model: Model, meaning: Meaning) -> Runner:
        return self.stack.enter_context(runner_for(model, meaning, self.runtime, self.trust))

    def run_trials(self, runner: Runner, kinds: set[Kind], also: list[Port]) -> None:
        """Run the given inputs. Or else run the samples, generated inputs of two sizes, and the probes."""
        self.settings.progress("Running the program in torch")
        for number, source in enumerate(self.settings.inputs, 1):
            feed = user_feed(source, self.model)
            try:
                self.trials.append(Trial(Kind.ORDINARY, feed, runner.run(feed)[0]))
            except (LoadError, CrashError):
                raise
            except RunError as error:
                raise UsageError(f"the program does not run on input set {number}: {error}") from None
        if self.settings.inputs:
            return
        generator = ProgramInputs(self.model, self.outline, self.settings.seed, also)
        fixed = [(k, port.shape) for k, port in enumerate(also) if port.shape is not None]
        samples = [feed for feed in [sample_feed(self.model)] if feed is not None and _fits(feed, fixed)]
        errors = self._try(runner, samples)
        exported = (generator.feed(recipe, 0) for recipe in (AS_EXPORTED, replace(AS_EXPORTED, timid=True)))
        errors += self._try(runner, exported)
        if not self.trials:
            raise errors[0]
        sizes = {shapes_of(trial.feed) for trial in self.trials}
        if generator.is_dynamic:
            count = len(self.trials)
            self._try(
                runner,
                (f for f in generator.other_sizes() if not f or shapes_of(f) not in sizes or _has_size(f)),
            )
            if len(self.trials) == count:
                self.notes.append("The program ran at only one size of its dynamic dimensions.")
        for kind, feed in probes(generator, [trial.feed for trial in self.trials], AS_EXPORTED):
            self._try(runner, [feed] if kind in kinds else [], kind)

    def _try(self, runner: Runner, feeds: Iterable[Feed], kind: Kind = Kind.ORDINARY) -> list[RunError]:
        """Keep the first of the input sets that runs."""
        errors = []
        for feed in feeds:
            try:
                self.trials.append(Trial(kind, feed, runner.run(feed)[0]))
                break
            except (LoadError, CrashError):
                raise
            except RunError as error:
                errors.append(error)
        return errors

    def compare(self, other: Model, observe: list[str]) -> Verdict:
        is_program = isinstance(other.source, Program)
        meanings = _lacking(self.model, other), _lacking(other, self.model)
        self.notes += meaning_notes(meanings[0], self.settings.second)
        self.notes += meaning_notes(meanings[1], self.settings.first)
        first = self.runner(self.model, meanings[0])
        second = self.runner(other, meanings[1]) if is_program else None
        # onnxruntime and torch do not agree on NaN, overflow and indices out of range, whatever the export.
        kinds = set(Kind) if is_program else set()
        if recorded(self.model).edge_values_change or recorded(other).edge_values_change:
            kinds -= _AT_EDGES
        if not is_program and any(map(is_random, self.model.graph.walk())):
            raise CannotVerifyError("torch and onnxruntime draw different random numbers")
        self.run_trials(first, kinds, user_ports(other) if is_program else _required(other))
        self.settings.progress(f"Running the {self.settings.second}")
        observed: dict[str, Any] = {}
        run = self._onnx(reference_model(other, meanings[1])) if second is None else None
        tolerances = self._tolerances(other, is_program)
        total, excused = Difference(), Difference()
        for number, trial in enumerate(self.trials):
            try:
                if second:
                    results, seen = second.run(trial.feed, () if number else observe)
                    observed |= seen
                elif run:
                    results = run(trial)
            except (LoadError, CrashError) as error:
                raise CannotVerifyError(f"the {self.settings.second} cannot be run: {error}") from None
            except RunError as error:
                self.failing = trial.feed
                reason = f"The {self.settings.second} fails on {trial.kind.value}: {error}."
                return Verdict("mismatch", reason, error=str(error))
            found = _difference(trial, results, tolerances)
            if found.fault and (verdict := self._explain(trial, found, first, second, tolerances)):
                self.failing = trial.feed
                return replace(verdict, trace=self._trace(first, second, trial.feed))
            total |= Difference(telling=found.telling) if found.fault else found
            excused |= found if found.fault and trial.kind not in _OVERFLOWING else Difference()
        if not total.telling:
            return Verdict("unverified", "The outputs held no finite number to compare. Give --inputs.")
        trace = self._trace(first, second, self.trials[0].feed)
        worst = total | excused
        reason = "Every changed region agrees." if excused.fault else ""
        return Verdict("verified", reason, None, worst.error, worst.tolerance, trace=trace, observed=observed)

    def _tolerances(self, other: Model, is_program: bool) -> dict[str, Tolerance]:
        """For each value and each result. The empty name stands for the narrowest type of all."""
        types = working_types(self.model)
        theirs = working_types(other).values() if is_program else types_named(other)
        narrowest = max((t for t in theirs if t in ELEMENTWISE), key=ELEMENTWISE.__getitem__, default=None)
        overall = max(types.values(), key=ELEMENTWISE.__getitem__, default=DType.FLOAT32)
        converted = narrowest if narrowest and ELEMENTWISE[narrowest] > ELEMENTWISE[overall] else None

        def fit(dtype: DType) -> Tolerance:
            return Tolerance.fit_for(dtype, converted or dtype, self.settings)

        values: dict[str, Value] = {value.name: value for value in types if value.producer}
        named = values | {name: v for name, v in result_values(self.model).items() if v is not None}
        return {name: fit(types.get(value, overall)) for name, value in named.items()} | {"": fit(overall)}

    def _onnx(self, model: Model) -> Callable[[Trial], dict[str, Any]]:
        compiled, ports = self.runtime.compile(model), _required(model)
        self.stack.callback(self.runtime.unload)
        names = [name for name, value in result_values(self.model).items() if value is not None]
        if len(names) != len(model.graph.output_ports):  # the exporter keeps outputs that are plain numbers
            names = [
                name for name in result_values(self.model) if self.trials[0].results.get(name) is not None
            ]

        def run(trial: Trial) -> dict[str, Any]:
            try:
                found = self.runtime.run(compiled, _onnx_feed(trial.feed, ports))
            except UsageError as error:
                raise RunError(str(error)) from None
            outputs = dict(zip(names, (found[port.name] for port in model.graph.output_ports), strict=False))
            constants = (name for name, value in result_values(self.model).items() if value is None)
            return {name: trial.results[name] for name in constants} | outputs

        return run

    def _explain(
        self,
        trial: Trial,
        found: Difference,
        first: Runner,
        second: Runner | None,
        tolerances: dict[str, Tolerance],
    ) -> Verdict | None:
        """The verdict on a difference, or None if rounding or overflow accounts for it."""
        reason = f"The models differ on {trial.kind.value}: {found.fault}."
        mismatch = Verdict("mismatch", reason, None, found.error, found.tolerance)
        if second:
            self.settings.progress("Looking for the first node that differs")
            forced = first.force(second, trial.feed, trial.kind, tolerances)
            excused = _past_saturation(self.model, forced.saturated) if trial.kind in _OVERFLOWING else set()
            if name := next((name for name in forced.faults if name not in excused), None):
                node = next(n for n in self.model.graph.nodes if name in (v.name for v in n.outputs))
                reason = f"{reason} They part at {node}: {forced.faults[name]}."
                return replace(mismatch, reason=reason, node=node.name)
            if _difference(trial, forced.results, tolerances).fault:
                return mismatch
            if excused:
                self.notes.append(
                    "The program turns Inf into numbers that overflow later, so on such inputs only its "
                    "guards, and what comes before them, were compared."
                )
                return None
        if found.at_edge or self.settings.rtol is not None or self.settings.atol is not None:
            return mismatch
        if _difference(trial, first.run_nudged(trial.feed), tolerances).error < _NOISE_SHARE * found.error:
            return mismatch
        if second is None:
            reason = f"{reason} The program's own rounding moves its results as far, so nothing can be told."
            return replace(mismatch, status="unverified", reason=reason)
        self.notes.append("The program amplifies rounding, so each rewritten region was checked by itself.")
        return None

    def _trace(self, first: Runner, second: Runner | None, feed: Feed) -> tuple[TracePoint, ...]:
        if not self.settings.trace:
            return ()
        own, theirs = first.summarize(feed), second.summarize(feed) if second else {}
        points = []
        for node in self.model.graph.nodes:
            for name in (v.name for v in node.outputs[:1] if v.name in own and v.dtype in ELEMENTWISE):
                mine, other = own[name], theirs.get(name)
                whole = Tolerance(0.0, whole=True)
                error = difference(mine.sample, other.sample, whole).error if other else None
                points.append(TracePoint(node.name, node.op, mine.low, mine.high, mine.non_finite, error))
        return tuple(points)

    def alone(self, observe: list[str]) -> Verdict:
        runner = self.runner(self.model, Meaning())
        self.run_trials(runner, set(), [])
        self.settings.progress("looking for NaN and Inf at every node")
        nodes = [*self.outline.graph.nodes]
        values = [*self.outline.graph.inputs, *(value for node in nodes for value in node.outputs)]
        for trial in self.trials:
            summaries = runner.summarize(trial.feed)
            found = births(
                nodes, {value: summaries[value.name] for value in values if value.name in summaries}
            )
            if found and found[-1].harmful:
                self.failing = trial.feed
                trace = self._trace(runner, None, trial.feed)
                return Verdict("mismatch", found[-1].sentence, found[-1].node.name, trace=trace)
            if found:
                self.notes.append(
                    f"NaN or Inf arises at {found[0].node}, but is masked before it can do harm."
                )
        feed = self.trials[0].feed
        reason = "torch loads and runs the program, and no NaN or Inf is born in it."
        return Verdict(
            "verified", reason, trace=self._trace(runner, None, feed), observed=runner.run(feed, observe)[1]
        )


def _past_saturation(model: Model, saturated: set[str]) -> set[str]:
    """The values, guards aside, that depend on a number which a guard made of Inf.

    Where arithmetic on such a number overflows depends on its order.
    """
    reached: set[str] = set()
    guards: set[str] = set()
    for node in model.graph.nodes:
        names = {value.name for value in node.outputs}
        if node.op.startswith(("relu", "nan_to_num")):
            guards |= names
            reached |= names & saturated
        if any(value and value.name in reached for value in node.inputs):
            reached |= names
    return reached - guards


def _required(model: Model) -> list[Port]:
    return [port for port in model.graph.input_ports if port.default is None]


def _fits(feed: Feed, shapes: list[tuple[int, Any]]) -> bool:
    """Whether an input set has the sizes that a second model fixes."""
    given = shapes_of(feed)
    pairs = (pair for k, shape in shapes for pair in zip(given[k], shape, strict=False))
    return all(size == fixed for size, fixed in pairs if isinstance(fixed, int) and fixed > 0)


def _has_size(feed: Feed) -> bool:
    """Whether an input may be a size itself, which shapes do not show."""
    return any(np.ndim(value) == 0 and value.dtype == np.int64 for value in feed.values())


def _difference(trial: Trial, results: dict[str, Any], tolerances: dict[str, Tolerance]) -> Difference:
    total = Difference()
    for found in _differences(trial, results, tolerances):
        total |= found
    return total


def _differences(
    trial: Trial, results: dict[str, Any], tolerances: dict[str, Tolerance]
) -> Iterator[Difference]:
    for name in trial.results | results:
        tolerance = tolerances.get(name, tolerances[""])
        if name in trial.results and name in results:
            found = difference(trial.results[name], results[name], tolerance, trial.kind)
            yield replace(found, fault=found.fault and f"in {name}, {found.fault}")
        else:
            fault = f"only the {'second' if name in results else 'first'} gives {name}"
            yield Difference(np.inf, tolerance.relative, fault, telling=True, at_edge=True)
