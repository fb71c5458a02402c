"""The default output runs wherever the original ran: it declares nothing false, and stores nothing out of reach."""

import numpy as np
import onnx
import pytest
from models import default_session, f32, i64, ops, parse, rand, write

import graphopt


def rewritten(tmp_path, model, feed, **options):
    """The result, which gives the original's outputs in a default session."""
    path = write(tmp_path, model)
    output = graphopt.rewrite(path, verify=False, **options).output
    onnx.checker.check_model(output, full_check=True)
    results = (default_session(p).run(None, feed) for p in (path, output))
    for want, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)
    return onnx.load(output, load_external_data=False)


def declared(model):
    shapes = {v.name: v.type.tensor_type.shape.dim for v in model.graph.value_info}
    return {name: [d.dim_value or d.dim_param or None for d in dims] for name, dims in shapes.items()}


@pytest.mark.parametrize("count", [128, 3000])
def test_a_long_list_of_sizes_stays_in_the_model(tmp_path, count):
    parts = ", ".join(f"p{k}" for k in range(count))
    text = f"(float[{count},16] x) => (float[1,32] y) {{ h = MatMul(x, w)  {parts} = Split(h, sizes)  y = Sum({parts}) }}"
    model = parse(text, w=rand(16, 32), sizes=np.ones(count, np.int64))
    result = rewritten(tmp_path, model, {"x": rand(count, 16)}, external_data=True)
    assert [t.name for t in result.graph.initializer if t.external_data] == ["w"]


@pytest.mark.parametrize(
    "scale", ["s{k} = Identity(half{k})", "s{k} = Cast<to=1>(half{k})", "s{k} = Mul(half{k}, half{k})"]
)
@pytest.mark.parametrize("other", ["5,6,7,8", "1,2,3,4"])
def test_a_branch_keeps_its_quantized_weights_and_scales(tmp_path, scale, other):
    def branch(k, weights):
        nodes = f"{scale.format(k=k)}  d{k} = DequantizeLinear(w{k}, s{k})  r{k} = MatMul(x, d{k})"
        return f"b{k}() => (float[n,2] r{k}) <uint8[2,2] w{k} = {{{weights}}}, float half{k} = {{0.5}}> {{ {nodes} }}"

    text = f"(float[n,2] x, bool c) => (float[n,2] y) {{ y = If(c) <then_branch = {branch(1, '1,2,3,4')}, else_branch = {branch(2, other)}> }}"
    result = rewritten(tmp_path, parse(text, opset=17), {"x": np.ones((1, 2), "f"), "c": np.array(True)})
    assert not result.graph.initializer


def test_quantized_weights_do_not_come_to_share_a_scale():
    text = "(float[n,2] x) => (float[n,2] y) { a = DequantizeLinear(v, s)  b = DequantizeLinear(w, t)  h = MatMul(x, a)  y = MatMul(h, b) }"
    weights = {"v": np.uint8([[1, 2], [3, 4]]), "w": np.uint8([[5, 6], [7, 8]]), "s": f32(0.5), "t": f32(0.5)}
    result = graphopt.optimize(parse(text, **weights), verify=False)
    assert {t.name for t in result.graph.initializer} == weights.keys()


@pytest.mark.parametrize("present", ["present = Identity(k)", "present = Concat<axis=1>(past, n)"])
@pytest.mark.parametrize("size", ["p", "3"])
def test_an_outputs_false_size_reaches_no_other_value(tmp_path, present, size):
    text = f"""(float[1,s,4] x, float[1,p,4] past) => (float[1,{size},4] present, float[1,s,4] y, int64[3] shape) {{
        a = Neg(past)  m = ReduceSum(a, ax)  n = Add(x, m)  k = Concat<axis=1>(past, n)  {present}
        t = Tanh(k)  u = ReduceSum(t, ax)  y = Add(u, x)  shape = Shape(t) }}"""
    result = rewritten(tmp_path, parse(text, ax=i64([1])), {"x": rand(1, 1, 4), "past": rand(1, 3, 4)})
    assert not any("present" in node.input for node in result.graph.node)


def test_an_output_that_is_declared_truly_needs_no_identity():
    text = "(float[n,4] x) => (float[n,4] y, float[n,4] z) { k = Neg(x)  y = Identity(k)  z = Tanh(k) }"
    assert ops(graphopt.optimize(parse(text), verify=False)) == ["Neg", "Tanh"]


def test_only_proven_dimension_names_are_declared():
    text = """(float[n,4] x, float[m,4] z) => (float[?,4] y) <float[m,4] a, float[n,4] b, float[1,4] c> {
        a = Neg(x)  b = Concat<axis=0>(a, z)  c = Sin(b)  y = Cos(c) }"""
    result = graphopt.optimize(parse(text), verify=False)
    assert declared(result) == {"a": ["n", 4], "b": [None, 4], "c": [None, 4]}


@pytest.mark.parametrize(("size", "kept"), [("n", ["n", 4]), ("1", [])])
def test_an_unknown_operators_shape_goes_if_the_file_is_stale_elsewhere(size, kept):
    text = f"(float[n,4] x) => (float[n,4] y) <float[{size},4] a, float[{size},4] b> {{ a = Neg(x)  b = my.Op(a)  y = Cos(b) }}"
    assert declared(graphopt.optimize(parse(text, domains=["my"]), verify=False))["b"] == kept


@pytest.mark.parametrize("options", [{}, {"sanitize_relu": True}])
def test_sharding_specs_follow_their_tensors(options):
    text = "(float[n,4] x) => (float[n,4] y) { a = Identity(x)  [m] b = MatMul(a, w)  c = Add(b, k)  [r] d = Relu(c)  y = Identity(d) }"
    model = parse(text, ir=11, w=rand(4, 4), k=rand(4))
    model.configuration.add(name="two", num_devices=2)
    for node in (node for node in model.graph.node if node.name):
        plan = node.device_configurations.add(configuration_id="two")
        for name in (*node.input, *node.output):
            plan.sharding_spec.add(tensor_name=name, device=[0, 1])
    result = graphopt.optimize(model, verify=False, **options)
    specs = {
        node.name: ([spec.tensor_name for spec in plan.sharding_spec], [*node.input, *node.output])
        for node in result.graph.node
        for plan in node.device_configurations
    }
    assert specs["m"] == (["x", "w", "b"], ["x", "w", "b"])
    assert specs["r"][0] and set(specs["r"][0]) <= set(specs["r"][1])


def test_a_pool_that_would_fail_in_an_older_opset_is_refused():
    text = '(float[1,1,n] x) => (float[1,1,?] y) { y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[2], strides=[3]>(x) }'
    with pytest.raises(graphopt.UsageError, match="stride longer than the window"):
        graphopt.optimize(parse(text, opset=19, ir=9), opset=17, verify=False)
