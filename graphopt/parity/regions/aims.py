"""Work out what a region's operands, and the model's inputs and sizes, must hold to reach all of it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphopt.graph.dims import Dim, Shape, Sym, is_datum
from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, PRECISION, Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait, Use
from graphopt.graph.records import record_of
from graphopt.graph.shapes.evaluation import symbols
from graphopt.parity.inputs.roles import role_of
from graphopt.parity.operands import attributes, operands
from graphopt.parity.regions.edits import Edit, edits
from graphopt.parity.regions.kinds import accumulates, decides, is_heavy, with_nested
from graphopt.parity.regions.structure import Region, Structure
from graphopt.parity.regions.variants import Aim

#: The most numbers kept for one value, and the most values that a threshold is followed back through.
_MARKS, _STEPS = 24, 64
#: From a result and a constant, the operand: if the constant comes second, and if it comes first.
_BINARY: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {
    np.add: (np.subtract, np.subtract),
    np.subtract: (np.add, lambda y, c: c - y),
    np.multiply: (np.divide, np.divide),
    np.divide: (np.multiply, lambda y, c: c / y),
    np.power: (lambda y, c: y ** (1 / c), lambda y, c: np.log(y) / np.log(c)),
}
#: The size of their result depends on their operands' elements.
_COUNTING = {"compress", "masked_select", "nonmaxsuppression", "nonzero", "unique"}
_UNARY: dict[str, Callable[..., Any]] = {
    "abs": lambda y: np.concatenate([y, -y]),
    "exp": np.log,
    "log": np.exp,
    "neg": np.negative,
    "reciprocal": np.reciprocal,
    "sigmoid": lambda y: np.log(y / (1 - y)),
    "sqrt": np.square,
    "tanh": np.arctanh,
}


@dataclass(eq=False)
class Aims:
    """Collects thresholds, each followed back towards the inputs."""

    structure: Structure
    marks: dict[Value, dict[float, None]] = field(default_factory=dict)
    #: Each dynamic size with a number that it is compared with or cut at, and whether both models have that.
    sizes: dict[tuple[Dim, float], bool] = field(default_factory=dict)
    vectors: list[Array] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    #: The values that index a table which only one model has.
    lookups: set[Value] = field(default_factory=set)

    def add(self, region: Region) -> "Aims":
        unshared = region.unshared()
        sides = with_nested(region.ours), with_nested(region.theirs)
        shared = set.intersection(*({n for node in side for n in _thresholds(node)} for side in sides))
        for node in (*region.nodes, *region.context):
            given, record = [value for value in operands(node) if value], record_of(node)
            varying = [value for value in given if value.const is None]
            if decides(node):
                for number in _thresholds(node):
                    if _is_mask_level(number, node):
                        continue
                    self.follow(varying, [number], number in shared or node in region.context)
            elif record.kind is Kind.SELECTION and given:
                self._selection(node, given, shared, _is_computed_from(given[0], unshared, region))
        for edit in edits(region, self.structure):
            self.vectors += _vectors(edit)
            self.words += [word for word in edit.changed() if isinstance(word, str)]
            numbers = [number for number in edit.changed() if isinstance(number, int | float)]
            self.follow(
                [v for v in operands(edit.node) if v and v.const is None], numbers * decides(edit.node), False
            )
        self._conditions([v.producer for v in region.operands if v.dtype is DType.BOOL and v.producer], True)
        return self

    def add_after(self, nodes: list[Node]) -> None:
        """Aim at what decides, after a region, whether its result goes on."""
        nodes = with_nested(nodes)
        self._conditions(nodes, False)
        for node in nodes:
            if record_of(node).kind is Kind.SELECTION and (given := [v for v in operands(node) if v]):
                self._selection(node, given, set(), is_own_table=not record_of(node).indices)
                self._selection(node, given, set(), is_own_table=False)

    def _conditions(self, nodes: list[Node], is_shared: bool) -> None:
        """Follow the thresholds of these nodes, and of those that compute their conditions."""
        pending, most = [*nodes], len(nodes) + _STEPS
        for node in pending:
            given = [value for value in operands(node) if value and value.const is None]
            if decides(node):
                self.follow(given, _thresholds(node), is_shared)
            before = (value.producer for value in given if value.dtype is DType.BOOL and value.producer)
            pending += [each for each in before if len(pending) < most and each not in pending]

    def _selection(self, node: Node, given: list[Value], shared: set[float], is_own_table: bool) -> None:
        data, record = given[0], record_of(node)
        rest = [value for value in given[1:] if value.const is None and value.dtype in INTEGERS]
        if is_own_table and record.indices:
            self.lookups.update(self._upstream(rest))
            self.follow(
                [v for v in rest if not v.producer], [n - 2 for n in (data.shape or ())[:1] if type(n) is int]
            )
        elif is_own_table:  # a table that is cut to a length
            self.follow(rest, [size for size in data.shape or () if isinstance(size, int)], False)
        elif node.op.lower().startswith("slice") and data.shape != node.output.shape:
            cut = (
                m
                for m, n in zip(data.shape or (), node.output.shape or data.shape or (), strict=False)
                if m != n
            )
            for size in [size for size in cut if isinstance(size, Sym)]:
                self.sizes |= {(size, abs(number)): number in shared for number in _thresholds(node)}

    def follow(self, values: Iterable[Value], numbers: Iterable[float], is_shared: bool = True) -> None:
        """Mark these values with the numbers, and the values before them with what gives those numbers."""
        partners = self.structure.pairing.partners
        pending, seen = [(value, np.array([*numbers], np.float64)) for value in values], set[Value]()
        for value, wanted in pending:
            value, wanted = partners.get(value, value), wanted[abs(wanted) < 2.0**62][:_MARKS]
            if value in seen or len(seen) == _STEPS or not len(wanted):
                continue
            seen.add(value)
            marks = self.marks.setdefault(self.structure.pairing.first.get(value, value), {})
            marks.update(dict.fromkeys(wanted.tolist()[: max(_MARKS - len(marks), 0)]))
            node = value.producer
            counts = node is not None and Trait.COUNTS in record_of(node).traits
            for size in (value.shape if counts else value.elements) or ():
                for number in wanted.tolist() if isinstance(size, Sym) else ():
                    self.sizes[size, abs(number)] = self.sizes.get((size, abs(number)), True) and is_shared
            if node and value.elements and not any(map(is_datum, value.elements)):
                continue  # these sizes say nothing of the others in the shape that they were taken from
            if node and accumulates(node) and (source := node.input(0)):
                lengths = [size for size in source.shape or () if isinstance(size, Sym)]
                self.sizes |= {
                    (size, 2 * abs(number)): True for size in lengths for number in wanted.tolist()[:2]
                }
                pending.append((source, np.array([1.0])))
            elif node is None and (outer := _loop_operand(value)):
                pending.append((outer, wanted + 2 * (value.dtype is DType.INT64)))
            elif node and not is_heavy(node) and Trait.READS_SHAPE not in record_of(node).traits:
                pending += _before(node, wanted)

    def _upstream(self, values: list[Value]) -> Iterator[Value]:
        pending = [*values]
        for value in pending:
            yield (value := self.structure.pairing.partners.get(value, value))
            if value.producer and len(pending) < _STEPS:
                pending += [v for v in value.producer.inputs if v and v.dtype in INTEGERS and not v.const]

    def of(self, value: Value, readers: Iterable[Value] = ()) -> Aim | None:
        """The aim for a value of the first model, or None if it must stay. `readers` stand for it."""
        marks = tuple(self.marks.get(value, ()))
        if value.dtype is DType.STRING:
            return Aim(words=tuple(self.words)) if self.words else None
        if value.dtype in FLOATS or value.dtype is DType.BOOL:
            is_free = value not in self.structure.fixed or value.dtype is DType.BOOL
            return Aim(marks, vectors=tuple(self.vectors)) if is_free else None
        roles = [role_of(v, self.structure.a) for v in dict.fromkeys((value, *readers))]
        uses = set().union(*(role.uses for role in roles))
        if uses & {"size", "length", "mask"} or (value in self.structure.fixed and value not in self.lookups):
            return None
        tables = [size for role in roles for size in role.tables]
        if "index" not in uses:
            return Aim(marks, positive="positive" in uses)
        own = [size for size in roles[0].tables if isinstance(size, int)]
        rows = min(own, default=0) if all(isinstance(size, int) for size in tables) else 0
        return Aim((*marks, -1), max(rows, 0), every_row=value in self.lookups)


def _loop_operand(value: Value) -> Value | None:
    """For an input of a Loop's body: the trip count, or the state's first value."""
    for graph in {reader.graph for reader in value.uses}:
        while graph.parent and value not in graph.inputs:
            graph = graph.parent.graph
        if graph.parent and graph.parent.op == "Loop":
            return graph.parent.input(graph.inputs.index(value))
    return None


def whole_numbers(region: Region) -> set[int]:
    """The integer constants and attributes of a region, any of which may be a size at which it changes."""
    found = (number for node in region.nodes for number in _thresholds(node) if node.op != "Cast")
    return {abs(int(number)) for number in found if number % 1 == 0}


def sizing(region: Region) -> set[Value]:
    """The values whose elements set a size in the region. Made-up numbers there could exhaust the memory."""
    nodes = [*region.context, *region.nodes]
    found = {
        value
        for node in nodes
        for index, value in enumerate(operands(node))
        if value
        and (record_of(node).use(index) in (Use.SIZE, Use.SHAPE) or Trait.COUNTS in record_of(node).traits)
    }
    # A mask that picks elements must go on picking as many as another operand has.
    counted = [node for node in nodes if node.op.partition(".")[0].lower() in _COUNTING]
    if len(region.operands) > 1 and any(v.shape is None or _from_data(v.shape) for v in region.operands):
        found.update(value for node in counted for value in node.reads())
    for node in reversed(nodes):
        found |= {region.sources[value] for value in found if value in region.sources}
        if Trait.READS_SHAPE not in record_of(node).traits and not found.isdisjoint(node.outputs):
            found.update(node.reads())
    return found | {region.sources[value] for value in found if value in region.sources}


def _from_data(shape: Shape) -> bool:
    return any(atom.op != "named" for size in shape for atom in symbols(size))


def _vectors(edit: Edit) -> list[Array]:
    """For a changed element of a matrix: operands that read it alone, and ones that make its result win."""
    if edit.ours.ndim != 2 or edit.ours.shape != edit.theirs.shape or edit.ours.dtype.kind == "O":
        return []
    gap = np.nan_to_num(abs(edit.ours.astype(np.float32) - edit.theirs.astype(np.float32)))
    row, column = np.unravel_index(gap.argmax(), gap.shape)
    lines = [x[index].astype(np.float32) for x in (edit.ours, edit.theirs) for index in (row, (..., column))]
    alone = [np.eye(1, size, int(k))[0] for size, k in zip(gap.shape, (row, column), strict=True)]
    lines += [
        _winner(x.astype(np.float32), int(column)) for x in (edit.ours, edit.theirs) if x.size < 1 << 22
    ]
    return [*lines, *(vector * sign for vector in alone for sign in (100, -100))]


def _winner(weights: Array, column: int) -> Array:
    """A row whose product with this column is the largest, found as a perceptron would."""
    row = weights[:, column].copy()
    for _ in range(_STEPS):
        if (best := int(np.nan_to_num(row @ weights).argmax())) == column:
            break
        row += (weights[:, column] - weights[:, best]) / 4
    return np.asarray(row)


def _is_computed_from(value: Value, constants: set[Value], region: Region) -> bool:
    """Whether it is one of the constants, or is decoded from one in the region."""
    while value.producer and value not in region.sources and (source := value.producer.input(0)):
        if not constants.isdisjoint(value.producer.inputs[1:]) and source.const is not None:
            return True
        value = source
    return value in constants


def _numbers(value: Value | None) -> list[float]:
    if value is None or value.const is None or value.dtype not in FLOATS | INTEGERS:
        return []
    if value.const.size > 1 << 16:
        return []
    found = np.unique(value.const.array().astype(np.float64))
    return [number for number in found[:: len(found) // 8 + 1].tolist() if math.isfinite(number)]


def _is_mask_level(number: float, node: Node) -> bool:
    """Whether it is float16's lowest value or near it, which a mask holds and no size is compared with."""
    is_half = any(value and value.dtype is DType.FLOAT16 for value in operands(node))
    return is_half and node.op in ("Equal", "Where") and -65504 <= number <= -65472


