"""What an ill-typed node means: cast to `torch.result_type`, then compute.

Which operators are functions of real numbers is read from ONNX's signatures, not from the promotion table.
"""

from collections.abc import Sequence
from dataclasses import replace

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, SIGNED, DType
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.shapes.types import infer_vendor_types
from graphopt.graph.signatures import NUMBERS, Schema, data_variable, signature_of, versions
from graphopt.graph.vendors import vendor_signature
from graphopt.parity.reference.graft import Graft
from graphopt.parity.reference.layers import Weights, cast_vendor_operands, is_layer, round_features
from graphopt.rewrites.promotion.validity import agree, input_groups, misdeclared, well_typed
from graphopt.runtimes.support import ONNXRUNTIME

# Where PyTorch and ONNX's signatures differ on whether integers give integers.
_REAL = {"Div", "GridSample", "ReduceL2", "ReduceMean", "Shrink"}
_NOT_REAL = {"AveragePool", "Conv", "ConvTranspose", "GlobalMaxPool", "GroupedMatMul", "MaxUnpool", "Sum"}
SUMS = ("Cum", "ReduceL1", "ReduceProd", "ReduceSum")
NORMS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm")
_ON_BOOL = {f"Bitwise{name}": name for name in ("And", "Not", "Or", "Xor")}


def promote(model: Model) -> bool:
    """Make the model well typed as far as casts can, and say whether it needed any."""
    before = sum(1 for _ in model.graph.walk())
    touched, weights = [], Weights(model)

    def visit(node: Node) -> None:
        graft = Graft(node, model.opset)
        if vendor := vendor_signature(node, model):
            cast_vendor_operands(graft, vendor, weights)
            infer_vendor_types(node, vendor)
        touched.extend([node] * any(map(misdeclared, node.outputs)))
        if (schema := signature_of(node, model.opset)) is None:
            return
        if not well_typed(node, model.opset):
            touched.append(node)
            _promote_node(graft, schema, weights)
        if node.op == "SequenceInsert" and (sequence := node.input(0)) and (tensor := node.input(1)):
            node.set_input(1, graft.cast(tensor, sequence.item or tensor.dtype))
        elif node.subgraphs():
            ports = [graph.output_ports.copy() for graph in node.subgraphs()]
            _fit_subgraphs(graft)
            touched.extend([node] * (ports != [graph.output_ports for graph in node.subgraphs()]))

    infer(model, visit)
    _deliver(model.graph, [port.dtype for port in model.graph.output_ports], model.opset)
    if changed := bool(touched) or before != sum(1 for _ in model.graph.walk()):
        round_features(model)
    return changed


def _join(types: set[DType]) -> DType:
    """UNKNOWN if there is no common type."""
    if len(types) == 1:
        return min(types)
    if floats := types & FLOATS:
        return (
            min(floats) if len(floats) == 1 else DType.FLOAT64 if DType.FLOAT64 in floats else DType.FLOAT32
        )
    if not types or not types <= SIGNED | {DType.UINT8, DType.BOOL}:
        return DType.UNKNOWN
    if not types & SIGNED:
        return DType.UINT8
    return DType[f"INT{max(16 if t is DType.UINT8 else t.bits for t in types)}"]


def result_type(values: Sequence[Value]) -> DType:
    for kind in (FLOATS, INTEGERS, {DType.BOOL}):
        if deciding := [v for v in values if v.dtype in kind]:
            return _join({v.dtype for v in [v for v in deciding if v.shape != ()] or deciding})
    return DType.UNKNOWN


def _promote_node(graft: Graft, schema: Schema, weights: Weights) -> None:
    node, variable = graft.node, data_variable(schema)
    groups = input_groups(node, schema)
    faulty = {name: group for name, group in groups.items() if not agree(group, schema.types[name])}
    if any(v.dtype and v.dtype not in NUMBERS for group in faulty.values() for v in group.values()):
        return
    operands = faulty.pop(variable, {})
    if node.op in ("BatchNormalization", "Pow", "RMSNormalization"):
        operands, faulty = {k: v for k, v in enumerate(node.inputs) if v}, {}
    elif operands and ("Quantize" in node.op or node.subgraphs()):
        operands, faulty = {}, faulty | {variable: operands}
    for name, group in faulty.items():
        choices = (result_type([*group.values()]), DType.FLOAT32, DType.INT64, DType.INT32, DType.BOOL)
        dtype = next((t for t in choices if t in schema.types[name]), DType.UNKNOWN)
        for index, value in group.items() if dtype else ():
            node.set_input(index, graft.cast(value, dtype))
    infer_node(node, graft.opset)
    if operands:
        half = weights.half_type(node, [*operands.values()]) if is_layer(node) else DType.UNKNOWN
        _compute(graft, schema, operands, half)


