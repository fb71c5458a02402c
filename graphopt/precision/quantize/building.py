"""Add the nodes of a quantized layer, and keep its integers in a scratch file."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from graphopt.formats.files import Scratch
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Value, constant
from graphopt.graph.tensor import LARGE, Tensor
from graphopt.rewrites.draft import Draft

_T = TypeVar("_T")
#: onnxruntime maps a weight from a file, and reads it with aligned loads.
_ALIGNMENT = 4096


class ArrayFile:
    """Holds every form of every layer on disk, for as long as a tensor of it is in use."""

    def __init__(self) -> None:
        self._folder = Scratch()

    def keep(self, array: Array, dtype: DType | None = None, shape: tuple[int, ...] | None = None) -> Tensor:
        """With `dtype` and `shape`, the array holds that tensor's packed bytes."""
        array = np.ascontiguousarray(array)
        data = array.tobytes() if array.nbytes < LARGE else self._folder.append([array.data], _ALIGNMENT)
        return Tensor(dtype or DType.of(array), shape or array.shape, data)


@dataclass(slots=True)
class Builder:
    """Unlike a rule's draft it computes nothing ahead, which would undo the quantization."""

    draft: Draft
    #: What several readers share: constants, decoded weights and quantized inputs.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    #: Where nodes of constants alone go. The branches of an If then share them.
    outer: "Builder | None" = None

    def add(self, op: str, *operands: Any, **keywords: Any) -> Value:
        return self.several(op, 1, *operands, **keywords)[0]

    def several(self, op: str, count: int, *operands: Any, **keywords: Any) -> list[Value]:
        """A Tensor among the operands becomes a constant, which is stored once."""
        given = [self._constant(x) if isinstance(x, Tensor) else x for x in operands]
        return self.draft.add_node(op, given, keywords, count).outputs

    def _constant(self, tensor: Tensor) -> Value:
        return self.once(tensor, lambda: constant(tensor))

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self.shared:
            self.shared[key] = make()
        found: _T = self.shared[key]
        return found

    def decoded(self, key: Hashable, make: Callable[["Builder"], Value]) -> Value:
        """A value of constants alone, which a runtime computes as it loads the model."""
        return self.once(key, lambda: make(self.outer or self))
