"""nan_to_num, --sanitize-relu and --propagate-nan, against eager PyTorch."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
from models import f32, i64, ops, parse, rand, run, write
from repairs import both_ways, rewritten, run_rounded

import graphopt
from graphopt.errors import UsageError
from graphopt.formats.meaning import Meaning

torch = pytest.importorskip("torch")

NAN, INF = math.nan, math.inf
SANITIZE, PROPAGATE = Meaning(sanitize_relu=True), Meaning(propagate_nan=True, propagate_nan_ties=True)
ONNX_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}


def edges(dtype):
    """Every value of a half. Else more than 64, so that each lies in a vector loop and some in its tail."""
    if dtype.itemsize == 2:
        return torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype)
    info = torch.finfo(dtype)
    sizes = [NAN, INF, info.max, info.max / 2, 1 + info.eps, 0.1, info.tiny, info.tiny * info.eps, 0.0]
    return torch.tensor([sign * size for size in sizes for sign in (1, -1)] * 5 + sizes, dtype=dtype)


def array(tensor):
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


def exported(function, x, dynamo):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})().eval()
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, (x,), input_names=["x"], verbose=False).model_proto
        torch.onnx.export(module, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return onnx.load_from_string(file.getvalue())


def nodes_behind(model, name):
    makers = {output: node for node in model.graph.node for output in node.output}
    found = {name} & makers.keys()
    return found.union(*(nodes_behind(model, source) for made in found for source in makers[made].input))


#: Each with the most nodes that it may keep.
FORMS = [
    (lambda x: torch.nan_to_num(torch.relu(x)), 3),
    (lambda x: torch.relu(torch.nan_to_num(x)), 3),
    (torch.nan_to_num, 3),
    (lambda x: torch.nan_to_num(torch.relu(x), 1.0, None, -3.0), 3),
    (lambda x: torch.relu(torch.nan_to_num(x, -1.0, None, -3.0)), 3),
    (lambda x: torch.nan_to_num(x, 0.0, 0.0, 0.0), 3),
    (lambda x: torch.nan_to_num(x, 0.0, 2.0, 2.0), 4),
    (lambda x: torch.nan_to_num(torch.relu(x), 1.0, 2.0, -3.0), 5),
    (lambda x: torch.relu(torch.nan_to_num(x, 1.0, 2.0, -3.0)), 5),
    (lambda x: torch.nan_to_num(x, 1.0, 2.0), 5),
    (lambda x: torch.nan_to_num(x, 1.0, None, 4.0), 5),
    (lambda x: torch.nan_to_num(x, 1.0, 2.0, -3.0), 6),
    (lambda x: torch.relu(torch.nan_to_num(x, 1.0, 2.0, 3.0)), 7),
]


@pytest.mark.parametrize(
    ("dynamo", "dtype"), [(d, t) for d in (False, True) for t in (torch.float32, torch.float16)]
)
def test_nan_to_num_from_both_exporters_is_fused_and_keeps_its_bits(dynamo, dtype):
    x, forms = edges(dtype), FORMS[:: 11 if dynamo and dtype is torch.float16 else 1]  # dynamo is slow
    # A row for each form, so that they share no nodes.
    model = exported(
        lambda x: tuple(f(x[k]) for k, (f, _) in enumerate(forms)), rows := x.repeat(len(forms), 1), dynamo
    )
    result = rewritten(model)
    outputs = zip(forms, result.graph.output, run_rounded(result, x=array(rows)), strict=True)
    for k, ((function, most), output, found) in enumerate(outputs):
        assert found.tobytes() == array(function(x)).tobytes(), k
        assert len(nodes_behind(result, output.name)) - 1 <= most, k


@pytest.mark.parametrize("dtype", ONNX_NAMES)
def test_nan_to_num_of_relu_is_three_nodes_and_two_when_sanitized(dtype):
    model = exported(FORMS[0][0], x := edges(dtype), dynamo=False)
    result = rewritten(model)
    assert sorted(ops(result)) == ["Clip", "IsNaN", "Where"]
    assert run_rounded(result, x=array(x))[0].tobytes() == array(FORMS[0][0](x)).tobytes()
    assert len(ops(rewritten(model, sanitize_relu=True))) <= 3


@pytest.mark.parametrize(
    ("dtype", "opset"),
    [
        (t, opset)
        for t in ONNX_NAMES
        for opset in (9, 11, 14, 18, 22)
        if t is not torch.bfloat16 or opset > 12
    ],
)
def test_a_sanitized_relu_is_pytorchs_and_stays_so(dtype, opset):
    x, name = edges(dtype), ONNX_NAMES[dtype]
    model = parse(f"({name}[n] x) => ({name}[n] y) {{ y = Relu(x) }}", opset)
    once = rewritten(model, sanitize_relu=True)
    for (found,) in (run_rounded(once, x=array(x)), run_rounded(model, SANITIZE, x=array(x))):
        np.testing.assert_array_equal(found, array(torch.nan_to_num(torch.relu(x))), strict=True)
    if dtype is not torch.bfloat16:  # as it is deployed, too
        np.testing.assert_array_equal(run(once, x=array(x))[0], found, strict=True)
    assert rewritten(once, sanitize_relu=True) == once == rewritten(once)


@pytest.mark.parametrize(
    "after", ["Relu(r)", "Clip(r, zero)", "Clip(r, zero, big)", "Max(r, zero)", "LeakyRelu(r)"]
)
def test_no_later_rule_loses_the_guard(after):
    model = parse(f"(float[n] x) => (float[n] y) {{ r = Relu(x)  y = {after} }}", zero=f32(0), big=f32(INF))
    once = rewritten(model, sanitize_relu=True)
    assert run(once, x=f32([NAN, INF, -INF]))[0].tolist() == [0, np.finfo(np.float32).max, 0]
    assert rewritten(once, sanitize_relu=True) == once == rewritten(once)


def test_relus_in_subgraphs_and_functions_and_kept_ones_are_guarded():
    model = parse(
        """(bool c, float[2] x) => (float[2] y, float[2] z, float[2] w) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Relu(x) },
                   else_branch = b () => (float[2] q) { q = Neg(x) }>
        n = Neg(x)  z = my.Act(n)  kept = Relu(x)  w = Neg(kept) }
        <domain: "my", opset_import: ["": 18]> Act (a) => (b) { b = Relu(a) }""",
        domains=["my"],
    )
    result = rewritten(model, sanitize_relu=True, keep=["kept"])
    assert [y.tolist() for y in run(result, c=np.array(True), x=f32([NAN, 1]))] == [[0, 1], [0, 0], [0, -1]]
    assert [node.op_type for node in result.graph.node if "kept" in node.output] == ["ThresholdedRelu"]


@pytest.mark.parametrize(
    ("source", "guarded"),
    [
        ("v = Cast<to=1>(k)", False),
        ("c = Cast<to=1>(k)  t = Tanh(c)  v = Transpose(t)", False),
        ("n = IsNaN(x)  c = Clip(x, low, high)  v = Where(n, low, c)", False),
        ("h = Cast<to=10>(k)  v = Cast<to=1>(h)", True),  # an int64 overflows float16
        ("v = Clip(x, low, high)", True),  # NaN passes
        ("v = Sigmoid(x)", True),
        ("n = IsNaN(x)  v = Where(n, low, x)", True),  # Inf passes
        ("n = IsNaN(x)  c = Clip(x, low, high)  t = Transpose(c)  v = Where(n, low, t)", True),  # it moved
        ("c = Cast<to=1>(k)  v = Div(c, c)", True),
    ],
)
def test_a_guard_is_left_out_only_where_the_input_is_provably_finite(tmp_path, source, guarded):
    text = f"(float[2, 2] x, int64[2, 2] k) => (float[2, 2] y) {{ {source}  y = Relu(v) }}"
    path = write(tmp_path, parse(text, low=f32(-1), high=f32(1)))
    report = graphopt.rewrite(path, verify=False, sanitize_relu=True)
    assert ("sanitize-relu" in report.rules) == guarded
    assert np.isfinite(
        run_rounded(onnx.load(report.output), x=f32([[1, NAN], [INF, 0]]), k=i64([[0, 2**40]] * 2))
    ).all()


def test_a_guard_that_cannot_be_written_is_never_dropped_in_silence(tmp_path):
    old = parse("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=7)
    with pytest.raises(UsageError, match="add --opset 11"):
        rewritten(old, sanitize_relu=True)
    assert run(rewritten(old, sanitize_relu=True, opset=11), x=f32([NAN, 1]))[0].tolist() == [0, 1]
    untyped = parse(
        "(float[2] x) => (float[2] y) { u = my.Op(x)  [r] v = Relu(u)  y = Neg(v) }", domains=["my"]
    )
    report = graphopt.rewrite(write(tmp_path, untyped), verify=False, sanitize_relu=True)
    assert "type is not known: 'r'" in report.notes[0]


def with_nans(*shape):
    x = rand(*shape)
    x.flat[np.random.default_rng(0).choice(x.size, x.size // 12, replace=False)] = NAN
    x.flat[[5, 11]] = INF, -INF
    return x


REDUCTIONS = [
    ("float[70] y", "y = ReduceMax<keepdims=0>(x, rest)", lambda x: [x.amax((0, 2, 3))]),
    ("float[1, 70, 1, 1] y", "y = ReduceMin(x, rest)", lambda x: [x.amin((0, 2, 3), True)]),
    ("float y", "y = ReduceMax<keepdims=0>(x)", lambda x: [x.max()]),
    ("int64[1, 70, 3] y", "y = ArgMax<axis=-1, keepdims=0>(x)", lambda x: [x.argmax(-1)]),
    ("int64[1, 1, 3, 4] y", "y = ArgMin<axis=1>(x)", lambda x: [x.argmin(1, True)]),
    ("float[1, 70, 1, 1] y", "y = GlobalMaxPool(x)", lambda x: [x.amax((2, 3), True)]),
    (
        "float[1, 70, 2, 3] y",
        "y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
        lambda x: [torch.nn.functional.max_pool2d(x, 2, padding=1)],
    ),
    (
        "float[1, 70, 2, 2] y, int64[1, 70, 2, 2] k",
        "y, k = MaxPool<kernel_shape=[2, 3]>(x)",
        lambda x: [
            (found := torch.nn.functional.max_pool2d(x, (2, 3), 1, return_indices=True))[0],
            found[1] + 12 * torch.arange(70).view(70, 1, 1),  # ONNX counts from the start of the tensor
        ],
    ),
]


@pytest.mark.parametrize(("outputs", "body", "eager"), REDUCTIONS)
def test_reductions_treat_nan_as_pytorch_does(outputs, body, eager):
    model, x = (
        parse(f"(float[1, 70, 3, 4] x) => ({outputs}) {{ {body} }}", rest=i64([0, 2, 3])),
        with_nans(1, 70, 3, 4),
    )
    for results in both_ways(model, PROPAGATE, x=x):
        for found, wanted in zip(results, eager(torch.tensor(x)), strict=True):
            np.testing.assert_array_equal(found, wanted.numpy(), strict=True)
    once = rewritten(model, propagate_nan=True)
    assert rewritten(once, propagate_nan=True) == once == rewritten(once)


@pytest.mark.parametrize(("name", "opset"), [("float16", 11), ("double", 9), ("bfloat16", 18)])
def test_nan_is_propagated_in_every_float_type(name, opset):
    model = parse(f"({name}[4] x) => ({name}[1] y) {{ y = ReduceMax(x) }}", opset)
    x = np.array([1, NAN, 3, 2], {"float16": np.float16, "double": np.float64}.get(name, np.float32))
    assert np.isnan(both_ways(model, PROPAGATE, x=x)).all()


def _amax(x):
    return x.amax(0)


@pytest.mark.parametrize(
    ("reduction", "dynamo"),
    [(torch.max, True), (torch.max, False), (torch.min, False), (_amax, False), (_amax, True)],
)
def test_exported_gradients_are_pytorchs(reduction, dynamo):
    from torch.fx.experimental.proxy_tensor import make_fx

    def gradient(x, reduction=reduction):
        return torch.autograd.grad(reduction(x := x.detach().requires_grad_()), x)[0]

    model = exported(make_fx(lambda x: gradient(x))(torch.ones(4)), torch.ones(4), dynamo)
    for x in (f32([1, NAN, 3, NAN]), f32([3, 1, 3, 1])):
        for (found,) in both_ways(model, PROPAGATE, x=x):
            like = torch.max if reduction is _amax else reduction  # the gradient of torch's amax is NaN
            np.testing.assert_array_equal(found, gradient(torch.tensor(x), like).numpy())


SHARE = "e = Equal(x, m)  f = Cast<to=1>(e)  n = ReduceSum<keepdims=0>(f)  d = Div(one, n)  y = Mul(f, d)"


@pytest.mark.parametrize(
    ("inputs", "start"),
    [("", "m = ReduceMax<keepdims=0>(x)"), ("", "m = ReduceMin(x)"), (", float m", "")],
    ids=["max", "min", "saved median"],
)
def test_a_plain_mask_of_ties_counts_nan_as_equal(inputs, start):
    model = parse(f"(float[4] x{inputs}) => (float[4] y) {{ {start}  {SHARE} }}", one=f32(1))
    feed = {"x": f32([1, NAN, 3, NAN])} | ({"m": f32(NAN)} if inputs else {})
    for (found,) in both_ways(model, PROPAGATE, **feed):
        assert found.tolist() == [0, 0.5, 0, 0.5]
    once = rewritten(model, propagate_nan=True)
    assert rewritten(once, propagate_nan=True) == once


def test_a_comparison_that_shares_no_gradient_stays_plain():
    model = parse("(float[2] x) => (bool[2] y) { m = ReduceMax(x)  y = Equal(x, m) }")
    assert not np.any(both_ways(model, PROPAGATE, x=f32([1, NAN])))
