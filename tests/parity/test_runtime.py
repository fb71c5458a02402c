"""The worker process, and the facts about onnxruntime that the check relies on."""

import contextlib
import os
import select
import signal
import subprocess
import sys

import numpy as np
import pytest
from checks import model, shared_runtime
from models import f32, i64, parse, rand, run, write

from graphopt.errors import UsageError
from graphopt.formats.onnx.load import load
from graphopt.formats.onnx.read import from_proto
from graphopt.parity.check import compare_models
from graphopt.parity.summary import summary_of
from graphopt.parity.verdict import Settings
from graphopt.runtimes import program
from graphopt.runtimes.executor import executor_for
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import Session

NEG = "(float[2] x) => (float[2] y) { y = Neg(x) }"
ENDLESS = """(float[2] x) => (float[2] y) {
    y = Loop(turns, yes, x) <body = b (int64 i, bool go, float[2] v) => (bool more, float[2] next) {
        more = Identity(go)  next = Neg(v) }> }"""


def test_every_float16_rounds_after_each_node():
    proto = parse("(float16[N] x) => (float16[N] y) { s = Mul(x, x) y = Div(s, x) }")
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(Session(compile_model(from_proto(proto))).run({"x": x})["y"], x * x / x)
    assert run(proto, x=np.float16([300]))[0] == 300  # what onnxruntime does by itself


@pytest.mark.parametrize(
    "body",
    [
        'y = local.Cube(x) } <domain: "local", opset_import: ["": 18]> Cube (v) => (w)'
        " { s = Mul(v, v) w = Div(s, v)",
        "y = If(yes) <then_branch = t () => (float16[1] o) { s = Mul(x, x) o = Div(s, x) },"
        " else_branch = e () => (float16[1] p) { p = Neg(x) }>",
    ],
)
def test_rounding_reaches_functions_and_subgraphs(body):
    built = model(f"(float16[1] x) => (float16[1] y) {{ {body} }}", domains=["local"], yes=np.array(True))
    assert Session(compile_model(built)).run({"x": np.float16([300])})["y"] == np.inf


def test_weights_stay_in_their_file(tmp_path):
    folder = tmp_path / "modèles à part"
    folder.mkdir()
    w = rand(300, 300)
    built = load(write(folder, parse("(float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }", w=w)))
    assert len(compile_model(built).message) < 1000
    got = shared_runtime().run_model(built, [{"x": rand(1, 300)}])[0]["y"]
    np.testing.assert_allclose(got, rand(1, 300) @ w, atol=1e-4)


def test_computed_weights_spill_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "_EMBEDDED", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    built = model("(float[2000] x) => (float[2000] y) { y = Add(x, w) }", w=rand(2000))
    with pytest.raises(KeyboardInterrupt), Runtime() as runtime:
        assert runtime.run_model(built, [{"x": rand(2000)}])[0]["y"].tolist() == (rand(2000) * 2).tolist()
        assert [*tmp_path.iterdir()]
        process = runtime._process
        raise KeyboardInterrupt
    assert process.poll() is not None
    assert not [*tmp_path.iterdir()]


def test_intermediate_values_and_their_summaries():
    built = model("(float[3] x) => (float[3] y) { t = Log(x) y = Neg(t) }")
    feeds = [{"x": f32([1, 0, -1])}]
    assert shared_runtime().run_model(built, feeds, ["t"])[0]["t"][1] == -np.inf
    _, found = executor_for(built, shared_runtime()).measure(feeds, summary_of)
    (t,) = next(summaries for value, summaries in found.items() if value.name == "t")
    assert (t.low, t.high, t.nan, t.plus_inf, t.minus_inf) == (0, 0, 1, 0, 1)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_a_crash_is_reported_and_survived():
    with Runtime() as runtime:
        compiled = runtime.compile(model(NEG))
        runtime.load(compiled)
        runtime._process.send_signal(signal.SIGSEGV)
        with pytest.raises(CrashError, match=r"onnxruntime crashed \(Segmentation fault"):
            runtime.run(compiled, {"x": f32([1, 2])})
        assert runtime.run(compiled, {"x": f32([1, 2])})["y"].tolist() == [-1, -2]


def test_a_hang_is_reported():
    endless = model(ENDLESS, turns=i64(2**62), yes=np.array(True))
    with Runtime() as runtime:
        runtime.run_model(model(NEG), [])  # starting up is not under the limit
        runtime.time_limit = 0.5
        other = model(ENDLESS, turns=i64(2**61), yes=np.array(True))
        verdict = compare_models(endless, other, Settings(), runtime)
    assert verdict.status == "unverified"
    assert "hung" in verdict.reason


def test_the_worker_needs_no_main_guard_and_ends_with_its_parent(tmp_path):
    path = write(tmp_path, parse(ENDLESS, turns=i64(2**62), yes=np.array(True)))
    (tmp_path / "script.py").write_text(f"""
import os, sys, threading
from graphopt.formats.onnx.load import load
from graphopt.runtimes.runtime import Runtime
runtime = Runtime().__enter__()
compiled = runtime.compile(load({str(path)!r}))
runtime.load(compiled)
print(runtime._process.pid, sorted({{"onnx", "ml_dtypes", "onnxruntime"}} & set(sys.modules)), flush=True)
threading.Timer(0.2, os._exit, [0]).start()
runtime.run(compiled, {{"x": [1.0, 2.0]}})
""")
    pid, imported = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True).split()
    assert imported == "[]"
    if hasattr(os, "pidfd_open"):
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(int(pid))) as handle:
            assert select.select([handle], [], [], 30)[0]


def test_providers_and_libraries_are_checked(tmp_path):
    compiled = compile_model(model(NEG))
    assert Session(compiled, provider="cpu").run({"x": f32([1, 2])})["y"].tolist() == [-1, -2]
    with pytest.raises(UsageError, match=r"no provider 'abacus'; it has .*CPUExecutionProvider"):
        Session(compiled, provider="abacus")
    with pytest.raises(UsageError, match="cannot load the custom-op library"):
        Session(compiled, custom_ops=(tmp_path / "missing.so",))
