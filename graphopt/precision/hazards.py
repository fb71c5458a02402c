"""The nodes that must keep float32, each with its reason."""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum

from graphopt.graph import dims
from graphopt.graph.dtypes import INTEGERS, LARGEST, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Promotion, Trait
from graphopt.graph.records import EXACT, HEAVY, MOVING, REDUCTIONS, having
from graphopt.precision.formulas import formulas
from graphopt.precision.masks import fused_masks, mask_values
from graphopt.precision.operands import (
    READS_SHAPE,
    among,
    constant_of,
    downstream,
    float_inputs,
    float_outputs,
    is_layer,
    standard_op,
    through,
    upstream,
)
from graphopt.precision.ranges import Ranges


class Reason(Enum):
    """Each completes "N nodes stay in float32 ...". A node is counted under the first that holds."""

    KEPT = "on request"
    UNKNOWN = "as unknown operators, or next to them"
    FIXED_TYPE = "as random, sequence or control-flow operators"
    NO_TYPE = "for want of the type in this opset"
    QUANTIZED = "in quantized regions"
    MASK = "around attention masks"
    POSITION = "to compute positions, angles or sizes"
    NORM = "in norms"
    ACTIVATION = "in activations"
    OVERFLOW = "against overflow"
    UNDERFLOW = "against underflow"
    SUM = "in long sums"
    SENSITIVE = "where rounding would be amplified"
    CASTS = "to save casts"


_QUANTIZERS = having(Kind.QUANTIZER)
_COORDINATES = having(Trait.COORDINATES)
_ROUNDING = having(Promotion.ROUNDING)
_PERIODIC = having(Trait.PERIODIC)
_SUMS = having(Trait.ACCUMULATES)
#: Over static axes these have as many terms as were measured. A product can overflow with any number.
_SHORT_IF_STATIC = (_SUMS & REDUCTIONS) - {"ReduceProd"}
#: The operands after their data, or all of them if there is no data, decide the shape of the result.
_SIZED = {"ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Resize", "Slice", "Tile"}
#: An angle's rounding error grows with the angle, and goes whole into a sine that is at most 1.
_LARGE_ANGLE = 32


