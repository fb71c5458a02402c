"""A stand-in for an exported program, made of ONNX's operators, for the range analysis to read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphopt.formats.pt2.calls import DOMAIN, arguments, described, names_in
from graphopt.formats.pt2.operators import AUTOCAST, SYMBOLIC, WRAPPERS, effects_of, out_of_place
from graphopt.formats.pt2.program import Program, program_of
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.shapes.facts import UnknownError, require, shape_of
from graphopt.graph.signatures import NEWEST_OPSET, NUMBERS
from graphopt.rewrites.aten.codecs import need
from graphopt.rewrites.aten.memory import Memory, family, is_random, switches_mode
from graphopt.rewrites.aten.promotion import KINDS, Kind, computed_in
from graphopt.rewrites.aten.shadow_arithmetic import ARITHMETIC
from graphopt.rewrites.aten.shadow_movement import MOVEMENT
from graphopt.rewrites.aten.shadow_sums import SUMS
from graphopt.rewrites.aten.sketch import Sketch

LOWERINGS = ARITHMETIC | MOVEMENT | SUMS
#: They change no number, or the program states their effect in the result's type.
_PLACEMENT = frozenset({"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"})
#: An untrusted call's arguments may be anything.
_MISFITS = (UnknownError, ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
_COND = "::torch.ops.higher_order.cond"


def shadow(program: Model) -> tuple[Model, dict[Value, Value]]:
    """The stand-in, and its value for each of the program's, as that is when its call returns.

    Whatever eager PyTorch computes on the CPU lies in the range of its stand-in. Each node has the name of
    its call, and that call as its `source`. The stand-in is already inferred, and is not for `infer` or for
    a runtime: where only a range matters, a node lacks operands or draws at random.
    """
    source, graph = program_of(program), program.graph
    scope = _Scope(Graph(), source, Memory(graph, source), {}, any(map(switches_mode, graph.walk())))
    changing = scope.memory.written | {*map(scope.memory.storage, _updated(program))}
    for value, port in zip(graph.inputs, graph.input_ports, strict=True):
        if value.name not in source.weights:
            scope.define(value, twin := scope.graph.add_input(port))
            twin.shape = value.shape
    for value in (*graph.inputs, *program.constants()):
        if value.const and scope.memory.storage(value) not in changing:
            scope.define(value, constant(value.const, value.name))
        elif value not in scope.found:  # on a later call it may hold anything
            node = scope.graph.add("state", domain=DOMAIN)
            node.name, node.output.dtype, node.output.shape = value.name, value.dtype, value.shape
            scope.define(value, node.output)
    scope.run(graph)
    stored = _stored(source)
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        if value.name not in stored:
            scope.graph.add_output(scope.read(value), Port(port.name, port.dtype, port.shape))
    for value, twin in scope.found.items():
        twin.name = twin.name or value.name
    return Model(scope.graph, {"": NEWEST_OPSET}), scope.found


def _updated(model: Model) -> list[Value]:
    """The weights that a functional program updates through its outputs."""
    program = program_of(model)
    details = [d for kind, d in program.specs("output") if kind.endswith("mutation") and isinstance(d, dict)]
    paths = [d.get(name) for d in details for name in ("buffer_name", "parameter_name")]
    names = {weight.name for weight in program.weights.values() if weight.path in paths}
    return [value for value in model.constants() if value.name in names]


def _stored(program: Program) -> set[str]:
    """The outputs that only go to a weight."""
    outputs = program.document["graph_module"]["graph"]["outputs"]
    stored: set[str] = set()
    returned: set[str] = set()
    for (kind, _), output in zip(program.specs("output"), outputs, strict=True):
        (stored if kind in ("buffer_mutation", "parameter_mutation") else returned).update(names_in(output))
    return stored - returned


@dataclass(slots=True)
class _Scope:
    """Follows the calls of one graph of the program, in order."""

    graph: Graph
    program: Program
    memory: Memory
    found: dict[Value, Value]
    #: Whether casts may be implicit, so that no call means what it says.
    is_opaque: bool
    #: For each value, its latest stand-in, and how many of the writes to its storage that has seen.
    current: dict[Value, tuple[Value, int]] = field(default_factory=dict)
    #: By storage: each call that wrote to it, and what it wrote, if that is known.
    writes: dict[Value, list[tuple[Node, Value | None]]] = field(default_factory=lambda: defaultdict(list))
    #: The results of the calls so far, so that equal calls give one value.
    results: dict[object, list[Value]] = field(default_factory=dict)

    def define(self, value: Value, twin: Value) -> None:
        self.found.setdefault(value, twin)
        self.current[value] = twin, len(self.writes[self.memory.storage(value)])

    def read(self, value: Value) -> Value:
        """After a write to its storage, each element is an old one or one of those that were written."""
        twin, seen = self.current[value]
        for call, written in self.writes[self.memory.storage(value)][seen:]:
            s = Sketch(self.graph, call)
            if written and written.dtype is twin.dtype and twin.shape is not None:
                twin = s.either(s.some(twin, twin.shape), s.some(written))
            else:
                twin = s.unknown(twin, twin)
        self.define(value, twin)
        return twin

    def run(self, graph: Graph) -> None:
        for call in graph.nodes:
            operands = [self.read(value) for value in call.inputs if value]
            known = self._known_results(call, operands)
            results = [
                *known,
                *(Sketch(self.graph, call).unknown(v, *operands) for v in call.outputs[len(known) :]),
            ]
            target = call.input(0) if known and out_of_place(call.op) else None
            for value in self.memory.touches(call)[0]:
                self.writes[self.memory.storage(value)].append((call, known[0] if value is target else None))
            if target:
                self.define(target, known[0])
            for value, twin in zip(call.outputs, results, strict=True):
                self.define(value, twin)

    def _known_results(self, call: Node, operands: list[Value]) -> list[Value]:
        if self.is_opaque or not call.outputs:
            return []
        count = len(self.graph.nodes)
        try:
            if call.op in WRAPPERS:
                return self._nested(call, operands)
            key = (call.op, *call.attrs.items(), *operands, *((v.dtype, v.shape) for v in call.outputs))
            if key not in self.results or is_random(call):
                self.results[key] = self._lowered(call, operands)
            return self.results[key]
        except _MISFITS:
            while len(self.graph.nodes) > count and call.op not in WRAPPERS:
                self.graph.remove(next(reversed(self.graph.nodes)))
            return []

    def _lowered(self, call: Node, operands: list[Value]) -> list[Value]:
        require(all(value.dtype in NUMBERS for value in (*operands, *call.outputs)))
        promoted = computed_in(call)
        # The result of a comparison does not tell the type that it compares in.
        require(promoted or call.output.dtype is not DType.BOOL or KINDS.get(family(call)) is not Kind.COMMON)
        s = Sketch(self.graph, call, promoted or call.output.dtype)
        stated = need(described(call.output))
        is_size = call.op in SYMBOLIC and all(x.elements or x.const for x in operands)
        if stated.table == "sym_int_values" and (is_size or call.op.startswith(("sym_size.", "sym_numel."))):
            return [s.size(self.program.symbols.read(stated.json))]
        op = out_of_place(call.op) or call.op
        require("self" not in need(effects_of(op)).writes and "out" not in call.attrs)
        require(op == call.op or shape_of(call.input(0)) == call.output.shape)
        twins = dict(zip(call.inputs, operands, strict=True))
        given = {name: _replaced(a, twins) for name, a in arguments(call).items() if name not in _PLACEMENT}
        made = (LOWERINGS.get(op) or LOWERINGS[op.partition(".")[0]])(s, **given)
        listed = [made] if isinstance(made, Value) else made
        return [s.fitted(x, like) for x, like in zip(listed, call.outputs, strict=False)]

    def _nested(self, call: Node, operands: list[Value]) -> list[Value]:
        require(call.op != AUTOCAST or arguments(call).get("#2") is False)
        s, branches = Sketch(self.graph, call), [self._inlined(g, operands) for g in call.subgraphs()]
        require(len(branches) == (2 if call.op == _COND else 1))
        results = []
        for like, *twins in zip(call.outputs, *branches, strict=True):
            require(all(twin.dtype is like.dtype for twin in twins))
            if call.op == _COND:  # the branches may give different sizes
                twins = [x if x.shape == like.shape else s.some(x, shape_of(like)) for x in twins]
                twins = [s.either(*twins)]
            results.append(s.fitted(twins[0], like))
        return results

    def _inlined(self, body: Graph, operands: Sequence[Value]) -> list[Value]:
        inner = _Scope(self.graph, self.program, Memory(body, self.program), self.found, self.is_opaque)
        for value, twin in zip(body.inputs, operands[len(operands) - len(body.inputs) :], strict=True):
            require(value.dtype is twin.dtype and len(shape_of(value)) == len(shape_of(twin)))
            inner.define(value, twin)
        inner.run(body)
        return [*map(inner.read, body.outputs)]


def _replaced(argument: Any, twins: dict[Value | None, Value]) -> Any:
    if isinstance(argument, list):
        return [_replaced(item, twins) for item in argument]
    return twins[argument] if isinstance(argument, Value) else argument
