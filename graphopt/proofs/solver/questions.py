"""Ask z3 whether a claim about elements follows from some premises. Cases that ask alike share the answer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import z3

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.elements import Element, cast, parts
from graphopt.proofs.solver.ieee import COSTLY, Ieee, float_number
from graphopt.proofs.solver.paths import Explorer
from graphopt.proofs.solver.reals import Reals
from graphopt.proofs.solver.theory import Theory, type_of

#: Seconds for one question.
_PATIENCE = 2.0
#: Constants from here on can tell one float type's range from another's.
_LARGE = 65504


def rebuilt(
    roots: Sequence[Element], change: Callable[[Element, tuple[Element, ...]], Element]
) -> list[Element]:
    """Each part of some elements, changed after its operands."""
    done: dict[Element, Element] = {}
    for part in parts(*roots):
        done[part] = change(part, tuple(done[operand] for operand in part.args))
    return [done[root] for root in roots]


def typed(roots: Sequence[Element], types: Mapping[Any, DType]) -> list[Element]:
    def change(part: Element, args: tuple[Element, ...]) -> Element:
        dtype = types.get(part.type, part.type)
        return (
            cast(args[0], dtype)
            if part.op == "Cast"
            else Element.of(part.op, dtype, args, part.label, part.kernel)
        )

    return rebuilt(roots, change)


def _meets_range(elements: Sequence[Element]) -> bool:
    numbers = (float_number(e.label, type_of(e)) for e in elements if e.op == "Constant" and e.type in FLOATS)
    return any(_LARGE <= abs(number) < float("inf") for number in numbers)


class Questions:
    def __init__(self, explorer: Explorer, is_exact: bool) -> None:
        self.explorer, self.is_exact = explorer, is_exact
        self._answers: dict[tuple[Element, ...], bool | None] = {}

    def follows(self, claim: Element, premises: Sequence[Element], types: Mapping[Any, DType]) -> bool | None:
        """None if z3 cannot tell."""
        asked = typed([claim, *premises], types)
        if not self.is_exact and not _meets_range(parts(*asked)):  # then all float types are alike
            asked = typed(asked, dict.fromkeys(FLOATS, DType.FLOAT32))
        if (key := tuple(asked)) not in self._answers:
            self._answers[key] = self._ask(key[0], key[1:])
        return self._answers[key]

    def _ask(self, claim: Element, premises: Sequence[Element]) -> bool | None:
        if claim.op == "Same" and claim.args[0] is claim.args[1]:
            return True
        answer = z3.unknown
        for theory in self._theories(claim, premises):
            if (answer := self._solver(theory, [~claim, *premises], _PATIENCE).check()) == z3.unsat:
                return True
        return None if answer == z3.unknown else False

    def _theories(self, claim: Element, premises: Sequence[Element]) -> Iterator[Theory]:
        """Quicker ones first. The last knows most."""
        everything = parts(claim, *premises)
        if not self.is_exact:
            finite = {p.args[0].label for p in premises if p.op == "IsFinite" and p.args[0].op == "Variable"}
            yield Reals(finite, _meets_range(everything))
            return
        if any(part.op in COSTLY and part.type in FLOATS and not part.kernel for part in everything):
            yield Ieee(is_rough=True)
        yield Ieee(is_rough=False)

    def _solver(self, theory: Theory, conditions: Sequence[Element], seconds: float) -> Any:
        formulas = [*map(theory, conditions)]
        solver = z3.Solver() if self.is_exact else z3.SimpleSolver()
        solver.set("timeout", max(int(1000 * self.explorer.remaining(seconds)), 1))
        solver.add(z3.And(*formulas, *theory.facts))
        return solver

    def example(self, conditions: Sequence[Element], types: Mapping[Any, DType]) -> dict[str, Any] | None:
        """Each variable's value, in some case where all the conditions hold."""
        first, *others = asked = typed(conditions, types)
        *_, theory = self._theories(first, others)
        if (solver := self._solver(theory, asked, _PATIENCE / 2)).check() != z3.sat:
            return None
        model = solver.model()
        return {part.label: theory.value(model, part) for part in parts(*asked) if part.op == "Variable"}
