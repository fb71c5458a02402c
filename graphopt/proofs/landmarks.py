"""The numbers that a rule or a model names. A wrong rule is most often wrong just beside one of them."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from graphopt.graph.ir import Model
from graphopt.rewrites.language.syntax import Guarded, Literal, Rule, parts
from graphopt.rewrites.language.terms import Fixed, subterms

#: The longest axis that a test makes.
LONGEST = 70_000
_FEW = 8


def of_rule(rule: Rule) -> tuple[float, ...]:
    """From its left side, its guards and its right side."""
    patterns = parts(rule.pattern)
    terms = [rule.replacement, *(term for _, term in rule.clauses)]
    terms += [part.guard for part in patterns if isinstance(part, Guarded)]
    given = [part.value for part in patterns if isinstance(part, Literal)]
    given += [part.value for term in terms for part in subterms(term) if isinstance(part, Fixed)]
    return tuple(sorted({*_numbers(given)}))


def of_model(model: Model) -> tuple[float, ...]:
    """From its attributes and its small constants."""
    tensors = [v.const for v in model.constants() if v.const and v.const.size <= _FEW]
    given = [np.ravel(tensor.array()).tolist() for tensor in tensors]
    given += [a for node in model.graph.nodes for name, a in node.attrs.items() if name != "to"]
    return tuple(sorted({*_numbers(given)}))


def sizes_near(numbers: Iterable[float]) -> list[int]:
    """Lengths of an axis on both sides of the numbers that are too large for a usual test to pass."""
    whole = {int(abs(number)) for number in numbers if 4 <= abs(number) < LONGEST and number == int(number)}
    return sorted({size + step for size in whole for step in (-1, 0, 1, 2)})


def _numbers(given: Iterable[Any]) -> Iterator[float]:
    for item in given:
        if isinstance(item, tuple | list):
            yield from _numbers(item)
        elif type(item) in (int, float) and abs(item) < 1e308 and math.isfinite(item):
            yield item
