"""Where a model comes from and goes to: files, pipes, and the staging that makes a write atomic."""

import os
import re
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import IO

from graphopt.errors import ModelError, UsageError
from graphopt.formats.sniff import describe_foreign, text_form
from graphopt.graph.tensor import FileRange

STANDARD_STREAM = "-"


@dataclass(frozen=True, slots=True)
class Source:
    """A model file that can be read at any offset."""

    #: What to call it in a message.
    name: str
    path: Path
    size: int
    #: The folder that the user named, and the one that really holds the file.
    folders: tuple[Path, ...]
    head: bytes
    #: The temporary copy of a pipe, which lasts as long as this is referred to.
    owner: object = None

    @property
    def is_text(self) -> bool:
        return text_form(self.head) is not None


def open_source(location: str | os.PathLike[str]) -> Source:
    """Check that there is something to read, and that it is no file of another kind."""
    name, owner = os.fspath(location), None
    try:
        if name == STANDARD_STREAM:
            name = "standard input"
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("standard input is a terminal; pipe a model in, or name a file")
            owner, path = _spool(sys.stdin.buffer)
        elif stat.S_ISREG(os.stat(name).st_mode):
            path = Path(name).resolve()
        elif os.path.isdir(name):  # on Windows, opening it would only say that permission is denied
            raise IsADirectoryError
        else:
            with open(name, "rb") as pipe:
                owner, path = _spool(pipe)
        with path.open("rb") as file:
            head = file.read(512)
    except IsADirectoryError:
        raise ModelError(f"cannot read {name}: it is a folder; name the model file in it") from None
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}") from None
    if not head:
        raise ModelError(f"cannot read {name}: it is empty")
    if what := describe_foreign(head):
        raise ModelError(f"cannot read {name}: it is {what}")
    folders = (Path.cwd().resolve(),) if owner else (Path(name).parent.resolve(), path.parent)
    return Source(name, path, path.stat().st_size, folders, head, owner)


class Scratch:
    """A temporary folder that goes when its last reference does, or at exit."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="graphopt-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def append(self, pieces: Iterable[bytes | memoryview], alignment: int) -> FileRange:
        """Add one tensor's bytes to the folder's weight file. The range keeps the folder alive."""
        with (path := self.path / "weights").open("ab") as file:
            file.write(bytes(-file.tell() % alignment))
            start = file.tell()
            file.writelines(pieces)
            return FileRange(path, start, file.tell() - start, self)


def _spool(pipe: IO[bytes]) -> tuple[object, Path]:
    scratch = Scratch()
    with (path := scratch.path / "piped").open("wb") as file:
        shutil.copyfileobj(pipe, file, 1 << 20)
    return scratch, path


def is_stream(destination: str | os.PathLike[str]) -> bool:
    """Whether output must be copied in, not renamed into place: standard output, a pipe or a device."""
    name = os.fspath(destination)
    return name == STANDARD_STREAM or (os.path.exists(name) and not os.path.isfile(name))


def free_weights_name(destination: Path, in_use: frozenset[Path]) -> str:
    """A name for the destination's weight file that overwrites none of `in_use`."""
    # The model holds the name as UTF-8, so a byte that is not valid UTF-8 is percent-encoded.
    stem = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", destination.name)
    names = (f"{stem}{f'.{k}' if k else ''}.data" for k in count())
    return next(name for name in names if destination.with_name(name).resolve() not in in_use)


@contextmanager
def staging(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, with the destination's name, in a temporary folder on the same file system.

    Nothing reaches the destination until `publish`.
    """
    name, streamed = os.fspath(destination), is_stream(destination)
    if os.path.isdir(name):
        raise ModelError(f"cannot write {name}: it is a folder")
    try:
        parent = None if streamed else Path(name).parent
        with tempfile.TemporaryDirectory(prefix=".graphopt-", dir=parent) as folder:
            yield Path(folder, "model" if streamed else Path(name).name)
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.filename and ".graphopt-" not in str(error.filename) and os.fspath(error.filename) != name:
            raise ModelError(f"cannot use {error.filename}: {error.strerror}") from None
        raise ModelError(f"cannot write {name}: {error.strerror or error}") from None


def publish(staged: Path, destination: str | os.PathLike[str]) -> None:
    """Put a finished file in its place, in one step unless the place is a stream."""
    if not is_stream(destination):
        if os.path.exists(destination):
            shutil.copymode(destination, staged)
        os.replace(staged, destination)
        return
    with staged.open("rb") as file:
        if os.fspath(destination) == STANDARD_STREAM:
            shutil.copyfileobj(file, sys.stdout.buffer, 1 << 20)
            sys.stdout.buffer.flush()
        else:
            with open(destination, "wb") as stream:
                shutil.copyfileobj(file, stream, 1 << 20)
