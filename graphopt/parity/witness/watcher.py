"""Run a model many times inside the worker, with some of its inner values in view."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.graph.dtypes import HALVES
from graphopt.graph.ir import Model, Port, Value
from graphopt.parity.witness.probe import Watch
from graphopt.runtimes import instrument
from graphopt.runtimes.executor import Executor, key
from graphopt.runtimes.session import Program, RunError, Session
from graphopt.runtimes.settings import Feed
from graphopt.runtimes.torch_executor import TorchExecutor, _in_worker
from graphopt.runtimes.worker import Worker


@dataclass(frozen=True, slots=True)
class Watcher:
    """It is made in the parent, and opened in the worker."""

    #: The key of each input, by its name.
    inputs: Mapping[str, str]
    #: The analysed graph, whose further outputs are the watched values. For a program it is a stand-in.
    program: Program | None
    watched: frozenset[str]
    #: The model without rounding between half-precision nodes, if it has such nodes.
    plain: Program | None
    provider: str | None
    custom_ops: tuple[Path, ...]
    #: For an exported program: how torch runs it, and the keys of the watched values by torch's names.
    torch: Callable[[Feed], tuple[Feed, Feed]] | None
    names: Mapping[str, str]

    def open(self, worker: Worker) -> tuple[Watch, Callable[[Feed], list[Any]] | None]:
        """Return the two ways to run the model that a `Probe` takes."""
        if self.torch:
            try:
                stand_in = self._session(self.program)
            except RunError:
                stand_in = None
            return partial(self._in_torch, self.torch, stand_in), None
        assert worker.session is not None
        plain = self._session(self.plain)
        run_plain = partial(_outputs, plain) if plain else None
        return partial(self._in_onnxruntime, worker.session), run_plain

    def _session(self, program: Program | None) -> Session | None:
        return Session(program, self.provider, self.custom_ops) if program else None

    def _in_onnxruntime(self, session: Session, feed: Feed) -> tuple[list[Any], dict[str, Any]]:
        results = session.run({name: x for name, x in feed.items() if name in self.inputs})
        values = {name: results.pop(name) for name in self.watched}
        return [*results.values()], values | self._fed(feed)

    def _in_torch(
        self, run: Callable[[Feed], tuple[Feed, Feed]], stand_in: Session | None, feed: Feed
    ) -> tuple[list[Any], dict[str, Any]]:
        """The stand-in, if it runs, supplies the values that lie inside one of torch's calls."""
        outputs, observed = run(feed)
        try:
            values = self._in_onnxruntime(stand_in, feed)[1] if stand_in else self._fed(feed)
        except RunError:
            values = self._fed(feed)
        return [*outputs.values()], values | {self.names[name]: x for name, x in observed.items()}

    def _fed(self, feed: Feed) -> dict[str, Any]:
        return {self.inputs[name]: x for name, x in feed.items() if name in self.inputs}


def watcher_for(executor: Executor, model: Model, values: Sequence[Value]) -> Watcher:
    """`values` are results of nodes in `model`, the analysed graph. Raises `RunError`."""
    runtime, graph = executor.runtime, model.graph
    inputs = {port.name: key(value) for value, port in zip(graph.inputs, graph.input_ports, strict=True)}
    copies: dict[Value, Value] = {}
    opened = model.clone(copies)
    for value in values:
        opened.graph.add_output(copies[value], Port(key(value), value.dtype))
    names = {value.name: key(value) for value in values}
    program, plain, torch = None, None, None
    if isinstance(executor, TorchExecutor):
        torch = partial(_observe, executor._session(), frozenset(names))
        if not any(node.domain for node in graph.walk()):
            program = runtime.compile(opened)
    else:
        program = runtime.compile(opened)
        if instrument.types_named(model) & HALVES:
            plain = runtime.compile(model, rounded=False)
    settings, watched = runtime.settings, frozenset(map(key, values))
    return Watcher(inputs, program, watched, plain, settings.provider, settings.custom_ops, torch, names)


def _outputs(session: Session, feed: Feed) -> list[Any]:
    return [*session.run(feed).values()]


def _observe(session: tuple[Any, ...], names: frozenset[str], feed: Feed) -> tuple[Feed, Feed]:
    outputs, observed = _in_worker(None, session, "observe", ([*feed.values()], names, np.asarray))
    return outputs, observed
