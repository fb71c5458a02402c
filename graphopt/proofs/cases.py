"""A model of a rule's left side, with what a test must know to feed it."""

import math
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.records import BROADCASTING, MOVING
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.signatures import MOVED, signature_of, versions
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.promotion.validity import well_typed

#: A name is a dynamic size.
Sizes: TypeAlias = tuple[int | str, ...]

_MAX_ELEMENTS = 1 << 18
_NEGATIVE_AXES_FROM = 11
_INDEX_TYPES = frozenset({DType.INT32, DType.INT64})


@dataclass(slots=True)
class Case:
    model: Model
    #: Each input's shape, which its port may keep to itself.
    shapes: dict[str, Sizes]
    #: For some dynamic sizes, one at which the model runs.
    sizes: dict[str, int] = field(default_factory=dict)
    #: The values of the inputs that only certain ones suit, such as a Reshape's target.
    fixed: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(model: Model) -> "Case":
        ports = model.graph.input_ports
        return Case(model, {port.name: tuple(d or 0 for d in port.shape or ()) for port in ports})

    def copy(self) -> "Case":
        return Case(self.model.clone(), dict(self.shapes), dict(self.sizes), dict(self.fixed))

    def usual_sizes(self) -> dict[str, int]:
        names = sorted({d for shape in self.shapes.values() for d in shape if isinstance(d, str)})
        return {name: self.sizes.get(name, 3 + k) for k, name in enumerate(names)}

    def shapes_at(self, sizes: dict[str, int]) -> dict[str, tuple[int, ...]]:
        return {
            name: tuple(sizes[d] if isinstance(d, str) else d for d in shape)
            for name, shape in self.shapes.items()
        }

    def is_argument(self, value: Value) -> bool:
        """Whether a value gives axes, indices, sizes or scales, and is no data."""
        for node in value.uses:
            if node.op == "Range" or (node.op in ("Resize", "Upsample") and node.input(0) is not value):
                return True
            if value.dtype not in _INDEX_TYPES or not (schema := signature_of(node, self.model.opset)):
                continue
            for formal, operand in schema.pairs(node):
                if operand is value and schema.types[formal.type] <= _INDEX_TYPES:
                    return True
            if (node.op in MOVING or node.op in BROADCASTING) and self.is_argument(node.output):
                return True
        return False

    def settle(self) -> None:
        """Infer the model after a change. Raises `UnknownError` if it is plainly invalid."""
        graph = self.model.graph
        outputs = [value for node in graph.nodes for value in node.outputs]
        Editor(self.model, Constraints(), Log()).release(outputs, [*graph.nodes])
        kept = [k for k, value in enumerate(graph.inputs) if value.uses]
        graph.inputs, graph.input_ports = (
            [graph.inputs[k] for k in kept],
            [graph.input_ports[k] for k in kept],
        )
        self.shapes = {port.name: self.shapes[port.name] for port in graph.input_ports}
        self.fixed = {name: array for name, array in self.fixed.items() if name in self.shapes}
        infer(self.model)
        require(all(_is_well_formed(node, self.model.opset) for node in graph.nodes))
        pairs = zip(graph.outputs, graph.output_ports, strict=True)
        graph.output_ports = [
            replace(port, dtype=value.dtype, item=value.item) if value.dtype or value.item else port
            for value, port in pairs
        ]

    def concrete(self, shapes: dict[str, tuple[int, ...]]) -> Model:
        """An inferred copy whose inputs have these shapes, and whose fixed inputs are constants."""
        model = self.model.clone()
        graph = model.graph
        graph.input_ports = [replace(port, shape=shapes[port.name]) for port in graph.input_ports]
        for value, port in zip(graph.inputs, graph.input_ports, strict=True):
            if port.name in self.fixed:
                value.replace_with(constant(Tensor.of(self.fixed[port.name])))
        infer(model)
        return model

    def is_sound(self) -> bool:
        """Whether every value is small enough for a quick run, as far as inference can tell."""
        try:
            graph = self.concrete(self.shapes_at(self.usual_sizes())).graph
        except UnknownError:
            return False
        values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
        shapes = [[d for d in value.shape or () if isinstance(d, int) and d] for value in values]
        return all(math.prod(shape) <= _MAX_ELEMENTS for shape in shapes)


def _is_well_formed(node: Node, opset: int) -> bool:
    if not versions(node.qualified):
        return True
    schema = signature_of(node, opset)
    if schema is None or node.malformed or not node.attrs.keys() <= schema.attrs.keys():
        return False
    if node.op in MOVED and opset < MOVED[node.op][0]:
        places = MOVED[node.op][1].values()
        if any(k and v and (v.const is None or k not in places) for k, v in enumerate(node.inputs)):
            return False
    if opset < _NEGATIVE_AXES_FROM and node.attrs.get("axis", 0) < 0:
        return False
    return well_typed(node, opset)
