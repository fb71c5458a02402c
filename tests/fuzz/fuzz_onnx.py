"""Fuzz the ONNX wire scanner, reader, rewrite and writer: `python tests/fuzz/fuzz_onnx.py -max_total_time=60`.

The traps and some random graphs are the seeds.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "support"))


def run(data, folder):
    import graphopt

    (path := Path(folder, "model.onnx")).write_bytes(data)
    try:
        graphopt.rewrite(path, Path(folder, "out.onnx"), verify=False)
    except graphopt.GraphoptError:
        return
    graphopt.rewrite(Path(folder, "out.onnx"), verify=False, dry_run=True, select="dead-code")


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["graphopt"]):
        import graphopt.commands  # noqa: F401
    import random_graphs
    import traps

    with tempfile.TemporaryDirectory() as scratch:
        (seeds := Path(scratch, "seeds")).mkdir()
        models = [traps.build(name)[0] for name in traps.CASES] + [
            random_graphs.random_model(k)[0] for k in range(60)
        ]
        for k, model in enumerate(models):
            (seeds / str(k)).write_bytes(model.SerializeToString())
        atheris.Setup([*sys.argv, "-max_len=12000", str(seeds)], lambda data: run(data, scratch))
        atheris.Fuzz()
