"""Pairs that differ only where ordinary inputs never go, and pairs that only look different."""

import json

import mutations
import numpy as np
import pytest
from checks import compare, model
from models import f32, i64, parse, rand, session, write
from needs import has_onnxruntime

import graphopt
from graphopt.graph.ir import Port
from graphopt.parity.evidence import Evidence, _count_of_sizes
from graphopt.parity.inputs import Inputs
from graphopt.parity.regions import checker
from graphopt.runtimes import ort_executor, stepper

TABLE, PLACES, CLASSES, SQUARE = rand(9000, 4), rand(512, 4), rand(16, 1000), rand(8, 8) / 3
V, M = "(float[n] x{}) => (float[?] y)", "(float[b,8] x) => (float[?,?] y)"


def zeroed(array, where):
    array = array.copy()
    array[where] = 0
    return array


def branch(condition, step="@(x)", result="y"):
    then = f"t () => (float[?] {result}1) {{ {result}1 = {step} }}"
    return f"{result} = If({condition}) <then_branch = {then}, else_branch = e () => (float[?] {result}2) {{ {result}2 = Relu(x) }}>"


def pair(head, body, texts=("", ""), changed=(), **weights):
    """`@` stands for one text in each model."""
    domains = ["ai.onnx.ml"] * ("ai.onnx.ml" in body)
    each = zip(texts, (weights, weights | dict(changed)), strict=True)
    return [parse(f"{head} {{ {body.replace('@', text)} }}", domains=domains, **w) for text, w in each]


