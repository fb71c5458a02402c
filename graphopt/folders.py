"""Rewrite every model of an exported folder into a new one, which appears whole or not at all."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from graphopt.errors import GraphoptError, ModelError, UsageError
from graphopt.formats.files import STANDARD_STREAM, free_weights_name, open_source
from graphopt.formats.format import SIGNATURES, load
from graphopt.job import Progress
from graphopt.options import Options, PathLike
from graphopt.overwriting import refuse_overwriting
from graphopt.pipeline import is_accepted, rewrite_source
from graphopt.report import RewriteReport

_MODEL_SUFFIXES = tuple(f".{name}" for name in SIGNATURES)
#: These folders describe the original files, and would be wrong about the new ones.
_LEFT_OUT = (".git", ".cache")


def rewrite_models_in(
    folder: PathLike, output: PathLike | None, options: Options, progress: Progress
) -> list[RewriteReport]:
    """The reports end with the first model that is not accepted, and then nothing is written."""
    source = Path(folder)
    if not source.is_dir():
        raise ModelError(f"cannot read {source}: it is no folder")
    destination = _destination(source, output, options)
    real_destination = destination.resolve()
    entries = {path: real for path in _entries(source) if (real := path.resolve()) != real_destination}
    models = [*filter(_is_model, entries)]
    if not models:
        raise ModelError(f"cannot read {source}: it is a folder without an .onnx or .pt2 file")
    if len(models) > 1 and (options.html or options.save_inputs):
        raise UsageError(f"--html and --save-inputs take one model, and {source} holds {len(models)}")
    refuse_overwriting(options, folder_files=entries)
    weights = {model: load(open_source(model)).weight_files for model in models}
    weight_files = frozenset[Path]().union(*weights.values())
    others = {
        path: real for path, real in entries.items() if path not in weights and real not in weight_files
    }
    _refuse_strays(source, others, models)
    names, reports = _weights_names(weights, entries), list[RewriteReport]()
    with _staging(destination, options.dry_run) as staged:
        _copy_access(destination if destination.is_dir() else source, staged)
        for path in () if options.dry_run else others:
            _copy(path, source, staged)
        for model in models:
            report = _rewrite(model, staged / model.relative_to(source), names[model], options, progress)
            reports.append(report)
            if not is_accepted(report, options):
                break
        if options.dry_run or not is_accepted(reports[-1], options):
            return [replace(report, output=None) for report in reports]
        if destination.exists():
            destination.rmdir()
        staged.rename(destination)
    outputs = (str(destination / model.relative_to(source)) for model in models)
    return [replace(report, output=path) for report, path in zip(reports, outputs, strict=True)]


def _destination(source: Path, output: PathLike | None, options: Options) -> Path:
    if output is None:
        named = source if source.name not in ("", "..") else source.resolve()
        output = named.parent / f"{named.name}.opt"
    path = Path(output)
    if os.fspath(output) == STANDARD_STREAM or path.suffix.lower() in _MODEL_SUFFIXES:
        raise UsageError(f"{source} is a folder, so -o names a folder too; or name the model file in it")
    if options.dry_run:
        return path
    if os.path.lexists(path) and (not path.is_dir() or any(path.iterdir())):
        raise UsageError(f"{path} is there already; remove it, or choose a new or empty folder with -o")
    if path.resolve() == Path.cwd():
        raise UsageError("the current folder cannot be replaced; choose a new folder with -o")
    return path.resolve() if path.is_symlink() else path


def _entries(folder: Path) -> Iterator[Path]:
    """Each folder comes before what it holds. Links to folders are not followed."""
    for path in sorted(folder.iterdir()):
        if path.name not in _LEFT_OUT:
            if not (path.is_file() or path.is_dir()):
                raise ModelError(f"cannot read {path}: it is a broken link, a pipe or a device")
            yield path
            if path.is_dir() and not path.is_symlink():
                yield from _entries(path)


def _is_model(path: Path) -> bool:
    """macOS keeps a file's attributes in `._NAME` on other systems' disks."""
    return path.suffix.lower() in _MODEL_SUFFIXES and path.is_file() and not path.name.startswith("._")


def _refuse_strays(source: Path, entries: dict[Path, Path], models: list[Path]) -> None:
    """A link must not bring a file of the user's into a folder that may be published.

    It may lead out only to the `blobs` of the Hugging Face cache that holds the models.
    """
    root, stores = source.resolve(), {model.resolve().parent for model in models}
    for path, real in entries.items():
        is_inside = real.is_relative_to(root) and {*real.relative_to(root).parts}.isdisjoint(_LEFT_OUT)
        is_blob = path.is_file() and real.parent in stores and real.parent.name == "blobs"
        if not (is_inside or is_blob):
            raise ModelError(f"cannot copy {path}: it is a link that leads out of {source}")


def _weights_names(weights: dict[Path, frozenset[Path]], entries: dict[Path, Path]) -> dict[Path, str]:
    """A model's one weight file keeps its name, since loaders download it by that name.

    `entries` has each path of the folder, with its links resolved.
    """
    taken, found = set[Path](), dict[Path, str]()
    for model, own in sorted(weights.items(), key=lambda item: item[0].is_symlink()):
        beside = [p for p in entries if p.parent == model.parent and p not in taken and {entries[p]} == own]
        in_use = frozenset((*entries.values(), *map(Path.resolve, taken)))
        beside.sort(key=lambda path: not path.name.startswith(model.name))
        found[model] = beside[0].name if beside else free_weights_name(model, in_use)
        taken.add(model.with_name(found[model]))
    return found


@contextmanager
def _staging(destination: Path, is_dry: bool) -> Iterator[Path]:
    """A hidden folder on the destination's file system."""
    try:
        if not is_dry:
            destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".graphopt-", dir=None if is_dry else destination.parent
        ) as folder:
            (staged := Path(folder, "folder")).mkdir()
            yield staged
    except OSError as error:
        raise ModelError(f"cannot write {destination}: {error}") from None


def _copy(path: Path, source: Path, staged: Path) -> None:
    copy = staged / path.relative_to(source)
    if path.is_file():
        shutil.copy(path, copy)
    elif path.is_symlink():
        inside = staged / path.resolve().relative_to(source.resolve())
        copy.symlink_to(os.path.relpath(inside, copy.parent), target_is_directory=True)
    else:
        copy.mkdir()
        _copy_access(path, copy)


def _copy_access(folder: Path, copy: Path) -> None:
    """What was private stays so. The owner must be able to fill the copy."""
    copy.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IRWXU)


def _rewrite(
    model: Path, path: Path, weights_name: str, options: Options, progress: Progress
) -> RewriteReport:
    def named(step: str) -> None:
        progress(f"{model.name}: {step}")

    try:
        return rewrite_source(open_source(model), str(path), options, named, weights_name=weights_name)
    except GraphoptError as error:
        if str(model) not in str(error):
            error.args = (f"{model}: {error}",)
        raise
