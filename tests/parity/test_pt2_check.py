"""The check of exported programs finds what is wrong, says where, and never calls nothing verified."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kernel_cache import kernel_cache  # noqa: F401
from models import f32, parse, rand, write
from programs import SAMPLES, Net, edited, export, in_process, read  # noqa: F401
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import graphopt
from graphopt.errors import ModelError, UsageError
from graphopt.formats.onnx.load import load
from graphopt.parity.activations_search import find_sites
from graphopt.parity.check import compare_models
from graphopt.parity.inputs.roles import role_of
from graphopt.parity.soundness import check_model
from graphopt.parity.verdict import Settings
from graphopt.runtimes.ort_executor import OrtExecutor
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.torch_executor import TorchExecutor

NAN = float("nan")


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    paths = (tmp_path / f"m{k}.pt2" for k in range(9))
    return lambda *args, **options: export(next(paths), *args, **options)


def test_a_difference_is_traced_to_its_node(saved, tmp_path):
    a, b = (saved(lambda x, k=k: (x.sin() * k).cos(), torch.rand(5)) for k in (2, 2.01))
    report = graphopt.verify(a, b, save_inputs=tmp_path / "bad.npz")
    assert (report.status, report.node) == ("mismatch", "mul")
    assert graphopt.verify(a, b, inputs=tmp_path / "bad.npz").status == "mismatch"
    assert graphopt.verify(a, b, rtol=0.5, inputs=tmp_path / "bad.npz").status == "verified"


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (lambda x: x * 0, lambda x: torch.zeros_like(x), "NaN and Inf"),
        (lambda x: x.sum(0), lambda x: x[:2].sum(0), "ordinary inputs"),  # equal at the size of the export
        (lambda x: x.add_(1) * 1, lambda x: x + 1, "only the first gives the updated input 0"),
        (lambda x: x + 1, lambda x: (x + 1).double(), "float32 in the first"),
    ],
)
def test_subtle_differences_are_found(saved, first, second, reason):
    a, b = (saved(f, torch.rand(2, 3), dynamic=[{0: Dim.AUTO}]) for f in (first, second))
    report = graphopt.verify(a, b)
    assert report.status == "mismatch" and reason in report.reason


def test_buffer_updates_are_compared_across_dialects(saved):
    def counter(step, **options):
        net = Net(lambda n, x: (n.count.add_(step), x.sin())[1], count=torch.zeros(1))
        return saved(net, torch.rand(2), **options)

    assert (
        graphopt.verify(counter(1), counter(1, then=lambda p: p.run_decompositions({}))).status == "verified"
    )
    assert "the updated count" in graphopt.verify(counter(1), counter(2)).reason


def test_a_wrong_rule_is_named_and_nothing_is_written(saved, tmp_path):
    (tmp_path / "mine.rules").write_text("wrong: Tanh(x) => Sigmoid(x)\n")
    report = graphopt.rewrite(saved(lambda x: x.tanh() + 1, torch.rand(3)), rules=tmp_path / "mine.rules")
    assert (report.status, report.rule, report.node, report.output) == ("mismatch", "wrong", "tanh", None)
    assert not [*tmp_path.glob("*.opt.pt2")]


def test_amplified_rounding_is_checked_region_by_region(saved):
    def chaotic(x, first):
        x = first(x)
        for _ in range(8):
            x = (x * 9).sin()
        return x

    a = saved(lambda x: chaotic(x, lambda x: x * 0.3 * 7), torch.rand(50))
    report = graphopt.verify(a, saved(lambda x: chaotic(x, lambda x: x * 0.3 * 7.000001), torch.rand(50)))
    assert report.status == "verified" and "amplifies rounding" in report.notes[0]
    b = saved(lambda x: chaotic(x, lambda x: x * 0.3 * 7.01), torch.rand(50))
    assert graphopt.verify(a, b).node == "mul_1"


@pytest.mark.parametrize(("times", "status"), [(3, "verified"), (6, "mismatch")])
def test_a_program_gets_the_same_noise_allowance_as_an_onnx_model(
    saved, tmp_path, monkeypatch, times, status
):
    """Errors that are each as small as rounding add up to `times` what a perturbed run is made to give."""
    factor, steps = 1.000004, 60

    def chain(x, k):
        for _ in range(steps):
            x = x * k
        return x

    def perturbed(self, seed, exact):
        noise = 1 + (factor**steps - 1) / times
        return SimpleNamespace(run=lambda feed: {name: y * noise for name, y in self.run(feed).items()})

    for executor in (OrtExecutor, TorchExecutor):
        monkeypatch.setattr(executor, "perturbed", perturbed)
    body = "".join(f"t{k + 1} = Mul(t{k}, k) " for k in range(steps))
    text = f"(float[64] t0) => (float[64] t{steps}) {{ {body} }}"
    programs = [saved(lambda x, k=k: chain(x, k), torch.rand(64)) for k in (1.0, factor)]
    models = [write(tmp_path, parse(text, k=f32(k)), f"{k}.onnx") for k in (1.0, factor)]
    assert [graphopt.verify(*pair, inputs={"t0": rand(64)}).status for pair in (programs, models)] == [
        status
    ] * 2


def test_one_output_that_is_always_nan_leaves_a_program_unverified(saved):
    a, b = (saved(lambda x, f=f: (x + 1, f(x * NAN) * NAN), torch.rand(3)) for f in (torch.sin, torch.cos))
    report = graphopt.verify(a, b)
    assert report.status == "unverified" and "sin" in report.unchecked[0]


def test_the_trace_pairs_the_values_of_two_programs(saved):
    a, b = (read(saved(lambda x, k=k: (x.sin() * k).cos(), torch.rand(5))) for k in (2, 2.01))
    points = compare_models(a, b, Settings(trace=True), Runtime()).trace
    assert [(point.node, point.error > 0) for point in points] == [
        ("sin", False),
        ("mul", True),
        ("cos", True),
    ]


def test_the_roles_of_inputs_come_from_the_records_of_aten_operators(saved):
    def forward(net, ids, keep, scale):
        return (
            net.table(ids + 2).sum(-1) * (ids != 0) * (ids == 1) + (1.0 - keep) * -1e9 + scale.clone().rsqrt()
        )

    ids = torch.zeros(2, 3, dtype=torch.int64)
    model = read(saved(Net(forward, table=nn.Embedding(9, 2)), ids, torch.ones(2, 3), torch.ones(3)))
    roles = [role_of(value, model) for value in model.graph.inputs]
    assert [role.uses for role in roles] == [{"index"}, {"mask"}, {"positive"}]
    assert (roles[0].tables, roles[0].compared) == ([7], [1])


def test_activations_are_found_by_the_records_of_aten_operators(saved):
    def forward(x):
        gelu = 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))
        y = x.cos()
        return gelu, y * y.sigmoid(), x.sin().relu_().nan_to_num(), x.tan().clamp(-2, 3), x.abs().clamp(max=1)

    model = read(saved(forward, torch.rand(3)))
    found = [(site.kernel.activation, site.parameters) for site in find_sites(model.graph, model.opset)]
    bounds = {"min_val": -2, "max_val": 3}
    assert found == [("gelu_tanh", {}), ("silu", {}), ("relu_nan_to_num", {}), ("hardtanh", bounds)]


def test_activations_are_captured_on_given_inputs(saved):
    path = saved(lambda x: x.sin().relu(), torch.rand(3))
    assert graphopt.rewrite(path, inputs={"x": rand(3)}, backend="host").kernels.checked == 1
    assert graphopt.verify(path, backend="host").kernels.checked == 1


def test_overflow_behind_a_guard_is_excused_but_a_wrong_guard_is_not(saved):
    path = saved(lambda x: ((x.relu() * 4) * 0.125).relu(), torch.randn(9))
    report = graphopt.rewrite(path, sanitize_relu=True)
    assert report.status == "verified" and "overflow later" in report.notes[-1]
    a, b = (saved(lambda x, p=p: x.relu().nan_to_num(posinf=p) * 4, torch.randn(9)) for p in (None, 1.0))
    assert graphopt.verify(a, b).node == "nan_to_num"


def test_nothing_but_nan_is_not_verified(saved):
    a, b = saved(lambda x: x * NAN, torch.rand(3)), saved(lambda x: x + NAN, torch.rand(3))
    assert [graphopt.verify(a, other).status for other in (b, a)] == ["unverified", "verified"]


def test_generated_inputs_keep_to_tables_and_ranges(saved, tmp_path):
    net = Net(lambda n, ids, x: n.table(ids).sum() + x.view(-1, 2).sum(), table=nn.Embedding(5, 2))
    size = Dim("size", min=17, max=19)
    path = saved(net, torch.zeros(18, dtype=torch.int64), torch.rand(36), dynamic=[{0: size}, {0: 2 * size}])
    path = edited(path, tmp_path / "bare.pt2", lambda entries: entries.update({SAMPLES: b""}))
    verdict = check_model(read(path), Settings(), Runtime())
    assert [[a.shape for a in feed.values()] for feed in verdict.feeds] == [[(18,), (36,)], [(19,), (38,)]]
    assert {*verdict.feeds[0]["inputs_0"]} == {0, 1, 2, 3, 4}


def test_given_inputs_that_do_not_run_are_a_usage_error(saved):
    path = saved(nn.Embedding(5, 2), torch.tensor([1]))
    with pytest.raises(UsageError, match=r"does not run on input set 1.*out of range"):
        graphopt.verify(path, inputs={"input": np.array([7])})


def test_given_inputs_go_by_name_or_else_by_position(saved, tmp_path):
    path = saved(lambda x, y: (x - y).sqrt(), torch.ones(1), torch.ones(1))
    np.savez(tmp_path / "positions.npz", large=[2.0], small=[1.0])
    assert graphopt.verify(path, inputs=tmp_path / "positions.npz").status == "verified"
    assert graphopt.verify(path, inputs={"inputs_1": [2.0], "inputs_0": [1.0]}).node == "sqrt"


def test_the_source_of_a_nan_is_found_and_a_mask_is_not_one(saved):
    report = graphopt.verify(saved(lambda x: x.sin().log().exp(), torch.rand(9)))
    assert (report.status, report.node) == ("mismatch", "log")
    masked = saved(lambda x: x.masked_fill(torch.arange(4) > 1, float("-inf")).softmax(0), torch.rand(4))
    assert graphopt.verify(masked).status == "verified"


def test_activations_run_on_the_native_kernels(saved):
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.GELU(), nn.LeakyReLU(0.2), nn.Softplus())
    report = graphopt.rewrite(saved(net, torch.randn(3, 4)), sanitize_relu=True, backend="host")
    assert (report.status, report.kernels.backend, report.kernels.checked) == ("verified", "host", 4)


def test_without_torch_the_rewrite_is_written_unverified(saved, monkeypatch, tmp_path):
    path = saved(lambda x: x.relu(), torch.rand(3))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    report = graphopt.rewrite(path)
    assert (
        report.status == "unverified" and report.output and "pip install 'graphopt[torch]'" in report.reason
    )
    assert graphopt.rewrite(path, require_verify=True).output is None
    with pytest.raises(ModelError, match=r"cannot convert.*graphopt\[torch\]"):
        graphopt.rewrite(path, tmp_path / "m.onnx")


def test_conversion_is_checked_against_the_program(saved, tmp_path):
    def net(bias):
        layer = nn.Linear(3, 2)
        nn.init.ones_(layer.weight), nn.init.constant_(layer.bias, bias)
        return Net(lambda n, x, mask: (n.layer(x).relu() * (1.0 - mask), None), layer=layer)

    inputs, batch = (torch.rand(4, 3), torch.tensor([[0], [1], [0], [1]])), {0: Dim("batch")}
    a, b = (saved(net(bias), *inputs, dynamic=[batch, batch]) for bias in (0, 1))
    report = graphopt.rewrite(a, tmp_path / "a.onnx", sanitize_relu=True, backend="host")
    assert (report.status, report.input_sets) == ("verified", 3), report.reason
    assert isinstance(load(tmp_path / "a.onnx").graph.input_ports[0].shape[0], str)
    assert graphopt.verify(tmp_path / "a.onnx", a).status == "verified"
    assert graphopt.verify(b, tmp_path / "a.onnx").status == "mismatch"


def test_a_converted_gradient_propagates_nan(saved, tmp_path):
    net = Net(lambda n, x: ((n.w + x).amax(),), w=nn.Parameter(torch.zeros(4)))
    path = saved(net, torch.rand(4), then=_export_forward_backward)
    report = graphopt.rewrite(path, tmp_path / "g.onnx", propagate_nan=True)
    assert report.status == "verified", report.reason
    feed = {"inputs_0": np.array([1, NAN, 3, NAN], np.float32)}
    _, gradient = Runtime().run_model(load(report.output), [feed])[0].values()
    assert gradient.tolist() == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize("additive", [False, True])
def test_converted_attention_gives_zeros_for_a_fully_masked_row(saved, tmp_path, additive):
    def attend(x, mask):
        y = nn.functional.scaled_dot_product_attention(x, x, x, mask.float().log() if additive else mask)
        return y.transpose(1, 2).contiguous().view(1, 3, 8)

    path = saved(attend, torch.rand(1, 3, 2, 4).transpose(1, 2), torch.ones(3, 3).tril(-1).bool())
    report = graphopt.rewrite(path, tmp_path / "m.onnx")
    assert report.status == "verified", report.reason


def test_axes_that_torch_ignores_are_converted(saved, tmp_path):
    def net(x, one):
        squeezed = x.squeeze(2), x.squeeze(0), x.squeeze((0, -1)), x.squeeze((0, -2)), x.squeeze(1)
        copied = torch.squeeze_copy(x, -1), (x + 1).squeeze_(2)
        reduced = one.prod(0), one.amin(), (one > 0).any(0), one.var(0, correction=0, keepdim=True)
        return *(y * 2 for y in (*squeezed, *copied)), *reduced, one.flip(0)

    path = saved(net, torch.rand(3, 1, 4), torch.rand(()), dynamic=[{0: Dim("batch")}, None])
    report = graphopt.rewrite(path, tmp_path / "m.onnx")
    assert report.status == "verified", report.reason


def test_a_program_with_state_is_not_converted(saved, tmp_path):
    with pytest.raises(UsageError, match="would lose that"):
        graphopt.rewrite(saved(nn.BatchNorm1d(2), torch.rand(3, 2)), tmp_path / "m.onnx")


def test_a_program_is_tested_where_it_differs(saved):
    def lookup(row):
        table = torch.arange(3000.0 * 4).reshape(-1, 4)
        table[row] = 0
        return saved(
            Net(lambda n, ids: n.table(ids), table=nn.Embedding.from_pretrained(table)), torch.arange(3)
        )

    assert graphopt.verify(lookup(0), lookup(2345)).node == "embedding"
    a, b = (saved(lambda x, top=top: (x * 2).clamp(max=top), torch.rand(3)) for top in (500.0, 501.0))
    assert graphopt.verify(a, b).status == "mismatch"


def test_a_converted_program_keeps_its_weights_until_they_are_written(saved, tmp_path):
    path = saved(nn.Linear(32, 32), torch.rand(8, 32))
    assert graphopt.rewrite(path, tmp_path / "m.onnx").status == "verified"
    assert graphopt.verify(path, tmp_path / "m.onnx").status == "verified"
