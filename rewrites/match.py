"""Find the ways in which a left side matches a value."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphopt.formats.dtypes import FLOATS, PRECISION, DType
from graphopt.formats.graph import Node, Value, constant
from graphopt.formats.operators import Schema, signature_of
from graphopt.formats.tensor import Tensor
from graphopt.rewrites.attributes import default_of, is_default
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language import values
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
from graphopt.rewrites.operator_groups import BROADCASTING, COMMUTATIVE
from graphopt.rewrites.shapes import MALFORMED
from graphopt.rewrites.shapes.facts import broadcast

#: The key under which bindings hold the nodes that were matched, the root first.
NODES = "<nodes>"
#: A left side with many alternatives could take exponential time to rule out; it gets this many steps.
MAX_STEPS = 100_000


class Matcher:
    """Matches patterns at one root. Bindings are never changed, only extended into new ones."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self.root, self.opset, self.steps = draft, draft.root, draft.opset, 0

    def value(self, pattern: Pattern, value: Value | None, user: Node, bound: Bindings) -> Iterator[Bindings]:
        """Match an input of `user`."""
        self.steps += 1
        if self.steps > MAX_STEPS:
            return
        if value is None:
            if type(pattern) is Optional or (type(pattern) is Literal and pattern.value is None):
                yield bound
            elif type(pattern) is Either:
                for option in pattern.options:
                    yield from self.value(option, value, user, bound)
        elif type(pattern) is Operator:
            node = value.producer
            if node is not None and node.op in pattern.ops:
                yield from self._node(pattern, node, value, bound)
        elif type(pattern) is Name:
            if pattern.name in bound and pattern.name is not None:
                if not _same(bound[pattern.name], value):
                    return
            elif pattern.name is not None:
                bound = {**bound, pattern.name: value}
            yield from self.value(pattern.inner, value, user, bound) if pattern.inner else (bound,)
        elif type(pattern) is Either:
            for option in pattern.options:
                yield from self.value(option, value, user, bound)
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
            if value.const.size == len(pattern.value) and _is_literal(
                pattern, values.items(value), value.dtype
            ):
                yield bound
        elif (scalar := _scalar(value, user)) is not None:
            if type(pattern) is Constant:
                yield from self.value(pattern.inner, scalar, user, bound)
            elif type(pattern) is Literal and _is_literal(pattern, values.items(scalar)[0], value.dtype):
                yield bound

    def _holds(self, pattern: Guarded, bound: Bindings) -> bool:
        try:
            return bool(pattern.guard(bound, self.draft))
        except MALFORMED:
            return False

    def _node(self, pattern: Operator, node: Node, value: Value, bound: Bindings) -> Iterator[Bindings]:
        schema = signature_of(node, self.opset)
        if schema is None or node.pinned or node.graph is not self.root.graph:
            return
        if pattern.output is None:
            if value is not node.outputs[0] or len(node.outputs) - len(node.omitted) > 1:
                return
        elif node.outputs[pattern.output : pattern.output + 1] != [value]:
            return
        if pattern.variable and bound.get(pattern.variable, node.op) != node.op:
            return
        bound = {**bound, NODES: (*bound.get(NODES, ()), node)}
        if pattern.variable:
            bound[pattern.variable] = node.op
        inputs = node.inputs
        if pattern.keywords or pattern.rest or node.attrs:
            inputs = inputs.copy()
            if not _attributes(pattern, node, schema, inputs, bound):
                return
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        yield from self._inputs(pattern.inputs, inputs, node, bound)
        if node.op in COMMUTATIVE and len(inputs) == 2 and inputs[0] is not inputs[1]:
            yield from self._inputs(pattern.inputs, inputs[::-1], node, bound)

    def _inputs(
        self, patterns: Sequence[Pattern], inputs: Sequence[Value | None], node: Node, bound: Bindings
    ) -> Iterator[Bindings]:
        if not patterns:
            if not inputs:
                yield bound
        elif type(first := patterns[0]) is not Variadic:
            for found in self.value(first, inputs[0] if inputs else None, node, bound):
                yield from self._inputs(patterns[1:], inputs[1:], node, found)
        else:
            for count in range(len(inputs) + 1) if patterns[1:] else (len(inputs),):
                # Look at the next pattern first, so that a wide node costs one pass over its inputs.
                after = patterns[1:2]
                if after and type(after[0]) is not Variadic:
                    ahead = inputs[count] if count < len(inputs) else None
                    if next(self.value(after[0], ahead, node, bound), None) is None:
                        continue
                if self.steps > MAX_STEPS:
                    return
                taken = tuple(inputs[:count])
                if first.name is None:
                    yield from self._inputs(patterns[1:], inputs[count:], node, bound)
                elif bound.get(first.name, taken) == taken:
                    self.steps += 1 + count
                    yield from self._inputs(patterns[1:], inputs[count:], node, {**bound, first.name: taken})


