"""Convert a float32 model to a half-precision type, given the ranges of its values."""

from collections.abc import Mapping, Set
from dataclasses import replace

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY
from graphopt.graph.signatures import NEWEST_OPSET, signature, signature_of
from graphopt.precision.hazards import Reason
from graphopt.precision.masks import clamp_fused_masks
from graphopt.precision.operands import (
    Slots,
    float_inputs,
    has_fixed_type,
    slots_of,
    standard_op,
    takes_any_type,
)
from graphopt.precision.placement import place
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import Convert, retype


def opset_for(model: Model, half: DType) -> int:
    """The first opset, from the model's own on, in which Cast and its heavy operators have the type."""
    needed = model.opset
    for op in {"Cast", *(node.op for node in model.graph.walk() if standard_op(node) in HEAVY)}:
        schemas = ((opset, signature(op, opset)) for opset in range(max(model.opset, 7), NEWEST_OPSET + 1))
        needed = max(needed, next((k for k, s in schemas if s and half in s.types[s.inputs[0].type]), 0))
    return needed


def widen(model: Model, half: DType) -> int:
    """Bring the nodes that work in a half-precision type to float32, and return how many."""
    nodes = [node for node in model.graph.walk() if not _only_rounds(node)]
    plan = {n: slots for n in nodes if (slots := slots_of(n, model.opset, half, DType.FLOAT32))}
    if plan:
        retype(model, plan, half, DType.FLOAT32, grow=True)
        model.graph.sort()
    return len(plan)


def _only_rounds(node: Node) -> bool:
    """Whether a Cast is read only by other Casts, and so is there for its rounding alone."""
    return standard_op(node) == "Cast" and all(standard_op(user) == "Cast" for user in node.output.uses)


def narrow(
    model: Model, ranges: Ranges, wide: Mapping[Node, Reason], convert: Convert
) -> tuple[list[Node], dict[Node, Reason]]:
    """Edit an inferred model. Returns the nodes that were converted, and why each of the others was not."""
    original = [node for node in model.graph.walk() if _works_in_float32(node)]
    candidates = {node for node in original if node not in wide and _slots(node, model, ranges)}
    clamps = clamp_fused_masks(model, candidates, ranges)
    free = {
        node: slots
        for node in model.graph.walk()
        if node not in wide and node not in clamps and (slots := _slots(node, model, ranges))
    }
    plan = place(model, free)
    stayed = {
        node: Reason.CASTS if node in free else _reason_to_stay(node, model, wide)
        for node in original
        if node not in plan
    }
    retype(model, plan, DType.FLOAT32, ranges.half, convert=convert)
    model.graph.sort()
    return [*plan], {node: reason for node, reason in stayed.items() if node.alive}


def narrowed_copy(model: Model, ranges: Ranges, wide: Set[Node], convert: Convert) -> Model:
    """A converted copy, in which the `wide` nodes keep float32."""
    copies: dict[Value, Value] = {}
    copy = model.clone(copies)
    pairs = zip(model.graph.walk(), copy.graph.walk(), strict=True)
    measured = {copies[value]: stats for value, stats in ranges.measured.items()}
    narrow(copy, replace(ranges, measured=measured), {b: Reason.KEPT for a, b in pairs if a in wide}, convert)
    return copy


def _slots(node: Node, model: Model, ranges: Ranges) -> Slots | None:
    return slots_of(node, model.opset, DType.FLOAT32, ranges.half)


def _works_in_float32(node: Node) -> bool:
    operands = [] if takes_any_type(node, 0) else float_inputs(node)
    return any(value.dtype is DType.FLOAT32 for value in (*operands, *node.outputs))


def _reason_to_stay(node: Node, model: Model, wide: Mapping[Node, Reason]) -> Reason:
    if node.pinned or any(value.pinned for value in node.outputs):
        return Reason.KEPT
    if signature_of(node, model.opset) is None or any(v and not (v.dtype or v.item) for v in node.inputs):
        return Reason.UNKNOWN
    return Reason.FIXED_TYPE if has_fixed_type(node) else wide.get(node, Reason.NO_TYPE)
