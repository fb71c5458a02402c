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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--inputs", type=Path, help="an .npz file; by default, random inputs of batch 1")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        guarded = Path(folder, "sanitized.onnx")
        report = graphopt.rewrite(arguments.model, guarded, sanitize_relu=True, verify=False)
        sessions = [open_session(path, arguments.threads) for path in (arguments.model, guarded)]
        given = np.load(arguments.inputs) if arguments.inputs else random_feed(sessions[0])
        feed = {port.name: given[port.name] for port in sessions[0].get_inputs()}
        clocks = {"wall": time.perf_counter, "CPU": time.process_time}
        times: dict[str, list[list[float]]] = {name: [[], []] for name in clocks}
        for turn in range(-3, arguments.rounds):  # the first three warm up
            for k in (turn % 2, 1 - turn % 2):
                starts = {name: clock() for name, clock in clocks.items()}
                sessions[k].run(None, feed)
                for name, clock in clocks.items() if turn >= 0 else ():
                    times[name][k].append(clock() - starts[name])
    guards = sum(count for name, count in report.rules.items() if name.startswith("sanitize-relu"))
    print(f"{arguments.model.name}: {guards} guards, onnxruntime {ort.__version__}, {arguments.threads} thread(s)")
    for name, (before, after) in times.items():
        ratios = [b / a for a, b in zip(before, after, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        medians = " -> ".join(f"{1000 * statistics.median(series):.1f} ms" for series in (before, after))
        print(f"{name:>4}: {medians}; ratio {middle:.3f} (quartiles {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
