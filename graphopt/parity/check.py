"""The check of two models: do they agree?"""

from collections.abc import Sequence
from dataclasses import replace

from graphopt.errors import CannotVerifyError
from graphopt.formats.format import Stored
from graphopt.formats.meaning import Meaning, recorded
from graphopt.graph.ir import Model
from graphopt.parity.comparison import Comparison
from graphopt.parity.formats import checks_for
from graphopt.parity.in_budget import judge_by_budget
from graphopt.parity.inputs import Trial
from graphopt.parity.inputs.given import save_feed
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.interface import InterfaceError, match_interfaces
from graphopt.parity.releases import excused
from graphopt.parity.summary import trace
from graphopt.parity.verdict import Feed, Settings, Verdict, cannot_run
from graphopt.runtimes.executor import Executor, executor_for
from graphopt.runtimes.runtime import Runtime

_RULES = {
    "edge-values-change": "an opt-in rule or lowering",
    "assumes-finite": "a rule that assumes finite inputs",
}


def compare_models(
    a: Model,
    b: Model,
    settings: Settings,
    runtime: Runtime,
    observe: Sequence[str] = (),
    stored: tuple[Stored, Stored] | None = None,
    empty: bool = True,
) -> Verdict:
    """Whether `b` computes what `a` does. `observe` names values of `b` to return in the verdict.

    `stored` are the files that the two were read from, which are then tried as a user would. With `empty`,
    an empty batch is among the probes.
    """
    try:
        interface = match_interfaces(executor_for(a, runtime), executor_for(b, runtime))
    except InterfaceError as error:
        return Verdict("mismatch", str(error))
    notes = [f"In the {settings.second} {pin}; no other size was compared." for pin in interface.pinned()]
    checks, alike = checks_for(b), a.format == b.format
    first = checks_for(a).executor(a, _lacking(a, b, settings.second, notes), runtime)
    lacking = _lacking(b, a, settings.first, notes)
    second = checks.executor(b, lacking if lacking.names() or not alike else None, runtime)
    if alike:
        first, second = checks.share_seeds(first, second)
    if settings.budget:
        try:
            verdict, ran = judge_by_budget(first, second, interface, settings, settings.budget)
        except CannotVerifyError as error:
            return Verdict("unverified", cannot_run(error, first, settings.first, settings))
        if stored and verdict.status == "verified":
            sets = [Trial(ran[0].kind, interface.feed(ran[0].feed), {})]
            opened = checks.try_files(
                replace(verdict, notes=()), (a, b), stored, sets, settings, runtime, first.model is a
            )[0]
            verdict = replace(opened, notes=(*verdict.notes, *opened.notes))
        return replace(verdict, notes=(*verdict.notes, *notes))
    lenient = recorded(a).edge_values_change or recorded(b).edge_values_change
    kinds, present = _probe_kinds(alike, lenient, empty), _present(observe, second.model)
    if recorded(a).assumes_finite or recorded(b).assumes_finite:
        kinds, settings = kinds - {Kind.NON_FINITE}, replace(settings, assumes_finite=True)
    was_stable, is_stable = recorded(a).stabilize and not settings.stabilizes, recorded(b).stabilize
    stabilized = None if was_stable == is_stable else int(is_stable)
    comparison = Comparison(first, second, interface, settings, kinds, present, [*notes], lenient, stabilized)
    try:
        verdict = comparison.judge()
        if (refusal := comparison.unloadable) and alike and not checks.loads_as_it_is(a, runtime):
            # Neither loads as it is, so the second is no worse than the first.
            second = checks.executor(second.model, Meaning(), runtime)
            notes.append(
                f"{second.name} loads neither model as it is ({refusal}), so equivalents of both ran."
            )
            comparison = Comparison(
                first, second, interface, settings, kinds, (), [*notes], lenient, stabilized
            )
            verdict = comparison.judge()
            if comparison.unloadable or (verdict.status == "verified" and not refusal.lacks_kernel):
                verdict = Verdict("unverified", f"{second.name} loads neither model: {refusal}.")
    except CannotVerifyError as error:
        verdict = Verdict("unverified", cannot_run(error, first, settings.first, settings))
    if stored and verdict.status != "mismatch":
        repeatable = (
            alike and comparison.outputs_agree and not (settings.sets_tolerance or checks.is_random(a))
        )
        tried = comparison.trials if alike or verdict.status == "verified" else []
        tried = comparison.cheapest(tried)
        trials = [
            Trial(t.kind, interface.feed(t.feed), {**comparison.expected(t)} if repeatable else {})
            for t in tried
        ]
        first_ran = first.model is a and bool(comparison.trials)
        verdict, comparison.failing = checks.try_files(
            verdict, (a, b), stored, trials, settings, runtime, first_ran
        )
        comparison.notes += verdict.notes
    run = [side.model for side in (first, second) if side.name == second.name]
    phrase = checks.excuse(verdict, run, comparison.failing, runtime)
    if phrase and any(t.kind is Kind.EMPTY and t.feed is comparison.failing for t in comparison.trials):
        verdict = compare_models(a, b, settings, runtime, observe, stored, empty=False)
        return replace(verdict, notes=(*verdict.notes, f"An empty batch is unverified: {phrase}."))
    feeds = tuple(trial.feed for trial in comparison.trials if trial.kind is Kind.ORDINARY)
    verdict = replace(excused(verdict, phrase), input_sets=len(comparison.trials), feeds=feeds)
    traced = second if alike else None
    verdict = finished(verdict, first, traced, comparison.failing, comparison.notes, settings)
    if verdict.status != "verified":
        return verdict
    return replace(verdict, feeds=tuple(map(interface.feed, feeds)), observed=comparison.observed)


