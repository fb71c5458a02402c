"""The zip container of a .pt2 file: its entries as byte ranges, and what a zip of another kind is."""

import json
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from graphopt.errors import ModelError
from graphopt.formats.files import Source
from graphopt.graph.tensor import FileRange, Tensor

#: The entries together may take this many times the archive's size, plus the allowance.
MAX_EXPANSION, EXPANSION_ALLOWANCE = 100, 64 << 20
MAX_JSON = 512 << 20
# torch starts every entry on this boundary, so that a weight can be mapped into memory.
_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<4s22xHH")

_EXPORT = "export the model with torch.export.export and save it with torch.export.save"
_RESAVE = "load it with the torch that wrote it, and export it again with torch 2.9 or later"
#: The first pattern that some entry's name matches tells what the archive is.
_FOREIGN = (
    (r"[^/]*/data/aotinductor/.*", "a compiled AOTInductor package; use the program that it was made from"),
    (r"[^/]*/data/weights/[^/]*\.pt", f"a program from before torch 2.9, with pickled weights; {_RESAVE}"),
    (r"[^/]*/models/[^/]*\.json", None),
    (r"serialized_exported_program\.json", f"a program from torch 2.7 or earlier; {_RESAVE}"),
    (r"[^/]*/(constants\.pkl|code/.*)", f"a TorchScript file; {_EXPORT}"),
    (r"[^/]*/data\.pkl", f"a PyTorch checkpoint, which holds weights but no graph; {_EXPORT}"),
    (r"model\.weights\.h5", "a Keras model; export it to ONNX first"),
    (r".*\.npy", "a numpy archive; to use it as the model's inputs, pass it to --inputs"),
    (r".*", "a zip archive with no exported program at its top; unpack it first"),
)
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OSError, ValueError)


@dataclass(frozen=True, slots=True)
class Entry:
    data: FileRange
    #: 0 where torch was told not to compute it.
    checksum: int


Content = bytes | Entry | Tensor


@dataclass(frozen=True, slots=True)
class Archive:
    source: Source
    folder: str
    #: By their names below the top folder.
    entries: dict[str, Entry]

    def read(self, name: str) -> bytes:
        if name not in self.entries:
            raise ModelError(f"it lacks the entry {name!r}")
        entry = self.entries[name]
        if entry.data.length > MAX_JSON:
            raise ModelError(f"its entry {name!r} is larger than the limit of {MAX_JSON >> 20} MiB")
        data = b"".join(entry.data.chunks())
        _check(name, entry, zlib.crc32(data))
        return data

    def json(self, name: str) -> Any:
        try:
            return json.loads(self.read(name))
        except RecursionError:
            raise ModelError(f"its entry {name!r} is nested too deeply") from None
        except ValueError as error:
            raise ModelError(f"its entry {name!r} is not valid JSON: {error}") from None


def open_archive(source: Source) -> Archive:
    try:
        with source.path.open("rb") as file, zipfile.ZipFile(file) as zipped:
            members = [member for member in zipped.infolist() if not member.filename.endswith("/")]
            folder = _top_folder([member.filename for member in members])
            if sum(m.file_size for m in members) > MAX_EXPANSION * source.size + EXPANSION_ALLOWANCE:
                raise ModelError(f"it expands to more than the limit of {MAX_EXPANSION} times its size")
            entries: dict[str, Entry] = {}
            inflated, whole = _Inflated(), FileRange(source.path, 0, source.size, source.owner)
            for member in members:
                top, _, name = member.filename.partition("/")
                if top != folder:  # such as the __MACOSX folder of an archive that was zipped again
                    continue
                if name in entries:
                    raise ModelError(f"it has two entries named {name!r}")
                if member.flag_bits & 0x41:
                    raise ModelError("it is encrypted")
                stored = member.compress_type == zipfile.ZIP_STORED
                data = locate(file, member, whole) if stored else inflated.add(zipped, member)
                entries[name] = Entry(data, member.CRC)
    except _BAD_ZIP as error:
        raise ModelError(f"it is a truncated or damaged zip archive ({error}); download it again") from None
    archive = Archive(source, folder, entries)
    if archive.read("archive_format") != b"pt2":
        raise ModelError("it is not in the pt2 archive format")
    if (version := archive.read("archive_version")) != b"0":
        raise ModelError(
            f"its archive version is {version[:8]!r}, newer than graphopt knows; upgrade graphopt"
        )
    if "byteorder" in entries and archive.read("byteorder") != b"little":
        raise ModelError("its weights are big-endian; save it on a little-endian machine")
    return archive


def _top_folder(names: list[str]) -> str:
    for pattern, what in _FOREIGN:
        if found := next(filter(re.compile(pattern, re.DOTALL).fullmatch, names), None):
            if what:
                raise ModelError(f"it is {what}")
            return found.partition("/")[0]
    raise ModelError("it is an empty zip archive")


def locate(file: IO[bytes], member: zipfile.ZipInfo, whole: FileRange) -> FileRange:
    """Where an uncompressed member lies. `file` holds the zip, and `whole` says where that lies."""
    if not 0 <= member.header_offset < whole.length:
        raise zipfile.BadZipFile(f"{member.filename!r} lies outside the file")
    file.seek(member.header_offset)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = member.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if magic != b"PK\x03\x04" or start + member.file_size > whole.length:
        raise zipfile.BadZipFile(f"{member.filename!r} is not where the index says")
    return FileRange(whole.path, whole.offset + start, member.file_size, whole.owner)


class _Inflated:
    """One temporary file for the compressed entries. torch compresses none, but a zip tool may have."""

    folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, zipped: zipfile.ZipFile, member: zipfile.ZipInfo) -> FileRange:
        if member.compress_type != zipfile.ZIP_DEFLATED:
            raise ModelError("it is compressed by a method that torch cannot read; zip it with deflate")
        self.folder = self.folder or tempfile.TemporaryDirectory(prefix="graphopt-")
        path = Path(self.folder.name, "inflated")
        with path.open("ab") as file, zipped.open(member) as packed:
            start = file.tell()
            shutil.copyfileobj(packed, file, 1 << 20)  # zipfile stops at the declared size
            return FileRange(path, start, file.tell() - start, self.folder)


def _check(name: str, entry: Entry, checksum: int) -> None:
    if entry.checksum not in (0, checksum):
        raise ModelError(f"the archive's entry {name!r} is damaged: its checksum is wrong; download it again")


def write_archive(path: Path, folder: str, entries: Iterable[tuple[str, Content]]) -> None:
    """Stream entries to an uncompressed zip. Equal entries give equal bytes."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as zipped:
        for name, content in entries:
            data = content.data if isinstance(content, Entry) else content
            large = _size(data) >= 1 << 30
            member = zipfile.ZipInfo(f"{folder}/{name}")
            member.create_system = 0
            member.extra = _padding(file.tell() + len(member.filename.encode()) + 20 * large)
            with zipped.open(member, "w", force_zip64=large) as stream:
                stream.writelines([data] if isinstance(data, bytes) else data.chunks())
            member.extra = b""  # the index needs no padding
            if isinstance(content, Entry):
                _check(name, content, member.CRC)


def _size(data: bytes | FileRange | Tensor) -> int:
    if isinstance(data, bytes):
        return len(data)
    return data.nbytes if isinstance(data, Tensor) else data.length


def _padding(position: int) -> bytes:
    length = -(position + _LOCAL_HEADER.size + 4) % _ALIGNMENT
    return b"FB" + struct.pack("<H", length) + b"Z" * length
