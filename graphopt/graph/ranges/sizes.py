"""The least and the most that a dynamic size can be."""

import math
from collections.abc import Collection
from functools import reduce

from graphopt.graph.dims import Atom, Dim, terms_of
from graphopt.graph.ranges.step import Span
from graphopt.graph.shapes.evaluation import arguments_of

#: Each dynamic size of an input is taken to be from 1 to this.
MAX_INPUT_SIZE = 65_536
#: A size that depends on data, or that inference cannot follow, is taken to be from 0 to this.
MAX_SIZE = 2**31


def span(size: Dim, of_inputs: Collection[Atom]) -> Span:
    terms = [
        reduce(_product, [_of_atom(atom, of_inputs) for atom in monomial], (float(factor), float(factor)))
        for monomial, factor in terms_of(size).items()
    ]
    return sum(low for low, _ in terms), sum(high for _, high in terms)


def _product(a: Span, b: Span) -> Span:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _of_atom(atom: Atom, of_inputs: Collection[Atom]) -> Span:
    if atom in of_inputs:
        return 1, MAX_INPUT_SIZE
    if atom.op in ("broadcast", "floordiv", "max", "min"):
        lows, highs = zip(*(span(size, of_inputs) for size in arguments_of(atom)), strict=True)
        if atom.op != "floordiv":
            return (max if atom.op == "max" else min)(lows), (min if atom.op == "min" else max)(highs)
        if lows[1] >= 1 and math.isfinite(lows[0] + highs[0] + highs[1]):
            return min(lows[0] // lows[1], lows[0] // highs[1]), max(
                highs[0] // lows[1], highs[0] // highs[1]
            )
    return (atom.low, MAX_SIZE) if atom.low >= 0 else (-math.inf, math.inf)
