"""The check of one model: is it valid, and does it keep its numbers finite?"""

from collections.abc import Callable
from dataclasses import replace

from graphopt.errors import CannotVerifyError
from graphopt.formats.files import Source
from graphopt.graph.ir import Model
from graphopt.parity.check import finished
from graphopt.parity.formats import Examination, checks_for
from graphopt.parity.nan_sources import NanSource, find_nan_sources
from graphopt.parity.releases import excused
from graphopt.parity.summary import summary_of
from graphopt.parity.verdict import Feed, Settings, Verdict, cannot_run
from graphopt.runtimes.runtime import Runtime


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
    checks = checks_for(model)
    found = checks.examine(model, settings, runtime, source)
    if found.fault:
        remedy = f": {found.remedy}" if found.remedy else ""
        advice = f" `graphopt rewrite` mends it{remedy}." if not found.excuse and rewrite_mends() else ""
        return excused(Verdict("mismatch", found.fault + advice, found.node), found.excuse)
    if found.obstacle:
        return Verdict("unverified", found.obstacle)
    notes = [*found.notes]
    try:
        verdict, failing = _search_for_nan(found, notes, settings)
    except CannotVerifyError as error:
        return Verdict("unverified", cannot_run(error, found.executor, "model", settings))
    verdict = excused(verdict, checks.excuse(verdict, [found.executor.model], failing, runtime))
    verdict = replace(verdict, input_sets=len(found.feeds), feeds=found.feeds)
    return finished(verdict, found.executor, None, failing, notes, settings)


def _search_for_nan(found: Examination, notes: list[str], settings: Settings) -> tuple[Verdict, Feed | None]:
    settings.progress("Looking for NaN and Inf at every node")
    groups: dict[frozenset[str], list[Feed]] = {}
    for feed in found.feeds:  # they may override different defaults
        groups.setdefault(frozenset(feed), []).append(feed)
    harmful: list[tuple[NanSource, Feed]] = []
    for group in groups.values():
        model, summaries = found.executor.measure(group, summary_of)
        for index, feed in enumerate(group):
            sources = find_nan_sources([*model.graph.nodes], {v: s[index] for v, s in summaries.items()})
            harmful += [(source, feed) for source in sources if source.harmful]
            if masked := next((source.node for source in sources if not source.harmful), None):
                notes.append(f"NaN or Inf arises at {masked}, but is masked before it does harm.")
    if not harmful:
        state = "is valid" if found.valid else "runs"
        return Verdict("verified", f"The model {state}, and no NaN or Inf arises in it."), None
    first, feed = min(harmful, key=lambda pair: pair[0].node.rank)
    if not settings.inputs:
        notes.append("The inputs were generated. If the model is not meant for such values, give --inputs.")
    return Verdict("mismatch", first.sentence, first.node.name, suspects=(first.node,)), feed
