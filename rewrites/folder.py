"""Where the built-in rules are kept."""

from functools import cache
from pathlib import Path

from graphopt.rewrites.language.syntax import Rule

FOLDER = Path(__file__).with_name("rules")


def is_built_in(rule: Rule) -> bool:
    return _is_in_folder(rule.location.rpartition(":")[0])


@cache
def _is_in_folder(file: str) -> bool:
    return Path(file).parent == FOLDER