def _probe_kinds(alike: bool, lenient: bool, empty: bool) -> set[Kind]:
    if not alike:  # two runtimes differ on NaN, overflow and indices out of range in any model
        return set()
    return set(Kind) - {*[Kind.EMPTY] * (not empty), *[Kind.NON_FINITE, Kind.HUGE] * lenient}


def _lacking(model: Model, other: Model, other_name: str, notes: list[str]) -> Meaning:
    """Return the changes of meaning that only the other model records, and note each."""
    names = [name for name in recorded(other).names() if name not in recorded(model).names()]
    lacking = Meaning(**dict.fromkeys(names, True))
    notes += [
        f"The {other_name} was written with {_RULES.get(option, f'--{option}')}, "
        "so the check expects that change of behaviour and no other."
        for option in lacking.options()
        if (option, other_name) != ("assumes-finite", "result")  # a rewrite has a note of its own for that
    ]
    return lacking


def _present(names: Sequence[str], model: Model) -> list[str]:
    values = {value.name for node in model.graph.nodes for value in (*node.inputs, *node.outputs) if value}
    return [name for name in names if name in values]


def finished(
    verdict: Verdict,
    first: Executor,
    second: Executor | None,
    failing: Feed | None,
    notes: list[str],
    settings: Settings,
) -> Verdict:
    """Save the inputs that show a mismatch, measure the trace, and add the notes."""
    if failing is not None and verdict.status == "mismatch" and settings.save_inputs:
        save_feed(failing, settings.save_inputs)
        notes.append(f"The inputs that show it are in {settings.save_inputs}.")
    if settings.trace and verdict.feeds:
        settings.progress("Measuring error and range at every node")
        feed = failing or verdict.feeds[0]
        try:
            verdict = replace(verdict, trace=trace(first, second, feed, checks_for(first.model).partners))
        except CannotVerifyError as error:
            notes.append(f"The values along the graph could not be measured: {error}.")
    first.runtime.unload()
    return replace(verdict, notes=tuple(dict.fromkeys(notes)))
