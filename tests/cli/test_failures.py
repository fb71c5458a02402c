"""No flag overwrites a file that matters, and no state of the streams changes what an exit code means."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import default_session, parse, rand, write

TEXT = "(float[1,32] x) => (float[1,32] y) { h = MatMul(x, w)  y = Identity(h) }"
posix = pytest.mark.skipif(
    sys.platform != "linux", reason="needs a shell, /dev/full and names that are not text"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(TEXT, w=rand(32, 32)), "model", save_as_external_data=True, location="weights")
    write(tmp_path, parse(TEXT, w=rand(32, 32, seed=1)), "other")
    np.savez("in.npz", x=rand(1, 32))
    (tmp_path / "my.rules").write_text("twice: Neg(Neg(x)) => x\n")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("flag", ["--html", "--save-inputs"])
@pytest.mark.parametrize(
    ("command", "path"),
    [
        *(("rewrite model -o out --inputs in.npz --rules my.rules", p) for p in ("./model", "weights", "out", "out.data", "in.npz", "my.rules")),
        ("rewrite model", "model.opt.onnx"),
        *(("verify other model --inputs in.npz", p) for p in ("model", "other", "weights", "in.npz")),
        ("verify model", "weights"),
        ("verify model", "meant-as-an-argument.onnx"),
        ("verify --rules my.rules", "my.rules"),
    ],
)  # fmt: skip
def test_a_report_overwrites_nothing(cli, folder, command, flag, path):
    before = contents(folder)
    done = cli(*command.split(), flag, path)
    assert done.code == 2 and flag in done.err and contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "verify model other --html same --save-inputs same",
        "rewrite model --inputs in.npz -o in.npz",
        "rewrite model --rules my.rules -o my.rules",
        "rewrite other other.opt.onnx",
    ],
)
def test_outputs_do_not_overwrite_each_other_or_an_input(cli, folder, command):
    write(folder, parse(TEXT, w=rand(32, 32)), "other.opt.onnx")
    before = contents(folder)
    done = cli(*command.split())
    assert done.code == 2 and "would overwrite" in done.err and contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "rewrite absent",
        "rewrite model --opset x",
        "rewrite model --no-such-flag",
        "rewrite model --select no-such-rule",
        "rewrite model -o -",
        "verify model absent",
        "inspect absent",
        "rules no-such-rule",
    ],
)
def test_an_error_is_json_too(cli, folder, command):
    done = cli(*command.split(), "--json")
    printed = json.loads(done.out)
    assert (done.code, printed["status"]) == (2, "error") and printed["reason"] in done.err


def test_each_of_several_models_gets_a_json_line(cli, folder):
    done = cli("rewrite", "absent", "other", "model", "--json", "--no-verify")
    lines = [json.loads(line) for line in done.out.splitlines()]
    assert [(line["model"], line["status"]) for line in lines[:2]] == [
        ("absent", "error"),
        ("other", "unverified"),
    ]


@posix
@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("rewrite other --no-verify 2>&-", 0),
        ("rewrite other --no-verify -v 2>/dev/full", 0),
        ("rewrite other --no-verify >&- <&-", 0),
        ("verify model other 2>/dev/full", 1),
        ("rewrite absent 2>/dev/full", 2),
        ("rewrite absent --json >/dev/full 2>&-", 2),
        ("rewrite other --no-verify -o - >/dev/full", 2),
        ("rewrite other --no-verify -o - >&-", 2),
        ("rewrite other --no-verify --json >&-", 2),
        ("rewrite - -o out <&-", 2),
        ("rewrite - -o out --html other <other", 2),
        ("inspect other >/dev/full", 2),
        ("--help >/dev/full", 2),
    ],
)
def test_a_closed_or_full_stream_gives_the_documented_exit_code(folder, command, code):
    done = subprocess.run(["sh", "-c", f'"$0" -m graphopt {command}', sys.executable], capture_output=True)
    assert done.returncode == code and b"Traceback" not in done.stderr and b"Exception" not in done.stderr


@posix
@pytest.mark.parametrize(
    ("command", "stream"), [("--help", "stdout"), ("rewrite other --no-verify", "stderr")]
)
def test_a_closed_pipe_is_no_mismatch(folder, command, stream):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.call([sys.executable, "-m", "graphopt", *command.split()], **{stream: writer}) == 141
    os.close(writer)


@posix
def test_names_that_are_not_utf8_work_with_external_data(cli, folder):
    os.mkdir(place := os.fsdecode(b"d\xe9"))
    first, second = (os.path.join(place, os.fsdecode(name)) for name in (b"caf\xe9.onnx", b"caf\xe8.onnx"))
    for source, output in (("model", first), ("other", second), (first, first)):
        assert cli("rewrite", source, "-o", output, "--external-data", "--require-verify").code == 0
    os.rename(place, "plain")
    os.rename(first.replace(place, "plain"), "plain/a.onnx")
    results = [default_session(path).run(None, {"x": rand(1, 32)}) for path in ("model", "plain/a.onnx")]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("command", "locations"),
    [
        ("rewrite a.onnx b.onnx -o .", ["a.onnx.data"] * 2),
        ("rewrite a.onnx b.onnx", ["own", "a.opt.onnx.data"]),
    ],
)
def test_one_models_result_spares_anothers_weights(cli, folder, command, locations):
    for seed, (name, location) in enumerate(zip(("a.onnx", "b.onnx"), locations, strict=True)):
        model = parse(TEXT, w=rand(32, 32, seed=seed))
        (weights,) = model.graph.initializer
        with open(location, "ab") as file:
            onnx.external_data_helper.set_external_data(weights, location, file.tell(), len(weights.raw_data))
            file.write(weights.raw_data)
        weights.ClearField("raw_data")
        (folder / name).write_bytes(model.SerializeToString())
    names, feed = command.split()[1:3], {"x": rand(1, 32)}
    before = [default_session(name).run(None, feed) for name in names]
    assert cli(*command.split()).code == 0
    np.testing.assert_array_equal([default_session(name).run(None, feed) for name in names], before)
