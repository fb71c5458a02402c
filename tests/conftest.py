import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from graphopt.cli.main import run

os.environ["GRAPHOPT_TRACEBACK"] = "1"


@pytest.fixture
def encoder():
    return Path(__file__).parent.parent / "fixtures" / "encoder.onnx"


@pytest.fixture
def cli(capfd):
    """Run a command line in this process."""

    def call(*arguments):
        code = run([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call
