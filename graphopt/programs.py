"""An exported program's way through `rewrite` and `verify`, and its conversion to ONNX."""

from __future__ import annotations

import os
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.errors import CannotVerifyError, ModelError, UsageError
from graphopt.formats import files
from graphopt.formats.files import Source
from graphopt.formats.meaning import Meaning, record, recorded
from graphopt.formats.onnx import save as onnx_save
from graphopt.formats.onnx.load import load as load_onnx
from graphopt.formats.onnx.stored import Stored
from graphopt.formats.pt2.load import load
from graphopt.formats.pt2.save import save
from graphopt.graph.ir import Model
from graphopt.hints import hints
from graphopt.options import Options
from graphopt.overwriting import refuse_overwriting
from graphopt.pipeline import SKIPPED, Job, Progress, may_publish, rewrite_report, start
from graphopt.report import Report, RewriteReport
from graphopt.rewrites import interface
from graphopt.rewrites.aten.transform import repaired, transform
from graphopt.transform import Transformed, asked_meaning, liberties_taken

if TYPE_CHECKING:
    from graphopt.parity.verdict import Settings
    from graphopt.runtimes.runtime import Runtime

load_program = load
#: The options that mean something only to an ONNX model.
_ONNX_ONLY = ("dtype", "compute_at_float", "opset", "shape", "dim", "outputs", "external_data", "provider")


def rewrite_program(
    source: Source, destination: str, options: Options, progress: Progress, spared: frozenset[Path]
) -> RewriteReport:
    """A destination that ends in .onnx asks for a conversion."""
    refuse_overwriting(options, [source], (), destination)
    if Path(destination).suffix.lower() == ".onnx":
        return _convert(source, destination, options, progress, spared)
    for name in _ONNX_ONLY:
        if getattr(options, name) != getattr(Options(), name):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} applies to ONNX models; drop it, or convert with -o MODEL.onnx")
    with (
        start(options, progress) as plain,
        files.staging(os.devnull if options.dry_run else destination) as path,
    ):
        job = _ProgramJob(options, plain.selection, progress, plain.settings, plain.runtime)
        progress("Reading")
        original = load(source)
        result = job.transform(original)
        progress("Writing")
        save(result.model, path)
        checked = job.check(original, _reread(path)) if options.verify else SKIPPED
        rule, checked = job.blame(original, result.log, checked)
        checked = replace(checked, model=source.name, notes=(*checked.notes, *result.notes))
        sizes = source.size, path.stat().st_size
        report = rewrite_report(checked, result.log, _counts(original), _counts(result.model), sizes)
        if not may_publish(report, options):
            return replace(report, rule=rule)
        files.publish(path, destination)
        return replace(report, output=destination)


class _ProgramJob(Job):
    def transform(self, original: Model) -> Transformed:
        self.progress("Rewriting")
        meaning, kept = asked_meaning(self.options), original.clone()
        interface.keep(kept, self.options.keep)
        model, log, notes = transform(kept, meaning, self.selection)
        record(model, meaning | liberties_taken(self.selection, log))
        return Transformed(model, log, notes + hints(log, self.selection))

    def check(self, before: Model, after: Model) -> Report:
        assert self.settings is not None and self.runtime is not None
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            if after.source is before.source:  # torch can run only what has been written
                save(after, path := Path(folder, "trial.pt2"))
                after = _reread(path)
            return _check(before, after, self.options, self.settings, self.runtime, "unverified")


def _reread(path: Path) -> Model:
    return load(files.open_source(path))


def _counts(model: Model) -> dict[str, int]:
    return {name.removeprefix("aten.::"): count for name, count in model.operator_counts().items()}


def _check(
    a: Model,
    b: Model | None,
    options: Options,
    settings: Settings,
    runtime: Runtime,
    kernel_fault: str | None,
    stored: Stored | None = None,
) -> Report:
    """`kernel_fault` is the status if a native kernel disagrees; with None the kernels are not run."""
    from graphopt.checking import report_of, with_kernels
    from graphopt.parity.activations import check_activations, observed_values
    from graphopt.parity.pt2.check import check_program, compare_program
    from graphopt.parity.pt2.sketch import sketch

    outline = sketch(b or a) if kernel_fault else None
    observe = observed_values(outline) if outline else []
    if b is None:
        verdict = check_program(a, settings, runtime, options.trust, observe)
    else:
        verdict = compare_program(a, b, settings, runtime, options.trust, observe, stored)
    if verdict.status != "verified" or outline is None or kernel_fault is None:
        return report_of(verdict)
    settings.progress("Checking activations against native kernels")
    kernels = check_activations(outline, (), options.backend, runtime, verdict.observed)
    return with_kernels(report_of(verdict), kernels, kernel_fault)


