"""The faults in how a file lists its nodes and names its values, which reading it would tidy away."""

from collections import ChainMap
from collections.abc import Iterator

from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.prune import defined_names
from graphopt.parity.validity import Complaint


def structure_fault(proto: pb.ModelProto) -> Complaint | None:
    """The first such fault of a model that graphopt can read. ONNX's checker misses some of them."""
    return next(_faults(proto.graph, ChainMap()), None)


def _faults(graph: pb.GraphProto, outer: ChainMap[str, None]) -> Iterator[Complaint]:
    scope = outer.new_child()
    own = scope.maps[0]
    for info in graph.input:
        if info.name in own:
            yield Complaint("fault", f"the input {info.name!r} is declared twice", None)
        own[info.name] = None
    own.update(dict.fromkeys(tensor.name for tensor in graph.initializer))
    own.update(dict.fromkeys(sparse.values.name for sparse in graph.sparse_initializer))
    names: set[str] = set()
    for node in graph.node:
        which = f"{node.op_type} node {node.name!r}" if node.name else f"a nameless {node.op_type} node"
        problems = [
            f"the nodes are out of order: {which} reads {name!r} before it is computed"
            for name in node.input
            if name and name not in scope
        ]
        # onnxruntime takes a Constant for an initializer, and never sees the node's name.
        if node.name and node.op_type != "Constant":
            problems += [f"two nodes are called {node.name!r}"] * (node.name in names)
            names.add(node.name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _faults(attribute.g, scope)
                inner = defined_names(attribute.g)
                problems += [
                    f"the {attribute.name} of {which} returns {info.name!r}, which it does not compute itself"
                    for info in attribute.g.output
                    if info.name not in inner
                ]
        for name in filter(None, node.output):
            problems += [f"the value {name!r} is defined twice, the second time by {which}"] * (name in scope)
            own[name] = None
        yield from (Complaint("fault", problem, node.name or None) for problem in problems)
