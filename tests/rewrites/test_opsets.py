"""Each change in ONNX's changelog: the node moves and gives the same values, or is refused with the reason."""

import itertools

import numpy as np
import onnx
import pytest
from models import f32, i64, parse, rand, run
from needs import needs_onnx, needs_onnxruntime

import graphopt
from graphopt.graph.signatures import MOVED, operator_names, versions
from graphopt.rewrites.opsets.changes import CHANGES, steps_for
from graphopt.rewrites.phases import TOPICS, Phase

LOWERINGS = [topic for topic, phase in TOPICS.items() if phase is Phase.LOWER]
CONSTANTS = {
    "up": f32([1, 1, 2, 1.5]),
    "twice": f32([1, 1, 2, 3]),
    "down": f32([1, 1, 0.6, 0.5]),
    "mixed": f32([1, 1, 0.6, 1.5]),
    "halved": f32([1, 1, 0.5, 1.5]),
    "pair": f32([2, 1.5]),
    "roi": f32([0.1, 0.2, 0.8, 0.9]),
    "none": f32([]),
    "nowhere": i64([]),
    "last": i64([-1]),
    "zero": i64([0]),
    "one": i64([1]),
    "two": i64(2),
    "three": i64([3]),
    "ends": i64([-1, 1]),
    "pads": i64([1, 0, 2, 1]),
    "all_pads": i64([0, 0, 1, 0, 0, 0, 0, 2]),
    "sizes": i64([2, 4, 8, 10]),
    "hot": i64([-1, 2, -4, 0]),
    "where": np.full((1, 4, 4, 5), -1, np.int64),
    "rows": i64([[1]]),
    "grid": rand(2, 2, 2, 2),
    "volume": rand(2, 2, 2, 2, 3),
    "boxes": f32([[0, 0, 3, 3]]),
    "c": np.abs(rand(4)),
    "c16": np.abs(rand(4)).astype(np.float16),
    "c64": np.abs(rand(4)).astype(np.float64) / 3,
    "w": rand(80, 3),
    "half": f32(0.5),
    "tenth": np.float64(0.1),
    "values": f32([0, 1]),
    "same": f32([0.1] * 4),
    "yes": np.bool_(True),
    "no": np.bool_(False),
}
X = rand(2, 4, 4, 5)
COORDINATES = "coordinate_transformation_mode"


def model(nodes, opset, x="float[n,4,4,5]"):
    """`y` may have any type and shape: the model returns its shape and its elements."""
    used = {k: v for k, v in CONSTANTS.items() if any(a + k + b in nodes for a in " (" for b in ",)")}
    text = f"({x} x) => (float[?,?] flat, int64[?] shape) {{ {nodes}  shape = Shape(y)  y32 = Cast<to=1>(y)  flat = Flatten<axis=0>(y32) }}"
    return parse(text, opset=opset, ir=7 if opset < 19 else 10, **used)


def moved(before, target):
    """The valid results of the move alone, and of the move with the default rules."""
    for options in ({"select": "dead-code"}, {}):
        after = graphopt.optimize(before, verify=False, opset=target, **options)
        assert after.opset_import[0].version == target
        onnx.checker.check_model(after, full_check=True)
        yield after


def assert_same(before, target, *inputs, like=None):
    for after in moved(before, target):
        for x in inputs or [X]:
            for got, want in zip(run(after, x=x), run(like or before, x=x), strict=True):
                np.testing.assert_allclose(got, want, atol=1e-6, strict=True)


def branches(then, otherwise, shape="float[?,?,?,?]"):
    return f"y = If(yes) <then_branch = a() => ({shape} p) {{ p = {then} }}, else_branch = b() => ({shape} q) {{ q = {otherwise} }}>"


def loop(body):
    return f"y = Loop(two, yes, x) <body = b(int64 i, bool go, float[] s) => (bool on, float[] t) {{ on = Identity(go)  {body} }}>"


