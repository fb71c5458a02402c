"""Rules and shapes at the edges: unknown ranks, empty axes, extreme numbers and very wide nodes."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from models import f32, i64, ops, parse, rand, run, write

import graphopt
from graphopt.formats.onnx.read import from_proto
from graphopt.graph import dims
from graphopt.graph.inference import infer
from graphopt.rewrites import catalog
from graphopt.rewrites.simplify import simplify

END = 2**63 - 1


def optimized(model, *feeds, **options):
    result = graphopt.optimize(model, verify=False, **options)
    for feed in feeds:
        for want, got in zip(run(model, **feed), run(result, **feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, strict=True)
    return result


def shape_of(model):
    infer(graph := from_proto(model))
    return graph.graph.outputs[0].shape


@pytest.fixture
def fires(tmp_path):
    def call(rule, model):
        (path := tmp_path / "mine.rules").write_text(rule)
        return bool(simplify(from_proto(model), catalog.select(["mine"], rule_files=[path])).fired)

    return call


TRANSPOSED = (
    "(float[] a, float[] b) => (float[] y) {{ p = Transpose{0}(a) q = Transpose{0}(b) y = Add(p, q) }}"
)


def test_transposes_of_unknown_rank_are_not_the_same():
    optimized(parse(TRANSPOSED.format("")), {"a": rand(3, 3), "b": rand(3)})
    stated = parse(TRANSPOSED.format("<perm=[1,0]>"))
    assert ops(optimized(stated, {"a": rand(3, 3), "b": rand(3, 1)})) == ["Add", "Transpose"]


@pytest.mark.parametrize(
    ("first", "second", "guard", "fired"),
    [
        ("perm=p", "perm=p", "True", False),
        ("**p", "**p", "True", False),
        ("perm=p", "perm=q", "p == q", False),
        ("perm=p", "perm=q", "p != q", False),
        ("perm=p", "perm=q", "same(p, q)", False),
        ("perm=p", "perm=q", "p is None and q == None and default(q, 1) == 1", True),
        ("perm=None", "**q", "True", True),
    ],
)
def test_users_rules_cannot_compare_perms_that_are_left_out(fires, first, second, guard, fired):
    rule = f"r: Add(Transpose(x, {first}), Transpose(y, {second})) => Sub(x, y)\n if {guard}"
    assert fires(rule, parse(TRANSPOSED.format(""))) == fired


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [("Transpose", "perm=p", "perm=p"), ("Transpose", "**p", "**p"), ("Squeeze", "axes=p", "p")],
)
def test_attribute_that_is_left_out_can_be_handed_on(tmp_path, op, left, right):
    (path := tmp_path / "mine.rules").write_text(f"r: Neg({op}(x, {left})) => {op}(Neg(x), {right})")
    model = parse(f"(float[] x) => (float[] y) {{ t = {op}(x) y = Neg(t) }}")
    assert ops(optimized(model, {"x": rand(2, 1, 3)}, rules=path, select="mine")) == ["Neg", op]


@pytest.mark.parametrize(
    ("guard", "fired"),
    [("shape(x)[0]", False), ("not not shape(x)[0]", False), ("shape(x)[0] + 1", True),
     ("len(range(0, 5000)) == 1024", False), ("len(repeat(1, 5000)) == 1024", False)],
)  # fmt: skip
def test_guard_holds_only_if_it_is_known_to(fires, guard, fired):
    assert fires(f"r: Neg(x) => Abs(x)\n if {guard}", parse("(float[n] x) => (y) { y = Neg(x) }")) == fired


@pytest.mark.parametrize(("axis", "fired"), [(0, False), (1, True)])
def test_new_axis_counts_back_from_the_result(fires, axis, fired):
    text = f"(int64[3] x) => (y) {{ y = OneHot<axis={axis}>(x, depth, v) }}"
    rule = "r: OneHot(x, d, v, axis=-1) => Abs(OneHot(x, d, v, axis=0))"
    assert fires(rule, parse(text, depth=i64(3), v=f32([0, 1]))) == fired


@pytest.mark.parametrize(("x", "k", "fused"), [("[]", [2], False), ("[]", 2, True), ("[n]", [2], True)])
def test_fill_keeps_the_axis_that_a_vector_gives_it(x, k, fused):
    text = f"(float{x} x) => (float[] y) {{ s = Shape(x) f = ConstantOfShape(s) y = Add(f, k) }}"
    feeds = [{"x": rand(3)}] + [{"x": f32(1)}] * (x == "[]")
    assert ("Add" not in ops(optimized(parse(text, k=f32(k)), *feeds))) == fused


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pool_over_less_than_a_window(op):
    # For h = 1 onnxruntime gives one window, where ONNX's formula gives h // 2 = 0.
    model = parse(
        f"""(float[1,1,h] x) => (int64[1] y) {{
            p = {op}<kernel_shape=[2], strides=[2]>(x)  pooled = Shape<start=2>(p)
            h = Shape<start=2>(x)  half = Div(h, two)  y = Sub(pooled, half) }}""",
        two=i64(2),
    )
    optimized(model, *({"x": rand(1, 1, h)} for h in (1, 2, 5)))


def test_padded_pool_keeps_its_formula():
    text = "(float[1,1,h] x) => (y) { y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x) }"
    assert shape_of(parse(text))[2] == dims.floor_divide(dims.symbol("named", "h") + 1, 2)


@pytest.mark.parametrize(
    ("size", "first", "pads", "heights", "fused"),
    [
        ("h", "Relu(x)", (2, 2), (0, 1, 4), False),
        ("h", "Conv(x, w)", (1, 1), (1, 4), True),
        ("h", "Conv(x, w)", (0, 1), (1, 4), False),
        (1, "Relu(x)", (0, 1), (1,), False),
        (2, "Relu(x)", (0, 1), (2,), True),
    ],
)
def test_pad_moves_into_a_pool_only_where_a_whole_window_fits(size, first, pads, heights, fused):
    text = f"""(float[n,1,{size}] x) => (float[n,1,?] y) {{
        t = {first}  p = Pad(t, pads)  y = AveragePool<kernel_shape=[3], strides=[2]>(p) }}"""
    model = parse(text, opset=17, w=f32([[[2]]]), pads=i64([0, 0, pads[0], 0, 0, pads[1]]))
    result = optimized(model, *({"x": abs(rand(2, 1, h))} for h in heights))
    assert ("Pad" not in ops(result)) == fused


def test_pad_moves_into_a_conv_even_on_an_empty_axis():
    text = "(float[1,1,h] x) => (float[1,1,?] y) { p = Pad(x, pads)  y = Conv(p, w, b) }"
    model = parse(text, pads=i64([0, 0, 2, 0, 0, 2]), w=rand(1, 1, 3), b=f32([1]))
    assert ops(optimized(model, {"x": rand(1, 1, 0)}, {"x": rand(1, 1, 1)})) == ["Conv"]


@pytest.mark.parametrize("size", [5, "n"])
@pytest.mark.parametrize("end", [END, END - 1, 2**31 - 1, -END - 1])
def test_reversed_slice_to_an_extreme_end(size, end):
    model = parse(
        f"""(float[{size},2] x) => (float[] a, float[] b, int64[] s, int64[] t, float[] c) {{
            r = Slice(x, back, end, zero, back)  a = Slice(r, one, three, zero)  b = Slice(r, zero, one, one)
            s = Shape(r)  h = Shape(x)  t = Slice(h, back, end, zero, back)  c = Slice(k, back, end, zero, back) }}""",
        back=i64([-1]), end=i64([end]), zero=i64([0]), one=i64([1]), three=i64([3]), k=rand(4),
    )  # fmt: skip
    optimized(model, {"x": rand(5, 2)})


@pytest.mark.parametrize("data", ["x", "k"])
@pytest.mark.parametrize(("end", "dtype"), [(END, np.int64), (2**31 - 1, np.int32)])
def test_reversed_slice_still_loads_once_its_end_is_folded(data, end, dtype):
    numbers = {"end": end, "back": [-1], "first": [0]}
    model = parse(
        f"""(float[3] x) => (float[3] y) {{
            e = Unsqueeze(end, zero)  r = Slice({data}, back, e, first, back)  y = Add(r, x) }}""",
        zero=i64([0]), k=rand(3, seed=1), **{name: np.array(n, dtype) for name, n in numbers.items()},
    )  # fmt: skip
    onnx.checker.check_model(optimized(model, {"x": rand(3)}), full_check=True)


def test_reversed_slice_that_is_declared_empty_stays():
    text = "(float[3] x) => (float[0] y) { y = Slice(x, back, end, zero, back) }"
    model = parse(text, back=i64([-1]), end=i64([END]), zero=i64([0]))
    onnx.checker.check_model(optimized(model, {"x": rand(3)}), full_check=True)


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("sizes", [1, [1, 1, 1]])
def test_split_to_sequence_keeps_or_drops_its_axis(keep, sizes):
    text = f"(float[2,3] x) => (float[] y) {{ s = SplitToSequence<axis=1, keepdims={keep}>(x, k) y = SequenceAt(s, i) }}"
    result = optimized(parse(text, k=i64(sizes), i=i64(1)), {"x": rand(2, 3)})
    assert (ops(result) == ["Slice"]) == (keep == 1 or sizes != 1)


def test_flag_that_is_neither_0_nor_1():
    text = "(float[3,3] x) => (float[3,3] y) { t = Transpose(x)  y = Gemm<transA=2>(t, w) }"
    optimized(parse(text, w=rand(3, 3)), {"x": rand(3, 3, seed=1)})


def test_prelu_whose_slope_is_the_larger():
    model = parse("(float[3] x) => (int64[] y) { p = PRelu(x, k)  y = Shape(p) }", k=rand(2, 1))
    optimized(model, {"x": rand(3)})


@pytest.mark.parametrize(
    ("a", "flip", "shape"),
    [("[]", 0, None), ("[5,2,3]", 0, (5, 2, 4)), ("[5,3,2]", 1, (5, 2, 4)), ("[3]", 1, (4,))],
)
def test_gemm_has_any_rank_from_opset_29(a, flip, shape):
    text = f"(float{a} x) => (y) {{ y = Gemm<transA={flip}>(x, w) }}"
    assert shape_of(parse(text, opset=29, w=rand(3, 4))) == shape


@pytest.mark.parametrize(
    ("x", "nodes"),
    [
        ("[2,3,3]", "m = MatMul(x, w)  y = Add(m, b)"),
        ("[]", "m = MatMul(x, w)  y = Add(m, b)"),
        ("[2,3,3]", "t = Transpose<perm=[1,0]>(x)  y = MatMul(t, w)"),
        ("[2,3,3]", "t = Transpose<perm=[1,0]>(x)  y = MatMul(w, t)"),
    ],
)
def test_gemm_is_made_of_matrices_only(x, nodes):
    assert "Gemm" not in ops(
        optimized(parse(f"(float{x} x) => (float[] y) {{ {nodes} }}", w=rand(3, 3), b=rand(3)))
    )


@pytest.mark.parametrize(
    ("nodes", "p", "q"),
    [
        ("y = Concat<axis=0>(x, p, q)", 1, 2),
        ("y = Concat<axis=0>(p, q)", 1, 2),
        ("y = Concat<axis=0>(x, p, q)", 1, [2]),
        ("y = Concat<axis=3>(x, p, q)", [1], [2]),
        ("y = Concat<axis=0>(x, p, q)", np.zeros((0, 5)), [[1, 2]]),
        *(
            (f"t = {op}(p, p)  u = {op}(t, q)  y = {op}(u, p)", [2, 3], [2, 3, 4])
            for op in ("Add", "Max", "Mul")
        ),
    ],
)
def test_constants_that_cannot_be_merged_start_no_loop(nodes, p, q):
    model = parse(f"(int64[] x) => (int64[] y) {{ {nodes} }}", p=i64(p), q=i64(q))
    assert len(simplify(from_proto(model), catalog.select()).places) < 5


def wide(kind, count):
    """A model in which one node has `count` operands, and its nodes once it is simplified."""
    each = range(count)
    pieces, whole = " ".join(f"p{k} = Add(x, f{k})" for k in each), ", ".join(f"p{k}" for k in each)
    numbers = {f"f{k}": f32(k + 1) for k in each} | {f"i{k}": i64([k]) for k in range(count + 1)}
    readers = {
        "gather": "Gather(c, i{0})",
        "slice": "Slice(c, i{0}, i{1})",
        "sequence": "SequenceAt(c, i{0})",
    }
    if kind in readers:
        nodes = f"c = {'SequenceConstruct' if kind == 'sequence' else 'Concat<axis=0>'}({whole}) "
        nodes += " ".join(f"r{k} = {readers[kind].format(k, k + 1)}" for k in each)
        nodes += f" y = Concat<axis=1>({', '.join(f'r{k}' for k in each)})"
    elif kind == "nested":
        nodes = " ".join(f"c{k} = Concat<axis={-(k % 2) * 2}>(p{k}, x)" for k in each)
        nodes += f" y = Concat<axis=0>({', '.join(f'c{k}' for k in each)})"
    else:
        nodes = f"y = Concat<axis=0>({whole.replace(', ', ', none, ')})"
    return parse(f"(float[1,2] x) => (float[?,?] y) {{ {pieces} {nodes} }}", none=rand(0, 2), **numbers)


def calls_to_simplify(proto):
    model, selection, count = from_proto(proto), catalog.select(), 0

    def tally(*_):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        simplify(model, selection)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("kind", ["gather", "slice", "sequence", "nested", "empty"])
def test_work_on_a_wide_node_grows_with_its_width(kind):
    result = optimized(wide(kind, 70), {"x": rand(1, 2)})
    assert ops(result) == ["Add"] * 70 + ["Concat"]
    assert len(result.graph.node[-1].input) == (140 if kind == "nested" else 70)
    assert calls_to_simplify(wide(kind, 280)) < 4.4 * calls_to_simplify(wide(kind, 70))


ATTEND = "k = Transpose<perm=[0,2,1]>(x)  a = MatMul(x, k)  p = Softmax<axis=-1>(a)  r = MatMul(p, x)"
BRANCHES = f"then_branch = t() => (float[b,s,4] r) {{ {ATTEND} }}, else_branch = e() => (float[b,s,4] n) {{ n = Neg(x) }}"


@pytest.mark.parametrize(
    "nodes",
    [
        f"y = If(c) <{BRANCHES}>",
        f"""y = Loop(turns, go, x) <body = f(int64 i, bool on, float[b,s,4] sum) => (bool still, float[b,s,4] next) {{
            still = Identity(on)  z = If(c) <{BRANCHES}>  next = Add(sum, z) }}>""",
    ],
    ids=["if", "if in loop"],
)
def test_attention_in_a_branch_is_fused_and_verified(nodes, tmp_path):
    model = parse(
        f"(float[b,s,4] x, bool c) => (float[b,s,4] y) {{ {nodes} }}", turns=i64(2), go=np.array(True)
    )
    report = graphopt.rewrite(write(tmp_path, model), opset=23, backend="host")
    assert report.status == "verified", report.reason
    assert "Attention" in onnx.printer.to_text(onnx.load(report.output))
    feed = {"x": rand(2, 3, 4), "c": np.array(True)}
    (got,) = ort.InferenceSession(report.output).run(None, feed)
    np.testing.assert_allclose(got, run(model, **feed)[0], rtol=1e-4, atol=1e-5)
