"""Whether the engine would fire at all with some types, in some opset."""

from collections.abc import Mapping
from typing import Any

from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.signatures import signature, versions
from graphopt.graph.vendors import vendor_schema
from graphopt.proofs.solver.calls import Call, Case
from graphopt.proofs.solver.tensors import Tensor
from graphopt.rewrites.editor import Constraints, Editor, Log


def stub_of(call: Call, types: Mapping[str, Any]) -> Node:
    """A node with the call's types, and those of its attributes that are plain."""

    def value(tensor: Tensor) -> Value:
        made = Value()
        made.dtype = types.get(tensor.choice.name, tensor.choice.own.options[0])
        return made

    attrs = {name: given for name, given in call.attrs.items() if type(given) in (int, str)}
    node = Node(Graph(), call.op, "", attrs, 0)
    node.inputs, node.outputs = [value(x) if x else None for x in call.operands], [*map(value, call.outputs)]
    return node


def firing_opsets(
    case: Case, types: Mapping[str, Any], is_whole: bool, is_lowering: bool = False
) -> list[int]:
    """The opsets in which both sides are valid with these types, and the new nodes have kernels.

    Unless the left side `is_whole`, it stands for others too, so only the right side is judged.
    """
    left, right = ([stub_of(c, types) for c in case.calls if c.is_left is side] for side in (True, False))
    right = [node for node in right if versions(node.op)]
    constraints = Constraints(is_lowering=is_lowering)
    return [
        opset
        for opset in case.opset.own.options
        if all(_is_valid(node, opset) for node in (right + left if is_whole else right))
        and (not is_whole or Editor(Model(Graph(), {"": opset}), constraints, Log()).can_build(right, left))
    ]


def _is_valid(node: Node, opset: int) -> bool:
    domain, _, name = node.op.rpartition(".")
    schema = vendor_schema(domain, name) if domain else signature(node.op, opset)
    return schema is not None and all(value.dtype in schema.types[f.type] for f, value in schema.pairs(node))
