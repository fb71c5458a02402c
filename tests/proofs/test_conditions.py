"""Each condition of a rule is needed for the rule to be right, or is marked as one of cost."""

import runpy
from pathlib import Path
from random import Random

import pytest
from needs import needs_onnxruntime

from graphopt.graph.shapes.facts import UnknownError
from graphopt.parity.releases import CURRENT
from graphopt.proofs.conditions import conditions_of
from graphopt.proofs.workers import has_solver
from graphopt.rewrites.language.entries import parse_expression
from graphopt.rewrites.language.expressions import Scope
from graphopt.rewrites.language.interpreter import holds
from graphopt.rewrites.language.parse import parse_rules
from graphopt.runtimes.runtime import Runtime

SCRIPT = runpy.run_path(Path(__file__).parents[2] / "scripts" / "check_conditions.py")
CONDITIONS, NOTES, RESULTS = SCRIPT["built_in_conditions"](), SCRIPT["read_notes"](), SCRIPT["read_results"]()
VERDICTS = {condition: SCRIPT["verdict_of"](condition, RESULTS, NOTES) for condition in CONDITIONS}
SAMPLE = {"drawn tests": 4, "near miss": 3, "solver": 1, "marked": 2}


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as started:
        yield started


def verdicts(runtime, text, notes=None, effort=4, seconds=0):
    found = conditions_of(parse_rules(text))
    return {one.text: SCRIPT["judge"](runtime, one, notes or {}, effort, seconds)[0] for one in found}


def test_every_condition_has_a_current_verdict_and_passes():
    failing = {str(one): verdict for one, verdict in VERDICTS.items() if verdict not in SCRIPT["PASSING"]}
    assert failing == {}, "run scripts/check_conditions.py --changed"
    assert [*RESULTS] == [*map(SCRIPT["key"], CONDITIONS)]


def test_every_note_is_in_use():
    used = {SCRIPT["key"](one) for one in CONDITIONS if VERDICTS[one] in ("near miss", "not showable")}
    assert NOTES.keys() == used


@needs_onnxruntime(".".join(map(str, CURRENT)), "an older release cannot run every counterexample")
@pytest.mark.parametrize("verdict", SAMPLE)
def test_a_sample_is_judged_the_same_again(runtime, verdict):
    if verdict == "solver" and not has_solver():
        pytest.skip("needs the extra `prove`")
    # The file seeds the sample, so that it is the same in each run and another after each change.
    rng = Random(SCRIPT["RESULTS"].read_text("utf-8"))
    alike = [one for one in CONDITIONS if VERDICTS[one] == verdict and len(one.deletions) == 1]
    # The solver's time is by the clock, and it stops at a counterexample, so it gets plenty.
    effort, seconds = (0, 120) if verdict == "solver" else (SCRIPT["EFFORT"], 0)
    for condition in rng.sample(alike, SAMPLE[verdict]):
        found, detail = SCRIPT["judge"](runtime, condition, NOTES, effort, seconds)
        assert found == verdict, f"{condition}: {detail}"


def test_conditions_are_conjuncts_wherever_they_stand():
    text = """
pattern small(k) = scalar(k)
    if 0 < k < 9
pattern scaled(x, k) = Mul(x, small(k))
pattern unused(x) = Neg(x)
    if is_float(x)

first: Abs(scaled(x, k)) => x
    # A comment between the clauses.
    if rank(x) == 1 or (is_half(x) and
        # A comment inside a clause.
        k > 1)
    let n = size(x)
    if not (n == 1 or n == 2) and cost(n < 5 and n < 6)
second: scaled(x, k) => x
third: Neg(x) => x
"""
    found = conditions_of(parse_rules(text))
    assert [*map(str, found)] == [
        "small(): 0 < k",
        "small(): k < 9",
        "first: rank(x) == 1 or (is_half(x) and k > 1)",
        "first: is_half(x)",
        "first: k > 1",
        "first: not n == 1",
        "first: not n == 2",
        "first: cost(n < 5 and n < 6)",
    ]
    assert [deletion.weakened.name for deletion in found[0].deletions] == ["first", "second"]
    assert found[3].deletions[0].weakened.text.split("\n")[1:] == [
        "    if rank(x) == 1 or (True and k > 1)",
        "    let n = size(x)",
        "    if (not n == 1 and (not n == 2)) and cost(n < 5 and n < 6)",
    ]


def test_an_idle_condition_and_a_false_mark_are_reported(runtime):
    rule = "r: Sub(Add(x, y), y) => x\n if {} and {}"
    found = verdicts(runtime, rule.format("is_integer(x)", "rank(x) < 3"), effort=1)
    assert found == {"is_integer(x)": "drawn tests", "rank(x) < 3": "survives"}
    found = verdicts(runtime, rule.format("is_integer(x)", "cost(rank(x) < 3)"))
    assert found == {"is_integer(x)": "drawn tests", "rank(x) < 3": "marked"}
    assert verdicts(runtime, rule.format("cost(is_integer(x))", "True"))["is_integer(x)"] == "false mark"


def test_a_wrong_rules_own_fault_earns_no_condition_its_place(runtime):
    assert verdicts(runtime, "r: Abs(x) => x\n if rank(x) < 9") == {"rank(x) < 9": "survives"}


def test_two_marks_cannot_cover_for_each_other(runtime):
    rule = "r: Sub(Add(x, y), y) => x\n if cost(is_integer(x)) and cost(is_integer(y))"
    assert {*verdicts(runtime, rule).values()} == {"false mark"}


def test_a_sub_patterns_condition_is_needed_if_one_rule_needs_it(runtime):
    text = """
pattern whole(x) = x
    if is_integer(x)
idle: Neg(Neg(whole(x))) => x
needy: Sub(Add(whole(x), y), y) => x
"""
    assert verdicts(runtime, text, effort=1) == {"is_integer(x)": "drawn tests"}


@pytest.mark.parametrize(
    ("guard", "note", "effort", "verdict"),
    [
        ("k == 1", {"given": "x: f32[4], k = 2"}, 0, "near miss"),
        ("k == 1", {"given": "x: f32[4], k = 1"}, 0, "survives"),
        ("k == 3", {"given": "x: f32[4], k = 3"}, 0, "survives"),
        ("k == 1", {"not_showable": "A reason."}, 4, "needless excuse"),
    ],
)
def test_a_note_must_be_true(runtime, guard, note, effort, verdict):
    rule = f"r: Mul(x, scalar(k)) => x\n if {guard}"
    assert verdicts(runtime, rule, {("r", guard): note}, effort) == {guard: verdict}


@pytest.mark.parametrize("form", ["{}", "not {}", "{} or True", "{} and False", "not ({} and True)"])
@pytest.mark.parametrize("condition", ["True", "False", "rank(x) == 1", "[1][2] == 1"])
def test_a_mark_does_not_change_when_a_guard_holds(form, condition):
    def outcome(text):
        try:
            return holds(Scope({"x": "x"}).read(parse_expression(form.format(text), 1)), {}, None)
        except UnknownError as error:
            return type(error)

    assert outcome(f"cost({condition})") == outcome(f"({condition})")
