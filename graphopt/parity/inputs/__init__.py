"""The inputs that a check runs on: the user's, or generated ones that the model has shown it takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.ir import Model, Port
from graphopt.parity.inputs.bounds import check_feed
from graphopt.parity.inputs.generator import Generator, Recipe
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.inputs.probes import Kind, at_ends, probes
from graphopt.parity.inputs.ranged import confined
from graphopt.parity.verdict import Feed, Settings
from graphopt.runtimes.executor import Executor, executor_for
from graphopt.runtimes.runtime import CrashError, HangError, Runtime
from graphopt.runtimes.session import LoadError, RunError

# Odd and unequal, so that a wrong axis shows; short, since most models are costly to run.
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
    inputs = Inputs(executor_for(model, runtime or Runtime()), settings)
    if runtime is None or settings.inputs:
        return inputs.untried()
    try:
        return [trial.feed for trial in inputs.ordinary()]
    finally:
        runtime.unload()


def sets_at_ends(model: Model, settings: Settings, feeds: Sequence[Feed]) -> list[Feed]:
    return Inputs(executor_for(model, Runtime()), settings).at_ends(feeds)


@dataclass
class Inputs:
    executor: Executor
    settings: Settings
    generator_type: type[Generator] = Generator
    #: The ports of a second model that must take the inputs too.
    also: Sequence[Port] = ()
    notes: list[str] = field(default_factory=list)
    #: What made the first generated set that ran.
    recipe: Recipe | None = None

    @cached_property
    def generator(self) -> Generator:
        return self.generator_type(self.executor, self.settings.seed, self.also, self.settings.ranges)

    def untried(self) -> list[Feed]:
        if not self.settings.inputs:
            return [self.generator.feed(recipe, turn) for turn, recipe in enumerate(_RECIPES)]
        ports, positional = self.executor.inputs, self.executor.positional
        feeds = [given_feed(source, ports, positional) for source in self.settings.inputs]
        for source, feed in zip(self.settings.inputs, feeds, strict=True):
            where = "the given inputs" if isinstance(source, Mapping) else source
            check_feed(feed, self.settings.ranges, where)
            if self.also and not positional:  # a file is read again, so that an error names it
                given_feed(feed if isinstance(source, Mapping) else source, [*self.also])
        return feeds

    def ordinary(self, sparing: bool = False) -> list[Trial]:
        """Run the given inputs, or else any samples and generated ones of two sizes. Raises `RunError`.

        With `sparing`, a large model whose sizes are fixed runs only once.
        """
        if self.settings.inputs:
            return [self._given(k, feed) for k, feed in enumerate(self.untried(), 1)]
        generator, self.recipe = self.generator, _RECIPES[0]
        samples = (confined(feed, self.settings.ranges) for feed in generator.samples())
        trials = self._if_it_runs((_RECIPES[0], feed) for feed in samples)
        try:
            self.recipe, first = self._search(generator.attempts(_RECIPES[0], 0))
            trials.append(first)
        except RunError as error:
            if not trials or isinstance(error, CrashError):
                raise
        if sparing and generator.large and not generator.is_dynamic:
            return trials
        sizes = [generator.sizes_of(trial.feed) for trial in trials]
        attempts = generator.attempts(_RECIPES[1], 1, self.recipe)
        trials += self._if_it_runs(sorted(attempts, key=lambda each: generator.sizes_of(each[1]) in sizes))
        if generator.is_dynamic and len({generator.sizes_of(trial.feed) for trial in trials}) == 1:
            self.notes.append("The model ran at only one size of its dynamic dimensions.")
        return trials

    def probes(self, trials: list[Trial], kinds: set[Kind]) -> list[Trial]:
        """Run those probes of the given kinds that the model takes. The user's inputs get none."""
        found = probes(self.generator, [trial.feed for trial in trials], self.recipe) if self.recipe else ()
        return self.that_run(each for each in found if each[0] in kinds)

    def at_ends(self, feeds: Sequence[Feed]) -> list[Feed]:
        """Variations of generated sets that reach the ends of the ranges. They have not been run."""
        is_wanted = feeds and self.settings.ranges and not self.settings.inputs
        return at_ends(self.generator, [*feeds]) if is_wanted else []

    def ends_that_run(self, feeds: Sequence[Feed]) -> tuple[Feed, ...]:
        return tuple(trial.feed for trial in self.that_run((Kind.ENDS, f) for f in self.at_ends(feeds)))

    def that_run(self, sets: Iterable[tuple[Kind, Feed]]) -> list[Trial]:
        """Each set is brought into the ranges first."""
        found = []
        for kind, feed in map(self._in_range, sets):
            try:
                with self.executor.runtime.impatient():
                    found.append(Trial(kind, feed, self.executor.run(feed)))
            except HangError:
                break
            except RunError:
                continue
        return found

    def _in_range(self, each: tuple[Kind, Feed]) -> tuple[Kind, Feed]:
        (kind, wanted), ranges = each, self.settings.ranges
        feed = confined(wanted, ranges)
        if all(np.array_equal(feed[name], wanted[name]) for name in ranges.keys() & feed.keys()):
            return each
        floats = (x for x in feed.values() if isinstance(x, np.ndarray) and x.dtype.kind == "f")
        is_plain = kind not in (Kind.HUGE, Kind.THRESHOLD) and all(np.isfinite(x).all() for x in floats)
        return Kind.ENDS if is_plain else kind, feed

    def _given(self, number: int, feed: Feed) -> Trial:
        try:
            return Trial(Kind.ORDINARY, feed, self.executor.run(feed))
        except (LoadError, CrashError):
            raise
        except RunError as error:
            source = self.settings.inputs[number - 1]
            where = f"input set {number}" if isinstance(source, Mapping) else source
            raise UsageError(f"the model does not run on {where}: {error}") from None

    def _if_it_runs(self, attempts: Iterable[tuple[Recipe, Feed]]) -> list[Trial]:
        try:
            return [self._search(attempts)[1]]
        except RunError:
            return []

    def _search(self, attempts: Iterable[tuple[Recipe, Feed]]) -> tuple[Recipe, Trial]:
        """Return the first attempt with finite results, or failing that the first that runs."""
        errors: list[RunError] = []
        non_finite: list[tuple[Recipe, Trial]] = []
        for recipe, feed in attempts:
            if non_finite and not recipe.conservative:
                continue
            try:
                found = recipe, Trial(Kind.ORDINARY, feed, self.executor.run(feed))
            except (LoadError, HangError):
                raise
            except RunError as error:
                errors.append(error)
                if sum(isinstance(e, CrashError) for e in errors) == _MAX_CRASHES:
                    break
                continue
            if not any(_all_non_finite(result) for result in found[1].results.values()):
                return found
            if len(non_finite := [*non_finite, found]) == 2:
                break
        if non_finite:
            return non_finite[0]
        raise next(
            (e for e in errors if isinstance(e, CrashError)), errors[0] if errors else RunError("no inputs")
        )


def _all_non_finite(result: object) -> bool:
    floats = isinstance(result, np.ndarray) and result.dtype.kind == "f" and result.size > 0
    return floats and not np.isfinite(result).any()  # type: ignore[call-overload]
