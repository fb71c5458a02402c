"""Confirm in onnxruntime that a rule is wrong on a model which a solver proposes."""

from collections.abc import Sequence

import numpy as np

from graphopt.errors import GraphoptError
from graphopt.graph.dtypes import Array
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model
from graphopt.graph.shapes.facts import UnknownError
from graphopt.proofs import landmarks
from graphopt.proofs.cases import Case
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.feeds import drawn
from graphopt.proofs.firing import fire, pair_of
from graphopt.rewrites.language.syntax import Rule

#: A solver's model need not be valid, and nothing has checked it as a file's model is checked.
_ODD_MODEL = (
    GraphoptError,
    UnknownError,
    ArithmeticError,
    AssertionError,
    LookupError,
    TypeError,
    ValueError,
)


def fires(rule: Rule, left: Model) -> bool:
    """Whether the engine fires the rule at the node that gives the model's first output."""
    try:
        return fire(rule, left).right is not None
    except _ODD_MODEL:
        return False


def confirm(
    rule: Rule, left: Model, feeds: Sequence[dict[str, Array]], seed: int = 0
) -> Counterexample | None:
    """Compare the model with what the rule makes of it, on the feeds and then on drawn ones like the first.

    None if the rule does not fire, the model does not run, or nothing differs. The model is not changed.
    """
    try:
        infer(left := left.clone())
        right = fire(rule, left).right
        if right is None or (pair := pair_of(rule, left, right)) is None:
            return None
        ports, rng = left.graph.input_ports, np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            given = [
                {p.name: np.asarray(feed[p.name]).astype(p.dtype.numpy) for p in ports} for feed in feeds
            ]
        if (found := pair.counterexample(given)) or not given:
            return found
        case = Case(left, {name: array.shape for name, array in given[0].items()})
        # Sizes and indices stay as they were given: drawn ones would not fit, or would ask for huge tensors.
        case.fixed = {v.name: given[0][v.name] for v in left.graph.inputs if case.is_argument(v)}
        return pair.counterexample(drawn(case, rule.tags, landmarks.of_rule(rule), rng, empty=False))
    except _ODD_MODEL:
        return None
