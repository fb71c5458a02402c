"""Whether a model obeys the ONNX specification, and whether two models have one interface."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.wire import unmark
from graphopt.formats.onnx.write import embed
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Port
from graphopt.graph.signatures import schema
from graphopt.graph.tensor import Tensor
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.worker import Worker

Weight = Literal["fault", "doubt", "ignorance"]

# onnx's checker takes a location that starts so for memory, and looks for no file.
_IN_MEMORY = "#"
# The checker passes over the operators of a domain that it does not know.
_CHECKED_DOMAINS, _ELSEWHERE = {"", "ai.onnx.ml"}, "graphopt.unknown"
_DECLARED = re.compile(
    r"differs? from existing|existing shape differ|TypeInferenceError.*(?:type mismatch|Type mismatch)"
)
_BEYOND_CHECKER = re.compile(r"No Op registered|ir_version \d+ is higher")


@dataclass(frozen=True, slots=True)
class Complaint:
    #: A "fault" makes the model invalid. A "doubt" does unless onnxruntime, which is laxer about some
    #: operators' shapes, runs it. "ignorance" is of an operator, a version or a converter's habit.
    weight: Weight
    phrase: str
    node: str | None

    @property
    def sentence(self) -> str:
        return f"The model is not valid ONNX: {self.phrase}."


def checker_complaint(model: Model, runtime: Runtime) -> Complaint | None:
    """What ONNX's full checker finds in the file that the model was read from."""
    proto = pb.ModelProto()
    proto.CopyFrom(model.source)
    stored = {value.name: value.const for value in model.constants() if value.dtype is DType.INT64}
    for tensor, name in _tensors(proto):
        if unmark(tensor.raw_data) and (sizes := stored.get(name)) and _may_be_sizes(sizes, tensor):
            embed(sizes, tensor)
        elif unmark(tensor.raw_data) or tensor.data_location == pb.TensorProto.EXTERNAL:
            tensor.ClearField("raw_data")
            tensor.ClearField("external_data")
            tensor.data_location = pb.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=_IN_MEMORY)
    try:
        return runtime.call(run_checker, proto.SerializeToString())
    except CrashError:
        return Complaint("doubt", "ONNX's checker crashes on it", None)


def _may_be_sizes(found: Tensor, proto: pb.TensorProto) -> bool:
    """Inference reads a list of sizes, however long it is."""
    return len(found.shape) == 1 and (found.dtype, found.shape) == (proto.data_type, tuple(proto.dims))


def _parts(proto: pb.ModelProto) -> tuple[list[pb.GraphProto], list[pb.NodeProto]]:
    """All the graphs and all the nodes, those in subgraphs and functions too."""
    graphs = [proto.graph]
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                graphs.append(attribute.g)
                nodes += attribute.g.node
    return graphs, nodes


def _tensors(proto: pb.ModelProto) -> Iterator[tuple[pb.TensorProto, str]]:
    """Each tensor, with the name of the value that it gives."""
    graphs, nodes = _parts(proto)
    yield from ((tensor, tensor.name) for graph in graphs for tensor in graph.initializer)
    for node in nodes:
        yield from ((a.t, "".join(node.output[:1])) for a in node.attribute if a.HasField("t"))
    yield from (
        (a.t, "") for function in proto.functions for a in function.attribute_proto if a.HasField("t")
    )


def run_checker(worker: Worker, message: bytes) -> Complaint | None:
    """This runs in the worker, since a malformed model can crash the checker."""
    import onnx

    proto = pb.ModelProto.FromString(message)
    if (first := _objection(proto, proto)) is None:
        return None
    # The checker stops at its first objection. Those that runtimes do not share must not hide a later one.
    proto.ir_version = min(proto.ir_version, onnx.IR_VERSION)
    graphs, nodes = _parts(proto)
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        imports.add(domain=_ELSEWHERE, version=1)
    opsets = {entry.domain: entry.version for entry in proto.opset_import}
    functions = {(function.domain, function.name) for function in proto.functions}
    for node in nodes:
        if node.domain in _CHECKED_DOMAINS & opsets.keys() and (node.domain, node.op_type) not in functions:
            known = isinstance(node.op_type, str) and onnx.defs.has(
                node.op_type, opsets[node.domain], node.domain
            )
            # An older onnx would hold a newer version of an operator to the rules of the last that it knows.
            found = schema(node.op_type, opsets[""]) if known and not node.domain else None
            known &= not found or found.since <= onnx.defs.onnx_opset_version()
            node.domain = node.domain if known else _ELSEWHERE
    for info in (info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)):
        # The checker takes sizes of -1 and 0 at their word; converters mean "any" by them.
        for dim in info.type.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value <= 0:
                dim.ClearField("dim_value")
    shaped = pb.ModelProto.FromString(proto.SerializeToString())
    for info in (*shaped.graph.input, *shaped.graph.output):
        if info.type.HasField("tensor_type"):  # the checker demands a rank, and runtimes do not
            info.type.tensor_type.shape.SetInParent()
    return _objection(proto, shaped) or replace(first, weight="ignorance")


