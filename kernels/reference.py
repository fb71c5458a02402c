"""What each activation means, in float64 and from its textbook definition, not from the kernels' formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphopt.kernels.table import ACTIVATIONS, Kernel

Values = NDArray[np.float64]

# Stands in for an infinite input: beyond float32 however a parameter scales it, and its cube is finite.
_HUGE = 1e100
_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


@dataclass(frozen=True)
class Definition:
    """The function, its slope at an input, and its slope at a result. Each takes the parameters too."""

    forward: Callable[..., Values]
    backward: Callable[..., Values]
    from_result: Callable[..., Values] | None = None


def erfc(x: Values) -> Values:
    return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _sigmoid(x: Values) -> Values:
    return np.exp(-_softplus(-x))


def _softplus(x: Values) -> Values:
    return np.logaddexp(0, x)


def _sech_squared(x: Values) -> Values:
    return np.reciprocal(np.square(np.cosh(x)))


def _normal_cdf(x: Values) -> Values:
    return erfc(-x / math.sqrt(2)) / 2


def _tanh_argument(x: Values) -> Values:
    return _TANH_SCALE * (x + _TANH_CUBIC * x * x * x)


def _gelu_tanh_gate(x: Values) -> Values:
    """(1 + tanh u) / 2, in a form that keeps its tail."""
    return _sigmoid(2 * _tanh_argument(x))


def _gelu_tanh_slope(x: Values) -> Values:
    inner = _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    return _gelu_tanh_gate(x) + x * _sech_squared(_tanh_argument(x)) * inner / 2


def _as_float32(x: Values) -> Values:
    """Round to float32, in which a kernel chooses its branch."""
    return x.astype(np.float32).astype(np.float64)


def _within(x: Values, low: float, high: float) -> Values:
    return np.where((low < x) & (x < high), 1.0, 0.0)


def _step(x: Values, below: float = 0.0) -> Values:
    return np.where(x > 0, 1.0, below)


DEFINITIONS = {
    "relu": Definition(lambda x: np.maximum(x, 0), _step, _step),
    "relu_nan_to_num": Definition(
        lambda x, largest: np.where(x > 0, np.minimum(x, largest), 0), lambda x, _: _within(x, 0, _HUGE)
    ),
    "leaky_relu": Definition(lambda x, slope: np.where(x > 0, x, slope * x), _step, _step),
    "elu": Definition(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
        lambda y, alpha: np.where(y > 0, 1, y + alpha),
    ),
    "selu": Definition(
        lambda x, alpha, scale: scale * np.where(x > 0, x, alpha * np.expm1(x)),
        lambda x, alpha, scale: scale * np.where(x > 0, 1, alpha * np.exp(x)),
        lambda y, alpha, scale: np.where(y > 0, scale, y + alpha * scale),
    ),
    "celu": Definition(
        lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
        lambda x, alpha: np.where(x > 0, 1, np.exp(x / alpha)),
        lambda y, alpha: np.where(y > 0, 1, y / alpha + 1),
    ),
    "softplus": Definition(
        lambda x, beta, limit: np.where(_as_float32(beta * x) > limit, x, _softplus(beta * x) / beta),
        lambda x, beta, limit: np.where(_as_float32(beta * x) > limit, 1, _sigmoid(beta * x)),
    ),
    "hardsigmoid": Definition(
        lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        lambda x, alpha, beta: alpha * _within(_as_float32(alpha * x + beta), 0, 1),
    ),
    "hardswish": Definition(
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        lambda x: np.where(x >= 3, 1, _within(x, -3, 3) * (2 * x + 3) / 6),
    ),
    "hardtanh": Definition(
        lambda x, low, high: np.clip(x, low, high), lambda x, low, high: _within(_as_float32(x), low, high)
    ),
    "softshrink": Definition(
        lambda x, lambd: np.sign(x) * np.maximum(np.abs(x) - lambd, 0),
        lambda x, lambd: _step(np.abs(x) - lambd),
    ),
    "silu": Definition(lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x))),
    "mish": Definition(
        lambda x: x * np.tanh(_softplus(x)),
        lambda x: np.tanh(_softplus(x)) + x * _sigmoid(x) * _sech_squared(_softplus(x)),
    ),
    "sigmoid": Definition(_sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x), lambda y: y * (1 - y)),
    "tanh": Definition(np.tanh, _sech_squared, lambda y: 1 - y * y),
    "gelu": Definition(
        lambda x: x * _normal_cdf(x),
        lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "gelu_tanh": Definition(lambda x: x * _gelu_tanh_gate(x), _gelu_tanh_slope),
}


def reference(kernel: Kernel, x: Values, parameters: tuple[float, ...]) -> Values:
    """The unrounded value for a forward kernel, and the slope for a backward one.

    An infinite input gives the limit, and NaN gives NaN, except where the activation exists to remove it.
    """
    function = getattr(DEFINITIONS[kernel.activation], kernel.direction)
    if ACTIVATIONS[kernel.activation].takes_largest:
        parameters = (*parameters, kernel.dtype.largest)
    with np.errstate(all="ignore"):
        values: Values = function(np.clip(x, -_HUGE, _HUGE), *parameters)
    values = np.where(np.isinf(x) & (np.abs(values) > math.sqrt(_HUGE)), np.copysign(np.inf, values), values)
    return values if kernel.activation == "relu_nan_to_num" else np.where(np.isnan(x), np.nan, values)
