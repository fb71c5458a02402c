"""Whether a model obeys the ONNX specification."""

import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.prune import defined_names
from graphopt.formats.onnx.wire import unmark
from graphopt.formats.onnx.write import embed
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model
from graphopt.graph.signatures import schema
from graphopt.graph.tensor import Tensor
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.worker import Worker

Severity = Literal["fault", "doubt", "unsupported"]

# To onnx's checker a location that starts with this is in memory, so it looks for no file.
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
    #: operators' shapes, runs it. "unsupported" means that the checker or the runtime does not know an
    #: operator, a version or a converter's habit.
    severity: Severity
    phrase: str
    node: str | None

    @property
    def sentence(self) -> str:
        return f"The model is not valid ONNX: {self.phrase}."


def structure_fault(proto: pb.ModelProto) -> Complaint | None:
    """Return the first fault in the order of nodes or the names of values, which reading would tidy away.

    ONNX's checker misses some of them.
    """
    return next(_faults(proto.graph, ChainMap()), None)


def _faults(graph: pb.GraphProto, outer: ChainMap[str, None]) -> Iterator[Complaint]:
    scope = outer.new_child()
    own = scope.maps[0]
    for info in graph.input:
        if info.name in own:
            yield Complaint("fault", f"the input {info.name!r} is declared twice", None)
        own[info.name] = None
    own.update(dict.fromkeys(tensor.name for tensor in graph.initializer))
    own.update(dict.fromkeys(sparse.values.name for sparse in graph.sparse_initializer))
    names: set[str] = set()
    for node in graph.node:
        which = f"{node.op_type} node {node.name!r}" if node.name else f"a nameless {node.op_type} node"
        problems = [
            f"the nodes are out of order: {which} reads {name!r} before it is computed"
            for name in node.input
            if name and name not in scope
        ]
        # onnxruntime takes a Constant for an initializer, and never sees the node's name.
        if node.name and node.op_type != "Constant":
            problems += [f"two nodes are called {node.name!r}"] * (node.name in names)
            names.add(node.name)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _faults(attribute.g, scope)
                inner = defined_names(attribute.g)
                problems += [
                    f"the {attribute.name} of {which} returns {info.name!r}, which it does not compute itself"
                    for info in attribute.g.output
                    if info.name not in inner
                ]
        for name in filter(None, node.output):
            problems += [f"the value {name!r} is defined twice, the second time by {which}"] * (name in scope)
            own[name] = None
        yield from (Complaint("fault", problem, node.name or None) for problem in problems)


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
    return _objection(proto, shaped) or replace(first, severity="unsupported")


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
        severity: Severity = "unsupported" if _BEYOND_CHECKER.search(text) else "doubt" if doubt else "fault"
        return Complaint(severity, phrase, named[1] if named else None)
    return None
