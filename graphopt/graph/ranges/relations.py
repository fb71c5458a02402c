"""What plain intervals miss: how one value's elements stand to another's in the same place."""

import math
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS, LARGEST, PRECISION
from graphopt.graph.ir import Node, Value
from graphopt.graph.ranges.interval import TINY
from graphopt.graph.ranges.step import Known, Step
from graphopt.graph.shapes.facts import UnknownError, ints_of, normal_axes, rank_of

#: How many nodes back an order or a bound is looked for.
_DEPTH = 8
_ORDER_DEPTH = 3
#: They give no more than their operand's size, within rounding.
_SHRINKING = frozenset({"Abs", "Asinh", "Atan", "Neg", "Relu", "Sin", "Softsign", "Tanh"})


def source(known: Known, value: Value) -> tuple[Value, Node | None]:
    """The value without what only broadcasts it, and the standard node that gives that."""
    value = known.original(value)
    while (node := value.producer) and node.qualified == "Expand" and (inner := node.input(0)):
        value = known.original(inner)
    return value, node if node and not node.domain and not node.malformed else None


def row_statistic(known: Known, value: Value) -> Step | None:
    """The reduction that gives a value, if each result stands where its own row is."""
    _, node = source(known, value)
    try:
        if node and node.op == "Unsqueeze" and (inner := source(known, node.inputs[0] or value)[1]):
            step, rank = Step(inner, known, known.of), rank_of(node.output)
            added = {axis - rank for axis in normal_axes(ints_of(node.input(1)), rank)}
            is_reduction = inner.op.startswith("Reduce") and not step.attr("keepdims")
            return (
                step
                if is_reduction and rank == len(step.shape()) and added == {*step.reduced_axes()}
                else None
            )
        if node and node.op.startswith("Reduce"):
            step = Step(node, known, known.of)
            return step if step.attr("keepdims") or node.output.shape == () else None
    except UnknownError:
        pass
    return None


def is_same(known: Known, a: Value, b: Value) -> bool:
    return source(known, a)[0] is source(known, b)[0]


def at_least(known: Known, a: Value, b: Value, depth: int = _ORDER_DEPTH) -> bool:
    """Whether no element of `a` is below that of `b`, unless one is NaN."""
    if is_same(known, a, b):
        return True
    return depth > 0 and (
        any(at_least(known, lower, b, depth - 1) for lower in _bounds(known, a, is_upper=False))
        or any(at_least(known, a, upper, depth - 1) for upper in _bounds(known, b, is_upper=True))
    )


def _bounds(known: Known, value: Value, is_upper: bool) -> list[Value]:
    """Operands that the value never exceeds, or never falls below."""
    value, node = source(known, value)
    if node is None or value.dtype not in FLOATS:
        return []
    if (row := row_statistic(known, value)) and row.node.op == ("ReduceMin" if is_upper else "ReduceMax"):
        # It may drop a NaN and other elements with it, and the extreme of no elements is infinite.
        return [] if row[0].may_be_nan or row.count(row.reduced_axes())[0] < 1 else [row.value(0)]
    operands = [operand for operand in node.inputs if operand]
    if node.op == ("Min" if is_upper else "Max") or (node.op in ("Abs", "Relu") and not is_upper):
        return operands
    if node.op == "Add":
        lowers = [known.of(x).highest <= 0 if is_upper else known.of(x).lowest >= 0 for x in operands]
        return [x for x, is_kept in zip(operands, lowers[::-1], strict=True) if is_kept]
    return operands[:1] * (node.op == "Sub" and is_upper and known.of(operands[1]).lowest >= 0)


@dataclass(frozen=True, slots=True)
class Growth:
    """A value's size is at least `factor * abs(x) ** power`, wherever `abs(x)` is at least `start`."""

    factor: float = 1.0
    power: float = 1.0
    start: float = 0.0

    def then(self, value: Value, factor: float = 1.0, power: float = 1.0) -> "Growth":
        """After a step that rounds, and that gives 0 below the type's smallest number."""
        factor *= self.factor**power * (1 - 2.0 ** (2 - PRECISION[value.dtype]))
        power *= self.power
        start = (2 * TINY[value.dtype] / factor) ** (1 / power) if factor > 0 else math.inf
        return Growth(factor, power, max(self.start, start))


