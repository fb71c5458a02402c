"""Marks for tests that need a later release than the oldest supported, or a feature of the system."""

import os
import tempfile
from pathlib import Path

import onnx
import onnxruntime
import pytest


def _at_least(package, release):
    return [*map(int, package.__version__.split(".")[:2])] >= [*map(int, release.split("."))]


def has_onnx(release):
    return _at_least(onnx, release)


def has_onnxruntime(release):
    return _at_least(onnxruntime, release)


def needs_onnx(release, why):
    return pytest.mark.skipif(not has_onnx(release), reason=f"needs onnx {release}: {why}")


def needs_onnxruntime(release, why):
    return pytest.mark.skipif(not has_onnxruntime(release), reason=f"needs onnxruntime {release}: {why}")


def _can_link():
    """Windows lets only some users make symbolic links."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to("target")
        except OSError:
            return False
    return True


#: Opset 24, or 23 where onnxruntime does not know that.
RECENT_OPSET = 24 if has_onnxruntime("1.24") else 23
needs_narrow_arrays = needs_onnx("1.19", "it makes tensors from the arrays of ml_dtypes")
needs_links = pytest.mark.skipif(not _can_link(), reason="needs symbolic links")
needs_posix = pytest.mark.skipif(
    os.name != "posix", reason="needs POSIX terminals, signals, pipes or permissions"
)
