"""Open and run a file as its user will: by its path, in an onnxruntime session with the default options.

The rest of the check hands onnxruntime a model that it has prepared, with the optimizations off. A default
session also reads weight files itself, believes declared shapes, and fuses nodes.
"""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from graphopt.formats.files import Source
from graphopt.formats.format import Stored
from graphopt.graph.dtypes import NATIVE, DType
from graphopt.graph.ir import Model
from graphopt.parity.difference import Tolerance, difference
from graphopt.parity.inputs import Trial
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.onnx.validity import Complaint, structure_fault
from graphopt.parity.verdict import Feed, Settings, Verdict
from graphopt.runtimes.instrument import types_named
from graphopt.runtimes.ort_executor import is_huge
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import LoadError, RunError, default_session, run_session
from graphopt.runtimes.settings import RunSettings
from graphopt.runtimes.worker import Worker, thread_count

# What onnxruntime says when the trouble is its own: a kernel, version or feature that it lacks, a node that
# it inserted itself, a weight file behind a link, or memory.
_LIMITATION = re.compile(
    r"(?i)implement|support|not a registered|No Op registered|under development|"
    r"InsertedPrecisionFreeCast|external data path|alloc|memory|"
    r"tensor\(bfloat16\) and tensor\(float\) in node \(\)"  # before 1.32, in its own expansion of Attention
)
_FAULT = re.compile(r"(?i)invalid|type error|InferenceError|mismatch|must|incompatible")
# These errors are about graphopt's inputs, not the model: graphopt reads a declared size of 0 as "any".
_FEED = re.compile(r"Got invalid dimensions for input|Invalid rank for input|Unexpected input data type")
#: A single model is judged by its content, whatever its file is called.
_ANY_SUFFIX = {"session.load_model_format": "ONNX", "session.intra_op.allow_spinning": "0"}
#: onnxruntime's fusions round in their own way, so only an error this large counts, as a share of the norm.
_GROSS = Tolerance(0.1, whole=True)
_SLIGHT = Tolerance(1e-3, whole=True)
#: The weights then stay mapped from their file, and are not read.
_UNPACKED = {"session.disable_prepacking": "1"}
_QUICK_TO_OPEN, _QUICK_NODES = 16 << 20, 1500


@dataclass(frozen=True, slots=True)
class _Outcome:
    #: One for each feed before the error.
    results: Sequence[Feed] = ()
    error: RunError | None = None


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
    stored, errors = _stored(model, source), []
    for optimize in (True, False):
        if (error := _try(stored, feeds, runtime, optimize, alone=True).error) is None:
            break
        errors.append(error)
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
        return Complaint("unsupported", phrase, None)
    return Complaint("fault" if _FAULT.search(text) else "doubt", phrase, None)


def _stored(model: Model, source: Source | None) -> Stored:
    if source is None:
        return Stored(model.source.SerializeToString())
    # A link to a model may have the weights beside it, or leave them beside the real file.
    entries = (entry for tensor in model.source.graph.initializer for entry in tensor.external_data)
    location = next((entry.value for entry in entries if entry.key == "location"), "")
    if source.is_text or source.owner or os.path.exists(source.folders[0] / str(location)):
        return Stored.of(source, model)
    return Stored(source.path, source.path.parent)


