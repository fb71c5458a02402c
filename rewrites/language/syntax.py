"""What a parsed rule consists of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphopt.graph.dtypes import DType
from graphopt.rewrites.language.terms import Term

Bindings: TypeAlias = dict[str, Any]

#: Each tag, and the liberty that it takes. A rule without one gives the same bits.
TAGS = {
    "rounding": "results are close wherever no intermediate overflows or underflows",
    "changes-nan": "results may differ where an input is NaN or infinite",
    "unsafe": "results may differ at signed zeros, NaN, infinities, or outside a function's domain",
}
OPT_IN = frozenset({"changes-nan", "unsafe"})
#: With this tag a rule runs by default, although it has one of those.
DEFAULT = "default"


class RuleSyntaxError(Exception):
    """A fault at a line and column of the text being parsed, both counted from 1."""

    def __init__(self, message: str, line: int, column: int) -> None:
        super().__init__(message)
        self.line, self.column = line, column


@dataclass(frozen=True, slots=True, eq=False)
class Name:
    """`x`, `x := pattern`, or with no name, `_`."""

    name: str | None
    inner: Pattern | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A number, string, type or list; `near(number)` when not `exact`."""

    value: Any
    exact: bool = True


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """`const(w)`, or `scalar(s)`: one number throughout, which does not broadcast the other operands."""

    inner: Pattern
    scalar: bool


@dataclass(frozen=True, slots=True, eq=False)
class Optional:
    inner: Pattern


@dataclass(frozen=True, slots=True, eq=False)
class Variadic:
    name: str | None


@dataclass(frozen=True, slots=True, eq=False)
class Either:
    options: tuple[Pattern, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Guarded:
    inner: Pattern
    guard: Term


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    #: An operator of another domain is "domain.Name".
    ops: frozenset[str]
    #: The name that a `for` clause gives the operator.
    variable: str | None
    inputs: tuple[Pattern, ...]
    keywords: dict[str, Pattern]
    #: The name of `**rest`, which takes the attributes that `keywords` leaves.
    rest: str | None = None
    #: The `k` of `Op(...)[k]`. Without it the node must have one output, or the rule replaces them all.
    output: int | None = None


Pattern: TypeAlias = Name | Literal | Constant | Optional | Variadic | Either | Guarded | Operator


RANDOM = "random"


@dataclass(frozen=True, slots=True)
class TensorExample:
    """`x: f32[2, 3]` in a `given` clause: an input, or with `= values` or `= random` a constant."""

    dtype: DType
    shape: tuple[int | str, ...] | None
    values: Any = None


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    name: str
    topic: str
    tags: frozenset[str]
    pattern: Pattern
    #: `let` and `if` clauses in order; an `if` has no name.
    clauses: tuple[tuple[str | None, Term], ...]
    replacement: Term
    #: Whether the right side is a list, with a value for each output of the root.
    replaces_all: bool
    #: Whether the right side lacks an operand that the left side broadcasts, and so may lose its shape.
    drops_operand: bool
    #: One for each `given` clause: a name's `TensorExample`, value or `Term`.
    examples: tuple[dict[str, Any], ...] = field(repr=False)
    #: The comment above the rule, the rule as written, and its file and line.
    doc: str = ""
    text: str = ""
    location: str = ""
    file_text: str = field(default="", repr=False)
    #: The message for its first wrong type, and whether wrong types keep it from ever firing.
    fault: str = ""
    is_dead: bool = False


def children(pattern: Pattern) -> tuple[Pattern, ...]:
    if isinstance(pattern, Operator):
        return *pattern.inputs, *pattern.keywords.values()
    if isinstance(pattern, Either):
        return pattern.options
    return () if isinstance(pattern, (Literal, Variadic)) or pattern.inner is None else (pattern.inner,)


def parts(pattern: Pattern) -> list[Pattern]:
    """A pattern and everything in it."""
    found = [pattern]
    for part in found:
        found += children(part)
    return found


def roots(pattern: Pattern) -> list[Pattern]:
    """The alternatives that a pattern offers for its outermost value."""
    if isinstance(pattern, Either):
        return [root for option in pattern.options for root in roots(option)]
    if isinstance(pattern, (Name, Guarded)) and pattern.inner is not None:
        return roots(pattern.inner)
    return [pattern]


#: What produces a constant input, in place of an operator.
CONSTANT = "<constant>"


class Start(NamedTuple):
    """One way in which a left side begins."""

    ops: frozenset[str]
    output: int
    #: For some of the inputs, what must produce each.
    needs: list[frozenset[str]]


def starts(pattern: Pattern) -> list[Start]:
    return [
        Start(root.ops, root.output or 0, [kinds for operand in root.inputs if (kinds := _kinds(operand))])
        for root in roots(pattern)
        if isinstance(root, Operator)
    ]


def _kinds(pattern: Pattern) -> frozenset[str]:
    """What must produce an input for it to match; nothing if anything may."""
    found: set[str] = set()
    for root in roots(pattern):
        if isinstance(root, Operator):
            found |= root.ops
        elif isinstance(root, Constant) or (isinstance(root, Literal) and root.value is not None):
            found.add(CONSTANT)
        else:
            return frozenset()
    return frozenset(found)
