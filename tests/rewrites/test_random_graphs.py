import pytest
import random_graphs

from graphopt.rewrites import catalog


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_random_graphs_keep_their_results(first):
    assert {seed: found for seed in range(first, first + 100) if (found := random_graphs.fault(seed))} == {}


def test_the_judge_sees_a_wrong_rule(tmp_path, monkeypatch):
    (path := tmp_path / "wrong.rules").write_text(
        "wrong: Sub(x, y) => Sub(y, x)\n    if is_const(y) and not is_const(x)"
    )
    monkeypatch.setattr(random_graphs, "selection", lambda: catalog.select(rule_files=[path]))
    assert any(random_graphs.fault(seed) for seed in range(100))
