"""The steps that come before simplification: mend types, then change meaning as the options ask."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from graphopt.errors import ModelError, UsageError, first_few
from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.nonfinite import Excluded, ruling_out
from graphopt.graph.properties import Trait
from graphopt.graph.records import having
from graphopt.graph.signatures import data_type, versions
from graphopt.rewrites.catalog import PROMOTE_TYPES, topic_rules
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import RuleIndex, apply_once, try_rules
from graphopt.rewrites.helpers.nan import drops_nan, may_be_nan, may_be_posinf
from graphopt.rewrites.passes.inlining import INLINE_FUNCTIONS
from graphopt.rewrites.promotion.mend import mend, type_faults
from graphopt.rewrites.promotion.validity import plainly_healthy
from graphopt.runtimes.support import ONNXRUNTIME

_NAN_DROPPING = having(Trait.DROPS_NAN)
#: From this opset on, every guard can be written.
_GUARD_OPSET = 11


def repair_types(model: Model, log: Log) -> list[str]:
    """Give ill-typed nodes their casts. Returns notes, on nodes that will be left without a kernel too."""
    model.graph.sort()
    if plainly_healthy(model):
        return []
    # A body has no types of its own, so each call is mended apart.
    if model.functions and type_faults(model):
        for call in inline_functions(model, required=True):
            log.add(INLINE_FUNCTIONS.name, [call])
    mended = mend(model)
    faults, kept = mended.faults, {node.name for node in mended.kept_half}
    if hopeless := [fault for fault in faults if fault.remedy is None]:
        more = f" ({len(hopeless) - 1} more; `graphopt inspect` lists them)" * (len(hopeless) > 1)
        raise ModelError(f"cannot mend {hopeless[0]}{more}")
    nodes = {node.name: node for node in model.graph.walk()}
    for fault in faults:
        log.add(PROMOTE_TYPES.name, [nodes[fault.node]] if fault.node in nodes else [])
    notes = [
        f"{f'Opset {model.opset}' if versions(fault.op) else 'onnxruntime'} has no {fault.op} of its inputs' "
        f"common type, so {fault.node!r} computes in a float that rounds some values."
        for fault in faults
        if fault.inexact and fault.op and fault.node not in kept
    ]
    if kept:
        layers = _named(mended.kept_half)
        notes.append(f"The weights stay in half precision, so wider values are rounded to it at {layers}.")
    return notes + _missing_kernels(model)


def _missing_kernels(model: Model) -> list[str]:
    """Name the nodes that no rule of the `kernels` topic can rewrite."""
    index, editor = RuleIndex(topic_rules("kernels")), Editor(model, Constraints(), Log())
    missing: dict[str, list[Node]] = {}
    for node in [node for node in model.graph.walk() if ONNXRUNTIME.lacks_kernel(node, model.opset)]:
        if not try_rules(editor, index, node, fire=False):
            types = [data_type(node, model.opset)]
            if types[0] not in ONNXRUNTIME.missing_types(node.op, model.opset):  # another input is at fault
                types = [*dict.fromkeys(value.dtype for value in node.inputs if value)]
            missing.setdefault(f"{node.op} on {' and '.join(map(str, types))}", []).append(node)
    return [
        f"onnxruntime has no CPU kernel for {what}, and nothing exact can take its place: {_named(nodes)}."
        for what, nodes in missing.items()
    ]


def idle_relus(model: Model, proved: Excluded) -> int:
    """How many Relus would need a guard, but for what the ranges have proved."""
    operands = [x for node in _standard(model, {"Relu"}) if (x := node.input(0)) and _needs_guard(x)]
    with ruling_out(proved):
        return sum(not _needs_guard(x) for x in operands)


def idle_relus_note(count: int) -> list[str]:
    guards = f"{count} guard{'s' * (count > 1)}"
    return [f"--sanitize-relu left out {guards} that --range proves idle."] * bool(count)


def _needs_guard(x: Value) -> bool:
    return may_be_nan(x) or may_be_posinf(x)


def change_meaning(model: Model, meaning: Meaning, log: Log, proved: Excluded | None = None) -> list[str]:
    """Apply --sanitize-relu and --propagate-nan. Returns notes for the report.

    `proved` is what the user's ranges rule out, which spares a Relu its guard.
    """
    if not (meaning.sanitize_relu or meaning.propagate_nan):
        return []
    notes = []
    with _unpinned(model):
        if meaning.sanitize_relu:
            fired, present = log.fired.total(), bool(_standard(model, {"Relu"}))
            idle = idle_relus(model, proved) if proved else 0
            notes += idle_relus_note(idle)
            with ruling_out(proved or {}):
                apply_once(model, topic_rules("sanitize-relu"), log)
                open_ = [n for n in _standard(model, {"Relu"}) if (x := n.input(0)) and _needs_guard(x)]
            notes += _left_out("--sanitize-relu", model, open_)
            if fused := [n for n in model.graph.walk() if n.domain and n.attrs.get("activation") == "Relu"]:
                notes.append(f"--sanitize-relu cannot reach a Relu inside another operator: {_named(fused)}.")
            if not present and not fused:
                notes.append("--sanitize-relu changed nothing: the model has no Relu.")
            elif present and not (open_ or idle) and log.fired.total() == fired:
                notes.append("--sanitize-relu changed nothing: no Relu in the model can receive NaN or +Inf.")
        if meaning.propagate_nan:
            fired, present = log.fired.total(), bool(_standard(model, _NAN_DROPPING))
            _split_pools(model)
            apply_once(model, topic_rules("propagate-nan"), log)
            open_ = [
                n for n in _standard(model, _NAN_DROPPING) if n.input(0) and any(map(drops_nan, n.outputs))
            ]
            notes += _left_out("--propagate-nan", model, open_)
            if not open_ and log.fired.total() == fired:
                why = (
                    "none of its max and min reductions can lose a NaN"
                    if present
                    else "it has no max or min reduction"
                )
                notes.append(f"--propagate-nan left the model as it was: {why}.")
    return notes


def _standard(model: Model, ops: Iterable[str]) -> list[Node]:
    return [n for n in model.graph.walk() if n.op in ops and not n.domain and any(v.uses for v in n.outputs)]


def _left_out(option: str, model: Model, nodes: list[Node]) -> list[str]:
    """An option that was asked for is never dropped in silence."""
    if floats := [node for node in nodes if data_type(node, model.opset) in FLOATS]:
        newer = max(
            _GUARD_OPSET, 16 * any(n.inputs[0] and n.inputs[0].dtype.name == "BFLOAT16" for n in floats)
        )
        advice = f"; add --opset {newer}" * (model.opset < newer)
        raise UsageError(f"{option} cannot be written for {floats[0]} in opset {model.opset}{advice}")
    return [f"{option} left out nodes whose input's type is not known: {_named(nodes)}."] if nodes else []


def _split_pools(model: Model) -> None:
    """A MaxPool's values and its indices have a rule each, so each gets a node."""
    for node in _standard(model, {"MaxPool"}):
        if (
            len(node.outputs) == 2
            and all(v.uses for v in node.outputs)
            and node.input(0)
            and drops_nan(node.output)
        ):
            twin = node.graph.add(node.op, node.inputs, dict(node.attrs), outputs=2, near=node)
            twin.name = f"{node.name}/indices"
            twin.outputs[1] = node.outputs.pop()
            twin.outputs[1].producer = twin


@contextmanager
def _unpinned(model: Model) -> Iterator[None]:
    """A value that must keep its name gets its guard too: the guard's result takes the name."""

    def mark(pinned: bool) -> None:
        for graph in model.graph.graphs():
            for value in filter(None, graph.sink.inputs[len(graph.output_ports) :]):
                value.pinned = pinned

    mark(False)
    yield
    mark(True)


def _named(nodes: list[Node]) -> str:
    return first_few(repr(node.name) for node in nodes)
