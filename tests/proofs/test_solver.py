"""The solver proves right rules, refutes wrong ones, and claims no more than it has shown."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from needs import has_onnxruntime

pytest.importorskip("z3")

from graphopt.proofs import Counterexample
from graphopt.proofs.solver import prove
from graphopt.rewrites.language.parse import parse_rules

# Counterexamples are confirmed in this process, and older releases crash on empty tensors.
pytestmark = pytest.mark.skipif(not has_onnxruntime("1.32"), reason="needs onnxruntime 1.32")
WRONG = {rule.name: rule for rule in parse_rules(Path(__file__).with_name("wrong.rules").read_text("utf-8"))}
#: Far more than any of these takes, so that a slow machine gives the same answers.
SECONDS = 120


def answer(text):
    (rule,) = parse_rules(text)
    return prove(rule, SECONDS)


@pytest.mark.parametrize(
    "text",
    [
        "r: Mul(Abs(x), Abs(x)) => Mul(x, x)\n if is_float(x)",
        "r: Sub(Add(x, y), y) => x\n if is_integer(x)",
        "r: Not(Equal(x, x)) => IsNaN(x)",
        "r: Transpose(Transpose(x, perm=p), perm=q) => Transpose(x, perm=compose(p, q))",
        "r: Neg(Slice(x, s, e)) => Slice(Neg(x), s, e)",
        "r: Relu(Concat(x, y, axis=a)) => Concat(Relu(x), Relu(y), axis=a)",
        "r [rounding]: Div(x, near(1.4142135)) => Mul(x, 0.7071067811865476)",
        "r [rounding]: Mul(MatMul(x, w), scalar(k)) => MatMul(x, Mul(w, k))\n if is_float(x) and finite(k)",
        "r [changes-nan]: Mul(Exp(x), Exp(y)) => Exp(Add(x, y))",
        "r [changes-nan]: Sub(x, x) => Mul(x, 0)",
        "r [unsafe]: Abs(x) => x",
    ],
)
def test_right_rule_is_proved(text):
    assert str(answer(text)) == "proved (all values and sizes, up to rank 4)"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("r: Add(x, 0) => x", "x = -0.0"),
        ("r: Not(Less(x, y)) => GreaterOrEqual(x, y)", "nan"),
        ("r: Less(Add(x, 1), y) => Less(x, Sub(y, 1))\n if dtype(x) == i32", "214748364"),
        ("r: Neg(x) => Where(Equal(x, 123456789), x, Neg(x))\n if dtype(x) == i64", "123456789"),
        ("r: Slice(x, [0], [1000], [0]) => x", "right float32[1"),
        ("r: Neg(Neg(x)) => x if rank(x) != 5 else Neg(x)", "counterexample"),
        ("r: Max(x, optional(y)) => Neg(x) if y is None else Max(x, y)\n if is_integer(x)", "Max(x)"),
        ("r: Transpose(x, perm=p) => x\n if p is None", "unknown rank"),
        ("r: Neg(x) => Abs(x)\n if opset() == 13", "counterexample"),
        ("r [rounding]: Sub(x, x) => 0", "counterexample"),
        ("r [rounding]: Add(x, near(0.00001)) => x", "counterexample"),
        (
            "r [rounding]: Softmax(Transpose(x, perm=p), axis=a) => Transpose(Softmax(x, axis=p[a]), perm=p)",
            "opset",
        ),
        ("r [rounding]: ReduceSum(Add(x, scalar(k))) => Add(ReduceSum(x), k)", "counterexample"),
        ("r [changes-nan]: Abs(x) => x", "x = -"),
        ("r: Gather(x, const(i), axis=0) => Slice(x, i, Add(i, 1), [0])\n if shape(i) == [1]", "[-1]"),
    ],
)
def test_wrong_rule_is_refuted(text, shown):
    found = answer(text)
    assert isinstance(found, Counterexample), found
    assert shown in found.text


@pytest.mark.parametrize("name", sorted(WRONG)[::3])
def test_wrong_rule_is_neither_proved_nor_bounded(name):
    found = prove(WRONG[name], 3)
    assert isinstance(found, Counterexample) or found.level == "tested"


@pytest.mark.parametrize("name", ["needle-in-integers", "needle-in-two-inputs"])
def test_what_drawing_misses_is_found_and_can_be_replayed(name):
    found = prove(WRONG[name], SECONDS)
    left, right = (
        onnxruntime.InferenceSession(m).run(None, found.feed)[0] for m in (found.left, found.right)
    )
    assert not np.array_equal(left, right, equal_nan=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("r: Neg(x) => x\n if is_float(x) and is_integer(x)", "tested (the solver finds no model"),
        ("r: Add(x, scalar(k)) => x\n if k > 1 and k < 0", "tested (the solver finds no model"),
        ("r: Neg(x) => x\n if size(x) == 0", "tested (the solver finds no model"),
        ("r [rounding]: Det(Neg(Neg(x))) => Det(x)", "tested (Det has no meaning"),
        ("r: my.Op(x) => x", "tested (my.Op has no meaning"),
        ("r: Concat(*xs, axis=a) => Identity(Concat(*xs, axis=a))", "bounded (all values, lists of up to 2"),
        ("r: Gather(x, const(i), axis=0) => x\n if shape(i) == shape(x)[:1] and items(i) == range(0, size(i))", "bounded (all values, sizes up to 3"),
    ],
)  # fmt: skip
def test_standing_says_what_is_missing(text, expected):
    assert str(answer(text)).startswith(expected)


def test_computing_in_a_narrower_type_is_more_than_rounding():
    found = answer("r [rounding]: Neg(x) => Cast(Neg(Cast(x, to=f16)), to=f32)\n if dtype(x) == f32")
    assert isinstance(found, Counterexample)


@pytest.mark.parametrize(
    "text",
    [
        # One of many alternatives has another type.
        "r: Cast(Cast(x, to=f32) | Neg(Neg(x)) | Identity(Identity(x)) | Identity(Neg(Neg(x))) | Neg(Neg(Identity(x))) | Identity(x), to=i64) => Cast(x, to=i64)\n if dtype(x) == f64",
        "r: Cast(Identity(x), to=t, **_) => Cast(x, to=t)",
        "r [rounding]: Log(Sub(1, Min(x, 0.999999))) => Log(Sub(1, Min(x, 1)))",
        "r [rounding]: Mul(Div(x, Sub(scalar(k), 1)), Sub(k, 1)) => x\n if is_float(x) and 0.999999 < k < 100",
        "r [changes-nan]: Mul(x, scalar(k)) => Sub(x, x)\n if is_float(x) and k + 1 == 1",
        "r [changes-nan]: Mul(Mul(x, const(k)), 0) => Mul(Mul(x, 0), Sign(k))",
        "r: Neg(x) => Div(x, -1)\n if dtype(x) == i32",
        "r: Mul(x, Sub(y, y)) => Mul(Div(x, y), 0)\n if dtype(x) == i32",
        "r [rounding]: BatchNormalization(Identity(x), s, b, m, v)[0] => BatchNormalization(x, s, b, m, v)",
        "r: Relu(Relu(x)) => x if rank(x) > 8 else Relu(x)",
        "r: Slice(x, [0], [50000000], [0]) => x",
        "r: Expand(x, [1, 1]) => x\n if rank(x) <= 1 or is_float(x)",
        "r: Squeeze(Unsqueeze(x, axes=[0, 1]), axes=[0, 1]) => Neg(x) if rank(x) == 3 else x",
        "r: ReduceSum(Add(x, x), axes=[0]) => Mul(ReduceSum(x, axes=[0]), 2)\n if is_integer(x)",
        "r: ReduceSum(Transpose(x, perm=[1, 0]), axes=[1], keepdims=0) => ReduceSum(x, axes=[0], keepdims=0)",
    ],
)
def test_rule_that_is_wrong_in_a_corner_is_not_proved(text):
    found = answer(text)
    assert isinstance(found, Counterexample) or found.level == "tested"


def test_dividing_by_a_power_of_two_is_multiplying():
    assert answer("r: Div(x, 4) => Mul(x, 0.25)\n if is_float(x)").level == "proved"
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        for power in range(-14, 15):
            quotients, products = halves / np.float16(2.0**power), halves * np.float16(2.0**-power)
            assert np.array_equal(quotients, products, equal_nan=True)


def test_no_time_gives_no_proof():
    (rule,) = parse_rules("r: Neg(Neg(x)) => x")
    assert str(prove(rule, 0)) == "tested (the solver ran out of time)"
