"""The shipped standings belong to today's rules, and the prover can earn them again."""

import contextlib
import runpy
import subprocess
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from graphopt.proofs.workers import THOROUGH_SECONDS, examine_rules, has_solver
from graphopt.rewrites import standings
from graphopt.rewrites.standings import LEVELS, parse_lines

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(ROOT / "scripts" / "prove_rules.py")
RULES = {rule.name: rule for rule in SCRIPT["built_in_rules"]()}
LINES = SCRIPT["read_lines"]()
SAMPLE, MOST_CHANGED = 8, 8


def test_every_rule_has_a_current_line():
    stale = [name for name, rule in RULES.items() if not SCRIPT["is_current"](rule, LINES)]
    assert stale == [], "run scripts/prove_rules.py --changed"
    assert [line.name for line in parse_lines(standings.FILE.read_text("utf-8"))] == [*RULES]


def test_most_rules_are_proved_and_none_is_refuted():
    counts = Counter(standings.standing_of(rule).level for rule in RULES.values())
    assert counts.keys() <= {"proved", "bounded", "tested"}
    assert 2 * counts["proved"] >= len(RULES)
    assert 5 * (counts["proved"] + counts["bounded"]) >= 4 * len(RULES)


def earlier_lines():
    """Those of the previous commit, or today's where git has no such history."""
    command = ["git", "show", "HEAD~1:./rewrites/rules/standings.jsonl"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return parse_lines(subprocess.check_output(command, cwd=ROOT, stderr=subprocess.PIPE).decode())
    return [*LINES.values()]


def claims_to_check():
    """The file seeds the sample, so that it is the same in each run and another after each change."""
    rng, earlier = Random(standings.FILE.read_text("utf-8")), {*earlier_lines()}
    claims = [name for name, line in LINES.items() if line.level in LEVELS[:2] and name in RULES]
    changed = [name for name in claims if LINES[name] not in earlier]
    sample = rng.sample(claims, min(SAMPLE, len(claims)))
    return sorted({*sample, *rng.sample(changed, min(MOST_CHANGED, len(changed)))})


def fall_short(names, seconds):
    outcomes = [*examine_rules([RULES[name] for name in names], seconds=seconds, workers=1)]
    assert {outcome.rule.name: outcome.failure for outcome in outcomes if outcome.failure} == {}
    return {
        o.rule.name: o.standing
        for o in outcomes
        if not o.untested and LEVELS.index(o.standing.level) > LEVELS.index(LINES[o.rule.name].level)
    }


@pytest.mark.skipif(not has_solver(), reason="needs the extra `prove`")
def test_changed_rules_and_a_sample_prove_again():
    assert (names := claims_to_check())
    # The solver's time is by the clock, so a busy machine gets a second and longer try.
    assert fall_short(fall_short(names, THOROUGH_SECONDS), 5 * THOROUGH_SECONDS) == {}
