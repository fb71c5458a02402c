"""`graphopt inspect`."""

import json

import numpy as np
import pytest
from models import i64, parse, write

from graphopt.cli.main import run


@pytest.fixture
def faulty(tmp_path):
    model = parse(
        """(float16[n, 4] x, uint16[1] u) => (float16[n, 3] y, int64[1] z) {
        [product] p = MatMul(x, w)  [last] y = Relu(p)  [hopeless] z = Add(u, k) }""",
        w=np.ones((4, 3), np.float32),
        k=i64([1]),
    )
    return write(tmp_path, model)


def test_json_has_the_interface_the_weights_and_each_fault(faulty, capsys):
    assert run(["inspect", str(faulty), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["inputs"][0] == {"name": "x", "dtype": "float16", "shape": ["n", 4], "has_default": False}
    assert (found["opsets"], found["nodes"], found["bytes"]) == ({"ai.onnx": 18}, 3, faulty.stat().st_size)
    assert found["operators"] == {"MatMul": 1, "Relu": 1, "Add": 1}
    assert found["weights"]["float32"] == {"tensors": 1, "elements": 12, "bytes": 48}
    assert [(fault["node"], fault["remedy"]) for fault in found["type_faults"]][:3] == [
        ("product", "cast 'x' to float32"),
        ("hopeless", None),
        ("last", "cast it to float16"),
    ]


def test_the_listing_goes_to_standard_output(faulty, capsys):
    assert run(["inspect", str(faulty)]) == 0
    out, err = capsys.readouterr()
    assert not err
    assert "MatMul node 'product': its inputs are float16, float32\n    cast 'x' to float32" in out
    assert "[n, 4]" in out


def test_names_stay_text(tmp_path, capsys):
    model = parse("(float[2] x, int64[2] k) => (float[2] y) { y = Add(x, k) }")
    model.graph.input[1].name = model.graph.node[0].input[1] = model.graph.node[0].name = "[red]\x1b[2J"
    assert run(["inspect", str(write(tmp_path, model))]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and "[red]\\x1b[2J" in out


def test_a_file_that_is_no_model_is_one_error(tmp_path, capsys):
    (path := tmp_path / "model.onnx").write_bytes(b"\x08\x08\x3a\x7f")
    assert run(["inspect", str(path)]) == 2
    assert "truncated" in capsys.readouterr().err


def test_an_exported_program(tmp_path, capsys):
    torch = pytest.importorskip("torch")
    torch.export.save(torch.export.export(torch.nn.Linear(4, 3), (torch.ones(2, 4),)), tmp_path / "model.pt2")
    assert run(["inspect", str(tmp_path / "model.pt2"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [port["shape"] for port in found["inputs"]] == [[2, 4]]
    assert found["operators"] == {"aten.linear.default": 1}
    assert found["weights"] == {"float32": {"tensors": 2, "elements": 15, "bytes": 60}}
    assert "aten" in found["opsets"]
