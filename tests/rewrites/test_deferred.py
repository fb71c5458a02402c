"""Built-in rules are read when a node may match them, and are then the same as if read at once."""

import pickle
from dataclasses import replace

import pytest

from graphopt.rewrites.engine import RuleIndex
from graphopt.rewrites.fingerprints import fingerprint
from graphopt.rewrites.folder import FOLDER
from graphopt.rewrites.language import parse
from graphopt.rewrites.language.syntax import starts
from graphopt.rewrites.phases import TOPICS


@pytest.mark.parametrize("topic", TOPICS)
def test_a_deferred_rule_is_the_rule(topic):
    path = FOLDER / f"{topic}.rules"
    for late, rule in zip(parse.read_rules(path, defer=True), parse.read_rules(path), strict=True):
        assert (late.name, late.topic, late.tags) == (rule.name, rule.topic, rule.tags)
        assert late.location == rule.location and not rule.fault
        assert late.starts == starts(rule.pattern), rule.name
        assert fingerprint(late) == fingerprint(rule)


def test_an_index_reads_no_rule(monkeypatch):
    monkeypatch.setattr(parse, "_rule", lambda entry, *_: pytest.fail(f"{entry.header['name']} was read"))
    RuleIndex(parse.read_rules(FOLDER / "nan.rules", defer=True))


def test_a_copy_is_indexed_by_its_own_pattern():
    first, *_, last = parse.read_rules(FOLDER / "layout.rules", defer=True)
    for copy in (replace(first, pattern=last.pattern), pickle.loads(pickle.dumps(last))):
        assert not hasattr(copy, "starts") and starts(copy.pattern) == last.starts
