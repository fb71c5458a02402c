"""Which of a node's values change type with it, and how to follow float values through the graph."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import HEAVY, having, is_random
from graphopt.graph.signatures import signature_of
from graphopt.graph.tensor import Tensor
from graphopt.graph.traversal import reachable

#: These operators read their operand's shape and not its elements.
READS_SHAPE = frozenset({"Shape", "Size"})
_ANY_TYPE = having(Trait.ANY_TYPE)
#: The types of these operators' results are tied to subgraphs, containers, attributes or bit patterns.
_FIXED_TYPE = having(Kind.CONTROL, Kind.CONTAINER, Trait.FIXED_TYPE)
#: Operands that are settings, and have a type of their own.
_SETTINGS = {("Dropout", 1), ("Resize", 1)}


@dataclass(frozen=True, slots=True)
class Slots:
    """The places of the inputs and outputs that share a node's working type."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def slots_of(node: Node, opset: int, source: DType, target: DType) -> Slots | None:
    """The values to retype, or None if the node does not work in `source` or cannot work in `target`."""
    schema = signature_of(node, opset)
    if schema is None or node.pinned or has_fixed_type(node) or any(value.pinned for value in node.outputs):
        return None
    inputs = []
    for index, value in enumerate(node.inputs):
        if value is None or takes_any_type(node, index) or (node.op, index) in _SETTINGS:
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


def has_fixed_type(node: Node) -> bool:
    """Whether a node's type cannot change. A random operator would draw other numbers in another type."""
    return node.op in _FIXED_TYPE or is_random(node)


def takes_any_type(node: Node, index: int) -> bool:
    return not index and node.op in _ANY_TYPE and not node.domain and not node.pinned


def standard_op(node: Node | None) -> str:
    """A node's operator if it is a standard one, and otherwise the empty string."""
    return "" if node is None or node.domain else node.op


def float_inputs(node: Node) -> list[Value]:
    """The float operands whose elements matter."""
    if standard_op(node) in READS_SHAPE:
        return []
    operands = node.inputs[:1] if standard_op(node) == "CastLike" else node.inputs
    return [value for value in operands if value is not None and value.dtype in FLOATS]


def float_outputs(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.dtype in FLOATS]


def constant_of(value: Value | None) -> Tensor | None:
    """A constant, or what a ConstantOfShape fills its result with."""
    if value is None or value.producer is None:
        return value.const if value else None
    fill = value.producer.attrs.get("value") if standard_op(value.producer) == "ConstantOfShape" else None
    return fill if isinstance(fill, Tensor) else None


def is_layer(node: Node) -> bool:
    """Whether a node applies learned weights, as opposed to a vector of frequencies, say."""
    shapes = [value.shape or () for value in float_inputs(node) if value.producer is None]
    weighted = any(sum(size != 1 for size in shape) > 1 for shape in shapes)
    return weighted and (node.op in HEAVY or node.op == "Gather")


#: The operands of a node that a walk follows.
Edges = Callable[[Node], Sequence[Value]]


def through(accepts: Callable[[Node], bool]) -> Edges:
    return lambda node: float_inputs(node) if accepts(node) else ()


def among(ops: Container[str]) -> Edges:
    return through(lambda node: standard_op(node) in ops)


def downstream(seeds: Iterable[Value], edges: Edges = float_inputs) -> set[Value]:
    """The seeds, and the floats that are computed from them."""
    return reachable(
        seeds, lambda v: (made for node in v.uses if v in edges(node) for made in float_outputs(node))
    )


def upstream(seeds: Iterable[Value], edges: Edges) -> set[Value]:
    """The seeds, and the floats that they are computed from."""
    return reachable(seeds, lambda value: edges(value.producer) if value.producer else ())