SIGN, LOOP = ("Neg", "Abs"), "b (int64 i, bool g, float[?] v) => (bool h, float[?] w) { h = Identity(g) %s }"
DIFFERENT = {
    "one row": pair("(int64[n] ids) => (float[n,4] y)", "y = Gather(w, ids)", w=TABLE, changed={"w": zeroed(TABLE, 101)}),
    "late positions": pair(
        "(float[n,4] x) => (float[n,4] y)", "e = Shape<end=1>(x) p = Slice(w, z, e) y = Add(x, p)",
        w=PLACES, z=i64([0]), changed={"w": zeroed(PLACES, slice(128, None))},
    ),
    "one class": pair(
        "(float[1,16] x) => (int64[1,1] y)", "l = MatMul(x, w) y = ArgMax<axis=1>(l)",
        w=CLASSES, changed={"w": zeroed(CLASSES, (..., 7))},
    ),
    "long branch": pair(V.format(""), "s = Size(x) c = Greater(s, k) " + branch("c"), SIGN, k=i64(5000)),
    "empty branch": pair(V.format(", float[p] past"), "s = Size(past) c = Equal(s, k) " + branch("c"), SIGN, k=i64(0)),
    "portrait": pair(
        V.format(", float[h,w] m"),
        "h = Shape<end=1>(m) w = Shape<start=1>(m) p = Greater(h, w) q = Greater(w, k) c = And(p, q) " + branch("c"),
        SIGN, k=i64([32]),
    ),
    "sum of settings": pair(V.format(", int64 u, int64 v"), "s = Add(u, v) c = Equal(s, k) " + branch("c"), SIGN, k=i64(777)),
    "late turn": pair(
        V.format(", int64 turns"),
        "y = Loop(turns, go, x) <body = " + LOOP % "c = Greater(i, k) t = @(v) w = Where(c, t, v)" + ">",
        SIGN, k=i64(50), go=np.array(True),
    ),
    "flags": pair(V.format(", bool c, bool d"), "z = Neg(x) y = Where(@, x, z)", "cd"),
    "window": pair(V.format(""), "y = Slice(x, s, e)", s=i64([-4096]), e=i64([2**62]), changed={"s": i64([-900])}),
    "multiple": pair(
        V.format(""), "s = Shape(x) m = Mod(s, k) d = Sub(k, m) e = Mod(d, k) p = Concat<axis=0>(z, @) y = Pad(x, p)",
        "ed", k=i64([160]), z=i64([0]),
    ),
    "odd length": pair(
        "(float[1,1,n] x) => (float[1,1,?] y)", "y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=@>(x)", "01"
    ),
    "rounded length": pair(
        V.format(""), "s = Shape(x) f = Cast<to=1>(s) @ c = Ceil(b) e = Cast<to=7>(c) y = Slice(x, z, e)",
        ("a = Mul(f, p) b = Div(a, q)", "b = Mul(f, r)"), p=f32(3), q=f32(5), r=f32(3) / f32(5), z=i64([0]),
    ),
    "wide integers": pair("(int64[n] t) => (int64[n] y)", "i = Cast<to=@>(t) y = Cast<to=7>(i)", "76"),
    "long count": pair(
        "(float[n] x) => (int64[1] y)",
        "p = Greater(x, z) i = Cast<to=7>(p) s = ReduceSum(i) h = Cast<to=@>(s) y = Cast<to=7>(h)", "62", z=f32(0),
    ),
    "a slip into half": pair(M, "a = Sin(x) h = Cast<to=@>(a) c = Cast<to=1>(h) y = Exp(c)", ("1", "10")),
    "scores beside boxes": pair(
        "(float[1,6] x) => (float[1,6] y)", "s = Sigmoid(x) y = Mul(s, k)",
        k=f32([640] * 4 + [1, 1]), changed={"k": f32([640] * 4 + [0.99] * 2)},
    ),
    "epsilon": pair(M, "y = LayerNormalization<epsilon=@>(x, w)", ("1e-12", "1e-6"), w=f32([1] * 8)),
    "one pass": pair(
        M, "m = ReduceMean(x, a) @", ("d = Sub(x, m) q = Mul(d, d) y = ReduceMean(q, a)",
        "q = Mul(x, x) e = ReduceMean(q, a) r = Mul(m, m) y = Sub(e, r)"), a=i64([1]),
    ),
    "all padding": pair(
        "(float[b,n] x, int64[b,n] mask) => (float[b,n] y)", "m = Cast<to=9>(mask) s = Where(m, x, k) y = Softmax(s)",
        k=f32(-1e9), changed={"k": f32(-np.inf)},
    ),
    "threshold behind arithmetic": pair(
        V.format("").replace("float[?]", "bool[n]"), "a = Mul(x, w) b = Add(a, w) y = @(b, t)",
        ("Greater", "GreaterOrEqual"), w=f32(2), t=f32(700),
    ),
    "a word": pair(
        "(string[n] s) => (int64[n] y)",
        'y = ai.onnx.ml.CategoryMapper<cats_strings=["red", "@"], cats_int64s=[1, 2]>(s)', ("blue", "Blue"),
    ),
}  # fmt: skip
EQUAL = {
    "softmax": pair(
        M, "@", ("y = Softmax(x)", "m = ReduceMax(x, a) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, a) y = Div(e, s)"),
        a=i64([1]),
    ),
    "layer": pair(M, "@", ("h = MatMul(x, w) y = Add(h, c)", "y = Gemm<transB=1>(x, t, c)"), w=SQUARE, t=SQUARE.T, c=rand(8)),
    "table": pair(
        "(int64[n] ids) => (float[n,4] y)", "@", ("e = Gather(w, ids) y = Mul(e, k)", "y = Gather(twice, ids)"),
        w=TABLE, twice=TABLE * 2, k=f32(2),
    ),
    "branches": pair(V.format(", bool c"), "@", (branch("c", "Neg(x)"), "a = Neg(x) b = Relu(x) y = Where(c, a, b)")),
    "a known sign": pair(M, "e = Exp(x) @", ("y = Abs(e)", "y = Identity(e)")),
    "a scale that moved": pair(
        M, "h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)", w=SQUARE, v=SQUARE, changed={"w": SQUARE * 2, "v": SQUARE / 2}
    ),
    "rows in another order": pair(
        "(string[n] s) => (int64[n] y)", "y = ai.onnx.ml.CategoryMapper<@>(s)",
        ('cats_strings=["a", "b"], cats_int64s=[1, 2]', 'cats_strings=["b", "a"], cats_int64s=[2, 1]'),
    ),
}  # fmt: skip


def files(folder, models):
    return [write(folder, each, name) for each, name in zip(models, ("a.onnx", "b.onnx"), strict=True)]


