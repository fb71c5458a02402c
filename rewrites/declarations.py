"""What a file declares besides its nodes, and how that stays true through a rewrite.

Runtimes believe declarations. onnxruntime shares buffers between values whose dimensions have the same names
and folds a Shape whose operand is declared static, and tract refuses a name that it cannot unify.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphopt.graph.dims import Dim, Sym
from graphopt.graph.ir import Graph, Model, Port, Value
from graphopt.graph.signatures import signature_of


@contextmanager
def sharded_nodes_pinned(model: Model) -> Iterator[None]:
    """A node that is assigned to devices is part of a plan, which a fusion would break."""
    nodes = [n for n in model.graph.walk() if getattr(n.source, "device_configurations", ()) and not n.pinned]
    for node in nodes:
        node.pinned = True
    yield
    for node in nodes:
        node.pinned = False


def outputs_in_use(model: Model) -> set[str]:
    """The names of the outputs, in any graph, that some node reads too."""
    return {port.name for _, value, port in _outputs(model) if _is_read(value)}


def shield_outputs(model: Model, in_use: set[str]) -> None:
    """Keep an output's doubtful shape from spreading to nodes that did not read that output before.

    The interface stays as it was declared, right or wrong, and a runtime infers from it onward. An Identity
    makes the output a value of its own. The model must be inferred.
    """
    sizes: dict[str, set[Dim | None]] = {}
    results = [(value, port) for _, value, port in _outputs(model)]
    for value, port in (*zip(model.graph.inputs, model.graph.input_ports, strict=True), *results):
        for name, size in _dimensions(value, port):
            if isinstance(name, str):
                sizes.setdefault(name, set()).add(size)

    def is_doubtful(declared: int | str | None, size: Dim | None) -> bool:
        if isinstance(declared, str):
            return len(sizes[declared]) > 1 or None in sizes[declared]
        return declared is not None and declared >= 0 and declared != size

    for graph, value, port in _outputs(model):
        newly_read = value.producer and not value.pinned and _is_read(value) and port.name not in in_use
        if newly_read and any(is_doubtful(*pair) for pair in _dimensions(value, port)):
            copy = graph.add("Identity", [value]).output
            copy.dtype, copy.shape = value.dtype, value.shape
            outputs = zip(graph.outputs, graph.output_ports, strict=True)
            graph.set_outputs([(copy if p is port else v, p) for v, p in outputs])


def drop_stale_shapes(model: Model) -> None:
    """Drop the declared shapes of unknown operators' results, if the file declares any shape wrongly.

    Otherwise they stay, since nothing else says what such an operator gives. The model must be inferred.
    """
    values = [value for node in model.graph.walk() for value in node.outputs if value.source]
    if any(_contradicts(value.source, value) for value in values if value.source):
        for value in values:
            if value.source and value.producer and signature_of(value.producer, model.opset) is None:
                value.source = replace(value.source, shape=None)


def _contradicts(port: Port, value: Value) -> bool:
    if port.shape is None or value.shape is None:
        return False
    return len(port.shape) != len(value.shape) or any(
        isinstance(declared, int)
        and declared > 0
        and (size.name if isinstance(size, Sym) else size != declared)
        for declared, size in zip(port.shape, value.shape, strict=True)
    )


def _outputs(model: Model) -> list[tuple[Graph, Value, Port]]:
    graphs = model.graph.graphs()
    return [(g, value, port) for g in graphs for value, port in zip(g.outputs, g.output_ports, strict=True)]


def _dimensions(value: Value, port: Port) -> Iterator[tuple[int | str | None, Dim | None]]:
    """Each declared dimension, with its size if that is known."""
    declared = port.shape or ()
    known = value.shape is not None and len(value.shape) == len(declared)
    return zip(declared, value.shape or () if known else (None,) * len(declared), strict=True)


def _is_read(value: Value) -> bool:
    return any(user.op for user in value.uses)
