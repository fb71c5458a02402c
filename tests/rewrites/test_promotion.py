"""Casts in whole models: downstream, in subgraphs and functions, at outputs, and where none helps."""

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, run, write
from needs import needs_onnxruntime
from repairs import both_ways, rewritten

import graphopt
from graphopt.errors import ModelError
from graphopt.formats.meaning import Meaning
from graphopt.formats.onnx.read import from_proto
from graphopt.parity.reference import reference_model
from graphopt.rewrites.promotion.mend import type_faults

H, F = np.array([1, 2050], np.float16), f32([0.25, 0.5])


def check(model, *wanted, **feed):
    for results in both_ways(model, **feed):
        for found, expected in zip(results, wanted, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)


def test_new_types_are_carried_downstream_and_replace_the_stored_ones():
    model = parse("""(float16[2] h, float[2] f) => (float[2] y) <float16[2] a, float16[2] b> {
        a = Add(h, f)  b = Neg(a)  y = Sub(b, h) }""")
    check(model, -2 * f32(H) - F, h=H, f=F)
    result = rewritten(model, select=["promote-types"])
    assert ops(result) == ["Cast", "Add", "Neg", "Sub"]
    assert {v.name: v.type.tensor_type.elem_type for v in result.graph.value_info} == {"a": 1, "b": 1}


def test_a_cast_that_a_converter_left_at_float32():
    model = parse("""(int64[2] k) => (bool[2] y) <float16[2] c, float16[2] n> {
        [mask] c = Cast<to=1>(k)  n = Sqrt(c)  y = IsNaN(n) }""")
    assert [(f.node, f.remedy) for f in type_faults(from_proto(model))] == [("mask", "declare it float32")]
    assert run(rewritten(model), k=i64([-1, 1]))[0].tolist() == [True, False]


def test_a_declared_output_type_is_kept():
    model = parse("(float16[2] h, float[2] f) => (float16[2] y, float[2] z) { y = Add(h, f)  z = Neg(y) }")
    check(model, (H + F).astype(np.float16), -(H + F), h=H, f=F)


def test_an_input_that_is_an_output_of_another_type():
    model = parse("(float[2] f) => (double[2] y) { y = Identity(f) }")
    check(model, F.astype(np.float64), f=F)


def test_a_valid_node_keeps_its_onnx_meaning():
    model = parse(
        "(int64[2] a, int64[2] b, float[2] e) => (int64[2] q, int64[2] p) { q = Div(a, b)  p = Pow(b, e) }"
    )
    assert ops(rewritten(model)) == ["Div", "Pow"]
    check(model, i64([3, -3]), i64([1, 1]), a=i64([7, -7]), b=i64([2, 2]), e=f32([0.5, 0.5]))


