"""Go through every case of one rule, up to some rank."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from itertools import chain, islice

import z3

from graphopt.graph.meanings.sizes import NoMeaningError
from graphopt.graph.shapes.facts import UnknownError
from graphopt.proofs.confirming import confirm, fires
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.solver.agreement import Sides
from graphopt.proofs.solver.alternatives import shortcuts
from graphopt.proofs.solver.calls import Case
from graphopt.proofs.solver.paths import Explorer, ImpossibleError, OutOfTimeError, Path
from graphopt.proofs.solver.questions import Questions
from graphopt.proofs.solver.witness import Doubt, witnesses
from graphopt.rewrites.language.syntax import Guarded, Literal, Operator, Pattern, Rule, parts
from graphopt.rewrites.language.terms import Build, Call, Fixed, Term, Variable, subterms
from graphopt.rewrites.standings import Standing

USUAL_RANK, MAX_RANK = 4, 8
#: Once a rule cannot be proved, the search for a counterexample goes on for this long at each rank.
_SEARCH_SECONDS = 2.5
#: A rule's helpers run on numbers that are still open, and may fail there in any way.
_FAILURES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    z3.Z3Exception,
)
_MORE_TYPES = 3
_LATE = "the solver ran out of time"


@dataclass
class Result:
    rank: int
    cases: int = 0
    limits: set[str] = field(default_factory=set)
    #: Why some case is not proved.
    obstacle: str = ""
    is_late: bool = False
    has_example: bool = False
    counterexample: Counterexample | None = None

    def standing(self, is_enough: bool = True) -> Standing:
        if self.obstacle or self.is_late:
            return Standing("tested", self.obstacle or _LATE)
        if not self.has_example:
            return Standing("tested", f"the solver finds no model up to rank {self.rank} on which it fires")
        # Of two limits on one thing, the lower holds throughout.
        lowest = {limit.rstrip("0123456789"): limit for limit in sorted(self.limits, reverse=True)}
        sizes = [*sorted(lowest.values()), *["all sizes"] * ("sizes up to " not in lowest)]
        if not self.limits:
            return Standing(
                "proved" if is_enough else "bounded", f"all values and sizes, up to rank {self.rank}"
            )
        return Standing("bounded", f"all values, {', '.join(sizes)}, up to rank {self.rank}")


def _terms(rule: Rule) -> list[Term]:
    guards = [part.guard for part in parts(rule.pattern) if isinstance(part, Guarded)]
    return [
        part for term in (*guards, *(t for _, t in rule.clauses), rule.replacement) for part in subterms(term)
    ]


def rank_needed(rule: Rule) -> int:
    """The usual rank, or more where the rule's own numbers suggest that higher ones are special."""
    ranks = [USUAL_RANK]
    for operator in (part for part in parts(rule.pattern) if isinstance(part, Operator)):
        for name, wanted in operator.keywords.items():
            given = wanted.value if isinstance(wanted, Literal) else None
            numbers = given if isinstance(given, tuple) else [given]
            ranks += [
                max(n + 1, -n) for n in numbers if isinstance(n, int) and name in ("axes", "axis", "perm")
            ]
    for term in _terms(rule):
        if any(isinstance(operand, Call) and operand.helper == "rank" for operand in term.operands):
            numbers = [operand.value for operand in term.operands if isinstance(operand, Fixed)]
            is_equality = getattr(term, "symbol", "") == "=="
            ranks += [n + (not is_equality) for n in numbers if isinstance(n, int)]
    return max(ranks)


class Proof:
    def __init__(self, rule: Rule, deadline: float, is_lemma: bool = False) -> None:
        self.rule, self.is_lemma, self.explorer = rule, is_lemma, Explorer(deadline, not rule.tags)
        self.questions = Questions(self.explorer, is_exact=not rule.tags)
        outer = [
            part for term in (*(t for _, t in rule.clauses), rule.replacement) for part in subterms(term)
        ]
        self.read = frozenset(
            t.name if isinstance(t, Variable) else t.op for t in outer if isinstance(t, Variable | Build)
        )
        self.shortcuts: dict[Pattern, tuple[str, Pattern]] = (
            {} if is_lemma else shortcuts(rule, self.read, self._holds)
        )
        self.read |= {term.name for term in _terms(rule) if isinstance(term, Variable)}

    @property
    def asks_rank(self) -> bool:
        return any(isinstance(term, Call) and term.helper == "rank" for term in _terms(self.rule))

    def _holds(self, lemma: Rule) -> bool:
        return (
            Proof(lemma, self.explorer.deadline, is_lemma=True).up_to(USUAL_RANK).standing().level == "proved"
        )

    def up_to(self, rank: int, is_hopeless: bool = False) -> Result:
        result, deadline = Result(rank), self.explorer.deadline
        try:
            for path in self.explorer.paths():
                if is_hopeless or result.obstacle:
                    self.explorer.deadline = min(self.explorer.deadline, time.monotonic() + _SEARCH_SECONDS)
                self._decide(path, result)
                if result.counterexample or (result.obstacle and self.is_lemma):
                    break
        except OutOfTimeError:
            result.is_late = True
        self.explorer.deadline, result.has_example = deadline, self.explorer.has_example
        return result

    def _decide(self, path: Path, result: Result) -> None:
        case, obstacle = Case(path, result.rank, self.questions.is_exact), ""
        result.cases += 1
        try:
            sides = Sides(self.rule, case, self.questions, self.read, self.shortcuts, self.is_lemma)
            if doubt := sides.doubt():
                result.counterexample = self._confirmed(sides, doubt) if path.is_new else None
                if not result.counterexample and (left := sides.smaller_doubt(doubt)):
                    result.counterexample = self._confirmed(sides, left) if left is not doubt else None
                    obstacle = _why(case, left)
        except NoMeaningError as error:
            obstacle = str(error) if path.possible(True) else ""
        except UnknownError:  # the engine does not fire, but a lemma must hold wherever its left side matches
            obstacle = "the right side cannot be built" if self.is_lemma else ""
        except ImpossibleError:
            pass
        except _FAILURES as error:
            obstacle = f"the prover cannot follow it ({error!r})" if path.possible(True) else ""
        result.limits |= path.limits
        result.obstacle = result.obstacle or obstacle

    def _confirmed(self, sides: Sides, doubt: Doubt) -> Counterexample | None:
        """One type may have no kernel, or hide the difference, so a few are tried."""
        doubts = () if self.is_lemma else chain([doubt], islice(sides.further, _MORE_TYPES))
        for ways in (
            ways for each in doubts for ways in witnesses(sides.case, self.questions, each, sides.old)
        ):
            self.explorer.remaining(0)
            model, feed = next((way for way in ways if fires(self.rule, way[0])), (None, {}))
            if model and (found := confirm(self.rule, model, [feed])):
                return found
        return None


def _why(case: Case, doubt: Doubt) -> str:
    if case.unknown:
        return f"{next(iter(case.unknown))[0]} has no meaning"
    return _LATE if doubt.is_undecided else "the solver leaves a doubt that onnxruntime does not confirm"
