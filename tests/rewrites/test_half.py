"""`--dtype`: what is converted, what keeps float32, and what the result computes."""

import numpy as np
import onnx
import pytest
from halves import BF16, F16, F32, Converted
from models import f32, i64, parse, rand, session
from needs import needs_onnxruntime

import graphopt

W, V, X = rand(16, 16) / 4, rand(16, 16, seed=1) / 4, rand(4, 16)
LOWEST = np.finfo(np.float32).min
MLP = "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)"
HEAVY = ("MatMul", "Gemm")


def model_of(nodes, inputs="", opset=18, **weights):
    used = {name: w for name, w in {"w": W, "v": V}.items() if f" {name})" in nodes}
    return parse(f"(float[N, 16] x{inputs}) => (float[N, 16] y) {{{nodes}}}", opset, **used | weights)


@pytest.fixture
def convert(tmp_path):
    def convert(model, feed=None, **options):
        return Converted(tmp_path, model, **{"dtype": "float16", "inputs": feed or ()} | options)

    return convert


@pytest.mark.parametrize(("dtype", "code", "limit"), [("float16", F16, 2e-3), ("bfloat16", BF16, 2e-2)])
def test_weights_and_compute_are_converted_with_two_casts(convert, dtype, code, limit):
    result = convert(model_of(MLP), dtype=dtype, verify=True)
    assert result.report.status == "verified"
    assert {t.data_type for t in result.model.graph.initializer} == {code}
    assert result.types_of(*HEAVY, "Relu") == [code] * 3
    assert result.count("Cast") == 2
    assert 0 < result.error(x=X) < limit


def test_the_inputs_decide_what_overflows(convert):
    model = model_of("h = MatMul(x, w) s = Mul(h, h) t = Add(s, h) r = Div(t, h) y = MatMul(r, v)")
    assert convert(model, {"x": X}).types_of("Mul") == [F16]
    result = convert(model, {"x": X * 300})
    assert result.types_of("Mul") == [F32]
    assert result.types_of(*HEAVY) == [F16, F16]
    assert result.error(x=X * 300) < 2e-3
    assert "against overflow" in result.notes


def test_there_is_headroom(convert):
    model = model_of("y = MatMul(x, w)")
    large = X * f32(30000 / abs(X @ W).max())
    assert convert(model, {"x": large}).error(x=large * 3) < 1e-3


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_weights_out_of_range_stay(convert, scale):
    result = convert(model_of("h = MatMul(x, w) y = MatMul(h, v)", w=W * f32(scale), v=V / f32(scale)))
    assert result.error(x=X) < 1e-3


def test_a_norm_stays_though_its_inputs_were_small(convert):
    nodes = """h = MatMul(x, w) s = Pow(h, two) m = ReduceMean<axes=[-1]>(s) e = Add(m, eps) q = Sqrt(e)
        n = Div(h, q) y = MatMul(n, v)"""
    result = convert(model_of(nodes, opset=13, two=f32(2), eps=f32(1e-6)), {"x": X / 100})
    assert result.count("Cast") == 4
    assert result.error(x=X * 1000) < 2e-3
    assert "in norms" in result.notes


def test_an_epsilon_still_guards_its_division(convert):
    nodes = "h = MatMul(x, w) a = Abs(h) e = Add(a, eps) g = MatMul(x, v) y = Div(g, e)"
    result = convert(model_of(nodes, eps=f32(1e-12)), {"x": X})
    assert result.error(x=np.concatenate([X[:1], X * 0])) < 5e-2


def test_probabilities_do_not_vanish_before_a_logarithm(convert):
    result = convert(
        model_of("h = MatMul(x, w) p = Softmax(h) y = Log(p)"), {"x": X * 8}, select=["dead-code"]
    )
    assert result.error(x=X * 8) < 2e-3


def test_a_sum_over_a_dynamic_axis_may_grow(convert):
    nodes = "h = MatMul(x, w) r = Relu(h) s = ReduceSum(r, zero) t = Sqrt(s) y = Mul(h, t)"
    result = convert(model_of(nodes, zero=i64([0])), {"x": X})
    assert result.error(x=rand(20000, 16) * 20) < 2e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_positions_are_exact_beyond_those_measured(convert, dtype):
    nodes = "p = Cast<to=1>(at) a = MatMul(p, rates) c = Cos(a) h = MatMul(x, w) y = Mul(h, c)"
    model = model_of(nodes, ", int64[N, 1] at", 22, rates=f32([0.7 ** np.arange(16)]))
    at = np.arange(4).reshape(4, 1)
    assert convert(model, {"x": X, "at": at}, dtype=dtype).error(x=X, at=at + 5001) < 1e-2


