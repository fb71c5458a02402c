"""A short digest of what a rule says, which is the same in every process and Python version."""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from hashlib import sha256

from graphopt.rewrites.folder import is_built_in
from graphopt.rewrites.language.syntax import Rule

#: The two sides of a built-in rule of these topics are compared by the topic's own standard.
_TOPICS_WITH_A_MEANING = frozenset({"kernels", "propagate-nan", "sanitize-relu", "types"})


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:24]


def fingerprint(rule: Rule) -> str:
    """It covers the rule as parsed, and leaves out its name, comments, layout and examples."""
    meaning = rule.topic if rule.topic in _TOPICS_WITH_A_MEANING and is_built_in(rule) else ""
    sides = rule.pattern, rule.clauses, rule.replacement
    pending: list[object] = [(meaning, rule.tags, sides, rule.replaces_all, rule.drops_operand)]
    # A tree may be too deep for recursion, and a part that it shares is written once, with a number.
    numbers: dict[int, int] = {}
    words = []
    for part in pending:
        if id(part) in numbers:
            words.append(f"#{numbers[id(part)]}")
            continue
        if is_dataclass(part):
            numbers[id(part)] = len(numbers)
        word, inner = _opened(part)
        words.append(word)
        pending += inner
    return digest(" ".join(words))


def _opened(part: object) -> tuple[str, list[object]]:
    """A word for the part, which also tells how many parts are in it, and those."""
    if is_dataclass(part):  # a term's `type` follows from the rest
        return type(part).__name__, [getattr(part, f.name) for f in fields(part) if f.name != "type"]
    if isinstance(part, tuple):
        return f"({len(part)}", [*part]
    if isinstance(part, dict):
        return f"{{{len(part)}", [*part.items()]
    if isinstance(part, Enum):
        return f"{type(part).__name__}.{part.name}", []
    # JSON tells 1 from 1.0 and True, and 0.0 from -0.0.
    return json.dumps(sorted(part) if isinstance(part, frozenset) else part), []
