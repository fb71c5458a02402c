"""Load an ONNX file, binary or text."""

import os
import re
import warnings
from collections.abc import Sequence

from google.protobuf.message import DecodeError

from graphopt.errors import ModelError
from graphopt.formats.files import Source, open_source
from graphopt.formats.onnx import wire
from graphopt.formats.onnx.messages import pb
from graphopt.formats.onnx.read import from_proto
from graphopt.formats.onnx.weights import WeightReader
from graphopt.formats.sniff import text_form
from graphopt.graph.ir import Model

#: onnx's parser for its own text form recurses without a limit of its own.
MAX_TEXT_NESTING = 100


def load(location: Source | str | os.PathLike[str], outputs: Sequence[str] = ()) -> Model:
    """Read a model's structure. Its large tensors are read from the file when they are needed.

    `outputs` are the values that the caller will cut the model to. Faults in the rest are then no error.
    """
    source = location if isinstance(location, Source) else open_source(location)
    try:
        return from_proto(_parse(source), WeightReader(source.path, source.folders, source.owner), outputs)
    except wire.TruncatedError as error:
        cause = (
            "it is truncated" if source.head.startswith(b"\x08") else "it is no ONNX model, or is truncated"
        )
        raise ModelError(f"cannot read {source.name}: {cause}: {error}") from None
    except ModelError as error:
        raise ModelError(f"cannot read {source.name}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or source.name}: {error.strerror}") from None


def _parse(source: Source) -> pb.ModelProto:
    if form := text_form(source.head):
        return _parse_text(source.path.read_text("utf-8-sig", "replace"), form)
    try:
        with source.path.open("rb") as file:
            return pb.ModelProto.FromString(wire.strip(file, source.size))
    except wire.TruncatedError:
        raise
    except (DecodeError, ModelError) as error:
        if "MaxDepth" in str(error) or "nested" in str(error):
            raise ModelError("its graphs are nested more than 30 deep") from None
        raise ModelError(f"it is no ONNX model, or is damaged ({error})") from None


def _parse_text(text: str, form: str) -> pb.ModelProto:
    import onnx

    depth = 0
    for bracket in re.findall(r"[({})]", text) if form == "onnxtxt" else ():
        depth += 1 if bracket in "({" else -1
        if depth > MAX_TEXT_NESTING:
            raise ModelError(f"its text is nested more than {MAX_TEXT_NESTING} deep")
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its text form experimental
            return onnx.load_model_from_string(text, form)
    except Exception as error:  # each of the three parsers has errors of its own
        reason = " ".join(str(error).split())[:200]
        raise ModelError(f"it looks like ONNX's {form} form, but is no valid model: {reason}") from None
