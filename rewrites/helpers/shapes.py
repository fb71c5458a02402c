"""Helpers for shapes and axes."""

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import at, normal_axes, normal_axis, rank_of, shape_of


def shape(x: Value) -> Shape:
    """The dimensions of `x`. Two are equal when they are on every run."""
    return shape_of(x)


def rank(x: Value) -> int:
    """How many dimensions `x` has."""
    return rank_of(x)


def size(x: Value) -> Dim:
    """How many elements `x` has."""
    return dims.product(shape_of(x))


def static(sizes: Shape) -> bool:
    """Whether all of these sizes are numbers."""
    return dims.static(sizes) is not None


def fits(x: Value, sizes: Shape) -> bool:
    """Whether `x` broadcasts to this shape without making it larger."""
    own = shape_of(x)
    return len(own) <= len(sizes) and all(a in (1, b) for a, b in zip(own[::-1], sizes[::-1], strict=False))


def axis(x: Value, index: int) -> int:
    """An axis of `x`, counted from the front."""
    return normal_axis(index, rank_of(x))


def axes(x: Value, indices: tuple[int, ...] | None) -> tuple[int, ...]:
    """Axes of `x`, counted from the front and sorted; all of them if none are given."""
    return tuple(sorted(normal_axes(indices or range(rank_of(x)), rank_of(x))))


def compose(first: tuple[int, ...], then: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that does one Transpose and then another."""
    return tuple(at(first, k) for k in then)


def is_identity(perm: tuple[int, ...]) -> bool:
    """Whether a permutation leaves every axis in its place."""
    return perm == tuple(range(len(perm)))


def never_empty(x: Value) -> bool:
    """Whether `x` has at least one element on every run."""
    return all(dims.lowest(d) >= 1 for d in shape_of(x))
