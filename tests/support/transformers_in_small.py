"""Small transformers that compute attention as the Hugging Face families do, exported by PyTorch."""

import io
import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional as F

WORDS, WIDTH, HEADS, SIZE = 96, 48, 4, 12


@dataclass(frozen=True)
class Family:
    groups: int = HEADS
    #: How many features of each head are rotated.
    turned: int = 0
    has_bias: bool = False
    norms_heads: bool = False
    #: Whether neighbouring features turn together, and whether that is done before the heads are moved.
    turns_pairs: bool = False
    turns_early: bool = False
    #: "sdpa", "added", "filled", "capped", "scaled" or "folded".
    masking: str = "sdpa"
    dtype: torch.dtype = torch.float32


FAMILIES = {
    "llama": Family(groups=2, turned=SIZE),
    "llama-eager": Family(groups=2, turned=SIZE, masking="added"),
    "llama-half": Family(groups=2, turned=SIZE, masking="added", dtype=torch.float16),
    "qwen2": Family(groups=2, turned=SIZE, has_bias=True),
    "gemma3": Family(groups=1, turned=SIZE, norms_heads=True),
    "gemma2": Family(groups=2, turned=SIZE, masking="capped"),
    "phi": Family(turned=4, has_bias=True),
    "gpt2": Family(has_bias=True, masking="filled"),
    "glm": Family(groups=2, turned=8, turns_pairs=True),
    "codegen": Family(turned=4, turns_pairs=True, turns_early=True, masking="scaled"),
}


def attend(q, k, v, keep, masking):
    if masking == "sdpa":
        return F.scaled_dot_product_attention(q, k, v, keep)
    lowest = torch.finfo(q.dtype).min
    added = torch.where(keep, torch.tensor(0, dtype=q.dtype), lowest)
    if masking == "scaled":
        return torch.softmax((q @ k.transpose(2, 3) + added) / 4, -1) @ v
    if masking == "folded":
        return attend_folded(q, k, v, added)
    scores = q @ k.transpose(2, 3) * SIZE**-0.5
    if masking == "capped":
        scores = torch.tanh(scores / 3) * 3
    scores = scores.masked_fill(~keep, lowest) if masking == "filled" else scores + added
    return torch.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ v


def attend_folded(q, k, v, mask):
    (batch, _, length, _), total = q.shape, k.shape[2]
    q, k, v = (t.reshape(batch * HEADS, -1, SIZE) for t in (q, k, v))
    scores = (torch.bmm(q * 0.5, k.transpose(1, 2)) * 0.75).view(batch, HEADS, length, total) + mask
    weights = torch.softmax(scores.view(batch * HEADS, length, total), -1)
    return torch.bmm(weights, v).view(batch, HEADS, length, SIZE)


