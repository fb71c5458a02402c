"""Helpers that write a Resize of fixed sizes as Gathers and weighted sums, one axis at a time."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from graphopt.graph.attributes import default_of
from graphopt.graph.dtypes import FLOATS, Array, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import (
    UnknownError,
    elements_of,
    normal_axes,
    numbers,
    paired,
    rank_of,
    require,
    shape_of,
)
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.places import MAX_AXES, along
from graphopt.rewrites.language import values

#: The longest axis, and the most elements that may make one result along it.
_MAX_SIZE, _MAX_TAPS = 1 << 16, 64
#: onnxruntime computes coordinates in float32, which decides the ties of the nearest element.
_F = np.float32


@dataclass(frozen=True, slots=True)
class _Axis:
    index: int
    before: int
    after: int
    scale: np.float32
    #: The region of interest's start and end, as shares of the axis.
    region: tuple[np.float32, np.float32]


def no_operand(draft: Draft) -> Value | None:
    """What stands for an input that a Resize does not use: an empty one before opset 13."""
    return None if draft.opset >= 13 else draft.constant((), DType.FLOAT32)


def with_one(draft: Draft, x: Value | None) -> Value | None:
    """A Resize's scales or sizes, with a 1 for one more axis. One that is unused stays as it is."""
    return x if x is None or x.shape == (0,) else draft.add("Concat", x, (1,), axis=0)


def resampled(draft: Draft, x: Value) -> Value:
    """What the Resize at the rule's root makes of `x`."""
    require(draft.opset >= 11 and draft.root.qualified == "Resize" and rank_of(x) <= MAX_AXES)
    with np.errstate(all="ignore"):  # what odd settings make infinite is refused afterwards
        return _resampled(draft, x)


def _resampled(draft: Draft, x: Value) -> Value:
    schema, original = draft.schema("Resize"), x
    attrs = {
        name: default_of(schema, name) for name in ("antialias", "keep_aspect_ratio_policy", *schema.attrs)
    }
    attrs |= draft.root.attrs
    axes = _axes(draft, x, attrs)
    if all(axis.before == axis.after for axis in axes):  # onnxruntime then copies, whatever the scales are
        return draft.add("Identity", x)
    outside = []
    for axis in axes:
        source = _coordinates(axis, attrs["coordinate_transformation_mode"])
        require(np.isfinite(source).all())
        taps = (
            [(_nearest(source, attrs["nearest_mode"]), None)]
            if attrs["mode"] == "nearest"
            else _taps(source, axis, attrs)
        )
        x = reduce(partial(draft.add, "Add"), (_weighted(draft, x, axis, *tap) for tap in taps))
        if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
            beyond = (source < 0) | (source > axis.before - 1)
            outside += [(axis.index, beyond)] * bool(beyond.any())
    for index, beyond in outside:
        mask = along(draft, draft.constant(Tensor.of(beyond)), original, index)
        x = draft.add("Where", mask, attrs["extrapolation_value"], x)
    return x


def _axes(draft: Draft, x: Value, attrs: dict[str, Any]) -> list[_Axis]:
    """Those whose scale is not 1."""
    node, shape = draft.root, shape_of(x)
    chosen = normal_axes(attrs.get("axes") or range(rank_of(x)), rank_of(x))
    roi, scales, sizes = (() if not (v := node.input(k)) or v.shape == (0,) else v for k in (1, 2, 3))
    is_cropped = attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    require(chosen and len({*chosen}) == len(chosen) and bool(scales) != bool(sizes))
    ends = _floats(roi) if is_cropped else [_F(0)] * len(chosen) + [_F(1)] * len(chosen)
    regions = dict(paired(chosen, paired(ends[: len(chosen)], ends[len(chosen) :])))
    if not sizes:
        factors = {k: scale for k, scale in paired(chosen, _floats(scales)) if scale != 1}
        wanted = {k: _whole(scale * _F(numbers([shape[k]])[0])) for k, scale in factors.items()}
    else:
        wanted, policy = dict(paired(chosen, elements_of(sizes))), attrs["keep_aspect_ratio_policy"]
        require(policy in ("stretch", "not_larger", "not_smaller"))
        wanted = {k: size for k, size in wanted.items() if size != shape[k] or policy != "stretch"}
        require(all(min(numbers([shape[k], size])) > 0 for k, size in wanted.items()))
        factors = {k: _F(size) / _F(numbers([shape[k]])[0]) for k, size in wanted.items()}
        if policy != "stretch":
            scale = (min if policy == "not_larger" else max)(factors.values())
            factors = dict.fromkeys(factors, scale)
            wanted = {k: _whole(scale * _F(numbers([shape[k]])[0]) + 0.5) for k in factors}
    # Runtimes disagree on a region of an axis whose scale is 1.
    require(all(region == (0, 1) for k, region in regions.items() if factors.get(k, 1) == 1))
    found = [_Axis(k, numbers([shape[k]])[0], wanted[k], s, regions[k]) for k, s in factors.items() if s != 1]
    require(all(0 < size <= _MAX_SIZE for axis in found for size in (axis.before, axis.after)))
    return found


