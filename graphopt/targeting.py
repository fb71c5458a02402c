"""A rewrite for a target: what the runtime itself says of the result, and what to do about nodes that are left."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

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


def fitted(job: Job, original: Original) -> tuple[Job, Model, Log]:
    """Rewrite for the job's target. The job that is returned has the target's verdict.

    If the runtime fails at a node that its table passed, that node is lowered too. Raises `UsageError` for a model
    that the target refuses.
    """
    assert job.checker is not None and job.request.target is not None
    checker, target, learned = job.checker, job.request.target, list[str]()
    while True:
        result, log = job.transform(original)
        infer(result)
        faults = faults_in(result, target)
        refused = {node: fault for node, fault in faults.items() if fault.is_certain}
        # A table generalizes from probes, so the runtime is asked before a model is refused, even without a check.
        if not (job.verify or refused):
            log.notes += doubts(target, faults)
            return job, result, log
        reference = original.model if _is_comparable(job, original.model, result, log) else result
        verdict = check_in_target(
            reference, result, target, checker.settings, checker.runtime, job.external_data
        )
        node = verdict.node
        if not job.verify or node is None or node in refused or node.pinned or len(learned) == MAX_ROUNDS:
            break
        learned.append(str(node))
        target = target.knowing(node, result.opset, verdict.is_silent)
        job = replace(job, request=replace(job.request, target=target))
    is_refused = verdict.status == "mismatch" and not (verdict.is_silent and job.verify)
    if is_refused or (refused and verdict.release is None):
        raise UsageError(_refusal(job.request, original.start, refused, verdict))
    if verdict.status == "verified" and learned:
        log.notes.append(
            f"A run showed that {target} also fails at {', '.join(learned)}, so that was lowered too."
        )
    log.notes += doubts(target, faults) if verdict.release is None else []
    return replace(job, in_target=verdict), result, log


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


def doubts(target: Target, faults: Mapping[Node, Fault]) -> list[str]:
    """For the nodes that may fail, where no run has shown whether they do."""
    return [
        f"No safer form was found for {len(faults):,} node{'s' * (len(faults) > 1)}: {_listed(target, faults)}."
    ] * bool(faults)


def advice(request: Request, start: Model, nodes: list[Node]) -> str:
    """What would help with nodes of the result that cannot be mended."""
    if flags := _pinning_flags(request, start):
        return f"With fixed sizes they can be mended: give {flags}."
    settings = [
        v for node in nodes for v in node.inputs[1:] if v and len(v.shape or ()) < 2 and depends_on_data(v)
    ]
    constant = f"It may help to export {settings[0].name!r} as a constant. " if settings else ""
    return f"{constant}--outputs cuts the model before a node, and --keep NODE leaves it in, for a plugin of yours to run."


def _is_comparable(job: Job, original: Model, result: Model, log: Log) -> bool:
    """Whether the original means what the result does. Otherwise the result itself is the reference."""
    changes = job.request.precision or log.fired[NARROW_TYPE.name] or original.format != result.format
    return not changes and {*recorded(result).names()} - {"edge_values_change"} <= {
        *recorded(original).names()
    }


def _refusal(request: Request, start: Model, refused: Mapping[Node, Fault], verdict: TargetVerdict) -> str:
    assert request.target is not None
    target, nodes = request.target, [*refused] or [verdict.node] * bool(verdict.node)
    refused = {node: fault for node, fault in refused.items() if not fault.is_learned}
    if verdict.status == "mismatch" and verdict.node not in refused:
        return f"{verdict.reason} " + (
            advice(request, start, [*filter(None, nodes)]) if nodes else "No single node is at fault."
        )
    count = f"{len(refused):,} node{'s' * (len(refused) > 1)}"
    return f"{count} cannot be mended for {target}: {_listed(target, refused)}. {advice(request, start, [*refused])}"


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
