"""Draw single nodes with their inputs: valid ones, and ones that are slightly wrong."""

import math
import random
from dataclasses import dataclass, field, replace

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, DType
from graphopt.graph.records import BROADCASTING, RECORDS, REDUCTIONS, UNARY
from graphopt.graph.signatures import MOVED, NUMBERS, schema, signature
from graphopt.graph.vendors import vendor_schema

#: The newest opset that onnxruntime 1.32 loads.
_LAST_OPSET = 28
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0)
_EDGES = (*_SPECIAL, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 0.1, 1 / 3, 6e-8, 1e-40, 5e-324, 127.9, -128.9, 255.5, 65519.99,
          65520, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, -(2.0**63), 1e30, 1 + 2.0**-11 + 2.0**-30, 1 + 2.0**-8 + 2.0**-30)  # fmt: skip
_WIDE_INTEGERS = (257, 2049, 2**24 + 1, 2**31, 2**32 + 1, 2**30 + 2**22 + 1, 2**53 + 1, 2**60 + 2**36 + 1)
_FACTORS = (0.0, 1.0, 0.5, 2.0, -1.0, -1.5, 0.25)
#: The integer attributes that are no flags.
_COUNTS = ("axis", "blocksize", "group", "num_outputs", "p")
_PADDINGS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Node:
    """What `MOVED` lists is an input in every opset, as it is in memory."""

    op: str
    opset: int
    inputs: list
    attrs: dict = field(default_factory=dict)
    count: int = 1
    options: tuple = ()
    #: Whether no element is so large or so small that the range of its type matters.
    is_moderate: bool = True

    def __str__(self):
        shown = (x if x is None else f"{x.dtype}{[*x.shape]}{x.ravel()[:8].tolist()}" for x in self.inputs)
        return f"{self.op}-{self.opset}({', '.join(map(str, shown))}) {self.attrs} {self.options or ''}"

    def input(self, position):
        return self.inputs[position] if position < len(self.inputs) else None


