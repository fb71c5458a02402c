"""The forms that quantize only weights, with a scale for each block of them."""

from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import rank_of
from graphopt.graph.tensor import Tensor
from graphopt.precision.quantize.building import ArrayFile, Builder
from graphopt.precision.quantize.layers import Layer
from graphopt.precision.quantize.rounding import Rounded

#: The sizes of a block that runtimes take, the preferred one first.
_BLOCKS = {8: (64, 128, 32, 16), 4: (64, 32, 128, 16)}
#: MatMulNBits may round its input to 8 bits in each block, which is what makes it fast.
_IN_INTEGERS = 4


def block_for(depth: int, bits: int) -> int:
    """Where no usual size divides a column, it is one block."""
    return next((size for size in _BLOCKS[bits] if depth % size == 0), depth)


def runs_in_blocks(depth: int, bits: int) -> bool:
    return block_for(depth, bits) in _BLOCKS[bits]


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """Codes by column, block and place, as MatMulNBits takes them: unsigned, and two to a byte at 4 bits."""

    layer: Layer
    bits: int
    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(layer: Layer, rounded: Rounded, bits: int, scratch: ArrayFile) -> "Blocks":
        codes = (rounded.codes.T.view(np.uint8) + np.uint8(2 ** (bits - 1))).reshape(
            *rounded.scales.T.shape, -1
        )
        return Blocks(
            layer, bits, scratch.keep(_packed(codes) if bits == 4 else codes), scratch.keep(rounded.scales.T)
        )

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @property
    def _block(self) -> int:
        return self.codes.shape[2] * 8 // self.bits

    def stored(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        """The reader as it is, on weights that the runtime decodes as it loads the model."""
        if self.layer.looks_up(node):
            return self._lookup(build, node)
        weights = build.decoded(self, self._weights)
        if (given := node.inputs[place]) and given.const is None:
            weights = build.decoded((self, "transposed"), lambda b: b.add("Transpose", weights, perm=(1, 0)))
        operands = [weights if k == place else value for k, value in enumerate(node.inputs)]
        root = build.draft.root
        twin = root.graph.add(node.op, operands, dict(node.attrs), outputs=len(node.outputs), near=root)
        build.draft.adopt(twin)
        twin.omitted = node.omitted
        return node.output, twin.output

    def computed(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        """As onnxruntime's MatMulNBits, which keeps the weights small in memory too."""
        if self.layer.looks_up(node):
            return self._lookup(build, node)
        width, count, _ = self.codes.shape
        result = build.add(
            "com.microsoft.MatMulNBits", node.inputs[0], self.codes, self.scales,
            K=count * self._block, N=width, bits=self.bits, block_size=self._block,
            accuracy_level=_IN_INTEGERS,
        )  # fmt: skip
        return node.output, _with_third(build, node, result)

    def _weights(self, build: Builder) -> Value:
        columns, shape = self._decoded(build, self.codes, self.scales, 1), self.layer.shape
        if self.layer.is_direct:
            columns = build.add("Transpose", columns, perm=(1, 0))
        return columns if columns.shape == shape else build.add("Reshape", columns, shape)

    def _lookup(self, build: Builder, node: Node) -> tuple[Value, Value]:
        """Only the columns that are asked for are decoded."""
        codes, scales = (build.add("Gather", table, node.inputs[1]) for table in (self.codes, self.scales))
        return node.output, self._decoded(build, codes, scales, rank_of(node.inputs[1]))

    def _decoded(self, build: Builder, codes: Value | Tensor, scales: Value | Tensor, rank: int) -> Value:
        """`rank` axes come before that of the blocks."""
        numbers = build.add("Cast", codes, to=DType.FLOAT32)
        if self.bits == 4:
            numbers = build.add("Unsqueeze", numbers, (rank + 2,))
            high = build.add("Floor", build.add("Mul", numbers, 1 / 16))
            both = build.add(
                "Concat", build.add("Sub", numbers, build.add("Mul", high, 16)), high, axis=rank + 2
            )
            numbers = build.add("Reshape", both, (*[0] * (rank + 1), self._block))
        centred = build.add("Sub", numbers, 2 ** (self.bits - 1))
        scaled = build.add("Mul", centred, build.add("Unsqueeze", scales, (rank + 1,)))
        return build.add("Reshape", scaled, (*[0] * rank, self.codes.shape[1] * self._block))


@dataclass(frozen=True, slots=True, eq=False)
class StandardBlocks:
    """4-bit codes as DequantizeLinear takes them from opset 21 on. Runtimes fuse that with the MatMul."""

    codes: Tensor
    scales: Tensor

    @staticmethod
    def of(rounded: Rounded, scratch: ArrayFile) -> "StandardBlocks":
        packed = _packed(rounded.codes.view(np.uint8).reshape(-1) & 15)
        return StandardBlocks(
            scratch.keep(packed, DType.INT4, rounded.codes.shape), scratch.keep(rounded.scales)
        )

    def computed(self, build: Builder, node: Node, place: int) -> tuple[Value, Value]:
        block = self.codes.shape[0] // self.scales.shape[0]
        weights = build.add("DequantizeLinear", self.codes, self.scales, axis=0, block_size=block)
        return node.output, _with_third(build, node, build.add("MatMul", node.inputs[0], weights))


def _packed(codes: Array) -> Array:
    return np.asarray(codes[..., ::2] | (codes[..., 1::2] << 4))


def _with_third(build: Builder, node: Node, product: Value) -> Value:
    return build.add("Add", product, node.input(2)) if node.input(2) else product
