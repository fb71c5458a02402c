"""Give several models the same inputs, and let them take turns in a runtime."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from graphopt.errors import CannotVerifyError, ModelError, UsageError
from graphopt.formats.files import Source, open_source
from graphopt.formats.format import load
from graphopt.formats.onnx.save import save
from graphopt.graph.ir import Model
from graphopt.options import Options
from graphopt.parity.inputs import Inputs
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.verdict import Feed, Settings
from graphopt.rewrites.interface import pin_dimensions
from graphopt.runtimes.executor import executor_for
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.settings import RunSettings
from graphopt.runtimes.targets.drivers import DRIVERS
from graphopt.runtimes.targets.running import AbsentError, running
from graphopt.runtimes.targets.table import target_named
from graphopt.runtimes.worker import thread_count
from graphopt.timing.figures import ROUNDS, Figures, figures_of
from graphopt.timing.rounds import Entrant, Round, operator_shares, timed

_QUICK_ROUNDS, _QUICK_SECONDS = 3, 0.05


@dataclass(frozen=True, slots=True)
class Race:
    runtime: str
    release: str
    #: 0 leaves it to the runtime.
    threads: int
    are_inputs_given: bool
    #: For each input set, the shape of each input.
    shapes: list[dict[str, tuple[int, ...]]]
    models: list[Figures]


def race(
    paths: Sequence[str], options: Options, threads: int, seconds: float, progress: Callable[[str], None]
) -> Race:
    """`seconds` is how long each model is timed in all. Only one is loaded at a time."""
    target = target_named(options.target or "onnxruntime")
    if target.runtime != "onnxruntime" and (options.provider or options.custom_ops):
        raise UsageError(f"--provider and --custom-ops apply to onnxruntime, not to {target.runtime}")
    if options.inputs and (options.dim or options.shape):
        raise UsageError(
            "--dim and --shape set the sizes of generated inputs, so they do not go with --inputs"
        )
    settings = RunSettings(options.seed, options.provider, tuple(map(Path, options.custom_ops)))
    sources = [*map(open_source, paths)]
    models = [*map(_read, sources)]
    try:
        with running(target, settings) as there:
            release = there.release
    except AbsentError as error:
        raise UsageError(f"{error} Nothing can be timed.") from None
    progress("Preparing the inputs")
    given: list[Path | Feed] = [each if isinstance(each, Mapping) else Path(each) for each in options.inputs]
    feeds = given or [_generated(models, options, settings)]
    entrants = [_entrant(source, model, feeds) for source, model in zip(sources, models, strict=True)]
    threads = 1 if target.runtime == "tract" else threads
    count, rounds = threads or thread_count(), [list[Round]() for _ in sources]
    for turn in range(ROUNDS):
        progress(f"Timing, round {turn + 1} of {ROUNDS}")
        for k in range(len(sources))[:: -1 if turn % 2 else 1]:  # so that a drift favours none
            with _worker(target.runtime, sources[k], settings) as worker:
                rounds[k].append(
                    worker.call(timed, target.runtime, entrants[k], settings, count, seconds / ROUNDS)
                )
    figures = []
    for k, source in enumerate(sources):
        shares: dict[str, float] = {}
        if target.runtime == "onnxruntime":
            progress(f"Profiling {source.name}")
            with _worker(target.runtime, source, settings) as worker:
                shares = worker.call(operator_shares, entrants[k], settings, count)
        figures.append(figures_of(source.name, rounds[k], rounds[0] if k else None, shares))
    shapes = [
        {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)} for feed in entrants[0].feeds
    ]
    return Race(target.runtime, release, threads, bool(options.inputs), shapes, figures)


def quick_speed(models: Sequence[Model], runtime: str, feed: Feed, settings: RunSettings) -> float | None:
    """How many times as fast as the first model the second is, from a few short rounds.

    None if one cannot run.
    """
    if runtime not in DRIVERS:
        return None
    settings = RunSettings(settings.seed, settings.provider, settings.custom_ops)
    with (
        tempfile.TemporaryDirectory(prefix="graphopt-", ignore_cleanup_errors=True) as folder,
        Runtime(settings) as worker,
    ):
        entrants = [
            Entrant(
                str(save(model, Path(folder, f"{k}.onnx"), None).path),
                tuple(p.name for p in model.graph.output_ports),
                [feed],
            )
            for k, model in enumerate(models)
        ]
        try:
            turns = [
                [worker.call(timed, runtime, each, settings, 1, _QUICK_SECONDS) for each in entrants]
                for _ in range(_QUICK_ROUNDS)
            ]
        except RunError:
            return None
    return statistics.median(min(first.seconds) / min(second.seconds) for first, second in turns)


def _read(source: Source) -> Model:
    """Reading it first also refuses weight files that lie outside its folder."""
    model = load(source)
    if model.format != "onnx" or source.is_text or source.owner:
        raise UsageError(
            f"runtimes load binary ONNX files; write {source.name} as one with "
            "`graphopt rewrite -o MODEL.onnx`"
        )
    return model


def _generated(models: Sequence[Model], options: Options, run: RunSettings) -> Feed:
    """Inputs that the first model runs on in onnxruntime, in the sizes that the others are pinned to."""
    settings = Settings(run.seed, run.provider, run.custom_ops)
    pin_dimensions(first := models[0].clone(), options.shape, options.dim)
    others = [port for model in models[1:] for port in model.graph.input_ports]
    with Runtime(run) as runtime:
        try:
            return Inputs(executor_for(first, runtime), settings, also=others).ordinary(sparing=True)[0].feed
        except CannotVerifyError as error:
            raise UsageError(
                f"the first model runs on no generated inputs ({error}); give --inputs"
            ) from None


def _entrant(source: Source, model: Model, feeds: Sequence[Path | Feed]) -> Entrant:
    try:
        fitted = [given_feed(feed, model.graph.input_ports) for feed in feeds]
    except UsageError as error:
        if isinstance(feeds[0], Path):
            raise UsageError(f"{source.name}: {error}") from None
        raise UsageError(f"{source.name} does not take the same inputs as the first model") from None
    # Not the resolved path: weight files lie beside the name that the user gave.
    return Entrant(str(Path(source.name).absolute()), tuple(p.name for p in model.graph.output_ports), fitted)


@contextmanager
def _worker(name: str, source: Source, settings: RunSettings) -> Iterator[Runtime]:
    with Runtime(settings) as worker:
        worker.engine = name
        try:
            yield worker
        except RunError as error:
            raise ModelError(f"{name} cannot run {source.name}: {error}") from None
