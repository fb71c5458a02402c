"""What `rewrite`, `verify` and `inspect` say of a target."""

import json

import onnx
import pytest
from models import i64, ops, parse, rand, write
from targets import real, use_table

import graphopt
from graphopt import targeting
from graphopt.parity.in_target import TargetVerdict
from graphopt.runtimes.targets import running

pytestmark = pytest.mark.xdist_group("targets")
POOL = "(float[n, 2, 6] x) => (float[n, 2, 5] y) { a = Tanh(x) [pool] b = LpPool<kernel_shape=[2]>(a) y = Neg(b) }"
SOFTPLUS = (
    "(float[n, 9] x) => (float[n, 9] y) <float k = {200}> { a = Mul(x, k) [soft] b = Softplus(a) y = Neg(b) }"
)
DET = "(float[n, 2, 2] x) => (float[n] y) { a = Tanh(x) [det] y = Det(a) }"
#: tract ignores the activation, and no rule spells out a recurrent layer.
RNN = '(float[3, 1, 2] x) => (float[3, 1, 1, 4] y) { [rnn] y = RNN<hidden_size=4, activations=["Relu"]>(x, w, r) }'


def report_of(cli, *arguments):
    done = cli(*arguments, "--json")
    return done.code, json.loads(done.out)


@pytest.fixture
def absent(monkeypatch):
    monkeypatch.setattr(running, "find_spec", lambda name: None)


@pytest.mark.parametrize("name", ["openvino", "opencv"])
def test_the_result_is_checked_in_the_target(name, cli, tmp_path):
    release = real(name).release
    code, report = report_of(
        cli, "rewrite", write(tmp_path, parse(SOFTPLUS)), "--target", name, "--require-verify"
    )
    assert (code, report["status"], report["target"]["release"]) == (0, "verified", release)
    assert report["target"]["ran"] and report["target"]["input_sets"] > 2


@pytest.mark.parametrize(
    ("text", "node", "words"), [(POOL, "pool", "refuses"), (SOFTPLUS, "soft", "other results")]
)
def test_verify_finds_the_first_node_at_fault(text, node, words, cli, tmp_path):
    real("tract")
    code, report = report_of(cli, "verify", write(tmp_path, parse(text)), "--target", "tract")
    assert (code, report["status"], report["node"]) == (1, "mismatch", node) and words in report["reason"]


def test_a_fault_that_the_table_lacks_is_found_and_mended(monkeypatch, tmp_path):
    real("tract")
    use_table(monkeypatch, "tract", Softplus=[])
    report = graphopt.rewrite(write(tmp_path, parse(SOFTPLUS)), target="tract")
    assert report.status == "verified" and "Softplus" not in report.operators_after
    assert any("A run showed" in note for note in report.notes)


def test_a_wrong_result_is_not_written(cli, tmp_path):
    real("tract")
    path = write(tmp_path, parse(RNN, w=rand(1, 4, 2), r=rand(1, 4, 4)))
    code, report = report_of(cli, "rewrite", path, "--target", "tract")
    assert (code, report["status"], report["node"]) == (1, "mismatch", "rnn") and "output" not in report


def test_the_runtime_overrules_a_table_that_refuses_too_much(monkeypatch, tmp_path):
    real("tract")
    use_table(monkeypatch, "tract", Tanh=None)
    report = graphopt.rewrite(write(tmp_path, parse(POOL)), target="tract", verify=False)
    assert report.output and any("but the model ran there" in note for note in report.notes)


def test_without_the_runtime_the_status_says_how_to_get_it(absent, cli, tmp_path):
    path = write(tmp_path, parse(POOL))
    code, report = report_of(cli, "rewrite", path, "--target", "tract")
    assert (code, report["status"], report["target"]["ran"]) == (0, "unverified", False)
    assert "pip install 'graphopt[tract]'" in report["reason"] and "LpPool" not in ops(
        onnx.load(report["output"])
    )
    code, report = report_of(cli, "verify", path, "--target", "tract")
    assert code == 3 and any("LpPool node 'pool'" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("name", "why"), [("tensorrt", "documentation"), ("onnxruntime:1.17", "its table alone")]
)
def test_what_did_not_run_is_never_verified(name, why, tmp_path):
    report = graphopt.rewrite(write(tmp_path, parse(SOFTPLUS)), target=name)
    assert report.status == "unverified" and why in report.reason and not report.target["ran"]


