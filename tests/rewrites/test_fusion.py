"""Fusions on what PyTorch's exporter really writes."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from models import f32, ops, parse, rand, run, session, write

import graphopt


def exported(function, *inputs, opset=14):
    class Wrapper(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    names = [f"x{k}" for k in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Wrapper(), tuple(map(torch.from_numpy, inputs)), file := io.BytesIO(), dynamo=False,
            opset_version=opset, input_names=names, dynamic_axes={name: {0: "batch"} for name in names},
        )  # fmt: skip
    return onnx.load_from_string(file.getvalue()), dict(zip(names, inputs, strict=True))


def fused(model, feed):
    result = graphopt.optimize(model, verify=False, opset=23)
    onnx.checker.check_model(result, full_check=True)
    np.testing.assert_allclose(run(result, **feed)[0], run(model, **feed)[0], rtol=1e-4, atol=1e-5)
    return result


F = torch.nn.functional
W, B = torch.from_numpy(rand(8)), torch.from_numpy(rand(8, seed=1))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (F.gelu, "Gelu"),
        (lambda x: F.gelu(x, approximate="tanh"), "Gelu"),
        (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), "Gelu"),
        (lambda x: x * F.relu6(x + 3) / 6, "HardSwish"),
        (lambda x: x * F.hardsigmoid(x), "HardSwish"),
        (F.mish, "Mish"),
        (lambda x: F.layer_norm(x, (8,), W, B), "LayerNormalization"),
        (lambda x: W * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)), "RMSNormalization"),
    ],
)
def test_one_operator_is_left(function, op):
    assert ops(fused(*exported(function, rand(2, 3, 8)))) == [op]


def llama_attention(q, k, v, mask):
    batch = q.shape[0]
    q, k, v = (t.view(batch, 5, -1, 4).transpose(1, 2) for t in (q, k, v))
    angles = torch.arange(10.0).view(1, 1, 5, 2).repeat(1, 1, 1, 2)
    q, k = (t * angles.cos() + torch.cat((-t[..., 2:], t[..., :2]), -1) * angles.sin() for t in (q, k))
    k, v = (t[:, :, None].expand(batch, 2, 2, 5, 4).reshape(batch, 4, 5, 4) for t in (k, v))
    return (torch.softmax(q @ k.transpose(2, 3) * 0.5 + mask, -1) @ v).transpose(1, 2).reshape(batch, 5, 16)


@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_attention_keeps_fully_masked_rows(fill):
    mask = np.triu(np.full((2, 1, 5, 5), fill, np.float32), 1)
    mask[0, 0, :, :2] = fill  # padded on the left, so the first two rows see nothing
    result = fused(*exported(llama_attention, rand(2, 5, 16), rand(2, 5, 8), rand(2, 5, 8, seed=1), mask))
    assert [
        op for op in ops(result) if op in ("Attention", "RotaryEmbedding", "Transpose", "MatMul", "Reshape")
    ] == [
        "RotaryEmbedding",
        "RotaryEmbedding",
        "Attention",
    ]


def test_rotation_with_unequal_halves_stays():
    angles = torch.arange(20.0).view(5, 4)
    function = lambda t: t * angles.cos() + torch.cat((-t[..., 2:], t[..., :2]), -1) * angles.sin()  # noqa: E731
    assert "RotaryEmbedding" not in ops(fused(*exported(function, rand(2, 3, 5, 4))))


def test_report_says_which_opset_fuses_more(encoder):
    (note,) = graphopt.rewrite(encoder, verify=False, dry_run=True).notes
    assert note.startswith("--opset 23 would fuse more")
    assert graphopt.rewrite(encoder, verify=False, dry_run=True, opset=23).notes == ()


def test_onnxruntime_is_not_led_to_its_slow_skip_layer_norm(encoder, tmp_path):
    import onnxruntime as ort

    def kernels(**options):
        graphopt.rewrite(encoder, path := tmp_path / "out.onnx", verify=False, **options)
        settings = ort.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = str(tmp_path / "ort.onnx"), 4
        ort.InferenceSession(path, settings)
        return ops(onnx.load(tmp_path / "ort.onnx"))

    assert "SkipLayerNormalization" in kernels()
    assert "SkipLayerNormalization" not in kernels(select="default,withhold-shapes")


def test_opset_stops_where_onnxruntime_would_lose_a_kernel(tmp_path):
    path = write(
        tmp_path, parse("(float[2] x) => (float[2] y) { r = RandomNormalLike(x)  y = Mul(r, k) }", k=f32(2))
    )
    report = graphopt.rewrite(path, opset=23, verify=False)
    assert "opset 21, not 23" in report.notes[0]
    assert session(report.output).run(None, {"x": rand(2)})[0].shape == (2,)
