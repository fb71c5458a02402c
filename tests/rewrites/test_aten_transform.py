"""The rules on exported programs: what they gain, and what they must leave alone."""

import json

import pytest
import torch
from programs import (  # noqa: F401
    MODEL,
    WEIGHTS,
    Net,
    calls,
    edited,
    entries_of,
    export,
    in_process,
    module_of,
    read,
    same,
)
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import graphopt

NAN, INF = float("nan"), float("inf")
F = nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def rewritten(tmp_path):
    """Export, rewrite and check; a second rewrite must find nothing, and a second run give the same bytes."""

    def go(model, *inputs, dynamic=None, then=lambda program: program, exporting={}, **options):  # noqa: B006
        path = export(tmp_path / "m.pt2", model, *inputs, dynamic=dynamic, then=then, **exporting)
        report = graphopt.rewrite(path, **options)
        assert report.status == "verified", report.reason
        assert not [note for note in report.notes if "No rule" in note]
        output = tmp_path / "m.opt.pt2"
        assert graphopt.rewrite(output, tmp_path / "again.pt2", verify=False, **options).rules == {}
        graphopt.rewrite(path, tmp_path / "twice.pt2", verify=False, **options)
        assert (tmp_path / "twice.pt2").read_bytes() == output.read_bytes()
        return output

    return go


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """Compiling the native kernels is tested apart."""
    from graphopt.kernels.report import KernelReport

    monkeypatch.setattr("graphopt.parity.activations.check_activations", lambda *_: KernelReport("none"))


def trained(norm):
    with torch.no_grad():
        for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
            tensor.uniform_(0.5, 1.5)
    return norm


def residual():
    def forward(net, x):
        y = net.norm(net.conv(x))
        y += x
        return y.relu_()

    return Net(forward, conv=nn.Conv2d(3, 3, 3, padding=1), norm=trained(nn.BatchNorm2d(3))).eval()


def test_batch_norm_folds_into_conv_under_a_new_name(rewritten):
    net, x = residual(), torch.randn(2, 3, 5, 5)
    path = rewritten(net, x, dynamic=[{0: Dim.DYNAMIC}])
    assert calls(path) == {"conv2d": 1, "add_": 1, "relu_": 1}
    module, larger = module_of(path), torch.randn(5, 3, 5, 5)
    same(module(larger), net(larger), rtol=1e-5, atol=1e-5)
    assert all(parameter.requires_grad for parameter in module.parameters())
    with pytest.raises(RuntimeError, match=r"Missing key.*folded"):
        module.load_state_dict(net.state_dict())


def test_a_decomposed_program_stays_core_aten(rewritten):
    path = rewritten(residual(), torch.randn(2, 3, 5, 5), then=lambda p: p.run_decompositions())
    assert calls(path) == {"convolution": 1, "add": 1, "relu": 1}


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv1d(4, 4, 3, stride=2, groups=2, bias=False), nn.BatchNorm1d, (2, 4, 9)),
        (lambda: nn.ConvTranspose2d(2, 4, 3, stride=2, output_padding=1), nn.BatchNorm2d, (1, 2, 3, 3)),
        (lambda: nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last), nn.BatchNorm2d, (2, 2, 3, 3)),
    ],
)
def test_other_convolutions_fold_too(rewritten, layer, norm, shape):
    net = nn.Sequential(layer(), trained(norm(4, affine=len(shape) > 3)), nn.Hardtanh(inplace=True)).eval()
    assert "batch_norm" not in calls(rewritten(net, torch.randn(shape)))


def test_a_program_for_another_device_keeps_it_and_is_checked_on_the_cpu(tmp_path):
    def move(entries):
        for name in (MODEL, WEIGHTS):
            entries[name] = json.dumps(entries[name]).replace('"type": "cpu"', '"type": "cuda"')

    path = edited(
        export(tmp_path / "m.pt2", residual(), torch.randn(2, 3, 5, 5)), tmp_path / "cuda.pt2", move
    )
    report = graphopt.rewrite(path)
    assert (report.status, report.rules) == ("verified", {"conv-batchnorm": 1})
    written = entries_of(report.output)
    assert '"type": "cpu"' not in json.dumps([written[MODEL], written[WEIGHTS]])


