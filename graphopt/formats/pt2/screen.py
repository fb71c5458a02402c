"""Rebuild an archive from the parts that are known to be data, so that loading it runs no code from the file.

torch unpickles sample inputs and some weights, evaluates shape expressions, imports the modules that pytree
specs name, calls whatever a node's target names, and pastes names and guards into source that it executes.
"""

import ast
import json
import keyword
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.formats.pt2 import schema, symbols
from graphopt.formats.pt2.archive import Content, write_archive
from graphopt.formats.pt2.calls import names_in, operator_of
from graphopt.formats.pt2.operators import LOOPS, WRAPPERS, effects_of
from graphopt.formats.pt2.program import FOLDERS, LIFTED, Program, config_entry, document_entry, samples_entry
from graphopt.formats.pt2.schema import CPU, Json, only

_LEAF: Json = {"type": None, "context": None, "children_spec": []}
_NO_KEYWORDS = {"type": "builtins.dict", "context": "[]", "children_spec": []}
_FILE_STEMS = {"weights": "weight", "constants": "tensor"}


class UntrustedError(CannotVerifyError):
    """A part that torch could not load without running code from the file. The message is a phrase."""


def write_screened(program: Program, path: Path, trust: bool = False) -> None:
    """The copy lives on the CPU, and takes and returns flat tuples.

    With `trust`, operators, expressions and pickled weights are passed on unchecked.
    """
    edits: dict[str, Callable[[Any], Any]] = {
        "Device": lambda _: CPU,
        "Node": lambda node: node | {"metadata": {}},
        "Path": partial(_path, {}),
    }
    edits |= {} if trust else _CHECKS
    document = schema.conform(program.document, "ExportedProgram", edits)
    module = document["graph_module"]
    entries: dict[str, Content] = {
        document_entry("model"): json.dumps(
            {
                "graph_module": {
                    "graph": module["graph"],
                    "signature": module["signature"],
                    "module_call_graph": [_flat_call(module["signature"])],
                },
                "opset_version": {"aten": document["opset_version"].get("aten", 0)},
                "range_constraints": {
                    name: {"min_val": bounds.get("min_val"), "max_val": bounds.get("max_val")}
                    for name, bounds in document["range_constraints"].items()
                    if symbols.SYMBOL.fullmatch(name)
                },
                "schema_version": document["schema_version"],
                "verifiers": ["ATEN" if program.is_functional else "TRAINING"],
            }
        ).encode(),
        samples_entry("model"): b"",
        "archive_format": b"pt2",
        "archive_version": b"0",
        ".data/version": b"6\n",
        "byteorder": b"little",
    }
    configs: dict[str, Json] = {folder: {} for folder in FOLDERS}
    files: dict[str, str] = {}
    for weight in program.weights.values():
        if weight.tensor is None and not weight.payload["use_pickle"] and weight.kind != "custom_obj":
            raise CannotVerifyError(f"the values of its weight {weight.path!r} are not in the file")
        if weight.tensor is None and not trust:
            raise UntrustedError(f"its weight {weight.path!r} is a pickled object")
        # torch tells from the start of a constant's file name whether to unpickle it.
        stem = (
            _FILE_STEMS[weight.folder]
            if weight.tensor
            else re.sub(r"[^a-z_]", "", weight.payload["path_name"])
        )
        file = files.setdefault(weight.entry, f"{stem.rstrip('_')}_{len(files)}")
        payload = schema.conform(weight.payload, "PayloadMeta", edits) | {"path_name": file}
        configs[weight.folder][edits["Path"](weight.path)] = {"tensor_meta": None} | payload
        entries[f"data/{weight.folder}/{file}"] = program.archive.entries[weight.entry]
    for folder, config in configs.items():
        entries[config_entry("model", folder)] = json.dumps({"config": config}).encode()
    write_archive(path, "screened", entries.items())


def _path(renamed: dict[str, str], path: str) -> str:
    """A weight's name in its module may be any text, so an odd one gets a plain stand-in."""
    if all(part.isascii() and (part.isdigit() or _is_plain(part)) for part in path.split(".")):
        return path
    return renamed.setdefault(path, f"graphopt_renamed_{len(renamed)}")


def _is_plain(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def _flat_call(signature: Json) -> Json:
    inputs = [spec for kind, spec in map(only, signature["input_specs"]) if kind not in (*LIFTED, "token")]
    names = [next(iter(names_in(spec)), "") or f"constant_{k}" for k, spec in enumerate(inputs)]
    outputs = [
        kind for kind, _ in map(only, signature["output_specs"]) if kind in ("user_output", "loss_output")
    ]
    in_spec = _tuple([_tuple([_LEAF] * len(inputs)), _NO_KEYWORDS])
    specs = {"in_spec": json.dumps([1, in_spec]), "out_spec": json.dumps([1, _tuple([_LEAF] * len(outputs))])}
    return {"fqn": "", "signature": {"inputs": [], "outputs": [], "forward_arg_names": names} | specs}


def _tuple(children: list[Any]) -> Json:
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _name(name: str) -> str:
    # Generated code finds its operators through these two names.
    if not name.isidentifier() or name.startswith("__") or name in ("torch", "math"):
        raise UntrustedError(f"it has a value or an argument named {name[:60]!r}")
    return name


def _target(target: str) -> str:
    op = operator_of(target)
    if effects_of(op) is None and op not in WRAPPERS | LOOPS:
        raise UntrustedError(
            f"it calls {target[:80]!r}, which is not among the operators known to be harmless"
        )
    return target


def _expression(text: str) -> str:
    if (tree := symbols.parse(text)) is None:
        raise UntrustedError(f"its shape expression {text[:60]!r} is more than arithmetic")
    return ast.unparse(tree)


def _refuse(what: str, part: Json) -> Any:
    raise UntrustedError(what.format(repr(next(iter(part))[:40])))


def _text_input(value: Json) -> Json:
    """A constant input is already built into the graph. torch would paste its text into a guard."""
    return {"as_string": ""} if "as_string" in value else value


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "Name": _name,
    "Keyword": lambda name: name and _name(name),
    "Target": _target,
    "Expression": _expression,
    "ConstantValue": _text_input,
    "Graph": lambda graph: graph | {"inputs": [*map(_text_input, graph["inputs"])]},
    "CustomObjArgument": partial(_refuse, "it uses a pickled object"),
    "": partial(_refuse, "it has a part of the unknown kind {}"),
}
