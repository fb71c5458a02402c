"""Run a model at a point, inside the worker, and keep the input sets on which NaN or Inf arises."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.space import Space
from graphopt.runtimes.session import RunError
from graphopt.runtimes.settings import Feed

#: Takes an input set. Gives the model's outputs, and the values that are watched by their keys.
Watch = Callable[[Feed], tuple[list[Any], dict[str, Any]]]
#: Takes an input set, and gives the outputs as a user's session computes them, or None if it cannot.
Plain = Callable[[Feed], list[Any] | None]
#: Which values hold NaN (True) or only Inf (False). Input sets that agree in it most likely fail alike.
Symptoms = frozenset[tuple[str, bool]]
#: How many runs go on looking for a failure that shows in an output, after one that does not.
_PATIENCE = 1500
_MAX_SUSPECTS = 4


class Finished(Exception):
    """The search has a good suspect, or has used up its runs or its time."""


@dataclass(frozen=True, slots=True)
class Suspect:
    feed: Feed
    symptoms: Symptoms
    #: Whether an output is not finite, in a plain session too.
    shows: bool


@dataclass(frozen=True, slots=True)
class Sample:
    point: Array
    #: It is empty if the run failed.
    values: Mapping[str, Array]


@dataclass(slots=True)
class Probe:
    space: Space
    watch: Watch
    plain: Plain | None
    #: The failures that were found to do no harm, or that are known already.
    dismissed: frozenset[tuple[Symptoms, bool]]
    max_runs: int
    deadline: float
    runs: int = 0
    suspects: dict[tuple[Symptoms, bool], Suspect] = field(default_factory=dict)
    _pace: float = 0.0

    def __call__(self, point: Array) -> Sample:
        """Raises `Finished`."""
        started = time.monotonic()
        if self.runs >= self.max_runs or started + self._pace > self.deadline:
            raise Finished
        self.runs += 1
        feed = self.space.feed(point)
        try:
            outputs, values = self.watch(feed)
            self._examine(feed, outputs, values)
        except RunError:  # a model need not take every input in range
            values = {}
        self._pace = time.monotonic() - started
        return Sample(self.space.point(feed), values)

    def _examine(self, feed: Feed, outputs: list[Any], values: Mapping[str, Any]) -> None:
        named = [*values.items(), *((str(k), output) for k, output in enumerate(outputs))]
        symptoms = frozenset((name, bool(np.isnan(x).any())) for name, x in named if not _is_finite(x))
        if not symptoms:
            return
        shows = not all(map(_is_finite, outputs))
        if shows and self.plain and (plain_outputs := self.plain(feed)):
            shows = not all(map(_is_finite, plain_outputs))
        if (symptoms, shows) in self.dismissed:
            return
        if shows or len(self.suspects) < _MAX_SUSPECTS:
            self.suspects.setdefault((symptoms, shows), Suspect(feed, symptoms, shows))
        self.max_runs = min(self.max_runs, self.runs + _PATIENCE)
        if shows:
            raise Finished


def _is_finite(x: object) -> bool:
    return not isinstance(x, np.ndarray) or x.dtype.kind != "f" or bool(np.isfinite(x).all())