def edges(dtype):
    """The values of a type at which operators tend to differ."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array([*_EDGES, LARGEST[dtype], -LARGEST[dtype]]).astype(dtype.numpy)
    if dtype is DType.BOOL:
        return np.array([False, True])
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    numbers = (low, low + 1, high, high - 1, 0, 1, -1, 2, -3, 7, *_WIDE_INTEGERS)
    return np.array([n for n in numbers if low <= n <= high], dtype.numpy)


def ints(numbers):
    return np.array(numbers, np.int64)


class Draw(random.Random):
    def __init__(self, op, seed):
        super().__init__(f"{op} {seed}")
        self.op, opsets = op, [n for n in range(7, _LAST_OPSET + 1) if signature(op, n)]
        self.opset = self.choice(opsets or [21])
        self.schema = vendor_schema(*op.rpartition(".")[::2]) or signature(
            op if opsets else "Softplus", self.opset
        )
        self.kind = self.choice(("plain", "plain", "special", "edge"))
        self.type = self.type_of(1 if op == "Where" else 0)

    def type_of(self, position):
        """Mostly a type for which onnxruntime has a kernel."""
        name = self.schema.formal(position).type
        allowed = self.schema.types[name] & NUMBERS
        options = sorted(allowed & self.schema.cpu.get(name, allowed) or allowed)
        if DType.FLOAT32 in options and self.chance(0.4):
            return DType.FLOAT16 if DType.FLOAT16 in allowed and self.chance(0.25) else DType.FLOAT32
        return self.choice(options)

    def chance(self, share=0.5):
        return self.random() < share

    def maybe(self, given, share=0.5):
        return given if self.chance(share) else None

    def flags(self, *names):
        return {name: self.choice((None, 0, 1, 1)) for name in names}

    def size(self):
        return 0 if self.chance(0.07) else self.choice((1, 1, 2, 2, 3, 3, 4))

    def length(self):
        """Some vectors are long enough for both a kernel's vector body and its scalar tail."""
        return self.choice((7, 13, 19, 67))

    def shape(self, low=0, high=3):
        return [self.size() for _ in range(self.randint(low, high))]

    def within(self, shape):
        """A shape that broadcasts to this one."""
        return [size if self.chance(0.7) else 1 for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        return self.randrange(-rank, rank) if rank else 0

    def axes(self, rank, least=0):
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [axis - rank * self.chance() for axis in chosen]

    def array(self, shape, dtype=None):
        dtype, count = dtype or self.type, math.prod(shape)
        if self.kind == "edge" or dtype is DType.BOOL:
            pool = edges(dtype)
            return pool[ints(self.choices(range(len(pool)), k=count))].reshape(shape)
        if dtype in INTEGERS:
            numbers = self.choices(range(-6 if dtype.numpy.kind == "i" else 0, 7), k=count)
        else:
            share = 0.25 * (self.kind == "special")
            numbers = [
                self.choice(_SPECIAL) if self.chance(share) else self.randint(-12, 12) / 4
                for _ in range(count)
            ]
        return np.array(numbers).astype(dtype.numpy).reshape(shape)

    def positions(self, shape, size):
        return ints([self.axis(size) for _ in range(math.prod(shape))]).reshape(shape)

    def node(self, *inputs, count=1, **attrs):
        attrs = {
            name: given for name, given in attrs.items() if given is not None and name in self.schema.attrs
        }
        inputs = [*inputs[: None if self.schema.inputs[-1].option == "*" else len(self.schema.inputs)]]
        while inputs[-1] is None:
            inputs.pop()
        return Node(self.op, self.opset, inputs, attrs, count, is_moderate=self.kind != "edge")


def _unary(d):
    floats = {
        name: d.maybe(d.choice(_FACTORS), 0.7) for name, a in d.schema.attrs.items() if a.kind == "FLOAT"
    }
    words = {"approximate": d.choice((None, "none", "tanh")), "to": int(d.choice(sorted(NUMBERS)))}
    shape = [d.length()] if d.chance(0.8) else d.shape()
    return d.node(d.array(shape), **floats, **words, **d.flags("detect_negative", "detect_positive"))


def _broadcasting(d):
    shape, formals = [d.length()] if d.chance(0.3) else d.shape(), d.schema.inputs
    count = d.randint(1, 3) if formals[-1].option == "*" else len(formals)
    types = {"T": d.type} if "T" in d.schema.types else {}
    whole = d.randrange(count)
    inputs = [
        d.array(
            shape if k == whole else d.within(shape), types.setdefault(d.schema.formal(k).type, d.type_of(k))
        )
        for k in range(count)
    ]
    if d.op in ("Div", "Mod") and d.type in INTEGERS:  # the processor traps on these
        inputs[1][inputs[1] == 0] = 3
        inputs[0][inputs[0] == np.iinfo(d.type.numpy).min] = 0
    return d.node(*inputs, fmod=d.choice((None, 1, 1)), direction=d.choice(("LEFT", "RIGHT")))


def _reduction(d):
    shape = d.shape()
    axes = d.maybe(ints(d.axes(len(shape))), 0.8)
    return d.node(d.array(shape), axes, **d.flags("keepdims", "noop_with_empty_axes"))


def _along_axis(d):
    shape = d.shape(1)
    return d.node(d.array(shape), axis=d.maybe(d.axis(len(shape)), 0.8), p=d.choice((None, 1, 2)), **d.flags("keepdims", "select_last_index"))  # fmt: skip


def _window(d, count):
    mode = d.maybe(d.choice(_PADDINGS), 0.4)
    return {
        "auto_pad": mode,
        "strides": d.maybe(tuple(d.choices((1, 2, 3), k=count)), 0.6),
        "dilations": d.maybe(tuple(d.choices((1, 2), k=count)), 0.4),
        "pads": d.maybe(
            tuple(d.choices((0, 0, 1, 1, 2), k=2 * count)), 0.7 if mode in (None, "NOTSET") else 0.1
        ),
    }


def _image(d):
    """The spatial sizes and a kernel."""
    count = d.choice((1, 1, 1, 2, 2, 3))
    return [d.size() + (d.randrange(4) if count == 1 else d.chance(0.7)) for _ in range(count)], d.choices((1, 2, 2, 3)[: 5 - count], k=count)  # fmt: skip


def _few(d):
    return d.choice((1,) * 12 + (2,) * 5 + (0,))


def _pool(d):
    image, kernel = _image(d)
    attrs = _window(d, len(image)) | d.flags("ceil_mode", "count_include_pad", "storage_order")
    if attrs["pads"]:
        attrs["pads"] = tuple(
            min(amount, size - 1) for amount, size in zip(attrs["pads"], kernel * 2, strict=True)
        )
    return d.node(d.array([_few(d), _few(d), *image]), kernel_shape=tuple(kernel), **attrs)


def _conv(d):
    (image, kernel), group, depth, width = _image(d), d.choice((1, 1, 2)), _few(d), _few(d)
    weights = [width * group, depth] if d.op == "Conv" else [depth * group, width]
    return d.node(
        d.array([_few(d), depth * group, *image]),
        d.array([*weights, *kernel]),
        d.maybe(d.array([width * group])),
        group=group,
        kernel_shape=d.maybe(tuple(kernel)),
        output_padding=d.maybe(tuple(d.choices((0, 0, 1, 2), k=len(image))), 0.3),
        output_shape=d.maybe(tuple(size + d.randrange(5) for size in image), 0.3),
        **_window(d, len(image)),
    )


def _matmul(d):
    batch, depth = d.shape(0, 2), d.size()
    a = [depth] if d.chance(0.2) else [*d.within(batch), d.size(), depth]
    return d.node(d.array(a), d.array([depth] if d.chance(0.2) else [*d.within(batch), depth, d.size()]))


def _gemm(d):
    (rows, depth, columns), flags = d.shape(3, 3), d.flags("transA", "transB")
    a, b = [rows, depth][:: -1 if flags["transA"] else 1], [depth, columns][:: -1 if flags["transB"] else 1]
    c = d.maybe(d.array(d.within([rows, columns])), 0.7 if d.opset >= 11 else 1)
    return d.node(d.array(a), d.array(b), c, alpha=d.maybe(d.choice(_FACTORS)), beta=d.maybe(d.choice((0.0, *_FACTORS))), **flags)  # fmt: skip


def _layer_norm(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    scale, bias = (d.array(d.choice((shape[axis:], d.within(shape)))) for _ in range(2))
    return d.node(d.array(shape), scale, d.maybe(bias), axis=axis, epsilon=d.choice((None, 0.5, 0.0)), stash_type=d.maybe(1))  # fmt: skip


def _channel_norm(d):
    shape = d.shape(2 + (d.op != "BatchNormalization"), 4)
    operands = [d.array(shape[1:2]) for _ in range(4)]
    return d.node(d.array(shape), *operands[:3], abs(operands[3]), epsilon=d.choice((None, 0.5, 0.0)), momentum=d.maybe(0.5))  # fmt: skip


def _reshape(d):
    shape = d.shape()
    target = d.sample(shape, len(shape)) if d.chance() else [*shape]
    if len(target) > 1 and d.chance():
        target[-2:] = [target[-2] * target[-1]]
    target.insert(d.randint(0, len(target)), 1) if d.chance(0.3) else None
    target = [0 if shape[k : k + 1] == [size] and d.chance(0.3) else size for k, size in enumerate(target)]
    if target and d.chance():
        target[d.randrange(len(target))] = -1
    return d.node(d.array(shape), ints(target), allowzero=d.choice((None, 0, 1)))


def _squeeze(d):
    shape = d.shape(0, 4)
    return d.node(d.array(shape), d.maybe(ints([k for k in d.axes(len(shape), 1) if shape[k] == 1]), 0.8))


def _unsqueeze(d):
    axes = d.axes(rank := d.randint(1, 4), 1)
    return d.node(d.array(d.shape(rank - len(axes), rank - len(axes))), ints(axes))


def _concat(d):
    axis = d.axis(len(shape := d.shape(1)))
    pieces = []
    for _ in range(d.randint(1, 3)):
        shape[axis] = d.size()
        pieces.append(d.array(shape))
    return d.node(*pieces, axis=axis)


def _split(d):
    axis, sizes = d.axis(len(shape := d.shape(1))), d.shape(1)
    shape[axis], listed = sum(sizes), d.maybe(ints(sizes))
    stated = len(sizes) if listed is None else None
    return d.node(d.array(shape), listed, count=len(sizes), axis=axis, num_outputs=stated)


def _slice(d):
    axes = d.axes(len(shape := d.shape(1)), 1)
    far = (2**31 - 1, 2**63 - 1, -(2**63), -(2**31), 100, -100)
    starts, ends = (
        ints([d.choice(far) if d.chance(0.3) else d.randint(-5, 5) for _ in axes]) for _ in range(2)
    )
    if d.chance(0.4):
        starts = ints([d.choice((0, -1, 1)) for _ in axes])
    steps = d.maybe(ints(d.choices((1, 2, -1, -1, -2, 3, *far[:2]), k=len(axes))), 0.7 * (d.opset >= 10))
    return d.node(d.array(shape), starts, ends, d.maybe(ints(axes), 0.7), steps)


def _gather(d):
    axis = d.axis(len(shape := d.shape(1)))
    sizes = d.shape(0, 2) if d.op == "Gather" else [d.randint(min(size, 1), size) for size in shape]
    return d.node(d.array(shape), d.positions(sizes, shape[axis]).astype(d.type_of(1).numpy), axis=axis)


def _scatter_nd(d):
    depth, rows = d.randint(0, len(shape := d.shape(1))), d.shape(0, 2)
    indices = ints([d.axis(size) for _ in range(math.prod(rows)) for size in shape[:depth]])
    return d.node(d.array(shape), indices.reshape([*rows, depth]), d.array(rows + shape[depth:]), reduction=d.maybe("none"))  # fmt: skip


def _pad(d):
    shape = d.shape(1)
    axes = d.maybe(ints(d.axes(len(shape), 1)), 0.4 * (d.opset >= 18))
    amounts = d.choices((0, 0, 0, 1, 1, 2, 4, -1, -1, -2), k=2 * len(shape if axes is None else axes))
    mode = d.choice((None, "constant", "edge", "reflect", *["wrap"] * (d.opset >= 19)))
    return d.node(d.array(shape), ints(amounts), d.maybe(d.array([]), 0.5 * (d.opset >= 11)), axes, mode=mode)


def _blocks(d):
    block, (height, width) = d.choice((1, 2, 2, 3)), (_few(d), _few(d))
    sizes = (
        [_few(d) * block**2, height, width]
        if d.op == "DepthToSpace"
        else [_few(d), height * block, width * block]
    )
    return d.node(d.array([_few(d), *sizes]), blocksize=block, mode=d.choice((None, "DCR", "CRD")))


def _clip(d):
    bounds = [d.maybe(d.array(d.choice(([], [], [1]))), 0.7 * (d.opset >= 11)) for _ in range(2)]
    return d.node(d.array([d.length()]), *bounds)


def _dropout(d):
    extra = [np.array(0.5, np.float32), d.maybe(np.array(d.chance(0.3)))] * (d.opset >= 12)
    has_mask = d.opset >= 12 and not extra[1] and d.chance()  # in training it is random
    return d.node(d.array(d.shape()), *extra, count=1 + has_mask, seed=d.maybe(1))


def _quantizer(d):
    axis = d.axis(len(shape := d.shape(1)))
    sizes = [shape[axis]] if d.opset >= 13 and d.chance() else d.choice(([], [1]))
    small = d.choice((DType.INT8, DType.UINT8))
    x = d.array(shape, small if d.op == "DequantizeLinear" else DType.FLOAT32)
    scale = np.array(d.choices((0.03125, 0.5, 2), k=math.prod(sizes)), np.float32).reshape(sizes)
    return d.node(x, scale, d.maybe(d.array(sizes, small), 0.8), axis=axis)


def _reverse_sequence(d):
    shape, time = d.shape(2), d.randrange(2)
    lengths = ints([d.randint(0, shape[time]) for _ in range(shape[1 - time])])
    return d.node(d.array(shape), lengths, time_axis=time, batch_axis=1 - time)


def _shaped(make, low=0, high=3):
    """For an operator whose other operands and attributes follow from its first one's shape."""

    def draw(d):
        *inputs, attrs = make(d, shape := d.shape(low, high))
        return d.node(d.array(shape), *inputs, **attrs)

    return draw


def _expand(d):
    shape = d.shape()
    return d.node(d.array(d.within(shape)), ints(d.choice((shape, d.within(shape)))))


DRAWS = {
    **dict.fromkeys((*UNARY, "NanToNum"), _unary),
    **dict.fromkeys(BROADCASTING, _broadcasting),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("ArgMax", "ArgMin", "Flatten", "Hardmax", "LogSoftmax", "LpNormalization", "Softmax"), _along_axis),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _channel_norm),
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), _blocks),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _shaped(lambda d, s: [{}], 3, 4)),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("Shape", "Size"), _shaped(lambda d, s: [{end: d.maybe(d.randint(-5, 5)) for end in ("start", "end")}])),
    "CastLike": _shaped(lambda d, s: [d.array(d.shape(), d.type_of(1)), {}]),
    "Clip": _clip,
    "Concat": _concat,
    "ConstantOfShape": lambda d: d.node(ints(d.shape()), value=d.maybe(d.array([1], d.choice(sorted(NUMBERS))), 0.8)),
    "CumSum": _shaped(lambda d, s: [ints(d.axis(len(s))), d.flags("exclusive", "reverse")], 1),
    "Dropout": _dropout,
    "Expand": _expand,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "PRelu": _shaped(lambda d, s: [d.array(d.within(s)), {}]),
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _shaped(lambda d, s: [ints([_few(d) + d.chance(0.3) for _ in s]), {}]),
    "Transpose": _shaped(lambda d, s: [{"perm": d.maybe(tuple(d.sample(range(len(s)), len(s))) or None, 0.8)}], 0, 4),
    "Trilu": _shaped(lambda d, s: [d.maybe(ints(d.randint(-4, 4))), d.flags("upper")], 2),
    "Unsqueeze": _unsqueeze,
}  # fmt: skip


