"""The host build: indexing in both sources, the search for a compiler, and the cache."""

import os

import numpy as np
import pytest
from kernel_builds import BY_SYMBOL, launch

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.kernels import backend, host
from graphopt.kernels.cache import load_compiled
from graphopt.kernels.choice import require_backend
from graphopt.kernels.structured import backward
from graphopt.kernels.table import FLOAT32

RELU = BY_SYMBOL["relu_forward_float32"]


@pytest.mark.parametrize("language", ["cuda", "metal"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_any_length_and_alignment_is_covered_and_not_overrun(language, dtype, monkeypatch):
    monkeypatch.setattr("graphopt.kernels.backend.METAL_PIECE_BYTES", 1024)
    backend = host.open_backend(language)
    x, gradient = np.random.default_rng(0).normal(size=(2, 4200)).astype(dtype)
    for count in (1, 3, 4, 7, 8, 9, 255, 256, 257, 2048, 4099):
        for start in (0, 1, 8):
            part, out = slice(start, start + count), np.full(x.size, 77, dtype)
            expected = out.copy()
            expected[part] = np.where(x > 0, gradient, 0)[part]
            backward("relu", gradient[part], x[part], out=out[part], backend=backend)
            assert np.array_equal(out, expected)


def test_a_small_cuda_grid_strides_over_the_rest():
    x = np.full(9001, -1, np.float32)
    launch(RELU, *[x.ctypes.data] * 3, x.size, (0, 0), blocks=2)
    assert not x.any()
    assert backend.cuda_blocks(1 << 45, FLOAT32) == 2**31 - 1


def test_cuda_indices_have_64_bits():
    """Runs only the last block over 2**35 elements, with the address shifted so that it lands on an array."""
    count, x = 1 << 35, np.full(4 * backend.THREADS, -1, np.float32)
    start = (x.ctypes.data - 4 * (count - x.size)) % 2**64
    launch(RELU, start, start, start, count, (0, 0), only=backend.cuda_blocks(count, FLOAT32) - 1)
    assert not x.any()


@pytest.mark.parametrize(
    "line",
    [
        "double f(double x);",
        "float f(float x) { return x * 0.1; }",
        "float f(float x) { return metal::erf(x); }",
        "float f(float x) { return expm1f(x); }",
        "kernel void f(unsigned i [[thread_index]]) {}",
    ],
)
def test_the_metal_shim_rejects_what_metal_lacks(line):
    with pytest.raises(CannotVerifyError, match="cannot build the kernels"):
        host.build_library(host.find_compiler(), host.host_source("metal", ()) + line)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "", "CXX": ""}, r"no C\+\+ compiler \(looked for c\+\+"),
        ({"CXX": "no-such-compiler -O2"}, "CXX names 'no-such-compiler -O2'"),
        ({"CXX": "'c++"}, "CXX is not a command"),
    ],
)
def test_a_missing_compiler_is_named(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    require_backend("auto")
    with pytest.raises(CannotVerifyError, match=message):
        require_backend("host")


def test_an_unknown_backend_is_a_usage_error():
    with pytest.raises(UsageError, match="choose from auto, cuda, metal, host"):
        require_backend("vulkan")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return []


def cached(builds, key="a"):
    def build(path):
        builds.append(key)
        path.write_text(key * 9)

    return load_compiled([key], ".so", build, lambda path: path.read_text())


def test_the_cache_builds_each_key_once(builds):
    assert [cached(builds, key) for key in "aba"] == ["a" * 9, "b" * 9, "a" * 9]
    assert builds == ["a", "b"]


def test_a_damaged_entry_is_rebuilt(builds, tmp_path):
    cached(builds)
    next(tmp_path.rglob("*.so")).write_text("a")
    assert [cached(builds), cached(builds)] == ["a" * 9] * 2
    assert len(builds) == 2


def test_a_cache_that_cannot_be_made_is_done_without(builds, tmp_path):
    (tmp_path / "graphopt").write_text("")
    assert cached(builds) == "a" * 9


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_cache_that_others_can_write_is_not_trusted(builds, tmp_path):
    cached(builds)
    (tmp_path / "graphopt" / "kernels").chmod(0o777)
    cached(builds)
    assert len(builds) == 2
