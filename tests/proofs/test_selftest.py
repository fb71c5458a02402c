"""The test that rules give themselves must reject wrong ones."""

import pytest

from graphopt.proofs import check_rule
from graphopt.rewrites.language.parse import parse_rules


def check(text):
    (rule,) = parse_rules(text)
    return check_rule(rule)


@pytest.mark.parametrize(
    "text",
    [
        "r: Add(x, 0) => x",
        "r: Log(Exp(x)) => x",
        "r: Sqrt(Mul(x, x)) => Abs(x)",
        "r: Mul(x, 0) => 0",
        "r [rounding]: Sub(x, x) => 0",
        "r [rounding]: Add(x, 0.01) => x",
        "r [rounding]: Sqrt(Mul(x, x)) => x",
        "r [unsafe]: Exp(x) => x",
        "r [changes-nan]: Relu(x) => Abs(x)",
        "r: Not(Less(x, y)) => GreaterOrEqual(x, y)",
        "r: Cast(Cast(x, to=via), to=t) => Cast(x, to=t)",
        "r: Clip(x, 0) => Relu(x)",
        "r: Div(x, 3) => Mul(x, 1 / 3)",
        "r: Transpose(Transpose(x, perm=p), perm=q) => Transpose(x, perm=compose(q, p))\n  given x: f32[3, 3, 3]",
        "r: Concat(x, y, axis=a) => Concat(y, x, axis=a)",
        "r: Add(Add(x, y), z) => Add(x, Add(y, z))",
    ],
)
def test_wrong_rule_gets_a_counterexample(text):
    assert "counterexample" in check(text)


def test_counterexample_names_the_value():
    assert "x = -0.0 gives 0.0 on the left and -0.0 on the right" in check("r: Add(x, 0) => x")


def test_every_float16_is_tried():
    assert "x = 1234.0 gives" in check(
        "r: Neg(x) => Where(Equal(x, 1234), x, Neg(x))\n  if is_float(x)"
    ).replace("1.234e+03", "1234.0")


@pytest.mark.parametrize(
    "text",
    ["r: Relu(x) => x\n  if rank(x) > 99", "r: Relu(Not(x)) => x", "r: Cast(x, to=t) => x\n  if t == string"],
)
def test_rule_that_never_fires_fails(text):
    assert "never fires" in check(text)


def test_example_that_does_not_fire_fails():
    assert "example 1" in check("r: Neg(Neg(x)) => x\n  if rank(x) == 1\n  given x: f32[2, 2]")


@pytest.mark.parametrize(
    "text",
    [
        "r: Relu(y := Relu(x)) => y",
        "r: Transpose(Transpose(x, perm=p), perm=q) => Transpose(x, perm=compose(p, q))",
        "r: Cast(Cast(x, to=via), to=back) => x\n  if back == dtype(x) and lossless(back, via)",
        "r [rounding]: Mul(MatMul(x, const(w)), scalar(s)) => MatMul(x, Mul(w, s))\n given x: f32[2, 3], w: f32[3, 4]",
        "r: Concat(*a, Concat(*b, axis=k), *c, axis=k) => Concat(*a, *b, *c, axis=k)",
        "r [unsafe]: Add(x, 0) => x",
        "r: Dropout(x)[0] => x",
        "r [rounding]: Pow(x, 2) | Mul(x, x) => Mul(Abs(x), Abs(x))",
    ],
)
def test_right_rule_passes(text):
    assert check(text) is None