def _by_heads(d, is_flat, batch, heads, length, width):
    return d.array([batch, length, heads * width] if is_flat else [batch, heads, length, width])


def _attention(d):
    """Small, since each element is a sum of sums. Large numbers would overflow in the scores."""
    d.kind, d.type = d.choice(("plain", "plain", "special")), DType.FLOAT32
    batch, queries, keys, groups, each, width = (d.randint(1, 2) for _ in range(6))
    old, is_flat, heads = d.choice((0, 0, 1)), d.chance(), groups * each
    operands = [
        _by_heads(d, is_flat, batch, *sizes, width) for sizes in ((heads, queries), *[(groups, keys)] * 2)
    ]
    past = [d.array([batch, groups, old, width]) for _ in range(2 * old)]
    mask = d.maybe(
        d.array(
            [*d.choice(([], [batch, 1], [1, heads])), queries, keys + old], d.choice((d.type, DType.BOOL))
        ),
        0.7,
    )
    counts = {"q_num_heads": heads, "kv_num_heads": groups} if is_flat else {}
    windows = {f"{side}_window_size": d.maybe(d.randint(-1, 1), 0.3) for side in ("left", "right")}
    lengths = d.maybe(ints([d.randint(0, keys) for _ in range(batch)]), 0.3 * (not old))
    return d.node(*operands, mask, *(past or [None, None]), lengths, count=1 + 2 * old, scale=d.maybe(0.25), is_causal=d.maybe(1, 0.3), softcap=d.maybe(2.0, 0.2), **counts, **windows)  # fmt: skip


