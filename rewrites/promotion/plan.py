"""Decide which casts one ill-typed node needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

from graphopt.graph.dtypes import FLOATS, INTEGERS, SIGNED, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Promotion, Trait
from graphopt.graph.records import record_of
from graphopt.graph.signatures import NUMBERS, Schema, data_variable
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.preview import preview, view_of
from graphopt.rewrites.promotion.half_layers import LAYERS, HalfLayers
from graphopt.rewrites.promotion.lattice import NoCommonTypeError, tensors_type
from graphopt.rewrites.promotion.validity import agree, input_groups
from graphopt.runtimes.support import ONNXRUNTIME

_INDICES = frozenset({DType.INT32, DType.INT64})
_CARRIERS = (DType.INT32, DType.INT64, DType.UINT64, DType.FLOAT32, DType.FLOAT64)

#: The types that a value is cast to, in turn.
Route = tuple[DType, ...]


class UnmendableError(Exception):
    """No cast makes the node valid. The message says why."""


@dataclass(slots=True)
class Plan:
    op: str
    inputs: dict[int, Route] = field(default_factory=dict)
    #: For the results that have the operands' type, when the node computes in another.
    results: dict[int, Route] = field(default_factory=dict)
    #: Whether the type that it computes in cannot hold every value of the promoted one.
    inexact: bool = False
    #: Whether that is so because the node keeps the half-precision type of its weights.
    keeps_half: bool = False
    rule: str = ""


def rules_with(rule: Rule) -> tuple[Rule, ...]:
    """The rules of type promotion, with this one in the place of its namesake."""
    return tuple(rule if other.name == rule.name else other for other in topic_rules("types"))


def plan(node: Node, schema: Schema, opset: int, layers: HalfLayers, rules: Sequence[Rule] = ()) -> Plan:
    kind, found = record_of(node).promotion, Plan(node.op)
    groups = input_groups(node, schema)
    if kind is Promotion.OPAQUE:
        return found
    try:
        if kind is not Promotion.ARGUMENTS:
            names = [*groups] if Trait.PROMOTES_ALL in record_of(node).traits else [data_variable(schema)]
            data = {name: groups.pop(name) for name in names if name in groups}
            if not all(agree(group, schema.types[name]) for name, group in data.items()):
                operands = {index: value for group in data.values() for index, value in group.items()}
                kept = layers.kept_type(node, operands.values()) if node.op in LAYERS else DType.UNKNOWN
                _plan_operands(node, schema, opset, operands, kept, found, rules)
        for name, group in groups.items():
            if not agree(group, schema.types[name]):
                found.inputs |= dict.fromkeys(group, (_argument_type(group, schema, name),))
    except NoCommonTypeError as error:
        raise UnmendableError(str(error)) from None
    return found


def promoted(
    node: Node, op: str, operands: Sequence[Value], stated: DType = DType.UNKNOWN, rules: Sequence[Rule] = ()
) -> tuple[str, str, dict[Value, Route], DType]:
    """Ask the rules. Return the rule, its operator, each operand's casts, and any cast of the result."""
    found = preview(rules or topic_rules("types"), view_of(node, op, operands), stated=stated)
    if found is None:
        tensors_type(operands)  # it raises the error that names two types
        raise UnmendableError(f"no rule promotes {op}")
    core, after = _under_casts(found[1], operands)
    if core in operands or core.producer is None:
        return found[0].name, "Identity", {}, DType.UNKNOWN
    routes = dict(_under_casts(value, operands) for value in core.producer.inputs if value)
    return found[0].name, core.producer.op, routes, after[-1] if after else DType.UNKNOWN


def _under_casts(value: Value, operands: Sequence[Value]) -> tuple[Value, Route]:
    if value in operands or not value.producer or value.producer.op != "Cast":
        return value, ()
    inner, route = _under_casts(cast(Value, value.producer.inputs[0]), operands)
    return inner, (*route, value.dtype)


