"""How large a tensor's elements are, and whether a half-precision type holds them."""

import math
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import numpy as np

from graphopt.graph.dtypes import LARGEST, Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import REARRANGING
from graphopt.graph.tensor import Tensor
from graphopt.precision.operands import operator, stored
from graphopt.precision.weights import pieces

#: Below this a type loses digits.
SMALLEST_NORMAL = {DType.FLOAT16: 2.0**-14, DType.BFLOAT16: 2.0**-126}
#: Fewer elements may lie close together by chance.
_MANY = 8


@dataclass(frozen=True, slots=True)
class Span:
    """The finite elements of a tensor. What is not known is 0."""

    #: The largest size, and the smallest.
    peak: float
    least: float = 0.0
    #: From the lowest element to the highest.
    spread: float = 0.0

    def __or__(self, other: "Span") -> "Span":
        return Span(max(self.peak, other.peak), min(self.least, other.least), max(self.spread, other.spread))


def span_of(array: Array, with_least: bool = False) -> Span | None:
    """None if no element is finite."""
    values = np.asarray(array, np.float32)
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        return span_of(values[np.isfinite(values)], with_least)
    least = float(abs(values).min()) if with_least else 0.0
    return Span(max(high, -low), least, high - low if values.size >= _MANY else 0.0)


@dataclass(slots=True)
class Ranges:
    """What is known of a model's values: by measurement, or because they are stored."""

    half: DType
    measured: dict[Value, Span] = field(default_factory=dict)
    #: How many times larger or smaller than the measured ones real values may be.
    headroom: float = 4.0
    _stored: dict[Tensor, Span | None] = field(default_factory=dict)

    def of(self, value: Value) -> Span | None:
        while value not in self.measured and value.producer and operator(value.producer) in REARRANGING:
            value = value.producer.inputs[0] or Value()
        if (tensor := stored(value)) is None:
            return self.measured.get(value)
        if tensor not in self._stored:
            spans = [span for piece in pieces(tensor) if (span := span_of(piece, tensor.size < 1 << 16))]
            self._stored[tensor] = reduce(or_, spans) if spans else None
        return self._stored[tensor]

    def too_large(self, value: Value) -> bool:
        if (span := self.of(value)) is None:
            return self.half is DType.FLOAT16 and degree(value.producer) > 1
        if stored(value) is not None:
            return span.peak > LARGEST[self.half]
        room = math.log(LARGEST[self.half] / span.peak) if span.peak else math.inf
        if operator(value.producer) in ("Exp", "Expm1", "Cosh", "Sinh"):  # the room goes to the exponent
            return room < max(math.log(self.headroom), math.log(span.peak or 1) * (self.headroom - 1))
        return room < math.log(self.headroom) * degree(value.producer)

    def too_small(self, value: Value) -> bool:
        span = self.of(value)
        return span is not None and 0 < span.peak < SMALLEST_NORMAL[self.half] * self.headroom

    def may_vanish(self, value: Value) -> bool:
        """Whether any one element may be too small."""
        span = self.of(value)
        return (span.least if span else 0) < SMALLEST_NORMAL[self.half] * self.headroom**2


def degree(node: Node | None) -> float:
    """The power of its operand's size that a node's result grows with."""
    if node is None or node.domain:
        return 1
    if node.op == "Pow":
        exponent = stored(node.input(1))
        return max(1, float(abs(exponent.array()).max(initial=1))) if exponent else 2
    squares = node.op == "Mul" and node.input(0) is node.input(1)
    return 2 if squares or node.op in ("Exp", "Expm1", "Cosh", "Sinh", "ReduceSumSquare") else 1