def _rotary(d):
    d.kind = d.choice(("plain", "special"))
    batch, heads, length, half = (d.randint(1, 3) for _ in range(4))
    rest, is_flat, positions = d.choice((0, 0, 2)), d.chance(), d.maybe(abs(d.positions([batch, length], 3)))
    tables = [d.array([batch, length, half] if positions is None else [4, half]) for _ in range(2)]
    x = _by_heads(d, is_flat, batch, heads, length, 2 * half + rest)
    return d.node(x, *tables, positions, num_heads=heads if is_flat or rest else None, rotary_embedding_dim=2 * half if rest else None, **d.flags("interleaved"))  # fmt: skip


#: These serve only the tests of meanings. The probes of targets have their own, or use ONNX's node tests.
MEANING_DRAWS = DRAWS | {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantizer),
    "com.microsoft.BiasGelu": _shaped(lambda d, s: [d.array(s[-1:]), {}], 1),
    "com.microsoft.Gelu": _shaped(lambda d, s: [{}]),
    "Attention": _attention,
    "RotaryEmbedding": _rotary,
    "GlobalLpPool": _shaped(lambda d, s: [{"p": d.choice((None, 1, 3))}], 3, 4),
    "ReverseSequence": _reverse_sequence,
}
WITH_MEANING = sorted(op for op, record in RECORDS.items() if record.meaning)


