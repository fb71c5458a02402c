"""How a wish passes back through elementwise operators."""

from collections.abc import Callable
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.operands import Operands, Rule

#: The slope of a flat region, for a wish that leads off it.
LEAK = 0.1
#: The least slope of a curve that saturates. Curves are computed from the operand, as the result is rounded.
_FAINT = 1e-60
#: An infinite fill value counts as this.
_FILL = 1e30


def _bell(x: Array) -> Any:
    """The slope of a sigmoid."""
    small = np.exp(-np.abs(x))
    return small / (1 + small) ** 2 + _FAINT


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x)) + _FAINT


def _gate(x: Array) -> Any:
    """The slope of `x * sigmoid(x)`."""
    return _sigmoid(x) + x * _bell(x)


_SLOPES: dict[str, Callable[[Array], Any]] = {
    "Abs": np.sign,
    "Acos": lambda x: -1 / np.sqrt(1 - x * x),
    "Asin": lambda x: 1 / np.sqrt(1 - x * x),
    "Atan": lambda x: 1 / (1 + x * x),
    "Atanh": lambda x: 1 / (1 - x * x),
    "Cos": lambda x: -np.sin(x),
    "Cosh": np.sinh,
    "Elu": lambda x: np.exp(np.minimum(x, 0)) + _FAINT,
    "Erf": lambda x: 2 / np.sqrt(np.pi) * np.exp(-x * x) + _FAINT,
    "Exp": lambda x: np.exp(np.clip(x, -130, 130)),
    "Gelu": lambda x: _gate(1.702 * x),
    "Log": lambda x: 1 / np.abs(x),
    "Log1p": lambda x: 1 / np.abs(1 + x),
    "Neg": lambda x: -1.0,
    "Not": lambda x: -1.0,
    "Reciprocal": lambda x: -1 / (x * x),
    "Sigmoid": _bell,
    "Sin": np.cos,
    "Sinh": np.cosh,
    "Softplus": _sigmoid,
    "Softsign": lambda x: 1 / (1 + np.abs(x)) ** 2,
    "Sqrt": lambda x: np.where(x > 0, 0.5 / np.sqrt(x), 1),
    "Swish": _gate,
    "Tan": lambda x: 1 / np.cos(x) ** 2,
    "Tanh": lambda x: 4 * _bell(2 * x),
}


def _curve(slope: Callable[[Array], Any]) -> Rule:
    return lambda x, wish, _: wish * slope(x[0])


def _clamped(x: Array, wish: Array, low: Any, high: Any) -> Any:
    leaves = np.where(x <= low, wish > 0, wish < 0)
    return wish * np.where((low < x) & (x < high), 1, LEAK * leaves)


def _clip(x: Operands, wish: Array, k: int) -> Any:
    if k:
        return wish * (x[k] == x.result)
    low = x[1] if x.has(1) else x.attr("min", -np.inf)
    return _clamped(x[0], wish, low, x[2] if x.has(2) else x.attr("max", np.inf))


def _hard_sigmoid(x: Operands, wish: Array, _: int) -> Any:
    return _clamped(x.result, wish, 0, 1) * x.attr("alpha", 0.2)


def _extreme(way: int) -> Rule:
    return lambda x, wish, k: wish * np.where(x[k] == x.result, 1, LEAK * (wish * way > 0))


def _power(x: Operands, wish: Array, k: int) -> Any:
    return wish * (x.result * np.log(np.abs(x[0])) if k else x[1] * x[0] ** (x[1] - 1))


def _where(x: Operands, wish: Array, k: int) -> Any:
    if k == 0:
        return wish * (np.clip(x[1], -_FILL, _FILL) - np.clip(x[2], -_FILL, _FILL))
    return wish * (x[0] if k == 1 else 1 - x[0])


def _comparison(way: int) -> Rule:
    """`way` is how the first operand moves to make the result true, and 0 for towards the second."""

    def rule(x: Operands, wish: Array, k: int) -> Any:
        gap = x[0] - x[1]
        unmet = (wish > 0) != (x.result > 0)
        reach = np.abs(gap) + LEAK * np.abs(gap).mean() if way else np.abs(gap)
        towards = way or np.where(gap > 0, -1, 1)
        return wish * unmet * towards * (-1 if k else 1) / np.where(reach > 0, reach, 1)

    return rule


def _same(_: Operands, wish: Array, __: int) -> Array:
    return wish


ELEMENTWISE: dict[str, Rule] = {
    **{op: _curve(slope) for op, slope in _SLOPES.items()},
    **dict.fromkeys(["Add", "And", "Or", "Sum"], _same),
    **dict.fromkeys(["Greater", "GreaterOrEqual"], _comparison(1)),
    **dict.fromkeys(["Less", "LessOrEqual"], _comparison(-1)),
    "Clip": _clip,
    "Div": lambda x, wish, k: wish * (-x[0] / x[1] ** 2 if k else 1 / x[1]),
    "Equal": _comparison(0),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda x, wish, _: wish * np.where(x[0] > 0, 1, x.attr("alpha", 0.01)),
    "Max": _extreme(1),
    "Mean": lambda x, wish, _: wish / len(x.call.inputs),
    "Min": _extreme(-1),
    "Mul": lambda x, wish, k: wish * x[1 - k],
    "Pow": _power,
    "PRelu": lambda x, wish, k: wish * (np.minimum(x[0], 0) if k else np.where(x[0] > 0, 1, x[1])),
    "Relu": lambda x, wish, _: _clamped(x[0], wish, 0, np.inf),
    "Sub": lambda x, wish, k: -wish if k else wish,
    "Where": _where,
}