def _objection(inferred: pb.ModelProto, checked: pb.ModelProto) -> Complaint | None:
    import onnx

    strict = False
    try:
        onnx.checker.check_model(checked)
        onnx.shape_inference.infer_shapes(inferred, check_type=True)
        strict = True
        onnx.shape_inference.infer_shapes(inferred, check_type=True, strict_mode=True)
    except Exception as error:  # its C++ errors arrive as several unrelated classes
        errors = [" ".join(part.split()) for part in re.split(r"\n(?=\(op_type)", str(error))]
        # Later errors follow from the first, unless they are about a declaration.
        text = next(filter(_DECLARED.search, errors), errors[0])
        named = re.search(r"(?:node name|Name): (.+?)(?:\)[:,]| OpType:)", text)
        phrase = re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", text)[:400].rstrip(". ")
        if _DECLARED.search(text):
            phrase = f"a type or shape that it declares is not the one that it computes: {phrase}"
        doubt = strict and not _DECLARED.search(text)
        weight: Weight = "ignorance" if _BEYOND_CHECKER.search(text) else "doubt" if doubt else "fault"
        return Complaint(weight, phrase, named[1] if named else None)
    return None


def interface_difference(a: Model, b: Model) -> str:
    """A sentence on how the second model's inputs and outputs differ; empty if at most by pinned sizes."""
    for what, first, second in (
        ("input", a.graph.input_ports, _needed_inputs(a, b)),
        ("output", a.graph.output_ports, b.graph.output_ports),
    ):
        mine, theirs = ({port.name: port for port in ports} for ports in (first, second))
        for name in (*mine, *theirs):
            if name not in mine or name not in theirs:
                return f"Only the {'first' if name in mine else 'second'} model has the {what} {name!r}."
            if not _compatible(mine[name], theirs[name], what == "input"):
                one, other = _declaration(mine[name]), _declaration(theirs[name])
                return f"The {what} {name!r} is {one} in the first model and {other} in the second."
        if [*mine] != [*theirs]:
            return f"The {what}s are in different orders: {[*mine]} and {[*theirs]}."
    return ""


def pinned_inputs(a: Model, b: Model) -> list[str]:
    """The inputs that have a fixed size in the second model where the first leaves it open."""
    return [
        f"{one.name!r} is {_declaration(other)}"
        for one, other in zip(a.graph.input_ports, _needed_inputs(a, b), strict=True)
        if sum(map(_is_fixed, other.shape or ())) > sum(map(_is_fixed, one.shape or ()))
    ]


def _needed_inputs(a: Model, b: Model) -> list[Port]:
    """The second model's inputs, less any new ones with defaults, which no caller of the first would miss."""
    names = {port.name for port in a.graph.input_ports}
    return [port for port in b.graph.input_ports if port.default is None or port.name in names]


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


def _compatible(one: Port, other: Port, is_input: bool) -> bool:
    types = [(port.dtype, port.item) for port in (one, other) if port.dtype or port.item]
    if len(set(types)) > 1 or (one.default is not None and other.default is None):
        return False
    # An output's shape shows when it is computed.
    if not is_input or one.shape is None or other.shape is None:
        return True
    fixed = [(m, n) for m, n in zip(one.shape, other.shape, strict=False) if _is_fixed(m) and _is_fixed(n)]
    return len(one.shape) == len(other.shape) and all(m == n for m, n in fixed)


def _declaration(port: Port) -> str:
    shape = "" if port.shape is None else f"[{', '.join('?' if d is None else str(d) for d in port.shape)}]"
    kind = f"a sequence of {port.item}" if port.item else f"{port.dtype}{shape}"
    return kind + " with a default" * (port.default is not None)
