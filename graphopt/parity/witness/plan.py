"""Decide from the analysis what a search pursues, watches and tries first."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Node, Value
from graphopt.graph.ranges.analysis import Analysis
from graphopt.parity.witness.goals import Goal, goals_of
from graphopt.parity.witness.space import Space
from graphopt.parity.witness.tape import (
    MAX_ELEMENTS,
    NUMBERS,
    Tape,
    cone_of,
    elements,
    tape_of,
    values_of,
    varying_values,
)
from graphopt.parity.witness.watcher import Watcher, watcher_for
from graphopt.runtimes.executor import Executor

_MAX_GOALS, _MAX_HINTS = 24, 32
#: A constant with more elements is a weight, and no threshold.
_SMALL = 4


@dataclass(frozen=True, slots=True)
class Plan:
    goals: tuple[Goal, ...]
    tape: Tape
    watcher: Watcher
    hints: tuple[float, ...]


def plan_for(executor: Executor, analysis: Analysis, spaces: Sequence[Space]) -> Plan:
    model = analysis.model
    varying = varying_values(model, {block.name for space in spaces for block in space.blocks})
    size = _dynamic_size(analysis, spaces)
    found = (
        (value, goal) for value, goal in goals_of(analysis) if value in varying and value.dtype in NUMBERS
    )
    goals = [*itertools.islice(found, _MAX_GOALS)]
    ends = [value for value, _ in goals]
    cone = cone_of(ends, varying, size)
    results = [v for node in analysis.doubts() if node.graph is model.graph for v in node.outputs[:1]]
    watched = _fitting([*ends, *(v for v in results if v.dtype in FLOATS)], size)
    watched += values_of(node for node in model.graph.nodes if node in cone)
    return Plan(
        tuple(goal for _, goal in goals),
        tape_of(model, cone, varying),
        watcher_for(executor, model, [value for value in dict.fromkeys(watched) if value.producer]),
        hints_of(analysis),
    )


def hints_of(analysis: Analysis) -> tuple[float, ...]:
    """The graph's small constants and their opposites, which are where `x - c` or a threshold turns."""
    found = (
        x for node in analysis.model.graph.walk() for number in _numbers(node) for x in (number, -number)
    )
    return tuple(dict.fromkeys(found))[:_MAX_HINTS]


def _numbers(node: Node) -> list[float]:
    tensors = [value.const for value in node.inputs if value and value.const and value.const.size <= _SMALL]
    if node.op != "Equal":  # other integers are mostly axes and sizes
        tensors = [tensor for tensor in tensors if tensor.dtype in FLOATS]
    numbers = (float(x) for tensor in tensors if tensor.dtype in NUMBERS for x in tensor.array().flat)
    return [x for x in numbers if math.isfinite(x)]


def _fitting(values: Iterable[Value], dynamic_size: int) -> list[Value]:
    found, room = [], MAX_ELEMENTS
    for value in dict.fromkeys(values):
        if (size := elements(value, dynamic_size)) <= room:
            found.append(value)
            room -= size
    return found


def _dynamic_size(analysis: Analysis, spaces: Sequence[Space]) -> int:
    """A typical size of a dynamic axis: the largest geometric mean of those of an input."""
    means = [1.0]
    for space in spaces:
        for port in analysis.model.graph.input_ports:
            pairs = zip(port.shape or (), getattr(space.ordinary.get(port.name), "shape", ()), strict=False)
            if sizes := [size for declared, size in pairs if not isinstance(declared, int)]:
                means.append(math.prod(sizes) ** (1 / len(sizes)))
    return math.ceil(max(means))
