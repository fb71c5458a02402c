"""Write a model of torch calls back into the archive that it came from."""

import json
import keyword
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from graphopt.formats.format import Saved
from graphopt.formats.pt2 import schema
from graphopt.formats.pt2.archive import Content, write_archive
from graphopt.formats.pt2.calls import described, map_names, names_in, parsed, target_of
from graphopt.formats.pt2.program import (
    FOLDERS,
    LIFTED,
    Program,
    Weight,
    config_entry,
    document_entry,
    program_of,
)
from graphopt.formats.pt2.schema import Json, only
from graphopt.formats.pt2.symbols import InexpressibleError, Symbols
from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Graph, Model, Node, Value

_ONE_TENSOR = [{"as_tensor": {"name": ""}}]
#: How a new constant is stored: its kind of input, its folder, and the start of its file's name.
_PARAMETER, _CONSTANT = ("parameter", "weights", "weight"), ("tensor_constant", "constants", "tensor")
#: The order in which torch lists a program's inputs.
_INPUT_ORDER = ("token", *LIFTED)


def save(model: Model, path: Path) -> Saved:
    """Entries that the model does not stand for, such as sample inputs, are copied."""
    program = program_of(model)
    writer = _GraphWriter(model.graph, program.symbols)
    added, dropped = _changed_weights(model, writer)
    module, graph = program.document["graph_module"], writer.write(added, dropped)
    specs = _input_specs(program, added, dropped)
    order = sorted(range(len(specs)), key=lambda k: _rank(only(specs[k])[0]) if added else 0)
    graph["inputs"] = [graph["inputs"][k] for k in order]
    signature = module["signature"] | {
        "input_specs": [specs[k] for k in order],
        "output_specs": [*_output_specs(program, graph["outputs"])],
    }
    module = module | {"graph": graph, "signature": signature, "metadata": model.metadata}
    entries: dict[str, Content] = dict(program.archive.entries)
    entries[document_entry(program.name)] = json.dumps(program.document | {"graph_module": module}).encode()
    for weight in dropped:
        entries.pop(weight.entry, None)
    for folder in FOLDERS:
        gone = {weight.path for weight in dropped if weight.folder == folder}
        config = {k: v for k, v in program.configs[folder]["config"].items() if k not in gone}
        for payload in config.values():  # a dropped weight may share its file with one that stays
            if (entry := f"data/{folder}/{payload['path_name']}") in program.archive.entries:
                entries[entry] = program.archive.entries[entry]
        config |= {weight.path: weight.payload for weight in added if weight.folder == folder}
        document = program.configs[folder] | {"config": config}
        entries[config_entry(program.name, folder)] = json.dumps(document).encode()
    entries |= {weight.entry: weight.tensor for weight in added if weight.tensor}
    write_archive(path, program.archive.folder, entries.items())
    return Saved(path)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(dims.product(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))


def tensor_meta(value: Value, strides: Shape | None, device: Json, symbols: Symbols) -> Json:
    if value.shape is None or value.dtype not in schema.DTYPE_CODES:
        raise InexpressibleError("a value's type or shape is not known")
    return {
        "dtype": schema.DTYPE_CODES[value.dtype],
        "sizes": [*map(symbols.write, value.shape)],
        "requires_grad": False,
        "device": device,
        "strides": [*map(symbols.write, strides or contiguous_strides(value.shape))],
        "storage_offset": {"as_int": 0},
        "layout": schema.STRIDED,
    }


def _changed_weights(model: Model, writer: "_GraphWriter") -> tuple[list[Weight], list[Weight]]:
    """The weights to add, and those to drop. One that nothing read in the first place stays."""
    program, source = program_of(model), model.graph.source
    stored = {weight.tensor: weight for weight in program.weights.values() if weight.tensor}
    constants = model.constants()
    arguments = (named["arg"] for node in source["nodes"] for named in node["inputs"])
    plain = [argument for argument in arguments if "as_graph" not in argument]
    was_read = names_in([plain, source["outputs"]])
    kept = program.named_in_signature() | {stored[v.const].name for v in constants if v.const in stored}
    unread = set(was_read) - kept
    dropped = [weight for weight in stored.values() if weight.name in unread]
    in_state_dict = any(weight.folder == "weights" for weight in dropped)
    learns = any(weight.payload["tensor_meta"]["requires_grad"] for weight in dropped)
    paths = {path.partition(".")[0] for config in program.configs.values() for path in config["config"]}
    free_paths = (path for k in count() if (path := f"folded_{k}") not in paths)
    added = []
    numbers = count()
    for value in constants:
        assert value.const is not None
        if value.const in stored:
            writer.names[value] = stored[value.const].name
            continue
        is_param = in_state_dict and value.dtype in FLOATS and bool(value.shape)
        kind, folder, stem = _PARAMETER if is_param else _CONSTANT
        files = (f"{stem}_{k}" for k in numbers)
        file = next(name for name in files if f"data/{folder}/{name}" not in program.archive.entries)
        payload = {"path_name": file, "is_param": is_param, "use_pickle": False}
        path = next(free_paths)
        name = writer.name_anew(value, f"{'p' if is_param else 'c'}_{path}")
        meta = writer.describe(value)[1] | {"requires_grad": is_param and learns}
        added.append(Weight(kind, name, path, folder, payload | {"tensor_meta": meta}, value.const))
    return added, dropped


