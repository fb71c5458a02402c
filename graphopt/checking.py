"""Run the checks, and turn their verdicts into reports."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from graphopt.formats.files import Source
from graphopt.formats.format import Stored
from graphopt.formats.meaning import recorded_ranges
from graphopt.graph.ir import Model
from graphopt.kernels.report import KernelReport, require_backend
from graphopt.options import Options
from graphopt.parity.activations import check_activations, observed_values
from graphopt.parity.border import lost_at_border
from graphopt.parity.budget import Budget
from graphopt.parity.check import compare_models
from graphopt.parity.formats import checks_for
from graphopt.parity.inputs.bounds import check_ranges, flags_text, phrase
from graphopt.parity.soundness import check_model
from graphopt.parity.verdict import Settings, Verdict
from graphopt.report import Report
from graphopt.runtimes.executor import executor_type
from graphopt.runtimes.runtime import Runtime

if TYPE_CHECKING:
    from graphopt.parity.in_target import TargetVerdict
    from graphopt.runtimes.targets.table import Target

_SEVERITY = ("verified", "unverified", "mismatch")


@dataclass(frozen=True, slots=True)
class Checker:
    settings: Settings
    runtime: Runtime
    #: Where the native kernels run.
    backend: str = "auto"
    #: Whether the original was given casts to float16 at its outputs.
    half_outputs: bool = False

    def quiet(self) -> Checker:
        """For a trial, which leaves no inputs or trace behind."""
        return replace(self, settings=replace(self.settings, save_inputs=None, trace=False))

    def rewrite(self, before: Model, after: Model, stored: tuple[Stored, Stored]) -> Report:
        """Compare a result with its original, and its activations with the native kernels."""
        observe = () if self.settings.inputs else observed_values(after)  # the user's may be of any size
        verdict = compare_models(before, after, self.settings, self.runtime, observe, stored)
        if self.half_outputs and verdict.status != "mismatch":
            verdict = lost_at_border(before, verdict, self.settings, self.runtime) or verdict
        return self._with_ranges(self._with_activations(verdict, after, "unverified"), {})

    def pair(self, a: Model, b: Model, stored: tuple[Stored, Stored]) -> Report:
        """A model that takes its inputs by position goes first, since the other was exported from it."""
        if executor_type(b).positional and not executor_type(a).positional:
            report = self.pair(b, a, stored[::-1])
            note = "The exported program is the reference, and so is called the first model."
            return replace(report, notes=(*report.notes, note))
        check_ranges(self.settings.ranges, a.graph.input_ports)
        report = _report(compare_models(a, b, self.settings, self.runtime, stored=stored))
        return self._with_ranges(report, {self.settings.first: a, self.settings.second: b})

    def alone(
        self,
        model: Model,
        source: Source | None,
        rewrite_mends: Callable[[], bool],
        stabilized: Callable[[], Mapping[str, Collection[str]]] = dict,
    ) -> Report:
        """`source` is the model's file. `check_model` says when it calls the two functions."""
        check_ranges(self.settings.ranges, model.graph.input_ports)
        verdict = check_model(model, self.settings, self.runtime, source, rewrite_mends, stabilized)
        return self._with_ranges(self._with_activations(verdict, model, "mismatch"), {"model": model})

    def with_target(self, report: Report, target: Target, verdict: TargetVerdict | None) -> Report:
        """The worse of the two findings decides, and the other becomes a note."""
        found = {
            "name": target.name,
            "table": target.limits.release,
            "ran": bool(verdict and verdict.has_run),
        }
        if verdict is None:
            return replace(report, target=found)
        more = {
            "release": verdict.release,
            "input_sets": verdict.input_sets or None,
            "max_error": verdict.max_error,
        }
        found |= {"status": verdict.status} | {
            name: value for name, value in more.items() if value is not None
        }
        report = replace(report, target=found, notes=(*report.notes, *verdict.notes))
        if verdict.status == "verified":
            return report
        if _SEVERITY.index(verdict.status) <= _SEVERITY.index(report.status):
            return replace(report, notes=(*report.notes, verdict.reason))
        earlier = report.reason if report.status != "verified" else "The check in onnxruntime passed."
        node = verdict.node.name if verdict.node else None
        return replace(
            report, status=verdict.status, reason=verdict.reason, node=node, notes=(earlier, *report.notes)
        )

    def _with_ranges(self, report: Report, models: Mapping[str, Model]) -> Report:
        """State the user's ranges. A file's own are only named, since they could hide any difference."""
        given, notes = self.settings.ranges, [*report.notes]
        for which, model in models.items():
            written = recorded_ranges(model)
            if not all(
                n in given and lo <= given[n][0] <= given[n][1] <= hi for n, (lo, hi) in written.items()
            ):
                notes.append(
                    f"The {which} was written for {flags_text(written)}, and may lack guards that other "
                    "inputs need. The check takes no range from a file; give that option to check within it."
                )
        stated = (*(phrase(name, span) for name, span in given.items()), *report.assumed)
        return replace(report, assumed=tuple(dict.fromkeys(stated)), notes=tuple(notes))

    def is_valid(self, model: Model, source: Source) -> bool:
        self.runtime.unload()
        silent = replace(self.settings, progress=lambda step: None)
        return not checks_for(model).examine(model, silent, self.runtime, source).fault

    def export_to_onnx(self, program: Model, path: Path) -> None:
        """Raises `CannotVerifyError`."""
        from graphopt.runtimes.torch_executor import TorchExecutor

        TorchExecutor(program, self.runtime).export_to_onnx(path)

    def _with_activations(self, verdict: Verdict, model: Model, failing_status: str) -> Report:
        if verdict.status != "verified" or self.settings.budget:
            return _report(verdict)
        self.settings.progress("Checking activations against native kernels")
        kernels = check_activations(model, verdict.feeds, self.backend, self.runtime, verdict.observed)
        return _with_kernels(_report(verdict), kernels, failing_status)


