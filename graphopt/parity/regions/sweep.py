"""Evaluate both models' arithmetic on sizes at thousands of sizes, without any tensor.

The result is a few sizes that are worth a run: where the two disagree, where a condition flips, and where a
size passes a constant that it is compared with.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Atom, Dim, Sym
from graphopt.graph.dtypes import FLOATS, INTEGERS, Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import record_of
from graphopt.graph.shapes.evaluation import arguments_of, evaluate
from graphopt.graph.shapes.facts import MAX_ELEMENTS
from graphopt.parity.inputs.aimed import Pins
from graphopt.parity.operands import operands
from graphopt.parity.regions.aims import whole_numbers
from graphopt.parity.regions.kinds import is_opaque
from graphopt.parity.regions.structure import Region, Structure

#: Every size up to the first is tried, and the neighbours of any constant up to the second.
DENSE, FARTHEST = 2048, 1 << 20
#: The most dimensions that are swept one by one.
_ALONE = 6
#: Where two shapes cannot be compared, a small model runs at these sizes: odd ones, and multiples.
_ASSORTED = (17, 5, 32, 2, 3, 19, 35, 64)
#: A run may compute this many elements in all, and this many in one value.
_WORK, _PEAK = 1 << 31, 1 << 27
_DEPTH = 64
_RARE = 0.005
_ATOMS: dict[str, Any] = {
    "floordiv": lambda a, b: np.floor(a / b),
    "div": lambda a, b: np.trunc(a / b),
    "min": lambda *sizes: reduce(np.minimum, sizes),
    "max": lambda *sizes: reduce(np.maximum, sizes),
    "broadcast": lambda *sizes: reduce(
        lambda a, b: np.where(a == 1, b, np.where((b == 1) | (a == b), a, np.nan)), sizes
    ),
    "range": lambda start, limit, step: np.maximum(np.ceil((limit - start) / step), 0),
    "bound": lambda size, index: np.clip(np.where(index < 0, index + size, index), 0, size),
    "wrapped": lambda size, _: (size + 2**31) % 2**32 - 2**31,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Ceil": np.ceil, "Floor": np.floor, "Mod": np.mod, "Round": np.rint, "Xor": np.logical_xor,
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Sizes:
    """Sizes that a region should be tested at."""

    #: An input's name, an axis and its size. It is empty if the sizes follow from data.
    pins: Pins
    region: Region
    #: Why the region is unchecked without this run, as a phrase. With none, only a small model gets the run.
    need: str
    #: Whether a run at these sizes is affordable.
    fits: bool


class Sweep:
    """A point gives a size to each dynamic dimension of the inputs."""

    def __init__(self, structure: Structure, marks: Collection[float]) -> None:
        self.structure = structure
        self._places: dict[Atom, tuple[str, int]] = {}
        for value in structure.a.graph.inputs:
            for axis, size in enumerate(value.shape or ()):
                if isinstance(size, Sym) and size.atom:
                    self._places.setdefault(size.atom, (value.name, axis))
        far = {int(mark) * k + step for mark in marks for k in (1, 2) for step in (-1, 0, 1, 2)}
        sizes = [*range(1, DENSE + 1), *sorted(size for size in far if DENSE < size <= FARTHEST)[:256]]
        count, column = len(self._places), np.array(sizes, np.float64)[:, None]
        alone = np.eye(count, dtype=bool)[: _ALONE * (count > 1)]
        tables = [np.repeat(column, count, 1), *(np.where(axis, column, 1) for axis in alone)]
        # One dimension above or below the others, empty, and two at constants of their own.
        tables += [np.where(axis, column[::7] * k, column[::7] * (3 - k)) for axis in alone for k in (1, 2)]
        tables += [np.where(np.eye(count, dtype=bool), 0, 2.0)]
        near = sorted(size for size in far if 1 < size <= FARTHEST and size in marks)[:12]
        tables += [np.where(axis, m, np.full((1, count), n)) for axis in alone for m in near for n in near]
        points = np.concatenate(tables) if count else np.zeros((len(sizes), 0))
        # The points are in order of size, so that the first one found is the cheapest to run.
        self._points = points[np.argsort(np.maximum(points, 1).prod(1), kind="stable")]
        self._size = self._points.max(1, initial=0) if count else column[:, 0]
        self._together = (self._points == self._size[:, None]).all(1)
        self._is_empty = (self._points == 0).any(1)
        self._dims: dict[Dim | Atom, Any] = {}
        self._values: dict[Value, Array | None] = {}

    def sizes_for(self, region: Region, marks: dict[tuple[Dim, float], bool]) -> Iterator[Sizes]:
        ours, theirs = region.partner.shape, self.structure.own_shapes.get(region.value, region.value.shape)
        for m, n in zip(ours or (), theirs or (), strict=False):
            if m != n and (unknown := self._unknown(m)) == self._unknown(n):
                differ = _unequal(self._dim(m), self._dim(n))
                if not unknown:
                    yield from self._where(differ, region, "its shapes differ", 3)
                elif differ.any():
                    yield Sizes((), region, "its shapes differ", False)
        yield from self._arithmetic(region)
        is_open = ours != theirs or ours is None or any(map(is_opaque, region.nodes))
        if is_open or any(value.dtype in INTEGERS for value in region.unshared()):
            near = (
                c * k + step for c in sorted(whole_numbers(region)) for k, step in ((1, 0), (1, 1), (2, 1))
            )
            sizes = [*_ASSORTED[: None if is_open else 0], *(size for size in near if 16 < size <= FARTHEST)]
            yield from (Sizes(self.together(size), region, "", True) for size in sizes[:24])
        for (size, number), is_shared in marks.items():
            found, need = self._dim(size), "" if is_shared else f"a size is compared with {number:g}"
            is_guess = bool(self._unknown(size))  # then larger inputs may make it larger, or may not
            for wanted in (
                (number, number + 1, *[2 * number] * (number > 64 and not is_shared))
                if (16 if is_guess else 2) <= number <= FARTHEST
                else ()
            ):
                yield from self._where(
                    found >= wanted, region, "" if is_guess or wanted > number + 1 else need
                )

    def together(self, size: int) -> Pins:
        """Pins that give all dynamic dimensions one size, if a run is affordable there."""
        fits = self._fits(dict.fromkeys(self._places, size))
        return tuple((*place, size) for place in self._places.values()) if fits else ()

    def _unknown(self, size: Dim) -> set[Atom]:
        """The symbols in a size that do not follow from the inputs' dimensions."""
        found: set[Atom] = set()
        for atom in dims.atoms([size]) - self._places.keys():
            parts = (d for d in arguments_of(atom) if isinstance(d, Sym)) if atom.op in _ATOMS else None
            found |= {atom} if parts is None else set().union(*map(self._unknown, parts))
        return found

    def _arithmetic(self, region: Region) -> Iterator[Sizes]:
        """Compare the whole numbers that one side computes with the nearest that the other does."""
        ours, theirs = self._steps(region.ours), self._steps(region.theirs)
        # Each side may also read a size of its own from the nodes before the region.
        first, second = region.read_by(region.ours), region.read_by(region.theirs)
        for steps, alone in ((ours, first - second), (theirs, second - first)):
            for value in (v for v in region.operands if v in alone and v.dtype in INTEGERS):
                steps += (
                    [(value, column) for column in table.T[:8]]
                    if (table := self._value(value)) is not None
                    else []
                )
        for own, others in ((ours, theirs), (theirs, ours)):
            for value, column in own:
                gaps = [_unequal(column, other) for _, other in others if not np.isnan(other).all()]
                nearest = min(gaps, key=np.count_nonzero, default=None)
                is_matched = nearest is not None and not nearest.any()
                if value.dtype is DType.BOOL:
                    need = "" if is_matched else "a condition on sizes flips"
                    for side in (0, 1) if len({*column[~np.isnan(column)].tolist()}) > 1 else ():
                        yield from self._where(column == side, region, need, empty=True)
                elif nearest is not None and not is_matched and nearest.mean() < 0.25:
                    yield from self._where(nearest, region, "a size is computed in another way", 3)
        for value in region.operands:
            if value.dtype is DType.BOOL and (found := self._value(value)) is not None:
                # A branch that only a long input takes must be run, whatever the model's size.
                need = "a condition on sizes flips" * any(node.subgraphs() for node in value.uses)
                for side in (0, 1) if (found == 0).any() and (found == 1).any() else ():
                    yield from self._where((found == side).any(1), region, need, empty=True)

    def _steps(self, nodes: list[Node]) -> list[tuple[Value, Array]]:
        """The truth values and rounded numbers that these nodes compute from sizes."""
        nested = (n for node in nodes for graph in node.subgraphs() for n in graph.walk())
        found = []
        for node in (*nodes, *nested):
            record, source = record_of(node), node.input(0)
            rounds = Trait.CONVERTS in record.traits and source and source.dtype in FLOATS
            is_step = record.kind is Kind.COMPARISON or (rounds and node.output.dtype in INTEGERS)
            if is_step and (table := self._value(node.output)) is not None:
                found += [(node.output, column) for column in table.T[:8]]
        return found

    def _where(
        self, points: Any, region: Region, need: str, count: int = 1, empty: bool = False
    ) -> Iterator[Sizes]:
        """The smallest of these points. With a count also later ones, in case the model refuses that size."""
        chosen = np.broadcast_to(points, self._size.shape)
        found = np.flatnonzero(chosen & ~self._is_empty)
        found = np.flatnonzero(chosen) if empty and not len(found) else found
        together, whole = found[self._together[found]], found[self._size[found] % 32 == 0]
        for point in dict.fromkeys([*found[:1], *together[:1], *whole[:1]][:count]):
            at = dict(zip(self._places, map(int, self._points[point]), strict=True))
            # A dimension that rests at 1 is left to the generator, which knows what else it must equal.
            # Where few points will do, as for a sum that must equal a number, it counts too.
            is_exact = self._together[point] or (need and chosen.mean() < _RARE)
            pins = tuple((*self._places[a], n) for a, n in at.items() if n != 1 or is_exact)
            yield Sizes(pins, region, need, self._fits(at))

    def _fits(self, at: dict[Atom, int]) -> bool:
        if max(at.values(), default=0) <= 64 and math.prod(at.values()) <= 1 << 18:
            return True
        shapes = [v.shape for node in self.structure.a.graph.nodes for v in node.outputs if v.shape]
        sizes = {size: evaluate(size, at) for size in {size for shape in shapes for size in shape}}
        # A size that follows from data, such as the frames of spoken text, may be many times the longest.
        sizes = {size: 16 * max(at.values()) if math.isnan(n) else n for size, n in sizes.items()}
        counts = np.array([math.prod(sizes[size] for size in shape) for shape in shapes])
        return bool(counts.sum() <= _WORK and counts.max(initial=0) <= _PEAK)

    def _dim(self, size: Dim) -> Any:
        if isinstance(size, int):
            return np.float64(size)
        if size not in self._dims:
            terms = size.terms.items()
            self._dims[size] = sum(float(c) * math.prod(map(self._atom, monomial)) for monomial, c in terms)
        return self._dims[size]

    def _atom(self, atom: Atom) -> Any:
        if atom not in self._dims:
            with np.errstate(all="ignore"):
                self._dims[atom] = self._evaluate(atom)
        return self._dims[atom]

    def _evaluate(self, atom: Atom) -> Any:
        if atom in self._places:
            return self._points[:, [*self._places].index(atom)]
        if atom.op in _ATOMS:
            return _ATOMS[atom.op](*map(self._dim, arguments_of(atom)))
        return np.where(
            self._together, self._size, np.nan
        )  # a size that comes from data moves with all the others

    def _value(self, value: Value | None, depth: int = 0) -> Array | None:
        """A small value's elements at each point, or None if they do not follow from sizes."""
        if value is None or depth > _DEPTH:
            return None
        value = self.structure.pairing.partners.get(value, value)
        if value not in self._values:
            with np.errstate(all="ignore"):
                found = self._compute(value, depth)
            known = found is not None and found.size and not np.isnan(found).all()
            self._values[value] = (
                np.broadcast_to(found, (len(self._size), found.shape[1]))
                if found is not None and known
                else None
            )
        return self._values[value]

    def _compute(self, value: Value, depth: int) -> Array | None:
        shape = dims.static(value.shape) if value.shape is not None else None
        if shape is None or not 0 < math.prod(shape) <= MAX_ELEMENTS or value.dtype is DType.STRING:
            return None
        if value.const is not None:
            return value.const.array().astype(np.float64).reshape(1, -1)
        if value.elements and not any(map(self._unknown, value.elements)):
            return np.stack(np.broadcast_arrays(self._size, *map(self._dim, value.elements))[1:], 1)
        if (node := value.producer) is None or len(node.outputs) != 1:
            return None
        record, given = record_of(node), [v for v in operands(node) if v]
        copies = record.kind is Kind.VIEW or Trait.CONVERTS in record.traits
        tables = [self._value(v, depth + 1) for v in given[: 1 if copies else None]]
        found = [table for table in tables if table is not None]
        if len(found) < len(tables) or not found:
            return None
        function = record.function or _FUNCTIONS.get(node.op)
        if copies:
            result = found[0]
        elif node.op == "Concat" and len(shape) == 1:
            result = np.concatenate(found, 1)
        elif node.op == "Gather" and len(given[0].shape or ()) == 1 and given[1].const is not None:
            result = found[0].take(found[1][0].astype(int), 1, mode="wrap")
        elif node.op == "Clip" and len(found) == 3:
            result = np.clip(*found)
        elif (
            function
            and {table.shape[1] for table in found} <= {1, math.prod(shape)}
            and len(found) == _arity(function)
        ):
            result = np.where(np.isnan(sum(found)), np.nan, function(*found))
        else:
            return None
        return _rounded(result, value.dtype)


def _arity(function: Any) -> int:
    return int(getattr(function, "nin", 3 if function is np.where else 1))


def _rounded(table: Array, dtype: DType) -> Array:
    if dtype in FLOATS:
        return table.astype(dtype.numpy).astype(np.float64)
    return np.where(np.isnan(table), np.nan, table != 0) if dtype is DType.BOOL else np.trunc(table)


def _unequal(a: Any, b: Any) -> Any:
    return (a != b) & ~np.isnan(a + b)
