"""Where an operator is smooth, the wish that passes back through it is its gradient."""

import numpy as np
import pytest
from models import f32, i64, parse, rand, session, write

from graphopt.formats.files import open_source
from graphopt.formats.format import load
from graphopt.graph.inference import infer
from graphopt.parity.witness.slopes import wishes_for
from graphopt.parity.witness.tape import tape_of, varying_values
from graphopt.runtimes.executor import key

CONSTANTS = {
    "K": rand(4, 1, 3, 2), "M": rand(6, 3), "G": rand(6), "C": f32([0.5, 2]), "three": f32(3),
    "last": i64([-1]), "one": i64([1]), "back": i64([-2]), "picks": i64([1, 1, 0]), "sizes": i64([2, 4]),
    "pads": i64([0, 0, 1, 0, 0, 0, 2, 1]), "twice": i64([2, 1, 1, 2]), "axis": i64(2),
}  # fmt: skip
CURVES = (
    "Abs Acos Asin Atan Atanh Cos Cosh Erf Exp Log Neg Reciprocal Sigmoid Sin Sinh Softplus Softsign Sqrt Tan"
)
FOLDS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
NODES = [
    *(f"y = {op}(x)" for op in [*CURVES.split(), "Tanh", "Softmax", "LogSoftmax", "GlobalAveragePool"]),
    *(f"y = Reduce{op}<keepdims = 0>(x, one)" for op in FOLDS.split()),
    "y = Div(G, x)",
    "y = Pow(x, three)",
    "y = Pow(three, x)",
    "y = Mul(x, x)",
    "y = MatMul(x, M)",
    "y = MatMul(x, G)",
    'y = Einsum<equation = "abcd,de->ace">(x, M)',
    "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]>(x, K)",
    'y = Conv<group = 2, strides = [2, 2], auto_pad = "SAME_LOWER">(x, K)',
    "y = AveragePool<kernel_shape = [2, 3], strides = [2, 2]>(x)",
    "y = LayerNormalization(x, G)",
    "y = InstanceNormalization(x, C, C)",
    "y = BatchNormalization(x, C, C, C, C)",
    "y = CumSum<exclusive = 1>(x, axis)",
    "y = Slice(x, last, one, last, back)",
    "y = Gather<axis = 2>(x, picks)",
    "y = Concat<axis = 1>(x, x)",
    "first, y = Split<axis = 3>(x, sizes)",
    'y = Pad<mode = "reflect">(x, pads)',
    "y = Tile(x, twice)",
    "y = Transpose<perm = [2, 0, 3, 1]>(x)",
    "y = Flatten(x)",
    "y = Trilu(x)",
]


@pytest.mark.parametrize("node", NODES)
def test_wish_is_the_gradient(tmp_path, node):
    proto = parse(f"(float[1, 2, 5, 6] x) => (float y) {{ {node} }}", **CONSTANTS)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    infer(model := load(open_source(write(tmp_path, proto))))
    runner, rng = session(proto), np.random.default_rng(0)
    x, step = f32(rng.uniform(0.2, 0.8, (1, 2, 5, 6))), f32(rng.standard_normal((1, 2, 5, 6)) / 1000)
    before, y, after = (runner.run(None, {"x": x + k * step})[0] for k in (-1, 0, 1))
    wish = rng.standard_normal(y.shape)
    tape = tape_of(model, {*model.graph.nodes}, varying_values(model, {"x"}))
    source, result = key(model.graph.inputs[0]), key(model.graph.outputs[0])
    slope = wishes_for(tape, {**tape.constants, source: x, result: y}, result, wish)[source]
    assert (slope * step).sum() == pytest.approx((wish * (after - before)).sum() / 2, rel=0.01, abs=1e-5)
