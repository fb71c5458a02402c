"""What ill-typed layers of half-precision models mean, and ill-typed operators of vendors."""

from collections.abc import Sequence

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.signatures import Schema
from graphopt.graph.vendors import ML, vendor_signature
from graphopt.parity.reference.graft import Graft
from graphopt.rewrites.promotion.validity import agree, input_groups

_LAYER_ENDINGS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "PRelu", "GRU", "LSTM", "RNN")
_WHOLE = INTEGERS | {DType.BOOL}


def is_layer(node: Node) -> bool:
    return node.op.endswith((*_LAYER_ENDINGS, "Normalization"))


class Weights:
    """Finds the layers that compute in the half type of their weights. The model must be sorted."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        self.outputs = dict(zip(graph.outputs, graph.output_ports, strict=True))
        fed = {
            v: port for v, port in zip(graph.inputs, graph.input_ports, strict=True) if port.default is None
        }
        self.fixed = {*model.constants(), *graph.inputs} - fed.keys()
        self.activations = {port.dtype for port in (*fed.values(), *graph.output_ports)}
        for node in graph.walk():
            if node.inputs and not node.subgraphs() and all(v in self.fixed for v in node.inputs if v):
                self.fixed.update(node.outputs)
            else:
                self.activations |= {value.source.dtype for value in node.outputs if value.source}
                self.activations |= {t for t in HALVES if node.op == "Cast" and node.attrs.get("to") == t}

    def half_type(self, node: Node, operands: Sequence[Value]) -> DType:
        """UNKNOWN if the layer has no such weights, or gives an output that is declared wider."""
        if any(self.outputs[v].dtype in FLOATS - HALVES for v in node.outputs if v in self.outputs):
            return DType.UNKNOWN
        by_rank: dict[int, set[DType]] = {0: set()}
        for value in operands:
            if value in self.fixed and value.dtype in FLOATS and value.shape != ():
                by_rank.setdefault(2 if value.shape is None else len(value.shape), set()).add(value.dtype)
        return next((t for t in HALVES & self.activations if by_rank[max(by_rank)] == {t}), DType.UNKNOWN)


def cast_vendor_operands(graft: Graft, schema: Schema, weights: Weights) -> None:
    """Floats meet in the widest of their types that the operator runs in, and indices in its index type."""
    node = graft.node
    for variable, group in input_groups(node, schema).items():
        allowed, values = schema.types[variable], [value for value in group.values() if value.dtype]
        floats = [value for value in values if value.dtype in FLOATS]
        others = {value.dtype for value in values} - FLOATS
        if agree(group, allowed) or not others <= _WHOLE:
            continue
        choices: list[DType] = []
        if floats and not others & allowed:
            types = {value.dtype for value in [v for v in floats if v.shape != ()] or floats}
            widest = DType.FLOAT64 if DType.FLOAT64 in types else min(types) if len(types) == 1 else None
            if widest is None or (widest is DType.FLOAT64 and _only_float32(schema, variable)):
                widest = DType.FLOAT32
            choices = [weights.half_type(node, values), widest, DType.FLOAT32, *sorted(HALVES), DType.FLOAT64]
        elif not floats and allowed <= {DType.INT32, DType.INT64}:
            choices = [DType.INT64, DType.INT32]
        if dtype := next((t for t in choices if t in allowed), None):
            for index, value in group.items():
                node.set_input(index, graft.cast(value, dtype))


def round_features(model: Model) -> None:
    """Give float32 to those of scikit-learn's operators that onnxruntime has no float64 kernel for."""
    for node in model.graph.walk():
        if node.domain == ML and (schema := vendor_signature(node, model)) and (x := node.input(0)):
            fixed_result = schema.types[schema.outputs[-1].type] == {DType.FLOAT32}
            if x.dtype is DType.FLOAT64 and fixed_result and _only_float32(schema, schema.inputs[0].type):
                node.set_input(0, Graft(node, model.opset).cast(x, DType.FLOAT32))


def _only_float32(schema: Schema, variable: str) -> bool:
    return schema.cpu.get(variable, frozenset()) & {DType.FLOAT32, DType.FLOAT64} == {DType.FLOAT32}
