"""Sums, products and extremes over any number of terms.

Each is a variable. Two are the same variable if they have as many terms, and the same term at every index.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce

from graphopt.graph.meanings.call import Body
from graphopt.graph.meanings.elements import Element, choose, parts, variable, within
from graphopt.graph.meanings.sizes import Dim, Index, NoMeaningError, either, equal, inside, is_open
from graphopt.proofs.solver.tensors import Store

EXTREMES = ("max", "min")
#: The largest size that is written out along each axis, by how many axes are folded.
_UNROLLED = {1: 3}
_MAX_TERMS = 64


@dataclass(frozen=True, eq=False)
class Place:
    """An index below some sizes."""

    sizes: Index
    index: Index


@dataclass(eq=False)
class Fold:
    kind: str
    sizes: Index
    body: Body
    kernel: str
    #: The indices of the folds around it, on which it may depend.
    outer: frozenset[Place]
    #: For the index of an extreme: whether the last of equal terms wins. Otherwise None.
    last: bool | None = None
    terms: dict[Place, Element] = field(default_factory=dict)
    element: Element = field(init=False)
    #: How deeply folds are nested in it.
    height: int = 0
    #: For an extreme, an index at which it is reached.
    place: Place | None = None


class Folds:
    def __init__(self, store: Store) -> None:
        self.store, self.path = store, store.path
        self.all: dict[str, Fold] = {}
        #: Whether each fold is written out, term by term, for small sizes only.
        self.unrolled = False
        self._generic: list[Place] = []
        self._outer: frozenset[Place] = frozenset()

    def fold(self, kind: str, sizes: Index, body: Body, empty: Element, kernel: str) -> Element:
        if either(*(size == 0 for size in sizes)):
            return empty
        if self.unrolled or self.path.proves(equal(sizes, [1] * len(sizes))):
            return _combined(kind, [*map(body, self._indices(sizes))], empty)
        fold = Fold(kind, sizes, body, kernel, self._outer)
        if kind in EXTREMES and (term := self.term(fold, self.common(fold))).op == "Constant":
            return term
        return self._registered(fold, empty).element

    def best(self, sizes: Index, body: Body, least: bool, last: bool) -> Index:
        if self.unrolled and not self.store.depth:
            first, *others = self._indices(sizes)[:: -1 if last else 1]
            for index in others:
                if self.path.holds(body(index) < body(first) if least else body(index) > body(first)):
                    first = index
            return first
        place = self._registered(Fold(EXTREMES[least], sizes, body, "", self._outer, last)).place
        assert place is not None
        return place.index

    def _indices(self, sizes: Index) -> list[Index]:
        most = _UNROLLED.get(sum(map(is_open, sizes)), 2)
        counts = [self.path.pin(size, most) for size in sizes]
        if math.prod(counts) > _MAX_TERMS:
            raise NoMeaningError(f"a sum has more than {_MAX_TERMS} terms")
        return [*itertools.product(*map(range, counts))]

    def _registered(self, new: Fold, like: Element | None = None) -> Fold:
        term = self.term(new, self.common(new))
        new.height = 1 + max((fold.height for fold in self.within(term)), default=0)
        for old in [*self.all.values()]:
            if (old.kernel, old.last) == (new.kernel, new.last) and self.are_alike(old, new):
                place = self.common(old, new)
                if self.term(old, place) is self.term(new, place):
                    return old
        new.element = variable(self.path.name("fold"), (like or term).type)
        new.place = self.place(new.sizes, "extreme") if new.kind in EXTREMES else None
        return self.all.setdefault(new.element.label, new)

    def are_alike(self, a: Fold, b: Fold) -> bool:
        return (a.kind, a.height) == (b.kind, b.height) and self.path.proves(equal(a.sizes, b.sizes))

    def within(self, *elements: Element) -> list[Fold]:
        """The folds that these elements consist of, without those inside the folds."""
        return [self.all[part.label] for part in parts(*elements) if part.label in self.all]

    def common(self, *folds: Fold) -> Place:
        """An index that stands for every term of these folds, and that none of them depends on."""
        taken = self._outer.union(*(fold.outer for fold in folds))
        for place in self._generic:
            if place not in taken and self.path.proves(equal(place.sizes, folds[0].sizes)):
                return place
        self._generic.append(self.place(folds[0].sizes, "term"))
        return self._generic[-1]

    def place(self, sizes: Index, stem: str) -> Place:
        index: list[Dim] = [self.path.size(stem) if (size == 1) is not True else 0 for size in sizes]
        self.path.assume(inside(index, sizes))
        return Place(sizes, index)

    def term(self, fold: Fold, place: Place) -> Element:
        if place not in fold.terms:
            with self._inside(fold.outer | {place}), within(fold.kernel):
                fold.terms[place] = fold.body(place.index)
        return fold.terms[place]

    @contextmanager
    def _inside(self, outer: frozenset[Place]) -> Iterator[None]:
        before, self._outer = self._outer, outer
        self.store.depth += 1
        try:
            yield
        finally:
            self._outer = before
            self.store.depth -= 1


def _combined(kind: str, terms: list[Element], empty: Element) -> Element:
    match kind:
        case "sum":
            return reduce(Element.__add__, terms, empty)
        case "product":
            return reduce(Element.__mul__, terms, empty)
        case "max" | "min":
            return reduce(lambda a, b: choose(b < a if kind == "min" else b > a, b, a), terms)
    return Element.of("Function", empty.type, tuple(terms), kind)
