"""Attention as models export it: with a cache, grouped heads, rotations, masks and guards."""

import numpy as np
import onnx
import pytest
import torch
from models import f32, i64, ops, parse, rand, run, write
from needs import needs_onnxruntime
from transformers_in_small import (
    FAMILIES,
    chat_inputs,
    chat_model,
    encoder_inputs,
    encoder_model,
    exported,
)

import graphopt

pytestmark = needs_onnxruntime("1.28", "Attention gives zeros on a row that is all masked")


def fused(model, **options):
    result = graphopt.optimize(model, verify=False, **options or {"opset": 23})
    onnx.checker.check_model(result, full_check=True)
    return result


def assert_alike(model, result, feed, tolerance=1e-4):
    for want, got in zip(run(model, **feed), run(result, **feed), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "dynamo"), [*((name, False) for name in FAMILIES), ("qwen2", True), ("glm", True)]
)
def test_a_decoder_layer_is_one_attention_with_its_cache(name, dynamo):
    family, model = FAMILIES[name], chat_model(name, dynamo)
    result = fused(model)
    (attention,) = (node for node in result.graph.node if node.op_type == "Attention")
    assert attention.input[4:] == ["past_keys", "past_values"]
    assert attention.output[1:] == [port.name for port in result.graph.output[1:]]
    assert {a.name: a.i for a in attention.attribute}["kv_num_heads"] == family.groups
    assert ops(result).count("RotaryEmbedding") == 2 * bool(family.turned)
    assert not {"Softmax", "IsNaN", "Neg"} & {*ops(result)}
    is_half = family.dtype is torch.float16
    # A first step, padded so that two rows see nothing; several tokens onto a cache; and one token.
    for sizes in ({"past": 0, "padding": 0 if is_half else 2}, {"padding": 1}, {"length": 1}):
        assert_alike(model, result, chat_inputs(family, **sizes), 0.05 if is_half else 1e-4)


@pytest.mark.parametrize("name", ["llama", "llama-half"])
def test_a_decoder_is_verified(tmp_path, name):
    report = graphopt.rewrite(write(tmp_path, chat_model(name)), opset=23)
    assert report.status == "verified", report.reason
    assert any("attention-guard" in note for note in report.notes) == (name == "llama")


@pytest.mark.parametrize("attribute", ["scale", "interleaved"])
def test_a_fused_decoder_with_a_wrong_attribute_is_a_mismatch(tmp_path, attribute):
    result = fused(model := chat_model("llama"))
    node = next(
        n
        for n in result.graph.node
        if n.op_type == ("Attention" if attribute == "scale" else "RotaryEmbedding")
    )
    kept = [a for a in node.attribute if a.name != attribute]
    del node.attribute[:]
    node.attribute.extend([*kept, onnx.helper.make_attribute(attribute, 0.29 if attribute == "scale" else 1)])
    assert graphopt.verify(write(tmp_path, model), write(tmp_path, result, "b.onnx")).status == "mismatch"


def test_the_guard_can_be_kept_for_a_nan_in_the_cache():
    model, feed = chat_model("llama"), chat_inputs(FAMILIES["llama"], padding=3)
    feed["past_keys"][1, 0, 0, 0] = feed["past_values"][0, 1, 1, 1] = np.nan
    result = fused(model, opset=23, ignore=["attention-guard"])
    assert "Softmax" not in ops(result) and not result.metadata_props
    assert_alike(model, result, feed)
    assert "assumes_finite" in fused(model).metadata_props[0].value


@pytest.mark.parametrize("place", ["q", "k", "v"])
def test_a_guard_on_free_operands_hides_the_same_nan(place):
    class Bare(torch.nn.Module):
        def forward(self, q, k, v, keep):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)

    feed = {name: rand(2, 2, 3, 4, seed=k) for k, name in enumerate("qkv")}
    feed["keep"] = np.tril(np.ones((2, 1, 3, 3), bool), -1)
    result = fused(model := exported(Bare(), feed, [{0: "batch"}] * 4))
    feed[place][0, 1, 1, 2] = np.nan
    assert "Attention" in ops(result) and not result.metadata_props
    assert_alike(model, result, feed)


def test_the_guard_of_self_attention_goes_with_nothing_changed():
    result, feed = fused(model := encoder_model("sdpa")), encoder_inputs(3)
    feed["x"][1, 1, 1], feed["x"][0, 0, 0] = np.inf, np.nan
    assert not {"IsNaN", "Softmax", "Transpose"} & {*ops(result)} and not result.metadata_props
    assert_alike(model, result, feed)


@pytest.mark.parametrize("masking", ["sdpa", "added", "filled", "scaled", "folded"])
def test_cross_attention_keeps_a_fully_masked_row(masking):
    result = fused(model := encoder_model(masking, crosses=True))
    assert not {"Softmax", "Transpose"} & {*ops(result)}
    assert_alike(model, result, encoder_inputs(keys=5))


