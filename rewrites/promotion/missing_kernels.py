"""Which valid nodes onnxruntime cannot run on a CPU, from a fixed table and not from its release."""

from functools import cache

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.ir import Node
from graphopt.graph.signatures import Schema, signature, versions

NUMBERS = FLOATS | INTEGERS | {DType.BOOL}
# onnxruntime has no kernel for these either, and runs the operator's definition as a function instead.
_EXPANDED = {
    ("LeakyRelu", 16): {DType.FLOAT64},
    ("ReduceLogSumExp", 18): {DType.UINT32, DType.UINT64},
    ("Swish", 24): {DType.FLOAT64},
}
_NARROW_EXPONENTS = INTEGERS - {DType.INT32, DType.INT64, DType.UINT64}
# These functions use an operator that has no float64 kernel.
_FLOAT32_FUNCTIONS = frozenset({"HardSwish", "Mish"})


def data_variable(schema: Schema) -> str:
    """The type variable of an operator's data."""
    return "T" if any(formal.type == "T" for formal in schema.inputs) else schema.inputs[0].type


def data_type(node: Node, opset: int) -> DType:
    value = node.input(_data_index(node.op, opset))
    return value.dtype if value else DType.UNKNOWN


@cache
def _data_index(op: str, opset: int) -> int:
    schema = signature(op, opset)
    return (
        [formal.type for formal in schema.inputs].index(data_variable(schema))
        if schema and schema.inputs
        else 0
    )


@cache
def missing_types(op: str, opset: int) -> frozenset[DType]:
    """The data types that the operator takes and onnxruntime does not. Halves never count: GPUs run them."""
    schema = signature(op, opset)
    if schema is None or not schema.inputs:
        return frozenset()
    if op in _FLOAT32_FUNCTIONS:
        return frozenset({DType.FLOAT64} if op == "HardSwish" or opset >= 22 else ())
    variable = data_variable(schema)
    if not schema.cpu:  # a function, or newer than the table: judge it as its last version with kernels
        schema = next((s for s in reversed(versions(op)) if s.cpu and s.since <= schema.since), schema)
    if variable not in schema.cpu:
        return frozenset()
    return (
        (schema.types[variable] & NUMBERS)
        - HALVES
        - schema.cpu[variable]
        - _EXPANDED.get((op, schema.since), set())
    )


def lacks_kernel(node: Node, opset: int) -> bool:
    if node.domain:
        return False
    dtype = data_type(node, opset)
    # Until opset 28, a float Mod must have the sign of its dividend.
    floored = node.op == "Mod" and dtype in FLOATS and not node.attrs.get("fmod") and opset < 28
    exponent = node.input(1) if node.op == "Pow" and dtype not in HALVES else None
    return (
        floored
        or bool(exponent and exponent.dtype in _NARROW_EXPONENTS)
        or dtype in missing_types(node.op, opset)
    )
