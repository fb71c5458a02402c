"""A stand-in for the prover, which runs in the worker and does what a rule's name says."""

import os
import time

import numpy as np
import pytest
from models import parse

from graphopt import self_test
from graphopt.errors import CannotVerifyError
from graphopt.proofs import workers
from graphopt.proofs.counterexample import Counterexample
from graphopt.rewrites.standings import Standing


def prove(worker, packed, seconds):
    _, name, topic, _ = packed
    if name == "crash":
        os._exit(7)
    if name == "hang":
        time.sleep(600)
    if name == "error":
        raise CannotVerifyError("it gave up")
    if name.startswith("wrong"):
        left, right = (parse(f"(float[1] x) => (float[1] y) {{ y = {op}(x) }}") for op in ("Abs", "Relu"))
        feed = {"x": np.float32([-1])}
        return Counterexample(
            "counterexample: x = -1", left.SerializeToString(), right.SerializeToString(), feed
        )
    return Standing("bounded" if name == "small" else "proved", f"{topic} in {seconds:g} s")


@pytest.fixture
def fake_prover(monkeypatch):
    monkeypatch.setattr(workers, "_prove", prove)
    for module in (workers, self_test):
        monkeypatch.setattr(module, "has_solver", lambda: True)