def growth(known: Known, value: Value, x: Value, depth: int = _DEPTH) -> Growth | None:
    """How a value grows with `x`, as a norm does with each of its row's elements."""
    if is_same(known, value, x):
        return Growth()
    value, node = source(known, value)
    if node is None or not depth or value.dtype not in FLOATS:
        return None
    if row := row_statistic(known, value):
        return _of_row(row, growth(known, row.value(0), x, depth - 1))
    operands = [operand for operand in node.inputs if operand]
    first, ranges = operands[0] if operands else x, [*map(known.of, operands)]
    inner = None
    if node.op in ("Abs", "Clip", "Div", "Pow", "Sqrt") or (node.op == "Mul" and is_same(known, *operands)):
        inner = growth(known, first, x, depth - 1)
    match node.op:
        case "Abs":
            return inner
        case "Sqrt" if inner:
            return inner.then(value, power=0.5)
        case "Pow" if inner and 0 < (power := ranges[1].number or 0) <= 8:
            return inner.then(value, power=power)
        case "Mul" if inner:
            return inner.then(value, power=2)
        case "Div" if inner and ranges[1].is_finite:
            return inner.then(value, 1 / max(float(ranges[1].size.max()), 1e-30))
        case "Clip" if ranges[0].lowest >= 0:
            top = ranges[-1].lowest if node.input(2) else LARGEST[value.dtype]
            return inner if ranges[0].highest <= top else None
        case "Add" | "Max" | "Mul":
            for k, operand in enumerate(operands):
                is_kept = ranges[k].lowest >= 0 and (node.op == "Max" or ranges[1 - k].lowest >= 0)
                if is_kept and (found := growth(known, operand, x, depth - 1)):
                    return found.then(value, ranges[1 - k].lowest) if node.op == "Mul" else found
    return None


def _of_row(row: Step, term: Growth | None) -> Growth | None:
    op, result = row.node.op, row.node.output
    if term is None:
        return None
    if op in ("ReduceL2", "ReduceSumSquare"):
        squares = term.then(result, power=2)
        return squares.then(result, power=0.5) if op == "ReduceL2" else squares
    if op != "ReduceL1" and (row[0].lowest < 0 or (op == "ReduceMax" and row[0].may_be_nan)):
        return None
    if op == "ReduceMean":
        return term.then(result, 1 / max(row.count(row.reduced_axes())[1], 1))
    return term if op in ("ReduceL1", "ReduceMax", "ReduceSum") else None


def quotient_bound(known: Known, x: Value, divisor: Value, power: float = 1.0) -> float:
    """The largest that `x / divisor ** power` can be, where the divisor is not 0."""
    room = 1.0
    for _ in range(3):
        found = growth(known, divisor, x)
        if found and found.power * power == 1 and found.factor > 0:
            return room * max(found.factor**-power, _below_start(known, found, divisor, power))
        if (node := source(known, x)[1]) is None or node.op not in _SHRINKING or x.dtype not in FLOATS:
            break
        x, room = node.inputs[0] or x, room * (1 + 2.0 ** (4 - PRECISION[x.dtype]))
    return math.inf


def _below_start(known: Known, found: Growth, divisor: Value, power: float) -> float:
    smallest = max(float(known.of(divisor).distance.min()), TINY[divisor.dtype] * 2.0**-23)
    return float(found.start / smallest**power)


def inverse(known: Known, value: Value) -> tuple[Value, float] | None:
    """A divisor and a power, if the value is one over that power of it."""
    value, node = source(known, value)
    if node is None or value.dtype not in FLOATS or (first := node.input(0)) is None:
        return None
    if node.op == "Reciprocal":
        return first, 1.0
    second = node.input(1)
    if node.op == "Div" and second and known.of(first).number == 1:
        return second, 1.0
    power = known.of(second).number if node.op == "Pow" and second else None
    return (first, -power) if power in (-0.5, -1) and power else None
