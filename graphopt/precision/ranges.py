"""How large a tensor's elements are, and whether a half-precision type holds them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from graphopt.graph.dtypes import LARGEST, Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import REARRANGING
from graphopt.graph.tensor import Tensor
from graphopt.precision.operands import constant_of, standard_op
from graphopt.precision.weights import pieces

#: Below this a type loses digits.
SMALLEST_NORMAL = {DType.FLOAT16: 2.0**-14, DType.BFLOAT16: 2.0**-126}
#: A tensor with fewer elements has no `spread`, since they may lie close together by chance.
_MANY = 8
_EXPONENTIALS = ("Cosh", "Exp", "Expm1", "Sinh")


@dataclass(frozen=True, slots=True)
class Stats:
    """Statistics of a tensor's finite elements. One that is not known is 0."""

    absmax: float
    absmin: float = 0.0
    #: From the lowest element to the highest.
    spread: float = 0.0


def merged(parts: Iterable[Stats | None]) -> Stats | None:
    """The statistics of several runs, or of several pieces of a tensor."""
    if not (found := [part for part in parts if part]):
        return None
    return Stats(max(s.absmax for s in found), min(s.absmin for s in found), max(s.spread for s in found))


def stats_of(array: Array, with_min: bool = False) -> Stats | None:
    """None if no element is finite."""
    values = np.asarray(array, np.float32)
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        return stats_of(values[np.isfinite(values)], with_min)
    absmin = float(abs(values).min()) if with_min else 0.0
    return Stats(max(high, -low), absmin, high - low if values.size >= _MANY else 0.0)


@dataclass(slots=True)
class Ranges:
    """What is known of a model's values: by measurement, or because they are stored."""

    half: DType
    measured: dict[Value, Stats] = field(default_factory=dict)
    #: How many times larger or smaller than the measured ones real values may be.
    headroom: float = 4.0
    _stored: dict[Tensor, Stats | None] = field(default_factory=dict)

    def of(self, value: Value) -> Stats | None:
        while value not in self.measured and value.producer and standard_op(value.producer) in REARRANGING:
            value = value.producer.inputs[0] or Value()
        if (tensor := constant_of(value)) is None:
            return self.measured.get(value)
        if tensor not in self._stored:
            self._stored[tensor] = merged(stats_of(piece, tensor.size < 1 << 16) for piece in pieces(tensor))
        return self._stored[tensor]

    def absmax(self, value: Value) -> float:
        return stats.absmax if (stats := self.of(value)) else 0.0

    def too_large(self, value: Value) -> bool:
        if (stats := self.of(value)) is None:
            return self.half is DType.FLOAT16 and _degree(value.producer) > 1
        if constant_of(value) is not None:
            return stats.absmax > LARGEST[self.half]
        room = math.log(LARGEST[self.half] / stats.absmax) if stats.absmax else math.inf
        if standard_op(value.producer) in _EXPONENTIALS:  # the headroom applies to the exponent
            return room < max(math.log(self.headroom), math.log(stats.absmax or 1) * (self.headroom - 1))
        return room < math.log(self.headroom) * _degree(value.producer)

    def too_small(self, value: Value) -> bool:
        return 0 < self.absmax(value) < SMALLEST_NORMAL[self.half] * self.headroom

    def may_vanish(self, value: Value) -> bool:
        """Whether any one element may be too small."""
        stats = self.of(value)
        return (stats.absmin if stats else 0) < SMALLEST_NORMAL[self.half] * self.headroom**2


def _degree(node: Node | None) -> float:
    """The n for which a node's result grows as its operand to the power of n."""
    if node is None or node.domain:
        return 1
    if node.op == "Pow":
        exponent = constant_of(node.input(1))
        return max(1, float(abs(exponent.array()).max(initial=1))) if exponent else 2
    squares = node.op == "Mul" and node.input(0) is node.input(1)
    return 2 if squares or node.op in (*_EXPONENTIALS, "ReduceSumSquare") else 1
