"""A rewrite for a target: what the runtime says of the result, and what to do about nodes that are left."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from graphopt.checking import Checker
from graphopt.errors import GraphoptError, UsageError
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
from graphopt.runtimes.targets.features import depends_on_data
from graphopt.runtimes.targets.table import Fault, Target
from graphopt.transform import Request, transform

#: How many faults that the table lacks may be found by running, each at the cost of one more rewrite.
MAX_ROUNDS = 6
#: How many nodes a message names.
_NAMED = 5
#: The size that dynamic dimensions are given, to see whether fixed ones would help. Most strides divide it.
_TRIAL_SIZE = 64


@dataclass(frozen=True, slots=True)
class _Attempt:
    job: Job
    result: Model
    log: Log
    #: What the table says of the result's nodes.
    faults: dict[Node, Fault]
    #: What the runtime says. None if it was not asked.
    verdict: TargetVerdict | None

    @property
    def refused(self) -> dict[Node, Fault]:
        return {
            node: fault for node, fault in self.faults.items() if fault.is_certain and not fault.is_learned
        }

    @property
    def fails_unforeseen(self) -> bool:
        verdict = self.verdict
        return bool(verdict and verdict.status == "mismatch" and verdict.node not in self.refused)


def fitted(job: Job, original: Original) -> tuple[Job, Model, Log]:
    """Rewrite for the job's target. The job that is returned has the target's verdict.

    Raises `UsageError` for a model that the target refuses.
    """
    assert job.checker is not None and job.request.target is not None
    checker, target, attempt = job.checker, job.request.target, _learning(job, original)
    if job.verify and attempt.fails_unforeseen:
        # A runtime's own optimizer may go wrong on the simplified graph, and not on the exporter's.
        plain = replace(job, request=replace(job.request, selection=job.request.selection.without_patterns()))
        if (second := _learning(plain, original)).verdict and second.verdict.status != "mismatch":
            attempt = second
            attempt.log.notes.append(
                f"{target} fails on the simplified model, so only constants were folded."
            )
    job, log, verdict = attempt.job, attempt.log, attempt.verdict
    if (
        verdict and verdict.node and verdict.node.pinned and not verdict.is_silent
    ):  # the user has a plugin for it
        verdict = replace(
            verdict, status="unverified", reason=f"{verdict.reason} That node was kept as it is."
        )
    if verdict and verdict.status == "mismatch" and not (verdict.is_silent and job.verify):
        raise UsageError(_refusal(job.request, original.start, attempt.refused, verdict))
    if verdict is None or verdict.release is None:
        if verdict and attempt.refused:
            raise UsageError(_refusal(job.request, original.start, attempt.refused, verdict))
        log.notes += _doubts(target, attempt.faults)
    elif not job.verify:
        log.notes.append(
            f"The table speaks against {_listed(target, attempt.refused)}, but the model ran there."
        )
    if log.fired[NARROW_TYPE.name]:  # as after --dtype, the result is judged as a whole
        settings = replace(checker.settings, converts=True, narrows_float64=True)
        job = replace(job, checker=replace(checker, settings=settings))
    return replace(job, in_target=verdict), attempt.result, log


def _learning(job: Job, original: Original) -> _Attempt:
    """If the runtime fails at a node that its table passed, that node is lowered too."""
    attempt, learned = _attempt(job, original), list[str]()
    while (
        job.verify and (verdict := attempt.verdict) and (node := verdict.node) and len(learned) < MAX_ROUNDS
    ):
        if node.pinned or (node in attempt.faults and attempt.faults[node].is_certain):
            break
        assert job.request.target is not None
        target = job.request.target.knowing(node, attempt.result.opset, verdict.is_silent)
        job = replace(job, request=replace(job.request, target=target))
        attempt = _attempt(job, original)
        learned.append(str(node))
    if learned and attempt.verdict and attempt.verdict.status == "verified":
        nodes = ", ".join(dict.fromkeys(learned))
        attempt.log.notes.append(
            f"A run showed that {job.request.target} also fails at {nodes}, so that was lowered too."
        )
    return attempt


def _attempt(job: Job, original: Original) -> _Attempt:
    assert job.checker is not None and job.request.target is not None
    result, log = job.transform(original)
    infer(result)
    attempt = _Attempt(job, result, log, faults_in(result, job.request.target), None)
    # A table generalizes from probes, so the runtime is asked before a model is refused, even without a
    # check.
    if not (job.verify or attempt.refused):
        return attempt
    reference = original.model if _is_comparable(job, original.model, result, log) else result
    settings, runtime = job.checker.settings, job.checker.runtime
    return replace(
        attempt,
        verdict=check_in_target(reference, result, job.request.target, settings, runtime, job.external_data),
    )


def verify_in_target(checker: Checker, report: Report, model: Model, target: Target) -> Report:
    """Add to a report what the target makes of a model as it is."""
    flat = Proved.for_copy(model, {}).model
    verdict = check_in_target(model, flat, target, checker.settings, checker.runtime)
    if verdict.release is None:
        faults = faults_in(flat, target)
        listed = [*limits_passed(flat, target), *[_listed(target, faults)] * bool(faults)]
        verdict = replace(verdict, notes=tuple(f"By its table: {text}." for text in listed))
    elif verdict.status == "mismatch":
        verdict = replace(
            verdict, notes=(*verdict.notes, f"`graphopt rewrite --target {target.name}` may mend it.")
        )
    # What the user asked about goes first, where the model has two faults.
    if verdict.status == report.status == "mismatch":
        report = replace(report, status="unverified")
    return checker.with_target(report, target, verdict)


def _doubts(target: Target, faults: Mapping[Node, Fault]) -> list[str]:
    """For the nodes that may fail, where no run has shown whether they do."""
    return [
        f"No safer form was found for {len(faults):,} node{'s' * (len(faults) > 1)}: "
        f"{_listed(target, faults)}."
    ] * bool(faults)


def advice(request: Request, start: Model, nodes: list[Node]) -> str:
    """What would help with nodes of the result that cannot be mended."""
    if flags := _pinning_flags(request, start):
        return f"With fixed sizes they can be mended: give {flags}."
    settings = [
        v for node in nodes for v in node.inputs[1:] if v and len(v.shape or ()) < 2 and depends_on_data(v)
    ]
    constant = f"It may help to export {settings[0].name!r} as a constant. " if settings else ""
    return f"{constant}--outputs cuts the model before a node, and --keep NODE leaves it in for a plugin."


def _is_comparable(job: Job, original: Model, result: Model, log: Log) -> bool:
    """Whether the original means what the result does. Otherwise the result itself is the reference."""
    changes = job.request.precision or log.fired[NARROW_TYPE.name] or original.format != result.format
    return not changes and {*recorded(result).names()} - {"edge_values_change"} <= {
        *recorded(original).names()
    }


def _refusal(request: Request, start: Model, refused: Mapping[Node, Fault], verdict: TargetVerdict) -> str:
    assert request.target is not None
    target, nodes = request.target, [*refused] or [*filter(None, [verdict.node])]
    if verdict.status == "mismatch" and verdict.node not in refused:
        return f"{verdict.reason} " + (
            advice(request, start, nodes) if nodes else "No single node is at fault."
        )
    count = f"{len(refused):,} node{'s' * (len(refused) > 1)}"
    remedy = advice(request, start, nodes)
    return f"{count} cannot be mended for {target}: {_listed(target, refused)}. {remedy}"


def _listed(target: Target, faults: Mapping[Node, Fault]) -> str:
    named = [
        f"{node} ({target.runtime} {fault.phrase(node.qualified)})"
        for node, fault in [*faults.items()][:_NAMED]
    ]
    return "; ".join(named) + f"; and {len(faults) - _NAMED:,} more" * (len(faults) > _NAMED)


def _pinning_flags(request: Request, start: Model) -> str:
    """The options that fix every size, if the target's table then finds nothing wrong."""
    ports = [port for port in start.graph.input_ports if port.shape and port.name not in request.shape]
    names = [
        *dict.fromkeys(
            d for port in ports for d in port.shape or () if isinstance(d, str) and d not in request.dim
        )
    ]
    unnamed = [port for port in ports if any(d is None or d == -1 for d in port.shape or ())]
    shapes = {
        p.name: [
            d if isinstance(d, int) and d > 0 else request.dim.get(str(d), _TRIAL_SIZE) for d in p.shape or ()
        ]
        for p in unnamed
    }
    if request.target is None or not (names or unnamed):
        return ""
    trial = replace(
        request,
        shape={**request.shape, **shapes},
        dim={**request.dim, **dict.fromkeys(names, _TRIAL_SIZE)},
        precision=None,
    )
    with suppress(GraphoptError):
        transform(model := start.clone(), trial)
        infer(model)
        if not any(fault.is_certain for fault in faults_in(model, request.target).values()):
            return " ".join(
                [*(f"--dim {name}=N" for name in names), *(f"--shape {port.name}=..." for port in unnamed)]
            )
    return ""
