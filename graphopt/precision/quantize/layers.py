"""Find a model's float weights and the nodes that read them, and describe the forms that they can take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.precision.quantize.building import Builder

#: A weight with fewer elements is not worth the nodes that decode it.
_LEAST = 1024
#: The inputs at which each operator takes weights.
_WEIGHTS = {
    "Conv": (1,), "ConvTranspose": (1,), "Gather": (0,), "Gemm": (1,), "GRU": (1, 2), "LSTM": (1, 2),
    "MatMul": (1,), "RNN": (1, 2),
}  # fmt: skip
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}

#: Builds the nodes for one reader of the weights, which has them at this input. Returns the value that the
#: nodes replace, and their result.
Build = Callable[[Builder, Node, int], tuple[Value, Value]]


class Kind(Enum):
    """The forms that a layer can take, with what the report calls them."""

    STORED_4 = "4 bits in the file only"
    BLOCKS_4 = "4 bits"
    STATIC = "8 bits with fixed ranges"
    DYNAMIC = "8 bits"
    DYNAMIC_ROWS = "8 bits with a range for each row"
    BLOCKS_8 = "8 bits in blocks"
    STORED_8 = "8 bits in the file only"
    FLOAT = "float"

    @property
    def bits(self) -> int:
        return 32 if self is Kind.FLOAT else 4 if self in (Kind.STORED_4, Kind.BLOCKS_4) else 8


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    kind: Kind
    nbytes: int
    #: The estimated time of a run, in that of one float32 multiplication within a large product.
    time: float
    #: The mean squared error of the layer's own results, relative to their size.
    noise: float
    build: Build


@dataclass(eq=False)
class Layer:
    """One weight.

    As a matrix it has a row for each input, and a column for each output or each row of a table.
    """

    weight: Value
    #: The nodes that read it, and at which input. A tied table's linear layer reads it through a Transpose.
    readers: list[tuple[Node, int]]
    #: Whether the matrix is the weight as it is stored. Otherwise its columns lie along the weight's first
    #: axis.
    is_direct: bool
    time: float = 0.0
    forms: list[Form] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.readers[-1][0].name or self.weight.name

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.weight.const is not None
        return self.weight.const.shape

    @property
    def nbytes(self) -> int:
        return 4 * int(np.prod(self.shape))

    def matrix(self) -> Array:
        assert self.weight.const is not None
        array = self.weight.const.array()
        if self.is_direct:
            return array.reshape(-1, self.shape[-1])
        return array.reshape((self.shape[0], -1) if self.is_convolution else (-1, self.shape[-1])).T

    @property
    def is_convolution(self) -> bool:
        return self.readers[0][0].op in ("Conv", "ConvTranspose")

    @property
    def products(self) -> list[Node]:
        """The readers that multiply rows with the matrix, if all others only look up its columns."""
        found = [node for node, _ in self.readers if self._multiplies(node)]
        others = (node for node, _ in self.readers if node not in found)
        return found if all(self.looks_up(node) for node in others) else []

    def _multiplies(self, node: Node) -> bool:
        if node.op not in ("MatMul", "Gemm") or len(self.shape) != 2:
            return False
        is_plain = all(node.attrs.get(name, usual) == usual for name, usual in _PLAIN_GEMM.items())
        return is_plain and _reads_as_stored(node, self.weight) == self.is_direct

    def looks_up(self, node: Node) -> bool:
        """Whether the node picks columns of the matrix, by indices of a known rank."""
        indices = node.input(1)
        is_table = node.op == "Gather" and len(self.shape) == 2 and not self.is_direct
        return (
            is_table
            and bool(node.inputs[0] and node.inputs[0].const)
            and node.attrs.get("axis", 0) == 0
            and bool(indices and indices.shape is not None)
        )


def find_layers(model: Model) -> list[Layer]:
    """The float32 weights that only layers read.

    Quantized ones are no such constants, and so stay as they are.
    """
    layers = []
    for weight in model.constants():
        tensor = weight.const
        if tensor and tensor.dtype is DType.FLOAT32 and len(tensor.shape) >= 2 and tensor.size >= _LEAST:
            direct = [(node, k) for node in weight.uses for k, v in enumerate(node.inputs) if v is weight]
            readers = [each for node, k in direct for each in _through_transpose(node, k)]
            if readers and not weight.pinned and all(_takes_weights(node, k) for node, k in readers):
                readers.sort(key=lambda each: (each[0].op != "Gather", each[0].rank))
                first = readers[0][0]
                is_direct = first.op in ("MatMul", "Gemm") and _reads_as_stored(first, weight)
                layers.append(Layer(weight, readers, is_direct))
    return layers


def _reads_as_stored(product: Node, weight: Value) -> bool:
    """A Transpose before the product and its `transB` cancel."""
    return (product.inputs[1] is weight) != bool(product.attrs.get("transB"))


def _through_transpose(node: Node, place: int) -> list[tuple[Node, int]]:
    if node.qualified != "Transpose" or node.attrs.get("perm") != (1, 0) or node.pinned:
        return [(node, place)]
    return [(user, k) for user in node.output.uses for k, v in enumerate(user.inputs) if v is node.output]


def _takes_weights(node: Node, place: int) -> bool:
    is_free = not (node.pinned or node.malformed or any(value.pinned for value in node.outputs))
    return is_free and place in _WEIGHTS.get(node.qualified, ())


def bias_after(node: Node) -> tuple[Node, Value] | None:
    """The node that alone reads a product and adds a constant row to it, and that row."""
    add = node.only_reader()
    if add is None or add.qualified not in ("Add", "Sum") or len(add.inputs) != 2:
        return None
    rows = [v for v in add.inputs if v and v.const and v.const.shape == (node.output.shape or ())[-1:] != ()]
    return (add, rows[0]) if rows and not (add.pinned or add.output.pinned) else None
