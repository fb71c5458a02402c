"""`verify MODEL` judges the file as it stands, and promises a repair only where `rewrite` makes one."""

import onnx
import pytest
from checks import shared_runtime
from models import i64, parse, rand, session, write
from needs import needs_links

import graphopt
from graphopt.checking import Checker
from graphopt.commands import _rewrite_mends
from graphopt.formats.files import open_source
from graphopt.formats.onnx.load import load
from graphopt.parity.soundness import check_model
from graphopt.parity.verdict import Settings

X = "(float[n,3] x) => (float[n,3] y)"
FLAG = "(float[n,3] x, bool c) => (float[n,3] y)"
IMAGE = "(float[n,3,h,w] x) => (float[n,4,h,w] y)"
NEG = "else_branch = e () => (float[n,3] q) { q = Neg(x) }"
ADVICE = "`graphopt rewrite` mends it"


def finding(path, **settings):
    source = open_source(path)
    checker = Checker(Settings(**settings), shared_runtime())
    report = checker.alone(load(source), source, lambda: _rewrite_mends(source, checker, lambda step: None))
    assert report.status == "mismatch", report.reason
    return report


def verdict(path):
    source = open_source(path)
    return check_model(load(source), Settings(), shared_runtime(), source)


def branch(text):
    return f"{FLAG} {{ a = Abs(x)  y = If(c) <then_branch = t () => {text}, {NEG}> }}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{X} {{ [same] a = Relu(x)  [same] y = Tanh(a) }}", "two nodes are called 'same'"),
        (f"{X} {{ y = Tanh(a)  a = Relu(x) }}", "out of order"),
        (f"{X} {{ a = Relu(x)  a = Relu(x)  y = Tanh(a) }}", "'a' is defined twice"),
        ("(float[3] x, float[3] x) => (float[3] y) { y = Neg(x) }", "declared twice"),
        (f"{X} <float[n,3,1] a> {{ a = Relu(x)  y = Tanh(a) }}", "differ in rank"),
        (f"{X} <float[n,5] a> {{ a = Relu(x)  y = Tanh(a) }}", "differ in dimension"),
        (branch("(float[n,3] a) {}"), "returns 'a'"),
        (branch("(float[n,3] a) { a = Relu(x) }"), "'a' is defined twice"),
        (branch("(float[n,3] p) { [s] b = Relu(x)  [s] p = Tanh(b) }"), "two nodes"),
        (branch("(float[n,3] p) { p = Tanh(b)  b = Relu(x) }"), "out of order"),
        (branch("(float[n,3] p) <float[3] b> { b = Relu(x)  p = Tanh(b) }"), "differ in rank"),
        (
            f'{X} {{ y = my.F(x) }} <domain: "my", opset_import: ["": 18]> F (v) => (w) {{ w = Neg(u) u = Abs(v) }}',
            "sorted",
        ),
    ],
)
def test_a_fault_that_reading_hides_is_found_and_mended(tmp_path, text, cause):
    path = write(tmp_path, parse(text, domains=["my"]))
    reason = finding(path).reason
    assert cause in reason
    assert ADVICE in reason
    mended = graphopt.rewrite(path, verify=False).output
    onnx.checker.check_model(mended, full_check=True)
    session(mended)


@pytest.mark.parametrize(
    ("text", "weights", "cause"),
    [
        (f"{IMAGE} {{ [bad] y = Conv(x, w, b) }}", {"w": (4, 3, 1, 1), "b": (1, 4, 1, 1)}, "4 dimensions"),
        (f"{IMAGE} {{ [bad] y = Conv(x, w, b) }}", {"w": (4, 3, 1, 1), "b": (5,)}, "must have 4"),
        (f"{IMAGE} {{ [bad] y = Conv(x, w) }}", {"w": (4, 2, 1, 1)}, "must have 2"),
        (f"{X} {{ [bad] y = Gemm(x, w, b) }}", {"w": (3, 3), "b": (1, 1, 3)}, "3 dimensions"),
        (f"{X} {{ [bad] y = PRelu(x, s) }}", {"s": (2,)}, "must have 3"),
        (f"{X} {{ [bad] y = com.microsoft.BiasGelu(x, b) }}", {"b": (1, 3)}, "2 dimensions"),
        ("(float[2,3] x) => (float[2,3] y) { [bad] y = Clip(x, b) }", {"b": (3,)}, "whatever the inputs"),
    ],
)
def test_an_operand_that_never_fits(tmp_path, text, weights, cause):
    model = parse(text, domains=["com.microsoft"], **{name: rand(*shape) for name, shape in weights.items()})
    report = finding(write(tmp_path, model))
    assert report.node == "bad"
    assert cause in report.reason
    assert ADVICE not in report.reason


def test_such_an_operand_is_found_on_the_users_inputs_too(tmp_path):
    model = parse(f"{IMAGE} {{ y = Conv(x, w, b) }}", w=rand(4, 3, 1, 1), b=rand(4, 1))
    assert "2 dimensions" in finding(write(tmp_path, model), inputs=({"x": rand(1, 3, 2, 2)},)).reason


