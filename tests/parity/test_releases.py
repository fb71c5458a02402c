"""An older onnxruntime's faults are listed truly, and neither a model nor a rule is blamed for them."""

import json
import os
import platform
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from checks import check, compare, model, old_release, shared_runtime
from models import f32, i64, parse, rand, write
from needs import has_onnxruntime

import graphopt
from graphopt.graph.inference import infer
from graphopt.parity import releases
from graphopt.parity.releases import CURRENT, FAULTS, Release, installed
from graphopt.proofs import UntestedError, check_rule, judging
from graphopt.rewrites.language.parse import parse_rules
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import RunError

ROOT = Path(__file__).parents[2]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def attention(heads, mask):
    """Two keys that score alike, so each head gives the mean of its values that the mask leaves."""
    feed = {"q": zeros(1, heads, 1, 1), "k": zeros(1, 2, 2, 1), "v": f32([1, 3, 5, 7]).reshape(1, 2, 2, 1)}
    return feed | {"m": f32(mask).reshape(1, -1, 1, 2)}


#: In the order of FAULTS: a node, its inputs, and the right result or None for a refusal.
SHOWN = [
    ("Pad(x, pads)", {"x": f32([1, 2, 3]), "pads": i64([-4, 2])}, zeros(1)),
    ("ReduceMax<noop_with_empty_axes=1>(x)", {"x": f32([1, 2])}, f32([1, 2])),
    ("RotaryEmbedding<rotary_embedding_dim=2>(x, c, c)", {"x": zeros(1, 1, 1, 4), "c": zeros(1, 1, 1)}, zeros(1, 1, 1, 4)),
    ("Attention(q, k, v, m)", attention(4, [0, -99, -99, 0, -99, 0, 0, -99]), f32([1, 3, 7, 5]).reshape(1, 4, 1, 1)),
    ("Div(a, b)", {"a": i64([1]), "b": i64([0])}, None),
    ("DFT<inverse=1, onesided=1>(x)", {"x": zeros(1, 2, 2) + 1}, f32([[[1], [0]]])),
    ("Attention<softcap=1.0>(q, k, v, m)", attention(2, [-99, 0]), f32([3, 7]).reshape(1, 2, 1, 1)),
    ("Attention(q, k, v, m)", attention(2, [-np.inf, -np.inf]), zeros(1, 2, 1, 1)),
    ("ReverseSequence(x, n)", {"x": f32([[1.5, 2], [3.5, 4]]), "n": i64([0, 2])}, f32([[1.5, 4], [3.5, 2]])),
    ("Conv(x, w, b)", {"x": zeros(3, 3), "w": zeros(3, 3), "b": zeros(3)}, None),
    ("AveragePool<ceil_mode=1, count_include_pad=1, kernel_shape=[3], strides=[2]>(x)", {"x": zeros(1, 1, 4) + 1}, f32([[[1, 1]]])),
    ("Conv(x, w, b)", {"x": zeros(1, 2, 3), "w": zeros(2, 2, 1), "b": zeros(2, 1)}, None),
    ("ArgMin<axis=-2, keepdims=0>(x)", {"x": zeros(0, 2, 4)}, np.zeros((0, 4), np.int64)),
    ("Gemm<beta=0.5>(a, b, c)", {"a": zeros(1, 0), "b": zeros(0, 1), "c": f32([1])}, f32([[0.5]])),
    ("Max(a, b)", {"a": i64([2**31] * 8), "b": i64(0)}, i64([2**31] * 8)),
]  # fmt: skip


