"""Tensors of any size and contents, and the variables that stand for their elements."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphopt.graph.dims import HUGE
from graphopt.graph.dtypes import DType
from graphopt.graph.meanings.call import Body, Output
from graphopt.graph.meanings.elements import Element, Type, choose, constant, parts, variable, within
from graphopt.graph.meanings.sizes import (
    Condition,
    Dim,
    Index,
    NoMeaningError,
    Size,
    Truth,
    both,
    either,
    equal,
    inside,
    is_open,
    keys,
    negated,
    pick,
    product,
    quotient,
    widened,
)
from graphopt.proofs.solver.paths import Choice, Path

#: What the places of the sizes that are used as elements are listed under.
SIZES = "size"
_ON_SIZES: dict[str, Callable[..., Dim]] = {"Add": operator.add, "Mul": operator.mul, "Neg": operator.neg}
_TESTS_OF_SIZES: dict[str, Callable[..., Truth]] = {"Equal": operator.eq, "Less": operator.lt}


@dataclass(eq=False)
class Store:
    """The tensors of one case, and the variables that tie their elements to sizes and indices."""

    path: Path
    max_rank: int
    #: How many sums are being evaluated. Inside one, a condition may depend on the term, and cannot fork.
    depth: int = 0
    tensors: list[Tensor] = field(default_factory=list)
    #: The tensors whose shapes the rule has read, which the engine must then know.
    shaped: set[Tensor] = field(default_factory=set)
    #: For each tensor that is given, the variables for its elements and their indices.
    places: dict[str, list[tuple[Element, Index]]] = field(default_factory=dict)
    #: The variables that stand for conditions on sizes.
    conditions: dict[Element, Condition] = field(default_factory=dict)
    #: Positions in the order of elements, each with the index and the sizes that it goes with.
    _positions: list[tuple[Dim, Index, Index]] = field(default_factory=list)

    def any_shape(self, name: str) -> tuple[tuple[Dim, ...], Dim]:
        """The sizes, after as many 1s as the rank leaves room for, and the rank."""
        rank, dims = Size.of("unknown", f"rank of {name}"), []
        facts = [rank >= 0, rank <= self.max_rank]
        for k in reversed(range(self.max_rank)):
            dims.append(size := Size.of("unknown", f"size {k} of {name}"))
            facts += [size >= 0, size < HUGE, either(rank > k, size == 1)]
        self.path.assume(both(*facts))
        return tuple(dims), rank

    def given(self, type: Choice, shape: Index | None = None, holds_sizes: bool = False) -> Tensor:
        """A tensor with any contents, and unless a shape is given, any shape."""
        name = self.path.name("tensor")
        dims, rank = self.any_shape(name) if shape is None else (tuple(shape), len(shape))

        def size_at(index: Index) -> Element:
            size = Size.of("unknown", name, *index)
            self.path.assume(both(size >= -(2**63), size < 2**63))
            self.places.setdefault(name, []).append((found := self.as_element(size, type.token), index))
            return found

        at = size_at if holds_sizes else lambda index: self.read(name, index, type.token)
        made = Tensor(self, type, Output(dims, at, rank))
        made.name, made.holds_sizes = name, holds_sizes
        return made

    def read(self, name: str, index: Index, type: Type) -> Element:
        """The variable for one element. Reads that are sure to be of one place share it."""
        earlier = self.places.setdefault(name, [])
        for element, other in earlier:
            if self.path.proves(equal(index, other)):
                return variable(element.label, type)
        earlier.append((variable(f"{name}[{len(earlier)}]", type), index))
        return earlier[-1][0]

    def as_element(self, size: Dim, type: Type) -> Element:
        return self.read(SIZES, [size], type) if isinstance(size, Size) else constant(size, type)

    def as_size(self, element: Element) -> Dim:
        for other, (size,) in self.places.get(SIZES, ()):
            if other.label == element.label:
                return size
        if element.op == "Constant" and element.label.lstrip("-").isdigit():
            return int(element.label)
        if element.op == "Choose" and element.args[0] in self.conditions:
            return pick(self.conditions[element.args[0]], *map(self.as_size, element.args[1:]))
        if element.op == "Unsigned":
            return self.as_size(element.args[0])
        if element.op in _ON_SIZES and not element.kernel:
            dtype = (
                self.path.fix(self.path.choices[element.type])
                if isinstance(element.type, str)
                else element.type
            )
            if dtype in (DType.INT32, DType.INT64):
                exact = _ON_SIZES[element.op](*map(self.as_size, element.args))
                span: int = 2**dtype.bits
                return exact - quotient(exact + span // 2, span) * span
        raise NoMeaningError("a size or an index that is computed from elements has no meaning")

    def decided(self, test: Element) -> Element:
        """A comparison of sizes or indices, as a constant in each of its two cases. Any other test stays."""
        known = {element.label for element, _ in self.places.get(SIZES, ())}
        if test.op not in _TESTS_OF_SIZES or not any(part.label in known for part in parts(test)):
            return test
        try:
            holds = _TESTS_OF_SIZES[test.op](*map(self.as_size, test.args))
        except NoMeaningError:
            return test
        return self.select(holds, lambda: constant(True, DType.BOOL), lambda: constant(False, DType.BOOL))

    def truth(self, condition: Truth) -> Element:
        if self.path.proves(condition) or self.path.proves(negated(condition)):
            return constant(self.path.proves(condition), DType.BOOL)
        assert isinstance(condition, Condition)
        for element, other in self.conditions.items():
            if self.path.proves(either(both(condition, other), both(negated(condition), negated(other)))):
                return element
        self.conditions[made := variable(self.path.name("condition"), DType.BOOL)] = condition
        return made

    def select(self, condition: Truth, a: Callable[[], Element], b: Callable[[], Element]) -> Element:
        if self.depth and (truth := self.truth(condition)).op != "Constant":
            return choose(truth, a(), b())
        return a() if condition else b()

    def reindexed(self, index: Index, sizes: Index, target: Index) -> Index:
        """The index into the `target` shape of the element that `index` picks from another shape."""
        proves = self.path.proves
        source = [(i, size) for i, size in zip(index, sizes, strict=True) if not proves(size == 1)]
        axes = [k for k, size in enumerate(target) if not proves(size == 1)]
        found: list[Dim] = [0] * len(target)
        for end in (0, -1):  # axes that both shapes start or end with keep their index
            while source and axes and proves(source[end][1] == target[axes[end]]):
                found[axes.pop(end)] = source.pop(end)[0]
        position = self._flattened([i for i, _ in source], [size for _, size in source])
        for axis, i in zip(axes, self._unflattened(position, [target[k] for k in axes]), strict=True):
            found[axis] = i
        if len(axes) > 1 and proves(inside(index, sizes)):  # both shapes hold equally many elements
            self.path.assume(inside(found, target))
        return found

    def _flattened(self, index: Index, sizes: Index) -> Dim:
        for earlier, other, shape in self._positions if len(index) > 1 else ():
            if self.path.proves(both(equal(index, other), equal(sizes, shape))):
                return earlier
        position: Dim = 0
        for i, size in zip(index, sizes, strict=True):
            position = position * size + i
        self._positions += [(position, index, sizes)] * (len(index) > 1)
        return position

    def _unflattened(self, position: Dim, sizes: Index) -> Index:
        for earlier, index, shape in self._positions if len(sizes) > 1 else ():
            if self.path.proves(both(position == earlier, equal(sizes, shape))):
                return index
        found: list[Dim] = []
        rest = position
        for size in reversed(sizes[1:]):
            found.insert(0, rest - quotient(rest, size) * size)
            rest = quotient(rest, size)
        self._positions += [(position, [rest, *found], sizes)] * (len(sizes) > 1)
        return [rest, *found][: len(sizes)]

    def forget(self) -> None:
        """Have every computed element evaluated anew."""
        for tensor in self.tensors:
            tensor.seen.clear()


class Tensor:
    def __init__(self, store: Store, choice: Choice, output: Output, kernel: str = "") -> None:
        self.store, self.choice, self._output, self._kernel = store, choice, output, kernel
        self.dims = tuple(output.dims)
        self.rank = len(self.dims) if output.rank is None else output.rank
        #: A name only if it is given, and not computed.
        self.name = ""
        #: What the rule calls it.
        self.label = ""
        self.serial, self.holds_sizes = len(store.tensors), False
        #: Whether it is a constant; None where the rule has not asked.
        self.is_constant: bool | None = None
        #: For a constant that the rule states, its elements.
        self.numbers: Sequence[Any] = ()
        #: The call that computes it.
        self.source: Any = None
        self.seen: dict[Any, tuple[Index, Element]] = {}
        self._promises: list[Callable[[Index, Element], None]] = []
        store.tensors.append(self)

    @property
    def type(self) -> Type:
        found: Type = self.choice.token
        return found

    @property
    def shape(self) -> tuple[Dim, ...]:
        if is_open(self.rank):
            self.rank = self.store.path.pin(self.rank)
            self.dims = widened(self.dims, self.rank, 1)
        return self.dims

    @property
    def is_shape_known(self) -> bool:
        return self in self.store.shaped

    @property
    def size(self) -> Dim:
        return product(self.dims)

    def at(self, index: Index) -> Element:
        index = widened(widened(index, len(self.dims), 0), len(self._output.dims), 0)
        if (key := keys(index)) not in self.seen:
            with within(self._kernel):
                self.seen[key] = index, self._output.at(index)
            for promise in self._promises:
                promise(*self.seen[key])
        return self.seen[key][1]

    def spread(self, index: Index) -> Element:
        index = widened(index, len(self.dims), 0)
        return self.at([pick(size == 1, 0, i) for size, i in zip(self.dims, index, strict=True)])

    def viewed(self, index: Index, sizes: Index) -> Element:
        if self._output.viewed is None or self._promises:
            return self.at(self.store.reindexed(index, sizes, self.dims))
        with within(self._kernel):
            return self._output.viewed(index, sizes)

    def everywhere(self, promise: Callable[[Index, Element], None]) -> None:
        """Have a function told of each element that was or will be read."""
        self._promises.append(promise)
        for index, element in [*self.seen.values()]:
            promise(index, element)

    def assume_everywhere(self, premise: Body) -> None:
        """Take a condition on the element at an index to hold at each index."""

        def assume(index: Index, _: Element) -> None:
            exists = self.store.truth(inside(widened(index, len(self.dims), 0), self.dims))
            holds = premise(index)
            self.store.path.premises[holds if exists.label == "1" else ~exists | holds] = None

        self.everywhere(assume)

    def recall_promises(self, index: Index, sizes: Index) -> None:
        """Read a tensor that nothing has read, wherever its axes may be those of this index."""
        if self._promises and not self.seen:
            proves = self.store.path.proves
            places = [
                [i for i, size in zip(index, sizes, strict=True) if proves(size == own)] for own in self.dims
            ]
            for place in itertools.product(*(found[:2] or [0] for found in places)):
                self.at(place)

    def items(self, count: int) -> list[Element]:
        """Its elements in order, of which there must be this many."""
        return [self.viewed([k], [count]) for k in range(count)]
