"""Read a rule file. docs/rules.md has the grammar."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from graphopt.errors import RuleError
from graphopt.rewrites.language.examples import read_example
from graphopt.rewrites.language.expressions import Scope, compile_expression
from graphopt.rewrites.language.patterns import FORMS, PatternReader, SubPattern
from graphopt.rewrites.language.syntax import (
    TAGS,
    Expression,
    Literal,
    Name,
    Operator,
    Pattern,
    Rule,
    RuleSyntaxError,
    Variadic,
    parts,
    roots,
)
from graphopt.rewrites.language.vocabulary import (
    CONSTANTS,
    check_operator,
    fault,
    keywords_of,
    suggestion,
)
from graphopt.rewrites.operator_groups import BROADCASTING, NAMED

MAX_FILE_BYTES = 1 << 20
MAX_RULE_LENGTH = 10_000
MAX_NESTING = 60

_HEADER = re.compile(r"(?P<name>\w[\w.-]*)\s*(\[(?P<tags>[^\]]*)\])?\s*:(?!=)")
_SUBPATTERN = re.compile(r"pattern\s+(?P<name>[a-z_]\w*)\s*\((?P<parameters>[\w\s,]*)\)\s*=(?!>)")
_CLAUSE = re.compile(
    r"(?:(?P<word>if|given)\b|(?P<let>let|for)\s+(?P<name>\w+)\s*(?:=|\bin\b))(?![\w.-]*\s*(\[.*\])?:\s*[A-Z])"
)
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|#.*""")
_TYPOGRAPHIC = "\u2018\u2019\u201c\u201d\u2013\u2014\u2212\u21d2\u2192"


@dataclass(slots=True)
class _Part:
    """A rule's head or one of its clauses. Its keyword is blanked out, so that columns stay true."""

    word: str
    name: str
    line: int
    text: str


@dataclass(slots=True)
class _Entry:
    header: re.Match[str]
    doc: str
    lines: list[str] = field(default_factory=list)
    parts: list[_Part] = field(default_factory=list)


