"""Agreement with eager PyTorch away from the edges, and the GPU benchmark's logic on the CPU."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from kernel_builds import BY_SYMBOL, launch

from graphopt.kernels.selftest import OTHER_PARAMETERS
from graphopt.kernels.structured import backward, forward
from graphopt.kernels.table import ACTIVATIONS, KERNELS

torch = pytest.importorskip("torch")
benchmark = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu_kernels.py"))

# PyTorch's selu and hardsigmoid have no parameters.
CASES = [(name, {}) for name in ACTIVATIONS] + [
    (name, others) for name, others in OTHER_PARAMETERS.items() if name not in ("selu", "hardsigmoid")
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("name", "parameters"), CASES)
def test_values_and_gradients_agree(name, parameters, dtype):
    x, gradient = np.random.default_rng(0).uniform(-8, 8, (2, 2000)).astype(dtype)
    leaf = torch.tensor(x.astype(np.float32), requires_grad=True)
    y = benchmark["PYTORCH"][name](leaf, **parameters)
    y.backward(torch.tensor(gradient.astype(np.float32)))

    # PyTorch's float32 formulas cancel in the tails, hence the absolute terms.
    rtol = max(float(ml_dtypes.finfo(dtype).eps), 2e-6)
    np.testing.assert_allclose(forward(name, x, **parameters).astype(float), y.detach(), rtol, 2e-6)
    np.testing.assert_allclose(backward(name, gradient, x, **parameters).astype(float), leaf.grad, rtol, 2e-5)


def scripted(*seconds):
    """A timer that runs the work, and answers in turn for the copy, our kernel and PyTorch's."""
    answers = iter(seconds)
    return lambda work: (work(), next(answers))[1]


def test_the_benchmark_runs_every_kernel():
    kernels = [k for k in KERNELS if k.direction != "from_result"]
    rows = list(benchmark["measure"](kernels, 1000, "cpu", launch, scripted(*[1, 1, 2] * len(kernels))))
    assert [row.copy_share for row in rows] == pytest.approx([1 if k.is_forward else 1.5 for k in kernels])


@pytest.mark.parametrize(
    ("name", "seconds", "misses"),
    [
        ("relu", (1, 1.1, 1.1), []),
        ("relu", (1, 1.2, 1.1), ["bandwidth", "speed"]),
        ("relu_nan_to_num", (1, 1, 1.7), ["speed"]),
    ],
)
def test_the_benchmark_holds_kernels_to_their_targets(name, seconds, misses):
    kernel = BY_SYMBOL[f"{name}_forward_float32"]
    (row,) = benchmark["measure"]([kernel], 100, "cpu", launch, scripted(*seconds))
    assert row.misses == misses


def test_the_benchmark_refuses_a_kernel_that_does_nothing():
    with pytest.raises(AssertionError, match="not close"):
        list(benchmark["measure"](KERNELS[:1], 100, "cpu", lambda *_: None, scripted(1, 1, 1)))