def test_strides_are_restored_for_a_call_that_reads_them(rewritten):
    def forward(x):
        return (x.t()[::2] * 1).erfinv().as_strided((2, 2), (1, 3))

    path, x = rewritten(forward, torch.rand(3, 4)), torch.rand(3, 4)
    assert "mul" not in calls(path)
    same(module_of(path)(x), forward(x))


def test_batch_norm_in_training_keeps_its_updates(rewritten):
    net = residual().train()
    module, x = module_of(rewritten(net, torch.randn(2, 3, 5, 5))), torch.randn(2, 3, 5, 5)
    same(module(x), net(x))
    same(module.state_dict(), net.state_dict())


def test_no_ops_dead_code_and_twins_go(rewritten):
    def forward(x):
        x.cos()
        y = F.dropout(x.float(), training=False).transpose(0, 1).transpose(0, 1)
        return y.relu().relu().erfinv() + (x * 1).relu().erfinv()

    path = rewritten(forward, torch.rand(3, 4))
    assert calls(path) == {"_assert_tensor_metadata": 1, "relu": 1, "erfinv": 1, "add": 1}


def test_reshapes_merge_under_dynamic_sizes(rewritten):
    def forward(x):
        batch, length, _ = x.shape
        return x.sin().view(batch, length, 2, 3).reshape(batch * length, 6).view(batch, length, 3, 2).cos()

    path = rewritten(forward, torch.rand(3, 4, 6), dynamic=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}])
    assert calls(path)["view"] + calls(path)["reshape"] == 1
    x = torch.rand(5, 2, 6)
    same(module_of(path)(x), forward(x))


def test_a_view_survives_the_loss_of_the_copy_before_it(rewritten):
    def forward(x):
        return (x[:, ::2] * 1).view(-1).sin(), (x[:, :2].clone()).cos().view(-1)

    path, x = rewritten(forward, torch.rand(4, 5)), torch.rand(4, 5)
    assert "mul" not in calls(path)
    same(module_of(path)(x), forward(x))


def test_an_output_never_becomes_an_alias(rewritten):
    net = Net(lambda net, x: (x * 1, x.sin(), x.sin(), net.w * 2, torch.zeros(2)), w=torch.ones(2))
    module, x = module_of(rewritten(net, torch.rand(3))), torch.rand(3)
    before = x.clone()
    for output in module(x)[:2] + module(x)[3:]:
        output.add_(1)
    same(module(x), net(before))
    _, first, second, _, _ = module(x)
    assert first.data_ptr() != second.data_ptr()


def write_through_view(x):
    y = x.sin()
    before = y * 1
    y[0].mul_(2)
    return before, y * 1, x.sin()


def write_to_input(x):
    before = x.cos()
    x.add_(1)
    return before + x.cos()


def write_to_copy(x):
    y = x.sin()
    return y.clone().add_(1).exp(), y.tan()


def write_in_no_grad(x):
    y = x.sin()
    before = y.cos()
    with torch.no_grad():
        y.add_(1)
    return before, y.cos(), x.sin()


def look_at_storage(x):
    return (x[1:] * 1).as_strided((2, 2), (1, 2), 0).sin()


def draw_twice(x):
    torch.rand_like(x)
    return F.dropout(x, training=True) - F.dropout(x, training=True)


def select_twice(x):
    return x[x > 0.5].sum() + x[x > 0.5].prod()


@pytest.mark.parametrize(
    "forward",
    [
        write_through_view,
        write_to_input,
        write_to_copy,
        write_in_no_grad,
        look_at_storage,
        draw_twice,
        select_twice,
    ],
)
def test_effects_are_respected(rewritten, forward):
    module, x = module_of(rewritten(forward, torch.rand(3, 4))), torch.rand(3, 4)
    results = []
    for function in (module, forward):
        torch.manual_seed(1)
        results.append((function(given := x.clone()), given))
    same(*results)


