"""Models on which a rule would be wrong without one of its conditions, each with its right value."""

import numpy as np
import onnx
import pytest
from models import f32, i64, parse, run
from needs import needs_onnxruntime

import graphopt

LARGEST = np.finfo(np.float32).max


def optimized(model):
    return graphopt.optimize(model, verify=False)


def test_a_second_clip_without_a_minimum_raises_minus_infinity():
    text = "(float[3] x) => (float[3] y) { t = Clip(x, , b)  y = Clip(t, , d) }"
    model = optimized(parse(text, b=f32(-np.inf), d=f32(-15.5)))
    np.testing.assert_array_equal(run(model, x=f32([-20, 1, -np.inf]))[0], f32([-LARGEST] * 3))


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        (
            "relu-after-nan-to-num",
            "c = Clip(x, low, high)  a = Where(isnan, one, c)  t = Where(below, lo, a)",
        ),
        (
            "relu-after-custom-nan-to-num",
            "a = Where(isnan, one, x)  b = Where(below, lo, a)  above = IsInf<detect_negative=0>(x)"
            "  t = Where(above, one, b)",
        ),
    ],
)
@pytest.mark.parametrize(("lo", "fires"), [(-0.0, False), (0.0, True), (-3, True)])
def test_a_relu_keeps_a_replacement_of_minus_zero(tmp_path, rule, steps, lo, fires):
    tests = "isnan = IsNaN(x)  below = IsInf<detect_positive=0>(x)"
    text = f"(float[2] x) => (float[2] y) {{ {tests}  {steps}  y = Relu(t) }}"
    model = parse(text, lo=f32(lo), one=f32(1), low=f32(-LARGEST), high=f32(LARGEST))
    onnx.save(model, source := tmp_path / "in.onnx")
    report = graphopt.rewrite(source, target := tmp_path / "out.onnx", select=[rule], verify=False)
    assert (rule in report.rules) == fires
    np.testing.assert_array_equal(run(target, x=f32([-np.inf, np.nan]))[0], f32([0, 1]))


def test_a_product_with_no_columns_keeps_its_rows():
    text = """(float[8,2,4] x) => (float[0] y) {
        flat = Flatten(x)  t = Gemm(flat, w)  y = Reshape<allowzero=1>(t, nothing) }"""
    model = optimized(parse(text, w=np.zeros((8, 0), np.float32), nothing=i64([0])))
    assert run(model, x=np.ones((8, 2, 4), np.float32))[0].shape == (0,)


def test_an_infinite_offset_stays_before_its_conv():
    text = "(float[1,1,3] x) => (float[1,1,2] y) { t = Add(x, k)  y = Conv(t, w) }"
    model = optimized(parse(text, k=f32(np.inf), w=f32([[[2, -1]]])))
    assert np.isnan(run(model, x=f32([[[1, 2, 3]]]))[0]).all()


def test_padding_stays_before_a_pool_whose_input_may_be_empty():
    text = "(float[1,1,n] x) => (float[1,1,m] y) { t = Pad(x, p)  y = AveragePool<kernel_shape=[2]>(t) }"
    model = optimized(parse(text, p=i64([0, 0, 1, 0, 0, 1])))
    np.testing.assert_array_equal(run(model, x=f32([[[]]]))[0], f32([[[0]]]), strict=True)


@needs_onnxruntime("1.23", "it runs opset 23")
def test_a_masked_row_of_halves_gives_the_mean_of_the_values():
    text = """(float16[1,1,1,2] q, float16[1,1,2,2] keys, float16[1,1,2,2] v) => (float16[1,1,1,2] y) {
        s = MatMul(q, keys)  t = Add(s, mask)  p = Softmax(t)  y = MatMul(p, v) }"""
    model = optimized(parse(text, opset=23, ir=10, mask=np.full((1, 2), -65504, np.float16)))
    v = np.float16([[[[1, 2], [3, 4]]]])
    np.testing.assert_array_equal(run(model, q=v[:, :, :1] * 0, keys=v, v=v)[0], [[[[2, 3]]]])


@pytest.mark.parametrize("centred", ["c = Identity(x)", "mean = ReduceMean(x, last)  c = Sub(x, mean)"])
@needs_onnxruntime("1.23", "it runs opset 23")
def test_a_norm_over_no_elements_keeps_its_steps(centred):
    text = f"""(float[2,0] x) => (float[2,0] y) {{
        {centred}  s = Mul(c, c)  v = ReduceMean(s, last)  t = Add(v, e)  r = Sqrt(t)  y = Div(c, r) }}"""
    model = optimized(parse(text, opset=23, ir=10, last=i64([1]), e=f32(0.001)))
    assert run(model, x=np.zeros((2, 0), np.float32))[0].shape == (2, 0)