def test_a_time_step_keeps_its_digits(convert):
    model = model_of(
        "a = Mul(t, rates) c = Sin(a) h = MatMul(c, w) y = Add(h, x)", ", float[N, 1] t", rates=X[0]
    )
    assert convert(model).error(x=X, t=f32([[999.3], [640.1], [333.3], [801.7]])) < 2e-3


def test_what_decides_a_size_keeps_float32(convert):
    text = """(float[1, 16] x) => (float[M, 64] y) {
        d = MatMul(x, w) a = Abs(d) c = Ceil(a) s = ReduceSum<keepdims=0>(c) n = Cast<to=7>(s)
        r = Range(zero, n, one) t = Mul(r, zero) g = Gather(x, t) y = MatMul(g, wide) }"""
    result = convert(parse(text, w=W, wide=rand(16, 64), zero=i64(0), one=i64(1)))
    assert sorted(result.types_of(*HEAVY)) == [F32, F16]


@pytest.mark.parametrize(("fill", "dtype"), [(LOWEST, "float16"), (-1e4, "float16"), (LOWEST, "bfloat16")])
@pytest.mark.parametrize("ignore", ["", "linear"], ids=["as-a-gemm's-addend", "added"])
def test_fully_masked_rows_are_as_they_were(convert, fill, dtype, ignore):
    nodes = "h = MatMul(x, w) m = Where(keep, zero, fill) s = Add(h, m) p = Softmax(s) y = MatMul(p, v)"
    model = model_of(nodes, ", bool[N, 16] keep", zero=f32(0), fill=f32(fill))
    result = convert(model, {"x": X * 9, "keep": np.ones((4, 16), bool)}, dtype=dtype, ignore=ignore)
    assert F32 not in result.types_of("MatMul")
    assert result.error(x=X * 9, keep=np.tri(4, 16, -2, bool)) < (5e-3 if dtype == "float16" else 5e-2)


def test_an_input_may_be_a_mask(convert):
    model = model_of("h = MatMul(x, w) s = Add(h, m) p = Softmax(s) y = MatMul(p, v)", ", float[N, 16] m")
    result = convert(model, {"x": X, "m": X * 0})
    assert result.error(x=X, m=np.where(np.tri(4, 16, -2), 0, LOWEST).astype(np.float32)) < 2e-3


@pytest.mark.parametrize("fill", [LOWEST, np.nextafter(LOWEST, f32(0)), -np.inf, -1e9])
@pytest.mark.parametrize(
    ("shape", "heads"), [((2, 2, 4, 16), ""), ((2, 4, 16), "<q_num_heads=2, kv_num_heads=2>")]
)
@needs_onnxruntime("1.28", "Attention gives zeros on a row that is all masked")
def test_fused_attention_is_converted_with_its_mask(convert, fill, shape, heads):
    text = f"""(float{[*shape]} x, bool[2, 1, 4, 4] keep) => (float{[*shape]} y) {{
        q = MatMul(x, w) m = Where(keep, zero, fill) y = Attention{heads}(q, x, x, m) }}"""
    feed = {
        "x": rand(*shape),
        "keep": np.stack([np.tri(4, k=-2, dtype=bool), np.tri(4, dtype=bool)])[:, None],
    }
    result = convert(parse(text, 23, 11, w=W, zero=f32(0), fill=f32(fill)), feed, verify=True)
    assert result.types_of("Attention") == [F16]
    assert result.error(**feed) < 2e-3
    assert graphopt.verify(result.path, inputs=feed).status == "verified"


def test_fused_attention_whose_scores_would_overflow_stays(convert):
    text = "(float[1, 1, 4, 16] x) => (float[1, 1, 4, 16] y) {q = MatMul(x, w) y = Attention(q, x, x)}"
    result = convert(parse(text, 23, 11, w=W), {"x": X[None, None] * 200})
    assert result.types_of("MatMul", "Attention") == [F16, F32]


def test_large_scores_are_found_by_a_trial(convert):
    nodes = "h = MatMul(x, w) s = Add(h, b) p = Softmax(s) y = MatMul(p, v)"
    result = convert(model_of(nodes, b=np.full(16, 2000, np.float32)), {"x": X})
    assert result.error(x=X) < 2e-3
    assert result.types_of(*HEAVY)[-1] == F16
    assert "amplified" in result.notes


def test_cancellation_is_found_by_a_trial(convert):
    model = model_of("a = MatMul(x, w) b = MatMul(x, near) d = Sub(a, b) y = MatMul(d, v)", near=W + V / 300)
    assert convert(model, {"x": X}, select=["dead-code"]).error(x=X) < 2e-3


