"""What the check asks of a runtime, and which runtime runs which model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Protocol, TypeVar

from graphopt.errors import CannotVerifyError
from graphopt.formats.format import format_named
from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Graph, Model, Node, Port, Value
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.settings import Feed

#: For each `Format.runtime`, the module that has its `EXECUTOR`. It is imported when it is first needed.
_MODULES = {"onnxruntime": "graphopt.runtimes.ort_executor", "torch": "graphopt.runtimes.torch_executor"}
T = TypeVar("T")
#: In the worker: takes values by their keys, and gives the results by theirs.
Runner = Callable[[Feed], dict[str, Any]]
#: Some nodes of a model. It is sent to the worker, and called there to load them.
Part = Callable[[], Runner]


def key(value: Value) -> str:
    """What the worker calls a value."""
    return f"v{id(value):x}"


class Steps(Protocol):
    """A run that leaves values in `Worker.values`, by input set and key."""

    #: The values that have been computed, each declared with its type.
    ready: dict[Value, Port]

    def steps(self, wanted: set[Value]) -> Iterator[list[Node]]:
        """Run and yield each chunk of nodes. A value stays in the worker for as long as it is in `wanted`."""


class UnavailableError(CannotVerifyError):
    """The model cannot be handed to its runtime, whatever the inputs are."""


@dataclass(eq=False)
class Executor(ABC):
    """One model in one runtime. Nothing is loaded before the first run, and a run may raise `RunError`.

    A `reduce` function is called in the worker, so that large tensors stay there. It must be picklable.
    """

    #: The runtime's name, for messages.
    name: ClassVar[str]
    #: Whether callers pass inputs by position, so that their names are no part of the interface.
    positional: ClassVar[bool] = False
    #: Whether `part` can lay a trap.
    has_traps: ClassVar[bool] = False

    model: Model
    runtime: Runtime

    @property
    def inputs(self) -> list[Port]:
        return self.model.graph.input_ports

    @property
    def outputs(self) -> list[tuple[Port, Value | None]]:
        """Each port has the name that a run gives its result. An output that is no tensor has no value."""
        return [*zip(self.model.graph.output_ports, self.model.graph.outputs, strict=True)]

    @abstractmethod
    def run(self, feed: Feed) -> dict[str, Any]:
        """Return the outputs by name, and any state that the run changed."""

    @abstractmethod
    def observe(self, feed: Feed, names: Sequence[str], reduce: Callable[[Array], Any]) -> tuple[Feed, Feed]:
        """Return what `run` does, and the reduced inner values of these names."""

    def capture(self, feed: Feed, values: Sequence[Value], reduce: Callable[[Array], T]) -> list[T]:
        """Return these inner values, reduced. The nodes after them need not run."""
        observed = self.observe(feed, [value.name for value in values], reduce)[1]
        return [observed[value.name] for value in values]

    @abstractmethod
    def measure(
        self, feeds: Sequence[Feed], reduce: Callable[[Array], T], partial: bool = False
    ) -> tuple[Model, dict[Value, list[T]]]:
        """Reduce every real-valued input and result on each feed, in bounded memory.

        The values belong to the returned model, which has their types. With `partial`, a node that cannot
        run may be skipped.
        """

    @abstractmethod
    def steps(self, model: Model, feeds: Sequence[Feed], stub: bool) -> Steps:
        """`model` is an inferred copy of this one. With `stub`, a node that fails gets made-up results."""

    @abstractmethod
    def part(
        self,
        model: Model,
        nodes: Sequence[Node],
        results: Sequence[Value],
        sources: Mapping[Value, Port],
        noisy_except: Container[Value] | None = None,
        trap: Graph | None = None,
    ) -> Part:
        """Sorted nodes of an inferred copy of the model, which read each source under its port's name.

        With `noisy_except`, every other value is off by a few random ulps. If the graph `trap` runs, the run
        fails, and the error names a "graphopt trap".
        """

    @abstractmethod
    def perturbed(self, seed: int, exact: Collection[str]) -> "Executor":
        """Return an executor whose float results are each off by an ulp or two. `exact` names the masks."""

    def unrounded(self) -> "Executor | None":
        """Return an executor that keeps float32 between half-precision nodes, if the runtime can."""
        return None


def executor_type(model: Model) -> type[Executor]:
    found: type[Executor] = import_module(_MODULES[format_named(model.format).runtime]).EXECUTOR
    return found


def executor_for(model: Model, runtime: Runtime, **options: Any) -> Executor:
    return executor_type(model)(model, runtime, **options)
