"""What each input is for, told from the operators that its values reach. Names only break ties."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Use
from graphopt.graph.records import (
    record_of,
)

_ORDERINGS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_HINTS = {"mask": r"mask", "length": r"len(gth)?s?($|_)|_lens?\b"}


@dataclass(slots=True)
class Role:
    #: The sizes of the tables that the input indexes, each less any offset that is added first.
    tables: list[Dim] = field(default_factory=list)
    #: The constants that it is compared with.
    compared: list[float] = field(default_factory=list)
    #: The shapes of the tensors that it reshapes.
    reshapes: list[tuple[Dim, ...]] = field(default_factory=list)
    #: The dimensions that it counts the used part of.
    spans: list[Dim] = field(default_factory=list)
    #: Any of "index", "mask", "length", "size", "positive", and "steers" for floats that decide a size.
    uses: set[str] = field(default_factory=set)


def role_of(value: Value, model: Model) -> Role:
    """The role of an input of an inferred model."""
    role, seen, pending = Role(), {value}, [(value, 0)]
    while pending:
        current, offset = pending.pop()
        for node in current.uses:
            for index in (k for k, operand in enumerate(node.inputs) if operand is current):
                _note(role, node, index, offset)
                for after, shift in _onward(node, index, model):
                    if after not in seen:
                        seen.add(after)
                        pending.append((after, offset + shift))
    if value.dtype in FLOATS and _steers(value):
        role.uses.add("steers")
    if "index" in role.uses or len(value.shape or ()) < 2:
        role.uses.discard("mask")
    if not role.uses & {"index", "size"}:
        role.uses.update(use for use, hint in _HINTS.items() if re.search(hint, value.name.lower()))
    elif "mask" in value.name.lower() and not any(isinstance(size, int) for size in role.tables):
        role.uses = {"mask"}  # its sum is an index or a size
    return role


def _steers(value: Value) -> bool:
    seen, pending = {value}, [value]
    while pending:
        current = pending.pop()
        for node in current.uses:
            places = [k for k, operand in enumerate(node.inputs) if operand is current]
            if any(record_of(node).use(k) is Use.SIZE for k in places):
                return True
            if node.op not in ("Shape", "Size") and not (node.op == "CastLike" and places == [1]):
                pending += set(node.outputs) - seen
                seen.update(node.outputs)
    return False


def _onward(node: Node, index: int, model: Model) -> Iterator[tuple[Value, int]]:
    """The values that carry an operand's elements further, each with what was added to them."""
    if function := model.function_of(node):
        yield from ((inner, 0) for inner in function.body.inputs[index : index + 1])
    elif node.op == "Loop" and index >= 2 and node.subgraphs():
        yield from ((inner, 0) for inner in node.subgraphs()[0].inputs[index : index + 1])
    elif record_of(node).use(index) is Use.CARRIED:
        yield from ((result, 0) for result in node.outputs)
    elif node.op == "Add" and (node.output.dtype in INTEGERS or _scalar(node.input(1 - index))):
        yield node.output, max(0, int(_scalar(node.input(1 - index)) or 0))


def _note(role: Role, node: Node, index: int, offset: int) -> None:
    operand, other = (node.op, index), node.input(1 - index) if index < 2 else None
    value = node.inputs[index]
    assert value is not None
    use, table = record_of(node).use(index), record_of(node).indices.get(index)
    if table is not None:
        role.uses.add("index")
        role.tables += [size - offset for size in _rows(node, node.input(table))]
    elif operand == ("OneHot", 0):
        role.uses.add("index")
        role.tables.append(int(_scalar(other) or 2))
    elif operand == ("Reshape", 1):
        role.uses.add("size")
        role.reshapes += [other.shape] if other and other.shape is not None else []
    elif use is Use.SIZE:
        role.uses.add("size")
    elif use is Use.START:
        role.uses.add("index")
        role.tables.append(1)
    elif use is Use.LENGTH:
        role.uses.add("length")
    elif use is Use.POSITIVE or (operand == ("Pow", 0) and _may_be_fraction(other)):
        role.uses.add("positive")
    elif node.op in _ORDERINGS and (counter := _counter(other)):
        role.uses.add("length")
        role.spans += counter.shape or ()
    elif node.op in (*_ORDERINGS, "Equal") and (number := _scalar(other)) is not None:
        role.compared.append(number)
    if _is_mask_use(node, index, value, other):
        role.uses.add("mask")


def _may_be_fraction(value: Value | None) -> bool:
    number = _scalar(value)
    return value is not None and value.dtype in FLOATS and (number is None or number % 1 != 0)


def _is_mask_use(node: Node, index: int, value: Value, other: Value | None) -> bool:
    if node.op == "Cast":
        return node.attrs.get("to") == DType.BOOL and value.dtype in INTEGERS
    if node.op == "Sub" and index == 1 and _scalar(other) == 1:
        # (1 - mask) times a very negative number
        factors = (_scalar(v) for user in node.output.uses if user.op == "Mul" for v in user.inputs)
        return any(factor is not None and factor <= -1e4 for factor in factors)
    return False


def _rows(node: Node, table: Value | None) -> list[Dim]:
    if table is None or not table.shape:
        return []
    if node.op.endswith("ND"):
        indices = node.inputs[1]
        depth = indices.shape[-1] if indices and indices.shape else 1
        return [*table.shape[node.attrs.get("batch_dims", 0) :][: depth if isinstance(depth, int) else 1]]
    axis = node.attrs.get("axis", node.attrs.get("gather_axis", 0))
    return [table.shape[axis % len(table.shape)]] if isinstance(axis, int) else []


def _counter(value: Value | None) -> Value | None:
    """The result of the Range that a value is a view of."""
    while value is not None and value.producer is not None:
        if value.producer.op == "Range":
            return value
        value = value.producer.input(0) if record_of(value.producer).use(0) is Use.CARRIED else None
    return None


def _scalar(value: Value | None) -> float | None:
    while value and value.producer and value.producer.op in ("Cast", "CastLike", "Identity"):
        value = value.producer.input(0)
    if value is None or value.const is None or value.const.size != 1:
        return None
    if value.dtype not in (FLOATS - {DType.BFLOAT16}) | INTEGERS:
        return None
    number = float(value.const.array().item())
    return number if abs(number) < float("inf") else None
