"""The ranges of reductions, pools, softmax and normalizations."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, Array, DType
from graphopt.graph.ranges.arithmetic import absolute, negated, over, plus, squared, times
from graphopt.graph.ranges.curves import EXP, LOG, SQRT
from graphopt.graph.ranges.interval import (
    Range,
    Rows,
    anything,
    between,
    clipped,
    fitted,
    loosened,
    present,
    roundoff,
    union,
)
from graphopt.graph.ranges.step import RangeFunction, Span, Step
from graphopt.graph.shapes.facts import require

Axes = tuple[int, ...]
#: Gives one range for each row along the axes, which stay as axes of size 1.
Reducer = Callable[[Step, Range, Axes], Range]
#: Over fewer elements than this, or in float64, onnxruntime's norms may miss a small variance.
_VECTOR = 16
#: From this opset on onnxruntime has no kernel for ReduceLogSumExp, and does not subtract the maximum first.
_NAIVE_LOG_SUM_EXP = 28


def inner_type(dtype: DType) -> DType:
    """Kernels add halves up in float32."""
    return DType.FLOAT32 if dtype in HALVES else dtype


def summed(terms: Range, axes: Axes, count: Span, dtype: DType) -> Range:
    """A sum in any order. Its error is at most `count` rounding steps of the sum of the terms' sizes."""
    error = count[1] * roundoff(dtype)
    if count[1] > 1e15:
        return anything(dtype)

    def total(part: Array, most: bool) -> Array:
        listed = math.prod(part.shape[axis] for axis in present(axes, part))
        found = part.sum(present(axes, part), np.float64, keepdims=True)
        repeats = [np.nan_to_num(found * (n / listed), posinf=np.inf, neginf=-np.inf) for n in count]
        return np.asarray(np.maximum(*repeats) if most else np.minimum(*repeats))

    above, below = total(np.maximum(terms.high, 0), True), total(np.minimum(terms.low, 0), False)
    if error < 0.5:
        low = total(terms.low - error * np.minimum(np.abs(terms.low), 1e308), False)
        high = total(terms.high + error * np.minimum(np.abs(terms.high), 1e308), True)
    else:
        low, high = (
            below - error * (above - below) * (below < 0),
            above + error * (above - below) * (above > 0),
        )
    limit = LARGEST.get(inner_type(dtype), np.inf) / (1 + error)
    grows, falls = above > limit, below < -limit
    low, high = np.where(falls, -np.inf, low), np.where(grows, np.inf, high)
    if terms.lowest >= 0:
        low = np.maximum(low, max(terms.peak(axes), 0) * (count[0] > 0))
    grain = terms.grain if terms.lowest >= 0 or terms.highest <= 0 else 0.0
    return between(low, high, terms.across(axes).nan | (grows & falls), grain=grain)


def _sum(step: Step, x: Range, axes: Axes) -> Range:
    result = summed(x, axes, count := step.count(axes), step.dtype)
    if x.rows and x.rows.axes == axes:
        result = clipped(result, -np.inf, x.rows.total * (1 + count[1] * step.roundoff))
    return result


def averaged(x: Range, axes: Axes, count: Span, dtype: DType) -> Range:
    """The mean of no elements is NaN in some runtimes."""
    whole, error = summed(x, axes, count, dtype), (count[1] + 2) * roundoff(dtype)
    if dtype not in FLOATS:
        return union(x.across(axes), between(0, 0)) if whole.size.max() < 2**31 else anything(dtype)
    result = loosened(over(whole, between(max(count[0], 1), max(count[1], 1))), 2 * roundoff(dtype))
    if whole.is_finite and error < 0.5:
        hull = loosened(x.across(axes), error)
        result = clipped(result, hull.low, hull.high)
    return union(result, between(0, 0, nan=True)) if count[0] < 1 else result


def _mean(step: Step, x: Range, axes: Axes) -> Range:
    return averaged(x, axes, step.count(axes), step.dtype)


def _max(step: Step, x: Range, axes: Axes) -> Range:
    """onnxruntime may drop a NaN, and other elements with it."""
    if step.count(axes)[0] < 1 or x.may_be_nan:
        return replace(union(x.across(axes), between(anything(step.dtype).low, anything(step.dtype).low)))
    low = np.maximum(x.low.max(present(axes, x.low), keepdims=True), x.peak(axes))
    return replace(x.across(axes), low=low, rows=None)


def _min(step: Step, x: Range, axes: Axes) -> Range:
    if step.count(axes)[0] < 1 or x.may_be_nan:
        return union(x.across(axes), between(anything(step.dtype).high, anything(step.dtype).high))
    return negated(_max(step, negated(x), axes))


def _product(step: Step, x: Range, axes: Axes) -> Range:
    x, count = x.across(axes), step.count(axes)[1]
    size = np.maximum(x.size, 1) ** count * np.where(x.size > 1, (1 + step.roundoff) ** min(count, 1e9), 1)
    least = np.minimum(x.distance * (1 - 2 * step.roundoff), 1) ** count
    overflows = size > LARGEST.get(inner_type(step.dtype), np.inf)
    return between(np.where(x.low < 0, -size, least), size, x.nan | overflows)


