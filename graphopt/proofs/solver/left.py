"""Build every graph that a left side matches, one on each path, with what the matcher would bind."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.call import Output
from graphopt.graph.meanings.elementwise import broadcast
from graphopt.graph.meanings.movement import reshaped
from graphopt.graph.meanings.sizes import NoMeaningError, both, equal, larger, product, widened
from graphopt.graph.records import BROADCASTING, VIEWS
from graphopt.graph.signatures import NUMBERS, Formal
from graphopt.proofs.solver.calls import MAX_OPERANDS, TYPES, Call, Case, Unread, can_hold, listed, schema_of
from graphopt.proofs.solver.paths import ImpossibleError
from graphopt.proofs.solver.right import Evaluator
from graphopt.proofs.solver.tensors import Tensor
from graphopt.rewrites.language.syntax import (
    Constant,
    Either,
    Guarded,
    Literal,
    Name,
    Operator,
    Optional,
    Pattern,
    Variadic,
    children,
)
from graphopt.rewrites.language.vocabulary import keywords_of

_INDICES = frozenset({DType.INT32, DType.INT64})
_ANY = Name(None)
#: The patterns whose parts are all matched.
_CERTAIN = (Constant, Guarded, Name)


@dataclass(frozen=True, slots=True)
class _Slot:
    """Where an operand goes."""

    op: str = ""
    formal: Formal | None = None
    #: Whether a name keeps the operand, so that its shape can matter even where it holds one number.
    is_named: bool = False

    @property
    def holds_sizes(self) -> bool:
        return self.formal is not None and schema_of(self.op).types[self.formal.type] <= _INDICES


@dataclass
class LeftSide:
    case: Case
    evaluator: Evaluator
    #: The names that the clauses or the right side read.
    read: Collection[str]
    #: For alternatives that are all equal on floats: the name of their one operand, and one of them.
    shortcuts: Mapping[Pattern, tuple[str, Pattern]]
    #: The options whose meaning the operators have.
    options: Collection[str] = ()
    #: The operators that may have any number of outputs.
    open_roots: Collection[Pattern] = ()
    took_shortcut: bool = False
    _definitions: dict[str, Pattern] = field(default_factory=dict)
    _defined: set[str] = field(default_factory=set)
    _uniform: set[Tensor] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.path, self.store, self.bound = self.case.path, self.case.store, self.evaluator.bound

    def root(self, pattern: Pattern) -> Tensor:
        found = self._scope(pattern, _Slot())
        if found is None or found.source is None:
            raise ImpossibleError
        return found

    def _scope(self, pattern: Pattern, slot: _Slot) -> Tensor | None:
        """A name may be used before the `:=` that says what it is."""
        pending = [pattern]
        for part in pending:
            if isinstance(part, Name) and part.name and part.inner:
                first = self._definitions.setdefault(part.name, part.inner)
                if first is not part.inner or (part.name in self.bound.keys() - self._defined):
                    raise NoMeaningError(f"giving {part.name.partition('.')[0]} two patterns has no meaning")
            pending += (
                part.inputs if isinstance(part, Operator) else children(part) * (type(part) in _CERTAIN)
            )
        return self._build(pattern, slot)

    def _build(self, pattern: Pattern, slot: _Slot) -> Tensor | None:
        is_optional = slot.formal is None or slot.formal.option != ""
        match pattern:
            case Name(name, inner):
                return self._name(name, inner, slot)
            case Literal(None):
                return None
            case Literal(value):
                return self._literal(value, slot)
            case Constant(inner, scalar):
                return self._constant(inner, scalar, slot)
            case Optional(inner):
                return None if is_optional and self.path.choose((True, False)) else self._scope(inner, slot)
            case Either(options):
                return self._scope(self._shortcut(pattern) or self.path.choose(options), slot)
            case Guarded(inner, guard):
                found = self._build(inner, slot)
                if found is None or not self.evaluator.passes(guard):
                    raise ImpossibleError
                return found
            case Operator():
                return self._operator(pattern)
        raise ImpossibleError

    def _shortcut(self, pattern: Either) -> Pattern | None:
        if pattern not in self.shortcuts:
            return None
        name, simplest = self.shortcuts[pattern]
        operand = self._name(name, None, _Slot())
        is_float = operand is not None and self.path.split(FLOATS.__contains__, operand.choice)
        self.took_shortcut |= bool(is_float)
        return simplest if is_float else None

    def _name(self, name: str | None, inner: Pattern | None, slot: _Slot) -> Tensor:
        if name is not None and name in self.bound:
            found = self.bound[name]
        elif inner := inner or self._definitions.get(name or ""):
            self._defined.add(name or "")
            found = self._build(inner, _Slot(slot.op, slot.formal, name is not None))
        else:
            found = self.store.given(self.path.choice(TYPES), holds_sizes=slot.holds_sizes)
        if not isinstance(found, Tensor):
            raise ImpossibleError
        if name is not None:
            self.bound[name], found.label = found, found.label or name.partition(".")[0]
        return found

    def _constant(self, inner: Pattern, scalar: bool, slot: _Slot) -> Tensor:
        if scalar and isinstance(inner, Name) and inner.name not in self.bound and not inner.inner:
            found = self.store.given(self.path.choice(TYPES), (), slot.holds_sizes)
            self.bound |= {inner.name: found} if inner.name else {}
        elif not (found := self._build(inner, slot)) or found.source:  # type: ignore[assignment]
            raise ImpossibleError
        found.is_constant = True
        if not scalar:
            return found
        self.path.assume(found.rank == 0)
        dims, rank = self._uniform_shape(slot)
        spread = (
            Tensor(self.store, found.choice, Output(dims, lambda _: found.at(()), rank)) if dims else found
        )
        spread.is_constant, spread.numbers = True, [found] * (spread is not found)
        self._uniform.add(spread)
        return spread

    def _uniform_shape(self, slot: _Slot) -> tuple[Any, Any]:
        """A constant of one number matches in any shape that does not broadcast the other operands."""
        if slot.op in BROADCASTING and not slot.is_named:
            return (), 0
        dims, rank = self.store.any_shape(self.path.name("constant"))
        self.path.assume(both(*(size > 0 for size in dims)))
        return dims, rank

    def _literal(self, value: Any, slot: _Slot) -> Tensor:
        numbers = value if isinstance(value, tuple) else (value,)
        if not all(isinstance(number, int | float) for number in numbers):
            raise NoMeaningError(f"the constant {value!r} has no meaning")
        type = self.path.choice(t for t in TYPES if all(_holds(t, number) for number in numbers))
        if isinstance(value, tuple):
            dims, rank = self.store.any_shape(self.path.name("constant"))
            self.path.assume(product(dims) == len(numbers))
            return listed(self.case, numbers, type, dims, rank)
        self._uniform.add(made := listed(self.case, numbers, type, *self._uniform_shape(slot)))
        return made

    def _operator(self, pattern: Operator) -> Tensor:
        if self._is_any_view(pattern):
            return self._any_view(pattern)
        op = self.bound.get(pattern.variable or "") or self.path.choose(sorted(pattern.ops))
        self.bound |= {pattern.variable: op} if pattern.variable else {}
        schema = schema_of(op)
        places = {formal.name: k for k, formal in enumerate(schema.inputs)}
        taken = {places[name]: wanted for name, wanted in pattern.keywords.items() if name in places}
        operands = self._operands(pattern, op, taken)
        keywords = {
            name: self._narrowed(part) for name, part in pattern.keywords.items() if name not in places
        }
        for place, wanted in taken.items():
            if place < len(operands) and operands[place] is not None:
                raise ImpossibleError
            operands += [None] * (place + 1 - len(operands))
            taken[place] = self._narrowed(wanted)
            operands[place] = self._keyword_input(taken[place], _Slot(op, schema.inputs[place]))
        while operands and operands[-1] is None and len(operands) > max(taken, default=-1) + 1:
            operands.pop()
        if stale := {*keywords} & keywords_of(op) - {*schema.attrs}:
            raise NoMeaningError(f"the old name {min(stale)} has no meaning")
        attrs = {name: given for name, part in keywords.items() if (given := self._stated(part)) is not _ANY}
        if attrs.get("perm", ()) is None and isinstance(keywords["perm"], Name):
            # Without `perm` each operand's own rank decides, so the matcher wants the same operand.
            earlier = (call.operands[0] for call in self.case.calls if call.op == "Transpose")
            if operands[0] not in earlier:
                raise ImpossibleError
        axes = (pattern.keywords.get(name) for name in ("axes", "axis"))
        if any(
            isinstance(part, Name) and part.name and part.inner for part in axes
        ):  # it may count from either end
            raise NoMeaningError("naming an axis that is also spelled out has no meaning")
        others = set(schema.attrs) - set(pattern.keywords)
        if pattern.rest in self.bound:
            attrs |= self.bound[pattern.rest]
        free = {*keywords, *(others if pattern.rest and pattern.rest not in self.bound else ())} - set(attrs)
        visible = {name for name, part in keywords.items() if _names(part)}
        count = self._output_count(pattern, op)
        call = Call(self.case, op, operands, attrs, True, free, visible, count, self.options)
        outputs = call.run()
        self._keep_from_broadcasting(call)
        for name, part in keywords.items():
            found = call.attrs.get(name)
            self._bind(part, call.default(name) if found is None or name not in schema.attrs else found)
        for place, part in taken.items():
            self._bind(part, self._keyword_value(operands[place]))
        if pattern.rest and pattern.rest != "_":
            self.bound[pattern.rest] = {name: given for name, given in call.attrs.items() if name in others}
        if (pattern.output or 0) >= len(outputs):
            raise NoMeaningError(f"output {pattern.output} of {op} has no meaning")
        return outputs[pattern.output or 0]

    def _operands(self, pattern: Operator, op: str, taken: Collection[int]) -> list[Tensor | None]:
        schema, found = schema_of(op), list[Tensor | None]()
        for number, part in enumerate(pattern.inputs):
            if not isinstance(part, Variadic):
                found.append(self._build(part, _Slot(op, schema.formal(len(found)))))
                continue
            if part.name in self.bound:
                found += self.bound[part.name]
                continue
            start = len(found)
            if is_list := bool(schema.inputs) and schema.inputs[-1].option == "*":
                self.path.limits.add(f"lists of up to {MAX_OPERANDS} operands")
                stop = start + self.path.choose(range(MAX_OPERANDS + 1))
            elif pattern.inputs[number + 1 :]:
                stop = self.path.choose(range(start, len(schema.inputs) + 1))
            else:
                stop = len(schema.inputs)
            for k in range(start, stop):
                found.append(
                    None
                    if k in taken
                    else self._build(_ANY if is_list else Optional(_ANY), _Slot(op, schema.formal(k)))
                )
            while not pattern.inputs[number + 1 :] and len(found) > start and found[-1] is None:
                found.pop()
            self.bound |= {part.name: tuple(found[start:])} if part.name else {}
        return found

    def _output_count(self, pattern: Operator, op: str) -> int:
        outputs, least = schema_of(op).outputs, (pattern.output or 0) + 1
        if pattern.output is None and pattern not in self.open_roots:
            if sum(formal.option == "" for formal in outputs) > 1:
                raise ImpossibleError
            return 1
        if outputs[-1].option == "*":
            self.path.limits.add(f"up to {least + MAX_OPERANDS} outputs")
            return self.path.choose(range(least, least + MAX_OPERANDS + 1))
        fewest = max(least, sum(formal.option == "" for formal in outputs))
        return self.path.choose(range(fewest, len(outputs) + 1))

    def _keep_from_broadcasting(self, call: Call) -> None:
        others = [x for x in call.inputs if x not in self._uniform]
        for x in call.inputs if call.op in BROADCASTING else ():
            if x in self._uniform and x.dims:
                sizes = widened(broadcast(call, (), *(other.dims for other in others)), len(x.dims), 1)
                ranks = [0, *(other.rank for other in others)]
                self.path.assume(
                    both(x.rank <= reduce(larger, ranks), equal(broadcast(call, sizes, x.dims), sizes))
                )

    def _is_any_view(self, pattern: Operator) -> bool:
        others = [*pattern.inputs[1:], *pattern.keywords.values()]
        is_free = all(
            isinstance(part, Name | Variadic) and not part.name and not children(part) for part in others
        )
        is_whole = (
            len(pattern.inputs) == 2 and not isinstance(pattern.inputs[0], Variadic) and not pattern.output
        )
        is_unnamed = pattern.variable not in self.read and pattern.rest in (None, "_")
        return is_free and is_whole and is_unnamed and "Reshape" in pattern.ops <= VIEWS

    def _any_view(self, pattern: Operator) -> Tensor:
        """Where the rule does not ask which view it is, one Reshape to any shape stands for them all."""
        x = self._build(pattern.inputs[0], _Slot())
        if x is None:
            raise ImpossibleError
        dims, rank = self.store.any_shape(self.path.name("view"))
        self.path.assume(product(dims) == x.size)
        call = Call(self.case, "Reshape", [x], {}, True)
        call.outputs = [Tensor(self.store, x.choice, reshaped(x, dims, rank))]
        call.outputs[0].source = call
        self.case.calls.append(call)
        return call.outputs[0]

    def _narrowed(self, pattern: Pattern) -> Pattern:
        """An attribute's pattern, with one of its alternatives."""
        if isinstance(pattern, Either):
            return self._narrowed(self.path.choose(pattern.options))
        if isinstance(pattern, Name) and pattern.inner:
            return Name(pattern.name, self._narrowed(pattern.inner))
        if not isinstance(pattern, Name | Literal):
            raise ImpossibleError
        return pattern

    def _stated(self, pattern: Pattern) -> Any:
        """The value that an attribute must have to match, or `_ANY`."""
        if isinstance(pattern, Literal):
            return pattern.value
        assert isinstance(pattern, Name)
        if pattern.name in self.bound:
            if pattern.inner:
                raise NoMeaningError(f"giving {pattern.name} two patterns has no meaning")
            return self.bound[pattern.name]
        return self._stated(pattern.inner) if pattern.inner else _ANY

    def _bind(self, pattern: Pattern | None, found: Any) -> None:
        if isinstance(pattern, Name):
            self._bind(pattern.inner, found)
            if pattern.name:
                self.bound.setdefault(pattern.name, found)

    def _keyword_input(self, pattern: Pattern, slot: _Slot) -> Tensor | None:
        """An input that a keyword names is a constant, or is left out."""
        if (given := self._stated(pattern)) is _ANY:
            return self._build(Optional(Constant(_ANY, scalar=False)), slot)
        if given is None or isinstance(given, Unread | Tensor | str):
            if given is not None:
                raise NoMeaningError("an input that must equal an attribute has no meaning")
            return None
        numbers = given if isinstance(given, tuple) else (given,)
        return listed(self.case, numbers, self.path.choice(TYPES), [len(numbers)] if numbers is given else ())

    def _keyword_value(self, operand: Tensor | None) -> Any:
        if operand is None:
            return None
        found = self.evaluator.items(operand)
        return found if operand.shape else found[0]


def _names(pattern: Pattern | None) -> bool:
    return isinstance(pattern, Name) and (pattern.name is not None or _names(pattern.inner))


def _holds(dtype: DType, number: float) -> bool:
    """Whether a constant of this type can match the number. The types that only store data may all."""
    return can_hold(dtype, number) if dtype in NUMBERS else dtype is not DType.STRING
