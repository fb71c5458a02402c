"""What a check is asked to do, and what it found."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from graphopt.errors import CannotVerifyError
from graphopt.graph.ir import Node
from graphopt.parity.budget import Budget
from graphopt.runtimes.executor import Executor, UnavailableError
from graphopt.runtimes.runtime import CrashError
from graphopt.runtimes.session import LoadError, RunError
from graphopt.runtimes.settings import Feed as Feed
from graphopt.runtimes.settings import RunSettings

Status: TypeAlias = Literal["verified", "unverified", "mismatch"]


def _quiet(step: str) -> None:
    """Report no progress."""


@dataclass(frozen=True, slots=True)
class Settings(RunSettings):
    #: Input sets, or .npz files of them. With none, inputs are generated.
    inputs: tuple[Path | Feed, ...] = ()
    #: The least and the greatest value of the inputs that the user gave a range for.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    rtol: float | None = None
    atol: float | None = None
    #: With a budget, two models are judged by it alone.
    budget: Budget | None = None
    #: Where to save the inputs that show a mismatch.
    save_inputs: Path | None = None
    #: Whether to measure error and range at every node.
    trace: bool = False
    #: In a rewrite, whether half precision was asked for. Otherwise None, and the second model itself tells.
    converts: bool | None = None
    #: In a rewrite, whether a target made it compute float64 in float32.
    narrows_float64: bool = False
    #: Whether this is a rewrite with --stabilize.
    stabilizes: bool = False
    #: Whether one of the models was written for finite inputs alone.
    assumes_finite: bool = False
    progress: Callable[[str], None] = _quiet
    #: What messages call the two models, after "the".
    first: str = "first model"
    second: str = "second model"

    @property
    def is_rewrite(self) -> bool:
        return self.converts is not None

    @property
    def sets_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True, slots=True)
class TracePoint:
    """One node of the first model, on one input set."""

    node: str
    op: str
    #: The range of its finite results.
    low: float
    high: float
    non_finite: int = 0
    #: How far the second model's value is from it; None if that model has no such value.
    error: float | None = None
    #: The range that is proved for every input within the bounds, if one was sought.
    proved: tuple[float, float] | None = None


@dataclass(frozen=True, slots=True)
class Coverage:
    """What a comparison rests on."""

    #: How many nodes of the second model are identical to the first's, and how many regions were tested.
    identical: int
    tested: int
    #: Each region without evidence, and why.
    unchecked: tuple[str, ...] = ()
    #: The inputs that the verdict is about, as phrases.
    assumed: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Finiteness:
    """Whether any input within the bounds makes one model give NaN or Inf."""

    answer: Literal["proved", "refuted", "unknown"]
    #: The bounds, as phrases.
    assumed: tuple[str, ...] = ()
    #: If it is unknown: the names of the nodes that may, in order.
    in_doubt: tuple[str, ...] = ()
    #: And why no proof was found, as a phrase.
    why: str = ""


@dataclass(frozen=True, slots=True)
class Verdict:
    status: Status
    #: A whole sentence.
    reason: str = ""
    #: The first node at fault, in the first model.
    node: str | None = None
    #: Both relative to the size of the values, unless the user set a tolerance.
    max_error: float | None = None
    tolerance: float | None = None
    #: The worst region's error, where regions decided and not the outputs.
    region_error: float | None = None
    input_sets: int = 0
    coverage: Coverage | None = None
    finite: Finiteness | None = None
    notes: tuple[str, ...] = ()
    #: The ordinary input sets: those without NaN, Inf or extreme values.
    feeds: tuple[Feed, ...] = field(default=(), repr=False, compare=False)
    trace: tuple[TracePoint, ...] = field(default=(), repr=False)
    #: A sample of each value that the caller asked to observe, on the first input set.
    observed: Feed = field(default_factory=dict, repr=False, compare=False)
    #: What a mismatch rests on, where that is known: the runtime's error, or the nodes whose result is wrong.
    error: str = field(default="", repr=False, compare=False)
    suspects: tuple[Node, ...] | None = field(default=None, repr=False, compare=False)


def cannot_run(error: CannotVerifyError, executor: Executor, which: str, settings: Settings) -> str:
    """Return a sentence on why a model could not be run. `which` is what to call it, after "the"."""
    if isinstance(error, LoadError):
        unknown = "not a registered" in str(error) or "No Op registered" in str(error)
        advice = " A library of custom operators can be given with --custom-ops." * unknown
        return f"{executor.name} cannot load the {which}: {error}.{advice}"
    advice = "" if settings.inputs or isinstance(error, CrashError | UnavailableError) else " Give --inputs."
    lead = f"The {which} does not run" if isinstance(error, RunError) else "The check could not be done"
    return f"{lead}: {error}.{advice}"
