"""A torch call as a node.

Its domain is "aten" and its operator a name such as "add.Tensor". Each argument is one attribute: a nested
graph, or the argument's JSON text with an index into the node's inputs wherever it named a value. So two
calls are the same exactly when their inputs and attributes are, and what graphopt does not know is kept.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from graphopt.errors import ModelError
from graphopt.formats.pt2.schema import DTYPE_CODES, DTYPES, KEYWORD, POSITIONAL, Json, only
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Node, Value

DOMAIN = "aten"
_PREFIX = "torch.ops.aten."
_NAME_KEYS = ("name", "as_name")
_SYMBOLIC = {"sym_int_values": "int", "sym_bool_values": "bool", "sym_float_values": "float"}


@dataclass(frozen=True, slots=True)
class Described:
    """What a graph says of a value. It is the `source` of the value's port."""

    #: One of `schema.VALUE_TABLES`.
    table: str
    json: Json
    shape: Shape | None = None
    #: None where a rewrite may have changed them.
    strides: Shape | None = None


@dataclass(frozen=True, slots=True)
class Tagged:
    """An argument that Python has no plain value for, such as a device or a memory format."""

    tag: str
    content: Any


def operator_of(target: str) -> str:
    """ATen operators go by their short names. Any other keeps its whole name, behind a "::"."""
    return target.removeprefix(_PREFIX) if target.startswith(_PREFIX) else f"::{target}"


def target_of(op: str) -> str:
    return op.removeprefix("::") if op.startswith("::") else _PREFIX + op


def described(value: Value) -> Described | None:
    return value.source.source if value.source else None


def is_tensor(value: object) -> bool:
    """False for a symbolic number, and for anything that is not a value."""
    if not isinstance(value, Value):
        return False
    return (found := described(value)) is None or found.table == "tensor_values"


def map_names(data: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of an argument's JSON, with each reference to a value changed."""
    if type(data) is list:
        return [map_names(item, change) for item in data]
    if type(data) is not dict:
        return data
    return {
        key: change(item)
        if key in _NAME_KEYS and type(item) in (str, int, Value)
        else map_names(item, change)
        for key, item in data.items()
    }


def names_in(data: Any) -> list[Any]:
    found: list[Any] = []
    map_names(data, found.append)
    return found


@lru_cache(maxsize=4096)
def parsed(attribute: str) -> Json:
    """An attribute's JSON, which the caller must not change."""
    named: Json = json.loads(attribute)
    return named


class MissingArgumentError(ModelError, LookupError):
    """A call lacks an argument that its operator requires."""


class _Arguments(dict[str, Any]):
    node: Node

    def __missing__(self, name: str) -> NoReturn:
        raise MissingArgumentError(f"the program is damaged: its {self.node} lacks the argument {name!r}")


def arguments(node: Node) -> dict[str, Any]:
    """The arguments that the call spells out, as Python values, graph values, and lists of them."""
    found = _Arguments(
        (name, given if isinstance(given, Graph) else _decode(parsed(given)["arg"], node))
        for name, given in node.attrs.items()
    )
    found.node = node
    return found


def _decode(argument: Json, node: Node) -> Any:
    tag, content = only(argument)
    match tag:
        case "as_none":
            return None
        case "as_tensor":
            return node.inputs[content["name"]]
        case "as_name":
            return node.inputs[content]
        case "as_tensors":
            return [node.inputs[item["name"]] for item in content]
        case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
            return _decode(content, node)
        case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors":
            return [_decode(item, node) for item in content]
        case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings":
            return content
        case "as_float":
            return float(content)
        case "as_floats":
            return [*map(float, content)]
        case "as_complex":
            return complex(float(content["real"]), float(content["imag"]))
        case "as_scalar_type" if content in DTYPES:
            return DTYPES[content]
    return Tagged(*only(map_names(argument, lambda k: node.inputs[k] if isinstance(k, int) else k)))


def _encode(given: Any, slot: Callable[[Value], int]) -> Json:
    match given:
        case None:
            return {"as_none": True}
        case Value() if is_tensor(given):
            return {"as_tensor": {"name": slot(given)}}
        case Value():
            kind = described(given)
            return {f"as_sym_{_SYMBOLIC[kind.table if kind else '']}": {"as_name": slot(given)}}
        case DType():
            return {"as_scalar_type": DTYPE_CODES[given]}
        case bool() | int() | str():
            return {{bool: "as_bool", int: "as_int", str: "as_string"}[type(given)]: given}
        case float():  # JSON has no NaN or Inf, so torch writes them as strings
            return {"as_float": given if math.isfinite(given) else json.dumps(given)}
        case complex():
            parts = {"real": given.real, "imag": given.imag}
            return {"as_complex": {name: _encode(part, slot)["as_float"] for name, part in parts.items()}}
        case Tagged(tag, content):
            return dict(map_names({tag: content}, lambda v: slot(v) if isinstance(v, Value) else v))
    if any(map(is_tensor, given)):
        return {"as_tensors": [{"name": slot(value)} for value in given]}
    if any(isinstance(item, Value) for item in given):
        return {
            "as_sym_ints": [{"as_name": slot(n)} if isinstance(n, Value) else {"as_int": n} for n in given]
        }
    if any(isinstance(item, float) for item in given):
        return {"as_floats": [_encode(float(item), slot)["as_float"] for item in given]}
    return {"as_ints": [*given]}


def set_call(node: Node, op: str, positional: Mapping[str, Any], keywords: Mapping[str, Any] = {}) -> None:
    """Make a node a call of `op`. Positional arguments go by their names in the schema, with no gaps."""
    inputs: list[Value] = []

    def slot(value: Value) -> int:
        inputs.append(value)
        return len(inputs) - 1

    node.op, node.domain = op, DOMAIN
    node.attrs = {
        name: json.dumps({"name": name, "arg": _encode(given, slot), "kind": kind})
        for kind, group in ((POSITIONAL, positional), (KEYWORD, keywords))
        for name, given in group.items()
    }
    node.set_inputs(inputs)


def edit_call(node: Node, op: str, changes: Mapping[str, Any]) -> None:
    """Change a call's operator and some of its arguments."""
    given = arguments(node) | dict(changes)
    keywords = {name for name, text in node.attrs.items() if parsed(text).get("kind") == KEYWORD}
    positional = {name: value for name, value in given.items() if name not in keywords}
    set_call(node, op, positional, {name: value for name, value in given.items() if name in keywords})


def origin(node: Node) -> Json:
    """The `source` for a call that stands in for this one: its stack trace and its module."""
    return {"metadata": node.source.get("metadata", {}) if node.source else {}}


def add_call(
    near: Node,
    op: str,
    positional: Mapping[str, Any],
    keywords: Mapping[str, Any] = {},
    *,
    like: Value,
    dtype: DType | None = None,
) -> Value:
    """Add a call that gives one tensor, with the shape and by default the type of `like`."""
    node = near.graph.add(op, near=None if near is near.graph.sink else near)
    set_call(node, op, positional, keywords)
    node.source = origin(near)
    node.output.dtype, node.output.shape = dtype or like.dtype, like.shape
    return node.output


def succeed(old: Value, new: Value) -> None:
    """Let a value that is computed straight from `old` take over its name and its other readers."""
    for node in [node for node in old.uses if node is not new.producer]:
        node.set_inputs([new if value is old else value for value in node.inputs])
    new.name, new.source, new.pinned = old.name, old.source, old.pinned
    old.name, old.source, old.pinned = "", None, False
