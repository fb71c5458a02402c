"""The script that writes the standings, with a stand-in for the prover."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
from fake_prover import fake_prover  # noqa: F401
from shipped import RULES, ship  # noqa: F401

from graphopt.rewrites.language.parse import parse_rules

pytestmark = pytest.mark.usefixtures("ship")


@pytest.fixture
def script(fake_prover):  # noqa: F811
    return runpy.run_path(Path(__file__).parents[2] / "scripts" / "prove_rules.py")["main"].__globals__


def test_it_proves_the_rules_that_are_named_or_stale(script, capsys):
    rules = [RULES[name] for name in ("mul-one", "neg-neg", "relu-relu")]
    script["built_in_rules"] = lambda: rules

    def details(*arguments):
        assert script["main"]([*arguments, "--workers", "1"]) == 0
        return {name: line.detail for name, line in script["read_lines"]().items()}

    assert details("algebra") == dict.fromkeys(["mul-one", "neg-neg"], "algebra in 30 s")
    assert "3 rules: 2 proved, 1 stale" in capsys.readouterr().out
    rules[:2] = [replace(rules[1], tags=frozenset({"rounding"}))]
    assert details("--changed", "--seconds", "2") == {
        "neg-neg": "algebra in 2 s",
        "relu-relu": "clamps in 2 s",
    }
    assert details("--changed")["neg-neg"] == "algebra in 2 s"
    with pytest.raises(SystemExit):
        script["main"](["no-such-rule"])


def test_a_refuted_rule_fails_the_run(script, capsys):
    script["built_in_rules"] = lambda: parse_rules("wrong: Neg(Neg(x)) => x\ncrash: Neg(Neg(x)) => x")
    assert script["main"](["--workers", "1"]) == 1
    assert "wrong: counterexample: x = -1" in capsys.readouterr().out
    assert [line.level for line in script["read_lines"]().values()] == ["refuted", "tested"]


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [
        ("and not all(_overrides", "or not all(_overrides", True),
        ('node.op.endswith("Pool")', 'node.op.endswith("Pol")', True),
        ("Whether a NaN can reach", "If a NaN can reach", False),
        ("Special.POSINF in", "Special.POSINF not in", False),
    ],
)
def test_editing_a_helper_makes_its_rules_stale(script, old, new, is_stale):
    (rule,) = parse_rules("pattern p(x) = y := ReduceMax(x)\n  if drops_nan(y)\nr: p(x) => x")
    before, source = script["helpers_digest"](rule), script["module_source"]
    assert old in source("graphopt.rewrites.helpers.nan")
    script["module_source"] = lambda module: source(module).replace(old, new)
    script["definitions"].cache_clear()
    assert (script["helpers_digest"](rule) != before) == is_stale
