"""Values for one input: valid for its role, and varied enough to tell two models apart."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dims import Atom, Dim
from graphopt.graph.dtypes import COMPLEX, FLOATS, INTEGERS, NATIVE, UNSIGNED, Array, DType
from graphopt.graph.shapes.evaluation import evaluate
from graphopt.parity.inputs.roles import Role

_WORDS = ("a", "graph", "The quick fox", "", "é", "1", "2.5")
#: A float input of a large model with no more elements than this is a setting, such as a speed.
_SETTING = 8


@dataclass(frozen=True, slots=True)
class Draw:
    rng: np.random.Generator
    sizes: Mapping[Atom, int]
    #: The number of the input set. Flags and padding alternate with it.
    turn: int
    #: Keep to values that nearly any model takes: small, positive and unpadded.
    conservative: bool
    #: Whether the model is large.
    large: bool
    #: The shortest dynamic length among the inputs, if there is one.
    length: int | None


def values_for(dtype: DType, shape: tuple[int, ...], role: Role, draw: Draw) -> Array:
    """An array of the type, or of float32 if numpy lacks the type."""
    rng = draw.rng
    if dtype is DType.STRING:
        return np.array(rng.choice(_WORDS[-2:] if draw.conservative else _WORDS, shape), object)
    if dtype is DType.BOOL and len(shape) < 2 and "mask" not in role.uses:
        values = (rng.permutation(math.prod(shape)) + draw.turn).reshape(shape) % 2 == 0
    elif dtype is DType.BOOL or "mask" in role.uses:
        values = _mask(shape, draw)
    elif dtype in INTEGERS or "index" in role.uses:
        values = _integers(dtype, shape, role, draw)
    elif dtype not in FLOATS | COMPLEX:
        values = rng.integers(0, 2 if dtype.bits < 4 else 5, shape)
    elif role.uses & {"size", "length"}:
        values = np.full(shape, 1 + draw.turn % 2)
    elif draw.conservative or "positive" in role.uses or _is_setting(shape, role, draw):
        values = 0.5 + rng.random(shape, np.float32) / 2
    else:
        values = _signed(shape, np.float64 if dtype is DType.FLOAT64 else np.float32, draw)
    return np.asarray(values, dtype.numpy if dtype in NATIVE else np.float32)


def _is_setting(shape: tuple[int, ...], role: Role, draw: Draw) -> bool:
    return (draw.large or "sizing" in role.uses) and math.prod(shape) <= _SETTING


def _signed(shape: tuple[int, ...], dtype: type[np.float32 | np.float64], draw: Draw) -> Array:
    values = np.asarray(draw.rng.standard_normal(shape, dtype))
    if values.size <= _SETTING:  # so few values might all get one sign by chance
        signs = (np.arange(values.size) + draw.turn).reshape(shape) % 2 * 2 - 1
        return np.asarray(np.abs(values) * signs)
    return values


def _mask(shape: tuple[int, ...], draw: Draw) -> Array:
    """Rows that are in turn padded on the right, padded on the left, and full."""
    mask = np.ones(shape, np.int8)
    if shape and shape[-1] > 1 and not draw.conservative:
        padding = max(1, shape[-1] // 4)
        for row, part in enumerate(mask if len(shape) > 1 else [mask]):
            part[..., (slice(-padding, None), slice(padding), slice(0))[(row + draw.turn) % 3]] = 0
    return mask


def _integers(dtype: DType, shape: tuple[int, ...], role: Role, draw: Draw) -> Array:
    rng = draw.rng
    least, most = (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max) if dtype in INTEGERS else (0, 2048)
    if "index" in role.uses:
        rows = min(_known(role.tables, draw), default=2)
        low, high = 0, min(rows, 2 if draw.conservative else rows)
    elif role.reshapes and len(shape) == 1:
        total = math.prod(_known([*role.reshapes[0]], draw))
        return np.roll([total] + [1] * (shape[0] - 1), draw.turn)[: shape[0]]
    elif "length" in role.uses:
        longest = min(_known(role.spans, draw), default=draw.length or 1 + draw.turn % 2)
        shorter = 0 if draw.conservative else np.arange(math.prod(shape)).reshape(shape) % 3 * (longest // 4)
        return np.full(shape, np.minimum(longest - shorter, most))
    elif "size" in role.uses:
        return np.full(shape, 1 if draw.conservative else (3, 2, 1, 0)[draw.turn % 4])
    elif draw.conservative or "positive" in role.uses:
        low, high = 1, 2 if draw.conservative else 8
    elif dtype.bits == 8:
        low, high = least, most + 1
    else:
        low, high = 0 if dtype in UNSIGNED or draw.large else -9, 10
    values = np.asarray(rng.integers(low, max(low + 1, min(high, most + 1)), shape))
    # A constant that the input is compared with selects a path of its own, as a padding token does.
    bounds = (0, high - 1) if "index" in role.uses else (least, most)
    special = [int(c) for c in role.compared if bounds[0] <= c <= bounds[1]]
    if special and values.size and (values.size > 1 or draw.turn < 2 or draw.conservative):
        values.flat[-1] = special[draw.turn % len(special)]
    return values


def _known(sizes: list[Dim], draw: Draw) -> list[int]:
    numbers = (evaluate(size, draw.sizes) for size in sizes)
    return [int(number) for number in numbers if math.isfinite(number)]
