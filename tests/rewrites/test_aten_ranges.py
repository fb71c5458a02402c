"""The ranges of exported programs: that they hold in torch, what they prove, and what is done with them."""

import json

import pytest
import torch
from program_ranges import BOUNDS, W, elementwise, exported, faults, movement, sums, writes
from programs import Net, calls, edited, export, graph_of, in_process, module_of, read, same  # noqa: F401
from torch.export import Dim
from torch.nn import functional as F

import graphopt
from graphopt.formats.meaning import recorded, recorded_ranges
from graphopt.graph.ranges.analysis import Analysis
from graphopt.rewrites.aten.shadow import shadow

X = torch.rand(4, 16, generator=torch.Generator().manual_seed(0))
NAME = "inputs_0"


def proofs(path, bounds):
    """For each output, whether it is proved finite."""
    model, _ = shadow(read(path))
    analysis = Analysis(model, {NAME: bounds})
    return [*map(analysis.is_sound, model.graph.outputs)]


@pytest.mark.parametrize(
    ("formula", "dtype"),
    [(elementwise, torch.float16), *((f, torch.float32) for f in (sums, movement, writes))],
)
def test_no_value_leaves_its_range(formula, dtype, tmp_path):
    wrong, unknown = faults(exported(formula, dtype), tmp_path / "m.pt2", dtype, BOUNDS[:3], 3)
    assert (wrong, unknown) == ([], set())


