"""One round of the search, which runs in the worker: guesses first, and then descent towards each goal."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.witness.descent import Descent
from graphopt.parity.witness.goals import Goal
from graphopt.parity.witness.guesses import Guesser
from graphopt.parity.witness.plan import Plan
from graphopt.parity.witness.probe import Finished, Probe, Sample, Suspect, Symptoms
from graphopt.parity.witness.space import Space
from graphopt.runtimes.worker import Worker

#: How many guesses come before the goals are pursued again, and the share of the time that they may take.
_GUESSES, _GUESSING_SHARE = 150, 0.2
#: How many steps each method of descent may take, the first time and at most.
_FIRST_EFFORT, _MAX_EFFORT = 24, 200
#: How many elements of a value are considered, and how many of them get the corners alone from each start.
_MAX_PLACES, _GLANCES = 4096, 16


@dataclass(frozen=True, slots=True)
class Round:
    space: Space
    seed: tuple[int, int]
    runs: int
    seconds: float
    dismissed: frozenset[tuple[Symptoms, bool]]


def play(worker: Worker, plan: Plan, this: Round) -> tuple[list[Suspect], int]:
    """Return the suspects, the best first, and how many runs were made."""
    deadline = time.monotonic() + this.seconds
    watch, plain = plan.watcher.open(worker)
    probe = Probe(this.space, watch, plain, this.dismissed, this.runs, deadline)
    with contextlib.suppress(Finished), np.errstate(all="ignore"):
        _search(probe, plan, Guesser(this.space, plan.hints, np.random.default_rng(this.seed)))
    return sorted(probe.suspects.values(), key=lambda suspect: not suspect.shows), probe.runs


def _search(probe: Probe, plan: Plan, guesser: Guesser) -> None:
    ordinary, rng = probe.space.point(probe.space.ordinary), guesser.rng
    guesses = itertools.chain([ordinary], guesser.constants(), (guesser.fresh() for _ in itertools.count()))
    for turn in itertools.count():
        nearest = _guess(probe, plan.goals, itertools.islice(guesses, _GUESSES))
        for goal, point in nearest.items():
            descent = partial(Descent, probe, guesser, plan.tape, plan.watcher.inputs, goal)
            # The nearest guess is often a special point without a slope, so other starts take turns with it.
            starts = [point, guesser.uniform() if turn else ordinary, guesser.uniform() * rng.random() ** 2]
            for k, start in enumerate(map(probe, starts)):
                if places := _places(goal, start):
                    rank = int(len(places) * rng.random() ** 2) if k and turn else 0
                    descent(places[rank], start).pursue(min(_FIRST_EFFORT << min(turn, 8), _MAX_EFFORT))
                    for place in rng.permutation(places)[:_GLANCES]:
                        descent(int(place), start).jump_to_corners()


def _places(goal: Goal, sample: Sample) -> list[int]:
    """The flat positions of the margins that may reach the goal, the nearest first."""
    if (array := sample.values.get(goal.key)) is None:
        return []
    margins = goal.margins(array).ravel()
    order = np.argsort(margins, kind="stable")[:_MAX_PLACES]
    return [int(place) for place in order if margins[place] < math.inf]


def _guess(probe: Probe, goals: Iterable[Goal], points: Iterable[Array]) -> dict[Goal, Array]:
    """Try the points, and return the one that came nearest to each goal."""
    now = time.monotonic()
    stop = now + (probe.deadline - now) * _GUESSING_SHARE
    nearest: dict[Goal, tuple[float, Array]] = {}
    for sample in map(probe, points):
        for goal in goals:
            if (array := sample.values.get(goal.key)) is not None and array.size:
                margin = float(goal.margins(array).min())
                if goal not in nearest or margin < nearest[goal][0]:
                    nearest[goal] = margin, sample.point
        if time.monotonic() > stop:
            break
    return {goal: point for goal, (_, point) in nearest.items()}
