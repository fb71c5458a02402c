"""Build a graph that a rule's left side may match."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Graph, Port, Value
from graphopt.graph.records import BROADCASTING
from graphopt.graph.shapes.facts import (
    UndefinedError,
    UnknownError,
    at,
    axis_of,
    numbers,
    require,
    shape_of,
    with_dim,
)
from graphopt.graph.signatures import Formal, Schema, versions
from graphopt.graph.tensor import Tensor
from graphopt.graph.vendors import vendor_schema
from graphopt.proofs.operands import PROPOSALS, companion
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language.interpreter import value_of
from graphopt.rewrites.language.syntax import (
    RANDOM,
    Constant,
    Either,
    Guarded,
    Literal,
    Name,
    Operator,
    Optional,
    Pattern,
    TensorExample,
    Variadic,
    roots,
)
from graphopt.rewrites.language.terms import Term
from graphopt.rewrites.language.values import MAX_LIST, items

_ANY = Name(None)
#: For an operator without a signature: any number of inputs, all of one type.
_UNKNOWN = Schema("", 1, (Formal("", "T", "*"),), (Formal("", "T", "*"),), {}, {"T": frozenset()}, {})
_NUMBERS = (-2, -1, 0, 1, 2, 3, 0.5, -0.25, 0.1, 6)


@dataclass(frozen=True, slots=True)
class Slot:
    """What an operand would be if the rule said nothing of it."""

    dtype: DType
    shape: Shape
    #: The operator's name for it, and the numbers proposed for it.
    formal: str = ""
    numbers: Any = None
    constant: bool = False


class _IllTypedDraft(Draft):
    def _typed(self, schema: Schema, operands: list[Any]) -> list[Value | None]:
        return [v if isinstance(v, Value | None) else self.constant(v, DType.INT64) for v in operands]


@dataclass
class Instance:
    """Adds one random instance of a pattern to a graph. What cannot be built raises `UnknownError`."""

    graph: Graph
    opset: int
    rng: Random
    given: dict[str, Any] = field(default_factory=dict)
    #: Every float32 of an example becomes this type.
    float_type: DType = DType.FLOAT32
    bound: dict[str, Any] = field(default_factory=dict)
    #: Whether operands may have types that their operator does not take.
    ill_typed: bool = False

    def __post_init__(self) -> None:
        # A draft wants a root, for its place and for the type of bare numbers.
        root = self.graph.add("Identity")
        self.graph.remove(root)
        root.output.dtype = self.float_type
        self.draft = (_IllTypedDraft if self.ill_typed else Draft)(root, self.opset)
        self.base_type = self.float_type
        #: The operators that are built with any number of outputs.
        self.roots: list[Pattern] = []

    def root(self, pattern: Pattern, slot: Slot, all_outputs: bool = False) -> Value:
        self.base_type, self.roots = slot.dtype, roots(pattern) if all_outputs else []
        value = self.get("left") if "left" in self.given else self.build(pattern, slot)
        if not isinstance(value, Value) or value.producer is None:
            raise UnknownError
        return value

    def get(self, name: str) -> Any:
        """A name of the example, for its expressions."""
        if name not in self.bound:
            require(name in self.given)
            self.bound[name] = None  # so that a name which refers to itself ends
            given = self.given[name]
            plain = not isinstance(given, Term | TensorExample)
            self.bound[name] = given if plain else self._leaf(name, Slot(self.float_type, (2, 3)))
        return self.bound[name]

    def build(self, pattern: Pattern, slot: Slot) -> Value | None:
        match pattern:
            case Name(name, inner):
                if name is not None and name in self.bound:
                    known = self.bound[name]
                    return known if isinstance(known, Value | None) else self._numbers(known, slot.dtype)
                value = (
                    self.build(inner, slot) if inner and name not in self.given else self._leaf(name, slot)
                )
                if name is not None:
                    self.bound[name] = value
                return value
            case Literal(None):
                return None
            case Literal(value):
                wide = self.rng.random() < 0.3 or slot.numbers is not None or slot.constant
                shape = np.shape(slot.numbers) if slot.numbers is not None else dims.static(slot.shape) or ()
                if slot.formal in self.given:
                    return self._leaf(None, slot)
                return self._numbers(
                    value if isinstance(value, tuple) or not wide else np.full(shape, value), slot.dtype
                )
            case Constant(inner, scalar):
                return self.build(
                    inner, Slot(slot.dtype, () if scalar else slot.shape, slot.formal, slot.numbers, True)
                )
            case Optional(inner):
                return self.build(inner, slot) if self.rng.random() < 0.6 else None
            case Either(options):
                return self.build(self.rng.choice(options), slot)
            case Guarded(inner, _):
                return self.build(inner, slot)
            case Operator():
                return self._operator(pattern, slot)
        raise UnknownError

    def new_input(self, name: str, dtype: DType, shape: Shape) -> Value:
        declared = tuple(d if isinstance(d, int) else d.name for d in shape)
        if None in declared:
            raise UnknownError
        taken = {port.name for port in self.graph.input_ports}
        value = self.graph.add_input(
            Port(name if name not in taken else f"{name}{len(taken)}", dtype, declared)
        )
        value.shape = shape
        return value

    def _leaf(self, name: str | None, slot: Slot) -> Value | None:
        label = (name or "").partition(".")[0]
        given = self.given.get(label, self.given.get(slot.formal, slot.numbers))
        dtype, shape = slot.dtype, slot.shape
        if isinstance(given, Term):
            given = value_of(given, self, self.draft)
        if isinstance(given, TensorExample):
            dtype = self.float_type if given.dtype is DType.FLOAT32 else given.dtype or dtype
            if given.shape is not None:
                shape = tuple(dims.symbol("named", d) if isinstance(d, str) else d for d in given.shape)
            given = given.values
            if given is not None and given is not RANDOM:
                return self._numbers(given, dtype, numbers(shape))
        if isinstance(given, Value):
            return given
        if given is not None and given is not RANDOM:
            return self._numbers(given, dtype)
        if slot.constant or given is RANDOM:
            return self.random_constant(dtype, shape)
        return self.new_input(label or "input", dtype, shape)

    def random_constant(self, dtype: DType, shape: Shape) -> Value:
        sizes = tuple(d if isinstance(d, int) else 1 for d in shape)
        choices = _NUMBERS if dtype in FLOATS else (0, 1) if dtype is DType.BOOL else (1, 2, 3, 7)
        generator = np.random.default_rng(self.rng.getrandbits(32))
        if dtype in FLOATS and sizes:
            return self.draft.constant(Tensor.of(generator.standard_normal(sizes).astype(dtype.numpy)))
        return self._numbers(generator.choice(choices, sizes), dtype)

    def _numbers(self, given: Any, dtype: DType, shape: tuple[int, ...] | None = None) -> Value:
        try:
            array = np.asarray(given) if shape is None else np.broadcast_to(given, shape)
        except ValueError:  # an example's numbers do not fit its shape
            raise UndefinedError from None
        if array.size > MAX_LIST and array.dtype.kind in "bif":  # each number is converted only once
            distinct, places = np.unique(array, return_inverse=True)
            converted = self.draft.constant(tuple(distinct.tolist()), dtype).const
            assert converted is not None
            return self.draft.constant(Tensor.of(converted.array()[places].reshape(array.shape)))
        flat = self.draft.constant(tuple(array.ravel().tolist()), dtype).const
        assert flat is not None
        return self.draft.constant(Tensor.of(flat.array().reshape(array.shape)))

    def _operator(self, pattern: Operator, slot: Slot) -> Value:
        op = self.rng.choice(sorted(pattern.ops))
        if pattern.variable:
            op = self.bound.setdefault(pattern.variable, self.given.get(pattern.variable, op))
        require(isinstance(op, str))
        domain, _, name = op.rpartition(".")
        schema = self.draft.schema(op) if versions(op) else vendor_schema(domain, name) or _UNKNOWN
        operands: list[Value | None] = []
        proposal: dict[str, Any] = {}
        for part in self._spread(pattern, schema):
            formal = schema.formal(len(operands))
            if formal is None:
                break
            wanted = self._slot(op, schema, formal, operands, proposal, slot)
            if part is _ANY and formal.option == "?" and proposal.get(formal.name) is None:
                operands.append(None)
                continue
            operands.append(self.build(part, wanted))
            if len(operands) == 1 and op in PROPOSALS and (first := operands[0]) is not None:
                proposal = PROPOSALS[op](first.shape or (), self.rng)
        if not versions(op):  # most such attributes are factors, and an example can say otherwise
            proposal = {keyword: self.rng.choice((0.5, 2.0)) for keyword in pattern.keywords}
        keywords = self._keywords(pattern, schema, proposal)
        if op == "Split":
            sizes = keywords.get("split") or (operands[1] if len(operands) > 1 else None)
            count = len(items(sizes)) if sizes else (pattern.output or 0) + 1
            keywords |= {} if sizes or self.opset < 18 else {"num_outputs": count}
        elif pattern in self.roots:
            fewest = sum(formal.option != "?" for formal in schema.outputs) or 1
            count = self.given.get("outputs") or self.rng.choice((fewest, len(schema.outputs)))
        else:
            count = (pattern.output or 0) + 1
        require(isinstance(count, int) and 0 < count <= MAX_LIST)
        node = self.draft.add_node(op, operands, keywords, count)
        if op == "Concat" and len({with_dim(shape_of(v), axis_of(node)) for v in operands}) > 1:
            raise UnknownError  # invalid, though onnxruntime runs it when an operand is empty
        return at(node.outputs, pattern.output or 0)

    def _spread(self, pattern: Operator, schema: Schema) -> list[Pattern]:
        """The input patterns, with each `*xs` as some number of wildcards."""
        variadic = bool(schema.inputs) and schema.inputs[-1].option == "*"
        alone = len(pattern.inputs) == 1
        parts: list[Pattern] = []
        for part in pattern.inputs:
            if isinstance(part, Variadic):
                parts += [_ANY] * (
                    self.rng.randint(alone, 2) if variadic else len(schema.inputs) - len(parts)
                )
            else:
                parts.append(part)
        return parts

    def _slot(
        self,
        op: str,
        schema: Schema,
        formal: Formal,
        operands: list[Value | None],
        proposal: dict[str, Any],
        outer: Slot,
    ) -> Slot:
        allowed = schema.types[formal.type]
        siblings = [
            v for k, v in enumerate(operands) if v and (f := schema.formal(k)) and f.type == formal.type
        ]
        first = next((v for v in operands if v), None)
        proposed = proposal.get(formal.name)
        wishes = [v.dtype for v in siblings]
        wishes += [first.dtype] if first and op in BROADCASTING and op != "Where" else []
        wishes += [DType.INT64] if operands and not allowed & FLOATS else []
        wishes += [outer.dtype] if formal.type == schema.outputs[0].type else []
        wishes += [self.base_type, self.float_type, DType.INT64, *sorted(allowed), DType.FLOAT32]
        dtype = next(t for t in wishes if t in allowed or not allowed)
        if op in ("Cast", "CastLike") and self.rng.random() < 0.3 * (self.float_type is DType.FLOAT32):
            dtype = PROPOSALS["Cast"]((), self.rng)["to"]
        if isinstance(proposed, TensorExample):
            shape: Any = proposed.shape
            return Slot(dtype, shape, formal.name, proposed.values)
        if first is None or first.shape is None:
            return Slot(dtype, outer.shape, formal.name, (2, 3) if op == "ConstantOfShape" else None)
        if proposed is not None or (formal.option == "?" and op not in BROADCASTING):
            return Slot(dtype, (), formal.name, proposed, True)
        return Slot(
            dtype, companion(first.shape, self.rng) if op in BROADCASTING else first.shape, formal.name
        )

    def _keywords(self, pattern: Operator, schema: Schema, proposal: dict[str, Any]) -> dict[str, Any]:
        names = [n for n, a in schema.attrs.items() if pattern.rest or a.required]
        found = {name: self.given.get(name, proposal.get(name)) for name in names}
        for name, part in pattern.keywords.items():
            found[name] = self._keyword(part, self.given.get(name, proposal.get(name)))
        return {name: self.float_type if given is DType.FLOAT32 else given for name, given in found.items()}

    def _keyword(self, pattern: Pattern, proposed: Any) -> Any:
        match pattern:
            case Literal(value):
                return value
            case Either(options):
                return self._keyword(self.rng.choice(options), proposed)
            case Name(name, inner) if name is not None:
                if name not in self.bound:
                    label = name.partition(".")[0]
                    self.bound[name] = (
                        self.get(label) if label in self.given else self._keyword(inner or _ANY, proposed)
                    )
                return self.bound[name]
        return proposed
