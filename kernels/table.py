"""The activations and dtypes that have native kernels. The formulas are in native/formulas.h."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Direction = Literal["forward", "backward", "from_result"]


@dataclass(frozen=True)
class FloatFormat:
    """A binary floating-point dtype, under its numpy name."""

    name: str
    itemsize: int
    fraction_bits: int
    max_exponent: int

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.fraction_bits, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.max_exponent)


FLOAT32 = FloatFormat("float32", 4, 23, 127)
FORMATS = {
    each.name: each
    for each in (FLOAT32, FloatFormat("float16", 2, 10, 15), FloatFormat("bfloat16", 2, 7, 127))
}


@dataclass(frozen=True)
class Domain:
    """The values that a parameter may take in a kernel of a given dtype."""

    wording: str
    admits: Callable[[float, FloatFormat], bool]


FINITE = Domain("a finite float32", lambda value, _: math.isfinite(value))
NUMBER = Domain("a number or an infinity", lambda value, _: not math.isnan(value))
DIVISOR = Domain("from 2**-126 to 2**126 in magnitude", lambda value, _: 2.0**-126 <= abs(value) <= 2.0**126)
WIDTH = Domain("from 0 to the dtype's largest value", lambda value, dtype: 0 <= value <= dtype.largest)


@dataclass(frozen=True)
class Parameter:
    default: float
    domain: Domain = FINITE


@dataclass(frozen=True)
class Activation:
    """One activation. A kernel has room for two parameters."""

    name: str
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    from_result: bool = False
    """Whether the gradient can be had from the result, given that no parameter is negative."""
    ascending: bool = False
    """Whether the parameters are the ends of an interval."""
    takes_largest: bool = False
    """Whether the formula's last argument is the dtype's largest value."""

    @property
    def directions(self) -> tuple[Direction, ...]:
        return ("forward", "backward", "from_result") if self.from_result else ("forward", "backward")


_ROWS = (
    Activation("relu", from_result=True),
    Activation("relu_nan_to_num", takes_largest=True),
    Activation("leaky_relu", {"negative_slope": Parameter(0.01)}, from_result=True),
    Activation("elu", {"alpha": Parameter(1)}, from_result=True),
    Activation("selu", {"alpha": Parameter(1.67326324), "scale": Parameter(1.05070099)}, from_result=True),
    Activation("celu", {"alpha": Parameter(1, DIVISOR)}, from_result=True),
    Activation("softplus", {"beta": Parameter(1, DIVISOR), "threshold": Parameter(20, NUMBER)}),
    Activation("hardsigmoid", {"alpha": Parameter(1 / 6, DIVISOR), "beta": Parameter(0.5)}),
    Activation("hardswish"),
    Activation(
        "hardtanh", {"min_val": Parameter(-1, NUMBER), "max_val": Parameter(1, NUMBER)}, ascending=True
    ),
    Activation("softshrink", {"lambd": Parameter(0.5, WIDTH)}),
    Activation("silu"),
    Activation("mish"),
    Activation("sigmoid", from_result=True),
    Activation("tanh", from_result=True),
    Activation("gelu"),
    Activation("gelu_tanh"),
)
ACTIVATIONS = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class Kernel:
    """One compiled function: an activation, in one direction, for one dtype."""

    activation: str
    direction: Direction
    dtype: FloatFormat

    @property
    def symbol(self) -> str:
        return f"{self.activation}_{self.direction}_{self.dtype.name}"

    @property
    def is_forward(self) -> bool:
        return self.direction == "forward"


KERNELS = tuple(
    Kernel(row.name, direction, dtype)
    for dtype in FORMATS.values()
    for row in _ROWS
    for direction in row.directions
)
