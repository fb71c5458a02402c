"""Make up operands for a region, or inputs for a whole model, with the shapes of real ones."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.verdict import Feed

#: Floats are tried at magnitudes between these two, and at any threshold up to the third.
SMALLEST, LARGEST, FARTHEST = 1e-4, 1e3, 1e9
#: The styles of a whole set, the most revealing first.
_FLOAT_STYLES: tuple[str | float, ...] = (
    "large",
    "small",
    "unit",
    "zeros",
    "whole",
    "sparse",
    3e-3,
    20,
    "mixed",
    "-",
    "+",
    "offset",
)
_INTEGER_STYLES = (9, 2**45, 300, 2, 0, 70_000, 2**31)


@dataclass(frozen=True, slots=True)
class Aim:
    """What one operand may hold, and what it should reach."""

    #: The numbers at which something that reads it decides.
    marks: tuple[float, ...] = ()
    #: If it holds indices: how many rows they may pick, or 0 if that is not known.
    rows: int | None = None
    #: Whether the two models have different tables, so that each row must be read.
    every_row: bool = False
    #: Contents for its last axis that bring out a changed weight.
    vectors: tuple[Array, ...] = ()
    #: For strings, those that only one model knows.
    words: tuple[str, ...] = ()
    #: Whether it is a mask or a divisor.
    is_mask: bool = False
    positive: bool = False


def variants(
    base: Feed, aims: Mapping[str, Aim], rng: np.random.Generator, non_finite: bool
) -> Iterator[tuple[Kind, dict[str, Any]]]:
    """Yield sets without end. The operands that have no aim stay as they are."""
    free = {name: aim for name, aim in aims.items() if _is_numeric(base.get(name))}
    flags = [name for name in free if base[name].dtype.kind == "b"]
    aimed = [_aimed(name, base[name], aim, rng) for name, aim in free.items()]
    plain = [(style, None) for style in (*_FLOAT_STYLES[:3], *["nan"] * non_finite, *_FLOAT_STYLES[3:])]
    marked = (("unit", each) for group in itertools.zip_longest(*aimed) for each in group if each)
    planned = (each for pair in itertools.zip_longest(plain, marked) for each in pair if each)
    for name, aim in aims.items():
        for word in aim.words if isinstance(base.get(name), np.ndarray) else ():
            yield Kind.UNUSUAL, {**base, name: np.full_like(base[name], word)}
    for turn in itertools.count() if free else ():
        style, chosen = next(planned, (None, None))
        feed = dict(base)
        for name, aim in free.items():
            step = turn if style else int(rng.integers(1 << 20))
            step >>= flags.index(name) if name in flags else 0  # so that flags take every combination
            if chosen and base[name].dtype.kind in "iu" and turn % 4 == 1:  # so that a sum meets its mark
                step = _INTEGER_STYLES.index(0)
            own = style or _FLOAT_STYLES[step % len(_FLOAT_STYLES)]
            feed[name] = _drawn(base[name], aim, own, step, rng)
            if not style and aim.marks and rng.random() < 0.6:
                around = _around(aim, base[name].dtype)
                count = (
                    feed[name].size if rng.random() < 0.5 else int(rng.integers(1, 4))
                )  # all at once, or a few
                feed[name] = _sprinkled(feed[name], rng.choice(around, count * bool(len(around))), rng)
        if chosen:
            feed[chosen[0]] = chosen[1]
        yield kind_of(feed[name] for name in free), feed


def count_aimed(base: Feed, aims: Mapping[str, Aim]) -> int:
    """How many sets reach every mark and vector once."""
    numeric = ((base[name], aim) for name, aim in aims.items() if _is_numeric(base.get(name)))
    return sum(len(aim.words) for aim in aims.values()) + 2 * sum(
        -(-len(_around(aim, x.dtype)) // max(x.size // 2, 1)) + len(aim.vectors) for x, aim in numeric
    )


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.size > 0 and value.dtype.kind in "biuf"


def kind_of(values: Iterable[Any]) -> Kind:
    floats = [x for x in values if _is_numeric(x) and x.dtype.kind == "f"]
    tops = [float(abs(x).max()) for x in floats]
    if not np.isfinite(tops).all():
        return Kind.NON_FINITE
    if max(tops, default=0) > LARGEST:
        return Kind.THRESHOLD
    if any(top > 8 or 0 < top < 0.05 for top in tops):
        return Kind.LARGE
    return Kind.UNUSUAL if all(x.all() for x in floats) else Kind.ZEROS


def _aimed(name: str, like: Array, aim: Aim, rng: np.random.Generator) -> Iterator[tuple[str, Array]]:
    around, room = _around(aim, like.dtype), max(like.size // 2, 1)
    for start in range(0, len(around), room):
        yield name, _sprinkled(_drawn(like, aim, "unit", 0, rng), around[start : start + room], rng)
    for vector in aim.vectors:
        if like.dtype.kind == "f" and like.shape[-1:] == vector.shape:
            yield name, np.broadcast_to(vector, like.shape).astype(like.dtype)
    for number in (
        around if like.size > 1 else ()
    ):  # a sum or a mean crosses a threshold only with all of them
        yield name, np.full_like(like, number)


def _around(aim: Aim, dtype: np.dtype[Any]) -> Array:
    """Each mark, and numbers on both sides of it."""
    marks = np.array(aim.marks, np.float64)
    if dtype.kind == "f":
        marks = marks[abs(marks) <= min(FARTHEST, float(np.finfo(dtype).max) / 4)]
        near = [np.nextafter(marks.astype(dtype), dtype.type(end))[marks != 0] for end in (-np.inf, np.inf)]
        return np.concatenate([marks, marks * 1.01, marks * 0.99, marks * 2, *near]).astype(dtype)
    if dtype.kind == "b" or aim.is_mask:
        return np.zeros(0, dtype)
    low, high = _limits(aim, dtype)
    low = -1 if aim.rows and dtype.kind == "i" else low  # an index may count from the end
    whole = (int(mark) + step for step in (0, 1, -1) for mark in marks)
    return np.array([*dict.fromkeys(number for number in whole if low <= number <= high)], dtype)


def _limits(aim: Aim, dtype: np.dtype[Any]) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    if aim.rows is not None:
        return 0, min(int(limits.max), max(aim.rows - 1, 0))
    return 1 if aim.positive else int(limits.min), int(limits.max)


def _sprinkled(array: Array, numbers: Array, rng: np.random.Generator) -> Array:
    count = min(array.size, max(len(numbers), min(array.size // 4, 4096))) if len(numbers) else 0
    array.flat[rng.choice(array.size, count, replace=False)] = np.resize(numbers, count)
    return array


def _drawn(like: Array, aim: Aim, style: str | float, step: int, rng: np.random.Generator) -> Array:
    if like.dtype.kind == "b" or aim.is_mask:
        share = step % 2 if like.size == 1 else (0.5, 0, 1, 0.9)[step % 4]
        return np.array(rng.random(like.shape) < share, like.dtype)
    if aim.rows == 0:
        return np.array(rng.permutation(like.ravel()).reshape(like.shape))
    if like.dtype.kind != "f" or aim.rows:
        low, high = _limits(aim, like.dtype if like.dtype.kind != "f" else np.dtype(np.int32))
        reach = high if aim.rows else _INTEGER_STYLES[step % len(_INTEGER_STYLES)]
        drawn = rng.integers(max(low, -reach), max(low, min(high, reach)), like.shape, endpoint=True)
        return np.array(drawn, like.dtype)
    return np.array(_floats(like.shape, style, rng), like.dtype)


def _floats(shape: tuple[int, ...], style: str | float, rng: np.random.Generator) -> Any:
    if style == "zeros":
        return np.zeros(shape)
    if style == "whole":  # ties, and the steps of Floor and Round
        return rng.integers(-6, 7, shape) / 2
    if style in ("large", "small"):
        return (rng.random(shape, np.float32) * 2 - 1) * (LARGEST if style == "large" else 2 * SMALLEST)
    normal = np.asarray(rng.standard_normal(shape, np.float32))
    match style:
        case "sparse":
            return np.where(rng.random(shape) < 2 / max((2, *shape[-1:])), normal * 30, 0)
        case "mixed":
            return np.sign(normal) * SMALLEST * (LARGEST / SMALLEST) ** rng.random(shape)
        case "+" | "-":
            return abs(normal) * (1 if style == "+" else -1)
        case "offset":  # a variance by one pass cancels here
            return 100 + normal / 8
        case "nan":
            return _sprinkled(normal, rng.permutation([np.nan, np.inf, -np.inf]), rng)
    return normal if isinstance(style, str) else normal * style
