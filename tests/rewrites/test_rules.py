import pytest

from graphopt.parity.selftest import check_rule
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule

RULES = [rule for rule in catalog.everything() if isinstance(rule, Rule)]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_rule_passes_its_own_test(rule):
    assert check_rule(rule) is None


def test_no_two_rule_files_share_a_name():
    names = [rule.name for topic in {rule.topic for rule in RULES} for rule in catalog.topic_rules(topic)]
    assert sorted(names) == sorted(rule.name for rule in RULES)
