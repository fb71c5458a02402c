"""Draw the nodes that a target is asked about: valid ones, with everyday sizes and numbers."""

import math
import random

import drawn_nodes
import numpy as np
import onnx
from drawn_nodes import Node, ints
from onnx import helper, numpy_helper

from graphopt.graph.dtypes import UNSIGNED, DType
from graphopt.graph.records import REDUCTIONS, UNARY
from graphopt.graph.signatures import NUMBERS, data_variable, signature

_COORDINATES = ("half_pixel", "half_pixel", "asymmetric", "asymmetric", "align_corners", "pytorch_half_pixel")
_EQUATIONS = """ij,jk->ik bij,bjk->bik bhqd,bhkd->bhqk bhqk,bhkd->bhqd bqc,bchw->bqhw ij->ji ij->i ij-> i,i-> i,j->ij ii->i
    ij,jk ...ij,...jk->...ik ...i,ij->...j ...ii->...i ij,ij->i ij,ij->ij ij,jk,kl->il bi,oij,bj->bo abc,cd->abd ij,kl->ik
    bhwc,hkc->bhwk IJ,JK->IK i,i ijk->kji"""


class Draw(drawn_nodes.Draw):
    def __init__(self, op, opset, dtype, seed):
        random.Random.__init__(self, f"{op} {opset} {dtype} {seed}")
        self.op, self.opset, self.schema, self.kind, self.type = (
            op,
            opset,
            signature(op, opset),
            "plain",
            dtype,
        )

    def type_of(self, position):
        name = self.schema.formal(position).type
        return self.type if name == data_variable(self.schema) or (self.chance() and self.type in self.schema.types[name]) else super().type_of(position)  # fmt: skip

    def size(self):
        return self.choice((1, 2, 2, 3, 3, 4, 5, 8))

    def shape(self, low=0, high=3):
        rank = self.choice((0, 1, 2, 2, 3, 3, 4, 4, 5)) if low < high == 3 else self.randint(low, high)
        return [self.size() for _ in range(max(rank, low))]

    def floats(self, numbers):
        return np.array(numbers, np.float32)


def _cast(d):
    to, x = d.choice(sorted(NUMBERS - {DType.BFLOAT16})), d.array(d.shape())
    x = abs(x) if to in UNSIGNED else x  # a cast of what a type cannot hold is undefined
    return d.node(x, to=int(to)) if d.op == "Cast" else d.node(x, d.array(d.shape(0, 1), to))


def _unary(d):
    floats = {
        name: d.maybe(d.choice((0.25, 0.5, 2.0))) for name, a in d.schema.attrs.items() if a.kind == "FLOAT"
    }
    flags = d.flags("detect_negative", "detect_positive")
    return d.node(d.array(d.shape()), approximate=d.choice((None, "none", "tanh")), **floats, **flags)


def _slice(d):
    axes, bounds = d.axes(len(shape := d.shape(1)), 1), []
    for size in (shape[axis] for axis in axes):
        start, step = d.randrange(size), d.choice((1, 1, 1, 2, 3, -1, -2)) if d.opset >= 10 else 1
        ends = (
            (d.randint(start + 1, size), 2**63 - 1, 2**31 - 1)
            if step > 0
            else (-size - 1, -(2**63), -(2**63) + 1)
        )
        bounds.append((start - size * d.chance(0.3), d.choice(ends), step))
    starts, ends, steps = map(ints, zip(*bounds, strict=True))
    return d.node(d.array(shape), starts, ends, ints(axes), d.maybe(steps, 1 - (steps == 1).all() / 2))


def _squeeze(d):
    axes = d.axes(len(shape := d.shape(1)), 1)
    for axis in axes:
        shape[axis] = 1
    return d.node(d.array(shape), d.maybe(ints(axes), 0.85))


def _reduction(d):
    shape = d.shape(1)
    axes = d.maybe(ints(d.axes(len(shape), 1)), 0.8)
    return d.node(d.array(shape), axes, **d.flags("keepdims", "noop_with_empty_axes"))


