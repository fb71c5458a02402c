"""Run a function once for each way in which its open questions can be answered."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from graphopt.graph.meanings.elements import Element
from graphopt.graph.meanings.sizes import (
    ORACLE,
    Condition,
    Dim,
    Size,
    Truth,
    both,
    keys,
    negated,
)
from graphopt.proofs.solver.integers import Facts, Integers

#: Where a size must be a number and may be any, the sizes up to this one are tried.
SMALL = 3
#: A size that can be at most this many numbers, as a rank or an axis can, is tried with them all.
_FEW = 20
_T = TypeVar("_T")


class ImpossibleError(Exception):
    """No model is like the case at hand."""


class OutOfTimeError(Exception):
    pass


class Choice:
    """A type or an opset that is still open. It narrows only as far as something asks."""

    __slots__ = ("_same_as", "name", "options")

    def __init__(self, name: str, options: Iterable[Any]) -> None:
        self.name, self.options = name, tuple(options)
        self._same_as: Choice | None = None

    @property
    def own(self) -> Choice:
        """The one that stands for all choices that are known to equal this one."""
        return self._same_as.own if self._same_as else self

    @property
    def token(self) -> Any:
        """Its value, or while it has several, its name."""
        own = self.own
        return own.options[0] if len(own.options) == 1 else own.name

    def keep(self, allowed: Collection[Any]) -> None:
        own = self.own
        own.options = tuple(option for option in own.options if option in allowed)
        if not own.options:
            raise ImpossibleError

    def join(self, other: Choice) -> None:
        if self.own is not other.own:
            self.keep(other.own.options)
            other.own._same_as = self.own


@dataclass(slots=True)
class _Fork:
    count: int
    taken: int = 0


class Explorer:
    """What all the cases of one proof share."""

    def __init__(self, deadline: float, is_exact: bool = True) -> None:
        #: Whether floats are those of IEEE 754, and not real numbers.
        self.is_exact = is_exact
        self.deadline, self.integers, self.root = deadline, Integers(), Facts()
        #: Whether some case is known to be possible.
        self.has_example = False
        #: The numbers that a size can be, by the facts and the size's key.
        self.pinned: dict[tuple[Facts, str], list[int] | None] = {}

    def remaining(self, most: float) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        return min(left, most)

    def paths(self) -> Iterator[Path]:
        """Each path is run from the start, and repeats the earlier one's answers up to its last fork."""
        forks: list[_Fork] = []
        while True:
            self.remaining(0)
            token = ORACLE.set(path := Path(self, forks))
            try:
                yield path
            finally:
                ORACLE.reset(token)
            del forks[path.passed :]
            while forks and forks[-1].taken == forks[-1].count - 1:
                forks.pop()
            if not forks:
                return
            forks[-1].taken += 1


