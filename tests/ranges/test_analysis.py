"""What the analysis proves, and which node it doubts where it cannot."""

import numpy as np
import pytest
from models import parse, run

from graphopt.formats.onnx.read import from_proto
from graphopt.graph.inference import infer
from graphopt.graph.ranges.analysis import Analysis

NUMBERS = {"zero": 0, "one": 1, "tiny": 1e-12, "half": 0.5, "minus_inf": -np.inf, "offset": 2.5}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()} | {
    "last": np.array([-1]),
    "causal": np.triu(np.full((16, 16), -np.inf, np.float32), 1),
    "hidden": np.full((16, 16), -np.inf, np.float32),
}


def analysed(nodes, bounds, shape="16,16"):
    used = {name: np.asarray(array) for name, array in CONSTANTS.items() if name in nodes}
    infer(model := from_proto(parse(f"(float[{shape}] x) => (float y) {{ {nodes} }}", opset=18, **used)))
    return Analysis(model, {"x": bounds}), model.graph.outputs[0]


@pytest.mark.parametrize(
    ("nodes", "bounds", "low", "high"),
    [
        ("y = Mul(x, x)", (-3, 2), 0, 9),
        ("a = Abs(x)  b = Abs(x)  y = Sub(a, b)", (-3, 2), 0, 0),
        ("m = ReduceMax(x, last)  y = Sub(x, m)", (-100, 100), -200, 0),
        ("m = ReduceMax(x, last)  d = Sub(x, m)  e = Exp(d)  y = ReduceSum(e, last)", (-100, 100), 1, 16),
        ("n = ReduceL2(x, last)  c = Max(n, tiny)  y = Div(x, c)", (-1e6, 1e6), -1, 1),
        ("s = Mul(x, x)  m = ReduceMean(s, last)  a = Add(m, tiny)  r = Sqrt(a)  i = Reciprocal(r)  y = Mul(x, i)", (-1e9, 1e9), -4, 4),
        ("p = Softmax(x)  y = ReduceSum(p, last)", (-50, 50), 1 / 16, 1),
        ("p = Softmax(x)  y = MatMul(p, x)", (-50, 50), -50, 50),
        ("m = Add(x, causal)  y = Softmax(m)", (-3, 3), 0, 1),
        ("c = Greater(x, one)  l = Log(x)  y = Where(c, l, zero)", (-9, np.e), 0, 1),
        ("c = Equal(x, zero)  s = Sin(x)  q = Div(s, x)  y = Where(c, one, q)", (-9, 9), -1, 1),
        ("s = Mul(x, x)  d = Sub(s, x)  a = Add(d, one)  y = Sqrt(a)", (-2, 2), 0.75**0.5, 7**0.5),
        ("a = Abs(x)  c = Less(a, half)  s = Where(c, one, x)  y = Reciprocal(s)", (-9, 9), -2, 2),
    ],
)  # fmt: skip
def test_relation_gives_tight_bounds(nodes, bounds, low, high):
    analysis, y = analysed(nodes, bounds)
    assert analysis.is_sound(y)
    assert (analysis.of(y).lowest, analysis.of(y).highest) == pytest.approx((low, high), rel=2e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("nodes", "bounds", "op"),
    [
        ("n = ReduceL2(x, last)  y = Div(x, n)", (-1, 1), "Div"),
        ("s = Mul(x, x)  d = Sub(s, x)  y = Sqrt(d)", (-2, 2), "Sqrt"),
        ("t = Tanh(x)  y = Acos(t)", (-20, 20), "Acos"),
        ("s = Sigmoid(x)  y = Log(s)", (-20, 0), "Log"),
        ("m = Add(x, hidden)  y = Softmax(m)", (-3, 3), "Softmax"),
        ("h = Cast<to=10>(x)  s = Mul(h, h)  y = Cast<to=1>(s)", (-300, 300), "Mul"),
        ("y = Cosh(x)", (0, 89), "Cosh"),
        # These results are finite, and wrong.
        ("s = Mul(x, x)  a = Add(s, one)  y = Div(one, a)", (-1e30, 1e30), "Mul"),
        ("l = Log(x)  i = Cast<to=7>(l)  y = Cast<to=1>(i)", (0, 1), "Log"),
        ("e = Exp(x)  a = Add(e, one)  l = Log(a)  y = Div(x, l)", (1, 100), "Exp"),
        ("e = Exp(x)  a = Add(e, one)  l = Log(a)  y = Min(l, offset)", (1, 100), "Exp"),
        ("d = Sub(x, one)  a = Exp(d)  b = Exp(x)  y = Div(a, b)", (0, 89), "Exp"),
        ("i = Cast<to=6>(x)  p = Pow(i, half)  y = Cast<to=1>(p)", (-1, 9), "Pow"),
        ("y = Det(x)", (0, 1), "Det"),
    ],
)
def test_first_doubt_is_named(nodes, bounds, op):
    analysis, y = analysed(nodes, bounds)
    assert not analysis.is_sound(y)
    assert analysis.doubts()[0].op == op


def test_an_overflow_that_has_the_right_limit_is_no_doubt():
    analysis, y = analysed("e = Exp(x)  a = Add(e, one)  y = Div(one, a)", (-200, 200))
    assert analysis.is_sound(y)


def test_a_dynamic_size_has_a_stated_bound():
    analysis, y = analysed("y = ReduceSum(x, last)", (0, 1), "2,n")
    assert 65_536 <= analysis.of(y).highest < 66_000


def test_a_convolution_leaves_something_to_average():
    text = "(float[1,1,n] x) => (float y) { c = Conv<strides=[4]>(x, w)  y = ReduceMean(c, last) }"
    infer(model := from_proto(parse(text, opset=18, w=np.ones((2, 1, 8), np.float32), last=np.array([-1]))))
    assert Analysis(model, {"x": (-1, 1)}).is_sound(model.graph.outputs[0])


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_layer_norm_of_a_nearly_level_row_keeps_to_its_range(kind, dtype):
    text = f"({kind}[N,31] x) => ({kind}[N,31] y) {{ y = LayerNormalization<epsilon=1e-12>(x, scale) }}"
    proto = parse(text, opset=18, scale=np.ones(31, dtype))
    x = np.repeat(np.geomspace(1, 1e15, 500, dtype=dtype)[:, None], 31, axis=1)
    x[:, 3] = np.nextafter(x[:, 3], dtype(np.inf))
    infer(model := from_proto(proto))
    assert (
        abs(run(proto, x=x)[0]).max() <= Analysis(model, {"x": (0, 2e15)}).of(model.graph.outputs[0]).highest
    )


@pytest.mark.parametrize(
    ("node", "x"),
    [
        ('Gelu<approximate="tanh">(x)', np.linspace(-8, -1, 9999, dtype=np.float32)),
        ("Sin(x)", np.linspace(3, np.pi, 64)),
    ],
)
def test_a_kernel_that_rounds_across_zero_keeps_to_its_range(node, x):
    kind = "float" if x.dtype == np.float32 else "double"
    proto = parse(f"({kind}[n] x) => ({kind}[n] y) {{ y = {node} }}", opset=20)
    infer(model := from_proto(proto))
    found, y = Analysis(model, {"x": (x[0], x[-1])}).of(model.graph.outputs[0]), run(proto, x=x)[0]
    assert found.lowest <= y.min() and y.max() <= found.highest