def _gather_elements(d):
    axis = d.axis(len(shape := d.shape(1)))
    sizes = [*shape] if d.chance(0.7) else [d.randint(1, size) for size in shape]
    sizes[axis] = d.size()
    indices = d.positions(sizes, shape[axis])
    indices = indices % shape[axis] if d.chance() else indices
    return d.node(d.array(shape), indices.astype(d.type_of(1).numpy), axis=axis)


def _body(text, shape):
    return onnx.parser.parse_graph("body " + text.replace("T", f"float[{','.join(map(str, shape))}]"))


def _if(d):
    shape = d.shape(1)
    then, other = (helper.make_graph([helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(d.array(shape, DType.FLOAT32))), helper.make_node(op, ["c"], ["r"])], op, [], [helper.make_tensor_value_info("r", DType.FLOAT32, shape)]) for op in ("Exp", "Abs"))  # fmt: skip
    return d.node(np.full(d.choice(((), (1,))), d.chance()), then_branch=then, else_branch=other)


def _loop(d):
    shape, gathers = d.shape(1), d.chance()
    results, more = (", T each", "each = Neg(after)") if gathers else ("", "")
    text = f"(int64 i, bool go, T before) => (bool on, T after{results}) {{ on = Identity(go) after = Sigmoid(before) {more} }}"
    return d.node(ints(d.size()), d.maybe(np.array(True), 0.8), d.array(shape, DType.FLOAT32), count=1 + gathers, body=_body(text, shape))  # fmt: skip


def _scan(d):
    shape, axis = d.shape(1, 2), d.choice((0, 0, 1))
    body = _body(
        "(T before, T item) => (T after, T each) { after = Add(before, item) each = Neg(after) }", shape
    )
    items, back = d.array([*shape[:axis], d.size(), *shape[axis:]], DType.FLOAT32), d.maybe((1,), 0.2)
    axes = (axis,) if axis else None
    return d.node(d.array(shape, DType.FLOAT32), items, count=2, body=body, num_scan_inputs=1, scan_input_axes=axes, scan_output_axes=d.maybe(axes), scan_input_directions=back)  # fmt: skip


def _resize(d):
    count, lead = d.choice((1, 2, 2, 2, 2, 3)), [d.choice((1, 1, 2)), d.size()]
    shape = [*lead, *(d.randint(2, 7) for _ in range(count))]
    factors = d.choice(((2,), (2, 3), (2, 1.5, 0.5, 0.6, 3, 1), (0.5, 0.75)))
    scales = [1, d.choice((1,) * 15 + (2,)), *d.choices(factors, k=count)]
    mode = d.choice((None, "nearest", "linear", "linear", *["cubic"] * (d.opset > 10)))
    if d.opset < 11:
        return d.node(d.array(shape), d.floats(scales), mode=mode)
    kind = d.choice((None, *_COORDINATES, "tf_crop_and_resize", *["half_pixel_symmetric"] * (d.opset >= 19)))
    axes = d.maybe(tuple(k - len(shape) * d.chance(0.2) for k in d.sample(range(2, len(shape)), count)), 0.2 * (d.opset >= 18))  # fmt: skip
    chosen = axes or range(len(shape))
    roi = d.floats([0.25 * (k % len(shape) > 1) for k in chosen] + [d.choice((0.75, 1.25)) if k % len(shape) > 1 else 1 for k in chosen])  # fmt: skip
    absent = d.floats([]) if d.opset < 13 or d.chance(0.1) else None
    sizes = d.maybe(ints([max(round(shape[k] * scales[k]), 1) for k in chosen]))
    return d.node(
        d.array(shape),
        roi if kind == "tf_crop_and_resize" else absent,
        d.floats([scales[k] for k in chosen]) if sizes is None else absent,
        sizes,
        mode=mode,
        axes=axes,
        coordinate_transformation_mode=kind,
        nearest_mode=d.choice((None, "floor", "floor", "ceil", "round_prefer_ceil", "round_prefer_floor")),
        cubic_coeff_a=d.choice((None, -0.75, -0.5)),
        exclude_outside=d.maybe(1, 0.3 * (mode == "cubic")),
        antialias=d.maybe(d.choice((0, 1, 1)), 0.3 * (mode in ("linear", "cubic"))),
        keep_aspect_ratio_policy=d.maybe(d.choice(("stretch", "not_larger", "not_smaller")), 0.6 * (axes is not None and sizes is not None)),
    )  # fmt: skip


