"""How well each rule is known to be right. `scripts/prove_rules.py` writes the file that this reads."""

import json
from dataclasses import dataclass
from functools import cache

from graphopt.rewrites.fingerprints import fingerprint
from graphopt.rewrites.folder import FOLDER, is_built_in
from graphopt.rewrites.language.syntax import Rule

FILE = FOLDER / "standings.jsonl"
#: From the strongest claim to the weakest.
LEVELS = ("proved", "bounded", "tested", "refuted")


@dataclass(frozen=True)
class Standing:
    """What is known about a rule."""

    #: One of `LEVELS`.
    level: str
    #: A phrase that says what the level covers, or why it is no higher.
    detail: str

    def __str__(self) -> str:
        return f"{self.level} ({self.detail})"


@dataclass(frozen=True)
class Line:
    """One line of the file."""

    name: str
    level: str
    detail: str
    fingerprint: str
    #: A digest of the source of the helpers that the rule calls.
    helpers: str


def parse_lines(text: str) -> list[Line]:
    return [Line(**json.loads(line)) for line in text.splitlines()]


@cache
def _shipped() -> dict[str, Standing]:
    lines = parse_lines(FILE.read_text("utf-8"))
    return {line.fingerprint: Standing(line.level, line.detail) for line in lines}


def standing_of(rule: Rule) -> Standing:
    """The shipped standing. It is found by what the rule says and never by its name."""
    command = "scripts/prove_rules.py --changed" if is_built_in(rule) else "graphopt verify --rules FILE"
    return _shipped().get(fingerprint(rule)) or Standing("tested", f"it has not been proved; run `{command}`")
