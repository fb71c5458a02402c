"""Open and run a file as its user will: by its path, in an onnxruntime session with the default options.

The rest of the check hands onnxruntime a model that it has prepared, with the optimizations off. A default
session also reads weight files itself, believes declared shapes, and fuses nodes.
"""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphopt.formats.format import Stored
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model
from graphopt.parity.difference import Tolerance, difference
from graphopt.parity.inputs import Trial
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.verdict import Feed, Verdict
from graphopt.runtimes import instrument
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import LoadError, RunError, default_session, run_session
from graphopt.runtimes.worker import Worker, thread_count

#: onnxruntime's fusions round in their own way, so only an error this large counts, as a share of the norm.
_GROSS = Tolerance(0.1, whole=True)
_SLIGHT = Tolerance(1e-3, whole=True)


@dataclass(frozen=True, slots=True)
class _Outcome:
    results: Sequence[Feed] = ()
    error: RunError | None = None


def judge_default_session(
    verdict: Verdict,
    stored: tuple[Stored | None, Stored],
    second: Model,
    trials: Sequence[Trial],
    runtime: Runtime,
) -> tuple[Verdict, Feed | None]:
    """The verdict once the files have been tried, and the inputs that show a mismatch.

    Outputs are compared with the results in `trials`, where there are any. Without a first file, the second
    must simply work.
    """
    trials = [trial for trial in trials if trial.kind in (Kind.ORDINARY, Kind.UNUSUAL)]
    settings = runtime.settings
    settings.progress(f"Running the {settings.second} in a default session")
    outcome = _try(stored[1], trials, runtime)
    error, stray = outcome.error, _stray(outcome, trials, _GROSS)
    if isinstance(error, LoadError) and (error.too_new or DType.BFLOAT16 in instrument.types_named(second)):
        note = f"As it is, the {settings.second} does not load in this onnxruntime: {error}."
        return _noted(verdict, note), None
    if not (error or stray):
        return verdict, None
    first = _try(stored[0], trials, runtime) if stored[0] else _Outcome()
    if first.error and isinstance(error, LoadError) and not error.lacks_kernel:
        return _noted(verdict, f"Neither model runs in a default onnxruntime session: {error}."), None
    if error and (not first.error or len(first.results) > len(outcome.results)):
        how = "does not load" if isinstance(error, LoadError) else "fails"
        reason = f"The {settings.first} runs, but in a default onnxruntime session"
        reason += f" the {settings.second} {how}: {error}."
        feed = trials[len(outcome.results)].feed if trials else None
        return Verdict("mismatch", reason, error=str(error)), feed
    if stray and not first.error and not _stray(first, trials, _SLIGHT):
        return Verdict("mismatch", f"In a default onnxruntime session {stray[0]}."), stray[1]
    return verdict, None


def load_error(stored: Stored, runtime: Runtime) -> RunError | None:
    """Why a default session does not load the file."""
    return _try(stored, (), runtime).error


def _noted(verdict: Verdict, note: str) -> Verdict:
    """Any other verdict has a reason that says as much."""
    return replace(verdict, notes=(*verdict.notes, note)) if verdict.status == "verified" else verdict


def _stray(outcome: _Outcome, trials: Sequence[Trial], tolerance: Tolerance) -> tuple[str, Feed] | None:
    """The first output that is not what it should be, as a phrase, and the inputs that show it."""
    for trial, results in zip(trials, outcome.results, strict=False):
        for name in (name for name in trial.results if name in results):
            if fault := difference(trial.results[name], results[name], tolerance).fault:
                return f"the output {name!r} differs: {fault}", trial.feed
    return None


def _try(stored: Stored, trials: Sequence[Trial], runtime: Runtime) -> _Outcome:
    runtime.unload()
    settings, feeds = runtime.settings, [dict(trial.feed) for trial in trials]
    try:
        return runtime.call(_open_and_run, stored, feeds, settings.provider, settings.custom_ops)
    except RunError as crash:
        return _Outcome(error=crash)


def _open_and_run(
    worker: Worker, stored: Stored, feeds: Sequence[Feed], provider: str | None, custom_ops: tuple[Path, ...]
) -> _Outcome:
    results: list[dict[str, Any]] = []
    libraries = tuple(library.resolve() for library in custom_ops)
    model, folder = stored.model, stored.folder.resolve()
    # onnxruntime takes only a path that is text, and looks for the weights of bytes in the current folder.
    with contextlib.chdir(folder):
        if isinstance(model, Path) and not (str(model).isprintable() and model.parent.samefile(folder)):
            model = model.read_bytes()
        try:
            source = model if isinstance(model, bytes) else os.fspath(model)
            session = default_session(source, provider, libraries, thread_count())
            taken = {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}
            names = [value.name for value in session.get_outputs()]
            for feed in feeds:
                given = {name: value for name, value in feed.items() if name in taken}
                results.append(dict(zip(names, run_session(session, names, given), strict=True)))
        except RunError as error:
            # A traceback would keep the session, and Windows renames no file that a session maps.
            return _Outcome(results, type(error)(*error.args))
    return _Outcome(results)
