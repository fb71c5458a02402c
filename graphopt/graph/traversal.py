"""Reachability and union-find, over values, nodes or anything else."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")


def reachable(seeds: Iterable[_T], step: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """The seeds, and all that any number of steps lead to from them."""
    found = set(seeds)
    pending = [*found]
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def find_root(parents: dict[_T, _T], item: _T) -> _T:
    """The representative of an item's set. The path to it is compressed."""
    path = []
    while item in parents:
        path.append(item)
        item = parents[item]
    parents.update(dict.fromkeys(path, item))
    return item
