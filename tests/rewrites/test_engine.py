"""What the engine does for every rule, shown with rules of a user's own."""

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run
from user_rules import apply, chain  # noqa: F401

import graphopt

# ruff: noqa: F811


def test_operands_commute(apply):
    assert ops(apply("r: Mul(x, 1) => x", chain("t = Mul(one, x)", one=f32(1)))) == ["Sin"]
    assert ops(apply("r: Div(x, 1) => x", chain("t = Div(one, x)", one=f32(1)))) == ["Div", "Sin"]


@pytest.mark.parametrize(
    ("value", "fires"), [(0.1, True), (np.nextafter(f32(0.1), 1), False), ([0.1, 0.2, 0.1], False)]
)
def test_constants_match_exactly(apply, value, fires):
    assert ("Add" not in ops(apply("r: Add(x, 0.1) => x", chain("t = Add(x, k)", k=f32(value))))) == fires


def test_zeros_have_signs(apply):
    assert "Add" in ops(apply("r: Add(x, 0) => x", chain("t = Add(x, k)", k=f32(-0.0))))


def test_attribute_left_out_must_have_its_default(apply):
    rule = "r: LeakyRelu(x) => Relu(x)"
    assert ops(apply(rule, chain("t = LeakyRelu<alpha=0.01>(x)"))) == ["Relu", "Sin"]
    assert ops(apply(rule, chain("t = LeakyRelu<alpha=0.5>(x)"))) == ["LeakyRelu", "Sin"]


def test_input_left_out_must_be_absent(apply):
    assert "Clip" in ops(apply("r: Clip(x, 0) => Relu(x)", chain("t = Clip(x, a, b)", a=f32(0), b=f32(6))))


def test_domain_must_match(apply):
    assert ops(apply("r: Neg(x) => x", chain("t = my.Neg(x)", domains=["my"]))) == ["Neg", "Sin"]


@pytest.mark.parametrize(("opset", "node"), [(11, "ReduceSum<axes=[-1]>(x)"), (18, "ReduceSum(x, last)")])
def test_axes_may_be_attribute_or_input(apply, opset, node):
    model = chain(f"t = {node}", y="float[2,1]", opset=opset, last=i64([-1]))
    result = apply("r: ReduceSum(x, axes=[1]) => Mul(ReduceMean(x, axes=[1]), shape(x)[1])", model)
    assert ops(result) == ["ReduceMean", "Mul", "Sin"]
    np.testing.assert_allclose(run(result, x=rand(2, 3))[0], run(model, x=rand(2, 3))[0], atol=1e-6)


@pytest.mark.parametrize("guard", ["rank(x) == 2", "not rank(x) == 2", "shape(x)[0] != 5", "dtype(x) != i8"])
def test_unknown_fact_fails_a_guard(apply, guard):
    model = chain("u = my.Op(x)  t = Neg(u)", domains=["my"])
    assert "Neg" in ops(apply(f"r: Neg(x) => x\n if {guard}", model))


def test_sizes_that_may_differ_are_neither_equal_nor_unequal(apply):
    model = chain("t = Neg(x)", "float[n,m]", "float[n,m]")
    for comparison in ("==", "!=", "<"):
        assert "Neg" in ops(apply(f"r: Neg(x) => x\n if shape(x)[0] {comparison} shape(x)[1]", model))


def test_root_keeps_its_type_and_shape(apply):
    assert "Cast" in ops(apply("r: Cast(x, to=_) => x", chain("t = Cast<to=1>(x)", "int32[2,3]")))
    grows = parse("(float[n] x, float[m] z) => (float[?] y) { t = Max(x, z)  y = Sin(t) }")
    assert "Max" in ops(apply("r: Max(x, z) => x", grows))


def test_shared_heavy_node_is_not_computed_twice(apply):
    rule = "r [rounding]: Mul(MatMul(x, const(w)), scalar(s)) => MatMul(x, Mul(w, s))"
    weights = {"w": rand(3, 6), "s": f32(2), "y": "float[2,6]"}  # fewer would count as bookkeeping
    assert ops(apply(rule, chain("p = MatMul(x, w)  t = Mul(p, s)", **weights))) == ["MatMul", "Sin"]
    shared = chain("p = MatMul(x, w)  q = Mul(p, s)  t = Add(p, q)", **weights)
    assert ops(apply(rule, shared)) == ops(shared)


