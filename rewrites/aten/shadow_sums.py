"""What stands for torch's reductions, norms and products in the range analysis."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

from graphopt.formats.pt2.calls import described
from graphopt.graph import dims
from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, PRECISION, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import UnknownError, ints_of, numbers, rank_of, require, shape_of
from graphopt.rewrites.aten.codecs import need
from graphopt.rewrites.aten.sketch import Lowerings, Sketch, axis_of, integers, wide

SUMS = Lowerings()
_of = SUMS.of
Axes = int | list[int] | None
_NORMS: dict[float, str] = {1: "ReduceL1", 2: "ReduceL2"}


def _axes(x: Value, dim: Axes) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim or range(rank_of(x))
    return [axis_of(x, k) for k in listed]


def _count(x: Value, dim: Axes) -> Dim:
    return dims.product(shape_of(x)[k] for k in _axes(x, dim))


def _reduced(op: str, s: Sketch, x: Value, dim: Axes, keepdim: bool) -> Value:
    if not x.shape:  # torch lets a 0-dim tensor have an axis
        x, dim, keepdim = s.shaped("Reshape", x, (1,)), 0, False
    return s.op(op, x, integers(_axes(x, dim)), keepdims=int(keepdim))


def _reduction(op: str, s: Sketch, self: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _reduced(op, s, s.cast(self), dim, keepdim)


def _truth(op: str, s: Sketch, self: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    require(dim != [])  # here an empty list reduces nothing
    return _reduced(op, s, s.cast(self, DType.BOOL), dim, keepdim)


@_of("argmax argmin")
def _place(s: Sketch, self: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    row = s.some(self, (_count(self, dim),))
    return s.op("ArgMax", row, axis=0, shape=s.shape, dtype=DType.INT64)


def _extreme(op: str, s: Sketch, self: Value, dim: int, keepdim: bool = False) -> list[Value]:
    return [_reduction(op, s, self, dim, keepdim), _place(s, self, dim)]


_of("sum")(partial(_reduction, "ReduceSum"))
_of("mean")(partial(_reduction, "ReduceMean"))
_of("amax max.default")(partial(_reduction, "ReduceMax"))
_of("amin min.default")(partial(_reduction, "ReduceMin"))
_of("max.dim")(partial(_extreme, "ReduceMax"))
_of("min.dim")(partial(_extreme, "ReduceMin"))
_of("any")(partial(_truth, "ReduceMax"))
_of("all")(partial(_truth, "ReduceMin"))


@_of("prod")
def _prod(s: Sketch, self: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    require(s.dtype not in HALVES)  # they are rounded after each factor
    return _reduction("ReduceProd", s, self, dim, keepdim)


@_of("linalg_vector_norm")
def _vector_norm(s: Sketch, self: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    if ord == math.inf:
        return _reduction("ReduceMax", s, s.op("Abs", self), dim, keepdim)
    return _reduction(_NORMS[ord], s, self, dim, keepdim)


@_of("norm")
def _norm(s: Sketch, self: Value, p: float | None = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    return _vector_norm(s, self, 2 if p is None else p, dim, keepdim)


@_of("linalg_norm.default")
def _linalg_norm(
    s: Sketch, self: Value, ord: float | None = None, dim: Axes = None, keepdim: bool = False
) -> Value:
    require(ord is None or len(_axes(self, dim)) == 1)  # else it is a matrix norm
    return _norm(s, self, ord, dim, keepdim)


@_of("logsumexp")
def _logsumexp(s: Sketch, self: Value, dim: Axes, keepdim: bool = False) -> Value:
    """These are torch's own steps, each rounded to the type."""
    x = s.cast(self)
    powers = s.op("Exp", s.op("Sub", x, _reduced("ReduceMax", s, x, dim, True)))
    total = _reduced("ReduceSum", s, powers, dim, keepdim)
    return s.op("Add", s.op("Log", total), _reduced("ReduceMax", s, x, dim, keepdim))


