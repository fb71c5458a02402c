"""Whether a node fits its signature. A model is untrusted, so a node may have any inputs and attributes."""

from typing import Any

from graphopt.graph.ir import Graph, Node
from graphopt.graph.signatures import MOVED, Schema
from graphopt.graph.tensor import Tensor

_TYPES: dict[str, Any] = {"INT": int, "FLOAT": int | float, "STRING": str, "TENSOR": Tensor, "GRAPH": Graph}
#: What shape functions take an attribute to be, where the operator's signature does not list it.
_USUAL_KINDS = {
    **dict.fromkeys(("axis", "batch_dims", "blocksize", "end", "group", "sample_size", "start"), "INT"),
    **dict.fromkeys(("kv_num_heads", "output_height", "output_width", "q_num_heads"), "INT"),
    **dict.fromkeys(("axes", "dilations", "kernel_shape", "output_padding", "output_shape"), "INTS"),
    **dict.fromkeys(("pads", "perm", "shape", "strides"), "INTS"),
    **dict.fromkeys(("auto_pad", "equation"), "STRING"),
}


def attributes_fit(node: Node, schema: Schema | None) -> bool:
    """Whether each attribute is of the right kind."""
    known = schema.attrs if schema else {}
    for name, given in node.attrs.items():
        if not _has_kind(given, known[name].kind if name in known else _USUAL_KINDS.get(name, "")):
            return False
    return True


def is_complete(node: Node, schema: Schema, opset: int) -> bool:
    """Whether it has the required attributes, and the right number of inputs and outputs."""
    if not node.outputs or (len(node.outputs) > len(schema.outputs) and schema.outputs[-1].option != "*"):
        return False
    if any(attribute.required and name not in node.attrs for name, attribute in schema.attrs.items()):
        return False
    formals, inputs = schema.inputs, node.inputs
    if len(inputs) == len(formals) and None not in inputs:
        return True
    if node.op in MOVED and opset < MOVED[node.op][0]:  # what could not move is still an attribute
        return node.input(0) is not None and len(inputs) <= len(formals)
    required = (k for k, formal in enumerate(formals) if not formal.option)
    if formals and formals[-1].option == "*":
        rest = inputs[len(formals) - 1 :]
        return None not in rest and (bool(rest) or len(formals) > 1) and all(map(node.input, required))
    return not any(inputs[len(formals) :]) and all(map(node.input, required))


def _has_kind(given: Any, kind: str) -> bool:
    if kind in _TYPES:
        return isinstance(given, _TYPES[kind])
    if kind[:-1] not in _TYPES:
        return True
    if isinstance(given, tuple):
        return not given or isinstance(given[0], _TYPES[kind[:-1]])
    # An empty list of floats or strings stays the file format's own object.
    return kind != "INTS" and not isinstance(given, int | float | str | Tensor | Graph)
