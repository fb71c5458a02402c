"""The nodes that must keep float32, each with its reason."""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum

from graphopt.graph import dims
from graphopt.graph.dtypes import INTEGERS, LARGEST, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Promotion, Trait
from graphopt.graph.records import (
    EXACT,
    HEAVY,
    MOVING,
    REDUCTIONS,
    having,
)
from graphopt.precision.formulas import formulas
from graphopt.precision.masks import fused_masks, mask_values
from graphopt.precision.operands import (
    among,
    downstream,
    floats_made,
    floats_read,
    is_layer,
    operator,
    stored,
    through,
    upstream,
)
from graphopt.precision.ranges import Ranges


class Reason(Enum):
    """Each completes "N nodes stay in float32 ...". A node is counted under the first that holds."""

    KEPT = "on request"
    UNKNOWN = "as unknown operators, or next to them"
    RIGID = "as random, sequence or control-flow operators"
    NO_TYPE = "for want of the type in this opset"
    QUANTIZED = "in quantized regions"
    MASK = "around attention masks"
    POSITION = "to compute positions, angles or sizes"
    NORM = "in norms"
    ACTIVATION = "in activations"
    OVERFLOW = "against overflow"
    UNDERFLOW = "against underflow"
    SUM = "in long sums"
    DIGITS = "where rounding would be amplified"
    CASTS = "to save casts"


_QUANTIZERS = having(Kind.QUANTIZER)
_COORDINATES = having(Trait.COORDINATES)
_STEPPED = having(Promotion.ROUNDING)
_PERIODIC = having(Trait.PERIODIC)
_SHORT_IF_STATIC = {"ReduceL1", "ReduceSum", "ReduceSumSquare"}
_SUMS = having(Trait.ACCUMULATES)
_SIZED = {"ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile"}
#: An angle is rounded by its own size, while its sine stays below 1.
_LARGE_ANGLE = 32


def hazards(model: Model, ranges: Ranges, activations: bool = False) -> dict[Node, Reason]:
    """For an inferred model. With `activations`, every decomposed one keeps float32."""
    nodes = [*model.graph.walk()]
    values = {v for n in nodes for v in (*floats_read(n), *n.outputs) if v.dtype is DType.FLOAT32}
    masks, own_mask = mask_values(model, ranges), fused_masks(model)

    def touching(unfit: Iterable[Value]) -> Iterator[Node]:
        for value in unfit:
            yield from [value.producer] if value.producer else []
            for user in value.uses:
                if value in floats_read(user) and own_mask.get(user) is not value:
                    yield user

    large = {value for value in values if ranges.too_large(value) and not _is_bound(value)}
    small = {value for value in values if ranges.too_small(value)}
    found = {
        Reason.KEPT: [
            *touching(v for v in values if v.pinned and v.const and not any(n.pinned for n in v.uses))
        ],
        Reason.QUANTIZED: [*touching(_quantized(nodes))],
        Reason.MASK: [node for node in touching(masks) if node.op not in HEAVY or node.output in masks],
        Reason.POSITION: [*_counting(nodes), *_angles(nodes, ranges), *_stepping(nodes)],
        Reason.NORM: [],
        Reason.ACTIVATION: [],
        Reason.OVERFLOW: [*touching(_unmeasured_after(large, ranges)), *_large_scores(nodes, ranges)],
        Reason.UNDERFLOW: [*touching(small | _near_poles(nodes, small, ranges))],
        Reason.SUM: [*touching(downstream(_long_sums(nodes), among(MOVING)))],
    }
    for formula in formulas(model):
        inner = [v for node in formula for v in node.outputs if any(user in formula for user in v.uses)]
        if any(value.producer and value.producer.op in REDUCTIONS for value in inner):
            found[Reason.NORM] += formula
        elif activations:
            found[Reason.ACTIVATION] += formula
        elif large.intersection(inner):
            found[Reason.OVERFLOW] += formula
    return {node: reason for reason in reversed(found) for node in found[reason]}


def _is_bound(value: Value) -> bool:
    """A constant that only clips can become the narrow type's largest number."""
    if value.const is None or value.const.size != 1:
        return False
    clips = "Max" if value.const.array().item() < 0 else "Min"
    return all(
        operator(n) == clips or (operator(n) == "Clip" and n.input(1 + (clips == "Min")) is value)
        for n in value.uses
    )


def _unmeasured_after(large: set[Value], ranges: Ranges) -> set[Value]:
    """What was not measured is taken to stay large, up to a step that may bring it down."""
    keeps = EXACT | REDUCTIONS | {"Add", "Mul", "Sub", "Sum"}
    return downstream(
        large, through(lambda n: operator(n) in keeps and not any(map(ranges.of, floats_made(n))))
    )


def _large_scores(nodes: list[Node], ranges: Ranges) -> Iterator[Node]:
    """A kernel may hold a fused Attention's scores in the narrow type, where no run can see them."""
    for node in nodes:
        if operator(node) == "Attention":
            peaks = [span.peak for value in floats_read(node)[:2] if (span := ranges.of(value))]
            if math.prod(peaks) * ranges.headroom > LARGEST[ranges.half]:
                yield node


