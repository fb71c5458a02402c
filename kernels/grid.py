"""How work is cut into blocks of threads, shared by each GPU backend and its host build."""

from collections.abc import Iterator
from dataclasses import replace

from graphopt.kernels.backend import Job
from graphopt.kernels.table import FloatFormat

THREADS = 256
METAL_PIECE_BYTES = 1 << 26
"""Metal gets this much at a time, well within its 32-bit thread index and any device's largest buffer."""

_PACK_BYTES = 16
_MAX_CUDA_BLOCKS = 2**31 - 1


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
