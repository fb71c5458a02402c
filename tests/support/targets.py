"""Real runtimes and made-up tables, for the tests of `--target`."""

import atexit
import os
import sys
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from asking import Asked
from models import run

from graphopt.runtimes.targets import table
from graphopt.runtimes.targets.drivers import DRIVERS

REAL = ("openvino", "tract", "opencv", "onnxruntime:1.17")


@cache
def real(name):
    """The runtime that a table describes. An older onnxruntime lives in an environment of its own."""
    runtime = name.partition(":")[0]
    python = os.environ.get("GRAPHOPT_OLD_ONNXRUNTIME") if ":" in name else find_spec(DRIVERS[runtime].module) and sys.executable  # fmt: skip
    if not python:
        pytest.skip(f"needs {name}; see CONTRIBUTING.md")
    asked = Asked(runtime, python)
    atexit.register(asked.__exit__)
    if table.release_of(asked.release) != table.release_of(table.target_named(name).limits.release):
        pytest.skip(f"needs the release of {runtime} that its table describes")
    return asked


def is_right_in(name, original, model, feed):
    results = real(name).run(model.SerializeToString(), [port.name for port in model.graph.output], [feed])
    return not isinstance(results, str) and all(
        want.size == got.size and np.allclose(got.ravel(), want.ravel(), rtol=1e-3, atol=1e-4)
        for want, got in zip(run(original, **feed), results[0], strict=True)
    )


def use_table(monkeypatch, name, **faults):
    """Let `--target NAME` mean its table with these operators' faults. An operator that has None is missing."""
    known = table.target_named(name)
    listed = {op: found for op, found in (known.faults | faults).items() if found is not None}
    monkeypatch.setattr(table, "target_named", lambda given: replace(known, faults=listed))
