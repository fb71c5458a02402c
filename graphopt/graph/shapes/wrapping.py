"""Find the computed sizes that may overflow their integer type, which a polynomial would not show.

One thing is assumed of a model that computes its sizes in int32: no tensor has 2**30 elements or more. In
int64 a size is known while it stays far from the limit for any tensor that fits in memory.
"""

import math
from collections import Counter
from itertools import islice

from graphopt.graph import dims
from graphopt.graph.dims import Atom, Dim, Shape, Sym
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node

_MAX_ELEMENTS = 2**30 - 1
_INT32 = 2**31
#: The operators whose result may not fit though their operands do.
_GROWING = {"Add", "Cast", "Mul", "Neg", "ReduceProd", "Sub"}
_NEARBY = 64


def wrapped(contents: Shape, node: Node) -> Shape:
    """The contents of a node's result, with a symbol of its own for each element that may wrap around."""
    dtype = node.output.dtype
    if node.op not in _GROWING or dims.static(contents) is not None:
        return contents
    counts = _element_counts(node) if dtype is DType.INT32 else []

    def fits(size: Dim) -> bool:
        if isinstance(size, int) or (size.atom and dtype is not DType.INT32):
            return True
        return _bound(size, counts) < _INT32 if dtype is DType.INT32 else _fits_int64(size)

    return tuple(d if fits(d) else dims.symbol("wrapped", d, dtype, low=-math.inf) for d in contents)


def _fits_int64(size: Sym) -> bool:
    """Whether a size stays far from int64's limit: it has no factor of 2**31, cube or wrapped symbol."""
    return all(
        abs(factor) < _INT32
        and max(Counter(monomial).values()) < 3
        and not any(atom.op == "wrapped" and atom.args[1] is DType.INT64 for atom in monomial)
        for monomial, factor in size.terms.items()
        if monomial
    )


def _element_counts(node: Node) -> list[Dim]:
    """The element counts of the tensors whose shapes the node's operands were computed from."""
    counts, pending = [], [node]
    for reader in islice(pending, _NEARBY):
        if reader.op not in ("Shape", "Size"):
            pending += [v.producer for v in reader.inputs if v and v.producer and v.producer not in pending]
        elif (tensor := reader.input(0)) and tensor.shape:
            counts.append(dims.product(tensor.shape))
    return counts


def _bound(size: Dim, counts: list[Dim]) -> float:
    """How far from zero a size can be."""
    if isinstance(size, int):
        return abs(size)
    if any(count != 0 and dims.exact_quotient(count, size) is not None for count in counts):
        return _MAX_ELEMENTS
    return sum(abs(factor) * _product_bound(monomial, counts) for monomial, factor in size.terms.items())


def _product_bound(atoms: tuple[Atom, ...], counts: list[Dim]) -> float:
    bounds = [math.prod(_atom_bound(atom, counts) for atom in atoms)]
    for count in counts if atoms else ():
        rest = dims.exact_quotient(count, dims.from_terms({atoms: 1}))
        if rest is not None and rest != 0:
            bounds.append(_MAX_ELEMENTS / math.gcd(*dims.terms_of(rest).values()))
    return min(bounds)


def _atom_bound(atom: Atom, counts: list[Dim]) -> float:
    first, second = (*atom.args, None, None)[:2]
    if atom.op in ("floordiv", "div") and isinstance(first, int | Sym):
        return _bound(first, counts) / (abs(second) or 1 if isinstance(second, int) else 1)
    if atom.op in ("min", "max", "broadcast") and isinstance(first, frozenset):
        tightest = min if atom.op == "min" and atom.low >= 0 else max
        return tightest(_bound(operand, counts) for operand in first)
    if atom.op == "wrapped" and second is DType.INT32:
        return _INT32 - 1
    return _MAX_ELEMENTS if atom.low >= 0 else math.inf
