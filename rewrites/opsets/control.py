"""Steps for If and Loop, and for the sequences and optional values that pass through them."""

from dataclasses import replace

from graphopt.graph import dims
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import declared_shape
from graphopt.graph.ir import Graph, Node, Port, Value
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.opsets.move import Move, require

_MAKERS = {
    "sequence": ("SequenceConstruct", "SequenceEmpty", "SequenceInsert", "SplitToSequence"),
    "optional": ("Optional",),
}


def _ports(node: Node) -> list[Port]:
    """The declarations of what goes into and out of a node."""
    values = [value for value in (*node.inputs, *node.outputs) if value]
    ports = [value.source for value in values if value.source]
    graph: Graph | None = node.graph
    while graph:
        ports += [port for v, port in zip(graph.inputs, graph.input_ports, strict=True) if v in values]
        graph = graph.parent.graph if graph.parent else None
    return ports + [port for inner in node.subgraphs() for port in (*inner.input_ports, *inner.output_ports)]


def _passed(node: Node) -> list[Value]:
    """The node's inputs and subgraph outputs that are not known to be tensors."""
    inner = [value for graph in node.subgraphs() for value in graph.outputs]
    return [value for value in (*node.inputs, *inner) if value and not value.dtype]


def refuse_values(move: Move, kind: str) -> None:
    """Refuse a node that passes on a value of this kind, which is "sequence" or "optional"."""
    if not (passed := _passed(move.node)):
        return
    made = any(value.producer and value.producer.op in _MAKERS[kind] for value in passed)
    typed = kind == "sequence" and any(value.item for value in passed)
    declared = any(port.source and port.source.type.HasField(f"{kind}_type") for port in _ports(move.node))
    require(not (made or typed or declared), f"it cannot pass on {kind} values there")


def branches_of_one_shape(move: Move) -> None:
    a, b = move.node.attrs["then_branch"], move.node.attrs["else_branch"]
    pairs = [(x.shape, y.shape) for x, y in zip(a.outputs, b.outputs, strict=True)]
    pairs += zip(map(declared_shape, a.output_ports), map(declared_shape, b.output_ports), strict=True)
    for x, y in pairs:
        if x is not None and y is not None:
            apart = (dims.lowest(m - n) > 0 or dims.lowest(n - m) > 0 for m, n in zip(x, y, strict=False))
            same = len(x) == len(y) and not any(apart)
            require(same, "its branches give different shapes, which came with opset 11")


def declare_results(node: Node) -> None:
    """Write down the types and ranks of a node's subgraph outputs where the file leaves them open.

    ONNX infers less in older opsets, and onnxruntime cannot run a Scan whose results have no declared shape.
    """
    for graph in node.subgraphs():
        for k, (value, port) in enumerate(zip(graph.outputs, graph.output_ports, strict=True)):
            if value.dtype and not port.item:
                unranked = node.op == "Scan" and port.shape is None and value.shape is not None
                shape = (None,) * len(value.shape or ()) if unranked else port.shape
                graph.output_ports[k] = replace(port, dtype=port.dtype or value.dtype, shape=shape)


def loop_with_state(move: Move) -> None:
    """Before opset 11 a Loop must carry a value, so one without any gets a number that nothing reads."""
    node, body = move.node, move.node.attrs["body"]
    if len(node.inputs) <= 2:
        move.put(2, 0, DType.FLOAT32)
        state = body.add_input(Port("unused", DType.FLOAT32, ()))
        outputs = [*zip(body.outputs, body.output_ports, strict=True)]
        outputs.insert(1, (state, Port("still_unused", DType.FLOAT32, ())))
        body.set_outputs(outputs)
        node.outputs.insert(0, Value("", node))
        node.omitted = tuple(k + 1 for k in node.omitted)


def optional_operand(move: Move) -> None:
    """Before opset 18 the operand must be an optional. A tensor or a sequence counts as a present one."""
    node, operand = move.node, move.node.input(0)
    if operand is None or operand.dtype or operand.item:
        there = move.draft.constant(Tensor.of(operand is not None))
        move.become("Identity", there if node.op == "OptionalHasElement" else operand)
