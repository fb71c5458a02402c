"""`--quantize`, and `--max-error` in a conversion and in `verify`."""

import json

import numpy as np
import onnx
import pytest
from models import default_session, f32, i64, ops, parse, rand, write
from needs import needs_onnxruntime
from transformers_in_small import FAMILIES, chat_inputs, chat_model

import graphopt
from graphopt.cli.html import render_html
from graphopt.cli.main import run as command

pytestmark = needs_onnxruntime("1.32", "the fusions of quantized nodes are those of this release")

#: One feature is a hundred times the others, and another has a large mean, as in a transformer.
SPREAD, MEAN = f32([100, *[1] * 255]), f32([0, 50, *[0] * 254])
LAYERS = """(float[n, 64, 256] x) => (float[n, 64, 256] y) {
    a = MatMul(x, w1)  b = Add(a, bias)  c = Relu(b)  y = MatMul(c, w2) }"""


@pytest.fixture(autouse=True)
def untimed(request, monkeypatch):
    """The speed would depend on the machine, and so would the choice after it."""
    if "timed" not in request.node.name:
        monkeypatch.setattr("graphopt.quantizing.quick_speed", lambda *_: 2.0)


def layers(opset=17):
    w1 = rand(256, 512) / 16 / (SPREAD + MEAN)[:, None]
    return parse(LAYERS, opset, w1=w1, bias=rand(512, seed=1), w2=rand(512, 256, seed=2) / 16)


def rows(*seeds):
    return [{"x": rand(1, 64, 256, seed=100 + seed) * SPREAD + MEAN} for seed in seeds]


def distance(model, result, feed):
    want, got = (default_session(each).run(None, feed)[0] for each in (model, result))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def quantized(folder, model, **options):
    report = graphopt.rewrite(write(folder, model), **{"quantize": "int8"} | options)
    assert report.status == "verified", report.reason
    onnx.checker.check_model(result := onnx.load(report.output), full_check=True)
    return report, result


def test_linear_layers_multiply_in_integers_despite_outliers(tmp_path):
    report, result = quantized(tmp_path, model := layers(), max_error=0.04, inputs=rows(0, 1, 2, 3))
    assert ops(result).count("MatMulInteger") == 2 and not any(node.domain for node in result.graph.node)
    assert report.bytes_after < 0.3 * report.bytes_before
    assert 0.003 < distance(model, result, *rows(9)) < 0.04
    found = report.quantization
    assert (found["calibration_sets"], found["held_out_sets"], found["inputs"]) == (2, 2, "given")
    assert found["error"] == pytest.approx(
        max(distance(model, result, feed) for feed in rows(1, 3)), rel=0.02
    )
    assert report.max_error == pytest.approx(found["error"], rel=0.02) and found["bound"] <= 0.04
    assert json.loads(json.dumps(report.to_dict()))["quantization"]["trials"][0]["weight_bytes"]
    assert 'id="trade-off"' in render_html(report)


