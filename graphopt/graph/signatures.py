"""The standard operators' signatures.

They come from a table that scripts/write_operator_table.py writes, so that a rewrite neither pays for
importing onnx nor depends on the release that is installed.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.ir import Node, Value

NEWEST_OPSET = 29
#: The types that arithmetic works in, as opposed to strings and the storage types of quantized data.
NUMBERS = FLOATS | INTEGERS | {DType.BOOL}

#: What began as an attribute and became an input: operator to (opset, {attribute: input index}).
#: In memory it is always an input (see `inference.normalize`); the writer moves it back.
MOVED: dict[str, tuple[int, dict[str, int]]] = {
    "Clip": (11, {"min": 1, "max": 2}),
    "Dropout": (12, {"ratio": 1}),
    "Pad": (11, {"pads": 1, "value": 2}),
    "ReduceSum": (13, {"axes": 1}),
    "Reshape": (5, {"shape": 1}),
    "Slice": (10, {"starts": 1, "ends": 2, "axes": 3}),
    "Split": (13, {"split": 1}),
    "Squeeze": (13, {"axes": 1}),
    "TopK": (10, {"k": 1}),
    "Unsqueeze": (13, {"axes": 1}),
} | {
    f"Reduce{name}": (18, {"axes": 1})
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
}


@dataclass(frozen=True, slots=True)
class Formal:
    name: str
    #: A key of `Schema.types`. Formals with the same one must have the same type.
    type: str
    #: "" when required, "?" when optional, "*" when variadic.
    option: str


@dataclass(frozen=True, slots=True)
class Attribute:
    #: INT, FLOAT, STRING, INTS and so on.
    kind: str
    required: bool
    default: Any


@dataclass(frozen=True, slots=True)
class Schema:
    op: str
    since: int
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attrs: dict[str, Attribute]
    #: The tensor types that each type variable allows.
    types: dict[str, frozenset[DType]]
    #: Temporary: onnxruntime's kernels, until the last reader asks `runtimes.support` instead.
    cpu: dict[str, frozenset[DType]]

    def formal(self, index: int) -> Formal | None:
        """The formal that input `index` fills."""
        if index < len(self.inputs):
            return self.inputs[index]
        return self.inputs[-1] if self.inputs and self.inputs[-1].option == "*" else None

    def pairs(self, node: Node) -> Iterator[tuple[Formal, Value]]:
        """Each input and output that a node has, with the formal that it fills."""
        for index, value in enumerate(node.inputs):
            if value and (formal := self.formal(index)):
                yield formal, value
        for index, value in enumerate(node.outputs):
            if index not in node.omitted:
                yield self.outputs[min(index, len(self.outputs) - 1)], value


@cache
def table_lines(file: str = "operators.jsonl") -> dict[str, str]:
    """A table's lines by operator, so that only those in use are parsed."""
    lines = Path(__file__).with_name(file).read_text("utf-8").splitlines()
    return {line[2 : line.index('"', 2)]: line for line in lines}


@cache
def _types(mask: int) -> frozenset[DType]:
    return frozenset(t for t in DType if mask >> t & 1)


def operator_names() -> list[str]:
    return [*table_lines()]


def read_schema(op: str, row: dict[str, Any]) -> Schema:
    """A vendor's table gives no versions and no attributes."""
    return Schema(
        op,
        row.get("since", 1),
        tuple(Formal(*formal) for formal in row["inputs"]),
        tuple(Formal(*formal) for formal in row["outputs"]),
        {
            name: Attribute(kind, required, tuple(default) if isinstance(default, list) else default)
            for name, (kind, required, default) in row.get("attrs", {}).items()
        },
        {name: _types(mask) for name, mask in row["types"].items()},
        {name: _types(mask) for name, mask in row["cpu"].items()},
    )


@cache
def versions(op: str) -> tuple[Schema, ...]:
    """Every version of an operator, oldest first; none for an unknown one."""
    line = table_lines().get(op)
    return tuple(read_schema(op, row) for row in json.loads(line)[1]) if line else ()


@cache
def schema(op: str, opset: int) -> Schema | None:
    """The operator as that opset has it in a file."""
    return next((s for s in reversed(versions(op)) if s.since <= opset), None)


@cache
def signature(op: str, opset: int) -> Schema | None:
    """The operator as it is in memory: like `schema`, with what `MOVED` lists as inputs."""
    found = schema(op, opset)
    if found is None or op not in MOVED or opset >= MOVED[op][0]:
        return found
    modern = schema(op, MOVED[op][0])
    assert modern is not None
    attrs = {name: a for name, a in found.attrs.items() if name not in MOVED[op][1]}
    return Schema(op, found.since, modern.inputs, found.outputs, attrs, modern.types | found.types, found.cpu)


def signature_of(node: Node, opset: int) -> Schema | None:
    """None for an operator that graphopt does not know, and so never changes."""
    return None if node.domain else signature(node.op, opset)


def data_variable(schema: Schema) -> str:
    """The type variable of an operator's data, as opposed to its indices, conditions and sizes."""
    return "T" if any(formal.type == "T" for formal in schema.inputs) else schema.inputs[0].type


def data_type(node: Node, opset: int) -> DType:
    value = node.input(_data_index(node.op, opset))
    return value.dtype if value else DType.UNKNOWN


@cache
def _data_index(op: str, opset: int) -> int:
    found = signature(op, opset)
    variables = [formal.type for formal in found.inputs] if found else []
    return variables.index("T") if "T" in variables else 0
