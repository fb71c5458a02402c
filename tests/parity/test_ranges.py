"""`--range`, and the three answers of `finite`."""

import json
import math

import numpy as np
import onnx
import pytest
from checks import share_the_worker
from models import f32, i64, parse, rand, write

import graphopt
from graphopt.cli.html import render_html
from graphopt.commands import verify_files
from graphopt.errors import UsageError
from graphopt.formats.onnx.read import from_proto
from graphopt.options import Options
from graphopt.parity import soundness
from graphopt.parity.inputs import input_sets, sets_at_ends
from graphopt.parity.inputs.ranged import clipped
from graphopt.parity.verdict import Settings

UNIT = {"x": (-1, 1)}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    share_the_worker(monkeypatch)
    monkeypatch.setattr(soundness, "SEARCH_SECONDS", 0.5)


def formula(body, inputs="float[4, 16] x", **constants):
    return parse(f"({inputs}) => (float[?, ?] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"pixel": (0, 1)}, "did you mean 'pixels'"),
        ({"z": (0, 1)}, "it takes 'pixels', 'n', 'text'"),
        ({"pixels": (1, 0)}, "lower end comes first"),
        ({"pixels": (math.nan, 0)}, "NaN is no bound"),
        ({"pixels": (math.inf, math.inf)}, "no finite number"),
        ({"pixels": (0, 1e5)}, "float16, which holds -65504 to 65504"),
        ({"pixels": (1e-50, 1e-49)}, "no number so near 0"),
        ({"pixels": "01"}, "two numbers"),
        ({"pixels": 3}, "two numbers"),
        ({"n": (-1, 5)}, "uint8, which holds 0 to 255"),
        ({"n": (0.2, 0.8)}, "no whole number"),
        ({"text": (0, 1)}, "only real numbers"),
    ],
)
def test_a_range_that_fits_no_input_is_an_error(tmp_path, ranges, message):
    text = "(float16[2] pixels, uint8[2] n, string[1] text) => (float16[2] y) { y = Neg(pixels) }"
    with pytest.raises(UsageError, match=message):
        graphopt.rewrite(write(tmp_path, parse(text)), range=ranges, verify=False)


@pytest.mark.parametrize("number", [1.5, math.nan])
def test_given_inputs_must_lie_in_range(tmp_path, number):
    with pytest.raises(UsageError, match="lies outside --range x=-1,1"):
        graphopt.verify(
            write(tmp_path, formula("y = Neg(x)")), range=UNIT, inputs={"x": np.full((4, 16), number)}
        )


@pytest.mark.parametrize(
    ("dtype", "span", "ends"),
    [
        ("float", (-32768, 32767), (-32768, 32767)),
        ("float16", (-32768, 32767), (-32768, 32752)),
        ("double", (100, 101), (100, 101)),
        ("int64", (2.5, 9000), (3, 9000)),
        ("float", (0, math.inf), (0, 4)),
    ],
)
def test_generated_inputs_keep_to_a_range_and_reach_its_ends(dtype, span, ends):
    model = from_proto(parse(f"({dtype}[N, 16] x) => ({dtype}[N, 16] y) {{ y = Neg(x) }}"))
    feeds = input_sets(model, settings := Settings(ranges={"x": span}))
    every = np.concatenate([feed["x"].ravel() for feed in (*feeds, *sets_at_ends(model, settings, feeds))])
    assert (feeds[0]["x"].min(), feeds[0]["x"].max()) == (every.min(), every.max()) == ends


def test_the_ends_of_int64_do_not_wrap():
    assert clipped([-1e30, 1e30], (-math.inf, 2.0**63), np.dtype(np.int64)).tolist() == [-(2**63), 2**63 - 1]


def test_proved_with_what_it_assumes(tmp_path):
    model = formula(
        "e = Gather(table, ids) h = Add(e, x) m = Mul(h, mask) y = Exp(m)",
        "float[N, 16] x, int64[N, 16] ids, float[N, 16] mask",
        table=rand(50),
    )
    options = Options(range=UNIT, html=tmp_path / "page.html")
    report = verify_files(write(tmp_path, model), None, options, lambda step: None)
    found = json.loads(json.dumps(report.to_dict()))
    assert (found["status"], found["finite"]) == ("verified", "proved")
    assert found["assumed"] == [
        "'x' from -1 to 1",
        "'ids' from 0 to 49, as indices",
        "'mask' from 0 to 1, as a mask",
        "dynamic sizes from 1 to 65,536",
    ]
    assert all(point.proved[0] <= point.low <= point.high <= point.proved[1] for point in report._trace)
    assert 'class="proved"' in render_html(report)


def test_a_float_input_without_a_range_is_not_analysed(tmp_path, monkeypatch):
    monkeypatch.delattr("graphopt.graph.ranges.analysis.Analysis")
    report = graphopt.verify(write(tmp_path, formula("y = Tanh(x)")))
    assert (report.status, report.finite, report.in_doubt) == ("verified", "unknown", ())
    assert "--range x=LO,HI" in report.doubt


def test_a_model_without_float_inputs_needs_no_range(tmp_path):
    model = formula("y = Gather(table, ids)", "int64[4] ids", table=rand(9, 3))
    assert graphopt.verify(write(tmp_path, model)).finite == "proved"


