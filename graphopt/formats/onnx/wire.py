"""Cut large tensors out of a serialized model, and splice them back in, without parsing the rest.

A tensor that is cut out leaves a marker as its `raw_data`, so protobuf only ever sees a small message.
"""

import io
import os
import struct
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

from graphopt.errors import ModelError
from graphopt.graph.tensor import LARGE, Tensor

Piece = bytes | Tensor

#: protobuf's own limit is 100 messages, and each nested graph takes three.
MAX_DEPTH = 100
# Random, so that no file can hold a marker of its own.
_NONCE = os.urandom(16)
_MARKER = struct.Struct("<16sQQ")
_VARINT, _FIXED64, _LENGTH, _FIXED32 = 0, 1, 2, 5
_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA = 4, 9, 10
# The fields through which a tensor can be reached: message to {field number: message}.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}


class TruncatedError(ModelError):
    """A field runs past the end of the file."""


class _Field(NamedTuple):
    number: int
    tag: int
    start: int
    end: int


def marker(first: int, second: int = 0) -> bytes:
    return _MARKER.pack(_NONCE, first, second)


def unmark(data: bytes) -> tuple[int, int] | None:
    """The two numbers in a marker, or None for ordinary data."""
    return _MARKER.unpack(data)[1:] if len(data) == _MARKER.size and data.startswith(_NONCE) else None


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(len(p) if isinstance(p, bytes) else p.nbytes for p in pieces)


def strip(file: IO[bytes], size: int) -> bytes:
    """The model in `file`, with each large tensor's data replaced by a marker of its offset and length."""

    def cut(fields: list[_Field]) -> dict[_Field, Piece]:
        # Packed floats and doubles have the layout of raw data, unless they come in several runs.
        data = [f for f in fields if f.number in (_FLOAT_DATA, _RAW_DATA, _DOUBLE_DATA)]
        if len(data) != 1 or data[0].end - data[0].start < LARGE:
            return {}
        return {data[0]: marker(data[0].start, data[0].end - data[0].start)}

    pieces = _walk(file, 0, size, "model", lambda start, end: end - start >= LARGE, cut, 0)
    return b"".join(p for p in pieces if isinstance(p, bytes))


def splice(model: bytes, tensors: Sequence[Tensor]) -> list[Piece]:
    """The serialized model, with `tensors[k]` wherever it holds `marker(k)`."""

    def fill(fields: list[_Field]) -> dict[_Field, Piece]:
        marks = {f: unmark(model[f.start : f.end]) for f in fields if f.number == _RAW_DATA}
        return {f: tensors[mark[0]] for f, mark in marks.items() if mark}

    def marked(start: int, end: int) -> bool:
        return model.find(_NONCE, start, end) >= 0

    return _walk(io.BytesIO(model), 0, len(model), "model", marked, fill, 0) if tensors else [model]


def _walk(
    file: IO[bytes],
    start: int,
    end: int,
    message: str,
    wanted: Callable[[int, int], bool],
    edit: Callable[[list[_Field]], dict[_Field, Piece]],
    depth: int,
) -> list[Piece]:
    """The message between two offsets, with the tensors in its `wanted` parts edited."""
    if depth > MAX_DEPTH:
        raise ModelError("its graphs are nested too deeply")
    fields = _fields(file, start, end, top=depth == 0)
    changes: list[tuple[_Field, int, list[Piece]]]
    if message == "tensor":
        changes = [(field, _RAW_DATA, [piece]) for field, piece in edit(fields).items()]
    else:
        nested = _NESTED[message]
        changes = [
            (f, f.number, _walk(file, f.start, f.end, nested[f.number], wanted, edit, depth + 1))
            for f in fields
            if f.number in nested and wanted(f.start, f.end)
        ]
    pieces: list[Piece] = []
    for field, number, body in changes:
        file.seek(start)
        header = _encode(number << 3 | _LENGTH) + _encode(size_of(body))
        pieces += [file.read(field.tag - start) + header, *body]
        start = field.end
    file.seek(start)
    return [*pieces, file.read(end - start)]


def _fields(file: IO[bytes], at: int, end: int, top: bool) -> list[_Field]:
    """The length-delimited fields of one message."""
    found = []
    while at < end:
        file.seek(at)
        head = file.read(20)
        key, used = _decode(head, 0)
        kind, tag = key & 7, at
        if key < 8 or kind not in (_VARINT, _FIXED64, _LENGTH, _FIXED32):
            raise ModelError(f"byte {at} starts no protobuf field")
        if kind in (_FIXED64, _FIXED32):
            at += used + (8 if kind == _FIXED64 else 4)
        else:
            number, used = _decode(head, used)
            at += used
            if kind == _LENGTH:
                found.append(_Field(key >> 3, tag, at, at + number))
                at += number
    if at > end and top:
        raise TruncatedError(f"it ends after {end:,} bytes, and needs at least {at:,}")
    if at > end:
        raise ModelError(f"a field runs past its message at byte {end}")
    return found


def _decode(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        if at == len(data):
            raise TruncatedError("it ends in the middle of a number")
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise ModelError("a number in it is longer than ten bytes")


def _encode(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