def read_rules(path: str | os.PathLike[str]) -> list[Rule]:
    path = Path(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise RuleError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise RuleError(f"cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise RuleError(f"cannot read {path}: a rule file holds at most {MAX_FILE_BYTES:,} characters")
    return parse_rules(text, str(path), path.stem)


def parse_rules(text: str, filename: str = "<rules>", topic: str = "user") -> list[Rule]:
    lines = text.split("\n")
    rules: dict[str, Rule] = {}
    subpatterns: dict[str, SubPattern] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser has opinions on escapes and numbers
            for entry in _entries(lines):
                name, line = entry.header["name"], entry.parts[0].line
                is_rule = entry.header.re is _HEADER
                if name in (rules if is_rule else (*subpatterns, *FORMS)):
                    raise RuleSyntaxError(f"{name} is defined twice", line, 1)
                if is_rule:
                    rules[name] = _rule(entry, subpatterns, topic, f"{filename}:{line}", text)
                else:
                    subpatterns[name] = _subpattern(entry, subpatterns)
    except RuleSyntaxError as error:
        line = min(error.line, len(lines))
        shown = lines[line - 1].replace("\t", " ")[:300]
        column = min(error.column, len(shown) + 1)
        raise RuleError(f"{filename}:{line}:{column}: {error}\n  {shown}\n  {'^':>{column}}") from None
    return [*rules.values()]


def _entries(lines: list[str]) -> Iterator[_Entry]:
    """Group lines into rules and sub-patterns. Indentation is for the reader; the keywords decide."""
    entry, depth = None, 0
    comments: list[str] = []
    for number, raw in enumerate(lines, 1):
        line = re.sub(r"[\s\ufeff\u200b]", " ", _COMMENT.sub(lambda m: m[1] or "", raw)).rstrip()
        if not line:
            comments = [*comments, raw.strip().lstrip("#").strip()] if "#" in raw else []
            continue
        if odd := re.search(f"[\0{_TYPOGRAPHIC}]", line):
            advice = (
                "save the file as UTF-8" if odd[0] == "\0" else "type quotes, `-` and `=>` in plain ASCII"
            )
            raise RuleSyntaxError(f"unexpected character {odd[0]!r}; {advice}", number, odd.start() + 1)
        start = len(line) - len(line.lstrip())
        clause = _CLAUSE.match(line, start) if depth <= 0 else None
        header = None
        if not clause and not (entry and depth > 0 and start):
            header = _SUBPATTERN.match(line, start) or _HEADER.match(line, start)
        if header and entry and entry.parts[-1].word == "given" and entry.parts[-1].text.endswith(","):
            header = None
        if header:
            yield from [entry] if entry else []
            entry, depth = _Entry(header, " ".join(comments)), 0
        if entry is None or not (
            header
            or clause
            or start
            or depth > 0
            or "=>" not in entry.parts[0].text
            or line.startswith(("=>", "|"))
        ):
            raise RuleSyntaxError(
                "expected a rule, as in `name: Relu(Relu(x)) => Relu(x)`", number, start + 1
            )
        if opening := header or clause:
            word = (clause["word"] or clause["let"]) if clause else "head"
            text = " " * opening.end() + line[opening.end() :]
            entry.parts.append(_Part(word, opening["name"] or "", number, text))
        else:
            part = entry.parts[-1]
            part.text += "\n" * (number - part.line - part.text.count("\n")) + line
        entry.lines.append(raw.rstrip())
        if sum(map(len, entry.lines)) > MAX_RULE_LENGTH:
            raise RuleSyntaxError(f"a rule has at most {MAX_RULE_LENGTH:,} characters", number, 1)
        depth += sum(map(line.count, "([")) - sum(map(line.count, ")]"))
        comments = []
    yield from [entry] if entry else []


def _parse(text: str, line: int) -> ast.expr:
    """An expression that starts on `line`, with the positions that it has in the file."""
    if not text.strip():
        raise RuleSyntaxError(
            "something is missing here", line + text.count("\n"), len(text.split("\n")[-1]) + 1
        )
    try:
        tree = ast.parse(f"(\n{text})", mode="eval").body
    except SyntaxError as error:
        message = error.msg
        if "expected 'else'" in message:
            message = "a guard goes on a line of its own, starting with `if`"
        elif (
            error.lineno == 1
            or "never closed" in message
            or "unmatched" in message
            or "does not match" in message
        ):
            message = "the brackets do not match"
        at = line + min(max((error.lineno or 2) - 2, 0), text.count("\n"))
        raise RuleSyntaxError(
            message,
            at,
            max(error.offset or 1, 1) if error.lineno != 1 else len(text) - len(text.lstrip()) + 1,
        ) from None
    except (RecursionError, MemoryError, ValueError):
        raise RuleSyntaxError(f"this is nested more than {MAX_NESTING} deep", line, 1) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        for node in level:
            if hasattr(node, "lineno"):
                node.lineno = max(node.lineno + line - 2, line)
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise RuleSyntaxError(f"this is nested more than {MAX_NESTING} deep", line, 1)


def _operator_variables(entry: _Entry) -> dict[str, frozenset[str]]:
    found = {}
    for part in entry.parts:
        if part.word == "for":
            node, ops = _parse(part.text, part.line), set[str]()
            for item in (node.elts if isinstance(node, ast.Tuple | ast.List) else None) or [node]:
                if not isinstance(item, ast.Name) or not part.name[0].isupper():
                    raise fault(f"write `for Op in Add, Mul`, with operators or {', '.join(NAMED)}", item)
                if item.id not in NAMED:
                    check_operator(item.id, item)
                ops |= NAMED.get(item.id, {item.id})
            found[part.name] = frozenset(ops)
    return found


def _subpattern(entry: _Entry, earlier: dict[str, SubPattern]) -> SubPattern:
    head = entry.parts[0]
    parameters = tuple(entry.header["parameters"].replace(",", " ").split())
    if other := next((part for part in entry.parts if part.word in ("let", "given")), None):
        raise RuleSyntaxError(f"a sub-pattern has no `{other.word}` clause", other.line, 1)
    if len(set(parameters) - set(CONSTANTS)) < len(parameters):
        raise RuleSyntaxError(
            "each parameter needs a name of its own", head.line, entry.header.start("parameters") + 1
        )
    guards = tuple(_parse(part.text, part.line) for part in entry.parts if part.word == "if")
    return SubPattern(parameters, _parse(head.text, head.line), guards, _operator_variables(entry))


def _rule(entry: _Entry, subpatterns: dict[str, SubPattern], topic: str, location: str, text: str) -> Rule:
    head, header = entry.parts[0], entry.header
    tags = frozenset((header["tags"] or "").replace(",", " ").split())
    if unknown := sorted(tags - TAGS.keys()):
        hint = suggestion(unknown[0], TAGS) or f"; the tags are {', '.join(TAGS)}"
        raise RuleSyntaxError(f"unknown tag {unknown[0]}{hint}", head.line, header.start("tags") + 1)
    left, arrow, right = head.text.partition("=>")
    if not arrow:
        raise RuleSyntaxError("a rule needs `=>` between its two sides", head.line, header.end() + 2)
    scope = Scope({}, _operator_variables(entry))
    left_tree = _parse(left, head.line)
    try:
        pattern = PatternReader(subpatterns, scope).read(left_tree)
    except RecursionError:
        raise fault("the sub-patterns are nested too deeply", left_tree) from None
    everything = parts(pattern)
    if not any(isinstance(root, Operator) for root in roots(pattern)):
        raise fault("a left side starts with an operator", left_tree)
    if not tags and any(isinstance(part, Literal) and not part.exact for part in everything):
        raise fault("a rule that uses near(...) needs the tag [rounding]", left_tree)
    clauses: list[tuple[str | None, Expression]] = []
    trees = [_parse(re.sub(r"[^\n]", " ", left + arrow) + right, head.line)]
    for part in entry.parts:
        if part.word in ("if", "let"):
            tree = _parse(part.text, part.line)
            clauses.append((part.name or None, compile_expression(tree, scope)))
            if part.word == "let":
                if part.name in scope.names or part.name in CONSTANTS:
                    raise RuleSyntaxError(f"{part.name} is already bound", part.line, 1)
                scope.names[part.name] = part.name
                trees.append(tree)
    replacement = compile_expression(trees[0], scope)
    names = {str(p.name).split(".")[0] for p in everything if isinstance(p, Name | Variadic)} | {*scope.names}
    names = names.union(*(keywords_of(op) for p in everything if isinstance(p, Operator) for op in p.ops))
    examples = tuple(
        read_example(part.text, part.line, names) for part in entry.parts if part.word == "given"
    )
    return Rule(
        header["name"], topic, tags, pattern, tuple(clauses), replacement,
        _drops_operand(everything, trees), examples, entry.doc, "\n".join(entry.lines), location, text,
    )  # fmt: skip


def _drops_operand(everything: list[Pattern], right: list[ast.expr]) -> bool:
    kept: set[str | None] = set()
    pending: list[ast.AST] = [*right]
    while pending:  # a name that only a helper sees lends the result no shape
        node = pending.pop()
        if isinstance(node, ast.Name):
            kept.add(node.id)
        elif not (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id[0].islower()
        ):
            pending += ast.iter_child_nodes(node)
    for part in everything:
        if isinstance(part, Name) and part.name in kept and part.inner is not None:
            kept |= {inner.name for inner in parts(part.inner) if isinstance(inner, Name) and inner.name}

    def lost(operand: Pattern) -> bool:
        if isinstance(operand, Name | Variadic) and operand.name in kept:
            return False
        if isinstance(operand, Variadic) or (isinstance(operand, Name) and operand.inner is None):
            return True
        if isinstance(operand, Operator):
            return operand.ops.isdisjoint(BROADCASTING) and bool(operand.inputs) and lost(operand.inputs[0])
        if isinstance(operand, Literal) or getattr(operand, "scalar", False):
            return False
        return any(map(lost, operand.options if hasattr(operand, "options") else parts(operand)[1:2]))

    growing = BROADCASTING | {"Expand"}
    return any(lost(x) for p in everything if isinstance(p, Operator) and p.ops & growing for x in p.inputs)
