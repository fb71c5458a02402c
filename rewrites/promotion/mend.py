"""Insert the casts that make a model well typed, and say what each one mends."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Graph, Model, Node, Value, constant
from graphopt.graph.shapes.types import infer_vendor_types
from graphopt.graph.signatures import Schema, signature, signature_of
from graphopt.graph.vendors import ML, vendor_signature
from graphopt.rewrites.draft import OLDEST_OPSET
from graphopt.rewrites.evaluate import evaluate
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.promotion.half_layers import HalfLayers
from graphopt.rewrites.promotion.lattice import NoCommonTypeError, promote_types
from graphopt.rewrites.promotion.plan import Route, UnmendableError, plan, plan_vendor
from graphopt.rewrites.promotion.validity import misdeclared, plainly_healthy, well_typed
from graphopt.runtimes.support import ONNXRUNTIME

#: Larger constants get a Cast node, which the folder removes if the file can afford it.
_MAX_CAST_IN_PLACE = 64


@dataclass(frozen=True, slots=True)
class TypeFault:
    #: None for an output that no node computes.
    node: str | None
    op: str | None
    problem: str
    #: The casts that mend it; None if none does, and then `problem` says why.
    remedy: str | None
    #: Whether the node computes in a float that cannot hold every value of its promoted type.
    inexact: bool = False

    def __str__(self) -> str:
        return f"{self.op} node {self.node!r}: {self.problem}" if self.op else self.problem


@dataclass(frozen=True, slots=True)
class Mended:
    faults: list[TypeFault]
    #: The layers whose wider operands are rounded to the half-precision type of their weights.
    kept_half: list[Node]
    rules: set[str]


def type_faults(model: Model) -> list[TypeFault]:
    """The faults in order, with those that show once earlier ones are mended. The model is not changed."""
    if plainly_healthy(model):
        return []
    model = model.clone()
    inline_functions(model)
    return mend(model).faults


def mend(model: Model, rules: Sequence[Rule] = ()) -> Mended:
    """Mend in place what can be, outside functions, and leave the model inferred.

    Any `rules` stand in for those of the topic `types`.
    """
    if model.opset < OLDEST_OPSET:
        return Mended([], [], set())
    model.graph.sort()
    mender = _Mender(model, rules)
    infer(model, mender.visit)
    mender.outputs(model.graph, [port.dtype for port in model.graph.output_ports])
    if mender.faults:
        mender.round_features()
        model.graph.sort()
    return Mended(mender.faults, mender.kept_half, mender.rules)


class _Mender:
    def __init__(self, model: Model, offered: Sequence[Rule]) -> None:
        self.model, self.opset, self.layers = model, model.opset, HalfLayers(model)
        self.offered = offered
        self.faults: list[TypeFault] = []
        self.kept_half: list[Node] = []
        self.rules: set[str] = set()
        self._casts: dict[tuple[Value, DType], Value] = {}

    def visit(self, node: Node) -> None:
        if (schema := signature_of(node, self.opset)) is None:
            if vendor := vendor_signature(node, self.model):
                self._vendor(node, vendor)
            return
        if not well_typed(node, self.opset):
            problem = _operand_types(node)
            try:
                found = plan(node, schema, self.opset, self.layers, self.offered)
                self.kept_half += [node] * found.keeps_half
                self.rules.add(found.rule)
                steps = [f"use {found.op}"] * (found.op != node.op)
                steps += [self._input(node, index, route) for index, route in sorted(found.inputs.items())]
                node.op = found.op
                infer_node(node, self.opset)
                steps += [self._result(node, index, route) for index, route in found.results.items()]
                if remedy := "; ".join(dict.fromkeys(filter(None, steps))):
                    self.faults.append(TypeFault(node.name, schema.op, problem, remedy, found.inexact))
            except UnmendableError as error:
                self.faults.append(TypeFault(node.name, schema.op, f"{problem}, and {error}", None))
        elif not node.subgraphs():
            self._declarations(node)
        if node.op == "SequenceInsert" and (sequence := node.input(0)):
            self._bind(node, 1, sequence.item, "the sequence")
        elif node.op == "If" and len(branches := node.subgraphs()) == 2:
            self._branches(node, *branches)
        elif node.op in ("Loop", "Scan", "SequenceMap") and isinstance(body := node.attrs.get("body"), Graph):
            self._body(node, body)

    def _declarations(self, node: Node) -> None:
        """Report the first of a chain of wrongly declared results. The writer corrects them all."""
        if any(value and misdeclared(value) for value in node.inputs):
            return
        for value in node.outputs:
            if value.source and misdeclared(value) and node.graph.sink not in value.uses:
                problem = f"its result {value.name!r} is {value.dtype}, and declared {value.source.dtype}"
                self.faults.append(TypeFault(node.name, node.op, problem, f"declare it {value.dtype}"))

    def _vendor(self, node: Node, schema: Schema) -> None:
        problem, found = _operand_types(node), plan_vendor(node, schema, self.layers)
        self.kept_half += [node] * found.keeps_half
        try:
            steps = [self._input(node, index, route) for index, route in sorted(found.inputs.items())]
        except UnmendableError as error:
            self.faults.append(TypeFault(node.name, node.op, f"{problem}, and {error}", None))
            return
        infer_vendor_types(node, schema)
        if remedy := "; ".join(dict.fromkeys(filter(None, steps))):
            self.faults.append(TypeFault(node.name, node.op, problem, remedy, found.inexact))
        else:
            self._declarations(node)

    def round_features(self) -> None:
        """A scikit-learn model that was declared in float64 may need operators that run only in float32.

        Their parameters and results are float32 in any case. A valid model is never changed so.
        """
        for node in self.model.graph.walk():
            schema = vendor_signature(node, self.model) if node.domain == ML else None
            if schema is None or (x := node.input(0)) is None or x.dtype is not DType.FLOAT64:
                continue
            gives_float32 = schema.types[schema.outputs[-1].type] == {DType.FLOAT32}
            if gives_float32 and ONNXRUNTIME.lacks_float64(node, schema.inputs[0].type):
                problem = f"{x.name!r} is float64, which onnxruntime has no kernel for"
                remedy = self._input(node, 0, (DType.FLOAT32,))
                self.faults.append(TypeFault(node.name, node.op, problem, remedy, inexact=True))

    def _branches(self, node: Node, a: Graph, b: Graph) -> None:
        """Each result has the type that the branches declare, or else the common type of the two."""
        if len(a.output_ports) != len(b.output_ports):
            return
        wanted = []
        for pair in zip(_output_types(a), _output_types(b), strict=True):
            try:
                wanted.append(promote_types(*pair) if all(pair) else max(pair))
            except NoCommonTypeError as error:
                self.faults.append(TypeFault(node.name, node.op, f"its branches differ, and {error}", None))
                return
        self.outputs(a, wanted)
        self.outputs(b, wanted)
        infer_node(node, self.opset)

    def _body(self, node: Node, body: Graph) -> None:
        """State keeps the type that the body declares for it, on the way in and from turn to turn."""
        taken = [value.dtype for value in body.inputs]
        scanned = node.attrs.get("num_scan_inputs", 0)
        state = (
            taken[1:] if node.op == "Loop" else taken[: len(taken) - scanned] if type(scanned) is int else []
        )
        if (extra := len(node.inputs) - len(taken)) >= 0:  # in opset 8 a Scan's first input is its lengths
            for index in range(2 * (node.op == "Loop"), len(taken)):
                self._bind(node, extra + index, taken[index], "the body")
        wanted = _output_types(body)
        for index, dtype in enumerate(state[: len(wanted)] if node.op != "SequenceMap" else ()):
            wanted[index] = dtype or wanted[index]
        self.outputs(body, wanted)
        infer_node(node, self.opset)

    def _bind(self, node: Node, index: int, wanted: DType, taker: str) -> None:
        if (value := node.input(index)) and value.dtype and wanted and value.dtype is not wanted:
            problem = f"{value.name!r} is {value.dtype}, and {taker} takes {wanted}"
            try:
                remedy = self._input(node, index, (wanted,))
                self.faults.append(TypeFault(node.name, node.op, problem, remedy))
            except UnmendableError as error:
                self.faults.append(TypeFault(node.name, node.op, f"{problem}, but {error}", None))

    def outputs(self, graph: Graph, wanted: list[DType]) -> None:
        for index, (value, port, dtype) in enumerate(
            zip(graph.outputs, graph.output_ports, wanted, strict=True)
        ):
            if value.item and port.item and value.item is not port.item:
                problem = f"the output {port.name!r} is a sequence of {value.item}, not of {port.item}"
                self.faults.append(TypeFault(None, None, problem, None))
            if (
                not dtype
                or not value.dtype
                or (value.dtype is dtype and port.dtype in (dtype, DType.UNKNOWN))
            ):
                continue
            near = value.producer or graph.parent
            name, op = (near.name, near.op) if near else (None, None)
            stated = f"declared {port.dtype}" if value.dtype is dtype else str(value.dtype)
            problem = f"the output {port.name!r} is {stated}, and must be {dtype}"
            try:
                # A subgraph's output is computed inside it, so it shares no cast.
                graph.sink.set_input(index, self._new_cast(value, dtype, graph))
                graph.output_ports[index] = replace(port, dtype=dtype)
                remedy = f"declare it {dtype}" if value.dtype is dtype else f"cast it to {dtype}"
                self.faults.append(TypeFault(name, op, problem, remedy))
            except UnmendableError as error:
                self.faults.append(TypeFault(name, op, f"{problem}, but {error}", None))

    def _input(self, node: Node, index: int, route: Route) -> str:
        value = given = node.inputs[index]
        assert value is not None and given is not None
        for dtype in route:
            if (value, dtype) not in self._casts:
                self._casts[value, dtype] = self._new_cast(value, dtype, _home(value, node.graph))
            value = self._casts[value, dtype]
        node.set_input(index, value)
        return "" if value is given else f"cast {given.name!r} to {_route_text(given.dtype, route)}"

    def _result(self, node: Node, index: int, route: Route) -> str:
        """The last cast's result is the value that the node had, with its name and its readers."""
        old = node.outputs[index]
        if not old.uses or old.dtype is route[-1]:
            return ""
        value = node.outputs[index] = Value("", node)
        value.dtype, value.shape = old.dtype, old.shape
        for dtype in route:
            value = self._new_cast(value, dtype, node.graph)
        assert value.producer is not None
        old.producer, old.dtype, old.elements = value.producer, value.dtype, None
        old.producer.outputs = [old]
        return f"cast the result to {route[-1]}"

    def _new_cast(self, value: Value, dtype: DType, graph: Graph) -> Value:
        if value.dtype is dtype:
            return value
        schema = signature("Cast", self.opset)
        assert schema is not None
        if odd := {value.dtype, dtype} - (schema.types["T2"] - {DType.STRING}) - {DType.UNKNOWN}:
            raise UnmendableError(f"there is no cast for {min(odd)} in opset {self.opset}")
        cast = graph.add(
            "Cast", [value], {"to": int(dtype)}, near=value.producer or _first_reader(value, graph)
        )
        cast.name = f"{value.name or (value.producer and value.producer.name) or 'constant'}/Cast"
        infer_node(cast, self.opset)
        if value.const and value.const.size <= _MAX_CAST_IN_PLACE and (folded := evaluate(cast, self.opset)):
            graph.remove(cast)
            return constant(folded[0], f"{value.name}_{dtype}")
        return cast.output


def _home(value: Value, graph: Graph) -> Graph:
    """The graph that defines a value which `graph` reads, so that all its readers can share one cast."""
    if value.producer is not None:
        return value.producer.graph
    while graph.parent is not None and value not in graph.inputs:
        graph = graph.parent.graph
    return graph


def _first_reader(value: Value, graph: Graph) -> Node | None:
    return next((user for user in value.uses if user.graph is graph and user is not graph.sink), None)


def _output_types(graph: Graph) -> list[DType]:
    return [port.dtype or value.dtype for value, port in zip(graph.outputs, graph.output_ports, strict=True)]


def _operand_types(node: Node) -> str:
    return "its inputs are " + ", ".join(f"{'0-dim ' * (v.shape == ())}{v.dtype}" for v in node.inputs if v)


def _route_text(start: DType, route: Route) -> str:
    return ", then ".join(str(b) for a, b in zip((start, *route), route, strict=False) if a is not b)