UP = [
    (7, 15, "y = BatchNormalization<spatial=1>(x, c, c, c, c)"),
    (7, 21, "y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)"),
    (9, 13, "s = Shape(x)  f = Cast<to=1>(s)  u = Div(f, f)  k = Mul(u, up)  y = Upsample(x, k)"),
    (9, 18, "s = Slice<starts=[1], ends=[3], axes=[1]>(x)  a, b = Split<axis=1>(s)  y = Sub(a, b)"),
    (9, 18, "u = Slice<starts=[0], ends=[1]>(x)  y = Scatter(x, where, u)"),
    (9, 19, 'y = Upsample<mode="linear">(x, up)'),
    (9, 23, "t = Clip<min=-0.5>(x)  p = Pad<pads=[0,0,1,0,0,0,0,1], value=2.0>(t)  y = ReduceMax<axes=[1]>(p)"),
    (10, 13, "y = Resize(x, down)"),
    (10, 13, "y = Resize(x, halved)"),
    (10, 13, "k = Mul(down, down)  y = Resize(x, k)"),
    (10, 13, "y, mask = Dropout(x)"),
    (10, 19, "y = Resize(x, up)"),
    (11, 13, "y = LogSoftmax<axis=2>(x)"),
    (11, 13, f'y = Resize<{COORDINATES}="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, mixed)'),
    (11, 18, "y = Hardmax<axis=3>(x)"),
    (11, 18, "y = Resize(x, none, up)"),
    (11, 18, "y = Resize(x, none, none, sizes)"),
    (11, 23, "y = Softmax(x)"),
    (11, 23, loop("t = Softmax<axis=2>(s)")),
    (13, 16, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, one)"),
    (16, 20, 'y = GridSample<mode="bicubic">(x, grid)'),
    (17, 20, "s = Slice(x, one, three, three)  y = DFT(s)"),
    (18, 21, "d = Cast<to=11>(x)  y = PRelu(d, tenth)"),
    (18, 21, "y = GroupNormalization<num_groups=2>(x, pair, pair)"),
]  # fmt: skip
DOWN = [
    (13, 7, "y = Max(x, half)"),
    (13, 7, "y = Min(half, x)"),
    (13, 7, "y = Sum(x, half)"),
    (13, 7, "s = Slice(x, zero, one)  r = Reshape(w, last)  k = Slice(r, zero, three)  t = ReduceMax<axes=[0,1,2], keepdims=0>(s)  u = Slice(t, zero, three)  y = Mean(u, half, k)"),
    (13, 7, "y, indices = MaxPool<kernel_shape=[2,2], storage_order=1>(x)"),
    (13, 7, "y = Resize(x, , twice)"),
    (13, 9, f'y = Resize<mode="linear", {COORDINATES}="asymmetric">(x, , up)'),
    (13, 10, f'y = Resize<{COORDINATES}="asymmetric", nearest_mode="ceil">(x, , down)'),
    (13, 10, f'k = Constant<value_ints=[2,4,4,5]>()  r = Reshape(x, k)  y = Resize<mode="linear", {COORDINATES}="asymmetric">(r, , , sizes)'),
    (13, 10, "f = Flatten(x)  y = Gemm<beta=2.0>(f, w)"),
    (13, 10, "y = Flatten<axis=-1>(x)"),
    (13, 10, "y = Concat<axis=-2>(x, x)"),
    (13, 10, "y = ArgMax<axis=-1>(x)"),
    (13, 10, "u = Unsqueeze(x, ends)  y = Squeeze(u, last)"),
    (13, 10, "k = Constant<value_ints=[2,0]>()  u = Unsqueeze(x, k)  s = Squeeze(u, k)  y = Transpose<perm=[0,1,3,2]>(s)"),
    (13, 10, "y = ReduceSum(x, ends)"),
    (13, 10, "y = Slice(x, one, three, last)"),
    (13, 10, "y, i = TopK<axis=-2>(x, three)"),
    (13, 10, "y = Gather<axis=-1>(x, ends)"),
    (13, 10, "u = Cast<to=1>(where)  y = ScatterElements<axis=-2>(x, where, u)"),
    (13, 10, "i = ArgMax<axis=3>(x)  y = OneHot<axis=-1>(i, three, values)"),
    (13, 10, "i = ArgMax<axis=3>(x)  y = OneHot<axis=-2>(i, three, values)"),
    (13, 10, "minus = Neg(half)  y = Clip(x, half, minus)"),
    (13, 10, "y = Pow(x, two)"),
    (13, 10, "y = Dropout<seed=1>(x, half, no)"),
    (13, 10, "q = QuantizeLinear(x, same)  y = DequantizeLinear(q, same)"),
    (13, 10, branches("Concat<axis=-1>(x, x)", "Concat<axis=-1>(x, x)")),
    (13, 10, branches("Concat<axis=1>(x, x)", "Neg(x)").replace("y =", "unread =") + "  y = Abs(x)"),
    (13, 10, loop("t = Softmax(s)")),
    (13, 10, "y = Loop(two, yes) <body = b(int64 i, bool go) => (bool on, float[] t) { on = Identity(go)  t = Neg(x) }>"),
    (13, 10, "y = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_output_axes=[-2], body = b(float[] s) => (float[] t) { t = Softmax(s) }>(x)"),
    (13, 11, "y = Softmax<axis=1>(x)"),
    (13, 11, "y = Resize(x, , up)"),
    (13, 11, "d = Cast<to=11>(x)  n = Neg(tenth)  y = Clip(d, n, tenth)"),
    (13, 11, "y = Celu(x)"),
    (13, 11, "y = ReduceSum<noop_with_empty_axes=1>(x, one)"),
    (14, 13, "s = Shape(x)  y = Reshape<allowzero=0>(x, s)"),
    (14, 13, "s = Shape(x)  y = Reshape<allowzero=1>(x, s)"),
    (15, 13, "y = CastLike(x, two)"),
    (15, 13, "y = Shape<start=1>(x)"),
    (15, 13, "y = Shape<start=-4, end=9>(x)"),
    (18, 9, "s = Slice(x, one, three, one, one)  y = ReduceMean(s, three)"),
    (18, 13, "a, b = Split<axis=3, num_outputs=2>(x)  y = Concat<axis=3>(b, a)"),
    (18, 13, "y = ReduceMax(x, nowhere)"),
    *(pytest.param(18, 13, f"y = Reduce{op}<noop_with_empty_axes=1>(x)", marks=needs_onnxruntime("1.24", "reducing over no axes")) for op in ("Max", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")),
    (18, 13, "y = Pad(x, pads, , ends)"),
    (18, 13, "y = Resize<axes=[3, 2]>(x, , pair)"),
    (18, 13, f'y = Resize<axes=[3, 2], mode="linear", {COORDINATES}="tf_crop_and_resize">(x, roi, pair)'),
    (18, 15, "y = OptionalGetElement(x)"),
    (18, 15, "y = OptionalHasElement(x)"),
    (19, 13, f'y = Resize<mode="linear", {COORDINATES}="half_pixel_symmetric">(x, , twice)'),
    (20, 16, "y = GridSample(x, grid)"),
    (20, 17, "s = Slice(x, one, three, three)  y = DFT(s)"),
    (20, 17, "unread = Gelu(x)  also_unread = Neg(unread)  y = Abs(x)"),
    (21, 13, "q = QuantizeLinear<output_dtype=3>(x, c)  y = DequantizeLinear(q, c)"),
    (21, 17, "y = GroupNormalization<num_groups=4>(x, c, c)"),
    pytest.param(23, 21, "q = QuantizeLinear<precision=1>(x, half)  y = DequantizeLinear<output_dtype=1>(q, half)", marks=needs_onnxruntime("1.24", "QuantizeLinear-23")),
    pytest.param(28, 17, "y = Mod(x, half)", marks=needs_onnxruntime("1.32", "opset 28")),
]  # fmt: skip


@pytest.mark.parametrize(("source", "target", "nodes"), UP + DOWN)
def test_conversion_keeps_the_result(source, target, nodes):
    assert_same(model(nodes, source), target)


@pytest.mark.parametrize(
    ("source", "nodes", "target", "meaning"),
    [
        (1, "y = Concat(x, x)", 13, "y = Concat<axis=1>(x, x)"),
        (1, "y = GlobalLpPool<p=3.0>(x)", 13, "y = GlobalLpPool<p=3>(x)"),
        (1, "y = Selu(x)", 13, "y = Selu<alpha=1.6732, gamma=1.0507>(x)"),
        (1, 'y = Cast<to="INT32">(x)', 13, "y = Cast<to=6>(x)"),
        (6, "y = Upsample<height_scale=2.0, width_scale=3.0>(x)", 13, "y = Resize(x, , twice)"),
        (6, "y = Add<broadcast=1, axis=1>(x, c)", 13, "k = Constant<value_ints=[1,2]>()  u = Unsqueeze(c, k)  y = Add(x, u)"),
        (6, "y = PRelu(x, c)", 13, "k = Constant<value_ints=[1,2]>()  u = Unsqueeze(c, k)  y = PRelu(x, u)"),
        (15, "y = BatchNormalization(x, c16, c16, c16, c16)", 13, "k = Cast<to=1>(c16)  y = BatchNormalization(x, k, k, k, k)"),
        (19, "y = Cast<to=7, saturate=0>(x)", 13, "y = Cast<to=7>(x)"),
        (29, "k = Constant<value=int32[1,1] {1}>()  y = GatherND(x, k)", 13, "y = GatherND(x, rows)"),
        (29, "k = Constant<value=float[5,1] {1,2,3,4,5}>()  y = Gemm(x, k)", 13, "k = Constant<value=float[5,1] {1,2,3,4,5}>()  y = MatMul(x, k)"),
    ],
)  # fmt: skip
def test_what_onnxruntime_cannot_run_moves_to_its_meaning(source, nodes, target, meaning):
    assert_same(model(nodes, source), target, like=model(meaning, target))


REFUSED = [
    (7, 9, "y = BatchNormalization<spatial=0>(x, c, c, c, c)", "spatial=0"),
    (9, 13, "i = Cast<to=6>(x)  y = Erf(i)", "int32"),
    (9, 14, "y, a, b, d, e = BatchNormalization(x, c, c, c, c)", "training mode"),
    (10, 13, "s = Shape(x)  f = Cast<to=1>(s)  k = Div(up, f)  y = Resize(x, k)", "computed at run time"),
    (10, 13, "y = Resize(x, mixed)", "do both"),
    (10, 12, "d, y = Dropout(x)", "mask"),
    (11, 13, f'y = Resize<mode="linear", {COORDINATES}="tf_half_pixel_for_nn">(x, none, up)', "ended"),
    (13, 19, "i = Cast<to=6>(x)  y = QuantizeLinear(i, half)", "mix int32 and float32"),
    (13, 7, "m = ReduceMax<axes=[1]>(x)  y = Max(x, m)", "does not broadcast"),
    (13, 7, "p, y = MaxPool<kernel_shape=[2,2]>(x)", "outputs"),
    (13, 7, "d = Cast<to=11>(x)  n = Neg(d)  y = Max(d, n)", "onnxruntime cannot run it"),
    (13, 9, f'y = Resize<mode="linear", {COORDINATES}="asymmetric">(x, , down)', "only enlarges"),
    (13, 9, "y = Slice(x, zero, three, one, three)", "no steps"),
    (13, 10, "y = Resize(x, , up)", "half_pixel"),
    (13, 10, "i = Cast<to=7>(x)  y = OneHot(i, three, values)", "may be negative"),
    (13, 10, "e = Cast<to=7>(x)  y = Pow(x, e)", "not allow int64"),
    (13, 10, "y = Pow(x, tenth)", "cannot hold"),
    (13, 10, "y = QuantizeLinear(x, c)", "one scalar"),
    (13, 10, "m = ReduceMax<keepdims=0>(x)  y = Clip(x, m)", "'min' is computed at run time"),
    (13, 10, "d = Cast<to=11>(x)  y = Pad(d, all_pads, tenth)", "rounded"),
    (13, 10, "y = Dropout(x, half, yes)", "training mode"),
    (13, 10, "y, i = TopK<largest=0>(x, one)", "largest=0"),
    (13, 10, branches("Concat<axis=1>(x, x)", "Neg(x)"), "different shapes"),
    (13, 10, loop("u = Unsqueeze(s, zero)  t = Softmax(u)"), "rank"),
    (14, 13, "s = SplitToSequence(x)  t = Identity(s)  y = SequenceAt(t, zero)", "sequence"),
    (14, 13, "s = Shape(x)  k = Constant<value_ints=[1,0,0]>()  p = Gather(s, k)  y = Reshape<allowzero=1>(x, p)", "allowzero"),
    (15, 13, "y = BatchNormalization(x, c64, c64, c, c)", "cannot hold"),
    (15, 13, "y = Shape<end=2>(x)", "all dimensions"),
    (16, 13, "y = RoiAlign(x, boxes, one)", "output_half_pixel"),
    (16, 15, "o = Optional(x)  p = Identity(o)  y = OptionalGetElement(p)", "optional"),
    (18, 13, "a, y = Split<num_outputs=2>(x)", "dynamic size"),
    (18, 16, 'u = Slice(x, zero, one)  y = ScatterND<reduction="max">(x, rows, u)', "reduction=max"),
    (18, 17, "d = Cast<to=11>(x)  y = Elu(d)", "onnxruntime cannot run it"),
    (18, 23, "d = Cast<to=11>(x)  y = Elu(d)", "onnxruntime cannot run it"),
    (18, 28, "i = Cast<to=6>(x)  y = ReduceLogSum(i)", "int32"),
    (19, 13, 'y = Pad<mode="wrap">(x, all_pads)', "mode=wrap"),
    (19, 13, branches('Pad<mode="wrap">(x, all_pads)', "Neg(x)"), "mode=wrap"),
    (19, 18, f'y = Resize<{COORDINATES}="half_pixel_symmetric">(x, , up)', "half_pixel_symmetric"),
    (20, 16, "u = Unsqueeze(x, last)  y = GridSample(u, volume)", "rank 5"),
    (20, 17, "g = Gelu(x)  y = Gelu(g)", r"came with opset 20 \(1 more node"),
    (21, 18, "y = GroupNormalization<num_groups=2>(x, c, c)", "withdrawn"),
    (23, 21, "y = QuantizeLinear<precision=10>(x, half)", "precision"),
    (23, 24, "y = Attention(x, x, x, rows)", "shorter"),
    (24, 23, "y = Attention(x, x, x, pair)", "shorter"),
    (29, 28, "y = Gemm<transB=1>(x, w)", "rank 4"),
    (29, 28, "s = Size(x)  y = HammingWindow(s)", "alpha"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "target", "nodes", "reason"), REFUSED)
def test_node_without_an_equivalent_is_named_with_the_reason(source, target, nodes, reason):
    with pytest.raises(
        graphopt.UsageError, match=f"node '.*' has no equivalent in opset {target}: .*{reason}"
    ):
        graphopt.optimize(model(nodes, source), verify=False, opset=target, ignore=LOWERINGS)


def test_negative_axes_and_indices_are_gone_below_opset_11():
    # onnxruntime takes them in every opset, so running the model would not show them.
    nodes = "a = Gather<axis=3>(x, ends)  b = Unsqueeze(a, last)  d = ReduceMin<axes=[-2]>(b)  h = OneHot(hot, three, values)  r = ReduceMax(h)  e = Mul(d, r)  y = Concat<axis=-1>(e, e)"
    after = next(moved(model(nodes, 13), 10))
    attrs = [(n.op_type, a.ints or a.i) for n in after.graph.node for a in n.attribute if "ax" in a.name]
    assert attrs[:4] == [("Gather", 3), ("Unsqueeze", [4]), ("ReduceMin", [3]), ("Concat", 4)]
    indices = [onnx.numpy_helper.to_array(t).tolist() for t in after.graph.initializer]
    assert [4, 1] in indices and [2, 2, 3, 0] in indices


@pytest.mark.parametrize("target", [13, 14])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("x", ["float[a,b,c,d]", "float[]", "float[2,b,2,2]"])
def test_softmax_over_several_axes_takes_empty_tensors(x, axis, target):
    before = model(f"y = Softmax<axis={axis}>(x)", 11, x)
    shapes = [*itertools.product(*[(0, 2) if k == 1 or "2" not in x else (2,) for k in range(4)])]
    for options in ({"select": "dead-code"}, {}):
        after = graphopt.optimize(before, verify=False, opset=target, **options)
        for shape in shapes:
            flat, found = run(after, x=rand(*shape))
            assert tuple(found) == shape
            np.testing.assert_allclose(flat, run(before, x=rand(*shape))[0], atol=1e-6)


def test_a_kept_value_survives_the_nodes_around_its_softmax():
    before = model("kept = Softmax(x)  y = Neg(kept)", 11)
    after = graphopt.optimize(before, verify=False, opset=14, keep=["kept"])
    assert [node.op_type for node in after.graph.node if "kept" in node.output] == ["Reshape"]


def test_reshape_with_allowzero_keeps_an_empty_axis():
    nodes = "all = Shape(x)  s = Gather(all, zero)  k = Constant<value_ints=[80]>()  t = Concat<axis=0>(k, s)  y = Reshape<allowzero=1>(x, t)"
    assert_same(model(nodes, 14), 13, X, X[:0])


@pytest.mark.parametrize(("source", "target"), [(10, 13), (13, 10), (13, 11)])
def test_half_clip_keeps_what_it_does_to_infinity(source, target):
    assert_same(
        parse("(float16[2] x) => (float16[2] y) { y = Clip(x) }", source),
        target,
        np.float16([np.inf, -np.inf]),
    )


def test_max_as_clip_keeps_infinity_and_nan():
    assert_same(model("y = Max(x, half)", 13, "float[3]"), 7, f32([np.inf, -np.inf, np.nan]))


@pytest.mark.parametrize(
    "op",
    [
        "MaxPool<",
        "AveragePool<",
        pytest.param(
            "AveragePool<count_include_pad=1, ",
            marks=needs_onnxruntime("1.29", "AveragePool counts its last window"),
        ),
        "LpPool<",
    ],
)
def test_ceil_mode_keeps_its_windows(op):
    """The declared shape is the one that runs, which the checker holds against the older opset's formula."""
    done = total = 0
    for size, kernel, stride, pad in itertools.product((4, 5), (1, 2, 3), (2, 3), (0, 1)):
        if pad >= kernel:
            continue
        node = f"y = {op}ceil_mode=1, kernel_shape=[{kernel},3], strides=[{stride},2], pads=[{pad},0,{pad},0]>(x)"
        x = rand(1, 1, size, 4)
        [want] = run(parse(f"(float[1,1,h,4] x) => (float[1,1,?,?] y) {{ {node} }}", 22, 10), x=x)
        for height, target in itertools.product((size, "h"), (9, 18)):
            before = parse(f"(float[1,1,{height},4] x) => (float{[*want.shape]} y) {{ {node} }}", 22, 10)
            total += 1
            try:
                after = graphopt.optimize(before, verify=False, opset=target, select="dead-code")
            except graphopt.UsageError:
                assert "count_include_pad" in op
                continue
            done += 1
            after.graph.input[0].type.tensor_type.shape.dim[2].dim_value = size
            onnx.checker.check_model(after, full_check=True)
            np.testing.assert_allclose(run(after, x=x)[0], want, atol=1e-6, strict=True)
    assert done > total / 2


def test_window_that_opset_22_does_not_count_leaves_the_declared_shape():
    node = "y = MaxPool<ceil_mode=1, kernel_shape=[3], pads=[1,1], strides=[3]>(x)"
    assert_same(parse(f"(float[1,1,2] x) => (float[1,1,2] y) {{ {node} }}", 17), 22, rand(1, 1, 2))


@needs_onnx("1.24", "opset 29")
def test_hamming_window_keeps_its_coefficients():
    before = model("s = Size(x)  y = HammingWindow(s)", 17)
    after = graphopt.optimize(before, verify=False, opset=29, select="dead-code")
    [window] = [node for node in after.graph.node if node.op_type == "HammingWindow"]
    assert {a.name: a.f for a in window.attribute} == {"alpha": f32(25 / 46), "beta": f32(21 / 46)}
    assert_same(after, 17, like=before)


def test_nodes_in_functions_move():
    text = '(float[n,4,4,5] x) => (float[n,4,4,5] y) { y = local.F<k=2>(x) } <domain: "local", opset_import: ["": 11]> F<k>(a) => (b) { b = Softmax<axis: int = @k>(a) }'
    assert_same(parse(text, 11, domains=["local"]), 18)


def test_constant_output_of_a_newer_type_is_refused():
    before = parse("() => (bfloat16[1] y) { y = Constant<value = bfloat16[1] {1}>() }", 13)
    with pytest.raises(graphopt.UsageError, match="'y' is a bfloat16 constant"):
        graphopt.optimize(before, verify=False, opset=12)


@pytest.mark.parametrize(
    ("source", "last", "nodes"),
    [
        (24, 24, "y = Swish(x)"),
        (13, 27, "y = QuantizeLinear(x, half)"),
        (15, 27, "o = Optional(x)  y = OptionalGetElement(o)"),
    ],
)
@needs_onnxruntime("1.32", "opset 27")
def test_a_move_stops_at_the_last_opset_that_onnxruntime_runs(source, last, nodes):
    before = model(nodes, source)
    after = graphopt.optimize(before, verify=False, opset=28)
    assert after.opset_import[0].version == last
    np.testing.assert_array_equal(run(after, x=X)[0], run(before, x=X)[0])


def test_the_table_names_versions_that_exist():
    for change in CHANGES:
        for op in change.ops.split():
            assert change.version in [schema.since for schema in versions(op)], (op, change.version)


def test_every_changed_default_and_lost_attribute_has_a_step():
    """This fails when a new release of ONNX brings such a change."""
    hints = {"consumed_inputs", "output_sequence"}
    # Pad-1's paddings and BatchNormalization's spatial=0 are refused, Clip-1 and Split-1 state their defaults
    # in prose, and GRU-1 misspells its own.
    known = {("BatchNormalization", 9), ("Clip", 6), ("GRU", 3), ("Pad", 2), ("Split", 2)}
    missed = set()
    for op in operator_names():
        for old, new in itertools.pairwise(versions(op)):
            names = old.attrs.keys() - hints - MOVED.get(op, (0, {}))[1].keys()
            changed = any(n not in new.attrs or new.attrs[n].default != old.attrs[n].default for n in names)
            if changed and not steps_for(op, new.since, True):
                missed.add((op, new.since))
    assert missed <= known
