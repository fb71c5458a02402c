"""One ONNX model's way through a rewrite: load, transform, stage, check what was staged, publish."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.errors import UsageError
from graphopt.formats import files
from graphopt.formats.onnx import save
from graphopt.formats.onnx.load import load
from graphopt.formats.onnx.stored import Stored
from graphopt.graph.ir import Model
from graphopt.options import Options
from graphopt.overwriting import refuse_overwriting
from graphopt.report import Report, RewriteReport
from graphopt.rewrites import catalog
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Log
from graphopt.rewrites.interface import cut_to_outputs
from graphopt.rewrites.passes.inlining import INLINE_FUNCTIONS
from graphopt.transform import Transformed, needs_inlining, transform

if TYPE_CHECKING:
    from graphopt.parity.verdict import Settings
    from graphopt.runtimes.runtime import Runtime

Progress = Callable[[str], None]
SKIPPED = Report(status="unverified", reason="The check was skipped.")
MAX_GROWTH = 1 << 20
# Finding the rule at fault takes one more rewrite and check for each suspect.
_MAX_SUSPECTS = 4


@dataclass(frozen=True, slots=True)
class Job:
    """What every step of a rewrite needs."""

    options: Options
    selection: Selection
    progress: Progress
    #: These two are None when nothing has to run.
    settings: Settings | None = None
    runtime: Runtime | None = None
    #: The original as the user has it.
    stored: Stored | None = None

    def without(self, name: str) -> Job:
        chosen = tuple(rewrite for rewrite in self.selection.chosen if rewrite.name != name)
        return replace(self, selection=replace(self.selection, chosen=chosen))

    def transform(self, original: Model) -> Transformed:
        """The original is left as it is, if anything is still to be done with it."""
        self.progress("Rewriting")
        model = original.clone() if self.options.verify or original.functions else original
        if not (self.options.dtype or self.options.compute_at_float):
            return transform(model, self.options, self.selection)
        from graphopt.precision.steps import change_precision

        return transform(model, self.options, self.selection, lambda m, log: change_precision(m, log, self))

    def check(self, before: Model, after: Model) -> Report:
        """Write `after` to a temporary file, and check that."""
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            saved = save.save(after, Path(folder, "trial.onnx"), self.options.external_data)
            return self.check_file(before, saved.path)

    def check_file(self, before: Model, path: Path) -> Report:
        """What is checked is the file, so that a fault in writing it is caught too."""
        if not self.options.verify or self.settings is None or self.runtime is None or self.stored is None:
            return SKIPPED
        from graphopt.checking import check_rewrite

        after = load(source := files.open_source(path))
        stored = self.stored, Stored.of(source, after)
        return check_rewrite(before, after, stored, self.settings, self.runtime, self.options.backend)

    def blame(self, original: Model, log: Log, report: Report) -> tuple[str | None, Report]:
        """The rule that causes a mismatch, confirmed by rewriting without it. A conversion is no rule."""
        if report.status != "mismatch" or self.settings is None or self.options.dtype:
            return None, report
        own = {r.name for r in self.selection.chosen if catalog.is_users(r)}
        here = [name for name, nodes in log.places if report.node in nodes]
        suspects = [
            *dict.fromkeys([*reversed(here), *(name for name in log.fired if name in own), *log.fired])
        ]
        quiet = replace(self, settings=replace(self.settings, save_inputs=None, trace=False))
        for name in [s for s in suspects if any(r.name == s for r in self.selection.chosen)][:_MAX_SUSPECTS]:
            self.progress(f"Trying without {name}")
            trial = quiet.without(name)
            if trial.check(original, trial.transform(original).model).status != "mismatch":
                return name, replace(
                    report,
                    reason=f"{report.reason} {_accusation(name, log, report)}; --ignore {name} avoids it.",
                )
        if here:  # more than one rule is wrong, or the one that is cannot be turned off
            return here[-1], replace(
                report,
                reason=f"{report.reason} {_accusation(here[-1], log, report)}; try --ignore {here[-1]}.",
            )
        return None, report


def _accusation(name: str, log: Log, report: Report) -> str:
    places = [nodes for rule, nodes in log.places if rule == name and nodes]
    nodes = next((nodes for nodes in places if report.node in nodes), places[0] if places else ())
    return f"The rule {name} fired" + (f" at {nodes[0]!r}" if nodes else "")


@contextmanager
def start(options: Options, progress: Progress) -> Iterator[Job]:
    """onnxruntime starts first, in a process of its own, so that it is ready when the rewrite is."""
    if not (options.verify or options.dtype or options.compute_at_float):
        yield Job(options, catalog.select(options.select, options.ignore, options.rules), progress)
        return
    from graphopt.checking import settings_for
    from graphopt.kernels.report import require_backend
    from graphopt.runtimes.runtime import Runtime

    if options.verify:
        require_backend(options.backend)
    settings = replace(settings_for(options, progress), first="original", second="result")
    with Runtime(settings) as runtime:
        yield Job(
            options,
            catalog.select(options.select, options.ignore, options.rules),
            progress,
            settings,
            runtime,
        )


def may_publish(report: Report, options: Options) -> bool:
    allowed = ("verified",) if options.require_verify else ("verified", "unverified")
    return report.status in allowed and not options.dry_run


def rewrite_report(
    checked: Report, log: Log, before: Mapping[str, int], after: Mapping[str, int], sizes: tuple[int, int]
) -> RewriteReport:
    """`before` and `after` count operators, and `sizes` are the two models' bytes."""
    return RewriteReport(
        **vars(checked),
        nodes_before=sum(before.values()),
        nodes_after=sum(after.values()),
        bytes_before=sizes[0],
        bytes_after=sizes[1],
        rules=dict(log.fired.most_common()),
        operators_before=dict(sorted(before.items())),
        operators_after=dict(sorted(after.items())),
        _saved=dict(log.saved),
    )


