"""Tests every native kernel on this machine against its float64 reference."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.kernels import host
from graphopt.kernels.accuracy import Accuracy, measure
from graphopt.kernels.backend import Backend
from graphopt.kernels.choice import on_backend
from graphopt.kernels.report import KernelReport
from graphopt.kernels.structured import Array, forward
from graphopt.kernels.table import FLOAT32, KERNELS, FloatFormat, Kernel

HALF_ULPS = 1
HALF_INEXACT_SHARE = 0.01
"""A 16-bit forward kernel may be off by HALF_ULPS, and on no more than this share of all inputs."""

# Tried beside the defaults. No 16-bit dtype holds these values, so a narrowed parameter shows.
OTHER_PARAMETERS: Mapping[str, Mapping[str, float]] = {
    "leaky_relu": {"negative_slope": 0.2137},
    "elu": {"alpha": 0.7123},
    "selu": {"alpha": 1.3171, "scale": 0.9137},
    "celu": {"alpha": 1.7123},
    "softplus": {"beta": 2.3171, "threshold": 7.1},
    "hardsigmoid": {"alpha": 0.2, "beta": 0.4137},
    "hardtanh": {"min_val": -0.3, "max_val": 6.1},
    "softshrink": {"lambd": 0.3},
}


def check_kernels(backend: str) -> KernelReport:
    """Test every kernel. Raises CannotVerifyError if a named backend cannot run them."""

    def check(chosen: Backend) -> KernelReport:
        builds = [chosen, host.open_backend("metal")] if chosen.name == "host" else [chosen]
        return check_builds(builds, KERNELS)

    try:
        return on_backend(backend, check)
    except CannotVerifyError as error:
        if backend != "auto":
            raise
        return KernelReport("none", note=str(error))


def check_builds(builds: Sequence[Backend], kernels: Sequence[Kernel]) -> KernelReport:
    """Test some kernels on each build of one backend."""
    worst, failures = 0.0, []
    for build in builds:
        for kernel in kernels:
            results = list(accuracies(build, kernel))
            worst = max(worst, *(result.worst_ulp for result in results))
            if fault := next(_faults(kernel, results), None):
                failures.append(f"{kernel.symbol} ({build.description}): {fault}")
    note = "; ".join(build.description for build in builds)
    return KernelReport(builds[0].name, len(kernels), worst, tuple(failures), note=note)


def accuracies(backend: Backend, kernel: Kernel) -> Iterator[Accuracy]:
    """One measurement with the default parameters, and one with others if the activation has any."""
    others = OTHER_PARAMETERS.get(kernel.activation)
    for parameters in [{}, others] if others else [{}]:
        x = probe_inputs(kernel.dtype)
        if kernel.direction == "from_result":
            x = forward(kernel.activation, x, out=None, backend=backend, **parameters)
        yield measure(backend, kernel, parameters, x, None if kernel.is_forward else _gradients(kernel.dtype))


@functools.cache
def probe_inputs(dtype: FloatFormat) -> Array:
    """Every value of a 16-bit dtype. For float32: the edges, every exponent, and a dense middle."""
    if dtype != FLOAT32:
        import ml_dtypes  # noqa: F401  (gives numpy the name bfloat16)

        return np.arange(1 << 16, dtype=np.uint16).view(dtype.name)
    random = np.random.default_rng(0)
    edges = np.array([0, 0.25, 0.5, 1, 1.5, 3, 11, 15, 20, 88, 120, dtype.smallest_normal], np.float32)
    ends = np.array([dtype.largest, np.inf, np.nan], np.float32)
    special = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, 0), ends])
    parts: list[Array] = [
        special,
        -special,
        random.integers(1 << 32, size=1 << 14, dtype=np.uint32).view(np.float32),
        *(random.uniform(-limit, limit, 1 << 14) for limit in (2, 16, 110)),
    ]
    return np.concatenate(parts, dtype=np.float32)


@functools.cache
def _gradients(dtype: FloatFormat) -> Array:
    x = probe_inputs(dtype)
    return np.random.default_rng(1).normal(0, 2, x.size).astype(x.dtype)


def _faults(kernel: Kernel, results: Iterable[Accuracy]) -> Iterator[str]:
    for result in results:
        if result.fault:
            yield result.fault
        elif kernel.is_forward and kernel.dtype != FLOAT32:
            if result.worst_ulp > HALF_ULPS:
                yield f"a result is off by {result.worst_ulp:.0f} ULP"
            if result.inexact_share > HALF_INEXACT_SHARE:
                yield f"{result.inexact_share:.1%} of the results are not the rounded reference"
