"""Evaluate a rule's clauses and right side on tensors of any size.

The language's operations and most helpers run as they are, on numbers that are still open. The helpers that
look at the graph or at whole constants have stated meanings, in `stated.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NoReturn

from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.ir import Value
from graphopt.graph.meanings.elements import Element, apply, cast, equals, is_finite
from graphopt.graph.meanings.sizes import NoMeaningError, Truth, both, entry, equal, is_open, pick, widened
from graphopt.graph.shapes.facts import UndefinedError, UnknownError, require
from graphopt.graph.signatures import NUMBERS, Schema
from graphopt.proofs.solver.calls import Call, Case, InvalidError, Unread, can_hold, listed, schema_of
from graphopt.proofs.solver.numbers import Number
from graphopt.proofs.solver.paths import Choice
from graphopt.proofs.solver.stated import STATED
from graphopt.proofs.solver.tensors import Tensor
from graphopt.rewrites.draft import MERGING
from graphopt.rewrites.helpers import HELPERS
from graphopt.rewrites.language import values
from graphopt.rewrites.language.terms import Apply, Build, Fixed, Term, Type, Variable
from graphopt.rewrites.language.terms import Call as HelperCall


class Invalid:
    """The result of a new node that fails, and of any that reads it."""


class Shown(Value):
    """A tensor as a helper sees it. It has a type and a shape, and asking for more ends the proof."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return self.tensor.store.path.fix(self.tensor.choice)
        if name == "shape":
            self.tensor.store.shaped.add(self.tensor)
            return self.tensor.shape
        raise _NotShownError


class _NotShownError(Exception):
    pass


