import node_cases
import pytest


@pytest.mark.xdist_group("node cases")
def test_what_onnxruntime_gets_right_stays_right():
    results = [found for case in node_cases.cases() for found in node_cases.faults(case)]
    assert len(results) > 1000
    assert [found for found in results if found] == []
