"""Infer the ranks of the values in a Loop or Scan, which a move needs to make a negative axis positive."""

from graphopt.graph import dims
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.shapes.facts import unknown_shape


def infer_with_loop_ranks(model: Model) -> None:
    """Infer the model, and also the ranks that no iteration of a Loop or Scan changes."""
    infer(model)
    if any(_is_loop(node) for node in model.graph.walk()):
        _infer_graph(model.graph, model.opset, assume=True)


def _is_loop(node: Node) -> bool:
    return node.op in ("Loop", "Scan") and not node.domain and len(node.subgraphs()) == 1


def _infer_graph(graph: Graph, opset: int, assume: bool) -> None:
    for node in graph.nodes:
        if assume and _is_loop(node) and (node.op == "Loop" or opset >= 9):
            _infer_loop(node, node.subgraphs()[0], opset)
            continue
        for subgraph in node.subgraphs():
            if _is_loop(node):
                _forget(subgraph)
            _infer_graph(subgraph, opset, assume)
        infer_node(node, opset)


def _infer_loop(node: Node, body: Graph, opset: int) -> None:
    """Assume that the state keeps its first ranks. By induction that holds if one iteration keeps them."""
    scanned = node.attrs.get("num_scan_inputs", 0) if node.op == "Scan" else 0
    first = 2 * (node.op == "Loop")  # the iteration number and the condition come before a Loop's state
    count = max(len(node.inputs) - first - scanned, 0) if isinstance(scanned, int) else 0
    for k, (inner, outer) in enumerate(zip(body.inputs[first:], node.inputs[first:], strict=False)):
        if inner.shape is None and (rank := _rank(outer)) is not None:
            inner.shape = tuple(dims.fresh() for _ in range(rank - (k >= count)))
    _infer_graph(body, opset, assume=True)
    results = body.outputs[first // 2 :]
    state = zip(body.inputs[first:][:count], results, strict=False)
    if any(before.shape is not None and _rank(before) != _rank(after) for before, after in state):
        _forget(body)
        _infer_graph(body, opset, assume=False)
        infer_node(node, opset)
        return
    infer_node(node, opset)
    for k, (value, result) in enumerate(zip(node.outputs, results, strict=False)):
        rank = _rank(node.inputs[first + k] if k < count else result)
        if value.shape is None and rank is not None and rank < 32:
            value.shape = unknown_shape(rank + (k >= count))


def _rank(value: Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _forget(body: Graph) -> None:
    """Take back the assumed ranks. A scalar stays one only if it is declared so, as in `infer`."""
    for value, port in zip(body.inputs, body.input_ports, strict=True):
        if not value.shape == port.shape == ():
            value.shape = None
