"""Turn a case in which a rule may be wrong into small models and inputs, for onnxruntime to judge."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, NATIVE, Array, DType
from graphopt.graph.inference import declared_shape
from graphopt.graph.ir import Graph, Model, Port, Value, constant
from graphopt.graph.meanings.elements import Element, equals, is_finite, parts
from graphopt.graph.meanings.sizes import Dim, Truth, both, either, equal, is_open, negated, widened
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor as Constant
from graphopt.proofs.firing import USUAL_OPSET
from graphopt.proofs.samples import ordinary
from graphopt.proofs.solver.calls import Call, Case, Unread
from graphopt.proofs.solver.numbers import Number
from graphopt.proofs.solver.paths import Choice
from graphopt.proofs.solver.questions import Questions
from graphopt.proofs.solver.tensors import SIZES, Tensor
from graphopt.rewrites.draft import Draft

#: The least and the greatest size to ask z3 for, in turn.
_SIZES = ((2, 3), (1, 4), (0, 8), (0, 40), (0, 1100), (0, 70_000), (0, 2_000_000), (0, 2**40))
_MAX_ELEMENTS = 1 << 21
#: How a model declares its inputs. Where the engine knows less, it may check less.
_DECLARATIONS = ("fixed", "constant", "named", "apart", "none")
Feed = dict[str, Array]
Witness = tuple[Model, Feed]


@dataclass(frozen=True, slots=True)
class Doubt:
    """The right side fails, or has another shape, or else differs from the left in one element."""

    types: Mapping[str, DType]
    opsets: Sequence[int]
    sides: tuple[Element, Element] | None = None
    #: What is false of the two sides, and what is known besides.
    claim: Element | None = None
    known: Sequence[Element] = ()
    is_undecided: bool = False


def witnesses(case: Case, questions: Questions, doubt: Doubt, root: Tensor) -> Iterator[Iterator[Witness]]:
    """Inputs on which the rule may well be wrong, each with several ways to declare the left side's model."""
    opsets = dict.fromkeys(
        [next((n for n in doubt.opsets if n <= USUAL_OPSET), doubt.opsets[-1]), doubt.opsets[-1]]
    )

    def declared(size_of: Callable[[Dim], int], values: Mapping[str, Any]) -> Iterator[Witness]:
        for opset, declaration in itertools.product(opsets, _DECLARATIONS):
            with suppress(UnknownError):
                yield _Builder(case, doubt.types, opset, size_of, values, declaration).model(root)

    for values in _values(case, questions, doubt):
        for size_of in itertools.islice(_sizes(case, values), 2):
            yield declared(size_of, values)


def _values(case: Case, questions: Questions, doubt: Doubt) -> Iterator[dict[str, Any]]:
    """Over the reals, z3 likes differences too small to see. So it is first asked for a large one."""
    needed = [*case.path.premises, *doubt.known, *([~doubt.claim] if doubt.claim else [])]
    floats = [p for p in parts(*needed) if p.op == "Variable" and doubt.types.get(p.type, p.type) in FLOATS]  # type: ignore[arg-type]
    if case.is_exact and any(part.kernel for part in parts(*needed)):
        # Bit by bit, a kernel's steps are unknown functions. Over the reals they are what they should be.
        questions = Questions(case.path.explorer, is_exact=False)
    wishes: list[list[Element]] = [[*map(is_finite, floats)], []] if floats else [[]]
    if not questions.is_exact and doubt.sides and floats:
        a, b = doubt.sides
        is_float = doubt.types.get(a.type, a.type) in FLOATS  # type: ignore[arg-type]
        far = [~is_finite(a) | ~is_finite(b) | (abs(a - b) * 8 > abs(a) + abs(b))] * is_float
        wishes = [
            far + [~is_finite(x) | equals(x, 0) | ((abs(x) > 1 / most) & (abs(x) < most)) for x in floats]
            for most in (16.0, 1e4, 1e18)
        ] + wishes
    found = (questions.example([*needed, *wish], doubt.types) if needed else {} for wish in wishes)
    yield from itertools.islice((values for values in found if values is not None), 2)


def _sizes(case: Case, values: Mapping[str, Any]) -> Iterator[Callable[[Dim], int]]:
    """Small sizes and indices that go with these values of the elements."""
    store, path = case.store, case.path
    needed: list[Truth] = [
        condition if values[element.label] else negated(condition)
        for element, condition in store.conditions.items()
        if element.label in values
    ]
    for places in store.places.values():
        for (a, i), (b, j) in itertools.combinations(places, 2):
            if a.label in values and repr(values[a.label]) != repr(values.get(b.label, values[a.label])):
                needed.append(negated(equal(i, j)))
    used = [size for _, (size,) in store.places.get(SIZES, ())]
    shapes = [(tensor.rank, tensor.dims) for tensor in store.tensors]
    folds = itertools.combinations(case.folds.all.values(), 2)
    uneven = either(*(negated(equal(a.sizes, b.sizes)) for a, b in folds if len(a.sizes) == len(b.sizes)))
    for extra in filter(path.possible, dict.fromkeys([both(uneven, *needed), both(*needed), True])):
        for least, most in _SIZES:
            small = [
                both(
                    size <= most,
                    either(rank <= k, size >= least * bool(tensor.name and not tensor.holds_sizes)),
                )
                for tensor, (rank, sizes) in zip(store.tensors, shapes, strict=True)
                for k, size in enumerate(sizes[::-1])
                if is_open(size)
            ]
            for _, sizes in (
                shapes if most > 40 else ()
            ):  # one axis may be long, or all if the tensor is empty
                is_thin = sum(sizes) <= min(most, _MAX_ELEMENTS) + 4 * len(sizes)
                is_long = both(*(either(a <= 2, b <= 2) for a, b in itertools.combinations(sizes, 2)))
                small.append(either(both(is_thin, is_long), *(size == 0 for size in sizes)))
            small += [abs(size) <= most for size in _attribute_sizes(case)]
            for plain in (
                both(*(both(n >= 0, n < 2) for n in used)),
                both(*(abs(n) <= most for n in used)),
                True,
            ):
                facts = path.facts.plus(both(extra, plain, *small))
                if found := path.explorer.integers.example(facts, path.explorer.remaining(0.5)):
                    yield found
                    break


