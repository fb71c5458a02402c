"""Move a point so that one element of a value nears its goal. The probe notices when the model breaks."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array
from graphopt.parity.witness.goals import Goal, Move
from graphopt.parity.witness.guesses import Guesser
from graphopt.parity.witness.probe import Probe, Sample
from graphopt.parity.witness.slopes import wishes_for
from graphopt.parity.witness.tape import Tape

#: Multiples of Newton's step. Twice the step is exact for a square, and leaves a kink behind.
_MULTIPLES = (1.0, 2.0, 0.3, 0.03)
#: Measuring a slope takes one run for each element. The step is a share of the range.
_MAX_DIFFERENCES, _DIFFERENCE_STEP = 256, 1e-3


@dataclass(slots=True)
class Descent:
    probe: Probe
    guesser: Guesser
    tape: Tape
    #: The key of each input, by its name.
    inputs: Mapping[str, str]
    goal: Goal
    #: The flat position of the margin that is to shrink.
    place: int
    best: Sample
    _least: float = field(default=math.inf, init=False)

    def pursue(self, effort: int) -> None:
        """Try each method in turn, the cheapest first. `effort` is about how many steps each may take."""
        start = self.best
        self._least = self._margin(start)
        self.jump_to_corners()
        self._solve(start, effort // 2)
        self._climb(start, effort)
        self._solve(self.best, effort // 2)
        self._polish(effort // 2)
        self._wander(effort)

    def _margin(self, sample: Sample) -> float:
        array = sample.values.get(self.goal.key)
        if array is None or self.place >= (margins := self.goal.margins(array)).size:
            return math.inf
        return float(margins.flat[self.place])

    def _try(self, point: Array) -> tuple[Sample, float]:
        sample = self.probe(point)
        if (margin := self._margin(sample)) <= self._least:
            self.best, self._least = sample, margin
        return sample, margin

    def _slope(self, sample: Sample) -> Array | None:
        """The way to move the point, without the parts that lead out of range. None if there is no way."""
        if self._margin(sample) == math.inf:
            return None
        wish = self.goal.wish(sample.values[self.goal.key], self.place)
        values = ChainMap({**sample.values}, {**self.tape.constants})
        wishes, slope = wishes_for(self.tape, values, self.goal.key, wish), np.zeros_like(sample.point)
        space = self.probe.space
        reached = [block for block in space.blocks if self.inputs.get(block.name) in wishes]
        for block in reached:
            slope[block.place] = np.ravel(wishes[self.inputs[block.name]])
        if not reached and slope.size <= _MAX_DIFFERENCES:
            slope = self._differences(sample, wish)
        slope *= np.where(slope > 0, sample.point < space.high, sample.point > space.low)
        return slope if slope.any() else None

    def _differences(self, sample: Sample, wish: Array) -> Array:
        """Measure the slope, for a value that lies behind an operator without a rule."""
        before, slope = sample.values[self.goal.key].astype(np.float64), np.zeros_like(sample.point)
        for block in self.probe.space.blocks:
            step = (block.high - block.low) * _DIFFERENCE_STEP
            for k in range(block.place.start, block.place.stop) if block.dtype in FLOATS else ():
                point = sample.point.copy()
                point[k] += step if point[k] + step <= block.high else -step
                moved = self._try(point)[0]
                if (after := moved.values.get(self.goal.key)) is not None and after.shape == before.shape:
                    slope[k] = (wish * (after - before))[wish != 0].sum() / (moved.point[k] - sample.point[k])
        return np.where(np.isfinite(slope), slope, 0)

    def jump_to_corners(self) -> None:
        """The best point for a linear function is the corner that its weights' signs name."""
        sample, low, high = self.best, self.probe.space.low, self.probe.space.high
        for _ in range(4):
            if (slope := self._slope(sample)) is None:
                return
            sample, _margin = self._try(np.where(slope > 0, high, np.where(slope < 0, low, sample.point)))

    def _climb(self, sample: Sample, steps: int) -> None:
        """Adam's steps, on slopes of one length. They go on where the margin is flat or gets worse."""
        low, high = self.probe.space.low, self.probe.space.high
        # The point is kept unrounded, so that small steps add up for an integer.
        point, mean, power = sample.point, np.zeros_like(low), np.zeros_like(low)
        rate = (high - low) * 10 ** self.guesser.rng.uniform(-1.7, -0.7)
        for step in range(steps):
            if (slope := self._slope(sample)) is None:
                return
            slope /= np.abs(slope).max()
            mean, power = 0.7 * mean + 0.3 * slope, 0.9 * power + 0.1 * slope**2
            point = np.clip(point + rate * (1 - step / steps) * mean / (np.sqrt(power) + 1e-12), low, high)
            sample, _margin = self._try(point)

    def _solve(self, sample: Sample, steps: int) -> None:
        """Newton's method, towards a finite target."""
        margin = self._margin(sample)
        for _ in range(steps if math.isfinite(self.goal.target) else 0):
            if (slope := self._slope(sample)) is None:
                return
            size = np.abs(slope).max()
            slope /= size
            # A margin of 0 is not enough for a root, whose operand must go on to fall below it.
            step = slope * (abs(margin) or 1e-6) / size / (slope @ slope)
            tried = [self._try(sample.point + multiple * step) for multiple in _MULTIPLES[:2]]
            if min(found for _, found in tried) >= margin:
                tried += [self._try(sample.point + multiple * step) for multiple in _MULTIPLES[2:]]
            nearest, least = min(tried, key=lambda pair: pair[1])
            if least >= margin:
                return
            sample, margin = nearest, least

    def _polish(self, steps: int) -> None:
        """Newton's method on one element at a time. Each rounds in its own way, so one may hit a pole."""
        if self.goal.move is not Move.HIT and not 0 <= self._least < 1e-3:
            return
        for _ in range(steps):
            if (slope := self._slope(self.best)) is None:
                return
            point, k = self.best.point.copy(), self.guesser.rng.choice(np.flatnonzero(slope))
            point[k] += self._least / slope[k] * self.guesser.rng.choice([1, 1, 2, 0.7])
            self._try(point)

    def _wander(self, steps: int) -> None:
        """Keep each random change that does no worse. This needs no slope."""
        for _ in range(steps):
            self._try(self.guesser.changed(self.best.point))
