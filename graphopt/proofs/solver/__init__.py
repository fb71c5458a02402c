"""Prove a rule with z3, or find a model on which it is wrong. docs/proofs.md has the method."""

import time

from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.solver.proof import Proof, rank_needed
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.standings import Standing

#: A proof for lower ranks comes first. It finds small counterexamples, and stands if time then runs out.
_FIRST_RANK = 3


def prove(rule: Rule, seconds: float = 8.0) -> Standing | Counterexample:
    """A counterexample has been confirmed in onnxruntime, in this process."""
    if rule.topic == "types":
        from graphopt.proofs.solver.promotion import prove_promotion

        return prove_promotion(rule, time.monotonic() + seconds)
    proof = Proof(rule, time.monotonic() + seconds)
    first = proof.up_to(_FIRST_RANK)
    if first.counterexample or first.is_late:
        return first.counterexample or first.standing()
    last = proof.up_to(rank_needed(rule), is_hopeless=bool(first.obstacle))
    if last.is_late and first.standing().level != "tested":
        return first.standing(is_enough=False)
    return last.counterexample or (first if last.is_late and first.obstacle else last).standing()
