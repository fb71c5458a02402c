"""Open and run one model as its user would: the file itself, and not graphopt's tidied copy of it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.formats.files import Source
from graphopt.graph.dtypes import NATIVE
from graphopt.graph.ir import Model
from graphopt.parity.validity import Complaint
from graphopt.parity.verdict import Feed
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import CPU, LoadError, RunError, _phrase
from graphopt.runtimes.worker import Worker

# What onnxruntime says when the trouble is its own: a kernel, version or feature that it lacks, a node that
# it inserted itself, a weight file behind a link, or memory.
_LIMITATION = re.compile(
    r"(?i)implement|support|not a registered|No Op registered|under development|"
    r"InsertedPrecisionFreeCast|external data path|alloc|memory|"
    r"tensor\(bfloat16\) and tensor\(float\) in node \(\)"  # before 1.32, in its own expansion of Attention
)
_FAULT = re.compile(r"(?i)invalid|type error|InferenceError|mismatch|must|incompatible")
# The inputs are the checker's choice, and it reads a declared size of 0 as "any".
_FEED = re.compile(r"Got invalid dimensions for input|Invalid rank for input|Unexpected input data type")
_WEIGHT_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True, slots=True)
class _File:
    #: A path, or the content of a model that onnxruntime cannot open by one.
    model: str | bytes
    #: Where the weights of the latter are.
    folder: str = ""


def is_limitation(message: str) -> bool:
    """Whether an error tells of something that onnxruntime lacks, and so says nothing of the model."""
    # A name in quotes is the model's, and may hold any word.
    return bool(_LIMITATION.search(re.sub(r"Name:'.*?':", "", message)))


def runtime_complaint(
    model: Model, source: Source | None, feeds: Sequence[Feed], runtime: Runtime
) -> Complaint | None:
    """What onnxruntime has against the file, in a default session. With no feeds, it is only opened."""
    ports = (*model.graph.input_ports, *model.graph.output_ports)
    if any(port.dtype and port.dtype not in NATIVE for port in ports):  # numpy cannot carry these
        feeds = ()
    file, errors = _file(model, source), []
    for optimize in (True, False):
        try:
            runtime.call(open_and_run, file, [*map(dict, feeds)], optimize, runtime.settings.custom_ops)
        except RunError as error:
            errors.append(error)
        else:
            break
    if not errors or _FEED.search(text := str(errors[-1])):
        return None
    # Values whose declared sizes have one name share memory, and which ones do depends on the optimizations.
    if "re-use buffer" in text:
        return Complaint(
            "fault", "it gives one name to dimensions that differ, so onnxruntime fails " + text, None
        )
    if len(errors) == 1:
        return Complaint("doubt", f"onnxruntime takes it only with its optimizations off: {text}", None)
    phrase = (
        f"onnxruntime cannot {'open' if isinstance(errors[-1], LoadError) else 'run'} it as it is: {text}"
    )
    if is_limitation(text):
        return Complaint("ignorance", phrase, None)
    return Complaint("fault" if _FAULT.search(text) else "doubt", phrase, None)


def _file(model: Model, source: Source | None) -> _File:
    if source is None:
        return _File(model.source.SerializeToString())
    # A link to a model may have the weights beside it, or leave them beside the real file.
    external = (tensor for tensor in model.source.graph.initializer if tensor.external_data)
    locations = (
        entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"
    )
    beside_link = os.path.exists(source.folders[0] / str(next(locations, "")))
    path = Path(source.name) if beside_link else source.path
    if source.is_text:
        return _File(model.source.SerializeToString(), str(source.folders[0]))
    if source.owner and not model.weight_files:  # the copy of a pipe
        return _File(str(source.path))
    if source.owner or not str(path).isprintable():
        return _File(source.path.read_bytes(), str(source.folders[0]) if model.weight_files else "")
    return _File(str(path.absolute()))


def open_and_run(
    worker: Worker, file: _File, feeds: list[Feed], optimize: bool, custom_ops: tuple[Path, ...]
) -> None:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")  # whatever the file is called
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        if file.folder:
            options.add_session_config_entry(_WEIGHT_FOLDER, file.folder)
        for library in custom_ops:
            options.register_custom_ops_library(str(library.resolve()))
        session = ort.InferenceSession(file.model, options, providers=[CPU], enable_fallback=False)
    except Exception as error:  # onnxruntime's errors share no base class
        path = file.model if isinstance(file.model, str) else ""
        raise LoadError(
            _phrase(Exception(str(error).replace(f"Load model from {path} failed:", "")))
        ) from None
    try:
        for feed in feeds:
            session.run(None, feed)
    except Exception as error:
        raise RunError(_phrase(error)) from None
