"""How a rule's expressions read and compare what its left side bound.

A constant tensor serves as a number or a list where one is wanted. What is not known raises `UnknownError`,
so that neither a guard nor its negation holds.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Sym
from graphopt.graph.dtypes import NATIVE, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UndefinedError, UnknownError, at, elements_of, require
from graphopt.graph.tensor import Tensor

MAX_LIST = 1024
Ints = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Unstated:
    """An attribute that is left out, and whose meaning then depends on the shape of an operand.

    A Transpose without `perm` reverses however many axes it gets, so two of them need not do the same.
    Wherever it is not compared with another attribute, it counts as None.
    """

    operand: Value | None

    def __bool__(self) -> bool:
        return False


class Operands(tuple[Any, ...]):
    """All the inputs of a node. Helpers cache results in `derived`, since a wide node has many readers."""

    def __init__(self, _: object) -> None:
        self.derived: dict[object, Any] = {}


def stated(given: Any) -> Any:
    return None if type(given) is Unstated else given


def truth(given: Any) -> bool:
    """Whether a condition holds. A dynamic size counts as true only if it cannot be 0."""
    return not equal(given, 0) if isinstance(given, Sym) else bool(given)


def listed(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.size > MAX_LIST:
        raise UnknownError
    array = tensor.array() if tensor.dtype in NATIVE else tensor.array().astype(np.float64)
    return tuple(array.ravel().tolist())


def items(given: Any) -> tuple[Any, ...]:
    if isinstance(given, tuple):
        return given
    if isinstance(given, Tensor):
        return listed(given)
    if not isinstance(given, Value):
        raise UnknownError
    return elements_of(given) if given.const is None else listed(given.const)


def number(given: Any) -> Any:
    """A number or a symbolic size, from itself or from a tensor with one element."""
    if isinstance(given, Value | Tensor | tuple) and len(found := items(given)) == 1:
        given = found[0]
    if not isinstance(given, int | float | Sym):
        raise UnknownError
    return given


def uniform(tensor: Tensor) -> Tensor | None:
    """The one value that fills a tensor, if one does. Most weights are ruled out by their first bytes."""
    if tensor.size == 1:
        return Tensor(tensor.dtype, (), tensor.array().reshape(())) if tensor.shape else tensor
    if tensor.size == 0 or tensor.dtype is DType.STRING or tensor.dtype.bits < 8:
        return None
    head = tensor.head()
    first = head[: tensor.dtype.bits // 8]
    for chunk in (chunk for chunks in ([head], tensor.chunks()) for chunk in chunks):
        if chunk != first * (len(chunk) // len(first)):
            return None
    return Tensor(tensor.dtype, (), first)


def same_value(a: Any, b: Value) -> bool:
    """Whether the two are one value, or constants with the same type, shape and bits."""
    if type(a) is not Value or (x := a.const) is None or (y := b.const) is None:
        return a is b
    return x is y or (
        (x.dtype, x.shape, x.head()) == (y.dtype, y.shape, y.head()) and x.digest() == y.digest()
    )


def equal(a: Any, b: Any) -> bool:
    if a is b and not isinstance(a, float):
        return True
    if type(a) is Unstated or type(b) is Unstated:
        if a is None or b is None or a == b:
            return True
        raise UnknownError
    if isinstance(a, Value) and isinstance(b, Value) and a.const is not None and b.const is not None:
        return same_value(a, b)
    if a is None or b is None or isinstance(a, str | dict) or isinstance(b, str | dict):
        return bool(a == b)
    if isinstance(a, tuple | Value) and isinstance(b, tuple | Value):
        a, b = items(a), items(b)
        return len(a) == len(b) and all(map(equal, a, b))
    a, b = number(a), number(b)
    if isinstance(a, Sym) or isinstance(b, Sym):
        return at_most(a, b) and at_most(b, a)
    return bool(a == b)


def among(item: Any, collection: Any) -> bool:
    return any(equal(item, member) for member in items(collection))


def at_most(a: Any, b: Any) -> bool:
    a, b = number(a), number(b)
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return bool(a <= b)
    if isinstance(a, float) or isinstance(b, float) or dims.is_datum(a) or dims.is_datum(b):
        raise UnknownError
    if dims.at_most(a, b):
        return True
    if dims.lowest(a - b) >= 1:
        return False
    raise UnknownError


def less(a: Any, b: Any) -> bool:
    a, b = number(a), number(b)
    return not at_most(b, a) if isinstance(a, Sym) or isinstance(b, Sym) else bool(a < b)


def _arithmetic(function: Callable[[Any, Any], Any], divides: bool = False) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        a, b = number(a), number(b)
        require(not divides or (b != 0 and not isinstance(a, Sym) and not isinstance(b, Sym)))
        try:
            return function(a, b)
        except OverflowError:
            raise UndefinedError from None

    return apply


def _index(whole: Any, index: Any) -> Any:
    whole, index = items(whole), number(index)
    require(isinstance(index, int))
    return at(whole, index)


def _slice(whole: Any, start: Any, stop: Any) -> tuple[Any, ...]:
    listed = items(whole)
    require(isinstance(start, int | None) and isinstance(stop, int | None))
    return listed[start:stop]


#: What each symbol of an `Apply` term computes from its operands.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": _arithmetic(operator.add),
    "-": _arithmetic(operator.sub),
    "*": _arithmetic(operator.mul),
    "/": _arithmetic(operator.truediv, divides=True),
    "//": _arithmetic(operator.floordiv, divides=True),
    "%": _arithmetic(operator.mod, divides=True),
    "==": equal,
    "!=": lambda a, b: not equal(a, b),
    "<": less,
    ">": lambda a, b: less(b, a),
    "<=": at_most,
    ">=": lambda a, b: at_most(b, a),
    "in": among,
    "not in": lambda a, b: not among(a, b),
    "is": lambda a, b: stated(a) is stated(b),
    "is not": lambda a, b: stated(a) is not stated(b),
    "not": lambda a: not truth(a),
    "negative": lambda a: -number(a),
    "index": _index,
    "slice": _slice,
}
