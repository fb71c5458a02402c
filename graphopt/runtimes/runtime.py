"""The parent's side of the worker process, which holds one model at a time."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from graphopt.graph.ir import Model
from graphopt.graph.tensor import FileRange, Tensor
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.session import Program, RunError
from graphopt.runtimes.settings import Feed, RunSettings
from graphopt.runtimes.worker import Worker, read_messages

# multiprocessing would import the caller's main module again. Ctrl-C is the parent's to handle.
_START = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:] = json.loads(sys.argv[1]); from graphopt.runtimes.worker import serve; serve()"
)
_P = ParamSpec("_P")
_R = TypeVar("_R")


class CrashError(RunError):
    """The worker died or hung, and the values that it held are gone."""


class HangError(CrashError):
    """The worker passed the time limit."""


class Runtime:
    """A context manager. The worker starts on entry, without blocking, and again after a crash."""

    def __init__(self, settings: RunSettings | None = None) -> None:
        self.settings = settings or RunSettings()
        #: What runs in the worker, for messages.
        self.engine = "onnxruntime"
        #: How many runs of whole models were started.
        self.runs = 0
        #: Seconds that the next requests may take.
        self.time_limit = self.settings.time_limit
        self._optimizes = False
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: Program | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._spilled: dict[Tensor, FileRange] = {}

    def __enter__(self) -> Runtime:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        if self._scratch:
            self._scratch.cleanup()
        self._scratch, self._spilled = None, {}

    def compile(self, model: Model, observe: Iterable[str] = (), *, rounded: bool = True) -> Program:
        return compile_model(model, observe, seed=self.settings.seed, rounded=rounded, spill=self._spill)

    def run_model(
        self, model: Model, feeds: Iterable[Feed], observe: Iterable[str] = ()
    ) -> list[dict[str, Any]]:
        """The outputs and the observed values by name, for each feed. Raises `RunError`.

        Half-precision nodes round truly, random ones are seeded, and types that numpy lacks come as float32.
        """
        program = self.compile(model, observe)
        try:
            return [self.run(program, feed) for feed in feeds]
        finally:
            self.unload()

    def run(self, program: Program, feed: Feed, names: list[str] | None = None) -> dict[str, Any]:
        self.load(program)
        self.runs += 1
        return self.call(Worker.run, dict(feed), names)

    def load(self, program: Program) -> None:
        if self._loaded is not program:
            self._loaded = None
            self.call(Worker.load, program, self.settings.provider, self.settings.custom_ops, self._optimizes)
            self._loaded = program

    @contextlib.contextmanager
    def impatient(self) -> Iterator[None]:
        """For runs on unusual inputs, which a model need not take and may never finish."""
        self.time_limit = self.settings.time_limit / 10
        try:
            yield
        finally:
            self.time_limit = self.settings.time_limit

    @contextlib.contextmanager
    def optimizing(self) -> Iterator[None]:
        """Load models with onnxruntime's own optimizations, which make integer kernels of quantized nodes."""
        self._optimizes, self._loaded = True, None
        try:
            yield
        finally:
            self._optimizes = False
            self.unload()

    def loads(self, model: Model) -> bool:
        try:
            self.load(self.compile(model))
        except RunError:
            return False
        return True

    def unload(self) -> None:
        """Let go of the model's memory and files. Its random nodes start afresh at the next run."""
        if self._loaded is not None:
            self._loaded = None
            self.call(Worker.unload)

    def call(self, function: Callable[Concatenate[Worker, _P], _R], *args: _P.args, **_: _P.kwargs) -> _R:
        """Call a module-level function in the worker, with positional arguments."""
        process = self._process or self._start()
        assert process.stdin is not None
        try:
            with contextlib.suppress(OSError):  # the worker is dead, which the reader reports
                pickle.dump((function, args), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            reply = self._replies.get(timeout=self.time_limit)
        except queue.Empty:
            self._stop()
            raise HangError(f"{self.engine} hung: no result in {self.time_limit:g} s") from None
        except BaseException:
            self._stop()  # a late reply would answer the wrong request
            raise
        if reply is None:
            cause = self._cause_of_death(process)
            self._stop()
            raise CrashError(f"{self.engine} crashed ({cause})")
        result: _R = reply[0]
        if reply[1] is not None:
            raise reply[1]
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `_stop`
        process = self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, json.dumps([*map(os.path.abspath, sys.path)])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        )
        replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def listen() -> None:
            assert process.stdout is not None
            try:
                with process.stdout:
                    read_messages(process.stdout, replies)
            finally:
                replies.put(None)

        self._replies = replies
        threading.Thread(target=listen, daemon=True).start()
        return process

    def _stop(self) -> None:
        process, self._process, self._loaded = self._process, None, None
        if process is not None and process.stdin is not None:
            process.kill()
            with contextlib.suppress(OSError):
                process.stdin.close()
            process.wait()
            self._log.close()

    def _cause_of_death(self, process: subprocess.Popen[bytes]) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        code = process.returncode or 0
        if code < 0:
            return (signal.strsignal(-code) or f"signal {-code}") + ", probably for lack of memory" * (
                code == -9
            )
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:200]
        return f"exit status {code}" + (f": {last}" if last else "")

    def _spill(self, tensor: Tensor) -> FileRange:
        if tensor not in self._spilled:
            # Windows deletes no file that a dying worker still maps.
            self._scratch = self._scratch or tempfile.TemporaryDirectory(
                prefix="graphopt-", ignore_cleanup_errors=True
            )
            path = Path(self._scratch.name, str(len(self._spilled)))
            with path.open("wb") as file:
                file.writelines(tensor.chunks())
            self._spilled[tensor] = FileRange(path, 0, tensor.nbytes)
        return self._spilled[tensor]
