"""The check of one model: is it valid, and does it keep its numbers finite?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.formats.files import Source
from graphopt.formats.meaning import Meaning
from graphopt.graph.ir import Model
from graphopt.parity.as_file import is_limitation, runtime_complaint
from graphopt.parity.births import Birth, births
from graphopt.parity.check import finished, not_done
from graphopt.parity.inputs import Inputs
from graphopt.parity.misfits import certain_failure, misfit_convolution
from graphopt.parity.reference import reference_model
from graphopt.parity.releases import excuse, excused, is_known_error
from graphopt.parity.stepper import Stepper, prepared
from graphopt.parity.structure import structure_fault
from graphopt.parity.summary import summarize_steps
from graphopt.parity.validity import Complaint, checker_complaint
from graphopt.parity.verdict import Feed, Settings, Verdict
from graphopt.rewrites.promotion.mend import type_faults
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import LoadError, RunError


def check_model(
    model: Model,
    settings: Settings,
    runtime: Runtime,
    source: Source | None = None,
    rewrite_mends: Callable[[], bool] = lambda: False,
) -> Verdict:
    """Whether a model is valid and keeps its numbers finite. A finding has the status "mismatch".

    `source` is the file that the model was read from. `rewrite_mends` is asked if the model is not valid.
    """
    found = examine(model, settings, runtime, source)
    if found.fault:
        refusal = Verdict("mismatch", found.fault, error=found.fault)
        if is_known_error(found.fault) and (phrase := excuse(refusal, [model], None, runtime)):
            return excused(refusal, phrase)
        remedy = f": {found.remedy}" if found.remedy else ""
        advice = f" `graphopt rewrite` mends it{remedy}." if rewrite_mends() else ""
        return Verdict("mismatch", found.fault + advice, found.node)
    if found.obstacle:
        return Verdict("unverified", found.obstacle)
    notes = [*found.notes]
    try:
        verdict, failing = _search_for_births(found.runnable, found.feeds, notes, settings, runtime)
    except CannotVerifyError as error:
        return Verdict("unverified", _obstacle(error, settings))
    verdict = excused(verdict, excuse(verdict, [found.runnable], failing, runtime))
    if verdict.status == "verified" and found.disputed:
        verdict = replace(verdict, reason="The model runs, and no NaN or Inf is born in it.")
    verdict = replace(verdict, input_sets=len(found.feeds))
    return finished(verdict, (found.runnable, None), found.feeds, failing, notes, settings, runtime)


@dataclass(frozen=True, slots=True)
class Examination:
    #: The model, or one that means the same and that onnxruntime has kernels for.
    runnable: Model
    #: A sentence on why the file is not valid, the node at fault, and the casts that would mend it.
    fault: str = ""
    node: str | None = None
    remedy: str | None = None
    #: A sentence on why the model could not be run, if that is no proof of a fault.
    obstacle: str = ""
    feeds: tuple[Feed, ...] = ()
    notes: tuple[str, ...] = ()
    #: Whether it runs, but the checker or onnxruntime objects, so that it cannot be called valid.
    disputed: bool = False


def examine(model: Model, settings: Settings, runtime: Runtime, source: Source | None) -> Examination:
    """Look for what makes a file invalid as it stands, with the cheapest tests first."""

    def invalid(complaint: Complaint) -> Examination:
        return Examination(model, complaint.sentence, complaint.node)

    settings.progress("Checking the model's structure and types")
    for fault in type_faults(model):
        return Examination(model, f"The model is ill typed: {fault}.", fault.node, fault.remedy)
    complaint = structure_fault(model.source) or checker_complaint(model, runtime)
    if complaint and complaint.weight == "fault":
        return invalid(complaint)
    settings.progress("Running the model")
    runnable, obstacle = reference_model(model, Meaning()), ""
    feeds: tuple[Feed, ...] = ()
    try:
        feeds = tuple(t.feed for t in Inputs(runnable, settings).ordinary(runtime.compile(runnable), runtime))
    except (CannotVerifyError, UsageError) as error:  # the latter, if the user's inputs do not run
        if certain := certain_failure(runnable, error):
            return invalid(certain)
        if isinstance(error, UsageError):
            raise
        refused = isinstance(error, RunError) and not is_limitation(str(error))
        if refused and complaint and complaint.weight == "doubt":
            return invalid(complaint)
        obstacle = _obstacle(error, settings)
        if isinstance(error, CrashError):
            return Examination(model, obstacle=obstacle)
    if feeds and (misfit := misfit_convolution(runnable)):
        return invalid(misfit)
    runtime.unload()
    settings.progress("Opening the file as it is in onnxruntime")
    refusal = runtime_complaint(model, source, feeds, runtime)
    if refusal and refusal.weight == "fault":
        return invalid(refusal)
    notes = (
        [f"onnxruntime runs the model, though ONNX's checker objects: {complaint.phrase}."]
        if complaint
        else []
    )
    # Another provider may have the kernels that the CPU's lacks.
    if refusal and not (settings.provider and refusal.weight == "ignorance"):
        notes.append(f"An equivalent of the model was run, because {refusal.phrase}.")
    disputed = bool(complaint or (refusal and refusal.weight == "doubt"))
    return Examination(runnable, obstacle=obstacle, feeds=feeds, notes=tuple(notes), disputed=disputed)


def _obstacle(error: CannotVerifyError, settings: Settings) -> str:
    if not isinstance(error, RunError):
        return not_done(error)
    how = "onnxruntime cannot load the model" if isinstance(error, LoadError) else "The model does not run"
    hopeless = settings.inputs or isinstance(error, LoadError | CrashError)
    return f"{how}: {error}." + ("" if hopeless else " Give --inputs.")


def _search_for_births(
    model: Model, feeds: Sequence[Feed], notes: list[str], settings: Settings, runtime: Runtime
) -> tuple[Verdict, Feed | None]:
    settings.progress("Looking for NaN and Inf at every node")
    groups: dict[frozenset[str], list[Feed]] = {}
    for feed in feeds:  # they may override different defaults
        groups.setdefault(frozenset(feed), []).append(feed)
    harmful: list[tuple[Birth, Feed]] = []
    for fed, group in groups.items():
        stepper = Stepper(prepared(model, fed), group, runtime)
        summaries = summarize_steps(stepper)
        for error in stepper.broken.values():
            raise error
        for index, feed in enumerate(group):
            found = births([*stepper.model.graph.nodes], {value: s[index] for value, s in summaries.items()})
            harmful += [(birth, feed) for birth in found if birth.harmful]
            masked = [birth.node for birth in found if not birth.harmful]
            notes += [
                f"NaN or Inf arises at {node}, but is masked before it does harm." for node in masked[:1]
            ]
    if not harmful:
        return Verdict("verified", "The model is valid, and no NaN or Inf is born in it."), None
    first, feed = min(harmful, key=lambda found: found[0].node.rank)
    if not settings.inputs:
        notes.append("The inputs were generated. If the model is not meant for such values, give --inputs.")
    return Verdict("mismatch", first.sentence, first.node.name, suspects=(first.node,)), feed
