"""One round for one model: load it in a fresh worker, and time it there."""

import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.runtimes.session import default_session, run_session
from graphopt.runtimes.settings import Feed, RunSettings
from graphopt.runtimes.targets.drivers import DRIVERS
from graphopt.runtimes.targets.running import as_run_error, load_in
from graphopt.runtimes.worker import Worker

_FEWEST_RUNS, _MOST_RUNS, _PROFILED_RUNS = 2, 20_000, 4


@dataclass(frozen=True, slots=True)
class Entrant:
    path: str
    outputs: tuple[str, ...]
    feeds: Sequence[Feed]


@dataclass(frozen=True, slots=True)
class Round:
    load_seconds: float
    #: For each timed pass over the input sets: the mean time of one run.
    seconds: list[float]
    #: None where the system does not tell.
    peak_bytes: int | None


def timed(
    worker: Worker, runtime: str, entrant: Entrant, settings: RunSettings, threads: int, seconds: float
) -> Round:
    with as_run_error():
        DRIVERS[runtime].release()  # which imports the runtime
        start = time.perf_counter()
        run = load_in(runtime, entrant.path, entrant.outputs, settings, threads)

        def one_pass() -> float:
            start = time.perf_counter()
            for feed in entrant.feeds:
                run(feed)
            return (time.perf_counter() - start) / len(entrant.feeds)

        # Some runtimes compile on the first run, and onnxruntime plans its memory on the second.
        one_pass()
        loaded = time.perf_counter() - start
        one_pass()
        found, end = list[float](), time.perf_counter() + seconds
        while len(found) < _FEWEST_RUNS or (time.perf_counter() < end and len(found) < _MOST_RUNS):
            found.append(one_pass())
    return Round(loaded, found, _peak_bytes())


def _peak_bytes() -> int | None:
    if sys.platform == "linux":
        # There, `getrusage` would count the parent's memory from before the worker began.
        found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text("utf-8", "replace"))
        return int(found[1]) * 1024 if found else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None


def operator_shares(
    worker: Worker, entrant: Entrant, settings: RunSettings, threads: int
) -> dict[str, float]:
    """Each operator's share of the time, by onnxruntime's profiler.

    These are the nodes after its own fusions.
    """
    with tempfile.TemporaryDirectory(prefix="graphopt-") as folder:
        session = default_session(entrant.path, settings, threads, True, {}, str(Path(folder, "profile")))
        for feed in [*entrant.feeds] * _PROFILED_RUNS:
            run_session(session, [*entrant.outputs], feed)
        events = json.loads(Path(session.end_profiling()).read_text("utf-8", "replace"), strict=False)
    first, spent = next(event for event in events if event["name"] == "model_run"), Counter[str]()
    for event in events:
        is_kernel = event["name"].endswith("_kernel_time") and event["ts"] > first["ts"] + first["dur"]
        # The time of a node with a subgraph is that of the nodes in it, which are listed too.
        if is_kernel and (op := event["args"]["op_name"]) not in ("If", "Loop", "Scan"):
            spent[op] += event["dur"]
    return {op: each / (spent.total() or 1) for op, each in spent.most_common()}
