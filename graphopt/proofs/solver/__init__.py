"""Prove a rule with z3, or find a model on which it is wrong. docs/proofs.md has the method."""

import time

from graphopt.graph.properties import Kind
from graphopt.graph.records import having
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import promotes
from graphopt.proofs.solver.promotion import prove_promotion
from graphopt.proofs.solver.proof import MAX_RANK, USUAL_RANK, Proof, rank_needed
from graphopt.rewrites.language.syntax import Operator, Rule, parts
from graphopt.rewrites.standings import Standing

#: A proof for lower ranks comes first. It finds small counterexamples, and stands if time then runs out.
_FIRST_RANK = 3
_MAX_ELEMENTWISE_RANK = 32
_ELEMENTWISE = having(Kind.UNARY, Kind.PARAMETRIC, Kind.BROADCASTING, Kind.COMPARISON)


def prove(rule: Rule, seconds: float = 8.0) -> Standing | Counterexample:
    """A counterexample has been confirmed in onnxruntime, in this process."""
    if promotes(rule):
        return prove_promotion(rule, time.monotonic() + seconds)
    proof = Proof(rule, time.monotonic() + seconds)
    needed = rank_needed(rule)
    rank = needed if needed <= MAX_RANK else USUAL_RANK
    operators = {op for part in parts(rule.pattern) if isinstance(part, Operator) for op in part.ops}
    if operators <= _ELEMENTWISE:  # for these, all ranks are one case
        last = proof.up_to(min(max(needed, MAX_RANK if proof.asks_rank else 0), _MAX_ELEMENTWISE_RANK))
        return last.counterexample or last.standing(is_enough=last.rank >= needed)
    first = proof.up_to(_FIRST_RANK)
    if first.counterexample or first.is_late:
        return first.counterexample or first.standing()
    last = proof.up_to(rank, is_hopeless=bool(first.obstacle))
    if last.is_late and not last.obstacle and first.standing().level != "tested":
        return first.standing(is_enough=False)
    return last.counterexample or (first if first.obstacle else last).standing(is_enough=rank == needed)
