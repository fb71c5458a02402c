"""Prove that a value holds no NaN, or no infinity, from the nodes that compute it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Special
from graphopt.graph.records import record_of
from graphopt.graph.tensor import Tensor

#: How many nodes one proof may look at.
_BUDGET = 64
_MAX_ELEMENTS = 1 << 22

#: What the conditions around an element rule out for other values in the same place.
Excluded = Mapping[Value, Special]
_PROVED: ContextVar[Excluded | None] = ContextVar("proved", default=None)


@contextmanager
def ruling_out(proved: Excluded) -> Iterator[None]:
    """Within the block, proofs may build on what is known from elsewhere of some values' every element."""
    token = _PROVED.set(proved)
    try:
        yield
    finally:
        _PROVED.reset(token)


def possible(value: Value) -> Special:
    return _Proof().of(value, {})


class _Proof:
    def __init__(self) -> None:
        self.steps = 0
        self.proved = _PROVED.get() or {}

    def of(self, value: Value | None, excluded: Excluded) -> Special:
        if value is None or value.dtype in INTEGERS or value.dtype is DType.BOOL:
            return Special.NONE
        self.steps += 1
        node, found = value.producer, Special.ANY
        if value.dtype in FLOATS and value.const is not None:
            found = _held(value.const)
        elif value.dtype in FLOATS and node and node.input(0) and not node.domain and self.steps < _BUDGET:
            found = self._result(node, value.dtype, excluded)
        return found & ~excluded.get(value, Special.NONE) & ~self.proved.get(value, Special.NONE)

    def _result(self, node: Node, dtype: DType, excluded: Excluded) -> Special:
        op, x = node.op, node.inputs[0]
        assert x is not None
        record = record_of(node)
        if record.passes is not None:
            return self.of(x, excluded) & record.passes
        # A scatter may add its updates to what is there.
        if record.moves and op != "Where" and node.attrs.get("reduction", "none") == "none":
            return self._union(node.inputs, {})
        match op:
            case "Where":
                tested = self._caught(x)
                otherwise = {**excluded, **{v: s | excluded.get(v, Special.NONE) for v, s in tested.items()}}
                return self.of(node.input(1), excluded) | self.of(node.input(2), otherwise)
            case "Cast" if x.dtype in FLOATS | INTEGERS | {DType.BOOL}:
                largest = LARGEST.get(x.dtype) or 2**x.dtype.bits
                return self.of(x, excluded) | (Special.INF if largest > LARGEST[dtype] else Special.NONE)
            case "Abs" | "Neg":
                found = self.of(x, excluded)
                return found | Special.INF if found & Special.INF else found
            case "ThresholdedRelu" if node.attrs.get("alpha", 1) == 0:
                return self.of(x, excluded) & Special.POSINF
            case "Clip" | "Max" | "Min":
                bounds = {"Max": (node.inputs, []), "Min": ([], node.inputs)}
                lows, highs = bounds.get(op, (node.inputs[1:2], node.inputs[2:]))
                found = self._union(node.inputs, excluded)
                for side, special in ((lows, Special.NEGINF), (highs, Special.POSINF)):
                    if any(v and v.const and not _held(v.const) for v in side) and (
                        op != "Clip" or self._keeps_lower_bound(node)
                    ):
                        found &= ~special
                return found
            case "DequantizeLinear" if x.dtype in INTEGERS and (scale := node.input(1)) and scale.const:
                widest = 2.0 ** (x.dtype.bits + 1) * float(np.abs(_numbers(scale.const)).max(initial=0))
                return Special.NONE if widest <= LARGEST[dtype] else Special.ANY
        return Special.ANY

    def _keeps_lower_bound(self, clip: Node) -> bool:
        """Whether a Clip's lower bound holds. An upper bound of -Inf would override it."""
        return Special.NEGINF not in self.of(clip.input(2), {})

    def _union(self, values: list[Value | None], excluded: Excluded) -> Special:
        found = Special.NONE
        for value in values:
            found |= self.of(value, excluded)
        return found

    def _caught(self, condition: Value | None) -> dict[Value, Special]:
        """For each value that a condition tests, the special values on which it is sure to be true."""
        self.steps += 1
        node = condition.producer if condition else None
        if node is None or node.domain or (x := node.input(0)) is None or self.steps >= _BUDGET:
            return {}
        other = node.input(1)
        bound = _held(other.const) if other and other.const and other.dtype in FLOATS else Special.ANY
        match node.op:
            case "Cast" if x.dtype is DType.BOOL:
                return self._caught(x)
            case "And":
                left, right = self._caught(x), self._caught(other)
                return {value: left[value] & right[value] for value in left if value in right}
            case "IsNaN" if (before := x.producer) and before.op == "Sub" and len({*before.inputs}) == 1:
                x, caught = before.inputs[0] or x, Special.ANY
            case "IsNaN":
                caught = Special.NAN
            case "IsInf":
                sides = (("detect_positive", Special.POSINF), ("detect_negative", Special.NEGINF))
                caught = Special(sum(special.value for name, special in sides if node.attrs.get(name, 1)))
            case "Greater" | "Less" if not bound:
                caught = Special.POSINF if node.op == "Greater" else Special.NEGINF
            case _:
                return {}
        # A cast between floats keeps NaN and both infinities.
        source = (
            x.producer.input(0) if x.producer and x.producer.op == "Cast" and not x.producer.domain else None
        )
        return dict.fromkeys([x, source] if source and {x.dtype, source.dtype} <= FLOATS else [x], caught)


def _numbers(tensor: Tensor) -> np.ndarray[tuple[int, ...], np.dtype[np.float64]]:
    return tensor.array().astype(np.float64)


def _held(tensor: Tensor) -> Special:
    if tensor.size > _MAX_ELEMENTS:
        return Special.ANY
    numbers = _numbers(tensor)
    tests = ((np.isnan, Special.NAN), (np.isposinf, Special.POSINF), (np.isneginf, Special.NEGINF))
    return Special(sum(special.value for test, special in tests if test(numbers).any()))