def _quantized(nodes: list[Node]) -> list[Value]:
    """A runtime fuses the nodes between quantizers only if no cast stands among them."""
    return [v for n in nodes if operator(n) in _QUANTIZERS for v in (*floats_read(n), *floats_made(n))]


def _counting(nodes: list[Node]) -> Iterator[Node]:
    """Arithmetic on converted integers: float16 counts exactly only to 2048, and bfloat16 to 256."""
    counts: set[Value] = set()
    for node in nodes:
        source = node.input(0)
        if operator(node) in ("Cast", "CastLike") and source and source.dtype in INTEGERS:
            counting = source.dtype.bits > 8
        else:
            variable = [value for value in floats_read(node) if stored(value) is None]
            counting = bool(variable) and counts.issuperset(variable) and not is_layer(node)
        if counting or operator(node) in _COORDINATES:
            yield node
            counts.update(
                node.outputs if node.op not in _PERIODIC and (counting or node.op == "Range") else ()
            )


def _angles(nodes: list[Node], ranges: Ranges) -> Iterator[Node]:
    """Angles that are large, and those that come straight from an input, such as a time step."""
    learned = downstream(v for node in nodes if is_layer(node) for v in floats_made(node))

    def delicate(node: Node) -> bool:
        spans = [span for value in floats_made(node) if (span := ranges.of(value))]
        return not learned.intersection(node.outputs) or any(span.peak > _LARGE_ANGLE for span in spans)

    for node in nodes:
        angle = node.input(0) if operator(node) in _PERIODIC else None
        if angle and (angle.producer is None or delicate(angle.producer)):
            yield node
            yield from _makers([angle], lambda n: delicate(n) and not is_layer(n))


def _stepping(nodes: list[Node]) -> Iterator[Node]:
    """What is rounded to a whole number, back to the last layer: a small error there becomes a whole step.

    If the number sets a size, as a predicted duration does, the layers before it keep float32 too, unless
    they are most of the model.
    """
    steps = [
        node
        for node in nodes
        if operator(node) in _STEPPED or (operator(node) == "Cast" and node.output.dtype in INTEGERS)
    ]
    yield from steps
    coordinates = [
        v for n in nodes if operator(n) in ("GridSample", "Resize", "RoiAlign") for v in n.inputs[1:] if v
    ]
    yield from _makers(
        [*coordinates, *(v for n in steps for v in floats_read(n))], lambda n: n.op not in HEAVY
    )
    sizes: set[Value | None] = set()
    for node in reversed(nodes):
        if operator(node) in _SIZED:
            sizes.update(node.inputs[node.op not in ("ConstantOfShape", "Range") :])
        if sizes.intersection(node.outputs) and operator(node) not in ("Shape", "Size", "NonZero"):
            sizes.update(node.inputs)
    deciding = _makers(
        (v for node in steps if node.output in sizes for v in floats_read(node)), lambda _: True
    )
    if 2 * _weights(deciding) <= _weights(nodes):
        yield from deciding


def _makers(values: Iterable[Value], accepts: Callable[[Node], bool]) -> set[Node]:
    return {v.producer for v in upstream(values, through(accepts)) if v.producer and accepts(v.producer)}


def _weights(nodes: Iterable[Node]) -> int:
    return sum(tensor.nbytes for tensor in {v.const for node in nodes for v in floats_read(node) if v.const})


def _near_poles(nodes: list[Node], small: set[Value], ranges: Ranges) -> set[Value]:
    """Operands of divisions and logarithms in which one element may vanish, or which an epsilon guards."""
    if ranges.half is not DType.FLOAT16:
        return set()
    keeps = among(EXACT | {"Sqrt"})
    operands = upstream(filter(None, map(pole_operand, nodes)), keeps)
    epsilons = {value for value in small if stored(value)}
    guarded = [v for v in operands if v.producer and epsilons.intersection(v.producer.inputs)]
    vanishing = [v for v in map(pole_operand, nodes) if v and stored(v) is None and ranges.may_vanish(v)]
    before = upstream(vanishing, keeps)
    after = downstream(guarded, keeps) & operands
    return after | {v for v in before if stored(v) is None and operator(v.producer) not in HEAVY}


def pole_operand(node: Node) -> Value | None:
    """The operand at whose zeros a node's result is infinite."""
    if operator(node) == "Pow":
        exponent = stored(node.input(1))
        value = node.input(0) if exponent and (exponent.array() < 0).any() else None
    else:
        value = node.input(node.op == "Div") if operator(node) in ("Div", "Log", "Reciprocal") else None
    return value if value and value.dtype is DType.FLOAT32 else None


def _long_sums(nodes: list[Node]) -> Iterator[Value]:
    """A running sum loses its terms, and one over a dynamic axis grows past what was measured."""
    for node in nodes:
        if operator(node) in _SUMS and (x := node.input(0)) and floats_made(node):
            shapes = x.shape, node.output.shape
            terms, sums = (None if s is None else sum(isinstance(d, dims.Sym) for d in s) for s in shapes)
            if node.op not in _SHORT_IF_STATIC or terms is None or terms != sums:
                yield node.output