def _shifted(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


#: Each formula, and its safe twin.
TWINS = [
    (lambda x: x.exp() / x.exp().sum(-1, keepdim=True), _shifted),
    (lambda x: x / x.norm(dim=-1, keepdim=True), F.normalize),
    (lambda x: x.sin() / (x - 2.5), lambda x: torch.where(x - 2.5 == 0, 1.0, x.sin() / (x - 2.5))),
    (lambda x: (x * x.flip(0)).sqrt(), lambda x: (x * x).sqrt()),
    (lambda x: ((x[0] - 1) * (x[1] - 1)).sqrt(), lambda x: ((x[0] - 1) * (x[0] - 1)).sqrt()),
    (
        lambda x: x.masked_fill(x < 0, -torch.inf).softmax(-1),
        lambda x: x.masked_fill(x < 0, -1e4).softmax(-1),
    ),
    (
        lambda x: x.masked_fill(x < 1, -torch.inf).softmax(0),
        lambda x: torch.ops.aten._safe_softmax(x.masked_fill(x < 1, -torch.inf), 0),
    ),
    (lambda x: (x.half() ** 2).sum(-1), lambda x: (x.half().float() ** 2).sum(-1)),
    (lambda x: torch.lgamma(x).clamp(0, 1), lambda x: torch.tanh(x).clamp(0, 1)),
]


@pytest.mark.parametrize("then", [lambda p: p, lambda p: p.run_decompositions()], ids=["training", "core"])
def test_a_twin_is_proved_and_its_formula_is_not(then, tmp_path):
    path = export(tmp_path / "m.pt2", lambda x: [f(x) for pair in TWINS for f in pair], X, then=then)
    assert proofs(path, (-100, 100)) == [False, True] * len(TWINS)


def test_a_dynamic_size_is_bounded_and_one_that_depends_on_data_may_be_zero(tmp_path):
    def means(x):
        return x.sum(0) / x.shape[0], x.mean(), x[x > 0].mean()

    assert proofs(export(tmp_path / "m.pt2", means, X, dynamic=[{0: Dim("n")}]), (-3, 3)) == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("then", [lambda p: p, lambda p: p.run_decompositions()], ids=["training", "core"])
def test_a_buffer_that_is_written_to_may_hold_anything(then, tmp_path):
    def forward(net, x):
        net.state.mul_(2)
        return x + net.state, x + net.fixed

    net = Net(forward, state=torch.ones(16), fixed=torch.ones(16))
    assert proofs(export(tmp_path / "m.pt2", net, X, then=then), (0, 1)) == [False, True]


def test_nested_graphs_are_followed_except_under_autocast(tmp_path):
    def forward(x):
        with torch.autocast("cpu", torch.float16):
            narrow = x @ (W * 1e4)
        with torch.autocast("cpu", enabled=False):
            plain = x @ (W * 1e4)
        return (
            narrow,
            plain,
            *torch.cond(x.sum() > 0, lambda x: (x + 1, x + 1), lambda x: (x * 2, x.log()), [x]),
        )

    assert proofs(export(tmp_path / "m.pt2", forward, X), (-9, 9)) == [False, True, True, False]


@pytest.mark.parametrize(
    "odd", [{"as_string": "a"}, {"as_none": True}, {"as_ints": [9, 9]}, {"as_int": 10**30}]
)
def test_an_odd_argument_gives_no_traceback(odd, tmp_path):
    def forward(x):
        return F.layer_norm(x, (16,)).clamp(0, 1).sum(1).add(1, alpha=2).softmax(0)[1:].unsqueeze(0).triu(1)

    def damage(entries):
        for node in graph_of(entries)["nodes"]:
            for named in node["inputs"][1:]:
                named["arg"] = odd

    path = edited(export(tmp_path / "m.pt2", forward, X), tmp_path / "odd.pt2", damage)
    assert len(proofs(path, (0, 1))) == 1


def _updated_in_place(x):
    y = x.exp()
    y += 1
    return y.log_()


UNSTABLE = {
    "stable-log-softmax": lambda x: x.softmax(-1).log(),
    "stable-log-sigmoid": lambda x: (x * 2).sigmoid().log(),
    "stable-log-complement": lambda x: (1 - (x * 3).sigmoid()).log(),
    "stable-softplus": lambda x: (x * 4).exp().log1p() + _updated_in_place(x * 5),
    "stable-softmax": lambda x: x.exp() / x.exp().sum(0, keepdim=True),
    "stable-log-sum-exp": lambda x: (x * 6).exp().sum(-1).log(),
    "stable-variance": lambda x: (x.square().mean(-1) - x.mean(-1) ** 2 + 1e-5).rsqrt(),
    "stable-arc": lambda x: (F.normalize(x) @ F.normalize(W).T).acos(),
    "stable-masked-row": lambda x: x.masked_fill(x < 0, -torch.inf).softmax(-1),
}


def test_stabilize_mends_each_formula_and_leaves_the_rest(tmp_path):
    def forward(x):
        return *(formula(x) for formula in UNSTABLE.values()), x.abs().log1p(), x.tanh().softmax(-1).log()

    path, output = export(tmp_path / "m.pt2", forward, X, dynamic=[{0: Dim("n")}]), tmp_path / "out.pt2"
    assert not any(proofs(path, (-100, 100))[: len(UNSTABLE)])
    report = graphopt.rewrite(path, output, stabilize=True, range={NAME: (-100, 100)}, verify=False)
    assert {rule for rule in report.rules if rule.startswith("stable-")} == UNSTABLE.keys()
    assert all(proofs(output, (-100, 100))) and recorded(read(output)).stabilize
    assert (calls(output)["log1p"], calls(output)["log"]) == (1, 1)
    same(module_of(output)(X), forward(X), rtol=1e-4, atol=1e-4)
    assert all(y.isfinite().all() for y in module_of(output)((X * 2 - 1).sign() * 100))


def test_stabilize_names_what_it_cannot_reach(tmp_path):
    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x.softmax(-1).log()

    report = graphopt.rewrite(export(tmp_path / "m.pt2", forward, X), stabilize=True, verify=False)
    assert any("--stabilize cannot reach" in note for note in report.notes)


def _guarded(x):
    hidden = x * 2
    view = hidden[0]
    hidden.relu_()
    safe = x.tanh().nan_to_num(), torch.where((y := x.sin()).isnan(), 0, y)
    return view + 1, x.relu(), x.log().relu(), x.log().nan_to_num(), *safe


def test_idle_guards_go_only_with_a_range(tmp_path):
    path, output = export(tmp_path / "m.pt2", _guarded, X), tmp_path / "out.pt2"
    graphopt.rewrite(path, output, sanitize_relu=True, verify=False)
    assert (calls(output)["nan_to_num"], calls(output)["nan_to_num_"], calls(output)["isnan"]) == (4, 1, 1)
    assert recorded_ranges(read(output)) == {}
    report = graphopt.rewrite(path, output, sanitize_relu=True, range={NAME: (-3, 3)}, verify=False)
    assert (calls(output)["nan_to_num"], calls(output)["nan_to_num_"], calls(output)["isnan"]) == (2, 0, 0)
    assert "left out 2 guards" in json.dumps(report.notes) and "Removed 2 calls" in json.dumps(report.notes)
    assert recorded_ranges(read(output)) == {NAME: (-3, 3)}
    same(module_of(output)(X - 0.5), tuple(y.nan_to_num() for y in _guarded(X - 0.5)))


def test_a_guard_stays_if_its_operand_is_written_to_before_it(tmp_path):
    def forward(x):
        y = x * 2
        y[0].log_()
        return y.nan_to_num()

    graphopt.rewrite(export(tmp_path / "m.pt2", forward, X), range={NAME: (-3, 3)}, verify=False)
    assert calls(tmp_path / "m.opt.pt2")["nan_to_num"] == 1


def test_an_infinity_that_is_cast_and_then_discarded_does_no_harm(tmp_path):
    def buckets(x):
        distance = torch.arange(16.0)
        return x + torch.where(distance < 4, 0, distance.log().to(torch.int64))

    report = graphopt.verify(export(tmp_path / "m.pt2", buckets, X), range={NAME: (0, 1)})
    assert (report.status, report.finite) == ("verified", "proved")