def compare_files(
    verdict: Verdict,
    models: tuple[Model, Model],
    stored: tuple[Stored, Stored],
    trials: Sequence[Trial],
    settings: Settings,
    runtime: Runtime,
    first_ran: bool,
) -> tuple[Verdict, Feed | None]:
    """The second file must do as well as the first, or simply work if the first is in another format.

    Outputs are compared with the results in `trials`, where there are any.
    """
    a, b = models
    trials = [trial for trial in trials if trial.kind in (Kind.ORDINARY, Kind.UNUSUAL)]
    if any(port.dtype and port.dtype not in NATIVE for port in (*b.graph.input_ports, *b.graph.output_ports)):
        trials = []  # numpy cannot carry these, so the file is only opened
    feeds, alike = [trial.feed for trial in trials], a.format == b.format
    settings.progress(f"Running the {settings.second} in a default session")
    if is_huge(b):
        note = f"The {settings.second} opens in onnxruntime. To spare memory it ran only in pieces."
        if not _try(stored[1], (), runtime, optimize=False, config=_UNPACKED).error:
            return replace(verdict, notes=(*verdict.notes, note)), None
    outcome = _try(stored[1], feeds, runtime)
    error, wrong, note = outcome.error, _wrong_output(outcome, trials, _GROSS), ""
    if isinstance(error, LoadError) and (error.too_new or DType.BFLOAT16 in types_named(b)):
        note = f"As it is, the {settings.second} does not load in this onnxruntime: {error}."
    elif error or wrong:
        original = stored[0]
        if original.is_cut and trials:
            part = runtime.compile(a, rounded=False)
            original = Stored(part.message, Path(part.folder))
        first = _try(original, feeds, runtime) if alike else _Outcome()
        if first.error and isinstance(error, LoadError) and not error.lacks_kernel:
            note = f"Neither model runs in a default onnxruntime session: {error}."
        elif error and (not first.error or len(first.results) > len(outcome.results)):
            how = "does not load" if isinstance(error, LoadError) else "fails"
            reason = f"The {settings.first} runs, but in a default onnxruntime session"
            reason += f" the {settings.second} {how}: {error}."
            return Verdict("mismatch", reason, error=str(error)), feeds[
                len(outcome.results)
            ] if feeds else None
        elif wrong and not first.error and not _wrong_output(first, trials, _SLIGHT):
            return Verdict("mismatch", f"In a default onnxruntime session {wrong[0]}."), wrong[1]
    # Any other verdict has a reason that says as much as the note.
    notes = [note] if note and verdict.status == "verified" else []
    if (
        alike
        and not isinstance(error, LoadError)
        and (refusal := _load_error(a, stored[0], runtime, first_ran))
    ):
        notes.append(
            f"The {settings.second} loads in onnxruntime, and the {settings.first} does not: {refusal}."
        )
    return replace(verdict, notes=(*verdict.notes, *notes)), None


def _load_error(model: Model, stored: Stored, runtime: Runtime, has_run: bool) -> RunError | None:
    """Return why a default session does not load a file. A large one is tried only on suspicion."""
    small = sum(value.const.nbytes for value in model.constants() if value.const) < _QUICK_TO_OPEN
    # onnxruntime's optimizer takes time in the square of the nodes.
    small &= len(model.graph.nodes) <= _QUICK_NODES
    if small or structure_fault(model.source) or not (has_run or runtime.loads(model)):
        return _try(stored, (), runtime).error
    return None


def _wrong_output(outcome: _Outcome, trials: Sequence[Trial], limit: Tolerance) -> tuple[str, Feed] | None:
    """Return a phrase on the first output that is not what it should be, and the inputs that show it."""
    for trial, results in zip(trials, outcome.results, strict=False):
        for name in (name for name in trial.results if name in results):
            if fault := difference(trial.results[name], results[name], limit).fault:
                return f"the output {name!r} differs: {fault}", trial.feed
    return None


def _try(
    stored: Stored,
    feeds: Sequence[Feed],
    runtime: Runtime,
    optimize: bool = True,
    alone: bool = False,
    config: Mapping[str, str] = {},
) -> _Outcome:
    """With `alone` the file's validity is in question, which the CPU provider decides."""
    runtime.unload()
    libraries = tuple(library.resolve() for library in runtime.settings.custom_ops)
    settings = RunSettings(provider=None if alone else runtime.settings.provider, custom_ops=libraries)
    try:
        return runtime.call(
            _open_and_run, stored, [*map(dict, feeds)], settings, optimize, _ANY_SUFFIX if alone else config
        )
    except RunError as crash:
        return _Outcome(error=crash)


def _open_and_run(
    worker: Worker,
    stored: Stored,
    feeds: Sequence[Feed],
    settings: RunSettings,
    optimize: bool,
    config: Mapping[str, str],
) -> _Outcome:
    results: list[Feed] = []
    model, folder = stored.model, stored.folder.resolve()
    # onnxruntime takes only a path that is text, and looks for the weights of bytes in the current folder.
    with contextlib.chdir(folder):
        if isinstance(model, Path) and not (str(model).isprintable() and model.parent.samefile(folder)):
            model = model.read_bytes()
        try:
            source = model if isinstance(model, bytes) else os.fspath(model)
            session = default_session(source, settings, thread_count(), optimize, config)
            taken = {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}
            names = [value.name for value in session.get_outputs()]
            for feed in feeds:
                given = {name: value for name, value in feed.items() if name in taken}
                results.append(dict(zip(names, run_session(session, names, given), strict=True)))
        except RunError as error:
            # A traceback would keep the session, and Windows renames no file that a session maps.
            return _Outcome(results, type(error)(*error.args))
    return _Outcome(results)
