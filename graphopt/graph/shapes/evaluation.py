"""Evaluate a symbolic dimension at given sizes."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Atom, Dim

_OPERATIONS: dict[str, Any] = {
    "floordiv": lambda a, b: np.floor(a / b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": np.maximum,
}


def evaluate(dim: Dim, sizes: Mapping[Atom, Any]) -> Any:
    """A dimension as a float, or as an array if a size is one. NaN if it depends on data."""
    if isinstance(dim, int):
        return float(dim)
    return sum(c * math.prod(_evaluate(a, sizes) for a in monomial) for monomial, c in dim.terms.items())


def _evaluate(atom: Atom, sizes: Mapping[Atom, Any]) -> Any:
    if atom in sizes:
        return sizes[atom]
    if atom.op not in _OPERATIONS:
        return math.nan
    with np.errstate(all="ignore"):
        return reduce(_OPERATIONS[atom.op], [np.float64(evaluate(dim, sizes)) for dim in arguments_of(atom)])


def arguments_of(atom: Atom) -> list[Any]:
    first = atom.args[0]
    return [*first] if isinstance(first, frozenset) else [*atom.args]


def symbols(dim: Dim) -> set[Atom]:
    """The atoms that `evaluate` needs a size for."""
    found = set()
    for atom in dims.atoms([dim]):
        found |= set().union(*map(symbols, arguments_of(atom))) if atom.op in _OPERATIONS else {atom}
    return found
