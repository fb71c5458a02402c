"""Read a TensorProto, wherever its data lies, and check that the data is all there."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from graphopt.errors import ModelError
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.wire import unmark
from graphopt.formats.sniff import describe_foreign
from graphopt.graph.dtypes import DType
from graphopt.graph.tensor import FileRange, Tensor

_MAX_RANK = 64  # numpy's limit
# The list that holds each type's values when `raw_data` does not. All other types use `int32_data`.
_LISTS = {
    DType.FLOAT32: ("float_data", "<f4"),
    DType.COMPLEX64: ("float_data", "<f4"),
    DType.FLOAT64: ("double_data", "<f8"),
    DType.COMPLEX128: ("double_data", "<f8"),
    DType.INT64: ("int64_data", "<i8"),
    DType.UINT32: ("uint64_data", "<u8"),
    DType.UINT64: ("uint64_data", "<u8"),
}


class _NoFileError(ModelError):
    """There is no weight file where a tensor says that it lies."""


@dataclass(slots=True)
class WeightReader:
    #: The model file, which markers point into.
    file: Path | None = None
    #: Where weight files are looked for, and the folders that their links may lead to.
    folders: tuple[Path, ...] = ()
    owner: object = None
    #: The weight files seen so far, by location, with their sizes.
    found: dict[str, tuple[Path, int]] = field(default_factory=dict)

    def read(self, proto: pb.TensorProto) -> Tensor:
        dtype, shape = DType.from_code(proto.data_type), tuple(proto.dims)
        name = f"tensor {proto.name!r}"
        if dtype is DType.UNKNOWN:
            raise ModelError(f"{name} has element type {proto.data_type}, which graphopt does not know")
        if min(shape, default=0) < 0 or len(shape) > _MAX_RANK or math.prod(d or 1 for d in shape) >= 2**56:
            raise ModelError(f"{name} has the impossible shape {list(shape[:8])}")
        notes = None
        if proto.doc_string or proto.metadata_props:
            notes = pb.TensorProto(doc_string=proto.doc_string, metadata_props=proto.metadata_props)
        if dtype is DType.STRING:
            texts = [text.decode("utf-8", "surrogateescape") for text in proto.string_data]
            if len(texts) != math.prod(shape):
                raise ModelError(f"{name} has shape {list(shape)} but holds {len(texts)} strings")
            return Tensor(dtype, shape, np.array(texts, object).reshape(shape), notes)
        tensor = Tensor(dtype, shape, b"", notes)
        data: bytes | FileRange
        if proto.data_location == pb.TensorProto.EXTERNAL:
            data = self._external(proto, tensor.nbytes)
        elif not proto.HasField("raw_data"):
            data = _from_list(proto, dtype)
        elif (mark := unmark(data := proto.raw_data)) and self.file:
            data = FileRange(self.file, *mark, self.owner)
        length = len(data) if isinstance(data, bytes) else data.length
        if length != tensor.nbytes:
            raise ModelError(f"{name} is {tensor}, which takes {tensor.nbytes:,} bytes, but holds {length:,}")
        tensor.data = data
        return tensor

    def embed(self, message: Any) -> None:
        """Load external data into the tensors of a message that is kept as it is, such as a sparse tensor."""
        if isinstance(message, pb.TensorProto):
            if message.data_location == pb.TensorProto.EXTERNAL or unmark(message.raw_data):
                message.raw_data = b"".join(self.read(message).chunks())
                message.ClearField("external_data")
                message.ClearField("data_location")
            return
        for descriptor, value in message.ListFields():
            if descriptor.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    self.embed(part)

    def _external(self, proto: pb.TensorProto, expected: int) -> FileRange | bytes:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        if location not in self.found:
            try:
                self.found[location] = self._locate(location, proto.name)
            except _NoFileError:
                if expected:
                    raise
        if not expected:  # writers may create no file for an empty tensor, or give it any offset
            return b""
        path, size = self.found[location]
        try:
            # onnxruntime takes a length of 0 for "as much as the tensor needs".
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or expected
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0:
            raise ModelError(f"tensor {proto.name!r} has an invalid offset or length in its weight file")
        if offset + length > size:
            with path.open("rb") as file:
                cause = describe_foreign(file.read(512)) or "truncated"
            raise ModelError(
                f"the weight file {location!r} is too short: tensor {proto.name!r} needs "
                f"{offset + length:,} bytes and it has {size:,}. It is {cause}"
            )
        return FileRange(path, offset, length, self.owner)

    def _locate(self, location: object, name: str) -> tuple[Path, int]:
        if not self.folders:
            raise _NoFileError(f"tensor {name!r} is stored in {location!r}; load the model with its weights")
        if not isinstance(location, str) or not location or "\0" in location:
            raise _NoFileError(f"tensor {name!r} is external but names no valid weight file")
        outside = ModelError(f"tensor {name!r} is stored in {location!r}, outside the model's folder")
        if PureWindowsPath(location).anchor or os.path.normpath(location).split(os.sep)[0] == "..":
            raise outside
        # A link to a model leaves its weights beside the real file; a Hugging Face snapshot links both.
        choices = [folder / location for folder in self.folders]
        path = Path(os.path.realpath(next(filter(os.path.lexists, choices), choices[0])))
        if not any(path.is_relative_to(folder) for folder in self.folders):
            raise outside
        if not os.path.isfile(path):
            raise _NoFileError(f"the weight file {location!r} is missing; it belongs in {self.folders[0]}")
        return path, path.stat().st_size


def _from_list(proto: pb.TensorProto, dtype: DType) -> bytes:
    name, layout = _LISTS.get(dtype, ("int32_data", "<i4"))
    values = np.array(getattr(proto, name), layout)
    if dtype.bits == 6:  # unlike the narrower types, these are listed one to an entry
        codes = values.astype(np.uint8).view(dtype.numpy)
        return b"".join(Tensor(dtype, codes.shape, codes).chunks())
    if dtype.bits < values.itemsize * 8:
        values = values.astype(f"<u{max(dtype.bits // 8, 1)}")
    return values.tobytes()
