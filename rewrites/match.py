"""Find the ways in which a left side matches a value."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphopt.graph.attributes import default_of, is_default
from graphopt.graph.dtypes import FLOATS, PRECISION, DType
from graphopt.graph.ir import Node, Value, constant
from graphopt.graph.properties import Trait
from graphopt.graph.records import BROADCASTING, COMMUTATIVE, record_of
from graphopt.graph.shapes.facts import FLAGS, UnknownError, broadcast
from graphopt.graph.signatures import Schema, signature_of, versions
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language import values
from graphopt.rewrites.language.interpreter import holds
from graphopt.rewrites.language.syntax import (
    Bindings,
    Constant,
    Either,
    Guarded,
    Literal,
    Name,
    Operator,
    Optional,
    Pattern,
    Variadic,
)

#: The key under which bindings hold the nodes that were matched, the root first.
NODES = "<nodes>"
#: A left side with many alternatives could take exponential time to rule out; it gets this many steps.
MAX_STEPS = 100_000
#: When one of these is left out, the shape of the first input decides what the operator does.
_FROM_SHAPE = {"Transpose": "perm", "Squeeze": "axes"}


class Matcher:
    """Matches patterns at one root. Bindings are never changed, only extended into new ones."""

    def __init__(self, draft: Draft, any_outputs: bool) -> None:
        self.draft, self.root, self.opset, self.steps = draft, draft.root, draft.opset, 0
        #: Whether the root may have any number of outputs.
        self.any_outputs = any_outputs

    def value(self, pattern: Pattern, value: Value | None, user: Node, bound: Bindings) -> Iterator[Bindings]:
        """Match an input of `user`."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            return
        if type(pattern) is Either:
            for option in pattern.options:
                yield from self.value(option, value, user, bound)
        elif value is None:
            if type(pattern) is Optional or (type(pattern) is Literal and pattern.value is None):
                yield bound
        elif type(pattern) is Operator:
            node = value.producer
            if node is not None and node.qualified in pattern.ops:
                yield from self._node(pattern, node, value, bound)
        elif type(pattern) is Name:
            if pattern.name in bound and pattern.name is not None:
                if not values.same_value(bound[pattern.name], value):
                    return
            elif pattern.name is not None:
                bound = {**bound, pattern.name: value}
            yield from self.value(pattern.inner, value, user, bound) if pattern.inner else (bound,)
        elif type(pattern) is Optional:
            yield from self.value(pattern.inner, value, user, bound)
        elif type(pattern) is Guarded:
            for found in self.value(pattern.inner, value, user, bound):
                if self._holds(pattern, found):
                    yield found
        elif value.const is None:
            return
        elif type(pattern) is Constant and not pattern.scalar:
            yield from self.value(pattern.inner, value, user, bound)
        elif type(pattern) is Literal and isinstance(pattern.value, tuple):
            fits = value.const.size == len(pattern.value) <= values.MAX_LIST
            if fits and _is_literal(pattern, values.items(value), value.dtype):
                yield bound
        elif (scalar := _scalar(value, user)) is not None:
            if type(pattern) is Constant:
                yield from self.value(pattern.inner, scalar, user, bound)
            elif type(pattern) is Literal and _is_literal(pattern, values.items(scalar)[0], value.dtype):
                yield bound

    def _holds(self, pattern: Guarded, bound: Bindings) -> bool:
        try:
            return holds(pattern.guard, bound, self.draft)
        except UnknownError:
            return False

    def _node(self, pattern: Operator, node: Node, value: Value, bound: Bindings) -> Iterator[Bindings]:
        schema, op = signature_of(node, self.opset), node.qualified
        if node.pinned or node.malformed or node.graph is not self.root.graph:
            return
        if schema is None and (versions(op) or "." in node.op):  # not in this opset, or a faked domain
            return
        if pattern.output is None and not (self.any_outputs and node is self.root):
            # A piece of a Split that is left out still takes its share of the input.
            omitted = 0 if node.omitted and schema and schema.outputs[-1].option == "*" else len(node.omitted)
            if value is not node.outputs[0] or len(node.outputs) - omitted > 1:
                return
        elif pattern.output is not None and node.outputs[pattern.output : pattern.output + 1] != [value]:
            return
        if pattern.variable and bound.get(pattern.variable, op) != op:
            return
        bound = {**bound, NODES: (*bound.get(NODES, ()), node)}
        if pattern.variable:
            bound[pattern.variable] = op
        inputs: Sequence[Value | None] = node.inputs
        if pattern.keywords or pattern.rest or node.attrs:
            if (named := _attributes(pattern, node, schema, bound)) is None:
                return
            if named:
                inputs = [None if k in named else v for k, v in enumerate(inputs)]
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        yield from self._inputs(pattern.inputs, inputs, 0, node, bound)
        commutes = op in COMMUTATIVE if schema else Trait.COMMUTATIVE in record_of(node).traits
        if commutes and len(inputs) == 2 and inputs[0] is not inputs[1]:
            yield from self._inputs(pattern.inputs, inputs[::-1], 0, node, bound)

    def _inputs(
        self,
        patterns: Sequence[Pattern],
        inputs: Sequence[Value | None],
        start: int,
        node: Node,
        bound: Bindings,
    ) -> Iterator[Bindings]:
        """Match the inputs from `start` on. They are not copied, since a wide node may have many readers."""
        if not patterns:
            if start >= len(inputs):
                yield bound
            return
        first, rest, last = patterns[0], patterns[1:], max(start, len(inputs))
        if type(first) is not Variadic:
            for found in self.value(first, inputs[start] if start < last else None, node, bound):
                yield from self._inputs(rest, inputs, start + 1, node, found)
            return
        for stop in range(start if rest else last, last + 1):
            if self.steps > MAX_STEPS:
                return
            # Look at the next pattern first, so that a wide node costs one pass over its inputs.
            if rest and type(rest[0]) is not Variadic:
                ahead = inputs[stop] if stop < last else None
                if next(self.value(rest[0], ahead, node, bound), None) is None:
                    continue
            if first.name is None:
                yield from self._inputs(rest, inputs, stop, node, bound)
                continue
            whole = inputs is node.inputs and stop - start == len(inputs)
            taken = _operands(node) if whole else tuple(inputs[start:stop])
            self.steps += 1 if whole else 1 + len(taken)
            if first.name not in bound or bound[first.name] == taken:
                yield from self._inputs(rest, inputs, stop, node, {**bound, first.name: taken})


