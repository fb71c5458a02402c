"""Convert constants to another float type, one at a time."""

from collections.abc import Iterator

import numpy as np

from graphopt.formats.files import Scratch
from graphopt.graph.dtypes import HALVES, LARGEST, Array, DType
from graphopt.graph.tensor import LARGE, Deferred, Tensor

_PIECE = 1 << 20


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    steps = tensor.data.steps + 1 if isinstance(tensor.data, Deferred) else 1
    later = Deferred(lambda: _cast(tensor.array(), dtype), steps)
    return Tensor(dtype, tensor.shape, later.compute() if tensor.nbytes < LARGE else later)


class WeightCache:
    """Converts each weight once, into a scratch file that trial runs map and the writer copies from."""

    def __init__(self) -> None:
        self._folder = Scratch()
        self._done: dict[tuple[Tensor, DType], Tensor] = {}

    def __call__(self, tensor: Tensor, dtype: DType) -> Tensor:
        if tensor.nbytes < 2 * LARGE:
            return converted(tensor, dtype)
        if (tensor, dtype) not in self._done:
            place = self._folder.append((_cast(values, dtype).tobytes() for values in pieces(tensor)), 64)
            self._done[tensor, dtype] = Tensor(dtype, tensor.shape, place)
        return self._done[tensor, dtype]


def pieces(tensor: Tensor) -> Iterator[Array]:
    """A float tensor's elements in order, so that an embedding table is never in memory whole."""
    return (np.frombuffer(chunk, tensor.dtype.numpy) for chunk in tensor.chunks(_PIECE))


def _cast(array: Array, dtype: DType) -> Array:
    """Finite numbers stay finite: a bound such as float32's largest value becomes the new type's."""
    values = np.asarray(array, np.float32)
    if dtype in HALVES and values.size and not max(-values.min(), values.max()) <= LARGEST[dtype]:
        values = np.where(np.isinf(values), values, values.clip(-LARGEST[dtype], LARGEST[dtype]))
    return values.astype(dtype.numpy)
