"""Host builds of the native kernels with their source edited, and a way to launch them by address."""

import ctypes

from graphopt.kernels import host
from graphopt.kernels.backend import THREADS, Backend, cuda_blocks
from graphopt.kernels.source import program_of
from graphopt.kernels.table import KERNELS

BY_SYMBOL = {kernel.symbol: kernel for kernel in KERNELS}


def launch(kernel, out, x, gradient, count, parameters, *, blocks=None, only=None, edits=()):
    """Run the CUDA source over addresses; `only` is the one block of the grid to run."""
    source = host.host_source("cuda", program_of(kernel))
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    library = host.build_library(host.find_compiler(), source)
    blocks = blocks or cuda_blocks(count, kernel.dtype)
    first, last = (0, blocks) if only is None else (only, only + 1)
    job = host.Launch(first, last, blocks, THREADS, out, x, gradient, count, *parameters)
    library.launch(getattr(library, kernel.symbol), ctypes.byref(job))


def edited_backend(*edits):
    """A backend whose source has each (old, new) pair replaced."""

    def run(job):
        arrays = (job.out, job.x, job.x if job.gradient is None else job.gradient)
        launch(job.kernel, *(a.ctypes.data for a in arrays), job.count, job.parameters, edits=edits)

    return Backend("host", "edited", run)
