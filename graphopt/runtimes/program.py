"""Turn an in-memory model into what onnxruntime loads, with its weights left in their files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from graphopt.formats.onnx.functions import inline_functions
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.save import MAX_EMBEDDED, may_hold_sizes
from graphopt.formats.onnx.write import embed, to_proto
from graphopt.graph.dtypes import HALVES, NATIVE, DType
from graphopt.graph.ir import Model, Port
from graphopt.graph.tensor import LARGE, FileRange, Tensor
from graphopt.runtimes import instrument
from graphopt.runtimes.session import LoadError, Program

#: Weights that lie in no file go into the message up to this many bytes, and past it into a scratch file.
_EMBEDDED = 256 << 20


def compile_model(
    model: Model,
    observe: Iterable[str] = (),
    *,
    seed: int = 0,
    rounded: bool = True,
    spill: Callable[[Tensor], FileRange] | None = None,
) -> Program:
    """The model's outputs are its results, and so are the values of its main graph that `observe` names.

    The model is not changed. `spill` writes a tensor to a file.
    """
    model = model.clone()
    graph = model.graph
    outputs = {port.name: port.name for port in graph.output_ports}
    named = instrument.types_named(model) - {DType.UNKNOWN}
    if named & HALVES:  # rounding needs the types in each call of a function
        inline_functions(model)
    if named & HALVES or not named <= NATIVE:
        instrument.infer_types(model)
    if wanted := [name for name in observe if name not in outputs]:
        values = {v.name: v for node in graph.nodes for v in (*node.inputs, *node.outputs) if v}
        for name in dict.fromkeys(wanted):
            outputs[name] = f"graphopt observed {len(outputs)}"
            graph.add_output(values[name], Port(outputs[name], values[name].dtype))
    instrument.seed_random(model, seed)
    if named & HALVES:
        instrument.round_halves(model, rounded)
    instrument.open_interface(graph)
    weights = _Weights(spill)
    message = to_proto(model, weights.store).SerializeToString()
    return Program(message, weights.root, outputs)


class _Weights:
    """Presents each weight as external data in the file where it already lies, which onnxruntime maps."""

    def __init__(self, spill: Callable[[Tensor], FileRange] | None) -> None:
        self.spill, self.embedded, self.root = spill, 0, ""

    def store(self, tensor: Tensor, proto: pb.TensorProto) -> None:
        place = None
        if proto.name and tensor.nbytes >= LARGE and not may_hold_sizes(tensor):
            place = self._place(tensor.data)
            if place is None and self.spill and self.embedded + tensor.nbytes > _EMBEDDED:
                place = self._place(self.spill(tensor))
        if place is None:
            self.embedded += tensor.nbytes
            if self.embedded > MAX_EMBEDDED:
                raise LoadError("over 2 GiB of its weights cannot be handed over in files")
            embed(tensor, proto)
            return
        proto.data_location = pb.TensorProto.EXTERNAL
        for key, value in place.items():
            proto.external_data.add(key=key, value=str(value))

    def _place(self, data: object) -> dict[str, object] | None:
        """None for what is in no file, on a second Windows drive, or under a name that is not text."""
        if not isinstance(data, FileRange):
            return None
        path = Path(os.path.realpath(data.path))
        if path.anchor != (self.root or path.anchor) or not str(path).isprintable():
            return None
        self.root = path.anchor
        return {"location": path.relative_to(self.root), "offset": data.offset, "length": data.length}
