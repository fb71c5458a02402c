"""The input sets on which a pair of models is compared."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, Array, DType
from graphopt.proofs import landmarks, samples
from graphopt.proofs.cases import Case
from graphopt.proofs.stepping import Feed
from graphopt.rewrites.language.syntax import OPT_IN

Sample: TypeAlias = Callable[[DType, tuple[int, ...], np.random.Generator], Array]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

_MAX_ELEMENTS = 1 << 18


def drawn(
    case: Case, tags: frozenset[str], numbers: Sequence[float], rng: np.random.Generator, empty: bool
) -> Iterator[Feed]:
    """Every kind of values at the case's usual sizes, and some kinds at each other size."""
    numbers = [*numbers, *landmarks.of_model(case.model)]
    kinds = _kinds(tags, numbers, rng)
    usual, *others = _sizings(case, numbers, rng, empty)
    for shapes, chosen in [(usual, kinds), *((shapes, [kinds[0], _any_of(kinds, rng)]) for shapes in others)]:
        for kind in chosen if all(map(math.prod, shapes.values())) else chosen[:1]:
            feed = {}
            for port in case.model.graph.input_ports:
                # An input now and then stays ordinary, or takes another kind than the others.
                own = (
                    kind
                    if kind is kinds[0] or len(shapes) == 1 or rng.random() < 0.75
                    else _any_of(kinds, rng)
                )
                feed[port.name] = _promised(own(port.dtype, shapes[port.name], rng), tags)
            yield feed | case.fixed


def _any_of(kinds: list[Sample], rng: np.random.Generator) -> Sample:
    return kinds[rng.integers(len(kinds))]


def _kinds(tags: frozenset[str], numbers: Sequence[float], rng: np.random.Generator) -> list[Sample]:
    common: list[Sample] = [samples.ordinary, samples.ties, partial(samples.around, numbers)]
    if not tags:
        return [*common, samples.extremes, samples.extremes, samples.any_size]
    # A small constant matters beside inputs of its own size, or of its root's if it is added to a square.
    sizes = [abs(number) for number in numbers if number and not 0.1 < abs(number) < 4]
    size = sizes[rng.integers(len(sizes))] ** rng.choice((1, 0.5)) if sizes else 1.0
    factors = (size, 10 ** rng.uniform(-9, -2), 10 ** rng.uniform(0.5, 3))
    kinds = common + [partial(samples.scaled, factor) for factor in factors if factor != 1]
    return kinds + ([] if tags & OPT_IN else [samples.non_finite])


def _promised(array: Array, tags: frozenset[str]) -> Array:
    """An `unsafe` rule is tested on positive numbers only."""
    if "unsafe" not in tags or DType.of(array) not in FLOATS | INTEGERS:
        return array
    return np.asarray(np.where(array == 0, 1, np.abs(array))).astype(array.dtype)


def _sizings(case: Case, numbers: Sequence[float], rng: np.random.Generator, empty: bool) -> list[Shapes]:
    """The inputs' shapes for several choices of the dynamic sizes, the usual one first."""
    usual = case.usual_sizes()
    choices = [usual]
    if names := [*usual]:
        choices += [dict.fromkeys(names, 1), {name: int(rng.choice((1, 2, 2, 5))) for name in names}]
        if len(names) > 1:
            choices.append(usual | {names[rng.integers(len(names))]: 1})
        if near := landmarks.sizes_near(numbers):
            for size in (near[-1], near[rng.integers(len(near))]):
                choices.append(usual | {names[rng.integers(len(names))]: size})
        if empty:
            choices.append(usual | {names[rng.integers(len(names))]: 0})
    first, *others = map(case.shapes_at, choices)
    return [first, *(s for s in others if sum(map(math.prod, s.values())) <= _MAX_ELEMENTS)]


def every_half(case: Case) -> Feed | None:
    """All float16 values, if the model's one input has just room for them."""
    ports = case.model.graph.input_ports
    if [port.dtype for port in ports] != [DType.FLOAT16] or case.usual_sizes():
        return None
    ((name, shape),) = case.shapes_at({}).items()
    return {name: samples.every_float16().reshape(shape)} if math.prod(shape) == 2**16 else None
