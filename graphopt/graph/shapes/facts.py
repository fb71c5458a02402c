"""What is known of a value or an attribute. Asking for what is not known raises `UnknownError`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value

#: The largest tensor whose contents are tracked.
MAX_ELEMENTS = 64
TRACKED = frozenset({DType.INT64, DType.INT32, DType.BOOL})
#: Attributes that are 0 or 1. Runtimes disagree on whether any other number is true.
FLAGS = frozenset({"allowzero", "ceil_mode", "keepdims", "noop_with_empty_axes", "transA", "transB"})
_T = TypeVar("_T")


class UnknownError(Exception):
    """A fact is not known. That fails a guard, and leaves a shape open."""


class UndefinedError(UnknownError):
    """There is no such fact: an index is out of range, a divisor is 0, or a node's operands do not fit."""


def require(condition: object) -> None:
    if not condition:
        raise UndefinedError


def at(items: Sequence[_T], index: int) -> _T:
    require(-len(items) <= index < len(items))
    return items[index]


def only(items: Sequence[_T]) -> _T:
    require(len(items) == 1)
    return items[0]


def paired(*lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Like `zip`, for lists that must have one length."""
    require(len({*map(len, lists)}) <= 1)
    return [*zip(*lists, strict=True)]


def shape_of(value: Value | None, rank: int | None = None) -> Shape:
    if value is None or value.shape is None:
        raise UnknownError
    if rank is not None and len(value.shape) != rank:
        raise UndefinedError
    return value.shape


def rank_of(value: Value | None) -> int:
    return len(shape_of(value))


def numbers(sizes: Iterable[Dim]) -> tuple[int, ...]:
    if (known := dims.static(sizes)) is None:
        raise UnknownError
    return known


def static_size(value: Value | None, axis: int) -> int:
    return numbers([at(shape_of(value), axis)])[0]


def elements_of(value: Value | None) -> Shape:
    """The flattened contents of a small integer tensor."""
    if value is None:
        raise UnknownError
    if value.elements is None:
        tensor = value.const
        if tensor is None or tensor.dtype not in TRACKED or tensor.size > MAX_ELEMENTS:
            raise UnknownError
        value.elements = tuple(map(int, tensor.array().ravel().tolist()))
    return value.elements


def ints_of(value: Value | None) -> tuple[int, ...]:
    if value is not None and value.const is not None and value.dtype in TRACKED:
        return tuple(map(int, value.const.array().ravel().tolist()))
    return numbers(elements_of(value))


def sizes_of(value: Value | None) -> Shape:
    """The contents of a tensor that an operator takes as sizes."""
    return tuple(dims.symbol("size", d) if dims.is_datum(d) else d for d in elements_of(value))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise UnknownError
    return axis % rank


def normal_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(normal_axis(axis, rank) for axis in axes)


def axis_of(node: Node, default: int = 0) -> int:
    return normal_axis(node.attrs.get("axis", default), rank_of(node.input(0)))


def attribute(node: Node, name: str) -> Any:
    if name not in node.attrs:
        raise UnknownError
    return node.attrs[name]


def flag(node: Node, name: str, default: int = 0) -> bool:
    """One of `FLAGS`."""
    if (given := node.attrs.get(name, default)) not in (0, 1):
        raise UnknownError
    return bool(given)


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    result = tuple(at(shapes, 0))
    for shape in shapes[1:]:
        if shape and shape != result:
            pad = len(shape) - len(result)
            result = tuple(map(dims.broadcast, (1,) * pad + result, (1,) * -pad + tuple(shape)))
    return result


def unknown_shape(rank: int) -> Shape:
    if rank > MAX_ELEMENTS:
        raise UnknownError
    return tuple(dims.fresh() for _ in range(rank))


def with_dim(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    """The shape with `sizes` in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
