"""A conversion to float16 stays finite over the range that the user gave, and says whether that is proved."""

import numpy as np
import pytest
from checks import share_the_worker
from models import f32, i64, parse, rand, write

import graphopt

SIZE, BINS, LENGTH = 64, 33, 512
PCM = {"x": (-32768, 32767)}
_ANGLES = 2 * np.pi * np.outer(np.arange(BINS), np.arange(SIZE)) / SIZE
COS, SIN = (f32(wave(_ANGLES) * np.hanning(SIZE)) for wave in (np.cos, np.sin))
MEL = f32(np.maximum(0, 1 - abs(np.arange(BINS)[:, None] - np.linspace(2, 30, 8)) / 4))
BY_CONV = """re = Conv<strides=[32]>(s, cos) im = Conv<strides=[32]>(s, sin)
    a = Mul(re, re) b = Mul(im, im) t = Add(a, b) power = Transpose<perm=[0, 2, 1]>(t)"""
BY_MATMUL = """frames = Reshape(s, shape) re = MatMul(frames, cos_t) im = MatMul(frames, sin_t)
    a = Pow(re, two) b = Pow(im, two) power = Add(a, b)"""
RAW, SCALED = "s = Identity(x)", "s = Div(x, scale)"
EMPHASIS = "s = Conv<pads=[1, 0]>(x, emphasis)"
RMS = "q = Mul(x, x) m = ReduceMean(q, last) e = Add(m, tiny) r = Sqrt(e) s = Div(x, r)"
STANDARD = """u = ReduceMean(x, last) c = Sub(x, u) q = Mul(c, c) m = ReduceMean(q, last)
    e = Add(m, tiny) r = Sqrt(e) s = Div(c, r)"""
FLOOR = "mel = MatMul(power, bank) f = Max(mel, tiny) l = Log(f)"
EPSILON = "mel = MatMul(power, bank) f = Add(mel, tiny) l = Log(f)"
MAGNITUDE = "g = Sqrt(power) mel = MatMul(g, bank) f = Clip(mel, tiny) l = Log(f)"


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    share_the_worker(monkeypatch)


def front_end(*steps):
    constants = {
        "cos": COS[:, None], "sin": SIN[:, None], "cos_t": COS.T.copy(), "sin_t": SIN.T.copy(), "bank": MEL,
        "shape": i64([1, -1, SIZE]), "last": i64([-1]), "two": f32(2), "tiny": f32(1e-10), "scale": f32(32768),
        "emphasis": f32([[[-0.97, 1]]]), "w": rand(8, 8) / 4,
    }  # fmt: skip
    body = " ".join(steps)
    used = {name: array for name, array in constants.items() if f" {name})" in body or name == "w"}
    return parse(f"(float[1, 1, {LENGTH}] x) => (float[1, ?, 8] y) {{ {body} y = MatMul(l, w) }}", **used)


def signals():
    time = np.arange(LENGTH)
    waves = [np.where(np.sin(time * step + 0.1) > 0, 32767, -32768) for step in (0, 0.2, 1, np.pi)]
    waves += [0 * time, time == 100, 32767 * (time == 100), 32767 * np.sin(time)]
    return [{"x": f32(wave).reshape(1, 1, -1)} for wave in waves]


@pytest.mark.parametrize(
    "steps",
    [
        (RAW, BY_CONV, FLOOR),
        (SCALED, BY_MATMUL, EPSILON),
        (EMPHASIS, BY_MATMUL, MAGNITUDE),
        (RMS, BY_CONV, EPSILON),
        (STANDARD, BY_CONV, FLOOR),
    ],
    ids=["raw", "scaled", "emphasis", "rms", "standard"],
)
def test_audio_front_end_is_finite_over_its_range(tmp_path, steps):
    report = graphopt.rewrite(write(tmp_path, front_end(*steps)), dtype="float16", range=PCM)
    assert report.status == "verified", report.reason
    assert "'x' from -32768 to 32767" in report.assumed
    assert any(note.startswith("Overflow is ruled out") for note in report.notes), report.notes
    assert report.rules["to-float16"]
    after = graphopt.verify(report.output, inputs=signals(), range=PCM)
    assert (after.status, after.finite) == ("verified", "proved"), after.reason


def test_without_a_range_overflow_is_only_not_seen(tmp_path):
    path = write(tmp_path, front_end(RAW, BY_CONV, FLOOR))
    report = graphopt.rewrite(path, dtype="float16")
    assert any("not ruled out" in note and "--range x=" in note for note in report.notes)
    assert graphopt.verify(path, report.output, range=PCM).status == "mismatch"


def test_loose_bounds_keep_no_deep_network_in_float32(tmp_path):
    layers = " ".join(f"m{k} = MatMul(h{k}, w{k}) h{k + 1} = Relu(m{k})" for k in range(10))
    weights = {f"w{k}": rand(64, 64, seed=k) / 6 for k in range(10)}
    model = parse(f"(float[4, 64] h0) => (float[4, 64] h10) {{ {layers} }}", **weights)
    report = graphopt.rewrite(write(tmp_path, model), dtype="float16", range={"h0": (-3, 3)})
    assert report.status == "verified"
    assert any(note.startswith("Converted 20 of 20") for note in report.notes), report.notes
    assert any("not seen, but is not ruled out, first at MatMul" in note for note in report.notes)
