"""What the rounds say of a model, and whether it differs from the first by more than the noise."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from graphopt.timing.rounds import Round

ROUNDS = 8
#: Student's t at 99%, two-sided, for so many rounds.
_T = 3.5
#: A smaller difference is never called one, however steady the rounds are.
_LEAST_NOISE = 0.03


@dataclass(frozen=True, slots=True)
class Comparison:
    #: How many times as fast as the first model, and the interval that the true figure lies in.
    speed: float
    low: float
    high: float
    verdict: Literal["faster", "slower", "within the noise"]


@dataclass(frozen=True, slots=True)
class Figures:
    model: str
    #: The median time of a run, and the times that a tenth of the runs stay below and above.
    seconds: float
    low: float
    high: float
    runs: int
    #: The time to load the model and run it once.
    load_seconds: float
    peak_bytes: int | None
    #: Each operator's share of the time, the slowest first.
    operators: Mapping[str, float]
    comparison: Comparison | None


def compared(first: Sequence[float], other: Sequence[float]) -> Comparison:
    """From each round's median. Runs within one process are too much alike to show the noise."""
    logs = [math.log(a / b) for a, b in zip(first, other, strict=True)]
    mean, margin = (
        statistics.mean(logs),
        max(_T * statistics.stdev(logs) / math.sqrt(len(logs)), _LEAST_NOISE),
    )
    verdict: Literal["faster", "slower", "within the noise"]
    verdict = "faster" if mean > margin else "slower" if mean < -margin else "within the noise"
    return Comparison(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin), verdict)


def figures_of(
    model: str, rounds: Sequence[Round], first: Sequence[Round] | None, operators: Mapping[str, float]
) -> Figures:
    times = [seconds for each in rounds for seconds in each.seconds]
    tenths, peaks = (
        statistics.quantiles(times, n=10, method="inclusive"),
        [each.peak_bytes for each in rounds],
    )
    return Figures(
        model,
        tenths[4],
        tenths[0],
        tenths[-1],
        len(times),
        statistics.median(each.load_seconds for each in rounds),
        max(filter(None, peaks), default=None),
        operators,
        None if first is None else compared(_medians(first), _medians(rounds)),
    )


def _medians(rounds: Sequence[Round]) -> list[float]:
    return [statistics.median(each.seconds) for each in rounds]
