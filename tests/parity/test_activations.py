"""The check of a model's activations: what it captures, what it reports, and what it costs."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from kernel_builds import edited_backend
from kernel_cache import kernel_cache  # noqa: F401
from models import f32, parse, rand, write

from graphopt.errors import CannotVerifyError
from graphopt.formats.onnx.read import from_proto
from graphopt.kernels import host
from graphopt.parity import activations
from graphopt.parity.activations import SAMPLE_SIZE, check_activations, observed_values, sample
from graphopt.runtimes.runtime import Runtime

BLOCK = """(T[n] x) => (T[n] y) {
    [first] a = Tanh(x)  b = Add(a, x)  [gate] s = Sigmoid(b)  c = Mul(b, s)
    [leak] d = LeakyRelu<alpha=0.1>(c)  e = Div(d, x)  [last] y = Relu(e) }"""
FEED = {"x": 3 * rand(9000)}


def block(element="float"):
    return from_proto(parse(BLOCK.replace("T[", f"{element}[")))


def model_of(body, **options):
    return from_proto(parse(f"(float[n] x) => (float[n] y) {{ {body} }}", **options))


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def edit(monkeypatch):
    return lambda *edits: monkeypatch.setattr(host, "open_backend", lambda: edited_backend(*edits))


@pytest.mark.parametrize(
    ("element", "dtype"), [("float", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)]
)
def test_a_healthy_model_passes_on_any_values(runtime, element, dtype):
    x = np.concatenate([rand(3000) * 30, [0, -0.0, 6e4, -6e4, 1e-40, np.inf, -np.inf, np.nan]]).astype(dtype)
    report = check_activations(block(element), [{"x": x}], "host", runtime)
    assert (report.backend, report.checked, report.failures, report.node) == ("host", 4, (), None)
    assert report.worst_ulp <= (6 if dtype is np.float32 else 1)


def test_a_float16_slope_is_found_at_its_node(runtime, edit):
    edit((": x * slope;", ": x * host::widen_float16(host::round_to_float16(slope));"))
    report = check_activations(block("float16"), [{"x": FEED["x"].astype(np.float16)}], "host", runtime)
    assert (report.node, len(report.failures), report.worst_ulp) == ("leak", 1, 1)


def test_the_values_that_reach_a_node_decide(runtime, edit):
    """One zero among 9,000 inputs makes one NaN before the Relu."""
    edit(("return at_least(x, 0.0f);", "return x > 0.0f ? x : 0.0f;"))
    assert check_activations(block(), [FEED], "host", runtime).node is None
    assert check_activations(block(), [{"x": np.append(FEED["x"], f32(0))}], "host", runtime).node == "last"


def test_values_observed_in_another_run_need_no_runtime(runtime):
    model = block()
    assert observed_values(model) == ["x", "b", "c", "e"]
    (captured,) = runtime.run_model(model, [FEED], observed_values(model))
    report = check_activations(model, [], "host", None, captured)
    assert report == check_activations(model, [FEED], "host", runtime)


@pytest.mark.parametrize("name", ["", "a", "y"])
def test_a_value_without_a_name_of_its_own_is_still_captured(runtime, name):
    model = block()
    next(node for node in model.graph.nodes if node.op == "Add").output.name = name
    assert observed_values(model) == []
    assert check_activations(model, [FEED], "host", runtime, {name: FEED["x"]}).checked == 4


def test_a_sample_is_bounded_and_keeps_the_extremes():
    x = rand(100, 1000)
    x[3, 5], x[70, 1], x[99, 9] = np.nan, np.inf, -77
    kept = sample(x)
    assert (kept.shape, kept.dtype) == ((SAMPLE_SIZE,), x.dtype)
    assert np.isnan(kept).any() and np.inf in kept and -77 in kept


def test_over_the_memory_budget_each_kernel_is_still_checked(runtime, monkeypatch):
    monkeypatch.setattr(activations, "CAPTURE_BYTES", 3 * FEED["x"].nbytes)
    model = model_of("a = Tanh(x) b = Tanh(a) c = Tanh(b) d = Tanh(c) y = Elu(d)")
    report = check_activations(model, [FEED], "host", runtime)
    assert observed_values(model, FEED) == ["x", "a", "d"]
    assert report.checked == 3 and "2 more activations were skipped" in report.note


def test_what_follows_the_last_activation_need_not_run(runtime):
    model = model_of("a = Relu(x) y = custom.Op(a)", domains=["custom"])
    assert check_activations(model, [FEED], "host", runtime).checked == 1


def test_an_empty_input_is_not_counted(runtime):
    assert check_activations(block(), [{"x": f32([])}], "host", runtime).checked == 0


BRANCH = "g () => (float[n] z) { z = Relu(x) }"


@pytest.mark.parametrize(
    ("body", "feeds", "note"),
    [
        ("y = Neg(x)", [FEED], "no activations"),
        ("y = Relu(x)", [], "no inputs"),
        ("a = custom.Op(x) b = Cast<to=1>(a) y = Relu(b)", [FEED], "cannot be captured"),
        (
            f"c = Constant<value=bool {{1}}>() y = If<then_branch={BRANCH}, else_branch={BRANCH}>(c)",
            [FEED],
            "in subgraphs",
        ),
    ],
)
def test_when_nothing_can_be_checked_nothing_is_compiled(runtime, monkeypatch, body, feeds, note):
    monkeypatch.setattr(host, "build_library", lambda *_: pytest.fail("compiled"))
    report = check_activations(model_of(body, domains=["custom"]), feeds, "host", runtime)
    assert (report.backend, report.checked, report.failures) == ("none", 0, ()) and note in report.note


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_backend_only_a_named_one_is_an_error(runtime, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr("graphopt.kernels.choice.BACKENDS", ("host",))
    report = check_activations(block(), [FEED], "auto", runtime)
    assert report.backend == "none" and compiler in report.note
    with pytest.raises(CannotVerifyError, match=compiler):
        check_activations(block(), [FEED], "host", runtime)


def test_a_float32_model_needs_no_slow_import(tmp_path):
    script = """
import sys, numpy
from graphopt.formats.onnx.load import load
from graphopt.parity.activations import check_activations
report = check_activations(load(sys.argv[1]), [], "host", None, dict.fromkeys("xbce", numpy.ones(9, "f")))
print(report.checked, sorted({"onnx", "ml_dtypes", "torch", "cuda.bindings"} & set(sys.modules)))
"""
    path = write(tmp_path, parse(BLOCK.replace("T[", "float[")))
    assert subprocess.check_output([sys.executable, "-P", "-c", script, path], text=True) == "4 []\n"