def test_operator_must_be_in_the_opset_and_have_a_kernel(apply):
    rule = "r: Neg(x) => Gelu(x)"
    assert "Gelu" in ops(apply(rule, chain("t = Neg(x)", opset=20)))
    assert "Gelu" not in ops(apply(rule, chain("t = Neg(x)", opset=19)))
    assert "Gelu" not in ops(apply(rule, chain("t = Neg(x)", "double[2,3]", "double[2,3]", opset=20)))


def test_sub_patterns_alternatives_and_optional_steps(apply):
    rules = "pattern square(x) = Pow(x, 2) | Mul(x, x)\nr: Sqrt(maybe(Identity(square(x)))) => Abs(x)"
    for nodes in ("s = Mul(x, x)  t = Sqrt(s)", "s = Pow(x, two)  i = Identity(s)  t = Sqrt(i)"):
        assert ops(apply(rules, chain(nodes, two=f32(2)))) == ["Abs", "Sin"]
    assert "Sqrt" in ops(apply(rules, chain("s = Mul(x, two)  t = Sqrt(s)", two=f32(2))))


def test_rules_that_undo_each_other_are_named(apply):
    with pytest.raises(graphopt.RuleError, match="back, forth"):
        apply("forth: Neg(x) => Abs(x)\nback: Abs(x) => Neg(x)", chain("t = Neg(x)"))
    with pytest.raises(graphopt.RuleError, match="grow"):
        apply("grow: Neg(x) => Neg(Neg(Neg(x)))", chain("t = Neg(x)"))


def test_replacement_inherits_names_and_notes(apply):
    model = chain("t = Neg(x)")
    model.graph.node[0].name, model.graph.node[0].doc_string = "flip", "about flip"
    node = apply("r: Neg(x) => Abs(x)", model).graph.node[0]
    assert (node.op_type, node.name, node.doc_string, [*node.output]) == ("Abs", "flip", "about flip", ["t"])


def test_opt_in_rule_needs_asking_for(apply):
    model, rule = chain("t = Neg(x)"), "r [unsafe]: Neg(x) => x"
    assert "Neg" in ops(apply(rule, model))
    assert "Neg" in ops(apply(rule, model, select="default"))
    for words in ("r", "default,unsafe", "all"):
        assert "Neg" not in ops(apply(rule, model, select=words))
    assert "Neg" in ops(apply(rule, model, select="all", ignore="mine"))


def test_users_rule_takes_the_place_of_a_built_in_one(apply):
    model = chain("u = Neg(x)  t = Neg(u)")
    assert ops(apply("neg-neg: Neg(Neg(x)) => x\n if rank(x) == 5", model, select="default")) == ops(model)


def test_the_argument_is_not_changed():
    model = chain("u = Neg(x)  t = Neg(u)")
    before = model.SerializeToString()
    assert isinstance(graphopt.optimize(model, verify=False), onnx.ModelProto)
    assert model.SerializeToString() == before


def test_a_value_of_unknown_type_does_not_replace_a_cast(apply):
    model = parse("(float16[4] x) => (float[4] y) { g = my.Op(x)  c = Cast<to=1>(g)  y = Neg(c) }")
    model.opset_import.add(domain="my", version=1)
    assert "Cast" in ops(apply("r: Cast(x, to=f32) => x", model))


@pytest.mark.parametrize(("alpha", "fires"), [("0.0", True), ("-0.0", False)])
def test_attributes_that_differ_in_the_sign_of_zero_are_not_the_same(apply, alpha, fires):
    nodes = f"a = LeakyRelu<alpha=0.0>(x)  b = LeakyRelu<alpha={alpha}>(z)  y = Add(a, b)"
    model = parse(f"(float[4] x, float[4] z) => (float[4] y) {{ {nodes} }}")
    result = apply("r: Add(LeakyRelu(x, alpha=a), LeakyRelu(y, alpha=a)) => Add(x, y)", model)
    assert ("LeakyRelu" not in ops(result)) is fires
