"""The typed tree of a guard, a `let` or a right side."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any


class Type(IntFlag):
    """What a term may give. A term that may give several things has several flags."""

    #: The term is ill-typed, so it never has a value.
    NEVER = 0
    #: A value of the graph. One that is constant also serves as a number or a list.
    TENSOR = auto()
    TENSOR_ATTRIBUTE = auto()
    #: Also a truth value, an element type or a dynamic size.
    NUMBER = auto()
    LIST = auto()
    STRING = auto()
    #: What `**rest` binds.
    SET_OF_ATTRIBUTES = auto()
    NONE = auto()
    ANY = TENSOR | TENSOR_ATTRIBUTE | NUMBER | LIST | STRING | SET_OF_ATTRIBUTES | NONE
    AS_LIST = TENSOR | TENSOR_ATTRIBUTE | LIST
    AS_NUMBER = AS_LIST | NUMBER


@dataclass(frozen=True, slots=True)
class Term:
    type: Type
    operands: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Fixed(Term):
    """A number, string, type or None, or a list of those."""

    value: Any


@dataclass(frozen=True, slots=True)
class Variable(Term):
    name: str


@dataclass(frozen=True, slots=True)
class Call(Term):
    #: A key of `HELPERS`.
    helper: str


@dataclass(frozen=True, slots=True)
class Apply(Term):
    """One of the language's own operations.

    `symbol` is a key of `values.OPERATIONS`, or one of these, which do not simply evaluate each operand:
    "and", "or", "if" (condition, then, else), "list", "spread" (`*xs` in a list or among inputs), and
    "outputs" (a `Build`, and perhaps how many outputs it has).
    """

    symbol: str


@dataclass(frozen=True, slots=True)
class Build(Term):
    """A new node, whose inputs are the operands."""

    #: The operator, or if `is_variable`, the name that a `for` clause binds to it.
    op: str
    is_variable: bool
    #: `**rest` comes first, and has no name.
    keywords: tuple[tuple[str | None, Term], ...]


def subterms(term: Term, in_helpers: bool = True) -> list[Term]:
    """A term and everything in it, with or without the arguments of helpers."""
    found: dict[int, Term] = {}
    pending = [term]
    for part in pending:
        if id(part) not in found:  # in `a < b < c`, two comparisons share `b`
            found[id(part)] = part
            pending += part.operands if in_helpers or not isinstance(part, Call) else ()
            pending += (value for _, value in part.keywords) if isinstance(part, Build) else ()
    return [*found.values()]
