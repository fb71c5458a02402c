"""Lend the ranges of a model's values to the helpers of its rules, without importing the analysis."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from graphopt.graph.ir import Value

if TYPE_CHECKING:
    from graphopt.graph.ranges.interval import Range

#: Gives None for a value that it knows nothing of.
Lookup = Callable[[Value], "Range | None"]
_LOOKUP: ContextVar[Lookup | None] = ContextVar("ranges", default=None)


@contextmanager
def consulting(lookup: Lookup) -> Iterator[None]:
    """Outside such a block no hazard is ruled out, as in a rule's own test."""
    token = _LOOKUP.set(lookup)
    try:
        yield
    finally:
        _LOOKUP.reset(token)


def range_of(value: Value) -> Range | None:
    return lookup(value) if (lookup := _LOOKUP.get()) else None