def _spoiled_list(d, numbers):
    numbers = [*numbers]
    if not numbers or d.chance(0.25):
        return numbers[1:] if numbers and d.chance() else [*numbers, d.choice([*numbers, 1])]
    k = d.randrange(len(numbers))
    numbers[k] = d.choice((0, -1, -2, numbers[k] // 2 + 2, numbers[0]))
    return numbers


def _spoiled(d, node):
    """The node with one size, rank, index or attribute changed."""
    names = [name for name, given in node.attrs.items() if isinstance(given, tuple) or name in _COUNTS]
    if names and d.chance(0.4):
        given = node.attrs[name := d.choice(names)]
        new = tuple(_spoiled_list(d, given)) if isinstance(given, tuple) else given + d.choice((-3, -1, 1, 2))
        return replace(node, attrs=node.attrs | {name: new if new != () else given})
    inputs = [*node.inputs]
    x = inputs[k := d.choice([k for k, x in enumerate(inputs) if x is not None])]
    holds_sizes = d.schema.types[d.schema.formal(k).type] <= {DType.INT32, DType.INT64}
    is_attribute = k > 0 and node.op in MOVED and node.opset < MOVED[node.op][0]
    if holds_sizes and (is_attribute or d.chance(0.7)):
        numbers = np.array(_spoiled_list(d, x.ravel().tolist()), x.dtype)
        inputs[k] = numbers.reshape(x.shape) if numbers.size == x.size else numbers
    else:
        shape = [*x.shape]
        if shape and d.chance(0.6):
            shape[d.randrange(len(shape))] = d.randrange(4)
        else:
            shape = shape[1:] if shape and d.chance() else [1, *shape]
        inputs[k] = np.resize(x if x.size else np.ones(1, x.dtype), shape)
    return replace(node, inputs=inputs)


def _is_fatal(node):
    """Whether onnxruntime may crash, hang or read outside a buffer, and so gives no answer to compare with."""
    x, pads = node.inputs[0], node.attrs.get("pads")
    if node.op == "InstanceNormalization":
        return x.size == 0 and x.dtype == np.float16
    if node.op == "ReverseSequence":
        return x.ndim < 2
    if node.op in ("Div", "Mod") and x.dtype.kind in "iu":
        return not node.inputs[1].all()
    if node.op in ("Conv", "ConvTranspose") and 0 in node.inputs[1].shape:
        return True
    return pads is not None and (len(pads) != 2 * (x.ndim - 2) or min(pads) < 0)


def drawn(op, seed):
    """Every third node is spoiled, which often makes it invalid."""
    node = MEANING_DRAWS[op](d := Draw(op, seed))
    node = _spoiled(d, node) if seed % 3 == 2 else node
    return drawn(op, seed + 3_000_000) if _is_fatal(node) else node


def in_file(node):
    """The inputs and attributes as the node's opset has them."""
    if node.op not in MOVED or node.opset >= MOVED[node.op][0]:
        return node.inputs, node.attrs
    stated = schema(node.op, node.opset).attrs
    moved = {name: node.input(k) for name, k in MOVED[node.op][1].items() if name in stated}
    return node.inputs[:1], node.attrs | {name: x.tolist() for name, x in moved.items() if x is not None}
