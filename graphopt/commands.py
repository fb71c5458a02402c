"""`rewrite` and `verify` for any kind of file. The command line and the Python API both call these."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.errors import GraphoptError, UsageError
from graphopt.formats.files import STANDARD_STREAM, Source, open_source
from graphopt.formats.format import Stored, format_of, load
from graphopt.graph.ir import Model
from graphopt.job import Progress, start
from graphopt.options import ONLY_ONNX_TARGETS, Options, PathLike
from graphopt.overwriting import refuse_overwriting
from graphopt.pipeline import rewrite_source
from graphopt.report import Report, RewriteReport
from graphopt.rewrites.catalog import everything
from graphopt.transform import transform

if TYPE_CHECKING:
    from graphopt.checking import Checker

_SUFFIXES = (".onnx", ".pt2", ".json", ".onnxjson", ".onnxtxt", ".onnxtext", ".textproto", ".txtpb", ".pbtxt")


def default_output(model: str, suffix: str) -> str:
    if model == STANDARD_STREAM:
        return STANDARD_STREAM
    path = Path(model)
    stem = path.stem if path.suffix.lower() in (f".{suffix}", *_SUFFIXES) else path.name
    return str(path.with_name(f"{stem}.opt.{suffix}"))


def rewrite_file(
    model: PathLike,
    output: PathLike | None,
    options: Options,
    progress: Progress,
    spared: frozenset[Path] = frozenset(),
) -> RewriteReport:
    """`spared` are the weight files of other models, which nothing may overwrite."""
    source = open_source(model)
    destination = (
        default_output(os.fspath(model), format_of(source).name) if output is None else os.fspath(output)
    )
    if Path(destination).resolve() in spared:
        raise UsageError(f"{destination} holds another model's weights; choose another output")
    return rewrite_source(source, destination, options, progress, spared)


def verify_files(a: PathLike, b: PathLike | None, options: Options, progress: Progress) -> Report:
    from graphopt.checking import open_checker
    from graphopt.runtimes.targets.table import target_named

    if b is not None and os.fspath(a) == os.fspath(b) == STANDARD_STREAM:
        raise UsageError("only one of the two models can come from standard input")
    for flag, is_given in (
        ("--rules", options.rules),
        ("--prove", options.prove),
        ("--save-counterexamples", options.save_counterexamples is not None),
    ):
        if is_given:
            raise UsageError(f"{flag} goes with a bare `graphopt verify`, which tests the rules")
    if b is None and options.max_error is not None:
        raise UsageError("--max-error compares two models; give both")
    sources = [open_source(location) for location in (a, b) if location is not None]
    if options.provider and all("provider" in format_of(source).unfit_options for source in sources):
        raise UsageError("--provider applies to ONNX models; drop it")
    target = None if options.target is None else target_named(options.target)
    if target and "target" in format_of(sources[-1]).unfit_options:
        raise UsageError(ONLY_ONNX_TARGETS)
    with open_checker(options, progress) as checker:
        progress("Reading")
        models = [*map(load, sources)]
        refuse_overwriting(options, sources, [path for model in models for path in model.weight_files])
        if b is None:
            report = checker.alone(
                models[0],
                sources[0],
                lambda: _rewrite_mends(sources[0], checker, progress),
                lambda: _stabilized(models[0], options, progress),
            )
        else:
            first, second = map(Stored.of, sources, models)
            report = checker.pair(models[0], models[1], (first, second))
        if target and (b is None or report.status != "mismatch"):
            from graphopt.targeting import verify_in_target

            report = verify_in_target(checker, report, models[-1], target)
    return replace(report, model=sources[0].name)


def _stabilized(model: Model, options: Options, progress: Progress) -> dict[str, set[str]]:
    """The rules of `--stabilize` that fire on a model, each with the names of the nodes that it matches."""
    progress("Trying whether `graphopt rewrite --stabilize` applies")
    with start(Options(verify=False, stabilize=True, range=options.range), progress) as job:
        try:
            log = transform(model.clone(), job.request)
        except GraphoptError:
            return {}
    names = {rewrite.name for rewrite in everything() if rewrite.topic == "stabilize"}
    found: dict[str, set[str]] = {name: set() for name in log.fired if name in names}
    for name, nodes in log.places:
        found.get(name, set()).update(nodes)
    return found


def _rewrite_mends(source: Source, checker: "Checker", progress: Progress) -> bool:
    """Whether a plain `rewrite` gives a file without faults. One fault can hide another, so this tries it."""
    progress("Trying whether `graphopt rewrite` mends it")
    try:
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            path = Path(folder, "mended")
            rewrite_source(source, str(path), Options(verify=False), lambda step: None)
            return checker.is_valid(load(mended := open_source(path)), mended)
    except (GraphoptError, OSError):
        return False
