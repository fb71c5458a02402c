"""Run exported programs in the worker process. torch sees only screened copies of them."""

from __future__ import annotations

import importlib.util
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.formats.meaning import Meaning
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.screen import write_screened
from graphopt.graph.ir import Model
from graphopt.parity.activations import sample
from graphopt.parity.difference import Tolerance, difference
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.summary import Summary, summary_of
from graphopt.parity.verdict import Feed
from graphopt.rewrites.aten.memory import Memory
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.worker import Worker

if TYPE_CHECKING:
    from graphopt.runtimes.torch_session import Session

INSTALL = "pip install 'graphopt[torch]'"
_R = TypeVar("_R")


class NoTorchError(CannotVerifyError):
    """torch is not installed."""


def require_torch(*also: str) -> None:
    for module in ("torch", *also):
        if importlib.util.find_spec(module) is None:
            raise NoTorchError(f"{module} is not installed; install it with {INSTALL}")


def _call(runtime: Runtime, function: Callable[..., _R], *arguments: Any) -> _R:
    engine, runtime.engine = runtime.engine, "torch"  # for the message, if the worker dies
    try:
        return runtime.call(function, *arguments)
    finally:
        runtime.engine = engine


@dataclass(frozen=True, slots=True)
class Runnable:
    """A screened archive, and how to run it."""

    path: Path
    meaning: Meaning
    written: frozenset[str]
    libraries: tuple[Path, ...]
    seed: int


@dataclass(frozen=True, slots=True)
class Forced:
    """A run in which no error was passed on from one named value to the next."""

    results: dict[str, Any]
    #: The values that differ all the same, in order, and how.
    faults: dict[str, str]
    #: The first program's values that hold the largest number of their type.
    saturated: set[str]


@dataclass(frozen=True, slots=True)
class Runner:
    """Each method takes a feed whose values are in the order of the program's inputs."""

    runtime: Runtime
    runnable: Runnable

    def run(self, feed: Feed, observe: Collection[str] = ()) -> tuple[dict[str, Any], dict[str, Any]]:
        """The results, and samples of the values that `observe` names. Raises `RunError`."""
        return _call(self.runtime, _run, self.runnable, [*feed.values()], frozenset(observe))

    def summarize(self, feed: Feed) -> dict[str, Summary]:
        return _call(self.runtime, _summarize, self.runnable, [*feed.values()])

    def run_nudged(self, feed: Feed) -> dict[str, Any]:
        """The results when every float that is computed is off by a step or two."""
        return _call(self.runtime, _run_nudged, self.runnable, [*feed.values()])

    def force(self, other: Runner, feed: Feed, kind: Kind, tolerances: Mapping[str, Tolerance]) -> Forced:
        """Run the other program on this one's value wherever the two have a value of one name."""
        return _call(self.runtime, _force, self.runnable, other.runnable, [*feed.values()], kind, tolerances)


@contextmanager
def runner_for(model: Model, meaning: Meaning, runtime: Runtime, trust: bool) -> Iterator[Runner]:
    """Raises `CannotVerifyError` if torch is missing, or cannot be handed the program."""
    require_torch()
    program, settings = program_of(model), runtime.settings
    memory = Memory(model.graph, program)
    written = frozenset(value.name for value in model.constants() if memory.is_volatile(value))
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        try:
            write_screened(program, path := Path(folder, "screened.pt2"), trust)
        except OSError as error:
            raise CannotVerifyError(f"torch's copy cannot be written to {folder}: {error.strerror}") from None
        yield Runner(runtime, Runnable(path, meaning, written, settings.custom_ops, settings.seed))


def export_to_onnx(model: Model, path: Path, runtime: Runtime, trust: bool) -> None:
    """Convert with torch's exporter, and leave optimizing to graphopt. Raises `CannotVerifyError`."""
    require_torch("onnxscript")
    with runner_for(model, Meaning(), runtime, trust) as runner:
        _call(runtime, _export, runner.runnable, path)


