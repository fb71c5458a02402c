"""The Metal launch code over a fake pyobjc, whose device builds its source with the host's compiler."""

import contextlib
import ctypes
import platform
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from graphopt.errors import CannotVerifyError
from graphopt.kernels import backend, host, metal
from graphopt.kernels.source import native_text
from graphopt.kernels.structured import backward, forward, forward_

COMPLETED, ERROR = 4, 5
X, GRADIENT = np.random.default_rng(0).normal(size=(2, 1003)).astype(np.float16)


class Options:
    def __init__(self, modern):
        self.modern, self.fast_math, self.fast_functions = modern, True, True

    def respondsToSelector_(self, selector):
        return self.modern and selector == "setMathMode:"

    def setMathMode_(self, mode):
        assert self.modern
        self.fast_math = mode != 0

    def setMathFloatingPointFunctions_(self, functions):
        assert self.modern
        self.fast_functions = functions != 1

    def setFastMathEnabled_(self, enabled):
        self.fast_math = self.fast_functions = enabled


class Commands:
    """A command buffer and its encoder. Work happens only once it is waited for."""

    def __init__(self, outcome):
        self.outcome, self.bound, self.steps = outcome, {}, []

    def computeCommandEncoder(self):
        return self

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, index):
        self.bound[index] = buffer.memory.ctypes.data + offset

    def setBytes_length_atIndex_(self, data, length, index):
        self.bound[index] = struct.unpack("=Iff", data[:length])

    def dispatchThreadgroups_threadsPerThreadgroup_(self, groups, threads):
        assert groups[1:] == threads[1:] == (1, 1)
        assert threads[0] <= self.pipeline.maxTotalThreadsPerThreadgroup()
        buffers = (self.bound[index] for index in range(3))
        self.launch = host.Launch(0, groups[0], groups[0], threads[0], *buffers, *self.bound[3])

    def endEncoding(self):
        self.steps.append("end")

    def commit(self):
        self.steps.append("commit")

    def waitUntilCompleted(self):
        assert self.steps == ["end", "commit"]
        library, name = self.pipeline.function
        library.launch(getattr(library, name), ctypes.byref(self.launch))

    def status(self):
        return self.outcome

    def error(self):
        return "GPU timeout"


class Gpu:
    outcome, modern = COMPLETED, True

    def __init__(self):
        self.sizes = []

    def name(self):
        return "Fake M1"

    def newCommandQueue(self):
        return SimpleNamespace(commandBuffer=lambda: Commands(self.outcome))

    def newBufferWithLength_options_(self, length, options):
        assert length > 0 and options == 0
        self.sizes.append(length)
        memory = np.zeros(length, np.uint8)
        contents = SimpleNamespace(as_buffer=lambda count: memory[:count].data)
        return SimpleNamespace(memory=memory, contents=lambda: contents)

    def newLibraryWithSource_options_error_(self, source, options, error):
        assert not (options.fast_math or options.fast_functions or '#include "' in source) and error is None
        source = native_text("host_metal.h") + source.replace("#include <metal_stdlib>", "")
        library = host.build_library(host.find_compiler(), source)
        return SimpleNamespace(newFunctionWithName_=lambda name: (library, name)), "a warning"

    def newComputePipelineStateWithFunction_error_(self, function, error):
        return SimpleNamespace(function=function, maxTotalThreadsPerThreadgroup=lambda: 96), None


@pytest.fixture
def gpu(monkeypatch):
    gpu = Gpu()
    framework = SimpleNamespace(
        MTLCreateSystemDefaultDevice=lambda: None,
        MTLCopyAllDevices=lambda: [gpu],
        MTLCompileOptions=SimpleNamespace(new=lambda: Options(gpu.modern)),
        MTLSizeMake=lambda *size: size,
        MTLCommandBufferStatusCompleted=COMPLETED,
        MTLMathFloatingPointFunctionsPrecise=1,
        MTLMathModeSafe=0,
        MTLResourceStorageModeShared=0,
    )
    monkeypatch.setitem(sys.modules, "Metal", framework)
    monkeypatch.setitem(sys.modules, "objc", SimpleNamespace(autorelease_pool=contextlib.nullcontext))
    monkeypatch.setattr(metal, "platform", SimpleNamespace(system=lambda: "Darwin"))
    metal.open_backend.cache_clear()
    yield gpu
    metal.open_backend.cache_clear()


@pytest.mark.parametrize("modern", [True, False], ids=["macos15", "macos14"])
def test_results_match_the_host_build_with_fast_math_off(gpu, modern):
    gpu.modern = modern
    expected = forward("selu", X, backend="host", alpha=0.7, scale=1.3)
    assert np.array_equal(forward_("selu", X.copy(), backend="metal", alpha=0.7, scale=1.3), expected)


def test_a_long_array_goes_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr(backend, "METAL_PIECE_BYTES", 512)
    expected = backward("gelu", GRADIENT, X, backend="host")
    assert np.array_equal(backward("gelu", GRADIENT, X, backend="metal"), expected)
    assert gpu.sizes == [512] * 9 + [470] * 3


def test_an_empty_array_asks_for_no_buffer(gpu):
    assert forward("relu", X[:0], backend="metal").shape == (0,)
    assert gpu.sizes == []


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("outcome", ERROR, "relu_forward_float16: GPU timeout"),
        ("newBufferWithLength_options_", lambda *_: None, "a buffer of 2006 bytes"),
        ("newLibraryWithSource_options_error_", lambda *_: (None, "line 3"), "library.*line 3"),
        ("newComputePipelineStateWithFunction_error_", lambda *_: (None, "XPC"), "pipeline.*XPC"),
        ("newCommandQueue", lambda: None, "command queue"),
    ],
)
def test_each_failure_is_reported(gpu, attribute, value, message):
    setattr(gpu, attribute, value)
    with pytest.raises(CannotVerifyError, match=message):
        forward("relu", X, backend="metal")


def test_what_is_missing_is_named(gpu, monkeypatch):
    sys.modules["Metal"].MTLCopyAllDevices = list
    with pytest.raises(CannotVerifyError, match="macOS lists no GPU"):
        metal.open_backend()
    monkeypatch.setitem(sys.modules, "Metal", None)
    with pytest.raises(CannotVerifyError, match=r"graphopt\[metal\]"):
        metal.open_backend()


@pytest.mark.skipif(platform.system() == "Darwin", reason="this is macOS")
def test_other_systems_have_no_metal():
    with pytest.raises(CannotVerifyError, match="Metal needs macOS"):
        metal.open_backend()