def rewrite_onnx(
    source: files.Source,
    destination: str,
    options: Options,
    progress: Progress,
    spared: frozenset[Path] = frozenset(),
) -> RewriteReport:
    streamed = files.is_stream(destination)
    if streamed and options.external_data:
        raise UsageError("a model that goes to a pipe has its weights embedded; drop --external-data")
    if Path(destination).suffix.lower() == ".pt2":
        raise UsageError("an ONNX model cannot be written as .pt2")
    with (
        start(options, progress) as job,
        files.staging(os.devnull if options.dry_run else destination) as path,
    ):
        progress("Reading")
        original = load(source, options.outputs)
        job = replace(job, stored=replace(Stored.of(source, original), is_cut=bool(options.outputs)))
        before = original.operator_counts()
        size = source.size + sum(weights.stat().st_size for weights in original.weight_files)
        in_place = not streamed and _same_file(Path(destination), source.path)
        if not streamed and not in_place and Path(destination).resolve() in original.weight_files:
            raise UsageError(f"{destination} holds the model's weights; choose another output")
        taken = spared if in_place else spared | original.weight_files
        weights_name = "" if streamed else save.free_weights_name(Path(destination), taken)
        refuse_overwriting(options, [source], original.weight_files, destination)
        if options.outputs:
            cut_to_outputs(original, options.outputs)

        def stage(job: Job) -> tuple[Transformed, save.Saved]:
            result = job.transform(original)
            progress("Writing")
            return result, save.save(
                result.model, path, False if streamed else options.external_data, weights_name
            )

        result, saved = stage(job)
        fired = result.log.fired
        dispensable = fired[INLINE_FUNCTIONS.name] and not fired[catalog.PROMOTE_TYPES.name]
        if saved.size > size + MAX_GROWTH and dispensable and not needs_inlining(options):
            result, saved = stage(job := job.without(INLINE_FUNCTIONS.name))
        checked = job.check_file(original, saved.path)
        rule, checked = job.blame(original, result.log, checked)
        checked = replace(checked, model=source.name, notes=(*checked.notes, *result.notes))
        report = rewrite_report(
            checked, result.log, before, result.model.operator_counts(), (size, saved.size)
        )
        if not may_publish(report, options):
            return replace(report, rule=rule)
        save.publish(saved, destination)
        return replace(report, output=destination)


def _same_file(destination: Path, model: Path) -> bool:
    """Whether writing replaces the model itself, and not only a link to it."""
    return destination.parent.resolve() / destination.name == model
