from needs import has_onnxruntime

from graphopt.proofs.workers import examine_rules
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule

RULES = [rule for rule in catalog.everything() if isinstance(rule, Rule)]


def test_every_rule_passes_its_own_test():
    tested = [*examine_rules(RULES)]
    untested = {outcome.rule.name: outcome.untested for outcome in tested if outcome.untested}
    assert {outcome.rule.name: outcome.failure for outcome in tested if outcome.failure} == {}
    assert len(untested) <= (0 if has_onnxruntime("1.32") else 6), untested
    assert len(tested) == len(RULES)


def test_no_two_rule_files_share_a_name():
    names = [rule.name for topic in {rule.topic for rule in RULES} for rule in catalog.topic_rules(topic)]
    assert sorted(names) == sorted(rule.name for rule in RULES)
