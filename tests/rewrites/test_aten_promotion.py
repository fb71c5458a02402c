"""Mixed-type programs equal eager PyTorch once their casts are explicit, and again as ONNX."""

import numpy as np
import pytest
import torch
from programs import export, in_process, module_of, read, same  # noqa: F401

import graphopt
from graphopt.formats.onnx.load import load
from graphopt.formats.pt2.calls import is_tensor
from graphopt.rewrites.aten import promotion
from graphopt.runtimes.runtime import Runtime

generator = torch.Generator().manual_seed(0)
numbers = torch.randn(70, generator=generator, dtype=torch.float64) * 3
counts = torch.randint(1, 9, (70,), generator=generator)
INPUTS = {
    "b": numbers > 0,
    "b2": counts > 4,
    "u8": (counts * 28).to(torch.uint8),
    "i8": (numbers * 9).to(torch.int8),
    "i16": (counts * 300).to(torch.int16),
    "i32": (counts.flip(0) * numbers.sign()).to(torch.int32),
    "i64": counts,
    "mask": counts % 2,
    "f16": numbers.roll(1).half(),
    "bf16": numbers.roll(2).bfloat16(),
    "f32": numbers.roll(3).float(),
    "f64": numbers.roll(4),
    "tiny16": torch.tensor([0.001, 0], dtype=torch.float16),
    "two": torch.tensor([2, 3]),
    "half": torch.tensor([0.5, 0.5]),
    "z32": torch.tensor(0.1003),
    "z64": torch.tensor(1.0007, dtype=torch.float64),
    "zi": torch.tensor(3),
    "big": torch.tensor(1e5),
}
CASES = """
b + b2
torch.stack([i64, f32])
two ** half
tiny16 * 1e5
f64 * 0.1
(1.0 - mask) * f32
i64 + f16
f16 + bf16
u8 + i8
f16 + z64
i32 + z64
i32 + zi
u8 + 3
i64 + 0.5
b + 1
b + f32
b * b2
b * f16
f32 - f64
i16 - i32
f16 * f32
bf16 * f64
tiny16 * big
f16 * z32
z32 * f16
bf16 * z32
bf16 * 0.1003
f16 / z32
f16 / 1e5
f16 + 0.1003
f64 + 0.1
f64 / 0.3
0.1 - f64
torch.add(f32, i64, alpha=2)
torch.add(f64, f32, alpha=0.1)
torch.sub(i64, f16, alpha=4)
torch.rsub(i32, f32)
torch.rsub(i64, 2.5)
1 - f16
i64 / i32
i32 / 2
b / i64
3 / i64
torch.div(i32, i64, rounding_mode='floor')
torch.div(i32, i64, rounding_mode='trunc')
torch.div(f32, i64, rounding_mode='floor')
i32 // i64
f32 // i64
i32 % i64
f32 % i64
torch.fmod(i32, 2.5)
i64 ** 0.5
i32 ** 2
f32 ** i64
2 ** f16
2.5 ** i64
f64.abs() ** 0.1
i64.sqrt()
b.sigmoid()
i32.exp()
u8.log()
i64.rsqrt()
i8.tanh()
i64.reciprocal()
torch.atan2(i32, f32)
b.square()
i64 > f32
i32 == i64
u8 < i8
i64 >= 2.5
f16 <= f64
f16 != bf16
f64 > 0.1
b == i64
torch.logical_and(i64, f32)
torch.logical_or(b, i32)
b & i32
u8 | i16
i32 ^ i64
torch.maximum(i64, f16)
torch.minimum(u8, i8)
torch.max(f32, f64)
torch.maximum(b, b2)
i32.clamp(min=0.5)
i64.clamp(2.5, 6)
f64.clamp(-0.1, 0.7)
f16.clamp(min=f32)
torch.where(b, i64, f16)
torch.where(b, f32, z64)
torch.where(b, i32, 0.5)
torch.where(b, 0.1, f64)
f64.masked_fill(b, 0.1)
f16.masked_fill(b, z32)
torch.cat([i32, f16, b])
torch.cat([u8, i8])
torch.stack([bf16, f16], 1)
torch.addcmul(f16, f32, i64)
torch.addcdiv(f32, i32, f64)
i32.sum()
b.sum(0)
u8.cumsum(0)
i32[:5].prod()
f16.sum(dtype=torch.float32)
i64.mean(dtype=torch.float64)
f16.softmax(0, dtype=torch.float32)
i64.logsumexp(0)
f32.any()
f16.clone().add_(f32)
f32.clone().mul_(i64)
f16.clone().mul_(z32)
i32.clone().sub_(i64)
""".strip().splitlines()


