"""The steps of `--dtype` and `--compute-at-float`, and what the report says of them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from graphopt.errors import MismatchError, UsageError
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import HEAVY
from graphopt.parity.verdict import Settings
from graphopt.precision.calibration import Calibration, calibrate
from graphopt.precision.formulas import formulas
from graphopt.precision.hazards import Reason, hazards
from graphopt.precision.narrow import narrow, opset_for, widen
from graphopt.precision.operands import Slots, slots_of, standard_op
from graphopt.precision.overflow import kept_finite, overflow_note
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import retype
from graphopt.precision.trials import Trial, best_trial, target_error
from graphopt.precision.weights import WeightCache
from graphopt.precision.within_budget import kept_for
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Log
from graphopt.rewrites.opsets import convert_opset
from graphopt.rewrites.simplify import simplify
from graphopt.runtimes.runtime import Runtime

#: How far real values may lie beyond those measured on given inputs, and on generated ones.
HEADROOM_GIVEN, HEADROOM_GENERATED = 4.0, 8.0
#: For these reasons the report names the first node, since a user may want to look at it.
_LOCATED = (Reason.OVERFLOW, Reason.UNDERFLOW, Reason.SENSITIVE, Reason.NO_TYPE, Reason.UNKNOWN)
_AT_FLOAT = "compute-at-float"


@dataclass(frozen=True, slots=True)
class PrecisionChange:
    dtype: str | None
    compute_at_float: bool
    #: Whether the user named an opset, which a conversion then must not raise.
    opset_is_fixed: bool
    #: Whether the check will follow, and report the error.
    is_checked: bool
    settings: Settings
    runtime: Runtime

    def apply(self, model: Model, log: Log, selection: Selection) -> list[str]:
        """Edit an inferred model in place, and return notes for the report."""
        notes = []
        if self.dtype == "float32":
            notes = _widen(model, log, selection)
        elif self.dtype:
            notes = _convert(model, DType[self.dtype.upper()], log, selection, self)
        if self.compute_at_float and not compute_at_float(model, log) and not self.dtype:
            halves = any(value.dtype in HALVES for node in model.graph.walk() for value in node.outputs)
            why = "no activation or norm rounds more than once" if halves else "nothing is in half precision"
            notes.append(f"--compute-at-float changed nothing: {why}.")
        infer(model)
        return notes


def _widen(model: Model, log: Log, selection: Selection) -> list[str]:
    before = len([*model.graph.walk()])
    if not sum(widen(model, half) for half in sorted(HALVES)):
        return ["No node computes in half precision, so there was nothing to convert to float32."]
    log.add("to-float32", saved=before - len([*model.graph.walk()]))
    simplify(model, selection, log=log)  # some rules and folds leave halves alone
    left = [n for n in model.graph.walk() if n.op != "Cast" and any(v.dtype in HALVES for v in n.outputs)]
    notes = (
        [
            "Nodes whose type is tied to a subgraph, an attribute or --keep stay in half precision: "
            f"{len(left)}, first at {left[0].name!r}."
        ]
        if left
        else []
    )
    ports = (*model.graph.input_ports, *model.graph.output_ports)
    if any(port.dtype in HALVES and port.default is None for port in ports):
        notes.append("The inputs and outputs keep their types; --io-dtype float32 widens them too.")
    return notes


def _convert(model: Model, half: DType, log: Log, selection: Selection, change: PrecisionChange) -> list[str]:
    notes = _raise_opset(model, half, log, selection, change)
    widen(model, *HALVES - {half})  # from float32 it is converted like the rest
    change.settings.progress("Measuring ranges")
    measured = calibrate(model, change.settings, change.runtime)
    ranges = Ranges(half, measured.stats, HEADROOM_GIVEN if change.settings.inputs else HEADROOM_GENERATED)
    change.settings.progress(f"Converting to {half}")
    wide = hazards(model, ranges, activations=change.compute_at_float)
    weights, given = WeightCache(), change.settings.ranges
    if given and half is DType.FLOAT16:
        change.settings.progress("Proving the range of every value")
        wide |= kept_finite(model, given, ranges, wide, weights)
    if not measured.failure and (budget := change.settings.budget):
        kept, error = kept_for(
            budget, model, ranges, measured, wide.keys(), weights, change.runtime, change.settings.progress
        )
        if error.value > budget.limit and not change.is_checked:
            raise MismatchError(
                f"no conversion with any gain keeps to --max-error {budget.limit:g}; "
                f"the least {budget.metric} error that can be had is {error.value:.2g}"
            )
        wide = dict.fromkeys(kept, Reason.SENSITIVE) | wide
    elif not measured.failure:
        change.settings.progress("Trying the conversion")
        trial = best_trial(model, ranges, measured, wide.keys(), weights, change.runtime)
        wide = dict.fromkeys(trial.kept if trial else (), Reason.SENSITIVE) | wide
        notes += _accuracy(trial, half, change) if trial else []
    before = len([*model.graph.walk()])
    converted, stayed = narrow(model, ranges, wide, weights)
    if converted:
        log.add(f"to-{half}", saved=before - len([*model.graph.walk()]))
    notes += [_outcome(half, converted, stayed), *_caveats(model, measured, ranges, change)]
    if converted and half is DType.FLOAT16:
        notes.append(overflow_note(model, given, was_run=not measured.failure))
    return notes


def _raise_opset(
    model: Model, half: DType, log: Log, selection: Selection, change: PrecisionChange
) -> list[str]:
    old, needed = model.opset, opset_for(model, half)
    if needed == old:
        return []
    if change.opset_is_fixed:
        return [f"Opset {old} lacks {half} for some of this model's layers; --opset {needed} has it."]
    try:
        convert_opset(model, needed, log)
    except UsageError as error:
        raise UsageError(
            f"{half} needs opset {needed}, but {error}; name an older one with --opset"
        ) from None
    simplify(model, selection, log=log)
    return [f"The opset went from {old} to {needed}, the first that has {half} for this model's layers."]


def _outcome(half: DType, converted: list[Node], stayed: Mapping[Node, Reason]) -> str:
    if not converted and not stayed:
        return f"No node computes in float32, so there was nothing to convert to {half}."
    text = f"Converted {len(converted)} of {len(converted) + len(stayed)} nodes to {half}."
    parts = []
    for reason in Reason:
        if nodes := [node for node, why in stayed.items() if why is reason]:
            heavy = Counter(node.op for node in nodes if node.op in HEAVY)
            details = [f"{count} {op}" for op, count in sorted(heavy.items())]
            if reason in _LOCATED:
                details.append(f"first at {nodes[0].name or nodes[0].op!r}")
            parts.append(f"{len(nodes)} {reason.value}" + (f" ({', '.join(details)})" if details else ""))
    return f"{text} In float32: {'; '.join(parts)}." if parts else text


def _accuracy(trial: Trial, half: DType, change: PrecisionChange) -> list[str]:
    """A note on the trial's error, since the check may pass a model region by region though it is far off."""
    if trial.error <= target_error(half):
        return [] if change.is_checked else [f"In a trial run the relative L2 error was {trial.error:.2g}."]
    moved = f"by {trial.error:.2g} (relative L2)" if math.isfinite(trial.error) else "in an index or a size"
    return [
        f"In {half} the outputs move {moved}, and no small part in float32 prevents that. "
        "Judge the results before relying on them."
    ]