class Chat(nn.Module):
    """One layer of a decoder with a cache, and with its embedding table as its last layer."""

    def __init__(self, family):
        super().__init__()
        self.family, self.table = family, nn.Embedding(WORDS, WIDTH)
        counts = (HEADS, family.groups, family.groups)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, n * SIZE, family.has_bias) for n in counts)
        self.gain = nn.Parameter(torch.rand(SIZE) + 0.5)

    def rotated(self, x, positions, heads_axis):
        if not (turned := self.family.turned):
            return x
        rates = (0.3 ** torch.arange(turned // 2))[None, :, None].expand(positions.shape[0], -1, 1)
        angles = (rates @ positions[:, None].float()).transpose(1, 2)
        part = x[..., :turned] if turned < SIZE else x
        if self.family.turns_pairs:
            angles = torch.stack((angles, angles), -1).flatten(-2)
            partners = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
        else:
            angles = torch.cat((angles, angles), -1)
            partners = torch.cat((-part[..., turned // 2 :], part[..., : turned // 2]), -1)
        cos, sin = (f(angles).to(x.dtype).unsqueeze(heads_axis) for f in (torch.cos, torch.sin))
        part = part * cos + partners * sin
        return torch.cat((part, x[..., turned:]), -1) if turned < SIZE else part

    def forward(self, ids, mask, positions, past_keys, past_values):
        (batch, length), family, x = ids.shape, self.family, self.table(ids)
        x = x if family.turned else x + self.table(positions)
        q, k, v = (p(x).view(batch, length, p.out_features // SIZE, SIZE) for p in self.projections)
        if family.turns_early:
            q, k = (self.rotated(t, positions, 2) for t in (q, k))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if family.norms_heads:
            q, k = (t * torch.rsqrt(t.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain for t in (q, k))
        if not family.turns_early:
            q, k = (self.rotated(t, positions, 1) for t in (q, k))
        keys, values = torch.cat((past_keys, k), -2), torch.cat((past_values, v), -2)
        total, each = keys.shape[2], HEADS // family.groups
        places = torch.arange(total)
        keep = (places <= torch.arange(past_keys.shape[2], total)[:, None]) & mask.bool()[:, None, None]
        k, v = (
            t[:, :, None].expand(batch, family.groups, each, total, SIZE).reshape(batch, HEADS, total, SIZE)
            for t in (keys, values)
        )
        y = attend(q, k, v, keep, family.masking)
        return (x + y.transpose(1, 2).reshape(batch, length, WIDTH)) @ self.table.weight.T, keys, values


def chat_inputs(family, batch=2, length=3, past=2, padding=0):
    """With `padding`, the first row starts with that many positions that no query may see."""
    rng, dtype = np.random.default_rng(0), str(family.dtype).removeprefix("torch.")
    mask = np.ones((batch, past + length), np.int64)
    mask[:1, :padding] = 0
    return {
        "ids": rng.integers(0, WORDS, (batch, length)),
        "attention_mask": mask,
        "positions": np.maximum(mask.cumsum(1) - 1, 0)[:, past:],
        **{
            f"past_{n}": rng.normal(size=(batch, family.groups, past, SIZE)).astype(dtype)
            for n in ("keys", "values")
        },
    }


def exported(module, feed, axes, dynamo=False):
    arguments, names = tuple(map(torch.from_numpy, feed.values())), [*feed]
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(
                module, arguments, input_names=names, dynamic_shapes=axes, verbose=False
            ).model_proto
        dynamic = dict(zip(names, axes, strict=True))
        torch.onnx.export(module, arguments, file := io.BytesIO(), dynamo=False, opset_version=17, input_names=names, dynamic_axes=dynamic)  # fmt: skip
    return onnx.load_from_string(file.getvalue())


@cache
def chat_model(name, dynamo=False):
    torch.manual_seed(0)
    family, tokens, past = FAMILIES[name], {0: "batch", 1: "length"}, {0: "batch", 2: "past"}
    axes = (tokens, {0: "batch", 1: "total"}, tokens, past, past)
    return exported(Chat(family).to(family.dtype).eval(), chat_inputs(family, 3, 4, 5), axes, dynamo)


class Encoder(nn.Module):
    """Attention over a float input. With `crosses`, the keys and values come from a second one."""

    def __init__(self, masking, crosses):
        super().__init__()
        self.masking, self.crosses = masking, crosses
        self.projections, self.norm = (
            nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)),
            nn.LayerNorm(WIDTH),
        )

    def forward(self, x, other, mask):
        sources = (x, *[other if self.crosses else x] * 2)
        q, k, v = (
            p(t).view(*t.shape[:2], HEADS, SIZE).transpose(1, 2)
            for p, t in zip(self.projections, sources, strict=True)
        )
        y = attend(q, k, v, mask.bool()[:, None, None], self.masking)
        return self.norm(x + y.transpose(1, 2).reshape(*x.shape[:2], WIDTH)) + other.sum() * 0


def encoder_inputs(batch=2, length=3, keys=3):
    rng = np.random.default_rng(0)
    x, other = (rng.normal(size=(batch, n, WIDTH)).astype(np.float32) for n in (length, keys))
    mask = np.ones((batch, keys), np.int64)
    mask[:1] = 0
    return {"x": x, "other": other, "attention_mask": mask}


@cache
def encoder_model(masking, crosses=False):
    torch.manual_seed(0)
    tokens, keys = ({0: "batch", 1: name} for name in ("length", "keys" if crosses else "length"))
    return exported(Encoder(masking, crosses).eval(), encoder_inputs(), (tokens, keys, keys))
