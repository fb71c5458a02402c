"""Every rule tests itself: its left side becomes a model, the rule must fire, and both sides must agree."""

from pathlib import Path

from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import UntestedError
from graphopt.proofs.search import find_fault
from graphopt.rewrites.language.syntax import Rule

__all__ = ["Counterexample", "UntestedError", "check_rule", "find_fault"]


def check_rule(
    rule: Rule, seed: int = 0, empty: bool = True, custom_ops: tuple[Path, ...] = ()
) -> str | None:
    """Why the rule fails its test, with a counterexample where there is one; None if it passes.

    With `empty`, dynamic dimensions are 0 in some input sets. Raises `UntestedError`.
    """
    fault = find_fault(rule, seed, empty, custom_ops)
    return fault.text if isinstance(fault, Counterexample) else fault
