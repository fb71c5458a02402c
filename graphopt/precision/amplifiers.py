"""Places that may turn a rounding error into a much larger one. Only a run can tell whether they do."""

from collections.abc import Iterator

from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY
from graphopt.precision.masks import mask_values
from graphopt.precision.operands import (
    floats_made,
    floats_read,
    is_layer,
    operator,
    stored,
    through,
    upstream,
)
from graphopt.precision.ranges import Ranges

#: A place is suspect if it may magnify an error this many times.
_SUSPECT = 16
#: A softmax's error is its scores' absolute error, but few rows hold the largest score twice over.
_SCORE_SHARE = 1 / 8
#: The errors of a dot product's terms partly cancel.
_TERM_SHARE = 1 / 8


def amplifiers(model: Model, ranges: Ranges) -> list[set[Node]]:
    """For each suspect place, the nodes that would have to keep float32. The likeliest comes first."""
    masks = mask_values(model, ranges)
    found = [place for node in model.graph.walk() for place in _places(node, ranges, masks)]
    found += _offsets(model, ranges, masks)
    return [nodes for gain, nodes in sorted(found, key=lambda place: -place[0]) if gain > _SUSPECT]


def _places(node: Node, ranges: Ranges, masks: set[Value]) -> Iterator[tuple[float, set[Node]]]:
    def peak(value: Value) -> float:
        return span.peak if (span := ranges.of(value)) else 0.0

    operands, op = floats_read(node), operator(node)
    if op in ("Softmax", "LogSoftmax"):
        scores = upstream(operands, through(lambda maker: maker.output in masks)) - masks
        scores = {value for value in scores if stored(value) is None}
        if (gain := max(map(peak, scores), default=0) * _SCORE_SHARE) > _SUSPECT:
            near = {node} | _back_to_heavy(operands)
            yield gain, near
            factors = [v for n in near if n.op in HEAVY and not is_layer(n) for v in floats_read(n)]
            yield gain * _TERM_SHARE, near | _back_to_heavy(factors)
    elif op == "Attention" and len(operands) > 2:
        gain = peak(operands[0]) * peak(operands[1]) * node.attrs.get("scale", 1 / 8)
        if (gain := gain * _SCORE_SHARE * _TERM_SHARE) > _SUSPECT:
            yield gain, {node} | _back_to_heavy(operands[:2])
    for result in floats_made(node):
        if result in masks or not (span := ranges.measured.get(result)) or not span.peak:
            continue
        if op in ("Add", "Sub") and (gain := min(map(peak, operands)) / span.peak) > _SUSPECT:
            yield gain, {node} | _back_to_heavy(operands)


def _offsets(model: Model, ranges: Ranges, masks: set[Value]) -> Iterator[tuple[float, set[Node]]]:
    """Values whose digits go to an offset that all their elements share."""
    for value in (*model.graph.inputs, *(v for node in model.graph.walk() for v in node.outputs)):
        span = ranges.measured.get(value)
        if span and span.spread and value not in masks and (gain := span.peak / span.spread) > _SUSPECT:
            yield gain, {user for user in value.uses if user.op} | _back_to_heavy([value])


def _back_to_heavy(values: list[Value]) -> set[Node]:
    return {v.producer for v in upstream(values, through(lambda node: node.op not in HEAVY)) if v.producer}