def is_real(op: str) -> bool:
    """Whether an operator is a function of real numbers, and so gives floats for integers."""
    newest = versions(op)[-1]
    return op in _REAL or (op not in _NOT_REAL and not newest.types[data_variable(newest)] & INTEGERS)


def _operand_type(node: Node, schema: Schema, values: Sequence[Value]) -> DType:
    if schema.types[data_variable(schema)] == {DType.BOOL}:
        return DType.BOOL
    dtype = values[0].dtype if node.op == "Pad" else result_type(values)
    if not dtype or dtype in FLOATS:
        return dtype
    real = is_real(node.op)
    declared_whole = node.op == "Div" and node.output.source and node.output.source.dtype in INTEGERS
    return (
        DType.FLOAT32 if real and not declared_whole else DType.INT64 if node.op.startswith(SUMS) else dtype
    )


def _compute(graft: Graft, schema: Schema, operands: dict[int, Value], half: DType) -> None:
    node, values = graft.node, [*operands.values()]
    if node.op in ("Ceil", "Floor", "Round") and values[0].dtype not in FLOATS:
        return graft.become("Identity", *values)
    if not (dtype := half or _operand_type(node, schema, values)):
        return None
    if dtype is DType.BOOL and node.op in _ON_BOOL:
        return graft.become(_ON_BOOL[node.op], *values)
    variable, result, wide = data_variable(schema), dtype, dtype
    scaled = node.op in ("Mul", "Div") and dtype in HALVES
    shared = {schema.inputs[min(index, len(schema.inputs) - 1)].type for index in operands}
    taken = all(dtype in schema.types[name] for name in shared)
    if scaled or (dtype in HALVES and not taken):
        wide = DType.FLOAT32
    elif not taken:
        runs = schema.types[variable] - ONNXRUNTIME.missing_types(node.op, graft.opset)
        widest = [DType.INT64, DType.FLOAT64, DType.FLOAT32, DType.UINT64]
        wide = next((t for t in widest[dtype in FLOATS :] if t in runs), dtype)
    if node.op.startswith(NORMS) and values[0].dtype in HALVES and {v.dtype for v in values[1:]} == {wide}:
        result = values[0].dtype if wide is DType.FLOAT32 else result
    for index, value in operands.items():
        node.set_input(
            index, graft.cast(value, *((wide,) if scaled and value.shape == () else (dtype, wide)))
        )
    infer_node(node, graft.opset)
    back = (DType.INT64, result) if wide in FLOATS and result in INTEGERS else (result,)
    for index in range(len(node.outputs)):
        if wide is not result and schema.outputs[min(index, len(schema.outputs) - 1)].type in shared:
            graft.finish(index, lambda raw: graft.cast(raw, *back))
    return None


def _fit_subgraphs(graft: Graft) -> None:
    node, graphs = graft.node, graft.node.subgraphs()
    stated = [[p.dtype or v.dtype for v, p in zip(g.outputs, g.output_ports, strict=True)] for g in graphs]
    wanted = [_join(set(types) - {DType.UNKNOWN}) for types in zip(*stated, strict=False)]
    if node.op != "If" and len(node.inputs) >= len(taken := graphs[0].inputs):
        for index, inner in enumerate(taken, len(node.inputs) - len(taken)):
            if (
                (node.op != "Loop" or index > 1)
                and (outer := node.inputs[index])
                and outer.dtype
                and inner.dtype
            ):
                node.set_input(index, graft.cast(outer, inner.dtype))
        carried = {"Loop": taken[1:], "Scan": taken[: len(taken) - node.attrs.get("num_scan_inputs", 0)]}
        for index, value in enumerate(carried.get(node.op, [])[: len(wanted)]):
            wanted[index] = value.dtype or wanted[index]
    for graph in graphs:
        _deliver(graph, wanted, graft.opset)
    infer_node(node, graft.opset)


def _deliver(graph: Graph, types: Sequence[DType], opset: int) -> None:
    for index, (value, dtype) in enumerate(zip(graph.outputs, types, strict=False)):
        if dtype in NUMBERS and value.dtype in NUMBERS:
            if value.dtype is not dtype:
                cast = graph.add("Cast", [value], {"to": int(dtype)})
                infer_node(cast, opset)
                graph.sink.set_input(index, cast.output)
            if graph.output_ports[index].dtype:
                graph.output_ports[index] = replace(graph.output_ports[index], dtype=dtype)