def _caveats(model: Model, measured: Calibration, ranges: Ranges, change: PrecisionChange) -> list[str]:
    notes = []
    if measured.failure:
        notes.append(
            f"Ranges could not be measured throughout ({measured.failure}), so there the choice of types "
            "rests on the structure and the weights alone."
        )
    elif not change.settings.inputs and ranges.half is DType.FLOAT16:
        notes.append(
            f"Ranges come from generated inputs, with {ranges.headroom:g} times headroom; "
            "--inputs measures them on real ones."
        )
    if count := sum(p.default is not None and p.dtype is DType.FLOAT32 for p in model.graph.input_ports):
        notes.append(
            f"Initializers that are also inputs are part of the interface and stay float32: {count}."
        )
    return notes


def compute_at_float(model: Model, log: Log) -> int:
    """Make half-precision activations and norms compute in float32 and round once, as fused operators do.

    The model must be inferred. Returns how many places changed.
    """
    before = log.fired[_AT_FLOAT]
    for half in sorted(HALVES):
        plan: dict[Node, Slots] = {}
        for formula in formulas(model):
            steps = {n: slots for n in formula if (slots := slots_of(n, model.opset, half, DType.FLOAT32))}
            if steps:
                log.add(_AT_FLOAT, steps)
                plan |= steps
        if plan:
            nodes = len([*model.graph.walk()])
            retype(model, plan, half, DType.FLOAT32)
            log.saved[_AT_FLOAT] += nodes - len([*model.graph.walk()])
            model.graph.sort()
    for node in model.graph.walk():
        half_statistics = standard_op(node) and node.attrs.get("stash_type") in HALVES
        if half_statistics and not node.pinned and not any(value.uses for value in node.outputs[1:]):
            del node.attrs["stash_type"]
            log.add(_AT_FLOAT, [node])
    return log.fired[_AT_FLOAT] - before