def _thresholds(node: Node) -> list[float]:
    found = [number for value in operands(node) for number in _numbers(value)]
    if Trait.CONVERTS in record_of(node).traits:  # where a narrower integer wraps
        bits = node.output.dtype.bits if node.output.dtype in INTEGERS else 64
        is_whole = (source := node.input(0)) is not None and source.dtype in INTEGERS
        if is_whole and node.output.dtype in HALVES:  # where it starts to skip whole numbers
            return [*found, 2.0 ** PRECISION[node.output.dtype] + 1]
        return found + [2.0 ** (bits - 1), 2.0**bits] * (bits < 64)
    given = [
        a for each in attributes(node).values() for a in (each if isinstance(each, tuple | list) else [each])
    ]
    numbers = {a for a in given if isinstance(a, float) or (node.domain and type(a) is int)}
    return found + sorted((float(n) for n in numbers if math.isfinite(n)), key=abs, reverse=True)[:_MARKS]


def _before(node: Node, wanted: Array) -> list[tuple[Value, Array]]:
    """The operands, each with the numbers that give the wanted results. Where that is not known, the same."""
    given, record = operands(node), record_of(node)
    if record.indices:
        return []
    found = []
    with np.errstate(all="ignore"):
        for index, value in enumerate(given):
            if value is None or value.const is not None or value.dtype is DType.BOOL:
                continue
            numbers = wanted
            if record.function in _BINARY and len(given) == 2 and (others := _numbers(given[1 - index])):
                numbers = _BINARY[record.function][index](wanted[:, None], np.array(others)).ravel()
            elif inverse := _UNARY.get(node.op.partition(".")[0].lower()):
                numbers = inverse(wanted)
            found.append((value, numbers))
    return found
