"""A rewrite with `--quantize`: check the float result, quantize it, time it, and judge it by the budget."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.checking import Checker
from graphopt.errors import CannotVerifyError, UsageError
from graphopt.graph.dtypes import Array
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.job import Job, Judged, Original
from graphopt.parity.budget import Budget
from graphopt.parity.in_target import TargetVerdict
from graphopt.parity.inputs import input_sets
from graphopt.parity.verdict import Feed
from graphopt.precision.quantize.applying import applied
from graphopt.precision.quantize.layers import Form, Kind, Layer
from graphopt.precision.quantize.steps import Outcome, Quantizer
from graphopt.precision.search import Point
from graphopt.report import Report
from graphopt.rewrites.editor import Log
from graphopt.rewrites.opsets import convert_opset, loadable_opset
from graphopt.runtimes.ort_executor import is_huge
from graphopt.runtimes.session import RunError
from graphopt.runtimes.support import ONNXRUNTIME
from graphopt.runtimes.targets.running import AbsentError, running
from graphopt.timing.race import quick_speed

#: The opsets that have a scale for each channel, and 4-bit integers in blocks.
_OPSETS = {8: 13, 4: 21}
#: A result that runs below this share of the original's speed is tried with weights in the file only.
_SLOWER = 0.95
_COMPUTING = frozenset(Kind) - {Kind.STORED_8, Kind.STORED_4}


def quantized(job: Job, original: Original, result: Model, log: Log) -> tuple[Job, Model]:
    """The job that is returned judges the written file.

    If the rewrite before it is wrong, nothing is quantized.
    """
    assert job.checker is not None and job.quantize is not None
    bits, budget = job.quantize
    calibration, held_out = _input_sets(result, job.checker)
    floats = job.check(original, result) if job.verify else None
    if floats and floats.status == "mismatch":
        return job, result
    _raise_opset(job, result, bits, log)
    infer(result)
    target, settings = job.request.target, job.checker.settings

    def allows(node: Node) -> bool:
        is_known = bool(node.domain) or ONNXRUNTIME.accepts(node, result.opset)
        return is_known and not (target and target.fault_of(node, result.opset))

    is_own = bool(target and target.name == "onnxruntime")
    quantizer = Quantizer(
        result.clone(),
        bits,
        budget,
        calibration,
        held_out,
        is_own,
        allows,
        job.checker.runtime,
        settings.progress,
    )
    infer(quantizer.model)
    try:
        quantizer.prepare()
        found = _Work(job, original.start, quantizer).best()
    except RunError as error:
        raise CannotVerifyError(f"--quantize must run the model, and cannot: {error}") from None
    if not found.outcome.is_within:
        return replace(job, settled=_refusal(found.outcome, budget), in_target=None), result
    model = applied(quantizer.model, found.outcome.chosen.choice, log)
    log.notes += _notes(quantizer, found)
    checker = replace(
        job.checker, settings=replace(settings, inputs=tuple(held_out), budget=budget, trace=False)
    )
    judged = Judged(result, checker, floats, _figures(quantizer, found, found.outcome.chosen))
    return replace(
        job, judged=judged, in_target=job.in_target and _in_target(job, quantizer, result, model)
    ), model


def _input_sets(model: Model, checker: Checker) -> tuple[list[Feed], list[Feed]]:
    """The sets to calibrate on, and those that are held out.

    Generated ones say nothing of real activations.
    """
    settings = checker.settings
    feeds = input_sets(model, settings, checker.runtime)
    if not settings.inputs:
        return [], [*feeds, *input_sets(model, replace(settings, seed=settings.seed + 1), checker.runtime)]
    for source, feed in zip(settings.inputs, feeds, strict=True):
        for name, x in feed.items():
            if isinstance(x, np.ndarray) and x.dtype.kind == "f" and not _is_ordinary(x):
                where = source if isinstance(source, Path) else "the given inputs"
                raise UsageError(
                    f"{name!r} holds NaN or Inf in {where}; --quantize needs inputs like the real ones"
                )
    distinct = [*{_digest(feed): feed for feed in feeds}.values()]
    if len(distinct) < 2:
        raise UsageError(
            "too few inputs: --quantize calibrates on some sets and judges on the others, so repeat "
            "--inputs for two or "
            "more different files, better eight; without --inputs it quantizes weights only"
        )
    return distinct[::2], distinct[1::2]


def _is_ordinary(x: Array) -> bool:
    """A mask may hold -Inf, beside other numbers."""
    return bool((x < np.inf).all() and (not x.size or np.isfinite(x).any()))


def _digest(feed: Feed) -> bytes:
    hasher = hashlib.sha256()
    for name in sorted(feed):
        for x in feed[name] if isinstance(feed[name], list) else [np.asarray(feed[name])]:
            hasher.update(repr(x.tolist()).encode() if x.dtype.kind == "O" else x.tobytes())
    return hasher.digest()


def _raise_opset(job: Job, model: Model, bits: int, log: Log) -> None:
    target = job.request.target
    wanted = _OPSETS[8 if target else bits]
    if (
        model.opset < wanted
        and not job.request.opset
        and (opset := loadable_opset(model, wanted)[0]) > model.opset
    ):
        log.notes.append(f"The opset went from {model.opset} to {opset}, for its quantizing operators.")
        convert_opset(model, opset, log)


@dataclass(frozen=True, slots=True)
class _Found:
    outcome: Outcome
    #: How many times as fast as the original it ran, if it was timed.
    speed: float | None = None
    #: The speed of a result that computed in integers, if it was dropped for that.
    dropped: float | None = None


@dataclass(frozen=True, slots=True)
class _Work:
    job: Job
    original: Model
    quantizer: Quantizer

    def best(self) -> _Found:
        first = self._timed(self.quantizer.search())
        computes = any(f.kind in _COMPUTING for f in first.outcome.chosen.choice.values())
        # A chat model is quantized for one token at a time, which the given inputs need not show.
        if not computes or first.speed is None or first.speed >= _SLOWER or self.quantizer.decodes:
            return first
        second = self._timed(self.quantizer.search(without=_COMPUTING))
        return (
            replace(second, dropped=first.speed)
            if second.speed and second.speed > first.speed / _SLOWER
            else first
        )

    def _timed(self, outcome: Outcome) -> _Found:
        """A model that is too large to be held whole is not timed."""
        if not outcome.is_within or self.job.checker is None or is_huge(self.original):
            return _Found(outcome)
        self.job.progress("Timing the result")
        models = self.original, applied(self.quantizer.model, outcome.chosen.choice)
        runtime = self.job.request.target.runtime if self.job.request.target else "onnxruntime"
        return _Found(
            outcome, quick_speed(models, runtime, self.quantizer.held_out[0], self.job.checker.settings)
        )


def _refusal(outcome: Outcome, budget: Budget) -> Report:
    least = outcome.chosen.error
    reason = f"No quantization with any gain keeps to --max-error {budget.limit:g}."
    if outcome.chosen.choice and np.isfinite(least.bound):
        reason += (
            f" The least {budget.metric} error that can be had is {least.value:.2g}, which with its "
            "margin for other "
            f"inputs takes --max-error {least.bound * 1.05:.2g}."
        )
    return Report(status="mismatch", reason=reason, max_error=least.value, tolerance=budget.limit)


def _in_target(job: Job, quantizer: Quantizer, floats: Model, model: Model) -> TargetVerdict | None:
    """The budget must hold in the target too, whose integer kernels are its own."""
    target, earlier, budget = job.request.target, job.in_target, quantizer.budget
    if not (target and earlier and job.checker) or earlier.status != "verified":
        return earlier
    wanted = (
        job.checker.runtime.run_model(floats, quantizer.held_out) if target.runtime != "onnxruntime" else []
    )
    if not wanted:  # the check itself runs there
        return replace(earlier, max_error=None, input_sets=len(quantizer.held_out))
    try:
        with running(target, job.checker.settings) as there:
            there.load(model, job.external_data)
            error = budget.error(wanted, [there.run(feed) for feed in quantizer.held_out]).value
    except AbsentError:
        return earlier
    except RunError as refusal:
        return replace(
            earlier, status="mismatch", reason=f"{target} does not run the quantized model: {refusal}."
        )
    found = replace(earlier, max_error=error, input_sets=len(wanted))
    reason = f"In {target} the {budget.metric} error is {error:.3g}, above --max-error {budget.limit:g}."
    return (
        found if error <= budget.limit else replace(found, status="mismatch", reason=reason, is_silent=True)
    )


def _notes(quantizer: Quantizer, found: _Found) -> list[str]:
    notes = []
    if not quantizer.calibration:
        notes.append(
            "Only weights were quantized, and the error was measured on generated inputs; real ones may "
            "give another. --inputs allows faster forms too."
        )
    if quantizer.decodes:
        notes.append(
            "The model has a cache, so the forms are chosen for one token at a time. A long prompt may "
            "run slower."
        )
    elif found.speed and found.speed < _SLOWER:
        notes.append(f"The result is smaller, but ran only {found.speed:.2f} times as fast as the original.")
    if found.dropped:
        notes.append(
            f"With 8-bit arithmetic it ran {found.dropped:.2f} times as fast as the original, so the "
            "weights are small in the file only."
        )
    return notes


def _figures(quantizer: Quantizer, found: _Found, chosen: Point[Layer, Form]) -> dict[str, Any]:
    """What the report has under `quantization`."""
    whole = sum(value.const.nbytes for value in quantizer.model.constants() if value.const)

    def size(point: Point[Layer, Form]) -> int:
        return whole - sum(layer.nbytes - form.nbytes for layer, form in point.choice.items())

    kinds = Counter(
        chosen.choice[layer].kind if layer in chosen.choice else Kind.FLOAT for layer in quantizer.layers
    )
    points = sorted((p for p in found.outcome.points if np.isfinite(p.error.value)), key=size)
    return {
        "bits": quantizer.bits,
        "metric": quantizer.budget.metric,
        "budget": quantizer.budget.limit,
        "error": chosen.error.value,
        "bound": chosen.error.bound,
        "inputs": "given" if quantizer.calibration else "generated",
        "calibration_sets": len(quantizer.calibration),
        "held_out_sets": len(quantizer.held_out),
        "speed": found.speed,
        "layers": {kind.value: kinds[kind] for kind in Kind if kinds[kind]},
        "wider": _wider(quantizer, chosen),
        "trials": [{"weight_bytes": size(p), "error": p.error.value, "chosen": p is chosen} for p in points],
    }


def _wider(quantizer: Quantizer, chosen: Point[Layer, Form]) -> list[dict[str, str]]:
    """The layers with more bits than were asked for, the largest first."""
    found = []
    for layer in sorted(quantizer.layers, key=lambda layer: -layer.nbytes):
        kind = chosen.choice[layer].kind if layer in chosen.choice else Kind.FLOAT
        if kind.bits > quantizer.bits:
            damages = [c.damage for c in quantizer.changes_of(layer) if c.form.kind.bits <= quantizer.bits]
            found.append({"layer": layer.name, "form": kind.value, "why": _why(damages, quantizer)})
    return found


def _why(damages: Sequence[float], quantizer: Quantizer) -> str:
    if not damages:
        return "no narrower form fits it, or its effect on the measured outputs is not known"
    is_l2 = quantizer.budget.metric == "l2"
    alone = min(damages) ** (0.5 if is_l2 else 1)
    metric = "an l2" if is_l2 else "a kl"
    return f"in {quantizer.bits} bits it alone would give {metric} error of about {alone:.2g}"
