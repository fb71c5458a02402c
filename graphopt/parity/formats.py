"""The steps of the check that depend on whose operators a model has, ONNX's or PyTorch's."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import ClassVar

from graphopt.errors import CannotVerifyError
from graphopt.formats.files import Source
from graphopt.formats.format import Stored, format_named
from graphopt.formats.meaning import Meaning
from graphopt.graph.ir import Model, Node, Value
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.generator import Generator
from graphopt.parity.regions.structure import Structure
from graphopt.parity.verdict import Feed, Settings, Verdict, cannot_run
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.runtime import Runtime

#: For each `Format.operators`, the module that has its `CHECKS`.
_MODULES = {"onnx": "graphopt.parity.onnx.checks", "aten": "graphopt.parity.pt2.checks"}


@dataclass(frozen=True, slots=True)
class Examination:
    """Whether one file is valid, and the inputs that it runs on."""

    #: It runs the model, or an equivalent that the runtime has kernels for.
    executor: Executor
    #: A sentence on why the file is not valid, the node at fault, and the casts that would mend it.
    fault: str = ""
    node: str | None = None
    remedy: str | None = None
    #: A phrase on how the runtime's release may have caused that fault.
    excuse: str | None = None
    #: A sentence on why the model could not be run, if that is no proof of a fault.
    obstacle: str = ""
    feeds: tuple[Feed, ...] = ()
    #: Further sets that it runs on, which reach the ends of the user's ranges.
    ends: tuple[Feed, ...] = ()
    notes: tuple[str, ...] = ()
    #: Whether the format's own checker and the runtime both accept the file as it is.
    valid: bool = False


class FormatChecks(ABC):
    #: Whether graphopt converts such models to narrower types. Only then does the check make its allowances
    #: for conversions and quantizers.
    has_narrowing: ClassVar[bool] = False
    generator: ClassVar[type[Generator]] = Generator

    @abstractmethod
    def executor(self, model: Model, meaning: Meaning | None, runtime: Runtime) -> Executor:
        """Run what the model means after these changes of meaning. With None, run it as it is."""

    def in_float64(self, executor: Executor) -> Executor | None:
        """Return an executor that computes the same model in float64, if the format has one."""
        return None

    @abstractmethod
    def is_random(self, model: Model) -> bool: ...

    @abstractmethod
    def partners(self, first: Model, second: Model) -> dict[Value, Value]:
        """For each value of the second model that has one, the value of the first that it should equal."""

    def aligned(
        self, first: Model, second: Model, overridden: Collection[str], runtime: Runtime
    ) -> tuple[Model, Model]:
        """Copies with every type and shape that is known, and with one symbol for each size of an input."""
        return first.clone(), second.clone()

    def flatten(self, model: Model) -> None:
        """Replace each call of one of the model's functions with its body."""
        return None

    def in_onnx_operators(self, model: Model) -> tuple[Model, Mapping[Value, Value] | None]:
        """What ranges are proved on: the model itself, or a stand-in with a map of the values."""
        return model, None

    def stray_effects(self, structure: Structure) -> list[Node]:
        """The nodes that write to memory, have no counterpart, and lie in no region."""
        return []

    def share_seeds(self, first: Executor, second: Executor) -> tuple[Executor, Executor]:
        """Make the two draw the same random numbers, where one seed does not."""
        return first, second

    def loads_as_it_is(self, model: Model, runtime: Runtime) -> bool:
        """Whether a model whose reference has run would load without the repairs that the reference has."""
        return True

    def examine(
        self, model: Model, settings: Settings, runtime: Runtime, source: Source | None
    ) -> Examination:
        """A format without a checker of its own can only be run."""
        settings.progress("Running the model")
        executor = self.executor(model, Meaning(), runtime)
        inputs = Inputs(executor, settings, self.generator)
        try:
            feeds = tuple(trial.feed for trial in inputs.ordinary())
        except CannotVerifyError as error:
            return Examination(executor, obstacle=cannot_run(error, executor, "model", settings))
        return Examination(executor, feeds=feeds, ends=inputs.ends_that_run(feeds), notes=tuple(inputs.notes))

    def try_files(
        self,
        verdict: Verdict,
        models: tuple[Model, Model],
        stored: tuple[Stored, Stored],
        trials: Sequence[Trial],
        settings: Settings,
        runtime: Runtime,
        first_ran: bool,
    ) -> tuple[Verdict, Feed | None]:
        """Open the second model's file as its user would. Return the new verdict, and inputs that fail."""
        return verdict, None

    def excuse(
        self, verdict: Verdict, models: Sequence[Model], feed: Feed | None, runtime: Runtime
    ) -> str | None:
        """Return a phrase on how a known fault of the installed runtime may have caused a mismatch."""
        return None


def checks_for(model: Model) -> FormatChecks:
    found: FormatChecks = import_module(_MODULES[format_named(model.format).operators]).CHECKS
    return found
