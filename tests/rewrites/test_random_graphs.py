from random_graphs import EXCUSED, faults


def test_random_graphs_keep_their_results():
    results = [*faults(range(300))]
    assert {seed: found for seed, found in enumerate(results) if found not in (None, EXCUSED)} == {}
    assert results.count(EXCUSED) < 4


def test_the_judge_sees_a_wrong_rule(tmp_path):
    (path := tmp_path / "wrong.rules").write_text("wrong [rounding]: Exp(x) => Softplus(x)")
    assert any(found not in (None, EXCUSED) for found in faults(range(300), path))