def _upsample(d):
    scales = [1.0, 1.0, *d.choices((2.0, 2.0, 3.0), k=2)]
    operand = d.floats(scales) if d.opset >= 9 else None
    return d.node(d.array([1, *d.shape(3, 3)]), operand, scales=tuple(scales), mode=d.choice((None, "nearest", "linear")))  # fmt: skip


def _recurrent(d):
    direction = d.choice((None, "forward", "reverse", "bidirectional"))
    (steps, batch, width, hidden), ways = d.shape(4, 4), 1 + (direction == "bidirectional")
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op] * hidden
    states = [d.array([ways, batch, hidden]) for _ in range(2)] if d.chance() else [None, None]
    return d.node(
        d.array([steps, batch, width]),
        *(d.array([ways, gates, size]) / 4 for size in (width, hidden)),
        d.maybe(d.array([ways, 2 * gates]), 0.8),
        d.maybe(np.array([d.randint(1, steps) for _ in range(batch)], np.int32), 0.15),
        *states,
        d.maybe(d.array([ways, 3 * hidden]), 0.15),
        count=d.choice((1, len(d.schema.outputs))),
        hidden_size=hidden,
        direction=direction,
        linear_before_reset=d.choice((None, 1, 1)),
        clip=d.maybe(0.5, 0.1),
        activations=d.maybe((d.choice(("Relu", "Tanh")),) * ways, 0.7 * (d.op == "RNN")),
    )


def _einsum(d):
    equation, sizes = d.choice(_EQUATIONS.split()), {}
    terms = equation.replace("...", ".").partition("->")[0].split(",")
    return d.node(
        *(d.array([sizes.setdefault(c, d.size()) for c in term]) for term in terms), equation=equation
    )


def _top_k(d):
    axis = d.axis(len(shape := d.shape(1)))
    distinct = (
        np.array(d.sample(range(math.prod(shape)), math.prod(shape))).reshape(shape).astype(d.type.numpy)
    )
    return d.node(distinct, ints([d.randint(1, shape[axis])]), count=2, axis=axis, **d.flags("largest"))


def _gather_nd(d):
    shape = d.shape(1)
    batch = d.randrange(len(shape)) * d.chance(0.3) * (d.opset >= 12)
    depth, rows = d.randint(1, len(shape) - batch), [*shape[:batch], *d.shape(0, 2)]
    lowest = -d.chance(0.7)
    indices = [
        d.randrange(lowest * size, size) for _ in range(math.prod(rows)) for size in shape[batch:][:depth]
    ]
    return d.node(d.array(shape), ints(indices).reshape([*rows, depth]), batch_dims=batch or None)


def _reduction_of(d):
    return d.choice((None, None, "none", "add", "add", "mul", *["max", "min"] * (d.opset >= 18)))


def _scatter_elements(d):
    axis = d.axis(len(shape := d.shape(1)))
    indices = np.argsort(d.array(shape, DType.FLOAT32), axis).take(range(d.randint(1, shape[axis])), axis)
    indices = (indices - shape[axis] * d.chance(0.3) * (d.opset >= 11)).astype(
        d.choice((np.int64, np.int64, np.int32))
    )
    return d.node(d.array(shape), indices, d.array(indices.shape), axis=axis, reduction=_reduction_of(d))


