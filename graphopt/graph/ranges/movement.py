"""The ranges of the operators that move, cut or make data."""

import math
from dataclasses import replace

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import INTEGERS, Array
from graphopt.graph.ranges.arithmetic import plus, times
from graphopt.graph.ranges.interval import Range, Rows, between, exactly, loosened, union
from graphopt.graph.ranges.step import Step
from graphopt.graph.shapes.facts import UnknownError, ints_of, numbers, require, shape_of
from graphopt.graph.shapes.layout import slice_axes, slice_range

#: Up to this many elements, each may have bounds of its own.
MAX_ELEMENTS = 4096


def _ranked(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def same(step: Step) -> Range:
    return step[0]


def any_element(step: Step) -> list[Range]:
    """Every element of each result is one of the first operand's."""
    return [replace(step[0].across(), rows=None)] * len(step.node.outputs)


def expand(step: Step) -> Range:
    x = step[0]
    return replace(x, rows=x.rows and Rows(x.rows.axes, x.rows.peak))


def view(step: Step) -> Range:
    x, before, after = step[0], step.value(0).shape, step.node.output.shape
    if before is None or after is None:
        return any_element(step)[0]
    kept = next(
        (k for k, (a, b) in enumerate(zip(before[::-1], after[::-1], strict=False)) if a != b),
        min(len(before), len(after)),
    )
    rows = x.rows if x.rows and min(x.rows.axes, default=0) >= -kept else None
    old, new = dims.static(before), dims.static(after)
    if x.low.size > 1 and old and new and 0 < math.prod(old) == math.prod(new) <= MAX_ELEMENTS:
        return replace(x.moved(lambda part: np.broadcast_to(part, old).reshape(new)), rows=rows)
    x = x.across(range(-len(before), -kept))
    return replace(x.moved(lambda part: part.reshape(part.shape[max(part.ndim - kept, 0) :])), rows=rows)


def transpose(step: Step) -> Range:
    x, perm = step[0], step.attr("perm")
    if perm is None:
        return any_element(step)[0]
    require(sorted(perm) == [*range(len(perm))])
    return x.moved(lambda part: _ranked(part, len(perm)).transpose(perm))


def slice_(step: Step) -> Range:
    x = step[0]
    try:
        cuts, rank = slice_axes(step.node), len(step.shape())
    except UnknownError:
        return any_element(step)[0]
    for axis, start, end, stride in cuts:
        try:
            size, first, last = numbers((step.shape()[axis], start, end))
            taken = [*slice_range(size, first, last, stride)[: MAX_ELEMENTS + 1]]
            require(0 < len(taken) <= MAX_ELEMENTS)
            x = _taken(x, taken, axis - rank)
        except UnknownError:
            x = x.across([axis - rank])
    return replace(x, rows=None)


def _taken(x: Range, positions: list[int], axis: int) -> Range:
    return x.moved(
        lambda part: part.take(positions, axis) if part.ndim >= -axis and part.shape[axis] > 1 else part
    )


def gather(step: Step) -> Range:
    x, indices = step[0], step.value(1)
    if indices.shape is None or step.value(0).shape is None:
        return any_element(step)[0]
    (axis,) = step.from_end([step.attr("axis")])
    if indices.const is not None and indices.const.size == 1 and isinstance(size := step.shape()[axis], int):
        (position,) = ints_of(indices)
        x = _taken(x, [position], axis) if -size <= position < size else x
    x, rank = x.across([axis]), len(step.shape())

    def spread(part: Array) -> Array:
        shape = _ranked(part, rank).shape
        return part.reshape(shape[:axis] + (1,) * len(indices.shape or ()) + shape[rank + axis + 1 :])

    return x.moved(spread)


def concat(step: Step) -> Range:
    operands = step.operands
    try:
        (axis,) = step.from_end([step.attr("axis")])
        sizes = numbers(step.shape(k)[axis] for k in range(len(operands)))
        require(sum(sizes) <= MAX_ELEMENTS and all(sizes))
    except UnknownError:
        return union(*(x.across() for x in operands))
    operands = [x.across([other for other in range(-32, 0) if other != axis]) for x in operands]

    def joined(name: str) -> Array:
        parts = (
            np.broadcast_to(getattr(x, name).ravel(), size) for x, size in zip(operands, sizes, strict=True)
        )
        return np.concatenate([*parts]).reshape((-1,) + (1,) * (-1 - axis))

    return between(*map(joined, ("low", "high", "nan", "least")), grain=min(x.grain for x in operands))


def pad(step: Step) -> Range:
    x, fill = step[0].across(), step.optional(2)
    require("value" not in step.node.attrs)
    return union(x, fill.across() if fill else between(0, 0)) if step.attr("mode") == "constant" else union(x)


def trilu(step: Step) -> Range:
    """Above the main diagonal alone, each row starts with a zero. That is how a causal mask is made."""
    diagonal = step.optional(1)
    is_causal = step.attr("upper") and diagonal is not None and diagonal.lowest >= 1
    return replace(union(step[0], between(0, 0)), rows=Rows((-1,), 0.0) if is_causal else None)


def scatter(step: Step) -> Range:
    x, updates, reduction = step[0].across(), step[2].across(), step.attr("reduction") or "none"
    if reduction != "add":
        require(reduction != "mul")
        return union(x, updates)
    count = step.count(range(len(step.shape(2))), 2)[1]
    added = times(updates, between(0, count))
    return loosened(plus(x, added), 0, (count + 1) * step.roundoff * (x.size + added.size))


def constant_of_shape(step: Step) -> Range:
    fill = step.attr("value")
    return exactly(fill.array(), fill.dtype).across() if fill else between(0, 0)


def counting(step: Step) -> Range:
    """Range. A float one adds its step again and again, and may so pass its limit."""
    start, limit, stride = (step[k].across() for k in range(3))
    require(start.is_finite and limit.is_finite and stride.is_finite)
    low = start.low if stride.lowest > 0 else np.minimum(start.low, limit.low)
    high = start.high if stride.highest < 0 else np.maximum(start.high, limit.high)
    if step.dtype in INTEGERS:
        return between(low, high)
    error = step.known.span(shape_of(step.node.output, 1)[0])[1] * step.roundoff * np.maximum(-low, high)
    return between(low - error * (stride.lowest <= 0), high + error * (stride.highest >= 0))


def a_size(step: Step) -> Range:
    return between(0, 2.0**62)


def one_hot(step: Step) -> Range:
    return union(step[2].across())


def top_k(step: Step) -> list[Range]:
    x = any_element(step)[0]
    return [x, position(step)]


def position(step: Step) -> Range:
    """An index along an axis, which means nothing if the row holds a NaN."""
    count = step.count(step.from_end([step.attr("axis")]))[1]
    return between(0, max(count - 1, 0), spoilt=step[0].may_be_nan)


def zero_or_one(step: Step) -> Range:
    return between(0, 1, grain=1.0, spoilt=step.node.op == "Hardmax" and step[0].may_be_nan)


def dropout(step: Step) -> list[Range]:
    training = step.optional(2)
    require(step.known.opset >= 7 and (training is None or training.number == 0))
    return [step[0], between(0, 1)]


def resize(step: Step) -> Range:
    """A cubic kernel has negative weights, whose sizes add up to less than 2 on each axis."""
    x, mode = union(step[0].across()), step.attr("mode")
    if step.attr("coordinate_transformation_mode") == "tf_crop_and_resize":
        x = union(x, between(step.attr("extrapolation_value"), step.attr("extrapolation_value")))
    if mode == "nearest":
        return x
    require(x.is_finite and step.dtype not in INTEGERS and not step.attr("exclude_outside"))
    if mode == "cubic":
        require(-1 <= step.attr("cubic_coeff_a") <= 0)
        return between(-4 * x.size, 4 * x.size)
    return loosened(between(x.low, x.high), 2.0**-14)


def uniform(step: Step) -> Range:
    """A random number from a stated interval."""
    return loosened(between(*sorted((step.attr("low"), step.attr("high")))), 4 * step.roundoff)
