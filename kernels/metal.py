"""Runs kernels on a Mac's GPU, through pyobjc."""

import functools
import platform
import struct
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.kernels.backend import THREADS, Backend, Bytes, Job, metal_groups, metal_pieces
from graphopt.kernels.source import program_of, program_source
from graphopt.kernels.table import Kernel


class Device:
    """The default Metal device. The system keeps its own cache of compiled shaders between runs."""

    def __init__(self) -> None:
        if platform.system() != "Darwin":
            raise CannotVerifyError(f"no Metal device (Metal needs macOS, and this is {platform.system()})")
        try:
            import Metal
            import objc
        except ImportError as error:
            raise CannotVerifyError(
                "pyobjc-framework-Metal is missing; install it with: pip install 'graphopt[metal]'"
            ) from error
        self._metal, self._pool = Metal, objc.autorelease_pool
        # Without a window server, as over ssh, there may be a GPU and yet no default one.
        device = Metal.MTLCreateSystemDefaultDevice() or next(iter(Metal.MTLCopyAllDevices()), None)
        if device is None:
            raise CannotVerifyError("no Metal device (macOS lists no GPU)")
        self._device: Any = device
        self.name = str(self._device.name())
        self._queue = _made("a command queue", self._device.newCommandQueue())
        self._libraries: dict[tuple[Kernel, ...], Any] = {}
        self._pipelines: dict[Kernel, Any] = {}

    def run(self, job: Job) -> None:
        for piece in metal_pieces(job):
            # Command buffers are autoreleased, and keep their buffers alive until a pool drains.
            with self._pool():
                self._dispatch(piece)

    def _dispatch(self, job: Job) -> None:
        pipeline = self._pipeline(job.kernel)
        x = self._upload(job.x)
        gradient = x if job.gradient is None else self._upload(job.gradient)
        out = self._buffer(job.out.size)
        arguments = struct.pack("=Iff", job.count, *job.parameters)
        threads = min(THREADS, pipeline.maxTotalThreadsPerThreadgroup())

        commands = _made("a command buffer", self._queue.commandBuffer())
        encoder = _made("a command encoder", commands.computeCommandEncoder())
        encoder.setComputePipelineState_(pipeline)
        for index, buffer in enumerate((out, x, gradient)):
            encoder.setBuffer_offset_atIndex_(buffer, 0, index)
        encoder.setBytes_length_atIndex_(arguments, len(arguments), 3)
        # Whole groups, since not every device can dispatch a partial one.
        encoder.dispatchThreadgroups_threadsPerThreadgroup_(
            self._metal.MTLSizeMake(metal_groups(job.count, threads), 1, 1),
            self._metal.MTLSizeMake(threads, 1, 1),
        )
        encoder.endEncoding()
        commands.commit()
        commands.waitUntilCompleted()
        if commands.status() != self._metal.MTLCommandBufferStatusCompleted:
            raise CannotVerifyError(f"Metal failed to run {job.kernel.symbol}: {commands.error()}")
        job.out.data[:] = out.contents().as_buffer(job.out.size)

    def _buffer(self, size: int) -> Any:
        buffer = self._device.newBufferWithLength_options_(size, self._metal.MTLResourceStorageModeShared)
        return _made(f"a buffer of {size} bytes", buffer)

    def _upload(self, data: Bytes) -> Any:
        buffer = self._buffer(data.size)
        buffer.contents().as_buffer(data.size)[:] = data.data
        return buffer

    def _pipeline(self, kernel: Kernel) -> Any:
        if kernel not in self._pipelines:
            library = self._library(program_of(kernel))
            function = _made(f"the function {kernel.symbol}", library.newFunctionWithName_(kernel.symbol))
            pipeline, error = self._device.newComputePipelineStateWithFunction_error_(function, None)
            self._pipelines[kernel] = _made(f"a pipeline for {kernel.symbol}", pipeline, error)
        return self._pipelines[kernel]

    def _library(self, kernels: tuple[Kernel, ...]) -> Any:
        if kernels not in self._libraries:
            source = program_source("metal", kernels)
            library, error = self._device.newLibraryWithSource_options_error_(source, self._options(), None)
            self._libraries[kernels] = _made("a library from the kernels' source", library, error)
        return self._libraries[kernels]

    def _options(self) -> Any:
        """Fast math is on by default, and assumes that there is no NaN or Inf. macOS 15 split the switch."""
        options = self._metal.MTLCompileOptions.new()
        if options.respondsToSelector_("setMathMode:"):
            options.setMathMode_(self._metal.MTLMathModeSafe)
            options.setMathFloatingPointFunctions_(self._metal.MTLMathFloatingPointFunctionsPrecise)
        else:
            options.setFastMathEnabled_(False)
        return options


@functools.cache
def open_backend() -> Backend:
    device = Device()
    return Backend("metal", device.name, device.run, flushes_subnormals=True)


def _made(what: str, result: Any, error: object = None) -> Any:
    """Metal reports failure by returning nil. An error beside a result is only a warning."""
    if result is None:
        raise CannotVerifyError(f"Metal cannot make {what}" + ("" if error is None else f": {error}"))
    return result
