"""What the user is told of a model that is fitted to a target: what is left, and what would help."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from graphopt.errors import GraphoptError, first_few
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import MOVING
from graphopt.graph.tensor import LARGE
from graphopt.parity.inputs.bounds import input_bounds
from graphopt.rewrites.editor import Log
from graphopt.rewrites.lowering.fitting import faults_in
from graphopt.rewrites.passes.lowering import NARROW_TYPE
from graphopt.runtimes.targets.features import depends_on_data
from graphopt.runtimes.targets.table import Fault, Target
from graphopt.transform import Request, transform

#: The size that dynamic dimensions are given, to see whether fixed ones would help. Most strides divide it.
_TRIAL_SIZE = 64
#: They can make a large integer of small ones.
_GROWING = frozenset({"BitShift", "CumProd", "MatMul", "Mul", "Pow", "ReduceProd"})
_INT32 = 2**31


def listed(target: Target, faults: Mapping[Node, Fault]) -> str:
    phrases = (f"{node} ({target.runtime} {fault.phrase(node.qualified)})" for node, fault in faults.items())
    return first_few(phrases, 5, "; ")


def advice(request: Request, start: Model, faults: Mapping[Node, Fault]) -> str:
    """What would help with nodes of the result that cannot be mended."""
    if flags := _pinning_flags(request, start):
        return f"With fixed sizes they can be mended: give {flags}."
    general = "--outputs cuts the model before a node, and --keep NODE leaves it in for a plugin."
    if any(node.op in ("Loop", "Scan") for node in faults):
        return f"Only a loop of a fixed, short length without kept nodes is written out. {general}"
    features = (feature for fault in faults.values() if not fault.is_learned for feature in fault.when)
    if operands := [f.split()[0] for f in features if f.endswith((" dependent on data", " computed"))]:
        return f"It may help to export the operand {operands[0]!r} as a constant. {general}"
    return general


def _pinning_flags(request: Request, start: Model) -> str:
    """The options that fix every size, if the target's table then finds nothing wrong."""
    sizes, shapes = dict(request.dim), dict(request.shape)
    for port in (port for port in start.graph.input_ports if port.shape and port.name not in shapes):
        declared = port.shape or ()
        sizes = {name: _TRIAL_SIZE for name in declared if isinstance(name, str)} | sizes
        if None in declared or -1 in declared:
            shapes[port.name] = [
                d if isinstance(d, int) and d > 0 else sizes.get(str(d), _TRIAL_SIZE) for d in declared
            ]
    flags = [f"--dim {name}=N" for name in sorted(sizes.keys() - request.dim.keys())]
    flags += [f"--shape {name}=..." for name in shapes if name not in request.shape]
    if flags and request.target:
        with suppress(GraphoptError):
            transform(model := start.clone(), replace(request, shape=shapes, dim=sizes))
            infer(model)
            if not any(fault.is_certain for fault in faults_in(model, request.target).values()):
                return " ".join(flags)
    return ""


def narrowing_notes(model: Model, log: Log, request: Request) -> list[str]:
    """On the types that a lowering has narrowed in an inferred result, and those that the target will."""
    assert request.target is not None
    target, notes = request.target, []
    if narrowed := [repr(nodes[0]) for name, nodes in log.places if name == NARROW_TYPE.name]:
        proof = "" if request.ranges else " For integers, --range may show that they do."
        notes.append(
            f"For {target}, narrower types are used at {first_few(narrowed)}, and may not hold every "
            f"value.{proof}"
        )
    for wide, narrow in target.limits.narrows.items():
        places = (
            _large_integers(model, request)
            if wide == "int64"
            else [n for n in model.graph.walk() if _computes_in(n, wide)]
        )
        if places:
            where = first_few(repr(place.name) for place in places)
            notes.append(f"{target} computes {wide} as {narrow}, which may not hold the values at {where}.")
    return notes


def _computes_in(node: Node, dtype: str) -> bool:
    return node.op not in MOVING and any(value and str(value.dtype) == dtype for value in node.inputs)


def _large_integers(model: Model, request: Request) -> list[Value | Node]:
    """The int64 inputs that nothing bounds, and the nodes with a large constant or a growing result."""
    spans = input_bounds(model, request.ranges).spans
    found: list[Value | Node] = [
        value
        for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True)
        if port.dtype is DType.INT64
        and port.default is None
        and max(map(abs, spans.get(port.name, [_INT32]))) >= _INT32
    ]
    for node in (node for node in model.graph.walk() if _computes_in(node, "int64")):
        tensors = (
            v.const
            for v in node.inputs
            if v and v.const and v.dtype is DType.INT64 and v.const.nbytes < LARGE
        )
        is_large = any(abs(tensor.array().astype(float)).max(initial=0) >= _INT32 for tensor in tensors)
        if is_large or (node.op in _GROWING and depends_on_data(node.output)):
            found.append(node)
    return found