# What follows runs in the worker, which holds one program at a time.

_loaded: dict[Runnable, Session] = {}


def _session(runnable: Runnable) -> Session:
    if runnable not in _loaded:
        _loaded.clear()
        try:
            from graphopt.runtimes.torch_session import Session
        except (ImportError, OSError) as error:
            raise NoTorchError(f"torch 2.9 or later cannot be imported ({error}); run {INSTALL}") from None
        _loaded[runnable] = Session(runnable.path, runnable.meaning, runnable.written, runnable.libraries)
    return _loaded[runnable]


def _run(
    _: Worker, runnable: Runnable, arrays: Sequence[Any], observe: frozenset[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    session, observed = _session(runnable), {}
    from graphopt.runtimes.torch_session import to_numpy

    def watch(name: str, value: Any) -> Any:
        if name in observe:
            observed[name] = sample(to_numpy(value))
        return value

    return session.run(arrays, runnable.seed, watch), observed


def _summarize(_: Worker, runnable: Runnable, arrays: Sequence[Any]) -> dict[str, Summary]:
    session, summaries = _session(runnable), {}
    from graphopt.runtimes.torch_session import to_numpy

    def watch(name: str, value: Any) -> Any:
        if not value.is_complex() and not name.startswith(("empty", "new_empty")):
            summaries[name] = summary_of(to_numpy(value))
        return value

    session.run(arrays, runnable.seed, watch)
    return summaries


def _run_nudged(_: Worker, runnable: Runnable, arrays: Sequence[Any]) -> dict[str, Any]:
    session, rng = _session(runnable), np.random.default_rng(0)
    import torch

    given = {spec.arg.name for spec in session.program.graph_signature.input_specs}

    def watch(name: str, value: Any) -> Any:
        # A view or an in-place result must stay what it is, and a whole number is no result of rounding.
        if name in given or not value.is_floating_point() or value._is_view() or value._version:
            return value
        steps = torch.from_numpy(np.asarray(rng.integers(-2, 3, value.shape), np.float64))
        nudged = (value.double() * (1 + steps * torch.finfo(value.dtype).eps)).to(value.dtype)
        return torch.empty_like(value).copy_(torch.where(value == value.round(), value, nudged))

    return session.run(arrays, runnable.seed, watch)


def _force(
    _: Worker,
    a: Runnable,
    b: Runnable,
    arrays: Sequence[Any],
    kind: Kind,
    tolerances: Mapping[str, Tolerance],
) -> Forced:
    first, kept, faults, saturated = _session(a), {}, {}, set()
    import torch

    from graphopt.runtimes.torch_session import to_numpy

    def keep(name: str, value: Any) -> Any:
        if name in tolerances:
            kept[name] = value.clone()
            if value.is_floating_point() and (value == torch.finfo(value.dtype).max).any():
                saturated.add(name)
        return value

    def force(name: str, value: Any) -> Any:
        wanted = kept.pop(name, None)
        if wanted is None or (wanted.shape, wanted.dtype) != (value.shape, value.dtype):
            return value
        found = difference(to_numpy(wanted), to_numpy(value), tolerances[name], kind)
        if found.fault:
            faults[name] = found.fault
        if not found.error:
            return value
        # Writing to a view could change a weight, and rounding is not worth losing the view for.
        return (wanted if found.fault else value) if value._is_view() else value.copy_(wanted)

    first.run(arrays, a.seed, keep)
    del first
    return Forced(_session(b).run(arrays, b.seed, force), faults, saturated)


def _export(_: Worker, runnable: Runnable, path: Path) -> None:
    session = _session(runnable)
    import torch

    from graphopt.runtimes.torch_session import phrase

    try:
        converted = torch.onnx.export(session.program, (), optimize=False, verbose=False, dynamo=True)
        converted.save(path, external_data=True)
    except Exception as error:  # torch's errors share no base class
        raise RunError(phrase(error)) from None
    finally:
        _loaded.clear()
