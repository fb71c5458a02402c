"""The interface of a backend, and the job that it is given to run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphopt.kernels.table import Kernel

Bytes = NDArray[np.uint8]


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