def verify_programs(a: Source, b: Source | None, options: Options, progress: Progress) -> Report:
    """At least one of the two is a program, and that one is the reference."""
    from graphopt.checking import settings_for
    from graphopt.runtimes.runtime import Runtime

    if options.provider and (b is None or a.is_zip == b.is_zip):
        raise UsageError("--provider applies to ONNX models; drop it")
    settings = settings_for(options, progress)
    progress("Reading")
    program, other = (a, b) if a.is_zip or b is None else (b, a)
    first, second = load(program), (load if other.is_zip else load_onnx)(other) if other else None
    stored = Stored.of(other, second) if other and second and not other.is_zip else None
    refuse_overwriting(options, [a, b], second.weight_files if second else ())
    with Runtime(settings) as runtime:
        report = _check(first, second, options, settings, runtime, None if second else "mismatch", stored)
    notes = ["The exported program is the reference, and so is called the first model."] * (program is not a)
    return replace(report, model=a.name, notes=(*report.notes, *notes))


def _convert(
    source: Source, destination: str, options: Options, progress: Progress, spared: frozenset[Path]
) -> RewriteReport:
    from graphopt.checking import report_of, settings_for, with_kernels
    from graphopt.parity.activations import check_activations
    from graphopt.parity.pt2.check import compare_program
    from graphopt.runtimes.runtime import Runtime

    if options.outputs:
        raise UsageError("--outputs cannot cut a program while it is converted; convert it first")
    with (
        start(options, progress) as job,
        nullcontext(job.runtime) if job.runtime else Runtime(settings_for(options, progress)) as runtime,
        files.staging(os.devnull if options.dry_run else destination) as path,
        tempfile.TemporaryDirectory(prefix="graphopt-") as folder,
    ):
        progress("Reading")
        original = load(source)
        # In ONNX a relu has a better guard than the exporter makes of nan_to_num.
        promoted, log = repaired(original, Meaning(propagate_nan=options.propagate_nan), job.selection)
        progress("Converting with torch")
        exported = _exported(promoted, source, Path(folder), options.trust, runtime)
        record(exported, recorded(original))
        result = job.transform(exported)
        result.log.fired.update(log.fired)
        progress("Writing")
        weights = onnx_save.free_weights_name(Path(destination), spared | {source.path})
        saved = onnx_save.save(
            replace(result.model, weight_files=frozenset()), path, options.external_data, weights
        )
        checked = SKIPPED
        if options.verify:
            written, stored = load_onnx(saved.path), Stored(saved.path.absolute(), saved.path.parent)
            verdict = compare_program(original, written, runtime.settings, runtime, options.trust, (), stored)
            checked = report_of(verdict)
            if verdict.status == "verified":
                kernels = check_activations(written, verdict.feeds, options.backend, runtime)
                checked = with_kernels(checked, kernels, "unverified")
        checked = replace(checked, model=source.name, notes=(*checked.notes, *result.notes))
        counts = _counts(original), result.model.operator_counts()
        report = rewrite_report(checked, result.log, *counts, (source.size, saved.size))
        report = replace(report, _converted=True)
        if not may_publish(report, options):
            return report
        onnx_save.publish(saved, destination)
        return replace(report, output=destination)


def _exported(promoted: Model, source: Source, folder: Path, trust: bool, runtime: Runtime) -> Model:
    from graphopt.formats.pt2.screen import UntrustedError
    from graphopt.parity.pt2.runner import export_to_onnx
    from graphopt.rewrites.aten.exportable import make_exportable

    make_exportable(promoted)
    save(promoted, folder / "promoted.pt2")
    try:
        export_to_onnx(_reread(folder / "promoted.pt2"), folder / "exported.onnx", runtime, trust)
    except CannotVerifyError as error:
        advice = "; if you trust the file, pass --trust" * isinstance(error, UntrustedError)
        raise ModelError(f"cannot convert {source.name}: {error}{advice}") from None
    return load_onnx(folder / "exported.onnx")
