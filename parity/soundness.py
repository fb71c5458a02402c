"""The check of one model: is it valid, and does it keep its numbers finite?"""

from collections.abc import Sequence
from dataclasses import replace

from graphopt.errors import CannotVerifyError
from graphopt.formats.graph import Model
from graphopt.formats.meaning import Meaning
from graphopt.parity.births import Birth, births
from graphopt.parity.check import finished, not_done
from graphopt.parity.inputs import Inputs
from graphopt.parity.reference import reference_model
from graphopt.parity.runtime import CrashError, Runtime
from graphopt.parity.session import LoadError, RunError
from graphopt.parity.stepper import Stepper, prepared
from graphopt.parity.summary import summarize_steps
from graphopt.parity.validity import complaint_about
from graphopt.parity.verdict import Feed, Settings, Verdict
from graphopt.rewrites.promotion.mend import type_faults


def check_model(model: Model, settings: Settings, runtime: Runtime) -> Verdict:
    """Whether a model is valid and keeps its numbers finite. A finding has the status "mismatch"."""
    settings.progress("Checking the model's structure and types")
    for fault in type_faults(model):
        advice = f" `graphopt rewrite` mends it: {fault.remedy}." if fault.remedy else ""
        return Verdict("mismatch", f"The model is ill typed: {fault}.{advice}", fault.node)
    complaint = complaint_about(model)
    if complaint and complaint.weight == "fault":
        return Verdict("mismatch", complaint.sentence, complaint.node)
    model = reference_model(model, Meaning())
    notes: list[str] = []
    settings.progress("Running the model")
    try:
        feeds = tuple(
            trial.feed for trial in Inputs(model, settings).ordinary(runtime.compile(model), runtime)
        )
        verdict, failing = _search_for_births(model, feeds, notes, settings, runtime)
    except RunError as error:
        if complaint and complaint.weight == "doubt":
            return Verdict("mismatch", complaint.sentence, complaint.node)
        how = (
            "onnxruntime cannot load the model" if isinstance(error, LoadError) else "The model does not run"
        )
        hopeless = settings.inputs or isinstance(error, LoadError | CrashError)
        return Verdict("unverified", f"{how}: {error}." + ("" if hopeless else " Give --inputs."))
    except CannotVerifyError as error:
        return Verdict("unverified", not_done(error))
    if complaint:
        notes.append(f"onnxruntime runs the model, though ONNX's checker objects: {complaint.phrase}.")
    verdict = replace(verdict, input_sets=len(feeds))
    return finished(verdict, (model, None), feeds, failing, notes, settings, runtime)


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
    return Verdict("mismatch", first.sentence, first.node.name), feed
