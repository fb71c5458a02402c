"""Does every value of the corpus' models keep to its range? benchmarks/corpus.py builds them.

`python tests/support/corpus_ranges.py DIR [NAME ...]`
"""

import sys
from pathlib import Path

import numpy as np
from random_ranges import first_escape

from graphopt.formats.files import open_source
from graphopt.formats.format import load
from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.inference import infer

#: Any other input keeps the numbers that it was saved with, and has their range.
VARIED = {"pixel_values": (-3, 3), "input_features": (-2, 2)}


def fault(path):
    model = load(open_source(path))
    inline_functions(model)
    infer(model)
    saved, rng = dict(np.load(path.with_suffix(".0.npz"))), np.random.default_rng(0)
    bounds = {name: VARIED.get(name, (float(x.min()), float(x.max()))) for name, x in saved.items()}
    feeds = [{name: np.clip(x, *bounds[name]).astype(x.dtype) for name, x in saved.items()}]
    for name in VARIED.keys() & saved.keys():
        x = saved[name]
        feeds += [
            saved | {name: rng.choice(ends, x.shape).astype(x.dtype)}
            for ends in (VARIED[name], VARIED[name][1:])
        ]
    with np.errstate(all="ignore"):
        return first_escape(model, bounds, feeds)


if __name__ == "__main__":
    folder, *names = sys.argv[1:]
    paths = [Path(folder, f"{name}.onnx") for name in names] or sorted(Path(folder).glob("*.onnx"))
    faults = []
    for path in paths:
        faults.append(fault(path))
        print(f"{path.stem}: {faults[-1] or 'every value kept to its range'}", flush=True)
    sys.exit(any(faults))
