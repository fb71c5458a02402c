"""Turn a ModelProto into the in-memory graph."""

import shlex
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphopt.errors import ModelError
from graphopt.formats.onnx.duplicates import first_conflict
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.prune import defined_names, pruned
from graphopt.formats.onnx.weights import WeightReader
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Function, Graph, Model, Node, Port, Value, constant
from graphopt.graph.tensor import Tensor

MAX_FUNCTION_DEPTH = 64

_A = pb.AttributeProto
_CONSTANT_TYPES = {
    "value_float": DType.FLOAT32,
    "value_floats": DType.FLOAT32,
    "value_int": DType.INT64,
    "value_ints": DType.INT64,
    "value_string": DType.STRING,
    "value_strings": DType.STRING,
}
# Writers of IR version 1 left an attribute's type out.
_UNTYPED = {"f": _A.FLOAT, "i": _A.INT, "s": _A.STRING, "t": _A.TENSOR, "g": _A.GRAPH}
_UNTYPED |= {"floats": _A.FLOATS, "ints": _A.INTS, "strings": _A.STRINGS}


def from_proto(
    proto: pb.ModelProto, weights: WeightReader | None = None, outputs: Sequence[str] = ()
) -> Model:
    """The model, sorted, with unique node names. `proto` is not changed, unless `weights` has folders.

    `outputs` are the values that the caller will cut the model to. Faults in the rest are then no error.
    """
    weights = weights or WeightReader()
    try:
        return _model(proto, weights)
    except ModelError as error:
        defined = defined_names(proto.graph)
        if outputs and defined.issuperset(outputs):
            return _model(pruned(proto, outputs), weights)
        if unknown := [name for name in outputs if name not in defined]:
            raise ModelError(f"nothing in it produces {unknown[0]!r}, which --outputs names") from None
        raise ModelError(f"{error}{_way_around(proto, weights, defined)}") from None


def function_from_proto(proto: pb.FunctionProto) -> Function:
    return _Reader(WeightReader(), pb.IR_VERSION).function(proto)


def _way_around(proto: pb.ModelProto, weights: WeightReader, defined: set[str]) -> str:
    """Advice for a model that can be read without the outputs that nothing produces."""
    produced = [info.name for info in proto.graph.output if info.name in defined]
    if not 0 < len(produced) < len(proto.graph.output):
        return ""
    try:
        _model(pruned(proto, produced), weights)
    except ModelError:
        return ""
    flags = " ".join(f"--outputs {shlex.quote(name)}" for name in produced[:3]) + " ..." * (len(produced) > 3)
    return f"; `graphopt rewrite {flags}` keeps the outputs that are produced"


def _model(proto: pb.ModelProto, weights: WeightReader) -> Model:
    if not proto.HasField("graph"):
        raise ModelError("it holds no graph")
    if not proto.opset_import and proto.ir_version >= 3:
        raise ModelError("it names no opset, which comes last in the file, so it is probably truncated")
    if proto.training_info:
        raise ModelError(
            "it holds a training graph, which graphopt cannot keep in step; remove training_info"
        )
    reader = _Reader(weights, proto.ir_version)
    model = Model(
        reader.graph(proto.graph, ChainMap()),
        _opsets(proto.opset_import) or {"": 1},
        proto.ir_version,
        {(_domain(f.domain), f.name, f.overload): reader.function(f) for f in proto.functions},
        {entry.key: entry.value for entry in proto.metadata_props},
        frozenset(path for path, _ in reader.weights.found.values()),
        proto,
    )
    name_nodes(model.graph)
    model.graph.sort()
    _check_calls(model)
    return model


def name_nodes(graph: Graph) -> None:
    """Give empty and repeated node names a number. The first holder of a name keeps it."""
    first: dict[str, Node] = {}
    others = [n for n in graph.walk() if not n.name or first.setdefault(n.name, n) is not n]
    counters: dict[str, int] = {}
    for node in others:
        stem = node.name or node.op
        while not node.name or node.name in first:
            counters[stem] = counters.get(stem, -1) + 1
            node.name = f"{stem}_{counters[stem]}"
        first[node.name] = node


def port_of(info: pb.ValueInfoProto) -> Port:
    name = _text(info.name)
    if info.type.HasField("sequence_type"):
        item = info.type.sequence_type.elem_type.tensor_type.elem_type
        return Port(name, item=DType.from_code(item), source=info)
    tensor = info.type.tensor_type
    shape = None
    if tensor.HasField("shape"):
        dims = tensor.shape.dim
        shape = tuple([d.dim_value if d.HasField("dim_value") else _text(d.dim_param) or None for d in dims])
    return Port(name, DType.from_code(tensor.elem_type), shape, source=info)


