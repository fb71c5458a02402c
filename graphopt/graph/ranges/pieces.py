"""Cut a range into pieces, for a formula such as `x * x - x + 1` that reads one value several times."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphopt.graph.ir import Node, Value
from graphopt.graph.ranges.interval import Range, between

_PIECES, _MAX_NODES = 2048, 24


def sole_operand(
    node: Node, original: Callable[[Value], Value], is_plain: Callable[[Node], bool]
) -> Value | None:
    """The nearest value that the node is an elementwise function of, and reads along several ways."""
    frontier, has_forked = {node.output}, False
    for _ in range(_MAX_NODES):
        steps = [value.producer for value in frontier if value.producer and is_plain(value.producer)]
        if not steps:
            return None
        last = max(steps, key=lambda step: step.rank)
        operands = [original(x) for x in last.inputs if x]
        if any(x.const and x.const.size != 1 for x in operands):
            return None
        frontier = frontier - {last.output} | {x for x in operands if not x.const}
        if has_forked and len(frontier) == 1:
            return frontier.pop()
        has_forked |= len(frontier) > 1
    return None


def pieces(x: Range) -> Range:
    """A finite range as narrow ones, side by side along one axis."""
    edges = np.linspace(x.lowest, x.highest, _PIECES + 1)
    return replace(between(edges[:-1], edges[1:], least=x.least.min()), spoilt=x.spoilt, causes=x.causes)
