"""--stabilize: each rule mends its hazard, and the check holds it to the original."""

import json
from dataclasses import dataclass, replace

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run, write
from onnx.reference import ReferenceEvaluator

import graphopt
from graphopt.formats.files import open_source
from graphopt.formats.format import load
from graphopt.graph.inference import infer
from graphopt.graph.ranges.analysis import Analysis
from graphopt.rewrites import catalog, stabilizing
from graphopt.rewrites.language.parse import parse_rules

NOISE = np.clip(rand(4, 16) / 2, -1, 1)
LEVEL = np.random.default_rng(0).uniform(0, 1, (40, 4, 1)) * np.ones(16)
ALIKE = np.random.default_rng(1).uniform(0, 1, (40, 1, 16)) * np.ones((4, 1))
NUMBERS = {"one": 1, "two": 2, "half": 0.5, "tiny": 1e-5, "edge": -2.5, "bottom": -np.inf, "count": 4096}
NUMBERS["spike"] = [260] + [1] * 15


@dataclass(frozen=True)
class Case:
    text: str
    bounds: tuple[float, float]
    #: Inputs of which one gives NaN or Inf.
    tries: object
    kind: str = "float"
    result: str = ""
    width: int = 16

    def model(self):
        dtype = {"float": np.float32, "double": np.float64, "float16": np.float16}[self.kind]
        constants = {name: np.array(number, dtype) for name, number in NUMBERS.items()}
        constants |= {"rows": i64([-1]), "first": i64([0])}
        used = {name: array for name, array in constants.items() if name in self.text}
        model = parse(
            f"({self.kind}[4, {self.width}] x) => ({self.result or self.kind} y) {{ {self.text} }}", **used
        )
        model.graph.output[0].type.tensor_type.ClearField("shape")
        return onnx.shape_inference.infer_shapes(model)

    def run(self, model, x):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(model.graph.input[0].type.tensor_type.elem_type)
        x = np.resize(x, (4, self.width)).astype(dtype)
        if dtype != np.float16:
            return run(model, x=x)[0]
        with np.errstate(all="ignore"):  # onnxruntime's CPU provider would not round between the nodes
            return ReferenceEvaluator(model).run(None, {"x": x})[0]


SQUARES = "q = Mul(x, x) n = ReduceSum(q, rows)"
DISTANCES = f"{SQUARES} m = Transpose(n) t = Transpose(x) p = MatMul(x, t) k = Mul(p, two) s = Add(n, m) d = Sub(s, k)"
UNITS = "n = ReduceL2(x, rows) k = Max(n, tiny) u = Div(x, k) t = Transpose(u) c = MatMul(u, t)"
SOFTPLUS, LOG_SOFTMAX = "e = Exp(x) s = Add(e, one) y = Log(s)", "p = Softmax(x) y = Log(p)"
CASES = {
    "stable-log-softmax": Case(LOG_SOFTMAX, (-100, 100), [100 * np.sign(NOISE)]),
    "stable-log-softmax-steps": Case(LOG_SOFTMAX, (-900, 900), [900 * np.sign(NOISE)], "double"),
    "stable-log-sigmoid": Case("p = Sigmoid(x) y = Log(p)", (-200, 200), [-200]),
    "stable-log-logistic": Case("e = Exp(x) s = Add(one, e) p = Div(e, s) y = Log(p)", (-200, 200), [-200]),
    "stable-log-complement": Case("p = Sigmoid(x) q = Sub(one, p) y = Log(q)", (-30, 30), [30]),
    "stable-softplus": Case(SOFTPLUS, (-100, 100), [100]),
    "stable-softplus-steps": Case(SOFTPLUS, (-900, 900), [900], "double"),
    "stable-sigmoid": Case("e = Exp(x) s = Add(one, e) y = Div(e, s)", (-100, 100), [100]),
    "stable-softmax": Case("e = Exp(x) s = ReduceSum(e, rows) y = Div(e, s)", (-100, 100), [100]),
    "stable-log-sum-exp": Case("e = Exp(x) s = ReduceSum(e, rows) y = Log(s)", (-100, 100), [100]),
    "stable-log-add-exp": Case("a = Exp(x) n = Neg(x) b = Exp(n) s = Add(a, b) y = Log(s)", (-100, 100), [100]),
    "stable-variance": Case(
        "q = Mul(x, x) a = ReduceMean(q, rows) m = ReduceMean(x, rows) b = Pow(m, two) v = Sub(a, b) "
        "s = Add(v, tiny) y = Sqrt(s)",
        (0, 255),
        254 * LEVEL + abs(NOISE) / 100,
    ),
    "stable-root-with-epsilon": Case(f"{DISTANCES} e = Add(d, tiny) y = Sqrt(e)", (-100, 100), 100 * ALIKE),
    "stable-root": Case(f"{UNITS} q = Mul(c, c) s = Sub(one, q) y = Sqrt(s)", (-3, 3), ALIKE),
    "stable-half-power": Case(f"{DISTANCES} y = Pow(d, half)", (-100, 100), 100 * ALIKE),
    "stable-arc": Case(f"{UNITS} y = Acos(c)", (-3, 3), ALIKE),
    "stable-masked-row": Case("c = Less(x, edge) s = Where(c, bottom, x) y = Softmax(s)", (-3, 3), [-3]),
    "stable-half-norm": Case(f"{SQUARES} y = Sqrt(n)", (-300, 300), [300], "float16"),
    "stable-half-norm-with-epsilon": Case(f"{SQUARES} s = Add(n, half) y = Sqrt(s)", (-300, 300), [300], "float16"),
    "stable-half-squares": Case(f"{SQUARES} y = Cast<to = 1>(n)", (-300, 300), [300], "float16", "float"),
    "stable-half-mean-of-squares": Case(
        "h = Mul(x, spike) q = Mul(h, h) y = ReduceMean(q, rows)", (-1, 1), [1], "float16"
    ),
    "stable-half-mean": Case("s = ReduceSum(x, rows) y = Div(s, count)", (0, 255), [255], "float16", width=4096),
}  # fmt: skip


