"""Helpers for the operands of Attention."""

import math

from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import FLOATS, LARGEST, PRECISION, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import BROADCASTING, HEAVY, UNARY, VIEWS, record_of
from graphopt.graph.shapes.facts import at, axis_of, ints_of, paired, rank_of, require, shape_of
from graphopt.rewrites.draft import Draft, all_finite
from graphopt.rewrites.helpers.views import with_rank

#: How many nodes are searched for the layer that an operand comes from, along one way and along all.
_NEARBY, _FARTHEST = 24, 96
_NORMS = {"LayerNormalization", "RMSNormalization"}
_FINITE = {
    "Add",
    "Cast",
    "Clip",
    "Cos",
    "MatMul",
    "Mul",
    "Neg",
    "Range",
    "RotaryEmbedding",
    "Sin",
    "Sub",
    "Tanh",
}
_KEEPING_WIDTH = UNARY | BROADCASTING | _NORMS | {"Cast", "Split"}


def joined(x: Value) -> Shape:
    """The shape of `x` with its last two axes as one."""
    require(rank_of(x) >= 2)
    *lead, heads, width = shape_of(x)
    return *lead, heads * width


def by_position(x: Value) -> Shape:
    """For a tensor of batch, head, position and feature: its batch, its positions, and all features."""
    batch, heads, length, width = shape_of(x, 4)
    return batch, length, heads * width


def no_larger(a: Shape, b: Shape) -> bool:
    """Whether each size of `a` is known to be at most that of `b`."""
    return all(dims.at_most(x, y) for x, y in paired(a, b))


def attention_mask(
    draft: Draft, mask: Value | None, bias: Value | None, q: Value, keys: Value
) -> Value | None:
    """The mask with which Attention gives what adding `bias` and `mask` before a Softmax did.

    Attention gives zeros on a row that is all -Inf or all the lowest value, where the steps give NaN and the
    mean of the values. So a row of the lowest value is raised by one step, and a row of -Inf becomes NaN.
    """
    return mask and _spread(draft, _raised(draft, mask, bias, q.dtype, gives_nan=True), q, keys)


def guarded_mask(draft: Draft, mask: Value | None, bias: Value | None, q: Value, keys: Value) -> Value | None:
    """Like `attention_mask`, for a Softmax whose NaN is replaced with zeros. A row of -Inf stays as it is."""
    return mask and _spread(draft, _raised(draft, mask, bias, q.dtype, gives_nan=False), q, keys)


def _levels(mask: Value) -> list[float]:
    """The least and greatest numbers of a constant mask, or of the constants that a Where picks it from."""
    while (node := mask.producer) and node.qualified == "Expand" and (source := node.input(0)):
        mask = source
    picked = node.inputs[1:] if node and node.qualified == "Where" and not node.malformed else [mask]
    tensors = [v.const for v in picked if v and v.const and v.const.size and v.dtype in FLOATS]
    arrays = [tensor.array() for tensor in tensors] if len(tensors) == len(picked) else []
    return [float(end) for array in arrays for end in (array.min(), array.max())]


def _raised(draft: Draft, mask: Value, bias: Value | None, dtype: DType, gives_nan: bool) -> Value:
    require(mask.dtype in FLOATS and dtype in FLOATS and (mask.const is None or mask.const.size))
    if bias is not None:
        mask = draft.add("Add", bias, mask)
    lowest, levels, node = -LARGEST[dtype], _levels(mask), mask.producer
    above = lowest + 2.0 ** (math.frexp(lowest)[1] - PRECISION[dtype])
    picks = node is not None and node.op == "Where" and bool(levels)
    if mask.dtype is not dtype:
        require(picks and {*levels} <= {0, -math.inf} and levels[::2] == levels[1::2])
        mask = draft.add("Cast", mask, to=dtype)
    if levels and all(level > lowest for level in levels):
        return mask
    if node and picks and all(map(math.isfinite, levels)) and not any(lowest < n <= above for n in levels):
        return draft.add("Where", node.inputs[0], *(draft.add("Max", v, above) for v in node.inputs[1:]))
    if not gives_nan and picks and lowest not in levels and levels[::2] == levels[1::2]:
        return mask
    top = draft.add("ReduceMax", with_rank(draft, mask, 1), axes=(-1,))
    otherwise = draft.add("Mul", top, 0) if gives_nan else draft.constant(0, dtype)
    return draft.add(
        "Add", mask, draft.add("Where", draft.add("Equal", top, lowest), above - lowest, otherwise)
    )


