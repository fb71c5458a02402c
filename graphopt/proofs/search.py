"""Search for a model and inputs on which a rule is wrong: its examples, random models, and near misses."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from graphopt.errors import RuleError
from graphopt.graph.ir import Model
from graphopt.parity.releases import installed
from graphopt.proofs import drawing, feeds, landmarks
from graphopt.proofs.cases import Case
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import UntestedError, fire, pair_of, promotes
from graphopt.proofs.judging import Pair
from graphopt.proofs.mutations import Mutator
from graphopt.proofs.stepping import Feed
from graphopt.proofs.validity import is_valid
from graphopt.rewrites.language.syntax import OPT_IN, Rule

#: For each unit of effort: how many varied models are compared, and how many are tried to find those.
_VARIED, _TRIES = 34, 150
#: An example may leave much to chance, so it gets this many attempts before it is said not to fire.
_PATIENCE = 600


def find_fault(
    rule: Rule,
    seed: int = 0,
    empty: bool = True,
    custom_ops: tuple[Path, ...] = (),
    *,
    effort: int = 1,
    beyond: Rule | None = None,
) -> Counterexample | str | None:
    """A counterexample, or why the rule fails its test without one; None if it passes.

    With `empty`, dynamic dimensions are 0 in some input sets. `effort` multiplies the number of varied
    models. `beyond` is a stricter form of the rule, and the effort then goes to the models on which only
    `rule` fires. Raises `UntestedError`.
    """
    if rule.is_dead:
        return f"the rule can never fire: {rule.fault}"
    try:
        return _Search(rule, seed, empty, custom_ops, beyond).run(effort)
    except RuleError as error:
        return str(error).removeprefix(f"{rule.location}: ")


class _Search:
    def __init__(
        self, rule: Rule, seed: int, empty: bool, custom_ops: tuple[Path, ...], beyond: Rule | None
    ) -> None:
        self.rule, self.empty, self.custom_ops, self.beyond = rule, empty, custom_ops, beyond
        self.rng = Random(f"{seed} {rule.name}")
        self.generator = np.random.default_rng(self.rng.getrandbits(32))
        self.numbers = landmarks.of_rule(rule)
        #: The cases on which the rule fired and both sides ran.
        self.fired: list[Case] = []
        #: How the installed release may have caused a difference, and why it could not run a model.
        self.suspected_faults: list[str] = []
        self.obstacles: list[str] = []

    def run(self, effort: int) -> Counterexample | str | None:
        rule = self.rule
        for number, example in enumerate(rule.examples, 1):
            fired, earlier = len(self.fired), len(self.obstacles)
            if found := self._usual(example, 100, 6):
                return found
            if len(self.fired) == fired:
                if not self.obstacles[earlier:]:
                    return (
                        f"the rule does not fire on `given` example {number}, or onnxruntime cannot run that"
                    )
                self.suspected_faults.append(self.obstacles[earlier])
        found = self._usual({}, 30, 4) if rule.examples else self._usual({}, 600, 10)
        if found := found or self._every_half() or self._varied(effort):
            return found
        if reasons := self.suspected_faults or ([] if self.fired else self.obstacles):
            raise UntestedError(reasons[0])
        if not self.fired:
            return "the rule never fires on a model built from its left side; add a `given` example"
        return None

    def _usual(self, given: dict[str, Any], attempts: int, wanted: int) -> Counterexample | None:
        before = len(self.fired)
        for attempt in range(max(attempts, _PATIENCE) if given else attempts):
            if attempt >= attempts and len(self.fired) > before:
                break
            case = drawing.usual(self.rule, given, attempt, self.rng)
            if case and (pair := self._pair(case)):
                if found := self._compare(pair, self._feeds(case)):
                    return found
                self.fired += [case] * bool(pair.compared)
                if len(self.fired) == before + wanted:
                    break
        return None

    def _every_half(self) -> Counterexample | None:
        for example in () if self.rule.tags & OPT_IN else (*self.rule.examples[:1], {}):
            for attempt in range(12):
                case = drawing.for_every_half(self.rule, example, attempt, self.rng)
                if case and (feed := feeds.every_half(case)) and (pair := self._pair(case)):
                    if (pair.elementwise or not self.rule.tags) and (found := self._compare(pair, [feed])):
                        return found
                    break
        return None

    def _varied(self, effort: int) -> Counterexample | None:
        compared = 0
        for case, pair in self._variants(_TRIES * effort * (3 if self.beyond else 1)):
            if found := pair.counterexample(self._feeds(case)):
                if promotes(self.rule) or is_valid(found):
                    return found
            elif pair.compared:
                self.fired.append(case)
                if (compared := compared + 1) == _VARIED * effort:
                    break
        return None

    def _variants(self, tries: int) -> Iterator[tuple[Case, Pair]]:
        """Walk from the cases that fired to others that do, a change or two at a time."""
        mutator, starts = Mutator(self.rule, self.rng, self.empty), len(self.fired)
        for _ in range(tries):
            if (case := self._variant(mutator, starts)) is None:
                continue
            firing = fire(self.rule, case.model)
            if not promotes(self.rule) and (firing.refused or (firing.right and self.rng.random() < 0.05)):
                if (case := mutator.loosened(case)) is None:
                    continue
                firing = fire(self.rule, case.model)
            if firing.right and (pair := self._varied_pair(case, firing.right)):
                yield case, pair

    def _varied_pair(self, case: Case, right: Model) -> Pair | None:
        if not (promotes(self.rule) or case.is_sound()):
            return None
        if self.beyond and fire(self.beyond, case.model).right:
            self.fired += [case] * (self.rng.random() < 0.3)
            return None
        # A fault of an old release must neither crash the search nor leave the rule untested.
        if any(installed().faults([*case.model.graph.nodes], {})):
            return None
        try:
            return pair_of(self.rule, case.model, right, self.custom_ops)
        except UntestedError:
            return None

    def _variant(self, mutator: Mutator, starts: int) -> Case | None:
        rng = self.rng
        if promotes(self.rule):  # a mutation wants a well-typed model
            return drawing.unusual(self.rule, (), rng)
        if self.fired and rng.random() < 0.8:
            # Half of the walks start afresh, so that they do not all drift into one corner.
            case = rng.choice(self.fired[:starts] if starts and rng.random() < 0.5 else self.fired)
            return mutator.mutated(case, rng.choice((1, 1, 1, 2, 2, 3)))
        fresh = drawing.unusual(self.rule, mutator.lengths, rng)
        return fresh and mutator.mutated(fresh, rng.choice((0, 0, 1, 2)))

    def _pair(self, case: Case) -> Pair | None:
        if (right := fire(self.rule, case.model).right) is None:
            return None
        try:
            return pair_of(self.rule, case.model, right, self.custom_ops)
        except UntestedError as error:
            self.obstacles.append(str(error))
            return None

    def _feeds(self, case: Case) -> Iterable[Feed]:
        return feeds.drawn(case, self.rule.tags, self.numbers, self.generator, self.empty)

    def _compare(self, pair: Pair, inputs: Iterable[Feed]) -> Counterexample | None:
        found = pair.counterexample(inputs)
        self.suspected_faults += filter(None, [pair.suspected_fault])
        self.obstacles += filter(None, [pair.obstacle])
        return found
