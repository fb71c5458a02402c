"""How a wish passes back through operators that only move elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.operands import Operands, Rule


def _moved(move: Callable[[Operands, Array], Array]) -> Rule:
    """Move the elements' numbers as the operator moves the elements. The number 0 stands for padding."""

    def rule(x: Operands, wish: Array, k: int) -> Any:
        if k:
            return None
        size = math.prod(x.shape(0))
        origins = move(x, np.arange(1, size + 1).reshape(x.shape(0)))
        return np.bincount(np.ravel(origins), wish.ravel(), size + 1)[1:].reshape(x.shape(0))

    return rule


def _along(axis: int, array: Array, part: slice) -> Array:
    return array[(*[slice(None)] * (axis % array.ndim), part)]


def _slice(x: Operands, array: Array) -> Array:
    starts, ends = x.integers(1, "starts"), x.integers(2, "ends")
    axes, steps = x.integers(3, "axes") or range(len(starts)), x.integers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        array = _along(axis, array, slice(start, end, step))
    return array


def _split(x: Operands, array: Array) -> Array:
    axis = x.attr("axis", 0)
    size = x.result.shape[axis]
    start = sum(x.integers(1, "split")[: x.position]) or x.position * -(
        -array.shape[axis] // len(x.call.outputs)
    )
    return _along(axis, array, slice(start, start + size))


def _pad(x: Operands, array: Array) -> Array:
    pads, widths = x.integers(1, "pads"), [(0, 0)] * array.ndim
    for k, axis in enumerate(x.integers(3) or range(array.ndim)):
        widths[axis] = pads[k], pads[k + len(pads) // 2]
    return np.asarray(np.pad(array, widths, x.attr("mode", "constant")))


def _concat(x: Operands, wish: Array, k: int) -> Array:
    axis = x.attr("axis", 0)
    start = sum(x.shape(j)[axis] for j in range(k))
    return _along(axis, wish, slice(start, start + x.shape(k)[axis]))


def _triangle(x: Operands, array: Array) -> Array:
    return (np.triu if x.attr("upper", 1) else np.tril)(array, sum(x.integers(1)))


def _top(x: Operands, array: Array) -> Array:
    axis = x.attr("axis", -1)
    order = np.argsort(-x[0] if x.attr("largest", 1) else x[0], axis, kind="stable")
    return np.take_along_axis(array, _along(axis, order, slice(x.result.shape[axis])), axis)


def _resize(x: Operands, array: Array) -> Array:
    """Every mode is taken for the nearest neighbour."""
    for axis, size in enumerate(x.result.shape):
        array = array.take(np.arange(size) * array.shape[axis] // size, axis)
    return array


MOVEMENT: dict[str, Rule] = {
    "Concat": _concat,
    "Expand": lambda x, wish, k: None if k else wish,
    "Gather": _moved(lambda x, array: array.take(x[1].astype(int), x.attr("axis", 0))),
    "GatherElements": _moved(lambda x, array: np.take_along_axis(array, x[1].astype(int), x.attr("axis", 0))),
    "Pad": _moved(_pad),
    "Resize": _moved(_resize),
    "Slice": _moved(_slice),
    "Split": _moved(_split),
    "Tile": _moved(lambda x, array: np.tile(array, x.integers(1))),
    "TopK": _moved(_top),
    "Transpose": _moved(lambda x, array: array.transpose(x.attr("perm"))),
    "Trilu": _moved(_triangle),
}
