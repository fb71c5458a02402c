"""What a meaning is given, and what it gives back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from graphopt.graph.dtypes import DType
from graphopt.graph.meanings.elements import Element, Type
from graphopt.graph.meanings.sizes import Dim, Index, Truth

Body: TypeAlias = Callable[[Index], Element]


class Input(Protocol):
    """A tensor that an operator reads."""

    #: The sizes, after any number of 1s. With them and `rank`, a meaning can serve all ranks at once.
    dims: tuple[Dim, ...]
    rank: Dim

    @property
    def type(self) -> Type: ...

    @property
    def shape(self) -> tuple[Dim, ...]:
        """The sizes alone. Asking for them makes each rank a case of its own."""

    def at(self, index: Index) -> Element: ...

    def spread(self, index: Index) -> Element:
        """The element that broadcasting puts at this index."""

    def viewed(self, index: Index, sizes: Index) -> Element:
        """The element that a Reshape to these sizes puts at this index."""


@dataclass(frozen=True, slots=True)
class Output:
    dims: Index
    at: Body
    #: Only where `dims` may start with 1s that are no axes.
    rank: Dim | None = None
    #: A shorter way to `Input.viewed`, for an operator that keeps the order of elements.
    viewed: Callable[[Index, Index], Element] | None = None


class Call(Protocol):
    """One use of an operator. Asking for an attribute that a rule leaves open gives every value of it."""

    op: str
    #: The options that change what the operator means, such as "propagate-nan".
    options: Collection[str]

    @property
    def inputs(self) -> Sequence[Input]:
        """Those that are not left out."""

    @property
    def type(self) -> Type:
        """The type of the first output."""

    def __getitem__(self, position: int) -> Input: ...

    def optional(self, position: int) -> Input | None: ...

    def output_count(self) -> int: ...

    def has_more_outputs(self) -> bool: ...

    def before(self, opset: int) -> bool:
        """Whether the model's opset is older than this one."""

    def is_among(self, x: Input, types: Collection[DType]) -> bool: ...

    def gives(self, types: Collection[DType]) -> bool:
        """Whether the first output has one of these types."""

    def keeps_type(self) -> bool:
        """Whether the first output has the first input's type."""

    def require(self, condition: Truth) -> None:
        """The operator fails unless this holds."""

    def require_everywhere(self, x: Input, condition: Callable[[Dim], Truth]) -> None:
        """The operator fails unless this holds of each element of an integer tensor."""

    def integer(self, name: str) -> Dim: ...

    def pinned(self, name: str) -> int:
        """An integer attribute, with a case for each of a few values."""

    def optional_integer(self, name: str) -> Dim | None: ...

    def integers(self, name: str, count: int, usual: int | None = None) -> Index | None:
        """None if it is left out. `usual` says that leaving it out means that number throughout."""

    def flag(self, name: str) -> bool: ...

    def number(self, name: str) -> Element: ...

    def optional_number(self, name: str) -> Element | None: ...

    def word(self, name: str, *options: str) -> str: ...

    def tensor(self, name: str) -> Input | None: ...

    def items(self, x: Input, count: int | None = None) -> Index:
        """The contents of a short integer vector."""

    def as_size(self, element: Element) -> Dim: ...

    def as_element(self, size: Dim, type: Type = DType.INT64) -> Element: ...

    def exact_quotient(self, a: Dim, b: Dim) -> Dim:
        """`a / b`. The caller requires that there is no remainder."""

    def select(self, condition: Truth, a: Callable[[], Element], b: Callable[[], Element]) -> Element: ...

    def decided(self, test: Element) -> Element:
        """The same truth value. Where it compares sizes or indices, each answer becomes a case."""

    def anything(self, type: Type) -> Element:
        """An element that is up to the kernel, and may differ each time."""

    def fold(self, kind: str, sizes: Index, body: Body, empty: Element) -> Element:
        """The "sum", "product", "max" or "min" of the body over every index below these sizes.

        The body of the last two is never NaN. Any other kind names an unknown function of all the terms.
        """

    def best(self, sizes: Index, body: Body, least: bool, last: bool) -> Index:
        """The first, or last, index at which a body that is never NaN is largest, or least."""

    def identity(self) -> str:
        """A name that two calls share only if they apply one operator to one first input."""


@dataclass(frozen=True, slots=True)
class Meaning:
    compute: Callable[[Call], Output | list[Output]]
    #: Whether the formula gives the very bits. Otherwise it holds over the reals, and on integers.
    exact: bool = True
