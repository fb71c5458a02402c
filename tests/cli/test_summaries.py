"""Summaries answer the user's question, and say nothing that is not so."""

import pytest
from models import f32, parse, rand, write

import graphopt

NORM = "m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  q = Mul(d, d)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, eps)  s = Sqrt(e)  y = Div(d, s)"


def notes(tmp_path, model, **options):
    return " ".join(graphopt.rewrite(write(tmp_path, model), **options).notes)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("(float16[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }", True),
        ("(float[2] a) => (float[2] y) { [same] t = Sin(a)  [same] y = Cos(t) }", True),
        ("(float[2] a) => (float[2] y) { t = Identity(a)  y = Cos(t) }", False),
    ],
)
def test_a_model_that_did_not_load_is_said_to_load_now(tmp_path, text, said):
    assert (
        "The result loads in onnxruntime, and the original does not" in notes(tmp_path, parse(text))
    ) == said


def test_a_users_rule_that_never_fired_is_named(tmp_path):
    (rules := tmp_path / "my.rules").write_text("busy: Neg(Neg(x)) => x\nidle: Abs(Abs(x)) => Abs(x)\n")
    model = parse("(float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(a)  y = Sin(b) }")
    assert notes(tmp_path, model, rules=rules, verify=False) == "Your rule idle never fired."


def test_the_opset_hint_is_given_only_if_following_it_works(tmp_path):
    text = "(float[n,8] x, float[1,1,w] image, float[3] k) => (float[n,8] y, float[1,1,?] z) {{ {} {} }}"
    movable, stuck = (
        parse(text.format(NORM, rest), opset=10, ir=5, eps=f32(1e-5))
        for rest in ("z = Neg(image)", "z = Resize(image, k)")
    )
    assert notes(tmp_path, movable, verify=False).startswith("--opset 17 would fuse more, in 1 place")
    assert graphopt.rewrite(write(tmp_path, movable), opset=17).nodes_after == 2
    with pytest.raises(graphopt.UsageError):
        graphopt.rewrite(write(tmp_path, stuck), opset=17)
    assert notes(tmp_path, stuck, verify=False) == ""


def test_no_higher_opset_is_suggested_to_one_who_asked_for_a_lower(tmp_path):
    model = parse(f"(float[n,8] x) => (float[n,8] y) {{ {NORM} }}", opset=15, eps=f32(1e-5))
    assert notes(tmp_path, model, opset=13, verify=False) == ""


def test_a_regions_error_is_not_shown_as_the_outputs(cli, tmp_path):
    steps = " ".join(f"a{k} = Mul(s{k}, gain)  s{k + 1} = Sin(a{k})" for k in range(12))
    text = f"(float[64] x) => (float[64] s12) {{ g = MatMul(x, w)  m = Tanh(g)  h = Mul(m, p)  s0 = Mul(h, q)  {steps} }}"
    path = write(tmp_path, parse(text, p=f32(0.3), q=f32(0.7), gain=f32(9), w=rand(64, 64) / 8))
    report = graphopt.rewrite(path)
    assert report.status == "verified" and report.region_error < 1e-6 and report.max_error > 0.1
    assert "verified: region by region, not at the outputs" in cli("rewrite", path).err


def test_a_conversion_is_not_shown_as_a_saving(cli, tmp_path):
    torch = pytest.importorskip("torch")
    net = type("Net", (torch.nn.Module,), {"forward": lambda _, x: (x * 2 * 3).tanh()})()
    torch.export.save(torch.export.export(net, (torch.ones(3),)), tmp_path / "in.pt2")
    summary = cli("rewrite", tmp_path / "in.pt2", "-o", tmp_path / "out.onnx", "--no-verify").err
    assert "3 PyTorch calls converted to 2 ONNX nodes" in summary and "aten" not in summary
