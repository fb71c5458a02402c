"""Compute the small constants that a model derives at run time, which an older opset wants as attributes."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from graphopt.graph import dims
from graphopt.graph.ir import Graph, Node, Value, constant
from graphopt.graph.records import is_random
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.evaluate import evaluate

# Operands such as pads and scales are short, and take a few nodes to compute. These limits leave out weights.
_MAX_SIZE = 1024
_MAX_DEPTH = 32


class Constants:
    """The small values that are the same on every run. Each is computed when it is first asked for.

    It keeps copies of the nodes, because the nodes themselves change their meaning while the model moves.
    """

    def __init__(self, nodes: Iterable[Node], opset: int) -> None:
        self._opset = opset
        self._depths: dict[Value, int] = {}
        self._producers: dict[Value, tuple[Node, list[Value | None], list[Value]]] = {}
        self._found: dict[Value, Tensor | None] = {}
        scratch = Graph()
        for node in nodes:
            op, inputs, attrs = node.op, [*node.inputs], dict(node.attrs)
            if op == "CastLike" and (like := node.input(1)):  # only that operand's type matters
                op, inputs, attrs = "Cast", inputs[:1], attrs | {"to": int(like.dtype)}
            depth = 1 + max((self._depth(value) for value in inputs if value), default=_MAX_DEPTH)
            is_cheap = depth <= _MAX_DEPTH and all(map(_small, node.outputs))
            if not is_cheap or node.subgraphs() or is_random(node):
                continue
            saved = scratch.add(op, (), attrs, outputs=len(node.outputs))
            for value, copy in zip(node.outputs, saved.outputs, strict=True):
                copy.dtype, copy.shape = value.dtype, value.shape
                self._depths[value] = depth
                self._producers[value] = saved, inputs, [*node.outputs]

    def _depth(self, value: Value) -> int:
        known = value.const is not None or dims.static(value.elements) is not None
        return 0 if known else self._depths.get(value, _MAX_DEPTH)

    def of(self, value: Value) -> Tensor | None:
        if value.const is not None:
            return value.const
        shape, contents = dims.static(value.shape), dims.static(value.elements)
        if shape is not None and (contents is not None or (0 in shape and value.dtype)):
            return Tensor.of(np.reshape(contents or (), shape), value.dtype)
        if value not in self._found and value in self._producers:
            saved, inputs, outputs = self._producers[value]
            self._found |= dict.fromkeys(outputs)
            tensors = [self.of(v) if v else None for v in inputs]
            if all(t is not None for v, t in zip(inputs, tensors, strict=True) if v):
                saved.set_inputs(constant(t) if t else None for t in tensors)
                self._found.update(zip(outputs, evaluate(saved, self._opset) or (), strict=False))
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