def test_a_layer_that_needs_its_digits_is_found_by_a_search(convert):
    """The second layer undoes the first, whose smaller directions rounding would bury."""
    squeeze = f32(np.linalg.qr(W)[0] * np.geomspace(1, 1e-3, 16) @ np.linalg.qr(V)[0])
    nodes = "a = MatMul(x, w) r = Relu(a) b = MatMul(r, there) c = MatMul(b, back) t = Tanh(c) h0 = Relu(t) "
    nodes += " ".join(f"m{k} = MatMul(h{k}, v) h{k + 1} = Tanh(m{k})" for k in range(27)) + " y = Neg(h27)"
    model = model_of(nodes, there=squeeze, back=np.linalg.inv(squeeze))
    result = convert(model, {"x": X}, select=["dead-code"])
    assert result.types_of(*HEAVY) == [F32] * 3 + [F16] * 27
    assert result.error(x=X) < 1e-2


def test_a_chaotic_model_is_converted_with_a_warning(convert):
    nodes = " ".join(f"m{k} = MatMul(h{k}, w) h{k + 1} = Tanh(m{k})" for k in range(40))
    result = convert(model_of(f"h0 = Neg(x) {nodes} y = Neg(h40)", w=W * 8), {"x": X})
    assert result.types_of(*HEAVY) == [F16] * 40
    assert "Judge the results" in result.notes


def test_a_single_layer_that_loses_its_signal_stays(convert):
    result = convert(model_of("y = MatMul(x, w)", w=W - W.mean(0)), {"x": X + 3000})
    assert result.error(x=X + 3000) < 1e-2


def test_a_harmless_suspect_is_converted(convert):
    result = convert(model_of("h = MatMul(x, w) p = Softmax(h) y = MatMul(p, v)"), {"x": X * 300})
    assert result.types_of(*HEAVY, "Softmax") == [F16] * 3


def test_clipping_bounds_saturate(convert):
    result = convert(model_of(MLP.replace("Relu(h)", "Clip(h, zero, top)"), zero=f32(0), top=-LOWEST))
    assert result.count("Cast") == 2
    assert all(np.isfinite(onnx.numpy_helper.to_array(t)).all() for t in result.model.graph.initializer)


def test_operands_and_attributes_with_types_of_their_own(convert):
    text = """(float[N, 1, 4, 16] x, bool[16] on) => (float[N, 1, 8, 32] y) {
        h = MatMul(x, w) s = Shape(h) c = ConstantOfShape(s) k = Cast<to=1>(on) j = Concat<axis=2>(h, c)
        m = Mul(j, k) n = RandomNormalLike<seed=1.0>(m) a = Add(m, n) g = MatMul(a, v)
        y = Resize(g, , scales) }"""
    result = convert(parse(text, w=W, v=V, scales=f32([1, 1, 1, 2])))
    assert result.types_of(*HEAVY) == [F16, F16]
    assert result.types_of("RandomNormalLike") == [F32]
    assert result.error(x=rand(2, 1, 4, 16), on=X[0] > 0) < 2e-3


def test_bfloat16_raises_the_opset_for_its_layers(convert):
    model = parse("(float[1, 2, 8] x) => (float[1, 3, 6] y) {y = Conv(x, k)}", 11, 6, k=rand(3, 2, 3))
    result = convert(model, dtype="bfloat16")
    assert result.model.opset_import[0].version == 22
    assert result.types_of("Conv") == [BF16]
    assert "from 11 to 22" in result.notes
    held = convert(model, dtype="bfloat16", opset=17)
    assert held.types_of("Conv") == [F32]
    assert "--opset 22" in held.notes


@pytest.mark.parametrize("scale", [1, 300])
def test_branches_are_measured(convert, scale):
    nodes = """y = If(c) <then_branch = a () => (float[N, 16] p) {
            h = MatMul(x, w) s = Mul(h, h) p = MatMul(s, v)},
        else_branch = b () => (float[N, 16] q) {q = MatMul(x, v)}>"""
    feed = {"x": X * scale, "c": np.array(True)}
    result = convert(model_of(nodes, ", bool c"), feed)
    assert result.types_of("Mul") == [F16 if scale == 1 else F32]
    assert F16 in result.types_of(*HEAVY)
    assert result.error(**feed) < 2e-3
    assert result.error(**feed | {"c": np.array(False)}) < 2e-3


@pytest.mark.parametrize(("turns", "code"), [(2, F16), (14, F32)])
def test_every_turn_of_a_loop_is_measured(convert, turns, code):
    nodes = """y = Loop(n, , x) <body = b (int64 i, bool go, float[N, 16] s) => (bool on, float[N, 16] t) {
        on = Identity(go)
        t = If(go) <then_branch = p () => (float[N, 16] h) {h = MatMul(s, w)},
                    else_branch = q () => (float[N, 16] k) {k = Neg(s)}> }>"""
    feed = {"x": X, "n": i64(turns)}
    result = convert(model_of(nodes, ", int64 n", w=W * 3), feed)
    assert result.types_of(*HEAVY) == [code]
    assert result.error(**feed) < 3e-3


