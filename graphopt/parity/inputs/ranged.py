"""Values that keep to an input's range, and reach its ends."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.verdict import Feed

Span = tuple[float, float]
#: Where the range has no end, values go this far.
_REACH = 4.0


def ends_in(span: Span, dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The least and the greatest number of a type in a range, or the nearest if there is none."""
    if dtype.kind != "f":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        low, high = (min(max(end, least), most) for end in span)
        return dtype.type(math.ceil(low)), dtype.type(math.floor(high))
    largest = float(np.finfo(dtype).max)
    nearest = np.clip(span, -largest, largest).astype(dtype)
    first, last = nearest
    first = np.nextafter(first, dtype.type(np.inf)) if float(first) < span[0] else first
    last = np.nextafter(last, dtype.type(-np.inf)) if float(last) > span[1] else last
    return (first, last) if first <= last else (nearest[0], nearest[0])


def clipped(numbers: Any, span: Span, dtype: np.dtype[Any]) -> Array:
    """In the type and in the range. A NaN becomes the number that is nearest to 0."""
    low, high = ends_in(span, dtype)
    numbers = np.asarray(numbers)
    if numbers.dtype.kind == "f":
        numbers = np.where(np.isnan(numbers), 0, numbers if dtype.kind == "f" else np.rint(numbers))
    with np.errstate(all="ignore"):
        inside = numbers.astype(dtype)
    return np.asarray(np.where(numbers <= low, low, np.where(numbers >= high, high, inside)), dtype)


def confined(feed: Feed, ranges: Mapping[str, Span]) -> Feed:
    arrays = {name: x for name in ranges if isinstance(x := feed.get(name), np.ndarray)}
    moved = {name: clipped(x, ranges[name], x.dtype) for name, x in arrays.items()}
    return {**feed, **moved} if moved else feed


def _reach(span: Span) -> Span:
    """The range, with ordinary numbers for its infinite ends."""
    low, high = span
    if math.isinf(low):
        low = min(high, 0) - _REACH * max(1, -high) if high > -1e300 else high
    if math.isinf(high):
        high = max(low, 0) + _REACH * max(1, span[0]) if low < 1e300 else low
    return low, high


def _between(span: Span, share: Any) -> Any:
    low, high = _reach(span)
    return low * (1 - share) + high * share


def spread(like: Array, span: Span, turn: int, rng: np.random.Generator) -> Array:
    """In turn, values all over the range with both its ends, and a bell in its middle."""
    if turn % 2:
        share = np.clip(0.5 + rng.standard_normal(like.shape) / 8, 0, 1)
    else:
        share = np.array(rng.random(like.shape))
        if like.size > 2:
            share.flat[rng.choice(like.size, 2, replace=False)] = 0, 1
    return clipped(_between(span, share), span, like.dtype)


def _wave(shape: tuple[int, ...], period: float) -> Array:
    """A sine along the longest axis."""
    length = max(shape, default=1)
    axis = shape.index(length) if shape else 0
    wave = np.sin((np.arange(length) + 0.5) * (2 * np.pi / period))
    return np.broadcast_to(wave.reshape([-1 if k == axis else 1 for k in range(len(shape))]), shape)


def _quiet(span: Span, shape: tuple[int, ...], rng: np.random.Generator, share: float) -> Any:
    """Faint noise around the number that is nearest to 0."""
    low, high = _reach(span)
    return np.clip(0.0, low, high) + rng.standard_normal(shape) * (high * share - low * share)


#: Each gives numbers for a range and a shape. The most revealing come first.
_STYLES: tuple[Callable[[Span, tuple[int, ...], np.random.Generator], Any], ...] = (
    lambda span, shape, rng: _between(span, rng.integers(0, 2, shape)),
    lambda span, shape, rng: np.zeros(shape),
    lambda span, shape, rng: _between(span, np.ones(shape)),
    lambda span, shape, rng: _between(span, np.zeros(shape)),
    lambda span, shape, rng: _quiet(span, shape, rng, 2e-5),
    lambda span, shape, rng: _between(span, _wave(shape, 16) > 0),
    lambda span, shape, rng: _between(span, _wave(shape, 2) > 0),
    lambda span, shape, rng: _quiet(span, shape, rng, 3e-3),
)


def edge_sets(base: Feed, ranges: Mapping[str, Span], count: int, seed: int) -> Iterator[Feed]:
    """Up to `count` variations of a set: corners, silence, both ends, faint noise and square waves."""
    rng = np.random.default_rng([abs(seed), 1 << 17])
    arrays = {name: x for name in ranges if isinstance(x := base.get(name), np.ndarray)}
    for style in _STYLES[: count * bool(arrays)]:
        made = {n: clipped(style(ranges[n], x.shape, rng), ranges[n], x.dtype) for n, x in arrays.items()}
        yield {**base, **made}
