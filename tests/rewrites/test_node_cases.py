import node_cases
import pytest


@pytest.mark.xdist_group("node cases")
def test_what_onnxruntime_gets_right_stays_right():
    # The expanded cases are large, and take most of the time, so an eighth of them stand for the rest.
    sample = [case for k, case in enumerate(node_cases.cases()) if "_expanded" not in case.name or k % 8 == 0]
    results = [found for case in sample for found in node_cases.faults(case)]
    assert len(results) > 1000
    assert [found for found in results if found] == []


@pytest.mark.xdist_group("node cases")
@pytest.mark.parametrize("opset", [7, 10, 13, 17, 23])
def test_a_sample_moves_rightly_or_is_refused_with_a_reason(opset):
    sample = [case for case in node_cases.cases() if "_expanded" not in case.name][opset::30]
    outcomes = [outcome for case in sample for _, outcome in node_cases.moves(case, opset)]
    assert set(outcomes) <= {node_cases.RIGHT, node_cases.VALID, node_cases.REFUSED}
    assert outcomes.count(node_cases.RIGHT) > len(outcomes) / 5
    assert node_cases.REFUSED in outcomes or opset == 23