def _spread(draft: Draft, mask: Value, q: Value, keys: Value) -> Value:
    """onnxruntime broadcasts a mask over batch and heads only. Queries of rank 3 have one head."""
    if rank_of(q) == rank_of(mask) == 3:
        mask = draft.add("Unsqueeze", mask, (1,))
    mask = with_rank(draft, mask, 4)
    if shape_of(mask)[2:] == (at(shape_of(q), -2), at(shape_of(keys), -1)):
        return mask
    if (node := keys.producer) and node.op == "Mul":  # a reader would keep the scale from being drawn in
        keys = next((v for v in node.inputs if v and v.shape == keys.shape), keys)
    last = rank_of(q) - 1
    lengths = draft.add("Shape", q, start=last - 1, end=last), draft.add("Shape", keys, start=last)
    return draft.add("Expand", mask, draft.add("Concat", *lengths, axis=0))


def adds_no_nan(mask: Value | None) -> bool:
    """Whether a mask is left out, or is known to hold no NaN and no +Inf."""
    levels = _levels(mask) if mask else [0.0]
    return bool(levels) and all(level < math.inf for level in levels)


def above_lowest(mask: Value) -> bool:
    """Whether a mask is known to hold only numbers above the lowest of its type."""
    levels = _levels(mask)
    return bool(levels) and all(level > -LARGEST[mask.dtype] for level in levels)


def _is_layer(node: Node) -> bool:
    """Whether it applies weights, which may be quantized, and is no product of two activations."""
    weights = node.input(1)
    while weights and weights.producer and weights.producer.op in ("Cast", "DequantizeLinear", "Transpose"):
        weights = weights.producer.input(0)
    is_product = node.op in HEAVY or node.op.startswith("MatMul")
    return is_product and weights is not None and weights.const is not None


def _since_layers(x: Value) -> list[Node]:
    """The nodes that compute the floats of `x`, back to and with the nearest layers."""
    nodes: dict[Node, None] = {}
    pending = [x]
    for value in pending:
        if (node := value.producer) and node not in nodes and value.dtype in FLOATS:
            nodes[node] = None
            require(len(nodes) < _FARTHEST)
            pending += () if _is_layer(node) else filter(None, node.inputs)
    return [*nodes]


def follows_weights(x: Value) -> bool:
    """Whether `x` comes from a layer of the model, and not straight from its inputs."""
    return any(map(_is_layer, _since_layers(x)))


def makes_no_nan(x: Value) -> bool:
    """Whether the steps since the layers before `x` keep finite numbers finite, unless they overflow."""

    def is_safe(node: Node) -> bool:
        constants = [v.const for v in node.inputs if v and v.const and v.dtype in FLOATS]
        if node.op == "Div":
            return (divisor := node.input(1)) is not None and bool(
                divisor.const and divisor.const.array().all()
            )
        if node.op.endswith("Normalization"):
            return node.op in _NORMS and bool(node.attrs.get("epsilon", 1) > 0)
        return (node.qualified in _FINITE or record_of(node).moves) and all(map(all_finite, constants))

    return all(_is_layer(node) or is_safe(node) for node in _since_layers(x))


def projected_from(x: Value) -> Value:
    """The tensor that a finite linear layer made `x` from, so that its NaN or Inf fills a row of `x`."""
    node = x.producer
    if node and node.qualified == "Split" and axis_of(node) == rank_of(x) - 1:
        node = whole.producer if (whole := node.input(0)) else None
    if node and node.qualified == "Add" and len(node.inputs) == 2:
        product, bias = sorted(filter(None, node.inputs), key=lambda value: value.const is not None)
        require(bias.const and all_finite(bias.const) and shape_of(product) == shape_of(node.output))
        node = product.producer
    source, weight = (
        node.inputs if node and node.qualified == "MatMul" and not node.malformed else (None, None)
    )
    require(weight and weight.const and rank_of(weight) == 2 and all_finite(weight.const))
    assert source is not None
    return source


def shows_width(x: Value) -> bool:
    """Whether ONNX's own inference finds the last size of `x`, once that has rank 3.

    If it does not find that of Attention's values, it infers a width of 0, and the model does not load.
    """
    node = x.producer
    if rank_of(x) != 3:  # it gets a Reshape with a constant target, unless that undoes another
        source = node.input(0) if node and node.op in VIEWS else None
        return source is None or rank_of(source) != 3 or shows_width(source)
    for _ in range(_NEARBY):
        if node is None or node.op.startswith("MatMul"):
            return True
        sizes = node.input(1)
        if node.op == "Reshape":
            return sizes is not None and sizes.const is not None and at(ints_of(sizes), -1) > 0
        if node.op in BROADCASTING and any(v and v.const and v.const.shape[-1:] > (1,) for v in node.inputs):
            return True
        source = next((v for v in node.inputs if v and v.const is None), None)
        if source is None or node.op not in _KEEPING_WIDTH:
            return False
        node = source.producer
    return False