def hazards(model: Model, ranges: Ranges, activations: bool = False) -> dict[Node, Reason]:
    """The nodes of an inferred model that must keep float32. With `activations`, every formula does."""
    nodes = [*model.graph.walk()]
    values = {v for n in nodes for v in (*float_inputs(n), *n.outputs) if v.dtype is DType.FLOAT32}
    masks, own_mask = mask_values(model, ranges), fused_masks(model)

    def touching(wide: Iterable[Value]) -> Iterator[Node]:
        """The nodes that make or read these values. A fused Attention gets a clamped copy of its mask."""
        for value in wide:
            yield from [value.producer] if value.producer else []
            for user in value.uses:
                if value in float_inputs(user) and own_mask.get(user) is not value:
                    yield user

    large = {value for value in values if ranges.too_large(value) and not _is_bound(value)}
    small = {value for value in values if ranges.too_small(value)}
    pinned = [value for value in values if value.pinned and value.const]
    found = {
        Reason.KEPT: [*touching(value for value in pinned if not any(n.pinned for n in value.uses))],
        Reason.QUANTIZED: [*touching(_quantized(nodes))],
        Reason.MASK: [node for node in touching(masks) if node.op not in HEAVY or node.output in masks],
        Reason.POSITION: [
            *_position_arithmetic(nodes),
            *_angles(nodes, ranges),
            *_rounded_to_integers(nodes),
        ],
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
    """Whether a constant only serves as a clipping bound, and so may become the type's largest number."""
    if value.const is None or value.const.size != 1:
        return False
    clips = "Max" if value.const.array().item() < 0 else "Min"
    return all(
        standard_op(n) == clips or (standard_op(n) == "Clip" and n.input(1 + (clips == "Min")) is value)
        for n in value.uses
    )


def _unmeasured_after(large: set[Value], ranges: Ranges) -> set[Value]:
    """The large values, and the unmeasured ones that follow from them by nodes that shrink nothing."""
    keeps = EXACT | REDUCTIONS | {"Add", "Mul", "Sub", "Sum"}
    edges = through(lambda node: standard_op(node) in keeps and not any(map(ranges.of, float_outputs(node))))
    return downstream(large, edges)


def _large_scores(nodes: list[Node], ranges: Ranges) -> Iterator[Node]:
    """A kernel may hold a fused Attention's scores in the narrow type, where no run can see them."""
    for node in nodes:
        if standard_op(node) == "Attention":
            maxima = [stats.absmax for value in float_inputs(node)[:2] if (stats := ranges.of(value))]
            if math.prod(maxima) * ranges.headroom > LARGEST[ranges.half]:
                yield node


def _quantized(nodes: list[Node]) -> list[Value]:
    """A runtime fuses the nodes between quantizers only if no cast stands among them."""
    return [v for n in nodes if standard_op(n) in _QUANTIZERS for v in (*float_inputs(n), *float_outputs(n))]


def _position_arithmetic(nodes: list[Node]) -> Iterator[Node]:
    """Arithmetic on converted integers: float16 counts exactly only to 2048, and bfloat16 to 256."""
    counts: set[Value] = set()
    for node in nodes:
        source = node.input(0)
        if standard_op(node) in ("Cast", "CastLike") and source and source.dtype in INTEGERS:
            counting = source.dtype.bits > 8
        else:
            variable = [value for value in float_inputs(node) if constant_of(value) is None]
            counting = bool(variable) and counts.issuperset(variable) and not is_layer(node)
        if counting or standard_op(node) in _COORDINATES:
            yield node
            if node.op not in _PERIODIC and (counting or node.op == "Range"):
                counts.update(node.outputs)


def _angles(nodes: list[Node], ranges: Ranges) -> Iterator[Node]:
    """The nodes that compute a large angle, or one that no layer has scaled, such as a time step."""
    after_layers = downstream(v for node in nodes if is_layer(node) for v in float_outputs(node))

    def may_be_large(node: Node) -> bool:
        is_large = any(ranges.absmax(value) > _LARGE_ANGLE for value in float_outputs(node))
        return is_large or not after_layers.intersection(node.outputs)

    for node in nodes:
        angle = node.input(0) if standard_op(node) in _PERIODIC else None
        if angle and (angle.producer is None or may_be_large(angle.producer)):
            yield node
            yield from _producers([angle], lambda n: may_be_large(n) and not is_layer(n))


def _rounded_to_integers(nodes: list[Node]) -> Iterator[Node]:
    """The nodes from the last layer to a rounding, where a small error becomes a whole step.

    If the rounded number sets the size of a tensor, one step shifts every element after it. Then the layers
    before it keep float32 too, unless they hold most of the weights, and converting would gain little.
    """
    casts = {n for n in nodes if standard_op(n) == "Cast" and n.output.dtype in INTEGERS}
    steps = [node for node in nodes if standard_op(node) in _ROUNDING or node in casts]
    yield from steps
    samplers = (node for node in nodes if standard_op(node) in ("GridSample", "Resize", "RoiAlign"))
    rounded = [v for n in samplers for v in n.inputs[1:] if v] + [v for n in steps for v in float_inputs(n)]
    yield from _producers(rounded, lambda node: node.op not in HEAVY)
    sizes: set[Value | None] = set()
    for node in reversed(nodes):
        if standard_op(node) in _SIZED:
            sizes.update(node.inputs[node.op not in ("ConstantOfShape", "Range") :])
        if sizes.intersection(node.outputs) and standard_op(node) not in READS_SHAPE | {"NonZero"}:
            sizes.update(node.inputs)
    rounded_sizes = (value for node in steps if node.output in sizes for value in float_inputs(node))
    deciding = _producers(rounded_sizes, lambda _: True)
    if 2 * _weight_bytes(deciding) <= _weight_bytes(nodes):
        yield from deciding


def _producers(values: Iterable[Value], accepts: Callable[[Node], bool]) -> set[Node]:
    return {v.producer for v in upstream(values, through(accepts)) if v.producer and accepts(v.producer)}


def _weight_bytes(nodes: Iterable[Node]) -> int:
    return sum(tensor.nbytes for tensor in {v.const for node in nodes for v in float_inputs(node) if v.const})


def _near_poles(nodes: list[Node], small: set[Value], ranges: Ranges) -> set[Value]:
    """Operands of divisions and logarithms in which one element may vanish, or which an epsilon guards."""
    if ranges.half is not DType.FLOAT16:
        return set()
    keeps = among(EXACT | {"Sqrt"})
    operands = upstream(filter(None, map(pole_operand, nodes)), keeps)
    epsilons = {value for value in small if constant_of(value)}
    guarded = [v for v in operands if v.producer and epsilons.intersection(v.producer.inputs)]
    vanishing = [v for v in map(pole_operand, nodes) if v and constant_of(v) is None and ranges.may_vanish(v)]
    before = upstream(vanishing, keeps)
    after = downstream(guarded, keeps) & operands
    return after | {v for v in before if constant_of(v) is None and standard_op(v.producer) not in HEAVY}


def pole_operand(node: Node) -> Value | None:
    """The operand at whose zeros a node's result is infinite."""
    if standard_op(node) == "Pow":
        exponent = constant_of(node.input(1))
        value = node.input(0) if exponent and (exponent.array() < 0).any() else None
    else:
        value = node.input(node.op == "Div") if standard_op(node) in ("Div", "Log", "Reciprocal") else None
    return value if value and value.dtype is DType.FLOAT32 else None


def _long_sums(nodes: list[Node]) -> Iterator[Value]:
    """A running sum rounds small terms away, and a sum over a dynamic axis may outgrow its measured range."""
    for node in nodes:
        if standard_op(node) in _SUMS and (x := node.input(0)) and float_outputs(node):
            shapes = x.shape, node.output.shape
            terms, sums = (None if s is None else sum(isinstance(d, dims.Sym) for d in s) for s in shapes)
            if node.op not in _SHORT_IF_STATIC or terms is None or terms != sums:
                yield node.output
