"""`rewrite` and `verify` for any kind of file. The command line and the Python API both call these."""

import os
from dataclasses import replace
from pathlib import Path

from graphopt.errors import UsageError
from graphopt.formats.files import STANDARD_STREAM, open_source
from graphopt.formats.onnx.load import load
from graphopt.formats.onnx.stored import Stored
from graphopt.options import Options, PathLike
from graphopt.overwriting import refuse_overwriting
from graphopt.pipeline import Progress, rewrite_onnx
from graphopt.report import Report, RewriteReport, SelfTestReport
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule

_SUFFIXES = (".onnx", ".pt2", ".json", ".onnxjson", ".onnxtxt", ".onnxtext", ".textproto", ".txtpb", ".pbtxt")


def default_output(model: str, is_program: bool) -> str:
    if model == STANDARD_STREAM:
        return STANDARD_STREAM
    path = Path(model)
    stem = path.stem if path.suffix.lower() in _SUFFIXES else path.name
    return str(path.with_name(f"{stem}.opt.{'pt2' if is_program else 'onnx'}"))


def rewrite_file(
    model: PathLike,
    output: PathLike | None,
    options: Options,
    progress: Progress,
    spared: frozenset[Path] = frozenset(),
) -> RewriteReport:
    """`spared` are the weight files of other models, which nothing may overwrite."""
    source = open_source(model)
    destination = default_output(os.fspath(model), source.is_zip) if output is None else os.fspath(output)
    if Path(destination).resolve() in spared:
        raise UsageError(f"{destination} holds another model's weights; choose another output")
    if source.is_zip:
        from graphopt.programs import rewrite_program

        return rewrite_program(source, destination, options, progress, spared)
    return rewrite_onnx(source, destination, options, progress, spared)


def verify_files(a: PathLike, b: PathLike | None, options: Options, progress: Progress) -> Report:
    from graphopt import checking
    from graphopt.kernels.report import require_backend
    from graphopt.parity.check import compare_models
    from graphopt.runtimes.runtime import Runtime

    if b is not None and os.fspath(a) == os.fspath(b) == STANDARD_STREAM:
        raise UsageError("only one of the two models can come from standard input")
    if options.rules:
        raise UsageError("--rules goes with a bare `graphopt verify`, which tests the rules")
    first, second = open_source(a), None if b is None else open_source(b)
    require_backend(options.backend)
    if first.is_zip or (second and second.is_zip):
        from graphopt.programs import verify_programs

        return verify_programs(first, second, options, progress)
    settings = checking.settings_for(options, progress)
    with Runtime(settings) as runtime:
        progress("Reading")
        sources = [source for source in (first, second) if source]
        models = [*map(load, sources)]
        refuse_overwriting(options, sources, [path for model in models for path in model.weight_files])
        if second is None:
            report = checking.check_alone(models[0], settings, runtime, options.backend, first)
        else:
            stored = Stored.of(first, models[0]), Stored.of(second, models[1])
            verdict = compare_models(models[0], models[1], settings, runtime, stored=stored)
            report = checking.report_of(verdict)
    return replace(report, model=first.name)


def self_test(options: Options, progress: Progress) -> SelfTestReport:
    """Test every native kernel, and the user's rules or else the built-in ones."""
    from graphopt.kernels.report import require_backend
    from graphopt.kernels.selftest import check_kernels
    from graphopt.proofs.workers import check_rules

    rules = [rule for rule in catalog.everything(options.rules) if isinstance(rule, Rule)]
    if options.rules and not (rules := [*filter(catalog.is_users, rules)]):
        raise UsageError(f"there is no rule in {', '.join(map(str, options.rules))}")
    refuse_overwriting(options)
    require_backend(options.backend)
    failures, untested = check_rules(rules, options.seed, progress)
    progress("Testing the native kernels")
    kernels = check_kernels(options.backend)
    faults = [f"{len(failures)} of {len(rules)} rules fail their test."] if failures else []
    faults += (
        [f"{len(kernels.failures)} native kernels disagree with their reference."] if kernels.failures else []
    )
    gaps = [f"{len(untested)} of {len(rules)} rules cannot be tested with this onnxruntime."] * bool(untested)
    return SelfTestReport(
        status="mismatch" if faults else "unverified" if untested else "verified",
        reason=" ".join(faults + gaps),
        notes=tuple(f"The rule {name} is not tested here: {why}." for name, why in untested.items()),
        kernels=kernels,
        rules_checked=len(rules) - len(untested),
        failures=failures,
        untested=untested,
    )