def _inner(step: Step, x: Range) -> Range:
    return fitted(x, inner_type(step.dtype))


def _squares(step: Step, x: Range, axes: Axes) -> Range:
    require(step.dtype in FLOATS)  # a kernel may or may not wrap integers before it takes the root
    return _sum(step, _inner(step, squared(x)), axes)


def _log_sum(step: Step, x: Range, axes: Axes) -> Range:
    require(step.dtype in FLOATS)
    return LOG.of(_inner(step, _sum(step, x, axes)))


def _log_sum_exp(step: Step, x: Range, axes: Axes) -> Range:
    require(step.dtype in FLOATS)
    top, count = _max(step, x, axes), step.count(axes)[1]
    result = loosened(
        plus(top, between(0, math.log(max(count, 1)))), 2.0**-18, 2.0**-18 + count * step.roundoff
    )
    result = replace(result, nan=result.nan | (top.size == np.inf))
    if step.known.opset < _NAIVE_LOG_SUM_EXP:
        return result
    return union(result, _log_sum(step, _inner(step, EXP.of(x)), axes))


def reduction(reducer: Reducer) -> RangeFunction:
    def compute(step: Step) -> Range:
        result = reducer(step, step[0], axes := step.reduced_axes())
        return (
            result if step.attr("keepdims") else result.moved(lambda part: part.squeeze(present(axes, part)))
        )

    return compute


def _global_pool(reducer: Reducer) -> RangeFunction:
    return lambda step: reducer(step, step[0], step.from_end(range(2, len(step.shape()))))


def _spatial(step: Step) -> Axes:
    return tuple(range(-len(step.attr("kernel_shape")), 0))


def _may_meet_only_padding(step: Step) -> bool:
    return max(step.attr("dilations") or [1]) > 1 and (
        any(step.attr("pads") or ()) or step.attr("auto_pad") != "NOTSET"
    )


def max_pool(step: Step) -> list[Range]:
    """Some kernels start from the lowest finite value, which stays if a window has nothing larger."""
    x = replace(step[0].across(_spatial(step)), rows=None)
    if x.may_be_nan or x.lowest == -np.inf or _may_meet_only_padding(step):
        lowest = max(anything(step.dtype).lowest, -LARGEST.get(step.dtype, np.inf))
        x = union(x, between(anything(step.dtype).low, lowest))
    return [x, replace(anything(DType.INT64), spoilt=x.may_be_nan)]


def average_pool(step: Step) -> Range:
    require(not _may_meet_only_padding(step))
    x, count = step[0].across(_spatial(step)), math.prod(step.attr("kernel_shape"))
    is_padded = any(step.attr("pads") or ()) or step.attr("auto_pad") != "NOTSET" or step.attr("ceil_mode")
    return averaged(
        union(x, between(0, 0)) if is_padded else union(x), _spatial(step), (1, count), step.dtype
    )


def cumulative_sum(step: Step) -> Range:
    axis = step[1].number
    require(axis is not None)
    axes = step.from_end([int(axis or 0)])
    terms = union(step[0].across(axes))
    return summed(terms, axes, (0 if step.attr("exclusive") else 1, max(step.count(axes)[1], 1)), step.dtype)


def weights_of(scores: Range, axes: Axes, count: float, dtype: DType) -> Range:
    """Softmax. It is NaN where a row holds NaN or +Inf, or nothing but -Inf."""
    row, error = scores.across(axes), (count + 64) * roundoff(dtype) + 2.0**-18
    nan = row.nan | (row.high == np.inf) | (scores.peak(axes) == -np.inf)
    share = 1 / (max(count, 1) * (1 + error))
    low = EXP.of(loosened(between(scores.low - row.high, 0), 2 * roundoff(dtype))).low * share
    return between(low, 1, nan, rows=Rows(axes, share, 1 + error))


def _softmax_axes(step: Step) -> Axes:
    axes = step.from_end([step.attr("axis")])
    return axes if step.known.opset >= 13 else tuple(range(axes[0], 0))


def softmax(step: Step) -> Range:
    return weights_of(step[0], axes := _softmax_axes(step), step.count(axes)[1], step.dtype)


def log_softmax(step: Step) -> Range:
    x, axes = step[0], _softmax_axes(step)
    count = max(step.count(axes)[1], 1)
    shifted = _inner(step, between(x.low - x.across(axes).high, 0))
    low = (
        shifted.low
        - (math.log(count) + count * step.roundoff + 2.0**-18)
        + np.maximum(shifted.low, -1e30) * 2.0**-18
    )
    nan = softmax(step).nan  # beside a NaN, onnxruntime's float64 kernel may give any number
    return between(np.where(nan, -np.inf, low), np.where(nan, np.inf, 2.0**-18), nan)


