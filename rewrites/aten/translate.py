"""Raise a graph's torch calls to the rule language's operators, and lower them again, by the table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.formats.pt2.calls import (
    DOMAIN,
    Described,
    Tagged,
    add_call,
    arguments,
    described,
    origin,
    set_call,
)
from graphopt.formats.pt2.schema import Json
from graphopt.formats.pt2.symbols import InexpressibleError, Symbols
from graphopt.graph.attributes import is_default
from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Graph, Node, Port, Value, constant
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.signatures import NEWEST_OPSET, signature
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten.codecs import SIZE_LIST, Form, SizeOf, attribute_of, need
from graphopt.rewrites.aten.table import FLOATS_ONLY, ROWS, Row

_RSQRT = "rsqrt.default"


@dataclass(frozen=True, slots=True)
class _State:
    op: str
    attrs: dict[str, Any]
    inputs: list[Value | None]
    outputs: list[Value]

    @staticmethod
    def of(node: Node) -> "_State":
        return _State(node.op, dict(node.attrs), [*node.inputs], [*node.outputs])


class Translation:
    """Raises and lowers one graph. A call that no rule touched comes back as it was."""

    def __init__(self, graph: Graph, symbols: Symbols, device: Json, more_rows: Sequence[Row] = ()) -> None:
        self.graph, self.symbols, self.device = graph, symbols, device
        self._up: dict[str, list[Row]] = {}
        self._down: dict[str, list[Row]] = {}
        for row in (*ROWS, *more_rows):
            self._up.setdefault(row.aten, []).append(row)
            self._down.setdefault(row.op, []).append(row)
        self._raised: dict[Node, tuple[_State, _State]] = {}
        #: A new node is spelled as the graph already spells such nodes, so core ATen stays core ATen.
        self._familiar = {node.op for node in graph.nodes}
        self._literals: dict[object, Value] = {}
        self._roots: set[Node] = set()

    def lift(self, node: Node) -> bool:
        """Raise one call, if a row fits it."""
        if not node.outputs or any(value.uses for value in node.outputs[1:]):
            return False
        for row in self._up.get("reciprocal.default" if node.op == _RSQRT else node.op, ()):
            try:
                form = _form(row, node)
            except UnknownError:
                continue
            call = _State.of(node)
            inputs = [self._value(form.inputs.get(k), node) for k in range(max(form.inputs) + 1)]
            if node.op == _RSQRT:  # the rule language has no such operator
                self._roots.add(root := self.graph.add("Sqrt", inputs, near=node))
                root.source, inputs = origin(node), [root.output]
                root.output.dtype, root.output.shape = node.output.dtype, node.output.shape
            node.op, node.domain, node.attrs, node.outputs = row.op, "", form.attrs, node.outputs[:1]
            node.set_inputs(inputs)
            self._raised[node] = call, _State.of(node)
            return True
        return False

    def _value(self, given: Value | Tensor | list[int | Value] | None, near: Node) -> Value | None:
        if isinstance(given, list):
            return self._sizes(given, near)
        if isinstance(given, Tensor):  # equal numbers are one value, so that equal calls can merge
            return self._literals.setdefault((given.dtype, given.shape, given.digest()), constant(given))
        return given

    def _sizes(self, listed: list[int | Value], near: Node) -> Value | None:
        if near.op == "expand.default":  # -1 keeps a size in torch, as 1 does in ONNX
            listed = [1 if size == -1 else size for size in listed]
        symbolic = [size for size in listed if isinstance(size, Value)]
        if not symbolic:
            return self._value(Tensor.of(listed, DType.INT64), near)
        if (key := tuple(listed)) not in self._literals:
            attrs = {"sizes": tuple(None if isinstance(size, Value) else size for size in listed)}
            vector = self.graph.add(SIZE_LIST, symbolic, attrs, domain=DOMAIN, near=near).output
            vector.dtype, vector.shape = DType.INT64, (len(listed),)
            vector.elements = tuple(map(self._dim, listed))
            self._literals[key] = vector
        return self._literals[key]

    def _dim(self, size: int | Value) -> Dim:
        return size if isinstance(size, int) else self.symbols.read(need(described(size)).json)

    def is_buildable(self, node: Node) -> bool:
        try:
            [*map(self.symbols.write, need(node.output.shape))]
        except (InexpressibleError, UnknownError):
            return False
        return self._call_for(node) is not None

    def lower(self) -> None:
        for node in [*self.graph.nodes]:
            if not node.domain and node.alive:
                self._lower(node)
        for node in reversed([*self.graph.nodes]):
            if node.op == SIZE_LIST:
                self.graph.remove(node)
            elif node in self._roots:
                self._rejoin_root(node)
        for value in (v for node in self.graph.nodes for v in (*node.inputs, *node.outputs) if v):
            if (found := described(value)) and found.table == "tensor_values":
                value.shape, value.elements = found.shape, None  # inference may have known less
        if self.graph.parent:
            self._spell_constants()

    def _lower(self, node: Node) -> None:
        if node in self._raised and self._restore(node, *self._raised[node]):
            return
        if node.op == "Identity" and not node.output.pinned:  # an output needs no value of its own here
            node.output.replace_with(need(node.input(0)))
            self.graph.remove(node)
            return
        if (found := self._call_for(node)) is None:
            raise InexpressibleError(f"torch has no call for the {node.op} that a rewrite made")
        row, given = found
        given = {name: self._spelled(argument, node) for name, argument in given.items()}
        keywords = {name: given.pop(name) for name in [*given] if row.arguments[name].keyword}
        if node not in self._raised or self._raised[node][0].op not in (row.aten, _RSQRT):
            node.source = origin(node)
        set_call(node, row.aten, given, keywords)

    def _restore(self, node: Node, call: _State, raised: _State) -> bool:
        """Put the call back, with whatever values have taken the place of its operands."""
        if (node.op, node.attrs, len(node.inputs)) != (raised.op, raised.attrs, len(raised.inputs)):
            return False
        successors = dict(zip(raised.inputs, node.inputs, strict=True))
        for old, new in zip(raised.inputs, node.inputs, strict=True):
            if new is not (successors[old] if old in call.inputs else old):
                return False
        if not successors.keys() >= set(call.inputs):
            return False
        node.op, node.domain, node.attrs, node.outputs = call.op, DOMAIN, call.attrs, call.outputs
        node.set_inputs([successors[value] for value in call.inputs])
        return True

    def _call_for(self, node: Node) -> tuple[Row, dict[str, Any]] | None:
        own = self._raised[node][0].op if node in self._raised else ""
        fitting = []
        for row in self._down.get(node.op, ()):
            try:
                fitting.append((row, _arguments(row, node)))
            except UnknownError:
                continue

        def cost(found: tuple[Row, dict[str, Any]]) -> tuple[int, bool, bool]:
            constants = sum(isinstance(a, Value) and a.const is not None for a in found[1].values())
            return constants, found[0].aten != own, found[0].aten not in self._familiar

        return min(fitting, key=cost, default=None)

    def _spelled(self, argument: Any, near: Node) -> Any:
        if isinstance(argument, list):
            return [self._spelled(item, near) for item in argument]
        if not isinstance(argument, SizeOf):
            return argument
        meta = self.symbols.write(need(argument.value.shape)[argument.axis])
        size = add_call(near, "sym_size.int", {"self": argument.value, "dim": argument.axis}, like=Value())
        size.dtype, size.shape = DType.INT64, ()
        size.source = Port("", DType.INT64, (), source=Described("sym_int_values", meta))
        need(size.producer).source["outputs"] = [{"as_sym_int": {"as_name": ""}}]
        return size

    def _rejoin_root(self, root: Node) -> None:
        readers = [node for node in root.output.uses if node.op == "reciprocal.default"]
        for reader in readers if root.op == "sqrt.default" else ():
            set_call(reader, _RSQRT, {"self": root.inputs[0]})
        if not root.output.uses:
            self.graph.remove(root)

    def _spell_constants(self) -> None:
        """A nested graph has no weights, so it computes its constants."""
        for node in [*self.graph.nodes, self.graph.sink]:
            for value in dict.fromkeys(node.inputs):
                if value and value.const:
                    value.replace_with(filled(value, node, self.device))


def filled(value: Value, near: Node, device: Json) -> Value:
    """A call that makes a constant whose elements are all the same."""
    array = need(value.const).array()
    if not array.size or array.tobytes() != array.flat[0].tobytes() * array.size:
        raise InexpressibleError("a nested graph would need a constant of its own")
    positional = {"size": [*array.shape], "fill_value": array.reshape(-1)[:1].item()}
    keywords = {"dtype": value.dtype, "device": Tagged("as_device", device)}
    return add_call(near, "full.default", positional, keywords, like=value)


def _form(row: Row, node: Node) -> Form:
    form = Form(arguments(node), node.output, attrs=dict(row.attrs))
    require(form.arguments.keys() <= row.arguments.keys())
    for name, codec in row.arguments.items():
        codec.up(form, form.arguments.get(name, codec.default))
    types = {k: DType.INT64 if isinstance(v, list) else v.dtype for k, v in form.inputs.items()}
    _check_types(row, types, node.output.dtype)
    sizes = (v for given in form.inputs.values() if isinstance(given, list) for v in given)
    require(all(type(v) is int or need(described(v)).table == "sym_int_values" for v in sizes))  # type: ignore[arg-type]
    return form


def _arguments(row: Row, node: Node) -> dict[str, Any]:
    schema = need(signature(node.op, NEWEST_OPSET))
    _check_types(row, {k: v.dtype for k, v in enumerate(node.inputs) if v}, node.output.dtype)
    covered = {part for codec in row.arguments.values() for part in codec.covers} | row.attrs.keys()
    require(len(node.outputs) == 1 and all(k in covered for k, v in enumerate(node.inputs) if v))
    require(all(name in covered or is_default(schema, name, a) for name, a in node.attrs.items()))
    require(all(np.float32(attribute_of(node, name)) == np.float32(a) for name, a in row.attrs.items()))
    return {name: codec.down(node) for name, codec in row.arguments.items() if codec.down}


def _check_types(row: Row, inputs: dict[int, DType], result: DType) -> None:
    """As ONNX constrains them, and all floats alike: torch would promote where ONNX does not."""
    schema = need(signature(row.op, NEWEST_OPSET))
    bound = {schema.outputs[0].type: result}
    for index, dtype in inputs.items():
        require(bound.setdefault(need(schema.formal(index)).type, dtype) is dtype)
    require(all(dtype in schema.types[name] for name, dtype in bound.items()))
    require(row.op == "Cast" or len({*bound.values()} & FLOATS) <= 1)
    require(row.op not in FLOATS_ONLY or {*bound.values()} <= FLOATS)
    # How a cast rounds or saturates in the 8-bit floats is not the same.
    require(all(dtype.bits > 8 or not dtype.name.startswith("FLOAT") for dtype in bound.values()))
