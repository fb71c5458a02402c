"""Input sets that hold edge cases: zeros, NaN and Inf, large values, odd sizes, overridden defaults."""

import math
from collections.abc import Iterator
from enum import Enum

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dtypes import FLOATS, INTEGERS, NATIVE, Array, DType
from graphopt.parity.inputs.generator import Generator, Recipe, elements_in, shapes_of
from graphopt.parity.inputs.ranged import edge_sets
from graphopt.parity.verdict import Feed

#: The most bytes of overridable defaults that one input set replaces.
_OVERRIDDEN = 16 << 20
#: The most sets at the ends of the ranges, for a large model and for a small one.
_ENDS = 3, 8


class Kind(Enum):
    """What an input set holds, which decides what two models must agree on."""

    ORDINARY = "ordinary inputs"
    #: Compared like ordinary ones, but a model need not take them.
    UNUSUAL = "unusual but finite inputs"
    ZEROS = "inputs with 0 and -0"
    #: NaN and Inf count as alike.
    NON_FINITE = "inputs with NaN and Inf"
    #: A rewrite may avoid an overflow, so the first model's non-finite results are not compared.
    LARGE = "large or small inputs"
    #: Floats overflow and underflow here, so only integers and truth values are compared.
    HUGE = "very large inputs"
    #: Numbers near a far threshold. Either model may overflow, so only what is finite in both is compared.
    THRESHOLD = "inputs near a threshold"
    #: Corners, silence and the like. Compared as large inputs are, but after a conversion to half precision
    #: only for being finite, since there the results are often rounding noise.
    ENDS = "inputs at the ends of their ranges"
    #: Reductions over nothing are ill defined, so only shapes are compared.
    EMPTY = "an empty batch"


def at_ends(generator: Generator, bases: list[Feed]) -> list[Feed]:
    """Variations of the smallest set that take each input with a range to its ends."""
    base, count = min(bases, key=elements_in), _ENDS[not generator.large]
    return [*edge_sets(base, generator.free_ranges, count, generator.seed)]


def probes(generator: Generator, bases: list[Feed], recipe: Recipe) -> Iterator[tuple[Kind, Feed]]:
    """Variations of input sets that ran; `recipe` made the first. A model that is costly to run gets few."""
    rng = np.random.default_rng([abs(generator.seed), 1 << 16])
    smallest = min(bases, key=lambda feed: sum(map(math.prod, shapes_of(feed))))
    yield from ((Kind.ENDS, feed) for feed in at_ends(generator, bases))
    plain = [name for name, value in smallest.items() if _is_data(generator, name, value)]
    floats = [name for name in plain if smallest[name].dtype.kind == "f"]
    if not generator.cheap and floats - generator.ranges.keys():
        mixed = {
            name: _sprinkled(smallest[name], [0.0, -0.0, np.nan, np.inf, -np.inf], rng, 0) for name in floats
        }
        yield Kind.NON_FINITE, {**smallest, **mixed}
    yield from _overrides(generator, smallest, rng)
    if not generator.cheap:
        return
    yield from _other_sizes(generator, recipe)
    for turn, base in enumerate([*bases, *bases] if floats else ()):
        names = [name for name in floats if name in base]
        marks = [[0.0, -0.0], [-0.0], [0.0], [0.0, 1.0, -1.0, 0.5]][turn % 4]
        yield (
            Kind.ZEROS,
            {
                **base,
                **{
                    n: _sprinkled(base[n], marks + generator.role(n).compared * (turn > 1), rng, 0.5)
                    for n in names
                },
            },
        )
        specials = [[np.nan], [np.inf], [-np.inf], [np.nan, np.inf, -np.inf, 0.0]][turn % 4]
        for chosen in [names, *([name] for name in names[: 4 * (len(names) > 1)])]:
            yield Kind.NON_FINITE, {**base, **{n: _sprinkled(base[n], specials, rng, 0.1) for n in chosen}}
    for kind, scale, spread in ((Kind.UNUSUAL, -1, 9), (Kind.LARGE, 8, 300), (Kind.HUGE, 300, 2**31)):
        changed = {name: _scaled(smallest[name], scale, spread, rng) for name in plain}
        if changed:
            yield kind, {**smallest, **changed}


def _is_data(generator: Generator, name: str, value: object) -> bool:
    """Whether the input may hold any number. One that sets a size could make a run endless."""
    if not isinstance(value, np.ndarray) or not value.size or value.dtype.kind not in "fiu":
        return False
    uses = generator.role(name).uses
    if value.dtype.kind != "f":
        return not uses
    return not uses - {"positive"} and not (generator.large and value.size <= 8)


def _sprinkled(array: Array, marks: list[float], rng: np.random.Generator, share: float) -> Array:
    count = min(array.size, max(int(array.size * share), min(len(marks), (array.size + 1) // 2)))
    marked = array.copy()
    with np.errstate(over="ignore"):
        marked.flat[rng.choice(array.size, count, replace=False)] = np.resize(rng.permutation(marks), count)
    return marked


def _scaled(array: Array, scale: int, spread: int, rng: np.random.Generator) -> Array:
    if array.dtype.kind == "f":
        return np.asarray(
            array * scale if scale < 0 else rng.standard_normal(array.shape) * scale, array.dtype
        )
    limits = np.iinfo(array.dtype)
    return np.asarray(
        rng.integers(max(-spread, limits.min), min(spread, limits.max), array.shape), array.dtype
    )


def _other_sizes(generator: Generator, recipe: Recipe) -> Iterator[tuple[Kind, Feed]]:
    variants = [
        (Kind.UNUSUAL, Recipe(3, 4, batch_spread=1, spread=1)),
        (Kind.UNUSUAL, Recipe(1, 1, spread=0)),
        (Kind.UNUSUAL, Recipe(2, 3, batch_spread=1, spread=-1)),
        (Kind.UNUSUAL, Recipe(3, 70, spread=0)),
        (Kind.EMPTY, Recipe(0, recipe.length, spread=recipe.spread)),
    ]
    for turn, (kind, variant) in enumerate(variants, 2):
        # Broadcasting lets a dimension be 1, which the constraints pass over.
        for loose in (False, True) if variant.length == 1 else (False,):
            try:
                feed = generator.feed(variant, turn, loose)
            except CannotVerifyError:
                continue
            counts = [math.prod(shape) for shape in shapes_of(feed)]
            if sum(counts) <= 1 << 20 and (kind is not Kind.EMPTY or 0 in counts):
                yield kind, feed


def _overrides(generator: Generator, base: Feed, rng: np.random.Generator) -> Iterator[tuple[Kind, Feed]]:
    defaults = {port.name: port.default for port in generator.ports.values() if port.default is not None}
    for family in (FLOATS & NATIVE, INTEGERS | {DType.BOOL}):
        changed, room = {}, _OVERRIDDEN
        for name, tensor in sorted(defaults.items(), key=lambda item: item[1].nbytes):
            if tensor.dtype in family and (room := room - tensor.nbytes) >= 0:
                array = tensor.array()
                if array.dtype.kind == "f":  # signs stay, since a variance must be positive
                    other: Array = np.where(array == 0, 0.25, array) * rng.uniform(0.5, 0.9, array.shape)
                else:
                    other = array ^ True
                changed[name] = np.asarray(other, array.dtype)
        if changed:
            yield Kind.UNUSUAL, {**base, **changed}
