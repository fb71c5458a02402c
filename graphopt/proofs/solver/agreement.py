"""Decide one case of a rule: build both sides, and show that they agree or find where they may not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from graphopt.graph.dtypes import INTEGERS, PRECISION, DType
from graphopt.graph.meanings.call import Output
from graphopt.graph.meanings.elements import Element, is_finite, parts
from graphopt.graph.meanings.sizes import NoMeaningError, both, inside, is_open, widened
from graphopt.graph.records import RECORDS, VIEWS
from graphopt.graph.shapes.facts import at, require
from graphopt.proofs.firing import lowers
from graphopt.proofs.solver.calls import Case
from graphopt.proofs.solver.left import LeftSide
from graphopt.proofs.solver.lemmas import Argument, all_of, same
from graphopt.proofs.solver.paths import SMALL, ImpossibleError
from graphopt.proofs.solver.questions import Questions
from graphopt.proofs.solver.right import Evaluator, Invalid, same_shape
from graphopt.proofs.solver.stubs import firing_opsets
from graphopt.proofs.solver.tensors import Tensor
from graphopt.proofs.solver.witness import Doubt
from graphopt.rewrites.catalog import OPTION_TOPICS, stabilizes
from graphopt.rewrites.folder import is_built_in
from graphopt.rewrites.language.syntax import OPT_IN, Pattern, Rule, roots

#: How many combinations of types are searched for one with which the engine fires.
_MAX_TYPINGS = 3000


@dataclass
class Sides:
    """One case of a rule. Raises `ImpossibleError` or `UnknownError` where the engine does not fire."""

    rule: Rule
    case: Case
    questions: Questions
    read: frozenset[str]
    shortcuts: Mapping[Pattern, tuple[str, Pattern]]
    #: A lemma must hold wherever its left side matches, whether the engine would fire or not.
    is_lemma: bool = False
    _has_plain_inputs: bool = False

    def __post_init__(self) -> None:
        rule, self.path, evaluator = self.rule, self.case.path, Evaluator(self.case)
        options = {rule.topic} & OPTION_TOPICS if is_built_in(rule) else set()
        open_roots = roots(rule.pattern) if rule.replaces_all else []
        self.left = LeftSide(self.case, evaluator, self.read, self.shortcuts, options, open_roots)
        self.root = self.left.root(rule.pattern)
        #: The doubts that other types leave, after the last one that was returned.
        self.further: Iterator[Doubt] = iter(())
        evaluator.replaced = self.root.source
        for name, term in rule.clauses:
            if name is not None:
                evaluator.bound[name] = evaluator.value(term)
            elif not evaluator.passes(term):
                raise ImpossibleError
        result = evaluator.value(rule.replacement)
        if rule.replaces_all:
            if len(olds := self.root.source.outputs) < self.root.source.count:
                raise NoMeaningError(f"output {len(olds)} of {self.root.source.op} has no meaning")
            number = self.path.choose(range(len(olds)))
            self.old, result = olds[number], at(result, number)
        else:
            self.old = self.root
        if not rule.replaces_all and not isinstance(result, Tensor | Invalid):
            fill = evaluator.constant_of(result, self.old.choice)
            require(not fill.dims)
            self.case.store.shaped.add(self.old)
            result = Tensor(self.case.store, fill.choice, Output(self.old.dims, fill.spread, self.old.rank))
        require(isinstance(result, Tensor | Invalid))
        self.new: Tensor | Invalid = result

    def doubt(self) -> Doubt | None:
        """None if the sides agree, or the engine does not fire."""
        old, new = self.old, self.new
        if isinstance(new, Invalid):
            return self._about_shapes()
        if not self.path.are_equal(old.choice, new.choice):
            return self._about_shapes() if self.is_lemma else None
        if _has_known_rank(old) and _has_known_rank(new):  # the engine compares what it knows of the shapes
            self.path.assume(old.rank == new.rank)
        if self.rule.drops_operand:
            self.path.assume(same_shape(old, new))
        elif not same_shape(old, new):
            return self._about_shapes()
        self.index = [self.path.size("index") for _ in max(old.dims, new.dims, key=len)]
        self.path.assume(inside(self.index, widened(old.dims, len(self.index), 1)))
        return self._about_elements() if self.path.possible(True) else None

    def smaller_doubt(self, first: Doubt) -> Doubt | None:
        """The doubt that is left if sizes are small, and sums are written out."""
        sizes = [size for tensor in self.case.store.tensors for size in tensor.dims if is_open(size)]
        small = both(*(size <= SMALL for size in sizes))
        if first.claim is None:
            if not first.is_undecided or self.path.really_possible(small) is not False:
                return first
            self.path.limits.add(f"sizes up to {SMALL}")
            return None
        if self.case.folds.all:
            self.case.folds.unrolled = True
        else:
            self.path.limit(small, f"sizes up to {SMALL}")
        self.case.store.forget()
        return self._about_elements()

    def _about_shapes(self) -> Doubt | None:
        if (possible := self.path.really_possible(True)) is False:
            return None
        firing = self._firing({})
        return firing and Doubt(*firing, is_undecided=possible is None)

    def _about_elements(self) -> Doubt | None:
        self.further = self._by_type()
        return next(self.further, None)

    def _by_type(self) -> Iterator[Doubt]:
        assert isinstance(self.new, Tensor)
        a, b = self.old.at(self.index), self.new.at(self.index)
        if a is b:
            self._note_example()
            return
        self._assume_inputs()
        for tensor in [*self.case.store.tensors]:
            if tensor.source:
                tensor.recall_promises(self.index, widened(self.old.dims, len(self.index), 1))
        claim = same(a, b)
        if not self.case.is_exact:
            claim |= ~is_finite(a) if stabilizes(self.rule) else ~is_finite(a) & ~is_finite(b)
        olds, news = self._steps(a), self._steps(b)
        self.path.premises |= dict.fromkeys(~_fails(step) for step in olds if self._divides_integers(step))
        claim = all_of([claim, *(~_fails(step) for step in news if self._divides_integers(step))])
        argument = Argument(self.case, self.questions, claim)
        casts = [step for step in news if step.op == "Cast" and step not in olds and not self.case.is_exact]
        lefts = [call for call in self.case.calls if call.is_left and casts]
        used = [x.choice.name for call in lefts for x in (*call.inputs, *call.outputs)]
        for types in self.path.assignments([*self._open_types(claim), *used]):
            is_coarser = _loses_digits(casts, [types[name] for name in used], types)
            holds = not is_coarser and argument.holds(types)
            if not holds and (firing := self._firing(types)):
                if self.path.really_possible(True) is False:
                    return
                links = argument.links([claim, *self.path.premises])
                yield Doubt(*firing) if is_coarser else Doubt(*firing, (a, b), claim, links, holds is None)
        self._note_example()

    def _steps(self, element: Element) -> list[Element]:
        """All that an element is computed from, in its sums too."""
        found = parts(element)
        for part in found:
            if fold := self.case.folds.all.get(part.label):
                found += [inner for inner in parts(*fold.terms.values()) if inner not in found]
        return found

    def _divides_integers(self, step: Element) -> bool:
        types = self.path.choices[step.type].own.options if isinstance(step.type, str) else [step.type]
        return step.op in ("Div", "Mod") and not INTEGERS.isdisjoint(types)

    def _open_types(self, claim: Element) -> list[str]:
        elements = parts(claim, *self.path.premises)
        elements += parts(*(term for fold in self.case.folds.all.values() for term in fold.terms.values()))
        return [*dict.fromkeys(part.type for part in elements if isinstance(part.type, str))]

    def _assume_inputs(self) -> None:
        """A rule with an opt-in tag promises nothing of some inputs. A constant may still be any."""
        if self.rule.tags & OPT_IN and not self._has_plain_inputs:
            self._has_plain_inputs = True
            for x in [x for x in self.case.store.tensors if x.name and not x.source and not x.is_constant]:
                self._assume_plain(x)

    def _assume_plain(self, x: Tensor) -> None:
        x.assume_everywhere(lambda index: is_finite(x.at(index)))
        is_input = "unsafe" in self.rule.tags and not x.holds_sizes
        if is_input and self.path.split(lambda dtype: dtype is not DType.BOOL, x.choice):
            x.assume_everywhere(lambda index: x.at(index) > 0)

    def _note_example(self) -> None:
        """A proof counts only if the engine fires in some case."""
        explorer, false = self.path.explorer, ~all_of([])
        if not explorer.has_example and self.path.really_possible(True):
            explorer.has_example = any(
                self._firing(types) and self.questions.follows(false, [*self.path.premises], types) is False
                for types in self.path.assignments(self._open_types(false))
            )

    def _firing(self, given: dict[str, Any]) -> tuple[dict[str, DType], list[int]] | None:
        """Types for everything, and the opsets in which the engine fires with them."""
        names = [x.choice.name for call in self.case.calls for x in (*call.inputs, *call.outputs)]
        for count, types in enumerate(self.path.assignments(names, given)):
            if count == _MAX_TYPINGS or self.is_lemma:
                return types, [*self.case.opset.own.options]
            if opsets := firing_opsets(self.case, types, not self.left.took_shortcut, lowers(self.rule)):
                return types, opsets
        return None


def _fails(division: Element) -> Element:
    return Element.of("Fails", DType.BOOL, division.args)


def _has_known_rank(x: Tensor) -> bool:
    """Whether the engine is sure to know it. Only a constant list of sizes or axes has a known length."""
    if x.is_shape_known or x.source is None:
        return x.is_shape_known or bool(x.is_constant)
    is_plain = x.source.op not in VIEWS - {"Unsqueeze"} and RECORDS[x.source.op].meaning is not None
    return is_plain and all(y.is_constant if y.holds_sizes else _has_known_rank(y) for y in x.source.inputs)


def _loses_digits(casts: Iterable[Element], used: Iterable[DType], types: Mapping[Any, Any]) -> bool:
    """Whether a cast keeps fewer digits than any step of the left side, which is more than rounding."""
    coarsest = min(
        (PRECISION[dtype] for dtype in used if dtype in PRECISION), default=PRECISION[DType.FLOAT64]
    )
    pairs = ([PRECISION.get(types.get(x.type, x.type), 0) for x in (cast, *cast.args)] for cast in casts)
    return any(0 < target < min(source, coarsest) for target, source in pairs)
