"""Judge two models by an error budget. They differ everywhere, so only their outputs are compared."""

import math
from contextlib import nullcontext
from dataclasses import replace

from graphopt.graph.dtypes import HALVES
from graphopt.parity.budget import Budget, has_numbers
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.interface import Interface
from graphopt.parity.verdict import Settings, Verdict, cannot_run
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.instrument import types_named
from graphopt.runtimes.session import RunError


def judge_by_budget(
    first: Executor, second: Executor, interface: Interface, settings: Settings, budget: Budget
) -> tuple[Verdict, list[Trial]]:
    """Also returns the first model's runs. Raises `CannotVerifyError` if there are none."""
    settings.progress("Measuring the error")
    trials = Inputs(first, settings, also=[other for _, other in interface.inputs]).ordinary()
    # Integer kernels come of onnxruntime's own fusions. Half precision must keep its true rounding.
    is_half = bool(types_named(second.model) & HALVES)
    try:
        with nullcontext() if is_half else second.runtime.optimizing():
            got = [interface.results(second.run(interface.feed(trial.feed))) for trial in trials]
    except RunError as failure:
        return Verdict("mismatch", cannot_run(failure, second, settings.second, settings)), trials
    wanted = [{name: x for name, x in t.results.items() if name not in interface.dropped} for t in trials]
    if not has_numbers(wanted):
        return Verdict(
            "unverified", f"The {settings.first} gives no finite floats, so no error can be measured."
        ), trials
    error, inputs = budget.error(wanted, got).value, "given" if settings.inputs else "generated"
    found = Verdict("verified", max_error=error, tolerance=budget.limit, input_sets=len(trials))
    if error <= budget.limit:
        reason = f"The {budget.metric} error at the outputs is {error:.2g}, on {inputs} inputs."
        return replace(found, reason=reason, notes=tuple(budget.note_on_others(wanted, got))), trials
    reason = (
        f"The {budget.metric} error is {error:.3g}, above --max-error {budget.limit:g}."
        if math.isfinite(error)
        else f"An output of the {settings.second} has another shape, or NaN or Inf of its own, "
        f"or is not 0 where the {settings.first}'s is 0 throughout."
    )
    return replace(found, status="mismatch", reason=reason), trials
