"""What ties a claim's variables to each other: their indices, and the terms of their sums."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.elements import (
    Element,
    apply,
    constant,
    equals,
    is_finite,
    is_nan,
    parts,
    variable,
)
from graphopt.graph.meanings.sizes import Index, Truth, both, either, equal, negated
from graphopt.proofs.solver.calls import Case
from graphopt.proofs.solver.folds import Fold
from graphopt.proofs.solver.questions import Questions, rebuilt

#: With more conditions on indices than this, their combinations are not listed.
_MAX_CONDITIONS = 8
#: Comparing every two reads under every combination waits for the thorough try, unless it is this quick.
_FEW_QUESTIONS = 16
#: What holds of a sum of real numbers if it holds of each term.
_KEPT_BY_SUMS: tuple[Callable[[Element], Element], ...] = (
    is_finite,
    lambda x: ~(x < 0),
    lambda x: x > 0,
    lambda x: x >= 1,
    lambda x: equals(x, 0),
)
_TRUE = constant(True, DType.BOOL)
Types = Mapping[Any, DType]


def same(a: Element, b: Element) -> Element:
    return apply("Same", a, b)


def all_of(conditions: Sequence[Element]) -> Element:
    return reduce(Element.__and__, conditions) if conditions else _TRUE


class Argument:
    """The ways to show one case's claim, from the quickest to the most thorough."""

    def __init__(self, case: Case, questions: Questions, claim: Element) -> None:
        self.case, self.questions, self.claim = case, questions, claim
        self.path, self.store, self.folds = case.path, case.store, case.folds
        self._links: dict[tuple[frozenset[str], bool], list[Element]] = {}
        #: Whether indices are compared with real products and quotients, which is slow.
        self._is_thorough = False

    def holds(self, types: Types) -> bool | None:
        """None if z3 could not tell."""
        found = self._holds(types)
        if found or self._is_thorough:
            return found
        self._is_thorough = True
        return self._holds(types)

    def _holds(self, types: Types) -> bool | None:
        if found := self._follows(self.claim, [], types):
            return True
        if not self._folds:
            return found
        known = [*self._extremes]
        for term_claim, fold_claim, needs_reals in self._steps:
            if (not needs_reals or self._is_real(fold_claim, types)) and self._follows(
                term_claim, known, types
            ):
                known.append(fold_claim)
        if found := self._follows(self.claim, known, types):
            return True
        for sums, base, before, after in self._inductions:
            is_exact = self.case.is_exact and any(types.get(part.type, part.type) in FLOATS for part in sums)
            if (
                not is_exact
                and self._follows(base, known, types)
                and self._follows(after, [before, *known], types)
            ):
                return True
        return self._follows(self.claim, known + self._exceptions, types) if self._exceptions else found

    def _is_real(self, claim: Element, types: Types) -> bool:
        (total,) = (fold.element for fold in self.folds.within(claim))
        return not self.case.is_exact and types.get(total.type, total.type) in FLOATS

    def _follows(self, claim: Element, known: Sequence[Element], types: Types) -> bool | None:
        premises = [*self.path.premises, *known]
        found = self.questions.follows(claim, premises, types)
        if not found and (links := self.links([claim, *premises])):
            return self.questions.follows(claim, [*premises, *links], types)
        return found

    def links(self, elements: Sequence[Element]) -> list[Element]:
        """Which conditions on indices can hold together, and which reads are then of one place."""
        variables = {part.label: part for part in parts(*elements) if part.op == "Variable"}
        if (key := (frozenset(variables), self._is_thorough)) not in self._links:
            conditions = [element for element in self.store.conditions if element.label in variables]
            pairs = [
                (variables[a.label], variables[b.label], equal(i, j))
                for places in self.store.places.values()
                for (a, i), (b, j) in itertools.combinations(places, 2)
                if {a.label, b.label} <= variables.keys() and a.label != b.label
            ]
            if not self._is_thorough and len(pairs) * 2 ** len(conditions) > _FEW_QUESTIONS:
                pairs = []
            ways = [*self._ways(conditions[:_MAX_CONDITIONS], pairs, True, [])]
            is_news = len(ways) < 2 ** len(conditions) or any(len(way) > len(conditions) for way in ways)
            self._links[key] = [~all_of([~all_of(way) for way in ways])] if is_news else []
        return self._links[key]

    def _ways(
        self, conditions: Sequence[Element], pairs: Sequence[Any], facts: Truth, chosen: list[Element]
    ) -> Iterator[list[Element]]:
        def possible(condition: Truth) -> bool:
            is_few = self._is_thorough and len(chosen) + len(conditions) <= 2
            return (
                self.path.really_possible(condition) is not False if is_few else self.path.possible(condition)
            )

        if not possible(facts):
            return
        if not conditions:
            yield chosen + [
                same(a, b)
                for a, b, meet in pairs
                if a.type == b.type and not possible(both(facts, negated(meet)))
            ]
            return
        condition = self.store.conditions[first := conditions[0]]
        for element, truth in ((first, condition), (~first, negated(condition))):
            yield from self._ways(conditions[1:], pairs, both(facts, truth), [*chosen, element])

    @cached_property
    def _folds(self) -> list[Fold]:
        """Those that the claim depends on, inner ones first."""
        found = [*self.folds.within(self.claim, *self.path.premises)]
        found += [fold for fold in self.folds.all.values() if fold.last is not None and fold not in found]
        for fold in found:
            found += [inner for inner in self.folds.within(self._term(fold)) if inner not in found]
        return sorted(found, key=lambda fold: fold.height)

    def _term(self, fold: Fold, *others: Fold) -> Element:
        return self.folds.term(fold, self.folds.common(fold, *others))

    @cached_property
    def _extremes(self) -> list[Element]:
        """An extreme is one of its terms, and no other term that the claim speaks of is beyond it."""
        facts = []
        for fold in self._folds:
            if fold.place is None:
                continue
            facts.append(same(best := fold.element, self.folds.term(fold, fold.place)))
            for other in self._folds:
                if other is not fold and self.path.proves(equal(fold.sizes, other.sizes)):
                    place = other.place or self.folds.common(other)
                    term = self.folds.term(fold, place)
                    low, high = (term, best) if fold.kind == "max" else (best, term)
                    facts.append(low <= high)
                    if fold.last is not None and other.last is not None:
                        ends = (fold.place.index, place.index)[:: 1 if fold.last else -1]
                        facts.append(~self.store.truth(_precedes(*ends)) | (low < high))
        return facts

    @cached_property
    def _steps(self) -> list[tuple[Element, Element, bool]]:
        """Claims about terms, what each shows of their folds, and whether that holds of reals only."""
        steps = []
        for number, fold in enumerate(self._folds):
            if fold.kind == "sum" and not self.case.is_exact:
                steps += [(kept(self._term(fold)), kept(fold.element), True) for kept in _KEPT_BY_SUMS]
            for other in self._folds[:number]:
                is_alike = fold.kind == other.kind and self.path.proves(equal(fold.sizes, other.sizes))
                if is_alike and fold.kernel == other.kernel and fold.element.type == other.element.type:
                    terms = self._term(fold, other), self._term(other, fold)
                    if terms[0].type == terms[1].type:
                        steps.append((same(*terms), same(fold.element, other.element), False))
        return steps

    @cached_property
    def _exceptions(self) -> list[Element]:
        """Two sums that differ do so in some term, and a sum of floats keeps a NaN that an extreme meets."""
        facts, sums = [], [fold for fold in self._folds if fold.kind == "sum"]
        extremes = [fold.place for fold in self._folds if fold.place]
        for a, b in itertools.combinations(sums if extremes else (), 2):
            if self.path.proves(equal(a.sizes, b.sizes)) and (a.kernel, a.element.type) == (
                b.kernel,
                b.element.type,
            ):
                place = self.folds.place(a.sizes, "exception")
                facts.append(
                    same(a.element, b.element) | ~same(self.folds.term(a, place), self.folds.term(b, place))
                )
        for fold, place in itertools.product(sums, extremes):
            if self.path.proves(equal(fold.sizes, place.sizes)):
                facts.append(is_nan(fold.element) | ~is_nan(self.folds.term(fold, place)))
        return facts

    @cached_property
    def _inductions(self) -> list[tuple[list[Element], Element, Element, Element]]:
        """For sums with equally many terms: the claim with no term, with some, and with one more."""
        groups: list[list[Fold]] = []
        for fold in (fold for fold in self.folds.within(self.claim) if fold.kind == "sum"):
            if group := next((g for g in groups if self.path.proves(equal(g[0].sizes, fold.sizes))), None):
                group.append(fold)
            else:
                groups.append([fold])
        found = []
        for group in groups:
            place = self.folds.common(*group)
            some = {f.element.label: variable(f"some of {f.element.label}", f.element.type) for f in group}
            more = {f.element.label: some[f.element.label] + self.folds.term(f, place) for f in group}
            none = {label: constant(0, part.type) for label, part in some.items()}
            found.append(([*some.values()], self._with(none), self._with(some), self._with(more)))
        return found

    def _with(self, sums: Mapping[str, Element]) -> Element:
        def change(part: Element, args: tuple[Element, ...]) -> Element:
            return sums.get(part.label) or Element.of(part.op, part.type, args, part.label, part.kernel)

        return rebuilt([self.claim], change)[0]


def _precedes(a: Index, b: Index) -> Truth:
    return either(*(both(equal(a[:k], b[:k]), a[k] < b[k]) for k in range(len(a))))
