"""Run graphopt's checks on models in ONNX's text form, in one worker that all tests share."""

import atexit
from contextlib import nullcontext
from functools import cache

from models import parse

from graphopt.formats.onnx.read import from_proto
from graphopt.parity.check import compare_models
from graphopt.parity.releases import Release
from graphopt.parity.soundness import check_model
from graphopt.parity.verdict import Settings
from graphopt.runtimes.runtime import Runtime


@cache
def shared_runtime():
    runtime = Runtime().__enter__()
    atexit.register(runtime.__exit__)
    return runtime


def model(text, **keywords):
    return from_proto(parse(text, **keywords))


def compare(a, b, **settings):
    return compare_models(a, b, Settings(**settings), shared_runtime())


def check(a, **settings):
    return check_model(a, Settings(**settings), shared_runtime())


def old_release(worker=None):
    """It stands here, where the worker can import it."""
    return Release("1.24.4")


def share_the_worker(monkeypatch):
    """Make the public API use the shared worker, and not start one for each call."""
    monkeypatch.setattr("graphopt.checking.Runtime", lambda settings: nullcontext(shared_runtime()))
