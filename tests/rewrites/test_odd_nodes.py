"""Whatever a node's inputs and attributes are, inference and folding raise nothing."""

import contextlib
from random import Random

import numpy as np
import pytest

from graphopt import ModelError
from graphopt.graph import dims
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Graph, Value, constant
from graphopt.graph.records import RECORDS, shape_function
from graphopt.graph.signatures import signature
from graphopt.graph.tensor import Tensor
from graphopt.rewrites import evaluate

NUMBERS = (0, 0, 1, 1, -1, 2, 2, -2, 3, 9, 2**31, 2**63 - 1, -(2**63))
TYPES = (*[DType.INT64] * 6, DType.INT32, DType.FLOAT32, DType.FLOAT32, DType.BOOL, DType.STRING)
TEXTS = ("SAME_UPPER", "VALID", "ij,jk->ik", "...i->j", "i", "bidirectional", "")
OPS = [op for op, record in RECORDS.items() if shape_function(record) and signature(op, 29)]


def any_tensor(rng):
    shape = [rng.choice((0, 1, 1, 2, 2, 3)) for _ in range(rng.choice((0, 1, 1, 1, 2, 3, 4)))]
    array = np.reshape(np.array(rng.choices(NUMBERS, k=int(np.prod(shape))), np.int64), shape)
    dtype = rng.choice(TYPES)
    return Tensor.of(array.astype(str) if dtype is DType.STRING else array.astype(dtype.numpy), dtype)


def any_value(rng, share_constant):
    if rng.random() < share_constant:
        return constant(any_tensor(rng))
    value, sizes = Value(), (0, 1, 2, 3, 2**62, dims.symbol("named", "n"))
    value.dtype, value.shape = rng.choice(TYPES), tuple(rng.choices(sizes, k=rng.randint(0, 4)))
    return rng.choices((value, Value(), None), (10, 1, 1))[0]


def any_attribute(kind, rng):
    ints = tuple(rng.choices(NUMBERS, k=rng.randint(0, 4)))
    by_kind = {
        "INT": rng.choice(NUMBERS),
        "INTS": ints,
        "FLOAT": 0.5,
        "FLOATS": (0.5,),
        "STRING": rng.choice(TEXTS),
    }
    return by_kind.get(kind if rng.random() < 0.95 else rng.choice([*by_kind, ""])) or (
        any_tensor(rng) if kind == "TENSOR" else rng.choice((0, ()))
    )


def try_odd_node(seed, domain):
    rng = Random(seed)
    op, opset, share_constant = rng.choice(OPS), rng.choice((1, 9, 12, 18, 24, 29)), rng.choice((0.2, 0.6, 1))
    schema = signature(op, opset) or signature(op, 29)
    fewest = sum(not formal.option for formal in schema.inputs)
    count = rng.randint(fewest, len(schema.inputs)) + rng.choices((0, 1, -1), (8, 1, 1))[0]
    attrs = {
        n: any_attribute(a.kind, rng) for n, a in schema.attrs.items() if a.required or rng.random() < 0.4
    }
    inputs = [any_value(rng, share_constant) for _ in range(count)]
    node = Graph().add(op, inputs, attrs, outputs=rng.choices((1, 2, 0), (10, 1, 1))[0], domain=domain)
    infer_node(node, opset)
    if not domain and node.outputs and all(v is None or v.const for v in node.inputs):
        for tensor in evaluate.evaluate(node, opset) or ():
            if tensor.size < 2**20:
                with contextlib.suppress(ModelError):
                    tensor.array()


@pytest.mark.parametrize("domain", ["", "my"])
def test_odd_nodes(domain, monkeypatch):
    """In another domain the operators have the same records, and no signature to be checked against."""
    monkeypatch.setattr(evaluate, "_RUNTIME", frozenset())
    for op in OPS:
        monkeypatch.setitem(RECORDS, f"my.{op}", RECORDS[op])
    for seed in range(5000):
        try_odd_node(seed, domain)
