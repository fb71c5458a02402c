"""A difference counts where it cannot be rounding, and only there, on inputs as odd as a solver's."""

import numpy as np
import pytest
from models import parse

from graphopt.formats.onnx.read import from_proto
from graphopt.proofs import check_rule
from graphopt.proofs.confirming import confirm, fires
from graphopt.rewrites.language.parse import parse_rules

ODD = [
    0,
    -0.0,
    1,
    -1,
    1e-45,
    1e-38,
    1e-30,
    1e-20,
    1e-8,
    17,
    -100,
    1e8,
    1e20,
    3e38,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
]


def rule(text):
    return parse_rules(text)[0]


def model(nodes, inputs="float[n] x", result="float"):
    proto = parse(f"({inputs}) => ({result}[n] z) {{ {nodes} }}")
    return from_proto(proto)


def every_pair():
    x, y = (grid.ravel().astype(np.float32) for grid in np.meshgrid(ODD, ODD))
    return [{"x": x, "y": y}]


@pytest.mark.parametrize(
    ("text", "nodes"),
    [
        ("Mul(x, Reciprocal(y)) => Div(x, y)", "r = Reciprocal(y)  z = Mul(x, r)"),
        ("Mul(Abs(x), Abs(y)) => Sqrt(Mul(Mul(x, x), Mul(y, y)))", "a = Abs(x)  b = Abs(y)  z = Mul(a, b)"),
        (
            "Mul(Add(x, y), Sub(x, y)) => Sub(Mul(x, x), Mul(y, y))",
            "a = Add(x, y)  b = Sub(x, y)  z = Mul(a, b)",
        ),
        ("Sub(Add(x, y), y) => Add(x, Sub(y, y))", "a = Add(x, y)  z = Sub(a, y)"),
        ("Exp(Add(x, y)) => Mul(Exp(x), Exp(y))", "a = Add(x, y)  z = Exp(a)"),
        ("Floor(Div(x, y)) => Floor(Mul(x, Reciprocal(y)))", "a = Div(x, y)  z = Floor(a)"),
        ("Mul(y, Sigmoid(x)) => Div(y, Add(Exp(Neg(x)), 1))", "a = Sigmoid(x)  z = Mul(y, a)"),
    ],
)
def test_rounding_overflow_and_underflow_do_not_count(text, nodes):
    tagged, left = rule(f"r [changes-nan]: {text}"), model(nodes, "float[n] x, float[n] y")
    assert fires(tagged, left)
    assert confirm(tagged, left, every_pair()) is None
    assert confirm(rule(f"r: {text}"), left, every_pair())


@pytest.mark.parametrize("term", [1e-5, 1e-12, 1e-30])
def test_a_small_term_counts_beside_small_inputs(term):
    left = model(f"k = Constant<value=float {{{term}}}>()  z = Add(x, k)")
    found = confirm(rule("r [rounding]: Add(x, scalar(k)) => x"), left, [{"x": np.float32([term])}])
    assert found.feed["x"] == np.float32([term])


def test_each_tag_is_judged_on_the_inputs_that_it_names():
    def is_refuted(tag, text, nodes, value):
        return bool(confirm(rule(f"r [{tag}]: {text}"), model(nodes), [{"x": np.float32([value])}]))

    assert is_refuted("rounding", "Sub(x, x) => Sub(Sign(Tanh(x)), Sign(Tanh(x)))", "z = Sub(x, x)", np.inf)
    assert not is_refuted("changes-nan", "Sub(x, x) => Sub(Tanh(x), Tanh(x))", "z = Sub(x, x)", np.inf)
    assert is_refuted("changes-nan", "Abs(x) => x", "z = Abs(x)", -1)
    assert not is_refuted("unsafe", "Abs(x) => x", "z = Abs(x)", -1)


def test_a_division_that_would_stop_the_process_is_not_run():
    left = model("z = Div(x, y)", "int32[n] x, int32[n] y", "int32")
    feed = {"x": np.int32([-(2**31)]), "y": np.int32([-1])}
    assert confirm(rule("r: Div(x, y) => Div(Identity(x), y)"), left, [feed]) is None


def test_a_convolution_that_would_never_end_is_not_run():
    left = from_proto(parse("(float[1,1,4] x, float[1,1,k] w) => (float[1,1,m] z) { z = Conv(x, w) }"))
    feed = {"x": np.ones((1, 1, 4), np.float32), "w": np.ones((1, 1, 0), np.float32)}
    assert confirm(rule("r: Conv(x, w) => Neg(Conv(x, w))"), left, [feed]) is None


def test_odd_models_and_feeds_confirm_nothing():
    wrong, feed = rule("r: Neg(x) => x"), {"x": np.float32([1])}
    assert confirm(wrong, model("z = Neg(x)"), [feed])
    assert confirm(wrong, model("z = Abs(x)"), [feed]) is None
    assert confirm(wrong, model("z = Neg(x, x)"), [feed]) is None
    assert confirm(wrong, model("z = Neg(x)"), [{}]) is None
    assert confirm(wrong, model("z = Neg(x)"), [{"x": np.ones((2, 2))}]) is None


@pytest.mark.parametrize(
    "text",
    [
        "Sqrt(Mul(x, x)) => Abs(x)\n  if is_float(x)",
        "Add(Add(x, y), z) => Add(x, Add(y, z))",
        "Mul(Mul(x, const(a)), const(b)) => Mul(x, Mul(a, b))",
        "MatMul(MatMul(x, y), z) => MatMul(x, MatMul(y, z))\n  if rank(y) == 2 and rank(z) == 2 and is_float(x)",
        "Div(1, Add(Exp(Neg(x)), 1)) => Sigmoid(x)",
        "Cast(Cast(x, to=f16), to=f32) => x\n  if dtype(x) == f32",
    ],
)
def test_right_rule_passes_at_every_scale(text):
    assert check_rule(rule(f"r [rounding]: {text}"), empty=False) is None
