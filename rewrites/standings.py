"""How well each rule is known to be right."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Standing:
    """What is known about a rule."""

    level: str
    """One of "proved", "bounded", "tested" and "refuted"."""
    detail: str
    """A phrase that says what the level covers, or why it is no higher."""