@pytest.mark.parametrize("models", DIFFERENT.values(), ids=DIFFERENT)
def test_a_hidden_difference_comes_with_an_input_that_shows_it(tmp_path, models):
    if models is DIFFERENT["multiple"] and not has_onnxruntime("1.24"):
        pytest.skip("this onnxruntime has a known fault in Pad")
    report = graphopt.verify(*files(tmp_path, models), save_inputs=tmp_path / "shown.npz")
    assert report.status == "mismatch", report.reason
    feed = {
        k: x.astype(object) if x.dtype.kind == "U" else x for k, x in np.load(tmp_path / "shown.npz").items()
    }
    assert mutations.differ(*map(session, models), feed, 5e-5)


@pytest.mark.parametrize("models", EQUAL.values(), ids=EQUAL)
def test_another_way_to_compute_the_same_is_verified(tmp_path, models):
    report = graphopt.verify(*files(tmp_path, models))
    assert (report.status, report.unchecked) == ("verified", ()), report.reason
    assert report.regions["tested"] >= 1


def test_a_difference_that_no_input_shows_is_listed_as_unchecked(tmp_path, cli):
    body = "[lookup] e = Gather(w, ids) y = Slice(e, z, two, one)"
    models = pair(
        "(int64[n] ids) => (float[n,2] y)", body, w=TABLE, z=i64([0]), two=i64([2]), one=i64([1]),
        changed={"w": zeroed(TABLE, (5, 3))},
    )  # fmt: skip
    result = cli("verify", *files(tmp_path, models), "--json", "--html", tmp_path / "page.html")
    found = json.loads(result.out)
    assert (result.code, found["status"], found["regions"]["unchecked"]) == (3, "unverified", 1)
    assert found["unchecked"][0].startswith("Gather node 'lookup': by itself it differs")
    assert "unchecked: Gather node 'lookup'" in result.err
    assert "Unchecked: Gather node" in (tmp_path / "page.html").read_text()


def test_a_stricter_tolerance_excuses_nothing(tmp_path):
    paths = files(tmp_path, DIFFERENT["late turn"])
    assert graphopt.verify(*paths, rtol=1e-6).status == "mismatch"


@pytest.mark.parametrize("name", ["one row", "long branch"])
def test_given_inputs_decide_and_a_note_names_what_they_missed(tmp_path, name):
    given = {"ids": i64([1, 2])} if name == "one row" else {"x": rand(9)}
    report = graphopt.verify(*files(tmp_path, DIFFERENT[name]), inputs=given)
    assert (report.status, report.input_sets, report.unchecked) == ("verified", 1, ())
    assert "The given inputs do not reach" in report.notes[0]


def test_a_dropped_nan_guard_is_a_mismatch_though_its_rule_was_selected(tmp_path):
    text = """(float[b,n] x, int64[b,n] mask) => (float[b,n] y) { m = Cast<to=9>(mask)  s = Where(m, x, low)
        p = Softmax<axis=-1>(s)  bad = IsNaN(p)  y = Where(bad, zero, p) }"""
    path = write(tmp_path, parse(text, low=f32(-np.inf), zero=f32(0)))
    report = graphopt.rewrite(path, select="default,softmax-nan-guard")
    assert (report.status, report.rule, report.output) == ("mismatch", "softmax-nan-guard", None)


def test_a_half_precision_table_with_a_lost_row_is_not_verified(tmp_path):
    def verdict(table):
        body = "g = Gather(w, ids) y = Cast<to=1>(g)"
        models = pair(
            "(int64[n] ids) => (float[n,4] y)", body, w=TABLE, changed={"w": table.astype(np.float16)}
        )
        return graphopt.verify(*files(tmp_path, models))

    assert "another type is judged as a whole" in verdict(TABLE).assumed[0]
    assert verdict(zeroed(TABLE, 3333)).unchecked == (
        "the weight 'w': parts of it differ by more than rounding",
    )


