"""Dimensions that are known only at run time, as integer polynomials over symbols.

Equal polynomials are one object, so `a == b` means "equal on every run", and `a != b` only "not proven".
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import count
from typing import TypeAlias
from weakref import WeakValueDictionary

_MAX_TERMS = 12
_MAX_DEGREE = 8
#: No tensor has this many elements; exporters write larger numbers to mean "to the end".
HUGE = 2**62

_serials = count()


class Atom:
    """A symbol: an input's dimension, or an operation on dimensions that a polynomial cannot express."""

    __slots__ = ("__weakref__", "args", "low", "op", "serial")

    def __init__(self, op: str, args: tuple[Hashable, ...], low: float) -> None:
        self.op, self.args, self.low, self.serial = op, args, low, next(_serials)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Sym:
    """A polynomial that is not a constant."""

    __slots__ = ("__weakref__", "atom", "low", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        (first, factor), *rest = terms.items()
        #: The symbol that this polynomial is, if it is a bare one.
        self.atom = first[0] if not rest and factor == 1 and len(first) == 1 else None
        rising = all(c > 0 and all(a.low >= 0 for a in m) for m, c in terms.items() if m)
        #: A lower bound.
        self.low: float = (
            sum(c * math.prod(a.low for a in m) for m, c in terms.items()) if rising else -math.inf
        )

    @property
    def name(self) -> str | None:
        """The name under which an input declares this dimension."""
        return str(self.atom.args[0]) if self.atom and self.atom.op == "named" else None

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        if self.atom:
            return self.name or f"{self.atom.op}#{self.atom.serial}"
        parts = (
            "*".join([str(c)] * (c != 1 or not m) + [repr(from_terms({(a,): 1})) for a in m])
            for m, c in self.terms.items()
        )
        return " + ".join(parts)


Dim: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Dim, ...]

_syms: WeakValueDictionary[frozenset[tuple[Monomial, int]], Sym] = WeakValueDictionary()
_atoms: WeakValueDictionary[tuple[Hashable, ...], Atom] = WeakValueDictionary()


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Sym) else {(): dim}


def from_terms(terms: Terms) -> Dim:
    terms = {m: c for m, c in terms.items() if c}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) > _MAX_TERMS or any(len(m) > _MAX_DEGREE or abs(c) >= HUGE for m, c in terms.items()):
        return from_terms({(Atom("unknown", (), -math.inf),): 1})
    key = frozenset(terms.items())
    if (found := _syms.get(key)) is None:
        found = _syms[key] = Sym(terms)
    return found


# A model asks for the same few sums and products again and again.
@lru_cache(maxsize=1024, typed=True)
def _sum(first: Sym, second: Dim) -> Dim:
    terms = dict(first.terms)
    for monomial, factor in terms_of(second).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


@lru_cache(maxsize=1024, typed=True)
def _product(first: Sym, second: Dim) -> Dim:
    terms: Terms = {}
    for left, a in first.terms.items():
        for right, b in terms_of(second).items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.serial))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def symbol(op: str, *args: Hashable, low: float = 0) -> Dim:
    """The symbol for `op(*args)`: asking twice gives the same one."""
    if (atom := _atoms.get((op, *args))) is None:
        atom = _atoms[(op, *args)] = Atom(op, args, low)
    return from_terms({(atom,): 1})


def fresh() -> Dim:
    """A size that equals no other."""
    return from_terms({(Atom("unknown", (), 0),): 1})


def datum() -> Dim:
    """An integer that is no size: it may be anything, so arithmetic on it may overflow."""
    return from_terms({(Atom("datum", (), -math.inf),): 1})


def is_datum(dim: Dim) -> bool:
    return isinstance(dim, Sym) and dim.atom is not None and dim.atom.op == "datum"


def lowest(dim: Dim) -> float:
    return dim.low if isinstance(dim, Sym) else dim


def atoms(dims: Iterable[Dim]) -> set[Atom]:
    return {atom for dim in dims if isinstance(dim, Sym) for monomial in dim.terms for atom in monomial}


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = dim if result == 1 else result * dim
    return result


def static(dims: Iterable[Dim] | None) -> tuple[int, ...] | None:
    """The dimensions as numbers, if they all are."""
    if dims is None:
        return None
    known = tuple(dims)
    return None if Sym in map(type, known) else known  # type: ignore[return-value]


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where the polynomials divide."""
    if a == b and b != 0:
        return 1
    (divisor, factor), *more = terms_of(b).items()
    if factor == 0:
        return None
    if more:
        # Try the quotients that one term of each suggests.
        leading = from_terms({max(terms_of(b).items(), key=lambda t: len(t[0]))[0]: 1})
        scale = max(terms_of(b).items(), key=lambda t: len(t[0]))[1]
        guesses = (exact_quotient(from_terms({m: c}), leading * scale) for m, c in terms_of(a).items())
        return next((guess for guess in guesses if guess is not None and guess * b == a), None)
    terms = {}
    for monomial, c in terms_of(a).items():
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if c % factor:
            return None
        terms[tuple(rest)] = c // factor
    return from_terms(terms)


def floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        terms = dict(terms_of(a))
        constant = terms.pop((), 0)
        if all(c % b == 0 for c in terms.values()):
            return from_terms({m: c // b for m, c in terms.items()}) + constant // b
        if whole := constant // b:
            return floor_divide(a - whole * b, b) + whole
        return symbol("floordiv", a, b, low=lowest(a) // b if lowest(a) >= 0 else -math.inf)
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    return symbol("floordiv", a, b, low=0 if lowest(a) >= 0 and lowest(b) >= 0 else -math.inf)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` on every run."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    if a == b or (isinstance(b, int) and b >= HUGE) or lowest(b - a) >= 0:
        return True
    if len(either := _operands(a, "broadcast")) > 1 and all(at_most(size, b) for size in either):
        return True
    return b in _operands(a, "min") or a in _operands(b, "max")


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return a if at_most(a, b) else b
    return symbol("min", _operands(a, "min") | _operands(b, "min"), low=min(lowest(a), lowest(b)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b) or at_most(b, a):
        return b if at_most(a, b) else a
    return symbol("max", _operands(a, "max") | _operands(b, "max"), low=max(lowest(a), lowest(b)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The dimension that `a` and `b` broadcast to, on any run where they can."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    # A position table cut to the sequence: min(n, 512) either is n, or fails against n.
    for whole, cut in ((a, b), (b, a)):
        parts = _operands(cut, "min")
        if whole in parts and all(p == whole or lowest(p) >= 1 for p in parts):
            return whole
    return symbol("broadcast", _operands(a, "broadcast") | _operands(b, "broadcast"))


def _operands(dim: Dim, op: str) -> frozenset[Dim]:
    if isinstance(dim, Sym) and dim.atom and dim.atom.op == op:
        operands: frozenset[Dim] = dim.atom.args[0]  # type: ignore[assignment]
        if len(operands) < _MAX_TERMS:
            return operands
    return frozenset((dim,))
