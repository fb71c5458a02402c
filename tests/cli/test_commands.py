import contextlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import f32, ops, parse, rand, run, write
from needs import needs_posix

import graphopt

COMMAND = [sys.executable, "-m", "graphopt"]


@pytest.fixture
def model(encoder, tmp_path):
    return shutil.copy(encoder, tmp_path)


@pytest.fixture
def custom(tmp_path):
    text = "(float[2] x) => (float[2] y) { t = Identity(x)  y = my.Op(t) }"
    return write(tmp_path, parse(text, domains=["my"]), "custom.onnx")


def test_rewrite_checks_writes_and_sums_up(cli, model, tmp_path):
    result = cli("rewrite", model)
    assert (result.code, result.out) == (0, "")
    for part in (
        "nodes",
        "operator",
        "reshape-constant-target",
        "verified: largest error",
        "encoder.opt.onnx",
    ):
        assert part in result.err
    assert "\x1b" not in result.err
    assert " \n" not in result.err
    assert cli("verify", model, tmp_path / "encoder.opt.onnx", "-q").code == 0


def test_json(cli, model, tmp_path):
    result = cli("rewrite", model, "--json", "-q", "--opset", "23")
    report = json.loads(result.out)
    assert (result.err, result.out.count("\n"), report["status"]) == ("", 1, "verified")
    assert report["nodes_before"] == sum(op != "Constant" for op in ops(onnx.load(model)))
    assert (
        report["nodes_after"]
        == len(ops(onnx.load(tmp_path / "encoder.opt.onnx")))
        < report["nodes_before"] / 2
    )
    assert report["rules"]["attention"] == 1
    assert {"backend", "checked"} <= report["kernels"].keys()


def test_mismatch_names_the_rule_and_writes_nothing(cli, model, tmp_path):
    (rules := tmp_path / "mine.rules").write_text("wrong-erf: Erf(x) => Tanh(x)")
    result = cli("rewrite", model, "--rules", rules, "--json")
    report = json.loads(result.out)
    assert (result.code, report["status"], report["rule"], report["node"]) == (
        1,
        "mismatch",
        "wrong-erf",
        "/Erf",
    )
    assert "--ignore wrong-erf avoids it" in result.err
    assert sorted(os.listdir(tmp_path)) == ["encoder.onnx", "mine.rules"]
    assert cli("rewrite", model, "--rules", rules, "--ignore", "wrong-erf").code == 0
    with pytest.raises(graphopt.MismatchError, match="wrong-erf"):
        graphopt.optimize(onnx.load(model), rules=rules)


def test_model_that_cannot_be_checked(cli, custom, tmp_path):
    assert cli("rewrite", custom, "--require-verify").code == 3
    assert os.listdir(tmp_path) == ["custom.onnx"]
    result = cli("rewrite", custom, "-q")
    assert (result.code, result.err[:11]) == (0, "unverified:")
    result = cli("verify", custom, tmp_path / "custom.opt.onnx")
    assert (result.code, result.err[:34]) == (0, "verified: The models are identical")
    with pytest.warns(UserWarning, match="could not check"):
        assert ops(graphopt.optimize(onnx.load(custom))) == ["Op"]
    with pytest.raises(graphopt.CannotVerifyError):
        graphopt.optimize(onnx.load(custom), require_verify=True)


def test_pipes(model, tmp_path):
    with open(model, "rb") as file:
        rewritten = subprocess.run(
            [*COMMAND, "rewrite", "-"], stdin=file, capture_output=True, check=True, cwd=tmp_path
        )
    assert len(onnx.load_from_string(rewritten.stdout).graph.node) < len(onnx.load(model).graph.node)
    subprocess.run([*COMMAND, "verify", model, "-"], input=rewritten.stdout, check=True, cwd=tmp_path)


def test_piped_model_finds_its_weights_in_the_current_folder(tmp_path):
    proto = parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=rand(64, 64))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    done = subprocess.run(
        [*COMMAND, "rewrite", "-"],
        input=(tmp_path / "m.onnx").read_bytes(),
        capture_output=True,
        check=True,
        cwd=tmp_path,
    )
    assert onnx.load_from_string(done.stdout).graph.initializer[0].raw_data == rand(64, 64).tobytes()


@needs_posix
def test_terminal_gets_progress_and_never_a_model(model, tmp_path):
    def shown(*arguments):
        screen, terminal = os.openpty()
        process = subprocess.Popen(
            [*COMMAND, "rewrite", model, *arguments], stdout=terminal, stderr=terminal, cwd=tmp_path,
            env=os.environ | {"TERM": "xterm"},
        )  # fmt: skip
        os.close(terminal)
        text = b""
        with open(screen, "rb", 0) as file, contextlib.suppress(OSError):  # how Linux says that it is closed
            while chunk := file.read(4096):
                text += chunk
        return process.wait(), text

    code, text = shown("-o", "-")
    assert (code, b"is a terminal" in text, len(text) < 200) == (2, True, True)
    code, text = shown()
    assert (code, b"\x1b[?25l" in text, b"verified" in text) == (0, True, True)


