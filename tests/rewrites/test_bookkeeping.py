"""Sizes stay exact: in floats, and where integers wrap around."""

import numpy as np
import pytest
from models import f32, i64, ops, parse, rand, session

import graphopt

CONSTANTS = {"p": f32(3), "q": f32(5), "one": f32(1), "zero": i64([0]), "nine": f32(9), "ones": f32([1])}
SIZE = "s = Shape(x)  f = Cast<to=1>(s)"
REGROUPED = {
    "mul-div": "a = Mul(f, p)  b = Div(a, q)",
    "div-mul": "a = Div(f, q)  b = Mul(a, p)",
    "div-div": "a = Div(f, p)  b = Div(a, q)",
    "mul-mul": "k = Div(one, p)  a = Mul(f, k)  b = Mul(a, nine)",
    "mul-reciprocal": "r = Reciprocal(f)  a = Mul(f, p)  b = Mul(a, r)",
    "div-reciprocal": "r = Reciprocal(f)  b = Div(p, r)",
}
STEPS = {
    "ceil": "y = Ceil(b)",
    "floor later": "c = Add(b, one)  d = Neg(c)  y = Floor(d)",
    "cast": "c = Cast<to=7>(b)  y = Cast<to=1>(c)",
    "cast like": "c = CastLike(b, s)  y = Cast<to=1>(c)",
    "comparison": "c = GreaterOrEqual(b, nine)  y = Cast<to=1>(c)",
    "remainder": "y = Mod<fmod=1>(b, one)",
    "threshold": "y = ThresholdedRelu<alpha=15.0>(b)",
    "scale": "y = Resize(ones, , b)",
    "range": "c = Squeeze(b)  y = Range(one, c, one)",
    "angle": "y = Sin(b)",
    "branch": "c = Greater(f, one)  y = If(c) <then_branch = t() => (float[1] u) { u = Ceil(b) }, else_branch = e() => (float[1] v) { v = Neg(f) }>",
    "known branch": "c = Greater(p, one)  y = If(c) <then_branch = t() => (float[1] u) { u = Ceil(b) }, else_branch = e() => (float[1] v) { v = Neg(f) }>",
    "loop": "two = Constant<value_int=2>()  y = Loop(two, , b) <body = l(int64 i, bool c, float[1] u) => (bool d, float[1] v) { d = Identity(c)  v = Ceil(u) }>",
}


