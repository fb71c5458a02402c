"""Files as they really come must work, and lose nothing."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run, write
from needs import needs_links, needs_narrow_arrays
from onnx import TensorProto, helper, numpy_helper

import graphopt
from graphopt.formats.onnx import save
from graphopt.formats.onnx.load import load
from graphopt.graph.tensor import FileRange

X = rand(2, 64)
WANTED = X @ rand(64, 64) @ rand(64, 64, seed=1)


def two_layers():
    text = "(float[n,64] x) => (float[n,64] y) { p = MatMul(x, a)  q = Identity(p)  y = MatMul(q, b) }"
    return parse(text, a=rand(64, 64), b=rand(64, 64, seed=1))


def write_external(folder, one_file=True, name="model.onnx"):
    onnx.save(
        two_layers(),
        folder / name,
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="weights",
    )
    return folder / name


def assert_rewrites(path, output=None, **options):
    report = graphopt.rewrite(path, output, **options)
    assert (report.status, report.nodes_after) == ("verified", 2)
    np.testing.assert_allclose(run(report.output, x=X)[0], WANTED, atol=1e-3)
    return report


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("M.ONNX", "M.opt.onnx"),
        ("mon modèle v1.2.onnx", "mon modèle v1.2.opt.onnx"),
        ("model", "model.opt.onnx"),
    ],
)
def test_file_names(name, output, tmp_path):
    (tmp_path / name).write_bytes(two_layers().SerializeToString())
    assert assert_rewrites(tmp_path / name).output == str(tmp_path / output)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_weights_stay_external(one_file, tmp_path):
    (folder := tmp_path / "out").mkdir()
    assert_rewrites(write_external(tmp_path, one_file), folder / "o.onnx")
    assert sorted(os.listdir(folder)) == ["o.onnx", "o.onnx.data"]


def test_storage_can_be_chosen(tmp_path):
    assert_rewrites(write_external(tmp_path), tmp_path / "a.onnx", external_data=False)
    assert_rewrites(tmp_path / "a.onnx", tmp_path / "b.onnx", external_data=True)
    assert [(tmp_path / f"{name}.onnx.data").exists() for name in "ab"] == [False, True]


def test_too_large_for_one_file_goes_external(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "MAX_EMBEDDED", 20_000)
    assert_rewrites(path := write(tmp_path, two_layers()))
    assert (tmp_path / "model.opt.onnx.data").exists()
    with pytest.raises(graphopt.UsageError, match="at most 2"):
        graphopt.rewrite(path, external_data=False)


@needs_links
def test_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    write_external(blobs)
    for name, blob in (("model.onnx", "1f3a"), ("weights", "9c2e")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    before = {path: path.read_bytes() for path in blobs.iterdir()}
    assert_rewrites(snapshot / "model.onnx")
    assert_rewrites(snapshot / "model.onnx", snapshot / "model.onnx")
    assert {path: path.read_bytes() for path in blobs.iterdir()} == before


@needs_links
def test_link_to_a_model_finds_the_weights_beside_it(tmp_path):
    (real := tmp_path / "real").mkdir()
    (tmp_path / "link.onnx").symlink_to(write_external(real))
    assert_rewrites(tmp_path / "link.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_output_may_be_the_input(external, tmp_path):
    path = write(tmp_path, two_layers())
    for _ in range(3):
        assert_rewrites(path, path, external_data=external)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"][: 1 + external]


def test_output_spares_the_inputs_weight_file(tmp_path):
    onnx.save(two_layers(), tmp_path / "a.onnx", save_as_external_data=True, location="b.onnx.data")
    before = (tmp_path / "b.onnx.data").read_bytes()
    assert_rewrites(tmp_path / "a.onnx", tmp_path / "b.onnx")
    assert (tmp_path / "b.onnx.data").read_bytes() == before
    with pytest.raises(graphopt.UsageError, match="holds the model's weights"):
        graphopt.rewrite(tmp_path / "a.onnx", tmp_path / "b.onnx.data")


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("suffix", ["json", "textproto", "onnxtxt"])
def test_text_forms(suffix, tmp_path):
    path = write(tmp_path, two_layers(), f"model.{suffix}")
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert assert_rewrites(path).output.endswith("model.opt.onnx")
    graphopt.rewrite(path, output := tmp_path / f"out.{suffix}", verify=False)
    assert ops(onnx.load(output)) == ["MatMul", "MatMul"]


def test_nodes_out_of_order_and_badly_named(tmp_path):
    model = two_layers()
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = "same"
    names = [node.name for node in onnx.load(assert_rewrites(write(tmp_path, model)).output).graph.node]
    assert len(set(names)) == 2
    assert "same" in names


@pytest.mark.parametrize("size", [-1, 0])
def test_size_that_means_any(size, tmp_path):
    model = parse("(float[n,3] x) => (int64[2] y) { t = Relu(x)  y = Shape(t) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = size
    report = graphopt.rewrite(write(tmp_path, model))
    result = onnx.load(report.output)
    assert (report.status, ops(result), result.graph.input) == ("verified", ["Shape"], model.graph.input)


def test_stale_value_info_is_mended(tmp_path):
    model = two_layers()
    model.graph.value_info.append(helper.make_tensor_value_info("p", TensorProto.INT8, [1, 7], "about p"))
    (info,) = onnx.load(assert_rewrites(write(tmp_path, model)).output).graph.value_info
    assert info == helper.make_tensor_value_info("p", TensorProto.FLOAT, ["n", 64], "about p")


def test_plugin_operator_in_the_default_domain(tmp_path):
    model = parse(
        "(float[2] x) => (float[2] y) { a = Identity(x)  b = NMS_TRT<top=3, eps=[0.5]>(a, k)  y = Neg(b) }",
        k=f32([1]),
    )
    model.graph.value_info.append(helper.make_tensor_value_info("b", TensorProto.FLOAT, [2]))
    report = graphopt.rewrite(write(tmp_path, model))
    result = onnx.load(report.output)
    assert (report.status, ops(result)) == ("unverified", ["NMS_TRT", "Neg"])
    assert "NMS_TRT" in report.reason
    assert (result.graph.node[0].attribute, result.graph.value_info) == (
        model.graph.node[1].attribute,
        model.graph.value_info,
    )


@pytest.mark.parametrize(("ir", "opset"), [(99, 18), (10, 99)])
def test_newer_than_onnxruntime_knows(ir, opset, tmp_path):
    model = two_layers()
    model.ir_version, model.opset_import[0].version = ir, opset
    report = graphopt.rewrite(write(tmp_path, model))
    result = onnx.load(report.output)
    assert (report.status, ops(result)) == ("unverified", ["MatMul", "MatMul"])
    assert (result.ir_version, result.opset_import[0].version) == (ir, opset)


def test_sparse_tensors(tmp_path):
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(f32([5, 6]), "w"), numpy_helper.from_array(i64([0, 3])), [4]
    )
    model = parse("(float[4] x) => (float[4] y) { a = Add(x, w)  b = Identity(a)  y = Mul(b, k) }")
    model.graph.sparse_initializer.append(sparse)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse))
    report = graphopt.rewrite(write(tmp_path, model))
    assert report.status == "verified"
    assert onnx.load(report.output).graph.sparse_initializer == model.graph.sparse_initializer
    assert run(report.output, x=f32([1, 1, 1, 1]))[0].tolist() == [30, 0, 0, 42]


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.int8]
)
@pytest.mark.parametrize("size", [7, 9001])
@needs_narrow_arrays
def test_narrow_weights_keep_their_bits(dtype, size, tmp_path):
    weights = (np.arange(size) % 7).astype(dtype)
    text = f"(float[{size}] x) => (float[{size}] y) {{ w = DequantizeLinear(q, s)  t = Add(x, w)  y = Identity(t) }}"
    report = graphopt.rewrite(write(tmp_path, parse(text, opset=21, ir=10, q=weights, s=f32(0.5))))
    assert report.status == "verified"
    assert onnx.load(report.output).graph.initializer[0] == numpy_helper.from_array(weights, "q")


@pytest.mark.parametrize(
    "dtype",
    [
        "f",
        "d",
        "e",
        "?",
        "i1",
        "u2",
        "i4",
        "u4",
        "i8",
        "u8",
        "F",
        pytest.param(ml_dtypes.bfloat16, marks=needs_narrow_arrays),
        pytest.param(ml_dtypes.int4, marks=needs_narrow_arrays),
        pytest.param(ml_dtypes.float8_e5m2, marks=needs_narrow_arrays),
    ],
)
@pytest.mark.parametrize("size", [5, 3001])
def test_values_stored_as_lists(dtype, size, tmp_path):
    values = (np.arange(size) % 7 - (np.dtype(dtype).kind != "u")).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    model = parse("(float[1] x) => (float[1] y) { y = my.Op(x, k) }", domains=["my"])
    model.graph.initializer.append(helper.make_tensor("k", code, [size], values))
    (value,) = load(write(tmp_path, model)).constants()
    assert value.const.array().tobytes() == values.tobytes()


def test_weights_stay_on_disk_wherever_they_are(tmp_path):
    big = numpy_helper.from_array(rand(2000))
    model = parse(
        """(bool c, float[2000] x) => (float[2000] y) {
        t = If(c) <then_branch = a () => (float[2000] o) { o = Add(x, w) }, else_branch = b () => (float[2000] o) { o = Neg(x) }>
        y = Mul(t, k) }"""
    )
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(rand(2000, seed=1), "w"))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], value=big))
    path = write(tmp_path, model)
    assert [type(value.const.data) for value in load(path).constants()] == [FileRange, FileRange]
    feed = {"c": np.array(True), "x": rand(2000, seed=2)}
    for external in (False, True, True):
        output = graphopt.rewrite(path, verify=False, external_data=external).output
        np.testing.assert_array_equal(run(output, **feed)[0], run(model, **feed)[0])


def test_notes_of_every_kind_survive():
    model = parse(
        "(float[2] x) => (float[2] y) { t = LeakyRelu<alpha=0.5>(x)  y = Add(t, k) }", ir=10, k=f32([1, 2])
    )
    graph = model.graph
    for part in (model, graph, *graph.node, graph.node[0].attribute[0], *graph.initializer, *graph.input):
        part.doc_string = "a note"
    for part in (model, graph, *graph.node, *graph.initializer, *graph.output):
        part.metadata_props.add(key="key", value="value")
    graph.node[0].name, graph.node[1].name = "first", "second"
    graph.quantization_annotation.add(tensor_name="t").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="k"
    )
    for node in graph.node:
        node.ClearField("domain")
    assert graphopt.optimize(model, verify=False) == model


def test_same_input_gives_the_same_bytes(encoder, tmp_path):
    results = {
        subprocess.run(
            [sys.executable, "-m", "graphopt", "rewrite", encoder, "-o", "-", "--no-verify", "--opset", "23"],
            env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True, check=True, cwd=tmp_path,
        ).stdout
        for seed in "12"
    }  # fmt: skip
    assert len(results) == 1


def test_fields_of_a_newer_ir_survive():
    model, extra = parse("(float[2] x) => (float[2] y) { y = Neg(x) }"), b"\xba\x06\x03new"
    for message in (model.graph.node[0], model.graph, model):
        message.MergeFromString(extra)
    assert graphopt.optimize(model, verify=False).SerializeToString().count(extra) == 3
