"""Rules that replace several outputs, and rules for operators that graphopt has no signature for."""

import re
from pathlib import Path

import numpy as np
import pytest
from models import f32, i64, ops, parse, rand, run
from needs import has_onnxruntime
from user_rules import apply, chain  # noqa: F401

import graphopt
from graphopt.graph.properties import Kind, Operator, TypeAttribute
from graphopt.graph.records import RECORDS
from graphopt.proofs import UntestedError, check_rule
from graphopt.proofs.workers import examine_rules
from graphopt.rewrites.language.parse import parse_rules

# These tests run in this process, and the Split of older releases crashes on an empty tensor.
TAKES_EMPTY = has_onnxruntime("1.32")

# ruff: noqa: F811

SKIP = "r: Op(Identity(x), *rest, **a) => outputs(Op(x, *rest, **a))\n  for Op in Split, TopK, Relu, Dropout"
TOP = """r [changes-nan]: TopK(Neg(x), k, axis=a) => (Neg(both[0]), both[1])
    let both = outputs(TopK(x, k, axis=a, largest=0), 2)
    if is_float(x)
    given x: f32[3, 4], k: i64[1] = [2]"""
QUICK = "r [rounding]: Mul(x, Sigmoid(Mul(x, scalar(a)))) => com.microsoft.QuickGelu(x, alpha=a)"
SCALE = "r: my.ops.Scale(x, factor=f) => Mul(x, f)"


def imports(model):
    return {entry.domain: entry.version for entry in model.opset_import}


def custom(nodes, **keywords):
    return chain(nodes, domains=["my.ops"], **keywords)


def check(text):
    return check_rule(*parse_rules(text), empty=TAKES_EMPTY)


@pytest.mark.parametrize("outputs", ["float[2,2] v, int64[2,2] i", "int64[2,2] i", "float[2,2] v"])
def test_both_outputs_are_replaced(apply, outputs):
    model = parse(f"(float[2,3] x) => ({outputs}) {{ n = Neg(x)  v, i = TopK(n, k) }}", k=i64([2]))
    result = apply(TOP, model, select="r")
    assert ops(result) == ["TopK", "Neg"][: 1 + ("v" in outputs)]
    assert [o.name for o in result.graph.output] == [o.name for o in model.graph.output]
    np.testing.assert_equal(run(result, x=rand(2, 3)), run(model, x=rand(2, 3)))


@pytest.mark.parametrize(
    ("node", "names"),
    [("Relu(i)", "a"), ("Split<num_outputs=2>(i)", "ab"), ("Split(i, sizes)", "abc"), ("Dropout(i)", "a")],
)
def test_any_number_of_outputs(apply, node, names):
    outputs = ", ".join(f"float[?] {name}" for name in names)
    text = f"(float[6] x) => ({outputs}) {{ i = Identity(x)  {', '.join(names)} = {node} }}"
    result = apply(SKIP, model := parse(text, sizes=i64([1, 2, 3])))
    assert [(n.op_type, "".join(n.output)) for n in result.graph.node] == [
        (node.split("(")[0].split("<")[0], names)
    ]
    np.testing.assert_equal(run(result, x=rand(6)), run(model, x=rand(6)))


@pytest.mark.parametrize("right", ["x", "[x]", "(x, None)", "(x, 1)", "(x, x)"])
def test_each_output_that_is_read_needs_a_value_of_its_type(apply, right):
    model = parse("(float[3] x) => (float[3] a, bool[3] b) { a, b = Dropout(x) }")
    assert ops(apply(f"r: Dropout(x) => {right}", model)) == ["Dropout"]


def test_self_test_compares_every_output():
    assert check(SKIP) is None
    assert check(TOP) is None
    assert "counterexample" in check(TOP.replace("both[1]", "Neg(both[1])"))


def test_custom_operator_is_matched_by_domain_and_removed(apply):
    result = apply(SCALE, custom("u = my.ops.Scale<factor=2.0>(x)  t = my.ops.Scale<factor=3.0>(u)"))
    assert ops(result) == ["Mul", "Mul", "Sin"]
    np.testing.assert_allclose(run(result, x=f32([[1] * 3] * 2))[0], np.sin(6), rtol=1e-6)
    for node in ("other.Scale<factor=2.0>(x)", "my.ops.Scale<factor=2.0, bias=1.0>(x)", "my.ops.Scale(x)"):
        assert ops(apply(SCALE, chain(f"t = {node}", domains=["my.ops", "other"]))) == ["Scale", "Sin"]


def test_domain_that_is_still_used_keeps_its_import(apply):
    model = custom("u = my.ops.Scale<factor=2.0>(x)  t = my.ops.Other(u)")
    model.opset_import[1].version = 3
    result = apply(SCALE + "\ns: Sin(x) => my.ops.Sine(x)", model)
    assert (ops(result), imports(result)) == (["Mul", "Other", "Sine"], {"": 18, "my.ops": 3})


