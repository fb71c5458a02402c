"""The search for a lowering, on made-up tables and in older opsets."""

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run, write
from needs import needs_onnxruntime
from targets import use_table

import graphopt
from graphopt.runtimes.targets.table import Fault

X = rand(2, 4, 6)


def refuses(*features):
    return [Fault(frozenset(features))]


def fitted(monkeypatch, model, options=(), **faults):
    """TensorRT is never run, so its table alone decides."""
    use_table(monkeypatch, "tensorrt", **faults)
    result = graphopt.optimize(model, verify=False, target="tensorrt", **dict(options))
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_same(model, result, **feed):
    for want, got in zip(run(model, **feed), run(result, **feed), strict=True):
        assert (want.dtype, want.shape) == (got.dtype, got.shape)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@needs_onnxruntime("1.32", "it runs these operators")
@pytest.mark.parametrize(
    ("nodes", "source", "opset"),
    [
        ("y = LayerNormalization(x, w, w)", 17, 9),
        ("y = RMSNormalization(x, w)", 23, 13),
        ('y = Gelu<approximate="tanh">(x)', 20, 11),
        ("y = HardSwish(x)", 14, 7),
        ("y = Mish(x)", 18, 13),
        ("y = Trilu<upper=0>(x)", 14, 11),
        ("y = GroupNormalization<num_groups=2>(x, c, c)", 21, 17),
        ("y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x, x, x)", 23, 13),
        ('a = Einsum<equation="bij,bkj->bik">(x, x) y = MatMul(a, x)', 12, 11),
        (
            "s = Shape<start=1>(x) r = ReduceMax<axes=[0], keepdims=0>(x) a = Reshape(r, s) y = Add(x, a)",
            15,
            13,
        ),
    ],
)
def test_newer_operators_come_apart(nodes, source, opset):
    model = parse(f"(float[n, 4, 6] x) => (float[n, 4, 6] y) {{ {nodes} }}", source, 11, w=rand(6), c=rand(4))
    result = graphopt.optimize(model, verify=False, opset=opset)
    onnx.checker.check_model(result, full_check=True)
    assert result.ir_version == max(onnx.helper.find_min_ir_version_for(result.opset_import), 4)
    assert_same(model, result, x=X)


def test_a_half_is_taken_apart_in_float32():
    model = parse(
        "(float16[n, 6] x) => (float16[n, 6] y) { y = LayerNormalization(x, w) }",
        17,
        w=np.ones(6, np.float16),
    )
    result = graphopt.optimize(model, opset=13, require_verify=True)  # the squares would overflow in float16
    assert (ops(result)[0], ops(result)[-1]) == ("Cast", "Cast")


def test_nodes_in_subgraphs_are_lowered():
    branches = (
        "then_branch=a () => (float[3] r) { r = Gelu(x) }, else_branch=b () => (float[3] r) { r = Mish(x) }"
    )
    model = parse(f"(float[3] x, bool c) => (float[3] y) {{ y = If<{branches}>(c) }}", 20, 9)
    result = graphopt.optimize(model, verify=False, opset=13)
    for c in (True, False):
        assert_same(model, result, x=rand(3), c=np.array(c))


def test_a_lowering_is_lowered_in_turn(monkeypatch):
    model = parse("(float[n, 4, 6] x) => (float[n, 4, 6] y) { y = Mish(x) }")
    result = fitted(monkeypatch, model, Mish=None, Softplus=None, Neg=None)
    assert not {"Mish", "Softplus", "Neg"} & {*ops(result)}
    assert_same(model, result, x=X * 50)


def test_a_lowering_that_leads_nowhere_leaves_no_trace(monkeypatch):
    model = parse("(float[n, 6] x) => (float[n, 6] y) { [mish] y = Mish(x) }")
    with pytest.raises(graphopt.UsageError, match=r"^1 node cannot be mended .*Mish node 'mish'"):
        fitted(monkeypatch, model, Mish=None, Tanh=None)


def test_fusions_do_not_produce_what_the_target_lacks(monkeypatch, encoder, tmp_path):
    use_table(monkeypatch, "tensorrt", Gelu=None)
    report = graphopt.rewrite(encoder, tmp_path / "out.onnx", verify=False, target="tensorrt", opset=20)
    assert "gelu" not in report.rules and "Erf" in report.operators_after


def test_lowerings_need_no_selecting_and_can_be_ignored(monkeypatch):
    model = parse("(float[6] x) => (float[6] y) { y = Reciprocal(x) }")
    assert ops(fitted(monkeypatch, model, {"select": "dead-code"}, Reciprocal=None)) == ["Div"]
    with pytest.raises(graphopt.UsageError, match="Reciprocal"):
        fitted(monkeypatch, model, {"ignore": "lower-reciprocal"}, Reciprocal=None)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize(
    "node", ["Conv<{}>(x, w)", "ConvTranspose<{}>(x, w)", "MaxPool<kernel_shape=[4], {}>(x)"]
)
def test_padding_is_spelled_out(monkeypatch, node, mode):
    text = node.format(f'auto_pad="{mode}", strides=[2]')
    model = parse(f"(float[n, 4, 7] x) => (float[n, 4, k] y) {{ y = {text} }}", w=rand(4, 4, 3))
    result = fitted(monkeypatch, model, **{node.partition("<")[0]: refuses("auto_pad not at its default")})
    assert len(ops(result)) == 1 and "auto_pad" not in str(result)
    assert_same(model, result, x=rand(2, 4, 7))


