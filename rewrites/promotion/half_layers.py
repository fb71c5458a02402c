"""Where promotion stops in a half-precision model: at the layers that hold its weights.

One float32 value, such as that of a Cast which a converter overlooked, would otherwise widen every weight
after it. PyTorch refuses mixed floats in these layers, so there is no PyTorch result to match.
"""

from collections.abc import Collection

from graphopt.graph.dtypes import FLOATS, HALVES, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import having

LAYERS = having(Trait.WEIGHTED)


class HalfLayers:
    """Made from a sorted model before it is mended."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        ports = zip(graph.inputs, graph.input_ports, strict=True)
        #: Constants, inputs with defaults, and what is computed from those alone.
        self._weights = {*model.constants(), *(value for value, port in ports if port.default is not None)}
        #: The types that the file gives to values other than weights. A float32 model may store its
        #: weights in half precision, and then it is right to widen them.
        self._stated = {p.dtype for p in (*graph.input_ports, *graph.output_ports) if p.default is None}
        for node in graph.walk():
            if node.inputs and not node.subgraphs() and self._weights.issuperset(filter(None, node.inputs)):
                self._weights.update(node.outputs)
                continue
            self._stated.update(value.source.dtype for value in node.outputs if value.source)
            if node.op == "Cast" and type(code := node.attrs.get("to")) is int:
                self._stated.add(DType.from_code(code))
        outputs = zip(graph.outputs, graph.output_ports, strict=True)
        self._wide_outputs = {value for value, port in outputs if port.dtype in FLOATS - HALVES}

    def kept_type(self, node: Node, operands: Collection[Value]) -> DType:
        """The half type that a layer keeps, or UNKNOWN if its operands are promoted as usual."""
        if not self._wide_outputs.isdisjoint(node.outputs):
            return DType.UNKNOWN
        # The weights with the most dimensions decide: a matrix does, and its bias does not.
        weights = [v for v in operands if v in self._weights and v.dtype in FLOATS and v.shape != ()]
        top = max(map(_rank, weights), default=0)
        types = {value.dtype for value in weights if _rank(value) == top}
        return min(types) if len(types) == 1 and types <= HALVES & self._stated else DType.UNKNOWN


def _rank(value: Value) -> int:
    return 2 if value.shape is None else len(value.shape)
