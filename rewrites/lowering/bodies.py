"""Replace an operator with the function that ONNX defines it by."""

from dataclasses import replace
from typing import Any

from graphopt.errors import ModelError
from graphopt.formats.onnx.functions import inline_call
from graphopt.formats.onnx.read import function_from_proto
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Function, Node, Port, Value
from graphopt.graph.records import REDUCTIONS
from graphopt.graph.shapes.facts import require
from graphopt.graph.signatures import data_type, signature_of
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Constraints
from graphopt.rewrites.lowering.candidate import Candidate
from graphopt.rewrites.opsets import convert_opset
from graphopt.rewrites.passes import Pass
from graphopt.rewrites.passes.lowering import FUNCTION_BODY, FUNCTION_BODY_WITH_NAN
from graphopt.rewrites.simplify import simplify


def pass_for(node: Node) -> Pass:
    """The name under which the node's body takes its place."""
    spreads_nan = node.op == "DynamicQuantizeLinear" or (node.op == "Attention" and node.input(6))
    return FUNCTION_BODY_WITH_NAN if spreads_nan else FUNCTION_BODY


def expand_function(selection: Selection, candidate: Candidate) -> bool:
    """A body computes its sizes at run time, and may be written for another opset than the model's."""
    node, model, opset = candidate.node, candidate.model, candidate.model.opset
    if (
        node.malformed
        or node.subgraphs()
        or _is_inaccurate(node, opset)
        or (function := _function_of(node, opset)) is None
    ):
        return False
    name = pass_for(node).name
    try:
        inline_call(node, function)
    except ModelError:
        return False
    candidate.log.add(name, [node], 1 - len(model.graph.nodes))
    model.opsets[""] = function.opsets[""]
    infer(model)
    # Some bodies compute in float32 whatever they are given, where the kernels keep float64.
    casts = (n for n in model.graph.walk() if n.op == "Cast" and n.output.dtype in FLOATS - {DType.FLOAT64})
    require(not any((x := cast.input(0)) and x.dtype is DType.FLOAT64 and x.const is None for cast in casts))
    # Fusions would put the operator together again, or another that is just as new.
    simplify(model, selection.without_topics("fusion", "attention"), Constraints(), candidate.log)
    convert_opset(model, opset, candidate.log)
    for graph in [*model.graph.graphs()][1:]:  # a body serves every type, so its subgraphs declare none
        graph.input_ports = [*map(_typed, graph.input_ports, graph.inputs)]
        graph.output_ports = [*map(_typed, graph.output_ports, graph.outputs)]
    return True


def _is_inaccurate(node: Node, opset: int) -> bool:
    """These bodies lose digits, overflow or wrap where onnxruntime's kernels do not.

    Rules take their place.
    """
    is_rule_better = node.op in ("LayerNormalization", "LogSoftmax", "Softplus")
    is_integer_sum = node.op in REDUCTIONS and data_type(node, opset) not in FLOATS
    return is_rule_better or is_integer_sum or (node.op == "GroupNormalization" and opset >= 21)


def _typed(port: Port, value: Value) -> Port:
    return replace(port, dtype=port.dtype or value.dtype)


def _function_of(node: Node, opset: int) -> Function | None:
    if (signature := signature_of(node, opset)) is None:
        return None
    import onnx  # takes a second, so only a model with such a node pays for it

    try:
        schema: Any = onnx.defs.get_schema(node.op, opset)
    except onnx.defs.SchemaError:
        return None
    written_for = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    if schema.since_version != signature.since or not written_for:
        return None
    version = max((v for v in written_for if v <= opset), default=min(written_for))
    defaults = {name: a.default for name, a in signature.attrs.items() if a.default is not None}
    if node.op == "RMSNormalization" and data_type(node, opset) is DType.FLOAT64:
        node.attrs["stash_type"] = int(DType.FLOAT64)
    if schema.has_context_dependent_function:
        inputs = [f"x{k}" if value else "" for k, value in enumerate(node.inputs)]
        outputs = ["" if k in node.omitted else f"y{k}" for k in range(len(node.outputs))]
        call = onnx.helper.make_node(
            node.op, inputs, outputs, **{k: v for k, v in node.attrs.items() if v != ()}
        )
        types = [
            onnx.helper.make_tensor_type_proto(
                value.dtype if value else DType.UNKNOWN,
                None
                if not value or value.shape is None
                else [d if isinstance(d, int) else None for d in value.shape],
            ).SerializeToString()
            for value in node.inputs
        ]
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(version)
    if not (proto := onnx.FunctionProto.FromString(body)).node:
        return None
    # A body declares every output that the operator has, and computes only those that the node asks for.
    computed = {name for step in proto.node for name in step.output}
    for k, name in enumerate(proto.output):
        if name not in computed:
            require(k >= len(node.outputs) or not node.outputs[k].uses)
            proto.output[k] = proto.input[0]
    found = function_from_proto(proto)
    return Function(found.body, {"": found.opsets.get("", version)}, defaults | found.defaults)