@pytest.mark.parametrize(
    "then", [lambda p: p, lambda p: p.run_decompositions({})], ids=["in place", "functional"]
)
def test_a_mutated_buffer_is_no_constant(rewritten, then):
    def forward(net, x):
        before = net.count * 1
        net.count.add_(1)
        return x * (net.count * 2), before

    module, x = (
        module_of(rewritten(Net(forward, count=torch.zeros(2)), torch.ones(2), then=then)),
        torch.ones(2),
    )
    assert [[t[0].item() for t in module(x)] for _ in range(2)] == [[2, 0], [4, 1]]


def test_tied_and_equal_weights_keep_their_names(rewritten):
    table, head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
    head.weight = table.weight
    norms = {"a": nn.LayerNorm(4), "b": nn.LayerNorm(4)}
    for norm in norms.values():
        nn.init.constant_(norm.weight, 2), nn.init.constant_(norm.bias, 3)
    net = Net(lambda n, ids: n.b(n.a(n.table(ids))) @ n.head.weight.t(), table=table, head=head, **norms)
    state = torch.export.load(rewritten(net, torch.tensor([[1, 2, 6]]))).state_dict
    assert state.keys() == net.state_dict().keys()
    assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()


def test_a_weight_with_another_reader_is_not_folded(rewritten):
    net = Net(lambda n, x: (x * (n.w * 2).exp()).atan2(n.w), w=nn.Parameter(torch.rand(3)))
    module, x = module_of(rewritten(net, torch.rand(3))), torch.rand(3)
    nn.init.uniform_(net.w)
    module.load_state_dict(net.state_dict())
    same(module(x), net(x))


def test_parameters_of_a_gradient_graph_are_never_folded(rewritten):
    net = Net(lambda n, x: ((x * (n.w * 2)).sum(),), w=nn.Parameter(torch.rand(3)))
    program = torch.export.load(rewritten(net, torch.rand(3), then=_export_forward_backward))
    assert [*program.state_dict] == ["w"]
    same(
        program.graph_module(torch.ones(3), torch.full((3,), 5.0)),
        (torch.tensor(30.0), torch.full((3,), 10.0)),
    )


def test_nested_graphs_are_simplified(rewritten):
    def forward(x):
        return torch.cond(x.sum() > 0, lambda a: a.relu().relu() + torch.ones(3), lambda a: a * 1, (x,))

    path = rewritten(forward, torch.rand(3))
    assert calls(path)["relu"] == 1 and "mul" not in calls(path)
    for x in (torch.rand(3), -torch.rand(3)):
        same(module_of(path)(x), forward(x))


def test_a_loop_body_is_promoted_and_simplified(rewritten):
    def forward(x):
        return torch.while_loop(
            lambda i, _: i < 3, lambda i, a: (i + 1, a.relu().relu() + i), (torch.tensor(0), x)
        )

    counts = calls(rewritten(forward, torch.randn(3)))
    assert (counts["relu"], counts["_to_copy"]) == (1, 1)


def test_sizes_as_inputs_and_derived_sizes(rewritten):
    def forward(count, x):
        return x[::2].long() * 0.5, x.reshape(2, -1).half() + x.shape[0], x[:1].int() / count

    path = rewritten(forward, 3, torch.rand(4), dynamic=[Dim.DYNAMIC, {0: 2 * Dim("half", max=50)}])
    x = torch.rand(10) * 9
    same(module_of(path)(7, x), forward(7, x))


def test_preserved_submodule_boundaries_stay(rewritten):
    net = Net(lambda n, x: n.drop(x.sin()).cos(), drop=nn.Dropout()).eval()
    path = rewritten(net, torch.rand(3), exporting={"preserve_module_call_signature": ("drop",)})
    x = torch.rand(3)
    same(torch.export.unflatten(torch.export.load(path))(x), net(x))


