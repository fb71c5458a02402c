"""Run a model many times inside the worker, with some of its inner values in view."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from graphopt.formats.onnx.write import embed, to_proto
from graphopt.graph.dtypes import HALVES
from graphopt.graph.ir import Model, Port, Value
from graphopt.parity.witness.probe import Plain, Watch
from graphopt.runtimes.executor import Executor, key
from graphopt.runtimes.instrument import types_named
from graphopt.runtimes.session import Program, RunError, Session, default_session, run_session
from graphopt.runtimes.settings import Feed, RunSettings
from graphopt.runtimes.torch_executor import TorchExecutor, _in_worker
from graphopt.runtimes.worker import Worker, thread_count

#: The bytes of weights that are worth copying into a message.
_SMALL = 1 << 24
_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True, slots=True)
class Watcher:
    """It is made in the parent, and opened in the worker."""

    settings: RunSettings
    #: The key of each input, by its name.
    inputs: Mapping[str, str]
    #: The analysed graph, whose further outputs are the watched values. For torch it is only a stand-in.
    program: Program | None
    watched: frozenset[str]
    #: For onnxruntime: the model as a user would load it.
    plain: Program | None = None
    #: For torch: gives the outputs, and the watched values that torch has too.
    torch: Callable[[Feed], tuple[Feed, Feed]] | None = None

    def open(self, worker: Worker) -> tuple[Watch, Plain | None]:
        """For onnxruntime, the worker has loaded `program`."""
        if self.torch:
            return partial(self._in_torch, self.torch, self._stand_in()), None
        assert worker.session is not None
        plain = self._plainly(self.plain) if self.plain else None
        return partial(self._in_onnxruntime, worker.session), plain

    def _stand_in(self) -> Session | None:
        try:
            return Session(self.program, threads=thread_count()) if self.program else None
        except RunError:
            return None

    def _plainly(self, program: Program) -> Plain:
        """A user's session packs its weights, which changes the order of sums, and skips some roundings."""

        @cache
        def session() -> Any:
            config = {_FOLDER: program.folder} if program.folder else {}
            try:
                return default_session(program.message, self.settings, thread_count(), False, config)
            except RunError:
                return None

        def run(feed: Feed) -> list[Any] | None:
            try:
                return session() and run_session(session(), [*program.outputs.values()], feed)
            except RunError:
                return None

        return run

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
        return [*outputs.values()], {**values, **observed}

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
    # The runtime's own settings may hold callbacks, which cannot be sent to the worker.
    settings = RunSettings(provider=runtime.settings.provider, custom_ops=runtime.settings.custom_ops)
    watcher = partial(Watcher, settings, inputs, watched=frozenset(map(key, values)))
    if not isinstance(executor, TorchExecutor):
        return watcher(runtime.compile(opened), plain=_as_it_is(executor))
    torch = partial(_observe, executor._session(), {value.name: key(value) for value in values})
    may_run = not any(node.domain for node in graph.walk())
    return watcher(runtime.compile(opened) if may_run else None, torch=torch)


def _as_it_is(executor: Executor) -> Program:
    """Compiling states where halves are rounded. A small model is spared that, and onnxruntime decides."""
    model = executor.model
    size = sum(value.const.nbytes for value in model.constants() if value.const)
    size += sum(port.default.nbytes for port in model.graph.input_ports if port.default)
    if size > _SMALL or not types_named(model) & HALVES:
        return executor.runtime.compile(model, rounded=False)
    outputs = {port.name: port.name for port in model.graph.output_ports}
    return Program(to_proto(model.clone(), embed).SerializeToString(), "", outputs)


def _observe(session: tuple[Any, ...], keys: Mapping[str, str], feed: Feed) -> tuple[Feed, Feed]:
    outputs, observed = _in_worker(None, session, "observe", ([*feed.values()], keys, np.asarray))
    return outputs, {keys[name]: array for name, array in observed.items()}
