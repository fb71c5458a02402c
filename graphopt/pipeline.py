"""A model file's way through a rewrite: load, convert, transform, stage, check what was staged, publish."""

import os
from dataclasses import replace
from pathlib import Path

from graphopt.conversion import CONVERSIONS
from graphopt.errors import UsageError
from graphopt.formats import files
from graphopt.formats.format import SIGNATURES, Format, Saved, Stored, format_named, format_of
from graphopt.graph.ir import Model
from graphopt.job import Job, Original, Progress, start
from graphopt.options import Options
from graphopt.overwriting import refuse_overwriting
from graphopt.report import RewriteReport
from graphopt.rewrites.catalog import PROMOTE_TYPES, proved_firings
from graphopt.rewrites.editor import Log
from graphopt.rewrites.interface import apply_to_original
from graphopt.rewrites.passes.inlining import INLINE_FUNCTIONS

#: Functions stay functions if inlining them would make the file this much larger.
MAX_GROWTH = 1 << 20


def rewrite_source(
    source: files.Source,
    destination: str,
    options: Options,
    progress: Progress,
    spared: frozenset[Path] = frozenset(),
    weights_name: str = "",
) -> RewriteReport:
    """`spared` are the weight files of other models, which nothing may overwrite."""
    read, written = _formats(source, destination, options)
    streamed = files.is_stream(destination)
    with (
        start(options, progress, converts=read is not written) as job,
        files.staging(os.devnull if options.dry_run else destination) as path,
    ):
        progress("Reading")
        model = read.load(source, options.outputs)
        if options.range:
            from graphopt.parity.inputs.bounds import check_ranges

            check_ranges(options.range, model.graph.input_ports)
        stored = replace(Stored.of(source, model), is_cut=bool(options.outputs or options.io_dtype))
        before = _operator_counts(model)
        size = source.size + sum(weights.stat().st_size for weights in model.weight_files)
        if not (streamed or weights_name):
            weights_name = _weights_name(source, model, Path(destination), spared)
        refuse_overwriting(options, [source], model.weight_files, destination)
        apply_to_original(model, options.outputs, options.io_dtype)
        converted, early_log = model, Log()
        if read is not written:
            converted = CONVERSIONS[read.name, written.name](model, source.name, job, early_log)
        original = Original(model, stored, converted)

        def stage(job: Job) -> tuple[Job, Model, Log, Saved]:
            job, result, log = produce(job, original)
            progress("Writing")
            return (
                job,
                result,
                log,
                written.save(result, path, not streamed and options.external_data, weights_name),
            )

        job, result, log, saved = stage(job)
        if saved.size > size + MAX_GROWTH and _inlined_by_choice(job, log):
            job, result, log, saved = stage(job.without(INLINE_FUNCTIONS.name))
            log.notes.append("Functions were not inlined, since the file would grow by over 1 MiB.")
        rule, checked = job.blame(original, log, job.check_file(original, saved.path))
        checked = job.with_target(checked)
        log.extend(early_log)
        after = _operator_counts(result)
        report = RewriteReport(
            **vars(replace(checked, model=source.name, notes=(*checked.notes, *log.notes))),
            rule=rule,
            nodes_before=sum(before.values()),
            nodes_after=sum(after.values()),
            bytes_before=size,
            bytes_after=saved.size,
            rules=dict(log.fired.most_common()),
            proved_firings=proved_firings(log.fired, job.request.selection),
            operators_before=before,
            operators_after=after,
            quantization=job.judged.figures if job.judged else None,
            _saved=dict(log.saved),
            _converted=read is not written,
        )
        if options.dry_run or not is_accepted(report, options):
            return report
        written.publish(saved, destination)
        return replace(report, output=destination)


def is_accepted(report: RewriteReport, options: Options) -> bool:
    return report.status == "verified" or (report.status == "unverified" and not options.require_verify)


def produce(job: Job, original: Original) -> tuple[Job, Model, Log]:
    """The code for targets and for quantizing is imported only for a rewrite that needs it."""
    job = job.checked_before_converting(original)
    if job.request.target is None:
        result, log = job.transform(original)
    else:
        from graphopt.targeting import fitted

        job, result, log = fitted(job, original)
    if job.quantize:
        from graphopt.quantizing import quantized

        job, result = quantized(job, original, result, log)
    return job, result, log


def _formats(source: files.Source, destination: str, options: Options) -> tuple[Format, Format]:
    """The formats to read and to write. A destination with another format's suffix asks for a conversion."""
    read, suffix = format_of(source), Path(destination).suffix.lower().removeprefix(".")
    written = format_named(suffix) if suffix in SIGNATURES else read
    if read is not written and (read.name, written.name) not in CONVERSIONS:
        raise UsageError(f"an {read.name.upper()} model cannot be written as .{written.name}")
    if read is not written and options.outputs:
        raise UsageError("--outputs cannot cut a program while it is converted; convert it first")
    if read is not written and options.io_dtype:
        raise UsageError("--io-dtype cannot change a program while it is converted; convert it first")
    for name in written.unfit_options:
        if getattr(options, name) != getattr(Options(), name):
            flag = f"--{name.replace('_', '-')}"
            raise UsageError(f"{flag} applies to ONNX models; drop it, or convert with -o MODEL.onnx")
    if options.external_data and files.is_stream(destination):
        raise UsageError("a model that goes to a pipe has its weights embedded; drop --external-data")
    return read, written


def _weights_name(source: files.Source, model: Model, destination: Path, spared: frozenset[Path]) -> str:
    """The original's weight files may be replaced only together with the original, and not a link to it."""
    if destination.parent.resolve() / destination.name == source.path:
        return files.free_weights_name(destination, spared)
    if destination.resolve() in model.weight_files:
        raise UsageError(f"{destination} holds the model's weights; choose another output")
    return files.free_weights_name(destination, spared | model.weight_files | {source.path})


def _inlined_by_choice(job: Job, log: Log) -> bool:
    is_needed = job.request.needs_inlining or log.fired[PROMOTE_TYPES.name]
    return bool(log.fired[INLINE_FUNCTIONS.name]) and not is_needed


def _operator_counts(model: Model) -> dict[str, int]:
    return dict(sorted((op.removeprefix("aten.::"), count) for op, count in model.operator_counts().items()))
