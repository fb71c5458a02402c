"""The in-memory graph that every format is read into.

Nodes of a nested graph read outer values directly. A constant is a value with no producer that belongs
to no graph: it is written wherever it is used, and disappears with its last use.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from graphopt.errors import ModelError
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.tensor import Tensor

_WIDE = 32


class Value:
    """A node's result, a graph's input, or a constant. Writers make names unique."""

    __slots__ = (
        "const",
        "dtype",
        "elements",
        "item",
        "name",
        "pinned",
        "producer",
        "shape",
        "source",
        "stated_shape",
        "uses",
    )

    def __init__(self, name: str = "", producer: Node | None = None) -> None:
        self.name, self.producer = name, producer
        #: The nodes that read this value, as an ordered set. A graph's `sink` reads its outputs.
        self.uses: dict[Node, None] = {}
        self.const: Tensor | None = None
        # What shape inference found. `dtype` is UNKNOWN for a sequence, whose tensors have type `item`.
        self.dtype = self.item = DType.UNKNOWN
        self.shape: Shape | None = None
        #: For the result of an unknown operator that a rule made: the shape of the value that it replaced.
        self.stated_shape: Shape | None = None
        #: The flattened contents of a small integer or bool tensor that is computed from shapes.
        self.elements: Shape | None = None
        #: Whether the value must survive under its name.
        self.pinned = False
        #: What the file declared of this value, which may be stale.
        self.source: Port | None = None

    def __repr__(self) -> str:
        return f"{self.name or '_'}: {self.dtype}{'' if self.shape is None else list(self.shape)}"

    def replace_with(self, other: Value) -> None:
        """Make every reader of this value read `other`."""
        for user in [*self.uses]:
            user.replace_input(self, other)


def constant(tensor: Tensor, name: str = "") -> Value:
    value = Value(name)
    value.const, value.dtype, value.shape = tensor, tensor.dtype, tensor.shape
    return value


class Node:
    """One operator call; make one with `Graph.add`.

    An attribute is an int, a float, a str, a tuple of one of those, a Tensor or a Graph. Anything else is
    the file format's own object, and is written back as it is. An output that is left out has no name
    and no uses, and is in `omitted`.
    """

    __slots__ = (
        "_places", "attrs", "domain", "graph", "inputs", "malformed", "memo", "name", "omitted", "op",
        "outputs", "pinned", "rank", "source",
    )  # fmt: skip

    def __init__(self, graph: Graph, op: str, domain: str, attrs: dict[str, Any], rank: float) -> None:
        self.graph, self.op, self.domain, self.attrs = graph, op, domain, attrs
        #: Where the node stands among its graph's nodes, as far as their dependencies allow.
        self.rank = rank
        self.name = ""
        self.inputs: list[Value | None] = []
        self.outputs: list[Value] = []
        self.omitted: tuple[int, ...] = ()
        #: Whether rewrites must leave the node alone.
        self.pinned = False
        #: Whether inference found that the node does not fit its signature.
        self.malformed = False
        #: The node as the file had it: doc string, metadata, and whatever else this class does not model.
        self.source: Any = None
        #: What the rule matcher has derived from the inputs. It is dropped when they change.
        self.memo: Any = None
        self._places: tuple[int, dict[Value | None, list[int]]] | None = None

    def __repr__(self) -> str:
        return f"{self.op} node {self.name!r}"

    @property
    def qualified(self) -> str:
        """The operator as rules and records name it: "Relu", or "com.microsoft.Gelu"."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def alive(self) -> bool:
        return self in self.graph.nodes

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def set_inputs(self, inputs: Iterable[Value | None]) -> None:
        before, self.inputs = self.inputs, list(inputs)
        self._places = self.memo = None
        for value in before:
            if value is not None:
                value.uses.pop(self, None)
        for value in self.inputs:
            if value is not None:
                value.uses[self] = None

    def set_input(self, index: int, value: Value | None) -> None:
        inputs = self.inputs + [None] * (index + 1 - len(self.inputs))
        inputs[index] = value
        self.set_inputs(inputs)

    def replace_input(self, old: Value, new: Value) -> None:
        self.memo = None
        if len(self.inputs) < _WIDE:
            self.inputs = [new if v is old else v for v in self.inputs]
        else:  # an index, or replacing each input in turn would take quadratic time
            if self._places is None or self._places[0] != len(self.inputs):
                self._places = len(self.inputs), {}
                for k, value in enumerate(self.inputs):
                    self._places[1].setdefault(value, []).append(k)
            places = self._places[1].pop(old)
            self._places[1].setdefault(new, []).extend(places)
            for k in places:
                self.inputs[k] = new
        del old.uses[self]
        new.uses[self] = None

    def subgraphs(self) -> list[Graph]:
        return [a for a in self.attrs.values() if type(a) is Graph] if self.attrs else []

    def only_reader(self) -> Node | None:
        """The node that alone reads the first result, if it lies in the same graph."""
        reader = next(iter(self.output.uses)) if len(self.output.uses) == 1 else None
        return reader if reader and reader.graph is self.graph else None

    def reads(self) -> list[Value]:
        """The inputs, and the outer values that the node's subgraphs capture."""
        found = [v for v in self.inputs if v is not None]
        for graph in self.subgraphs():
            own = set(graph.inputs)
            for node in (*graph.nodes, graph.sink):
                found += [
                    v for v in node.reads() if v not in own and not (v.producer and v.producer.graph is graph)
                ]
        return found


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output as it is declared. A dimension is a number, a name, or None."""

    name: str
    #: UNKNOWN for what is not a tensor, or has no declared type.
    dtype: DType = DType.UNKNOWN
    shape: tuple[int | str | None, ...] | None = None
    #: The type of the tensors in a sequence.
    item: DType = DType.UNKNOWN
    #: The initializer that a caller may override.
    default: Tensor | None = None
    source: Any = field(default=None, compare=False)


class Graph:
    def __init__(self) -> None:
        #: An ordered set; in dependency order after `sort`.
        self.nodes: dict[Node, None] = {}
        self.inputs: list[Value] = []
        self.input_ports: list[Port] = []
        #: Reads the outputs, and after them the pinned values. Outputs take their names from their ports.
        self.sink = Node(self, "", "", {}, 0)
        self.output_ports: list[Port] = []
        #: The node that this graph is an attribute of.
        self.parent: Node | None = None
        self.source: Any = None
        self._last_rank = 0.0

    @property
    def outputs(self) -> list[Value]:
        return [v for v in self.sink.inputs[: len(self.output_ports)] if v is not None]

    def add_input(self, port: Port) -> Value:
        value = Value(port.name)
        value.dtype, value.item = port.dtype, port.item
        self.inputs.append(value)
        self.input_ports.append(port)
        return value

    def add_output(self, value: Value, port: Port) -> None:
        self.sink.inputs.insert(len(self.output_ports), value)
        value.uses[self.sink] = None
        self.output_ports.append(port)

    def set_outputs(self, outputs: Sequence[tuple[Value, Port]]) -> None:
        self.sink.set_inputs([v for v, _ in outputs] + self.sink.inputs[len(self.output_ports) :])
        self.output_ports = [port for _, port in outputs]

    def pin(self, value: Value) -> None:
        value.pinned = True
        self.sink.inputs.append(value)
        value.uses[self.sink] = None

    def add(
        self,
        op: str,
        inputs: Iterable[Value | None] = (),
        attrs: dict[str, Any] | None = None,
        *,
        outputs: int = 1,
        domain: str = "",
        near: Node | None = None,
    ) -> Node:
        """A new node, placed at `near` or else at the end. It has no name until it is written."""
        self._last_rank += 1
        node = Node(self, op, domain, attrs or {}, near.rank if near else self._last_rank)
        node.set_inputs(inputs)
        node.outputs = [Value("", node) for _ in range(outputs)]
        for graph in node.subgraphs():
            graph.parent = node
        self.nodes[node] = None
        return node

    def remove(self, node: Node) -> None:
        del self.nodes[node]
        for graph in node.subgraphs():
            for inner in [*graph.nodes]:
                graph.remove(inner)
            graph.sink.set_inputs(())
        node.set_inputs(())

    def graphs(self) -> Iterator[Graph]:
        """This graph and those nested in it, outer ones first."""
        yield self
        for node in [*self.nodes]:
            for graph in node.subgraphs():
                yield from graph.graphs()

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those nested in it. Nodes may be added and removed meanwhile."""
        for node in [*self.nodes]:
            if node in self.nodes:
                yield node
                for graph in node.subgraphs():
                    yield from graph.walk()

    def sort(self) -> None:
        """Put the nodes, nested ones too, in dependency order, and otherwise in order of rank."""
        done: dict[Node, None] = {}
        for start in sorted(self.nodes, key=attrgetter("rank")):
            if start in done:
                continue
            path = {start: iter(start.reads())}
            while path:
                node = next(reversed(path))
                for value in path[node]:
                    before = value.producer
                    if before is not None and before not in done and before.graph is self:
                        if before in path:
                            raise ModelError(f"the graph has a cycle through {before}")
                        path[before] = iter(before.reads())
                        break
                else:
                    path.popitem()
                    done[node] = None
        self.nodes = done
        for rank, node in enumerate(done):
            node.rank = rank
            for graph in node.subgraphs():
                graph.sort()

    def copy_nodes(
        self,
        nodes: Iterable[Node],
        copies: dict[Value, Value],
        near: Node | None = None,
        edit: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> list[Node]:
        """Add copies of sorted nodes. `copies` maps old values to new ones, and grows.

        Constants are copied, other values that `copies` lacks are shared. `edit` sees each node's attributes.
        """
        made = []
        for node in nodes:
            attrs = edit({k: a.clone(copies, edit) if type(a) is Graph else a for k, a in node.attrs.items()})
            inputs = [v and _copied(v, copies) for v in node.inputs]
            twin = self.add(node.op, inputs, attrs, outputs=0, domain=node.domain, near=near)
            twin.name, twin.source = node.name, node.source
            twin.omitted, twin.pinned = node.omitted, node.pinned
            twin.outputs = [_copy(v, copies, twin) for v in node.outputs]
            made.append(twin)
        return made

    def clone(
        self,
        copies: dict[Value, Value] | None = None,
        edit: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> Graph:
        """A copy of this sorted graph that shares its tensors; see `copy_nodes`."""
        copies = {} if copies is None else copies
        twin = Graph()
        twin.inputs = [_copy(v, copies, None) for v in self.inputs]
        twin.input_ports, twin.output_ports = [*self.input_ports], [*self.output_ports]
        twin.source = self.source
        twin.copy_nodes(self.nodes, copies, edit=edit)
        twin.sink.set_inputs(v and _copied(v, copies) for v in self.sink.inputs)
        return twin


def _copy(value: Value, copies: dict[Value, Value], producer: Node | None) -> Value:
    twin = copies[value] = Value(value.name, producer)
    twin.const, twin.dtype, twin.item, twin.shape = value.const, value.dtype, value.item, value.shape
    twin.elements, twin.pinned, twin.source = value.elements, value.pinned, value.source
    twin.stated_shape = value.stated_shape
    return twin


def _copied(value: Value, copies: dict[Value, Value]) -> Value:
    return copies.get(value) or (value if value.const is None else _copy(value, copies, None))


@dataclass(frozen=True, slots=True)
class Function:
    """A model's own operator. Its body is never edited: it is inlined, or written back."""

    body: Graph
    opsets: dict[str, int]
    defaults: dict[str, Any]
    source: Any = None


@dataclass(slots=True)
class Model:
    graph: Graph
    #: Domain to version. The standard domain is "".
    opsets: dict[str, int]
    ir_version: int = 10
    #: By domain, name and overload.
    functions: dict[tuple[str, str, str], Function] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    #: The files beside the model that held weights.
    weight_files: frozenset[Any] = frozenset()
    source: Any = None
    #: The name of the file format that it was read from.
    format: str = "onnx"

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    def clone(self, copies: dict[Value, Value] | None = None) -> Model:
        """A copy that shares its tensors. `copies` receives the new value for each old one."""
        self.graph.sort()
        return replace(
            self,
            graph=self.graph.clone(copies),
            opsets=dict(self.opsets),
            functions=dict(self.functions),
            metadata=dict(self.metadata),
        )

    def function_of(self, node: Node) -> Function | None:
        return self.functions.get((node.domain, node.op, getattr(node.source, "overload", "")))

    def constants(self) -> list[Value]:
        """The constants in use, in order of first use."""
        readers = (n for g in self.graph.graphs() for n in (*g.nodes, g.sink))
        return [*{v: None for n in readers for v in n.inputs if v is not None and v.const is not None}]

    def operator_counts(self) -> Counter[str]:
        """Nodes by operator: nested ones too, a function's body once for each call, and no constants."""
        bodies: dict[Graph, Counter[str]] = {}

        def tally(graph: Graph) -> Counter[str]:
            if graph not in bodies:
                counts = bodies[graph] = Counter()
                for node in graph.walk():
                    if self.functions and (function := self.function_of(node)):
                        counts.update(tally(function.body))
                    elif node.op != "Constant":
                        counts[node.qualified] += 1
            return bodies[graph]

        return tally(self.graph)