@contextmanager
def open_checker(
    options: Options,
    progress: Callable[[str], None],
    names: tuple[str, str] = ("first model", "second model"),
    converts: bool | None = None,
    is_urgent: bool = True,
) -> Iterator[Checker]:
    """`names` are what messages call the two models. The runtime starts at once only if it `is_urgent`."""
    if options.verify:
        require_backend(options.backend)
    settings = Settings(
        inputs=tuple(given if isinstance(given, Mapping) else Path(given) for given in options.inputs),
        ranges=options.range,
        rtol=options.rtol,
        atol=options.atol,
        budget=None if options.quantize else budget_of(options),
        seed=options.seed,
        provider=options.provider,
        custom_ops=tuple(map(Path, options.custom_ops)),
        trust=options.trust,
        save_inputs=None if options.save_inputs is None else Path(options.save_inputs),
        trace=options.html is not None,
        converts=converts,
        stabilizes=options.stabilize,
        progress=progress,
        first=names[0],
        second=names[1],
    )
    with ExitStack() as stack:
        runtime = (stack.enter_context if is_urgent else stack.push)(Runtime(settings))
        yield Checker(settings, runtime, options.backend, options.io_dtype == "float16")


def budget_of(options: Options) -> Budget | None:
    return None if options.max_error is None else Budget(options.max_error, options.metric or "l2")


def _report(verdict: Verdict) -> Report:
    report = Report(
        status=verdict.status,
        reason=verdict.reason,
        node=verdict.node,
        max_error=verdict.max_error,
        tolerance=verdict.tolerance,
        region_error=verdict.region_error,
        input_sets=verdict.input_sets,
        notes=verdict.notes,
        _trace=verdict.trace,
    )
    if finite := verdict.finite:
        return replace(
            report,
            finite=finite.answer,
            in_doubt=finite.in_doubt,
            doubt=finite.why or None,
            assumed=finite.assumed,
        )
    if (found := verdict.coverage) is None:
        return report
    regions = {"identical": found.identical, "tested": found.tested, "unchecked": len(found.unchecked)}
    return replace(report, regions=regions, unchecked=found.unchecked, assumed=found.assumed)


def _with_kernels(report: Report, kernels: KernelReport, failing_status: str) -> Report:
    """A kernel that disagrees is a finding for `verify`, and no fault of the model for `rewrite`."""
    if kernels.failures:
        reason = f"A native {kernels.backend} kernel disagrees: {kernels.failures[0]}"
        report = replace(report, status=failing_status, reason=reason, node=kernels.node)
    return replace(report, kernels=kernels)
