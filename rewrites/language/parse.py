"""Read a rule file. docs/rules.md has the grammar."""

import ast
import os
import re
import warnings
from functools import partial
from pathlib import Path

from graphopt.errors import RuleError
from graphopt.graph.records import NAMED
from graphopt.graph.signatures import versions
from graphopt.rewrites.language.deferred import DeferredRule, Text
from graphopt.rewrites.language.entries import Entry, entries, parse_expression
from graphopt.rewrites.language.examples import read_example
from graphopt.rewrites.language.expressions import Scope, may_hold
from graphopt.rewrites.language.patterns import FORMS, PatternReader, SubPattern, drops_operand, name_types
from graphopt.rewrites.language.syntax import (
    DEFAULT,
    TAGS,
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
from graphopt.rewrites.language.terms import Apply, Term, Type, subterms
from graphopt.rewrites.language.vocabulary import (
    CONSTANTS,
    check_operator,
    fault,
    keywords_of,
    operator_name,
    suggestion,
)

MAX_FILE_BYTES = 1 << 20


def read_rules(path: str | os.PathLike[str], defer: bool = False) -> list[Rule]:
    """`defer` is for files that are known to be right: it leaves each rule unread until it is needed."""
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
    return parse_rules(text, str(path), path.stem, defer)


def parse_rules(text: str, filename: str = "<rules>", topic: str = "user", defer: bool = False) -> list[Rule]:
    """A rule with a wrong type keeps the message in `fault`. A file is refused if no rule in it can fire."""
    rules: dict[str, Rule] = {}
    subpatterns: dict[str, SubPattern] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser warns of odd escapes and numbers
            for entry in entries(text.split("\n")):
                name, line = entry.header["name"], entry.parts[0].line
                if name in (rules if entry.is_rule else (*subpatterns, *FORMS)):
                    raise RuleSyntaxError(f"{name} is defined twice", line, 1)
                if entry.is_rule:
                    rules[name] = (_deferred if defer else _rule)(entry, subpatterns, topic, filename, text)
                else:
                    subpatterns[name] = _subpattern(entry)
    except RuleSyntaxError as error:
        raise RuleError(_located(error, filename, text)) from None
    found = [*rules.values()]
    if found and not defer and all(rule.is_dead for rule in found):
        raise RuleError(found[0].fault)
    return found


def _located(error: RuleSyntaxError, filename: str, text: str) -> str:
    lines = text.split("\n")
    line = min(error.line, len(lines))
    shown = lines[line - 1].replace("\t", " ")[:300]
    column = min(error.column, len(shown) + 1)
    return f"{filename}:{line}:{column}: {error}\n  {shown}\n  {'^':>{column}}"


def _operator_variables(entry: Entry) -> dict[str, frozenset[str]]:
    found = {}
    for part in entry.parts:
        if part.word == "for":
            node, ops = parse_expression(part.text, part.line), set[str]()
            for item in (node.elts if isinstance(node, ast.Tuple | ast.List) else None) or [node]:
                op = item.id if isinstance(item, ast.Name) else operator_name(item)
                if op is None or not part.name[0].isupper():
                    raise fault(f"write `for Op in Add, Mul`, with operators or {', '.join(NAMED)}", item)
                if op not in NAMED:
                    check_operator(op, item)
                ops |= NAMED.get(op, {op})
            found[part.name] = frozenset(ops)
    return found


def _subpattern(entry: Entry) -> SubPattern:
    head = entry.parts[0]
    parameters = tuple(entry.header["parameters"].replace(",", " ").split())
    if other := next((part for part in entry.parts if part.word in ("let", "given")), None):
        raise RuleSyntaxError(f"a sub-pattern has no `{other.word}` clause", other.line, 1)
    if len(set(parameters) - set(CONSTANTS)) < len(parameters):
        raise RuleSyntaxError(
            "each parameter needs a name of its own", head.line, entry.header.start("parameters") + 1
        )
    guards = tuple(parse_expression(part.text, part.line) for part in entry.parts if part.word == "if")
    return SubPattern(parameters, parse_expression(head.text, head.line), guards, _operator_variables(entry))


def _deferred(entry: Entry, subpatterns: dict[str, SubPattern], topic: str, filename: str, text: str) -> Rule:
    head = entry.parts[0]
    left = ast.parse(f"({head.text.partition('=>')[0]})", mode="eval").body
    return DeferredRule.of(
        partial(_rule, entry, dict(subpatterns), topic, filename, text),
        name=entry.header["name"],
        topic=topic,
        tags=_tags(entry),
        location=f"{filename}:{head.line}",
        starts=Text(left, subpatterns, _operator_variables(entry), {}).starts(),
    )


def _tags(entry: Entry) -> frozenset[str]:
    return frozenset((entry.header["tags"] or "").replace(",", " ").split())


def _rule(entry: Entry, subpatterns: dict[str, SubPattern], topic: str, filename: str, text: str) -> Rule:
    head, header, tags = entry.parts[0], entry.header, _tags(entry)
    if unknown := sorted(tags - {*TAGS, DEFAULT}):
        hint = suggestion(unknown[0], TAGS) or f"; the tags are {', '.join(TAGS)}"
        raise RuleSyntaxError(f"unknown tag {unknown[0]}{hint}", head.line, header.start("tags") + 1)
    left, arrow, right = head.text.partition("=>")
    if not arrow:
        raise RuleSyntaxError("a rule needs `=>` between its two sides", head.line, header.end() + 2)
    scope = Scope({}, _operator_variables(entry))
    left_tree = parse_expression(left, head.line)
    try:
        pattern = PatternReader(subpatterns, scope).read(left_tree)
    except RecursionError:
        raise fault("the sub-patterns are nested too deeply", left_tree) from None
    everything = parts(pattern)
    if not any(isinstance(root, Operator) for root in roots(pattern)):
        raise fault("a left side starts with an operator", left_tree)
    if not tags and any(isinstance(part, Literal) and not part.exact for part in everything):
        raise fault("a rule that uses near(...) needs the tag [rounding]", left_tree)
    scope.types = name_types(pattern)
    right_tree = parse_expression(re.sub(r"[^\n]", " ", left + arrow) + right, head.line)
    clauses = _clauses(entry, scope)
    lets = [term for name, term in clauses if name]
    replacement = scope.read(right_tree)
    replaces_all = replacement.type is Type.LIST and _has_several_outputs(pattern, [replacement, *lets])
    if not replaces_all:
        replacement = scope.check(replacement, right_tree, Type.TENSOR | Type.NUMBER, "a right side")
    is_live = replacement.type and all(term.type if name else may_hold(term) for name, term in clauses)
    names = {str(p.name).split(".")[0] for p in everything if isinstance(p, Name | Variadic)} | {*scope.names}
    for operator in (part for part in everything if isinstance(part, Operator)):
        names.update(operator.keywords, *map(keywords_of, operator.ops))
    examples = tuple(
        read_example(part.text, part.line, names) for part in entry.parts if part.word == "given"
    )
    return Rule(
        header["name"], topic, tags, pattern, tuple(clauses), replacement, replaces_all,
        drops_operand(everything, [replacement, *lets]), examples, entry.doc, "\n".join(entry.lines),
        f"{filename}:{head.line}", text, _located(scope.faults[0], filename, text) if scope.faults else "",
        not is_live,
    )  # fmt: skip


def _clauses(entry: Entry, scope: Scope) -> list[tuple[str | None, Term]]:
    clauses = []
    for part in entry.parts:
        if part.word in ("if", "let"):
            clauses.append((part.name or None, term := scope.read(parse_expression(part.text, part.line))))
        if part.word == "let":
            if part.name in scope.names or part.name in CONSTANTS:
                raise RuleSyntaxError(f"{part.name} is already bound", part.line, 1)
            scope.names[part.name], scope.types[part.name] = part.name, term.type
    return clauses


def _has_several_outputs(pattern: Pattern, right: list[Term]) -> bool:
    """Whether a list on the right can mean the root's outputs. For a Relu, say, it is a mistake."""
    operators = [root for root in roots(pattern) if isinstance(root, Operator)]
    if any(root.output is not None for root in operators):
        return False
    if any(isinstance(t, Apply) and t.symbol == "outputs" for term in right for t in subterms(term)):
        return True
    newest = [versions(op)[-1:] for root in operators for op in root.ops]
    return any(not found or found[0].outputs[1:] or found[0].outputs[0].option == "*" for found in newest)
