"""How a wish passes back through reductions, products, normalizations and windows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.operands import Operands, Rule

#: Logits are taken to differ by no more than this, so that a saturated softmax keeps a slope.
_SPREAD = 200.0


def _reduction(slope: Callable[[Array, Array], Any]) -> Rule:
    """`slope` takes the operand and the result, which has the operand's rank."""

    def rule(x: Operands, wish: Array, k: int) -> Any:
        if k:
            return None
        rank = len(x.shape(0))
        axes = x.integers(1, "axes") or range(2 * x.call.op.startswith("Global"), rank)
        folded = {axis % rank for axis in axes}
        shape = [1 if axis in folded else size for axis, size in enumerate(x.shape(0))]
        return wish.reshape(shape) * slope(x[0], x.result.reshape(shape))

    return rule


def _matmul(x: Operands, wish: Array, k: int) -> Any:
    a, b = x[0], x[1]
    if b.ndim == 1:
        b, wish = b[:, None], wish[..., None]
    if a.ndim == 1:
        a, wish = a[None], wish[..., None, :]
    if k == 0:
        return wish @ b.swapaxes(-1, -2)
    found = a.swapaxes(-1, -2) @ wish
    return found[..., 0] if len(x.shape(1)) == 1 else found


def _gemm(x: Operands, wish: Array, k: int) -> Any:
    if k == 2:
        return wish * x.attr("beta", 1.0)
    flips = x.attr("transA", 0), x.attr("transB", 0)
    other = x[1 - k].T if flips[1 - k] else x[1 - k]
    found = x.attr("alpha", 1.0) * (other.T @ wish if k else wish @ other.T)
    return found.T if flips[k] else found


def _einsum(x: Operands, wish: Array, k: int) -> Any:
    left, result = x.attr("equation").replace(" ", "").split("->")
    terms = left.split(",")
    operands = [np.ones(x.shape(k)) if j == k else x[j] for j in range(len(terms))]
    return np.einsum(f"{left},{result}->{terms[k]}", *operands, wish)


def _softmax(x: Operands, wish: Array, _: int) -> Any:
    rank = len(x.shape(0))
    axes = x.attr("axis", -1) if x.call.opset >= 13 else tuple(range(x.attr("axis", 1) % rank, rank))
    shares = np.exp(np.maximum(x[0] - x[0].max(axes, keepdims=True), -_SPREAD))
    shares /= shares.sum(axes, keepdims=True)
    if x.call.op == "LogSoftmax":
        return wish - shares * wish.sum(axes, keepdims=True)
    return shares * (wish - (shares * wish).sum(axes, keepdims=True))


def _standardized(x: Array, wish: Array, axes: tuple[int, ...], epsilon: float, centers: bool = True) -> Any:
    if centers:
        x, wish = x - x.mean(axes, keepdims=True), wish - wish.mean(axes, keepdims=True)
    power = (x * x).mean(axes, keepdims=True) + epsilon
    return (wish - x * (wish * x).mean(axes, keepdims=True) / power) / np.sqrt(power)


def _layer_norm(x: Operands, wish: Array, k: int) -> Any:
    axes = tuple(range(x.attr("axis", -1) % wish.ndim, wish.ndim))
    centers = x.call.op == "LayerNormalization"
    return None if k else _standardized(x[0], wish * x[1], axes, x.attr("epsilon", 1e-5), centers)


def _per_channel(numbers: Array, wish: Array) -> Any:
    return wish * numbers.reshape(-1, *[1] * (wish.ndim - 2))


def _instance_norm(x: Operands, wish: Array, k: int) -> Any:
    axes = tuple(range(2, wish.ndim))
    return None if k else _standardized(x[0], _per_channel(x[1], wish), axes, x.attr("epsilon", 1e-5))


def _batch_norm(x: Operands, wish: Array, k: int) -> Any:
    return None if k else _per_channel(x[1] / np.sqrt(x[4] + x.attr("epsilon", 1e-5)), wish)


def _cumulative_sum(x: Operands, wish: Array, k: int) -> Any:
    axis = x.integers(1)[0]
    sums = wish.cumsum(axis) if x.attr("reverse") else np.flip(np.flip(wish, axis).cumsum(axis), axis)
    return None if k else sums - wish * x.attr("exclusive", 0)


def _taps(x: Operands, kernel: Sequence[int]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield each place in a window, the elements that it reads, and the results that they go to."""
    sizes, counts, ones = x.shape(0)[2:], x.result.shape[2:], [1] * len(kernel)
    strides, dilations = x.attr("strides", ones), x.attr("dilations", ones)
    pads = [*x.attr("pads", [0] * len(kernel))]
    if x.attr("auto_pad", "").startswith("SAME"):
        for axis, size in enumerate(sizes):
            total = max(
                (counts[axis] - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - size, 0
            )
            pads[axis] = (total + (x.attr("auto_pad") == "SAME_LOWER")) // 2
    for tap in itertools.product(*map(range, kernel)):
        read, written = [], []
        for axis, stride in enumerate(strides):
            offset = tap[axis] * dilations[axis] - pads[axis]
            first = max(-(offset // stride), 0)
            stop = max(min(math.ceil((sizes[axis] - offset) / stride), counts[axis]), first)
            read.append(slice(first * stride + offset, stop * stride + offset, stride))
            written.append(slice(first, stop))
        yield (..., *tap), (..., *read), (..., *written)


def _conv(x: Operands, wish: Array, k: int) -> Any:
    if k:
        return None
    found, weights, groups = np.zeros(x.shape(0)), x[1], x.attr("group", 1)
    for tap, read, written in _taps(x, weights.shape[2:]):
        matrices = weights[tap].reshape(groups, -1, weights.shape[1]).swapaxes(1, 2)
        part = wish[written].reshape(len(wish), groups, len(weights) // groups, -1)
        found[read] += (matrices @ part).reshape(found[read].shape)
    return found


def _pool(x: Operands, wish: Array, _: int) -> Any:
    found, operand, result, kernel = np.zeros(x.shape(0)), x[0], x.result, x.attr("kernel_shape")
    for _tap, read, written in _taps(x, kernel):
        share = operand[read] == result[written] if x.call.op == "MaxPool" else 1 / math.prod(kernel)
        found[read] += wish[written] * share
    return found


LAYERS: dict[str, Rule] = {
    **dict.fromkeys(["ReduceMax", "ReduceMin", "GlobalMaxPool"], _reduction(np.equal)),
    **dict.fromkeys(["ReduceMean", "GlobalAveragePool"], _reduction(lambda x, y: y.size / x.size)),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _layer_norm),
    **dict.fromkeys(["AveragePool", "MaxPool"], _pool),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "InstanceNormalization": _instance_norm,
    "MatMul": _matmul,
    "ReduceL1": _reduction(lambda x, _: np.sign(x)),
    "ReduceL2": _reduction(np.divide),
    "ReduceLogSum": _reduction(lambda _, y: np.exp(-y)),
    "ReduceLogSumExp": _reduction(lambda x, y: np.exp(x - y)),
    "ReduceProd": _reduction(lambda x, y: np.where(x == 0, 1, y / x)),
    "ReduceSum": _reduction(lambda x, y: 1.0),
    "ReduceSumSquare": _reduction(lambda x, _: 2 * x),
}
