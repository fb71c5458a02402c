"""The signatures of scikit-learn's operators (ai.onnx.ml) and of onnxruntime's own (com.microsoft).

graphopt knows the types of these operators and not what they compute, so no built-in rule touches them. The
table comes from scripts/write_vendor_table.py.
"""

import json
from functools import cache

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.signatures import Schema, read_schema, table_lines

ML = "ai.onnx.ml"


def vendor_signature(node: Node, model: Model) -> Schema | None:
    """None for a standard operator, an unknown one, and a call of the model's own function."""
    if (not node.domain and node.op != "SimplifiedLayerNormalization") or model.function_of(node):
        return None
    return vendor_schema(node.domain, node.op)


def lacks_vendor_kernel(node: Node) -> bool:
    """Whether the operator has CPU kernels, and none for these types. One for float32 serves float16."""
    if (schema := vendor_schema(node.domain, node.op)) is None:
        return False
    typed = ((schema.formal(k), value.dtype) for k, value in enumerate(node.inputs) if value)
    listed = (
        (schema.cpu[formal.type], dtype) for formal, dtype in typed if formal and formal.type in schema.cpu
    )
    return any(t not in have and not (t is DType.FLOAT16 and DType.FLOAT32 in have) for have, t in listed)


@cache
def vendor_schema(domain: str, op: str) -> Schema | None:
    line = table_lines("vendor_operators.jsonl").get(f"{domain}:{op}")
    return read_schema(op, json.loads(line)[1]) if line else None