def _scatter_nd(d):
    depth = d.randint(1, len(shape := d.shape(1)))
    places = [*np.ndindex(*shape[:depth])]
    indices = ints(d.sample(places, min(len(places), d.size()))) - ints(shape[:depth]) * d.chance(0.2)
    indices = indices[:, None] if d.chance(0.3) else indices
    return d.node(
        d.array(shape), indices, d.array([*indices.shape[:-1], *shape[depth:]]), reduction=_reduction_of(d)
    )


def _one_hot(d):
    shape, depth = d.shape(), d.size() + 1
    indices = d.choice(
        (d.positions(shape, depth) % depth, d.positions(shape, depth), d.array(shape, DType.INT64))
    )
    values = np.array(d.choice(([0, 1], [0, 1], [2, 5])), d.choice((np.float32, np.int64)))
    return d.node(indices.astype(d.type.numpy), ints(d.choice((depth, [depth]))), values, axis=d.maybe(d.axis(len(shape) + 1)))  # fmt: skip


def _range(d):
    numbers = d.choice(((0, 5, 1), (0, 7, 1), (1, 9, 2), (6, 0, -2), (3, 11, 3)))
    return d.node(*(np.array(x, d.type.numpy) for x in numbers))


def _pool(d):
    count = d.choice((1, 2, 2, 2, 3))
    kernel = d.choices((1, 2, 2, 3, 3), k=count)
    attrs = (
        _window(d, count, kernel)
        | d.flags("ceil_mode", "count_include_pad")
        | {"p": d.choice((None, 1, 2, 3))}
    )
    if attrs["ceil_mode"] and attrs["pads"]:
        attrs["count_include_pad"] = d.choice((0, 1, 1))
    if d.op == "AveragePool" and d.chance(0.15):  # as PyTorch writes `ceil_mode`
        kernel, window = [3] * count, {"strides": (2,) * count, "pads": (1,) * 2 * count}
        attrs = window | {"ceil_mode": 1, "count_include_pad": 1}
    has_indices = d.op == "MaxPool" and d.opset >= 8 and d.chance(0.25)
    image = d.array([d.choice((1, 2)), d.size(), *(d.randint(5, 9) for _ in kernel)])
    return d.node(image, count=1 + has_indices, kernel_shape=tuple(kernel), storage_order=d.maybe(1, 0.2 * has_indices), **attrs)  # fmt: skip


