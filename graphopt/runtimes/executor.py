"""What the check asks of a runtime, and which runtime runs which model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, TypeVar

from graphopt.errors import CannotVerifyError
from graphopt.formats.format import format_named
from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Port, Value
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.settings import Feed

#: For each `Format.runtime`, the module that has its `EXECUTOR`. It is imported when it is first needed.
_MODULES = {"onnxruntime": "graphopt.runtimes.ort_executor", "torch": "graphopt.runtimes.torch_executor"}
T = TypeVar("T")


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
