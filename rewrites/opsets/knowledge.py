"""What can be known of a model before it moves: small constants that it computes, and ranks in its loops."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from graphopt.graph import dims
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Graph, Model, Node, Value, constant
from graphopt.graph.records import is_random
from graphopt.graph.shapes.facts import unknown_shape
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.evaluate import evaluate

# Operands such as pads and scales are short, and take a few nodes to compute. Weights are not meant.
_MAX_SIZE = 1024
_MAX_DEPTH = 32


class Constants:
    """The small values that are the same on every run. Each is computed when it is first asked for.

    It keeps copies of the nodes, because the nodes themselves change their meaning while the model moves.
    """

    def __init__(self, nodes: Iterable[Node], opset: int) -> None:
        self._opset = opset
        self._depths: dict[Value, int] = {}
        self._recipes: dict[Value, tuple[Node, list[Value | None], list[Value]]] = {}
        self._found: dict[Value, Tensor | None] = {}
        scratch = Graph()
        for node in nodes:
            op, inputs, attrs = node.op, [*node.inputs], dict(node.attrs)
            if op == "CastLike" and (like := node.input(1)):  # only that operand's type matters
                op, inputs, attrs = "Cast", inputs[:1], attrs | {"to": int(like.dtype)}
            depth = 1 + max((self._depth(value) for value in inputs if value), default=_MAX_DEPTH)
            if (
                depth > _MAX_DEPTH
                or node.subgraphs()
                or is_random(node)
                or not all(map(_small, node.outputs))
            ):
                continue
            twin = scratch.add(op, (), attrs, outputs=len(node.outputs))
            for value, copy in zip(node.outputs, twin.outputs, strict=True):
                copy.dtype, copy.shape = value.dtype, value.shape
                self._depths[value] = depth
                self._recipes[value] = twin, inputs, [*node.outputs]

    def _depth(self, value: Value) -> int:
        known = value.const is not None or dims.static(value.elements) is not None
        return 0 if known else self._depths.get(value, _MAX_DEPTH)

    def of(self, value: Value) -> Tensor | None:
        if value.const is not None:
            return value.const
        shape, contents = dims.static(value.shape), dims.static(value.elements)
        if shape is not None and (contents is not None or (0 in shape and value.dtype)):
            return Tensor.of(np.reshape(contents or (), shape), value.dtype)
        if value not in self._found and value in self._recipes:
            twin, inputs, outputs = self._recipes[value]
            self._found |= dict.fromkeys(outputs)
            tensors = [self.of(v) if v else None for v in inputs]
            if all(t is not None for v, t in zip(inputs, tensors, strict=True) if v):
                twin.set_inputs(constant(t) if t else None for t in tensors)
                self._found.update(zip(outputs, evaluate(twin, self._opset) or (), strict=False))
        return self._found.get(value)

    def fold(self, results: Sequence[Value], node: Node) -> bool:
        """Remove a node by putting constants in the place of its results, if all of them are known."""
        found = {value: self.of(value) for value in results if value.uses and not value.pinned}
        if any(value.pinned for value in results) or None in found.values():
            return False
        for value, tensor in found.items():
            assert tensor is not None
            value.replace_with(constant(tensor, value.name))
        node.graph.remove(node)
        return True


def _small(value: Value) -> bool:
    shape = dims.static(value.shape)
    return shape is not None and math.prod(shape) <= _MAX_SIZE


def infer_with_loop_ranks(model: Model) -> None:
    """Infer the model, and also the ranks that no turn of a Loop or Scan changes. Negative axes need them."""
    infer(model)
    if any(_loops(node) for node in model.graph.walk()):
        _infer_graph(model.graph, model.opset, guess=True)


def _loops(node: Node) -> bool:
    return node.op in ("Loop", "Scan") and not node.domain and len(node.subgraphs()) == 1


def _infer_graph(graph: Graph, opset: int, guess: bool) -> None:
    for node in graph.nodes:
        if guess and _loops(node) and (node.op == "Loop" or opset >= 9):
            _infer_loop(node, node.subgraphs()[0], opset)
            continue
        for subgraph in node.subgraphs():
            if _loops(node):
                _forget(subgraph)
            _infer_graph(subgraph, opset, guess)
        infer_node(node, opset)


def _infer_loop(node: Node, body: Graph, opset: int) -> None:
    """Suppose that the state keeps the ranks that it starts with. If one turn does, all turns do."""
    scanned = node.attrs.get("num_scan_inputs", 0) if node.op == "Scan" else 0
    first = 2 * (node.op == "Loop")  # the turn and the condition come before a Loop's state
    count = max(len(node.inputs) - first - scanned, 0) if isinstance(scanned, int) else 0
    for k, (inner, outer) in enumerate(zip(body.inputs[first:], node.inputs[first:], strict=False)):
        if inner.shape is None and (rank := _rank(outer)) is not None:
            inner.shape = tuple(dims.fresh() for _ in range(rank - (k >= count)))
    _infer_graph(body, opset, guess=True)
    results = body.outputs[first // 2 :]
    state = zip(body.inputs[first:][:count], results, strict=False)
    if any(before.shape is not None and _rank(before) != _rank(after) for before, after in state):
        _forget(body)
        _infer_graph(body, opset, guess=False)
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
    """Take back the supposed ranks. A scalar stays one only if it is declared so, as in `infer`."""
    for value, port in zip(body.inputs, body.input_ports, strict=True):
        if not value.shape == port.shape == ():
            value.shape = None