def _window(d, count, kernel):
    mode = d.maybe(d.choice(("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")), 0.4)
    pads = [d.randint(0, size // 2) for size in kernel]
    pads += pads if d.chance(0.7) else [d.randrange(size) for size in kernel]
    return {
        "auto_pad": mode,
        "strides": d.maybe(tuple(d.choices((1, 2, 2, 3), k=count)), 0.7),
        "dilations": d.maybe(tuple(d.choices((1, 2), k=count)), 0.3 * (mode in (None, "NOTSET", "VALID"))),
        "pads": d.maybe(tuple(pads), 0.7 * (mode in (None, "NOTSET"))),
    }


def _conv(d):
    count, group = d.choice((1, 2, 2, 2, 3)), d.choice((1, 1, 1, 2, 4))
    kernel, depth, width = d.choices((1, 2, 3, 3), k=count), d.size(), d.size()
    weights = [depth * group, width] if d.op == "ConvTranspose" else [width * group, depth]
    attrs = _window(d, count, kernel) | {"group": group, "kernel_shape": d.maybe(tuple(kernel), 0.8)}
    shape = [d.choice((1, 2)), depth * group, *(d.randint(5, 8) for _ in kernel)]
    if d.op == "ConvInteger":
        other = d.choice((DType.INT8, DType.UINT8))
        zeros = [d.array([]), d.array([], other)][: d.randrange(3)]
        return d.node(d.array(shape), d.array([*weights, *kernel], other), *zeros, **attrs)
    strides = attrs["strides"] or [1] * count
    extra = d.maybe(tuple(map(d.randrange, strides)), 0.4)
    wanted = d.maybe(tuple(size * step for size, step in zip(shape[2:], strides, strict=True)), 0.1)
    bias = d.maybe(d.array([width * group]))
    return d.node(
        d.array(shape), d.array([*weights, *kernel]), bias, output_padding=extra, output_shape=wanted, **attrs
    )


def _matmul_integer(d):
    (rows, depth, columns), other = d.shape(3, 3), d.choice((DType.INT8, DType.UINT8))
    zeros = [d.array([]), d.array(d.choice(([], [columns])), other)][: d.randrange(3)]
    return d.node(d.array([*d.shape(0, 1), rows, depth]), d.array([depth, columns], other), *zeros)


def _quantizer(d):
    axis = d.axis(len(shape := d.shape(1)))
    sizes = [shape[axis]] if d.opset >= 13 and d.chance(0.4) else d.choice(([], [], [1]))
    small = d.type if d.op == "DequantizeLinear" else d.choice((DType.INT8, DType.UINT8))
    zero = d.maybe(d.array(sizes, small) * (small is not DType.INT32 and d.chance(0.7)), 0.8)
    scale = np.asarray(abs(d.array(sizes, DType.FLOAT32)) / 8 + np.float32(0.0371))
    return d.node(
        d.array(shape), scale, None if zero is None else np.asarray(zero), axis=axis if sizes else None
    )


def _grid_sample(d):
    count, batch = 3 if d.opset >= 20 and d.chance(0.25) else 2, d.choice((1, 2))
    grid = d.array([batch, *d.shape(count, count), count]) * 0.41 + 0.013
    modes = ("linear", "nearest", "cubic") if d.opset >= 20 else ("bilinear", "nearest", "bicubic")
    image = d.array([batch, d.size(), *(d.randint(3, 6) for _ in range(count))])
    padding = d.choice((None, "zeros", "border", "reflection"))
    return d.node(image, np.asarray(grid, d.type.numpy), mode=d.maybe(d.choice(modes), 0.8), padding_mode=padding, **d.flags("align_corners"))  # fmt: skip


def _group_norm(d):
    groups, width = d.shape(2, 2)
    shape = [d.size(), groups * width, *d.shape(1, 3)[:3]]
    return d.node(
        d.array(shape), d.array(shape[1:2]), d.array(shape[1:2]), num_groups=groups, epsilon=d.maybe(0.01)
    )


def _layer_norm(d):
    shape = d.shape(1)
    axis = d.choice((-1, -1, d.axis(len(shape))))
    count = d.choice((1, 1, 1, len(d.schema.outputs)))
    return d.node(d.array(shape), d.array(shape[axis:]), d.maybe(d.array(shape[axis:]), 0.8), count=count, axis=d.maybe(axis, 1 - (axis == -1) / 2), epsilon=d.maybe(0.01), stash_type=d.maybe(1))  # fmt: skip


def _attention(d):
    (batch, queries, keys, groups), width = d.shape(4, 4), d.choice((4, 8))
    heads = groups * d.choice((1, 1, 2))
    shapes = [
        [batch, count, length, width] for count, length in ((heads, queries), (groups, keys), (groups, keys))
    ]
    counts = {"q_num_heads": heads, "kv_num_heads": groups} if d.chance(0.3) else {}
    operands = [d.array([b, n, h * w] if counts else [b, h, n, w]) for b, h, n, w in shapes]
    past = [d.array([batch, groups, 3, width]) for _ in range(2 * d.chance(0.3))]
    sizes = [*d.choice(([], [1, 1], [batch, 1], [batch, heads])), queries, keys + 3 * bool(past)]
    mask = d.maybe(d.array(sizes, d.choice((d.type, DType.BOOL))), 0.7)
    return d.node(*operands, mask, *past, count=3 if past else 1, scale=d.maybe(0.25), is_causal=d.maybe(1, 0.3), softcap=d.maybe(2.0, 0.1), **counts)  # fmt: skip


def _pad(d):
    shape = d.shape(1)
    axes = d.maybe(ints(d.axes(len(shape), 1)), 0.25 * (d.opset >= 18))
    sizes = [shape[k] for k in (range(len(shape)) if axes is None else axes)]
    skipped, amounts = 2 * (len(sizes) > 2 and d.chance()), (0, 1, 1, 2, *[-1] * d.chance(0.25))
    pads = [
        min(d.choice(amounts), size - 1) * (k >= skipped) for _ in range(2) for k, size in enumerate(sizes)
    ]
    mode = d.choice((None, "constant", "edge", "reflect", *["wrap"] * (d.opset >= 19)))
    return d.node(
        d.array(shape),
        ints(pads),
        d.maybe(d.array([]), (0.6 if mode in (None, "constant") else 0.2) * (d.opset >= 11)),
        axes,
        mode=mode,
    )


def _clip(d):
    bounds = sorted((d.array([]) for _ in range(2)), reverse=d.chance(0.1))
    return d.node(d.array(d.shape()), *(d.maybe(bound, 0.75) for bound in bounds))


def _dropout(d):
    extra = [d.floats(0.5), d.maybe(np.array(False))] * (d.opset >= 12 and d.chance())
    return d.node(d.array(d.shape()), *extra, count=1 + (d.opset >= 12 and d.chance(0.3)))


def _stft(d):
    length, parts = d.choice((4, 8)), d.choice(([1], [1], []))
    window, stated = d.choice(((True, True), (True, False), (False, True)))
    signal = d.array([d.size(), 20, *parts])
    return d.node(signal, ints(d.choice((1, 2, 4))), d.maybe(d.array([length]), window), d.maybe(ints(length), stated), **d.flags("onesided"))  # fmt: skip


def _batch_norm(d):
    shape = d.shape(2)
    scale, bias, mean, variance = (d.array(shape[1:2]) for _ in range(4))
    return d.node(
        d.array(shape), scale, bias, mean, abs(variance) + 1, epsilon=d.maybe(0.01), momentum=d.maybe(0.5)
    )


DRAWS = drawn_nodes.DRAWS | {
    **dict.fromkeys(UNARY | {"Swish"}, _unary),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger", "ConvTranspose"), _conv),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantizer),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("Scatter", "ScatterElements"), _scatter_elements),
    **dict.fromkeys(("Identity", "NonZero"), lambda d: d.node(d.array(d.shape()))),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), lambda d: d.node(d.array(d.shape(1)), dtype=d.maybe(1))),
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "CumProd": drawn_nodes.DRAWS["CumSum"],
    "Dropout": _dropout,
    "DynamicQuantizeLinear": lambda d: d.node(d.array(d.shape(1)) * np.float32(0.731), count=3),
    "Einsum": _einsum,
    "EyeLike": lambda d: d.node(d.array(d.shape(2, 2)), k=d.maybe(d.randint(-1, 1))),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "GlobalLpPool": lambda d: d.node(d.array(d.shape(3, 4)), p=d.choice((None, 1, 3))),
    "GridSample": _grid_sample,
    "GroupNormalization": _group_norm,
    "If": _if,
    "Loop": _loop,
    "LRN": lambda d: d.node(d.array(d.shape(4, 4)), size=d.choice((3, 5)), alpha=d.maybe(0.5), bias=d.maybe(2.0)),
    "MatMulInteger": _matmul_integer,
    "OneHot": _one_hot,
    "Pad": _pad,
    "RandomNormal": lambda d: Node(d.op, d.opset, [], {"shape": (2, 3)}),
    "RandomUniform": lambda d: Node(d.op, d.opset, [], {"shape": (2, 3)}),
    "Range": _range,
    "Resize": _resize,
    "STFT": _stft,
    "Scan": _scan,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "TopK": _top_k,
    "Upsample": _upsample,
}  # fmt: skip
del DRAWS["NanToNum"]
