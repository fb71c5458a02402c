"""Decide which casts one ill-typed node needs."""

from dataclasses import dataclass, field

import numpy as np

from graphopt.graph.dtypes import COMPLEX, FLOATS, HALVES, INTEGERS, SIGNED, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Promotion, Trait
from graphopt.graph.records import record_of
from graphopt.graph.signatures import NUMBERS, Schema, data_variable, signature
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.rewrites.promotion.half_layers import LAYERS, HalfLayers
from graphopt.rewrites.promotion.lattice import DEFAULT_FLOAT, NoCommonTypeError, Priority, result_type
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


def plan(node: Node, schema: Schema, opset: int, layers: HalfLayers) -> Plan:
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
                _plan_operands(node, schema, opset, operands, kept, found)
        for name, group in groups.items():
            if not agree(group, schema.types[name]):
                found.inputs |= dict.fromkeys(group, (_argument_type(group, schema, name),))
    except NoCommonTypeError as error:
        raise UnmendableError(str(error)) from None
    return found


def common_type(values: dict[int, Value]) -> DType:
    """A value of unknown rank counts as having dimensions."""
    return result_type(
        (value.dtype, Priority.ZERO_DIM if value.shape == () else Priority.DIMENSIONED)
        for value in values.values()
        if value.dtype
    )


def _promoted_type(node: Node, operands: dict[int, Value]) -> DType:
    kind, first = record_of(node).promotion, operands[min(operands)].dtype
    if kind is Promotion.LOGICAL:
        return DType.BOOL
    if kind is Promotion.FIRST and first:
        return first
    common = common_type(operands)
    if common in FLOATS | COMPLEX or common not in NUMBERS:
        return common
    if node.op == "Div" and node.output.source and node.output.source.dtype in INTEGERS:
        return common  # a quotient that is declared whole was a truncating division
    if kind in (Promotion.INT_TO_FLOAT, Promotion.NORMALIZING):
        return DEFAULT_FLOAT
    return DType.INT64 if kind is Promotion.ACCUMULATING else common


def _plan_operands(
    node: Node, schema: Schema, opset: int, operands: dict[int, Value], kept: DType, found: Plan
) -> None:
    if odd := {value.dtype for value in operands.values()} & {DType.STRING}:
        raise UnmendableError(f"a {odd.pop()} is no number")
    kind = record_of(node).promotion
    result = computed = _promoted_type(node, operands)
    if kept and result in FLOATS - {kept}:
        result = computed = kept
        found.inexact = found.keeps_half = True
    first, *others = (value.dtype for _, value in sorted(operands.items()))
    if kind is Promotion.NORMALIZING and first in HALVES and set(others) == {DType.FLOAT32}:
        result = first
    if kind is Promotion.ROUNDING and result not in FLOATS:
        found.op = "Identity"
        return
    on_bool = record_of(node).on_bool
    twin = signature(on_bool, opset) if result is DType.BOOL and on_bool else None
    if twin and len(twin.inputs) == len(node.inputs):
        found.op = twin.op
        return
    found.inputs = dict.fromkeys(operands, (computed,))
    if Trait.SCALES in record_of(node).traits and result in HALVES:
        wide = [k for k, value in operands.items() if value.shape == () and not _holds(result, value)]
        if wide:
            computed = DType.FLOAT32
            found.inputs = {k: (computed,) if k in wide else (result, computed) for k in operands}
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


def _holds(dtype: DType, scalar: Value) -> bool:
    if lossless(scalar.dtype, dtype) or scalar.const is None:
        return lossless(scalar.dtype, dtype)
    with np.errstate(all="ignore"):
        wide = Tensor.of(scalar.const.array(), DType.FLOAT32).array()
        return bool(wide.astype(dtype.numpy).astype(np.float32) == wide)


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
            common = common_type(group)
            return common if common in allowed else DType.FLOAT32
    inputs = " and ".join(dict.fromkeys(f.name for f in schema.inputs if f.type == variable))
    wanted = " or ".join(map(str, sorted(allowed & NUMBERS or allowed)))
    raise UnmendableError(f"{inputs} must be {'one of ' * (len(group) > 1)}{wanted}")
