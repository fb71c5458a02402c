"""Convert a float32 model to a half-precision type, given the ranges of its values."""

from collections.abc import Mapping, Set
from dataclasses import replace

from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY
from graphopt.graph.signatures import NEWEST_OPSET, signature, signature_of
from graphopt.precision.hazards import Reason
from graphopt.precision.masks import fit_fused_masks
from graphopt.precision.operands import Slots, floats_read, is_indifferent, is_rigid, operator, slots_of
from graphopt.precision.placement import place
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import Convert, retype


def opset_for(model: Model, half: DType) -> int:
    """The first opset, from the model's own on, in which Cast and its heavy operators have the type."""
    needed = model.opset
    for op in {"Cast", *(node.op for node in model.graph.walk() if operator(node) in HEAVY)}:
        schemas = ((opset, signature(op, opset)) for opset in range(max(model.opset, 7), NEWEST_OPSET + 1))
        needed = max(needed, next((k for k, s in schemas if s and half in s.types[s.inputs[0].type]), 0))
    return needed


def widen_other_half(model: Model, half: DType) -> None:
    """Bring what is in the other half-precision type to float32, from where it is converted like the rest."""
    (other,) = HALVES - {half}
    nodes = [node for node in model.graph.walk() if not _only_rounds(node)]
    plan = {n: slots for n in nodes if (slots := slots_of(n, model.opset, other, DType.FLOAT32))}
    if plan:
        retype(model, plan, other, DType.FLOAT32, grow=True)
        model.graph.sort()


def _only_rounds(node: Node) -> bool:
    """A cast that is only cast again is there for its rounding."""
    return operator(node) == "Cast" and all(operator(user) == "Cast" for user in node.output.uses)


def narrow(
    model: Model, ranges: Ranges, wide: Mapping[Node, Reason], convert: Convert
) -> tuple[list[Node], dict[Node, Reason]]:
    """Edit an inferred model. Returns the nodes that were converted, and why each of the others was not."""
    original = [node for node in model.graph.walk() if _works_in_float32(node)]
    candidates = {node for node in original if node not in wide and _slots(node, model, ranges)}
    helpers = fit_fused_masks(model, candidates, ranges)
    free = {
        node: slots
        for node in model.graph.walk()
        if node not in wide and node not in helpers and (slots := _slots(node, model, ranges))
    }
    plan = place(model, free)
    stayed = {
        node: Reason.CASTS if node in free else _obstacle(node, model, wide)
        for node in original
        if node not in plan
    }
    retype(model, plan, DType.FLOAT32, ranges.half, convert=convert)
    model.graph.sort()
    return [*plan], {node: reason for node, reason in stayed.items() if node.alive}


def narrowed_copy(model: Model, ranges: Ranges, wide: Set[Node], convert: Convert) -> Model:
    copies: dict[Value, Value] = {}
    copy = model.clone(copies)
    twins = zip(model.graph.walk(), copy.graph.walk(), strict=True)
    measured = {copies[value]: span for value, span in ranges.measured.items()}
    narrow(copy, replace(ranges, measured=measured), {b: Reason.KEPT for a, b in twins if a in wide}, convert)
    return copy


def _slots(node: Node, model: Model, ranges: Ranges) -> Slots | None:
    return slots_of(node, model.opset, DType.FLOAT32, ranges.half)


def _works_in_float32(node: Node) -> bool:
    operands = [] if is_indifferent(node, 0) else floats_read(node)
    return any(value.dtype is DType.FLOAT32 for value in (*operands, *node.outputs))


def _obstacle(node: Node, model: Model, wide: Mapping[Node, Reason]) -> Reason:
    if node.pinned or any(value.pinned for value in node.outputs):
        return Reason.KEPT
    if signature_of(node, model.opset) is None or any(v and not (v.dtype or v.item) for v in node.inputs):
        return Reason.UNKNOWN
    return Reason.RIGID if is_rigid(node) else wide.get(node, Reason.NO_TYPE)
