"""The inputs that a search may vary, laid out as one vector of float64 numbers called a point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, Array, DType
from graphopt.graph.ir import Port
from graphopt.graph.ranges.interval import anything, rounded_down
from graphopt.runtimes.settings import Feed

#: Bounds are cut to these, so that float64 holds the square of any width, and every integer.
_WIDEST_FLOAT, _WIDEST_INTEGER = 2.0**500, 2.0**53


@dataclass(frozen=True, slots=True)
class Block:
    """One input. Its bounds are numbers of its type, so rounding never takes a number out of them."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    place: slice
    low: float
    high: float

    def of(self, point: Array) -> Array:
        """A view of this input's part of a point, with one axis at least."""
        return point[self.place].reshape(self.shape or (1,))

    def rounded(self, numbers: Array) -> Array:
        numbers = np.clip(np.where(np.isnan(numbers), 0, numbers), self.low, self.high)
        return (numbers if self.dtype in FLOATS else np.rint(numbers)).astype(self.dtype.numpy)


@dataclass(frozen=True, slots=True)
class Space:
    #: It has the shapes, and the inputs that stay as they are.
    ordinary: Feed
    blocks: tuple[Block, ...]

    @property
    def low(self) -> Array:
        return np.concatenate([np.full(np.prod(b.shape, dtype=int), b.low) for b in self.blocks])

    @property
    def high(self) -> Array:
        return np.concatenate([np.full(np.prod(b.shape, dtype=int), b.high) for b in self.blocks])

    def point(self, feed: Feed) -> Array:
        return np.concatenate([np.ravel(feed[block.name]).astype(np.float64) for block in self.blocks])

    def feed(self, point: Array) -> Feed:
        """The nearest input set that lies in range."""
        feed = dict(self.ordinary)
        for block in self.blocks:
            numbers = block.rounded(point[block.place]).reshape(block.shape)
            feed[block.name] = numbers.astype(feed[block.name].dtype, copy=False)
        return feed


def space_of(feed: Feed, ports: Sequence[Port], bounds: Mapping[str, tuple[float, float]]) -> Space | None:
    """None if nothing can vary, or if a range holds no number of its input's type."""
    blocks, start = [], 0
    for port in ports:
        array = feed.get(port.name)
        if port.name not in bounds or not isinstance(array, np.ndarray | np.generic) or not array.size:
            continue
        dtype = port.dtype or DType.of(np.asarray(array))
        if dtype not in FLOATS | INTEGERS | {DType.BOOL}:
            continue
        low, high = _inward(*bounds[port.name], dtype)
        if not low <= high:
            return None
        blocks.append(Block(port.name, dtype, array.shape, slice(start, start + array.size), low, high))
        start += array.size
    return Space(feed, tuple(blocks)) if blocks else None


def _inward(low: float, high: float, dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        widest = min(LARGEST[dtype], _WIDEST_FLOAT)
        low, high = max(low, -widest), min(high, widest)
        return 0.0 - float(rounded_down(-low, dtype)), float(rounded_down(high, dtype))
    whole = anything(dtype)
    low, high = max(low, whole.lowest, -_WIDEST_INTEGER), min(high, whole.highest, _WIDEST_INTEGER)
    return float(np.ceil(low)), float(np.floor(high))
