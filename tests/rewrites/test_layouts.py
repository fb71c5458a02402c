"""Channels first or last for each region, and the minimum cut that chooses."""

import itertools
import random

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run, write
from needs import needs_onnxruntime

import graphopt
from graphopt.rewrites.passes.min_cut import best_choice

X = rand(2, 6, 5, 4)
CONSTANTS = {
    "weights": rand(4, 4, 1, 1),
    "bias": rand(4),
    "rows": rand(6, 1, 1),
    "low": f32(-0.5),
    "step": f32(0.25),
    "steps": f32([0.25, 0.5, 0.125, 1]),
    "zeros": np.zeros(4, np.int8),
    "pads": i64([0, 1, 2, 0, 0, 0, 1, 0]),
    "pair": i64([1, 2]),
    "back": i64([-2]),
    "starts": np.array([0, 1], np.int32),
    "ends": np.array([9, 4], np.int32),
    "repeats": i64([1, 2, 3, 1]),
    "scales": f32([1, 2, 1.5, 1]),
    "wider": f32([1, 1, 2, 1]),
    "sizes": i64([9, 7]),
    "block": rand(2, 1, 5, 4),
}
#: From `a` to `b`, with channels last.
MIDDLES = [
    "s = Sigmoid(a) b = Mul(a, s)",
    "s = Mul(a, rows) t = Clip(s, low) b = PRelu(t, bias)",
    "s = Greater(a, bias) b = Where(s, a, low)",
    "s = ReduceMean(a, pair) b = Sub(a, s)",
    "s = ReduceL2(a, back) b = Sub(a, s)",
    'b = Pad<mode="reflect">(a, pads)',
    "b = Pad(a, pair, low, back)",
    "b = Slice(a, starts, ends)",
    "b = Tile(a, repeats)",
    "b = Gather<axis=2>(a, pair)",
    "s, t = Split<axis=-1, num_outputs=2>(a) b = Concat<axis=3>(t, s)",
    "b = Concat<axis=1>(a, block)",
    'b = Resize<mode="linear">(a, , scales)',
    "b = Resize<axes=[1, 2]>(a, , , sizes)",
    "s = Softmax<axis=2>(a) b = Add(s, a)",
    "s = QuantizeLinear(a, step) b = DequantizeLinear(s, step)",
    "s = QuantizeLinear<axis=3>(a, steps, zeros) b = DequantizeLinear<axis=-1>(s, steps, zeros)",
]


def conv(x, y):
    return f"{y}0 = Transpose<perm=[0, 3, 1, 2]>({x}) {y}1 = Conv({y}0, weights) {y} = Transpose<perm=[0, 2, 3, 1]>({y}1)"


def model_of(nodes, outputs="float[?, ?, ?, ?] y", shape="2, 6, 5, 4"):
    used = {name: value for name, value in CONSTANTS.items() if f" {name}" in nodes}
    return parse(f"(float[{shape}] x) => ({outputs}) {{ {nodes} }}", **used)


def transposes_left(model, **options):
    result = graphopt.optimize(model, verify=False, **options)
    onnx.checker.check_model(result, full_check=True)
    for want, got in zip(run(model, x=X), run(result, x=X), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)
    return ops(result).count("Transpose")


@needs_onnxruntime("1.32", "it has these kernels")
@pytest.mark.parametrize("middle", MIDDLES)
def test_no_transpose_is_left_between_two_convolutions(middle):
    assert transposes_left(model_of(f"{conv('x', 'a')} {middle} {conv('b', 'y')}")) == 2


def test_a_pooled_result_needs_no_transpose(tmp_path):
    nodes = f"{conv('x', 'a')} [gate] s = Sigmoid(a) m = Mul(a, s) {conv('m', 'c')} d = Add(c, m) y = ReduceMean<keepdims=0>(d, pair)"
    report = graphopt.rewrite(write(tmp_path, model_of(nodes, "float[n, 4] y", "n, h, w, 4")))
    assert (report.status, report.operators_after["Transpose"]) == ("verified", 1)
    assert "gate" in [node.name for node in onnx.load(report.output).graph.node]


def test_a_region_that_ends_in_another_transpose_is_verified(tmp_path):
    nodes = f"{conv('x', 'a')} s = Tile(a, repeats) t = Transpose<perm=[2, 0, 1, 3]>(s) {conv('t', 'y')}"
    report = graphopt.rewrite(write(tmp_path, model_of(nodes)))
    assert (report.status, report.operators_after["Transpose"]) == ("verified", 3)


def test_sizes_are_read_in_the_new_order():
    middle = "s = Shape<start=1, end=3>(a) t = Mul(s, pair) b = Resize<axes=[1, 2]>(a, , , t)"
    assert transposes_left(model_of(f"{conv('x', 'a')} {middle} {conv('b', 'y')}", shape="n, h, w, 4")) == 2


def test_a_region_is_cut_where_that_is_cheapest():
    nodes = f"{conv('x', 'a')} s = Exp(a) t = Mul(s, a) {conv('t', 'y')} u = Tanh(t) v = Erf(t)"
    assert transposes_left(model_of(nodes, ", ".join(f"float[?, ?, ?, ?] {name}" for name in "yuv"))) == 3


@pytest.mark.parametrize("node", ["Relu(x)", "Add(x, bias)", "Mul(x, x)", "Concat<axis=1>(x, x)"])
def test_a_shared_transpose_is_not_moved_to_and_fro(node):
    nodes = f"a = Transpose<perm=[0, 3, 1, 2]>(x) s = {node} b = Transpose<perm=[0, 3, 1, 2]>(s)"
    assert transposes_left(model_of(nodes, "float[?, ?, ?, ?] a, float[?, ?, ?, ?] b")) == 1


def test_two_small_transposes_do_not_become_a_large_one():
    nodes = f"{conv('x', 'a')} {conv('a', 'b')} s = Tile(a, repeats) t = Tile(b, repeats) y = Pow(s, t)"
    report = graphopt.optimize(model_of(nodes), verify=False)
    assert ops(report)[-1] == "Pow"


@pytest.mark.parametrize(
    "middle",
    [
        "b = Softmax(a)",
        "s = ReduceMean<axes=[3]>(a) b = Sub(a, s)",
        "b = ReduceMax<axes=[1]>(a)",
        'b = Resize<mode="linear">(a, , wider)',
    ],
)
def test_what_depends_on_the_layout_stays_in_it(middle):
    model = model_of(f"{conv('x', 'a')} {middle} c = Mul(b, b) {conv('c', 'y')}")
    model.opset_import[0].version = 13
    assert transposes_left(model) == 4


@pytest.mark.parametrize("options", [{"keep": "s"}, {"ignore": "choose-layout"}])
def test_the_user_can_keep_the_layout(options):
    assert transposes_left(model_of(f"{conv('x', 'a')} {MIDDLES[0]} {conv('b', 'y')}"), **options) > 2


def test_the_cut_is_the_smallest_of_the_best_choices():
    rng = random.Random(0)
    for _ in range(150):
        gains, costs = ([(rng.randint(1, 6), {*rng.sample(range(6), rng.randint(1, 3))}) for _ in range(5)] for _ in range(2))  # fmt: skip
        worth = {
            frozenset(s): sum(w for w, g in gains if g <= {*s}) - sum(w for w, c in costs if c & {*s})
            for size in range(7)
            for s in itertools.combinations(range(6), size)
        }
        assert best_choice(gains, costs) == max(worth, key=worth.get)