def test_a_scan_and_a_loop_are_written_out(monkeypatch):
    scan = "Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1], body=b (float[2, 6] s, float[2, 6] i) => (float[2, 6] t, float[2, 6] o) { t = Add(s, i) o = Tanh(t) }>"
    loop = "Loop<body=b (int64 i, bool c, float[2, 6] s) => (bool d, float[2, 6] t) { d = Identity(c) t = Sin(s) }>"
    model = parse(f"(float[2, 4, 6] x) => (float[2, 6] y, float[2, 6, 4] z) {{ a, z = {scan}(w, x) y = {loop}(n, , a) }}", w=rand(2, 6), n=i64(3))  # fmt: skip
    result = fitted(monkeypatch, model, Scan=None, Loop=None)
    assert ops(result).count("Tanh") == 4 and ops(result).count("Sin") == 3
    assert_same(model, result, x=X)


def test_a_narrow_integer_is_widened_and_wraps_as_before(monkeypatch):
    model = parse("(uint8[3] x) => (uint8[3] y) { y = Add(x, x) }")
    result = fitted(monkeypatch, model)
    assert ops(result) == ["Cast", "Add", "Cast"]
    assert_same(model, result, x=np.array([1, 130, 255], np.uint8))


@pytest.mark.parametrize(
    ("options", "rule"), [({}, "narrow-type"), ({"range": {"x": (0, 99)}}, "change-type")]
)
def test_int64_is_narrowed_within_ranges_or_with_a_note(options, rule, tmp_path):
    path = write(tmp_path, parse("(int64[n] x) => (int64[n] y) { [sum] y = CumSum(x, axis) }", axis=i64(0)))
    report = graphopt.rewrite(path, target="tensorrt", verify=False, **options)
    assert rule in report.rules
    assert any("'sum'" in note and "narrower" in note for note in report.notes) == (rule == "narrow-type")
    assert_same(path, report.output, x=i64([1, 99, 0, 5, 7]))


def test_float64_is_narrowed_inside_the_graph(tmp_path):
    path = write(tmp_path, parse("(double[n, 6] x) => (double[n, 6] y) { a = Mul(x, w) b = Tanh(a) y = Add(b, x) }", w=rand(6).astype(float) / 3))  # fmt: skip
    report = graphopt.rewrite(path, target="tensorrt")
    assert ops(onnx.load(report.output)) == ["Cast", "Mul", "Tanh", "Add", "Cast"]
    assert "The check in onnxruntime passed." in report.notes and any(
        "narrower" in note for note in report.notes
    )


def test_an_older_opset_changes_no_meaning():
    model = parse('(float[1, 1, 4, 4] x) => (float[1, 1, 6, 6] y) { y = Resize<mode="cubic">(x, , k) }', k=f32([1, 1, 1.5, 1.5]))  # fmt: skip
    with pytest.raises(graphopt.UsageError, match="no equivalent in opset 10"):
        graphopt.optimize(model, verify=False, opset=10)


def test_arithmetic_on_sizes_is_not_narrowed_in_silence(tmp_path):
    text = "(float[n] x) => (int64[n] y) { n = Size(x) r = Range(zero, n, one) s = Mul(r, r) y = CumSum(s, zero) }"
    report = graphopt.rewrite(
        write(tmp_path, parse(text, zero=i64(0), one=i64(1))), target="tensorrt", verify=False
    )
    assert any("CumSum" in note and "narrower" in note for note in report.notes)


def test_narrowing_one_node_leaves_the_others_strictly_checked(tmp_path):
    (tmp_path / "wrong.rules").write_text("idle-clip: Min(x, 50) => Identity(x)")
    text = "(float[n] x, double[n] d) => (float[n] y, double[n] e) { m = Min(x, k) y = Neg(m) e = Tanh(d) }"
    report = graphopt.rewrite(
        write(tmp_path, parse(text, k=f32(50))), target="tensorrt", rules=tmp_path / "wrong.rules"
    )
    assert {"idle-clip", "narrow-type"} <= report.rules.keys() and report.status == "mismatch"


@needs_onnxruntime("1.32", "its integer reductions stop at the ends of their type")
def test_an_integer_norm_neither_wraps_nor_overflows(monkeypatch):
    model = parse("(int32[2, 2] x) => (int32[2, 1] y) { y = ReduceL2(x, axes) }", axes=i64([1]))
    result = fitted(monkeypatch, model, ReduceL2=refuses("T=int32"), Clip=[])
    assert_same(model, result, x=np.array([[50000, 50000], [2**31 - 1] * 2], np.int32))