def test_several_models_and_one_bad(cli, model, custom, tmp_path):
    (tmp_path / "bad.onnx").touch()
    result = cli("rewrite", model, tmp_path / "bad.onnx", custom, "-o", tmp_path / "out", "--json")
    assert result.code == 2
    assert [json.loads(line)["status"] for line in result.out.splitlines()] == [
        "verified",
        "error",
        "unverified",
    ]
    assert sorted(os.listdir(tmp_path / "out")) == ["custom.onnx", "encoder.onnx"]


def test_dry_run_writes_nothing(cli, model, tmp_path):
    assert json.loads(cli("rewrite", model, "--dry-run", "--json").out)["status"] == "verified"
    assert os.listdir(tmp_path) == ["encoder.onnx"]


def test_keep(cli, tmp_path):
    proto = parse(
        "(float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(a)  c = Add(k, k)  d = Identity(b)  y = Mul(d, c) }",
        k=f32(1),
    )
    proto.graph.node[2].name = "sum"
    assert cli("rewrite", write(tmp_path, proto), "--keep", "sum", "--keep", "b").code == 0
    graph = onnx.load(tmp_path / "model.opt.onnx").graph
    assert [(node.op_type, *node.input, *node.output) for node in graph.node] == [
        ("Neg", "x", "a"), ("Neg", "a", "b"), ("Add", "k", "k", "c"), ("Mul", "b", "c", "y"),
    ]  # fmt: skip


def test_outputs(cli, tmp_path):
    proto = parse(
        "(float[n] x, float[n] z) => (float[n] y) { a = Sin(x)  b = my.Op(a, z)  y = Neg(b) }", domains=["my"]
    )
    assert "verified: largest" in cli("rewrite", write(tmp_path, proto), "--outputs", "a").err
    onnx.checker.check_model(path := tmp_path / "model.opt.onnx", full_check=True)
    np.testing.assert_allclose(run(path, x=f32([1]))[0], np.sin(f32([1])), rtol=1e-6)


def test_html_page(cli, model, tmp_path):
    assert cli("rewrite", model, "--html", page := tmp_path / "report.html").code == 0
    assert "reshape-constant-target" in page.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "-", "--json"], "cannot carry both"),
        (["new.onnx"], "put -o before it"),
        (["--select", "relu-rleu"], "did you mean relu-relu"),
        (["--select", "sanitize-relu"], "--sanitize-relu"),
        (["--rules", "absent.rules"], "cannot read absent.rules"),
        (["--shape", "input_ids"], "INPUT=1,3,224,224"),
        (["--dim", "batch=0"], "1 or more"),
        (["--dim", "bacth=1"], "batch, sequence"),
        (["--keep", "nothing"], "no node or value"),
        (["--outputs", "hiden"], "did you mean hidden"),
        (["--opset", "99"], "between"),
        (["--rtol", "nan"], "finite"),
        (["--no-verify", "--require-verify"], "contradict"),
        (["-o", "absent/out.onnx"], "cannot write absent/out.onnx"),
        (["-o", "out.pt2"], "cannot be written as .pt2"),
        (["--html", "absent/page.html"], "folder that exists"),
    ],
)
def test_bad_usage(cli, model, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("rewrite", model, *arguments)
    assert (result.code, os.listdir(tmp_path)) == (2, ["encoder.onnx"])
    assert message in result.err


def test_rules_lists_and_explains(cli):
    assert all(word in cli("rules").out for word in ("fold-constants", "conv-batchnorm", "[unsafe]"))
    assert "conv-batchnorm" not in cli("rules", "clamps").out
    explained = cli("rules", "add-zero").out
    assert all(
        part in explained for part in ("turns -0 into +0", "Add(x, 0) => x", "--select default,add-zero")
    )
    assert cli("rules", "no-such-rule").code == 2


def test_self_test_of_a_users_rules(cli, tmp_path):
    (rules := tmp_path / "mine.rules").write_text("good: Neg(Neg(x)) => x\n")
    assert cli("verify", "--rules", rules).code == 0
    rules.write_text("good: Neg(Neg(x)) => x\nbad: Add(x, 0) => x\n")
    result = cli("verify", "--rules", rules, "--json")
    assert (result.code, [*json.loads(result.out)["failures"]]) == (1, ["bad"])
    assert "mine.rules:2: counterexample" in result.err


def test_completion(cli, tmp_path):
    assert "_GRAPHOPT_COMPLETE" in cli("completion", "bash").out
    words = {
        "_GRAPHOPT_COMPLETE": "bash_complete",
        "COMP_WORDS": "graphopt rewrite --ignore conv-bat",
        "COMP_CWORD": "3",
    }
    done = subprocess.run(COMMAND, env=os.environ | words, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split() == ["plain,conv-batchnorm"]


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"onnx", "onnxruntime", "numpy"}),
        (["rewrite", "encoder.onnx"], {"onnx", "ml_dtypes", "torch"}),
    ],
)
def test_what_is_not_needed_is_not_imported(arguments, unwanted, model, tmp_path):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
        capture_output=True,
        text=True,
        check=True,
        cwd=tmp_path,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint(unwanted)


def test_python_api(model, tmp_path):
    report = graphopt.rewrite(model, tmp_path / "out.onnx", ignore=["rounding"])
    assert (report.status, report.max_error) == ("verified", 0)
    assert graphopt.verify(model, report.output).status == graphopt.verify(model).status == "verified"
    with pytest.raises(TypeError, match="unexpected option 'opset'"):
        graphopt.verify(model, opset=23)
