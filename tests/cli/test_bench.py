"""`graphopt bench`. The verdicts are tested on given times, never on measured ones."""

import json
import random

import numpy as np
import pytest
from models import parse, rand, write

from graphopt.timing import race
from graphopt.timing.figures import ROUNDS, compared

TEXT = "(float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w) y = Sin(a) }"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "ROUNDS", 2)
    return write(tmp_path, parse(TEXT, w=rand(8, 8)))


def times(rng, mean, spread):
    return [mean * rng.lognormvariate(0, spread) for _ in range(ROUNDS)]


@pytest.mark.parametrize("spread", [0.001, 0.05, 0.3])
def test_noise_is_seldom_called_a_gain(spread):
    rng = random.Random(0)
    verdicts = [compared(times(rng, 1, spread), times(rng, 1, spread)).verdict for _ in range(1000)]
    assert verdicts.count("faster") <= 10


@pytest.mark.parametrize(("time", "verdict"), [(0.8, "faster"), (1.25, "slower"), (0.99, "within the noise")])
def test_a_clear_difference_is_called(time, verdict):
    found = compared(times(rng := random.Random(0), 1, 0.001), times(rng, time, 0.001))
    assert found.verdict == verdict and found.low < 1 / time < found.high


def test_two_models_get_the_same_inputs(cli, model, tmp_path):
    other = write(tmp_path, parse(TEXT.replace("Sin", "Cos"), w=rand(8, 8)), "other.onnx")
    found = json.loads(cli("bench", model, other, "--dim", "n=300", "--seconds", 0, "--json").out)
    first, second = found["models"]
    assert found["shapes"] == [{"x": [300, 8]}] and first["comparison"] is None
    assert second["comparison"]["low"] < second["comparison"]["high"]
    assert {*second["operators"]} == {"MatMul", "Cos"} and 0 < first["low"] <= first["seconds"] <= first[
        "high"
    ]


def test_the_summary_names_the_given_inputs(cli, model, tmp_path):
    np.savez(tmp_path / "in.npz", x=rand(5, 8))
    done = cli("bench", model, "--inputs", tmp_path / "in.npz", "--threads", 1, "--seconds", 0)
    assert "1 thread; given inputs: x [5, 8]" in done.out and "Sin" in done.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "tensorrt"], "Nothing can be timed"),
        (["--target", "tract", "--provider", "cpu"], "apply to onnxruntime"),
        (["--inputs", "in.npz", "--dim", "n=1"], "do not go with --inputs"),
    ],
)
def test_bad_usage(arguments, message, cli, model):
    done = cli("bench", model, *arguments)
    assert done.code == 2 and message in done.err
