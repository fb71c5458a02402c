"""What `graphopt inspect` says of a model, without running it or reading its weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.formats.files import open_source
from graphopt.formats.format import format_of
from graphopt.formats.meaning import recorded, recorded_ranges
from graphopt.graph.ir import Port
from graphopt.graph.tensor import Tensor
from graphopt.options import PathLike
from graphopt.rewrites.promotion.mend import TypeFault, type_faults


@dataclass(frozen=True, slots=True)
class Declared:
    """An input or an output."""

    name: str
    #: None where the model declares no tensor type.
    dtype: str | None
    #: None for an unknown rank. A dimension is a number, a name or None.
    shape: tuple[int | str | None, ...] | None
    #: Whether the caller may leave it out.
    has_default: bool


@dataclass(frozen=True, slots=True)
class Weights:
    """The constants of one type."""

    tensors: int
    elements: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Inspection:
    model: str
    #: "onnx" or "pt2".
    format: str
    #: With the weight files.
    bytes: int
    ir_version: int | None
    opsets: dict[str, int]
    inputs: list[Declared]
    outputs: list[Declared]
    nodes: int
    functions: int
    operators: dict[str, int]
    weights: dict[str, Weights]
    #: The options that changed its meaning, as it records them.
    rewritten_with: list[str]
    #: The ranges of inputs that a rewrite relied on. An end that is None is open.
    ranges: dict[str, list[float | None]]
    type_faults: list[TypeFault]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def inspect_file(location: PathLike) -> Inspection:
    source = open_source(location)
    found = format_of(source)
    model = found.load(source, ())
    contents = found.contents(model)
    operators = model.operator_counts()
    return Inspection(
        model=source.name,
        format=found.name,
        bytes=source.size + sum(path.stat().st_size for path in model.weight_files),
        ir_version=contents.ir_version,
        opsets=dict(contents.opsets),
        inputs=[*map(_declared, contents.inputs)],
        outputs=[*map(_declared, model.graph.output_ports)],
        nodes=operators.total(),
        functions=len(model.functions),
        operators=dict(operators.most_common()),
        weights=_by_type(contents.weights),
        rewritten_with=recorded(model).options(),
        ranges={
            name: [end if math.isfinite(end) else None for end in span]
            for name, span in recorded_ranges(model).items()
        },
        # PyTorch promotes by itself, so a program has no such faults.
        type_faults=type_faults(model) if found.operators == "onnx" else [],
    )


def _declared(port: Port) -> Declared:
    dtype = f"sequence of {port.item}" if port.item else str(port.dtype) if port.dtype else None
    return Declared(port.name, dtype, port.shape, port.default is not None)


def _by_type(tensors: Sequence[Tensor]) -> dict[str, Weights]:
    """The type that takes most room comes first."""
    counts, elements, sizes = Counter[str](), Counter[str](), Counter[str]()
    for tensor in tensors:
        counts[name := str(tensor.dtype)] += 1
        elements[name] += tensor.size
        sizes[name] += tensor.nbytes
    return {name: Weights(counts[name], elements[name], size) for name, size in sizes.most_common()}