def _text(name: object) -> str:
    """protobuf gives bytes for a string that is not UTF-8."""
    if not isinstance(name, str):
        raise ModelError(f"the name {name!r} is not valid UTF-8")
    return name


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _opsets(imports: Sequence[pb.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _check_calls(model: Model) -> None:
    depths: dict[Graph, int] = {}

    def depth(graph: Graph, level: int) -> int:
        if graph not in depths and level <= MAX_FUNCTION_DEPTH:
            called = {f.body for node in graph.walk() if (f := model.function_of(node))}
            depths[graph] = max((1 + depth(body, level + 1) for body in called), default=0)
        if level + depths.get(graph, 0) > MAX_FUNCTION_DEPTH:
            raise ModelError(f"its functions call each other in a cycle, or over {MAX_FUNCTION_DEPTH} deep")
        return depths[graph]

    for function in model.functions.values():
        depth(function.body, 1)


@dataclass(frozen=True, slots=True)
class _Reader:
    weights: WeightReader
    ir_version: int

    def graph(self, proto: pb.GraphProto, outer: ChainMap[str, Value]) -> Graph:
        graph, scope = Graph(), outer.new_child()
        own = scope.maps[0]
        graph.source = proto
        initializers = {_text(t.name): self.weights.read(t) for t in proto.initializer}
        declared: dict[str, Port] = {}
        for port in map(port_of, proto.input):
            # A subgraph's inputs are matched by position, so none of them can be dropped.
            if (first := declared.setdefault(port.name, port)) is not port:
                if len(outer.maps) > 1 or first.source.type != port.source.type:
                    raise ModelError(f"the input {port.name!r} is declared twice")
            # Before IR 4 every initializer had to be listed as an input, and none could be overridden.
            elif self.ir_version >= 4 or port.name not in initializers:
                own[port.name] = graph.add_input(replace(port, default=initializers.pop(port.name, None)))
        own.update({name: constant(tensor, name) for name, tensor in initializers.items()})
        for sparse in proto.sparse_initializer:
            self.weights.embed(sparse)
            if (name := _text(sparse.values.name)) not in own:
                # Opaque, and always written: the writer copies sparse initializers from the source.
                graph.pin(own.setdefault(name, Value(name)))
        self._nodes(graph, proto.node, scope)
        for port in map(port_of, proto.output):
            graph.add_output(_lookup(scope, port.name, "the graph's output list"), port)
        for port in (*map(port_of, proto.value_info), *graph.output_ports):
            if port.name in own:
                own[port.name].source = port
        for note in proto.quantization_annotation:
            for name in (note.tensor_name, *(entry.value for entry in note.quant_parameter_tensor_names)):
                if name in own:
                    graph.pin(own[name])
        return graph

    def function(self, proto: pb.FunctionProto) -> Function:
        body = Graph()
        scope = ChainMap({name: body.add_input(Port(_text(name))) for name in proto.input})
        self._nodes(body, proto.node, scope)
        for name in proto.output:
            body.add_output(_lookup(scope, name, f"the output list of {proto.name!r}"), Port(name))
        body.sort()
        defaults = {a.name: self._attribute(a, scope) for a in proto.attribute_proto}
        return Function(body, _opsets(proto.opset_import), defaults, proto)

    def _nodes(self, graph: Graph, protos: Sequence[pb.NodeProto], scope: ChainMap[str, Value]) -> None:
        """Define every output first and connect the inputs afterwards, since nodes may be out of order."""
        own, pending, repeated = scope.maps[0], [], []
        for proto in protos:
            names = [*map(_text, proto.output)]
            if (tensor := self._constant(proto)) is not None:
                outputs = [constant(tensor)]
            else:
                node = graph.add(_text(proto.op_type), outputs=len(names), domain=_domain(proto.domain))
                node.name, node.source, outputs = _text(proto.name), proto, node.outputs
                if "" in names:
                    node.omitted = tuple(k for k, name in enumerate(names) if not name)
                pending.append(node)
            for name, value in zip(names, outputs, strict=True):
                if name:
                    value.name = name
                    if own.setdefault(name, value) is not value:
                        repeated.append((own[name], value))
        for node in pending:
            proto = node.source
            node.set_inputs([(own.get(n) or _lookup(scope, n, node)) if n else None for n in proto.input])
            node.attrs = {_text(a.name): self._attribute(a, scope) for a in proto.attribute}
            for nested in node.subgraphs():
                nested.parent = node
        if conflict := first_conflict(repeated, graph):
            raise ModelError(f"the value {conflict.name!r} is defined twice, and the two may differ")
        for node in {value.producer for _, value in repeated if value.producer}:
            if not any(own.get(value.name) is value for value in node.outputs):
                graph.remove(node)
        for _, value in repeated:  # it has no readers, but its node may have other results
            value.name = ""

    def _constant(self, proto: pb.NodeProto) -> Tensor | None:
        if proto.op_type != "Constant" or _domain(proto.domain):
            return None
        if len(proto.attribute) != 1 or len(proto.output) != 1:
            return None
        return constant_tensor(proto.attribute[0].name, self._attribute(proto.attribute[0], ChainMap()))

    def _attribute(self, proto: pb.AttributeProto, scope: ChainMap[str, Value]) -> Any:
        if proto.ref_attr_name:
            return proto
        match proto.type or next((_UNTYPED[f.name] for f, _ in proto.ListFields() if f.name in _UNTYPED), 0):
            case _A.INT:
                return proto.i
            case _A.INTS:
                return tuple(proto.ints)
            case _A.FLOAT:
                return proto.f
            case _A.STRING:
                return proto.s.decode("utf-8", "surrogateescape")
            case _A.TENSOR:
                return self.weights.read(proto.t)
            case _A.GRAPH:
                return self.graph(proto.g, scope)
            case _A.FLOATS if proto.floats:
                return tuple(proto.floats)
            case _A.STRINGS if proto.strings:
                return tuple(text.decode("utf-8", "surrogateescape") for text in proto.strings)
            case _A.GRAPHS:
                raise ModelError(f"the attribute {proto.name!r} is a list of graphs, which no operator takes")
        self.weights.embed(proto)
        return proto


def constant_tensor(attribute: str, value: Any) -> Tensor | None:
    """What a Constant node with this attribute gives; None if it is sparse or refers to another attribute."""
    if isinstance(value, Tensor):
        return value
    if attribute not in _CONSTANT_TYPES or isinstance(value, pb.AttributeProto):
        return None
    try:
        return Tensor.of(value, _CONSTANT_TYPES[attribute])
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"a Constant's {attribute} has the wrong type") from None


def _lookup(scope: ChainMap[str, Value], name: str, reader: object) -> Value:
    if name not in scope:
        raise ModelError(f"the value {name!r} is undefined: {reader} reads it, but nothing produces it")
    return scope[name]
