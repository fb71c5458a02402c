"""Each repair passes the check, and fails it once it is broken: the reference shares nothing with it."""

import json

import pytest
from models import f32, parse, write

from graphopt.cli.main import run
from graphopt.graph.dtypes import DType
from graphopt.rewrites import catalog, repair
from graphopt.rewrites.helpers import ties
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.promotion import lattice, plan

RELU = "(float[n, 70] x) => (float[n, 70] y) { y = Relu(x) }"
TIES = """(float[70] x) => (float[70] y) { m = ReduceMax<keepdims=0>(x)  e = Equal(x, m)  f = Cast<to=1>(e)
    n = ReduceSum<keepdims=0>(f)  y = Div(f, n) }"""
NAN_TO_NUM = """(float[70] x) => (float[70] y) { n = IsNaN(x)  a = Where(n, zero, x)  i = IsInf(x)
    l = Less(x, zero)  low = And(l, i)  b = Where(low, bottom, a)  g = Greater(x, zero)  high = And(g, i)
    y = Where(high, top, b) }"""
CONSTANTS = {"zero": f32(0), "top": f32(3.4028235e38), "bottom": f32(-3.4028235e38)}


def rules(topic, text):
    """Put one wrong rule in the place of a topic's rules."""
    real = catalog.topic_rules

    def apply(monkeypatch):
        wrong = tuple(parse_rules(f"wrong: {text}", str(catalog.FOLDER / topic), topic))
        for module in (catalog, repair, plan):
            monkeypatch.setattr(module, "topic_rules", lambda name: wrong if name == topic else real(name))

    return apply


def _never(*values):
    return False


BREAKAGES = {
    "lattice": (
        "(float16[70] a, float[70] b) => (float[70] y) { s = Add(a, b)  y = Sub(s, a) }",
        [],
        lambda patch: patch.setattr(lattice, "promote_types", lambda a, b: DType.INT32),
    ),
    "table": (
        "(int32[70] a) => (float[70] y) { y = Sigmoid(a) }",
        [],
        rules("types", "Sigmoid(x) => Cast(Sigmoid(Cast(x, to=f32)), to=i32)"),
    ),
    "bool arithmetic": (
        "(bool[70] a, bool[70] b) => (bool[70] y) { y = Add(a, b) }",
        [],
        rules("types", "Add(a, b) => Xor(a, b)"),
    ),
    "wide factor": (
        "(float16[70] a) => (float16[70] y) { y = Div(a, huge) }",
        [],
        rules("types", "Div(*xs) => Div(*cast_all(xs, common_type(xs)))"),
    ),
    "kernel": (
        "(int64[70] x) => (int64[70] y) { y = Relu(x) }",
        [],
        rules("kernels", "Relu(x) => Max(x, 1)"),
    ),
    "bool kernel": (
        "(bool[70] c, bool[70] a, bool[70] b) => (bool[70] y) { y = Where(c, a, b) }",
        [],
        rules("kernels", "Where(c, a, b) => Or(And(c, a), b)"),
    ),
    "fusion": (NAN_TO_NUM, [], rules("nan", "Where(_, _, Where(_, _, y := Where(IsNaN(x), 0, x))) => y")),
    "guard keeps nan": (
        RELU,
        ["--sanitize-relu"],
        rules("sanitize-relu", "Relu(x) => Clip(x, 0, largest(x))"),
    ),
    "guard keeps inf": (
        RELU,
        ["--sanitize-relu"],
        rules("sanitize-relu", "Relu(x) => ThresholdedRelu(x, alpha=0)"),
    ),
    "reduction": (
        "(float[n, 70] x) => (float[1, 1] y) { y = ReduceMax(x) }",
        ["--propagate-nan"],
        rules("propagate-nan", "ReduceMax(x) => ReduceMax(Where(IsNaN(x), 0, x))"),
    ),
    "index": (
        "(float[n, 70] x) => (int64[n, 1] y) { y = ArgMax<axis=1>(x) }",
        ["--propagate-nan"],
        rules("propagate-nan", "ArgMax(x, **rest) => ArgMax(Where(IsNaN(x), 0, x), **rest)"),
    ),
    "ties": (
        TIES,
        ["--propagate-nan"],
        lambda patch: (
            patch.setattr(ties, "_is_extreme", _never) or patch.setattr(ties, "_is_one_number", _never)
        ),
    ),
}


@pytest.mark.parametrize(("text", "flags", "breakage"), BREAKAGES.values(), ids=BREAKAGES)
def test_a_broken_repair_exits_1(tmp_path, monkeypatch, capsys, text, flags, breakage):
    path = write(tmp_path, parse(text, huge=f32(1e5), **CONSTANTS))
    command = ["rewrite", str(path), "--json", "-q", *flags, "-o"]
    assert run([*command, str(tmp_path / "right.onnx")]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "verified"
    assert run(["verify", str(path), str(tmp_path / "right.onnx")]) == 0
    breakage(monkeypatch)
    assert run([*command, str(tmp_path / "wrong.onnx")]) == 1
    assert not (tmp_path / "wrong.onnx").exists()
