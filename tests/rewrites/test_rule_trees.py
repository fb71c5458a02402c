"""Guards and right sides are typed trees, and only what has no answer counts as "no match"."""

import dataclasses

import pytest
from models import f32, i64, ops, parse
from user_rules import apply, chain  # noqa: F401

import graphopt
from graphopt import RuleError
from graphopt.proofs import check_rule
from graphopt.rewrites import catalog
from graphopt.rewrites.helpers import HELPERS
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.language.terms import Apply, Build, Call, Fixed, Type, Variable, subterms

# ruff: noqa: F811


def test_a_rule_is_a_tree():
    (rule,) = parse_rules("r: Neg(x) => Softmax(x, axis=-1)\n  if rank(x) >= 2")
    x = Variable(Type.TENSOR, (), "x")
    guard = Apply(Type.NUMBER, (Call(Type.NUMBER, (x,), "rank"), Fixed(Type.NUMBER, (), 2)), ">=")
    assert rule.clauses == ((None, guard),)
    assert rule.replacement == Build(
        Type.TENSOR, (x,), "Softmax", False, (("axis", Fixed(Type.NUMBER, (), -1)),)
    )
    assert [type(term) for term in subterms(guard)] == [Apply, Call, Fixed, Variable]


def test_types_come_from_annotations():
    assert [p.takes for p in HELPERS["made_by"].parameters] == [Type.TENSOR, Type.STRING]
    results = {name: HELPERS[name].result for name in ("shape", "size", "scaled", "default")}
    assert results == {
        "shape": Type.LIST,
        "size": Type.NUMBER,
        "scaled": Type.TENSOR | Type.NONE,
        "default": Type.ANY,
    }


def test_built_in_rules_are_well_typed():
    assert [r.fault for r in catalog.everything() if isinstance(r, Rule) and r.fault] == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("r: Neg(x) => x\n  if rank(3) == 2", "2:11: rank(x) cannot take 3, which is a number"),
        (
            "r: Neg(x) => x\n  if is_float(x) and used_once(shape(x))",
            "2:32: used_once(x) cannot take shape(x)",
        ),
        ("r: Softmax(x, axis=a) => x\n  if rank(a) == 2", "2:11: rank(x) cannot take a"),
        ("r: Neg(x) => x\n  let n = rank(x)\n  if n[0]", "3:6: indexing cannot take n, which is a number"),
        ("r: Neg(x) => x\n  if 1 in rank(x)", "2:11: `in` cannot take rank(x)"),
        ("r: Neg(x) => Abs('x')", "1:18: Abs cannot take 'x', which is a string"),
        ("r: Neg(x) => Abs(x, **x)", "1:23: `**` cannot take x, which is a tensor"),
        ("r: Neg(x) => [x]", "1:14: a right side cannot take [x], which is a list"),
        ("r: TopK(x, k)[0] => (x, k)", "1:21: a right side cannot take (x, k)"),
        ("r: Neg(x) => outputs(x)", "1:14: write `outputs(TopK(x, k))`"),
    ],
)
def test_wrong_type_is_located(text, message):
    with pytest.raises(RuleError) as caught:
        parse_rules(text, "my.rules")
    assert str(caught.value).startswith(f"my.rules:{message}")


def test_dead_rule_does_not_take_its_file_along(tmp_path):
    (path := tmp_path / "mine.rules").write_text("dead: Neg(x) => x\n if rank(3)\nlive: Neg(x) => Abs(x)")
    (model := tmp_path / "m.onnx").write_bytes(chain("t = Neg(x)").SerializeToString())
    report = graphopt.rewrite(model, rules=path, select="mine", verify=False)
    assert dict(report.rules) == {"live": 1}
    assert (
        f"The rule dead can never fire: {path}:2:10: rank(x) cannot take 3, which is a number."
        in report.notes
    )
    assert "can never fire" in check_rule(parse_rules(path.read_text())[0])


@pytest.mark.parametrize(
    ("guard", "fires"),
    [
        ("rank(3) == 1 or is_float(x)", True),
        ("not (rank(3) == 1 and is_integer(x))", True),
        ("1 if is_float(x) else rank(3)", True),
        ("shape(x)[5] == 1 or 1", False),
        ("not shape(x)[5] == 1", False),
        ("1 / (rank(x) - 2) or 1", False),
        ("1 % 0", False),
        ("least([])", False),
        ("plus([1], [1, 2])", False),
        ("largest(bool)", False),
        ("compose([0], [3])", False),
        ("available('Nothing')", False),
        ("SequenceAt(1, 0)", False),
        ("shape(x)[0.5]", False),
    ],
)
def test_what_has_no_value_is_no_match(apply, guard, fires):
    assert ("Abs" in ops(apply(f"r: Neg(x) => Abs(x)\n  if {guard}", chain("t = Neg(x)")))) == fires


def test_error_in_a_helper_is_not_swallowed(apply, monkeypatch):
    monkeypatch.setitem(HELPERS, "rank", dataclasses.replace(HELPERS["rank"], function=lambda x: x.ranq))
    with pytest.raises(RuleError, match=r"mine.rules:1: the rule r failed at Neg node .*AttributeError"):
        apply("r: Neg(x) => x\n  if rank(x) == 2", chain("t = Neg(x)"))


def test_right_side_may_not_read_what_it_replaces(apply):
    with pytest.raises(RuleError, match="the right side of r reads the value that it replaces"):
        apply("r: y := Neg(x) => Abs(y)", chain("t = Neg(x)"))


def test_chained_comparisons_are_read_once():
    (rule,) = parse_rules("r: Neg(x) => x\n let k = " + "(0 < " * 50 + "x" + " < 1)" * 50)
    assert len(subterms(rule.clauses[0][1])) == 5 * 50 + 1


@pytest.mark.parametrize(
    "node",
    [
        "Neg(x, x)",
        "Neg()",
        "Add(x)",
        "Transpose<perm=1>(x)",
        'Softmax<axis="last">(x)',
        "Concat(x, x)",
        "Gather<axis=1>(k, far)",
        "MaxPool<kernel_shape=[1], strides=[0]>(k)",
        "Slice(x, far, two)",
        "DepthToSpace<blocksize=2>(x)",
    ],
)
def test_malformed_node_stays(node):
    model = parse(
        f"(float[2,3] x) => (float[?] y) {{ t = {node}  u = Neg(t)  y = Sin(u) }}",
        k=f32([[[1, 2]]]),
        far=i64([9]),
        two=i64([1, 2]),
    )
    assert ops(graphopt.optimize(model, verify=False)) == ops(model)