@pytest.mark.parametrize(("fault", "shown"), [*zip(FAULTS, SHOWN, strict=True)], ids=[f.what for f in FAULTS])
def test_a_fault_is_in_the_releases_that_the_table_says(fault, shown):
    node, feed, right = shown
    kinds = {name: "float" if array.dtype.kind == "f" else "int64" for name, array in feed.items()}
    inputs = ", ".join(
        f"{kinds[name]}[{','.join(f'{name}{k}' for k in range(a.ndim))}] {name}" for name, a in feed.items()
    )
    result = "int64" if node.startswith(("Div", "ArgMin", "Max")) else "float"
    probe = model(
        f"({inputs}) => ({result}[] y) {{ y = {node} }}",
        opset=18 if node.startswith(("AveragePool", "DFT")) else 23,
        ir=10,
    )
    try:
        found = shared_runtime().run_model(probe, [feed])[0]["y"]
        is_right = right is not None and found.shape == right.shape and np.allclose(found, right, atol=1e-6)
    except RunError as error:
        is_right = right is None and not isinstance(error, CrashError)
    if not installed().is_before(fault.mended_in):
        assert is_right
    elif (sys.platform, platform.machine()) == ("linux", "x86_64"):
        assert not is_right
    infer(probe)
    assert fault in [*Release("1.23.2").faults([*probe.graph.nodes], feed)]
    assert fault.mended_in <= CURRENT


@pytest.fixture
def old(monkeypatch):
    """The release only goes by an old name. A difference that is real stands in for its fault."""
    monkeypatch.setattr(releases, "installed", old_release)
    monkeypatch.setattr(judging, "installed", old_release)


def attending(scale=1.0, last="Neg"):
    text = f"""(float[1,2,3,4] x, float[3,3] m) => (float[1,2,3,4] y) {{
        a = Attention<scale={scale}>(x, x, x, m)  t = Tanh(a)  y = {last}(t) }}"""
    return model(text, opset=23, ir=10)


def test_a_difference_at_a_node_with_a_known_fault_is_unverified(old):
    verdict = compare(attending(), attending(scale=2.0))
    assert verdict.status == "unverified"
    assert re.match(r"onnxruntime 1\.24\.4 .*Attention's mask.* 1\.28 mends.* differs", verdict.reason)


def test_a_difference_elsewhere_is_still_a_mismatch(old):
    assert compare(attending(), attending(last="Abs")).status == "mismatch"
    assert compare(attending(), attending(last="NoSuchOperator")).status == "mismatch"
    assert compare(attending(), attending()).status == "verified"


def test_a_release_without_the_fault_excuses_nothing():
    status = compare(attending(), attending(scale=2.0)).status
    assert status == ("mismatch" if has_onnxruntime("1.28") else "unverified")


def test_only_the_empty_batch_goes_unverified():
    a, b = (
        model(f"(float[n,2,4] x) => (int64[n,4] y) {{ y = ArgMin<axis={axis}, keepdims=0>(x) }}")
        for axis in (-2, 1)
    )
    verdict = compare(a, b)
    assert verdict.status == "verified"
    assert any("empty batch is unverified" in note for note in verdict.notes) != has_onnxruntime("1.32")


def test_a_valid_model_that_an_old_release_refuses_is_not_called_invalid():
    text = "(float[1,1,1,4] x, float[1,1,1] c) => (float[1,1,1,4] y) { y = RotaryEmbedding<rotary_embedding_dim=2>(x, c, c) }"
    assert check(model(text, opset=23, ir=10)).status == (
        "verified" if has_onnxruntime("1.24") else "unverified"
    )


def test_a_kernel_that_came_later_is_unverified_and_one_that_never_came_is_a_mismatch(tmp_path):
    def status(dtype, code):
        start = f"(bool[4] c, {dtype}[4] x) => ({dtype}[4] y) {{ n = Sub(x, x) "
        wide = f"a = Cast<to=7>(x) b = Cast<to=7>(n) w = Where(c, a, b) y = Cast<to={code}>(w) }}"
        paths = (
            write(tmp_path, parse(start + end), name)
            for name, end in (("a", wide), ("b", "y = Where(c, x, n) }"))
        )
        return graphopt.verify(*paths)

    later = status("int8", 3)
    assert later.status == ("verified" if has_onnxruntime("1.31") else "unverified")
    assert later.status == "verified" or f"{installed()} lacks a kernel for Where" in later.reason
    assert status("int16", 5).status == "mismatch"


