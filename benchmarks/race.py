"""Race graphopt against its peers on a folder of models, each tool as a whole process.

    python benchmarks/race.py [--dir DIR] [--tools a,b] [--runs N] [--latency] [--json FILE] [NAME ...]

A model is NAME.onnx with input sets NAME.K.npz. Each tool rewrites it with its defaults and
its own parity check off (graphopt+check leaves it on). The result is then judged here,
independently of the tool: it must pass the ONNX checker, keep the interface, and give the
original's outputs on every input set, within 1e-4 or four times the original's own rounding noise.
Node counts include subgraphs and called functions and leave out Constant nodes.
The peers come with the `bench` extra. `graphopt` is taken from PATH.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from corpus import DEFAULT_DIR

ONNXSCRIPT = (
    "import sys, onnx_ir as ir, onnxscript.optimizer as o;"
    "ir.save(o.optimize(ir.load(sys.argv[1])), sys.argv[2])"
)
ONNXOPTIMIZER = (
    "import sys, onnx, onnxoptimizer as o; onnx.save(o.optimize(onnx.load(sys.argv[1])), sys.argv[2])"
)
TOOLS = {
    "graphopt": lambda a, b: ["graphopt", "rewrite", a, "-o", b, "--no-verify"],
    "graphopt+check": lambda a, b: ["graphopt", "rewrite", a, "-o", b],
    "graphopt@23": lambda a, b: ["graphopt", "rewrite", a, "-o", b, "--no-verify", "--opset", "23"],
    "graphopt+withhold": lambda a, b: [*TOOLS["graphopt"](a, b), "--select", "default,withhold-shapes"],
    "onnxslim": lambda a, b: ["onnxslim", a, b],
    "onnxsim": lambda a, b: ["onnxsim", a, b, "--no-certify"],
    "onnxscript": lambda a, b: [sys.executable, "-c", ONNXSCRIPT, a, b],
    "onnxoptimizer": lambda a, b: [sys.executable, "-c", ONNXOPTIMIZER, a, b],
    "copy": lambda a, b: ["cp", a, b],  # the floor for time, and the unoptimized baseline
}
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
METER = (
    "import os, sys, time; t = time.perf_counter();"
    "_, status, use = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0);"
    "print(); print(status, time.perf_counter() - t, use.ru_maxrss / 1024)"
)


def measure(command, limit_s=600):
    """Wall seconds and peak MiB of one run."""
    done = subprocess.run(
        ["timeout", str(limit_s), sys.executable, "-S", "-c", METER, *command],
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 124:
        raise RuntimeError(f"no result in {limit_s} s")
    figures = done.stdout.splitlines()[-1].split() if done.returncode == 0 else ["1"]
    if figures[0] != "0":
        raise RuntimeError((done.stderr.strip().splitlines() or ["failed"])[-1])
    return float(figures[1]), float(figures[2])


def count_nodes(path):
    model = onnx.load(path, load_external_data=False)
    functions = {(f.domain, f.name): f for f in model.functions}

    def count(nodes):
        total = 0
        for node in nodes:
            called = functions.get((node.domain, node.op_type))
            total += count(called.node) if called else node.op_type != "Constant"
            total += sum(count(a.g.node) for a in node.attribute if a.HasField("g"))
        return total

    return count(model.graph.node)


def session(path, level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL, threads=0):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = level
    options.log_severity_level = 4
    return ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def interface(runner):
    return [[(v.name, v.type) for v in side] for side in (runner.get_inputs(), runner.get_outputs())]


def declared_shapes(path):
    """graphopt promises to keep these as written. The peers do not, and are not held to it."""
    graph = onnx.load(path, load_external_data=False).graph
    weights = {t.name for t in graph.initializer}
    return [
        (v.name, v.type.tensor_type.shape) for v in [*graph.input, *graph.output] if v.name not in weights
    ]


def mismatch(want, got, tolerance):
    """Why two outputs differ, or None. Float error is relative to the largest expected value."""
    if isinstance(want, list):
        if len(want) != len(got):
            return "sequence length"
        return next(filter(None, (mismatch(w, g, tolerance) for w, g in zip(want, got, strict=True))), None)
    if want.shape != got.shape or want.dtype != got.dtype:
        return f"{want.dtype}{want.shape} became {got.dtype}{got.shape}"
    if want.dtype.kind != "f":
        return None if np.array_equal(want, got) else "values differ"
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return "NaN or Inf moved"
    want, got = want[finite].astype(np.float64), got[finite].astype(np.float64)
    error = np.abs(want - got).max(initial=0) / (np.abs(want).max(initial=0) or 1)
    return f"error {error:.1e}" if error > tolerance else None


def loudness(outputs):
    """What is still stable in a model whose values are swamped by rounding noise.

    Noise alone moves it too, by about a quarter on Kokoro, so it catches only a gross fault.
    """
    return [np.sqrt(np.mean(np.square(x), keepdims=True)) for x in outputs]


def judge(path, wanted_interface, feeds, expected, tolerance):
    onnx.checker.check_model(str(path))
    runner = session(path)
    if interface(runner) != wanted_interface:
        return "interface changed"
    for feed, want in zip(feeds, expected, strict=True):
        got = runner.run(None, feed)
        if why := mismatch(want, got, tolerance) or (
            tolerance > 0.5 and mismatch(loudness(want), loudness(got), 0.6)
        ):
            return why
    return "ok" if tolerance < 1e-2 else f"ok (the original amplifies rounding: tolerance {tolerance:.1g})"


def latency_ratio(path, original, feed):
    """Inference time over the original's, run in turn, with onnxruntime's own optimizations on.

    Two sessions of one file can differ by 3%, so a slow result gets up to three fresh pairs.
    """

    def seconds(runner):
        start = time.perf_counter()
        runner.run(None, feed)
        return time.perf_counter() - start

    ratios = []
    while len(ratios) < 3 and min(ratios, default=2) > 1.02:
        new, old = (
            session(p, ort.GraphOptimizationLevel.ORT_ENABLE_ALL, threads=1) for p in (path, original)
        )
        ratios.append(statistics.median([seconds(new) / seconds(old) for _ in range(21)][2:]))
    return min(ratios)


def rounding_noise(path, feeds, expected):
    """How far the original's own outputs move when its float32 weights move by about two steps."""
    model, rng = onnx.load(path), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 8:
            values = onnx.numpy_helper.to_array(tensor)
            nudged = values * (1 + np.float32(2**-22) * rng.integers(-1, 2, values.shape, np.int8))
            tensor.CopyFrom(onnx.numpy_helper.from_array(nudged, tensor.name))
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        onnx.save(model, file.name)
        runner = session(file.name)
    pairs = [
        pair
        for feed, want in zip(feeds, expected, strict=True)
        for pair in zip(want, runner.run(None, feed), strict=True)
    ]
    return max(
        (
            float(np.abs(a - b).max() / np.abs(a).max())
            for a, b in pairs
            if a.dtype.kind == "f" and a.shape == b.shape
        ),
        default=0,
    )


