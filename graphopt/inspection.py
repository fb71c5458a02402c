"""What `graphopt inspect` says of a model, without running it or reading its weights."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from graphopt.errors import GraphoptError, UsageError
from graphopt.formats.files import open_source
from graphopt.formats.format import format_of
from graphopt.formats.meaning import recorded, recorded_ranges
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Port
from graphopt.graph.tensor import Tensor
from graphopt.options import ONLY_ONNX_TARGETS, PathLike
from graphopt.rewrites import catalog
from graphopt.rewrites.promotion.mend import TypeFault, type_faults
from graphopt.transform import Request, transform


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
class Obstacle:
    """Something that a target would refuse or get wrong, by its table."""

    #: None where it is about the whole model.
    node: str | None
    op: str | None
    reason: str
    #: Whether every such node fails. Otherwise only some do.
    certain: bool
    #: Whether `graphopt rewrite --target` does away with it.
    mendable: bool


@dataclass(frozen=True, slots=True)
class InTarget:
    name: str
    #: The release that the table describes.
    table: str
    obstacles: list[Obstacle]
    #: What would help with those that cannot be mended.
    advice: str | None
    #: On types that the target, or a rewrite for it, computes in narrower ones.
    notes: list[str]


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
    target: InTarget | None = None

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "target" or value}


def inspect_file(location: PathLike, target: str | None = None) -> Inspection:
    source = open_source(location)
    found = format_of(source)
    model = found.load(source, ())
    if target is not None and "target" in found.unfit_options:
        raise UsageError(ONLY_ONNX_TARGETS)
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
        target=None if target is None else _in_target(model, target),
    )


def _in_target(model: Model, name: str) -> InTarget:
    """What can be mended is found by rewriting a copy, which runs nothing."""
    from graphopt.parity.proved import Proved
    from graphopt.rewrites.lowering.fitting import faults_in, limits_passed
    from graphopt.runtimes.targets.table import target_named
    from graphopt.target_notes import advice, narrowing_notes

    target, flat = target_named(name), Proved.for_copy(model, {}).model
    request, help_text = Request(catalog.select(), target=target), None
    try:
        log = transform(result := model.clone(), request)
    except GraphoptError as error:  # nothing would be written
        left, help_text, notes = None, f"{error}.", []
    else:
        infer(result)
        left, notes = faults_in(result, target), narrowing_notes(result, log, request)
        if refused := [node for node, fault in left.items() if fault.is_certain]:
            help_text = advice(request, model, {node: left[node] for node in refused})
    # A new node is named after the one that it replaces.
    stuck = {part for node in left or () for part in (node.name, node.name.removesuffix(f"/{node.op}"))}
    faults = faults_in(flat, target)
    obstacles = [Obstacle(None, None, text, True, left is not None) for text in limits_passed(flat, target)]
    listed = {node.name: (node, fault) for node, fault in (*(left or {}).items(), *faults.items())}
    for node, fault in listed.values():
        reason = f"{target.runtime} {fault.phrase(node.qualified)}"
        obstacles.append(
            Obstacle(
                node.name,
                node.qualified,
                reason,
                fault.is_certain,
                left is not None and node.name not in stuck,
            )
        )
    return InTarget(target.name, target.limits.release, obstacles, help_text, notes)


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
