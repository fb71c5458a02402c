"""`verify MODEL`: validity, and where NaN and Inf arise."""

import numpy as np
import pytest
from checks import check, model
from models import f32, i64, rand

X = "(float[N,4] x) => (float[N,4] y)"
K = {"zero": f32(0), "one": f32(1), "minus_inf": f32(-np.inf), "lowest": f32(-3e38), "cap": i64(7)}


def found(body, x, head=X, **keywords):
    return check(model(f"{head} {{ {body} }}", **K, **keywords), inputs=({"x": np.reshape(x, (-1, 4))},))


def test_float16_overflow_that_the_cpu_hides():
    head = "(float16[N,4] x) => (float16[N,4] y)"
    body = "[square] s = Mul(x, x) y = Div(s, x)"
    verdict = found(body, [300] * 4, head)
    assert (verdict.status, verdict.node) == ("mismatch", "square")
    assert "is 300" in verdict.reason
    assert "--compute-at-float" in verdict.reason
    assert found(body, [200] * 4, head).status == "verified"


def test_overflow_in_a_norm_is_found_though_the_output_is_finite():
    body = "[square] s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r)"
    assert found(body, [300, 1, 2, 3], "(float16[N,4] x) => (float16[N,4] y)").node == "square"


def test_nan_before_a_relu_suggests_the_guard():
    verdict = found("n = Neg(x) [root] s = Sqrt(n) y = Relu(s)", [1, 2, -3, 4])
    assert verdict.node == "root"
    assert "spans -4 to 3" in verdict.reason
    assert "--sanitize-relu" in verdict.reason


@pytest.mark.parametrize(
    "body",
    [
        "c = Greater(x, zero) m = Where(c, x, minus_inf) y = Softmax(m)",
        "c = Greater(x, zero) m = Where(c, zero, lowest) t = Add(m, m) s = Add(x, t) y = Softmax(s)",
        "c = Greater(x, zero) f = Cast<to=1>(c) m = Log(f) s = Add(x, m) y = Softmax(s)",
        "c = Greater(x, zero) y = Where(c, x, minus_inf)",
        "c = Greater(x, zero) l = Log(x) y = Where(c, l, zero)",
        "c = Greater(x, zero) l = Log(x) i = Cast<to=7>(l) m = Min(i, cap) w = Where(c, m, cap)"
        " y = Cast<to=1>(w)",
        "n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(x, d)",
    ],
)
def test_a_masked_infinity_is_no_finding(body):
    assert found(body, [1, 0, -200, 2]).status == "verified"


def test_a_fully_masked_row_is_a_finding():
    body = "c = Greater(x, zero) m = Where(c, x, minus_inf) [weights] y = Softmax(m)"
    assert found(body, [-1] * 4).node == "weights"


def test_an_integer_made_from_infinity_is_a_finding():
    assert found("[log] l = Log(x) i = Cast<to=7>(l) y = Cast<to=1>(i)", [0, 1, 2, 3]).node == "log"


def test_what_the_caller_put_in_is_no_source():
    assert found("y = Sub(x, x)", [np.inf, np.nan, 0, 1]).status == "verified"


def test_a_damaged_weight_is_a_finding():
    weight = rand(4, 4)
    weight[1, 2] = np.nan
    verdict = found("[layer] y = MatMul(x, w)", [1, 2, 3, 4], w=weight)
    assert verdict.node == "layer"
    assert "'w' spans" in verdict.reason


@pytest.mark.parametrize(
    "text",
    [
        "(float[2] x, int64[2] n) => (float[2] y) { [bad] y = Add(x, n) }",
        "(float[2] x, float[3] z) => (float[2] y) { [bad] y = Add(x, z) }",
        "(float[2] x) => (float[2] y) { [bad] y = Relu<slope=1>(x) }",
        "(float[2] x) => (float[5] y) { [bad] y = Relu(x) }",
        "(int64[2] x) => (int64[2] y) { [bad] y = Sqrt(x) }",
    ],
)
def test_an_invalid_model_is_a_finding(text):
    verdict = check(model(text))
    assert (verdict.status, verdict.node) == ("mismatch", "bad")


def test_an_unknown_operator_is_unverified():
    assert check(model(f"{X} {{ y = Plugin(x) }}")).status == "unverified"


def test_the_trace_counts_what_is_not_finite():
    verdict = check(model(f"{X} {{ y = Log(x) }}"), inputs=({"x": f32([[1, 0, -1, 1]])},), trace=True)
    assert [(p.op, p.low, p.high, p.non_finite) for p in verdict.trace] == [("Log", 0, 0, 2)]


def test_an_onnx_node_in_the_domain_aten_is_no_torch_call():
    built = model("(float[3] x) => (float[3] y) { y = aten.clamp<min=1.0>(x) }", domains=["aten"])
    assert check(built).status in ("mismatch", "unverified")
