"""Whatever stops a rewrite, the earlier output still works, and no temporary file stays."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from models import parse, rand, run, write
from needs import needs_posix

import graphopt

COMMAND = [sys.executable, "-m", "graphopt", "rewrite"]
X = rand(1, 300)


@pytest.fixture
def folder(tmp_path):
    """Two models, and the first one's output with its weight file."""
    for seed, name in enumerate(("old.onnx", "new.onnx")):
        text = f"(float[1,300] x) => (float[1,{200 + seed}] y) {{ y = MatMul(x, w) }}"
        write(tmp_path, parse(text, w=rand(300, 200 + seed)), name)
    graphopt.rewrite(tmp_path / "old.onnx", tmp_path / "out.onnx", verify=False, external_data=True)
    return tmp_path


def assert_output_works(folder):
    got = run(folder / "out.onnx", x=X)[0]
    np.testing.assert_allclose(got, X @ rand(300, got.shape[1]), atol=1e-3)
    return got.shape[1] - 200


def assert_tidy(folder):
    assert sorted(os.listdir(folder)) == ["new.onnx", "old.onnx", "out.onnx", "out.onnx.data"]


def rewrite(folder):
    graphopt.rewrite(folder / "new.onnx", folder / "out.onnx", verify=False, external_data=True)


def test_pair_is_whole_after_every_step(folder, monkeypatch):
    """A kill leaves the files as they are between two renames."""
    seen, replace = [], os.replace
    monkeypatch.setattr(
        os, "replace", lambda *paths: (replace(*paths), seen.append(assert_output_works(folder)))
    )
    rewrite(folder)
    assert (seen[0], seen[-1]) == (0, 1)
    assert_tidy(folder)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("step", range(4))
def test_ctrl_c_at_each_step(step, after, folder, monkeypatch):
    count, replace = iter(range(99)), os.replace

    def interrupted(*paths):
        now = next(count) == step
        if not now or after:
            replace(*paths)
        if now:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rewrite(folder)
    assert_output_works(folder)
    assert_tidy(folder)


@pytest.mark.parametrize("storage", ["--external-data", "--no-external-data"])
def test_full_disk(storage, folder):
    resource = pytest.importorskip("resource")
    done = subprocess.run(
        [*COMMAND, "new.onnx", "-o", "out.onnx", "--no-verify", storage],
        cwd=folder, capture_output=True, text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )  # fmt: skip
    assert (done.returncode, done.stderr) == (2, "error: cannot write out.onnx: File too large\n")
    assert assert_output_works(folder) == 0
    assert_tidy(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@needs_posix
def test_signal_removes_temporary_files(number, folder, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    process = subprocess.Popen(
        [*COMMAND, "-", "-o", "out.onnx"], cwd=folder, env=os.environ | {"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE, stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    with process:
        while not [*scratch.glob("*/piped")] and process.poll() is None:  # until it waits for the pipe
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait() == 128 + number
        assert process.stderr.read().strip() == b""
    assert os.listdir(scratch) == []
    assert_tidy(folder)


@pytest.mark.parametrize(
    "arguments", [["rewrite", "new.onnx", "-o", "-", "--no-verify"], ["rules"], ["inspect", "new.onnx"]]
)
@needs_posix
def test_closed_pipe_ends_quietly(arguments, folder):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND[:-1], *arguments], cwd=folder, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@needs_posix
def test_output_keeps_its_permissions(folder):
    (folder / "out.onnx").chmod(0o640)
    rewrite(folder)
    assert (folder / "out.onnx").stat().st_mode & 0o777 == 0o640
