"""Where the built-in rules are kept."""

from pathlib import Path

from graphopt.rewrites.language.syntax import Rule

FOLDER = Path(__file__).with_name("rules")


def is_built_in(rule: Rule) -> bool:
    return Path(rule.location).parent == FOLDER
