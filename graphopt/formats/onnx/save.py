"""Stream a model to disk, and move it into place together with its weight file."""

import os
import shutil
import warnings
from pathlib import Path

from graphopt.errors import UsageError
from graphopt.formats import files
from graphopt.formats.format import Saved
from graphopt.formats.onnx import wire
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.write import embed, to_proto
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model
from graphopt.graph.tensor import LARGE, Tensor

#: protobuf cannot parse a larger message.
MAX_EMBEDDED = 2**31 - 1
# Runtimes map weights into memory, which needs them to start on a page.
_PAGE = 4096
_EXTERNAL_FROM = 1024
# The longest such list is a Split's, with one size for each of its outputs.
_MAX_SIZES = 1 << 17
_TEXT_FORMS = {".json": "json", ".onnxjson": "json", ".onnxtxt": "onnxtxt", ".onnxtext": "onnxtxt"}
_TEXT_FORMS |= dict.fromkeys((".textproto", ".txtpb", ".pbtxt", ".prototxt"), "textproto")


def save(model: Model, path: Path, external: bool | None = None, weights_name: str = "") -> Saved:
    """Write the model, one tensor at a time. By default weights are stored as the original's were."""
    if form := _TEXT_FORMS.get(path.suffix.lower()):
        if external:
            raise UsageError(f"a model in ONNX's {form} form has its weights embedded; drop --external-data")
        import onnx

        with warnings.catch_warnings(action="ignore"):
            onnx.save_model(to_proto(model), path, form)
        return Saved(path)
    if external is False or (external is None and not model.weight_files):
        pieces = _embedded(model)
        if (size := wire.size_of(pieces)) <= MAX_EMBEDDED:
            _write(pieces, path)
            return Saved(path)
        if external is False:
            raise UsageError(
                f"the model takes {size / 2**30:.1f} GiB, and one ONNX file holds at most 2; "
                "write it to a file, with external data"
            )
    weights = path.with_name(weights_name or files.free_weights_name(path, frozenset()))
    proto, pieces = _external(model, weights.name)
    path.write_bytes(proto.SerializeToString())
    if pieces:
        _write(pieces, weights)
    return Saved(path, weights if pieces else None)


def may_hold_sizes(tensor: Tensor) -> bool:
    """onnxruntime reads a list of sizes while it infers shapes, and cannot do that from a weight file."""
    is_list = tensor.dtype in (DType.INT32, DType.INT64) and len(tensor.shape) <= 1
    return is_list and tensor.size <= _MAX_SIZES


def publish(saved: Saved, destination: str | os.PathLike[str]) -> None:
    """Move a staged model into place. At every moment the model that is there finds its own weights."""
    if saved.weights is None:
        files.publish(saved.path, destination)
        return
    weights = Path(destination).with_name(saved.weights.name)
    if not (weights.exists() and Path(destination).exists()):
        os.replace(saved.weights, weights)
        files.publish(saved.path, destination)
        return
    # Two files cannot be replaced in one step, so a pair under another weight name stands in meanwhile.
    # It is a copy, because onnx refuses a weight file that has a second hard link.
    folder = saved.path.parent
    spare = weights.with_name(f"{folder.name.lstrip('.')}.data")
    stand_in, copy = folder / f"{folder.name}.onnx", folder / spare.name
    shutil.copyfile(saved.weights, copy)
    stand_in.write_bytes(_relocated(saved.path, spare.name))

    def finish() -> None:
        if not stand_in.exists():
            if saved.weights and saved.weights.exists():
                os.replace(saved.weights, weights)
            if saved.path.exists():
                files.publish(saved.path, destination)
        spare.unlink(missing_ok=True)

    try:
        os.replace(copy, spare)
        files.publish(stand_in, destination)
        finish()
    except BaseException:  # once the stand-in is there, even Ctrl-C finishes the job
        finish()
        raise


def _embedded(model: Model) -> list[wire.Piece]:
    large: list[Tensor] = []

    def store(tensor: Tensor, proto: pb.TensorProto) -> None:
        if tensor.nbytes < LARGE:
            embed(tensor, proto)
        else:
            proto.raw_data = wire.marker(len(large))
            large.append(tensor)

    return wire.splice(to_proto(model, store).SerializeToString(), large)


def _external(model: Model, location: str) -> tuple[pb.ModelProto, list[wire.Piece]]:
    pieces: list[wire.Piece] = []
    end = 0

    def store(tensor: Tensor, proto: pb.TensorProto) -> None:
        nonlocal end
        # Runtimes look only for initializers in a weight file.
        if tensor.nbytes < _EXTERNAL_FROM or not proto.name or may_hold_sizes(tensor):
            embed(tensor, proto)
            return
        # Padding stays under 0.1% of a tensor, or 16 bytes.
        padding = -end % (_PAGE if tensor.nbytes >= 1024 * _PAGE else 16)
        proto.data_location = pb.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", end + padding), ("length", tensor.nbytes)):
            proto.external_data.add(key=key, value=str(value))
        pieces.extend((bytes(padding), tensor))
        end += padding + tensor.nbytes

    return to_proto(model, store), pieces


def _relocated(path: Path, location: str) -> bytes:
    proto = pb.ModelProto.FromString(path.read_bytes())
    graphs = [proto.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        for tensor in graph.initializer:
            if tensor.external_data:
                tensor.external_data[0].value = location
    return proto.SerializeToString()


def _write(pieces: list[wire.Piece], path: Path) -> None:
    with path.open("wb") as file:
        for piece in pieces:
            file.writelines([piece] if isinstance(piece, bytes) else piece.chunks())
