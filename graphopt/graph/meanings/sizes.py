"""Integers that are not known: sizes, indices and attributes, and conditions on them.

They behave like Python's own. Where code branches on one, the `Oracle` follows each branch in turn.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import reduce
from itertools import count
from typing import Any, Protocol, Self, TypeAlias
from weakref import WeakValueDictionary


class NoMeaningError(Exception):
    """The prover cannot say what something does. The message is a phrase that names it."""


class Oracle(Protocol):
    def decide(self, condition: Truth) -> bool:
        """Whether the condition holds in the case at hand."""

    def pin(self, size: Dim) -> int:
        """The number that the size is in the case at hand."""

    def proves(self, condition: Truth) -> bool:
        """Whether the condition follows from what is known, without looking at further cases."""


ORACLE: ContextVar[Oracle] = ContextVar("oracle")
_serials = count()
_terms: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Term:
    """An operation on terms and numbers. Terms that are built alike are one object."""

    __slots__ = ("__weakref__", "args", "key", "op")
    op: str
    args: tuple[Any, ...]
    #: What stands for the term in a set or a dictionary.
    key: str

    @classmethod
    def of(cls, op: str, *args: Any) -> Self:
        identity = (op, *keys(args))
        found: Self | None = _terms.get(identity)
        if found is None:
            found = _terms[identity] = cls()
            found.op, found.args, found.key = op, args, f"#{next(_serials)}"
        return found


def keys(items: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([item.key if isinstance(item, Term) else item for item in items])


class Condition(Term):
    __slots__ = ()

    def __bool__(self) -> bool:
        return ORACLE.get().decide(self)


class Size(Term):
    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The rules' helpers ask whether they were given an `int`, and must take a size for one."""
        return int

    def __index__(self) -> int:
        return ORACLE.get().pin(self)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __add__(self, other: Dim) -> Dim:
        return self if _is(other, 0) else Size.of("+", *_ordered(self, other))

    def __mul__(self, other: Dim) -> Dim:
        return 0 if _is(other, 0) else self if _is(other, 1) else Size.of("*", *_ordered(self, other))

    def __sub__(self, other: Dim) -> Dim:
        return 0 if other is self else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return pick(self < 0, -self, self)

    def __floordiv__(self, other: Dim) -> Dim:
        return quotient(self, other) if other > 0 else quotient(-self, -other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return quotient(other, self) if self > 0 else quotient(-other, -self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __truediv__(self, other: Any) -> Any:
        return self.__index__() / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / self.__index__()

    def __eq__(self, other: Any) -> Truth:  # type: ignore[override]
        if isinstance(other, float):
            return both(self <= other, self >= other)
        return other is self or (isinstance(other, int) and Condition.of("==", *_ordered(self, other)))

    def __ne__(self, other: Any) -> Truth:  # type: ignore[override]
        return negated(self == other)

    def __le__(self, other: Dim | float) -> Truth:
        if type(other) is float:
            return self <= math.floor(other) if math.isfinite(other) else other > 0
        return other is self or Condition.of("<=", self, _checked(other))

    def __ge__(self, other: Dim | float) -> Truth:
        if type(other) is float:
            return -self <= -other
        return other is self or Condition.of("<=", _checked(other), self)

    def __lt__(self, other: Dim | float) -> Truth:
        return not (type(other) is float and math.isnan(other)) and negated(self >= other)

    def __gt__(self, other: Dim | float) -> Truth:
        return not (type(other) is float and math.isnan(other)) and negated(self <= other)

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Truth: TypeAlias = bool | Condition
Index: TypeAlias = Sequence[Dim]


def is_open(given: object) -> bool:
    """Whether this is a size that is not known, and no plain number."""
    return type(given) is Size


def _is(given: Any, number: int) -> bool:
    return not is_open(given) and bool(_checked(given) == number)


def _checked(given: Any) -> Dim:
    if type(given) is Size:
        return given
    if not issubclass(type(given), int):
        raise NoMeaningError("arithmetic on a size and a float or an element has no meaning")
    return int(given)


def _ordered(a: Size, b: Dim) -> tuple[Dim, Dim]:
    """The operands of a commutative operation in one order, with a plain number first."""
    return (a, b) if type(b) is Size and a.key < b.key else (_checked(b), a)


def pick(condition: Truth, a: Dim, b: Dim) -> Dim:
    if not isinstance(condition, Condition):
        return a if condition else b
    return a if keys([a]) == keys([b]) else Size.of("if", condition, _checked(a), _checked(b))


def negated(condition: Truth) -> Truth:
    if not isinstance(condition, Condition):
        return not condition
    inner: Truth = condition.args[0] if condition.op == "not" else Condition.of("not", condition)
    return inner


def both(*conditions: Truth) -> Truth:
    if any(condition is False for condition in conditions):
        return False
    unknown = [*dict.fromkeys(c for c in conditions if isinstance(c, Condition))]
    return Condition.of("and", *unknown) if len(unknown) > 1 else unknown[0] if unknown else True


def either(*conditions: Truth) -> Truth:
    return negated(both(*map(negated, conditions)))


def implies(premise: Truth, conclusion: Truth) -> Truth:
    return either(negated(premise), conclusion)


def quotient(a: Dim, b: Dim) -> Dim:
    """The floor of `a / b`. It says nothing unless `b` is positive."""
    if not is_open(a) and not is_open(b):
        return a // b if b > 0 else 0
    return a if _is(b, 1) or _is(a, 0) else Size.of("//", a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return pick(a <= b, a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return pick(a <= b, b, a)


def product(sizes: Iterable[Dim]) -> Dim:
    start: Dim = 1
    return reduce(lambda a, b: a * b, sizes, start)


def entry(items: Index, position: Dim) -> Dim:
    """`items[position]` for a position that is in range and not negative."""
    found = items[-1]
    for k in reversed(range(len(items) - 1)):
        found = pick(position == k, items[k], found)
    return found


def equal(a: Index, b: Index) -> Truth:
    return len(a) == len(b) and both(*(x == y for x, y in zip(a, b, strict=True)))


def inside(index: Index, sizes: Index) -> Truth:
    return both(*(both(i >= 0, i < size) for i, size in zip(index, sizes, strict=True)))


def distinct(items: Index) -> Truth:
    return both(*(a != b for k, a in enumerate(items) for b in items[:k]))


def widened(items: Index, length: int, filler: int) -> tuple[Dim, ...]:
    """The last `length` items, with the filler before them if there are too few."""
    return (filler,) * (length - len(items)) + tuple(items[max(len(items) - length, 0) :])
