"""`--dtype float32` and `--io-dtype`."""

import numpy as np
import onnx
import pytest
from models import ops, parse, rand, run, write

import graphopt

FLOAT, HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
LAYER = "({0}[n, 8] x, int64[n] k) => ({0}[n, 8] y, int64[n] j) {{ a = MatMul(x, w) y = Tanh(a) j = Neg(k) }}"


def types(model):
    return [port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)]


@pytest.mark.parametrize(
    ("source", "options", "border", "weight", "casts"),
    [
        ("float16", {"dtype": "float32"}, HALF, FLOAT, 2),
        ("float16", {"dtype": "float32", "io_dtype": "float32"}, FLOAT, FLOAT, 0),
        ("float16", {"io_dtype": "float32"}, FLOAT, HALF, 2),
        ("float", {"io_dtype": "float16"}, HALF, FLOAT, 2),
        ("float", {"dtype": "float16", "io_dtype": "float16"}, HALF, HALF, 0),
    ],
)
def test_the_border_and_the_inside_are_set_apart(source, options, border, weight, casts):
    model = parse(
        LAYER.format(source), w=(rand(8, 8) / 3).astype(np.float16 if source == "float16" else np.float32)
    )
    result = graphopt.optimize(model, require_verify=True, **options)
    assert types(result) == [border, onnx.TensorProto.INT64] * 2 and ops(result).count("Cast") == casts
    assert [tensor.data_type for tensor in result.graph.initializer] == [weight]
    assert [port.name for port in (*result.graph.input, *result.graph.output)] == ["x", "k", "y", "j"]


def test_widening_mends_an_overflow(tmp_path):
    path = write(tmp_path, parse("(float16[n] x) => (float16[n] y) { a = Mul(x, k) b = Mul(a, a) y = Sqrt(b) }", k=np.float16(900)))  # fmt: skip
    report = graphopt.rewrite(path, dtype="float32", io_dtype="float32")
    assert report.status == "verified"
    np.testing.assert_allclose(run(report.output, x=np.float32([-2, 3]))[0], [1800, 2700])


def test_an_input_that_is_an_output_and_a_weight_with_a_default():
    model = parse(
        "(float[3] x, float[3] w) => (float[3] x, float[3] y, float[3] z) { y = Add(x, w) z = Neg(y) }",
        w=rand(3),
    )
    result = graphopt.optimize(model, io_dtype="float16", require_verify=True)
    onnx.checker.check_model(result, full_check=True)
    assert types(result) == [HALF, FLOAT, HALF, HALF, HALF]


def test_an_unknown_type_is_refused():
    with pytest.raises(graphopt.UsageError, match="--io-dtype is one of"):
        graphopt.optimize(parse("(float[3] x) => (float[3] y) { y = Neg(x) }"), io_dtype="int8")


def test_an_output_that_float16_cannot_hold_is_a_mismatch():
    model = parse("(float[3] x) => (float[3] y) { y = Add(x, k) }", k=np.float32(1e5))
    with pytest.raises(graphopt.MismatchError, match="'y' reaches 1e"):
        graphopt.optimize(model, io_dtype="float16")


def test_a_border_that_numpy_cannot_carry_is_checked_too():
    result = graphopt.optimize(
        parse("(float[3] x) => (float[3] y) { y = Relu(x) }"), io_dtype="bfloat16", require_verify=True
    )
    assert types(result) == [onnx.TensorProto.BFLOAT16] * 2
