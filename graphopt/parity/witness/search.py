"""Send rounds of the search to the worker, and confirm what they find."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.ranges.analysis import Analysis
from graphopt.parity.nan_sources import find_nan_sources
from graphopt.parity.summary import summary_of
from graphopt.parity.witness.guesses import Guesser
from graphopt.parity.witness.plan import hints_of, plan_for
from graphopt.parity.witness.probe import Symptoms
from graphopt.parity.witness.rounds import Round, play
from graphopt.parity.witness.space import Space, space_of
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.ort_executor import OrtExecutor, is_huge
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.settings import Feed

#: A small model makes this many runs in a few seconds, and more of them rarely find anything.
MAX_RUNS = 30_000
#: The runs of the first round on each input set. Later rounds are longer.
_FIRST_ROUND = 2_000
_MAX_CRASHES = 3
#: Seconds past the limit, after which a request is taken to hang.
_GRACE = 5.0


def find_witness(
    executor: Executor,
    analysis: Analysis,
    bounds: Mapping[str, tuple[float, float]],
    feeds: Sequence[Feed],
    seconds: float,
    seed: int,
    runs: int = MAX_RUNS,
) -> Feed | None:
    """An input set within `bounds` on which the executor's model makes a harmful NaN or Inf, if one is found.

    `feeds` give the shapes, and the inputs that have no bounds. The search ends after `seconds` or `runs`.
    """
    deadline = time.monotonic() + seconds
    spaces = [space for feed in feeds if (space := space_of(feed, executor.inputs, bounds))]
    if not spaces or seconds <= 0:
        return None
    in_pieces = isinstance(executor, OrtExecutor) and is_huge(executor.model)
    search = _guess_slowly if in_pieces else _play_rounds
    witness = None
    with contextlib.suppress(CannotVerifyError):
        for witness in search(executor, analysis, spaces, deadline, seed, runs):  # noqa: B007 - the last is the best
            pass
    with contextlib.suppress(CannotVerifyError):
        executor.runtime.unload()
    return witness


def _play_rounds(
    executor: Executor, analysis: Analysis, spaces: Sequence[Space], deadline: float, seed: int, runs: int
) -> Iterator[Feed]:
    """Yield a witness whose failure shows in no output, if that is found first, and then one whose does."""
    runtime, plan = executor.runtime, plan_for(executor, analysis, spaces)
    dismissed: set[tuple[Symptoms, bool]] = set()
    crashes, has_witness = 0, False
    for count, space in enumerate(itertools.cycle(spaces)):
        if runs <= 0 or time.monotonic() >= deadline or crashes >= _MAX_CRASHES:
            return
        length = min(runs, _FIRST_ROUND << 2 * min(count // len(spaces), 8))
        try:
            with _ending_by(deadline, runtime):
                if plan.watcher.program and not plan.watcher.torch:
                    runtime.load(plan.watcher.program)
                this = Round(
                    space, (abs(seed), count), length, deadline - time.monotonic(), frozenset(dismissed)
                )
                suspects, made = runtime.call(play, plan, this)
        except CrashError:
            crashes += 1
            continue
        if not made:
            return
        runs -= made
        for suspect in suspects:
            dismissed.add((suspect.symptoms, suspect.shows))
            if (suspect.shows or not has_witness) and _is_harmful(executor, suspect.feed, deadline):
                yield suspect.feed
                if suspect.shows:
                    return
                has_witness, runs = True, min(runs, _FIRST_ROUND)


def _guess_slowly(
    executor: Executor, analysis: Analysis, spaces: Sequence[Space], deadline: float, seed: int, runs: int
) -> Iterator[Feed]:
    """A huge model is never loaded whole, so there is time for a few guesses only."""
    guesser = Guesser(spaces[0], hints_of(analysis), np.random.default_rng(abs(seed)))
    pace = 0.0
    for point in itertools.islice(guesser.constants(), runs):
        if (started := time.monotonic()) + pace >= deadline:
            return
        if _is_harmful(executor, feed := spaces[0].feed(point), deadline):
            yield feed
            return
        pace = time.monotonic() - started


def _is_harmful(executor: Executor, feed: Feed, deadline: float) -> bool:
    try:
        with _ending_by(deadline, executor.runtime):
            model, summaries = executor.measure([feed], summary_of)
    except CannotVerifyError:
        return False
    sources = find_nan_sources([*model.graph.nodes], {value: each[0] for value, each in summaries.items()})
    return any(source.harmful for source in sources)


@contextlib.contextmanager
def _ending_by(deadline: float, runtime: Runtime) -> Iterator[None]:
    before = runtime.time_limit
    runtime.time_limit = min(before, max(deadline - time.monotonic(), 0) + _GRACE)
    try:
        yield
    finally:
        runtime.time_limit = before
