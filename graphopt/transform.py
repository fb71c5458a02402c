"""Take a model through the phases of a rewrite. `rewrites/phases.py` has their order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from graphopt.errors import UsageError
from graphopt.formats.format import format_named
from graphopt.formats.meaning import Meaning, record, record_ranges
from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.dtypes import HALVES
from graphopt.graph.ir import Model
from graphopt.graph.nonfinite import Excluded
from graphopt.hints import fused_at, hints, opset_hint
from graphopt.rewrites import declarations, interface
from graphopt.rewrites.catalog import PROMOTE_TYPES, Selection, is_users, phase_of, topic_rules
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import apply_once
from graphopt.rewrites.language.syntax import DEFAULT, OPT_IN, Rule
from graphopt.rewrites.opsets import convert_opset, loadable_opset, lower_ir_version
from graphopt.rewrites.passes.inlining import INLINE_FUNCTIONS
from graphopt.rewrites.phases import SWEEPS, Phase
from graphopt.rewrites.repair import change_meaning, idle_relus, idle_relus_note, repair_types
from graphopt.rewrites.simplify import apply_rules, simplify

if TYPE_CHECKING:
    from graphopt.runtimes.targets.table import Target

_IDLE_CAST = "cast-same-type"
_ATTENTION_OPSET = 23
#: These rely on Attention giving zeros for a fully masked row, which not every runtime does.
_NEED_ZEROS = ("attention-guard", "attention-idle-guard")
#: This keeps the empty batches that a move to Attention would lose. Otherwise Attention is the faster.
_KEEPS_EMPTY = "multi-head-attention"


@dataclass(frozen=True, slots=True)
class Request:
    """What the model is to become."""

    selection: Selection
    meaning: Meaning = field(default_factory=Meaning)
    opset: int | None = None
    shape: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dim: Mapping[str, int] = field(default_factory=dict)
    keep: Sequence[str] = ()
    #: The least and the greatest value of the inputs that the user gave a range for.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    #: Changes the precision of a simplified model, and returns notes for the report.
    precision: Callable[[Model, Log, Selection], list[str]] | None = None
    #: Whether that change is to a narrower type.
    narrows: bool = False
    #: The runtime that the model is going to.
    target: "Target | None" = None
    #: Whether the result will be quantized.
    quantizes: bool = False

    @property
    def needs_inlining(self) -> bool:
        """Whether something must reach every node, those in functions too."""
        return bool(
            self.meaning.names()
            or self.ranges
            or self.opset
            or self.precision
            or self.target
            or self.quantizes
        )


@dataclass(slots=True)
class _Work:
    model: Model
    request: Request
    log: Log
    #: The outputs that some node of the original reads too.
    outputs_in_use: set[str]
    #: The opset to move to: the user's, or the nearest that the target loads.
    opset: int | None
    #: Whether the user asked for an older opset, and so wants no hint about a newer one.
    lowered: bool = False
    #: Whether the opset was raised for the target, though the user did not ask for that.
    raised: bool = False


def transform(model: Model, request: Request) -> Log:
    """Rewrite `model` in place. In each phase its step runs, and then the chosen passes that belong to it."""
    log, selection = Log(), request.selection
    work = _Work(model, request, log, declarations.outputs_in_use(model), _wanted_opset(model, request))
    steps = _STEPS[format_named(model.format).operators]
    for phase in Phase:
        if step := steps.get(phase):
            step(work)
        if phase not in (Phase.PRUNE, *SWEEPS):  # `simplify` runs these
            for chosen in selection.model_passes(phase):
                chosen.run(Editor(model, Constraints(), log))
    free = [rewrite for rewrite in selection.chosen if rewrite.tags & OPT_IN and log.fired[rewrite.name]]
    mild = [rewrite for rewrite in free if rewrite.tags == {"changes-nan", DEFAULT} and not is_users(rewrite)]
    liberties = Meaning(edge_values_change=free != mild, assumes_finite=bool(mild))
    stabilized = request.meaning.stabilize and any(log.fired[rule.name] for rule in topic_rules("stabilize"))
    record(model, replace(request.meaning, stabilize=stabilized) | liberties)
    log.notes += hints(log, selection)
    return log


def _wanted_opset(model: Model, request: Request) -> int | None:
    if request.target is None:
        return request.opset
    (first, last), opset = request.target.limits.opsets, request.opset or model.opset
    if first <= opset <= last or not opset:
        return request.opset
    if request.opset:
        raise UsageError(f"{request.target} loads the opsets {first} to {last}, so --opset cannot be {opset}")
    return min(max(opset, first), last)


def _set_interface(work: _Work) -> None:
    request = work.request
    if request.shape or request.dim:
        work.log.notes += interface.pin_dimensions(work.model, request.shape, request.dim)
    if request.keep:
        interface.keep(work.model, request.keep)


def _inline(work: _Work) -> None:
    if work.request.needs_inlining:
        for call in inline_functions(work.model, required=True):
            work.log.add(INLINE_FUNCTIONS.name, [call])


def _raise_opset(work: _Work) -> None:
    if work.opset and work.opset >= work.model.opset:
        opset, notes = loadable_opset(work.model, work.opset)
        work.log.notes += notes
        convert_opset(work.model, opset, work.log)


def _promote_types(work: _Work) -> None:
    if PROMOTE_TYPES in work.request.selection:
        work.log.notes += repair_types(work.model, work.log)


def _change_meaning(work: _Work) -> None:
    """The analysis of ranges is imported only for the options that need it."""
    model, request, log = work.model, work.request, work.log
    # A guard that is idle in float32 may be needed in a narrower type.
    proved = _remove_idle_guards(work) if request.ranges and not request.narrows else None
    log.notes += change_meaning(model, request.meaning, log, proved)
    if request.meaning.stabilize:
        from graphopt.rewrites.stabilizing import stabilize

        with declarations.sharded_nodes_pinned(model):
            log.notes += stabilize(model, request.ranges, request.selection, log)


def _remove_idle_guards(work: _Work) -> Excluded:
    """Returns what the ranges rule out. They are recorded if the result relies on them."""
    from graphopt.rewrites.idle_guards import remove_idle_guards, ruled_out

    model, ranges, sanitizes = work.model, work.request.ranges, work.request.meaning.sanitize_relu
    with declarations.sharded_nodes_pinned(model):
        # The exporters put idle casts between a test and its Where.
        work.log.extend(
            apply_rules(model, [r for r in work.request.selection.chosen if r.name == _IDLE_CAST])
        )
        proved = ruled_out(model, ranges, sanitizes)
        notes = remove_idle_guards(model, proved, work.log)
    if notes or (sanitizes and idle_relus(model, proved)):
        record_ranges(model, ranges)
    work.log.notes += notes
    return proved


def _lower_opset(work: _Work) -> None:
    if work.opset and work.opset < work.model.opset:
        from graphopt.rewrites.lowering.older_opset import lower_opset

        if not work.request.opset:
            work.log.notes.append(
                f"The opset went from {work.model.opset} to {work.opset}, the last that "
                f"{work.request.target} loads."
            )
        lower_opset(work.model, work.opset, work.request.selection, work.log)
        work.lowered = True


def _simplify(work: _Work) -> None:
    model, request, log = work.model, work.request, work.log
    constraints, selection = Constraints.for_target(request.target, model), request.selection
    if request.target and request.target.name != "onnxruntime":
        selection = selection.without(*_NEED_ZEROS)
    with declarations.sharded_nodes_pinned(model):
        simplify(model, selection, constraints, log)
        if _gains_by_attention(work):
            work.raised = True
            log.notes.append(
                f"The opset went from {model.opset} to {_ATTENTION_OPSET}, where attention is one operator. "
                f"--opset {model.opset} keeps it."
            )
            convert_opset(model, _ATTENTION_OPSET, log)
            simplify(model, selection, constraints, log)
    if not (work.lowered or request.precision or request.target):
        log.notes += opset_hint(model, log, request.selection)


def _gains_by_attention(work: _Work) -> bool:
    """Whether to raise the opset unasked.

    In an older onnxruntime, Attention has faults or is missing. In float16 it is slower on a CPU than the
    separate nodes, and rounds a fully masked row in another way.
    """
    request, model = work.request, work.model
    if not (request.target and request.target.name == "onnxruntime") or request.opset:
        return False
    if any(node.op == "MatMul" and node.output.dtype in HALVES for node in model.graph.walk()):
        return False
    asked = {name for name in work.log.later if name.startswith("attention")}
    return bool(asked and asked & fused_at(_ATTENTION_OPSET, model, work.log, request.selection)[0].keys())


def _tune(work: _Work) -> None:
    if (target := work.request.target) is None:
        return
    selection = work.request.selection if work.raised else work.request.selection.without(_KEEPS_EMPTY)
    rules = [
        r
        for r in selection.chosen
        if isinstance(r, Rule) and phase_of(r) is Phase.TUNE and r.topic == target.runtime
    ]
    with declarations.sharded_nodes_pinned(work.model):
        apply_once(work.model, rules, work.log, Constraints.for_target(target, work.model))


def _change_precision(work: _Work) -> None:
    if work.request.precision:
        work.log.notes += work.request.precision(work.model, work.log, work.request.selection)


def _fit_to_target(work: _Work) -> None:
    if target := (request := work.request).target:
        from graphopt.rewrites.lowering.fitting import Fitting

        Fitting(target, request.selection, request.ranges, bool(request.opset)).fit(work.model, work.log)


def _declare(work: _Work) -> None:
    if work.request.shape or work.request.dim:
        interface.declare_output_sizes(work.model)
    declarations.shield_outputs(work.model, work.outputs_in_use)
    declarations.drop_stale_shapes(work.model)
    if work.lowered:
        lower_ir_version(work.model)
    if work.request.target:
        from graphopt.rewrites.lowering.fitting import declare_for

        declare_for(work.request.target, work.model)


# The code for torch's operators is imported only for a model that has them.


def _promote_calls(work: _Work) -> None:
    from graphopt.rewrites.aten import transform as aten

    if PROMOTE_TYPES in work.request.selection:
        aten.promote_types(work.model, work.log)


def _change_meaning_of_calls(work: _Work) -> None:
    from graphopt.rewrites.aten import transform as aten

    model, request, log = work.model, work.request, work.log
    if request.meaning.stabilize:
        from graphopt.rewrites.aten.stabilizing import stabilize

        log.notes += stabilize(model, request.ranges, request.selection, log)
    if not request.ranges:
        aten.change_meaning(model, request.meaning, log)
        return
    from graphopt.rewrites.aten import idle_guards

    rules = aten.guard_rules(request.meaning)
    idle = idle_guards.idle_relus(model, request.ranges, rules) if request.meaning.sanitize_relu else set()
    aten.change_meaning(model, request.meaning, log, idle)
    if notes := idle_relus_note(len(idle)) + idle_guards.remove_idle_guards(model, request.ranges, log):
        record_ranges(model, request.ranges)
        log.notes += notes


def _simplify_calls(work: _Work) -> None:
    from graphopt.rewrites.aten import transform as aten

    aten.simplify_program(work.model, work.request.selection, work.log)


#: For each set of operators, what is done in each phase.
_STEPS: dict[str, dict[Phase, Callable[[_Work], None]]] = {
    "onnx": {
        Phase.INTERFACE: _set_interface,
        Phase.INLINE: _inline,
        Phase.RAISE_OPSET: _raise_opset,
        Phase.PROMOTE_TYPES: _promote_types,
        Phase.CHANGE_MEANING: _change_meaning,
        Phase.LOWER_OPSET: _lower_opset,
        Phase.SIMPLIFY: _simplify,
        Phase.PRECISION: _change_precision,
        Phase.TUNE: _tune,
        Phase.LOWER: _fit_to_target,
        Phase.DECLARE: _declare,
    },
    "aten": {
        Phase.INTERFACE: _set_interface,
        Phase.PROMOTE_TYPES: _promote_calls,
        Phase.CHANGE_MEANING: _change_meaning_of_calls,
        Phase.SIMPLIFY: _simplify_calls,
    },
}
