"""A rewrite for a target: ask the runtime about the result, learn from it, and refuse what is left."""

from dataclasses import dataclass, replace

from graphopt.checking import Checker
from graphopt.errors import UsageError, first_few
from graphopt.formats.meaning import recorded
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.job import Job, Original
from graphopt.parity.in_target import TargetVerdict, check_in_target
from graphopt.parity.proved import Proved
from graphopt.report import Report
from graphopt.rewrites.editor import Log
from graphopt.rewrites.lowering.fitting import faults_in, limits_passed
from graphopt.rewrites.passes.lowering import NARROW_TYPE
from graphopt.runtimes.targets.table import Fault, Target
from graphopt.target_notes import advice, listed, narrowing_notes

#: How many faults that the table lacks may be found by running, each at the cost of one more rewrite.
MAX_ROUNDS = 6


@dataclass(frozen=True, slots=True)
class _Attempt:
    job: Job
    target: Target
    result: Model
    log: Log
    #: What the table says of the result's nodes.
    faults: dict[Node, Fault]
    #: What the runtime says. None if it was not asked.
    verdict: TargetVerdict | None = None

    @property
    def refused(self) -> dict[Node, Fault]:
        return {node: f for node, f in self.faults.items() if f.is_certain and not f.is_learned}

    @property
    def status(self) -> str | None:
        return self.verdict.status if self.verdict else None

    @property
    def culprit(self) -> Node | None:
        return self.verdict.node if self.verdict else None


def fitted(job: Job, original: Original) -> tuple[Job, Model, Log]:
    """Rewrite for the job's target. The job that is returned has the target's verdict.

    Raises `UsageError` for a model that the target refuses.
    """
    attempt = _learning(job, original)
    if job.verify and attempt.status == "mismatch" and attempt.culprit not in attempt.refused:
        attempt = _without_simplifying(job, original) or attempt
    job, log = replace(attempt.job, in_target=_judged(attempt, original)), attempt.log
    log.notes += narrowing_notes(attempt.result, log, job.request)
    if job.verify and log.fired[NARROW_TYPE.name]:
        job = _checked_in_two_steps(job, original)
    return job, attempt.result, log


def _attempt(job: Job, original: Original) -> _Attempt:
    checker, target = job.checker, job.request.target
    assert checker is not None and target is not None
    result, log = job.transform(original)
    infer(result)
    attempt = _Attempt(job, target, result, log, faults_in(result, target))
    # A table may refuse too much, so the runtime is asked before a model is refused, even without a check.
    if not (job.verify or attempt.refused):
        return attempt
    changes = {*recorded(result).names()} - {
        "assumes_finite",
        "edge_values_change",
        *recorded(original.model).names(),
    }
    differs = (
        changes
        or job.request.precision
        or log.fired[NARROW_TYPE.name]
        or original.start is not original.model
    )
    reference = result if differs else original.model
    verdict = check_in_target(reference, result, target, checker.settings, checker.runtime, job.external_data)
    return replace(attempt, verdict=verdict)


def _learning(job: Job, original: Original) -> _Attempt:
    """If the runtime fails at a node that its table passed, that node is lowered too."""
    attempt, learned = _attempt(job, original), list[str]()
    for _ in range(MAX_ROUNDS if job.verify else 0):
        verdict, node = attempt.verdict, attempt.culprit
        if (
            not (verdict and node)
            or node.pinned
            or (node in attempt.faults and attempt.faults[node].is_certain)
        ):
            break
        learned.append(str(node))
        target = attempt.target.knowing(node, attempt.result.opset, verdict.is_silent)
        attempt = _attempt(replace(job, request=replace(job.request, target=target)), original)
    if learned and attempt.status == "verified":
        note = (
            f"A run showed that {attempt.target} also fails at {first_few(learned)}, so that was lowered too."
        )
        attempt.log.notes.append(note)
    return attempt


def _without_simplifying(job: Job, original: Original) -> _Attempt | None:
    """A runtime's own optimizer may go wrong on the simplified graph, and not on the exporter's."""
    request = replace(job.request, selection=job.request.selection.without_patterns())
    attempt = _learning(replace(job, request=request), original)
    attempt.log.notes.append(
        f"{attempt.target} fails on the simplified model, so only constants were folded."
    )
    return None if attempt.status == "mismatch" else attempt


def _judged(attempt: _Attempt, original: Original) -> TargetVerdict | None:
    """Raise for a model that the target refuses, and otherwise note what the table has against it."""
    job, target, verdict, node = attempt.job, attempt.target, attempt.verdict, attempt.culprit
    if verdict and node and node.pinned and not verdict.is_silent:  # the user has a plugin for it
        return replace(verdict, status="unverified", reason=f"{verdict.reason} That node was kept as it is.")
    has_run = verdict is not None and verdict.has_run
    fails = verdict is not None and verdict.status == "mismatch" and not (verdict.is_silent and job.verify)
    if verdict and fails and node not in attempt.refused:
        remedy = (
            advice(job.request, original.start, {node: Fault()}) if node else "No single node is at fault."
        )
        raise UsageError(f"{verdict.reason} {remedy}")
    if (refused := attempt.refused) and (fails or not has_run):
        count = f"{len(refused):,} nodes" if len(refused) > 1 else "1 node"
        remedy = advice(job.request, original.start, refused)
        raise UsageError(f"{count} cannot be mended for {target}: {listed(target, refused)}. {remedy}")
    if attempt.faults and not has_run:
        attempt.log.notes.append(f"No safer form was found for {listed(target, attempt.faults)}.")
    elif has_run and not job.verify:
        attempt.log.notes.append(
            f"The table speaks against {listed(target, refused)}, but the model ran there."
        )
    return verdict


def _checked_in_two_steps(job: Job, original: Original) -> Job:
    """A narrowed model can be judged only as a whole, so all else is first checked without the narrowing."""
    assert job.checker is not None
    exact = job.without(NARROW_TYPE.name)
    report = exact.check(original, exact.transform(original)[0])
    if report.status != "verified":
        return replace(job, settled=report)
    settings = replace(job.checker.settings, converts=True, narrows_float64=True)
    return replace(job, checker=replace(job.checker, settings=settings))


def verify_in_target(checker: Checker, report: Report, model: Model, target: Target) -> Report:
    """Add to a report what the target makes of a model as it is."""
    flat = Proved.for_copy(model, {}).model
    verdict, notes = check_in_target(model, flat, target, checker.settings, checker.runtime), []
    if not verdict.has_run:
        faults = faults_in(flat, target)
        phrases = limits_passed(flat, target) + ([listed(target, faults)] if faults else [])
        notes = [f"By its table: {phrase}." for phrase in phrases]
    elif verdict.status == "mismatch":
        notes = [f"`graphopt inspect --target {target.name}` says what a rewrite can mend."]
        if report.status == "mismatch":  # of two faults, the one that the user asked about goes first
            report = replace(report, status="unverified")
    return checker.with_target(report, target, replace(verdict, notes=(*verdict.notes, *notes)))
