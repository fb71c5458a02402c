"""The element types of a node's outputs."""

from functools import cache

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, TypeAttribute
from graphopt.graph.records import record_of, shape_function
from graphopt.graph.signatures import Schema, signature, versions
from graphopt.graph.tensor import Tensor
from graphopt.graph.vendors import ML

_MAKE_SEQUENCES = {"SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"}
# The type of a classifier's or an encoder's labels follows from the attribute that lists them.
_LABELS = {
    "classlabels_strings": DType.STRING,
    "classlabels_int64s": DType.INT64,
    "classlabels_ints": DType.INT64,
    "values_strings": DType.STRING,
    "values_int64s": DType.INT64,
    "values_floats": DType.FLOAT32,
}


def infer_types(node: Node, schema: Schema, opset: int) -> None:
    """Set `dtype` and `item`. The first operand of a type variable decides, even if the others disagree."""
    for index, value in enumerate(node.outputs):
        origin = _origin(node.op, opset, min(index, len(schema.outputs) - 1))
        if isinstance(origin, DType):
            value.dtype = origin
        else:
            operand = node.input(origin)
            value.dtype = operand.dtype if operand else DType.UNKNOWN
    if not node.outputs:
        return
    result, first = node.output, node.input(0)
    if stated := record_of(node).dtype:
        result.dtype = _stated_type(node, stated)
    elif node.op == "ConstantOfShape":
        fill = node.attrs.get("value")
        result.dtype = fill.dtype if isinstance(fill, Tensor) else DType.FLOAT32
    elif node.op == "LayerNormalization":
        for statistic in node.outputs[1:]:
            statistic.dtype = _named_type(node, "stash_type") or DType.FLOAT32
    elif node.op == "SequenceEmpty":
        result.item = _named_type(node, "dtype") or DType.FLOAT32
    elif first is not None:
        _sequence_types(node, first, result)


def infer_recorded_types(node: Node) -> None:
    """For an operator without a signature. One whose shape is known gives the type of its first input."""
    record, first = record_of(node), node.input(0)
    if not node.outputs or (versions(node.op) and not node.domain):
        return
    if record.dtype:
        node.output.dtype = _stated_type(node, record.dtype) or node.output.dtype
    elif record.kind is Kind.COMPARISON:
        node.output.dtype = DType.BOOL
    elif first and shape_function(record):
        node.output.dtype = first.dtype or node.output.dtype


def _stated_type(node: Node, stated: TypeAttribute) -> DType:
    like = None if stated.like is None else node.input(stated.like)
    return _named_type(node, stated.name) or (like.dtype if like else stated.default)


def infer_vendor_types(node: Node, schema: Schema) -> None:
    """Set the types that a vendor operator's signature decides, and leave the others as they are."""
    bound: dict[str, DType] = {}
    for index, operand in enumerate(node.inputs):
        if operand and operand.dtype and (formal := schema.formal(index)) and schema.types[formal.type]:
            bound.setdefault(formal.type, operand.dtype)
    for value, result in zip(node.outputs, schema.outputs, strict=False):
        allowed = schema.types[result.type]
        value.dtype = min(allowed) if len(allowed) == 1 else bound.get(result.type, value.dtype)
    if node.domain == ML and node.outputs and node.op != "ZipMap":
        node.output.dtype = _label_type(node) or node.output.dtype


def _label_type(node: Node) -> DType:
    if isinstance(labels := node.attrs.get("values_tensor"), Tensor):
        return labels.dtype
    if node.op == "CategoryMapper" and (x := node.input(0)):
        return {DType.STRING: DType.INT64, DType.INT64: DType.STRING}.get(x.dtype, DType.UNKNOWN)
    listed = (t for name, t in _LABELS.items() if isinstance(a := node.attrs.get(name), tuple) and a)
    return next(listed, DType.UNKNOWN)


def _named_type(node: Node, name: str) -> DType:
    code = node.attrs.get(name)
    return DType.from_code(code) if isinstance(code, int) else DType.UNKNOWN


def _sequence_types(node: Node, first: Value, result: Value) -> None:
    if node.op in _MAKE_SEQUENCES:
        result.dtype, result.item = DType.UNKNOWN, first.dtype or first.item
    elif node.op in ("SequenceAt", "ConcatFromSequence"):
        result.dtype = first.item
    elif node.op == "Identity":
        result.item = first.item


@cache
def _origin(op: str, opset: int, output: int) -> DType | int:
    """An output's fixed type, or the index of the input that shares its type."""
    schema = signature(op, opset)
    assert schema is not None
    variable = schema.outputs[output].type
    if len(allowed := schema.types[variable]) == 1:
        return next(iter(allowed))
    return next((k for k, formal in enumerate(schema.inputs) if formal.type == variable), DType.UNKNOWN)
