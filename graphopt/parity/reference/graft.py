"""Add nodes around one node, so that its results keep their names and their readers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Node, Value, constant
from graphopt.graph.tensor import Tensor


def number(value: Any, dtype: DType) -> Value:
    return constant(Tensor.of(value, dtype))


@dataclass(frozen=True, slots=True)
class Graft:
    node: Node
    opset: int

    def __call__(self, op: str, *inputs: Value | None, output: int = 0, **attrs: Any) -> Value:
        added = self.node.graph.add(op, inputs, attrs, outputs=output + 1, near=self.node)
        infer_node(added, self.opset)
        return added.outputs[output]

    def cast(self, value: Value, *types: DType) -> Value:
        for dtype in types:
            value = value if value.dtype is dtype else self("Cast", value, to=int(dtype))
        return value

    def become(self, op: str, *inputs: Value | None, **attrs: Any) -> None:
        self.node.op, self.node.attrs = op, attrs
        self.node.set_inputs(inputs)
        infer_node(self.node, self.opset)

    def finish(self, index: int, step: Callable[[Value], Value]) -> None:
        """Make one result what `step` computes from it."""
        result, raw = self.node.outputs[index], Value("", self.node)
        raw.dtype, raw.shape = result.dtype, result.shape
        if (final := step(raw)) is not raw:
            assert final.producer is not None
            self.node.outputs[index] = raw
            result.producer, result.dtype, result.elements = final.producer, final.dtype, None
            final.producer.outputs = [result]
