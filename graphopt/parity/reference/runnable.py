"""Stand-ins for valid nodes that onnxruntime has no kernel for, so that a rewrite of one can be checked."""

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Node
from graphopt.graph.signatures import data_type, data_variable, signature_of
from graphopt.parity.reference.graft import Graft, number
from graphopt.rewrites.promotion.validity import input_groups
from graphopt.runtimes.support import ONNXRUNTIME

_ORDERING = ("Arg", "Clip", "Max", "Min", "ReduceMax", "ReduceMin")


def make_runnable(node: Node, opset: int) -> bool:
    """Whether the node had to change, and could."""
    schema, x = signature_of(node, opset), node.inputs[0]
    if schema is None or x is None or not ONNXRUNTIME.lacks_kernel(node, opset):
        return False
    op, dtype, variable = Graft(node, opset), data_type(node, opset), data_variable(schema)
    if node.op == "Relu":
        op.become("Mul", x, op.cast(op("Greater", x, number(0, dtype)), dtype))
    elif node.op == "PRelu":
        negative = op("Greater", number(0, dtype), x)
        op.become("Mul", x, op("Where", negative, node.input(1), number(1, dtype)))
    elif node.op == "Pow" and (exponent := node.input(1)):
        node.set_input(1, op.cast(exponent, DType.INT64))
    elif node.op == "NonZero":
        wide, zero = op.cast(x, DType.FLOAT64), number(0, DType.FLOAT64)
        node.set_input(0, op("Or", op("IsNaN", wide), op("Greater", op("Abs", wide), zero)))
    elif node.op == "Mod" and (divisor := node.input(1)):
        node.attrs["fmod"] = 1
        sign, zero = op("Sign", divisor), number(0, dtype)
        op.finish(0, lambda r: op("Where", op("Less", op("Mul", r, sign), zero), op("Add", divisor, r), r))
    elif node.op == "Clip" and dtype in FLOATS:
        for name, bound in zip(("Max", "Min"), node.inputs[1:], strict=False):
            x = op(name, x, bound) if bound else x
        op.become("Identity", x)
    elif node.op == "Gemm" and all(node.attrs.get(name, 1) == 1 for name in ("alpha", "beta")):
        # As (B'A')', in integers: a float would not wrap as they do.
        a, b = (
            op("Transpose", matrix, perm=(1, 0)) if flip else matrix
            for matrix, flip in ((x, not node.attrs.get("transA")), (node.input(1), node.attrs.get("transB")))
        )
        product = op("Transpose", op("MatMul", op("Transpose", b, perm=(1, 0)), a), perm=(1, 0))
        op.become("Add", product, node.input(2) or number(0, dtype))
    else:
        runs = schema.types[variable] - ONNXRUNTIME.missing_types(node.op, opset)
        wider = next((t for t in (DType.INT64, DType.FLOAT64, DType.FLOAT32) if t in runs), None)
        if wider is None or dtype in FLOATS or (dtype is DType.UINT64 and node.op.startswith(_ORDERING)):
            return False
        if wider in FLOATS and 2 * dtype.bits > wider.bits:
            return False
        for index, value in input_groups(node, schema)[variable].items():
            node.set_input(index, op.cast(value, wider))
        infer_node(node, opset)
        if schema.outputs[0].type == variable:
            op.finish(0, lambda raw: op.cast(raw, dtype))
    return True
