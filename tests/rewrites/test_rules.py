from graphopt.proofs.workers import check_rules
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule

RULES = [rule for rule in catalog.everything() if isinstance(rule, Rule)]


def test_every_rule_passes_its_own_test():
    tested = []
    assert check_rules(RULES, 0, tested.append) == {}
    assert len(tested) == len(RULES)


def test_no_two_rule_files_share_a_name():
    names = [rule.name for topic in {rule.topic for rule in RULES} for rule in catalog.topic_rules(topic)]
    assert sorted(names) == sorted(rule.name for rule in RULES)
