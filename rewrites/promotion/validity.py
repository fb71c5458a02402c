"""Whether a model's types are the ones that ONNX requires. Nothing here knows how to mend them."""

from functools import cache

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind
from graphopt.graph.records import having
from graphopt.graph.shapes.types import infer_types, infer_vendor_types
from graphopt.graph.signatures import Schema, signature, signature_of
from graphopt.graph.vendors import vendor_signature
from graphopt.rewrites.draft import OLDEST_OPSET
from graphopt.runtimes.support import ONNXRUNTIME

CONTROL_FLOW = having(Kind.CONTROL)
# The values of these type variables need not agree, or need not be tensors.
_FREE = frozenset({"V", "O"})


def input_groups(node: Node, schema: Schema) -> dict[str, dict[int, Value]]:
    """The inputs that must share a type, by their type variable and their position."""
    groups: dict[str, dict[int, Value]] = {}
    for index, value in enumerate(node.inputs):
        formal = schema.formal(index)
        if value and formal and schema.types[formal.type] and not (formal.type in _FREE and node.subgraphs()):
            groups.setdefault(formal.type, {})[index] = value
    return groups


def agree(values: dict[int, Value], allowed: frozenset[DType]) -> bool:
    """Whether the types that are known are one type, and an allowed one."""
    known = {value.dtype for value in values.values()} - {DType.UNKNOWN}
    return len(known) <= 1 and known <= allowed


def well_typed(node: Node, opset: int) -> bool:
    if node.domain or node.op in ("Identity", "SequenceMap"):
        return True
    if node.op in CONTROL_FLOW:
        schema = signature(node.op, opset)
        groups = input_groups(node, schema) if schema else {}
        return schema is None or all(agree(group, schema.types[name]) for name, group in groups.items())
    return _accepts(node.op, opset, tuple([v.dtype if v else DType.UNKNOWN for v in node.inputs]))


@cache
def _accepts(op: str, opset: int, dtypes: tuple[DType, ...]) -> bool:
    schema, bound = signature(op, opset), dict[str, DType]()
    for index, dtype in enumerate(dtypes):
        if schema and dtype and (formal := schema.formal(index)):
            allowed = schema.types[formal.type]
            if allowed and (dtype not in allowed or bound.setdefault(formal.type, dtype) is not dtype):
                return False
    return True


def misdeclared(value: Value) -> bool:
    """Whether the file stores another type for a value than it has, which onnxruntime refuses."""
    return bool(value.source and value.source.dtype and value.dtype and value.source.dtype is not value.dtype)


def plainly_healthy(model: Model) -> bool:
    """Whether a sorted model is flat, well typed, and has a kernel for every node. False proves nothing.

    Most models are, and this takes a fraction of the time of `infer`. It leaves the model as it was.
    """
    graph, opset, saved = model.graph, model.opset, []
    if opset < OLDEST_OPSET:  # onnxruntime runs none of them, and their Cast takes a string
        return True
    try:
        for node in graph.nodes:
            saved += [(value, value.dtype, value.item) for value in node.outputs]
            if (schema := signature_of(node, opset)) is not None:
                infer_types(node, schema, opset)
                runs = well_typed(node, opset) and not ONNXRUNTIME.lacks_kernel(node, opset)
                if not runs or node.op == "SequenceInsert":
                    return False
            elif (schema := vendor_signature(node, model)) is not None:
                infer_vendor_types(node, schema)
                if not all(agree(group, schema.types[v]) for v, group in input_groups(node, schema).items()):
                    return False
            for value in node.outputs:
                if not value.dtype and value.source:
                    value.dtype = value.source.dtype
                if misdeclared(value):
                    return False
            if node.subgraphs():
                return False
        pairs = zip(graph.outputs, graph.output_ports, strict=True)
        kept = (a is b or not (a and b) for v, p in pairs for a, b in ((v.dtype, p.dtype), (v.item, p.item)))
        return not model.functions and all(kept)
    finally:
        for value, dtype, item in reversed(saved):
            value.dtype, value.item = dtype, item
