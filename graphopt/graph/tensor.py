"""Constant tensors whose bytes are in memory, in a range of a file, or not yet computed."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.errors import ModelError
from graphopt.graph.dtypes import Array, DType

#: Tensors of this many bytes or more stay on disk, and are never cached.
LARGE = 4096
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class FileRange:
    path: Path
    offset: int
    length: int
    #: Keeps a temporary file alive for as long as a tensor lies in it.
    owner: object = field(default=None, compare=False)

    def chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, size):
                wanted = min(size, self.length - start)
                if len(chunk := file.read(wanted)) < wanted:
                    raise ModelError(f"{self.path} became shorter while it was being read")
                yield chunk


@dataclass(frozen=True, slots=True)
class Deferred:
    """Values that are computed each time they are needed, so that only one weight is in memory at once."""

    compute: Callable[[], Array]
    #: How many computations one call sets off.
    steps: int = 1


class Tensor:
    """An immutable constant. Bytes are little-endian and packed as in ONNX's `raw_data`."""

    __slots__ = ("_array", "_digest", "_head", "data", "dtype", "shape", "source")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        data: bytes | Array | FileRange | Deferred,
        source: Any = None,
    ) -> None:
        self.dtype, self.shape, self.data = dtype, shape, data
        #: What the file said of this tensor besides its values, for the writer of the same format.
        self.source = source
        self._array = data if isinstance(data, np.ndarray) else None
        self._digest: bytes | None = None
        self._head: bytes | None = None

    @staticmethod
    def of(values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values, None if dtype is None else dtype.numpy)
        return Tensor(DType.of(array), array.shape, array)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        if self.dtype is DType.STRING:
            return sum(len(text) + 2 for text in self.array().flat)
        return (self.size * self.dtype.bits + 7) // 8

    def array(self) -> Array:
        """The values, which the caller must not change. Strings are `str` objects."""
        if self._array is not None:
            return self._array
        if isinstance(self.data, Deferred):
            return self.data.compute().reshape(self.shape)
        raw = b"".join(self.chunks(max(self.nbytes, 1)))
        if (bits := self.dtype.bits) < 8:
            digits = np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little")[: self.size * bits]
            raw = np.packbits(digits.reshape(-1, bits), axis=1, bitorder="little").tobytes()
        array = np.frombuffer(raw, self.dtype.numpy).reshape(self.shape)
        if len(raw) < LARGE:
            self._array = array
        return array

    def chunks(self, size: int = _CHUNK) -> Iterator[bytes]:
        """The stored bytes, about `size` at a time."""
        if isinstance(self.data, bytes):
            yield self.data
        elif isinstance(self.data, FileRange):
            yield from self.data.chunks(size)
        elif self.dtype is DType.STRING:
            yield repr(self.array().tolist()).encode()
        elif (bits := self.dtype.bits) < 8:
            codes = np.ascontiguousarray(self.array()).reshape(-1, 1).view(np.uint8)
            digits = np.unpackbits(codes, axis=1, count=bits, bitorder="little")
            yield np.packbits(digits, bitorder="little").tobytes()
        elif (array := self.array()).nbytes <= size:
            yield array.tobytes()
        else:
            while len(array) == 1 and array.ndim > 1:
                array = array[0]
            rows = max(1, size * len(array) // array.nbytes)
            for start in range(0, len(array), rows):
                yield array[start : start + rows].tobytes()

    def digest(self) -> bytes:
        """Equal for two tensors of one type and shape exactly when their bits are."""
        if self._digest is None:
            hasher = hashlib.sha256()
            for chunk in self.chunks():
                hasher.update(chunk)
            self._digest = hasher.digest()
        return self._digest

    def head(self) -> bytes:
        """The first bytes, which tell most tensors apart without reading them."""
        if self._head is None:
            self._head = next(self.chunks(256), b"")[:256]
        return self._head
