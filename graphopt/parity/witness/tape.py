"""Record the nodes between the inputs and the goals in a form that can be sent to the worker."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from graphopt.graph.dtypes import FLOATS, INTEGERS, Array, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import record_of
from graphopt.graph.traversal import reachable
from graphopt.runtimes.executor import key

NUMBERS = FLOATS | INTEGERS | {DType.BOOL}
#: The worker holds every operand on a tape at once. They may have this many elements in all.
MAX_ELEMENTS = 1 << 24


@dataclass(frozen=True, slots=True)
class Call:
    """One node. Its values go by their keys, and an omitted operand by an empty one."""

    op: str
    kind: Kind
    opset: int
    attrs: Mapping[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The positions of the operands that depend on an input which varies.
    varying: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Tape:
    calls: tuple[Call, ...]
    constants: Mapping[str, Array]


def varying_values(model: Model, names: Collection[str]) -> set[Value]:
    """The values of the main graph whose elements depend on those of these inputs."""
    graph = model.graph
    found = {value for value, port in zip(graph.inputs, graph.input_ports, strict=True) if port.name in names}
    for node in graph.nodes:
        if Trait.READS_SHAPE not in record_of(node).traits and found.intersection(node.reads()):
            found.update(node.outputs)
    return found


def cone_of(ends: Iterable[Value], varying: set[Value], dynamic_size: int) -> set[Node]:
    """The nodes that lead to these values, for as many of the values as fit on a tape."""
    cone: set[Node] = set()

    def producers(values: Iterable[Value | None]) -> list[Node]:
        return [v.producer for v in values if v and v.producer and v in varying and v.producer not in cone]

    room = MAX_ELEMENTS
    for end in ends:
        more = reachable(producers([end]), lambda node: producers(node.inputs))
        size = sum(elements(value, dynamic_size) for value in values_of(more))
        if size <= room:
            cone, room = cone | more, room - size
    return cone


def values_of(nodes: Iterable[Node]) -> list[Value]:
    found = (value for node in nodes for value in (*node.inputs, *node.outputs))
    return [*{value: None for value in found if value and value.dtype in NUMBERS and value.uses}]


def elements(value: Value, dynamic_size: int) -> int:
    """An estimate, where the shape is dynamic."""
    return math.prod(size if isinstance(size, int) else dynamic_size for size in value.shape or ())


def tape_of(model: Model, cone: set[Node], varying: set[Value]) -> Tape:
    graph = model.graph
    calls = tuple(
        Call(
            node.qualified,
            record_of(node).kind,
            model.opset,
            {name: a for name, a in node.attrs.items() if isinstance(a, int | float | str | tuple)},
            tuple(key(value) if value else "" for value in node.inputs),
            tuple(map(key, node.outputs)),
            tuple(k for k, value in enumerate(node.inputs) if value in varying),
        )
        for node in graph.nodes
        if node in cone
    )
    defaults = {value: port.default for value, port in zip(graph.inputs, graph.input_ports, strict=True)}
    tensors = {key(value): value.const or defaults.get(value) for value in values_of(cone)}
    return Tape(calls, {name: tensor.array() for name, tensor in tensors.items() if tensor})
