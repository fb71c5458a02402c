"""Add the nodes of a quantized layer, and keep its integers in a scratch file."""

import tempfile
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Value, constant
from graphopt.graph.tensor import LARGE, FileRange, Tensor
from graphopt.rewrites.draft import Draft

_T = TypeVar("_T")
#: onnxruntime maps a weight from a file, and reads it with aligned loads.
_ALIGNMENT = 4096


class Scratch:
    """Holds every form of every layer on disk, for as long as a tensor of it is in use."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True)
        self._path = Path(self._folder.name, "forms")

    def keep(self, array: Array, dtype: DType | None = None, shape: tuple[int, ...] | None = None) -> Tensor:
        """With `dtype` and `shape`, the array holds that tensor's packed bytes."""
        array = np.ascontiguousarray(array)
        data: bytes | FileRange = array.tobytes() if array.nbytes < LARGE else self._written(array)
        return Tensor(dtype or DType.of(array), shape or array.shape, data)

    def _written(self, array: Array) -> FileRange:
        with self._path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(array.data)
        return FileRange(self._path, offset, array.nbytes, self._folder)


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