def test_what_cannot_be_mended_is_an_error_unless_it_is_kept(cli, tmp_path):
    path = write(tmp_path, parse(DET))
    code, report = report_of(cli, "rewrite", path, "--target", "tensorrt", "--no-verify")
    assert code == 2 and "Det node 'det' (tensorrt has no Det)" in report["reason"]
    assert [*tmp_path.iterdir()] == [path]
    assert cli("rewrite", path, "--target", "tensorrt", "--no-verify", "--keep", "det").code == 0


def test_the_error_says_if_fixed_sizes_would_help(cli, tmp_path):
    text = '(float[1, 2, h, 8] x) => (float[1, 2, 3, 4] y) { y = Resize<mode="cubic">(x, , , sizes) }'
    arguments = (
        "rewrite",
        write(tmp_path, parse(text, sizes=i64([1, 2, 3, 4]))),
        "--target",
        "tensorrt",
        "--no-verify",
    )
    assert "give --dim h=N" in cli(*arguments).err
    assert cli(*arguments, "--dim", "h=6").code == 0


def test_an_opset_that_the_target_lacks_is_refused(cli, encoder):
    done = cli(
        "rewrite", encoder, "--dry-run", "--no-verify", "--target", "onnxruntime:1.17", "--opset", "23"
    )
    assert done.code == 2 and "7 to 20" in done.err


def test_inspect_says_what_can_be_mended(cli, tmp_path):
    text = "(float[n, 2, 3] x) => (float[n] y) { [pool] a = LpPool<kernel_shape=[2]>(x) [det] y = Det(a) }"
    path = write(tmp_path, parse(text))
    found = report_of(cli, "inspect", path, "--target", "tract")[1]["target"]
    assert [(each["node"], each["mendable"]) for each in sorted(found["obstacles"], key=lambda each: each["node"])] == [("det", False), ("pool", True)]  # fmt: skip
    assert "cannot be mended; at 'det'" in cli("inspect", path, "--target", "tract").out
    assert "target" not in report_of(cli, "inspect", path)[1]


def test_openvino_sends_no_telemetry(monkeypatch, tmp_path):
    real("openvino")
    (tmp_path / "openvino_telemetry.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    assert graphopt.verify(write(tmp_path, parse(SOFTPLUS)), target="openvino").target["ran"]
    assert not (tmp_path / "imported").exists()


def test_the_plain_graph_is_tried_if_the_simplified_one_fails(monkeypatch, tmp_path):
    def breaks_without_neg(reference, model, *rest):
        is_plain = any(node.op == "Neg" for node in model.graph.nodes)
        return TargetVerdict("verified" if is_plain else "mismatch", release="1")

    monkeypatch.setattr(targeting, "check_in_target", breaks_without_neg)
    path = write(tmp_path, parse("(float[n] x) => (float[n] y) { a = Neg(x) b = Neg(a) y = Tanh(b) }"))
    report = graphopt.rewrite(path, target="opencv")
    assert report.status == "verified" and any("only constants were folded" in note for note in report.notes)
    assert ops(onnx.load(report.output)) == ["Neg", "Neg", "Tanh"]


def test_a_layer_without_its_first_output_can_be_perturbed(tmp_path):
    real("tract")
    text = RNN.replace("[3, 1, 1, 4] y", "[1, 1, 4] y").replace("[rnn] y", '[rnn] "", y')
    path = write(tmp_path, parse(text, w=rand(1, 4, 2), r=rand(1, 4, 4)))
    assert graphopt.verify(path, target="tract").node == "rnn"


def test_a_dynamic_quantizer_is_not_verified_where_its_ties_differ(tmp_path):
    real("openvino")
    text = "(float[6] x) => (uint8[6] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }"
    report = graphopt.rewrite(write(tmp_path, parse(text)), target="openvino")
    assert report.status == "unverified" and "DynamicQuantizeLinear" in report.reason
