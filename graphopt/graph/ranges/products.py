"""The ranges of matrix products, convolutions and attention."""

import math
from dataclasses import replace

import numpy as np

from graphopt.graph.dtypes import FLOATS, LARGEST, Array, DType
from graphopt.graph.ranges.arithmetic import plus, times
from graphopt.graph.ranges.interval import TINY, Range, between, clipped, fitted, loosened, roundoff, union
from graphopt.graph.ranges.step import Span, Step
from graphopt.graph.ranges.sums import by_channel, inner_type, summed, weights_of
from graphopt.graph.shapes.facts import numbers, require

#: Weights are multiplied this many at a time, and at most this many rows keep bounds of their own.
_CHUNK, _MAX_ROWS = 1 << 20, 64


def _weighted(x: Range, weights: Array, dtype: DType) -> Range:
    """`x @ w` for finite operands. The weights are [outputs, inputs, taps], and an input meets each tap."""
    outputs, inputs, taps = weights.shape
    x = x if max(x.low.size, x.high.size) <= _MAX_ROWS * inputs else x.across(range(-32, -1))
    low, high = np.broadcast_arrays(x.low.astype(np.float64), x.high, np.zeros(inputs))[:2]
    error = (inputs * taps + 2) * roundoff(dtype)
    require(error < 0.5)
    lower, upper = low - error * np.abs(low), high + error * np.abs(high)
    ends, found = np.stack([lower, upper, np.minimum(lower, 0), np.maximum(upper, 0)]), []
    rows = max(_CHUNK // (inputs * taps), 1)
    for start in range(0, outputs, rows):
        chunk = weights[start : start + rows].astype(np.float64)
        positive, negative = np.maximum(chunk, 0).sum(-1).T, np.minimum(chunk, 0).sum(-1).T
        found.append(ends @ positive + ends[[1, 0, 3, 2]] @ negative)
    low, high, below, above = np.concatenate(found, -1)
    # A product that underflows is lost, but none changes its sign.
    lost, limit = inputs * taps * TINY.get(inner_type(dtype), 0), LARGEST.get(inner_type(dtype), np.inf)
    low, high = np.maximum(low - lost, below), np.minimum(high + lost, above)
    grows, falls = above > limit, below < -limit
    return between(np.where(falls, -np.inf, low), np.where(grows, np.inf, high), grows & falls)


def _is_weight(x: Range, inputs: Span) -> bool:
    """Whether it is a constant matrix, with a row for each input."""
    return x.low is x.high and x.low.ndim == 2 and (x.low.shape[0],) * 2 == inputs and x.is_finite


def _flipped(x: Range) -> Range:
    return x.moved(lambda part: np.atleast_2d(part).swapaxes(-1, -2))


def _product(a: Range, b: Range, count: Span, dtype: DType) -> Range:
    """Both operands have two axes or more."""
    if _is_weight(b, count) and a.is_finite:
        result = _weighted(a, b.low.T[:, :, None], dtype)
    elif _is_weight(_flipped(a), count) and b.is_finite:
        result = _flipped(_weighted(_flipped(b), a.low[:, :, None], dtype))
    else:
        terms = times(a.across(range(-32, 0)), b.across(range(-32, -1)))
        terms = fitted(terms, inner_type(dtype)).moved(np.atleast_2d)
        result = summed(terms, (-2,), count, dtype)
    if a.rows and a.rows.axes == (-1,) and a.rows.total < math.inf and b.is_finite:  # a weighted mean of rows
        hull = union(b.across(range(-32, -1)), between(0, 0))
        room = a.rows.total * (1 + (count[1] + 2) * roundoff(dtype))
        if (hull.size * room).max() < LARGEST.get(inner_type(dtype), 0):
            result = replace(clipped(result, hull.low * room, hull.high * room), nan=a.across().nan)
    return result


def matmul(step: Step) -> Range:
    a, b, first, second = step[0], step[1], step.value(0).shape, step.value(1).shape
    counts = step.count([-1]), step.count([-2 if second is None or len(second) > 1 else -1], 1)
    count = max(counts[0][0], counts[1][0]), min(counts[0][1], counts[1][1])
    if second is None or len(second) < 2:
        return _product(a.across(), b.across(), count, step.dtype).across()
    result = _product(a, b, count, step.dtype)
    if first is None or len(first) < 2:  # a vector loses the axis of rows
        return result.across(range(-32, -1)).moved(np.ravel)
    return result


def gemm(step: Step) -> Range:
    a, b = (_flipped(step[k]) if step.attr(name) else step[k] for k, name in enumerate(("transA", "transB")))
    count, alpha, beta = (
        step.count([-1 if step.attr("transB") else -2], 1),
        step.attr("alpha"),
        step.attr("beta"),
    )
    require(step.dtype in FLOATS or alpha == beta == 1)
    result = times(fitted(_product(a, b, count, step.dtype), inner_type(step.dtype)), between(alpha, alpha))
    bias = step.optional(2)
    return _biased(result, bias and times(bias, between(beta, beta)), count[1], step.dtype)


def _biased(products: Range, bias: Range | None, count: float, dtype: DType) -> Range:
    """The bias may be the sum's first term, and then each later step rounds it."""
    error = (count + 4) * roundoff(dtype)
    return (
        plus(loosened(products, 4 * roundoff(dtype)), loosened(bias, error))
        if bias
        else loosened(products, 4 * roundoff(dtype))
    )


def conv(step: Step) -> Range:
    """ConvTranspose too. Each of its results meets some of the taps, as if the rest were padding."""
    w, shape, groups = step[1], numbers(step.shape(1)), step.attr("group")
    spatial, is_transposed = len(shape) - 2, step.node.op == "ConvTranspose"
    require(all(shape) and groups > 0 and shape[0] % groups == 0 and len(step.shape()) == len(shape))
    x = step[0].across([*range(-32, -spatial - 1), *range(-spatial, 0)]).moved(np.ravel)
    if is_transposed or any(step.attr("pads") or ()) or step.attr("auto_pad") not in ("NOTSET", "VALID"):
        x = union(x, between(0, 0))
    inputs, taps = shape[0] // groups if is_transposed else shape[1], math.prod(shape[2:])
    if w.low is w.high and w.low.shape == shape and w.is_finite and x.is_finite:
        grouped = w.low.reshape(groups, -1, shape[1], taps)
        result = _grouped(x, grouped.swapaxes(1, 2) if is_transposed else grouped, step.dtype)
        result = result.moved(lambda part: part.reshape((-1,) + (1,) * spatial))
    else:
        terms = fitted(times(x.across(), w.across()), inner_type(step.dtype))
        result = summed(terms, (-1,), (inputs * taps,) * 2, step.dtype)
    return _biased(result, by_channel(step, 2) if step.node.input(2) else None, inputs * taps, step.dtype)


def _grouped(x: Range, weights: Array, dtype: DType) -> Range:
    groups, _, inputs, _ = weights.shape
    low, high = (np.broadcast_to(end, groups * inputs).reshape(groups, inputs) for end in (x.low, x.high))
    parts = [_weighted(between(*ends), w, dtype) for *ends, w in zip(low, high, weights, strict=True)]
    nan = np.concatenate([np.broadcast_to(part.nan, part.low.shape) for part in parts])
    return between(
        np.concatenate([part.low for part in parts]), np.concatenate([part.high for part in parts]), nan
    )


def einsum(step: Step) -> Range:
    terms, arrow, result = step.attr("equation").replace(" ", "").partition("->")
    sizes: dict[str, float] = {}
    for k, term in enumerate(terms.split(",")):
        before, _, after = term.partition("...")
        for letter, axis in (
            *zip(before, range(len(before)), strict=True),
            *zip(after[::-1], range(-1, -99, -1), strict=False),
        ):
            if letter not in result if arrow else terms.count(letter) > 1:
                sizes[letter] = max(sizes.get(letter, 0.0), step.count(step.from_end([axis], k), k)[1])
    require(len(operands := step.operands) <= 2 and ("..." not in terms or "..." in result or not arrow))
    product = times(operands[0].across(), operands[1].across()) if operands[1:] else operands[0].across()
    count = math.prod(sizes.values())
    # A kernel may add up one operand before it multiplies.
    require(all(summed(x.across(), (-1,), (0, count), step.dtype).is_finite for x in operands))
    return summed(
        fitted(loosened(product, count * step.roundoff), inner_type(step.dtype)),
        (-1,),
        (0, count),
        step.dtype,
    )


def attention(step: Step) -> list[Range]:
    """A weighted mean of the values, or zeros where a whole row is masked."""
    q, mask, depth = step[0].across(), step.optional(3), step.count([-1])[1]
    keys, values = (union(*(x.across() for x in (step[k], step.optional(k + 3)) if x)) for k in (1, 2))
    scale = max(abs(step.attr("scale") or 1), 1)
    scores = summed(times(times(q, keys), between(0, scale)), (-1,), (0, depth), step.dtype)
    scores = fitted(scores, step.dtype)
    require(
        scores.is_finite
        and values.is_finite
        and fitted(times(union(q, keys), between(0, scale)), step.dtype).is_finite
    )
    if mask and step.value(3).dtype in FLOATS:
        scores = fitted(plus(scores, mask.across()), step.dtype)
        require(not scores.may_be_nan and scores.highest < np.inf)
    count = sum(step.count([-2], k)[1] for k in (1, 4) if step.node.input(k))
    weights = weights_of(between(0, 0), (-1,), count, step.dtype).rows
    assert weights is not None
    return [loosened(union(values, between(0, 0)), 2 * (weights.total - 1) + 2.0**-7), keys, values]


def rotary(step: Step) -> Range:
    x = step[0].across()
    size = x.size * max(float(step[1].size.max() + step[2].size.max()), 1)
    require(all(operand.is_finite for operand in step.operands))
    return loosened(between(-size, size), 2.0**-7)


def recurrent(step: Step) -> list[Range]:
    """With the usual activations a state stays within 1 or its start. An LSTM's cell grows by 1 a step."""
    require(not step.attr("activations") and all(x.is_finite for x in step.operands))
    steps = step.count([1 if step.attr("layout") else 0])[1]
    start = max((float(x.size.max()) for k in (5, 6) if (x := step.optional(k))), default=0.0)
    largest = max(start + steps, *(float(x.size.max()) for x in step.operands))
    require(largest**2 * (step.count([-1], 1)[1] + step.count([-1], 2)[1] + 4) < LARGEST[step.dtype] / 2)
    hidden, cell = (size * (1 + (steps + 16) * 2.0**-20) for size in (max(start, 1), start + steps))
    return [between(-hidden, hidden), between(-hidden, hidden), between(-cell, cell)]