def test_like_regions_are_tested_once(monkeypatch):
    def chain(step):
        body = "".join(f"a{k} = {step.format(k)} t{k + 1} = Sin(a{k}) " for k in range(40))
        return model(f"(float[n,8] t0) => (float[n,8] t40) {{ {body} }}", two=f32(2))

    tested, real = [], checker.Checker._finding
    monkeypatch.setattr(checker.Checker, "_finding", lambda *given: tested.append(given[1]) or real(*given))
    verdict = compare(chain("Add(t{0}, t{0})"), chain("Mul(t{0}, two)"))
    assert (verdict.status, verdict.coverage.identical, verdict.coverage.tested) == ("verified", 40, 40)
    assert len(tested) == 1


def test_a_model_runs_in_pieces_to_the_same_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr(ort_executor, "HUGE", 0)
    monkeypatch.setattr(stepper, "_CHUNK_NODES", 2)
    report = graphopt.verify(*files(tmp_path, EQUAL["a scale that moved"]))
    assert report.status == "verified" and "only in pieces" in report.notes[0]
    assert graphopt.verify(*files(tmp_path, DIFFERENT["late positions"])).status == "mismatch"


def test_no_single_edit_that_moves_an_output_is_verified():
    statuses = [status for _, _, moves, status in mutations.outcomes(range(40)) if moves]
    assert len(statuses) >= 20 and "verified" not in statuses
    assert statuses.count("mismatch") >= 0.95 * len(statuses)


@pytest.mark.parametrize("fill", [-np.inf, np.nan])
def test_a_dropped_mask_of_infinities_is_not_taken_for_an_overflow(fill):
    masked = "{ l = Neg(x)  g = Greater(x, c)  y = Where(g, fill, l) }"
    first = model(V.format("") + masked, c=f32(20), fill=f32(fill))
    assert compare(first, model(V.format("") + "{ y = Neg(x) }")).status != "verified"


@pytest.mark.parametrize("op", ["Add", "Sub"])
def test_a_switch_at_one_sum_of_two_sizes_is_found(op):
    head = "(float[n,m] x) => (float[n,m] y)"
    switch = f"""{{ s = Shape(x)  n = Gather(s, zero)  m = Gather(s, one)  t = {op}(n, m)  e = Equal(t, c)
        a = Neg(x)  y = Where(e, x, a) }}"""
    second = model(head + switch, zero=i64(0), one=i64(1), c=i64(300))
    assert compare(model(head + "{ y = Neg(x) }"), second).status == "mismatch"


def test_the_search_keeps_inputs_that_share_a_size_in_step(tmp_path, monkeypatch):
    # The difference never reaches the output, so the whole search runs.
    text = """(float[b,n] x, float[b,n] z) => (float[b] y) {{ u = {op}<axis=0>(x)
        low = Less(u, zero)  none = Cast<to=1>(low)  a = ReduceSum<keepdims=0>(none)
        c = ReduceSum<keepdims=0>(z, last)  y = Add(a, c) }}"""
    constants = {"last": i64([1]), "zero": f32(0)}
    feeds, that_run = [], Inputs.that_run

    def recorded(self, sets):
        sets = [*sets]
        feeds.extend(feed for _, feed in sets)
        return that_run(self, sets)

    monkeypatch.setattr(Inputs, "that_run", recorded)
    aims_at, of_other_sizes = Evidence._aims_at, [{"x": rand(5, 3)}]
    monkeypatch.setattr(Evidence, "_aims_at", lambda *given: (aims_at(*given)[0], of_other_sizes))
    pair = {op: parse(text.format(op=op), **constants) for op in ("Softmax", "Hardmax")}
    assert graphopt.verify(*(write(tmp_path, m, f"{op}.onnx") for op, m in pair.items())).status != "mismatch"
    assert len(feeds) > 100 and all(feed["x"].shape == feed["z"].shape for feed in feeds)


@pytest.mark.parametrize(("name", "is_shared"), [("n", True), ("?", False), ("None", False), (None, False)])
def test_only_a_real_name_ties_two_sizes_together(name, is_shared):
    ports = [Port(each, shape=(name,)) for each in "xz"]
    alike, apart = (_count_of_sizes({"x": rand(2), "z": rand(n)}, ports) for n in (2, 3))
    assert (apart > alike) == is_shared
