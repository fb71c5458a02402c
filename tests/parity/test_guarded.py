"""A guard turns Inf into the largest number. The overflow that follows is no fault, and hides none."""

import numpy as np
import pytest
from models import f32, parse, rand, write

import graphopt
from graphopt.rewrites import repair
from graphopt.rewrites.language.parse import parse_rules


@pytest.fixture
def path(tmp_path):
    text = """(float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) { r = Relu(x)  c = Conv(r, w)
        n = BatchNormalization(c, scale, bias, bias, one)  y = Relu(n) }"""
    weights = {"w": 4 * rand(4, 4, 1, 1), "scale": f32([0.01] * 4), "bias": rand(4), "one": np.ones(4, "f")}
    return write(tmp_path, parse(text, **weights))


def test_folding_between_two_guards_is_no_mismatch(path):
    report = graphopt.rewrite(path, sanitize_relu=True)
    assert report.status == "verified"
    assert "conv-batchnorm" in report.rules
    assert any("overflow later" in note for note in report.notes)


@pytest.mark.parametrize("guard", ["ThresholdedRelu(x, alpha=0)", "Clip(x, 0, largest(x))"])
def test_half_a_guard_still_is(path, monkeypatch, guard):
    monkeypatch.setattr(repair, "topic_rules", lambda topic: parse_rules(f"half: Relu(x) => {guard}"))
    assert graphopt.rewrite(path, sanitize_relu=True).status == "mismatch"
