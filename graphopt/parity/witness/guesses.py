"""Points that often break a formula, and random changes to a point, made without any slope."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array
from graphopt.parity.witness.space import Block, Space

_T = TypeVar("_T")
#: Numbers at which formulas are often singular, and numbers whose squares or reciprocals leave a type.
_SPECIAL = (0.0, 1.0, -1.0, 0.5, 2.0, 1e-4, 1e-8, 1e-23, -1e-23, 1e-39, -1e-39, math.pi / 2, math.pi)


@dataclass(frozen=True, slots=True)
class Guesser:
    space: Space
    #: Numbers that the graph's own constants suggest.
    hints: Sequence[float]
    rng: np.random.Generator

    def specials(self, block: Block) -> list[float]:
        numbers = (0.0, block.high, block.low, *self.hints, *_SPECIAL, (block.low + block.high) / 2)
        return [*dict.fromkeys(x for x in numbers if block.low <= x <= block.high)]

    def constants(self) -> Iterator[Array]:
        """Points in which one input, or every input, is the same special number throughout."""
        blocks, ordinary = self.space.blocks, self.space.point(self.space.ordinary)
        for numbers in itertools.zip_longest(*map(self.specials, blocks)):
            together = ordinary.copy()
            for block, number in zip(blocks, numbers, strict=True):
                if number is not None:
                    alone = ordinary.copy()
                    alone[block.place] = together[block.place] = number
                    yield alone
            if len(blocks) > 1:
                yield together

    def fresh(self) -> Array:
        """A point with some pattern in each input."""
        point = self.space.point(self.space.ordinary)
        for block in self.space.blocks:
            block.of(point)[...] = self._pick(_PATTERNS)(self, block, block.of(point))
        for _ in range(self.rng.integers(3)):
            point = self.changed(point)
        return point

    def uniform(self) -> Array:
        return np.asarray(self.rng.uniform(self.space.low, self.space.high))

    def changed(self, point: Array) -> Array:
        """A copy, in which an element, a row, a column or all of one input has changed."""
        point, block = point.copy(), self._pick(self.space.blocks)
        array = block.of(point)
        twins = [b for b in self.space.blocks if b is not block and b.shape == block.shape]
        if twins and self.rng.random() < 0.2:
            changed = self._pick(twins).of(point) * self._pick([1, 1, -1])
        else:
            changed = self._pick(_CHANGES if self.rng.random() < 0.6 else _PATTERNS)(self, block, array)
        odds = self._pick([0, 0.5, 0.5, 1])
        part = tuple(
            self.rng.integers(size) if self.rng.random() < odds else slice(None) for size in array.shape
        )
        array[part] = np.broadcast_to(changed, array.shape)[part]
        return point

    def _pick(self, options: Sequence[_T]) -> _T:
        return options[int(self.rng.integers(len(options)))]

    def _thin(self, array: Array) -> list[int]:
        """The array's shape with one axis, most often the last, made 1."""
        axis = self._pick([array.ndim - 1, *range(array.ndim)])
        return [1 if k == axis else size for k, size in enumerate(array.shape)]

    def _scale(self) -> float:
        return float(10 ** self.rng.uniform(-7.5, -0.5))

    def _corner(self, block: Block, array: Array) -> Array:
        shape = array.shape if self.rng.random() < 0.7 else self._thin(array)
        return np.where(self.rng.random(shape) < self._pick([0.1, 0.5, 0.5, 0.9]), block.low, block.high)

    def _spread(self, block: Block, array: Array) -> Array:
        return self.rng.uniform(block.low, block.high, array.shape)

    def _level(self, block: Block, array: Array) -> Array:
        """Rows that are constant, or rows that equal each other."""
        return self.rng.uniform(block.low, block.high, self._thin(array))

    def _nearly_level(self, block: Block, array: Array) -> Array:
        """Large numbers that differ in their last digits, which is where subtraction cancels."""
        return self._jittered(block, np.broadcast_to(self._level(block, array), array.shape))

    def _opposed(self, block: Block, array: Array) -> Array:
        level = self._level(block, array)
        signs = [1 if a == b else a for a, b in zip(array.shape, level.shape, strict=True)]
        return np.asarray(level * self.rng.choice([-1, 1], signs))

    def _special(self, block: Block, _: Array) -> Array:
        return np.asarray(self._pick(self.specials(block)))

    def _two_specials(self, block: Block, array: Array) -> Array:
        shape = array.shape if self.rng.random() < 0.5 else self._thin(array)
        rare = self.rng.random(shape) < self._pick([0.5, 1 / array.shape[-1]])
        return np.where(rare, self._special(block, array), self._special(block, array))

    def _small(self, block: Block, array: Array) -> Array:
        return np.asarray(self._spread(block, array) * 10 ** -self.rng.uniform(0, self._pick([4, 12, 45])))

    def _jittered(self, block: Block, array: Array) -> Array:
        noise = self.rng.standard_normal(array.shape)
        return np.asarray(array + noise * (array * self._scale() if block.dtype in FLOATS else 1))

    def _stepped(self, block: Block, array: Array) -> Array:
        size = (block.high - block.low) * 10 ** self.rng.uniform(-3, 0)
        return np.asarray(array + size * self.rng.standard_normal(array.shape))

    def _scaled(self, _: Block, array: Array) -> Array:
        return array * self._pick([-1.0, 0.5, 2.0, 0.9, 1.1, 1e-3])

    def _copied(self, _: Block, array: Array) -> Array:
        """Each row takes another's numbers, or their opposites."""
        axis = int(self.rng.integers(array.ndim))
        return np.roll(array, self.rng.integers(array.shape[axis]), axis) * self._pick([1.0, 1.0, -1.0])

    def _snapped(self, block: Block, array: Array) -> Array:
        """Each element takes the nearest special number, which descent may approach and never reach."""
        numbers = np.sort([x for x in self.specials(block) if not 0 < abs(x) < 1e-3] or [block.low])
        return np.asarray(numbers[np.searchsorted((numbers[1:] + numbers[:-1]) / 2, array)])


_Change = Callable[[Guesser, Block, Array], Array]
_PATTERNS: list[_Change] = [
    Guesser._corner, Guesser._spread, Guesser._level, Guesser._nearly_level, Guesser._opposed,
    Guesser._special, Guesser._two_specials, Guesser._small,
]  # fmt: skip
_CHANGES: list[_Change] = [
    Guesser._jittered, Guesser._stepped, Guesser._stepped, Guesser._scaled, Guesser._copied, Guesser._snapped,
]  # fmt: skip
