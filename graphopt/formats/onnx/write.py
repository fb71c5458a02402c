"""Turn the in-memory graph into a ModelProto."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.read import name_nodes
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Function, Graph, Model, Node, Port, Value
from graphopt.graph.signatures import MOVED, signature_of
from graphopt.graph.tensor import Tensor

#: Fills in where a numeric tensor's data is.
Store = Callable[[Tensor, pb.TensorProto], None]

_A = pb.AttributeProto


def embed(tensor: Tensor, proto: pb.TensorProto) -> None:
    proto.raw_data = b"".join(tensor.chunks(2**31))


def to_proto(model: Model, store: Store = embed) -> pb.ModelProto:
    """Serialize the model. This sorts it and makes its node names unique, and changes nothing else."""
    proto = pb.ModelProto()
    if isinstance(model.source, pb.ModelProto):
        _copy_fields(model.source, proto, skip=("graph", "functions", "opset_import", "metadata_props"))
    proto.ir_version = model.ir_version
    for domain, version in model.opsets.items():
        proto.opset_import.add(domain=domain, version=version)
    for key, text in model.metadata.items():
        proto.metadata_props.add(key=key, value=text)
    model.graph.sort()
    name_nodes(model.graph)
    _Writer(model.graph, model.opset, model.ir_version, store).graph(model.graph, proto.graph)
    for function in model.functions.values():
        _write_function(function, proto.functions.add(), store)
    return proto


def _write_function(function: Function, proto: pb.FunctionProto, store: Store) -> None:
    _copy_fields(function.source, proto, skip=("node", "attribute_proto", "value_info"))
    writer = _Writer(function.body, function.opsets.get("", 0), 0, store, constant_nodes=True)
    writer.nodes(function.body, proto.node)
    for name, default in function.defaults.items():
        writer.attribute(proto.attribute_proto.add(), name, default)


def _copy_fields(source: Any, target: Any, skip: tuple[str, ...]) -> None:
    """Only `CopyFrom` keeps the fields of a newer IR. A graph can be large, so it is used only if needed."""
    if isinstance(source, pb.NodeProto) or len(UnknownFieldSet(source)):
        target.CopyFrom(source)
        for name in skip:
            target.ClearField(name)
        return
    for descriptor, value in source.ListFields():
        if descriptor.name not in skip:
            if isinstance(value, int | str):
                setattr(target, descriptor.name, value)
            elif not isinstance(value, bytes):
                getattr(target, descriptor.name).extend(value)


def _write_port(port: Port, name: str, proto: pb.ValueInfoProto) -> None:
    if isinstance(port.source, pb.ValueInfoProto):
        proto.CopyFrom(port.source)
    proto.name = name
    if port.item:
        proto.type.sequence_type.elem_type.tensor_type.elem_type = port.item
    if not port.dtype:
        return
    tensor = proto.type.tensor_type
    tensor.elem_type = port.dtype
    if port.shape is None or len(port.shape) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    if port.shape is not None:
        tensor.shape.SetInParent()
        dims = tensor.shape.dim or [tensor.shape.dim.add() for _ in port.shape]
        for dim, size in zip(dims, port.shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size
            elif size:
                dim.dim_param = size
            elif dim.dim_param or dim.HasField("dim_value"):
                dim.ClearField("value")


def _rename_shards(configuration: Any, before: pb.NodeProto, after: pb.NodeProto) -> None:
    """A sharding spec names one of its node's tensors. It follows that tensor, or goes with it."""
    names = {name: name for name in after.input} | dict(zip(before.output, after.output, strict=False))
    if before.op_type == after.op_type:
        names |= dict(zip(before.input, after.input, strict=False))
    for k, spec in reversed([*enumerate(configuration.sharding_spec)]):
        if name := names.get(spec.tensor_name):
            spec.tensor_name = name
        else:
            del configuration.sharding_spec[k]


def inferred_port(value: Value) -> Port:
    """A declaration of what inference knows of a value."""
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.name for d in value.shape)
    return Port(value.name, value.dtype, shape, value.item, source=value.source and value.source.source)


