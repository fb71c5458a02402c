"""Carry a wish, the way that a value should move, back along a tape to the inputs.

A wish is a gradient wherever there is one. Where a step is flat, as a Relu below 0 or a comparison is,
the wish passes if it leads off the flat, and stops if the step already gives all that it can.
"""

from collections.abc import Mapping

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.graph.properties import Kind
from graphopt.parity.witness.elementwise import ELEMENTWISE
from graphopt.parity.witness.layers import LAYERS
from graphopt.parity.witness.movement import MOVEMENT
from graphopt.parity.witness.operands import Operands, Rule
from graphopt.parity.witness.tape import Tape

_RULES: dict[str, Rule] = ELEMENTWISE | LAYERS | MOVEMENT
#: An untrusted node's operands and attributes may not fit each other, and a value may not be observed.
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
#: Wishes are cut to this, so that products with an infinite operand keep their sign.
_STRONGEST = 1e100


def wishes_for(tape: Tape, values: Mapping[str, Array], start: str, wish: Array) -> dict[str, Array]:
    """The wishes that reach values which no call on the tape computes."""
    wishes = {start: wish}
    for call in reversed(tape.calls):
        for position, name in enumerate(call.outputs):
            if (wish_here := wishes.pop(name, None)) is None:
                continue
            rule = _RULES.get(call.op, _reshaped if call.kind is Kind.VIEW else _straight)
            operands = Operands(call, values, position)
            for k in call.varying:
                try:
                    if (found := rule(operands, wish_here, k)) is not None:
                        found = _summed(_bounded(np.asarray(found)), values[call.inputs[k]].shape)
                        wishes[call.inputs[k]] = wishes.get(call.inputs[k], 0) + found
                except _MISFITS:
                    continue
    return wishes


def _reshaped(x: Operands, wish: Array, k: int) -> Array | None:
    return wish.reshape(x.shape(0)) if k == 0 else None


def _straight(x: Operands, wish: Array, k: int) -> Array | None:
    """Most operators without a rule are activations and roundings, which rise with their operand."""
    return wish if k == 0 and wish.shape == x.shape(0) else None


def _bounded(wish: Array) -> Array:
    if np.abs(wish).max(initial=0) < _STRONGEST:
        return wish
    return np.asarray(np.clip(np.where(np.isnan(wish), 0, wish), -_STRONGEST, _STRONGEST))


def _summed(wish: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if wish.shape == shape:
        return wish
    wish = np.broadcast_to(wish, np.broadcast_shapes(wish.shape, shape))
    wish = wish.sum(tuple(range(wish.ndim - len(shape))))
    return np.asarray(wish.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True))
