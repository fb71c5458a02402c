"""Use proved ranges to keep a conversion to float16 finite, and say whether it is sure to be."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY
from graphopt.parity.inputs.bounds import Span
from graphopt.parity.proved import Proved
from graphopt.precision.hazards import Reason
from graphopt.precision.narrow import narrowed_copy
from graphopt.precision.operands import float_inputs, float_outputs
from graphopt.precision.ranges import Ranges
from graphopt.precision.retype import Convert

#: A bound that is this many times what was measured says more of the analysis than of the model. Bounds grow
#: with each layer, and heeding such ones would keep most of a deep network in float32.
_LOOSE = 1000
#: The most times that the conversion is analysed and mended.
_ROUNDS = 12


@dataclass(frozen=True, slots=True)
class _Bounds:
    """The proved ranges of the float32 model, beside the measured ones."""

    proved: Proved
    ranges: Ranges

    def size(self, value: Value) -> float:
        found = self.proved.analysis.of(value)
        return max(-found.lowest, found.highest) if found.is_finite else math.inf

    def is_telling(self, value: Value) -> bool:
        """Whether its bound fits float16, or else lies near enough to what was measured."""
        return self.size(value) <= max(LARGEST[DType.FLOAT16], _LOOSE * self.ranges.absmax(value))

    def overflows(self, value: Value) -> bool:
        return self.size(value) > LARGEST[DType.FLOAT16] and self.is_telling(value)


def kept_finite(
    model: Model, given: Mapping[str, Span], ranges: Ranges, wide: Mapping[Node, Reason], convert: Convert
) -> dict[Node, Reason]:
    """The further nodes that keep float32, since with float16 some input in range may give NaN or Inf."""
    bounds = _Bounds(Proved(model, given), ranges)
    if bounds.proved.bounds.missing:
        return {}
    results = (value for node in model.graph.walk() for value in float_outputs(node))
    large = [v for v in (*model.graph.inputs, *results) if v.dtype is DType.FLOAT32 and bounds.overflows(v)]
    found = {node: Reason.OVERFLOW for value in large for node in _touching(value) if node not in wide}
    nodes = {node.name: node for node in model.graph.walk() if node.name}
    for _ in range(_ROUNDS):
        kept = {*wide, *found}
        doubts = Proved.for_copy(narrowed_copy(model, ranges, kept, convert), given).analysis.doubts()
        causes = (_behind(nodes[doubt.name], kept, bounds) for doubt in doubts if doubt.name in nodes)
        if not (more := {node: Reason.UNDERFLOW for each in causes for node in each}):
            break
        found |= more
    return found


def _touching(value: Value) -> Iterator[Node]:
    yield from [value.producer] if value.producer else []
    yield from (user for user in value.uses if user.outputs and value in float_inputs(user))


def _behind(doubt: Node, kept: set[Node], bounds: _Bounds) -> list[Node]:
    """The nearest light nodes in float16, from one that is finite in float32 alone back to its operands.

    No result there is too large, so rounding has lost an epsilon, or has moved an operand out of a domain.
    """
    if not all(bounds.is_telling(value) for value in float_outputs(doubt)):
        return []
    front, seen = [doubt], {doubt}
    while front:
        if narrow := [node for node in front if node not in kept]:
            return narrow
        producers = dict.fromkeys(value.producer for node in front for value in float_inputs(node))
        front = [node for node in producers if node and node not in seen and node.op not in HEAVY]
        seen.update(front)
    return []


def overflow_note(converted: Model, given: Mapping[str, Span], was_run: bool) -> str:
    proved = Proved.for_copy(converted, given)
    lead = "Overflow was not seen, but is not ruled out" if was_run else "Overflow is not ruled out"
    if missing := proved.bounds.missing:
        return f"{lead}: {missing[0]!r} has no range. Give it one with --range {missing[0]}=LO,HI."
    if proved.is_finite:
        scope = "; ".join(proved.bounds.assumed) or "every input"
        return f"Overflow is ruled out: the result is proved finite for {scope}."
    for node, operands in proved.doubts().items():
        return f"{lead}, first at {node}" + f" ({operands})" * bool(operands) + "."
    return f"{lead}: an output has no finite bounds."
