"""Whether a model obeys the ONNX specification, and whether two models have one interface."""

import re

from graphopt.formats.graph import Model, Port
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.write import embed, to_proto
from graphopt.formats.tensor import LARGE, Tensor
from graphopt.parity.verdict import Verdict

# onnx's checker takes a location that starts so for memory, and looks for no file.
_IN_MEMORY = "#"
_BEYOND_CHECKER = re.compile(r"No Op registered|ir_version \d+ is higher")


def invalidity(model: Model) -> Verdict | None:
    """What ONNX's full checker finds: a mismatch, or `unverified` for an operator or version it lacks."""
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
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        for info in (*proto.graph.input, *proto.graph.output):
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.shape.SetInParent()
        onnx.checker.check_model(proto)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        text = " ".join(str(error).split())
        named = re.search(r"(?:node name|Name): (.+?)(?:\)[:,]| OpType:)", text)
        phrase = re.sub(r"\[\w+Error\] |Inference error\(s\): ", "", text)[:400].rstrip(". ")
        if _BEYOND_CHECKER.search(text):
            return Verdict("unverified", f"ONNX's checker cannot judge the model: {phrase}.")
        return Verdict("mismatch", f"The model is not valid ONNX: {phrase}.", named[1] if named else None)
    return None


def interface_difference(a: Model, b: Model) -> str:
    """A sentence on how the second model's inputs and outputs differ; empty if at most by pinned sizes."""
    for what, first, second in (
        ("input", a.graph.input_ports, b.graph.input_ports),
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
        for one, other in zip(a.graph.input_ports, b.graph.input_ports, strict=True)
        if sum(map(_is_fixed, other.shape or ())) > sum(map(_is_fixed, one.shape or ()))
    ]


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


def _compatible(one: Port, other: Port, is_input: bool) -> bool:
    if (
        (one.dtype or one.item)
        and (other.dtype or other.item)
        and (one.dtype, one.item) != (other.dtype, other.item)
    ):
        return False
    if one.default is not None and other.default is None:
        return False
    if (
        not is_input or one.shape is None or other.shape is None
    ):  # an output's shape shows when it is computed
        return True
    pairs = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(
        m == n or not (_is_fixed(m) and _is_fixed(n)) for m, n in pairs
    )


def _declaration(port: Port) -> str:
    shape = "" if port.shape is None else f"[{', '.join('?' if d is None else str(d) for d in port.shape)}]"
    kind = f"a sequence of {port.item}" if port.item else f"{port.dtype}{shape}"
    return kind + " with a default" * (port.default is not None)
