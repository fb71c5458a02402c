"""Ask z3 whether a claim about elements follows from some premises. Cases that ask alike share the answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import z3

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.meanings.elements import WHOLE, Element, apply, cast, constant, parts, variable
from graphopt.proofs.solver.ieee import COSTLY, Ieee, float_number
from graphopt.proofs.solver.paths import Explorer
from graphopt.proofs.solver.reals import Reals
from graphopt.proofs.solver.theory import Theory, type_of

#: Seconds for one question.
_PATIENCE = 2.0
#: Constants from here on can tell one float type's range from another's.
_LARGE = 65504
# A cast that is out of range is an unknown function here already, so z3 may give it any fixed value.
z3.set_param("rewriter.hi_fp_unspecified", True)
#: On floats this takes half the time of z3's own choice of steps.
_BIT_BY_BIT = z3.Then(
    "simplify", "fpa2bv", "simplify", "solve-eqs", "max-bv-sharing", "bit-blast", "aig", "sat"
)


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
        if part.op == "Cast":  # runtimes reach a half through float32, which can round twice
            is_indirect = dtype in HALVES and args[0].type in (FLOATS | INTEGERS) - {dtype}
            return cast(cast(args[0], DType.FLOAT32) if is_indirect else args[0], dtype)
        if part.op == "Div" and dtype in FLOATS and not part.kernel and args[1].op == "Constant":
            divisor = float_number(args[1].label, dtype)
            if (
                abs(math.frexp(divisor)[0]) == 0.5 and 2**-14 <= abs(divisor) <= 2**14
            ):  # its reciprocal is exact
                return Element.of("Mul", dtype, (args[0], constant(1 / divisor, dtype)))
        if part.op in ("Equal", "Less", "LessOrEqual") and all(map(_is_widened, args)):
            narrow = tuple(operand.args[0] for operand in args)
            args = narrow if narrow[0].type is narrow[1].type else args
        return Element.of(part.op, dtype, args, part.label, part.kernel)

    return rebuilt(roots, change)


def _is_widened(x: Element) -> bool:
    return x.op == "Cast" and (x.type is WHOLE or (x.type is DType.FLOAT64 and x.args[0].type in FLOATS))


def _differing(a: Element, b: Element) -> list[tuple[Element, Element]] | None:
    """The operands in which two casts, or two uses of one function, differ. None for anything else."""
    if a is b:
        return []
    is_alike = (a.op, a.label, a.kernel) == (b.op, b.label, b.kernel) and a.op in ("Cast", "Function", "Pow")
    if not is_alike or [x.type for x in a.args] != [y.type for y in b.args]:
        return None
    return [*zip(a.args, b.args, strict=True)]


def _renamed(roots: Sequence[Element]) -> tuple[Element, ...]:
    """With the variables numbered in order, so that questions which differ only in names are one."""
    numbers: dict[str, int] = {}

    def change(part: Element, args: tuple[Element, ...]) -> Element:
        if part.op != "Variable":
            return Element.of(part.op, part.type, args, part.label, part.kernel)
        number = numbers.setdefault(part.label, len(numbers))
        return variable(f"given[{number}]" if "[" in part.label else f"other {number}", part.type)

    return tuple(rebuilt(roots, change))


def _meets_range(elements: Sequence[Element]) -> bool:
    numbers = (float_number(e.label, type_of(e)) for e in elements if e.op == "Constant" and e.type in FLOATS)
    return any(_LARGE <= abs(number) < float("inf") for number in numbers)


def _has_two_logs(theory: Theory) -> bool:
    """The laws between logarithms grow with the cube of their number, so only the least case gets them."""
    return len(theory.uses.get("Log", ())) == 2 and "Exp" in theory.uses


class Questions:
    def __init__(self, explorer: Explorer, is_exact: bool) -> None:
        self.explorer, self.is_exact = explorer, is_exact
        self._answers: dict[tuple[Any, ...], bool | None] = {}

    def follows(self, claim: Element, premises: Sequence[Element], types: Mapping[Any, DType]) -> bool | None:
        """None if z3 cannot tell."""
        if (key := (claim, *premises, *types.items())) not in self._answers:
            asked = typed([claim, *premises], types)
            if not self.is_exact and not _meets_range(parts(*asked)):  # then all float types are alike
                asked = typed(asked, dict.fromkeys(FLOATS, DType.FLOAT32))
            if (plain := _renamed(asked)) not in self._answers:
                self._answers[plain] = self._ask(plain[0], plain[1:])
            self._answers[key] = self._answers[plain]
        return self._answers[key]

    def _ask(self, claim: Element, premises: Sequence[Element]) -> bool | None:
        pairs = _differing(*claim.args) if claim.op == "Same" else None
        if pairs is not None and all(self.follows(apply("Same", *pair), premises, {}) for pair in pairs):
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
            if any(
                p.label in ("Exp", "Log") and p.args[0].op in ("Add", "Div", "Mul", "Neg") for p in everything
            ):
                yield Reals(finite, _meets_range(everything), knows_laws=True)
            return
        if any(part.op in COSTLY and part.type in FLOATS and not part.kernel for part in everything):
            yield Ieee(is_rough=True)
        yield Ieee(is_rough=False)

    def _solver(self, theory: Theory, conditions: Sequence[Element], seconds: float) -> Any:
        formulas = [*map(theory, conditions)]
        if isinstance(theory, Reals) and theory.knows_laws and _has_two_logs(theory):
            theory.state_factors()
        solver = z3.Solver() if isinstance(theory, Ieee) else z3.SimpleSolver()
        if isinstance(theory, Ieee) and any(part.type in FLOATS for part in parts(*conditions)):
            solver = _BIT_BY_BIT.solver()
        solver.set("timeout", max(int(1000 * self.explorer.remaining(seconds)), 1))
        solver.add(z3.And(*formulas, *theory.facts))
        return solver

    def example(self, conditions: Sequence[Element], types: Mapping[Any, DType]) -> dict[str, Any] | None:
        """Each variable's value, in some case where all the conditions hold."""
        first, *others = asked = typed(conditions, types)
        # A rough answer is often real too, and is better than none.
        for theory in reversed([*self._theories(first, others)]):
            if (answer := (solver := self._solver(theory, asked, _PATIENCE / 2)).check()) == z3.sat:
                model = solver.model()
                return {p.label: theory.value(model, p) for p in parts(*asked) if p.op == "Variable"}
            if answer == z3.unsat:
                break
        return None
