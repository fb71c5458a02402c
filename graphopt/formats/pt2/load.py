"""Read a .pt2 file into a model whose nodes are torch calls, and whose weights stay on disk."""

import json
import re
from typing import Any

from graphopt.errors import ModelError
from graphopt.formats.files import Source
from graphopt.formats.pt2 import schema
from graphopt.formats.pt2.archive import Archive, open_archive
from graphopt.formats.pt2.calls import DOMAIN, Described, map_names, names_in, operator_of
from graphopt.formats.pt2.operators import effects_of
from graphopt.formats.pt2.program import FOLDERS, LIFTED, Program, config_entry, document_entry, read_weight
from graphopt.formats.pt2.schema import Json, only
from graphopt.formats.pt2.symbols import Symbols, declared
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Model, Port, Value
from graphopt.graph.signatures import NEWEST_OPSET

_NUMBERS = {"sym_int_values": DType.INT64, "sym_bool_values": DType.BOOL, "sym_float_values": DType.FLOAT64}


def load(source: Source) -> Model:
    try:
        return _read(open_archive(source))
    except ModelError as error:
        raise ModelError(f"cannot read {source.name}: {error}") from None
    except RecursionError:
        raise ModelError(f"cannot read {source.name}: it is nested too deeply") from None


def _read(archive: Archive) -> Model:
    name = _program_name(archive)
    document = archive.json(document_entry(name))
    _check_version(document)
    schema.conform(document, "ExportedProgram", {})
    configs = {folder: archive.json(config_entry(name, folder)) for folder in FOLDERS}
    schema.conform([*configs.values()], ["PayloadConfig"], {})
    program = Program(archive, name, document, configs, {}, Symbols())
    module = document["graph_module"]
    for side in ("input", "output"):
        if len(program.specs(side)) != len(module["graph"][f"{side}s"]):
            raise ModelError(f"it is damaged: its signature and its graph have different {side}s")
    for (kind, spec), argument in zip(program.specs("input"), module["graph"]["inputs"], strict=True):
        if kind in LIFTED:
            if names_in(argument) != [spec["arg"]["name"]]:
                raise ModelError("it is damaged: its signature and its graph have different inputs")
            program.weights[spec["arg"]["name"]] = read_weight(archive, configs, kind, spec)
    reader = _GraphReader(module["graph"], program, 0)
    graph = reader.read()
    for preserved in dict.fromkeys(program.preserved_names()):
        if preserved in reader.values:
            graph.pin(reader.values[preserved])
    metadata = dict(module.get("metadata") or {})
    return Model(graph, {"": NEWEST_OPSET}, metadata=metadata, source=program, format="pt2")


def _program_name(archive: Archive) -> str:
    found = (re.fullmatch(r"models/([^/]*)\.json", entry) for entry in archive.entries)
    names = [match[1] for match in found if match]
    if "model" in names:  # the one that torch.export.load returns
        return "model"
    if len(names) != 1:
        raise ModelError(f"it holds the programs {names}; save the one you want with torch.export.save")
    return names[0]


def _check_version(document: Any) -> None:
    version = schema.conform(document, dict, {}).get("schema_version")
    major = schema.conform(version, "SchemaVersion", {})["major"]
    if major > schema.MAJOR:
        raise ModelError(f"its schema version is {major}, newer than {schema.MAJOR}; upgrade graphopt")
    if major < schema.MAJOR:
        raise ModelError(
            f"its schema version is {major}, older than {schema.MAJOR}; "
            "export it again with torch 2.9 or later"
        )


class _GraphReader:
    """A nested graph captures nothing, so each graph has its own names."""

    def __init__(self, source: Json, program: Program, depth: int) -> None:
        if depth > schema.MAX_NESTING:
            raise ModelError(f"its graphs are nested deeper than the limit of {schema.MAX_NESTING}")
        self.source, self.program, self.depth = source, program, depth
        self.graph = Graph()
        self.graph.source = source
        self.values: dict[str, Value] = {}

    def read(self) -> Graph:
        for name in names_in(self.source["inputs"]):
            self._read_input(name)
        for node in self.source["nodes"]:
            self._read_node(node)
        for name in names_in(self.source["outputs"]):
            value = self._find(name, "the graph's output")
            self.graph.add_output(value, value.source or Port(name))
        return self.graph

    def _read_input(self, name: str) -> None:
        value = self._define(Value(name))
        weight = None if self.depth else self.program.weights.get(name)
        if weight and weight.tensor:
            if (weight.tensor.dtype, weight.tensor.shape) != (value.dtype, value.shape):
                raise ModelError(
                    f"its weight {weight.path!r} is {weight.tensor}, but the graph expects {value}"
                )
            value.const = weight.tensor
        else:
            self.graph.inputs.append(value)
            self.graph.input_ports.append(value.source or Port(name))

    def _read_node(self, source: Json) -> None:
        inputs: list[Value] = []
        attrs: dict[str, Any] = {}

        def slot(name: str) -> int:
            inputs.append(self._find(name, f"a call of {source['target']!r}"))
            return len(inputs) - 1

        for position, named in enumerate(source["inputs"]):
            key = named["name"] if named["name"] and named["name"] not in attrs else f"#{position}"
            tag, content = only(named["arg"])
            if tag == "as_graph":
                if effects_of(operator_of(source["target"])):
                    raise ModelError(f"it is damaged: {source['target']} takes no graph")
                attrs[key] = _GraphReader(content["graph"], self.program, self.depth + 1).read()
            elif tag == "as_custom_obj" and content["name"] not in self.values:
                attrs[key] = json.dumps(named)
            else:
                attrs[key] = json.dumps(named | {"arg": map_names(named["arg"], slot)})
        if len(attrs) != len(source["inputs"]):
            raise ModelError(f"it is damaged: a call of {source['target']!r} repeats an argument")
        names = names_in(source["outputs"])
        node = self.graph.add(operator_of(source["target"]), inputs, attrs, outputs=0, domain=DOMAIN)
        node.outputs = [self._define(Value(name, node)) for name in names]
        node.source, node.name = source, source.get("name") or (names[0] if names else "")

    def _find(self, name: str, reader: str) -> Value:
        if name not in self.values:
            raise ModelError(f"{reader} reads the value {name!r}, which nothing before it defines")
        return self.values[name]

    def _define(self, value: Value) -> Value:
        name, symbols = value.name, self.program.symbols
        if name in self.values or not isinstance(name, str):
            raise ModelError(f"it defines the value {name!r} twice")
        self.values[name] = value
        table = next((t for t in schema.VALUE_TABLES if name in (self.source.get(t) or ())), None)
        if table is None:
            raise ModelError(f"it is damaged: it does not describe the value {name!r}")
        meta, strides = self.source[table][name], None
        if table == "tensor_values":
            value.dtype = schema.DTYPES.get(meta["dtype"], DType.UNKNOWN)
            value.shape, strides = (tuple(map(symbols.read, meta[key])) for key in ("sizes", "strides"))
            if len(strides) != len(value.shape) or any(type(n) is int and n < 0 for n in value.shape):
                raise ModelError(f"it is damaged: the value {name!r} has impossible sizes or strides")
        elif table in _NUMBERS:
            value.dtype, value.shape = _NUMBERS[table], ()
        description = Described(table, meta, value.shape, strides)
        value.source = Port(name, value.dtype, declared(value.shape), source=description)
        return value
