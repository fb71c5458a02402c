"""Apply a user's rules to a small model."""

import pytest
from models import parse

import graphopt


@pytest.fixture
def apply(tmp_path):
    def call(rules, model, **options):
        (path := tmp_path / "mine.rules").write_text(rules)
        return graphopt.optimize(model, **{"verify": False, "rules": path, "select": "mine"} | options)

    return call


def chain(nodes, x="float[2,3]", y="float[2,3]", **keywords):
    return parse(f"({x} x) => ({y} y) {{ {nodes}  y = Sin(t) }}", **keywords)
