import numpy as np
import onnx
import pytest
from models import default_session, f32, i64, ops, parse, rand, run, write
from needs import needs_onnxruntime

import graphopt
from graphopt.formats.onnx.read import from_proto
from graphopt.graph.tensor import FileRange
from graphopt.rewrites.catalog import select
from graphopt.rewrites.simplify import simplify


def simplified(model, *feeds, **options):
    result = graphopt.optimize(model, verify=False, **options)
    onnx.checker.check_model(result, full_check=True)
    for feed in feeds:
        for want, got in zip(run(model, **feed), run(result, **feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, strict=True)
    return result


def constant(model, name):
    return next(onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.name == name)


def test_dead_code_goes_but_unknown_operators_stay():
    model = parse(
        "(float[2] x) => (float[2] y) { a = Sin(x)  b = Cos(a)  c = my.Log(x)  y = Neg(x) }", domains=["my"]
    )
    assert ops(graphopt.optimize(model, verify=False)) == ["Log", "Neg"]


def test_equal_weights_are_stored_once_and_nearly_equal_ones_are_not():
    other = rand(40, 40)
    other[-1, -1] += 1
    text = "(float[1,40] x) => (float[1,40] y) { p = MatMul(x, a)  q = MatMul(p, b)  y = MatMul(q, c) }"
    result = simplified(parse(text, a=rand(40, 40), b=rand(40, 40), c=other), {"x": rand(1, 40)})
    assert [t.name for t in result.graph.initializer] == ["a", "c"]


def test_no_weight_is_read_that_no_rule_needs(tmp_path, monkeypatch):
    text = "(float[1,200] x) => (float[1,200] y) { t = Transpose(w)  p = MatMul(x, t)  y = MatMul(p, v) }"
    path = write(tmp_path, parse(text, w=rand(200, 200), v=rand(200, 200, seed=1)))
    read, chunks = [], FileRange.chunks
    monkeypatch.setattr(FileRange, "chunks", lambda *a: (read.append(len(c)) or c for c in chunks(*a)))
    assert graphopt.rewrite(path, verify=False).nodes_after == 2
    assert sum(read) <= 2 * 160_000 + 1024  # each once, to be written


def test_shared_weight_is_not_copied_to_fold_one_use():
    text = "(int64[2] i) => (float[2,400] y) { e = Gather(w, i)  t = Transpose(w)  y = MatMul(e, t) }"
    assert len(simplified(parse(text, w=rand(400, 400))).graph.initializer) == 1


def test_weight_that_folds_divide_between_them_is_folded():
    text = """(float[1,600] x) => (float[1,300] y) {
        a = Slice(w, zero, half, one)  b = Slice(w, half, end, one)  p = MatMul(x, a)  q = MatMul(x, b)  y = Mul(p, q) }"""
    model = parse(text, w=rand(600, 600) / 30, zero=i64([0]), half=i64([300]), end=i64([600]), one=i64([1]))
    assert ops(simplified(model, {"x": rand(1, 600)})) == ["MatMul", "MatMul", "Mul"]


def test_many_small_folds_stay_under_the_cap():
    fills = "".join(f"k{k} = ConstantOfShape<value=float[1] {{{k + 2}}}>(s)  " for k in range(30))
    names = ", ".join(f"k{k}" for k in range(30))
    model = parse(f"(float[50000] x) => (float[?] y) {{ {fills} y = Sum(x, {names}) }}", s=i64([50000]))
    assert 100_000 < simplified(model).ByteSize() - model.ByteSize() < 2**20


@pytest.mark.parametrize(
    ("nodes", "k"),
    [
        ("t = Div(k, zero)", i64([1, 2])),
        ("t = Gather(k, far)", i64([1, 2])),
        ("t = Cast<to=7>(k)", f32([np.nan, 1])),
    ],
)
def test_what_has_no_defined_result_is_not_folded(nodes, k):
    model = parse(
        f"(int64[2] x) => (int64[2] y) {{ {nodes}  y = Add(x, t) }}", k=k, zero=i64(0), far=i64([0, 9])
    )
    assert ops(graphopt.optimize(model, verify=False)) == ops(model)


def test_eight_bit_weights_behind_a_cast_stay():
    text = "(float[1,20] x) => (float[1,20] y) { f = Cast<to=1>(q)  w = Mul(f, s)  y = MatMul(x, w) }"
    assert "Cast" in ops(simplified(parse(text, q=np.ones((20, 20), np.int8), s=f32(0.5))))


def test_batchnorm_folds_into_a_half_conv_with_one_rounding():
    w, scale, var = (np.abs(a).astype(np.float16) for a in (rand(2, 1, 1, 1), rand(2), rand(2, seed=1)))
    text = "(float16[1,1,2,2] x) => (float16[1,2,2,2] y) { c = Conv(x, w)  y = BatchNormalization(c, s, z, z, v) }"
    result = simplified(parse(text, w=w, s=scale, v=var, z=np.zeros(2, np.float16)))
    wanted = w.ravel().astype("f") * (scale.astype("f") / np.sqrt(var.astype("f") + f32(1e-5)))
    np.testing.assert_array_equal(constant(result, result.graph.node[0].input[1]).ravel(), wanted.astype("e"))


SPLIT_HEADS = """(float[b,s,6] x) => (float[b,s,2,3] y) {
    shape = Shape(x)  b = Gather(shape, zero)  s = Gather(shape, one)  b1 = Unsqueeze(b, first)  s1 = Unsqueeze(s, first)
    target = Concat<axis=0>(b1, s1, tail)  y = Reshape(x, target) }"""
INDICES = {"zero": i64(0), "one": i64(1), "first": i64([0]), "tail": i64([2, 3])}


def test_reshape_target_becomes_constant_for_every_size():
    result = simplified(
        parse(SPLIT_HEADS, **INDICES), *({"x": rand(*size, 6)} for size in [(2, 5), (0, 5), (2, 0)])
    )
    assert ops(result) == ["Reshape"]
    assert constant(result, result.graph.node[0].input[1]).tolist() == [0, 0, 2, 3]


def test_minus_one_does_not_stand_beside_a_size_that_may_be_zero():
    text = """(float[b,s,6] x) => (float[?,?] y) {
        b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  n = Mul(s, six)
        target = Concat<axis=0>(b, n)  y = Reshape<allowzero=1>(x, target) }"""
    simplified(parse(text, six=i64([6])), {"x": rand(0, 5, 6)}, {"x": rand(2, 5, 6)})


def test_size_that_copies_when_zero_is_not_trusted():
    text = """(float[n,m,4] x) => (int64[3] y) {
        s = Shape(x)  swapped = Gather(s, order)  target = Concat<axis=0>(swapped, rest)
        r = Reshape(x, target)  y = Shape(r) }"""
    simplified(parse(text, order=i64([1, 0]), rest=i64([-1])), {"x": rand(0, 2, 4)}, {"x": rand(3, 2, 4)})


def test_sizes_are_read_once_from_the_input():
    layers = "".join(
        f"a{k + 1} = Tanh(a{k})  s{k} = Shape(a{k + 1})  g{k} = Gather(s{k}, one)  r{k} = Range(zero, g{k}, one) "
        for k in range(3)
    )
    model = parse(
        f"(float[b,s] a0) => (float[b,s] a3, int64[?] y) {{ {layers} y = Concat<axis=0>(r0, r1, r2) }}",
        **INDICES,
    )
    result = simplified(model, {"a0": rand(2, 4)})
    assert [[*node.input] for node in result.graph.node if node.op_type == "Shape"] == [["a0"]]
    assert ops(result).count("Range") == 1


def test_pinned_sizes_fold():
    text = "(float[b,3] x) => (float[b,3] y) { s = Size(x)  f = Cast<to=1>(s)  y = Div(x, f) }"
    for options in ({"dim": {"b": 2}}, {"shape": {"x": (2, 3)}}):
        result = simplified(parse(text), {"x": rand(2, 3)}, **options)
        assert ops(result) == ["Div"]
        assert [
            d.dim_value
            for v in (*result.graph.input, *result.graph.output)
            for d in v.type.tensor_type.shape.dim
        ] == [2, 3] * 2


@pytest.mark.parametrize(
    "options", [{"dim": {"c": 2}}, {"shape": {"z": [1]}}, {"shape": {"x": [2]}}, {"shape": {"x": [2, 4]}}]
)
def test_pin_that_does_not_fit_is_refused(options):
    with pytest.raises(graphopt.UsageError):
        simplified(parse("(float[b,3] x) => (float[b,3] y) { y = Neg(x) }"), **options)


def test_if_on_a_known_size_becomes_its_branch():
    text = """(float[n,1] x) => (float[?] y) { s = Shape<start=1>(x)  c = Equal(s, one)
        y = If(c) <then_branch = t () => (float[?] a) { q = Squeeze(x, one)  a = Neg(q) },
                   else_branch = e () => (float[?] b) { b = ReduceSum<keepdims=0>(x, one) }> }"""
    assert ops(simplified(parse(text, one=i64([1])), {"x": rand(3, 1)})) == ["Squeeze", "Neg"]


LOOP = """(float[2] x) => (float[2] y, float[?,2] z) {
    last, z = Loop(turns, yes, start) <body = b (int64 i, bool go, float[2] a) => (bool more, float[2] next, float[2] each) {
        more = Identity(go)  f = Cast<to=1>(i)  next = Add(a, f)  each = Neg(next) }>
    y = Mul(x, last) }"""


@pytest.mark.parametrize(("turns", "unrolled"), [(1, True), (5, True), (65, False)])
def test_constant_loop_is_computed_up_to_a_limit(turns, unrolled):
    result = simplified(parse(LOOP, turns=i64(turns), yes=np.array(True), start=f32([1, 2])), {"x": rand(2)})
    assert ("Loop" not in ops(result)) == unrolled


def test_endless_constant_loop_is_left_alone():
    assert "Loop" in ops(simplified(parse(LOOP, turns=i64(2**62), yes=np.array(True), start=f32([1, 2]))))


def test_split_sequence_becomes_one_split():
    text = """(float[2,6] x) => (float[2,3] y) {
        s = SplitToSequence<axis=1>(x, three)  a = SequenceAt(s, zero)  b = SequenceAt(s, one)  y = Sub(a, b) }"""
    assert ops(simplified(parse(text, three=i64(3), **INDICES), {"x": rand(2, 6)})) == ["Split", "Sub"]


def doubling_functions(depth, leaf="w = Sin(v)"):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    levels = "".join(
        f"{head} F{k + 1} (v) => (w) {{ t = local.F{k}(v)  w = local.F{k}(t) }}" for k in range(depth)
    )
    return parse(
        f"(float[2] x) => (float[2] y) {{ y = local.F{depth}(x) }} {head} F0 (v) => (w) {{ {leaf} }} {levels}",
        domains=["local"],
    )


def test_functions_are_inlined():
    result = simplified(doubling_functions(2), {"x": rand(2)})
    assert (ops(result), len(result.functions), len(result.opset_import)) == (["Sin"] * 4, 0, 1)


def test_functions_stay_when_asked_and_are_written_back_whole():
    model = doubling_functions(1, "k = Constant<value_float=2.0>()  w = Mul(v, k)")
    assert len(simplified(model, {"x": rand(2)}, ignore="inline-functions").functions) == 2


@pytest.mark.parametrize("depth", [13, 50])
def test_functions_stay_where_inlining_would_swell_the_file(depth, tmp_path):
    report = graphopt.rewrite(write(tmp_path, doubling_functions(depth)), verify=False)
    assert report.bytes_after < 20_000
    assert report.nodes_after == 2**depth


def test_function_input_that_is_left_out():
    text = """(float[2] x) => (float[2] y) { y = local.Cap(x) }
        <domain: "local", opset_import: ["": 18]> Cap (v, low) => (w) {
            high = Constant<value_float=0.5>()  w = Clip(v, low, high) }"""
    assert ops(simplified(parse(text, domains=["local"]), {"x": f32([-3, 3])})) == ["Clip"]


@pytest.mark.parametrize(("reader", "factors"), [("Sin", 2), ("Tanh", 1)])
def test_factors_of_an_angle_are_not_merged(reader, factors):
    text = f"(float[3] x) => (float[3] y) {{ a = Mul(x, p)  b = Mul(a, q)  c = Add(b, x)  y = {reader}(c) }}"
    model = parse(text, p=f32(np.pi), q=f32(300))
    assert ops(simplified(model, {"x": f32([101.3, 57.7, 333.1])})).count("Mul") == factors


def test_loop_state_that_starts_as_a_scalar_may_grow():
    text = """(int64 n, float s, float[3] x) => (float[?] y) {
        y = Loop(n, yes, s) <body = b (int64 i, bool go, float a) => (bool more, float[?] next) {
            more = Identity(go)  z = Size(a)  f = Cast<to=1>(z)  t = Add(a, x)  next = Mul(t, f) }> }"""
    model, feed = parse(text, yes=np.array(True)), {"n": i64(3), "s": f32(1), "x": rand(3)}
    np.testing.assert_array_equal(
        run(graphopt.optimize(model, verify=False), **feed)[0], run(model, **feed)[0]
    )


def test_two_outputs_that_fold_to_one_large_constant():
    text = "(float[2] x) => (float[50,50] y, float[50,50] z) { y = Transpose(w)  z = Transpose(w) }"
    assert simplified(parse(text, w=rand(50, 50)), {"x": rand(2)}).ByteSize() < 11_000


@needs_onnxruntime("1.32", "it runs this Reshape")
def test_a_target_that_onnxruntime_runs_only_when_computed_is_not_folded():
    text = """(float[0,2] x) => (float[?,?,?] y) { s = Shape<end=1>(x)  t = Concat<axis=0>(s, rest)
        y = Reshape<allowzero=1>(x, t) }"""
    model = parse(text, rest=i64([2, -1]))
    (want,) = run(model, x=np.zeros((0, 2), np.float32))
    (got,) = run(graphopt.optimize(model, verify=False), x=np.zeros((0, 2), np.float32))
    assert got.shape == want.shape


def test_a_relu_under_a_negative_maximum_loads_in_opset_10():
    model = parse("(float[n] x) => (float[n] y) { r = Relu(x)  y = Clip(r, , top) }", opset=13, top=f32(-1))
    (got,) = default_session(graphopt.optimize(model, opset=10)).run(None, {"x": f32([-5, 0, 5])})
    assert got.tolist() == [-1, -1, -1]


def test_sizes_that_a_branch_first_sees_on_a_cast_settle():
    branch = """() => (uint8[?] c{0}, int64[?] s{0})
        {{ c{0} = Cast<to=2>(x)  r{0} = Relu(w)  s{0} = Shape(r{0}) }}"""
    text = f"""(bool[n] x, float[n] w, bool go) => (uint8[?] c, int64[?] s) {{
        c, s = If(go) <then_branch = a {branch.format(1)}, else_branch = b {branch.format(2)}> }}"""
    assert simplify(from_proto(parse(text)), select()).notes == []


def test_a_product_of_sizes_beyond_53_bits_is_what_onnxruntime_gives():
    text = "(float[3,3] x) => (int64 y) { s = Shape(x)  m = Mul(s, k)  y = ReduceProd<keepdims=0>(m) }"
    model, x = parse(text, k=i64([143885255])), rand(3, 3)
    assert run(graphopt.optimize(model, verify=False), x=x) == run(model, x=x)
