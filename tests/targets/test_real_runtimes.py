"""Models that a runtime refuses or gets wrong as they are, and takes after a rewrite for it."""

import numpy as np
import onnx
import pytest
from models import f32, i64, parse, rand, run
from needs import needs_onnxruntime
from targets import REAL, is_right_in

import graphopt

pytestmark = [needs_onnxruntime("1.32", "some cases need its kernels"), pytest.mark.xdist_group("targets")]
CONSTANTS = {
    "w": rand(6),
    "pads": i64([0, 0, 1, 2, 0, 0, 2, 1]),
    "cuts": i64([0, 0, -1, 2, 0, 0, 2, -1]),
    "sizes": i64([3, 4]),
    "keys": rand(2, 4, 3, 6),
    "kernel": (rand(2, 4, 2, 2) * 9).astype(np.int8),
    "hundred": f32(100),
    "four": i64(4),
    "places": i64([[0, -1], [-2, 1]]),
}
#: Nodes on `x`, the opset, and the runtimes that fail on them as they are.
CASES = [
    ('y = Pad<mode="wrap">(x, pads)', 19, "openvino tract"),
    ("y = Pad(x, cuts)", 18, "tract"),
    ('y = Resize<mode="linear", antialias=1, axes=[2, 3]>(x, , , sizes)', 18, "openvino opencv"),
    ("y = Attention<softcap=2.0>(x, keys, keys)", 23, "tract opencv onnxruntime:1.17"),
    ("y = RMSNormalization(x, w)", 23, "onnxruntime:1.17"),
    ("y = LpPool<kernel_shape=[2, 2]>(x)", 18, "tract"),
    ("y = MaxPool<kernel_shape=[2, 1], strides=[3, 3], ceil_mode=1>(x)", 22, "openvino onnxruntime:1.17"),
    ("a = Mul(x, hundred) y = Softplus(a)", 18, "tract opencv"),
    ("a = Mul(x, hundred) y = ReduceLogSumExp<axes=[3]>(a)", 17, "tract"),
    ("a = Mul(x, hundred) b = Cast<to=7>(a) c = Mod(b, four) y = Cast<to=1>(c)", 18, "tract"),
    ("a = Transpose<perm=[0, 1, 3, 2]>(x) b = Concat<axis=2>(a, a) y = Trilu(b)", 18, "opencv"),
    # Whether OpenVINO gets this wrong depends on the processor.
    ("a = Log(x) b = Greater(a, hundred) y = Cast<to=1>(b)", 18, ""),
    (
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)",
        18,
        "openvino",
    ),
    ("a = Mul(x, hundred) y = LogSoftmax(a)", 18, "tract opencv"),
    ("y = GatherND(x, places)", 18, "tract opencv"),
    ("a = Abs(x) b = Cast<to=2>(a) c = ConvInteger(b, kernel) y = Cast<to=1>(c)", 18, "onnxruntime:1.17"),
]


def model_of(nodes, opset):
    used = {name: value for name, value in CONSTANTS.items() if f" {name}" in nodes}
    model = parse(f"(float[2, 4, 5, 6] x) => (float y) {{ {nodes} }}", opset, 10 if opset > 20 else 9, **used)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("name", REAL)
def test_each_case_is_right_after_a_rewrite(name):
    feed = {"x": rand(2, 4, 5, 6)}
    for nodes, opset, failing in CASES:
        model = model_of(nodes, opset)
        assert name not in failing.split() or not is_right_in(name, model, model, feed), nodes
        assert is_right_in(name, model, graphopt.optimize(model, verify=False, target=name), feed), nodes


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("opset", [None, 23])
def test_the_encoder_runs_everywhere(name, opset, encoder):
    # OpenCV fuses its attention, and needs the mask before that.
    original, feed = (
        onnx.load(encoder),
        {"input_ids": i64([[3, 1, 4, 1, 5]]), "attention_mask": i64([[1, 1, 1, 0, 0]])},
    )
    start = graphopt.optimize(original, verify=False, opset=opset)
    assert is_right_in(name, original, graphopt.optimize(start, verify=False, target=name), feed)


@pytest.mark.parametrize("opset", [13, 18])
def test_tract_hands_back_sizes(opset):
    model, feed = parse("(float[n, 3] x) => (int64[2] y) { y = Shape(x) }", opset), {"x": rand(2, 3)}
    assert not is_right_in("tract", model, model, feed)
    assert is_right_in("tract", model, graphopt.optimize(model, verify=False, target="tract"), feed)


def test_tract_gets_no_names_that_it_cannot_unify():
    model = parse("(float[n, 3] x) => (float[k, 3] y) <float[m, 3] r> { r = Exp(x) y = Add(r, x) }")
    assert not is_right_in("tract", model, model, {"x": rand(2, 3)})
    result = graphopt.optimize(model, verify=False, target="tract")
    assert not result.graph.value_info and is_right_in("tract", model, result, {"x": rand(2, 3)})


def test_tract_takes_two_counts_of_one_computed_length():
    model = parse(
        """(float[3] x) => (float[?] y) <int64 zero = {0}, int64 one = {1}, float from = {0}, float by = {1}> {
            s = ReduceMax<keepdims=0>(x) n = Cast<to=7>(s) r = Range(zero, n, one) k = Shape(r) l = Gather(k, zero)
            f = Cast<to=1>(l) again = Range(from, f, by) a = Reshape(again, k) c = Cast<to=1>(r) y = Add(a, c) }"""
    )
    result, feed = graphopt.optimize(model, verify=False, target="tract"), {"x": f32([1, 4, 2])}
    assert run(result, **feed)[0].tolist() == [0, 2, 4, 6] and is_right_in("tract", model, result, feed)
