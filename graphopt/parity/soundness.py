"""The check of one model: is it valid, and does it keep its numbers finite?"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.formats.files import Source
from graphopt.graph.ir import Model
from graphopt.parity.check import finished
from graphopt.parity.formats import Examination, checks_for
from graphopt.parity.nan_sources import NanSource, find_nan_sources
from graphopt.parity.proved import Proved
from graphopt.parity.releases import excused
from graphopt.parity.summary import summary_of
from graphopt.parity.verdict import Feed, Finiteness, Settings, Status, TracePoint, Verdict, cannot_run
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.runtime import Runtime

#: How long the search for an input that gives NaN or Inf may take.
SEARCH_SECONDS = 10.0
#: How many of the nodes in doubt a sentence names.
_NAMED = 4


def check_model(
    model: Model,
    settings: Settings,
    runtime: Runtime,
    source: Source | None = None,
    rewrite_mends: Callable[[], bool] = lambda: False,
    stabilized: Callable[[], Mapping[str, Collection[str]]] = dict,
) -> Verdict:
    """Whether a model is valid and keeps its numbers finite. A finding has the status "mismatch".

    `source` is the file that the model was read from. `rewrite_mends` is asked if the model is not valid, and
    `stabilized` if it is not finite: which rules of `--stabilize` fire, and at the nodes of which names?
    """
    checks = checks_for(model)
    found = checks.examine(model, settings, runtime, source)
    if found.fault:
        remedy = f": {found.remedy}" if found.remedy else ""
        advice = f" `graphopt rewrite` mends it{remedy}." if not found.excuse and rewrite_mends() else ""
        return excused(Verdict("mismatch", found.fault + advice, found.node), found.excuse)
    proved, notes = Proved.for_copy(model, settings.ranges), [*found.notes]
    if found.obstacle:
        return Verdict("unverified", found.obstacle, finite=_finiteness("unverified", proved, settings))
    feeds = [*found.feeds, *found.ends]
    try:
        settings.progress("Looking for NaN and Inf at every node")
        harm = _first_harm(found.executor, feeds, notes)
        is_plain = harm and (
            settings.inputs or not _is_sought(proved, settings) or _shows(found.executor, harm[1])
        )
        if not is_plain and (witness := _witness(found, proved, settings)):
            feeds.append(witness)
            if not harm or _shows(found.executor, witness):
                harm = _first_harm(found.executor, [witness], []) or harm
    except CannotVerifyError as error:
        reason = cannot_run(error, found.executor, "model", settings)
        return Verdict("unverified", reason, finite=_finiteness("unverified", proved, settings))
    state = "is valid" if found.valid else "runs"
    verdict, failing = Verdict("verified", f"The model {state}, and no NaN or Inf arises in it."), None
    if harm:
        first, failing = harm
        reason = first.sentence + _mend(first, stabilized())
        verdict = Verdict("mismatch", reason, first.node.name, suspects=(first.node,))
        if not settings.inputs and (proved.bounds.missing or not settings.ranges):
            notes.append(
                "The inputs were generated. If the model is not meant for such values, "
                "give --inputs or --range."
            )
    verdict = excused(verdict, checks.excuse(verdict, [found.executor.model], failing, runtime))
    finite = _finiteness(verdict.status, proved, settings)
    verdict = replace(verdict, input_sets=len(feeds), feeds=found.feeds, finite=finite)
    verdict = finished(verdict, found.executor, None, failing, notes, settings)
    return (
        replace(verdict, trace=_with_proved(verdict.trace, proved)) if not proved.bounds.missing else verdict
    )


def _first_harm(executor: Executor, feeds: list[Feed], notes: list[str]) -> tuple[NanSource, Feed] | None:
    groups: dict[frozenset[str], list[Feed]] = {}
    for feed in feeds:  # they may override different defaults
        groups.setdefault(frozenset(feed), []).append(feed)
    harmful: list[tuple[NanSource, Feed]] = []
    for group in groups.values():
        model, summaries = executor.measure(group, summary_of)
        for index, feed in enumerate(group):
            sources = find_nan_sources([*model.graph.nodes], {v: s[index] for v, s in summaries.items()})
            harmful += [(source, feed) for source in sources if source.harmful]
            if masked := next((source.node for source in sources if not source.harmful), None):
                notes.append(f"NaN or Inf arises at {masked}, but is masked before it does harm.")
    return min(harmful, key=lambda pair: pair[0].node.rank, default=None)


def _shows(executor: Executor, feed: Feed) -> bool:
    """Whether a user would see NaN or Inf in an output. Such an input convinces more than any other."""
    results = (executor.unrounded() or executor).run(feed).values()
    return any(isinstance(x, np.ndarray) and summary_of(x).non_finite for x in results)


def _is_sought(proved: Proved, settings: Settings) -> bool:
    """Whether to analyse the model. With no bound on any float input, every node would be in doubt."""
    return bool(settings.ranges) or not proved.bounds.missing


def _witness(found: Examination, proved: Proved, settings: Settings) -> Feed | None:
    if not _is_sought(proved, settings):
        return None
    settings.progress("Proving the range of every value")
    if proved.is_finite or not any(found.feeds):
        return None
    from graphopt.parity.witness import find_witness

    settings.progress("Searching for an input that gives NaN or Inf")
    spans = proved.bounds.spans
    return find_witness(found.executor, proved.analysis, spans, found.feeds, SEARCH_SECONDS, settings.seed)


def _mend(source: NanSource, fired: Mapping[str, Collection[str]]) -> str:
    if here := [rule for rule, nodes in fired.items() if source.node.name in nodes]:
        return f" Try `graphopt rewrite --stabilize`, whose rule {here[0]} applies there."
    elsewhere = f" `graphopt rewrite --stabilize` would apply {', '.join(fired)} to this model." * bool(fired)
    return source.advice + elsewhere


def _finiteness(status: Status, proved: Proved, settings: Settings) -> Finiteness:
    """A proof counts only where the model ran, and no run contradicted it."""
    bounds = proved.bounds
    assumed = bounds.assumed if _is_sought(proved, settings) else ()
    if status == "mismatch":
        return Finiteness("refuted", assumed)
    if bounds.missing:
        name, more = bounds.missing[0], len(bounds.missing) - 1
        which = f"{name!r} and {more:,} more have" if more else f"{name!r} has"
        return Finiteness("unknown", assumed, why=f"{which} no range; for a proof, give --range {name}=LO,HI")
    if proved.is_finite and status == "verified":
        return Finiteness("proved", assumed)
    if not (doubts := proved.doubts()):
        why = "the model could not be checked" if proved.is_finite else "an output has no finite bounds"
        return Finiteness("unknown", assumed, why=why)
    (first, operands), *others = doubts.items()
    why = f"NaN or Inf is not ruled out at {first}" + f" ({operands})" * bool(operands)
    why += "".join(f", {node}" for node, _ in others[: _NAMED - 1])
    why += f" and {len(doubts) - _NAMED:,} more" * (len(doubts) > _NAMED)
    return Finiteness("unknown", assumed, tuple(node.name for node in doubts), why)


def _with_proved(points: tuple[TracePoint, ...], proved: Proved) -> tuple[TracePoint, ...]:
    results = {node.name: node.outputs[0] for node in proved.model.graph.nodes if node.outputs}
    ranges = (proved.of(results[point.node]) if point.node in results else None for point in points)
    return tuple(
        replace(point, proved=(x.lowest, x.highest) if x else None)
        for point, x in zip(points, ranges, strict=True)
    )
