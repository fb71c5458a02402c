"""What a value must do for a node to make NaN or Inf, and how far an observed value is from that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Trait
from graphopt.graph.ranges.analysis import Analysis
from graphopt.graph.records import record_of
from graphopt.runtimes.executor import key

#: Margins are cut to this, so that an infinite element still adds up with the others.
_FAR = 1e300


class Move(Enum):
    FALL = -1
    #: A pole is one number, which a step can pass over.
    HIT = 0
    RISE = 1


_POLE, _BELOW_ZERO = (Move.HIT, 0.0), (Move.FALL, 0.0)
_BEYOND_ONE = [(0, Move.RISE, 1.0), (0, Move.FALL, -1.0)]
#: For each operator: which operand must move, which way, and to what number.
_DOMAINS: dict[str, list[tuple[int, Move, float]]] = {
    "Acos": _BEYOND_ONE,
    "Acosh": [(0, Move.FALL, 1.0)],
    "Asin": _BEYOND_ONE,
    "Atanh": _BEYOND_ONE,
    "Div": [(1, *_POLE)],
    "Log": [(0, *_BELOW_ZERO)],
    "Log10": [(0, *_BELOW_ZERO)],
    "Log1p": [(0, Move.FALL, -1.0)],
    "Log2": [(0, *_BELOW_ZERO)],
    "Mod": [(1, *_POLE)],
    "Pow": [(0, *_BELOW_ZERO), (0, *_POLE)],
    "Reciprocal": [(0, *_POLE)],
    "ReduceLogSum": [(0, *_BELOW_ZERO)],
    "Rsqrt": [(0, *_BELOW_ZERO)],
    "Sqrt": [(0, *_BELOW_ZERO)],
}


@dataclass(frozen=True, slots=True, eq=False)
class Goal:
    #: The value's name in the worker.
    key: str
    move: Move
    target: float
    #: The elements whose ranges reach the target. It broadcasts to the value's shape.
    possible: Array
    #: The axis along which all elements must get there together.
    axis: int | None = None

    def gaps(self, array: Array) -> Array:
        """How far each element has to go. Towards an infinite target, only their order has a meaning."""
        offset = array.astype(np.float64) - (self.target if math.isfinite(self.target) else 0)
        gaps = np.abs(offset) if self.move is Move.HIT else -self.move.value * offset
        return np.asarray(np.clip(np.where(np.isnan(gaps), _FAR, gaps), -_FAR, _FAR))

    def margins(self, array: Array) -> Array:
        """The gap of each element or row, which is infinite where there is no hope."""
        gaps = self.gaps(array)
        if self.possible.ndim and _broadcasts(self.possible.shape, gaps.shape):
            gaps = np.where(self.possible, gaps, np.inf)
        if self.axis is not None and -gaps.ndim <= self.axis < gaps.ndim:
            return np.asarray(gaps.mean(self.axis, keepdims=True))
        return gaps

    def wish(self, array: Array, place: int) -> Array:
        """The way that each element should move, for the margin at one flat position to shrink."""
        chosen = np.zeros(self.margins(array).shape)
        chosen.flat[place] = 1
        way = np.sign(self.target - array.astype(np.float64)) if self.move is Move.HIT else self.move.value
        return np.asarray(np.broadcast_to(chosen * way, array.shape))


def goals_of(analysis: Analysis) -> Iterator[tuple[Value, Goal]]:
    """The goals of the nodes in doubt, and then of the later nodes, whose own faults those may hide."""
    graph, doubts = analysis.model.graph, analysis.doubts()
    later = [node for node in graph.nodes if not all(map(analysis.is_sound, node.outputs[:1]))]
    seen = set()
    for node in dict.fromkeys([*doubts, *later]):
        if node.graph is not graph:
            continue
        for value, move, target, axis in _needs(node, node in doubts, analysis.opset):
            if value is None or value.const is not None or (value, move, target) in seen:
                continue
            seen.add((value, move, target))
            span = analysis.of(value)
            low, high = span.low <= target, span.high >= target
            possible = np.asarray({Move.FALL: low, Move.RISE: high, Move.HIT: low & high}[move])
            if possible.any():
                yield value, Goal(key(value), move, target, np.asarray(possible.all() or possible), axis)


def _needs(
    node: Node, may_overflow: bool, opset: int
) -> Iterator[tuple[Value | None, Move, float, int | None]]:
    for index, move, target in _DOMAINS.get(node.op, []):
        yield node.input(index), move, target, None
    if Trait.MASKABLE in record_of(node).traits:
        axis = node.attrs.get("axis", -1 if opset >= 13 else 1)
        yield node.input(0), Move.FALL, -math.inf, axis if isinstance(axis, int) else -1
    if may_overflow and node.outputs and node.output.dtype in FLOATS:
        yield node.output, Move.RISE, math.inf, None
        yield node.output, Move.FALL, -math.inf, None


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(a in (1, b) for a, b in zip(shape[::-1], to[::-1], strict=False))
