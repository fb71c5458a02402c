"""What each input is for, told from the operators that its values reach. Names only break ties."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Trait, Use
from graphopt.graph.records import record_of
from graphopt.parity.operands import attributes, operand, operands

_ORDERINGS = (np.greater, np.greater_equal, np.less, np.less_equal)
_HINTS = {"mask": r"mask", "length": r"len(gth)?s?($|_)|_lens?\b"}
#: `masked_audio` is no mask.
_FLOAT_HINTS = _HINTS | {"mask": r"masks?(?![a-z])"}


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
    #: Any of "index", "mask", "length", "size", "positive", and "sizing" for floats that decide a size.
    uses: set[str] = field(default_factory=set)


def role_of(value: Value, model: Model) -> Role:
    """The role of an input of an inferred model."""
    role, seen, pending = Role(), {value}, [(value, 0)]
    while pending:
        current, offset = pending.pop()
        for node in current.uses:
            for index in _positions(node, current):
                _note(role, node, index, current, offset)
                for after, shift in _onward(node, index, model):
                    if after not in seen:
                        seen.add(after)
                        pending.append((after, offset + shift))
    if value.dtype in FLOATS and _decides_a_size(value):
        role.uses.add("sizing")
    if "index" in role.uses or len(value.shape or ()) < 2:
        role.uses.discard("mask")
    if not role.uses & {"index", "size"}:
        hints = _FLOAT_HINTS if value.dtype in FLOATS else _HINTS
        role.uses.update(use for use, hint in hints.items() if re.search(hint, value.name.lower()))
    elif "mask" in value.name.lower() and not any(isinstance(size, int) for size in role.tables):
        role.uses = {"mask"}  # a mask's sum counts the tokens, and so reaches indices and sizes
    return role


def _positions(node: Node, value: Value) -> list[int]:
    return [k for k, given in enumerate(operands(node)) if given is value]


def _decides_a_size(value: Value) -> bool:
    seen, pending = {value}, [value]
    while pending:
        current = pending.pop()
        for node in current.uses:
            record, places = record_of(node), _positions(node, current)
            if any(record.use(k) is Use.SIZE for k in places):
                return True
            if Trait.READS_SHAPE not in record.traits and (
                Trait.CONVERTS not in record.traits or 0 in places
            ):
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
    elif record_of(node).function is np.add:
        added = _scalar(operand(node, 1 - index))
        yield from ((v, max(0, int(added or 0))) for v in node.outputs if added or v.dtype in INTEGERS)


def _note(role: Role, node: Node, index: int, value: Value, offset: int) -> None:
    record, other = record_of(node), operand(node, 1 - index)
    use, table = record.use(index), record.indices.get(index)
    if table is not None:
        role.uses.add("index")
        role.tables += [size - offset for size in _rows(node, operand(node, table))]
    elif use is Use.CLASS:
        role.uses.add("index")
        role.tables.append(int(_scalar(other) or 2))
    elif use is Use.SHAPE:
        role.uses.add("size")
        role.reshapes += [other.shape] if other and other.shape is not None else []
    elif use is Use.SIZE:
        role.uses.add("size")
    elif use is Use.START:
        role.uses.add("index")
        role.tables.append(1)
    elif use is Use.LENGTH:
        role.uses.add("length")
    elif use is Use.POSITIVE or (record.function is np.power and index == 0 and _may_be_fraction(other)):
        role.uses.add("positive")
    elif record.function in _ORDERINGS and (counter := _counter(other)):
        role.uses.add("length")
        role.spans += counter.shape or ()
    elif record.function in (*_ORDERINGS, np.equal) and (number := _scalar(other)) is not None:
        role.compared.append(number)
    if _is_mask_use(node, index, value, other):
        role.uses.add("mask")


def _may_be_fraction(value: Value | None) -> bool:
    number = _scalar(value)
    return value is not None and value.dtype in FLOATS and (number is None or number % 1 != 0)


def _is_mask_use(node: Node, index: int, value: Value, other: Value | None) -> bool:
    if Trait.CONVERTS in record_of(node).traits:
        return index == 0 and value.dtype in INTEGERS and any(v.dtype is DType.BOOL for v in node.outputs)
    if record_of(node).function is np.subtract and index == 1 and _scalar(other) == 1:
        # (1 - mask) times a very negative number
        products = (n for v in node.outputs for n in v.uses if record_of(n).function is np.multiply)
        factors = (_scalar(v) for product in products for v in operands(product))
        return any(factor is not None and factor <= -1e4 for factor in factors)
    return False


def _rows(node: Node, table: Value | None) -> list[Dim]:
    if table is None or not table.shape:
        return []
    if node.op.endswith("ND"):
        indices = node.inputs[1]
        depth = indices.shape[-1] if indices and indices.shape else 1
        return [*table.shape[node.attrs.get("batch_dims", 0) :][: depth if isinstance(depth, int) else 1]]
    given = attributes(node)
    axis = next((given[name] for name in ("axis", "gather_axis", "dim") if name in given), 0)
    return [table.shape[axis % len(table.shape)]] if isinstance(axis, int) else []


def _counter(value: Value | None) -> Value | None:
    """The result of the Range that a value is a view of."""
    while value is not None and value.producer is not None:
        if Trait.COUNTS in record_of(value.producer).traits:
            return value
        value = operand(value.producer, 0) if record_of(value.producer).use(0) is Use.CARRIED else None
    return None


def _scalar(value: Value | None) -> float | None:
    while value and (node := value.producer):
        if Trait.CONVERTS not in record_of(node).traits and record_of(node).function is not np.positive:
            break
        value = operand(node, 0)
    if value is None or value.const is None or value.const.size != 1:
        return None
    if value.dtype not in (FLOATS - {DType.BFLOAT16}) | INTEGERS:
        return None
    number = float(value.const.array().item())
    return number if abs(number) < float("inf") else None
