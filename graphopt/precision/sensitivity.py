"""Find the nodes that may turn a rounding error into a much larger one. `trials` tests whether they do."""

import math
from collections.abc import Iterator

from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY
from graphopt.precision.masks import SOFTMAXES, mask_values
from graphopt.precision.operands import constant_of, float_inputs, is_layer, standard_op, through, upstream
from graphopt.precision.ranges import Ranges

#: A place is sensitive if it may magnify an error this many times.
_MIN_GAIN = 16
#: A softmax turns its scores' absolute error into a relative one, but only in rows with several large scores.
_SCORE_SHARE = 1 / 8
#: The errors of a dot product's terms partly cancel.
_TERM_SHARE = 1 / 8
#: Attention's default scale, for the usual head size of 64.
_USUAL_SCALE = 1 / 8

#: An estimate of how many times a place magnifies an error, and the nodes that would have to keep float32.
_Place = tuple[float, set[Node]]


def sensitive_places(model: Model, ranges: Ranges) -> list[set[Node]]:
    """For each sensitive place, the nodes that would have to keep float32. The largest gain comes first."""
    masks = mask_values(model, ranges)
    found = [place for node in model.graph.walk() for place in _places(node, ranges, masks)]
    found += _offsets(model, ranges, masks)
    return [nodes for gain, nodes in sorted(found, key=lambda place: -place[0]) if gain > _MIN_GAIN]


def _places(node: Node, ranges: Ranges, masks: set[Value]) -> Iterator[_Place]:
    """Softmaxes with large scores, and sums whose terms cancel."""
    operands, op = float_inputs(node), standard_op(node)
    if op in SOFTMAXES:
        scores = upstream(operands, through(lambda producer: producer.output in masks)) - masks
        largest = max((ranges.absmax(value) for value in scores if constant_of(value) is None), default=0)
        if (gain := largest * _SCORE_SHARE) > _MIN_GAIN:
            near = {node} | _back_to_heavy(operands)
            yield gain, near
            factors = [v for n in near if n.op in HEAVY and not is_layer(n) for v in float_inputs(n)]
            yield gain * _TERM_SHARE, near | _back_to_heavy(factors)
    elif op == "Attention" and len(operands) > 2:
        gain = math.prod(map(ranges.absmax, operands[:2])) * node.attrs.get("scale", _USUAL_SCALE)
        if (gain := gain * _SCORE_SHARE * _TERM_SHARE) > _MIN_GAIN:
            yield gain, {node} | _back_to_heavy(operands[:2])
    elif op in ("Add", "Sub") and node.output not in masks:
        result = ranges.absmax(node.output)
        if result and (gain := min(map(ranges.absmax, operands)) / result) > _MIN_GAIN:
            yield gain, {node} | _back_to_heavy(operands)


def _offsets(model: Model, ranges: Ranges, masks: set[Value]) -> Iterator[_Place]:
    """Tensors whose elements share a large offset, which leaves few digits for their differences."""
    for value in (*model.graph.inputs, *(v for node in model.graph.walk() for v in node.outputs)):
        stats = ranges.measured.get(value)
        if (
            stats
            and stats.spread
            and value not in masks
            and (gain := stats.absmax / stats.spread) > _MIN_GAIN
        ):
            yield gain, {user for user in value.uses if user.op} | _back_to_heavy([value])


def _back_to_heavy(values: list[Value]) -> set[Node]:
    """The nodes that compute these values, back to and including the nearest heavy ones."""
    return {v.producer for v in upstream(values, through(lambda node: node.op not in HEAVY)) if v.producer}
