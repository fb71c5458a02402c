"""Whether a rule may lose its root's shape by dropping an operand that was broadcast."""

import ast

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

_GROWING = BROADCASTING | {"Expand"}


def drops_operand(left: list[Pattern], right: list[ast.expr]) -> bool:
    """`left` holds every part of the left side, and `right` the right side and its `let` clauses."""
    kept = _operand_names(right)
    for part in left:
        if isinstance(part, Name) and part.name in kept and part.inner is not None:
            kept |= {inner.name for inner in parts(part.inner) if isinstance(inner, Name) and inner.name}
    growing = (part for part in left if isinstance(part, Operator) and part.ops & _GROWING)
    return any(_lost(operand, kept) for part in growing for operand in part.inputs)


def _operand_names(trees: list[ast.expr]) -> set[str]:
    """A name that only a helper sees lends the result no shape."""
    found, pending = set(), list[ast.AST](trees)
    while pending:
        match node := pending.pop():
            case ast.Name(name):
                found.add(name)
            case ast.Call(ast.Name(name)) if name[0].islower():
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return found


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
        case Operator(ops, _, (first, *_)):  # one that broadcasts is looked at in its own turn
            return ops.isdisjoint(BROADCASTING) and _lost(first, kept)
    return False  # a literal or a scalar matches only where it does not broadcast