def test_folded_heads_fuse_in_self_attention():
    result = fused(model := encoder_model("folded"))
    assert not {"Softmax", "Transpose"} & {*ops(result)}
    assert_alike(model, result, encoder_inputs())


def test_the_target_raises_the_opset_and_keeps_an_empty_batch():
    result = fused(model := encoder_model("added"), target="onnxruntime")
    assert ops(result).count("MultiHeadAttention") == 1 and ops(result).count("Sum") == 1
    for batch in (2, 0):
        assert_alike(model, result, encoder_inputs(batch))


def test_the_target_keeps_attention_where_a_row_must_give_zeros():
    result = fused(model := encoder_model("sdpa"), target="onnxruntime")
    assert "Attention" in ops(result)
    assert_alike(model, result, encoder_inputs())


@pytest.mark.parametrize(
    "options", [{"target": "onnxruntime", "opset": 17}, {"target": "onnxruntime:1.24"}, {"seed": 0}]
)
def test_the_opset_is_raised_for_no_one_else(options):
    result = fused(encoder_model("added"), **options)
    assert [(entry.domain, entry.version) for entry in result.opset_import] == [("", 17)]
    assert ("Sum" in ops(result)) == ("target" in options)


CACHED = """(float[1,2,3,4] q, float[1,2,{new},4] k, float[1,2,p,4] pk, float[1,2,p,4] pv)
    => (float[1,2,3,4] y, float[1,2,t,4] keys) {{
    keys = Concat<axis=2>(pk, k)  values = Concat<axis=2>(pv, k)  {more}  y = Attention{attrs}(q, keys, values{mask}) }}"""


@pytest.mark.parametrize(
    ("parts", "is_drawn_in"),
    [
        ({}, True),
        ({"attrs": "<is_causal=1>"}, False),  # the cache would shift the diagonal
        ({"new": "n"}, False),  # onnxruntime refuses to append nothing
        ({"more": "m = Einsum<equation='bhik,bhjk->bhij'>(q, keys)".replace("'", '"'), "mask": ", m"}, False),
    ],
)
def test_a_cache_is_drawn_in_only_where_that_is_the_same(parts, is_drawn_in):
    model = parse(CACHED.format(**{"new": 3, "more": "", "attrs": "", "mask": ""} | parts), 23, 10)
    result = fused(model)
    assert ("Concat" not in ops(result)) == is_drawn_in
    assert_alike(
        model, result, {name: rand(1, 2, 3, 4, seed=k) for k, name in enumerate(("q", "k", "pk", "pv"))}
    )


def test_heads_stay_apart_where_onnx_would_infer_a_width_of_zero():
    text = """(float[n,8] x, float[b,s,2] like, float[8,2] w) => (float[b,s,2] y) {
        sizes = Shape<end=2>(like)  target = Concat<axis=0>(sizes, eight)  v = Reshape<allowzero=1>(x, target)
        split = Reshape(v, heads)  h = Transpose<perm=[0,2,1,3]>(split)  a = Attention(h, h, h)
        t = Transpose<perm=[0,2,1,3]>(a)  joined = Reshape(t, flat)  y = MatMul(joined, w) }"""
    model = parse(text, 23, 10, eight=i64([8]), heads=i64([0, 0, 2, 4]), flat=i64([0, 0, 8]))
    assert_alike(model, fused(model), {"x": rand(6, 8), "like": rand(2, 3, 2), "w": f32(rand(8, 2))})


def test_a_filled_mask_stays_over_scores_that_the_model_can_make_nan():
    text = """(float[1,2,3,4] x, bool[1,1,3,3] keep) => (float[1,2,3,4] y) {
        p = MatMul(x, w)  norm = ReduceL2(p, last)  k = Div(p, norm)  keys = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(p, keys)  m = Where(keep, s, low)  weights = Softmax(m)  y = MatMul(weights, x) }"""
    model = parse(text, 23, 10, w=rand(4, 4), last=i64([-1]), low=f32(-np.inf))
    feed = {"x": rand(1, 2, 3, 4), "keep": np.broadcast_to(np.arange(3) < 2, (1, 1, 3, 3)).copy()}
    feed["x"][:, :, 2] = 0
    assert np.isfinite(run(fused(model), **feed)[0]).all()


def test_the_target_leaves_half_precision_unfused():
    assert "Softmax" in ops(fused(chat_model("llama-half"), target="onnxruntime"))


def test_pytorchs_own_layer_keeps_a_fully_masked_row():
    class Layer(torch.nn.MultiheadAttention):
        def forward(self, x, padding):
            return super().forward(x, x, x, key_padding_mask=padding)[0]

    feed = {"x": rand(3, 5, 8), "padding": np.arange(5) >= np.array([[5], [2], [0]])}
    result = fused(model := exported(Layer(8, 2, batch_first=True).eval(), feed, [{0: "batch"}] * 2))
    assert "Softmax" not in ops(result) and np.isnan(run(model, **feed)[0][2]).all()
    assert_alike(model, result, feed)


