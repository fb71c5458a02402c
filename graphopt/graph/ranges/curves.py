"""The ranges of functions of one number: their values at the ends, and where they turn."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array, DType
from graphopt.graph.ranges.arithmetic import loses_size, may_have_overflowed
from graphopt.graph.ranges.interval import Range, Rows, between, clipped, loosened
from graphopt.graph.ranges.step import Step
from graphopt.graph.shapes.facts import require

#: A kernel may be off by this many rounding steps, and where it subtracts from 1, by as many steps of 1.
_STEPS = 16
#: onnxruntime approximates some functions no better in float64 than in float32.
_FLOAT32_STEP = 2.0**-24
_erf = np.vectorize(math.erf, otypes=[float])


@dataclass(frozen=True, slots=True)
class Curve:
    #: It takes the operand and then the attributes.
    function: Callable[..., Any]
    attributes: tuple[str, ...] = ()
    #: Between these numbers it only rises or only falls.
    turns: tuple[float, ...] = ()
    #: Outside it the result is NaN.
    domain: tuple[float, float] = (-math.inf, math.inf)
    #: What no kernel's result exceeds, whatever its error.
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_exact: bool = False
    #: Whether its error near 0 is that of numbers near 1, times the size of any attribute.
    cancels: bool = False
    #: Whether it would bring a number that has overflowed back to an ordinary size.
    compresses: bool = False
    #: Whether a kernel may take an exponential first, which overflows a little before the result does.
    exponentiates: bool = False

    def __call__(self, step: Step) -> Range:
        x, numbers = step[0], [*map(step.attr, self.attributes)]
        require(step.dtype in FLOATS or self.is_exact)
        result = self.of(x, *numbers)
        if x.rows and not (self.turns or numbers) and self.function(0.5) < self.function(1.0):
            peak = self.of(between(x.rows.peak, x.rows.peak))
            result = replace(result, rows=None if peak.may_be_nan else Rows(x.rows.axes, peak.lowest))
        if self.exponentiates:
            overflows = x.size > (709 if step.dtype is DType.FLOAT64 else 88)
            low = np.where(overflows & (result.low < 0), -np.inf, result.low)
            high = np.where(overflows & (result.high > 0), np.inf, result.high)
            result = replace(result, low=low, high=high)
        return replace(result, spoilt=self.compresses and may_have_overflowed(x))

    def of(self, x: Range, *numbers: Any) -> Range:
        low, high = (np.clip(end.astype(np.float64), *self.domain) for end in (x.low, x.high))
        places = [low, high, *(np.clip(turn, low, high) for turn in self.turns)]
        values = np.stack(np.broadcast_arrays(*(self.function(place, *numbers) for place in places)))
        nan = x.nan | (x.low < self.domain[0]) | (x.high > self.domain[1]) | np.isnan(values).any(0)
        result = between(values.min(0), values.max(0), nan)
        if not self.is_exact:
            scale = math.prod(max(abs(number), 1) for number in numbers) * self.cancels
            result = loosened(result, _STEPS * _FLOAT32_STEP, _STEPS * _FLOAT32_STEP * scale)
        return clipped(result, *self.bounds)


def _softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


def _sigmoid(x: Array) -> Any:
    return np.exp(-_softplus(-x))


def _elu(x: Array, alpha: float, gamma: float = 1.0) -> Any:
    return gamma * np.where(x < 0, alpha * np.expm1(x), x)


def gated(step: Step) -> Range:
    """`x` times a gate between 0 and 1: Gelu, Mish, Swish and HardSwish. None falls below -0.38."""
    x = step[0]
    require(step.node.op != "Swish" or step.attr("alpha") == 1)
    low = np.where(x.low < 0, np.maximum(x.low, -0.38), x.low * 0.49)
    # Some kernels give NaN for +Inf too. Until a gate is fully shut, it may be a little below 0.
    result = between(low, np.maximum(x.high, 0), x.nan | (x.size == np.inf))
    return loosened(result, _STEPS * _FLOAT32_STEP, _STEPS * _FLOAT32_STEP * np.clip(-x.low, 0, 10))


def _wave(function: Callable[[Array], Array], crest: float) -> Callable[[Step], Range]:
    def compute(step: Step) -> Range:
        x = step[0]
        ends = function(x.low.astype(np.float64)), function(x.high.astype(np.float64))
        low, high = (
            np.where(_meets(x, crest + shift, 2 * math.pi), top, extreme(*ends))
            for shift, top, extreme in ((math.pi, -1, np.minimum), (0, 1, np.maximum))
        )
        # Near a zero, a kernel is only as exact as its number for pi.
        error = _STEPS * 2.0**-53 * np.minimum(x.size, 2.0**53)
        result = loosened(between(low, high, x.nan | (x.size == np.inf)), _STEPS * _FLOAT32_STEP, error)
        return clipped(result, -1, 1)

    return compute


def _meets(x: Range, place: float, period: float) -> Array:
    """Whether a number in the range may lie a whole number of periods from this place."""
    return np.asarray(
        (x.size > 1e6) | (np.ceil((x.low - place) / period - 1e-6) <= (x.high - place) / period + 1e-6)
    )


def tan(step: Step) -> Range:
    """No float is so near a pole that the result passes 1e19, but a half overflows long before."""
    x = step[0]
    has_pole = _meets(x, math.pi / 2, math.pi)
    low, high = (
        np.where(has_pole, sign * 1e19, np.tan(end.astype(np.float64)))
        for end, sign in ((x.low, -1), (x.high, 1))
    )
    return loosened(between(low, high, x.nan | (x.size == np.inf)), _STEPS * _FLOAT32_STEP)


def softplus(step: Step) -> Range:
    """onnxruntime has no float64 kernel, and then takes the logarithm of 1 + exp(x)."""
    result = _SOFTPLUS(step)
    if step.dtype is not DType.FLOAT64:
        return result
    return between(
        np.maximum(result.low - 2.0**-50, 0),
        np.where(step[0].high > 709, np.inf, result.high + 2.0**-50),
        result.nan,
    )


def elu(step: Step) -> Range:
    alpha = step.attr("alpha")
    return clipped(_ELU(step), -alpha if alpha > 0 else -np.inf, np.inf)


def softsign(step: Step) -> Range:
    result = _SOFTSIGN.of(clipped(step[0], -1e300, 1e300))
    return replace(result, nan=result.nan | (step[0].size == np.inf), spoilt=loses_size(step[0]))


def stays_or_vanishes(step: Step) -> Range:
    """ThresholdedRelu and Shrink. Both give 0 for NaN."""
    require(step.dtype in FLOATS)
    x, bias = step[0], abs(step.attr("bias") or 0)
    floor = step.attr("alpha") if step.node.op == "ThresholdedRelu" else -np.inf
    return between(np.minimum(np.maximum(x.low, floor) - bias, 0), np.maximum(x.high + bias, 0))


_SOFTSIGN = Curve(lambda x: x / (1 + abs(x)))
ACOS = Curve(np.arccos, domain=(-1, 1))
ACOSH = Curve(np.arccosh, domain=(1, math.inf), compresses=True)
ASIN = Curve(np.arcsin, domain=(-1, 1))
ASINH = Curve(np.arcsinh, compresses=True)
ATAN = Curve(np.arctan)
ATANH = Curve(np.arctanh, domain=(-1, 1))
CEIL = Curve(np.ceil, is_exact=True)
CELU = Curve(lambda x, alpha: np.where(x < 0, alpha * np.expm1(x / alpha), x), ("alpha",), (0,), cancels=True)
COS = _wave(np.cos, 0)
COSH = Curve(np.cosh, turns=(0,), exponentiates=True)
_ELU = Curve(_elu, ("alpha",), (0,), cancels=True)
ERF = Curve(_erf, bounds=(-1, 1))
EXP = Curve(np.exp)
EXPM1 = Curve(np.expm1, cancels=True)
FLOOR = Curve(np.floor, is_exact=True)
HARD_SIGMOID = Curve(
    lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), ("alpha", "beta"), bounds=(0, 1), cancels=True
)
LEAKY_RELU = Curve(lambda x, alpha: np.where(x < 0, alpha * x, x), ("alpha",), (0,))
LOG = Curve(np.log, domain=(0, math.inf), compresses=True)
LOG1P = Curve(np.log1p, domain=(-1, math.inf), compresses=True)
ROUND = Curve(np.round, is_exact=True)
SELU = Curve(_elu, ("alpha", "gamma"), (0,), cancels=True)
SIGMOID = Curve(_sigmoid, bounds=(0, 1), cancels=True)
SIGN = Curve(np.sign, turns=(0,), is_exact=True)
SIN = _wave(np.sin, math.pi / 2)
SINH = Curve(np.sinh, exponentiates=True)
_SOFTPLUS = Curve(_softplus, bounds=(0, math.inf))
SQRT = Curve(np.sqrt, domain=(0, math.inf), is_exact=True, compresses=True)
# onnxruntime's Tanh can pass 1 by two steps, so it has no bounds.
TANH = Curve(np.tanh)
