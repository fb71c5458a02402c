import node_cases
import numpy as np
import pytest
from models import i64, parse
from needs import has_onnx

from graphopt.formats.onnx.read import from_proto
from graphopt.graph import dims
from graphopt.graph.dtypes import NATIVE, DType
from graphopt.graph.inference import infer

N, M = dims.symbol("named", "n"), dims.symbol("named", "m")
# Before 1.19, onnx's node tests hold narrow floats and integers in arrays of other types.
TYPES = {*DType} if has_onnx("1.19") else NATIVE


def test_polynomials():
    assert (N + 1) * (N - 1) == N * N - 1
    assert N - N == 0
    assert dims.floor_divide(6 * N * M + 3, 3) == 2 * N * M + 1
    assert dims.exact_quotient(N * M + N, M + 1) == N
    assert dims.exact_quotient(N, 2) is None
    assert dims.minimum(N, N + 1) == N
    assert dims.minimum(N, M) == dims.minimum(M, N) != N
    assert dims.broadcast(N, dims.minimum(N, 512)) == N
    assert dims.broadcast(N, M) not in (N, M)


@pytest.mark.parametrize(
    ("nodes", "shape"),
    [
        ("y = Flatten<axis=2>(x)", (N * M, 6)),
        ("y = Reshape(x, rows)", (2 * N * M, 3)),
        ("y = Concat<axis=1>(x, x)", (N, 2 * M, 6)),
        ("y = Pad(x, pads)", (N, M + 3, 6)),
        ("s = Shape(x)  f = Flatten<axis=2>(x)  y = Reshape(f, s)", (N, M, 6)),
        ("s = Shape(x)  m = Gather(s, one)  y = Range(zero, m, one)", (M,)),
    ],
)
def test_symbolic_shape(nodes, shape):
    numbers = {"rows": i64([-1, 3]), "pads": i64([0, 1, 0, 0, 2, 0]), "one": i64(1), "zero": i64(0)}
    model = from_proto(parse(f"(float[n,m,6] x) => (float[?] y) {{ {nodes} }}", **numbers))
    infer(model)
    assert model.graph.outputs[0].shape == shape


@pytest.mark.parametrize("declared", ["?", "0", "-1", "None"])
def test_unnamed_sizes_are_not_equal(declared):
    model = from_proto(parse(f"(float[{declared},{declared}] x) => (float[?,?] y) {{ y = Neg(x) }}"))
    infer(model)
    rows, columns = model.graph.outputs[0].shape
    assert rows != columns


@pytest.mark.xdist_group("node cases")
def test_inferred_types_and_sizes_are_those_of_onnxs_node_tests():
    checked, wrong = 0, []
    for case in node_cases.cases():
        inputs, outputs = case.data_sets[0]
        feed = {
            info.name: node_cases.plain(v) for info, v in zip(case.model.graph.input, inputs, strict=False)
        }
        model = from_proto(node_cases.with_constant_inputs(case.model, feed)[0])
        infer(model)
        for value, array in zip(model.graph.outputs, map(node_cases.plain, outputs), strict=True):
            if value.shape is not None and isinstance(array, np.ndarray) and value.dtype in TYPES:
                checked += 1
                sizes = zip(value.shape, array.shape, strict=False)
                fits = len(value.shape) == array.ndim and all(a == b for a, b in sizes if isinstance(a, int))
                wrong += [] if fits and value.dtype == value.dtype.of(array) else [case.name]
    assert checked > 1000
    assert wrong == []
