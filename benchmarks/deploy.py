"""Does a model run, and run right, in each target: as it is, and after `rewrite --target`?

    python benchmarks/deploy.py [--dir DIR] [--targets a,b] [--check] [NAME ...]
    python benchmarks/deploy.py --write-node-tests DIR

A case is NAME.onnx with input sets NAME.K.npz, as `corpus.py` and `layers.py` write them. A result is right
if each output is within 2e-3 of the largest value that onnxruntime gives for the original. Rewrites run
without the check, so the table alone decides. With `--check`, each case that was lowered or is not right is
rewritten again with it. For an older onnxruntime, set GRAPHOPT_OLD_ONNXRUNTIME to the Python of an
environment that has it.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from corpus import DEFAULT_DIR

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))

import node_cases
from asking import Asked

import graphopt
from graphopt.rewrites import catalog
from graphopt.rewrites.phases import Phase

PLAIN = {np.dtype(name) for name in ("float32", "int64", "int32", "uint8", "int8", "bool")}
LOWERINGS = {rewrite.name for rewrite in catalog.everything() if catalog.phase_of(rewrite) is Phase.LOWER}


def agrees(want, got):
    if want.size != got.size or (want.ndim > 1 and np.squeeze(want).shape != np.squeeze(got).shape):
        return False
    a, b = want.astype(float).ravel(), got.astype(float).ravel()
    slack = 2e-3 * abs(a[np.isfinite(a)]).max(initial=1e-3) * (want.dtype.kind == "f")
    return np.allclose(b, a, rtol=0, atol=slack, equal_nan=True)


class Case:
    def __init__(self, path, reference):
        self.path, self.feeds = (
            path,
            [dict(np.load(p)) for p in sorted(path.parent.glob(f"{path.stem}.*.npz"))],
        )
        self.outputs = [port.name for port in onnx.load(path, load_external_data=False).graph.output]
        self.wanted = reference.run(str(path), self.outputs, self.feeds, 600)

    def verdict(self, asked, path):
        results = asked.run(str(path), self.outputs, self.feeds, 600)
        if isinstance(results, str):
            return "refused"
        pairs = zip(self.wanted, results, strict=True)
        return "right" if all(len(a) == len(b) and all(map(agrees, a, b)) for a, b in pairs) else "wrong"

    def rewritten(self, asked, target, verify):
        """The report, if there is one, and what the runtime makes of the result."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                report = graphopt.rewrite(self.path, Path(folder, "out.onnx"), target=target, verify=verify)
            except graphopt.UsageError:
                return None, "not written"
            return report, self.verdict(asked, report.output) if report.output else "not written"


def measure(cases, target, checks):
    python = os.environ["GRAPHOPT_OLD_ONNXRUNTIME"] if ":" in target else sys.executable
    counts = Counter(cases=len(cases))
    with Asked(target.partition(":")[0], python) as asked:
        for case in cases:
            before, (report, after) = case.verdict(asked, case.path), case.rewritten(asked, target, False)
            counts.update([f"before {before}", f"after {after}", *["lost"] * (before == "right" != after)])
            line = f"{case.path.stem}: {before}, then {after}" * (after != "right")
            if checks and (after != "right" or LOWERINGS & report.rules.keys()):
                report, checked = case.rewritten(asked, target, True)
                counts[outcome := f"checked {report.status if report else 'error'} and {checked}"] += 1
                if outcome != "checked verified and right" and (report or after == "right"):
                    line = f"{case.path.stem}: {after}; {outcome}: {report and report.reason}"
            if line:
                print(line, file=sys.stderr, flush=True)
    print(f"{target}:", "; ".join(f"{name} {count}" for name, count in sorted(counts.items())), flush=True)


def write_node_tests(folder, reference):
    """Those on everyday types that onnxruntime gets right.

    As in a real model, only the first input varies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for case in node_cases.cases():
        feed, wanted = node_cases.feed_of(case), [*map(node_cases.plain, case.data_sets[0][1])]
        is_plain = all(
            isinstance(x, np.ndarray) and x.dtype in PLAIN and x.size for x in (*feed.values(), *wanted)
        )
        if (
            feed
            and is_plain
            and not any(word in case.name for word in ("training", "bernoulli", "random", "expanded"))
        ):
            model, feed = node_cases.with_constant_inputs(case.model, feed, keep=1)
            results = reference.run(
                model.SerializeToString(), [port.name for port in model.graph.output], [feed]
            )
            if not isinstance(results, str) and all(map(agrees, wanted, results[0])):
                onnx.save(model, path := folder / f"{case.name.removeprefix('test_')}.onnx")
                np.savez(path.with_suffix(".0.npz"), **feed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIR)
    parser.add_argument("--targets", default="openvino,tract,opencv")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--write-node-tests", type=Path, metavar="DIR")
    options = parser.parse_args()
    with Asked("onnxruntime") as reference:
        if options.write_node_tests:
            return write_node_tests(options.write_node_tests, reference)
        paths = [options.dir / f"{name}.onnx" for name in options.names] or sorted(options.dir.glob("*.onnx"))
        cases = [case for path in paths if not isinstance((case := Case(path, reference)).wanted, str)]
    for target in options.targets.split(","):
        measure(cases, target, options.check)


if __name__ == "__main__":
    main()
