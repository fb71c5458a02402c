"""Write counterexamples into a folder, where no file that is there already is touched."""

import os
import re
import tempfile
from itertools import count
from pathlib import Path

from graphopt.errors import UsageError
from graphopt.options import PathLike
from graphopt.parity.inputs.given import save_feed
from graphopt.proofs.counterexample import Counterexample

_SUFFIXES = {"left": ".left.onnx", "right": ".right.onnx", "inputs": ".npz"}
# A file's name has at most 255 bytes, and a character takes up to four.
_MAX_STEM = 56
# On Windows these name devices, whatever follows the dot.
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def prepare_folder(folder: PathLike) -> None:
    """Fail before the work is done, and not after."""
    if os.fspath(folder) in ("", "-") or (os.path.exists(folder) and not os.path.isdir(folder)):
        raise UsageError(f"--save-counterexamples takes a folder, and {os.fspath(folder)!r} is not one")
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}") from None


def save_counterexample(name: str, found: Counterexample, folder: PathLike) -> dict[str, str]:
    """Returns the three paths. Where other files have the rule's name, it gets a number."""
    contents = {"left": found.left, "right": found.right, "inputs": _archive(found)}
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name)[:_MAX_STEM]
    stem = f"_{stem}" if _DEVICE.match(stem) else stem
    stems = (f"{stem}-{k}" if k > 1 else stem for k in count(1))
    choices = ({part: Path(folder, s + suffix) for part, suffix in _SUFFIXES.items()} for s in stems)
    try:
        paths = next(c for c in choices if all(_is_usable(c[part], contents[part]) for part in c))
        for part, path in paths.items():
            if not path.exists():
                with path.open("xb") as file:
                    file.write(contents[part])
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    return {part: str(path) for part, path in paths.items()}


def _archive(found: Counterexample) -> bytes:
    with tempfile.TemporaryDirectory(prefix="graphopt-") as scratch:
        save_feed(found.feed, path := Path(scratch, "inputs.npz"))
        return path.read_bytes()


def _is_usable(path: Path, content: bytes) -> bool:
    """Whether nothing is there, or the same bytes from an earlier run."""
    if not os.path.lexists(path):
        return True
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
