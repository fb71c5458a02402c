"""Finds a model's activations, and the kernel and parameters that compute each.

Exporters spell one activation in many ways, so a decomposed one is known by its values, not by a pattern:
the element-wise nodes that depend on one input alone are evaluated in float64 on a few probes, and each
result is compared with the definitions.
"""

import functools
import heapq
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.dtypes import FLOATS, LARGEST, PRECISION, Array, DType
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.properties import Form, Trait
from graphopt.graph.records import record_of
from graphopt.graph.signatures import signature_of
from graphopt.kernels.reference import reference
from graphopt.kernels.structured import resolve_parameters
from graphopt.kernels.table import ACTIVATIONS, FLOAT32, FORMATS, FloatFormat, Kernel
from graphopt.parity.operands import attributes, operands

#: What `_evaluate` raises for a node that it does not know, or whose operands numpy refuses.
_NOT_ELEMENTWISE = (LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Site:
    """One activation in a graph. For a decomposed one, `node` is its first nonlinear step."""

    node: Node
    input: Value
    kernel: Kernel
    parameters: Mapping[str, float]


_DECOMPOSED = ("silu", "mish", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "softplus", "relu_nan_to_num")
_MAX_STEPS = 32
_MAX_CONSTANT_DEPTH = 4

_PROBES = np.concatenate([np.linspace(-6.125, 5.875, 33), [-60, -12, 12, 60, -np.inf, np.inf, np.nan]])
_FINITE = np.isfinite(_PROBES)
_TOLERANCE = 1e-5


def may_be_activation(node: Node) -> bool:
    """A quick test that needs no inferred types."""
    return (record := record_of(node)).activation is not None or record.depth is not None


def find_sites(graph: Graph, opset: int) -> list[Site]:
    """The activations among an inferred graph's own nodes, in order."""
    sites: list[Site] = []
    covered: set[Node] = set()
    with np.errstate(all="ignore"):
        for node in filter(may_be_activation, graph.nodes):
            if node in covered or (x := node.input(0)) is None or str(x.dtype) not in FORMATS:
                continue
            if found := _decomposed(node, x, opset):
                sites.append(found[0])
                covered |= found[1]
            elif form := _form(node, opset, FORMATS[str(x.dtype)]):
                sites.append(Site(node, x, Kernel(form[0], "forward", FORMATS[str(x.dtype)]), form[1]))
    return sites


def _form(node: Node, opset: int, dtype: FloatFormat) -> Form | None:
    """The kernel for a single operator, if it has one that accepts its parameters."""
    schema = signature_of(node, opset)
    defaults = {name: attribute.default for name, attribute in schema.attrs.items()} if schema else {}
    with suppress(UsageError, *_NOT_ELEMENTWISE):
        numbers = [float(_scalar(value, opset)) for value in operands(node)[1:]]
        if (kernel := record_of(node).activation) and (form := kernel(defaults | attributes(node), *numbers)):
            resolve_parameters(ACTIVATIONS[form[0]], dtype, form[1])
            return form
    return None


def _decomposed(anchor: Node, start: Value, opset: int) -> tuple[Site, set[Node]] | None:
    """The longest activation of several nodes that goes through `anchor`, and those nodes."""
    depth = record_of(anchor).depth
    for x in [] if depth is None else _upstream(start, depth):
        dtype = FORMATS[str(x.dtype)]
        # A later step that changes nothing, such as a Relu after a hardsigmoid, is not part of it.
        matches: dict[str, frozenset[Node]] = {}
        for values, nodes in _downstream(x, opset):
            if anchor in nodes and (name := _recognize(values, nodes, dtype)):
                matches.setdefault(name, nodes)
        if matches:
            name, nodes = matches.popitem()
            if len(nodes) > 1:
                return Site(anchor, x, Kernel(name, "forward", dtype), {}), set(nodes)
    return None


def _upstream(value: Value, reach: int) -> list[Value]:
    """The float values at most `reach` element-wise steps before this one, nearest first."""
    found: dict[Value, None] = {}
    level = {value: None}
    for _ in range(reach + 1):
        found |= level
        steps = [v.producer for v in level if v.producer and record_of(v.producer).function]
        level = {v: None for node in steps for v in node.inputs if v and v.const is None and v not in found}
    return [v for v in found if str(v.dtype) in FORMATS]


def _downstream(x: Value, opset: int) -> Iterator[tuple[Array, frozenset[Node]]]:
    """Each function of `x` alone that the graph computes: its values at the probes, and its nodes."""
    values, makers = {x: _PROBES}, {x: frozenset[Node]()}
    seen: set[Node] = set()
    queue: list[tuple[float, int, Node]] = []

    def enqueue(value: Value) -> None:
        for user in value.uses:
            if user not in seen and len(user.outputs) == 1:
                seen.add(user)
                heapq.heappush(queue, (user.rank, len(seen), user))

    enqueue(x)
    while queue and len(values) <= _MAX_STEPS:
        node = heapq.heappop(queue)[2]
        try:
            result = _evaluate(node, opset, lambda v: values[v] if v in values else _scalar(v, opset))
        except _NOT_ELEMENTWISE:
            continue
        if result.shape == _PROBES.shape:
            values[node.output] = result
            makers[node.output] = frozenset({node}).union(*(makers[v] for v in node.inputs if v in makers))
            yield result, makers[node.output]
            enqueue(node.output)


def _evaluate(node: Node, opset: int, operand: Callable[[Value | None], Array]) -> Array:
    """An element-wise node in float64."""
    record, given = record_of(node), operands(node)
    if Trait.CONVERTS in record.traits and node.output.dtype in FLOATS | {DType.BOOL}:
        x = operand(given[0])
        return x if node.output.dtype in FLOATS else np.asarray(x != 0, np.float64)
    if record.function is np.isinf:
        ends = {"detect_positive": np.inf, "detect_negative": -np.inf}
        wanted = [end for key, end in ends.items() if node.attrs.get(key, 1)]
        return np.isin(operand(given[0]), wanted).astype(np.float64)
    if record.function is np.nan_to_num:
        largest = LARGEST[node.output.dtype]
        return np.asarray(np.nan_to_num(operand(given[0]), posinf=largest, neginf=-largest))
    if function := record.function:
        arrays = [operand(value).copy() for value in given]  # numpy would write to a surplus operand
        if len(arrays) > 2 and function in (np.maximum, np.minimum):
            arrays = [arrays[0], functools.reduce(function, arrays[1:])]
        return np.asarray(function(*arrays), np.float64)
    if record.activation and (x := operand(given[0])).ndim and (form := _form(node, opset, FLOAT32)):
        return _definition(form[0], FLOAT32, x, form[1])
    raise LookupError(node.op)


def _scalar(value: Value | None, opset: int, depth: int = _MAX_CONSTANT_DEPTH) -> Array:
    """A constant of one element, which an exporter may have left unfolded. Raises LookupError otherwise."""
    if value and value.const is not None and value.const.size == 1:
        return value.const.array().astype(np.float64).reshape(())
    if value and value.producer and depth:
        return _evaluate(value.producer, opset, lambda v: _scalar(v, opset, depth - 1))
    raise LookupError(value)


def _definition(name: str, dtype: FloatFormat, x: Array, parameters: Mapping[str, float]) -> Array:
    values = resolve_parameters(ACTIVATIONS[name], dtype, parameters)
    return reference(Kernel(name, "forward", dtype), x, values)


@functools.cache
def _definitions(dtype: FloatFormat) -> Array:
    return np.stack([_definition(name, dtype, _PROBES, {}) for name in _DECOMPOSED])


def _recognize(values: Array, nodes: frozenset[Node], dtype: FloatFormat) -> str | None:
    """The nearest definition, if the rounding of the nodes' constants explains the distance."""
    known = _definitions(dtype)
    distances = (np.abs(known - values) / np.maximum(np.abs(_PROBES), 1))[:, _FINITE].max(axis=1)
    best = int(np.argmin(distances))
    digits = min(PRECISION.get(node.output.dtype, 53) for node in nodes)
    if not distances[best] <= max(_TOLERANCE, 2.0**-digits):
        return None
    # Only NaN and Inf tell this one from relu. The others may differ from their spellings at an infinity.
    if _DECOMPOSED[best] == "relu_nan_to_num" and not np.array_equal(values, known[best]):
        return None
    return _DECOMPOSED[best]