def _attribute_sizes(case: Case) -> list[Dim]:
    given = [item for call in case.calls for item in call.attrs.values()]
    return [size for item in given for size in (item if isinstance(item, tuple) else [item]) if is_open(size)]


@dataclass
class _Builder:
    case: Case
    types: Mapping[str, DType]
    opset: int
    size_of: Callable[[Dim], int]
    values: Mapping[str, Any]
    declaration: str
    graph: Graph = field(default_factory=Graph)
    feed: Feed = field(default_factory=dict)
    built: dict[Tensor, Value] = field(default_factory=dict)

    def model(self, root: Tensor) -> Witness:
        self.graph.remove(anchor := self.graph.add("Identity"))
        self.draft, self.rng = Draft(anchor, self.opset), np.random.default_rng(0)
        result = self._value(root)
        assert result.producer is not None
        for k, value in enumerate([result, *(v for v in result.producer.outputs if v is not result)]):
            self.graph.add_output(value, Port(f"result{k}", value.dtype))
        return Model(self.graph, {"": self.opset}), self.feed

    def _type(self, choice: Choice) -> DType:
        found: DType = self.types.get(choice.name, choice.own.options[0])
        return found

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        shape = tuple(map(self.size_of, widened(tensor.dims, self.size_of(tensor.rank), 1)))
        if math.prod(shape) > 4 * _MAX_ELEMENTS or math.prod(filter(None, shape)) > 2**48:
            raise UnknownError
        return shape

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self.built:
            if tensor.source:
                self._node(tensor.source)
            else:
                self.built[tensor] = self._operand(tensor)
        return self.built[tensor]

    def _node(self, call: Call) -> None:
        operands = [operand and self._value(operand) for operand in call.operands]
        attrs = {name: self._attribute(given) for name, given in call.attrs.items()}
        if call.op == "Reshape" and len(operands) == 1:
            shape = self._shape(call.outputs[0])
            attrs = {"shape": shape, "allowzero": int(0 in shape)}
        node = self.draft.add_node(call.op, operands, attrs, call.count)
        self.built |= dict(zip(call.outputs, node.outputs, strict=False))

    def _attribute(self, given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(map(self._attribute, given))
        if isinstance(given, Number):
            return self._element(given.element, 0.5)
        if isinstance(given, Tensor):
            return Constant.of(self._array(given))
        if isinstance(given, Choice):
            return self._type(given)
        return self.size_of(given) if is_open(given) else None if isinstance(given, Unread) else given

    def _element(self, element: Element, otherwise: Any) -> Any:
        while element.op == "Cast":
            element = element.args[0]
        for other, (size,) in self.case.store.places.get(SIZES, ()):
            if other.label == element.label:
                return self.size_of(size)
        return self.values.get(element.label, otherwise)

    def _array(self, tensor: Tensor) -> Array:
        dtype, shape = self._type(tensor.choice), self._shape(tensor)
        if dtype not in (NATIVE - {DType.STRING}) | FLOATS:
            raise UnknownError
        array = (
            np.zeros(shape, dtype.numpy) if tensor.holds_sizes else ordinary(dtype, shape, self.rng).copy()
        )
        with np.errstate(all="ignore"):
            if not tensor.name:
                numbers = [self._number(item) for item in tensor.numbers]
                return np.resize(np.array(numbers).astype(dtype.numpy), shape)
            for element, index in self.case.store.places.get(tensor.name, ()):
                place = tuple(map(self.size_of, widened(index, len(shape), 0)))
                if all(0 <= i < size for i, size in zip(place, shape, strict=True)):
                    array[place] = np.array(self._element(element, array[place])).astype(dtype.numpy)
        return array

    def _number(self, item: Any) -> Any:
        return self._array(item).item() if isinstance(item, Tensor) else self._attribute(item)

    def _operand(self, tensor: Tensor) -> Value:
        array = self._array(tensor)
        is_spare = tensor.holds_sizes or self.declaration == "constant"
        if tensor.is_constant or (tensor.is_constant is None and is_spare):
            return constant(Constant.of(array))
        names = {
            "named": [f"n{size}" for size in array.shape],
            "apart": [f"{tensor.name}_{k}" for k in range(array.ndim)],
        }
        shape: Any = names.get(self.declaration, array.shape) if not tensor.holds_sizes else array.shape
        is_open_rank = self.declaration == "none" and not tensor.is_shape_known
        name = tensor.label if tensor.label not in ("", *self.feed) else tensor.name
        port = Port(name, DType.of(array), None if is_open_rank else tuple(size or "empty" for size in shape))
        self.feed[name] = array
        value = self.graph.add_input(port)
        value.shape = declared_shape(port)
        return value
