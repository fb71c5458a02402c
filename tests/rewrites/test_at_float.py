"""`--compute-at-float`, and the reference that it is checked against."""

import numpy as np
import pytest
from halves import F16, F32, Converted, run_rounding
from models import i64, parse, rand, write

import graphopt
from graphopt.formats.onnx.load import load
from graphopt.parity.reference.at_float import at_float

EVERY = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY[np.isfinite(EVERY)].reshape(-1, 16)
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "root": 2**0.5, "eps": 1e-5}
RMS = "s = Pow(x, two) m = ReduceMean(s, last) e = Add(m, eps) q = Sqrt(e) y = Div(x, q)"
FORMULAS = {
    "silu": "s = Sigmoid(x) y = Mul(x, s)",
    "hardswish": "a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)",
    "gelu": "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)",
    "softplus": "e = Exp(x) a = Add(e, one) l = Log(a) g = Greater(x, six) y = Where(g, x, l)",
    "square-over-x": "s = Mul(x, x) y = Div(s, x)",
    "rms-norm": RMS,
    "layer-norm": "u = ReduceMean(x, last) c = Sub(x, u) " + RMS.replace("(x", "(c"),
    "norm-of-a-view": "z = Shape(x) f = Flatten<axis=0>(x) "
    + RMS.replace("(x", "(f").replace("y =", "n =")
    + " y = Reshape(n, z)",
}


def model_of(nodes, kind="float16", **weights):
    numbers = {name: np.float16(n).astype("f" if kind == "float" else "e") for name, n in NUMBERS.items()}
    known = {
        name: np.asarray(v) for name, v in (numbers | {"last": i64([-1])}).items() if f" {name}" in nodes
    }
    return parse(f"({kind}[N, 16] x) => ({kind}[N, 16] y) {{{nodes}}}", **known | weights)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_rounds_once(tmp_path, name):
    wide = write(tmp_path, model_of(FORMULAS[name], "float"), "wide.onnx")
    with np.errstate(over="ignore"):
        want = run_rounding(wide, x=FINITE.astype(np.float32)).astype(np.float16)
    result = Converted(tmp_path, model_of(FORMULAS[name]), compute_at_float=True, select=["dead-code"])
    assert result.count("Cast") == 2
    assert not np.array_equal(run_rounding(result.source, x=FINITE), want, equal_nan=True)
    np.testing.assert_array_equal(run_rounding(result.path, x=FINITE), want)
    np.testing.assert_array_equal(run_rounding(at_float(load(result.source)), x=FINITE), want)


def test_layers_biases_and_residuals_stay_half(tmp_path):
    nodes = "h = MatMul(x, w) a = Add(h, b) s = Sigmoid(a) m = Mul(a, s) g = Mul(m, x) y = Sub(g, x)"
    model = model_of(nodes, w=rand(16, 16).astype("e"), b=rand(16).astype("e"))
    result = Converted(tmp_path, model, compute_at_float=True, select=["dead-code"])
    assert result.types_of("MatMul", "Add", "Sigmoid", "Mul", "Sub") == [F16, F16, F32, F32, F16, F16]
    x = rand(64, 16).astype("e")
    np.testing.assert_array_equal(
        run_rounding(result.path, x=x), run_rounding(at_float(load(result.source)), x=x)
    )


def test_the_one_rounding_survives_a_cast_after_it(tmp_path):
    model = parse("(float16[N, 16] x) => (float[N, 16] y) {s = Sigmoid(x) m = Mul(x, s) y = Cast<to=1>(m)}")
    got = run_rounding(Converted(tmp_path, model, compute_at_float=True).path, x=FINITE)
    np.testing.assert_array_equal(got, got.astype(np.float16))


def test_it_mends_what_verify_finds(tmp_path):
    feed = {"x": (rand(4, 16) * 300).astype("e")}
    result = Converted(tmp_path, model_of(RMS), compute_at_float=True, verify=True, inputs=feed)
    assert result.report.status == "verified"
    assert graphopt.verify(result.source, inputs=feed).status == "mismatch"
    assert graphopt.verify(result.path, inputs=feed).status == "verified"
    assert graphopt.verify(result.source, result.path, inputs=feed).status == "verified"


def test_a_second_time_changes_nothing(tmp_path):
    result = Converted(tmp_path, model_of(RMS), compute_at_float=True)
    report = graphopt.rewrite(result.path, tmp_path / "again.onnx", compute_at_float=True, verify=False)
    assert report.rules == {}
    assert "changed nothing" in " ".join(report.notes)


def test_a_kept_node_stays_half(tmp_path):
    model = model_of("[gate] " + FORMULAS["silu"])
    assert Converted(tmp_path, model, compute_at_float=True, keep=["gate"]).types_of("Sigmoid") == [F16]


def test_with_dtype_the_activations_keep_float32(tmp_path):
    model = model_of(
        "h = MatMul(x, w) s = Sigmoid(h) m = Mul(h, s) y = MatMul(m, w)", "float", w=rand(16, 16)
    )
    result = Converted(tmp_path, model, dtype="float16", compute_at_float=True, verify=True)
    assert result.types_of("MatMul", "Sigmoid", "Mul") == [F16, F32, F32, F16]