def test_refuted_with_the_node_the_input_and_the_mend(tmp_path):
    path = write(tmp_path, formula("d = Sub(x, c) [inverse] y = Reciprocal(d)", c=f32(0.375)))
    report = graphopt.verify(path, range=UNIT, save_inputs=tmp_path / "x.npz")
    assert (report.status, report.finite, report.node) == ("mismatch", "refuted", "inverse")
    assert "add an epsilon to the divisor" in report.reason
    x = np.load(tmp_path / "x.npz")["x"]
    assert (x == 0.375).any() and abs(x).max() <= 1


def test_stabilize_is_named_where_its_rule_fires(tmp_path):
    report = graphopt.verify(write(tmp_path, formula("p = Softmax(x) y = Log(p)")), range={"x": (-99, 99)})
    assert report.finite == "refuted" and "Try `graphopt rewrite --stabilize`" in report.reason


def test_unknown_names_the_nodes_in_doubt(tmp_path):
    body = "i = Transpose(x) j = Transpose(i) s = Sin(x) c = Cos(j) "
    body += "a = Abs(s) b = Abs(c) t = Add(a, b) u = Sub(t, half) [root] y = Sqrt(u)"
    report = graphopt.verify(write(tmp_path, formula(body, half=f32(0.5))), range={"x": (-9, 9)})
    assert (report.status, report.finite, report.to_dict()["in_doubt"]) == ("verified", "unknown", ["root"])
    assert "'u' may span" in report.doubt


@pytest.mark.parametrize(
    ("nodes", "finite"),
    [
        ("e = Exp(x)  c = Add(e, k)  l = Log(c)  y = Div(x, l)", "refuted"),
        ("c = Cosh(x)  y = Reciprocal(c)", "proved"),
        ("e = Pow(k, x)  c = Add(e, k)  y = Reciprocal(c)", "unknown"),
    ],
)
def test_dividing_by_an_overflow_is_harmless_only_if_it_is_huge(tmp_path, nodes, finite):
    model = parse(f"(float[4] x) => (float[4] y) {{ {nodes} }}", k=f32(3))
    assert graphopt.verify(write(tmp_path, model), range={"x": (1, 200)}).finite == finite


def test_a_float_input_is_not_a_mask_for_being_masked(tmp_path):
    model = parse("(float[2,4] masked_audio) => (float[2,4] y) { y = Sqrt(masked_audio) }")
    assert graphopt.verify(write(tmp_path, model)).finite != "proved"


def test_an_invalid_model_has_no_answer(tmp_path):
    report = graphopt.verify(write(tmp_path, formula("y = Add(x, n)", n=i64(1))), range=UNIT)
    assert report.status == "mismatch" and "finite" not in report.to_dict()


def test_functions_and_branches_are_proved(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18, "own": 1]>
        g (float[4] x, bool c) => (float[4] y) {
            e = own.F(x)
            y = If<then_branch = a () => (float[4] p) { p = Log(e) },
                   else_branch = b () => (float[4] q) { q = Sqrt(e) }>(c)
        }
        <domain: "own", opset_import: ["": 18]> F (a) => (b) { b = Exp(a) }"""
    )
    path = write(tmp_path, model)
    assert graphopt.verify(path, range=UNIT).finite == "proved"
    assert graphopt.verify(path, range={"x": (-200, 1)}).finite == "refuted"


GUARDED = "e = Exp(x) n = IsNaN(e) g = Where(n, zero, e) y = Tanh(g)"


def test_two_models_are_compared_only_in_range(tmp_path):
    first = write(tmp_path, formula(GUARDED, zero=f32(0)), "a.onnx")
    bare = formula("e = Exp(x) y = Tanh(e)")
    bare.metadata_props.add(key="graphopt", value='{"format": 1, "ranges": {"x": [-1, 1]}}')
    second = write(tmp_path, bare, "b.onnx")
    within = graphopt.verify(first, second, range=UNIT)
    assert within.status == "verified" and within.assumed[0] == "'x' from -1 to 1"
    # A file cannot narrow its own check.
    plain = graphopt.verify(first, second)
    assert plain.status == "mismatch" and any("written for --range x=-1,1" in note for note in plain.notes)


@pytest.mark.parametrize(("top", "status"), [(5000, "verified"), (5001, "mismatch")])
def test_a_difference_at_the_end_of_a_range_is_found(tmp_path, top, status):
    first = write(tmp_path, formula("a = Neg(x) y = Max(a, c)", c=f32(-5000)), "a.onnx")
    second = write(tmp_path, formula("y = Neg(x)"), "b.onnx")
    assert graphopt.verify(first, second, range={"x": (0, top)}).status == status


def test_input_sets_that_run_apart_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr("graphopt.runtimes.stepper._CHUNK_BYTES", 64)
    sets = [{"x": np.full((4, 16), number, np.float32)} for number in (1, 4, -9, 16)]
    path = write(tmp_path, formula("a = Add(x, x) y = Sqrt(a)"))
    assert graphopt.verify(path, inputs=sets, save_inputs=tmp_path / "bad.npz").finite == "refuted"
    assert (np.load(tmp_path / "bad.npz")["x"] == -9).all()