def _normalized(step: Step, x: Range, axes: Axes, count: Span, is_centred: bool, is_steady: bool) -> Range:
    """No element of a row is further from 0 than the root of the sum of the row's squares.

    Unless the kernel `is_steady`, rounding may leave an element off centre where it finds no variance.
    """
    x, epsilon = x.across(axes), step.attr("epsilon")
    spread = _inner(step, plus(x, negated(x))) if is_centred else x
    squares = summed(_inner(step, squared(union(x, spread))), axes, count, step.dtype)
    require(epsilon > 1e-37 and squares.is_finite)
    size = np.asarray(math.sqrt(count[1]) * (1 + (count[1] + 16) * 2.0**-24))
    if not is_steady:
        size = size + (count[1] + 16) * 2.0**-24 * x.size / math.sqrt(epsilon)
    size = np.minimum(size, (spread.size + (count[1] + 16) * 2.0**-24 * x.size) * 1.001 / math.sqrt(epsilon))
    return between(-size, size)


def _scaled(step: Step, x: Range, scale: Range, bias: Range | None) -> Range:
    product = times(fitted(x, step.dtype), scale)
    return loosened(
        plus(product, bias) if bias else product,
        0,
        4 * step.roundoff * (product.size + (bias.size if bias else 0)),
    )


def layer_norm(step: Step) -> Range:
    require(step.attr("stash_type") in (1, 11))
    axes, is_centred = (
        tuple(range(step.from_end([step.attr("axis")])[0], 0)),
        step.node.op == "LayerNormalization",
    )
    count = step.count(axes)
    is_steady = not is_centred or (count[0] >= _VECTOR and inner_type(step.dtype) is DType.FLOAT32)
    x = _normalized(step, step[0], axes, count, is_centred, is_steady)
    return _scaled(step, x, step[1], step.optional(2))


def by_channel(step: Step, position: int) -> Range:
    """An operand with one number for each channel, in the place of the first operand's channels."""
    return step[position].moved(lambda part: part.reshape((-1,) + (1,) * (len(step.shape()) - 2)))


def instance_norm(step: Step) -> Range:
    """GroupNormalization too, whose rows are at most all of one sample."""
    is_grouped = step.node.op == "GroupNormalization"
    axes = step.from_end(range(2 - is_grouped, len(step.shape())))
    x = _normalized(step, step[0], axes, (1, max(step.count(axes)[1], 1)), is_centred=True, is_steady=False)
    scale, bias = (step[k].across() if is_grouped else by_channel(step, k) for k in (1, 2))
    # The kernel multiplies by the scale before it subtracts the mean.
    largest = max(float(step[0].size.max()), 1) * float(scale.size.max()) / math.sqrt(step.attr("epsilon"))
    require(largest + float(bias.size.max()) < LARGEST[inner_type(step.dtype)] / 2)
    return _scaled(step, x, scale, bias)


def batch_norm(step: Step) -> Range:
    """Kernels multiply first and subtract the scaled mean afterwards."""
    require(not step.attr("training_mode") and step.attr("spatial") != 0 and len(step.node.outputs) == 1)
    scale, bias, mean, variance = (by_channel(step, k) for k in range(1, 5))
    epsilon = between(step.attr("epsilon"), step.attr("epsilon"))
    root = SQRT.of(_inner(step, plus(variance, epsilon)))
    factor = _inner(step, loosened(over(scale, root), 8 * step.roundoff))
    product, shift = (_inner(step, times(part, factor)) for part in (step[0], mean))
    error = 8 * step.roundoff * (product.size + shift.size + bias.size)
    return loosened(plus(product, _inner(step, plus(bias, negated(shift)))), 0, error)


def unit_length(step: Step) -> Range:
    """LpNormalization gives 0 for a row of zeros. Squares that are subnormal have few digits, hence the 2."""
    x, axes = step[0], step.from_end([step.attr("axis")])
    require((_squares(step, x, axes) if step.attr("p") == 2 else _sum(step, absolute(x), axes)).is_finite)
    return between(np.where(x.low < 0, -2, 0), np.where(x.high > 0, 2, 0))


def local_response(step: Step) -> Range:
    x = step[0].across()
    require(step.attr("bias") > 0 and step.attr("beta") >= 0 and step.attr("alpha") >= 0 and x.size < 1e15)
    # The kernel keeps a running sum of squares, which rounding can leave below 0.
    drift = step.count([1])[1] * 4 * step.roundoff * step.attr("alpha") * float(x.size) ** 2
    require(drift < step.attr("bias") / 2)
    return times(x, between(0, (step.attr("bias") / 2) ** -step.attr("beta") * 1.001))


GLOBAL_AVERAGE_POOL = _global_pool(_mean)
GLOBAL_MAX_POOL = _global_pool(_max)
REDUCE_L1 = reduction(lambda step, x, axes: _sum(step, absolute(x), axes))
REDUCE_L2 = reduction(lambda step, x, axes: SQRT.of(_inner(step, _squares(step, x, axes))))
REDUCE_LOG_SUM = reduction(_log_sum)
REDUCE_LOG_SUM_EXP = reduction(_log_sum_exp)
REDUCE_MAX = reduction(_max)
REDUCE_MEAN = reduction(_mean)
REDUCE_MIN = reduction(_min)
REDUCE_PROD = reduction(_product)
REDUCE_SUM = reduction(_sum)
REDUCE_SUM_SQUARE = reduction(_squares)
