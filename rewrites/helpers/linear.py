"""Helpers for folding constants into weights."""

from graphopt.graph import dims
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError, at, numbers, rank_of, require, shape_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import cast_like, widened


def per_channel(draft: Draft, k: Value, y: Value, axis: int) -> Value:
    """The constant `k` as one number for each position on an axis of `y`, along which alone it may vary."""
    rank, count = rank_of(y), numbers([at(shape_of(y), axis)])[0]
    shape = (1,) * (rank - rank_of(k)) + shape_of(k)
    if len(shape) > rank or dims.product(shape) != shape[axis] or shape[axis] not in (1, count):
        raise UnknownError
    return draft.add("Expand", draft.add("Reshape", k, (-1,)), (count,))


def scaled(draft: Draft, w: Value | None, k: Value, axis: int) -> Value | None:
    """Weights times a factor for each position on one of their axes, rounded once. Nothing may overflow."""
    if w is None:
        return None
    shape = [1] * rank_of(w)
    require(-len(shape) <= axis < len(shape))
    shape[axis] = -1
    return _times(draft, w, draft.add("Reshape", widened(draft, k), tuple(shape)))


def scaled_in_groups(draft: Draft, w: Value, k: Value, groups: int) -> Value:
    """A grouped ConvTranspose's weights times a factor for each output channel, as `scaled` gives them."""
    inputs, outputs = numbers([at(shape_of(w), 0), at(shape_of(w), 1)])
    require(groups > 0 and inputs % groups == 0 and shape_of(k) == (groups * outputs,))
    each = draft.add("Reshape", widened(draft, k), (groups, 1, outputs))
    spread = draft.add("Expand", each, (groups, inputs // groups, outputs))
    return _times(draft, w, draft.add("Reshape", spread, (inputs, outputs, *[1] * (rank_of(w) - 2))))


def _times(draft: Draft, w: Value, factor: Value) -> Value:
    result = cast_like(draft, draft.add("Mul", widened(draft, w), factor), w.dtype)
    if not draft.is_constant(result) or not draft.all_finite(factor):
        raise UnknownError
    # Factors of at most 1 cannot cause an overflow, and then the weights need not be read.
    if draft.may_grow(factor) and not draft.all_finite(result):
        raise UnknownError
    return result


def norm_factor(draft: Draft, scale: Value, variance: Value, epsilon: float) -> Value:
    """What a BatchNormalization multiplies by."""
    spread = draft.add("Sqrt", draft.add("Add", widened(draft, variance), epsilon))
    return draft.add("Div", widened(draft, scale), spread)


def norm_offset(
    draft: Draft, b: Value | None, mean: Value, factor: Value, offset: Value, like: Value
) -> Value:
    """The bias `b` after a BatchNormalization with this mean, factor and offset, in the type of `like`."""
    centred = draft.add("Sub", 0 if b is None else widened(draft, b), widened(draft, mean))
    result = draft.add("Add", draft.add("Mul", centred, factor), widened(draft, offset))
    result = cast_like(draft, result, like.dtype)
    if not draft.all_finite(result):
        raise UnknownError
    return result
