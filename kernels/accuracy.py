"""Runs one kernel, and judges its results against the float64 reference.

A kernel computes in float32 and rounds once. So a result is right if it is the rounding of some value
within the float32 error bound of the reference. For a 16-bit dtype that leaves a choice only next to a tie,
which exposes a second rounding or a narrowed parameter even where it costs a single step.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphopt.kernels.backend import Backend
from graphopt.kernels.reference import Values, reference
from graphopt.kernels.structured import Array, declare, fill
from graphopt.kernels.table import FLOAT32, FloatFormat, Kernel

FLOAT32_ULPS = 16
"""Leaves room for a device whose exp is off by 4 ULP and whose reciprocal is off by 2."""
CANCELLATION = 2.0**-23
"""The absolute error, per unit of gradient, of a slope that is a difference of two terms."""
CANCELLING = frozenset({"silu", "mish", "gelu", "gelu_tanh"})
"""The activations whose slopes cross zero, which they do between the two CANCELLING_INPUTS."""
CANCELLING_INPUTS = (-2.0, -0.25)
UNDERFLOW, FLUSHED_UNDERFLOW = 2.0**-138, 2.0**-118
"""The absolute error where exp(x) has lost its digits, or is flushed, and is then multiplied by up to 300."""


@dataclass(frozen=True)
class Accuracy:
    worst_ulp: float
    """The largest finite distance from the rounded reference, beyond any absolute allowance."""
    inexact_share: float
    """The share of results that are not the rounded reference, nor within an absolute allowance of it."""
    fault: str | None
    """A counterexample, if a result is out of bounds."""


def measure(
    backend: Backend, kernel: Kernel, parameters: Mapping[str, float], x: Array, gradient: Array | None = None
) -> Accuracy:
    """Compare a kernel with its reference on a flat array. Gradients must be finite."""
    with np.errstate(all="ignore"):
        if backend.flushes_subnormals:
            # Such a device may take either branch at a subnormal input.
            x = np.where(np.abs(x.astype(np.float32)) < FLOAT32.smallest_normal, np.zeros_like(x), x)
        call = declare(kernel.activation, kernel.direction, x, gradient, None, parameters)
        got, inputs = fill(call, backend).astype(np.float64), x.astype(np.float64)
        scale = np.ones(x.shape) if gradient is None else gradient.astype(np.float64)
        exact = scale * reference(kernel, inputs, call.parameters)
        nearest = round_to(exact, kernel.dtype)

        inexact = np.flatnonzero((got != nearest) & ~(np.isnan(got) & np.isnan(nearest)))
        got, inputs, scale, exact, nearest = (each[inexact] for each in (got, inputs, scale, exact, nearest))
        absolute = _absolute_allowance(backend, kernel, inputs, np.abs(scale))
        bound = FLOAT32_ULPS * spacing(exact, FLOAT32) + absolute
        low, high = round_to(exact - bound, kernel.dtype), round_to(exact + bound, kernel.dtype)
        overflowed = np.isinf(got) & (np.abs(exact) <= kernel.dtype.largest)
        wrong = np.flatnonzero(overflowed | ~((low <= got) & (got <= high)))
        steps = np.ceil((np.abs(got - nearest) - absolute) / spacing(nearest, kernel.dtype))

    fault = None
    if wrong.size:
        at = wrong[np.argmax(steps[wrong])]
        given = f"x = {inputs[at]:.9g}" + ("" if gradient is None else f" with gradient {scale[at]:.9g}")
        fault = (
            f"{wrong.size} of {x.size} results are out of bounds; "
            f"{given} gives {got[at]:.9g}, and should give {nearest[at]:.9g}"
        )
    worst = float(steps.max(initial=0, where=np.isfinite(steps))) + 0.0
    return Accuracy(worst, np.count_nonzero(~(steps <= 0)) / x.size, fault)


def spacing(values: Values, dtype: FloatFormat) -> Values:
    """The gap between neighbouring values of the dtype, at each value's magnitude."""
    _, exponents = np.frexp(np.maximum(np.abs(values), dtype.smallest_normal))
    gaps: Values = np.ldexp(1.0, exponents - 1 - dtype.fraction_bits)
    return gaps


def round_to(values: Values, dtype: FloatFormat) -> Values:
    """Round to nearest even in one step. A cast to bfloat16 goes through float32, and rounds twice."""
    gaps = spacing(values, dtype)
    rounded = np.rint(values / gaps) * gaps
    return np.where(np.abs(rounded) > dtype.largest, np.copysign(np.inf, rounded), rounded)


def _absolute_allowance(backend: Backend, kernel: Kernel, x: Values, gradient: Values) -> Values:
    underflow = FLUSHED_UNDERFLOW if backend.flushes_subnormals else UNDERFLOW
    allowance: Values = underflow * np.maximum(gradient, 1)
    if not kernel.is_forward and kernel.activation in CANCELLING:
        low, high = CANCELLING_INPUTS
        allowance += np.where((low < x) & (x < high), CANCELLATION * gradient, 0)
    return allowance