class Evaluator:
    """It stands in for the engine's interpreter, and for the `Draft` that helpers add nodes to."""

    def __init__(self, case: Case) -> None:
        self.case, self.path = case, case.path
        self.bound: dict[str, Any] = {}
        self.replaced: Call | None = None

    def passes(self, guard: Term) -> bool:
        try:
            return self._holds(guard)
        except UnknownError:
            return False

    def value(self, term: Term) -> Any:
        if type(term) is Variable:
            return self.bound.get(term.name)
        if type(term) is Fixed:
            return term.value
        if type(term) is HelperCall:
            return self._helper(term.helper, [*map(self.value, term.operands)])
        if type(term) is Build:
            return self._node(term, None)[0]
        assert type(term) is Apply
        match term.symbol:
            case "and" | "or":
                return self._logic(term)
            case "if":
                return self.value(term.operands[1 if self._holds(term.operands[0]) else 2])
            case "list":
                return self._list(term)
            case "outputs":
                build, *given = term.operands
                assert type(build) is Build
                return self._node(
                    build, int(self.number(self.value(given[0]))) if given else self.root_call.count
                )
        return self._operation(term.symbol, [*map(self.value, term.operands)])

    def _holds(self, term: Term) -> bool:
        found = self.value(term)
        if isinstance(found, Unread):
            raise NoMeaningError("a guard reads an attribute that has no meaning")
        return bool(found)

    def _logic(self, term: Apply) -> bool:
        """Where one operand decides, the engine need not know the shapes that another asks for."""
        decisive, unknown = term.symbol == "or", False
        shaped, asked = self.case.store.shaped, set[Tensor]()
        before = {*shaped}
        for operand in term.operands:
            try:
                if self._holds(operand) is decisive:
                    shaped &= before
                    return decisive
            except UndefinedError:
                raise
            except UnknownError:
                unknown = True
            asked |= shaped
            shaped &= before
        if unknown:
            raise UnknownError
        shaped |= asked
        return not decisive

    def _list(self, term: Term) -> tuple[Any, ...]:
        found: list[Any] = []
        for item in term.operands:
            if type(item) is Apply and item.symbol == "spread":
                found += values.items(self.plain(self.value(item.operands[0])))
            else:
                found.append(self.value(item))
        return tuple(found)

    def items(self, x: Tensor) -> tuple[Any, ...]:
        """A tensor's elements, as numbers."""
        count = math.prod(map(self.path.pin, x.dims))
        require(count <= values.MAX_LIST)
        return tuple(self._number(x, element) for element in x.items(count))

    def _number(self, x: Tensor, element: Element) -> Any:
        if set(x.choice.own.options) <= INTEGERS:
            with suppress(NoMeaningError):
                return self.case.store.as_size(element)
        if x.source is None:
            x.is_constant = True
        return Number.read(self.path, element, x.choice)

    def number(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return values.number(self.plain(given))
        if not equal(given.dims, [1] * len(given.dims)):
            raise UnknownError
        return self._number(given, given.at(()))

    def plain(self, given: Any) -> Any:
        """What the language's own operations can take."""
        if isinstance(given, Invalid | Unread):
            _unreadable()
        if isinstance(given, Choice):
            return self.path.fix(given)
        return self.items(given) if isinstance(given, Tensor) else given

    def _operation(self, symbol: str, operands: list[Any]) -> Any:
        if symbol in ("==", "!="):
            return self.equal(*operands) is (symbol == "==")
        if symbol in ("in", "not in"):
            members = values.items(self.plain(operands[1]))
            return any(self.equal(operands[0], member) for member in members) is (symbol == "in")
        if symbol in ("is", "is not") and not any(operand is None for operand in operands):
            raise NoMeaningError("`is` has a meaning only beside None")
        if symbol in ("is", "is not", "not"):
            if any(isinstance(operand, Unread) for operand in operands):
                _unreadable()
            return values.OPERATIONS[symbol](*operands)
        if symbol == "index":
            whole, position = values.items(self.plain(operands[0])), self.number(operands[1])
            return index_into(whole, position)
        if symbol == "slice":
            return values.OPERATIONS[symbol](self.plain(operands[0]), *operands[1:])
        numbers = [operand if isinstance(operand, Choice) else self.number(operand) for operand in operands]
        return self._split(values.OPERATIONS[symbol], numbers)

    def _split(self, function: Callable[..., Any], arguments: list[Any]) -> Any:
        """Call a function, once for each group of types or opsets that it treats alike."""
        if not any(isinstance(argument, Choice) for argument in arguments):
            return function(*arguments)
        if any(is_open(argument) or type(argument) is Number for argument in arguments):
            return function(*(self.path.fix(a) if isinstance(a, Choice) else a for a in arguments))

        def caught(*given: Any) -> Any:
            try:
                return function(*given)
            except UnknownError as error:
                return type(error)

        if isinstance(found := self.path.split(caught, *arguments), type):
            raise found
        return found

    def equal(self, a: Any, b: Any) -> bool:
        if isinstance(a, Unread | Invalid) or isinstance(b, Unread | Invalid):
            return a is b or _unreadable()
        if a is None or b is None or (a is b and type(a) is Tensor):
            return a is b
        if isinstance(a, Choice) and isinstance(b, Choice):
            return self.path.are_equal(a, b)
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return self._same_constant(a, b)
        if isinstance(a, tuple | Tensor) and isinstance(b, tuple | Tensor):
            count = len(a if isinstance(a, tuple) else b)  # type: ignore[arg-type]
            if not all(
                len(side) == count if isinstance(side, tuple) else side.size == count for side in (a, b)
            ):
                return False
            a, b = (
                side if isinstance(side, tuple) else [self._number(side, e) for e in side.items(count)]
                for side in (a, b)
            )
            if all(_is_size(item) for item in (*a, *b)):
                return bool(equal(a, b))
            return all(map(self.equal, a, b))
        sides = [self.number(side) if isinstance(side, Tensor) else side for side in (a, b)]
        return bool(self._split(values.equal, sides))

    def _same_constant(self, a: Tensor, b: Tensor) -> bool:
        """Two NaNs may have different bits, so nothing follows where the constants are unequal."""
        if not (a.is_constant and b.is_constant):
            raise NoMeaningError("`==` between tensors has a meaning only for const(...) and scalar(...)")
        if self.path.choose((False, True)):
            return False
        a.choice.join(b.choice)
        self.path.assume(same_shape(a, b))
        for x in (a, b):
            x.assume_everywhere(lambda index: apply("Same", a.at(index), b.at(index)))
        return True

    def _helper(self, name: str, arguments: list[Any]) -> Any:
        if any(isinstance(argument, Invalid) for argument in arguments):
            if HELPERS[name].result & Type.TENSOR:
                return Invalid()
            _unreadable()
        try:
            return STATED[name](self, *arguments) if name in STATED else self.run_helper(name, *arguments)
        except InvalidError:
            return Invalid()

    def run_helper(self, name: str, *arguments: Any) -> Any:
        """Call the engine's own helper."""
        helper = HELPERS[name]

        def call(*given: Any) -> Any:
            read = [
                parameter.read(argument) for parameter, argument in zip(helper.parameters, given, strict=True)
            ]
            read = [Positions(argument) if type(argument) is tuple else argument for argument in read]
            return helper.function(self, *read) if helper.wants_draft else helper.function(*read)

        shown = [self._shown(argument, kind) for argument, kind in zip(arguments, helper.kinds, strict=True)]
        if helper.wants_draft or not all(isinstance(a, Choice | DType) for a in shown):
            shown = [self.path.fix(a) if isinstance(a, Choice) else a for a in shown]
        try:
            return _hidden(self._split(call, shown))
        except _NotShownError:
            raise NoMeaningError(f"the helper {name} has no meaning") from None

    def _shown(self, given: Any, kind: Any) -> Any:
        if isinstance(given, Unread):
            _unreadable()
        if isinstance(given, tuple):
            return tuple(Shown(item) if isinstance(item, Tensor) else self.plain(item) for item in given)
        if not isinstance(given, Tensor):
            return given
        if kind is DType:
            return given.choice
        if kind in (Value, Value | None, Any):
            return Shown(given)
        return self.number(given) if kind in (int, float, dims.Dim) else self.items(given)

    def _node(self, term: Build, count: int | None) -> tuple[Any, ...]:
        operands, keywords = self._list(term), dict[str, Any]()
        for name, operand in term.keywords:
            given = self.value(operand)
            require(name or not given or isinstance(given, dict))
            keywords |= {name: given} if name else given or {}
        op = self.bound.get(term.op) if term.is_variable else term.op
        require(isinstance(op, str))
        if count is None:
            count = len(self.plain(operands[1])) if op == "Split" and len(operands) > 1 else 1
        require(count > 0)
        try:
            return tuple(self.build(str(op), operands, keywords, count))
        except InvalidError:
            return (Invalid(),) * count

    def build(self, op: str, given: Sequence[Any], keywords: dict[str, Any], count: int = 1) -> list[Tensor]:
        """What `Draft.add_node` does."""
        schema, operands, attrs = schema_of(op), [*given], {}
        if any(isinstance(item, Invalid) for item in (*given, *keywords.values())):
            raise InvalidError
        places = {formal.name: k for k, formal in enumerate(schema.inputs)}
        for name, item in keywords.items():
            if name in places and item is not None:
                operands += [None] * (places[name] + 1 - len(operands))
                operands[places[name]] = item
            elif item is not None:
                kind = schema.attrs[name].kind if name in schema.attrs else ""
                attrs[name] = self._attribute(item, kind)
        while operands and operands[-1] is None:
            operands.pop()
        inputs: list[Tensor | None] = []
        types: dict[str, Choice] = {}
        for k, operand in enumerate(operands):
            if (formal := schema.formal(k)) and isinstance(operand, Tensor):
                types.setdefault(formal.type, operand.choice)
        for k, operand in enumerate(operands):
            if (formal := schema.formal(k)) is None:
                raise UnknownError
            if not isinstance(operand, Tensor | None):
                if formal.type not in types:
                    types[formal.type] = self._type_of_number(schema, formal.type, inputs)
                operand = self.constant_of(operand, types[formal.type])
            inputs.append(operand)
        is_constant = all(x is None or x.is_constant for x in inputs)
        call = Call(self.case, op, inputs, attrs, False, count=count, is_folded=is_constant and op in MERGING)
        for output in (outputs := call.run()):
            output.is_constant = is_constant or None
        return outputs

    def _attribute(self, given: Any, kind: str) -> Any:
        if isinstance(given, Tensor) and kind != "TENSOR":
            given = self.items(given) if kind.endswith("S") else self.number(given)
        if kind == "FLOAT" and isinstance(given, int | float):
            self._require_held(given, self.case.fixed(DType.FLOAT32))
        return given

    def _type_of_number(self, schema: Schema, variable: str, earlier: list[Tensor | None]) -> Choice:
        allowed = schema.types[variable]
        wishes = [self.root_call.outputs[0]] if variable == schema.outputs[0].type else []
        for wish in [*wishes, *(filter(None, earlier[:1]) if allowed & FLOATS else ())]:
            if self.path.split(allowed.__contains__, wish.choice):
                return wish.choice
        require(allowed)
        return self.case.fixed(DType.INT64 if DType.INT64 in allowed else min(allowed))

    def constant_of(self, given: Any, type: Choice) -> Tensor:
        numbers = [*map(self.number, given if isinstance(given, tuple) else [given])]
        require(self.path.split(NUMBERS.__contains__, type))
        for number in numbers:
            self._require_held(number, type)
        return listed(self.case, numbers, type, [len(numbers)] if isinstance(given, tuple) else ())

    def _require_held(self, number: Any, type: Choice) -> None:
        """The engine does not fire if an integer type cannot hold a number, or if a float type overflows."""
        if isinstance(number, Number):
            element = number.as_type(type.token)
            if element.op == "Cast":
                is_float = self.path.split(FLOATS.__contains__, type)
                back = equals(cast(element, number.element.type), number.element)
                self.path.premises[
                    equals(is_finite(element), is_finite(number.element)) if is_float else back
                ] = None
        elif not is_open(number) and not self.path.split(lambda t: can_hold(t, number), type):
            raise UnknownError

    @property
    def root_call(self) -> Call:
        if self.replaced is None:
            raise NoMeaningError("a sub-pattern's guard that asks about the root has no meaning")
        return self.replaced

    # What helpers call on a `Draft`.

    def add(self, op: str, /, *operands: Any, **keywords: Any) -> Value:
        return Shown(self.build(op, _hidden(operands), {k: _hidden(v) for k, v in keywords.items()})[0])

    def add_node(self, op: str, operands: Sequence[Any], keywords: dict[str, Any], outputs: int = 1) -> Any:
        made = self.build(op, _hidden(tuple(operands)), {k: _hidden(v) for k, v in keywords.items()}, outputs)
        if len(made) < outputs:
            raise NoMeaningError(f"output {outputs - 1} of {op} has no meaning")
        return SimpleNamespace(outputs=[*map(Shown, made)])

    def constant(self, given: Any, dtype: DType) -> Value:
        return Shown(self.constant_of(given, self.case.fixed(dtype)))

    def is_constant(self, x: Shown) -> bool:
        return bool(STATED["is_const"](self, x.tensor))

    def all_finite(self, x: Shown) -> bool:
        return bool(STATED["finite"](self, x.tensor))

    def may_grow(self, factor: Shown) -> bool:
        """The caller only checks more if it may, so "no" stands for both answers."""
        return False

    @property
    def root(self) -> NoReturn:
        raise _NotShownError

    opset = root


def same_shape(a: Tensor, b: Tensor) -> Truth:
    length = max(len(a.dims), len(b.dims))
    return both(a.rank == b.rank, equal(widened(a.dims, length, 1), widened(b.dims, length, 1)))


class Positions(tuple[Any, ...]):
    """A list that an open position can index, without a case for each position."""

    def __getitem__(self, position: Any) -> Any:
        return index_into(tuple(self), position) if is_open(position) else super().__getitem__(position)


def index_into(items: tuple[Any, ...], position: Any) -> Any:
    require(isinstance(position, int) and both(position >= -len(items), position < len(items)))
    if is_open(position) and all(_is_size(item) for item in items):
        return entry(items, pick(position < 0, position + len(items), position))
    return items[position]


def _hidden(given: Any) -> Any:
    return (
        given.tensor
        if isinstance(given, Shown)
        else tuple(map(_hidden, given))
        if isinstance(given, tuple)
        else given
    )


def _is_size(given: object) -> bool:
    return not isinstance(given, Number) and isinstance(given, int)


def _unreadable() -> NoReturn:
    raise NoMeaningError("the rule reads an attribute that has no meaning, or a node that fails")