def race(model, tools, runs=1, latency=()):
    """One row a tool. `latency` names the tools whose results are timed in onnxruntime too."""
    feeds = [dict(np.load(p)) for p in sorted(model.parent.glob(f"{model.stem}.*.npz"))]
    if not feeds:
        raise SystemExit(f"{model} has no input sets")
    original = session(model)
    wanted, expected = interface(original), [original.run(None, feed) for feed in feeds]
    del original
    tolerance = max(1e-4, 4 * rounding_noise(model, feeds, expected))
    for tool in tools:
        row = {"model": model.stem, "tool": tool}
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "out.onnx")
            try:
                samples = [measure(TOOLS[tool](str(model), str(out))) for _ in range(runs)]
                row["seconds"], row["peak_mib"] = map(statistics.median, zip(*samples, strict=True))
                row["nodes"] = count_nodes(out)
                row["file_mib"] = sum(p.stat().st_size for p in Path(folder).iterdir()) / 2**20
                row["verdict"] = judge(out, wanted, feeds, expected, tolerance)
                if tool.startswith("graphopt") and declared_shapes(out) != declared_shapes(model):
                    row["verdict"] = "declared shapes changed"
                if tool in latency:
                    row["latency"] = latency_ratio(out, model, feeds[0])
            except Exception as error:  # any failure of a tool is that tool's result
                row["verdict"] = "FAILED: " + " ".join(str(error).split())[:160]
        yield row


def print_ratios(rows):
    """graphopt's figures over each peer's, and over the best peer's for each model, as geometric means."""
    results = {(row["tool"], row["model"]): row for row in rows if "nodes" in row}
    tools, models = (dict.fromkeys(key[k] for key in results) for k in (0, 1))
    peers = [tool for tool in tools if tool in ("onnxslim", "onnxsim", "onnxscript")]
    for ours in (tool for tool in tools if tool.startswith("graphopt") and peers):
        for label, group in (*((peer, [peer]) for peer in peers), ("the best peer", peers)):
            shared = [m for m in models if all((tool, m) in results for tool in (ours, *group))]
            means = {
                column: statistics.geometric_mean(
                    results[ours, m][column] / min(results[peer, m][column] for peer in group) for m in shared
                )
                for column in ("seconds", "peak_mib", "nodes")
                if shared
            }
            print(
                f"{ours} over {label}:", ", ".join(f"{column} {mean:.3f}" for column, mean in means.items())
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR)
    parser.add_argument("--tools", default=",".join(TOOLS))
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--latency", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    tools = [t for t in options.tools.split(",") if shutil.which(TOOLS[t]("", "")[0])]
    models = [options.dir / f"{n}.onnx" for n in options.names] or sorted(options.dir.glob("*.onnx"))
    columns = {"seconds": ".2f", "peak_mib": ".0f", "nodes": "d", "file_mib": ".1f", "latency": ".2f"}
    print(f"{'model':20}{'tool':16}" + "".join(f"{c:>11}" for c in columns) + "  verdict")
    rows, ours = [], [tool for tool in tools if tool.startswith("graphopt") and tool != "graphopt+check"]
    for model in models:
        for row in race(model, tools, options.runs, ours if options.latency else ()):
            cells = "".join(f"{format(row[c], f) if c in row else '-':>11}" for c, f in columns.items())
            print(f"{row['model']:20}{row['tool']:16}{cells}  {row['verdict']}", flush=True)
            rows.append(row)
    print_ratios(rows)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
