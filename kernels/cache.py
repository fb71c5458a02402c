"""Keeps compiled code in the user's cache folder."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from graphopt.errors import CannotVerifyError

Loaded = TypeVar("Loaded")


def load_compiled(
    key: Sequence[str], suffix: str, build: Callable[[Path], None], load: Callable[[Path], Loaded]
) -> Loaded:
    """Load the file that `build` writes, building it only if the cache has no intact one for `key`.

    If the cache cannot be used, the file is built in a temporary folder.
    """
    stem = _digest("\0".join(key).encode())
    with contextlib.suppress(OSError, RuntimeError):
        folder = _private_folder()
        for path in folder.glob(f"{stem}-*{suffix}"):
            # A loader may crash on a truncated file, so the name carries a checksum.
            if path.name == _file_name(stem, path, suffix):
                return load(path)
            path.unlink()
        return _build_in(folder, stem, suffix, build, load)
    try:
        with tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True) as scratch:
            return _build_in(Path(scratch), stem, suffix, build, load)
    except OSError as error:
        raise CannotVerifyError(f"cannot build and load the native kernels: {error}") from error


def _build_in(
    folder: Path, stem: str, suffix: str, build: Callable[[Path], None], load: Callable[[Path], Loaded]
) -> Loaded:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, f"kernels{suffix}")
        build(built)
        path = built.replace(folder / _file_name(stem, built, suffix))
    return load(path)


def _private_folder() -> Path:
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    folder = (root if root.is_absolute() else Path.home() / ".cache") / "graphopt" / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    # The files in this folder are run as code, so nobody else may write to it.
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"others can write to {folder}")
    return folder


def _file_name(stem: str, content: Path, suffix: str) -> str:
    return f"{stem}-{_digest(content.read_bytes())}{suffix}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