def _rank(kind: str) -> int:
    return _INPUT_ORDER.index(kind) if kind in _INPUT_ORDER else len(_INPUT_ORDER)


def _input_specs(program: Program, added: list[Weight], dropped: list[Weight]) -> list[Json]:
    gone = {weight.name for weight in dropped}
    old = program.specs("input")
    kept = [{kind: spec} for kind, spec in old if kind not in LIFTED or spec["arg"]["name"] not in gone]
    return kept + [{w.kind: {"arg": {"name": w.name}, LIFTED[w.kind]: w.path}} for w in added]


def _output_specs(program: Program, outputs: list[Json]) -> Iterator[Json]:
    for (kind, spec), output in zip(program.specs("output"), outputs, strict=True):
        names = names_in(output)
        yield {kind: _renamed(spec, names) if len(names) == len(names_in(spec)) else spec}


def _renamed(data: Json | list[Json], names: list[str]) -> Json | list[Json]:
    remaining = iter(names)
    copy: Json | list[Json] = map_names(data, lambda _: next(remaining))
    return copy


class _GraphWriter:
    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        graph.sort()
        self.graph, self.symbols = graph, symbols
        self.tables: dict[str, Json] = {t: {} for t in schema.VALUE_TABLES if t in graph.source}
        self.names = {value: value.name for value in graph.inputs}
        self.taken: set[str] = set(names_in(graph.source["inputs"]))
        results = [value for node in graph.nodes for value in node.outputs]
        # Values keep their names, and a value that has replaced an output takes that output's name.
        wishes = [(value, value.name) for value in results if value.pinned]
        wishes += [(v, port.name) for v, port in zip(graph.outputs, graph.output_ports, strict=True)]
        wishes += [
            (value, value.name) for value in results if value.source and value.source.name == value.name
        ]
        for value, name in wishes:
            if name and value.producer and value not in self.names and name not in self.taken:
                self.names[value] = name
                self.taken.add(name)
        self.taken.update(node.name for node in graph.nodes if not _named_by_output(node))
        for node in graph.nodes:
            for value in node.outputs:
                if value not in self.names:
                    self.name_anew(value, node.op.partition(".")[0])

    def name_anew(self, value: Value, wish: str) -> str:
        stem = re.sub(r"\W", "_", wish).strip("_") or "value"
        # Builtins such as `abs` and `sum` are names that torch's generated code must not shadow.
        plain = [] if keyword.iskeyword(stem) or "_" not in stem else [stem]
        numbered = (f"{stem}_{k}" for k in count(len(self.taken)))
        self.names[value] = next(n for names in (plain, numbered) for n in names if n not in self.taken)
        self.taken.add(self.names[value])
        return self.names[value]

    def describe(self, value: Value) -> tuple[str, Json]:
        if found := described(value):
            return found.table, found.json
        raise InexpressibleError(f"the value {value.name!r} has no description")

    def write(self, added: list[Weight], dropped: list[Weight]) -> Json:
        source, gone = self.graph.source, {weight.name for weight in dropped}
        inputs = [argument for argument in source["inputs"] if not gone.intersection(names_in(argument))]
        for name in names_in(inputs):
            table = next(t for t in self.tables if name in (source[t] or ()))
            self.tables[table][name] = source[table][name]
        for weight in added:
            inputs.append({"as_tensor": {"name": weight.name}})
            self.tables["tensor_values"][weight.name] = weight.payload["tensor_meta"]
        nodes = [*map(self._write_node, self.graph.nodes)]
        outputs = _renamed(source["outputs"], [self.names[value] for value in self.graph.outputs])
        written: Json = source | {"inputs": inputs, "outputs": outputs, "nodes": nodes} | self.tables
        return written

    def _write_node(self, node: Node) -> Json:
        names = [self.names[value] for value in node.outputs]
        for value, name in zip(node.outputs, names, strict=True):
            table, meta = self.describe(value)
            self.tables.setdefault(table, {})[name] = meta
        slots = [self.names[value] for value in node.inputs if value]
        inputs = []
        for position, given in enumerate(node.attrs.values()):
            if isinstance(given, Graph):
                named = node.source["inputs"][position]
                nested = only(named["arg"])[1] | {"graph": _GraphWriter(given, self.symbols).write([], [])}
                inputs.append(named | {"arg": {"as_graph": nested}})
            else:
                named = parsed(given)
                argument = map_names(named["arg"], lambda k: slots[k] if isinstance(k, int) else k)
                inputs.append(named | {"arg": argument})
        outputs = _renamed(node.source.get("outputs", _ONE_TENSOR), names)
        written: Json = node.source | {"target": target_of(node.op), "inputs": inputs, "outputs": outputs}
        if written.get("name") and _named_by_output(node):
            written["name"] = names[0]
        return written


def _named_by_output(node: Node) -> bool:
    """Whether the call gives one value, which torch then names it after, and not a tuple or a list."""
    outputs = node.source.get("outputs", _ONE_TENSOR)
    is_tuple = node.source.get("is_hop_single_tensor_return") is False or len(outputs) != 1
    return not is_tuple and len(node.outputs) == 1 and not isinstance(only(outputs[0])[1], list)
