"""A model in the form in which its user hands it to a runtime."""

from dataclasses import dataclass
from pathlib import Path

from graphopt.formats.files import Source
from graphopt.graph.ir import Model


@dataclass(frozen=True, slots=True)
class Stored:
    #: A file, or the bytes of one.
    model: Path | bytes
    #: Where its weight files are.
    folder: Path = Path()
    #: Whether only a part of it is compared, so that it may need other inputs than the check has.
    is_cut: bool = False

    @staticmethod
    def of(source: Source, model: Model) -> "Stored":
        """`model` is what was read from `source`. Runtimes do not read ONNX's text forms."""
        if source.is_text:
            return Stored(model.source.SerializeToString(), source.folders[0])
        return Stored(source.path if source.owner else Path(source.name).absolute(), source.folders[0])
