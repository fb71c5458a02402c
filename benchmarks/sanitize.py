"""What --sanitize-relu costs: a model's latency in onnxruntime with and without it, measured in turn.

python benchmarks/sanitize.py MODEL.onnx [--inputs FILE.npz] [--rounds 60] [--threads 1]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

import graphopt


def open_session(path: Path, threads: int) -> ort.InferenceSession:
    """With onnxruntime's own optimizations on, as a deployed model has them."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # The threads of the idle session would otherwise take time from the one that runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def random_feed(session: ort.InferenceSession) -> dict[str, np.ndarray]:
    rng, feed = np.random.default_rng(0), {}
    for port in session.get_inputs():
        if port.type != "tensor(float)":
            raise SystemExit(f"the input {port.name!r} is not float32; give --inputs")
        shape = [size if isinstance(size, int) else 1 for size in port.shape]
        feed[port.name] = rng.standard_normal(shape, np.float32)
    return feed


def measure(sessions: dict, feed: dict, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Seconds by clock and by model. Each round runs every model once, in an order that rotates."""
    clocks, names = {"wall": time.perf_counter, "CPU": time.process_time}, [*sessions]
    times: dict[str, dict[str, list[float]]] = {clock: {name: [] for name in names} for clock in clocks}
    for turn in range(-3, rounds):  # the first three warm up
        for name in np.roll(names, turn).tolist():
            starts = {clock: read() for clock, read in clocks.items()}
            sessions[name].run(None, feed)
            for clock, read in clocks.items() if turn >= 0 else ():
                times[clock][name].append(read() - starts[clock])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--inputs", type=Path, help="an .npz file; by default, random inputs of batch 1")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = {"original": arguments.model} | {
            name: Path(folder, name) for name in ("rewritten", "sanitized")
        }
        graphopt.rewrite(arguments.model, paths["rewritten"], verify=False)
        report = graphopt.rewrite(arguments.model, paths["sanitized"], sanitize_relu=True, verify=False)
        sessions = {name: open_session(path, arguments.threads) for name, path in paths.items()}
        given = np.load(arguments.inputs) if arguments.inputs else random_feed(sessions["original"])
        times = measure(sessions, {name: given[name] for name in given}, arguments.rounds)
    guards = sum(count for name, count in report.rules.items() if name.startswith("sanitize-relu"))
    print(f"{guards} guards; onnxruntime {ort.__version__}, threads: {arguments.threads}")
    for clock, series in times.items():
        print(f"{clock} time, sanitized: {1000 * statistics.median(series['sanitized']):.1f} ms")
        for name in ("original", "rewritten"):
            ratios = [b / a for a, b in zip(series[name], series["sanitized"], strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            print(
                f"  {middle:.3f} times the {name} model's {1000 * statistics.median(series[name]):.1f} ms "
                f"(quartiles {low:.3f} to {high:.3f})"
            )


if __name__ == "__main__":
    main()
