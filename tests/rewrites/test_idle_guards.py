"""--range spares the guards that it proves idle, and the metadata records what that relies on."""

import json
import math
import subprocess
import sys

import numpy as np
import onnx
import pytest
from models import f32, ops, parse, rand, run, write

import graphopt
from graphopt.errors import ModelError, UsageError
from graphopt.formats.files import open_source
from graphopt.formats.format import load
from graphopt.formats.meaning import Meaning, record, record_ranges, recorded, recorded_ranges

CONSTANTS = {"W": rand(4, 4), "zero": f32(0), "top": f32(3e38), "bottom": f32(-3e38)}
ATTENTION = "s = MatMul(x, W) p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p)"
NAN_TO_NUM = """e = Exp(x) n = IsNaN(e) a = Where(n, zero, e)
    i = IsInf(a) g = Greater(a, zero) up = And(i, g) b = Where(up, top, a)
    j = IsInf(b) l = Less(b, zero) down = And(j, l) y = Where(down, bottom, b)"""


def model_of(text, inputs="float[n, 4] x", output="float"):
    used = {name: array for name, array in CONSTANTS.items() if name in text}
    return parse(f"({inputs}) => ({output}[n, 4] y) {{ {text} }}", **used)


def rewritten(folder, model, **options):
    report = graphopt.rewrite(write(folder, model), folder / "out.onnx", **{"verify": False} | options)
    return report, onnx.load(folder / "out.onnx"), recorded_ranges(load(open_source(folder / "out.onnx")))


@pytest.mark.parametrize(("text", "left"), [(ATTENTION, ["MatMul", "Softmax"]), (NAN_TO_NUM, ["Exp"])])
def test_an_exporters_idle_guard_goes(tmp_path, text, left):
    report, after, ranges = rewritten(tmp_path, model_of(text), range={"x": (-3, 3)}, verify=True)
    assert (report.status, ops(after), ranges) == ("verified", left, {"x": (-3, 3)})
    assert "IsNaN" in ops(rewritten(tmp_path, model_of(text))[1])


def test_a_guard_that_may_act_stays(tmp_path):
    after = rewritten(tmp_path, model_of(NAN_TO_NUM), range={"x": (-100, 100)})[1]
    assert "IsNaN" not in ops(after)
    assert (run(after, x=np.full((1, 4), 100, np.float32))[0] == f32(3e38)).all()


def test_every_float_input_needs_a_range(tmp_path):
    model = model_of("s = Add(x, t) n = IsNaN(s) y = Where(n, zero, s)", "float[n, 4] x, float[n, 4] t")
    _, after, ranges = rewritten(tmp_path, model, range={"x": (-3, 3)})
    assert "IsNaN" in ops(after) and not ranges


def test_a_lone_test_becomes_false(tmp_path):
    after = rewritten(tmp_path, model_of("e = Exp(x) y = IsInf(e)", output="bool"), range={"x": (0, 1)})[1]
    assert "IsInf" not in ops(after)
    assert run(after, x=rand(3, 4))[0].tolist() == [[False] * 4] * 3


def test_sanitize_relu_guards_only_what_needs_it(tmp_path):
    model = model_of("a = Relu(x) l = Log(x) b = Relu(l) y = Add(a, b)")
    report, after, ranges = rewritten(tmp_path, model, range={"x": (-3, 3)}, sanitize_relu=True, verify=True)
    assert (report.status, ops(after).count("Relu"), ops(after).count("ThresholdedRelu")) == (
        "verified",
        1,
        1,
    )
    assert "--sanitize-relu left out 1 guard that --range proves idle." in report.notes
    assert ranges == {"x": (-3, 3)}


def test_guards_stay_in_a_narrower_type(tmp_path):
    _, after, ranges = rewritten(tmp_path, model_of(ATTENTION), range={"x": (-3, 3)}, dtype="float16")
    assert "IsNaN" in ops(after) and not ranges


def test_a_plain_rewrite_does_not_import_the_analysis(tmp_path):
    code = "import sys, graphopt; graphopt.rewrite(*sys.argv[1:], verify=False, sanitize_relu=True); "
    code += "sys.exit('graphopt.graph.ranges.analysis' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", code, write(tmp_path, model_of(ATTENTION)), tmp_path / "o.onnx"], check=True
    )


def test_recorded_ranges_only_narrow(tmp_path):
    model = load(open_source(write(tmp_path, model_of(ATTENTION))))
    record_ranges(model, {"x": (-3, math.inf)})
    assert json.loads(model.metadata["graphopt"]) == {"format": 1, "ranges": {"x": [-3, None]}}
    record(model, Meaning(stabilize=True))
    record_ranges(model, {"x": (-5, 2), "t": (0, 1)})
    assert (recorded(model), recorded_ranges(model)) == (Meaning(stabilize=True), {"x": (-3, 2), "t": (0, 1)})
    with pytest.raises(UsageError, match="written for 'x' in -3 to 2"):
        record_ranges(model, {"x": (4, 5)})


@pytest.mark.parametrize(
    "ranges", ["[]", '{"x": 1}', '{"x": [2, 1]}', '{"x": [NaN, 1]}', '{"x": ["0", "1"]}']
)
def test_damaged_ranges_are_refused(tmp_path, ranges):
    model = load(open_source(write(tmp_path, model_of(ATTENTION))))
    model.metadata["graphopt"] = f'{{"format": 1, "ranges": {ranges}}}'
    with pytest.raises(ModelError, match="damaged"):
        recorded_ranges(model)
