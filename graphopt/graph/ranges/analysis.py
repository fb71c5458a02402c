"""Find a sound range for every value of a model, and the nodes that may make NaN or Inf."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, PRECISION, DType
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.ranges import sizes
from graphopt.graph.ranges.conditions import Assumptions
from graphopt.graph.ranges.interval import Range, Rows, anything, between, exactly, fitted, union
from graphopt.graph.ranges.masked_rows import finds_masked_rows
from graphopt.graph.ranges.movement import MAX_ELEMENTS
from graphopt.graph.ranges.pieces import pieces, sole_operand
from graphopt.graph.ranges.step import Span, Step
from graphopt.graph.records import is_random, record_of
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.tensor import LARGE, Tensor

#: How many of a value's causes are kept, and how many nodes before a Where are looked at again.
_MAX_CAUSES, _BRANCH_DEPTH = 16, 24
_ELEMENTWISE = (Kind.UNARY, Kind.BROADCASTING, Kind.COMPARISON, Kind.PARAMETRIC)
#: They hand a weight on, so their result is found when it is needed, and is not kept.
_DEFERRED = frozenset({"Cast", "CastLike", "Identity", "Transpose"})
_NUMBERS = FLOATS | INTEGERS | {DType.BOOL, DType.INT4, DType.UINT4}
#: An untrusted node's operands and attributes may not fit each other in any way.
_MISFITS = (UnknownError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Analysis:
    """The model is inferred, has ONNX's operators and no functions.

    `given` has the bounds of some inputs, by name. Any other input may be anything of its type, NaN too.
    """

    def __init__(self, model: Model, given: Mapping[str, Span]) -> None:
        self.model, self.opset = model, model.opset
        self._ranges: dict[Value, Range] = {}
        self._originals: dict[Value, Value] = {}
        self._alike: dict[Any, Value] = {}
        self._deferred: set[Value] = set()
        #: The nodes whose results were taken to be anything, since nothing is known of them.
        self.unknown: set[Node] = set()
        self._input_sizes = dims.atoms(size for value in model.graph.inputs for size in value.shape or ())
        # A Conv fails rather than give an empty axis.
        convolved = (node.output.shape or () for node in model.graph.nodes if node.qualified == "Conv")
        self._never_zero = {size for shape in convolved for size in shape[2:] if isinstance(size, dims.Sym)}
        with np.errstate(all="ignore"):
            for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True):
                self._ranges[value] = _of_input(value, given.get(port.name), port.default)
            self._visit(model.graph)

    def of(self, value: Value) -> Range:
        if found := self._ranges.get(value):
            return found
        with np.errstate(all="ignore"):
            if value in self._deferred and value.producer:
                return self._results(value.producer, self.of, is_kept=False)[0]
            if value.const is None:
                return anything(value.dtype)
            found = _of_constant(value.const)
        if value.const.nbytes < LARGE:
            self._ranges[value] = found
        return found

    def doubts(self) -> list[Node]:
        """In order, the nodes that may make a NaN or Inf which reaches an output, or spoils one."""
        found = {node for value in self.model.graph.outputs for node in self.of(value).causes}
        return [node for node in self.model.graph.walk() if node in found]

    def is_sound(self, value: Value) -> bool:
        """Whether a value is sure to be finite, and not to have come of a NaN or Inf."""
        return _is_sound(self.of(value), value)

    def original(self, value: Value) -> Value:
        return self._originals.get(value, value)

    def span(self, size: Dim) -> Span:
        low, high = sizes.span(size, self._input_sizes)
        return max(low, size in self._never_zero), max(
            min(high, sizes.MAX_SIZE if isinstance(size, dims.Sym) else high), 0
        )

    def given(self, condition: Value, holds: bool, value: Value) -> Range:
        if not holds and finds_masked_rows(self, condition, value):
            return replace(self.of(value), nan=np.zeros((), bool), causes=())
        assumptions = Assumptions(self)
        assumptions.assume(condition, holds)
        return self._narrowed(value, assumptions.ranges)

    def _narrowed(self, value: Value, ranges: Mapping[Value, Range]) -> Range:
        """A value's range, found anew from narrower ranges of some values before it."""
        narrowed: dict[Value, Range | None] = {**ranges}

        def narrower(value: Value, depth: int) -> Range | None:
            """None if it depends on none of them. Only elementwise steps keep elements in place."""
            if (value := self.original(value)) not in narrowed:
                narrowed[value], node = None, value.producer
                if node and depth and (record_of(node).kind in _ELEMENTWISE or node.qualified == "Expand"):
                    found = {x: narrower(x, depth - 1) for x in node.inputs if x}
                    if any(found.values()) and node.op != "Where":
                        narrowed[value] = self._results(
                            node, lambda x: found[x] or self.of(x), is_kept=False
                        )[0]
            return narrowed[value]

        found = narrower(value, _BRANCH_DEPTH) if narrowed else None
        return _with_causes(found, found.causes, value) if found else self.of(value)

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._number(node)
            for body in node.subgraphs():
                self._visit(body)
            first = node.input(0)
            is_weight = first and (
                first in self._deferred or (first.const and first.const.size > MAX_ELEMENTS)
            )
            if is_weight and node.qualified in _DEFERRED and not node.malformed:
                self._deferred.add(node.output)
            else:
                self._ranges |= zip(node.outputs, self._results(node, self.of), strict=True)
                if _is_plain(node) and self._ranges[node.output].causes == (node,):
                    self._try_pieces(node)

    def _try_pieces(self, node: Node) -> None:
        x = sole_operand(node, self.original, _is_plain)
        if x and x.dtype in FLOATS and self.of(x).is_finite:
            found = self._narrowed(node.output, {x: pieces(self.of(x))})
            if _is_sound(found, node.output):
                self._ranges[node.output] = replace(found.across(), rows=None)

    def _number(self, node: Node) -> None:
        """Note the results that hold the same numbers as an earlier value."""
        if node.domain or node.malformed or node.subgraphs() or len(node.outputs) != 1 or is_random(node):
            return
        first, result = node.input(0), node.output
        if first and (
            node.op == "Identity" or (Trait.CONVERTS in record_of(node).traits and _holds(result, first))
        ):
            self._originals[result] = self.original(first)
            return
        operands = [
            (x.dtype, _constant_key(x.const) if x.const else self.original(x)) if x else None
            for x in node.inputs
        ]
        attrs = [
            (name, _constant_key(a) if isinstance(a, Tensor) else repr(a))
            for name, a in sorted(node.attrs.items())
        ]
        if record_of(node).range:
            self._originals[result] = self._alike.setdefault((node.op, *operands, *attrs), result)

    def _results(self, node: Node, range_of: Callable[[Value], Range], is_kept: bool = True) -> list[Range]:
        read: dict[Value, Range] = {}  # so that each weight is read once, and dropped afterwards

        def operand(value: Value) -> Range:
            return read.get(value) or read.setdefault(value, range_of(value))

        try:
            found = self._computed(Step(node, self, operand))
        except _MISFITS:
            found = []
        results = []
        for k, value in enumerate(node.outputs):
            if k >= len(found) and k not in node.omitted and is_kept:
                self.unknown.add(node)
            result = found[k] if k < len(found) else anything(value.dtype)
            result = self._with_contents(value, _fitted(result, value, node, read))
            inherited = self._inherited(node, result, is_followed=k < len(found), read=read)
            result = replace(result, spoilt=result.spoilt or any(x.spoilt for x in inherited))
            causes = result.causes or tuple(cause for x in inherited for cause in x.causes)
            # An infinity that a constant brings, as a mask does, is meant. What makes NaN of it is at fault.
            is_masked = not result.may_be_nan and any(not x.is_finite for x in inherited)
            is_handed_on = k < len(found) and (record_of(node).moves or is_masked)
            is_new = not causes and (result.spoilt or not is_handed_on)
            result = _with_causes(result, (node,) if is_new else causes, value)
            results.append(_compact(result) if is_kept else result)
        return results

    def _computed(self, step: Step) -> list[Range]:
        node, function = step.node, record_of(step.node).range
        require(not node.malformed and all(x.dtype in _NUMBERS for x in node.inputs[:1] if x))
        if node.qualified == "If":
            branches = zip(*(body.outputs for body in node.subgraphs()), strict=True)
            return [_either([self.of(value) for value in results]) for results in branches]
        if function is None:
            raise UnknownError
        found = function(step)
        return found if isinstance(found, list) else [found]

    def _inherited(
        self, node: Node, result: Range, is_followed: bool, read: Mapping[Value, Range]
    ) -> list[Range]:
        """The operands whose faults the result may carry. A Where has already looked at its own."""
        if Trait.READS_SHAPE in record_of(node).traits or (node.qualified == "Where" and is_followed):
            return []
        operands = node.inputs[:1] if node.op == "CastLike" else node.reads()
        found = [x for value in operands if value and (x := read.get(value) or self._ranges.get(value))]
        # Of an unknown operator, even an integer result may have come of a NaN.
        return found if is_followed else [replace(x, spoilt=x.spoilt or bool(x.causes)) for x in found]

    def _with_contents(self, value: Value, result: Range) -> Range:
        """Integers that are computed from shapes are bounded by those."""
        if not value.elements or (shape := dims.static(value.shape)) is None:
            return result
        spans = np.array([sizes.span(size, self._input_sizes) for size in value.elements], np.float64)
        known = fitted(between(spans[:, 0].reshape(shape), spans[:, 1].reshape(shape)), value.dtype)
        return replace(
            result, low=np.maximum(result.low, known.low), high=np.minimum(result.high, known.high)
        )


