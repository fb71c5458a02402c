"""A standing is tied to what a rule says, and to nothing else."""

from dataclasses import replace

import pytest
from shipped import RULES, ship  # noqa: F401

from graphopt.graph.records import NAMED
from graphopt.rewrites.fingerprints import fingerprint
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.standings import Standing, standing_of

TEXT = """\
pattern square(x) = Pow(x, 2) | Mul(x, x)
    if rank(x) < 5
r [rounding]: Op(square(x), Softmax(y, axis=1), near(0.5)) => Op(Cast(x, to=f32), k, 0.0)
    for Op in Max, Min
    let k = Neg(y)
    if is_float(x)
"""


def of(text, **keywords):
    return fingerprint(parse_rules(text, **keywords)[0])


def test_it_is_the_same_in_every_process_and_release():
    assert of(TEXT) == "7d0e3f17dc7b3efd7f9ccc2b"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("r [", "# A comment.\nother ["),
        (" => ", "\n      =>  "),
        ("Max, Min", "Min, Max"),
        ("square", "sq"),
        ("is_float(x)", "(is_float( x ))  # why\n    given x: f32[2]"),
    ],
)
def test_what_does_not_count(old, new):
    assert old in TEXT and of(TEXT.replace(old, new)) == of(TEXT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rounding", "unsafe"),
        ("Pow(x, 2)", "Pow(x, 3)"),
        ("< 5", "<= 5"),
        ("axis=1", "axis=1, **_"),
        ("near(0.5)", "0.5"),
        ("f32", "f16"),
        ("f32", "1"),
        ("0.0)", "-0.0)"),
        ("0.0)", "0)"),
        ("Max, Min", "Max, Min, Sum"),
        ("Neg(y)", "Neg(x)"),
        ("is_float", "is_integer"),
        ("    if is_float(x)\n", ""),
    ],
)
def test_what_counts(old, new):
    assert old in TEXT and of(TEXT.replace(old, new)) != of(TEXT)


def test_a_group_counts_as_its_operators(monkeypatch):
    before = of(text := "r: Op(Identity(x)) => Op(x)\n  for Op in Unary")
    monkeypatch.setitem(NAMED, "Unary", NAMED["Unary"] - {"Abs"})
    assert of(text) != before


def test_a_topic_counts_only_where_it_gives_a_meaning():
    guard = next(rule for rule in RULES.values() if rule.topic == "sanitize-relu")
    assert fingerprint(guard) != fingerprint(replace(guard, topic="algebra"))
    assert fingerprint(guard) != fingerprint(replace(guard, location="sanitize-relu.rules:1"))
    assert fingerprint(RULES["neg-neg"]) == fingerprint(replace(RULES["neg-neg"], topic="layout"))


def test_shared_terms_take_no_exponential_time():
    guard = "rank(x)"
    for _ in range(40):
        guard = f"(0 < {guard} < 9)"
    assert of(f"r: Relu(x) => x\n  if {guard}")


def test_a_standing_does_not_go_with_the_name(ship):  # noqa: F811
    ship({"neg-neg": "proved"})
    assert standing_of(RULES["neg-neg"]) == Standing("proved", "as shipped")
    (own,) = parse_rules("neg-neg: Neg(Neg(x)) => Abs(x)")
    assert standing_of(own) == Standing(
        "tested", "it has not been proved; run `graphopt verify --rules FILE`"
    )
    edited = standing_of(replace(RULES["neg-neg"], replacement=own.replacement))
    assert (edited.level, "prove_rules.py" in edited.detail) == ("tested", True)