def test_right_side_imports_its_domain(apply):
    text = "(T[2,3] x) => (T[2,3] y) { m = Mul(x, a)  s = Sigmoid(m)  y = Mul(x, s) }"
    result = apply(QUICK, model := parse(text.replace("T[", "float["), a=f32(1.5)))
    assert (ops(result), imports(result)) == (["QuickGelu"], {"": 18, "com.microsoft": 1})
    np.testing.assert_allclose(run(result, x=rand(2, 3))[0], run(model, x=rand(2, 3))[0], atol=1e-6)
    doubles = parse(text.replace("T[", "double["), a=np.array(1.5))  # there is no kernel for these
    assert imports(apply(QUICK, doubles)) == {"": 18}


def test_attribute_kinds_follow_from_values(apply):
    rule = 'r: Neg(x) => "my-ops.N"(x, 2, i=1, f=1.0, ints=shape(x), floats=[1, 0.5], s="a", none=None)'
    node = apply(rule, chain("t = Neg(x)")).graph.node[0]
    assert (node.domain, node.op_type, len(node.input)) == ("my-ops", "N", 2)
    assert [(a.name, a.AttributeType.Name(a.type)) for a in node.attribute] == [
        ("i", "INT"), ("f", "FLOAT"), ("ints", "INTS"), ("floats", "FLOATS"), ("s", "STRING"),
    ]  # fmt: skip


def test_result_keeps_the_type_and_shape_of_what_it_replaces(apply):
    rules = (
        "r: Neg(x) => my.ops.N(x)\ns: Sin(x) => Cos(x)\n  if shape(x) == [2, 3] and made_by(x, 'my.ops.N')"
    )
    assert ops(apply(rules, chain("t = Neg(x)"))) == ["N", "Cos"]


@pytest.mark.parametrize("op", ["my.ops.Scale", "Novel"])
def test_one_record_gives_inference_and_purity(apply, monkeypatch, op):
    name = op.rpartition(".")[2]
    model = custom(
        f"a = {op}(x)  b = {op}(x)  dead = {op}(a)  s = Shape(a)  c = Add(a, b)  t = Reshape(c, s)"
    )
    assert ops(graphopt.optimize(model, verify=False)).count(name) == 3
    monkeypatch.setitem(RECORDS, op, Operator(Kind.UNARY))
    assert ops(graphopt.optimize(model, verify=False)) == [name, "Add", "Sin"]
    twice = custom(f"a = {op}(x)  t = {op}(a)")
    assert ops(apply(f"r: {op}({op}(x)) => Neg({op}(x))", twice)) == [name, "Neg", "Sin"]
    assert ops(graphopt.optimize(custom(f"t = {op}()"), verify=False)) == [name, "Sin"]
    monkeypatch.setitem(RECORDS, op, Operator(Kind.RANDOM))
    assert (
        ops(graphopt.optimize(custom(f"a = {op}(x)  b = {op}(x)  t = Add(a, b)"), verify=False)).count(name)
        == 2
    )


def test_record_can_name_the_type(apply, monkeypatch):
    monkeypatch.setitem(RECORDS, "my.ops.To", Operator(Kind.UNARY, dtype=TypeAttribute("to")))
    model = custom("u = my.ops.To<to=6>(x)  n = Neg(u)  t = Cast<to=1>(n)")
    assert ops(apply("r: Neg(x) => Abs(x)\n  if dtype(x) == i32", model)) == ["To", "Abs", "Cast", "Sin"]


def test_newer_operator_is_built_only_where_it_can_exist(apply, monkeypatch):
    monkeypatch.setitem(RECORDS, "Novel", Operator(Kind.UNARY))
    assert ops(apply("r: Neg(x) => Novel(x)", chain("t = Neg(x)"))) == ["Neg", "Sin"]
    assert ops(apply("r: Neg(x) => Novel(x)", chain("t = Neg(x)", opset=40))) == ["Novel", "Sin"]


def test_self_test_runs_onnxruntimes_own_operators():
    assert check(QUICK) is None
    assert check("r [rounding]: com.microsoft.QuickGelu(x, alpha=a) => Mul(x, Sigmoid(Mul(x, a)))") is None
    assert "counterexample: com.microsoft.Gelu(x)" in check("r [rounding]: com.microsoft.Gelu(x) => Relu(x)")
    assert "counterexample" in check("r [rounding]: Relu(x) => com.microsoft.Gelu(x)")


@pytest.mark.parametrize("text", [SCALE, "r: Mul(x, scalar(f)) => my.ops.Scale(x, factor=f)"])
def test_self_test_says_what_it_cannot_run(text):
    with pytest.raises(UntestedError, match=r"cannot load my.ops.Scale .*--custom-ops"):
        check(text)


def test_self_test_loads_custom_operators(tmp_path):
    with pytest.raises(graphopt.UsageError, match="cannot load the custom-op library"):
        [*examine_rules(parse_rules(SCALE), 0, (tmp_path / "missing.so",))]


def test_the_manuals_examples_pass():
    page = (Path(__file__).parents[2] / "docs" / "rules.md").read_text("utf-8")
    (block,) = re.findall(r"```\n(# Negating.*?)```", page, re.DOTALL)
    assert [check_rule(rule, empty=TAKES_EMPTY) for rule in parse_rules(block)] == [None, None]
