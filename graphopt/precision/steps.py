"""The steps of `--dtype` and `--compute-at-float`, and what the report says of them."""

import math
from collections import Counter
from collections.abc import Mapping

from graphopt.errors import UsageError
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import HEAVY
from graphopt.pipeline import Job
from graphopt.precision.at_float import compute_at_float
from graphopt.precision.calibration import Calibration, calibrate
from graphopt.precision.hazards import Reason, hazards
from graphopt.precision.narrow import narrow, narrowed_copy, opset_for, widen_other_half
from graphopt.precision.ranges import Ranges
from graphopt.precision.trials import Trial, best_trial, target_error
from graphopt.precision.weights import Shelf
from graphopt.rewrites.editor import Log
from graphopt.rewrites.opsets import convert_opset
from graphopt.rewrites.simplify import simplify

#: How far real values may lie beyond those measured on given inputs, and on generated ones.
HEADROOM_GIVEN, HEADROOM_GENERATED = 4.0, 8.0


def change_precision(model: Model, log: Log, job: Job) -> list[str]:
    """Edit an inferred model in place, and return notes for the report."""
    notes = _convert(model, DType[job.options.dtype.upper()], log, job) if job.options.dtype else []
    if job.options.compute_at_float and not compute_at_float(model, log) and not job.options.dtype:
        halves = any(value.dtype in HALVES for node in model.graph.walk() for value in node.outputs)
        notes.append(
            "--compute-at-float changed nothing: "
            + ("no activation or norm rounds more than once." if halves else "nothing is in half precision.")
        )
    infer(model)
    return notes


def _convert(model: Model, half: DType, log: Log, job: Job) -> list[str]:
    assert job.settings is not None and job.runtime is not None
    notes = _raise_opset(model, half, log, job)
    widen_other_half(model, half)
    job.progress("Measuring ranges")
    measured = calibrate(model, job.settings, job.runtime)
    ranges = Ranges(half, measured.spans, HEADROOM_GIVEN if job.settings.inputs else HEADROOM_GENERATED)
    job.progress(f"Converting to {half}")
    wide = hazards(model, ranges, activations=job.options.compute_at_float)
    shelf = Shelf()
    if not measured.failure:
        job.progress("Trying the conversion")
        trial = best_trial(
            model,
            ranges,
            measured,
            lambda kept: narrowed_copy(model, ranges, {*wide, *kept}, shelf),
            job.runtime,
        )
        wide = dict.fromkeys(trial.kept if trial else (), Reason.DIGITS) | wide
        notes += _accuracy(trial, half, job) if trial else []
    before = sum(1 for _ in model.graph.walk())
    converted, stayed = narrow(model, ranges, wide, shelf)
    if converted:
        log.add(f"to-{half}", saved=before - sum(1 for _ in model.graph.walk()))
    return [*notes, _outcome(half, converted, stayed), *_caveats(model, measured, ranges, job)]


def _raise_opset(model: Model, half: DType, log: Log, job: Job) -> list[str]:
    old, needed = model.opset, opset_for(model, half)
    if needed == old:
        return []
    if job.options.opset:
        return [f"Opset {old} lacks {half} for some of this model's layers; --opset {needed} has it."]
    try:
        convert_opset(model, needed)
    except UsageError as error:
        raise UsageError(
            f"{half} needs opset {needed}, but {error}; name an older one with --opset"
        ) from None
    simplify(model, job.selection, log=log)
    return [f"The opset went from {old} to {needed}, the first that has {half} for this model's layers."]


def _outcome(half: DType, converted: list[Node], stayed: Mapping[Node, Reason]) -> str:
    if not converted and not stayed:
        return f"No node computes in float32, so there was nothing to convert to {half}."
    text = f"Converted {len(converted)} of {len(converted) + len(stayed)} nodes to {half}."
    parts = []
    for reason in Reason:
        nodes = [node for node, why in stayed.items() if why is reason]
        heavy = Counter(node.op for node in nodes if node.op in HEAVY)
        detail = ", ".join(f"{count} {op}" for op, count in sorted(heavy.items()))
        if (
            reason in (Reason.OVERFLOW, Reason.UNDERFLOW, Reason.DIGITS, Reason.NO_TYPE, Reason.UNKNOWN)
            and nodes
        ):
            detail = ", ".join(filter(None, (detail, f"first at {nodes[0].name or nodes[0].op!r}")))
        parts += [f"{len(nodes)} {reason.value}" + (f" ({detail})" if detail else "")] if nodes else []
    return f"{text} In float32: {'; '.join(parts)}." if parts else text


def _accuracy(trial: Trial, half: DType, job: Job) -> list[str]:
    """The check may pass a model whose every region is right, however far its outputs move."""
    if trial.error <= target_error(half):
        return [] if job.options.verify else [f"In a trial run the relative L2 error was {trial.error:.2g}."]
    moved = f"by {trial.error:.2g} (relative L2)" if math.isfinite(trial.error) else "in an index or a size"
    return [
        f"In {half} the outputs move {moved}, and no small part in float32 prevents that. "
        "Judge the results before relying on them."
    ]


def _caveats(model: Model, measured: Calibration, ranges: Ranges, job: Job) -> list[str]:
    notes = []
    if measured.failure:
        notes.append(
            f"Ranges could not be measured throughout ({measured.failure}), so there the choice of types "
            "rests on the structure and the weights alone."
        )
    elif not job.options.inputs and ranges.half is DType.FLOAT16:
        notes.append(
            f"Ranges come from generated inputs, with {ranges.headroom:g} times headroom; "
            "--inputs measures them on real ones."
        )
    if count := sum(p.default is not None and p.dtype is DType.FLOAT32 for p in model.graph.input_ports):
        notes.append(
            f"Initializers that are also inputs are part of the interface and stay float32: {count}."
        )
    return notes
