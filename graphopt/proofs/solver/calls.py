"""One operator of a rule, applied to tensors of any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from graphopt.graph.attributes import default_of
from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.meanings.call import Body, Input, Output
from graphopt.graph.meanings.elements import Element, Type, cast, constant, variable, within
from graphopt.graph.meanings.sizes import (
    Dim,
    Index,
    NoMeaningError,
    Truth,
    either,
    implies,
    inside,
    is_open,
    keys,
    quotient,
    widened,
)
from graphopt.graph.properties import Kind
from graphopt.graph.records import RECORDS
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.signatures import NEWEST_OPSET, Formal, Schema, signature, versions
from graphopt.graph.vendors import vendor_schema
from graphopt.proofs.solver.folds import Folds
from graphopt.proofs.solver.numbers import Number
from graphopt.proofs.solver.paths import Choice, ImpossibleError, Path
from graphopt.proofs.solver.tensors import Store, Tensor
from graphopt.rewrites.draft import OLDEST_OPSET

#: Types in the order in which counterexamples are looked for.
TYPES = tuple(
    dict.fromkeys(
        [DType.FLOAT32, DType.FLOAT16, DType.INT32, DType.INT64, DType.FLOAT64, *filter(None, DType)]
    )
)
OPSETS = tuple(range(NEWEST_OPSET, OLDEST_OPSET - 1, -1))
#: How many operands a `*xs` is tried with, and how many more outputs a Split than the rule names.
MAX_OPERANDS = 2
_SUMMING = (Kind.HEAVY, Kind.NORMALIZATION, Kind.POOL, Kind.REDUCTION)
_LIKE_RELU = Schema("", 1, (Formal("X", "T", ""),), (Formal("Y", "T", ""),), {}, {"T": FLOATS}, {})


class InvalidError(Exception):
    """A node of the right side fails in the case at hand."""


class Unread:
    """An attribute of any value, which the meaning of the operator that has it does not look at."""


class Case:
    """What the two sides of a rule share on one path."""

    def __init__(self, path: Path, max_rank: int, is_exact: bool) -> None:
        self.path, self.is_exact = path, is_exact
        self.store = Store(path, max_rank)
        self.folds = Folds(self.store)
        self.opset = path.choice(OPSETS)
        self.calls: list[Call] = []
        #: The operators that were taken for unknown functions of their operands.
        self.unknown: dict[Any, list[Tensor]] = {}

    def fixed(self, dtype: DType) -> Choice:
        return self.path.choice([dtype])


@cache
def schema_of(op: str) -> Schema:
    """The newest signature, with every type that any opset allows."""
    domain, _, name = op.rpartition(".")
    if op in RECORDS and RECORDS[op].meaning and (vendors := vendor_schema(domain, name)):
        return vendors
    if op not in RECORDS or "." in op or RECORDS[op].kind in (Kind.CONTAINER, Kind.CONTROL, Kind.RANDOM):
        raise NoMeaningError(f"{op} has no meaning")
    newest = signature(op, NEWEST_OPSET) or _LIKE_RELU
    known = [found for opset in OPSETS if (found := signature(op, opset))]
    types = {name: own.union(*(s.types.get(name, ()) for s in known)) for name, own in newest.types.items()}
    attrs = {name: attribute for s in reversed(known) for name, attribute in s.attrs.items()}
    return Schema(op, newest.since, newest.inputs, newest.outputs, attrs, types, {})


@cache
def _defaults(op: str, name: str) -> dict[int, Any]:
    """By opset. An attribute that an opset has dropped keeps the meaning of its last default."""
    stated = [s.attrs[name].default for s in versions(op) if name in s.attrs]
    found = {opset: default_of(signature(op, opset), name) for opset in OPSETS}
    return {opset: stated[-1] if given is None and stated else given for opset, given in found.items()}


@dataclass(eq=False)
class Call:
    """On the left side, what the operator needs is taken to hold. On the right side it must be shown."""

    case: Case
    op: str
    operands: Sequence[Tensor | None]
    attrs: dict[str, Any]
    is_left: bool
    #: The attributes that may have any value, and those of them whose absence the rule can see.
    free: Collection[str] = ()
    visible: Collection[str] = ()
    count: int = 1
    options: Collection[str] = ()
    #: Whether the engine computes it at once, and does not fire if that fails.
    is_folded: bool = False
    outputs: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.path, self.store, self.schema = self.case.path, self.case.store, schema_of(self.op)
        self.types: dict[str, Choice] = {}
        meaning = RECORDS[self.op].meaning
        self.kernel = self.op if self.case.is_exact and not (meaning and meaning.exact) else ""

    def run(self) -> list[Tensor]:
        self._check_operands()
        choices = [self._result_type(k) for k in range(self.count)]
        self._first_type = choices[0]
        if (meaning := RECORDS[self.op].meaning) is None:
            self.outputs = self._unknown(choices)
        else:
            with within(self.kernel):
                found = meaning.compute(self)
            if self.kernel and RECORDS[self.op].kind in _SUMMING:  # the order of a sum depends on the sizes
                self.kernel += f" of {[keys(x.dims) for x in self.inputs[:2]]}"
            results = [found] if isinstance(found, Output) else found
            self.outputs = [
                Tensor(self.store, *pair, self.kernel) for pair in zip(choices, results, strict=False)
            ]
        for tensor in self.outputs:
            tensor.source = tensor.source or self
            if self.is_left and any(x.name for x in self.inputs if x.holds_sizes):  # else the rule fixes it
                self.path.assume(tensor.rank <= self.store.max_rank)
        self.attrs |= {name: Unread() for name in self.free if name not in self.attrs}
        self.case.calls.append(self)
        return self.outputs

    def _unknown(self, choices: list[Choice]) -> list[Tensor]:
        """An operator without a meaning still gives equal results for the very same operands."""
        self.attrs |= {name: Unread() for name in self.free if name not in self.attrs}
        attrs = sorted((name, id(given)) for name, given in self.attrs.items() if given is not None)
        key = self.op, *self.operands, *attrs, self.count
        if key not in self.case.unknown:
            self.case.unknown[key] = [*map(self.store.given, choices)]
        return self.case.unknown[key]

    def _refuse(self) -> Exception:
        return ImpossibleError() if self.is_left else UnknownError()

    def _keep(self, choice: Choice, allowed: Collection[DType]) -> None:
        if self.is_left:
            choice.keep(allowed)
        elif not self.path.split(allowed.__contains__, choice):
            raise UnknownError

    def _check_operands(self) -> None:
        formals = [self.schema.formal(k) for k in range(max(len(self.operands), len(self.schema.inputs)))]
        for k, formal in enumerate(formals):
            operand = self.optional(k)
            if formal is None or (operand is None and formal.option != "?"):
                raise self._refuse()
            if operand is not None:
                self._keep(operand.choice, self.schema.types[formal.type])
                first = self.types.setdefault(formal.type, operand.choice)
                if self.is_left:
                    first.join(operand.choice)
                elif not self.path.are_equal(first, operand.choice):
                    raise UnknownError
        if self.count > len(self.schema.outputs) and self.schema.outputs[-1].option != "*":
            raise self._refuse()
        for name, attribute in (signature(self.op, NEWEST_OPSET) or self.schema).attrs.items():
            if attribute.required and self.attrs.get(name) is None and name not in self.free:
                raise self._refuse()

    def _result_type(self, number: int) -> Choice:
        name = self.schema.outputs[min(number, len(self.schema.outputs) - 1)].type
        allowed, stated = self.schema.types[name], RECORDS[self.op].dtype
        if self.op == "ConstantOfShape":
            fill = self.tensor("value")
            self.types[name] = fill.choice if fill else self.case.fixed(DType.FLOAT32)
        elif stated and self.op == "Cast":
            to = self._attribute(stated.name, lambda: self.path.choice(TYPES))
            self.types[name] = to if isinstance(to, Choice) else self.case.fixed(DType.from_code(int(to)))
        elif stated and stated.like and RECORDS[self.op].kind is Kind.QUANTIZER:
            if self._attribute(stated.name, Unread):
                raise NoMeaningError(f"{self.op} has no meaning with {stated.name}")
            like = self.optional(stated.like)
            self.types[name] = like.choice if like else self.case.fixed(stated.default)
        elif name not in self.types:
            self.types[name] = self.path.choice(t for t in TYPES if t in allowed)
        self._keep(self.types[name], allowed)
        return self.types[name]

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [operand for operand in self.operands if operand]

    @property
    def type(self) -> Type:
        found: Type = self._first_type.token
        return found

    def __getitem__(self, position: int) -> Tensor:
        found = self.operands[position]
        assert found is not None
        return found

    def optional(self, position: int) -> Tensor | None:
        return self.operands[position] if position < len(self.operands) else None

    def output_count(self) -> int:
        if (stated := self.attrs.get("num_outputs")) is not None:
            self.require(stated == self.count)
        elif "num_outputs" in self.free:
            self.attrs["num_outputs"] = None if self.optional(1) or self.before(18) else self.count
        elif not self.optional(1):
            self.require(self.before(18))
        return self.count

    def has_more_outputs(self) -> bool:
        return self.count > 1

    def before(self, opset: int) -> bool:
        return bool(self.path.split(lambda own: own < opset, self.case.opset))

    def is_among(self, x: Input, types: Collection[DType]) -> bool:
        assert isinstance(x, Tensor)
        return bool(self.path.split(types.__contains__, x.choice))

    def gives(self, types: Collection[DType]) -> bool:
        return bool(self.path.split(types.__contains__, self._first_type))

    def keeps_type(self) -> bool:
        return self.path.are_equal(self[0].choice, self._first_type)

    def require(self, condition: Truth) -> None:
        if self.is_left:
            self.path.assume(condition)
        elif not condition:
            raise UnknownError if self.is_folded else InvalidError

    def require_everywhere(self, x: Input, condition: Callable[[Dim], Truth]) -> None:
        assert isinstance(x, Tensor)

        def holds(index: Index, element: Element) -> Truth:
            exists = inside(widened(index, len(x.dims), 0), x.dims)
            return implies(exists, condition(self.as_size(element)))

        if self.is_left:
            x.everywhere(lambda index, element: self.path.assume(holds(index, element)))
        elif not either(*(size == 0 for size in x.dims)):
            index = [self.path.size("position") for _ in x.dims]
            self.path.assume(inside(index, x.dims))
            self.require(holds(index, x.at(index)))

    def _attribute(self, name: str, anything: Callable[[], Any]) -> Any:
        if name not in self.attrs and name in self.free:
            self.attrs[name] = anything()
        if isinstance(found := self.attrs.get(name), Unread):
            raise NoMeaningError(f"the attribute {name} has no meaning where the rule takes it from")
        return self.default(name) if found is None else found

    def default(self, name: str) -> Any:
        return self.path.split(_defaults(self.op, name).__getitem__, self.case.opset)

    def _whole(self, given: Any) -> Dim:
        if isinstance(given, tuple) and len(given) == 1:
            given = given[0]
        if isinstance(given, Choice):
            given = self.path.fix(given)
        if type(given) is Number:
            raise NoMeaningError("an integer attribute that is read from elements has no meaning")
        if not isinstance(given, int):
            raise self._refuse()
        return given

    def integer(self, name: str) -> Dim:
        return self._whole(self._attribute(name, lambda: self.path.size(name)))

    def pinned(self, name: str) -> int:
        self.attrs[name] = number = self.path.pin(self.integer(name))
        return number

    def optional_integer(self, name: str) -> Dim | None:
        found = self._attribute(name, lambda: self.path.choose((None, self.path.size(name))))
        return None if found is None else self._whole(found)

    def integers(self, name: str, count: int, usual: int | None = None) -> Index | None:
        def anything() -> Index | None:
            is_seen = usual is None or name in self.visible
            if is_seen and not self.schema.attrs[name].required and self.path.choose((False, True)):
                return None
            return tuple(self.path.size(name) for _ in range(count))

        if (found := self._attribute(name, anything)) is None:
            return None
        if not isinstance(found, tuple):
            raise self._refuse()
        self.require(len(found) == count)
        return [*map(self._whole, found)]

    def flag(self, name: str) -> bool:
        found = self._attribute(name, lambda: self.path.choose((0, 1)))
        return bool(found is not None and self._whole(found))

    def number(self, name: str) -> Element:
        found = self._attribute(name, lambda: self._any_number(name))
        if isinstance(found, tuple) and len(found) == 1:
            found = found[0]
        if not isinstance(found, int | float):
            raise self._refuse()
        return element_of(self.case, found, self.case.fixed(DType.FLOAT32))

    def optional_number(self, name: str) -> Element | None:
        found = self._attribute(name, lambda: self.path.choose((None, self._any_number(name))))
        return None if found is None else self.number(name)

    def _any_number(self, name: str) -> Number:
        return Number(self.path, cast(variable(self.path.name(name), DType.FLOAT32), DType.FLOAT64))

    def word(self, name: str, *options: str) -> str:
        found = self._attribute(name, lambda: self.path.choose(options))
        if found is not None and found not in options:
            raise NoMeaningError(f"{self.op} has no meaning with {name}={found!r}")
        return str(found or options[0])

    def tensor(self, name: str) -> Tensor | None:
        def anything() -> Tensor | None:
            if self.path.choose((False, True)):
                return None
            made = self.store.given(self.path.choice(TYPES), [1])
            made.is_constant = True
            return made

        if not isinstance(found := self._attribute(name, anything), Tensor | None):
            raise NoMeaningError(f"{self.op} has no meaning with a number for {name}")
        return found

    def items(self, x: Input, count: int | None = None) -> Index:
        assert isinstance(x, Tensor)
        self.require(x.rank == 1)
        (length,) = x.shape
        if count is not None:
            self.require(length == count)
        elif self.is_left and x.name:
            self.path.assume(length <= self.store.max_rank)
        count = self.path.pin(length)
        x.dims = (count,)
        return [self.as_size(x.at([k])) for k in range(count)]

    def as_size(self, element: Element) -> Dim:
        return self.store.as_size(element)

    def as_element(self, size: Dim, type: Type = DType.INT64) -> Element:
        return self.store.as_element(size, type)

    def exact_quotient(self, a: Dim, b: Dim) -> Dim:
        return quotient(a, b)

    def select(self, condition: Truth, a: Callable[[], Element], b: Callable[[], Element]) -> Element:
        return self.store.select(condition, a, b)

    def decided(self, test: Element) -> Element:
        return self.store.decided(test)

    def anything(self, type: Type) -> Element:
        return variable(self.path.name("anything"), type)

    def fold(self, kind: str, sizes: Index, body: Body, empty: Element) -> Element:
        return self.case.folds.fold(kind, sizes, body, empty, self.kernel)

    def best(self, sizes: Index, body: Body, least: bool, last: bool) -> Index:
        return self.case.folds.best(sizes, body, least, last)

    def identity(self) -> str:
        return f"{self.op} of {self[0].serial}"


def element_of(case: Case, number: Any, type: Choice) -> Element:
    """A number of a rule, as an element of this type."""
    if isinstance(number, Number):
        return number.as_type(type.token)
    if is_open(number):
        is_index = set(type.own.options) <= {DType.INT32, DType.INT64}
        return cast(case.store.as_element(number, type.token if is_index else DType.INT64), type.token)
    return constant(number, type.token)


def listed(case: Case, numbers: Sequence[Any], type: Choice, dims: Index, rank: Dim | None = None) -> Tensor:
    """A constant with these elements in order, or with one throughout."""

    def at(index: Index, k: int = 0) -> Element:
        return case.store.select(
            k == len(numbers) - 1 or case.store.reindexed(index, dims, [len(numbers)])[0] == k,
            lambda: element_of(case, numbers[k], type),
            lambda: at(index, k + 1),
        )

    made = Tensor(case.store, type, Output(dims, at if numbers else lambda _: constant(0, type.token), rank))
    made.is_constant, made.numbers = True, numbers
    return made


def can_hold(dtype: DType, number: float) -> bool:
    """Whether a type holds a number, or for a float type, something near it."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return bool(np.isfinite(np.array(number, np.float64).astype(dtype.numpy))) == math.isfinite(
                number
            )
    low, high = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype in INTEGERS else (0, 1)
    return bool(low <= number <= high and number == int(number))
