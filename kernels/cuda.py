"""Runs kernels on an NVIDIA GPU, through the driver API of cuda-bindings."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.kernels import nvrtc
from graphopt.kernels.backend import THREADS, Backend, Bytes, Job, cuda_blocks
from graphopt.kernels.source import program_of
from graphopt.kernels.table import Kernel

_DRIVER_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_ARGUMENT_TYPES = (*[ctypes.c_void_p] * 3, ctypes.c_ulonglong, ctypes.c_float, ctypes.c_float)


class Device:
    """The first visible GPU, in the primary context that PyTorch and others share."""

    def __init__(self) -> None:
        try:
            # Looking for the driver takes far less time than importing the bindings.
            ctypes.CDLL(_DRIVER_LIBRARY)
        except OSError as error:
            raise CannotVerifyError(f"no NVIDIA driver ({_DRIVER_LIBRARY} cannot be loaded)") from error
        call("cuInit", 0)
        self._handle = call("cuDeviceGet", 0)
        self.name: str = call("cuDeviceGetName", 256, self._handle).split(b"\0")[0].decode(errors="replace")
        driver, compiler = call("cuDriverGetVersion") // 1000, nvrtc.version()[0]
        if driver < compiler:
            raise CannotVerifyError(
                f"the NVIDIA driver runs CUDA {driver}, and NVRTC needs {compiler}; update the driver"
            )
        self.target = nvrtc.target_for(10 * self._capability("MAJOR") + self._capability("MINOR"))
        self._modules: dict[tuple[Kernel, ...], object] = {}

    @functools.cached_property
    def _context(self) -> object:
        """Made on first use, since it takes time and device memory, and kept for the life of the process."""
        return call("cuDevicePrimaryCtxRetain", self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current on this thread, and put the caller's own back afterwards."""
        call("cuCtxPushCurrent", self._context)
        with released_by("cuCtxPopCurrent"):
            yield

    def launch(
        self, kernel: Kernel, out: int, x: int, gradient: int, count: int, parameters: tuple[float, float]
    ) -> None:
        """Queue a kernel over device addresses on the default stream. The context must be current."""
        program = program_of(kernel)
        if program not in self._modules:
            self._modules[program] = call("cuModuleLoadData", nvrtc.compiled(program, self.target))
        function = call("cuModuleGetFunction", self._modules[program], kernel.symbol.encode())
        grid, block = (cuda_blocks(count, kernel.dtype), 1, 1), (THREADS, 1, 1)
        arguments = ((out, x, gradient, count, *parameters), _ARGUMENT_TYPES)
        call("cuLaunchKernel", function, *grid, *block, 0, 0, arguments, 0)

    def run(self, job: Job) -> None:
        with self.current(), ExitStack() as memory:
            x = _upload(job.x, memory)
            gradient = x if job.gradient is None else _upload(job.gradient, memory)
            # The kernel writes in place, since nothing else reads the device's copy of x.
            self.launch(job.kernel, x, x, gradient, job.count, job.parameters)
            call("cuStreamSynchronize", 0)
            call("cuMemcpyDtoH", job.out.ctypes.data, x, job.out.size)

    def _capability(self, part: str) -> int:
        attribute = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}")
        return int(call("cuDeviceGetAttribute", attribute, self._handle))


@functools.cache
def open_backend() -> Backend:
    device = Device()
    return Backend("cuda", f"{device.name} ({device.target})", device.run)


def call(function: str, *arguments: object) -> Any:
    """Make a driver call, check its status, and return its result if it has one."""
    driver = _driver()
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:
        raise CannotVerifyError(f"the NVIDIA driver cannot run {function}: {error}") from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise CannotVerifyError("no CUDA device (the NVIDIA driver sees no GPU)")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CannotVerifyError(f"{function} failed with {status.name}")
    return results[0] if results else None


@contextmanager
def released_by(function: str, *arguments: object) -> Iterator[None]:
    """Make a driver call on the way out. After a fault every call fails, so the first error is kept."""
    try:
        yield
    except BaseException:
        with suppress(CannotVerifyError):
            call(function, *arguments)
        raise
    call(function, *arguments)


def _upload(data: Bytes, memory: ExitStack) -> int:
    address = int(call("cuMemAlloc", data.size))
    memory.enter_context(released_by("cuMemFree", address))
    call("cuMemcpyHtoD", address, data.ctypes.data, data.size)
    return address


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise CannotVerifyError(f"cuda-bindings is missing; {nvrtc.INSTALL_HINT}") from error
    return driver
