"""One rewrite in progress: it transforms a model, checks the result, and finds the rule behind a mismatch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphopt.errors import UsageError
from graphopt.formats.files import open_source
from graphopt.formats.format import Stored, format_named, load
from graphopt.formats.meaning import Meaning
from graphopt.graph.ir import Model
from graphopt.options import QUANTIZED_TYPES, Options
from graphopt.report import Report
from graphopt.rewrites import catalog
from graphopt.rewrites.editor import Log
from graphopt.rewrites.passes.lowering import NARROW_TYPE
from graphopt.transform import Request, transform

if TYPE_CHECKING:
    from graphopt.checking import Checker
    from graphopt.parity.budget import Budget
    from graphopt.parity.in_target import TargetVerdict

Progress = Callable[[str], None]
# Finding the rule at fault takes one more rewrite and check for each suspect.
_MAX_SUSPECTS = 4

_SKIPPED = Report(status="unverified", reason="The check was skipped.")


@dataclass(frozen=True, slots=True)
class Original:
    """The model that a result must agree with."""

    model: Model
    #: The same, as the user has it.
    stored: Stored
    #: What the rewrite starts from: the model itself, or its conversion to another format.
    start: Model


@dataclass(frozen=True, slots=True)
class Judged:
    """How a quantized model is checked: against its float form, by a checker that has the budget."""

    floats: Model
    checker: Checker
    #: What the check of the float form found, unless it was skipped.
    earlier: Report | None
    #: For the report's `quantization`.
    figures: dict[str, Any]

    def report(self, original: Stored, path: Path) -> Report:
        if self.earlier is None:
            return _SKIPPED
        result = load(source := open_source(path))
        found = self.checker.rewrite(self.floats, result, (original, Stored.of(source, result)))
        if found.status != "verified":
            return found
        measured = {name: getattr(found, name) for name in ("max_error", "tolerance", "input_sets")}
        reason, notes = (
            self.earlier.reason if self.earlier.status != "verified" else found.reason,
            (*self.earlier.notes, *found.notes),
        )
        unmeasured: dict[str, Any] = {"region_error": None, "regions": None, "assumed": (), "_trace": None}
        return replace(
            self.earlier, reason=reason, notes=tuple(dict.fromkeys(notes)), **measured, **unmeasured
        )


@dataclass(frozen=True, slots=True)
class Job:
    request: Request
    progress: Progress
    #: None when no model has to run.
    checker: Checker | None
    verify: bool
    external_data: bool | None
    #: What the target said of the result, once it has been asked.
    in_target: TargetVerdict | None = None
    #: What an earlier step of the check found, if no later one can improve on it.
    settled: Report | None = None
    #: The bits and the budget of `--quantize`, and once that is done, how its result is checked.
    quantize: tuple[int, Budget] | None = None
    judged: Judged | None = None

    def without(self, name: str) -> Job:
        return replace(self, request=replace(self.request, selection=self.request.selection.without(name)))

    def transform(self, original: Original) -> tuple[Model, Log]:
        """The original is left as it is if it will be needed again: for the check, or for another try."""
        self.progress("Rewriting")
        is_needed = self.verify or original.start.functions or self.request.target or self.quantize
        model = original.start.clone() if is_needed else original.start
        return model, transform(model, self.request)

    def check_file(self, original: Original, path: Path) -> Report:
        """What is checked is the written file, so that a fault in writing it is caught too."""
        if self.settled:
            return self.settled
        if self.judged:
            return self.judged.report(original.stored, path)
        if not self.verify or self.checker is None:
            return _SKIPPED
        result = load(source := open_source(path))
        return self.checker.rewrite(original.model, result, (original.stored, Stored.of(source, result)))

    def check(self, original: Original, result: Model) -> Report:
        """Write the result to a temporary file, and check that."""
        with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
            path = Path(folder, f"trial.{result.format}")
            format_named(result.format).save(result, path, self.external_data, f"{path.name}.data")
            return self.check_file(original, path)

    def checked_before_converting(self, original: Original) -> Job:
        """A budget would pass a wrong rule too, so the rewrite is first checked without the conversion."""
        if not (self.verify and self.checker and self.checker.settings.budget):
            return self
        checker = replace(self.checker, settings=replace(self.checker.settings, budget=None, converts=False))
        plain = replace(self, checker=checker, request=replace(self.request, precision=None))
        result, log = plain.transform(original)
        report = plain.blame(original, log, plain.check(original, result))[1]
        return self if report.status == "verified" else replace(self, settled=report)

    def with_target(self, report: Report) -> Report:
        target, verdict = self.request.target, self.in_target
        if target is None or self.checker is None:
            return report
        return self.checker.with_target(
            report, target, verdict if self.verify and report.status != "mismatch" else None
        )

    def blame(self, original: Original, log: Log, report: Report) -> tuple[str | None, Report]:
        """The rule that causes a mismatch, confirmed by rewriting without it. A change of type is no rule."""
        if (
            report.status != "mismatch"
            or self.checker is None
            or self.request.precision
            or self.judged
            or (self.settled and self.quantize)
            or log.fired[NARROW_TYPE.name]
        ):
            return None, report
        chosen = {rewrite.name: rewrite for rewrite in self.request.selection.chosen}
        fired = [name for name in log.fired if name in chosen]
        here = [name for name, nodes in log.places if report.node in nodes]
        suspects = [*reversed(here), *(name for name in fired if catalog.is_users(chosen[name])), *fired]
        quiet = replace(self, checker=self.checker.quiet())
        for name in [name for name in dict.fromkeys(suspects) if name in chosen][:_MAX_SUSPECTS]:
            self.progress(f"Trying without {name}")
            trial = quiet.without(name)
            with suppress(UsageError):  # a node may not move to an older opset without this lowering
                if trial.check(original, trial.transform(original)[0]).status != "mismatch":
                    return name, _accusing(report, name, log, f"--ignore {name} avoids it")
        if here:  # more than one rule is wrong, or the one that is cannot be turned off
            return here[-1], _accusing(report, here[-1], log, f"try --ignore {here[-1]}")
        return None, report


def _accusing(report: Report, name: str, log: Log, advice: str) -> Report:
    places = [nodes for rule, nodes in log.places if rule == name and nodes]
    nodes = next((nodes for nodes in places if report.node in nodes), places[0] if places else ())
    where = f" at {nodes[0]!r}" if nodes else ""
    return replace(report, reason=f"{report.reason} The rule {name} fired{where}; {advice}.")


@contextmanager
def start(options: Options, progress: Progress, converts: bool = False) -> Iterator[Job]:
    """The runtime starts first, in a process of its own, so that it is ready when the rewrite is."""
    target = None
    if options.target is not None:
        from graphopt.runtimes.targets.table import target_named

        target = target_named(options.target)
    changes_precision = options.dtype or options.compute_at_float
    if (
        options.max_error is not None
        and not options.quantize
        and options.dtype not in ("float16", "bfloat16")
    ):
        raise UsageError(
            "--max-error goes with --quantize or a half-precision --dtype; other rewrites keep the results"
        )
    with ExitStack() as stack:
        checker = precision = quantize = None
        if options.verify or changes_precision or converts or target or options.quantize:
            from graphopt.checking import budget_of, open_checker

            if options.quantize and (budget := budget_of(options)):
                quantize = QUANTIZED_TYPES[options.quantize], budget

            checker = stack.enter_context(
                open_checker(
                    options,
                    progress,
                    ("original", "result"),
                    bool(options.dtype),
                    is_urgent=bool(options.verify or changes_precision or converts),
                )
            )
        if checker and changes_precision:
            from graphopt.precision.steps import PrecisionChange

            precision = PrecisionChange(
                dtype=options.dtype,
                compute_at_float=options.compute_at_float,
                opset_is_fixed=bool(options.opset),
                is_checked=options.verify,
                settings=checker.settings,
                runtime=checker.runtime,
            ).apply
        request = Request(
            selection=catalog.select(
                options.select, options.ignore, options.rules, bool(target or options.opset)
            ),
            meaning=Meaning(
                options.sanitize_relu,
                options.propagate_nan,
                options.compute_at_float,
                propagate_nan_ties=options.propagate_nan,
                stabilize=options.stabilize,
            ),
            opset=options.opset,
            shape=options.shape,
            dim=options.dim,
            keep=options.keep,
            ranges=options.range,
            precision=precision,
            narrows=options.dtype in ("float16", "bfloat16"),
            target=target,
            quantizes=bool(quantize),
        )
        yield Job(request, progress, checker, options.verify, options.external_data, quantize=quantize)
