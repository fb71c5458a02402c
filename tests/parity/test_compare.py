"""Wrong rewrites are caught and located; right ones raise no alarm."""

import numpy as np
import onnx
import pytest
from checks import compare, model
from models import f32, i64, parse, rand, run

from graphopt.formats.meaning import Meaning, record
from graphopt.formats.onnx.read import from_proto

X = "(float[N,8] x) => (float[N,8] y)"
K = {"zero": f32(0), "one": f32(1), "two": f32(2), "six": f32(6), "tiny": f32(1e-10), "first": i64([0])}


def pair(head, a, b, **keywords):
    return [model(f"{head} {{ {body} }}", **K, **keywords) for body in (a, b)]


WRONG = {
    "negative inputs": (X, "y = Relu(x)", "y = Identity(x)"),
    "negative inputs of a divisor": (X, "y = Div(one, x)", "t = Abs(x) y = Div(one, t)"),
    "zero": (X, "c = Greater(x, zero) y = Cast<to=1>(c)", "c = GreaterOrEqual(x, zero) y = Cast<to=1>(c)"),
    "a threshold": (X, "c = Less(x, six) y = Cast<to=1>(c)", "c = LessOrEqual(x, six) y = Cast<to=1>(c)"),
    "negative zero": (X, "t = Add(x, zero) y = Reciprocal(t)", "y = Reciprocal(x)"),
    "an epsilon": (X, "a = Abs(x) t = Add(a, tiny) y = Log(t)", "a = Abs(x) y = Log(a)"),
    "NaN": (X, "y = Identity(x)", "c = IsNaN(x) y = Where(c, zero, x)"),
    "NaN's replacement": (X, "c = IsNaN(x) y = Where(c, one, x)", "c = IsNaN(x) y = Where(c, zero, x)"),
    "NaN in a comparison": (
        "(float[3] x) => (bool[3] y)",
        "t = Less(x, one) y = Not(t)",
        "y = GreaterOrEqual(x, one)",
    ),
    "Inf": (X, "y = Relu(x)", "y = Clip(x, zero)"),
    "x - x": (X, "y = Sub(x, x)", "s = Shape(x) y = ConstantOfShape(s)"),
    "large inputs": (X, "y = Relu(x)", "y = Clip(x, zero, six)"),
    "saturation": (
        "(float[8,8] x) => (int64[8,1] y)",
        "e = Exp(x) y = ArgMax<axis=1>(e)",
        "y = ArgMax<axis=1>(x)",
    ),
    "a second batch size": (X, "m = ReduceMean(x, first) y = Add(x, m)", "y = Add(x, x)"),
    "a lossy cast": (X, "h = Cast<to=10>(x) y = Cast<to=1>(h)", "y = Identity(x)"),
    "a narrow integer": (
        "(int32[8] x) => (int32[8] y)",
        "u = Cast<to=3>(x) y = Cast<to=6>(u)",
        "y = Identity(x)",
    ),
    "float64 through float32": (
        "(double[8] x) => (double[8] y)",
        "y = Neg(x)",
        "f = Cast<to=1>(x) n = Neg(f) y = Cast<to=11>(n)",
    ),
    "a dimension that broadcasts": (
        "(float[N] x, float[3] z) => (float[?] y, float[3] w)",
        "s = Shape(z) y = Expand(x, s) w = Neg(z)",
        "y = Identity(x) w = Neg(z)",
    ),
    "two unnamed dimensions": (
        "(float[?,?] x, float[?,?] z) => (float[?,?] y)",
        "s = Shape(z) y = Reshape(x, s)",
        "y = Identity(x)",
    ),
    "merged draws": (
        X,
        "a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b)",
        "a = RandomUniformLike(x) y = Sub(a, a)",
    ),
    "the other branch": (
        "(bool c, float[2] x) => (float[2] y)",
        "y = If(c) <then_branch = t () => (float[2] o) { o = Sin(x) },"
        " else_branch = e () => (float[2] p) { p = Cos(x) }>",
        "y = Sin(x)",
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_pair_that_differs_only_on(case):
    a, b = pair(*WRONG[case])
    verdict = compare(a, b)
    assert verdict.status == "mismatch"
    assert verdict.node in [node.name for node in a.graph.nodes]
    assert compare(a, a).status == compare(b, b).status == "verified"


RIGHT = {
    "reassociation": (X, "t = Mul(x, six) y = Div(t, two)", "k = Div(six, two) y = Mul(x, k)"),
    "an overflow avoided": (X, "e = Exp(x) s = Add(e, one) y = Log(s)", "y = Softplus(x)"),
    "log of softmax": (X, "s = Softmax(x) y = Log(s)", "y = Log(s2) s2 = Softmax(x)"),
    "renamed draws": (
        X,
        "[a] r = RandomNormalLike(x) y = Add(x, r)",
        "[b] q = RandomNormalLike(x) y = Add(q, x)",
    ),
}


@pytest.mark.parametrize("case", RIGHT)
def test_no_false_alarm(case):
    verdict = compare(*pair(*RIGHT[case]))
    assert verdict.status == "verified", verdict.reason
    assert verdict.max_error <= verdict.tolerance


def test_nan_throughout_is_not_verified():
    a, b = pair(X, "t = Sub(x, x) y = Div(t, t)", "t = Mul(x, zero) y = Div(t, t)")
    assert compare(a, a).status == "verified"
    a, b = pair(X, "t = Mul(x, bad) y = Sin(t)", "t = Mul(x, bad) y = Cos(t)", bad=f32(np.nan))
    verdict = compare(a, b)
    assert verdict.status == "unverified"
    assert "no evidence for" in verdict.reason


def test_a_mask_does_not_widen_the_tolerance():
    mask = f32([0] * 2 + [-3e38] * 6)
    assert compare(*pair(X, "y = Add(x, m)", "t = Mul(x, two) y = Add(t, m)", m=mask)).status == "mismatch"


def test_a_default_must_stay_overridable():
    head = "(float[2] x, float[2] k) => (float[2] y)"
    a, b = pair(head, "y = Mul(x, k)", "y = Mul(x, frozen)", k=f32([1, 2]), frozen=f32([1, 2]))
    assert compare(a, b).status == "mismatch"


def test_a_constant_may_become_a_default():
    a = model("(float[2] x) => (float[2] y) { y = Mul(x, k) }", k=f32([1, 2]))
    b = model("(float[2] k, float[2] x) => (float[2] y) { y = Mul(x, k) }", k=f32([1, 2]))
    assert (compare(a, b).status, compare(b, a).status) == ("verified", "mismatch")


def test_a_seeded_draw_is_no_constant():
    head, draw = "(float[4] x) => (float[4] y)", "r = RandomUniform<shape=[4], seed=7.0>() y = Add(x, r)"
    first = run(parse(f"{head} {{ {draw} }}"), x=f32([0] * 4))[0]
    assert compare(*pair(head, draw, "y = Add(x, k)", k=first)).status == "mismatch"


@pytest.mark.parametrize(
    ("head", "words"),
    [
        ("(float[N,8] x) => (float[N,8] z)", "output 'y'"),
        ("(float[N,8] x, float[1] more) => (float[N,8] y)", "input 'more'"),
        ("(double[N,8] x) => (double[N,8] y)", "float64"),
        ("(float[N,9] x) => (float[N,9] y)", "[N, 9]"),
    ],
)
def test_interfaces_must_agree(head, words):
    other = model(f"{head} {{ {head.split()[-1][0]} = Neg(x) }}")
    verdict = compare(model(f"{X} {{ y = Neg(x) }}"), other)
    assert verdict.status == "mismatch"
    assert words in verdict.reason


def test_pinned_sizes_are_used_and_noted():
    verdict = compare(
        model(f"{X} {{ y = Neg(x) }}"), model("(float[5,8] x) => (float[5,8] y) { y = Neg(x) }")
    )
    assert verdict.status == "verified"
    assert {feed["x"].shape for feed in verdict.feeds} == {(5, 8)}
    assert "[5, 8]" in verdict.notes[0]


def test_a_second_model_that_cannot_run_is_a_mismatch():
    a, b = pair(X, "[n] t = Neg(x) y = Abs(t)", "t = com.example.Neg(x) y = Abs(t)", domains=["com.example"])
    verdict = compare(a, b)
    assert (verdict.status, verdict.node) == ("mismatch", "n")
    assert "does not load" in verdict.reason


@pytest.mark.parametrize("version", [{"opset": 99}, {"ir": 99}])
def test_too_new_is_unverified(version):
    old, new = model(f"{X} {{ y = Neg(x) }}"), model(f"{X} {{ y = Neg(x) }}", **version)
    other = model(f"{X} {{ y = Abs(x) }}", **version)
    assert compare(new, other).status == compare(old, new).status == "unverified"
    assert compare(new, new).reason == "The models are identical, node for node."


def test_regions_around_an_unknown_operator_are_checked():
    start = "p = com.example.Plugin(x) "
    a, right = pair(X, start + "t = Relu(p) [r] y = Relu(t)", start + "y = Relu(p)", domains=["com.example"])
    wrong = pair(X, start + "y = Abs(p)", "y = Abs(x)", domains=["com.example"])[0]
    verdict = compare(a, right)
    assert verdict.status == "unverified"
    assert "Plugin" in verdict.reason
    assert "1 of the 1 changed regions agree" in verdict.notes[0]
    assert (compare(a, wrong).status, compare(a, wrong).node) == ("mismatch", "r")


def test_the_users_tolerance_holds():
    a, b = pair(X, "y = Identity(x)", "y = Mul(x, k)", k=f32(1.001))
    assert compare(a, b).status == "mismatch"
    assert compare(a, b, rtol=1e-2).status == compare(a, b, atol=1.0).status == "verified"
    a, b = pair(X, "y = Identity(x)", "y = Mul(x, k)", k=f32(1.000001))
    assert compare(a, b).status == "verified"
    assert compare(a, b, rtol=0.0, atol=0.0).status == "mismatch"
    assert compare(a, a, rtol=0.0, atol=0.0).status == "verified"


def test_failing_inputs_are_saved_and_fail_again(tmp_path):
    a, b = pair(*WRONG["NaN"])
    path = tmp_path / "bad inputs"
    assert compare(a, b, save_inputs=path).status == "mismatch"
    assert np.isnan(np.load(path)["x"]).any()
    assert compare(a, b, inputs=(path,)).status == "mismatch"


def test_recorded_liberties_are_taken_and_named():
    a, b = pair(*WRONG["negative zero"])
    record(b, Meaning(edge_values_change=True))
    verdict = compare(a, b)
    assert verdict.status == "verified"
    assert "an opt-in rule" in verdict.notes[0]


def halved(body, to=10, **keywords):
    return model(f"{X} {{ h = Cast<to={to}>(x) {body} y = Cast<to=1>(r) }}", opset=21, ir=10, **keywords)


@pytest.mark.parametrize(("to", "error"), [(10, 1e-3), (16, 1e-2)])
def test_a_conversion_is_judged_under_true_rounding(to, error):
    verdict = compare(model(f"{X} {{ s = Mul(x, x) y = Tanh(s) }}"), halved("s = Mul(h, h) r = Tanh(s)", to))
    assert verdict.status == "verified"
    assert error / 20 < verdict.max_error < error
    assert compare(model(f"{X} {{ y = Tanh(x) }}"), halved("r = Sigmoid(h)", to)).status == "mismatch"


def test_a_score_near_zero_does_not_fail_a_conversion():
    head, total = "(float[3] x) => (float[1] y)", "h = Cast<to=10>(x) r = ReduceSum(h) y = Cast<to=1>(r)"
    inputs = ({"x": [1.0004, -1, 0]}, {"x": [1, 2, -1]})
    assert compare(*pair(head, "y = ReduceSum(x)", total), inputs=inputs).status == "verified"


def test_a_conversion_that_overflows_is_located():
    a = model(f"{X} {{ [square] s = Mul(x, x) y = Div(s, x) }}")
    verdict = compare(a, halved("s = Mul(h, h) r = Div(s, h)"), inputs=({"x": np.full((1, 8), 300)},))
    assert (verdict.status, verdict.node) == ("mismatch", "square")


def test_a_half_precision_fusion_may_avoid_an_overflow():
    inputs = ({"x": np.full((1, 8), 300)},)
    a, b = halved("s = Mul(h, h) r = Div(s, h)"), halved("r = Identity(h)")
    assert compare(a, b, inputs=inputs).status == "verified"
    assert compare(b, a, inputs=inputs).status == "mismatch"


def test_trace_follows_the_error():
    a, b = pair(X, "s = Sin(x) [f] t = Mul(s, one) y = Neg(t)", "u = Sin(x) v = Mul(u, two) y = Neg(v)")
    points = compare(a, b, trace=True, inputs=({"x": rand(2, 8)},)).trace
    assert [(p.op, p.error) for p in points] == [("Sin", 0), ("Mul", 1), ("Neg", 1)]
    assert points[0].high == pytest.approx(np.sin(rand(2, 8)).max())


def test_models_without_a_kernel_are_compared_through_equivalents():
    a, b = pair("(int64[N] x) => (int64[N] y)", "y = Relu(x)", "t = Neg(x) y = Relu(t)", opset=17)
    assert compare(a, a).status == "verified"
    assert compare(a, b).status == "mismatch"


def test_an_ill_typed_second_model_is_not_verified():
    head = "(float[2] x, int64[2] n) => (float[2] y)"
    mixed, mended = pair(head, "y = Add(x, n)", "f = Cast<to=1>(n) y = Add(x, f)")
    assert compare(mixed, mended).status == "verified"
    assert compare(mended, mixed).status == "mismatch"
    assert compare(mixed, mixed).status == "unverified"


def test_sparse_weights_are_compared():
    def sparse(value):
        proto = parse("(float[3] x) => (float[3] y) { [add] y = Add(x, w) }")
        parts = onnx.numpy_helper.from_array(f32([value]), "w"), onnx.numpy_helper.from_array(i64([1]))
        proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [3]))
        return from_proto(proto)

    assert compare(sparse(2), sparse(2)).status == "verified"
    assert compare(sparse(2), sparse(3)).node == "add"
