"""The signatures of scikit-learn's operators (ai.onnx.ml) and of onnxruntime's own (com.microsoft).

graphopt knows the types of these operators and not what they compute, so no built-in rule touches them. The
table comes from scripts/write_vendor_table.py.
"""

import json
from functools import cache
from pathlib import Path

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.signatures import Formal, Schema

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
def _rows() -> dict[str, str]:
    lines = Path(__file__).with_name("vendor_operators.jsonl").read_text("utf-8").splitlines()
    return {line[2 : line.index('"', 2)]: line for line in lines}


@cache
def vendor_schema(domain: str, op: str) -> Schema | None:
    if (line := _rows().get(f"{domain}:{op}")) is None:
        return None
    row = json.loads(line)[1]
    inputs, outputs = (tuple(Formal(*formal) for formal in row[side]) for side in ("inputs", "outputs"))
    types, cpu = (
        {name: frozenset(t for t in DType if mask >> t & 1) for name, mask in row[key].items()}
        for key in ("types", "cpu")
    )
    return Schema(op, 1, inputs, outputs, {}, types, cpu)
