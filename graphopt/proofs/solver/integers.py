"""Ask z3 about sizes and indices.

Products and quotients of two unknowns make its work unpredictable. So most questions treat them as functions
of which only a few facts are known, and only a hard question gets the real ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import z3

from graphopt.graph.meanings.sizes import Condition, Dim, Term, Truth, is_open

_INT = z3.IntSort()
_TIMES = z3.Function("times", _INT, _INT, _INT)
_OVER = z3.Function("over", _INT, _INT, _INT)
#: In z3's own units, which unlike seconds give the same answer on every run.
_EFFORT = 2_000_000
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": lambda a, b: a + b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a / b,
    "==": lambda a, b: a == b,
    "<=": lambda a, b: a <= b,
    "if": z3.If,
    "not": z3.Not,
    "and": z3.And,
}


class Facts:
    """A list of conditions. Lists that start alike share that start, and the answers found for it."""

    __slots__ = ("answers", "condition", "depth", "longer", "parent")

    def __init__(self, parent: Facts | None = None, condition: Truth = True) -> None:
        self.parent, self.condition = parent, condition
        self.depth: int = parent.depth + 1 if parent else 0
        self.longer: dict[Truth, Facts] = {}
        #: For each kind of question, whether the facts can all hold. None if z3 could not tell.
        self.answers: dict[bool, bool | None] = {}

    def plus(self, condition: Truth) -> Facts:
        if condition is True:
            return self
        if (found := self.longer.get(condition)) is None:
            found = self.longer[condition] = Facts(self, condition)
        return found

    def chain(self) -> list[Facts]:
        found: list[Facts] = []
        while self.parent:
            found.append(self)
            self = self.parent
        return found[::-1]


class _Translation:
    def __init__(self, is_precise: bool) -> None:
        self.is_precise = is_precise
        #: By a term's key: the term, its formula, and the facts about the products and quotients in it.
        self._done: dict[str, tuple[Term, Any, dict[str, Any]]] = {}

    def __call__(self, term: Dim | Truth) -> tuple[Any, dict[str, Any]]:
        if not isinstance(term, Term):
            return z3.BoolVal(term) if isinstance(term, bool) else z3.IntVal(term), {}
        if term.key not in self._done:
            self._done[term.key] = term, *self._translate(term)
        return self._done[term.key][1:]

    def _translate(self, term: Term) -> tuple[Any, dict[str, Any]]:
        operands = [*map(self, term.args[term.op == "unknown" :])]
        args, facts = [formula for formula, _ in operands], dict[str, Any]()
        for _, more in operands:
            facts |= more
        if term.op == "unknown":
            return z3.Function(term.args[0], *[_INT] * (len(args) + 1))(*args), facts
        is_hard = term.op in ("*", "//") and is_open(term.args[term.op == "//"])
        if is_hard and not self.is_precise:
            formula, facts[term.key] = (_product if term.op == "*" else _quotient)(*args)
            return formula, facts
        return _OPERATIONS[term.op](*args), facts


def _product(a: Any, b: Any) -> tuple[Any, Any]:
    result = _TIMES(a, b)
    facts = [result == _TIMES(b, a), (result == 0) == z3.Or(a == 0, b == 0)]
    for x, y in ((a, b), (b, a)):
        facts += [z3.Implies(x == 1, result == y), z3.Implies(z3.And(x >= 2, y >= 0), result >= 2 * y)]
    return result, z3.And(facts)


def _quotient(a: Any, b: Any) -> tuple[Any, Any]:
    result = _OVER(a, b)
    whole, facts = _product(result, b)
    bounds = z3.And(whole <= a, a < whole + b, (result < 0) == (a < 0))
    return result, z3.And(facts, z3.Implies(b > 0, bounds))


class Integers:
    def __init__(self) -> None:
        self._rough, self._precise = _Translation(False), _Translation(True)
        self._solver = z3.SimpleSolver()
        self._solver.set("rlimit", _EFFORT)
        #: The facts that the solver holds, each in a scope of its own, and the products that each brought.
        self._stack: list[tuple[Facts, set[str]]] = []

    def possible(self, facts: Facts) -> bool:
        """False only if the facts contradict each other."""
        if False not in facts.answers:
            self._load(facts)
            facts.answers[False] = self._solver.check() != z3.unsat
        return bool(facts.answers[False])

    def really_possible(self, facts: Facts, seconds: float) -> bool | None:
        """As `possible`, with real products and quotients. None if z3 cannot tell in this time."""
        if not self.possible(facts):
            return False
        if not any(self._rough(link.condition)[1] for link in facts.chain()):
            return True
        if True not in facts.answers:
            answer = self._fresh(facts, seconds).check()
            facts.answers[True] = None if answer == z3.unknown else bool(answer == z3.sat)
        return facts.answers[True]

    def values(self, facts: Facts, size: Dim, most: int) -> list[int] | None:
        """Each number that the size can be, or None if there are more than `most`."""
        self._load(facts.plus(Condition.of("==", size, size)))
        formula, found = self._rough(size)[0], list[int]()
        self._solver.push()
        while (answer := self._solver.check()) == z3.sat and len(found) <= most:
            found.append(self._solver.model().eval(formula, model_completion=True).as_long())
            self._solver.add(formula != found[-1])
        self._solver.pop()
        return sorted(found, key=lambda n: (abs(n), n < 0)) if answer == z3.unsat else None

    def example(self, facts: Facts, seconds: float) -> Callable[[Dim], int] | None:
        """The number that each size is in some case of which the facts hold."""
        if not self.possible(facts) or (solver := self._fresh(facts, seconds)).check() != z3.sat:
            return None
        model = solver.model()
        return lambda size: int(model.eval(self._precise(size)[0], model_completion=True).as_long())

    def _fresh(self, facts: Facts, seconds: float) -> Any:
        solver = z3.SimpleSolver()
        solver.set("timeout", max(int(seconds * 1000), 1))
        solver.add(*(self._precise(link.condition)[0] for link in facts.chain()))
        return solver

    def _load(self, facts: Facts) -> None:
        missing = []
        while facts.parent and (
            facts.depth > len(self._stack) or self._stack[facts.depth - 1][0] is not facts
        ):
            missing.append(facts)
            facts = facts.parent
        if extra := len(self._stack) - facts.depth:
            self._solver.pop(extra)
            del self._stack[facts.depth :]
        for link in reversed(missing):
            formula, products = self._rough(link.condition)
            known = self._stack[-1][1] if self._stack else set()
            self._solver.push()
            self._assert([formula, *(fact for key, fact in products.items() if key not in known)])
            self._stack.append((link, known.union(products) if products else known))

    def _assert(self, formulas: Iterable[Any]) -> None:
        for formula in formulas:  # `Solver.add` spends most of its time checking types
            z3.Z3_solver_assert(self._solver.ctx.ref(), self._solver.solver, formula.as_ast())