@pytest.mark.parametrize(("declared", "wanted"), [("float", f32([2**40 / 3])), ("int64", i64([2**40 // 3]))])
def test_a_mixed_integer_division_is_true_unless_it_is_declared_whole(declared, wanted):
    model = parse(f"(int64[1] a, int32[1] b) => ({declared}[1] q) {{ q = Div(a, b) }}")
    check(model, wanted, a=i64([2**40]), b=np.array([3], np.int32))


@pytest.mark.parametrize("body", ["Mul(h, k)", "Mul(k, h)"])
def test_a_factor_stays_at_float_precision(body):
    model = parse(f"(float16[2] h) => (float16[2] y) {{ y = {body} }}", k=f32(1e5))
    check(model, np.array([100.06, 0], np.float16), h=np.array([0.001, 0], np.float16))


def test_a_constant_is_cast_in_place_where_that_loses_nothing():
    model = parse("(float16[2] h) => (float16[2] y) { a = Mul(h, k)  y = Add(a, c) }", k=f32(0.5), c=f32(0.1))
    assert ops(rewritten(model, select=["promote-types"])) == ["Mul", "Add"]


def test_weights_are_not_widened_in_the_file():
    weights = np.ones((1024, 1024), np.float16)
    model = parse("(float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }", w=weights)
    assert rewritten(model).ByteSize() < weights.nbytes + 1024


def test_arguments_take_the_type_that_the_operator_asks_for():
    model = parse(
        """(float[2] f, uint8[2] k, int32[1] s) => (float[2] y) {
        g = Gather(f, k)  r = Reshape(f, s)  y = Where(k, g, r) }"""
    )
    check(model, f32([0.5, 0.5]), f=F, k=np.array([1, 0], np.uint8), s=np.array([2], np.int32))


def test_scales_that_a_converter_narrowed():
    model = parse('(float[2] f) => (float[4] y) { y = Resize(f, "", s) }', s=np.array([2], np.float16))
    check(model, F.repeat(2), f=F)


@pytest.mark.parametrize("condition", [True, False])
def test_branches_share_one_cast_and_one_type(condition):
    model = parse("""(bool c, float16[2] h, float[2] f) => (float[2] y) {
        y = If(c) <then_branch = a () => (float16[2] p) { q = Add(h, f)  p = Neg(q) },
                   else_branch = b () => (float[2] r) { r = Mul(f, h) }> }""")
    check(model, -(H + F) if condition else H * F, c=np.array(condition), h=H, f=F)
    result = rewritten(model, select=["promote-types"])
    assert ops(result) == ["Cast", "If"]


def test_loop_state_keeps_its_declared_type():
    model = parse(
        """(float[2] f) => (float[2] y, float[3, 2] all) {
        y, all = Loop(n, "", f) <body = g (int64 i, bool go, float16[2] s)
            => (bool more, float[2] t, float[2] u) {
            more = Identity(go)  t = Add(s, f)  u = Mul(t, i) }> }""",
        n=np.array(3, np.int32),
    )
    check(model, 4 * F, np.stack([0 * F, 3 * F, 8 * F]), f=F)


def test_scan_state_and_slices():
    model = parse("""(float16[2] h, int64[2, 2] k) => (float[2] y) {
        y = Scan(h, k) <num_scan_inputs = 1,
            body = g (float[2] s, int64[2] e) => (float[2] t) { t = Add(s, e) }> }""")
    check(model, f32([5, 2056]), h=H, k=i64([[1, 2], [3, 4]]))


def test_stack_of_mixed_types():
    model = parse("""(int64[2] k, float[2] f, float16[2] h) => (float[3, 2] y) {
        s = SequenceConstruct(k, f)  t = SequenceInsert(s, h)
        y = ConcatFromSequence<axis=0, new_axis=1>(t) }""")
    check(model, np.stack([f32([1, 2]), F, H]), k=i64([1, 2]), f=F, h=H)


@pytest.mark.parametrize("ignore", [[], ["inline-functions"]])
def test_each_call_of_a_function_is_mended_for_its_own_types(ignore):
    model = parse(
        """(float16[2] h, float[2] f) => (float[2] y, float16[2] z) { y = my.Plus(h, f)  z = my.Plus(h, h) }
        <domain: "my", opset_import: ["": 18]> Plus (a, b) => (c) { c = Add(a, b) }""",
        domains=["my"],
    )
    y, z = run(rewritten(model, ignore=ignore), h=H, f=F)
    np.testing.assert_array_equal(y, H + F, strict=True)
    np.testing.assert_array_equal(z, H + H, strict=True)


@pytest.mark.parametrize(
    ("a", "b", "op", "why"),
    [
        ("uint16", "int32", "Add", "uint16 and int32 have no common type"),
        ("string", "float", "Add", "no number"),
        ("float", "int32", "BitwiseAnd", "does not take float32"),
        ("float", "float", "Gather", "indices must be int32 or int64"),
    ],
)
def test_what_no_cast_mends_is_an_error_that_names_the_node(tmp_path, a, b, op, why):
    model = parse(f"({a}[2] a, {b}[2] b) => ({a}[2] y) {{ [culprit] y = {op}(a, b) }}")
    with pytest.raises(ModelError, match=f"{op} node 'culprit'.*{why}"):
        graphopt.rewrite(write(tmp_path, model), verify=False)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_sequence_of_another_type_than_declared_is_an_error():
    model = parse("(float16[2] h) => (seq(float[2]) y) { y = SequenceConstruct(h) }")
    with pytest.raises(ModelError, match="'y' is a sequence of float16"):
        rewritten(model)


def test_a_loops_counter_is_0_dim():
    model = parse(
        """(float16[2] h) => (float[1, 2] y) {
        y = Loop(n, "") <body = g (int64 i, bool go) => (bool m, float[2] u) {
        m = Identity(go)  c = Cast<to=1>(i)  d = Add(c, k)  u = Add(h, d) }> }""",
        n=i64(1),
        k=f32(0.25),
    )
    check(model, f32([[1.25, 2050]]), h=H)


def test_an_inexact_stand_in_is_reported(tmp_path):
    model = parse("(int64[2] a, int64[2] b) => (int64[2] y) { [m] y = Max(a, b) }", opset=11)
    report = graphopt.rewrite(write(tmp_path, model), verify=False)
    assert "'m' computes in a float" in report.notes[0]
    assert run(report.output, a=i64([2**40 + 1, 1]), b=i64([3, 2]))[0].tolist() == [2**40 + 1, 2]


def test_looking_for_faults_changes_nothing():
    for text, faults in (("Add(f, f)", 0), ("Add(h, f)", 1)):
        model = from_proto(parse(f"(float16[2] h, float[2] f) => (float[2] y) {{ y = {text} }}"))
        (node,) = model.graph.nodes
        assert len(type_faults(model)) == faults
        assert (reference_model(model, Meaning()) is model) == (not faults)
        assert [*model.graph.nodes] == [node]
        assert not node.output.dtype


KERNELS = [
    pytest.param(
        "(int64[4] x) => (int64[4] y) { y = Relu(x) }",
        i64([-(2**63), -1, 2**31, 2**62 + 1]),
        lambda x: x.clip(0),
        marks=needs_onnxruntime("1.32", "Max orders int64 numbers of over 31 bits"),
    ),
    ("(int16[2] x) => (int16[2] y) { y = Relu(x) }", np.int16([-5, 32767]), lambda x: x.clip(0)),
    ("(bool[2] x) => (bool[2] y) { n = Not(x)  y = Where(x, n, n) }", np.array([True, False]), lambda x: ~x),
    ("(uint32[2] x) => (uint32[1] y) { y = ReduceMax(x) }", np.uint32([1, 2**32 - 1]), lambda x: x[1:]),
    ("(int16[2] x) => (int64[1] y) { y = ArgMin(x) }", np.int16([1, -4]), lambda x: i64([1])),
    ("(int64[1, 1] x) => (int64[1, 1] y) { y = Gemm(x, x, x) }", i64([[2**31 + 1]]), lambda x: x * x + x),
    ("(double[2] x) => (int64[1, 1] y) { y = NonZero(x) }", np.array([0, 1e-300]), lambda x: i64([[1]])),
]


@pytest.mark.parametrize(("text", "x", "meaning"), KERNELS)
def test_a_node_without_a_kernel_is_rewritten(text, x, meaning):
    check(parse(text, opset=17), meaning(x), x=x)


def test_a_missing_kernel_that_nothing_replaces_is_reported(tmp_path):
    model = parse("(double[2] x) => (double[2] y) { [e] y = Erf(x) }")
    report = graphopt.rewrite(write(tmp_path, model), verify=False)
    assert "no CPU kernel for Erf on float64" in report.notes[0]
    assert ops(onnx.load(report.output)) == ["Erf"]


def test_half_precision_nodes_are_left_for_gpus(tmp_path):
    model = parse("(bfloat16[2] x) => (bfloat16[2] y) { r = Relu(x)  y = Erf(r) }")
    report = graphopt.rewrite(write(tmp_path, model), verify=False)
    assert not report.rules and not report.notes
