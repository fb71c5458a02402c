"""Whether a model obeys the ONNX specification, and whether two models have one interface."""

import re
from dataclasses import dataclass
from typing import Literal

from graphopt.formats.graph import Model, Port
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.write import embed, to_proto
from graphopt.formats.tensor import LARGE, Tensor

Weight = Literal["fault", "doubt", "ignorance"]

# onnx's checker takes a location that starts so for memory, and looks for no file.
_IN_MEMORY = "#"
_DECLARED = re.compile(
    r"differs? from existing|existing shape differ|TypeInferenceError.*(?:type mismatch|Type mismatch)"
)
_BEYOND_CHECKER = re.compile(r"No Op registered|ir_version \d+ is higher")


@dataclass(frozen=True, slots=True)
class Complaint:
    #: A "fault" makes the model invalid. A "doubt" does unless onnxruntime, which is laxer about some
    #: operators' shapes, runs it. "ignorance" is of an operator or version that the checker lacks.
    weight: Weight
    phrase: str
    node: str | None

    @property
    def sentence(self) -> str:
        return f"The model is not valid ONNX: {self.phrase}."


def complaint_about(model: Model) -> Complaint | None:
    """What ONNX's full checker finds, types first."""
    import onnx

    def store(tensor: Tensor, proto: pb.TensorProto) -> None:
        if tensor.nbytes < LARGE:
            embed(tensor, proto)
        else:
            proto.data_location = pb.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value=_IN_MEMORY)

    proto = to_proto(model.clone(), store)
    for info in (*proto.graph.input, *proto.graph.output):
        # The checker demands a shape, and takes -1 and 0 at their word; runtimes do neither.
        for dim in info.type.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value <= 0:
                dim.ClearField("dim_value")
    shaped = pb.ModelProto.FromString(proto.SerializeToString())
    for info in (*shaped.graph.input, *shaped.graph.output):
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.shape.SetInParent()
    strict = False
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True)
        onnx.checker.check_model(shaped)
        strict = True
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        # Later errors follow from the first.
        text = " ".join(re.split(r"\n(?=\(op_type)", str(error))[0].split())
        named = re.search(r"(?:node name|Name): (.+?)(?:\)[:,]| OpType:)", text)
        phrase = re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", text)[:400].rstrip(". ")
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
