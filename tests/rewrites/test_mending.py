"""Files that no runtime opens as they are, and what `rewrite` makes of them."""

import numpy as np
import onnx
import pytest
from checks import compare
from models import f32, parse, rand, run, write
from repairs import rewritten

import graphopt
from graphopt.errors import ModelError, UsageError
from graphopt.formats.onnx.read import from_proto

X = f32([-1, 2])
VENDORS = ["ai.onnx.ml", "com.microsoft"]
TREE = """nodes_falsenodeids=[2,0,0], nodes_truenodeids=[1,0,0], nodes_featureids=[0,0,0], nodes_nodeids=[0,1,2],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_treeids=[0,0,0], nodes_values=[0.5,0.0,0.0]"""
REGRESSOR = f"""ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, {TREE}, target_ids=[0,0], target_nodeids=[1,2],
    target_treeids=[0,0], target_weights=[1.0,2.0]>"""
CLASSIFIER = f"""ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s=[0,1], {TREE}, class_ids=[0,1],
    class_nodeids=[1,2], class_treeids=[0,0], class_weights=[1.0,1.0]>"""


def half(*shape, seed=0):
    return (rand(*shape, seed=seed) / 8).astype(np.float16)


def mended(model, **options):
    """The result, which the check must find equal to the original's meaning."""
    result = rewritten(model, **options)
    verdict = compare(from_proto(model), from_proto(result))
    assert verdict.status == "verified", verdict.reason
    return result


def declared(info):
    return [dim.dim_param or dim.dim_value or None for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("t = Neg(x)  a = Add(x, t)  t = Neg(x)  y = Sub(a, t)", X),
        ("y = Abs(x)  y = Abs(x)", abs(X)),
        ("a = Neg(x)  b = Neg(x)  y = Relu(a)  y = Relu(b)", f32([1, 0])),
        ("c = Constant<value_float=2.0>()  c = Constant<value = float {2}>()  y = Mul(x, c)", 2 * X),
        ("k = Constant<value_float=3.0>()  y = Mul(x, k)", 3 * X),
        ("y = Neg(x)  y = Identity(y)", -X),
        ("a, b = Split<num_outputs=2>(x)  a, c = Split<num_outputs=2>(x)  y = Concat<axis=0>(c, a)", X[::-1]),
    ],
)
def test_a_value_defined_twice_in_the_same_way(body, wanted):
    result = mended(parse(f"(float[2] x) => (float[2] y) {{ {body} }}", k=f32(3)))
    np.testing.assert_array_equal(run(result, x=X)[0], wanted)


@pytest.mark.parametrize(
    "body",
    [
        "y = Neg(x)  y = Neg(y)",
        "y = Elu<alpha=1.0>(x)  y = Elu<alpha=2.0>(x)",
        "y = RandomNormalLike(x)  y = RandomNormalLike(x)",
        "k = Constant<value_float=4.0>()  y = Mul(x, k)",
        "y, a = Split<num_outputs=2>(x)  b, y = Split<num_outputs=2>(x)",
        "x = Neg(x)  y = Abs(x)",
        "y = If(k) <then_branch = t () => (float[2] o) { o = Abs(p)  o = Abs(q) }>  p = Neg(x)  q = Neg(k)",
    ],
)
def test_definitions_that_may_differ_are_refused(body):
    with pytest.raises(ModelError, match="defined twice"):
        from_proto(parse(f"(float[2] x) => (float[2] y) {{ {body} }}", k=f32(3)))


@pytest.mark.parametrize("rest", ["", "z = Neg(ghost)", "z = Neg(z)", "z = Neg(x)  z = Abs(x)"])
def test_faults_in_what_outputs_cuts_off_are_no_error(tmp_path, rest):
    model = parse(f"(float[2] x) => (float[2] y, float[2] z) {{ y = Relu(x)  {rest} }}")
    report = graphopt.rewrite(write(tmp_path, model), outputs=["y"], verify=not rest)
    assert rest or report.status == "verified"
    for result in (report.output, rewritten(model, outputs=["y"])):
        assert [y.tolist() for y in run(result, x=X)] == [[0, 2]]


