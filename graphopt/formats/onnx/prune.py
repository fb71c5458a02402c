"""Cut a ModelProto down to what some of its values need, before it is read."""

from collections.abc import Iterable, Iterator, Sequence

from graphopt.formats.onnx.messages import pb
from graphopt.graph.traversal import reachable


def defined_names(graph: pb.GraphProto) -> set[str]:
    """The values that this graph itself defines."""
    names = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node)) - {""}


def pruned(proto: pb.ModelProto, wanted: Sequence[str]) -> pb.ModelProto:
    """A copy without the other outputs, and without the nodes that the wanted values do not depend on."""
    makers: dict[str, list[int]] = {}
    for index, node in enumerate(proto.graph.node):
        for name in filter(None, node.output):
            makers.setdefault(name, []).append(index)

    def makers_of(names: Iterable[str]) -> list[int]:
        return [index for name in names for index in makers.pop(name, ())]

    needed = reachable(makers_of(wanted), lambda index: makers_of(_names_read(proto.graph.node[index])))
    copy = pb.ModelProto()
    copy.CopyFrom(proto)
    del copy.graph.node[:], copy.graph.output[:]
    copy.graph.node.extend(proto.graph.node[index] for index in sorted(needed))
    copy.graph.output.extend(info for info in proto.graph.output if info.name in wanted)
    return copy


def _names_read(node: pb.NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        inner = {name for nested in graph.node for name in _names_read(nested)}
        yield from inner.union(info.name for info in graph.output) - defined_names(graph)