PAIRS = """(float[1,2,3,4] x, float[3,2] f, float[3,2] g) => (float[1,2,3,4] y) {{
    {table}  even = Slice(x, zero, four, last, two)  odd = Slice(x, one, four, last, two)  minus = Neg(odd)
    a = Unsqueeze(minus, last)  b = Unsqueeze(even, last)  both = Concat<axis=-1>(a, b)  partners = Reshape(both, whole)
    cos = Cos(t)  sin = Sin(t)  p = Mul(x, cos)  q = Mul(partners, sin)  y = Add(p, q) }}"""
# As PyTorch exports repeat_interleave.
INTERLEAVED = """r = Transpose(f)  u = Unsqueeze(r, one)  w = Concat<axis=1>(u, u)
    picks = Constant<value = int64[4,2] {{{picks}}}>()  c = GatherND(w, picks)  t = Transpose(c)"""


@pytest.mark.parametrize(
    ("table", "is_paired"),
    [
        ("u = Unsqueeze(f, last)  w = Concat<axis=2>(u, u)  t = Reshape(w, rows)", True),
        (
            "u = Unsqueeze(f, last)  v = Unsqueeze(g, last)  w = Concat<axis=2>(u, v)  t = Reshape(w, rows)",
            False,
        ),
        ("u = Unsqueeze(f, one)  w = Concat<axis=1>(u, u)  t = Reshape(w, rows)", False),
        ("u = Unsqueeze(f, zero)  w = Concat<axis=0>(u, u)  t = Reshape(w, rows)", False),
        ("t = Concat<axis=1>(f, f)", False),
        (INTERLEAVED.format(picks="0,0, 0,1, 1,0, 1,1"), True),
        (INTERLEAVED.format(picks="0,0, 1,0, 0,1, 1,1"), False),
        (INTERLEAVED.format(picks="0,0, 1,1, 0,1, 1,0"), False),
        ("u = ReduceSum(f, last)  t = Mul(u, paired)", True),
        ("u = Concat<axis=1>(f, g)  t = Mul(u, paired)", False),
        ("u = ReduceSum(f, last)  t = Mul(u, halved)", False),
    ],
)
def test_neighbours_turn_together_only_by_one_angle(table, is_paired):
    numbers = {
        "zero": [0],
        "one": [1],
        "two": [2],
        "four": [4],
        "last": [-1],
        "rows": [3, 4],
        "whole": [1, 2, 3, 4],
    }
    constants = {name: i64(value) for name, value in numbers.items()}
    model = parse(
        PAIRS.format(table=table), 23, 10, paired=f32([1, 1, 2, 2]), halved=f32([1, 2, 1, 2]), **constants
    )
    result = fused(model)
    assert ("RotaryEmbedding" in ops(result)) == is_paired
    assert_alike(model, result, {"x": rand(1, 2, 3, 4), "f": rand(3, 2, seed=1), "g": rand(3, 2, seed=2)})


def test_halves_of_a_dynamic_width_are_doubled(tmp_path):
    rules = tmp_path / "mine.rules"
    rules.write_text("halves: Relu(x) => Abs(x)\n    if doubled(x)\n")
    for second, fires in (("f", True), ("g", False)):
        text = f"(float[n] f, float[n] g) => (float[m] y) {{ t = Concat<axis=0>(f, {second})  e = Exp(t)  y = Relu(e) }}"
        result = graphopt.optimize(parse(text), rules=[rules], select=["mine"], verify=False)
        assert ("Abs" in ops(result)) == fires


LATE = """(float[1,2,3,4] q, float[1,2,4,3] keys, float[1,1,3,3] mask) => (float[1,2,3,4] y) {
    s = MatMul(q, keys)  m = Add(s, mask)  d = Div(m, over)  p = Softmax(d)  y = MatMul(p, q) }"""


@pytest.mark.parametrize("over", [8, 32**0.5])
def test_a_late_scale_keeps_a_row_under_a_finite_mask(over):
    result = fused(model := parse(LATE, 23, 10, over=f32(over)))
    feed = {
        "q": 4 * rand(1, 2, 3, 4),
        "keys": 4 * rand(1, 2, 4, 3, seed=1),
        "mask": f32(np.full((1, 1, 3, 3), -1e9)),
    }
    assert ("Attention" in ops(result)) == (over == 8)
    assert_alike(model, result, feed)


@pytest.mark.parametrize("masking", ["filled", "scaled"])
def test_an_attention_that_needs_preparing_is_hinted_at(tmp_path, masking):
    report = graphopt.rewrite(write(tmp_path, encoder_model(masking)), verify=False)
    assert any(note.startswith("--opset 23 would fuse more") for note in report.notes)


def test_a_mask_that_may_widen_the_batch_stays_outside():
    text = """(float[1,3,4] q, float[1,4,3] keys, float[n,3,3] mask) => (float[n,3,4] y) {
        s = MatMul(q, keys)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, q) }"""
    model = parse(text, 23, 10)
    assert_alike(model, fused(model), {"q": rand(1, 3, 4), "keys": rand(1, 4, 3), "mask": rand(2, 3, 3)})