def test_an_output_without_a_producer_is_an_error_that_shows_the_way_around():
    head = "(float[2] x) => (float[2] y, float[2] z)"
    with pytest.raises(ModelError, match="`graphopt rewrite --outputs y`"):
        rewritten(parse(f"{head} {{ y = Relu(x) }}"))
    with pytest.raises(ModelError, match="nothing in it produces 'z'"):
        rewritten(parse(f"{head} {{ y = Relu(x) }}"), outputs=["z"])
    with pytest.raises(ModelError, match=r"nothing produces it$"):
        rewritten(parse(f"{head} {{ y = Relu(ghost) }}"))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"{{ y = {REGRESSOR}(x) }}", [1, 2]),
        (f"<double[n,1] t> {{ t = {REGRESSOR}(x)  y = Add(t, x) }}", [1, 3]),
        ("{ t = ai.onnx.ml.LinearRegressor<coefficients=[2.0], intercepts=[1.0]>(x)  y = Neg(t) }", [-1, -3]),
        ("{ y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x) }", [-2, 0]),
        ("<double[n,1] t> { t = ai.onnx.ml.Normalizer(x)  y = Cast<to=11>(t) }", [0, 1]),
    ],
    ids=range(5),
)
def test_a_result_declared_double_that_scikit_learn_gives_as_float(text, wanted):
    result = mended(parse(f"(double[n,1] x) => (double[n,1] y) {text}", domains=VENDORS))
    np.testing.assert_array_equal(
        run(result, x=np.array([[0.0], [1]]))[0].ravel(), np.float64(wanted), strict=True
    )


def test_a_zipmap_is_cut_off(tmp_path):
    text = f"""(float[n,1] x) => (int64[n] label, seq(map(int64, float)) prob) {{
        raw, p = {CLASSIFIER}(x)  label = Identity(raw)  prob = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p) }}"""
    model, x = parse(text, domains=VENDORS), f32([[0], [1]])
    report = graphopt.rewrite(write(tmp_path, model), outputs=["raw", "p"])
    assert report.status == "verified"
    onnx.checker.check_model(report.output, full_check=True)
    (labels, table), (wanted, maps) = run(report.output, x=x), run(model, x=x)
    assert (labels.tolist(), table.tolist()) == (wanted.tolist(), [[*row.values()] for row in maps])


@pytest.mark.parametrize("wrong", [np.float16, np.float64])
@pytest.mark.parametrize("call", ["BiasGelu(x, b)", "FastGelu(x, b)", "SkipLayerNormalization(x, x, b)"])
def test_an_operand_of_the_wrong_float_type_at_a_vendor_operator(call, wrong):
    text = f"(float[1,2,4] x) => (float[1,2,4] y) {{ t = com.microsoft.{call}  y = Neg(t) }}"
    b, x = f32([0.5, 1, -2, 3]), rand(1, 2, 4)
    result = mended(parse(text, domains=VENDORS, b=b.astype(wrong)))
    np.testing.assert_array_equal(run(result, x=x), run(parse(text, domains=VENDORS, b=b), x=x), strict=True)


def test_a_vendor_operator_gets_its_index_type():
    text = "(float[1,2,4] x, @[1,2] mask) => (float[1,2,4] y) { y = com.microsoft.Attention<num_heads=2>(x, w, b, mask) }"
    wrong, right = (
        parse(text.replace("@", t), domains=VENDORS, w=rand(4, 12), b=rand(12)) for t in ("int64", "int32")
    )
    x, mask = rand(1, 2, 4), np.array([[1, 0]], np.int64)
    np.testing.assert_array_equal(run(mended(wrong), x=x, mask=mask), run(right, x=x, mask=np.int32(mask)))


