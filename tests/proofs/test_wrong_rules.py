"""The drawn tests alone refute wrong rules, and their counterexamples can be replayed."""

import pickle
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from models import parse
from needs import has_onnxruntime

from graphopt.formats.onnx.read import from_proto
from graphopt.proofs import Counterexample, find_fault
from graphopt.proofs.confirming import fires
from graphopt.rewrites import catalog
from graphopt.rewrites.language.parse import parse_rules

RULES = {rule.name: rule for rule in parse_rules(Path(__file__).with_name("wrong.rules").read_text("utf-8"))}
NEED_A_SOLVER = {"needle-in-integers", "needle-in-two-inputs"}

# These tests run in this process, and older releases crash on empty tensors and lack kernels.
pytestmark = pytest.mark.skipif(not has_onnxruntime("1.32"), reason="needs onnxruntime 1.32")


@pytest.mark.parametrize("name", sorted(RULES.keys() - NEED_A_SOLVER))
def test_wrong_rule_is_refuted(name):
    found = find_fault(RULES[name], effort=4)
    assert isinstance(found, Counterexample), found
    assert found.text.startswith("counterexample: ")


@pytest.mark.parametrize("name", ["saturate-tanh", "narrow-in-steps", "gather-all"])
def test_counterexample_can_be_replayed(name):
    found = pickle.loads(pickle.dumps(find_fault(RULES[name])))
    left, right = (
        onnxruntime.InferenceSession(model).run(None, found.feed)[0] for model in (found.left, found.right)
    )
    assert not np.array_equal(left, right, equal_nan=True)


def test_a_seed_gives_the_same_counterexample():
    assert find_fault(RULES["cumsum-of-neg"], 3).text == find_fault(RULES["cumsum-of-neg"], 3).text


def test_the_search_goes_beyond_a_stricter_rule():
    text = "r [rounding]: Relu(LeakyRelu(x, alpha=a)) => Relu(x)"
    (loose,), (strict,) = parse_rules(text), parse_rules(f"{text}\n  if a >= 0.01")
    assert "alpha=" in find_fault(loose, beyond=strict).text


def test_attention_keeps_a_float64_factor_out_of_its_float32_attribute():
    (rule,) = (rule for rule in catalog.topic_rules("attention") if rule.name == "attention-scale")
    for name, expected in (("float", True), ("double", False)):
        text = f"""({name}[1,2,3,4] q) => ({name}[1,2,3,4] y) <{name} c = {{3}}> {{
            k = Div(q, c)  y = Attention<scale=1.5>(q, k, q) }}"""
        assert fires(rule, from_proto(parse(text, opset=23))) is expected


@pytest.mark.parametrize(("low", "expected"), [(0.0, True), (0.5, True), (-1.0, True), (-0.0, False)])
def test_relu_and_clip_keep_a_bound_of_negative_zero(low, expected):
    (rule,) = (rule for rule in catalog.topic_rules("clamps") if rule.name == "relu-and-clip")
    model = parse(
        "(float[4] x) => (float[4] y) { c = Clip(x, low)  y = Relu(c) }", low=np.array(low, np.float32)
    )
    assert fires(rule, from_proto(model)) is expected


def test_where_of_a_fill_may_change_the_sign_of_a_zero():
    (rule,) = (rule for rule in catalog.topic_rules("logic") if rule.name == "where-else-fill")
    assert "rounding" in rule.tags