def stabilized(folder, case, **options):
    options = {"range": {"x": case.bounds}, "stabilize": True, "verify": False} | options
    report = graphopt.rewrite(write(folder, case.model()), folder / "out.onnx", **options)
    return report, onnx.load(folder / "out.onnx") if report.status != "mismatch" else None


def is_proved(path, bounds):
    infer(model := load(open_source(path)))
    return all(map(Analysis(model, {"x": bounds}).is_sound, model.graph.outputs))


def metadata(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}.get("graphopt", "{}"))


def test_each_rule_has_a_case():
    assert {*CASES} == {rule.name for rule in catalog.topic_rules("stabilize")}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_turns_a_refuted_model_into_a_proved_one(tmp_path, name):
    case = CASES[name]
    report, after = stabilized(tmp_path, case)
    before = case.model()
    witness = next(x for x in case.tries if not np.isfinite(case.run(before, x)).all())
    assert [rule for rule in report.rules if rule.startswith("stable-")] == [name]
    assert metadata(after) == {"format": 1, "stabilize": True}
    assert np.isfinite(case.run(after, witness)).all()
    assert is_proved(tmp_path / "out.onnx", case.bounds)
    plain, stable = (case.run(model, abs(NOISE)) for model in (before, after))
    finite = np.isfinite(plain)
    tolerance = 4e-3 if case.kind == "float16" else 1e-5
    np.testing.assert_allclose(
        stable[finite], plain[finite], rtol=tolerance, atol=1e-3 * ("d = " in case.text) + 1e-6
    )
    again = graphopt.rewrite(tmp_path / "out.onnx", tmp_path / "again.onnx", stabilize=True, verify=False)
    assert not any(rule.startswith("stable-") for rule in again.rules)


@pytest.mark.parametrize("name", ["stable-log-complement", "stable-variance", "stable-arc"])
def test_the_check_passes_in_either_order(tmp_path, name):
    assert stabilized(tmp_path, CASES[name], verify=True)[0].status == "verified"
    assert graphopt.verify(tmp_path / "out.onnx", tmp_path / "model.onnx").status == "verified"


@pytest.mark.parametrize(
    "wrong",
    ["Log(Sub(1, Sigmoid(x))) => Neg(Relu(x))", "Log(Sub(1, Sigmoid(x))) => Neg(Softplus(Min(x, 8)))"],
)
def test_a_wrong_rule_is_a_mismatch(tmp_path, monkeypatch, wrong):
    rule = replace(parse_rules(f"stable-log-complement [rounding]: {wrong}")[0], topic="stabilize")
    monkeypatch.setattr(stabilizing, "topic_rules", lambda topic: (rule,))
    assert stabilized(tmp_path, CASES["stable-log-complement"], verify=True)[0].status == "mismatch"