def _is_plain(node: Node) -> bool:
    """Whether each element of the result follows from those in its place, by the operator alone."""
    return record_of(node).kind in _ELEMENTWISE and node.op != "Where" and len(node.outputs) == 1


def _is_sound(x: Range, value: Value) -> bool:
    return not x.spoilt and (x.is_finite or value.dtype is DType.STRING)


def _with_causes(x: Range, causes: tuple[Node, ...], value: Value) -> Range:
    return replace(x, causes=() if _is_sound(x, value) else (*dict.fromkeys(causes),)[:_MAX_CAUSES])


def _either(branches: list[Range]) -> Range:
    causes = tuple(node for x in branches for node in x.causes)
    return replace(
        union(*(x.across() for x in branches)), spoilt=any(x.spoilt for x in branches), causes=causes
    )


def _fitted(result: Range, value: Value, node: Node, read: Mapping[Value, Range]) -> Range:
    """What only moves elements rounds nothing, and a weight is then not copied."""
    first = node.input(0)
    is_kept = record_of(node).moves or (
        first and Trait.CONVERTS in record_of(node).traits and _holds(value, first)
    )
    return result if is_kept and result.low is result.high else fitted(result, value.dtype)


def _holds(wide: Value, narrow: Value) -> bool:
    """Whether a cast changes no number."""
    a, b = wide.dtype, narrow.dtype
    return (a is b and bool(a)) or (
        {a, b} <= FLOATS and PRECISION[a] >= PRECISION[b] and LARGEST[a] >= LARGEST[b]
    )


