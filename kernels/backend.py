"""The interface of a backend, the job that it runs, and how a job is cut into blocks of threads."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from graphopt.kernels.table import FloatFormat, Kernel

Bytes = NDArray[np.uint8]
THREADS = 256
METAL_PIECE_BYTES = 1 << 26
"""Metal gets this much at a time, well within its 32-bit thread index and any device's largest buffer."""

_PACK_BYTES = 16
_MAX_CUDA_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Job:
    """One kernel over flat, contiguous, non-empty memory. `out` may be `x` or `gradient` itself."""

    kernel: Kernel
    out: Bytes
    x: Bytes
    gradient: Bytes | None
    parameters: tuple[float, float]

    @property
    def count(self) -> int:
        return self.x.size // self.kernel.dtype.itemsize


@dataclass(frozen=True)
class Backend:
    """`run` fills the job's output, or raises CannotVerifyError."""

    name: str
    description: str
    run: Callable[[Job], None]
    flushes_subnormals: bool = False


def cuda_blocks(count: int, dtype: FloatFormat) -> int:
    """Enough blocks for a thread to move one 128-bit pack. Beyond the largest grid, threads loop."""
    return min(-(-count * dtype.itemsize // (_PACK_BYTES * THREADS)), _MAX_CUDA_BLOCKS)


def metal_groups(count: int, threads: int) -> int:
    return -(-count // threads)


def metal_pieces(job: Job) -> Iterator[Job]:
    for start in range(0, job.x.size, METAL_PIECE_BYTES):
        piece = slice(start, start + METAL_PIECE_BYTES)
        gradient = None if job.gradient is None else job.gradient[piece]
        yield replace(job, out=job.out[piece], x=job.x[piece], gradient=gradient)