def test_an_opset_that_is_too_new_names_the_release():
    old, new = (model("(float[2] x) => (float[2] y) { y = Neg(x) }", opset=opset) for opset in (18, 99))
    assert str(installed()) in compare(old, new).reason


def test_a_model_newer_than_onnx_is_rewritten_and_not_called_invalid(tmp_path):
    """`round_mode` came with opset 24."""
    text = """(float[2] x) => (float[2] y) {
        e = Exp(zero)  a = Mul(x, e)  h = Cast<to=10, round_mode="up">(a)  y = Cast<to=1>(h) }"""
    path = write(tmp_path, parse(text, opset=28, ir=14, zero=f32(0)))
    report = graphopt.rewrite(path)
    assert "Exp" not in report.operators_after
    assert (
        report.status
        == graphopt.verify(path).status
        == ("verified" if has_onnxruntime("1.32") else "unverified")
    )


def test_a_rule_that_meets_a_known_fault_is_neither_passed_nor_failed(old):
    (rule,) = parse_rules(
        "r: Attention(q, k, v, m) => Attention(q, k, v, Neg(m))\n"
        "  given q: f32[1, 2, 3, 4], k: f32[1, 2, 3, 4], v: f32[1, 2, 3, 4], m: f32[3, 3]"
    )
    with pytest.raises(UntestedError, match=r"onnxruntime 1\.24\.4 .*mask"):
        check_rule(rule)


def test_the_self_test_says_which_rules_it_could_not_test(cli, tmp_path):
    (rules := tmp_path / "mine.rules").write_text(
        "good: Neg(Neg(x)) => x\nlate: Abs(y := Abs(x)) => y\n  given x: f32[2], opset = 99\n"
    )
    result = cli("verify", "--rules", rules, "--json")
    report = json.loads(result.out)
    assert (result.code, report["status"], report["rules_checked"]) == (3, "unverified", 1)
    assert (report["failures"], report["untested"]) == ({}, {"late": f"{installed()} does not know opset 99"})
    assert "late is not tested here" in result.err


def test_folding_wide_integers_does_not_depend_on_the_release():
    text = "(int64[8] x) => (int64[8] y) { c = Clip(k, low)  y = Add(x, c) }"
    rewritten = graphopt.optimize(parse(text, k=i64([2**31] * 8), low=i64(0)), verify=False)
    assert [2**31] * 8 in [onnx.numpy_helper.to_array(t).tolist() for t in rewritten.graph.initializer]


def test_the_constraints_are_the_lower_bounds():
    def bounds(lines):
        return {re.sub(r"(\.0|\.\*)+$", "", line).replace("==", ">=") for line in lines if line[0] != "#"}

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert bounds((ROOT / ".ci" / "lower-bounds.txt").read_text("utf-8").splitlines()) == bounds(declared)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_the_worker_is_ready_for_windows(tmp_path, monkeypatch):
    """There, a read on standard input blocks imports, and a file that is open or mapped cannot be replaced."""
    proto = parse(
        "(float[1,64] x) => (float[1,64] y) { h = MatMul(x, w)  r = Relu(h)  y = Identity(r) }",
        w=rand(64, 64),
    )
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    workers, held, start, replace = [], [], Runtime._start, os.replace

    def looking(*paths):
        for folder in (Path("/proc", str(pid)) for pid in (os.getpid(), workers[-1].pid)):
            links = [os.path.realpath(link) for link in (folder / "cwd", *(folder / "fd").iterdir())]
            held.append(
                [
                    name
                    for name in (*links, *(folder / "maps").read_text().splitlines())
                    if str(tmp_path) in name
                ]
            )
        assert os.readlink(f"/proc/{workers[-1].pid}/fd/0") == os.devnull
        replace(*paths)

    monkeypatch.setattr(Runtime, "_start", lambda self: workers.append(start(self)) or workers[-1])
    monkeypatch.setattr(os, "replace", looking)
    assert graphopt.rewrite(path, path).status == "verified"
    assert held and not any(held)
