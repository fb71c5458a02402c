"""`--range` and `finite` for exported programs."""

import numpy as np
import torch
from programs import export, in_process  # noqa: F401

import graphopt


def test_a_program_gets_each_answer(tmp_path):
    path = export(tmp_path / "log.pt2", lambda x: (x + 1).log(), torch.full((2, 8), -7.0))
    name = "inputs_0"
    assert graphopt.verify(path, range={name: (0, 9)}).finite == "proved"  # its sample lies outside
    report = graphopt.verify(path, range={name: (-1, 9)}, save_inputs=tmp_path / "x.npz")
    assert (report.finite, report.node) == ("refuted", "log") and "clamp" in report.reason
    assert np.load(tmp_path / "x.npz")[name].min() == -1
    assert graphopt.verify(path, inputs={name: np.ones((2, 8))}).finite == "unknown"


def test_regions_of_a_program_keep_to_proved_ranges(tmp_path):
    first = export(tmp_path / "a.pt2", lambda x: x.exp().nan_to_num().tanh(), torch.ones(2, 8))
    second = export(tmp_path / "b.pt2", lambda x: x.exp().tanh(), torch.ones(2, 8))
    assert graphopt.verify(first, second, range={"inputs_0": (-3, 3)}).status == "verified"
    assert graphopt.verify(first, second).status == "mismatch"
