import numpy as np
import onnx
import pytest
from models import f32, i64, parse, rand, run

import graphopt

CONSTANTS = {
    "up": f32([1, 1, 2, 1.5]),
    "down": f32([1, 1, 0.6, 0.5]),
    "none": f32([]),
    "last": i64([-1]),
    "one": i64([1]),
    "three": i64([3]),
    "where": np.zeros((1, 4, 4, 5), np.int64),
    "grid": rand(2, 2, 2, 2),
    "boxes": f32([[0, 0, 3, 3]]),
    "c": np.abs(rand(4)),
}


def model(nodes, opset):
    used = {name: value for name, value in CONSTANTS.items() if f" {name}," in nodes or f" {name})" in nodes}
    return parse(
        f"(float[n,4,4,5] x) => (float[?,?,?,?] y) {{ {nodes} }}",
        opset=opset,
        ir=7 if opset < 19 else 10,
        **used,
    )


@pytest.mark.parametrize(
    ("source", "target", "nodes"),
    [
        (11, 23, "y = Softmax(x)"),
        (11, 13, "y = LogSoftmax<axis=2>(x)"),
        (11, 18, "y = Hardmax<axis=3>(x)"),
        (13, 11, "y = Softmax<axis=1>(x)"),
        (
            9,
            23,
            "t = Clip<min=-0.5>(x)  p = Pad<pads=[0,0,1,0,0,0,0,1], value=2.0>(t)  y = ReduceMax<axes=[1]>(p)",
        ),
        (9, 18, "s = Slice<starts=[1], ends=[3], axes=[1]>(x)  a, b = Split<axis=1>(s)  y = Sub(a, b)"),
        (18, 13, "a, b = Split<axis=3, num_outputs=2>(x)  y = Concat<axis=3>(b, a)"),
        (18, 9, "s = Slice(x, one, three, one, one)  y = ReduceMean(s, three)"),
        (7, 21, "y = Upsample<scales=[1.0, 1.0, 2.0, 2.0]>(x)"),
        (9, 19, 'y = Upsample<mode="linear">(x, up)'),
        (10, 19, "y = Resize(x, up)"),
        (10, 13, "y = Resize(x, down)"),
        (11, 18, "y = Resize(x, none, up)"),
        (13, 11, "y = Resize(x, , up)"),
        (9, 18, "u = Slice<starts=[0], ends=[1]>(x)  y = Scatter(x, where, u)"),
        (16, 20, 'y = GridSample<mode="bicubic">(x, grid)'),
        (20, 16, "y = GridSample(x, grid)"),
        (13, 16, "y = RoiAlign<output_height=2, output_width=2>(x, boxes, one)"),
        (7, 15, "y = BatchNormalization<spatial=1>(x, c, c, c, c)"),
        (17, 20, "s = Slice(x, one, three, three)  y = DFT(s)"),
        (14, 13, "s = Shape(x)  y = Reshape<allowzero=0>(x, s)"),
    ],
)
def test_conversion_keeps_the_result(source, target, nodes):
    before = model(nodes, source)
    after = graphopt.optimize(before, verify=False, opset=target, select="dead-code")
    assert after.opset_import[0].version == target
    onnx.checker.check_model(after, full_check=True)
    np.testing.assert_allclose(
        run(after, x=rand(2, 4, 4, 5))[0], run(before, x=rand(2, 4, 4, 5))[0], atol=1e-6
    )


@pytest.mark.parametrize(
    ("source", "target", "nodes"),
    [
        (20, 17, "y = Gelu(x)"),
        (14, 13, "s = Shape(x)  y = Reshape<allowzero=1>(x, s)"),
        (16, 13, "y = RoiAlign(x, boxes, one)"),
    ],
)
def test_node_without_an_equivalent_is_named(source, target, nodes):
    with pytest.raises(graphopt.UsageError, match=f"node '.*' has no equivalent in opset {target}"):
        graphopt.optimize(model(nodes, source), verify=False, opset=target)


def test_opset_6_broadcast_along_an_axis():
    before = model("y = Add<broadcast=1, axis=1>(x, c)", 6)
    after = graphopt.optimize(before, verify=False, opset=13)
    np.testing.assert_array_equal(
        run(after, x=rand(2, 4, 4, 5))[0], rand(2, 4, 4, 5) + CONSTANTS["c"][:, None, None]
    )
