"""The arithmetic behind `--quantize`: rounding, the metrics, and the search."""

import math

import ml_dtypes
import numpy as np
import pytest
from models import f32, rand

from graphopt.parity.budget import Budget, Error
from graphopt.precision.quantize import rounding
from graphopt.precision.search import Change, Search, ladder


@pytest.mark.parametrize("depth", [7, 64])
@pytest.mark.parametrize("compensates", [False, True])
def test_no_pair_of_products_saturates_16_bits(depth, compensates):
    weights = np.concatenate(
        [rand(depth, 200), np.ones((depth, 1), np.float32), np.zeros((depth, 1), np.float32)], 1
    )
    feedback = rounding.feedback_for(rand(500, 3) @ rand(3, depth)) if compensates else None
    rounded = rounding.for_products(weights, feedback)
    pairs = rounded.codes[: depth // 2 * 2].astype(int).reshape(-1, 2, 202)
    assert 255 * pairs.clip(0).sum(1).max() <= 2**15 - 1 and 255 * pairs.clip(None, 0).sum(1).min() >= -(
        2**15
    )
    assert np.median(abs(rounded.codes).max(0)) > 80  # better than 7 bits
    assert np.linalg.norm(rounded.weights() - weights) < 0.03 * np.linalg.norm(weights)


def test_compensated_rounding_is_closer_on_other_rows_like_those_seen():
    weights, mixing = rand(128, 32), rand(8, 128, seed=1)
    seen, others = (rand(1000, 8, seed=k) @ mixing + rand(1000, 128, seed=k) / 4 for k in (2, 3))
    plain, compensated = (
        np.linalg.norm(others @ (rounding.in_blocks(weights, 4, 64, feedback).weights() - weights))
        for feedback in (None, rounding.feedback_for(seen))
    )
    assert compensated < 0.6 * plain


@pytest.mark.parametrize(
    ("metric", "want", "got", "error"),
    [
        ("l2", [[3, 4]], [[3, 5]], 0.2),
        ("l2", [[3, 4, -np.inf, np.nan, -3e38]], [[3, 5, -np.inf, np.nan, -3e38]], 0.2),
        ("l2", [[3, 4, -np.inf]], [[3, 4, 0]], math.inf),
        ("l2", [[3, 4]], [[3, np.nan]], math.inf),
        ("l2", [[3, 4]], [[3], [4]], math.inf),
        ("kl", [[0, 0], [5, 5]], [[0, math.log(3)], [1, 1]], math.log(4 / 3) / 4),
        ("l2", [[3, 4, -1e9]], [[3, 5, -1e9]], 0.2),
        ("l2", [[-3e4, -4e4]], [[-3e4, -5e4]], 0.2),
        ("kl", [[0.5, 0.5]], [[0.25, 0.75]], math.log(4 / 3) / 2),
        ("kl", [[0, -np.inf]], [[7, -np.inf]], 0),
        ("kl", [[0, 0]], [[0, np.nan]], math.inf),
        ("top1", [[1, 0], [0, 1], [0, 1], [2, 1]], [[9, 0], [1, 0], [2, 1], [3, 1]], 0.5),
    ],
)
def test_the_metrics(metric, want, got, error):
    found = Budget(1, metric).error([{"y": f32(want)}], [{"y": f32(got)}])
    assert found.value == pytest.approx(error, abs=1e-7) and found.bound >= found.value


def test_l2_is_that_of_the_worst_output_and_set():
    want = [{"a": f32([100]), "b": f32([1])}] * 2
    assert Budget(1).error(want, [want[0], {"a": f32([101]), "b": f32([1.5])}]).value == 0.5


def test_a_ladder_skips_a_form_that_is_a_bad_trade():
    forms = [
        Change("layer", name, gain, damage) for name, gain, damage in (("a", 1, 1), ("b", 2, 9), ("c", 4, 10))
    ]
    assert [(step.form, step.gain, step.damage) for step in ladder(forms)] == [("a", 1, 1), ("c", 3, 9)]


def test_the_search_trusts_runs_and_gets_past_a_wrong_estimate():
    truth = {k: 100 if k == 3 else 1 for k in range(20)}

    def run(choice):
        return Error(*[sum(truth[layer] for layer in choice)] * 2)

    best = Search([Change(k, "small", 1, k + 1) for k in truth], run, 12).best()
    assert 3 not in best.choice and len(best.choice) == 12


def test_outputs_that_a_metric_leaves_out():
    want = [{"y": f32([[2, 5]]), "more": [f32([1])], "labels": np.arange(4)}]
    budget, changed = Budget(1, "kl"), [want[0] | {"labels": np.array([0, 1, 2, 9])}]
    for more in ([f32([np.nan])], [], [f32([1])] * 2):
        assert budget.error(want, [want[0] | {"more": more}]).value == math.inf
    assert budget.error(want, changed).value == 0 and budget.note_on_others(want, want) == []
    assert "'labels' differs in 25.0%" in budget.note_on_others(want, changed)[0]


@pytest.mark.parametrize("width", [1, 256, 600])
def test_factoring_in_panels_gives_the_cholesky_factor(width):
    rows = np.random.default_rng(0).standard_normal((2 * width, width))
    products = (rows.T @ rows).astype(np.float32)
    wanted = np.linalg.cholesky(products[::-1, ::-1])[::-1, ::-1]
    rounding._factor(products)
    np.testing.assert_allclose(products, wanted, atol=1e-4)


@pytest.mark.parametrize("metric", ["l2", "kl", "top1"])
def test_a_bfloat16_output_counts_like_any_float(metric):
    pair = f32([[1, 2, 4]]), f32([[4, 2, 1]])
    wide, narrow = ([[{"y": x.astype(dtype)}] for x in pair] for dtype in (np.float32, ml_dtypes.bfloat16))
    assert Budget(1, metric).error(*narrow) == Budget(1, metric).error(*wide) != Error(0, 0)