class Path:
    """One case: the answers so far, and what follows from them."""

    def __init__(self, explorer: Explorer, forks: list[_Fork]) -> None:
        self.explorer, self.facts, self._forks = explorer, explorer.root, forks
        self.passed, self._replayed = 0, len(forks)
        #: What is known of elements.
        self.premises: dict[Element, None] = {}
        self.choices: dict[str, Choice] = {}
        self.unequal: list[tuple[Choice, Choice]] = []
        #: Phrases such as "sizes up to 3", for what was cut short to get here.
        self.limits: set[str] = set()
        self._counts: dict[str, int] = {}
        self._known: set[Truth] = {True}

    @property
    def is_new(self) -> bool:
        """Whether no earlier path has come this way."""
        return self.passed >= self._replayed

    def name(self, stem: str) -> str:
        self._counts[stem] = self._counts.get(stem, 0) + 1
        return f"{stem}{self._counts[stem]}"

    def size(self, stem: str) -> Size:
        return Size.of("unknown", self.name(stem))

    def choice(self, options: Iterable[Any]) -> Choice:
        made = Choice(self.name("choice"), options)
        made.keep(made.options)
        return self.choices.setdefault(made.name, made)

    def choose(self, options: Sequence[_T]) -> _T:
        if len(options) == 1:
            return options[0]
        if self.passed == len(self._forks):
            if not options or not self.possible(True):
                raise ImpossibleError
            self._forks.append(_Fork(len(options)))
        self.passed += 1
        return options[self._forks[self.passed - 1].taken]

    def assume(self, condition: Truth) -> None:
        if condition is False:
            raise ImpossibleError
        if condition not in self._known:
            self.facts = self.facts.plus(condition)
            self._learn(condition)

    def _learn(self, condition: Truth) -> None:
        self._known.add(condition)
        if isinstance(condition, Condition) and condition.op == "and":
            for part in condition.args:
                self._learn(part)

    def possible(self, condition: Truth) -> bool:
        if condition is False or negated(condition) in self._known:
            return False
        self.explorer.remaining(0)
        return self.explorer.integers.possible(self.facts.plus(condition))

    def really_possible(self, condition: Truth) -> bool | None:
        """With all of arithmetic. None if z3 cannot tell."""
        if not self.possible(condition):
            return False
        return self.explorer.integers.really_possible(
            self.facts.plus(condition), self.explorer.remaining(0.5)
        )

    def proves(self, condition: Truth) -> bool:
        if self.possible(negated(condition)):
            return False
        self._known.add(condition)
        return True

    def decide(self, condition: Truth) -> bool:
        if not isinstance(condition, Condition):
            return condition
        if self.proves(condition) or self.proves(negated(condition)):
            return condition in self._known
        holds = self.choose((True, False))
        self.assume(condition if holds else negated(condition))
        return holds

    def pin(self, size: Dim, most: int = SMALL) -> int:
        if not isinstance(size, Size):
            return size
        if (options := self._options(size)) is None:
            self.limit(both(size >= -most, size <= most), f"sizes up to {most}")
            options = self._options(size) or []
        number = self.choose(options)
        self.assume(size == number)
        return number

    def _options(self, size: Size) -> list[int] | None:
        if (key := (self.facts, size.key)) not in self.explorer.pinned:
            self.explorer.pinned[key] = self.explorer.integers.values(self.facts, size, _FEW)
        return self.explorer.pinned[key]

    def limit(self, condition: Truth, phrase: str) -> None:
        """Leave out the cases that are too large."""
        if not self.proves(condition):
            self.limits.add(phrase)
            self.assume(condition)

    def holds(self, premise: Element) -> bool:
        """Whether a condition on elements holds in the case at hand."""
        if premise not in self.premises and ~premise not in self.premises:
            self.premises[self.choose((premise, ~premise))] = None
        return premise in self.premises

    def fix(self, choice: Choice) -> Any:
        choice.keep([found := self.choose(choice.own.options)])
        return found

    def split(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A function's result where some arguments are choices. They narrow to the values that give it."""
        owners = [*dict.fromkeys(a.own for a in arguments if isinstance(a, Choice))]
        for earlier in owners[:-1]:
            self.fix(earlier)
        groups: dict[Any, tuple[Any, list[Any]]] = {}
        for option in owners[-1].options if owners else [None]:
            given = [
                (option if a.own is owners[-1] else a.token) if isinstance(a, Choice) else a
                for a in arguments
            ]
            result = function(*given)
            groups.setdefault((type(result), *keys([result])), (result, []))[1].append(option)
        result, options = self.choose([*groups.values()])
        if owners:
            owners[-1].keep(options)
        return result

    def are_equal(self, a: Choice, b: Choice) -> bool:
        if len(a.own.options) == 1 or len(b.own.options) == 1 or a.own is b.own:
            first, second = sorted((a, b), key=lambda choice: len(choice.own.options))
            return bool(self.split(lambda x, y: x == y, first, second))
        if set(a.own.options).isdisjoint(b.own.options) or self.choose((False, True)):
            self.unequal.append((a, b))
            return False
        a.join(b)
        return True

    def assignments(
        self, names: Iterable[str], given: dict[str, Any] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Each way to give these choices a value, besides those that are given."""
        given = given or {}
        owners = [own for own in dict.fromkeys(self.choices[n].own for n in names) if own.name not in given]
        for values in itertools.product(*(own.options for own in owners)):
            chosen = {own.name: value for own, value in zip(owners, values, strict=True)} | given
            found = {name: chosen[c.own.name] for name, c in self.choices.items() if c.own.name in chosen}
            if all(found.get(a.name, a.token) != found.get(b.name, b.token) for a, b in self.unequal):
                yield found