def _operands(node: Node) -> tuple[Value | None, ...]:
    """The node's inputs, as the same object until they change or their shapes are inferred again."""
    if node.memo is None or node.memo[0] is not node.output.shape:
        node.memo = node.output.shape, values.Operands(node.inputs)
    operands: values.Operands = node.memo[1]
    return operands


def _scalar(value: Value, user: Node) -> Value | None:
    """The constant's one number, unless its shape adds to what the other operands broadcast to."""
    assert value.const is not None
    if not value.shape:
        return value
    if (tensor := values.uniform(value.const)) is None:
        return None
    if user.op in BROADCASTING or user.op == "PRelu" or user.domain:
        others = [v.shape for v in user.inputs if v and (v.const is None or not values.uniform(v.const))]
        known = [shape for shape in others if shape is not None]
        if not known or broadcast(*known, value.shape) != broadcast(*known):
            return None
    return constant(tensor)


def _is_literal(pattern: Literal, found: Any, dtype: DType) -> bool:
    wanted = pattern.value
    if isinstance(wanted, tuple):
        return (
            isinstance(found, tuple)
            and len(found) == len(wanted)
            and all(_is_literal(Literal(w), f, dtype) for w, f in zip(wanted, found, strict=True))
        )
    if not isinstance(found, float) or not isinstance(wanted, int | float) or dtype not in FLOATS:
        return bool(found == wanted)
    if not pattern.exact:
        # Exporters write constants to about seven digits, and a half keeps fewer.
        closeness = 2e-6 if dtype is DType.FLOAT32 else 2.0 ** (2 - PRECISION[dtype])
        return math.isclose(found, wanted, rel_tol=closeness)
    if wanted == 0 or not math.isfinite(wanted):
        return repr(found) == repr(float(wanted))
    with np.errstate(over="ignore"):
        return found == float(np.array(wanted, np.float64).astype(dtype.numpy)) and 0 < abs(found) < math.inf


