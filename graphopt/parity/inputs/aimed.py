"""Input sets for what a region's made-up operands cannot reach: masks, caches, flags, settings and sizes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dims import Sym
from graphopt.graph.dtypes import FLOATS, Array
from graphopt.parity.inputs.generator import Generator, Recipe
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.operands import attributes
from graphopt.parity.verdict import Feed

#: An input with no more elements than this is a flag or a setting.
_SETTING = 8
#: The most sets that vary flags, and settings, for a large model and for a small one.
_MOST = 4, 32
#: A length or a count is set no higher than this.
_LONGEST = 4096

Pins = tuple[tuple[str, int, int], ...]


def sized(generator: Generator, recipe: Recipe, pins: Pins) -> Feed | None:
    """A set with these sizes, and the others as small as the model allows."""
    with suppress(CannotVerifyError):
        return generator.feed(replace(recipe, batch=1, length=min(recipe.length, 3), pins=pins), 2)
    return None


def aimed_sets(
    generator: Generator, recipe: Recipe, base: Feed, marks: Mapping[str, Iterable[float]]
) -> Iterator[tuple[Kind, Feed]]:
    """Variations of a set that ran. `marks` are the numbers that each input is compared with."""
    arrays = {name: x for name, x in base.items() if isinstance(x, np.ndarray) and x.size}
    masks = [name for name, x in arrays.items() if is_mask(generator, name, x)]
    flags = [name for name, x in arrays.items() if x.dtype.kind == "b" and name not in masks]
    most = _MOST[generator.cheap]
    feeds = [*_paddings(base, masks)]
    if (pins := _caches(generator)) and (first_step := sized(generator, recipe, pins)):
        feeds += [first_step, *itertools.islice(_paddings(first_step, masks), 1)]
    settings = (
        itertools.product((False, True), repeat=len(flags)) if 2 ** len(flags) <= most else np.eye(len(flags))
    )
    for values in itertools.islice(settings, most if flags else 0):
        feeds.append({**base, **{n: np.full_like(base[n], v) for n, v in zip(flags, values, strict=True)}})
    feeds += itertools.islice(_settings(generator, arrays, base, marks), most)
    yield from ((Kind.UNUSUAL, feed) for feed in feeds)
    free = [n for n, x in arrays.items() if x.dtype.kind == "f" and not generator.role(n).uses - {"positive"}]
    for top in (1e3, 2e-4) if free and generator.cheap else ():
        yield Kind.LARGE, {**base, **{name: _scaled(base[name], top) for name in free}}


def is_mask(generator: Generator, name: str, array: Array) -> bool:
    return "mask" in generator.role(name).uses or (array.dtype.kind == "b" and array.ndim > 1)


def _paddings(feed: Feed, masks: list[str]) -> Iterator[Feed]:
    """All masks, and each alone: padded on the left, and nothing but padding."""
    for kept in (slice(-1, None), slice(0)):
        for names in [masks, *([name] for name in masks[: 3 * (len(masks) > 1)])] if masks else ():
            padded = {name: np.zeros_like(feed[name]) for name in names}
            for mask in padded.values():
                np.atleast_1d(mask)[..., kept] = 1
            yield {**feed, **padded}


def _caches(generator: Generator) -> Pins:
    """Pin to 0 each dynamic axis along which a float input is joined to something else."""
    found = []
    for value in generator.fed:
        shape = value.shape or ()
        for node in value.uses if value.dtype in FLOATS and shape else ():
            if node.op in ("Concat", "cat.default") and node.input(0) is value:
                axis = attributes(node).get("axis", attributes(node).get("dim", 0)) % len(shape)
            elif "Attention" in node.op and len(shape) == 4 and value not in node.inputs[:3]:
                axis = 2
            else:
                continue
            found += [(value.name, axis, 0)] * isinstance(shape[axis], Sym)
    return tuple(found)


def _settings(
    generator: Generator, arrays: Mapping[str, Array], base: Feed, marks: Mapping[str, Iterable[float]]
) -> Iterator[Feed]:
    for step in (0, 1, -1):
        for name, x in arrays.items():
            role = generator.role(name)
            if (
                x.dtype.kind not in "iu"
                or (x.size > _SETTING and "length" not in role.uses)
                or "index" in role.uses
            ):
                continue
            limits = np.iinfo(x.dtype)
            low, high = (0, _LONGEST) if role.uses & {"size", "length"} else (limits.min, limits.max)
            for mark in dict.fromkeys((*marks.get(name, ()), *role.compared, *[0] * ("length" in role.uses))):
                if low <= int(mark) + step <= min(high, limits.max):
                    yield {**base, name: np.full_like(x, int(mark) + step)}


def _scaled(array: Array, top: float) -> Array:
    return np.asarray(array * (top / max(float(abs(array).max()), 1e-3)), array.dtype)
