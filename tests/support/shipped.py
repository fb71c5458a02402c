"""Put other standings in the place of the shipped ones."""

import json

import pytest

from graphopt.rewrites import catalog, standings
from graphopt.rewrites.fingerprints import fingerprint
from graphopt.rewrites.language.syntax import Rule

RULES = {rule.name: rule for rule in catalog.everything() if isinstance(rule, Rule)}


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Takes a level for each rule's name. The other rules get no line."""

    def write(levels):
        lines = (
            standings.Line(name, level, "as shipped", fingerprint(RULES[name]), "")
            for name, level in levels.items()
        )
        standings.FILE.write_text("".join(json.dumps(vars(line)) + "\n" for line in lines))
        standings._shipped.cache_clear()

    monkeypatch.setattr(standings, "FILE", tmp_path / "standings.jsonl")
    write({})
    yield write
    standings._shipped.cache_clear()
