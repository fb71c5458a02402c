"""The errors that reach users. Each message says what happened, where, and what to do."""

from collections.abc import Iterable


class GraphoptError(Exception):
    """Base of every error that graphopt raises on purpose."""

    exit_code = 2


class UsageError(GraphoptError):
    """An option or argument that cannot be honoured."""


class ModelError(GraphoptError):
    """A model that cannot be read, mended or written."""


class RuleError(GraphoptError):
    """A rule file that cannot be read, or rules that undo each other."""


class MismatchError(GraphoptError):
    """The rewritten model does not compute what the original does."""

    exit_code = 1


class CannotVerifyError(GraphoptError):
    """A check that was required could not be done."""

    exit_code = 3


def first_few(items: Iterable[str], count: int = 3, separator: str = ", ") -> str:
    """For a message: the first items, and how many more there are."""
    listed = [*dict.fromkeys(items)]
    more = f" and {len(listed) - count:,} more" if len(listed) > count else ""
    return separator.join(listed[:count]) + more