def _floats(given: Any) -> list[np.float32]:
    require(isinstance(given, Value) and given.dtype in FLOATS)
    return [*map(_F, values.items(given))]


def _whole(size: float | np.float32) -> int:
    require(math.isfinite(size))
    return math.floor(size)


def _coordinates(axis: _Axis, mode: str) -> Array:
    """Where along the input each element of the result lies."""
    x, half, last = np.arange(axis.after, dtype=_F), _F(0.5), _F(axis.before - 1)
    (start, end), steps = axis.region, _F(max(axis.after - 1, 1))
    centred: Array = (x + half) / axis.scale - half
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + _F(axis.before) / 2 * (1 - _F(axis.after) / (axis.scale * _F(axis.before)))
        case "pytorch_half_pixel":
            return centred * (axis.after > 1)
        case "align_corners":
            return x * last / steps
        case "asymmetric":
            return x / axis.scale
        case "tf_half_pixel_for_nn":
            return (x + half) / axis.scale
        case "tf_crop_and_resize":
            return (
                start * last + x * (end - start) * last / steps
                if axis.after > 1
                else x + half * (start + end) * last
            )
    raise UnknownError


def _nearest(source: Array, rounding: str) -> Array:
    wide = source.astype(np.float64)
    ways = {"floor": np.floor(wide), "ceil": np.ceil(wide), "round_prefer_ceil": np.floor(wide + 0.5)}
    ways["round_prefer_floor"] = np.ceil(wide - 0.5)
    require(rounding in ways)
    found: Array = ways[rounding]
    return found


def _taps(source: Array, axis: _Axis, attrs: dict[str, Any]) -> list[tuple[Array, Array | None]]:
    """Pairs of positions and weights. Antialiasing widens the filter as the axis shrinks."""
    is_cubic, a = attrs["mode"] == "cubic", attrs["cubic_coeff_a"]
    narrowing = min(float(axis.scale), 1) if attrs["antialias"] else 1
    reach = math.ceil((1 + is_cubic) / narrowing)
    require(2 * reach <= _MAX_TAPS)
    places = np.floor(source) + np.arange(1 - reach, reach + 1)[:, None]
    d = abs(places - source) * narrowing
    cubic = np.select(
        [d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a]
    )
    weights = cubic if is_cubic else np.maximum(1 - d, 0)
    if attrs["exclude_outside"]:
        weights = weights * ((places >= 0) & (places < axis.before))
    totals = weights.sum(0)
    weights = weights / np.where(totals == 0, 1, totals)
    require(np.isfinite(weights).all())
    return [(row, weight) for row, weight in zip(places, weights, strict=True) if weight.any()] or [
        (places[0], weights[0])
    ]


def _weighted(draft: Draft, x: Value, axis: _Axis, places: Array, weights: Array | None) -> Value:
    picked = draft.add(
        "Gather", x, draft.constant(Tensor.of(places.clip(0, axis.before - 1), DType.INT64)), axis=axis.index
    )
    if weights is None:
        return picked
    return draft.add("Mul", picked, along(draft, draft.constant(Tensor.of(weights, x.dtype)), x, axis.index))
