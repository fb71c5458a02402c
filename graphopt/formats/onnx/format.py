"""ONNX as a file format."""

from graphopt.formats.format import Contents, Format
from graphopt.formats.onnx.load import load
from graphopt.formats.onnx.save import publish, save
from graphopt.graph.ir import Model


def _contents(model: Model) -> Contents:
    inputs = model.graph.input_ports
    bodies = [Model(function.body, function.opsets) for function in model.functions.values()]
    constants = [value.const for part in (model, *bodies) for value in part.constants()]
    weights = dict.fromkeys(filter(None, (*constants, *(port.default for port in inputs))))
    opsets = {domain or "ai.onnx": version for domain, version in model.opsets.items()}
    return Contents(inputs, [*weights], opsets, model.ir_version)


FORMAT = Format(
    name="onnx",
    operators="onnx",
    runtime="onnxruntime",
    load=load,
    save=save,
    publish=publish,
    contents=_contents,
    content_for_runtime=lambda source, model: model.source.SerializeToString() if source.is_text else None,
)
