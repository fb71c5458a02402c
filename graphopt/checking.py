"""Run the checks, and turn their verdicts into reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from graphopt.formats.files import Source
from graphopt.formats.format import Stored
from graphopt.graph.ir import Model
from graphopt.kernels.report import KernelReport, require_backend
from graphopt.options import Options
from graphopt.parity.activations import check_activations, observed_values
from graphopt.parity.check import compare_models
from graphopt.parity.soundness import check_model, examine
from graphopt.parity.verdict import Settings, Verdict
from graphopt.report import Report
from graphopt.runtimes.runtime import Runtime


@dataclass(frozen=True, slots=True)
class Checker:
    settings: Settings
    runtime: Runtime
    #: Where the native kernels run.
    backend: str = "auto"
    #: Whether a model may run that could call any code.
    trust: bool = False

    def quiet(self) -> Checker:
        """For a trial, which leaves no inputs or trace behind."""
        return replace(self, settings=replace(self.settings, save_inputs=None, trace=False))

    def rewrite(self, before: Model, after: Model, stored: tuple[Stored, Stored]) -> Report:
        """Compare a result with its original, and its activations with the native kernels."""
        if after.format == "pt2":
            return self._programs(before, after, "unverified")
        if before.format == "pt2":
            from graphopt.parity.pt2.check import compare_program

            verdict = compare_program(before, after, self.settings, self.runtime, self.trust, (), stored[1])
            return self._with_activations(replace(verdict, observed={}), after, "unverified")
        observe = () if self.settings.inputs else observed_values(after)  # the user's may be of any size
        verdict = compare_models(before, after, self.settings, self.runtime, observe, stored)
        return self._with_activations(verdict, after, "unverified")

    def pair(self, a: Model, b: Model, stored: tuple[Stored, Stored]) -> Report:
        if a.format == "pt2":
            return self._programs(a, b, None, None if b.format == "pt2" else stored[1])
        if b.format == "pt2":
            report = self._programs(b, a, None, stored[0])
            note = "The exported program is the reference, and so is called the first model."
            return replace(report, notes=(*report.notes, note))
        return _report(compare_models(a, b, self.settings, self.runtime, stored=stored))

    def alone(self, model: Model, source: Source | None, rewrite_mends: Callable[[], bool]) -> Report:
        """`source` is the model's file. `rewrite_mends` is asked if that is not valid."""
        if model.format == "pt2":
            return self._programs(model, None, "mismatch")
        verdict = check_model(model, self.settings, self.runtime, source, rewrite_mends)
        return self._with_activations(verdict, model, "mismatch")

    def is_valid(self, model: Model, source: Source) -> bool:
        self.runtime.unload()
        silent = replace(self.settings, progress=lambda step: None)
        return not examine(model, silent, self.runtime, source).fault

    def export_to_onnx(self, program: Model, path: Path) -> None:
        """Raises `CannotVerifyError`."""
        from graphopt.parity.pt2.runner import export_to_onnx

        export_to_onnx(program, path, self.runtime, self.trust)

    def _with_activations(self, verdict: Verdict, model: Model, failing_status: str) -> Report:
        if verdict.status != "verified":
            return _report(verdict)
        self.settings.progress("Checking activations against native kernels")
        kernels = check_activations(model, verdict.feeds, self.backend, self.runtime, verdict.observed)
        return _with_kernels(_report(verdict), kernels, failing_status)

    def _programs(
        self, a: Model, b: Model | None, kernel_fault: str | None, stored: Stored | None = None
    ) -> Report:
        from graphopt.parity.pt2.check import check_program, compare_program
        from graphopt.parity.pt2.sketch import sketch

        outline = sketch(b or a) if kernel_fault else None
        observe = observed_values(outline) if outline else []
        if b is None:
            verdict = check_program(a, self.settings, self.runtime, self.trust, observe)
        else:
            verdict = compare_program(a, b, self.settings, self.runtime, self.trust, observe, stored)
        if outline is None or kernel_fault is None:
            return _report(verdict)
        return self._with_activations(replace(verdict, feeds=()), outline, kernel_fault)


@contextmanager
def open_checker(
    options: Options,
    progress: Callable[[str], None],
    names: tuple[str, str] = ("first model", "second model"),
) -> Iterator[Checker]:
    """`names` are what messages call the two models."""
    if options.verify:
        require_backend(options.backend)
    settings = Settings(
        inputs=tuple(given if isinstance(given, Mapping) else Path(given) for given in options.inputs),
        rtol=options.rtol,
        atol=options.atol,
        seed=options.seed,
        provider=options.provider,
        custom_ops=tuple(map(Path, options.custom_ops)),
        save_inputs=None if options.save_inputs is None else Path(options.save_inputs),
        trace=options.html is not None,
        progress=progress,
        first=names[0],
        second=names[1],
    )
    with Runtime(settings) as runtime:
        yield Checker(settings, runtime, options.backend, options.trust)


def _report(verdict: Verdict) -> Report:
    return Report(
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


def _with_kernels(report: Report, kernels: KernelReport, failing_status: str) -> Report:
    """A kernel that disagrees is a finding for `verify`, and no fault of the model for `rewrite`."""
    if kernels.failures:
        reason = f"A native {kernels.backend} kernel disagrees: {kernels.failures[0]}"
        report = replace(report, status=failing_status, reason=reason, node=kernels.node)
    return replace(report, kernels=kernels)