@pytest.mark.parametrize("first", ["a = Add(x, h)", "[s] t = Abs(x)  [s] a = Tanh(t)"])
def test_no_repair_is_promised_while_a_second_fault_remains(tmp_path, first):
    weights = {"w": rand(4, 3, 1, 1), "b": rand(4, 1), "h": rand(1).astype("float16")}
    assert (
        ADVICE
        not in finding(write(tmp_path, parse(f"{IMAGE} {{ {first}  y = Conv(a, w, b) }}", **weights))).reason
    )


def test_a_type_fault_comes_with_its_cast(tmp_path):
    report = graphopt.verify(write(tmp_path, parse(f"{X} {{ y = Add(x, h) }}", h=rand(3).astype("float16"))))
    assert report.reason.endswith(f"{ADVICE}: cast 'h' to float32.")


def test_an_operator_that_the_checker_lacks_hides_no_fault(tmp_path):
    text = f"{X} {{ a = SimplifiedLayerNormalization(x, g)  y = Relu<slope=1>(a) }}"
    assert "slope" in finding(write(tmp_path, parse(text, g=rand(3)))).reason


def test_what_only_onnxruntime_refuses(tmp_path):
    model = parse(f"{X} {{ y = com.microsoft.Gelu<slope=1>(x) }}", domains=["com.microsoft"])
    assert "onnxruntime cannot open" in finding(write(tmp_path, model)).reason


def test_one_name_for_sizes_that_differ(tmp_path):
    text = """(float[n,3] x) => (float[1,1] y) <float[k,3] a, float[k,3] b> {
        a = Softmax(x)  c = Concat<axis=0>(a, a)  b = Softmax(c)  y = ReduceMax(b) }"""
    assert "one name to dimensions that differ" in finding(write(tmp_path, parse(text))).reason


def test_sizes_in_a_weight_file_which_onnxruntime_cannot_read(tmp_path):
    model = parse("(float[6] x) => (float[2,3] y) { y = Reshape(x, s) }", s=i64([2, 3]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert ADVICE in finding(tmp_path / "m.onnx").reason


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("(int16[3] x) => (int16[3] y) { y = Relu(x) }", "verified"),
        ("(bfloat16[3] x) => (bfloat16[3] y) { y = Add(x, x) }", "verified"),
        ("(double[3] x) => (double[3] y) { y = Erf(x) }", "unverified"),
        (
            "(double[n,1] x) => (float[n,1] y) { y = ai.onnx.ml.LinearRegressor<coefficients=[1.0]>(x) }",
            "unverified",
        ),
        ("(float[n] x) => (float[977,991] y) { f = Add(x, x)  y = Reshape(f, s) }", None),
        (f"{X} {{ [k] a = Constant<value_float=1.0>()  [k] y = Add(x, a) }}", "verified"),
        (
            f"{FLAG} {{ [s] y = If(c) <then_branch = t () => (float[n,3] q) {{ [s] q = Abs(x) }}, {NEG}> }}",
            "verified",
        ),
    ],
)
def test_a_valid_file_is_no_finding(tmp_path, text, status):
    model = parse(text, domains=["ai.onnx.ml"], s=i64([977, 991]))
    onnx.checker.check_model(model, full_check=True)
    assert verdict(write(tmp_path, model)).status in ([status] if status else ["verified", "unverified"])


def test_a_long_list_of_sizes_inside_the_file_is_valid(tmp_path):
    parts = ", ".join(f"p{k}" for k in range(512))
    model = parse(
        f"(float[512] x) => (float[1] y) {{ {parts} = Split(x, s)  y = Add(p0, p9) }}", s=i64([1] * 512)
    )
    found = verdict(write(tmp_path, model))
    assert (found.status, found.notes) == ("verified", ())


def test_a_model_that_runs_though_the_checker_objects_is_not_called_valid(tmp_path):
    found = verdict(write(tmp_path, parse("(float[3] x) => (float[] y) { y = Neg(x) }")))
    assert found.status == "verified"
    assert "valid" not in found.reason
    assert "checker objects" in found.notes[0]


@pytest.mark.parametrize("form", ["link", "snapshot", "text"])
@needs_links
def test_weights_are_found_as_the_reader_finds_them(tmp_path, form):
    model = parse("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=rand(64, 64))
    (real := tmp_path / "blobs").mkdir()
    onnx.save(
        model,
        path := real / f"m.{'json' if form == 'text' else 'onnx'}",
        save_as_external_data=True,
        location="w",
    )
    if form != "text":
        (path := tmp_path / "m.onnx").symlink_to(real / "m.onnx")
    if form == "snapshot":
        (tmp_path / "w").symlink_to((real / "w").rename(real / "0a1b"))
    found = verdict(path)
    assert (found.status, found.notes) == ("verified", ())