class _Writer:
    """Writes a main graph or a function's body. No two of its values share a name, in any subgraph."""

    def __init__(
        self, root: Graph, opset: int, ir_version: int, store: Store, constant_nodes: bool = False
    ) -> None:
        self.root, self.opset, self.ir_version, self.store = root, opset, ir_version, store
        self.names: dict[Value, str] = {}
        self.taken: set[str] = set()
        self.counters: dict[str, int] = {}
        #: The graph that holds each constant: the only one that reads it, or else the root.
        self.homes: dict[Value, Graph] = {}
        self.output_names: dict[Graph, list[str]] = {}
        graphs = [*root.graphs()]
        for graph in graphs:
            for node in (*graph.nodes, graph.sink):
                for value in self._inputs(node):
                    if value and value.const is not None and self.homes.setdefault(value, graph) is not graph:
                        self.homes[value] = root
        self.constants: dict[Graph, list[Value]] = {graph: [] for graph in graphs}
        for value in self.homes:
            if ir_version < 4:  # an initializer must be an input too, which a subgraph cannot have
                self.homes[value] = root
            self.constants[self.homes[value]].append(value)
        #: The constants that are written as nodes: a function has no initializers, and a reader that sees
        #: an output among a graph's takes it for a weight.
        self.as_nodes = set(self.homes) if constant_nodes else {v for g in graphs for v in self._computed(g)}
        self._name_values(graphs)

    def _computed(self, graph: Graph) -> list[Value]:
        """The constant outputs that were no initializers. Before opset 9 a Constant holds only floats."""
        found = [v for v in graph.outputs if v.const is not None and (self.opset >= 9 or v.dtype in FLOATS)]
        stored = {t.name for t in getattr(graph.source, "initializer", ())} if found else ()
        return [value for value in found if value.name not in stored]

    def _name_values(self, graphs: list[Graph]) -> None:
        for graph in graphs:
            for value in (*graph.inputs, *graph.sink.inputs[len(graph.output_ports) :]):
                if value and value not in self.names:
                    self.names[value] = self._unique(value.name)
            chosen: dict[tuple[Value, str], str] = {}
            for value, port in zip(graph.outputs, graph.output_ports, strict=True):
                if (value, port.name) in chosen:
                    continue
                if graph is self.root and self.names.get(value) == port.name:
                    chosen[value, port.name] = port.name
                    continue
                name = chosen[value, port.name] = self._unique(port.name)
                if (value.producer.graph if value.producer else self.homes.get(value)) is graph:
                    self.names.setdefault(value, name)
            pairs = zip(graph.outputs, graph.output_ports, strict=True)
            self.output_names[graph] = [chosen[value, port.name] for value, port in pairs]
        values = [v for g in graphs for n in g.nodes for k, v in enumerate(n.outputs) if k not in n.omitted]
        rest = [v for v in (*values, *self.homes) if v not in self.names]
        for value in rest:  # those that can keep their names go first
            if value.name and value.name not in self.taken:
                self.names[value] = self._unique(value.name)
        for value in rest:
            if value not in self.names:
                stem = value.name or (f"{value.producer.name}_output" if value.producer else "const")
                self.names[value] = self._unique(stem)

    def _unique(self, stem: str) -> str:
        name = stem
        while not name or name in self.taken:
            self.counters[stem] = self.counters.get(stem, 0) + 1
            name = f"{stem}_{self.counters[stem]}"
        self.taken.add(name)
        return name

    def _moved(self, node: Node) -> dict[str, int]:
        """The inputs that this opset still has as attributes."""
        if node.op in MOVED and not node.domain and self.opset < MOVED[node.op][0]:
            moved = MOVED[node.op][1]
            if all(v is None or v.const is not None for v in node.inputs[1:]):
                return moved
        return {}

    def _inputs(self, node: Node) -> list[Value | None]:
        return node.inputs[:1] if self._moved(node) else node.inputs

    def graph(self, graph: Graph, proto: pb.GraphProto) -> None:
        if isinstance(graph.source, pb.GraphProto):
            _copy_fields(graph.source, proto, skip=("node", "initializer", "input", "output", "value_info"))
        proto.name = proto.name or "graph"
        self.nodes(graph, proto.node)
        for value, port in zip(graph.inputs, graph.input_ports, strict=True):
            _write_port(port, self.names[value], proto.input.add())
            if port.default is not None:
                self._tensor(port.default, proto.initializer.add(name=self.names[value]))
        for value in (v for v in self.constants[graph] if v not in self.as_nodes):
            assert value.const is not None
            self._tensor(value.const, proto.initializer.add(name=self.names[value]))
            if self.ir_version < 4:
                _write_port(inferred_port(value), self.names[value], proto.input.add())
        for port, name in zip(graph.output_ports, self.output_names[graph], strict=True):
            _write_port(port, name, proto.output.add())
        declared = set(self.output_names[graph])
        for node in graph.nodes:
            for value in node.outputs:
                if value.source and value in self.names and self.names[value] not in declared:
                    self._value_info(value, value.source, node, proto.value_info)

    def _value_info(self, value: Value, declared: Port, node: Node, protos: Any) -> None:
        """A stored declaration may be stale, so it is kept only where nothing can take its place."""
        if signature_of(node, self.opset) is None:
            _write_port(
                replace(declared, dtype=value.dtype or declared.dtype), self.names[value], protos.add()
            )
        elif value.dtype:
            _write_port(inferred_port(value), self.names[value], protos.add())

    def nodes(self, graph: Graph, protos: Any) -> None:
        for value in (v for v in self.constants[graph] if v in self.as_nodes):
            proto = protos.add(op_type="Constant", output=[self.names[value]])
            self.attribute(proto.attribute.add(), "value", value.const)
        for node in graph.nodes:
            self._node(node, protos.add())
        for name, value in dict(zip(self.output_names[graph], graph.outputs, strict=True)).items():
            if self.names[value] != name:
                protos.add(op_type="Identity", input=[self.names[value]], output=[name])

    def _node(self, node: Node, proto: pb.NodeProto) -> None:
        source, notes = node.source, {}
        if isinstance(source, pb.NodeProto):
            _copy_fields(source, proto, skip=("input", "output", "name", "op_type", "attribute"))
            notes = {a.name: a.doc_string for a in source.attribute if a.doc_string}
        proto.op_type, proto.name = node.op, node.name
        if node.domain or proto.domain:
            proto.domain = node.domain
        proto.input.extend([self.names[v] if v else "" for v in self._inputs(node)])
        proto.output.extend([self.names.get(v, "") for v in node.outputs])
        for configuration in proto.device_configurations:
            _rename_shards(configuration, source, proto)
        for name, value in (*node.attrs.items(), *self._lowered(node)):
            self.attribute(attribute := proto.attribute.add(), name, value)
            if name in notes:
                attribute.doc_string = notes[name]

    def _lowered(self, node: Node) -> Iterable[tuple[str, Any]]:
        for name, index in self._moved(node).items():
            if (value := node.input(index)) is not None and value.const is not None:
                numbers = value.const.array().ravel().tolist()
                if name in ("min", "max", "value", "ratio"):
                    yield name, float(numbers[0])
                else:
                    yield name, numbers[0] if name == "k" else tuple(numbers)

    def attribute(self, proto: pb.AttributeProto, name: str, value: Any) -> None:
        if isinstance(value, int):
            proto.type, proto.i = _A.INT, int(value)
        elif isinstance(value, float):
            proto.type, proto.f = _A.FLOAT, value
        elif isinstance(value, str):
            proto.type, proto.s = _A.STRING, value.encode("utf-8", "surrogateescape")
        elif isinstance(value, Tensor):
            proto.type = _A.TENSOR
            self._tensor(value, proto.t)
        elif isinstance(value, Graph):
            proto.type = _A.GRAPH
            self.graph(value, proto.g)
        elif not isinstance(value, tuple):
            proto.CopyFrom(value)
        elif value and isinstance(value[0], str):
            proto.type = _A.STRINGS
            proto.strings.extend(text.encode("utf-8", "surrogateescape") for text in value)
        elif value and isinstance(value[0], float):
            proto.type = _A.FLOATS
            proto.floats.extend(value)
        else:
            proto.type = _A.INTS
            proto.ints.extend(value)
        proto.name = name

    def _tensor(self, tensor: Tensor, proto: pb.TensorProto) -> None:
        if isinstance(tensor.source, pb.TensorProto):
            proto.MergeFrom(tensor.source)
        proto.data_type = int(tensor.dtype)
        proto.dims.extend(tensor.shape)
        if tensor.dtype is DType.STRING:
            proto.string_data.extend(text.encode("utf-8", "surrogateescape") for text in tensor.array().flat)
        else:
            self.store(tensor, proto)