def rewritten(text, feeds, **constants):
    model = parse(text, **constants)
    result = graphopt.optimize(model, verify=False)
    before, after = session(model), session(result)
    for feed in feeds:
        for want, got in zip(before.run(None, feed), after.run(None, feed), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    return result


def lengths(*sizes):
    return [{"x": np.zeros(n, np.float32)} for n in sizes or range(15, 200)]


@pytest.mark.parametrize("arithmetic", REGROUPED)
@pytest.mark.parametrize("step", STEPS)
def test_sizes_computed_in_floats_keep_every_step(arithmetic, step):
    text = f"(float[n] x) => (float[?] y) {{ {SIZE}  {REGROUPED[arithmetic]}  {STEPS[step]} }}"
    rewritten(text, lengths(), **CONSTANTS)


@pytest.mark.parametrize("arithmetic", REGROUPED)
def test_the_same_arithmetic_is_regrouped_where_it_decides_nothing(arithmetic):
    model = parse(f"(float[n] x) => (float[1] b) {{ {SIZE}  {REGROUPED[arithmetic]} }}", **CONSTANTS)
    arithmetic = [op for op in ops(model) if op in ("Mul", "Div", "Reciprocal")]
    assert len(ops(graphopt.optimize(model, verify=False))) < 2 + len(arithmetic)


@pytest.mark.parametrize(("kind", "dtype"), [("int64", np.int64), ("uint8", np.uint8), ("float", np.float32)])
def test_inputs_are_counted_exactly_too(kind, dtype):
    text = f"({kind}[n] x) => (float[n] y) {{ f = Cast<to=1>(x)  {REGROUPED['mul-div']}  y = Ceil(b) }}"
    rewritten(text, [{"x": np.arange(200, dtype=dtype)}], **CONSTANTS)


def test_bookkeeping_inside_a_branch_that_is_taken_out():
    branch = f"t() => (float[1] u) {{ {REGROUPED['mul-div']}  u = Ceil(b) }}"
    text = f"(float[n] x) => (float[1] y) {{ {SIZE}  c = Greater(p, one)  y = If(c) <then_branch = {branch}, else_branch = e() => (float[1] v) {{ v = Neg(f) }}> }}"
    assert "If" not in ops(rewritten(text, lengths(), **CONSTANTS))


@pytest.mark.parametrize("layer", ["f = Gather(w, x)", "e = Cast<to=1>(x)  f = MatMul(e, w)"])
def test_what_has_passed_through_weights_is_still_rewritten(layer):
    text = f"(int64[8] x) => (bool[?] y) {{ {layer}  {REGROUPED['mul-div']}  y = Greater(b, one) }}"
    assert "Div" not in ops(graphopt.optimize(parse(text, w=rand(8, 8), **CONSTANTS), verify=False))


def test_what_reaches_a_step_only_through_weights_is_still_rewritten():
    text = f"(int64[8] x) => (float[8] y) {{ f = Cast<to=1>(x)  {REGROUPED['mul-div']}  h = MatMul(b, w)  y = Floor(h) }}"
    assert "Div" not in ops(graphopt.optimize(parse(text, w=rand(8, 8), **CONSTANTS), verify=False))


def test_a_count_that_a_layer_decides_is_bookkeeping_again():
    text = f"(float[n,8] x) => (float[n] y) {{ h = MatMul(x, w)  i = ArgMax<axis=1, keepdims=0>(h)  f = Cast<to=1>(i)  {REGROUPED['mul-div']}  y = Ceil(b) }}"
    rewritten(text, [{"x": rand(400, 8)}], w=rand(8, 200), **CONSTANTS)


@pytest.mark.parametrize(
    "count",
    [
        "h = MatMul(x, w)  m = Greater(h, low)  k = Cast<to=6>(m)  t = ReduceSum(k, first)  f = Cast<to=1>(t)",
        "h = MatMul(x, w)  m = Greater(h, low)  k = Cast<to=1>(m)  f = ReduceSum(k, first)",
        "u = Cast<to=1>(i)  v = Transpose(u)  t = MatMul(v, u)  f = ReduceMax(t, zero)",
        "g = Gather(sizes, i)  f = ReduceSum(g, zero)",
        "g = Gather(pairs, i)  f = ReduceSum(g, zero)",
    ],
)
def test_counts_of_any_type_and_from_tables_are_bookkeeping(count):
    text = f"(float[n,8] x, int64[20,1] i) => (float[?] y) {{ {count}  {REGROUPED['mul-div']}  c = Ceil(b)  y = Reshape(c, flat) }}"
    feeds = [{"x": rand(n, 8), "i": i64([[n % 5 == 0 and 5]] + [[0]] * 19)} for n in range(1, 60)]
    tables = {"sizes": f32([[0] * 4] * 5 + [[25] * 4]), "pairs": f32([[0, 0.5]] * 5 + [[25, 0.5]] * 5)}
    arguments = {"w": rand(8, 25), "low": f32(-100), "first": i64([1]), "flat": i64([-1])}
    assert "Div" in ops(rewritten(text, feeds, **tables, **arguments, **CONSTANTS))


@pytest.mark.parametrize(
    "arithmetic",
    [
        "i = Cast<to=6>(s)  a = Mul(i, k)  b = Div(a, k)",
        "i = Cast<to=6>(s)  a = Mul(i, i)  b = Div(a, i)",
        "i = Cast<to=6>(s)  a = Add(i, top)  c = Greater(a, k)  b = Cast<to=6>(c)",
        "i = Cast<to=6>(s)  a = Mul(i, k)  b = Max(a, i)",
        "a = Mul(s, wide)  c = Cast<to=6>(a)  b = Div(c, k)",
        "a = Mul(s, wide)  c = Mul(a, wide)  d = Mul(c, wide)  e = Div(d, wide)  g = Div(e, wide)  b = Div(g, wide)",
    ],
)
def test_integers_wrap_around_as_they_did(arithmetic):
    text = f"(float[n] x) => (int64[1] y) {{ s = Shape(x)  {arithmetic}  y = Cast<to=7>(b) }}"
    rewritten(text, lengths(5, 3000, 50_000), k=np.int32(10**6), top=np.int32(2**31 - 100), wide=i64(10**6))


def test_int32_sizes_that_a_tensor_bounds_are_still_known():
    text = """(float[b,s,64] x) => (float[?,?] y) {
        shape = Shape(x)  i = Cast<to=6>(shape)  rows = Gather(i, zero)  length = Gather(i, first)
        width = Mul(length, k)  both = Concat<axis=0>(rows, width)  target = Cast<to=7>(both)
        flat = Reshape(x, target)  again = Shape(flat)  y = Reshape(flat, again) }"""
    result = rewritten(text, [{"x": rand(2, 3, 64)}], zero=i64([0]), first=i64([1]), k=np.int32(64))
    assert ops(result).count("Reshape") == 1
