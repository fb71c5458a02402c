"""One node, with the ranges of its operands. An operator's range function reads this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from graphopt.graph.attributes import default_of
from graphopt.graph.dims import Dim, Shape, fresh
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.ranges.interval import Range, roundoff
from graphopt.graph.shapes.facts import UnknownError, ints_of, normal_axes, rank_of, shape_of
from graphopt.graph.signatures import signature_of

Span: TypeAlias = tuple[float, float]


class Known(Protocol):
    """What the analysis has found so far."""

    opset: int

    def of(self, value: Value) -> Range: ...

    def original(self, value: Value) -> Value:
        """The first value that is sure to hold the same numbers as this one."""

    def span(self, size: Dim) -> Span:
        """The least and the most that a size can be."""

    def given(self, condition: Value, holds: bool, value: Value) -> Range:
        """A value's range in the places where a condition holds, or does not."""


@dataclass(frozen=True, slots=True)
class Step:
    """What is not known raises `UnknownError`, which leaves the result's range open."""

    node: Node
    known: Known
    #: Inside a branch of a Where, it gives narrower ranges than `known` does.
    range_of: Callable[[Value], Range]

    def value(self, position: int) -> Value:
        if (found := self.node.input(position)) is None:
            raise UnknownError
        return found

    def __getitem__(self, position: int) -> Range:
        return self.range_of(self.value(position))

    def optional(self, position: int) -> Range | None:
        return self[position] if self.node.input(position) else None

    @property
    def operands(self) -> list[Range]:
        return [self.range_of(value) for value in self.node.inputs if value]

    @property
    def dtype(self) -> DType:
        return self.node.output.dtype

    @property
    def roundoff(self) -> float:
        return roundoff(self.dtype)

    def attr(self, name: str) -> Any:
        return self.node.attrs.get(name, default_of(signature_of(self.node, self.known.opset), name))

    def shape(self, position: int = 0) -> Shape:
        return shape_of(self.value(position))

    def from_end(self, axes: Sequence[int], position: int = 0) -> tuple[int, ...]:
        """Axes of an operand, counted from the end. Those that already are need no rank."""
        if all(axis < 0 for axis in axes):
            return tuple(sorted({*axes}))
        rank = rank_of(self.value(position))
        return tuple(sorted({axis - rank for axis in normal_axes(axes, rank)}))

    def reduced_axes(self) -> tuple[int, ...]:
        listed = ints_of(self.value(1)) if self.node.input(1) else ()
        return self.from_end(
            listed if listed or self.attr("noop_with_empty_axes") else range(len(self.shape()))
        )

    def count(self, axes: Iterable[int], position: int = 0) -> Span:
        """How many elements lie along these axes of an operand."""
        shape = self.value(position).shape
        spans = [self.known.span(shape[axis] if shape else ANY_SIZE) for axis in axes]
        return math.prod(low for low, _ in spans), math.prod(high for _, high in spans)


#: Gives the range of the first output, or of each of the first few.
RangeFunction: TypeAlias = Callable[[Step], Range | list[Range]]
ANY_SIZE = fresh()
