"""A `Move` is one node on its way to another opset. A step reads and edits the node through it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.signatures import signature
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.opsets.constants import Constants


class NoEquivalentError(Exception):
    """The node cannot move. The message gives the reason, and follows "has no equivalent in opset N: "."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NoEquivalentError(reason)


@dataclass(frozen=True, slots=True)
class Move:
    node: Node
    #: Adds nodes and constants in the target opset.
    draft: Draft
    constants: Constants
    #: The node's operator in the source opset. A step may give the node another.
    op: str
    source: int
    target: int

    @property
    def up(self) -> bool:
        return self.target > self.source

    def label(self, index: int) -> str:
        """An input, for a message."""
        schema = signature(self.op, self.source)
        formal = schema and schema.formal(index)
        return f"its input {formal.name!r}" if formal else f"its input {index}"

    def shape(self, index: int = 0) -> Shape:
        value = self.node.input(index)
        if value is None or value.shape is None:
            raise NoEquivalentError(f"that needs the rank of {self.label(index)}, which is not known")
        return value.shape

    def dtype(self, index: int = 0) -> DType:
        value = self.node.input(index)
        if value is None or not value.dtype:
            raise NoEquivalentError(f"that needs the type of {self.label(index)}, which is not known")
        return value.dtype

    def known(self, index: int) -> Array | None:
        """An input's values, if they are the same on every run."""
        value = self.node.input(index)
        tensor = self.constants.of(value) if value else None
        return None if tensor is None else tensor.array()

    def array(self, index: int) -> Array:
        if (array := self.known(index)) is None:
            label = self.label(index)
            raise NoEquivalentError(f"{label} is computed at run time, and would have to be constant")
        return array

    def ints(self, index: int) -> list[int]:
        return [int(number) for number in self.array(index).ravel()]

    def put(self, index: int, numbers: Any, dtype: DType = DType.INT64) -> None:
        """Replace an input with a new constant, since the old value may have other readers."""
        self.node.set_input(index, self.draft.constant(Tensor.of(numbers, dtype)))

    def keep_inputs(self, count: int) -> None:
        self.node.set_inputs(self.node.inputs[:count])

    def drop_unused_outputs(self, count: int) -> bool:
        """Keep the first `count` outputs, unless something reads a later one."""
        if any(value.uses for value in self.node.outputs[count:]):
            return False
        del self.node.outputs[count:]
        self.node.omitted = tuple(k for k in self.node.omitted if k < count)
        return True

    def become(self, op: str, *inputs: Value | None, **attrs: Any) -> None:
        self.node.op, self.node.attrs = op, attrs
        self.node.set_inputs(inputs)

    def finish_with(self, build: Callable[[Value], Node]) -> None:
        """Pass the node's result through more nodes. The last one takes over its name and its readers."""
        result = self.node.output
        inner = self.node.outputs[0] = Value("", self.node)
        inner.dtype = result.dtype
        try:
            last = build(inner)
        except Exception:
            self.node.outputs[0] = result
            raise
        last.outputs[0], result.producer = result, last


#: Takes a node across one version in one direction, or raises NoEquivalentError.
Step = Callable[[Move], None]


def exactly(array: Array, dtype: DType) -> Array | None:
    """The same numbers in another type, if it can hold them."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
        back = converted.astype(array.dtype)
        same = ((back == array) & ((converted < 0) == (array < 0))) | ((array != array) & (back != back))
    return converted if same.all() else None
