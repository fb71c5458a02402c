"""A bad file gets one message that names the cause, exit code 2, and no output."""

import gzip
import os
import pickle
import random

import numpy as np
import onnx
import pytest
from models import parse, rand, write
from needs import needs_links, needs_posix
from onnx import helper

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def matmul():
    return parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=rand(64, 64))


@pytest.fixture
def refused(cli):
    def check(path, cause):
        before = sorted(path.parent.iterdir())
        for command in ("rewrite", "verify", "inspect"):
            result = cli(command, path)
            assert (result.code, result.out) == (2, "")
            assert result.err.startswith("error: ")
            assert result.err.count("\n") == 1
            assert cause in result.err
        assert sorted(path.parent.iterdir()) == before

    return check


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (matmul().SerializeToString()[:9000], "truncated"),
        (matmul().SerializeToString()[:-6], "truncated"),
        (matmul().SerializeToString()[:3], "truncated"),
        (LFS, "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b"Entry not found", "error message"),
        (b'{"error": "Invalid credentials"}', "no valid model"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b'\x10\0\0\0\0\0\0\0{"weight": {}}  ', "safetensors"),
        (pickle.dumps({"weight": [1]}), "pickle"),
        (gzip.compress(matmul().SerializeToString(), mtime=0), "compressed"),
        (b"just some words\n", "no ONNX model"),
        (bytes(100), "no ONNX model"),
        (b"<ir_version: 8> g () => () {" + b"a = If(c) <x = g () => () {" * 5000, "nested"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_content(content, cause, refused, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    refused(path, cause)


def test_missing_file_and_folder(refused, tmp_path):
    refused(tmp_path / "absent.onnx", "No such file")
    (tmp_path / "folder.onnx").mkdir()
    refused(tmp_path / "folder.onnx", "folder")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, b)  b = Neg(a)  y = Neg(b)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = If(x) <then_branch = t () => (float[2] o) { o = Neg(y) }>", "cycle"),
        ("y = Add(x, ghost)", "'ghost' is undefined"),
        ("t = Neg(x)", "'y' is undefined"),
        ("y = Neg(x)  y = Abs(x)", "defined twice"),
    ],
)
def test_structure(nodes, cause, refused, tmp_path):
    refused(write(tmp_path, parse(f"(float[2] x) => (float[2] y) {{ {nodes} }}")), cause)


def test_function_that_calls_itself(refused, tmp_path):
    text = '(float[2] x) => (float[2] y) { y = my.F(x) } <domain: "my", opset_import: ["my": 1]> F (v) => (w) { w = my.F(v) }'
    refused(write(tmp_path, parse(text, domains=["my"])), "cycle")


def test_graphs_nested_too_deeply(refused, tmp_path):
    def field(number, body):
        size, digits = len(body), b""
        while size > 127:
            size, digits = size >> 7, digits + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + digits + bytes([size]) + body

    for depth in (40, 3000):
        graph = b""
        for _ in range(depth):
            graph = field(1, field(5, field(6, graph)))
        (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08" + field(7, graph))
        refused(path, "nested")


@pytest.mark.parametrize("dims", [[64, 65], [2**20, 2**20], [2**40, 2**40], [-64, -64], [1]])
def test_tensor_whose_size_lies(dims, refused, tmp_path):
    model = matmul()
    model.graph.initializer[0].dims[:] = dims
    refused(write(tmp_path, model), "tensor 'w'")


def external(folder, location, **entries):
    model = matmul()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": location} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("content", "entries", "cause"),
    [
        (None, {}, "'w.bin' is missing"),
        (bytes(100), {}, "too short"),
        (LFS, {}, "Git LFS pointer"),
        (bytes(16384), {"offset": 8}, "too short"),
        (bytes(16384), {"offset": -8}, "invalid offset"),
        (bytes(16384), {"length": "lots"}, "invalid offset or length"),
        (bytes(16384), {"length": 16}, "but holds 16"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_weight_file(content, entries, cause, refused, tmp_path):
    if content is not None:
        (tmp_path / "w.bin").write_bytes(content)
    refused(external(tmp_path, "w.bin", **entries), cause)


@needs_links
def test_weights_outside_the_folder(refused, tmp_path):
    (secret := tmp_path / "secret").write_bytes(bytes(16384))
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../secret", secret, "sub/../../secret", "link", "up/secret", "C:\\secret"):
        refused(external(folder, location), "outside the model's folder")


@needs_posix
def test_weight_file_that_is_a_pipe(refused, tmp_path):
    os.mkfifo(tmp_path / "w.bin")
    refused(external(tmp_path, "w.bin"), "missing")


def test_names_are_shown_as_text(cli, tmp_path):
    model = matmul()
    model.graph.node.append(helper.make_node("\x1b[2J[red]Op", ["y"], ["z"], domain="my"))
    model.graph.node.append(helper.make_node("Neg", ["\x1b]0;title\x07"], ["u"]))
    assert "\x1b" not in cli("rewrite", write(tmp_path, model)).err
    model.graph.node.pop()
    result = cli("rewrite", write(tmp_path, model), "-v")
    assert "[red]Op" in result.err
    assert "\x1b" not in result.err


def test_damaged_bytes_never_crash(cli, encoder, tmp_path):
    whole, rng, codes = np.frombuffer(encoder.read_bytes(), np.uint8), random.Random(0), set()
    for _ in range(150):
        damaged = whole.copy()
        damaged[rng.randrange(9000)] = rng.choice((0, 1, 2, 7, 255, rng.randrange(256)))
        (path := tmp_path / "model.onnx").write_bytes(damaged.tobytes())
        codes.add(cli("rewrite", path, "--no-verify").code)
    assert codes == {0, 2}