def _plan_operands(
    node: Node,
    schema: Schema,
    opset: int,
    operands: dict[int, Value],
    kept: DType,
    found: Plan,
    rules: Sequence[Rule],
) -> None:
    """Follow the rule, as far as the model's half-precision weights and its opset allow."""
    if odd := {value.dtype for value in operands.values()} & {DType.STRING}:
        raise UnmendableError(f"a {odd.pop()} is no number")
    ordered = [value for _, value in sorted(operands.items())]
    found.rule, found.op, routes, result = promoted(node, node.op, ordered, rules=rules)
    if found.op != node.op:
        return
    computed = next((route[-1] for route in routes.values() if route), operands[min(operands)].dtype)
    found.inputs = {index: routes[value] for index, value in operands.items()}
    if kept and computed in FLOATS - {kept}:
        computed, found.inputs = kept, dict.fromkeys(operands, (kept,))
        found.inexact = found.keeps_half = True
    result = result or computed
    variables = {formal.type for index in operands if (formal := schema.formal(index))}
    if computed not in (allowed := frozenset(DType).intersection(*(schema.types[v] for v in variables))):
        computed = _carrier(node, schema, opset, computed, allowed)
        found.inputs = {index: (*route, computed) for index, route in found.inputs.items()}
        found.inexact |= computed in FLOATS and not lossless(result, computed)
    if computed is not result:
        # Out of range, a cast from a float to an integer is undefined, and one between integers wraps.
        back = (DType.INT64, result) if computed in FLOATS and result in INTEGERS else (result,)
        outputs = [schema.outputs[min(k, len(schema.outputs) - 1)] for k in range(len(node.outputs))]
        found.results = {k: back for k, formal in enumerate(outputs) if formal.type in variables}


def _carrier(node: Node, schema: Schema, opset: int, dtype: DType, allowed: frozenset[DType]) -> DType:
    """A type to compute in, since this opset's operator does not take `dtype`."""
    options = [t for t in _CARRIERS if t in allowed and (t in FLOATS or dtype not in FLOATS)]
    options = [t for t in options if t is not DType.UINT64 or dtype not in SIGNED]
    options = [t for t in options if t not in ONNXRUNTIME.missing_types(node.op, opset)] or options
    if dtype not in NUMBERS or not options or not schema.types[schema.outputs[0].type]:
        raise UnmendableError(f"{node.op} does not take {dtype} in opset {opset}")
    if dtype is DType.UINT64 and DType.INT64 in options and node.op in ("Neg", "Range"):
        return DType.INT64
    return next((t for t in options if lossless(dtype, t)), options[-1])


def _argument_type(group: dict[int, Value], schema: Schema, variable: str) -> DType:
    allowed, known = schema.types[variable], {value.dtype for value in group.values()} - {DType.UNKNOWN}
    if known <= NUMBERS:
        if allowed == {DType.BOOL}:
            return DType.BOOL
        if allowed <= _INDICES and known.isdisjoint(FLOATS):
            return max(allowed)
        if DType.FLOAT32 in allowed:
            common = tensors_type(group.values())
            return common if common in allowed else DType.FLOAT32
    inputs = " and ".join(dict.fromkeys(f.name for f in schema.inputs if f.type == variable))
    wanted = " or ".join(map(str, sorted(allowed & NUMBERS or allowed)))
    raise UnmendableError(f"{inputs} must be {'one of ' * (len(group) > 1)}{wanted}")


def plan_vendor(node: Node, schema: Schema, layers: HalfLayers) -> Plan:
    """For an operator of scikit-learn or onnxruntime.

    A later release of onnxruntime may take more types than the table lists, so what no cast here mends is
    left for the runtime to judge.
    """
    found = Plan(node.op)
    for variable, group in input_groups(node, schema).items():
        allowed, known = schema.types[variable], {value.dtype for value in group.values()} - {DType.UNKNOWN}
        if agree(group, allowed):
            continue
        if known <= INTEGERS | {DType.BOOL} and allowed <= _INDICES:
            found.inputs |= dict.fromkeys(group, (max(allowed),))
        # Where an operator takes floats and integers alike, the integers may be quantized data.
        elif known & FLOATS and allowed & FLOATS and known - FLOATS <= (INTEGERS | {DType.BOOL}) - allowed:
            kept = layers.kept_type(node, group.values())
            dtype = kept if kept in allowed else _float_type(node, group, schema, variable)
            found.inputs |= dict.fromkeys(group, (dtype,))
            if not lossless(tensors_type(_floats(group)), dtype):
                found.inexact, found.keeps_half = True, dtype is kept
    return found


def _floats(group: dict[int, Value]) -> list[Value]:
    return [value for value in group.values() if value.dtype in FLOATS]


def _float_type(node: Node, group: dict[int, Value], schema: Schema, variable: str) -> DType:
    lacking = {DType.FLOAT64} if ONNXRUNTIME.lacks_float64(node, variable) else set()
    allowed = schema.types[variable] - lacking
    choices = (tensors_type(_floats(group)), DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64)
    return next(dtype for dtype in choices if dtype in allowed)
