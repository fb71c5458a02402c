"""Show once that a part's alternatives are all equal, so that a proof need not try each with every other."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from graphopt.rewrites.language.syntax import (
    Either,
    Guarded,
    Literal,
    Name,
    Operator,
    Pattern,
    Rule,
    Variadic,
    children,
)
from graphopt.rewrites.language.terms import Build, Call, Fixed, Term, Type, Variable, subterms

#: A part with fewer alternatives is simply tried with each.
_MANY = 6
_shown: set[str] = set()


def shortcuts(
    rule: Rule, read: Collection[str], holds: Callable[[Rule], bool]
) -> dict[Pattern, tuple[str, Pattern]]:
    """For each part whose alternatives agree on its one float operand: that operand, and the simplest."""
    found: dict[Pattern, tuple[str, Pattern]] = {}
    for part in dict.fromkeys(_candidates(rule.pattern)):
        outside = {*read, *_names(rule.pattern, skip=part, leaves=())}
        shared = outside.intersection(_names(part, None, outside))
        if len(shared) != 1 or _count(part, shared) < _MANY:
            continue
        (name,) = shared
        simplest = _simplest(part, name)
        if simplest and _holds_once(_lemma(rule, _cut(part, name), name, simplest), holds):
            found[part] = name, simplest
    return found


def _holds_once(lemma: Rule, holds: Callable[[Rule], bool]) -> bool:
    numbers: dict[str, int] = {}
    text = repr((lemma.pattern, lemma.replacement))
    text = re.sub(r"name='([^']*)'", lambda name: str(numbers.setdefault(name[1], len(numbers))), text)
    if text in _shown or holds(lemma):
        _shown.add(text)
    return text in _shown


def _candidates(pattern: Pattern, is_operand: bool = False) -> Iterator[Either]:
    if isinstance(pattern, Either) and is_operand:
        yield pattern
    for part in pattern.inputs if isinstance(pattern, Operator) else children(pattern):
        yield from _candidates(part, isinstance(pattern, Operator))


def _names(pattern: Pattern, skip: Pattern | None, leaves: Collection[str]) -> Iterator[str]:
    """The names that a pattern binds or its guards read, without those inside the `leaves`."""
    if pattern is skip:
        return
    if isinstance(pattern, Guarded):
        yield from (term.name for term in subterms(pattern.guard) if isinstance(term, Variable))
    for field in ("name", "variable", "rest"):
        yield from filter(None, [getattr(pattern, field, None)])
    if getattr(pattern, "name", None) not in leaves:
        for part in children(pattern):
            yield from _names(part, skip, leaves)


def _count(pattern: Pattern, leaves: Collection[str]) -> int:
    counts = (
        [] if getattr(pattern, "name", None) in leaves else [_count(p, leaves) for p in children(pattern)]
    )
    return sum(counts) if isinstance(pattern, Either) else math.prod(counts)


def _cut(pattern: Pattern, name: str) -> Pattern:
    """The pattern with this name standing for any value."""
    if isinstance(pattern, Name) and pattern.name == name:
        return Name(name)
    if isinstance(pattern, Either):
        return Either(tuple(_cut(option, name) for option in pattern.options))
    if isinstance(pattern, Operator):
        return replace(pattern, inputs=tuple(_cut(part, name) for part in pattern.inputs))
    if isinstance(pattern, Literal | Variadic) or pattern.inner is None:
        return pattern
    return replace(pattern, inner=_cut(pattern.inner, name))


def _simplest(pattern: Pattern, name: str) -> Pattern | None:
    """An alternative that leaves nothing open but the name."""
    if isinstance(pattern, Either):
        return next(filter(None, (_simplest(option, name) for option in reversed(pattern.options))), None)
    if isinstance(pattern, Operator):
        inputs = [found for part in pattern.inputs if (found := _simplest(part, name))]
        is_closed = not (pattern.variable or pattern.rest or pattern.output) and len(inputs) == len(
            pattern.inputs
        )
        is_closed &= all(isinstance(part, Literal) and part.exact for part in pattern.keywords.values())
        return replace(pattern, inputs=tuple(inputs)) if is_closed else None
    return pattern if isinstance(pattern, Name) and pattern.name == name else None


def _as_term(pattern: Pattern) -> Term:
    if isinstance(pattern, Operator):
        keywords = tuple((name, _as_term(part)) for name, part in pattern.keywords.items())
        return Build(Type.TENSOR, tuple(map(_as_term, pattern.inputs)), min(pattern.ops), False, keywords)
    if isinstance(pattern, Literal):
        return Fixed(Type.ANY, (), pattern.value)
    assert isinstance(pattern, Name) and pattern.name
    return Variable(Type.TENSOR, (), pattern.name)


def _lemma(rule: Rule, part: Pattern, name: str, simplest: Pattern) -> Rule:
    is_float = Call(Type.NUMBER, (Variable(Type.TENSOR, (), name),), "is_float")
    plain = replace(rule, topic="", tags=frozenset(), replaces_all=False, drops_operand=False)
    return replace(plain, pattern=part, clauses=((None, is_float),), replacement=_as_term(simplest))
