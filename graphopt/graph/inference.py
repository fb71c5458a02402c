"""Type and symbolic shape inference, from the declared inputs alone: stored shapes may be stale."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.properties import Kind
from graphopt.graph.records import record_of, shape_function
from graphopt.graph.shapes import compute
from graphopt.graph.shapes.contents import CONTENTS
from graphopt.graph.shapes.facts import MAX_ELEMENTS, TRACKED, UnknownError, paired, require
from graphopt.graph.shapes.types import infer_recorded_types, infer_types
from graphopt.graph.shapes.validation import attributes_fit, is_complete
from graphopt.graph.shapes.wrapping import wrapped
from graphopt.graph.signatures import MOVED, Schema, signature_of, versions
from graphopt.graph.tensor import Tensor

# Converters write these for "some size", and two of them need not be equal.
_ANONYMOUS = {"?", "*", "none", "unk", "unknown", "dynamic", "-1"}


def infer(model: Model, visit: Callable[[Node], object] | None = None) -> None:
    """Sort the model and set every value's `dtype`, `item`, `shape` and `elements`.

    `visit` sees each node after those that it depends on, its own subgraphs included, and after it has been
    inferred. It may replace the node; it must then call `infer_node` on what it adds.
    """
    model.graph.sort()
    for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True):
        value.dtype, value.shape = port.dtype, declared_shape(port)
        value.elements = _data(value)
    _infer_graph(model.graph, model.opset, visit)


def declared_shape(port: Port) -> Shape | None:
    return None if port.shape is None else tuple(map(_declared_dim, port.shape))


def _declared_dim(size: int | str | None) -> Dim:
    if isinstance(size, str) and size.lower() not in _ANONYMOUS:
        return dims.symbol("named", size)
    # Converters write -1, and some 0, for a dynamic dimension.
    return size if isinstance(size, int) and size > 0 else dims.fresh()


def _infer_graph(graph: Graph, opset: int, visit: Callable[[Node], object] | None) -> None:
    nodes = graph.nodes
    for node in [*nodes]:
        if node not in nodes:
            continue
        for subgraph in node.subgraphs():
            _enter(node, subgraph)
            _infer_graph(subgraph, opset, visit)
        infer_node(node, opset)
        if visit:
            visit(node)


def infer_node(node: Node, opset: int) -> None:
    """Infer one node's outputs from its inputs, and from its subgraphs' outputs."""
    if node.domain == "aten":  # an exported program states every shape, and its reader has set them
        return
    for value in node.outputs:
        value.shape, value.elements = value.stated_shape, None
    if (schema := signature_of(node, opset)) is not None:
        normalize(node, opset)
        infer_types(node, schema, opset)
    else:
        infer_recorded_types(node)
    is_readable = attributes_fit(node, schema)
    node.malformed = schema is not None and not (is_readable and is_complete(node, schema, opset))
    if is_readable and (schema or not versions(node.qualified)):  # else the opset lacks the operator
        with suppress(UnknownError):
            _infer_shapes(node, schema)
    for value in node.outputs:
        if not value.dtype and value.source:  # a stored type is far less likely to be stale than a shape
            value.dtype, value.item = value.source.dtype, value.item or value.source.item


def _infer_shapes(node: Node, schema: Schema | None) -> None:
    if (record := record_of(node)).kind is Kind.CONTROL and schema:
        require(not node.malformed)
        _leave(node)
    elif function := shape_function(record):
        found = compute.VERSIONED.get((node.op, schema.since if schema else 0), function)(node)
        shapes = found if isinstance(found, list) else [found] * len(node.outputs)
        for value, shape in zip(node.outputs, shapes, strict=False):
            if all(isinstance(d, dims.Sym) or d >= 0 for d in shape):
                value.shape = shape
        if schema and not node.malformed:
            _track(node)


def _size(value: Value) -> float:
    known = dims.static(value.shape) if value.dtype in TRACKED else None
    # numpy cannot hold even an empty array whose other axes are huge, or one with very many axes.
    is_holdable = known is not None and len(known) <= 32 and math.prod(filter(None, known)) < 2**31
    return math.prod(known or ()) if is_holdable else math.inf


def _data(value: Value) -> Shape | None:
    """Symbols for an integer tensor that may be sizes which the caller gives."""
    size = _size(value)
    return tuple(dims.datum() for _ in range(int(size))) if size <= 8 and value.dtype is DType.INT64 else None


def _track(node: Node) -> None:
    result = node.output
    if (size := _size(result)) > MAX_ELEMENTS:
        return
    try:
        require(node.op in CONTENTS)
        contents = CONTENTS[node.op](node)
        limit = 2 ** (result.dtype.bits - 1)
        if len(contents) == size and all(isinstance(d, dims.Sym) or -limit <= d < limit for d in contents):
            result.elements = wrapped(contents, node)
    except UnknownError:
        result.elements = _data(result)


def _enter(node: Node, body: Graph) -> None:
    """Type a subgraph's inputs. Their shapes stay open, since loop state may grow with each turn."""
    for index, (value, port) in enumerate(zip(body.inputs, body.input_ports, strict=True)):
        outer = node.input(index) if node.op in ("Loop", "Scan") and not node.domain else None
        value.dtype = port.dtype or (outer.dtype if outer else DType.UNKNOWN)
        value.item = port.item or (outer.item if outer else DType.UNKNOWN)
        # Promotion must know a scalar. Loop state is one if it starts as one and is declared to stay one.
        scalar = port.shape == () and node.op in ("Loop", "Scan")
        if scalar and node.op == "Loop" and index > 0:
            after = [result.shape for result in body.output_ports[index - 1 : index]]
            scalar = after == [()] and (outer is None or outer.shape == ())
        value.shape, value.elements = () if scalar else None, None


def _leave(node: Node) -> None:
    if node.op != "If":
        results = node.attrs["body"].outputs[node.op == "Loop" :]
        for value, inner in zip(node.outputs, results, strict=False):
            value.dtype, value.item = inner.dtype, inner.item
        return
    branches = node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs
    for value, a, b in paired(node.outputs, *branches):
        value.dtype, value.item = a.dtype or b.dtype, a.item or b.item
        if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
            value.shape = tuple(m if m == n else dims.fresh() for m, n in zip(a.shape, b.shape, strict=True))


def normalize(node: Node, opset: int) -> None:
    """Give a node one form in every opset, so that shapes and rules need to know only that one.

    What `MOVED` lists goes from attributes to inputs, and a Transpose gets its `perm`.
    """
    first = node.input(0)
    if first is None:
        return
    if node.op == "Transpose" and "perm" not in node.attrs and first.shape:
        node.attrs["perm"] = tuple(reversed(range(len(first.shape))))
    if node.op not in MOVED or opset >= MOVED[node.op][0]:
        return
    moved = {name: index for name, index in MOVED[node.op][1].items() if name in node.attrs}
    if node.op in ("Clip", "Pad") and first.dtype not in FLOATS:
        return  # their numbers take the input's type
    for name, index in moved.items():
        given = node.attrs[name]
        if isinstance(given, float) and (name == "ratio" or first.dtype in FLOATS):
            with np.errstate(over="ignore"):
                tensor = Tensor.of(given, DType.FLOAT32 if name == "ratio" else first.dtype)
        elif isinstance(given, int | tuple) and np.asarray(given or 0).dtype.kind == "i":
            tensor = Tensor.of(np.reshape(given, -1), DType.INT64)
        else:
            continue
        del node.attrs[name]
        node.set_input(index, constant(tensor))
