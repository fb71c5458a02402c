"""Choose a form for each layer, so that the model gains the most for the error that it may have.

Each change of a layer's form has a gain, and an estimated damage to the outputs. The changes are put in order
of damage for gain. Real runs then find how far along that order the budget reaches, so a wrong estimate costs
only gain.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from graphopt.parity.budget import Error

Layer = TypeVar("Layer", bound=Hashable)
Form = TypeVar("Form")

#: How many times a change that breaks the budget is left out, so that those after it get a try.
_SKIPS = 3
#: The search stops once the changes in doubt gain less than this share of all, or so little of the budget is
#: left.
_CLOSE, _SPENT = 0.01, 0.9
#: A choice must have this share of all that could be gained.
_LEAST_GAIN = 0.05


@dataclass(frozen=True, slots=True)
class Change(Generic[Layer, Form]):
    layer: Layer
    form: Form
    gain: float
    damage: float


@dataclass(frozen=True, slots=True)
class Point(Generic[Layer, Form]):
    """A choice that was run. The layers that it lacks stay as they are."""

    choice: Mapping[Layer, Form]
    gain: float
    error: Error


def ladder(forms: Sequence[Change[Layer, Form]]) -> list[Change[Layer, Form]]:
    """One layer's forms as steps from one to the next, each with more damage for its gain than the last."""
    steps: list[Change[Layer, Form]] = []
    gain = damage = 0.0
    while ahead := [form for form in forms if form.gain > gain and form.damage < float("inf")]:
        best = min(ahead, key=lambda f: ((f.damage - damage) / (f.gain - gain), -f.gain))
        steps.append(Change(best.layer, best.form, best.gain - gain, max(best.damage - damage, 0)))
        gain, damage = best.gain, best.damage
    return steps


class Search(Generic[Layer, Form]):
    def __init__(
        self,
        changes: Sequence[Change[Layer, Form]],
        run: Callable[[Mapping[Layer, Form]], Error],
        limit: float,
    ) -> None:
        self._changes = sorted(changes, key=lambda change: change.damage / change.gain)
        self._run, self._limit = run, limit
        self._whole = sum(change.gain for change in changes)
        #: Every choice that was run.
        self.points: list[Point[Layer, Form]] = []

    def best(self) -> Point[Layer, Form]:
        """The choice with the most gain within the budget, or failing that the mildest with any gain."""
        taken, rest = list[Change[Layer, Form]](), self._changes
        for _ in range(_SKIPS + 1):
            count = self._reach(taken, rest)
            taken, rest = [*taken, *rest[:count]], rest[count:]
            found = self._best_so_far()
            if not rest or (found and found.error.bound > _SPENT * self._limit):
                break
            # Later steps of the same layer go with the one that is left out.
            rest = [change for change in rest if change.layer != rest[0].layer]
        found = self._best_so_far()
        return found if found and found.gain >= _LEAST_GAIN * self._whole else self._mildest()

    def _mildest(self) -> Point[Layer, Form]:
        gain, count = 0.0, 0
        while count < len(self._changes) and gain < _LEAST_GAIN * self._whole:
            gain, count = gain + self._changes[count].gain, count + 1
        return self._point(self._changes[:count])

    def _best_so_far(self) -> Point[Layer, Form] | None:
        passed = (point for point in self.points if point.error.bound <= self._limit)
        return max(passed, key=lambda point: point.gain, default=None)

    def _reach(self, taken: list[Change[Layer, Form]], rest: list[Change[Layer, Form]]) -> int:
        """How many of the further changes keep to the budget, by bisection."""
        good, bad, count = 0, len(rest) + 1, len(rest) if not taken else 1
        while good < count < bad and count <= len(rest):
            if self._point([*taken, *rest[:count]]).error.bound <= self._limit:
                good = count
            else:
                bad = count
            if sum(change.gain for change in rest[good:bad]) < _CLOSE * self._whole and bad <= len(rest):
                break
            count = (good + bad) // 2 if bad <= len(rest) else min(4 * count, len(rest))
        return good

    def _point(self, changes: list[Change[Layer, Form]]) -> Point[Layer, Form]:
        choice = {change.layer: change.form for change in changes}
        self.points.append(Point(choice, sum(change.gain for change in changes), self._run(choice)))
        return self.points[-1]
