"""Mends for what a runtime does to a graph as a whole, which no single node shows."""

import math
from dataclasses import replace

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Model, Value, constant
from graphopt.graph.records import HEAVY
from graphopt.graph.tensor import Tensor
from graphopt.graph.traversal import reachable

#: The opset that brought CastLike.
CAST_LIKE_FROM = 15


def put_side_inputs_first(model: Model) -> None:
    """Order the nodes by how many matrix products and convolutions lie before them.

    A runtime that fuses an attention puts it where its first product stood. OpenCV does so even if the mask
    is computed only later, and then reads a mask that is not there.
    """
    graph, depths = model.graph, dict[Value, int].fromkeys(model.graph.inputs, 0)
    graph.sort()
    for node in graph.nodes:
        if before := [depths[value] for value in node.reads() if value in depths]:
            depths |= dict.fromkeys(node.outputs, depth := max(before) + (node.op in HEAVY))
            node.rank += depth * len(graph.nodes)
        else:  # it works on weights alone, and so goes just before its first reader
            node.rank = math.inf
    graph.sort()


def set_outputs_apart(model: Model) -> None:
    """Give an output that nodes read too a node of its own.

    OpenCV would fuse it with its reader, and lose it.
    """
    graph, outputs = model.graph, []
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if (
            value.producer
            and value.dtype in FLOATS
            and not value.pinned
            and any(node.op for node in value.uses)
        ):
            infer_node(copy := graph.add("Identity", [value]), model.opset)
            value = copy.output
        outputs.append((value, port))
    graph.set_outputs(outputs)


def name_random_nodes(model: Model) -> None:
    """tract tells RandomNormalLike from RandomNormal by the node's name."""
    for node in model.graph.walk():
        if node.op in ("RandomNormalLike", "RandomUniformLike") and not node.name.endswith("Like"):
            node.name += f"/{node.op}"


def drop_dimension_names(model: Model) -> None:
    """Only the inputs keep theirs."""
    for graph in model.graph.graphs():
        for value in (value for node in graph.nodes for value in node.outputs):
            value.source = None
        graph.output_ports = [
            replace(port, shape=port.shape and tuple(d if isinstance(d, int) else None for d in port.shape))
            for port in graph.output_ports
        ]


def symbolic_outputs(model: Model) -> list[Value]:
    """The int64 outputs that come of a size or a cast, through int64 values alone."""

    def operands(value: Value) -> list[Value]:
        node = value.producer
        return [v for v in node.reads() if v.dtype is DType.INT64] if node and node.op != "CastLike" else []

    def is_symbolic(value: Value) -> bool:
        sources = (v.producer for v in reachable([value], operands))
        return any(node and node.op in ("Cast", "Shape", "Size", "Range", "NonZero") for node in sources)

    return [value for value in model.graph.outputs if value.dtype is DType.INT64 and is_symbolic(value)]


def give_plain_integers(model: Model) -> None:
    """tract cannot hand back a symbolic size. What is cast like an int64 constant is a plain int64 there."""
    graph, plain = model.graph, dict[Value, Value]()
    for value in symbolic_outputs(model):
        infer_node(cast := graph.add("CastLike", [value, constant(Tensor.of(0, DType.INT64))]), model.opset)
        plain[value] = cast.output
    graph.set_outputs(
        [(plain.get(v, v), port) for v, port in zip(graph.outputs, graph.output_ports, strict=True)]
    )
