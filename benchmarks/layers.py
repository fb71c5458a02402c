"""Export PyTorch layers and small networks with both exporters, as cases for `deploy.py`.

    python benchmarks/layers.py DIR [START_OF_NAME]

A case is NAME.onnx with input sets NAME.0.npz and NAME.1.npz. The batch is dynamic wherever the exporter
allows it.
"""

import contextlib
import io
import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

IMAGE, SIGNAL, VOLUME, TOKENS, ROWS = (4, 10, 12), (4, 20), (2, 4, 6, 6), (6, 16), (16,)


class Call(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def first(layer):
    return Call(lambda x, part: part(x)[0], layer)


def heads(x):
    return x.reshape(x.shape[0], 6, 4, 4).transpose(1, 2)


def masked_attention(x, q, k, v):
    scores = heads(q(x)) @ heads(k(x)).transpose(2, 3) / 2
    weights = (scores + (x[:, None, None, :, 0] < -1).float() * -1e4).softmax(-1)
    return (weights @ heads(v(x))).transpose(1, 2).reshape(x.shape[0], 6, 16)


def rotary(x):
    angles = torch.arange(6.0)[:, None] * torch.tensor([1.0, 0.1]).repeat(2)
    x = heads(x)
    return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()


def grid(x):
    return x[:, :2].permute(0, 2, 3, 1).tanh() * 1.1


def cases():
    """By name: the layer, and the shape of one element of its batch."""
    on_images = {
        "conv-same": nn.Conv2d(4, 6, 4, padding="same"),
        "conv-circular": nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"),
        "conv-reflect": nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=2, padding_mode="reflect"),
        "conv-transpose": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        "max-pool-ceil": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "max-pool-ceil-last": nn.MaxPool2d(2, 3, ceil_mode=True),
        "max-pool-dilated": nn.MaxPool2d(2, 1, dilation=2),
        "average-pool-ceil": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "average-pool-uncounted": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "adaptive-average": nn.AdaptiveAvgPool2d((5, 4)),
        "adaptive-max": nn.AdaptiveMaxPool2d(1),
        "lp-pool": nn.LPPool2d(2, 2),
        "unpool": Call(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
        "group-norm": nn.GroupNorm(2, 4),
        "instance-norm": nn.InstanceNorm2d(4, affine=True),
        "local-response": nn.LocalResponseNorm(3),
        "layer-norm-image": nn.LayerNorm([10, 12]),
        "prelu": nn.PReLU(4),
        "pixel-shuffle": nn.PixelShuffle(2),
        "pixel-unshuffle": nn.PixelUnshuffle(2),
        "unfold": nn.Unfold(3, padding=1, stride=2),
        "fold": nn.Sequential(nn.Unfold(2), nn.Fold((10, 12), 2)),
        "pad-replicate": nn.ReplicationPad2d((1, 2, 0, 1)),
        "pad-negative": Call(lambda x: F.pad(x, (-1, 2, 1, -2), value=0.5)),
        "nearest": nn.Upsample(scale_factor=2),
        "nearest-odd": nn.Upsample(size=(7, 17)),
        "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
        "bilinear-corners": nn.Upsample(size=(15, 7), mode="bilinear", align_corners=True),
        "bilinear-shrink": nn.Upsample(scale_factor=0.6, mode="bilinear"),
        "bicubic": nn.Upsample(scale_factor=1.5, mode="bicubic"),
        "antialias": Call(lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True)),
        "grid-sample": Call(lambda x: F.grid_sample(x, grid(x), align_corners=False)),
        "grid-sample-border": Call(
            lambda x: F.grid_sample(x, grid(x), padding_mode="border", align_corners=True)
        ),
        "affine-grid": Call(
            lambda x: F.affine_grid(x[:, 0, :2, :3], [x.shape[0], 1, 5, 6], align_corners=False)
        ),
        "flip-roll": Call(lambda x: x.flip(2, 3).roll((1, -2), (2, 3))),
        "softmax-channels": nn.Softmax(1),
    }
    on_signals = {
        "linear-1d": nn.Upsample(scale_factor=2, mode="linear"),
        "nearest-1d": nn.Upsample(scale_factor=3),
        "conv-transpose-1d": nn.ConvTranspose1d(4, 4, 4, 2, 1),
        "max-pool-1d": Call(lambda x: F.max_pool1d(x, 3, 2, return_indices=True)[1].float()),
        "stft": Call(lambda x: torch.stft(x[:, 0], 8, 2, window=torch.hann_window(8), return_complex=False)),
        "rfft": Call(lambda x: torch.view_as_real(torch.fft.rfft(x))),
        "windows": Call(lambda x: x.unfold(2, 4, 2)),
    }
    on_volumes = {
        "trilinear": nn.Upsample(scale_factor=2, mode="trilinear"),
        "conv-3d": nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.BatchNorm3d(4), nn.MaxPool3d(2)),
    }
    on_tokens = {
        "lstm": first(nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True)),
        "gru": first(nn.GRU(16, 8, batch_first=True)),
        "rnn-relu": first(nn.RNN(16, 8, nonlinearity="relu", batch_first=True)),
        "attention": Call(lambda x, part: part(x, x, x)[0], nn.MultiheadAttention(16, 4, batch_first=True)),
        "attention-causal": Call(lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True)),
        "attention-masked": Call(masked_attention, *(nn.Linear(16, 16) for _ in range(3))),
        "encoder": nn.TransformerEncoderLayer(16, 4, 32, activation="gelu", batch_first=True),
        "decoder": Call(
            lambda x, part: part(x, x[:, :4]), nn.TransformerDecoderLayer(16, 4, 32, batch_first=True)
        ),
        "rms-norm": nn.RMSNorm(16),
        "rotary": Call(rotary),
        "einsum": Call(lambda x: torch.einsum("bid,bjd->bij", x, x)),
        "einsum-sum": Call(lambda x: torch.einsum("bij,bkl->bik", x, x)),
        "triu": Call(lambda x: x.transpose(1, 2).triu(1) + x.transpose(1, 2).tril(-2)),
        "cumsum": Call(lambda x: x.cumsum(1)),
        "cumprod": Call(lambda x: x.cumprod(1)),
        "gather": Call(lambda x: x.gather(2, x[:, :4].argmax(2, keepdim=True))),
        "index": Call(lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)]),
        "scatter": Call(lambda x: x.scatter(2, x.argmax(2, keepdim=True), 0.0)),
        "scatter-add": Call(lambda x: x.scatter_add(1, (x > 0).long(), x)),
        "assign": Call(lambda x: torch.cat([x.clone().index_fill(1, torch.tensor([1, -1]), 2.0), x], 1)),
        "cdist": Call(lambda x: torch.cdist(x, x + 1)),
        "repeat": Call(lambda x: x.repeat_interleave(2, 1).repeat(1, 1, 2)),
        "chunk": Call(lambda x: x.chunk(3, 2)[2] * x.split([4, 12], 2)[0]),
        "diagonal": Call(lambda x: x.diagonal(0, 1, 2)),
        "unbind": Call(lambda x: torch.stack(x.unbind(1)[::2], 2)),
        "statistics": Call(lambda x: x.std(1) + x.var(1) + x.prod(1) + x.norm(1, 1) + x.amin(1)),
    }
    activations = (
        "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish LogSigmoid Mish SELU SiLU Softshrink Softsign"
    )
    on_rows = {name.lower(): getattr(nn, name)() for name in activations.split()} | {
        "gelu-tanh": nn.GELU("tanh"),
        "celu-alpha": nn.CELU(2.0),
        "softplus": Call(lambda x: F.softplus(x * 100)),
        "log-softmax": Call(lambda x: F.log_softmax(x * 100, 1)),
        "log-sum-exp": Call(lambda x: (x * 100).logsumexp(1)),
        "normalize": Call(lambda x: F.normalize(x) * F.cosine_similarity(x, x + 1)[:, None]),
        "nan-to-num": Call(lambda x: torch.nan_to_num(x.log() / (x > 1), 0.5, 7.0, -7.0)),
        "is-finite": Call(lambda x: (x.log() / (x < 1)).isfinite()),
        "remainder": Call(lambda x: x % 0.75 + x.fmod(0.75) + x // 0.75),
        "integers": Call(lambda x: (x * 9).long() % 4 + (x * 9).long() // 4),
        "round": Call(lambda x: x.round() + x.sign() + x.trunc()),
        "atan2": Call(lambda x: torch.atan2(x, x.flip(1)) + x.expm1() + x.abs().log1p()),
        "logic": Call(
            lambda x: torch.where(((x > 0) ^ (x < 1)) | (x == x.flip(1)), x, -x) * (x > 1).any(1, True)
        ),
        "argmax": Call(lambda x: x.argmax(1) + 1),
        "sort": Call(lambda x: x.sort(1)[0][:, :3] + x.topk(3, 1)[1]),
        "one-hot": Call(lambda x: F.one_hot(x.argmax(1), 16).float()),
        "embedding": Call(lambda x, part: part((x.abs() * 2).long().clamp(0, 9)), nn.Embedding(10, 4)),
        "bilinear-form": Call(lambda x, part: part(x, x), nn.Bilinear(16, 16, 3)),
        "masked-select": Call(lambda x: x[x > 0]),
        "cross-entropy": Call(lambda x: F.cross_entropy(x, x.argmin(1), reduction="none")),
        "size": Call(lambda x: x.sum(1) / x.shape[0] + torch.arange(x.shape[0])),
    }
    groups = (
        (on_images, IMAGE),
        (on_signals, SIGNAL),
        (on_volumes, VOLUME),
        (on_tokens, TOKENS),
        (on_rows, ROWS),
    )
    return {name: (layer, shape) for layers, shape in groups for name, layer in layers.items()}


def networks():
    """Small random configurations of real architectures.

    Those for text get their tokens and mask from the input.
    """
    import transformers

    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    text = small | {"vocab_size": 50, "pad_token_id": 0}
    patches = small | {"image_size": 32, "patch_size": 8}
    on_text = {
        "Bert": text,
        "DebertaV2": text | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
        "Llama": text | {"num_key_value_heads": 2, "use_cache": False},
        "GPT2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 50, "use_cache": False},
        "Bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "vocab_size": 50, "use_cache": False},
        "MPNet": text,
    }
    on_images = {
        "Dinov2": patches | {"image_size": 56},
        "Swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4},
        "ConvNext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
        "MobileNetV2": {"depth_multiplier": 0.25, "initializer_range": 0.3},
        "Segformer": {"hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1, 1, 2, 2], "depths": [1] * 4},
    }
    convolutions = {
        "conv_dim": [32] * 2,
        "conv_stride": [5, 2],
        "conv_kernel": [10, 3],
        "num_conv_pos_embeddings": 8,
    }

    def on_tokens(x, model):
        return model(input_ids=(x.abs() * 9).long().clamp(2, 49), attention_mask=(x > -1).long())[0]

    found = {}
    for configs, call, shape in (
        (on_text, on_tokens, (12,)),
        (on_images, lambda x, model: model(x)[0], (3, 32, 32)),
        ({"Wav2Vec2": small | convolutions}, lambda x, model: model(x)[0], (200,)),
    ):
        for name, config in configs.items():
            model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**config))
            found[f"network-{name.lower()}"] = Call(call, model), shape
    return found


def export(layer, inputs, path, dynamo):
    """Whether the exporter gives a model that onnxruntime runs on both batch sizes."""
    sizes = (
        {"dynamic_shapes": ({0: "batch"},)}
        if dynamo
        else {"dynamic_axes": {"x": {0: "batch"}}, "opset_version": 18}
    )
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            torch.onnx.export(
                layer, (inputs[0],), path, input_names=["x"], dynamo=dynamo, external_data=False, **sizes
            )
        session = onnxruntime.InferenceSession(path)
        return all(session.run(None, {"x": x.numpy()}) for x in inputs)
    except Exception:  # the errors of the exporters and of onnxruntime share no other base class
        path.unlink(missing_ok=True)
        return False


def main(folder, start=""):
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    logging.disable()
    onnxruntime.set_default_logger_severity(4)
    torch.manual_seed(0)
    for name, (layer, shape) in (cases() | networks()).items():
        inputs = [torch.randn(batch, *shape) for batch in (2, 3)]
        for exporter in ("script", "dynamo") * name.startswith(start):
            path = folder / f"{name}-{exporter}.onnx"
            if export(layer.eval(), inputs, path, exporter == "dynamo"):
                for k, x in enumerate(inputs):
                    np.savez(path.with_suffix(f".{k}.npz"), x=x.numpy())
            else:
                print(f"{path.stem}: no model that onnxruntime runs")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:3])