def everything(*inputs):
    names = dict(zip(INPUTS, inputs, strict=True), torch=torch)
    return tuple(eval(case, names) for case in CASES)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return export(tmp_path_factory.mktemp("mixed") / "mixed.pt2", everything, *INPUTS.values())


@pytest.fixture(scope="module")
def eager():
    return dict(zip(CASES, everything(*INPUTS.values()), strict=True))


@pytest.fixture(scope="module")
def rewritten(original):
    return graphopt.rewrite(original, verify=False, ignore="rounding").output


@pytest.fixture(scope="module")
def in_torch(rewritten):
    return dict(zip(CASES, module_of(rewritten)(*INPUTS.values()), strict=True))


@pytest.fixture(scope="module")
def in_onnx(original):
    model = load(graphopt.rewrite(original, original.with_suffix(".onnx"), verify=False).output)
    arrays = [(x.float() if x.dtype is torch.bfloat16 else x).numpy() for x in INPUTS.values()]
    feed = dict(zip((port.name for port in model.graph.input_ports), arrays, strict=True))
    results = Runtime().run_model(model, [feed])[0]
    return {case: (results[p.name], p.dtype) for case, p in zip(CASES, model.graph.output_ports, strict=True)}


@pytest.mark.parametrize("case", CASES)
def test_rewritten_program_equals_eager_to_the_bit(case, in_torch, eager):
    same(in_torch[case], eager[case])


@pytest.mark.parametrize("case", CASES)
def test_converted_program_equals_eager(case, in_onnx, eager):
    (got, dtype), want = in_onnx[case], eager[case]
    assert f"torch.{dtype}" == str(want.dtype)
    steps = (
        torch.finfo(want.dtype).eps * (8 if want.element_size() > 2 else 1) if want.is_floating_point() else 0
    )
    same(torch.from_numpy(np.array(got)).to(want.dtype), want, rtol=steps)


def test_the_known_traps_have_their_right_values(in_onnx):
    assert in_onnx["two ** half"][0][0] == pytest.approx(2**0.5)
    assert in_onnx["tiny16 * 1e5"][0].tolist() == [100.0625, 0]
    assert np.array_equal(in_onnx["f64 * 0.1"][0], INPUTS["f64"].numpy() * 0.1)
    assert np.array_equal(in_onnx["b + b2"][0], (INPUTS["b"] | INPUTS["b2"]).numpy())


def mixed_calls(path):
    def types(node):
        given = [a for name, a in promotion.arguments(node).items() if name not in ("condition", "mask")]
        return {v.dtype for a in given for v in (a if isinstance(a, list) else [a]) if is_tensor(v)}

    return [node for node in read(path).graph.nodes if len(types(node)) > 1 and node.op != "copy_.default"]


def test_tensor_operands_share_one_type(original, rewritten):
    assert len(mixed_calls(original)) > 50
    assert mixed_calls(rewritten) == []


def test_the_rewrite_verifies_and_is_final(original, rewritten, tmp_path):
    report = graphopt.verify(original, rewritten)
    assert report.status == "verified", report.reason
    assert graphopt.rewrite(rewritten, tmp_path / "again.pt2", verify=False, ignore="rounding").rules == {}


def test_the_table_covers_what_torchs_own_pass_does():
    from torch.onnx._internal.fx.passes import type_promotion as theirs

    rules = theirs._GENERATED_ATEN_TYPE_PROMOTION_RULE_SET | theirs._EXTRA_TYPE_PROMOTION_RULE_SET
    names = {rule.op_name.removesuffix("_") for rule in rules}
    assert len(names) > 100
    assert names | {"pow", "stack", "rsub"} <= promotion.KINDS.keys()