@pytest.mark.parametrize("layer", ["MatMul(a, w0)", "Gemm(a, w0, bias)", "com.microsoft.FusedMatMul(a, w0)"])
@pytest.mark.parametrize("stored", ["", "<float16[n,1] m>", "<float[n,1] m, float[n,64] a, float[n,64] h>"])
def test_one_stray_cast_leaves_the_weights_in_half_precision(layer, stored):
    text = f"""(float16[n,64] x, int64[n,1] mask) => (float16[n,64] y) {stored} {{
        m = Cast<to=1>(mask)  a = Mul(x, m)  h = {layer}  r = Add(h, a)  t = Transpose(w1)  y = MatMul(r, t) }}"""
    w0, w1, x, mask = half(64, 64), half(64, 64, seed=1), half(2, 64), np.array([[1], [3]], np.int64)
    result = mended(parse(text, domains=VENDORS, w0=w0, w1=w1, bias=np.zeros(64, np.float16)))
    weights = {tensor.name: tensor.data_type for tensor in result.graph.initializer}
    assert set(weights.values()) == {onnx.TensorProto.FLOAT16}
    assert not any(node.op_type == "Cast" and node.input[0] in weights for node in result.graph.node)
    a = f32(x) * mask
    np.testing.assert_allclose(run(result, x=x, mask=mask)[0], (a @ w0 + a) @ w1.T, atol=4e-3)


def test_the_report_names_the_layers_that_round(tmp_path):
    text = "(float16[1,64] x) => (float16[1,64] y) { a = Cast<to=1>(x)  [dense] y = MatMul(a, w) }"
    (note,) = graphopt.rewrite(write(tmp_path, parse(text, w=half(64, 64))), verify=False).notes
    assert "rounded to it at 'dense'" in note


def test_a_float32_model_with_half_weights_still_computes_in_float32():
    w, x = half(8, 8), rand(1, 8) * 1e6
    result = mended(parse("(float[1,8] x) => (float[1,8] y) { a = MatMul(x, w)  y = MatMul(a, w) }", w=w))
    np.testing.assert_allclose(run(result, x=x)[0], x @ w @ w, rtol=1e-4)


def test_minus_one_leaves_a_size_free(cli, tmp_path):
    path = write(tmp_path, parse("(float[n,3,h,?] x) => (float[n,3,h,?] y) { y = Relu(x) }"))
    result = cli("rewrite", path, "--shape", "x=1,-1,-1,-1", "-o", tmp_path / "out.onnx", "--no-verify")
    graph = onnx.load(tmp_path / "out.onnx").graph
    assert declared(graph.input[0]) == declared(graph.output[0]) == [1, 3, "h", None]
    assert "Dimension 1 of input 'x' is 3" in result.err
    for options in ({"shape": {"x": [1, 3, -2, 1]}}, {"shape": {"x": [0, 3, 1, 1]}}, {"dim": {"n": -1}}):
        with pytest.raises(UsageError, match="1 or more"):
            graphopt.rewrite(path, **options)


@pytest.mark.parametrize("empty_in", ["w.bin", "absent.bin"])
def test_external_data_of_length_0(tmp_path, empty_in):
    text = "(float[2] x) => (float[2] y) { k = Concat<axis=0>(w, e)  y = Mul(x, k) }"
    model = parse(text, w=f32([3, 4]), e=f32([]))
    (tmp_path / "w.bin").write_bytes(f32([9, 3, 4, 9]).tobytes())
    for tensor, place in zip(model.graph.initializer, (("w.bin", 4), (empty_in, 4096)), strict=True):
        onnx.external_data_helper.set_external_data(tensor, *place, length=0)
        tensor.ClearField("raw_data")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert run(graphopt.rewrite(path, verify=False).output, x=X)[0].tolist() == [-3, 8]


@pytest.mark.parametrize(
    ("option", "body", "note"),
    [
        ("sanitize_relu", "y = Neg(x)", "has no Relu"),
        ("sanitize_relu", "b = IsNaN(x)  f = Cast<to=1>(b)  y = Relu(f)", "can receive NaN"),
        ("sanitize_relu", "y = Relu(x)", None),
        ("propagate_nan", "y = Neg(x)", "no max or min reduction"),
        ("propagate_nan", "b = IsNaN(x)  f = Cast<to=1>(b)  y = ReduceMax(f)", "can lose a NaN"),
        ("propagate_nan", "y = ReduceMax(x)", None),
    ],
)
def test_an_option_that_finds_nothing_to_change_says_so(tmp_path, option, body, note):
    path = write(tmp_path, parse(f"(float[n] x) => (float[?] y) {{ {body} }}"))
    notes = graphopt.rewrite(path, verify=False, **{option: True}).notes
    assert [note in text for text in notes] == [True] if note else not notes
