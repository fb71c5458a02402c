"""What the pipeline and the check need to know of a file format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from graphopt.formats.files import Source
from graphopt.graph.ir import Model, Port
from graphopt.graph.tensor import Tensor

#: Each format by its folder, with the bytes that its files start with. ONNX has none.
SIGNATURES = {"pt2": b"PK\x03\x04", "onnx": b""}


@dataclass(frozen=True, slots=True)
class Saved:
    """A model that was written, and its weight file if it has one."""

    path: Path
    weights: Path | None = None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self.weights) if path)


@dataclass(frozen=True, slots=True)
class Stored:
    """A model in the form in which its user hands it to a runtime."""

    #: A file, or the bytes of one.
    model: Path | bytes
    #: Where its weight files are.
    folder: Path = Path()
    #: Whether a part of it is compared, or it with casts at its border, so that it may need other inputs than
    #: the check has.
    is_cut: bool = False

    @staticmethod
    def of(source: Source, model: Model) -> "Stored":
        """`model` is what was read from `source`."""
        content = format_named(model.format).content_for_runtime(source, model)
        path = source.path if source.owner else Path(source.name).absolute()
        return Stored(content or path, source.folders[0])


@dataclass(frozen=True, slots=True)
class Contents:
    """What `graphopt inspect` shows of a model, besides its nodes."""

    #: Those that a caller gives.
    inputs: Sequence[Port]
    weights: Sequence[Tensor]
    opsets: Mapping[str, int]
    ir_version: int | None = None


@dataclass(frozen=True, slots=True)
class Format:
    #: The name of its folder, and the suffix of its files.
    name: str
    #: Whose operators its nodes are, "onnx" or "aten". That decides the steps of a rewrite.
    operators: str
    #: The runtime that runs it in the check.
    runtime: str
    #: Also takes the outputs that the model will be cut to. Faults in the rest are then no error.
    load: Callable[[Source, Sequence[str]], Model]
    #: Also takes whether weights go in a file of their own (None: as they came), and that file's name.
    save: Callable[[Model, Path, bool | None, str], Saved]
    #: Moves what was saved to its destination.
    publish: Callable[[Saved, str], None]
    contents: Callable[[Model], Contents]
    #: What its runtime is given in the place of a file that the runtime cannot read itself.
    content_for_runtime: Callable[[Source, Model], bytes | None] = lambda source, model: None
    #: The options that mean nothing to it.
    unfit_options: tuple[str, ...] = ()


def format_named(name: str) -> Format:
    """A format's code is imported when it is first needed, so that the others cost a run no time."""
    found: Format = import_module(f"graphopt.formats.{name}.format").FORMAT
    return found


def format_of(source: Source) -> Format:
    """The format with the longest signature that fits."""
    fitting = [name for name, start in SIGNATURES.items() if source.head.startswith(start)]
    return format_named(max(fitting, key=lambda name: len(SIGNATURES[name])))


def load(source: Source, outputs: Sequence[str] = ()) -> Model:
    return format_of(source).load(source, outputs)
