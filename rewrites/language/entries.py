"""Group a rule file's lines into rules and sub-patterns, and parse the expressions in them."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphopt.rewrites.language.syntax import RuleSyntaxError

MAX_RULE_LENGTH = 10_000
MAX_NESTING = 60

_RULE = re.compile(r"(?P<name>\w[\w.-]*)\s*(\[(?P<tags>[^\]]*)\])?\s*:(?!=)")
_SUBPATTERN = re.compile(r"pattern\s+(?P<name>[a-z_]\w*)\s*\((?P<parameters>[\w\s,]*)\)\s*=(?!>)")
# A rule may be called `if-constant`, so a keyword counts only where no rule's name goes on.
_CLAUSE = re.compile(r"(?P<word>if|given)(?![\w.:-])|(?P<binder>let|for)\s+(?P<name>\w+)\s*(?:=|\bin\b)")
_COMMENT = re.compile(r"""("[^"]*"|'[^']*')|#.*""")
_SPACE = re.compile(r"[\s\ufeff\u200b]")
_STRAY = {
    "\0": "save the file as UTF-8",
    "\x1b": "remove the terminal's colour codes",
    **dict.fromkeys(
        "\u2018\u2019\u201c\u201d\u2013\u2014\u2212\u21d2\u2192", "type quotes, `-` and `=>` in plain ASCII"
    ),
}
_STRAYS = re.compile(f"[{''.join(_STRAY)}]")


@dataclass(slots=True)
class Part:
    """An entry's head or one of its clauses. Its keyword is blanked out, so that columns stay true."""

    #: "head", "if", "let", "for" or "given".
    word: str
    name: str
    line: int
    text: str


@dataclass(slots=True)
class Entry:
    header: re.Match[str]
    doc: str
    lines: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    open_brackets: int = 0
    length: int = 0

    @property
    def is_rule(self) -> bool:
        return self.header.re is _RULE

    @property
    def is_open(self) -> bool:
        """Whether the last line is unfinished."""
        return self.open_brackets > 0 or self.parts[-1].text.endswith((",", "|", "=>"))

    def takes(self, line: str) -> bool:
        """Whether a line with no keyword or rule name continues this entry."""
        return self.is_open or line.startswith((" ", "=>", "|")) or "=>" not in self.parts[0].text

    def add(self, raw: str, line: str, number: int, opening: re.Match[str] | None, word: str) -> None:
        if opening:
            self.parts.append(
                Part(word, opening["name"] or "", number, " " * opening.end() + line[opening.end() :])
            )
        else:
            part = self.parts[-1]
            part.text += "\n" * (number - part.line - part.text.count("\n")) + line
        self.lines.append(raw.rstrip())
        self.open_brackets += sum(map(line.count, "([")) - sum(map(line.count, ")]"))
        self.length += len(raw)
        if self.length > MAX_RULE_LENGTH:
            raise RuleSyntaxError(f"a rule has at most {MAX_RULE_LENGTH:,} characters", number, 1)


def entries(lines: list[str]) -> Iterator[Entry]:
    """Indentation is for the reader: keywords and brackets decide where a part starts."""
    entry: Entry | None = None
    comments: list[str] = []
    for number, raw in enumerate(lines, 1):
        line = _SPACE.sub(" ", _COMMENT.sub(lambda found: found[1] or "", raw)).rstrip()
        if not line:
            comments += [raw.strip().lstrip("#").strip()]
            comments = comments if "#" in raw else []
            continue
        if stray := _STRAYS.search(line):
            raise RuleSyntaxError(
                f"unexpected character {stray[0]!r}; {_STRAY[stray[0]]}", number, stray.start() + 1
            )
        start = len(line) - len(line.lstrip())
        inside = entry is not None and entry.is_open and start > 0
        if entry and entry.open_brackets <= 0 and (clause := _CLAUSE.match(line, start)):
            entry.add(raw, line, number, clause, clause["word"] or clause["binder"])
        elif not inside and (header := _SUBPATTERN.match(line, start) or _RULE.match(line, start)):
            yield from [entry] if entry else []
            entry = Entry(header, " ".join(comments))
            entry.add(raw, line, number, header, "head")
        elif entry and entry.takes(line):
            entry.add(raw, line, number, None, "")
        else:
            raise RuleSyntaxError(
                "expected a rule, as in `name: Relu(Relu(x)) => Relu(x)`", number, start + 1
            )
        comments = []
    yield from [entry] if entry else []


def parse_expression(text: str, line: int) -> ast.expr:
    """An expression that starts on `line`, with the positions that it has in the file."""
    rows = text.split("\n")
    if not text.strip():
        raise RuleSyntaxError("something is missing here", line + len(rows) - 1, len(rows[-1]) + 1)
    too_deep = RuleSyntaxError(f"this is nested more than {MAX_NESTING} deep", line, 1)
    try:
        tree = ast.parse(f"(\n{text})", mode="eval").body
    except SyntaxError as error:
        if (error.lineno or 1) < 2:  # it points at the bracket that was put around the text
            error.lineno, error.offset = 2, len(rows[0]) - len(rows[0].lstrip()) + 1
        row = min((error.lineno or 2) - 2, len(rows) - 1)
        raise RuleSyntaxError(_reworded(error.msg), line + row, max(error.offset or 1, 1)) from None
    except (RecursionError, MemoryError, ValueError):
        raise too_deep from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_NESTING):
        for node in level:
            if hasattr(node, "lineno"):
                node.lineno = max(node.lineno + line - 2, line)
        if not (
            level := [c for node in level if type(node) is not ast.Name for c in ast.iter_child_nodes(node)]
        ):
            return tree
    raise too_deep


def _reworded(message: str) -> str:
    if "expected 'else'" in message:
        return "a guard goes on a line of its own, starting with `if`"
    if any(words in message for words in ("never closed", "unmatched", "does not match")):
        return "the brackets do not match"
    return message
