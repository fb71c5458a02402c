"""Work and weights that a model holds twice."""

import numpy as np
import onnx
import pytest
from models import ops, parse, rand, run, write

import graphopt

WEIGHTS = {name: rand(8, width, seed=width) for name, width in (("a", 4), ("b", 6), ("c", 2))}
THREE = "p = MatMul(x, a)  q = MatMul(x, b)  r = MatMul(x, c)"


def rewritten(model, **feed):
    result = graphopt.optimize(model, verify=False)
    onnx.checker.check_model(result, full_check=True)
    for want, got in zip(run(model, **feed), run(result, **feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    return result


@pytest.mark.parametrize(
    ("rows", "body", "left"),
    [
        ("n, 3", THREE, ["MatMul", "Split"]),
        ("n, 3", THREE.replace("p =", "s =") + " p = Add(bias, s)", ["MatMul", "Add", "Split"]),
        ("n", "p = Gemm(x, a, bias)  q = Gemm(x, b)  r = Gemm(x, c)", ["Gemm", "Split"]),
        ("n", "p = Gemm<alpha=2.0>(x, a)  q = Gemm(x, b)  r = Gemm(x, c)", ["Gemm"] * 3),
        ("n, 100", THREE, ["MatMul"] * 3),  # the Split would cost more than it saves
        ("n, 3", THREE.replace("r = MatMul(x, c)", "r = MatMul(x, c)  u = Neg(x)  v = MatMul(u, a)").replace("p =", "s =") + " p = Sub(s, v)", None),
    ],
)  # fmt: skip
def test_projections_of_one_input(rows, body, left):
    text = (
        f"(float[{rows}, 8] x) => (float[{rows}, 4] p, float[{rows}, 6] q, float[{rows}, 2] r) {{ {body} }}"
    )
    x = rand(*(2 if size == "n" else int(size) for size in rows.split(", ")), 8)
    found = ops(rewritten(parse(text, bias=rand(4), **WEIGHTS), x=x))
    assert (
        found == left if left else "Split" not in found
    )  # a weight with another reader would be stored twice


def test_branches_share_their_merged_weights():
    def branch(k, op):
        body = f"x{k} = {op}(x)  p{k} = MatMul(x{k}, a)  q{k} = MatMul(x{k}, b)  r{k} = MatMul(x{k}, c)"
        return f"g{k} () => (float[n,3,4] p{k}, float[n,3,6] q{k}, float[n,3,2] r{k}) {{ {body} }}"

    text = f"""(float[n,3,8] x, bool flag) => (float[n,3,4] p, float[n,3,6] q, float[n,3,2] r) {{
        p, q, r = If<then_branch={branch(1, "Abs")}, else_branch={branch(2, "Neg")}>(flag) }}"""
    for flag in (True, False):
        result = rewritten(parse(text, **WEIGHTS), x=rand(2, 3, 8), flag=np.array(flag))
    assert [tuple(t.dims) for t in result.graph.initializer if len(t.dims) == 2] == [(8, 12)]
    assert onnx.printer.to_text(result).count("= MatMul") == 2


@pytest.mark.parametrize("changed", [None, (0, 0), (63, 299), (10, 150)])
def test_a_transposed_table_is_stored_once(tmp_path, monkeypatch, changed):
    monkeypatch.setattr("graphopt.rewrites.passes.tying._BLOCK", 1 << 14)
    table = rand(300, 64)
    copy = table.T.copy()
    if changed:
        copy[changed] = np.nextafter(copy[changed], 9)
    text = "(int64[n, 3] ids) => (float[n, 3, 300] y) { x = Gather(table, ids)  y = MatMul(x, copy) }"
    path, ids = write(tmp_path, model := parse(text, table=table, copy=copy)), np.array([[0, 5, 299]])
    result = onnx.load(graphopt.rewrite(path, verify=False).output)
    assert len(result.graph.initializer) == (2 if changed else 1)
    np.testing.assert_array_equal(run(result, ids=ids)[0], run(model, ids=ids)[0])


def test_a_quantized_lstm_has_a_shape():
    text = """(float[n, 1, 4] x, int8[2, 4, 12] w, int8[2, 3, 12] r, float[2] s, int8[2] z) => (int64[3] y) {
        h = com.microsoft.DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">(x, w, r, , , , , , s, z, s, z)
        y = Shape<start=1>(h) }"""
    result = graphopt.optimize(parse(text, domains=["com.microsoft"]), verify=False)
    assert "Shape" not in ops(result)
