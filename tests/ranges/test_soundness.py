"""No value that onnxruntime computes lies outside its range."""

from dataclasses import replace

import node_cases
import numpy as np
import pytest
import random_ranges
from models import parse
from needs import has_onnxruntime

from graphopt.formats.onnx.read import from_proto
from graphopt.graph.inference import infer
from graphopt.graph.ranges.interval import between
from graphopt.graph.records import RECORDS

# Older releases compute a variance in one pass, which the ranges do not allow for.
pytestmark = pytest.mark.skipif(not has_onnxruntime("1.32"), reason="needs onnxruntime 1.32")


def test_random_graphs_keep_to_their_ranges():
    found = [*random_ranges.faults(range(120))]
    assert {*found} <= {None, random_ranges.NOT_RUN}
    assert found.count(None) > 80


@pytest.mark.xdist_group("node cases")
def test_node_cases_keep_to_their_ranges():
    sample = [case for case in node_cases.cases() if "_expanded" not in case.name][::6]
    found = [*random_ranges.node_case_faults(sample)]
    assert [pair for pair in found if pair[1] not in (None, random_ranges.NOT_RUN)] == []
    assert sum(fault is None for _, fault in found) > 200


def test_a_range_that_is_too_narrow_is_noticed(monkeypatch):
    infer(model := from_proto(parse("(float[4096] x) => (float[4096] y) { y = Tanh(x) }")))
    arguments = model, {"x": (-10, 10)}, [{"x": np.linspace(-10, 10, 4096, dtype=np.float32)}]
    assert random_ranges.first_escape(*arguments) is None
    monkeypatch.setitem(RECORDS, "Tanh", replace(RECORDS["Tanh"], range=lambda step: between(-0.999, 0.999)))
    assert "too low" in random_ranges.first_escape(*arguments)