def _same(a: Any, b: Value) -> bool:
    if a is b:
        return True
    return (
        type(a) is Value
        and a.const is not None
        and b.const is not None
        and values.same_tensor(a.const, b.const)
    )


def _scalar(value: Value, user: Node) -> Value | None:
    """The constant's one number, unless its shape adds to what the other operands broadcast to."""
    assert value.const is not None
    if not value.shape:
        return value
    if (tensor := values.uniform(value.const)) is None:
        return None
    if user.op in BROADCASTING:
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


def _attributes(
    pattern: Operator, node: Node, schema: Schema, inputs: list[Value | None], bound: Bindings
) -> bool:
    """Match keywords into `bound`, and blank the inputs that they name."""
    others = {name: given for name, given in node.attrs.items() if name not in pattern.keywords}
    if pattern.rest:
        if pattern.rest != "_" and bound.setdefault(pattern.rest, others) != others:
            return False
    elif not all(is_default(schema, name, given) for name, given in others.items()):
        return False
    for name, wanted in pattern.keywords.items():
        found, dtype = node.attrs.get(name), DType.FLOAT32
        index = next((k for k, formal in enumerate(schema.inputs) if formal.name == name), None)
        if index is not None and (value := node.input(index)) is not None:
            if value.const is None or value.const.size > values.MAX_LIST:
                return False
            found, dtype, inputs[index] = values.items(value), value.dtype, None
            found = found if value.shape else found[0]
        elif found is None:
            found = default_of(schema, name)
        if not _attribute(wanted, found, dtype, _axis_rank(node, name, found), bound):
            return False
    return True


def _axis_rank(node: Node, name: str, found: Any) -> int | None:
    """The rank that an axis counts back from, if this attribute is one."""
    first = node.input(0)
    if name not in ("axis", "axes") or first is None or first.shape is None:
        return None
    return len(first.shape) + (len(found) if node.op == "Unsqueeze" and isinstance(found, tuple) else 0)


def _attribute(pattern: Pattern, found: Any, dtype: DType, rank: int | None, bound: Bindings) -> bool:
    def forwards(axis: Any) -> Any:
        if isinstance(axis, tuple):
            return tuple(map(forwards, axis))
        return axis + rank if rank and isinstance(axis, int) and axis < 0 else axis

    if type(pattern) is Literal:
        if isinstance(found, Tensor) and found.size == 1:
            found, dtype = values.listed(found)[0], found.dtype
        return _is_literal(Literal(forwards(pattern.value), pattern.exact), forwards(found), dtype)
    if type(pattern) is Either:
        return any(_attribute(option, found, dtype, rank, bound) for option in pattern.options)
    if type(pattern) is not Name or (
        pattern.inner and not _attribute(pattern.inner, found, dtype, rank, bound)
    ):
        return False
    return pattern.name is None or bool(forwards(bound.setdefault(pattern.name, found)) == forwards(found))
