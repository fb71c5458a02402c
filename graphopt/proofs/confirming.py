"""Confirm in onnxruntime that a rule is wrong on a model which a solver proposes."""

from collections.abc import Sequence

import numpy as np

from graphopt.errors import GraphoptError
from graphopt.graph.dtypes import Array
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model
from graphopt.graph.shapes.facts import UnknownError
from graphopt.proofs import samples
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.firing import pair_of, rewritten
from graphopt.rewrites.language.syntax import Rule

#: A solver's model need not be valid, and nothing has checked it as a file's model is checked.
_ODD_MODEL = (GraphoptError, UnknownError, ArithmeticError, AssertionError, LookupError, TypeError, ValueError)


def fires(rule: Rule, left: Model) -> bool:
    """Whether the engine fires the rule at the node that gives the model's first output."""
    try:
        return rewritten(rule, left) is not None
    except _ODD_MODEL:
        return False


def confirm(rule: Rule, left: Model, feeds: Sequence[dict[str, Array]], seed: int = 0) -> Counterexample | None:
    """Compare the model with what the rule makes of it, on the feeds and then on drawn ones like the first.

    None if the rule does not fire, the model does not run, or nothing differs. The model is not changed.
    """
    try:
        infer(left := left.clone())
        if (pair := pair_of(rule, left)) is None:
            return None
        ports, rng = left.graph.input_ports, np.random.default_rng(seed)
        with np.errstate(all="ignore"):
            given = [{p.name: np.asarray(feed[p.name]).astype(p.dtype.numpy) for p in ports} for feed in feeds]
        drawn = [
            {p.name: samples.positive(p.dtype, feed[p.name].shape, rng) for p in ports} for feed in given[:1] * 3
        ]
        return pair.counterexample((feed, "values" if rule.tags else "bits") for feed in given + drawn)
    except _ODD_MODEL:
        return None
