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
from graphopt.graph.dtypes import FLOATS, PRECISION, Array, DType
from graphopt.graph.inference import MALFORMED
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.signatures import signature_of
from graphopt.kernels.reference import erfc, reference
from graphopt.kernels.structured import resolve_parameters
from graphopt.kernels.table import ACTIVATIONS, FLOAT32, FORMATS, FloatFormat, Kernel

Form = tuple[str, Mapping[str, float]]
"""An activation's name and its parameters."""


@dataclass(frozen=True)
class Site:
    """One activation in a graph. For a decomposed one, `node` is its first nonlinear step."""

    node: Node
    input: Value
    kernel: Kernel
    parameters: Mapping[str, float]


# Each takes the node's attributes, defaults filled in, and then its other inputs as scalars. An operator
# for which the call fails, such as a Clip with one bound, or gives None, has no kernel.
_OPERATORS: Mapping[str, Callable[..., Form | None]] = {
    "Relu": lambda _: ("relu", {}),
    "LeakyRelu": lambda a: ("leaky_relu", {"negative_slope": a["alpha"]}),
    "PRelu": lambda _, slope: ("leaky_relu", {"negative_slope": slope}),
    "Elu": lambda a: ("elu", {"alpha": a["alpha"]}),
    "Selu": lambda a: ("selu", {"alpha": a["alpha"], "scale": a["gamma"]}),
    # With a negative alpha it grows exponentially, and the kernel states no bound.
    "Celu": lambda a: ("celu", {"alpha": a["alpha"]}) if a["alpha"] > 0 else None,
    "Softplus": lambda _: ("softplus", {"threshold": np.inf}),
    "HardSigmoid": lambda a: ("hardsigmoid", {"alpha": a["alpha"], "beta": a["beta"]}),
    "HardSwish": lambda _: ("hardswish", {}),
    "Clip": lambda _, low, high: ("hardtanh", {"min_val": low, "max_val": high}),
    "Shrink": lambda a: ("softshrink", {"lambd": a["lambd"]}) if a["bias"] == a["lambd"] else None,
    "Swish": lambda a: ("silu", {}) if a["alpha"] == 1 else None,
    "Mish": lambda _: ("mish", {}),
    "Sigmoid": lambda _: ("sigmoid", {}),
    "Tanh": lambda _: ("tanh", {}),
    "Gelu": lambda a: ({"none": "gelu", "tanh": "gelu_tanh"}[a["approximate"]], {}),
    "com.microsoft.Gelu": lambda _: ("gelu", {}),
    "com.microsoft.FastGelu": lambda _: ("gelu_tanh", {}),
}

# The other steps that a decomposition may take, with their ONNX meanings.
_STEPS: Mapping[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Erf": lambda x: 1 - erfc(x),
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "IsNaN": np.isnan,
    "Where": lambda condition, a, b: np.asarray(np.where(condition, a, b)),
    "Identity": lambda x: x,
}

# Where a decomposition has its first nonlinear step, and how many nodes may lie between that and its input.
_REACH = {"Tanh": 6, "Erf": 2, "Clip": 2, "Relu": 1} | dict.fromkeys(
    ("Sigmoid", "HardSigmoid", "Softplus", "Exp", "IsNaN"), 0
)
_DECOMPOSED = ("silu", "mish", "gelu", "gelu_tanh", "hardswish", "hardsigmoid", "softplus", "relu_nan_to_num")
_MAX_STEPS = 32
_MAX_CONSTANT_DEPTH = 4

_PROBES = np.concatenate([np.linspace(-6.125, 5.875, 33), [-60, -12, 12, 60, -np.inf, np.inf, np.nan]])
_FINITE = np.isfinite(_PROBES)
_TOLERANCE = 1e-5


def may_be_activation(node: Node) -> bool:
    """A quick test that needs no inferred types."""
    return (name := _qualified(node)) in _OPERATORS or name in _REACH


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


def _qualified(node: Node) -> str:
    return f"{node.domain}.{node.op}" if node.domain else node.op


def _form(node: Node, opset: int, dtype: FloatFormat) -> Form | None:
    """The kernel for a single operator, if it has one that accepts its parameters."""
    schema = signature_of(node, opset)
    defaults = {name: attribute.default for name, attribute in schema.attrs.items()} if schema else {}
    with suppress(UsageError, *MALFORMED):
        operands = [float(_scalar(value, opset)) for value in node.inputs[1:]]
        if form := _OPERATORS[_qualified(node)](defaults | node.attrs, *operands):
            resolve_parameters(ACTIVATIONS[form[0]], dtype, form[1])
            return form
    return None


def _decomposed(anchor: Node, start: Value, opset: int) -> tuple[Site, set[Node]] | None:
    """The longest activation of several nodes that goes through `anchor`, and those nodes."""
    for x in _upstream(start, _REACH.get(_qualified(anchor), -1)):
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
        steps = [v.producer for v in level if v.producer and _qualified(v.producer) in _STEPS]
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
        except MALFORMED:
            continue
        if result.shape == _PROBES.shape:
            values[node.output] = result
            makers[node.output] = frozenset({node}).union(*(makers[v] for v in node.inputs if v in makers))
            yield result, makers[node.output]
            enqueue(node.output)


def _evaluate(node: Node, opset: int, operand: Callable[[Value | None], Array]) -> Array:
    """An element-wise node in float64. Raises one of MALFORMED for any other node."""
    name = _qualified(node)
    if name in _STEPS:
        return np.asarray(_STEPS[name](*map(operand, node.inputs)), np.float64)
    if name in ("Cast", "CastLike") and node.output.dtype in FLOATS:
        return operand(node.input(0))
    if name == "Cast" and node.output.dtype is DType.BOOL:
        return np.asarray(operand(node.input(0)) != 0, np.float64)
    if name == "IsInf":
        x, wanted = operand(node.input(0)), {"detect_positive": np.inf, "detect_negative": -np.inf}
        return np.isin(x, [end for key, end in wanted.items() if node.attrs.get(key, 1)]).astype(np.float64)
    if name in _OPERATORS and (x := operand(node.input(0))).ndim and (form := _form(node, opset, FLOAT32)):
        return _definition(form[0], FLOAT32, x, form[1])
    raise LookupError(name)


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
def _signatures(dtype: FloatFormat) -> Array:
    return np.stack([_definition(name, dtype, _PROBES, {}) for name in _DECOMPOSED])


def _recognize(values: Array, nodes: frozenset[Node], dtype: FloatFormat) -> str | None:
    """The nearest definition, if the rounding of the nodes' constants explains the distance."""
    signatures = _signatures(dtype)
    distances = (np.abs(signatures - values) / np.maximum(np.abs(_PROBES), 1))[:, _FINITE].max(axis=1)
    best = int(np.argmin(distances))
    digits = min(PRECISION.get(node.output.dtype, 53) for node in nodes)
    if not distances[best] <= max(_TOLERANCE, 2.0**-digits):
        return None
    # The others differ from their ONNX spellings at an infinity, and this one from relu only there.
    if _DECOMPOSED[best] == "relu_nan_to_num" and not np.array_equal(values, signatures[best]):
        return None
    return _DECOMPOSED[best]
