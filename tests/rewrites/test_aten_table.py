"""Every row of the ATen table means the same on both sides: torch runs one, and onnxruntime the other."""

import numpy as np
import pytest
import torch
from needs import needs_onnxruntime
from programs import export, in_process, module_of, read, same  # noqa: F401

from graphopt.formats.pt2.calls import target_of
from graphopt.formats.pt2.save import save
from graphopt.formats.pt2.schema import CPU
from graphopt.graph.ir import Model, Port, constant
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten import layout
from graphopt.rewrites.aten.table import ROWS
from graphopt.rewrites.aten.translate import Translation
from graphopt.runtimes.runtime import Runtime

generator = torch.Generator().manual_seed(0)
SHAPES = {"x": (3, 4), "y": (3, 4), "m": (4, 3), "v": (4,), "t": (2, 1, 4), "q": (2, 4, 3)}
SHAPES |= {
    f"{name}{n}": (size, 4, *(k,) * n) for n in (1, 2, 3) for name, size, k in (("i", 1, 5), ("k", 4, 2))
}
INPUTS = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
INPUTS |= {"p": INPUTS["v"].abs() + 1, "b": INPUTS["x"] > 0, "c": INPUTS["y"] > 0, "n": torch.tensor([5, -6])}
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor hardswish isinf isnan log mish neg
reciprocal relu round rsqrt selu sigmoid sin sinh sqrt silu tan tanh gelu leaky_relu elu celu hardsigmoid
hardtanh relu6 alias clone lift_fresh_copy t"""
ARITHMETIC = ("add", "sub", "mul", "div")
COMPARISONS = ("eq", "lt", "le", "gt", "ge")
LOGIC = "logical_and logical_or logical_xor bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor"
OTHERS = """
amax(q, [1]); logical_not(b); bitwise_not(b); bitwise_not(n); bitwise_and.Tensor(n, n)
bitwise_or.Tensor(n, n); gelu(x, approximate='tanh'); leaky_relu(x, 0.3); elu(x, 2); celu(x, 2)
clamp(x, -0.2, 1); hardtanh(x, 0, 0.5); pow.Tensor_Scalar(x, 3); masked_fill.Scalar(x, b, -2)
where.self(b, x, v); where.ScalarOther(b, x, 2); where.ScalarSelf(b, 2, x); _to_copy(x, dtype=torch.int32)
to.dtype(n, torch.bool); type_as(b, x); to.dtype_layout(x, dtype=torch.float64)
to.device(x, 'cpu', torch.int64); view(x, [2, -1]); reshape(x, [12]); _unsafe_view(x, [6, 2])
flatten.using_ints(q, 1); unflatten.int(x, 1, [2, 2]); expand(t, [5, -1, 3, 4]); unsqueeze(x, -2)
squeeze.dims(t, [1]); squeeze.dim(t, -2); permute(q, [-1, 0, 1]); transpose.int(q, -1, 0); cat([x, y], -1)
cat([x, y, x]); slice.Tensor(q, 1, -3, 99, 2); slice.Tensor(q, 2, None, -1); zeros([2]); ones([])
full([2, 1], 1.5); scalar_tensor(2); arange(3); arange.start(1, 3); arange.start_step(7, 1, -2)
_softmax(q, 1, False); _log_softmax(q, 0, False); softmax.int(q, -2); log_softmax.int(q, 1)
batch_norm(q, p, v, v, p, False, 0.1, 0.3, True); batch_norm(q, None, None, v, p, False, 0.1, 0.3, True)
_native_batch_norm_legit_no_training(q, p, v, v, p, 0.1, 0.3)[0]; layer_norm(x, [4], p, v, 0.3)
layer_norm(q, [4, 3]); rms_norm(x, [4], p, 0.3); matmul(q, x); mm(x, m); bmm(t, q); linear(m, m)
linear(x, x); addmm(v, m, x); constant_pad_nd(q, [1, -1, 0, 2], 1.5); pad(q, [2, 1])
"""
CASES = [
    *(f"{name}(x)" for name in UNARY.split()),
    *(f"{name}.Tensor(x, {other})" for name in ARITHMETIC for other in ("y", "0.3")),
    *(f"{name}.Scalar(x, 0.3)" for name in (*ARITHMETIC, *COMPARISONS, "rsub")),
    *(f"{name}(x, y)" for name in ("maximum", "minimum", "max.other", "min.other", "pow.Tensor_Tensor")),
    *(f"{name}.Tensor(x, y)" for name in COMPARISONS),
    *(f"{name}(b, c)" for name in (*LOGIC.split(), "__and__.Tensor", "__or__.Tensor")),
    *(f"{kind}dropout(x, 0.5, False)" for kind in ("", "alpha_", "feature_", "feature_alpha_")),
    *(f"conv{n}d(i{n}, k{n}, v, [2], [1], [2])" for n in (1, 2, 3)),
    *(f"conv_transpose{n}d(i{n}, k{n}, None, [2], [1], [1], 2, [3])" for n in (1, 2, 3)),
    *(f"convolution(i2, k2, v, [1, 2], [0, 1], [2, 1], {t}, [0, {t:d}], 1)" for t in (False, True)),
    *(f"{name}(q, [0, -1], True)" for name in ("sum.dim_IntList", "mean.dim", "amax", "amin")),
    *OTHERS.strip().replace("\n", "; ").split("; "),
]


def everything(*inputs):
    names = dict(zip(INPUTS, inputs, strict=True), torch=torch, aten=torch.ops.aten)
    return tuple(eval(f"aten.{case}", names) for case in CASES)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return export(tmp_path_factory.mktemp("table") / "m.pt2", everything, *INPUTS.values())


def raised(path):
    model = read(path)
    translation = Translation(model.graph, model.source.symbols, CPU)
    calls = {node: node.op for node in model.graph.nodes}
    for node in calls:
        if node.outputs:
            assert translation.lift(node), node
        else:
            model.graph.remove(node)
    return model, translation, set(calls.values())


@needs_onnxruntime("1.24", "opset 24")
def test_raised_calls_compute_the_same_in_onnxruntime(path):
    model, _, covered = raised(path)
    assert {row.aten for row in ROWS} - covered == set()
    graph = model.graph
    graph.input_ports = [Port(port.name, port.dtype, port.shape) for port in graph.input_ports]
    graph.output_ports = [Port(case) for case in CASES]
    for node in graph.nodes:
        node.source = node.output.source = None
    feed = {port.name: x.numpy() for port, x in zip(graph.input_ports, INPUTS.values(), strict=True)}
    results = Runtime().run_model(Model(graph, {"": 24}), [feed])[0]
    for case, want in zip(CASES, everything(*INPUTS.values()), strict=True):
        same(torch.from_numpy(np.array(results[case])), want, rtol=1e-5, atol=1e-5, msg=case)


def test_nodes_come_down_as_calls_that_compute_the_same(path, tmp_path):
    """As if a rule had built each node, so none is restored."""
    model, _, _ = raised(path)
    translation = Translation(model.graph, model.source.symbols, CPU)
    ranges = [node for node in model.graph.nodes if not translation.is_buildable(node)]
    assert {node.op for node in ranges} == {"Range"}
    for node in ranges:  # the folder computes these
        bounds = (value.const.array() for value in node.inputs)
        node.output.replace_with(constant(Tensor.of(np.arange(*bounds))))
        model.graph.remove(node)
    translation.lower()
    layout.describe_new(model.graph, model.source)
    save(model, tmp_path / "down.pt2")
    results = module_of(tmp_path / "down.pt2")(*INPUTS.values())
    for case, got, want in zip(CASES, results, everything(*INPUTS.values()), strict=True):
        same(got, want, rtol=1e-5, atol=1e-5, msg=case)


def test_every_row_names_the_arguments_of_torchs_schema():
    for row in ROWS:
        *_, name, overload = target_of(row.aten).split(".")
        formals = getattr(getattr(torch.ops.aten, name), overload)._schema.arguments
        required = {formal.name for formal in formals if not formal.has_default_value()}
        assert required <= row.arguments.keys(), row.aten
        written = [key for key, codec in row.arguments.items() if codec.down and not codec.keyword]
        if all(codec.down.__name__ != "refuse" for codec in row.arguments.values() if codec.down):
            assert written == [formal.name for formal in formals if not formal.kwarg_only][: len(written)], (
                row.aten
            )
