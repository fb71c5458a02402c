"""Run a model in a target runtime, in a worker process of its own."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.formats.onnx.save import save
from graphopt.graph.ir import Model
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError, default_session, run_session
from graphopt.runtimes.settings import Feed, RunSettings
from graphopt.runtimes.targets.drivers import DRIVERS, Run
from graphopt.runtimes.targets.table import Target, release_of
from graphopt.runtimes.worker import Worker, thread_count

_MESSAGE_LENGTH = 300


class AbsentError(CannotVerifyError):
    """The target cannot run here. The message is a sentence that says why, and what would help."""


class Running:
    """A target's runtime, which holds one model at a time."""

    def __init__(self, target: Target, runtime: Runtime, folder: Path) -> None:
        self._name, self._runtime, self._folder, self._loads = target.runtime, runtime, folder, 0
        self._settings = RunSettings(
            provider=runtime.settings.provider, custom_ops=runtime.settings.custom_ops
        )
        self.release = runtime.call(_release, self._name)

    def __str__(self) -> str:
        return f"{self._name} {self.release}"

    def load(self, model: Model, external: bool | None = None) -> None:
        """Write the model to a file, as its user would hand it over."""
        for path in self._folder.iterdir():
            path.unlink()
        self._loads += 1
        self._path = str(save(model, self._folder / f"{self._loads}.onnx", external).path)
        self._outputs = tuple(port.name for port in model.graph.output_ports)
        self._inputs = [port.name for port in model.graph.input_ports]

    def run(self, feed: Feed) -> dict[str, Any]:
        """The outputs by name. Raises `RunError`."""
        given = {name: feed[name] for name in self._inputs if name in feed}
        results = self._runtime.call(_run, self._name, self._path, self._outputs, self._settings, given)
        if len(results) != len(self._outputs):
            raise RunError(f"it gives {len(results)} outputs instead of {len(self._outputs)}")
        return dict(zip(self._outputs, results, strict=True))


@contextmanager
def running(target: Target, settings: RunSettings) -> Iterator[Running]:
    """Raises `AbsentError`."""
    name, install = target.runtime, f"pip install 'graphopt[{target.runtime}]'"
    if name not in DRIVERS:
        raise AbsentError(f"The model was not run in {name}, whose table comes from its documentation.")
    if find_spec(DRIVERS[name].module) is None:
        raise AbsentError(
            f"The model was not run in {name}, which is not installed; install it with: {install}"
        )
    # Windows deletes no file that a dying worker still maps.
    with (
        tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True) as folder,
        Runtime(settings) as runtime,
    ):
        runtime.engine = name
        try:
            found = Running(target, runtime, Path(folder))
        except RunError as error:
            raise AbsentError(
                f"The model was not run in {name}, which does not start: {error}. Try: {install}"
            ) from None
        installed, wanted = release_of(found.release), release_of(target.limits.release)
        if ":" in target.name and installed != wanted:
            raise AbsentError(
                f"The model was not run in {target}, since {found} is installed; its table alone was used."
            )
        if name != "onnxruntime" and installed < wanted:
            raise AbsentError(
                f"The model was not run in {found}, which is older than its table; upgrade with: {install}"
            )
        yield found


@contextmanager
def as_run_error() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:  # tract reports a panic as a BaseException
        text = " ".join(str(error).split()).rstrip(". ") or type(error).__name__
        # Each runtime gives the cause last.
        raise RunError(text if len(text) <= _MESSAGE_LENGTH else f"...{text[-_MESSAGE_LENGTH:]}") from None


def _release(worker: Worker, name: str) -> str:
    with as_run_error():
        return DRIVERS[name].release()


def load_in(name: str, path: str, outputs: Sequence[str], settings: RunSettings, threads: int) -> Run:
    """To be called in a worker. With 0 `threads` the runtime chooses."""
    if name == "onnxruntime":  # with the user's provider and custom operators
        return partial(run_session, default_session(path, settings, threads, True, {}), [*outputs])
    if threads:
        DRIVERS[name].set_threads(threads)
    return DRIVERS[name].load(path, outputs)


_loaded = lru_cache(1)(load_in)


def _run(
    worker: Worker, name: str, path: str, outputs: Sequence[str], settings: RunSettings, feed: Feed
) -> list[Any]:
    with as_run_error():
        return _loaded(name, path, outputs, settings, thread_count())(feed)
