"""The CUDA source under NVRTC, and the launch code over a fake driver. Neither needs a GPU."""

import json
import re
import subprocess
import sys

import kernel_builds
import pytest

from graphopt.errors import CannotVerifyError
from graphopt.kernels import nvrtc
from graphopt.kernels.table import KERNELS

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")


@pytest.mark.parametrize("architecture", ["75", "90", "newest"])
def test_every_kernel_compiles(architecture):
    target = f"sm_{nvrtc.architectures()[-1] if architecture == 'newest' else architecture}"
    cubin = nvrtc.compiled(KERNELS, target)
    assert cubin.startswith(b"\x7fELF")
    assert [k.symbol for k in KERNELS if f".text.{k.symbol}\0".encode() not in cubin] == []


def test_kernels_move_128_bits_at_a_time_and_never_use_double():
    kernels = tuple(k for k in KERNELS if k.activation in ("relu", "gelu"))
    bodies = nvrtc.compiled(kernels, "compute_75").decode().split(".entry ")[1:]
    for kernel, body in zip(kernels, bodies, strict=True):
        wide = re.findall(r"(ld|st)\.global\.(?:v4\.[bfu]32|v2\.[bu]64)", body)
        assert wide == (["ld", "st"] if kernel.is_forward else ["ld", "ld", "st"]), kernel
        assert ".f64" not in body


def test_compiled_code_is_cached(monkeypatch):
    first = nvrtc.compiled(KERNELS[:1], "sm_75")
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: pytest.fail("compiled again"))
    assert nvrtc.compiled(KERNELS[:1], "sm_75") == first


def test_a_compile_error_carries_the_log(monkeypatch):
    monkeypatch.setattr(nvrtc, "program_source", lambda *_: "__device__ int x = undeclared;")
    with pytest.raises(CannotVerifyError, match=r"NVRTC_ERROR_COMPILATION.*undeclared"):
        nvrtc.compiled(KERNELS[:1], "sm_75")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the fake driver is a Linux library")
    script = kernel_builds.__file__.replace("kernel_builds", "fake_cuda")
    done = subprocess.run([sys.executable, script, tmp_path_factory.mktemp("driver")], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_arguments_and_data_reach_the_driver_intact(driver):
    healthy = driver["healthy"]
    assert driver["misuse"] == []
    assert (healthy["result"], healthy["held"], healthy["contexts"]) == (True, 0, 0)
    assert (healthy["calls"].count("cuLaunchKernel"), healthy["calls"].count("cuModuleLoadData")) == (3, 2)


def test_every_driver_call_is_checked_and_nothing_leaks(driver):
    assert len(driver["failing"]) == 16
    for name, outcome in driver["failing"].items():
        assert f"{name} failed with CUDA_ERROR_ILLEGAL_ADDRESS" in outcome["result"]
        assert outcome["held"] == (name == "cuMemFree"), name
        assert outcome["contexts"] == (name == "cuCtxPopCurrent"), name


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("auto", "cuda: Fake GPU (sm_90)"),
        ("new gpu", "cuda: Fake GPU (compute_"),
        ("full", "host: "),
        ("sticky", "cuStreamSynchronize failed"),
        ("no device", "no CUDA device"),
        ("old driver", "update the driver"),
        ("old gpu", "compute capability 6.1"),
    ],
)
def test_each_state_of_the_device_is_reported(driver, case, expected):
    assert expected in driver[case]["result"]
