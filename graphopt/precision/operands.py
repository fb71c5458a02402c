"""Which of a node's values change type with it, and walks along them."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import (
    HEAVY,
    having,
    is_random,
)
from graphopt.graph.signatures import signature_of
from graphopt.graph.tensor import Tensor

#: Their first operand may have any float type, whatever the node's other values have.
_INDIFFERENT = having(Trait.ANY_TYPE)
#: Their results' types are tied to subgraphs, containers, attributes or bit patterns.
_FIXED_TYPE = having(Kind.CONTROL, Kind.CONTAINER, Trait.FIXED_TYPE)
#: Operands that are settings, and have a type of their own.
_SETTINGS = {("Dropout", 1), ("Resize", 1)}


@dataclass(frozen=True, slots=True)
class Slots:
    """The places of the inputs and outputs that share a node's working type."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def slots_of(node: Node, opset: int, source: DType, target: DType) -> Slots | None:
    """None if the node does not work in `source`, or cannot work in `target`."""
    schema = signature_of(node, opset)
    if schema is None or node.pinned or is_rigid(node) or any(value.pinned for value in node.outputs):
        return None
    inputs = []
    for index, value in enumerate(node.inputs):
        if value is None or is_indifferent(node, index) or (node.op, index) in _SETTINGS:
            continue
        if (formal := schema.formal(index)) is None:
            return None
        allowed = schema.types[formal.type]
        if target in allowed and not value.dtype:
            return None
        if value.dtype is source and target in allowed:
            inputs.append(index)
        elif value.dtype is source and not index:
            return None
    outputs = []
    bound = {formal.type for index in inputs if (formal := schema.formal(index))}
    for index, value in enumerate(node.outputs):
        variable = schema.outputs[min(index, len(schema.outputs) - 1)].type
        if value.dtype is source and target in schema.types[variable]:
            if variable in bound or node.op in ("Cast", "ConstantOfShape"):
                outputs.append(index)
            elif node.op != "LayerNormalization":  # whose statistics take their type from an attribute
                return None
        elif value.dtype is source and not index:
            return None
    return Slots(tuple(inputs), tuple(outputs)) if inputs or outputs else None


def is_rigid(node: Node) -> bool:
    """A random operator would draw other numbers in another type."""
    return node.op in _FIXED_TYPE or is_random(node)


def is_indifferent(node: Node, index: int) -> bool:
    return not index and node.op in _INDIFFERENT and not node.domain and not node.pinned


def operator(node: Node | None) -> str:
    """The name of a standard operator, and otherwise nothing."""
    return "" if node is None or node.domain else node.op


def floats_read(node: Node) -> list[Value]:
    """The float operands whose elements matter."""
    if operator(node) in ("Shape", "Size"):
        return []
    operands = node.inputs[:1] if operator(node) == "CastLike" else node.inputs
    return [value for value in operands if value is not None and value.dtype in FLOATS]


def floats_made(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.dtype in FLOATS]


def stored(value: Value | None) -> Tensor | None:
    """A constant, or what a ConstantOfShape fills its result with."""
    if value is None or value.producer is None:
        return value.const if value else None
    fill = value.producer.attrs.get("value") if operator(value.producer) == "ConstantOfShape" else None
    return fill if isinstance(fill, Tensor) else None


def is_layer(node: Node) -> bool:
    """Whether a node applies learned weights, as opposed to a vector of frequencies, say."""
    shapes = [value.shape or () for value in floats_read(node) if value.producer is None]
    weighted = any(sum(size != 1 for size in shape) > 1 for shape in shapes)
    return weighted and (node.op in HEAVY or node.op == "Gather")


#: The operands of a node that a walk follows.
Edges = Callable[[Node], Sequence[Value]]


def through(accepts: Callable[[Node], bool]) -> Edges:
    return lambda node: floats_read(node) if accepts(node) else ()


def among(ops: Container[str]) -> Edges:
    return through(lambda node: operator(node) in ops)


def downstream(seeds: Iterable[Value], edges: Edges = floats_read) -> set[Value]:
    """The seeds, and the floats that are computed from them."""
    return _closure(
        seeds, lambda v: (made for node in v.uses if v in edges(node) for made in floats_made(node))
    )


def upstream(seeds: Iterable[Value], edges: Edges) -> set[Value]:
    """The seeds, and the floats that they are computed from."""
    return _closure(seeds, lambda value: edges(value.producer) if value.producer else ())


def _closure(seeds: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(seeds)
    pending = [*found]
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found