@_of("var")
def _var(
    s: Sketch,
    self: Value,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Value:
    """The kernel adds up squared distances from a running mean, which lies among the elements."""
    x = s.widened(self)
    gap = s.op("Sub", x, s.rounded(s.some(x), 16))
    total = _reduced("ReduceSum", s, s.op("Mul", gap, gap), dim, keepdim)
    count = s.cast(s.size(_count(x, dim)), x.dtype)
    freedom = s.apply("Max", s.apply("Sub", count, unbiased if correction is None else correction), 0)
    return s.op("Div", s.op("Mul", total, s.between(0, 1.01, x.dtype)), freedom)


@_of("std")
def _std(s: Sketch, **arguments: Any) -> Value:
    return s.op("Sqrt", _var(s, **arguments))


@_of("var_mean")
def _var_mean(s: Sketch, self: Value, **arguments: Any) -> list[Value]:
    variance = _var(s, self, **arguments)
    return [variance, s.unless_infinite(s.rounded(s.some(self, s.shape), 16), variance)]


@_of("cumsum")
def _cumsum(s: Sketch, self: Value, dim: int) -> Value:
    return s.op("CumSum", s.cast(self), s.size(axis_of(self, dim)))


def _softmax(op: str, s: Sketch, self: Value, dim: int, half_to_float: bool = False) -> Value:
    return s.op(op, s.cast(self), axis=axis_of(self, dim))


_of("_softmax softmax")(partial(_softmax, "Softmax"))


@_of("_log_softmax log_softmax")
def _log_softmax(s: Sketch, self: Value, dim: int, half_to_float: bool = False) -> Value:
    result = _softmax("LogSoftmax", s, self, dim)
    if s.dtype not in HALVES:
        return result
    # The kernel rounds the sum, and then its logarithm, to the type.
    total = s.cast(s.size(shape_of(self)[dim]))
    return s.unless_infinite(s.rounded(s.op("Sub", result, s.between(0, 2.0**-6, s.dtype))), total)


@_of("_safe_softmax")
def _safe_softmax(s: Sketch, self: Value, dim: int) -> Value:
    """A row of nothing but -Inf gives zeros."""
    return s.either(_softmax("Softmax", s, s.apply("Max", s.cast(self), -LARGEST[s.dtype]), dim), 0)


@_of("where.self")
def _guarded_softmax(s: Sketch, condition: Value, self: Value, other: Value) -> Value:
    """Core ATen spells `_safe_softmax` as a softmax whose wholly masked rows are replaced."""
    with suppress(UnknownError):
        softmax = _made_by("Softmax", other)
        x, axis = need(softmax.input(0)), softmax.attrs["axis"]
        rows = _made_by("ReduceMax", _made_by("Not", condition).input(0))
        test = _made_by("Equal", _made_by("Not", rows.input(0)).input(0))
        fill = need(test.input(1))
        fill = need(_made_by("Cast", fill).input(0)) if fill.producer else fill
        require(rows.attrs["keepdims"] and ints_of(rows.input(1)) == (axis,) and test.input(0) is x)
        require(x.dtype is s.dtype and fill.shape == () and need(fill.const).array() == -math.inf)
        other = _safe_softmax(s, x, axis)
    return s.op("Where", s.cast(condition, DType.BOOL), s.cast(self), s.cast(other))


def _made_by(op: str, x: Value | None) -> Node:
    node = need(need(x).producer)
    return need(node, node.qualified == op)


def _standardized(s: Sketch, x: Value, count: Dim, eps: float) -> Value:
    """Rows of `count` elements, less their mean and over their deviation.

    torch finds both in one pass, so it may see no variance where there is a little. The range of
    GroupNormalization allows for that.
    """
    row = s.some(s.widened(x), (1, count))
    ones, zeros = (s.cast(n, row.dtype) for n in (1, 0))
    return s.some(s.op("GroupNormalization", row, ones, zeros, epsilon=float(eps), shape=row.shape), s.shape)


def _affine(s: Sketch, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = s.rounded(s.apply("Mul", x, weight)) if weight else x
    return s.apply("Add", x, s.rounded(s.cast(bias, x.dtype))) if bias else x


def _by_channel(s: Sketch, x: Value | None) -> Value | None:
    return x and s.shaped("Reshape", x, (*shape_of(x, 1), *[1] * (len(s.shape) - 2)))


@_of("layer_norm native_layer_norm")
def _layer_norm(
    s: Sketch,
    input: Value,
    normalized_shape: list[Any],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    count = _count(input, [*range(-len(normalized_shape), 0)])
    return _affine(s, _standardized(s, input, count, eps), weight, bias)


@_of("rms_norm")
def _rms_norm(
    s: Sketch,
    input: Value,
    normalized_shape: list[Any],
    weight: Value | None = None,
    eps: float | None = None,
) -> Value:
    x = s.widened(input)
    mean = _reduced("ReduceMean", s, s.op("Mul", x, x), [*range(-len(normalized_shape), 0)], True)
    usual = s.between(2.0 ** (1 - PRECISION[x.dtype]), 2.0 ** (1 - PRECISION[s.dtype]), x.dtype)
    root = s.op("Sqrt", s.apply("Add", mean, usual if eps is None else eps))
    return _affine(s, s.cast(s.op("Mul", x, s.op("Reciprocal", root))), weight, None)


def _is_contiguous(x: Value | None) -> bool:
    shape, strides = shape_of(x), need(need(described(need(x))).strides)
    return all(size == 1 or strides[k] == dims.product(shape[k + 1 :]) for k, size in enumerate(shape))


@_of("group_norm native_group_norm")
def _group_norm(
    s: Sketch,
    input: Value,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    **others: Any,
) -> Value:
    groups = others["num_groups" if "num_groups" in others else "group"]
    count = dims.floor_divide(dims.product(s.shape[1:]), groups)
    result = _standardized(s, input, count, eps)
    # With the channels last, the variance is a difference of two large sums, which may cancel altogether.
    if not _is_contiguous(s.call.input(0)):
        x = s.widened(input)
        gap = s.op("Sub", x, s.rounded(s.some(x), 1 << 14))
        result = s.either(result, s.op("Mul", gap, s.between(0, 1.01 / math.sqrt(eps), x.dtype)))
    return _affine(s, result, _by_channel(s, weight), _by_channel(s, bias))


@_of(
    """_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    batch_norm instance_norm native_batch_norm"""
)
def _batch_norm(
    s: Sketch,
    input: Value,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    training: bool = False,
    use_input_stats: bool = False,
    **_: Any,
) -> Value:
    if training or use_input_stats:
        require(s.dtype not in HALVES)  # the kernel rounds the statistics to the type
        count = dims.product(s.shape[2:]) * (s.shape[0] if training else 1)
        return _affine(s, _standardized(s, input, count, eps), _by_channel(s, weight), _by_channel(s, bias))
    operands = input, weight or 1, bias or 0, need(running_mean), need(running_var)
    widened = (s.cast(x, wide(s.dtype)) for x in operands)
    return s.op("BatchNormalization", *widened, epsilon=float(eps), shape=s.shape)


def _spatial(s: Sketch) -> int:
    """The number in a name such as max_pool2d."""
    return int(next(filter(str.isdigit, s.call.op)))


def _window(s: Sketch, kernel_size: list[int]) -> tuple[int, ...]:
    return (*kernel_size,) * (_spatial(s) if len(kernel_size) == 1 else 1)


@_of(" ".join(f"max_pool{n}d{suffix}" for n in (1, 2, 3) for suffix in ("", "_with_indices")))
def _max_pool(s: Sketch, self: Value, kernel_size: list[int], dilation: Any = (1,), **_: Any) -> Value:
    window = {"kernel_shape": _window(s, kernel_size), "dilations": (*dilation,), "pads": (1,)}
    return s.op("MaxPool", self, shape=s.shape, dtype=None, **window)


@_of("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(
    s: Sketch, self: Value, kernel_size: list[int], padding: Any = (), divisor_override: Any = None, **_: Any
) -> Value:
    require(divisor_override is None and s.dtype in FLOATS)
    return s.op("AveragePool", self, kernel_shape=_window(s, kernel_size), pads=(*padding,), shape=s.shape)


@_of("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_avg_pool(s: Sketch, self: Value, output_size: Any) -> Value:
    spatial = _spatial(s)
    if s.shape[-spatial:] == (1,) * spatial:
        return _reduced("ReduceMean", s, self, [*range(-spatial, 0)], True)
    pooled = s.op("AveragePool", self, kernel_shape=numbers(shape_of(self)[-spatial:]), shape=s.shape)
    return s.rounded(pooled)


@_of("bmm dot matmul mm mv")
def _matmul(s: Sketch, self: Value, **others: Value) -> Value:
    (other,) = others.values()
    return s.op("MatMul", s.cast(self), s.cast(other), shape=s.shape)


@_of("linear")
def _linear(s: Sketch, input: Value, weight: Value, bias: Value | None = None) -> Value:
    require(rank_of(weight) == 2)
    rows = (1,) * (rank_of(input) == 1)
    x = s.shaped("Reshape", input, rows + shape_of(input))
    result = s.op("Gemm", x, weight, bias, transB=1, shape=rows + s.shape)
    if bias and s.dtype in HALVES:  # the product may be rounded before the bias is added
        result = s.either(result, s.op("Add", s.op("Gemm", x, weight, transB=1, shape=result.shape), bias))
    return s.shaped("Reshape", result, s.shape)


@_of("addmm baddbmm")
def _addmm(s: Sketch, self: Value, beta: float = 1, alpha: float = 1, **factors: Value) -> Value:
    """A kernel may scale a factor first. With a `beta` of 0 it does not read `self`."""
    require(abs(alpha) <= 1 and (s.dtype not in HALVES or (alpha == 1 and beta in (0, 1))))
    a, b = (factors[name] for name in sorted(factors))
    return s.op("Gemm", a, b, self if beta else None, alpha=float(alpha), beta=float(beta), shape=s.shape)


@_of("outer")
def _outer(s: Sketch, self: Value, vec2: Value) -> Value:
    return s.op("Mul", s.op("Unsqueeze", s.cast(self), integers([1])), s.cast(vec2))


@_of("einsum")
def _einsum(s: Sketch, equation: str, tensors: list[Value], path: Any = None) -> Value:
    result = s.op("Einsum", *map(s.cast, tensors), equation=equation, shape=s.shape)
    return s.rounded(result) if s.dtype in HALVES else result


@_of("conv1d conv2d conv3d convolution")
def _conv(
    s: Sketch,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    padding: Any = (),
    groups: int = 1,
    transposed: bool = False,
    **_: Any,
) -> Value:
    require(not (transposed and s.dtype in HALVES))  # overlapping windows are added up in the type
    batch = (1,) * (rank_of(input) < rank_of(weight))
    x, pads = s.shaped("Reshape", input, batch + shape_of(input)), (int(padding != "valid" and any(padding)),)
    op = "ConvTranspose" if transposed else "Conv"
    result = s.op(op, x, weight, bias, group=groups, pads=pads, shape=batch + s.shape)
    if bias and s.dtype in HALVES:  # the product may be rounded before the bias is added
        bare = s.op(op, x, weight, group=groups, pads=pads, shape=result.shape)
        result = s.either(result, s.op("Add", bare, s.some(bias)))
    return s.shaped("Reshape", result, s.shape)


_of("conv_transpose1d conv_transpose2d conv_transpose3d")(partial(_conv, transposed=True))


@_of("_scaled_dot_product_flash_attention_for_cpu scaled_dot_product_attention")
def _attention(
    s: Sketch,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """The kernel adds the values up before it divides by the sum of their weights."""
    require(dropout_p == 0)
    q, k, v = map(s.widened, (query, key, value))
    result = s.op("Attention", q, k, v, attn_mask, scale=float(scale or 1), shape=s.shape)
    return s.unless_infinite(result, s.apply("Mul", v, s.size(2 * shape_of(value)[-2])))