def _attributes(pattern: Operator, node: Node, schema: Schema | None, bound: Bindings) -> list[int] | None:
    """Match keywords into `bound`. Return the places of the inputs that they name, or None for no match."""
    others = {name: given for name, given in node.attrs.items() if name not in pattern.keywords}
    from_shape = _FROM_SHAPE.get(node.qualified)
    if not pattern.rest:
        if not all(schema and is_default(schema, name, given) for name, given in others.items()):
            return None
    elif pattern.rest != "_":
        if schema and from_shape in schema.attrs and from_shape not in pattern.keywords:
            others.setdefault(from_shape, values.Unstated(node.input(0)))
        earlier = bound.setdefault(pattern.rest, others)
        if earlier.keys() != others.keys() or not all(
            _is_same(earlier[name], others[name]) for name in others
        ):
            return None
    named = []
    for name, wanted in pattern.keywords.items():
        found, dtype = node.attrs.get(name), DType.FLOAT32
        index = next(
            (k for k, formal in enumerate(schema.inputs if schema else ()) if formal.name == name), None
        )
        if index is not None and (value := node.input(index)) is not None:
            if value.const is None or value.const.size > values.MAX_LIST:
                return None
            found, dtype = values.items(value), value.dtype
            found = found if value.shape else found[0]
            named.append(index)
        elif found is None:
            found = values.Unstated(node.input(0)) if name == from_shape else default_of(schema, name)
        elif schema and name in FLAGS and found not in (0, 1):
            return None
        if not _attribute(wanted, found, dtype, _axis_rank(node, name, found), bound):
            return None
    return named


def _axis_rank(node: Node, name: str, found: Any) -> int | None:
    """The rank that an axis counts back from, if this attribute is one. A new axis counts in the result."""
    first = node.input(0)
    if name not in ("axis", "axes") or node.domain or first is None or first.shape is None:
        return None
    added = len(found) if isinstance(found, tuple) else 1
    return len(first.shape) + (added if node.op in ("OneHot", "Unsqueeze") else 0)


def _attribute(pattern: Pattern, found: Any, dtype: DType, rank: int | None, bound: Bindings) -> bool:
    def forwards(axis: Any) -> Any:
        if isinstance(axis, tuple):
            return tuple(map(forwards, axis))
        return axis + rank if rank and isinstance(axis, int) and axis < 0 else axis

    if type(pattern) is Literal:
        found = values.stated(found)
        if isinstance(found, Tensor) and found.size == 1:
            found, dtype = values.listed(found)[0], found.dtype
        return _is_literal(Literal(forwards(pattern.value), pattern.exact), forwards(found), dtype)
    if type(pattern) is Either:
        return any(_attribute(option, found, dtype, rank, bound) for option in pattern.options)
    if type(pattern) is not Name or (
        pattern.inner and not _attribute(pattern.inner, found, dtype, rank, bound)
    ):
        return False
    return pattern.name is None or _is_same(forwards(bound.setdefault(pattern.name, found)), forwards(found))


def _is_same(a: Any, b: Any) -> bool:
    """For attributes. 0 and -0 are equal numbers, but give different results."""
    return bool(a == b) and not (type(a) is type(b) is float and math.copysign(1, a) != math.copysign(1, b))
