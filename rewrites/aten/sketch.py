"""Build the ONNX nodes that stand for one torch call in the range analysis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.dtypes import FLOATS, HALVES, PRECISION, DType
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Graph, Node, Value, constant
from graphopt.graph.shapes.facts import at, require, shape_of
from graphopt.graph.signatures import NEWEST_OPSET
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten.codecs import exact

#: A tensor, a symbolic number or a Python number.
Operand: TypeAlias = Value | float
#: It takes a `Sketch`, and then the call's arguments by the names in its schema. A call with an argument that
#: it does not name is unknown. It gives the first results; any further ones are unknown.
Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
_L = TypeVar("_L", bound=Lowering)


class Lowerings(dict[str, Lowering]):
    """By operator without its overload, or by the whole name where overloads differ."""

    def of(self, names: str) -> Callable[[_L], _L]:
        def enter(lowering: _L) -> _L:
            self.update(dict.fromkeys(names.split(), lowering))
            return lowering

        return enter


def wide(dtype: DType) -> DType:
    """Kernels compute halves in float32."""
    return DType.FLOAT32 if dtype in HALVES else dtype


@dataclass(slots=True)
class Sketch:
    graph: Graph
    #: The call, in the program.
    call: Node
    #: The type that the call promotes its operands to.
    dtype: DType = DType.UNKNOWN

    @property
    def shape(self) -> Shape:
        """That of the call's first result."""
        return shape_of(self.call.output)

    def op(
        self,
        op: str,
        *inputs: Value | None,
        shape: Shape | None = None,
        dtype: DType | None = None,
        **attrs: Any,
    ) -> Value:
        """With a `shape` nothing is inferred, so the node needs only what its range function reads."""
        # Nodes that look alike may stand for different numbers, and the analysis must not merge them.
        node = self.graph.add(op, inputs, attrs | {"serial": len(self.graph.nodes)})
        node.name, node.source, result = self.call.name, self.call, node.output
        if shape is None:
            infer_node(node, NEWEST_OPSET)
            require(not node.malformed and result.shape is not None)
        else:
            result.shape, result.dtype = shape, dtype or next(x.dtype for x in inputs if x)
        result.elements = None
        return result

    def apply(self, op: str, *operands: Operand, **attrs: Any) -> Value:
        """An elementwise operator, in the type of the first operand that has one."""
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return self.op(op, *(self.cast(x, dtype) for x in operands), **attrs)

    def cast(self, x: Operand, dtype: DType | None = None) -> Value:
        """A Cast's range is rounded outward, so it also holds a number that stays wide beside halves."""
        dtype = dtype or self.dtype
        if not isinstance(x, Value):
            x = constant(
                exact(x, DType.FLOAT64 if dtype in FLOATS and 3e38 < abs(x) < np.inf else wide(dtype))
            )
        return x if x.dtype is dtype else self.op("Cast", x, shape=shape_of(x), dtype=dtype, to=int(dtype))

    def widened(self, x: Operand) -> Value:
        return self.cast(self.cast(x), wide(self.dtype))

    def size(self, size: Dim) -> Value:
        if isinstance(size, int):
            return constant(Tensor.of(size, DType.INT64))
        result = self.op("Size", integers([]), shape=())
        if size.low < 0:
            result = self.op("Sub", result, self.op("Size", integers([]), shape=()))
        result.elements = (size,)
        return result

    def shaped(self, op: str, x: Value, shape: Shape) -> Value:
        """A Reshape or an Expand."""
        if x.shape == shape:
            return x
        known = dims.static(shape)
        return self.op(op, x, None if known is None else integers(known), shape=shape)

    def some(self, x: Value, shape: Shape = (), *chosen_by: Value) -> Value:
        """Each element is some element of `x`."""
        return self.op("GatherElements", x, *chosen_by, shape=shape)

    def either(self, a: Value, b: Operand) -> Value:
        choice = self.op("Bernoulli", shape=(), dtype=DType.BOOL)
        return self.op("Where", choice, a, self.cast(b, a.dtype))

    def between(self, low: float, high: float, dtype: DType, shape: Shape = ()) -> Value:
        require(dtype in FLOATS)
        return self.op("RandomUniform", shape=shape, dtype=dtype, low=float(low), high=float(high))

    def rounded(self, x: Value, steps: float = 4) -> Value:
        """For a kernel whose steps are not quite those of the nodes."""
        if x.dtype not in FLOATS:
            return x
        error = steps * 2.0 ** -PRECISION[x.dtype]
        return self.op("Mul", x, self.between(1 - error, 1 + error, x.dtype))

    def unless_infinite(self, x: Value, step: Value) -> Value:
        """`x`, or anything if a step inside the kernel may not be finite."""
        fault = self.cast(self.apply("Mul", self.some(step), 0), x.dtype)
        return self.op("Where", self.op("IsNaN", fault), self.unknown(x, step), x)

    def unknown(self, like: Value, *operands: Value) -> Value:
        node = self.graph.add(self.call.op, operands, domain=self.call.domain)
        node.name, node.source = self.call.name, self.call
        node.output.dtype, node.output.shape = like.dtype, like.shape
        return node.output

    def fitted(self, x: Value, like: Value) -> Value:
        """With the type and the shape that the program states."""
        x, stated = self.cast(x, like.dtype), shape_of(like)
        pairs = [*zip(shape_of(x)[::-1], stated[::-1], strict=False)]
        require(len(pairs) == len(shape_of(x)))
        require(all(a in (b, 1) or dims.static((a, b)) is None for a, b in pairs))
        if x.shape != stated and len(pairs) == len(stated) and all(a == b or a != 1 for a, b in pairs):
            return self.op("Identity", x, shape=stated)
        return self.shaped("Expand", x, stated)


def integers(listed: Sequence[int]) -> Value:
    require(all(type(n) is int for n in listed))
    return constant(Tensor.of(np.array(listed, np.int64)))


def axis_of(x: Value, dim: int) -> int:
    return at(range(len(shape_of(x))), dim)
