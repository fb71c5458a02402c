"""Decide which casts an ill-typed operator of scikit-learn or onnxruntime needs.

A later release of onnxruntime may take more types than the table lists, so what no cast here mends is left
for the runtime to judge.
"""

from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.signatures import Schema
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.rewrites.promotion.half_layers import HalfLayers
from graphopt.rewrites.promotion.lattice import tensors_type
from graphopt.rewrites.promotion.plan import Plan
from graphopt.rewrites.promotion.validity import agree, input_groups
from graphopt.runtimes.support import ONNXRUNTIME

_INDICES = frozenset({DType.INT32, DType.INT64})


def plan_vendor(node: Node, schema: Schema, layers: HalfLayers) -> Plan:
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