def test_a_batch_norm_that_trains_goes_on_training(monkeypatch):
    text = "(float[2, 4, 6] x, float[4] c) => (float[2, 4, 6] y) { y, a, b, d, e = BatchNormalization(x, c, c, c, c) }"
    with pytest.raises(graphopt.UsageError, match="cannot be mended"):
        fitted(monkeypatch, parse(text, 9), {"opset": 9}, BatchNormalization=refuses("B computed"))


def test_a_layer_norm_with_its_statistics_keeps_its_digits():
    model = parse(
        "(float[2, 4, 6] x) => (float[2, 4, 6] y, float[2, 4, 1] m) { y, m = LayerNormalization(x, w) }",
        17,
        w=rand(6),
    )
    result = graphopt.optimize(model, verify=False, opset=13)
    for want, got in zip(run(model, x=X + 1000), run(result, x=X + 1000), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-3)


@needs_onnxruntime("1.23", "it runs RMSNormalization")
def test_float64_stays_float64_in_a_body():
    model = parse(
        "(double[2, 4, 6] x) => (double[2, 4, 6] y) { y = RMSNormalization(x, w) }", 23, 11, w=np.ones(6)
    )
    assert_same(model, graphopt.optimize(model, verify=False, opset=17), x=X.astype(float) * 1e25)


def test_other_domains_get_an_opset_that_the_target_loads():
    model = parse(
        "(float[3] x) => (float[3] y) { y = ai.onnx.ml.Binarizer(x) }",
        21,
        10,
        domains=["ai.onnx.ml", "unused"],
    )
    model.opset_import[1].version = 5
    result = graphopt.optimize(model, verify=False, target="onnxruntime:1.17")
    assert ({i.domain: i.version for i in result.opset_import}, result.ir_version) == (
        {"": 20, "ai.onnx.ml": 4},
        9,
    )


@pytest.mark.parametrize(
    ("nodes", "options", "named"),
    [
        ("y = Neg(x)", {}, "'x'"),
        ("[add] y = Add(x, k)", {"range": {"x": (0, 9)}}, "'add'"),
        ("y = Neg(x)", {"range": {"x": (0, 9)}}, ""),
    ],
)
def test_the_narrowing_of_openvino_is_told(nodes, options, named, tmp_path):
    path = write(tmp_path, parse(f"(int64[3] x) => (int64[3] y) {{ {nodes} }}", k=i64(3_000_000_000)))
    notes = graphopt.rewrite(path, target="openvino", verify=False, **options).notes
    assert [note.partition(" at ")[2] for note in notes if "as int32" in note] == (
        [f"{named}."] if named else []
    )


@needs_onnxruntime("1.32", "it runs these operators")
@pytest.mark.parametrize(
    ("op", "text"),
    [
        ("HannWindow", "(int32 n) => (float[?] y) { y = HannWindow(n) }"),
        ("DFT", "(float[1, 10, 10, 1] x) => (float[1, 10, 10, 2] y) { y = DFT(x) }"),
        ("DynamicQuantizeLinear", "(float[6] x) => (uint8[6] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"),
    ],
)  # fmt: skip
def test_the_check_knows_what_a_lowering_changes(op, text, monkeypatch, tmp_path):
    use_table(monkeypatch, "tensorrt", **{op: refuses()})
    report = graphopt.rewrite(write(tmp_path, parse(text)), target="tensorrt")
    assert op not in report.operators_after and "The check in onnxruntime passed." in report.notes


@needs_onnxruntime("1.32", "it runs these operators")
def test_an_output_that_was_left_out_is_compared_with_nothing(monkeypatch, tmp_path):
    use_table(monkeypatch, "tensorrt", RNN=refuses("direction=reverse"))
    text = '(float[3, 1, 2] x) => (float[1, 1, 3] h) { "", h = RNN<direction="reverse", hidden_size=3>(x, w, r) }'
    path = write(tmp_path, parse(text, w=rand(1, 3, 2), r=rand(1, 3, 3)))
    report = graphopt.rewrite(path, target="tensorrt")
    assert "lower-reverse-direction" in report.rules and "The check in onnxruntime passed." in report.notes


def test_a_gemm_of_a_batch_is_not_taken_for_one_of_matrices():
    model = parse(
        "(float[2, 5, 3] a, float[5, 7] b) => (float[2, 3, 7] y) { y = Gemm<transA=1>(a, b) }", 29, 13
    )
    a, b = rand(2, 5, 3), rand(5, 7)
    (got,) = run(graphopt.optimize(model, verify=False, opset=10), a=a, b=b)
    np.testing.assert_allclose(got, a.transpose(0, 2, 1) @ b, rtol=1e-4, atol=1e-5)
