"""The check of two models: do they agree?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphopt.errors import CannotVerifyError
from graphopt.formats.format import Stored
from graphopt.formats.meaning import Meaning, recorded
from graphopt.formats.onnx.functions import inline_functions
from graphopt.formats.onnx.read import name_nodes
from graphopt.graph.ir import Model
from graphopt.parity.comparison import Comparison
from graphopt.parity.default_session import judge_default_session, load_error
from graphopt.parity.inputs.given import save_feed
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.reference import reference_model
from graphopt.parity.releases import excuse, excused
from graphopt.parity.structure import structure_fault
from graphopt.parity.trace import trace
from graphopt.parity.validity import interface_difference, pinned_inputs
from graphopt.parity.verdict import Feed, Settings, Verdict, meaning_notes
from graphopt.runtimes.instrument import random_nodes
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError

_QUICK_TO_OPEN = 16 << 20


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
    if reason := interface_difference(a, b):
        return Verdict("mismatch", reason)
    meanings = recorded(a), recorded(b)
    notes = [f"In the {settings.second} {pin}; no other size was compared." for pin in pinned_inputs(a, b)]
    references: list[Model] = []
    for model, own, other, which in ((a, *meanings, settings.second), (b, *meanings[::-1], settings.first)):
        lacking = [name for name in other.names() if name not in own.names()]
        meaning = Meaning(**dict.fromkeys(lacking, True))
        notes += meaning_notes(meaning, which)
        references.append(reference_model(model, meaning) if lacking or not references else model)
    kinds = set(Kind) if empty else set(Kind) - {Kind.EMPTY}
    if meanings[0].edge_values_change or meanings[1].edge_values_change:
        kinds -= {Kind.ZEROS, Kind.NON_FINITE, Kind.LARGE, Kind.HUGE}
    first, second = _with_paired_randomness(*references)
    comparison = Comparison(first, second, settings, runtime, kinds, _present(observe, second), [*notes])
    try:
        verdict = comparison.judge()
        if (error := comparison.unloadable) and not _loads(a, runtime):
            # Neither loads as it is, so the second is no worse than the first.
            second = reference_model(second, Meaning())
            notes.append(f"onnxruntime loads neither model as it is ({error}), so equivalents of both ran.")
            comparison = Comparison(first, second, settings, runtime, kinds, (), [*notes])
            verdict = comparison.judge()
            if comparison.unloadable or (verdict.status == "verified" and not error.lacks_kernel):
                verdict = Verdict("unverified", f"onnxruntime loads neither model: {error}.")
    except CannotVerifyError as error:
        verdict = Verdict("unverified", not_done(error))
    if stored and verdict.status != "mismatch":
        repeatable = comparison.outputs_agree and not (settings.sets_tolerance or random_nodes(a))
        trials = [trial if repeatable else replace(trial, results={}) for trial in comparison.trials]
        tried = stored
        if stored[0].is_cut and trials:
            part = runtime.compile(a, rounded=False)
            tried = Stored(part.message, Path(part.folder)), stored[1]
        verdict, comparison.failing = judge_default_session(verdict, tried, b, trials, runtime)
        comparison.notes += verdict.notes
        comparison.notes += _mending_notes(a, stored, runtime) if verdict.status != "mismatch" else []
    phrase = excuse(verdict, (first, second), comparison.failing, runtime)
    if phrase and any(t.kind is Kind.EMPTY and t.feed is comparison.failing for t in comparison.trials):
        verdict = compare_models(a, b, settings, runtime, observe, stored, empty=False)
        return replace(verdict, notes=(*verdict.notes, f"An empty batch is unverified: {phrase}."))
    verdict = excused(verdict, phrase)
    feeds = tuple(trial.feed for trial in comparison.trials if trial.kind is Kind.ORDINARY)
    verdict = replace(verdict, input_sets=len(comparison.trials), observed=comparison.observed)
    return finished(verdict, (first, second), feeds, comparison.failing, comparison.notes, settings, runtime)


def _mending_notes(a: Model, stored: tuple[Stored, Stored], runtime: Runtime) -> list[str]:
    """Say so if the first file does not load and the second does. A large one is tried only on suspicion."""
    small = sum(value.const.nbytes for value in a.constants() if value.const) < _QUICK_TO_OPEN
    if not (small or structure_fault(a.source) or not _loads(a, runtime)):
        return []
    if (error := load_error(stored[0], runtime)) is None or load_error(stored[1], runtime):
        return []
    first, second = runtime.settings.first, runtime.settings.second
    return [f"The {second} loads in onnxruntime, and the {first} does not: {error}."]


def _present(names: Sequence[str], model: Model) -> list[str]:
    values = {value.name for node in model.graph.nodes for value in (*node.inputs, *node.outputs) if value}
    return [name for name in names if name in values]


def _loads(model: Model, runtime: Runtime) -> bool:
    try:
        runtime.load(runtime.compile(model))
    except RunError:
        return False
    return True


def _with_paired_randomness(a: Model, b: Model) -> tuple[Model, Model]:
    """Seeds follow from node names, so each random node of `b` takes the name of its counterpart."""
    if not random_nodes(a):
        return a, b
    a, b = a.clone(), b.clone()
    for model in (a, b):
        inline_functions(model)
        model.functions = {key: replace(f, body=f.body.clone()) for key, f in model.functions.items()}
        name_nodes(model.graph)
    shared = {node.name for node in random_nodes(a)} & {node.name for node in random_nodes(b)}
    mine, theirs = ([node for node in random_nodes(m) if node.name not in shared] for m in (a, b))
    for node, counterpart in zip(theirs, mine, strict=False):
        node.name = counterpart.name
    return a, b


def finished(
    verdict: Verdict,
    models: tuple[Model, Model | None],
    feeds: tuple[Feed, ...],
    failing: Feed | None,
    notes: list[str],
    settings: Settings,
    runtime: Runtime,
) -> Verdict:
    if failing is not None and verdict.status == "mismatch" and settings.save_inputs:
        save_feed(failing, settings.save_inputs)
        notes.append(f"The inputs that show it are in {settings.save_inputs}.")
    if settings.trace and feeds:
        settings.progress("Measuring error and range at every node")
        try:
            verdict = replace(verdict, trace=trace(*models, failing or feeds[0], runtime))
        except RunError as error:
            notes.append(f"The values along the graph could not be measured: {error}.")
    runtime.unload()
    return replace(verdict, feeds=feeds, notes=tuple(dict.fromkeys(notes)))


def not_done(error: Exception) -> str:
    return f"The check could not be done: {error}. Give --inputs."