def test_a_kept_node_stays(rewritten):
    assert calls(rewritten(lambda x: (x.sin() * 1).cos(), torch.rand(3), keep=["mul"]))["mul"] == 1


def relus(x):
    y = x * 2
    earlier = y.view(-1)
    y.relu_()
    with torch.autocast("cpu", torch.bfloat16):
        narrow = (x[:, None] @ torch.ones(1, 1)).relu()
    branch = torch.cond(x[0] > 0, lambda a: a.relu(), lambda a: (-a).relu(), (x,))
    return x.relu().relu(), earlier, narrow, branch, x.half().relu(), x.isnan().int().relu()


def test_sanitize_relu_reaches_every_relu(rewritten):
    path = rewritten(relus, torch.randn(4), sanitize_relu=True)
    plain, viewed, narrow, branch, half, _ = module_of(path)(torch.tensor([1, NAN, INF, -INF]))
    for result, first in ((plain, 1), (viewed, 2), (narrow, 1), (branch, 1), (half, 1)):
        assert result.flatten().tolist() == [first, 0, torch.finfo(result.dtype).max, 0]
    assert "sanitize_relu" in read(path).metadata["graphopt"]


def test_a_relu_that_nothing_reads_is_not_guarded_again_and_again(rewritten):
    def forward(x):
        x.relu()
        x.sin().as_strided((2,), (2,)).relu_()
        return x.add_(1).cos()

    rewritten(forward, torch.randn(4), sanitize_relu=True)


@pytest.mark.parametrize("reduce", [torch.amax, torch.amin])
def test_propagate_nan_splits_the_gradient_over_the_nans(rewritten, tmp_path, reduce):
    net = Net(lambda n, x: (reduce(n.w * x),), w=nn.Parameter(torch.tensor([1.0, 3, 3, 1])))
    path = rewritten(net, torch.ones(4), then=_export_forward_backward, propagate_nan=True)
    before, after = (torch.export.load(p).graph_module for p in (tmp_path / "m.pt2", path))
    w, x = torch.tensor([1, NAN, 3, NAN]), torch.ones(4)
    assert before(w, x)[1].isnan().all()
    assert after(w, x)[1].tolist() == [0, 0.5, 0, 0.5]
    same(after(net.w.detach(), x), before(net.w.detach(), x))


TIES = {
    "type_as": lambda x: (m := (x == x.amax(1, keepdim=True)).type_as(x)) / m.sum(1, keepdim=True),
    "squeeze": lambda x: (m := x == x.amax(0, keepdim=True).squeeze(0)) / m.sum(0),
    "two casts": lambda x: (m := x == x.max()) / m.float().double().sum(),
    "mixed types": lambda x: (m := x.half() == x.max()) / m.sum(),
}


@pytest.mark.parametrize("forward", TIES.values(), ids=TIES)
def test_the_rule_and_the_check_know_the_same_masks_of_ties(tmp_path, forward):
    torch.export.save(
        torch.export.export(Net(lambda n, x: forward(x)), (torch.ones(3, 4),)), tmp_path / "m.pt2"
    )
    report = graphopt.rewrite(tmp_path / "m.pt2", propagate_nan=True, ignore="promote-types")
    assert (report.status, report.rules["propagate-nan-ties"]) == ("verified", 1)


def test_an_unknown_operator_keeps_its_operands_to_itself(tmp_path):
    def disguise(entries):
        entries[MODEL]["graph_module"]["graph"]["nodes"][2]["target"] = "torch.ops.mine.poke.default"

    def forward(x):
        y = x.sin()
        copy = y * 1
        copy.tan()
        return copy.cos(), y.exp(), x.abs() * 1 + 2

    path = edited(export(tmp_path / "m.pt2", forward, torch.rand(3)), tmp_path / "custom.pt2", disguise)
    report = graphopt.rewrite(path)
    assert (report.status, "--trust" in report.reason) == ("unverified", True)
    assert report.operators_after["torch.ops.mine.poke.default"] == 1
    assert report.operators_after["aten.mul.Tensor"] == 1