def test_a_stabilized_model_is_stabilized_again_for_a_wider_range(tmp_path):
    case = Case(
        "p = Sigmoid(x) q = Sub(one, p) l = Log(q) s = Softmax(x) m = Log(s) y = Sub(m, l)", (-30, 30), []
    )
    assert "stable-log-softmax" not in stabilized(tmp_path, case)[0].rules
    again = graphopt.rewrite(
        tmp_path / "out.onnx", tmp_path / "again.onnx", stabilize=True, range={"x": (-100, 100)}
    )
    assert (again.status, "stable-log-softmax" in again.rules) == ("verified", True)


def test_a_clamp_may_hide_the_infinity_that_is_mended(tmp_path):
    case = Case("p = Sigmoid(x) q = Sub(one, p) l = Log(q) f = Mul(count, edge) y = Max(l, f)", (-90, 90), [])
    assert stabilized(tmp_path, case, verify=True)[0].status == "verified"


def test_nothing_changes_where_the_range_rules_the_hazard_out(tmp_path):
    report, after = stabilized(tmp_path, replace(CASES["stable-log-softmax"], bounds=(-3, 3)))
    assert ops(after) == ["Softmax", "Log"] and not metadata(after)
    assert any("--stabilize changed nothing" in note for note in report.notes)


def test_one_mend_uncovers_another_and_a_shared_step_stays(tmp_path):
    case = Case("e = Exp(x) s = ReduceSum(e, rows) p = Div(e, s) l = Log(p) y = Mul(p, l)", (-99, 99), [])
    assert sorted(ops(stabilized(tmp_path, case, range={})[1])) == ["LogSoftmax", "Mul", "Softmax"]


@pytest.mark.parametrize(
    "text",
    [
        "s = Sub(x, tiny) y = Sqrt(s)",
        "y = Acos(x)",
        f"{DISTANCES} e = Sub(d, tiny) y = Sqrt(e)",
        f"{DISTANCES.replace('Add(n, m)', 'Add(n, n)')} y = Sqrt(d)",
        f"{DISTANCES.replace('Mul(p, two)', 'Mul(p, count)')} y = Sqrt(d)",
        f"{UNITS.replace('x, rows', 'x, first')} y = Acos(c)",
        f"{UNITS} s = Sub(half, c) y = Sqrt(s)",
    ],
)
def test_a_real_domain_error_is_not_hidden(tmp_path, text):
    report, after = stabilized(tmp_path, Case(text, (-3, 3), []))
    assert not metadata(after)
    assert any("the mend is a choice" in note for note in report.notes)


def test_a_stable_sigmoid_keeps_its_small_results(tmp_path):
    case, x = CASES["stable-sigmoid"], np.linspace(-80, 80, 64)
    after = stabilized(tmp_path, case)[1]
    np.testing.assert_allclose(case.run(after, x), case.run(case.model(), x), rtol=1e-6)


def test_two_terms_of_minus_infinity_stay_so(tmp_path):
    case = Case("h = Mul(x, two) a = Exp(x) b = Exp(h) s = Add(a, b) y = Log(s)", (-100, 100), [])
    report, after = stabilized(tmp_path, case)
    assert "stable-log-add-exp" in report.rules
    assert (case.run(after, -np.inf) == -np.inf).all()


def test_distances_to_a_constant_codebook(tmp_path):
    book = rand(16, 8)
    text = f"{SQUARES} p = MatMul(x, B) k = Mul(p, two) s = Sub(n, k) d = Add(s, N) y = Sqrt(d)"
    for lengths, count in ((np.square(book).sum(0), 1), (np.square(book).sum(0) - 0.01, 0)):
        model = parse(
            f"(float[4, 16] x) => (float[4, 8] y) {{ {text} }}", B=book, N=lengths, two=f32(2), rows=i64([-1])
        )
        report = graphopt.rewrite(
            write(tmp_path, model), tmp_path / f"{count}.onnx", stabilize=True, verify=False
        )
        assert sum(rule.startswith("stable-") for rule in report.rules) == count
