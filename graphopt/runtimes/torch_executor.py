"""The executor for torch. torch runs only in the worker, and sees only a screened copy of a program."""

import importlib.util
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.formats.files import Scratch
from graphopt.formats.meaning import Meaning
from graphopt.formats.pt2.calls import names_in
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.screen import UntrustedError, write_screened
from graphopt.formats.pt2.symbols import declared
from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Graph, Model, Node, Port, Value
from graphopt.runtimes.executor import Executor, Part, Steps, T, UnavailableError, key
from graphopt.runtimes.settings import Feed
from graphopt.runtimes.worker import Worker

_INSTALL = "pip install 'graphopt[torch]'"


@dataclass(eq=False)
class TorchExecutor(Executor):
    name = "torch"
    positional = True

    #: The changes of meaning to make when the program is loaded.
    meaning: Meaning = field(default_factory=Meaning)
    #: The parameters that the program may write to. Each run gets fresh copies of them.
    written: frozenset[str] = frozenset()
    #: The seed of the perturbation, if there is one.
    noise: int | None = None
    #: Whether `run` computes every float in float64.
    in_float64: bool = False
    _scratch: Scratch | None = None

    @property
    def inputs(self) -> list[Port]:
        """The tensors and sizes that a caller passes."""
        specs = program_of(self.model).specs("input")
        names = {name for kind, spec in specs if kind == "user_input" for name in names_in(spec)}
        return [_port(value.name, value) for value in self.model.graph.inputs if value.name in names]

    @property
    def outputs(self) -> list[tuple[Port, Value | None]]:
        """The outputs and gradients. A Python number has a shape and no type, and None has neither."""
        graph, found = self.model.graph, list[tuple[Port, Value | None]]()
        values, positions = iter(graph.outputs), {port.name: k for k, port in enumerate(self.inputs)}
        specs = program_of(self.model).specs("output")
        for (kind, spec), output in zip(specs, graph.source["outputs"], strict=True):
            value = [None, *(next(values) for _ in names_in(output))][-1]
            if kind in ("user_output", "loss_output"):
                name = f"output {sum(port.name.startswith('output') for port, _ in found)}"
            elif kind == "gradient_to_parameter":
                name = f"the gradient of {spec['parameter_name']}"
            elif kind == "gradient_to_user_input":
                name = f"the gradient of input {positions.get(spec['user_input_name'])}"
            else:
                continue
            constant = Port(name, shape=None if "as_none" in output else ())
            found.append((_port(name, value) if value else constant, value))
        return found

    def run(self, feed: Feed) -> dict[str, Any]:
        method, settings = ("run_in_float64", []) if self.in_float64 else ("run", [self.noise])
        results: dict[str, Any] = self._call(method, [*feed.values()], *settings)
        return results

    def observe(self, feed: Feed, names: Sequence[str], reduce: Callable[[Array], Any]) -> tuple[Feed, Feed]:
        results, observed = self._call("observe", [*feed.values()], frozenset(names), reduce)
        return results, observed

    def measure(
        self, feeds: Sequence[Feed], reduce: Callable[[Array], T], partial: bool = False
    ) -> tuple[Model, dict[Value, list[T]]]:
        graph = self.model.graph
        # What `empty` returns is whatever the memory held.
        nodes = [node for node in graph.nodes if not node.op.startswith(("empty", "new_empty"))]
        values = {v.name: v for v in (*graph.inputs, *(v for node in nodes for v in node.outputs))}
        runs = [self.observe(feed, [*values], reduce)[1] for feed in feeds]
        return self.model, {values[name]: [run[name] for run in runs] for name in runs[0]}

    def perturbed(self, seed: int, exact: Collection[str]) -> Executor:
        """Masks need no naming here, since whole numbers are never perturbed."""
        return replace(self, noise=seed)

    def widened(self) -> Executor:
        return replace(self, in_float64=True)

    def steps(self, model: Model, feeds: Sequence[Feed], stub: bool) -> Steps:
        return _WholeRun(self, feeds)

    def part(
        self,
        model: Model,
        nodes: Sequence[Node],
        results: Sequence[Value],
        sources: Mapping[Value, Port],
        noisy_except: Container[Value] | None = None,
        trap: Graph | None = None,
    ) -> Part:
        """torch finds the calls itself, by going back from the results to the sources."""
        read = {value for node in nodes for value in node.reads()}
        given = {value.name: port.name for value, port in sources.items() if value in read}
        wanted = {value.name: key(value) for value in results}
        return partial(_in_worker, None, self._session(), "part", (given, wanted, noisy_except is not None))

    def export_to_onnx(self, path: Path) -> None:
        """Convert with torch's exporter, and leave optimizing to graphopt. Raises `CannotVerifyError`."""
        _require("torch", "onnxscript")
        self._archive()  # the caller words an UntrustedError itself
        self._call("export", path)

    def _archive(self) -> Path:
        if self._scratch is None:
            _require("torch")
            try:
                scratch = Scratch()
                write_screened(
                    program_of(self.model), scratch.path / "screened.pt2", self.runtime.settings.trust
                )
            except OSError as error:
                raise UnavailableError(f"torch's copy of it cannot be written: {error.strerror}") from None
            self._scratch = scratch
        return self._scratch.path / "screened.pt2"

    def _session(self) -> tuple[Any, ...]:
        """The arguments of the program's `torch_session.Session`."""
        try:
            path = self._archive()
        except CannotVerifyError as error:
            advice = ". If you trust the file, pass --trust" * isinstance(error, UntrustedError)
            raise UnavailableError(f"{error}{advice}") from None
        settings = self.runtime.settings
        return path, self.meaning, self.written, settings.custom_ops, settings.seed

    def _call(self, method: str, *arguments: Any, through: Callable[..., Any] | None = None) -> Any:
        """Call a method of that session in the worker."""
        runtime, session = self.runtime, self._session()
        engine, runtime.engine = runtime.engine, self.name  # for the message, if the worker dies
        try:
            return runtime.call(through or _in_worker, session, method, arguments)
        finally:
            runtime.engine = engine


@dataclass
class _WholeRun:
    """Calls share memory, so a program runs in one step, and copies of the wanted values are kept."""

    executor: TorchExecutor
    feeds: Sequence[Feed]
    ready: dict[Value, Port] = field(default_factory=dict)

    def steps(self, wanted: set[Value]) -> Iterator[list[Node]]:
        keys = {value.name: key(value) for value in wanted}
        kept = self.executor._call("keep", [[*feed.values()] for feed in self.feeds], keys, through=_keep)
        self.ready |= {value: Port(key(value), value.dtype) for value in wanted if key(value) in kept}
        yield []


def _keep(worker: Worker, *call: Any) -> set[str]:
    worker.values = _in_worker(worker, *call)
    return {name for values in worker.values for name in values}


def _port(name: str, value: Value) -> Port:
    return Port(name, value.dtype, declared(value.shape))


def _require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise UnavailableError(f"{module} is not installed; install it with {_INSTALL}")


def _in_worker(_: Worker | None, session: tuple[Any, ...], method: str, arguments: tuple[Any, ...]) -> Any:
    try:
        from graphopt.runtimes.torch_session import session_for
    except (ImportError, OSError) as error:
        raise UnavailableError(f"torch 2.9 or later cannot be imported ({error}); run {_INSTALL}") from None
    return getattr(session_for(session), method)(*arguments)


EXECUTOR = TorchExecutor