def _constant_key(tensor: Tensor) -> object:
    return (tensor.dtype, tensor.shape, tensor.head()) if tensor.nbytes <= 256 else tensor


def _of_constant(tensor: Tensor) -> Range:
    if tensor.dtype not in _NUMBERS:
        return anything(tensor.dtype)
    found = exactly(tensor.array(), tensor.dtype)
    return (
        fitted(found, tensor.dtype)
        if tensor.dtype.bits == 64 and tensor.dtype in INTEGERS and found.size.max() >= 2**53
        else found
    )


def _of_input(value: Value, bounds: Span | None, default: Tensor | None) -> Range:
    """An input that has a default is a weight, unless it is given a range."""
    if bounds is None:
        return _of_constant(default).across() if default else anything(value.dtype)
    whole = anything(value.dtype)
    largest = LARGEST.get(value.dtype, np.inf)
    low, high = np.clip(bounds, max(whole.lowest, -largest), min(whole.highest, largest))
    return fitted(between(low, high), value.dtype)


def _compact(x: Range) -> Range:
    """Small enough to keep for every value. The last axis is given up last, and its peak is remembered."""
    if max(part.size for part in (x.low, x.high, x.nan, x.least)) <= MAX_ELEMENTS:
        return x
    rows, rank = (
        x.rows or Rows((-1,), x.peak((-1,))),
        max(part.ndim for part in (x.low, x.high, x.nan, x.least)),
    )
    for axis in range(-rank, 0):
        if max(part.size for part in (x.low, x.high, x.nan, x.least)) > MAX_ELEMENTS * (
            16 if axis == -1 else 1
        ):
            x = x.across([axis])
    return replace(x, rows=rows)