def test_the_layer_that_matters_to_the_output_stays_float(tmp_path):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        loud = MatMul(x, w1)  t = Tanh(x)  quiet = MatMul(t, w2)  s = Sin(quiet)  faint = Mul(s, k)  y = Sub(loud, faint) }"""
    model = parse(text, w1=rand(64, 64), w2=rand(64, 64, seed=1) / 8, k=f32(0.01))
    model.graph.node[0].name = "loud"
    report, _ = quantized(
        tmp_path, model, max_error=0.001, inputs=[{"x": rand(32, 64, seed=k)} for k in (5, 6)]
    )
    (wider,) = report.quantization["wider"]
    assert (wider["layer"], wider["form"]) == ("loud", "float") and "l2 error of about 0.00" in wider["why"]


def test_a_budget_that_nothing_meets_writes_nothing_and_names_one_that_works(tmp_path):
    path, options = write(tmp_path, layers()), {"quantize": "int8", "inputs": rows(0, 1)}
    report = graphopt.rewrite(path, max_error=1e-5, **options)
    assert (report.status, report.output, [*tmp_path.iterdir()]) == ("mismatch", None, [path])
    enough = float(report.reason.rpartition(" ")[2].rstrip("."))
    assert graphopt.rewrite(path, max_error=enough, verify=False, **options).output


def test_without_inputs_only_weights_are_quantized_and_the_result_is_timed(tmp_path):
    report, result = quantized(tmp_path, layers(), max_error=0.3)
    assert not any("Quant" in op for op in ops(result)) and report.bytes_after < 0.3 * report.bytes_before
    assert any("generated inputs" in note for note in report.notes) and report.quantization["speed"] > 0


def test_integer_arithmetic_that_runs_slower_is_dropped(tmp_path, monkeypatch):
    speeds = iter([0.5, 1.0])
    monkeypatch.setattr("graphopt.quantizing.quick_speed", lambda *_: next(speeds))
    report, result = quantized(tmp_path, layers(), max_error=0.3, inputs=rows(0, 1))
    assert "MatMulInteger" not in ops(result) and any("0.50 times" in note for note in report.notes)


@pytest.mark.parametrize(("target", "op"), [(None, "DequantizeLinear"), ("onnxruntime", "MatMulNBits")])
def test_four_bits_for_a_single_row(tmp_path, target, op):
    model = parse("(float[1, 256] x) => (float[1, 128] y) { y = MatMul(x, w) }", w=rand(256, 128))
    inputs = [{"x": rand(1, 256, seed=k)} for k in range(1, 5)]
    report, result = quantized(tmp_path, model, quantize="int4", max_error=0.2, inputs=inputs, target=target)
    assert op in ops(result) and report.bytes_after < 0.16 * report.bytes_before
    assert 0.03 < distance(model, result, {"x": rand(1, 256, seed=9)}) < 0.2


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_a_tied_table_is_quantized_once(tmp_path, bits):
    text = "(int64[n, s] ids) => (float[n, s, 512] y) { x = Gather(table, ids)  t = Tanh(x)  y = MatMul(t, copy) }"
    model = parse(text, table=(table := rand(512, 128)), copy=table.T.copy())
    inputs = [{"ids": np.random.default_rng(k).integers(0, 512, (2, 64))} for k in range(3)]
    limit, share = {"int8": (0.03, 0.15), "int4": (0.3, 0.08)}[bits]
    report, result = quantized(tmp_path, model, quantize=bits, max_error=limit, inputs=inputs[:2])
    assert report.bytes_after < share * report.bytes_before and distance(model, result, inputs[2]) < limit
    assert ("MatMulInteger" in ops(result)) == (bits == "int8")


def test_a_chat_model_keeps_its_cache_and_takes_a_padded_batch(tmp_path):
    family, model = FAMILIES["qwen2"], chat_model("qwen2")
    inputs = [chat_inputs(family, 1, length, 0) for length in (20, 24)]
    report, result = quantized(
        tmp_path, model, max_error=0.05, metric="kl", inputs=inputs, target="onnxruntime"
    )
    assert ops(result).count("MatMulNBits") == 2 and any("one token" in note for note in report.notes)
    assert distance(model, result, chat_inputs(family, padding=3)) < 0.03


def test_convolutions_and_their_sum_run_in_integers(tmp_path):
    text = """(float[n, 32, 12, 12] x) => (float[n, 32, 12, 12] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1, b)  r = Relu(a)  c = Conv<pads=[1,1,1,1]>(r, w2)  s = Add(c, r)  t = Relu(s)
        y = Conv<pads=[2,2,2,2], dilations=[2,2]>(t, w3) }"""
    uneven = f32(np.geomspace(0.03, 30, 32))[:, None, None, None]
    w1, w2, w3 = (rand(32, 32, 3, 3, seed=k) / 17 for k in range(3))
    reading = uneven.transpose(1, 0, 2, 3)
    model = parse(
        text, w1=w1 * uneven, b=rand(32) * uneven.ravel(), w2=w2 * uneven / reading, w3=w3 / reading
    )
    inputs = [{"x": rand(2, 32, 12, 12, seed=10 + k)} for k in range(5)]
    report, result = quantized(tmp_path, model, max_error=0.15, inputs=inputs[:4])
    assert report.quantization["layers"] == {"8 bits with fixed ranges": 3}
    made_by = {node.output[0]: node.op_type for node in result.graph.node}
    (add,) = (node for node in result.graph.node if node.op_type == "Add")
    assert [made_by[name] for name in add.input] == ["DequantizeLinear"] * 2
    assert distance(model, result, inputs[4]) < 0.15


def test_other_layers_and_branches_get_small_weights(tmp_path):
    text = """(float[5, 1, 64] x, bool flag) => (float[1, 32] y, float[5, 48] z) {
        all, last = LSTM<hidden_size=32>(x, w, r)  y = Squeeze(last, zero)  flat = Squeeze(x, one)
        z = If<then_branch = a () => (float[5, 48] p) { p = Gemm<transB=1, alpha=2.0>(flat, g) },
               else_branch = b () => (float[5, 48] q) { n = Neg(flat)  q = Gemm<transB=1>(n, g) }>(flag) }"""
    weights = {"w": rand(1, 128, 64) / 8, "r": rand(1, 128, 32, seed=1) / 8, "g": rand(48, 64, seed=2)}
    model = parse(text, zero=i64([0]), one=i64([1]), **weights)
    report, result = quantized(tmp_path, model, max_error=0.05)
    assert report.quantization["layers"] == {"8 bits in the file only": 3}
    for flag in (True, False):
        feed = {"x": rand(5, 1, 64, seed=7), "flag": np.array(flag)}
        for want, got in zip(*(default_session(m).run(None, feed) for m in (model, result)), strict=True):
            assert 0 < np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


def test_quantized_parts_stay_as_they_are(tmp_path):
    text = "(float[n, 64] x) => (float[n, 64] y) { w = DequantizeLinear(codes, step)  a = MatMul(x, w)  y = MatMul(a, v) }"
    codes = (rand(64, 64) * 30).astype(np.int8)
    _, result = quantized(tmp_path, parse(text, codes=codes, step=f32(0.01), v=rand(64, 64)), max_error=0.05)
    (kept,) = (tensor for tensor in result.graph.initializer if tensor.name == "codes")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(kept), codes)
    with pytest.raises(graphopt.UsageError, match="nothing to quantize"):
        graphopt.optimize(result, quantize="int8", max_error=0.05, verify=False)


def spoiled():
    feeds = rows(0, 1)
    feeds[1]["x"][0, 0, 0] = np.nan
    return feeds


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0}, "leaves no room"),
        ({"max_error": float("nan")}, "finite number"),
        ({"max_error": None}, "needs --max-error"),
        ({"quantize": None}, "goes with --quantize"),
        ({"quantize": "int3"}, "one of int8, int4"),
        ({"dtype": "float16"}, "does not go with half"),
        ({"metric": "top1", "max_error": 5}, "5% is --max-error 0.05"),
        ({"rtol": 0.1}, "takes the place of"),
        ({"inputs": rows(0)}, "too few inputs"),
        ({"inputs": rows(0, 0)}, "too few inputs"),
        ({"inputs": rows(0, 1), "metric": "top1", "max_error": 0.001}, "64 rows .* takes 1,000"),
        ({"inputs": spoiled()}, "'x' holds NaN"),
    ],
)
def test_a_request_that_cannot_work_says_why(tmp_path, options, message):
    with pytest.raises(graphopt.UsageError, match=message):
        graphopt.rewrite(
            write(tmp_path, layers()), **{"quantize": "int8", "max_error": 0.1, "verify": False} | options
        )


def test_verify_takes_its_budget_from_the_command_line_alone(tmp_path, capsys):
    path, sets = write(tmp_path, layers()), []
    for k, feed in enumerate(rows(0, 1)):
        np.savez(tmp_path / f"{k}.npz", **feed)
        sets += ["--inputs", str(tmp_path / f"{k}.npz")]
    assert (
        command(["rewrite", str(path), "--quantize", "int8", "--max-error", "0.05", "--no-verify", *sets])
        == 0
    )
    assert "held-out set" in capsys.readouterr().err
    pair = ["verify", str(path), str(tmp_path / "model.opt.onnx"), *sets]
    budgets = (
        [],
        ["--max-error", "0.05"],
        ["--max-error", "0.001"],
        ["--max-error", "0.2", "--metric", "top1"],
    )
    assert [command([*pair, *budget]) for budget in budgets] == [1, 0, 1, 0]


def test_float16_keeps_float32_where_the_budget_needs_it(tmp_path):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        quiet = MatMul(x, w2)  s = Sin(quiet)  faint = Mul(s, k)  loud = MatMul(x, w1)  y = Add(loud, faint) }"""
    path = write(tmp_path, parse(text, w1=rand(64, 64), w2=rand(64, 64, seed=1) / 8, k=f32(0.01)))
    halves = []
    for limit in (0.01, 2e-5):
        report = graphopt.rewrite(path, dtype="float16", max_error=limit)
        assert (report.status, report.tolerance) == ("verified", limit)
        halves.append(
            [t.data_type for t in onnx.load(report.output).graph.initializer if len(t.dims) == 2].count(10)
        )
    assert halves == [2, 1]
    assert graphopt.rewrite(path, dtype="float16", max_error=1e-9).status == "mismatch"
    with pytest.raises(graphopt.MismatchError, match="least l2 error"):
        graphopt.rewrite(path, dtype="float16", max_error=1e-9, verify=False)


@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"quantize": "int8"}])
def test_a_budget_does_not_excuse_a_wrong_rule(tmp_path, options):
    (rules := tmp_path / "wrong.rules").write_text("wrong: Relu(x) => LeakyRelu(x, alpha=0.01)")
    report = graphopt.rewrite(
        write(tmp_path, layers()), max_error=0.3, inputs=rows(0, 1), rules=rules, **options
    )
    assert report.status == "mismatch" and "The rule wrong fired" in report.reason


def test_an_easy_set_that_is_held_out_does_not_decide_alone(tmp_path):
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w)  y = Add(a, b) }", w=rand(64, 64), b=rand(64)
    )
    inputs = [{"x": rand(32, 64, seed=3) * scale} for scale in (1, 0.001)]
    _, result = quantized(tmp_path, model, quantize="int4", max_error=0.02, inputs=inputs)
    assert distance(model, result, {"x": rand(32, 64, seed=4)}) < 0.02


def test_nothing_but_nan_is_not_verified_by_a_budget(tmp_path):
    path = write(tmp_path, parse("(float[4] x) => (float[4] y) { z = Sub(x, x)  y = Div(z, z) }"))
    assert graphopt.verify(path, path, max_error=0.1).status == "unverified"
