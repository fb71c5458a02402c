"""PyTorch's exported programs as a file format. An archive holds its weights, and cannot be cut."""

from graphopt.formats import files
from graphopt.formats.format import Contents, Format
from graphopt.formats.pt2.load import load
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.save import save
from graphopt.graph.ir import Model


def _contents(model: Model) -> Contents:
    program = program_of(model)
    stored = {weight.entry: weight.tensor for weight in program.weights.values()}
    opsets = program.document.get("opset_version")
    return Contents(
        inputs=[port for port in model.graph.input_ports if port.name not in program.weights],
        weights=[*filter(None, stored.values())],
        opsets=opsets if isinstance(opsets, dict) else {},
    )


FORMAT = Format(
    name="pt2",
    operators="aten",
    runtime="torch",
    load=lambda source, outputs: load(source),
    save=lambda model, path, external, weights_name: save(model, path),
    publish=lambda saved, destination: files.publish(saved.path, destination),
    contents=_contents,
    unfit_options=(
        "dtype",
        "io_dtype",
        "quantize",
        "target",
        "compute_at_float",
        "opset",
        "shape",
        "dim",
        "outputs",
        "external_data",
        "provider",
    ),
)
