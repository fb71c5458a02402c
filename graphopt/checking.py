"""Run the checks on ONNX models, and turn their verdicts into reports."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from graphopt.errors import GraphoptError
from graphopt.formats.files import Source, open_source
from graphopt.formats.onnx.load import load
from graphopt.formats.onnx.stored import Stored
from graphopt.graph.ir import Model
from graphopt.kernels.report import KernelReport
from graphopt.options import Options
from graphopt.parity.activations import check_activations, observed_values
from graphopt.parity.check import compare_models
from graphopt.parity.soundness import check_model, examine
from graphopt.parity.verdict import Settings, Verdict
from graphopt.pipeline import rewrite_onnx
from graphopt.report import Report
from graphopt.runtimes.runtime import Runtime


def settings_for(options: Options, progress: Callable[[str], None]) -> Settings:
    return Settings(
        inputs=tuple(given if isinstance(given, Mapping) else Path(given) for given in options.inputs),
        rtol=options.rtol,
        atol=options.atol,
        seed=options.seed,
        provider=options.provider,
        custom_ops=tuple(map(Path, options.custom_ops)),
        save_inputs=None if options.save_inputs is None else Path(options.save_inputs),
        trace=options.html is not None,
        progress=progress,
    )


def report_of(verdict: Verdict, model: str | None = None) -> Report:
    return Report(
        status=verdict.status,
        reason=verdict.reason,
        model=model,
        node=verdict.node,
        max_error=verdict.max_error,
        tolerance=verdict.tolerance,
        region_error=verdict.region_error,
        input_sets=verdict.input_sets,
        notes=verdict.notes,
        _trace=verdict.trace,
    )


def with_kernels(report: Report, kernels: KernelReport, failing_status: str) -> Report:
    """A kernel that disagrees is a finding for `verify`, and no fault of the model for `rewrite`."""
    if kernels.failures and report.status == "verified":
        reason = f"A native {kernels.backend} kernel disagrees: {kernels.failures[0]}"
        report = replace(report, status=failing_status, reason=reason, node=kernels.node)
    return replace(report, kernels=kernels)


def check_rewrite(
    before: Model,
    after: Model,
    stored: tuple[Stored, Stored],
    settings: Settings,
    runtime: Runtime,
    backend: str,
) -> Report:
    observe = () if settings.inputs else observed_values(after)  # the user's inputs may be of any size
    verdict = compare_models(before, after, settings, runtime, observe, stored)
    return _with_activations(verdict, after, settings, runtime, backend, "unverified")


def check_alone(
    model: Model, settings: Settings, runtime: Runtime, backend: str, source: Source | None = None
) -> Report:
    """`source` is the file that the model was read from."""
    verdict = check_model(
        model, settings, runtime, source, lambda: bool(source and _rewrite_mends(source, settings, runtime))
    )
    return _with_activations(verdict, model, settings, runtime, backend, "mismatch")


def _rewrite_mends(source: Source, settings: Settings, runtime: Runtime) -> bool:
    """Whether a plain `rewrite` gives a file without faults. One fault can hide another, so this tries it."""
    settings.progress("Trying whether `graphopt rewrite` mends it")
    quiet = replace(settings, progress=lambda step: None)
    try:
        runtime.unload()
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            path = Path(folder, "mended.onnx")
            rewrite_onnx(source, str(path), Options(verify=False), quiet.progress)
            mended = open_source(path)
            return not examine(load(mended), quiet, runtime, mended).fault
    except (GraphoptError, OSError):
        return False


def _with_activations(
    verdict: Verdict, model: Model, settings: Settings, runtime: Runtime, backend: str, failing_status: str
) -> Report:
    if verdict.status != "verified":
        return report_of(verdict)
    settings.progress("Checking activations against native kernels")
    return with_kernels(
        report_of(verdict),
        check_activations(model, verdict.feeds, backend, runtime, verdict.observed),
        failing_status,
    )
