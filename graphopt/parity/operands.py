"""Read a node's operands and attributes as its operator's record counts them, in ONNX and in ATen alike."""

from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value, constant
from graphopt.graph.records import record_of
from graphopt.graph.tensor import Tensor


def is_torch_call(node: Node) -> bool:
    """An ONNX file may use the domain "aten" too, but its nodes do not come from JSON."""
    return node.domain == "aten" and isinstance(node.source, dict)


def attributes(node: Node) -> dict[str, Any]:
    if not is_torch_call(node):
        return node.attrs
    from graphopt.formats.pt2.calls import arguments

    return arguments(node)


def operands(node: Node) -> list[Value | None]:
    """In a torch call, a Python number becomes a constant, and a list of tensors is spread out."""
    if not is_torch_call(node):
        return node.inputs
    given, found = attributes(node), list[Value | None]()
    for argument in (given[name] for name in record_of(node).arguments if name in given):
        if isinstance(argument, list):
            found += [item for item in argument if isinstance(item, Value)]
        elif isinstance(argument, float) or (isinstance(argument, int) and abs(argument) < 2**64):
            found.append(constant(Tensor.of(float(argument), DType.FLOAT64)))
        else:
            found.append(argument if isinstance(argument, Value) else None)
    return found


def operand(node: Node, index: int) -> Value | None:
    return found[index] if 0 <= index < len(found := operands(node)) else None
