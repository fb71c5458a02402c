"""Refuse, before the work is done, to write over a file that the same command reads or writes."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from graphopt.errors import GraphoptError, UsageError
from graphopt.formats.files import STANDARD_STREAM, Source, is_stream, open_source
from graphopt.formats.format import load
from graphopt.options import Options, PathLike

#: `verify --html a.onnx b.onnx` is a slip, and would cost the user a model.
_MODEL_SUFFIXES = (".onnx", ".pt2", ".data", ".onnx_data")


def refuse_overwriting(
    options: Options,
    sources: Iterable[Source | None] = (),
    weight_files: Iterable[Path] = (),
    destination: str | None = None,
    folder_files: Iterable[Path] = (),
) -> None:
    """The page and the saved inputs may replace nothing that matters, and a model nothing but itself."""
    side_files = [
        *(
            (path, "holds the check's inputs")
            for path in options.inputs
            if isinstance(path, str | os.PathLike)
        ),
        *((path, "is a rule file") for path in options.rules),
        *((path, "is a library of custom operators") for path in options.custom_ops),
    ]
    if destination is not None and not options.dry_run:
        _refuse("-o", destination, side_files)
    taken: list[tuple[PathLike | int, str]] = [
        *side_files,
        *(
            (0 if source.name == "standard input" else source.name, "is the model")
            for source in sources
            if source
        ),
        *((path, "holds the model's weights") for path in weight_files),
        *((path, "belongs to the folder") for path in folder_files),
    ]
    if destination is not None:
        taken.append((1 if destination == STANDARD_STREAM else destination, "is the output"))
    for flag, path in (("--html", options.html), ("--save-inputs", options.save_inputs)):
        if path is not None:
            _refuse(flag, path, taken)
            if os.fspath(path).lower().endswith(_MODEL_SUFFIXES):
                raise UsageError(f"{flag} takes the file to write, and {path} is named like part of a model")
            taken.append((path, f"is given to {flag} too"))


def refuse_crossed_outputs(models: Sequence[str], outputs: Sequence[str | None]) -> None:
    """With several models, one's result must not replace another before or after that one is read."""
    inputs = {_identity(model): model for model in models}
    for model, output in zip(models, outputs, strict=True):
        stem = re.sub(r"\.\w+$", "", model)
        for path in [output] if output else [f"{stem}.opt.onnx", f"{stem}.opt.pt2"]:
            if (key := _identity(path)) in inputs and key != _identity(model):
                raise UsageError(
                    f"the result for {model} would overwrite {inputs[key]}, which is an input too"
                )


def weight_files_of(model: str) -> frozenset[Path]:
    """Nothing for a model that cannot be read, which is reported when its turn comes, or read only once."""
    with suppress(GraphoptError):
        if os.path.isfile(model):
            return load(open_source(model)).weight_files
    return frozenset()


def _refuse(flag: str, path: PathLike, taken: Iterable[tuple[PathLike | int, str]]) -> None:
    for other, what in () if is_stream(path) else taken:
        if _identity(other) == _identity(path):
            raise UsageError(f"{flag} would overwrite {path}, which {what}; choose another file")


def _identity(file: PathLike | int) -> object:
    """The same for every name of a file, or of one that does not exist yet. A number is an open file."""
    try:
        found = os.stat(file)
    except OSError:
        return file if isinstance(file, int) else os.path.normcase(os.path.realpath(file))
    return found.st_dev, found.st_ino
