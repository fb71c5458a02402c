"""Whether a rule may lose its root's shape by dropping an operand that was broadcast."""

from graphopt.graph.records import BROADCASTING
from graphopt.rewrites.language.syntax import (
    Constant,
    Either,
    Guarded,
    Name,
    Operator,
    Optional,
    Pattern,
    Variadic,
    parts,
)
from graphopt.rewrites.language.terms import Term, Variable, subterms

_GROWING = BROADCASTING | {"Expand"}


def drops_operand(left: list[Pattern], right: list[Term]) -> bool:
    """`left` holds every part of the left side, and `right` the right side and its `let` clauses."""
    # A name that only a helper reads does not pass its shape on to the result.
    kept = {t.name for term in right for t in subterms(term, in_helpers=False) if isinstance(t, Variable)}
    for part in left:
        if isinstance(part, Name) and part.name in kept and part.inner is not None:
            kept |= {inner.name for inner in parts(part.inner) if isinstance(inner, Name) and inner.name}
    growing = (part for part in left if isinstance(part, Operator) and part.ops & _GROWING)
    return any(_lost(operand, kept) for part in growing for operand in part.inputs)


def _lost(operand: Pattern, kept: set[str]) -> bool:
    match operand:
        case Name(name) | Variadic(name) if name in kept:
            return False
        case Name(_, None) | Variadic():
            return True
        case Name(_, inner) | Constant(inner, False) | Optional(inner) | Guarded(inner) if inner is not None:
            return _lost(inner, kept)
        case Either(options):
            return any(_lost(option, kept) for option in options)
        case Operator(ops, _, (first, *_)):  # `drops_operand` checks a broadcasting one separately
            return ops.isdisjoint(BROADCASTING) and _lost(first, kept)
    return False  # a literal or a scalar matches only where it does not broadcast