def test_a_scan_is_converted(convert):
    nodes = """y = Scan(x) <num_scan_inputs=1, scan_output_axes=[0],
        body = b (float[16] row) => (float[16] out) {out = MatMul(row, w)}>"""
    assert convert(model_of(nodes), {"x": X}).types_of(*HEAVY) == [F16]
    assert convert(model_of(nodes), {"x": X * 1e4}).types_of(*HEAVY) == [F32]


def test_quantized_layers_keep_their_pattern(convert):
    nodes = """h = MatMul(x, w) r = Tanh(h) q = QuantizeLinear(r, s) d = DequantizeLinear(q, s)
        u = DequantizeLinear(bytes, s) y = MatMul(d, u)"""
    result = convert(model_of(nodes, s=f32(0.01), bytes=(V * 100).astype(np.int8)))
    assert result.types_of(*HEAVY) == [F16, F32]
    assert "quantized" in result.notes


def test_an_unknown_operator_keeps_its_types_and_the_rest_goes_by_structure(convert):
    text = """(float[N, 16] x) => (float[N, 16] y) <float[N, 16] u> {
        h = MatMul(x, w) u = my.Thing(h) g = MatMul(u, v) e = Exp(g) y = Add(e, g) }"""
    result = convert(parse(text, domains=["my"], w=W, v=V))
    thing = next(node for node in result.nodes if node.domain)
    assert result.types[thing.input[0]] == F32
    assert result.types_of(*HEAVY, "Exp") == [F16, F16, F32]
    assert "structure and the weights alone" in result.notes


def test_an_overridable_initializer_stays_overridable(convert):
    result = convert(model_of(MLP, ", float[16, 16] w"))
    assert result.types["w"] == F32
    assert result.types_of(*HEAVY) == [F16, F16]
    assert result.error(x=X, w=V) < 2e-3


@pytest.mark.parametrize("kept", ["first", "h", "w"])
def test_what_is_kept_stays(convert, kept):
    result = convert(model_of(f"[first] {MLP}"), keep=[kept])
    assert result.types["h"] == result.types["w"] == F32
    assert result.types_of(*HEAVY) == [F32, F16]


@pytest.mark.parametrize(("dtype", "code"), [("float16", F16), ("bfloat16", BF16)])
def test_a_partly_half_model_loses_its_inner_casts(convert, dtype, code):
    nodes = "a = Cast<to=10>(x) b = MatMul(a, w) c = Cast<to=1>(b) r = Relu(c) y = MatMul(r, v)"
    result = convert(model_of(nodes, w=W.astype(np.float16)), dtype=dtype, verify=True)
    assert result.types_of(*HEAVY) == [code, code]
    assert result.count("Cast") == 2


def test_a_round_trip_through_the_other_type_still_rounds(convert):
    result = convert(model_of("a = Cast<to=10>(x) y = Cast<to=1>(a)"), dtype="bfloat16")
    assert result.error(x=X) == 0


def test_a_large_weight_is_stored_once(convert):
    big = rand(16, 16384) / 4
    text = """(float[N, 16] x, float[N, 16] z) => (float[N, 16384] a, float[N, 16384] b) {
        a = MatMul(x, w) b = MatMul(z, w) }"""
    result = convert(parse(text, w=big), {"x": X, "z": X * 1e5})
    assert sorted(result.types_of(*HEAVY)) == [F32, F16]
    assert result.path.stat().st_size < 0.51 * big.nbytes


def test_rewriting_or_converting_again_changes_nothing(convert, tmp_path):
    nodes = """h = MatMul(x, w) s = Mul(h, h) m = ReduceMean<axes=[-1]>(s) q = Sqrt(m) n = Div(h, q)
        g = MatMul(n, v) y = Add(g, x)"""
    result = convert(model_of(nodes, opset=13))
    for options in ({}, {"dtype": "float16"}):
        report = graphopt.rewrite(result.path, tmp_path / "again.onnx", verify=False, **options)
        assert report.rules == {}
        assert (tmp_path / "again.onnx").read_bytes() == result.path.read_bytes()


def test_a_model_without_floats_says_so(convert):
    result = convert(parse("(int64[3] x) => (int64[3] y) {y = Neg(x)}"))
    assert "nothing to convert" in result.notes
    assert session(result.path).run(None, {"x": i64([1, 2, 3])})[0].tolist() == [-1, -2, -3]
