"""The check opens and runs files as their user will."""

import numpy as np
import onnx
from models import i64, parse, rand, write
from needs import needs_links

import graphopt
from graphopt.formats.onnx import save

PARTS = ", ".join(f"p{k}" for k in range(128))
SPLIT = f"(float[128,4] x) => (float[1,4] y) {{ {PARTS} = Split(x, sizes)  y = Sum({PARTS}) }}"
CACHE = """(float[1,s,4] x, float[1,p,4] past) => (float[1,s,4] y) {declared} {{ a = Neg(past)  m = ReduceSum(a, ax)
    n = Add(x, m)  k = Concat<axis=1>(past, n)  t = Tanh(k)  u = ReduceSum(t, ax)  y = Add(u, x) }}"""


def test_a_file_that_does_not_load_by_its_path_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "may_hold_sizes", lambda tensor: False)
    path = write(tmp_path, parse(SPLIT, sizes=np.ones(128, np.int64)))
    report = graphopt.rewrite(path, external_data=True)
    assert (report.status, report.output) == ("mismatch", None)
    assert "in a default onnxruntime session the result does not load" in report.reason
    assert ".graphopt-" not in report.reason


def test_a_false_dimension_name_that_fails_at_run_time_is_a_mismatch(tmp_path):
    good = write(tmp_path, parse(CACHE.format(declared=""), ax=i64([1])), "good.onnx")
    bad = write(tmp_path, parse(CACHE.format(declared="<float[1,p,4] k>"), ax=i64([1])), "bad.onnx")
    report = graphopt.verify(good, bad)
    assert (
        report.status == "mismatch" and "default onnxruntime session the second model fails" in report.reason
    )
    assert graphopt.verify(bad, good).status == graphopt.verify(bad, bad).status == "verified"


def test_a_false_static_shape_that_onnxruntime_folds_is_a_mismatch(tmp_path):
    text = "(float[n] x) => (int64[1] y) {} {{ a = Concat<axis=0>(x, x)  y = Shape(a) }}"
    good = write(tmp_path, parse(text.format("")), "good.onnx")
    report = graphopt.verify(good, write(tmp_path, parse(text.format("<float[100] a>")), "bad.onnx"))
    assert (
        report.status == "mismatch" and "default onnxruntime session the output 'y' differs" in report.reason
    )


def test_a_type_that_onnxruntime_lacks_is_only_noted(tmp_path):
    path = write(
        tmp_path, parse("(float[n,8] x) => (float[n,8] y) { h = MatMul(x, w)  y = Tanh(h) }", w=rand(8, 8))
    )
    report = graphopt.rewrite(path, dtype="bfloat16")
    assert report.status == "verified"
    assert any("does not load in this onnxruntime" in note for note in report.notes)


@needs_links
def test_text_forms_and_linked_files_are_tried_too(tmp_path):
    model = parse(CACHE.format(declared=""), ax=i64([1]))
    onnx.save(model, tmp_path / "good.json")
    (tmp_path / "link.onnx").symlink_to(write(tmp_path, model))
    bad = write(tmp_path, parse(CACHE.format(declared="<float[1,p,4] k>"), ax=i64([1])), "bad.json")
    assert [graphopt.verify(tmp_path / a, bad).status for a in ("good.json", "link.onnx")] == ["mismatch"] * 2


def test_cutting_off_an_input_excuses_no_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "may_hold_sizes", lambda tensor: False)
    text = f"(float[128,4] x, float[2] u) => (float[1,512] y, float[2] z) {{ h = MatMul(x, w)  {PARTS} = Split(h, sizes)  y = Sum({PARTS})  z = Neg(u) }}"
    path = write(tmp_path, parse(text, sizes=np.ones(128, np.int64), w=rand(4, 512)))
    assert graphopt.rewrite(path, external_data=True, outputs="y").status == "mismatch"
