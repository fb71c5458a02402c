"""The inputs that a check runs on: the user's, or generated ones that the model has shown it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.ir import Model, Port
from graphopt.parity.inputs.generator import Generator, Recipe, shapes_of
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.inputs.probes import Kind, probes
from graphopt.parity.verdict import Feed, Settings
from graphopt.runtimes.program import Program
from graphopt.runtimes.runtime import CrashError, HangError, Runtime
from graphopt.runtimes.session import LoadError, RunError

# Odd and unequal, so that a wrong axis shows; short, since most models are dear to run.
_RECIPES = Recipe(batch=1, length=13), Recipe(batch=2, length=7)
_MAX_CRASHES = 3


@dataclass(frozen=True, slots=True)
class Trial:
    """An input set, and what the model gave for it."""

    kind: Kind
    feed: Feed
    results: dict[str, Any]


def input_sets(model: Model, settings: Settings, runtime: Runtime | None = None) -> list[Feed]:
    """The ordinary input sets. Generated ones are tried on the model if there is a runtime.

    Raises `CannotVerifyError` if the model takes none, and `UsageError` for given inputs that do not fit.
    """
    inputs = Inputs(model, settings)
    if runtime is None or settings.inputs:
        return inputs.untried()
    try:
        return [trial.feed for trial in inputs.ordinary(runtime.compile(model), runtime)]
    finally:
        runtime.unload()


@dataclass
class Inputs:
    model: Model
    settings: Settings
    #: The ports of a second model that must take the inputs too.
    also: Sequence[Port] = ()
    notes: list[str] = field(default_factory=list)
    _recipe: Recipe | None = None

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self.model, self.settings.seed, self.also)

    def untried(self) -> list[Feed]:
        if not self.settings.inputs:
            return [self._generator.feed(recipe, turn) for turn, recipe in enumerate(_RECIPES)]
        feeds = [given_feed(source, self.model.graph.input_ports) for source in self.settings.inputs]
        for source, feed in zip(self.settings.inputs, feeds, strict=True) if self.also else ():
            if hasattr(source, "keys"):
                given_feed(feed, [*self.also])
            else:
                given_feed(source, [*self.also])
        return feeds

    def ordinary(self, program: Program, runtime: Runtime) -> list[Trial]:
        """Run the given inputs, or else generated ones of two sizes. Raises `RunError`."""
        if self.settings.inputs:
            return [self._given(k, feed, program, runtime) for k, feed in enumerate(self.untried(), 1)]
        self._recipe, first = self._search(self._generator.attempts(_RECIPES[0], 0), program, runtime)
        attempts = [*self._generator.attempts(_RECIPES[1], 1, self._recipe)]
        attempts.sort(key=lambda attempt: shapes_of(attempt[1]) == shapes_of(first.feed))
        try:
            trials = [first, self._search(iter(attempts), program, runtime)[1]]
        except RunError:
            trials = [first]
        dynamic = self._generator.dimensions.kinds.keys() - self._generator.pinned.keys()
        if dynamic and shapes_of(trials[-1].feed) == shapes_of(first.feed):
            self.notes.append("The model ran at only one size of its dynamic dimensions.")
        return trials

    def probes(
        self, trials: list[Trial], kinds: set[Kind], program: Program, runtime: Runtime
    ) -> list[Trial]:
        """Run those probes of the given kinds that the model takes. The user's inputs get none."""
        found: list[Trial] = []
        if self._recipe is None:
            return found
        for kind, feed in probes(self._generator, [trial.feed for trial in trials], self._recipe):
            try:
                found += [Trial(kind, feed, runtime.run(program, feed))] if kind in kinds else []
            except HangError:
                break
            except RunError:
                continue
        return found

    def _given(self, number: int, feed: Feed, program: Program, runtime: Runtime) -> Trial:
        try:
            return Trial(Kind.ORDINARY, feed, runtime.run(program, feed))
        except (LoadError, CrashError):
            raise
        except RunError as error:
            source = self.settings.inputs[number - 1]
            where = f"input set {number}" if hasattr(source, "keys") else source
            raise UsageError(f"the model does not run on {where}: {error}") from None

    def _search(
        self, attempts: Iterator[tuple[Recipe, Feed]], program: Program, runtime: Runtime
    ) -> tuple[Recipe, Trial]:
        """The first attempt with finite results, or failing that the first that runs."""
        errors: list[RunError] = []
        blind: list[tuple[Recipe, Trial]] = []
        for recipe, feed in attempts:
            if blind and not recipe.timid:
                continue
            try:
                found = recipe, Trial(Kind.ORDINARY, feed, runtime.run(program, feed))
            except (LoadError, HangError):
                raise
            except RunError as error:
                errors.append(error)
                if sum(isinstance(e, CrashError) for e in errors) == _MAX_CRASHES:
                    break
                continue
            if not any(_all_non_finite(result) for result in found[1].results.values()):
                return found
            if len(blind := [*blind, found]) == 2:
                break
        if blind:
            return blind[0]
        raise next(
            (e for e in errors if isinstance(e, CrashError)), errors[0] if errors else RunError("no inputs")
        )


def _all_non_finite(result: object) -> bool:
    floats = isinstance(result, np.ndarray) and result.dtype.kind == "f" and result.size > 0
    return floats and not np.isfinite(result).any()  # type: ignore[call-overload]
