"""List the conditions of rules and of their sub-patterns, each with the rules as they would be without it."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from graphopt.rewrites.fingerprints import digest, fingerprint
from graphopt.rewrites.language.entries import Entry, entries, parse_expression
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Rule


@dataclass(frozen=True, slots=True)
class Deletion:
    """A rule and its weakened form. It holds text, since a deep tree would overflow pickle's stack."""

    name: str
    topic: str
    filename: str
    original_text: str
    weakened_text: str

    @property
    def original(self) -> Rule:
        return _parsed(self.original_text, self.filename, self.topic)[self.name]

    @property
    def weakened(self) -> Rule:
        return _parsed(self.weakened_text, self.filename, self.topic)[self.name]


@dataclass(frozen=True, slots=True)
class Condition:
    #: A rule's name, or a sub-pattern's with "()" after it.
    owner: str
    #: As Python prints it, and without `cost`. A text that its owner repeats gets a number.
    text: str
    #: Whether it is inside `cost(...)`. Its owner's marked conditions are deleted together, so that two
    #: conditions of truth which cover each other cannot both pass as marked.
    is_marked: bool
    #: One for each rule that has the condition.
    deletions: tuple[Deletion, ...]
    #: A digest of what those rules say.
    fingerprint: str

    def __str__(self) -> str:
        return f"{self.owner}: {f'cost({self.text})' if self.is_marked else self.text}"


def conditions_of(rules: Sequence[Rule]) -> list[Condition]:
    """In the order of their files. A sub-pattern that none of these rules uses is left out."""
    files: dict[tuple[str, str, str], dict[str, Rule]] = {}
    for rule in rules:
        files.setdefault((rule.file_text, rule.location.rpartition(":")[0], rule.topic), {})[rule.name] = rule
    return [condition for file, named in files.items() for condition in _in_file(*file, named)]


def _in_file(text: str, filename: str, topic: str, rules: dict[str, Rule]) -> Iterator[Condition]:
    found = [*entries(text.split("\n"))]
    for place, entry in enumerate(found):
        name, guards = entry.header["name"], _guards(entry)
        if not entry.is_rule:
            owner, users = f"{name}()", _users(entry, found[place + 1 :], rules) if guards else []
        else:
            owner, users = name, [rules[name]] if name in rules else []
        conjuncts = [part for guard in guards.values() for part in _conjuncts(guard)] if users else []
        marks, seen = [part for part in conjuncts if _is_mark(part)], Counter[str]()
        stamp = digest(" ".join(map(fingerprint, users))) if conjuncts else ""
        for part in conjuncts:
            changed = {place: _written(entry, guards, marks if part in marks else [part])}
            deletions = tuple(
                Deletion(rule.name, topic, filename, _alone(rule, found, {}), _alone(rule, found, changed))
                for rule in users
            )
            said = ast.unparse(part.args[0] if isinstance(part, ast.Call) and part in marks else part)
            seen[said] += 1
            said += f" ({seen[said]})" * (seen[said] > 1)
            yield Condition(owner, said, part in marks, deletions, stamp)


def _alone(rule: Rule, found: list[Entry], changed: dict[int, str]) -> str:
    """The text of a file without its other rules, and with new text for the entries at some places."""
    return "\n".join(
        changed.get(place) or "\n".join(entry.lines)
        for place, entry in enumerate(found)
        if not entry.is_rule or entry.header["name"] == rule.name
    )


def _users(subpattern: Entry, later: list[Entry], rules: dict[str, Rule]) -> list[Rule]:
    """The rules that use a sub-pattern, directly or through others."""
    names, users = {subpattern.header["name"]}, []
    for entry in later:
        head = entry.parts[0]
        left = parse_expression(head.text.partition("=>")[0], head.line)
        calls = (node.func for node in ast.walk(left) if isinstance(node, ast.Call))
        if names.isdisjoint(function.id for function in calls if isinstance(function, ast.Name)):
            continue
        if not entry.is_rule:
            names.add(entry.header["name"])
        elif entry.header["name"] in rules:
            users.append(rules[entry.header["name"]])
    return users


@lru_cache(maxsize=64)
def _parsed(text: str, filename: str, topic: str) -> dict[str, Rule]:
    return {rule.name: rule for rule in parse_rules(text, filename, topic)}


def _guards(entry: Entry) -> dict[int, ast.expr]:
    """The `if` clauses by their place among the entry's parts."""
    return {
        place: _unchained(parse_expression(part.text, part.line))
        for place, part in enumerate(entry.parts)
        if part.word == "if"
    }


def _unchained(node: ast.expr) -> ast.expr:
    """With `a < b < c` as `a < b and b < c`, wherever its links are conditions."""
    match node:
        case ast.Compare(first, [_, _, *_] as ops, rest):
            links = zip([first, *rest], ops, rest, strict=False)
            return ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in links])
        case ast.BoolOp(op, operands):
            return ast.BoolOp(op, [*map(_unchained, operands)])
        case ast.UnaryOp(ast.Not(), ast.BoolOp(ast.Or(), operands)):
            return ast.BoolOp(ast.And(), [_unchained(ast.UnaryOp(ast.Not(), part)) for part in operands])
    return node


def _conjuncts(node: ast.expr, is_alternative: bool = False) -> Iterator[ast.expr]:
    """One side of an `or` is no condition, since making it true makes the whole `or` true."""
    is_and = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
    if not is_and and not is_alternative:
        yield node
    for operand in node.values if isinstance(node, ast.BoolOp) else ():
        yield from _conjuncts(operand, not is_and)


def _is_mark(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == "cost"


def _without(node: ast.expr, deleted: list[ast.expr]) -> ast.expr:
    if node in deleted:
        return ast.Constant(True)
    if isinstance(node, ast.BoolOp):
        return ast.BoolOp(node.op, [_without(operand, deleted) for operand in node.values])
    return node


def _written(entry: Entry, guards: dict[int, ast.expr], deleted: list[ast.expr]) -> str:
    """The entry's text with these conditions true."""
    # A part's text has an empty line for each line of comment in it, which `entry.lines` lacks.
    counts = [1 + sum(map(bool, part.text.split("\n")[1:])) for part in entry.parts]
    lines, starts = [*entry.lines], [0, *accumulate(counts)]
    for place, guard in reversed(guards.items()):
        lines[starts[place] : starts[place + 1]] = [f"    if {ast.unparse(_without(guard, deleted))}"]
    return "\n".join(lines)
