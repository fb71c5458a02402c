"""Times graphopt's CUDA kernels beside PyTorch's and a device-to-device copy, with CUDA events.

    python benchmarks/gpu_kernels.py [--elements N] [--backward]

Needs an NVIDIA GPU, a CUDA build of PyTorch and graphopt[cuda]. Exits 1 if a target is missed.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from graphopt.errors import GraphoptError
from graphopt.kernels.cuda import Device
from graphopt.kernels.structured import resolve_parameters
from graphopt.kernels.table import ACTIVATIONS, KERNELS, Kernel

COPY_SHARE = 0.9
SPEEDUP = 1.0
FUSED_SPEEDUP = 1.8

PYTORCH = {name: getattr(functional, name, None) for name in ACTIVATIONS} | {
    "relu_nan_to_num": lambda x: torch.nan_to_num(torch.relu(x)),
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}

Timer = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Row:
    kernel: Kernel
    gigabytes_per_second: float
    copy_share: float
    speedup: float

    @property
    def misses(self) -> list[str]:
        fused = self.kernel.activation == "relu_nan_to_num" and self.kernel.is_forward
        met = {
            "bandwidth": self.copy_share >= COPY_SHARE,
            "speed": self.speedup >= (FUSED_SPEEDUP if fused else SPEEDUP),
        }
        return [target for target, reached in met.items() if not reached]


def cuda_seconds(work: Callable[[], object], repeats: int = 30) -> float:
    """The median time on the device. The host queues ahead of it, so launch overhead is hidden."""
    for _ in range(5):
        work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1000


def measure(
    kernels: Iterable[Kernel], elements: int, device: str, launch: Callable[..., None], seconds: Timer
) -> Iterator[Row]:
    """Time each kernel, and check that what was timed computes what PyTorch does."""
    for kernel in kernels:
        torch.manual_seed(0)
        x, gradient = 3 * torch.randn(2, elements, device=device, dtype=getattr(torch, kernel.dtype.name))
        out = torch.empty_like(x)
        copy = seconds(functools.partial(out.copy_, x))

        a, b, *_ = (*resolve_parameters(ACTIVATIONS[kernel.activation], kernel.dtype, {}), 0.0, 0.0)
        addresses = (out.data_ptr(), x.data_ptr(), gradient.data_ptr())
        ours = seconds(functools.partial(launch, kernel, *addresses, elements, (a, b)))
        theirs = seconds(_pytorch_call(kernel, x, gradient))
        tail = slice(-(1 << 16), None)
        expected = _pytorch_call(kernel, x[tail].float(), gradient[tail].float())()
        torch.testing.assert_close(out[tail], expected.to(out.dtype), rtol=0.02, atol=1e-4)

        bandwidth = (2 if kernel.is_forward else 3) * x.nbytes / ours
        yield Row(kernel, bandwidth / 1e9, bandwidth / (2 * x.nbytes / copy), theirs / ours)


def _pytorch_call(kernel: Kernel, x: torch.Tensor, gradient: torch.Tensor) -> Callable[[], torch.Tensor]:
    function = PYTORCH[kernel.activation]
    if kernel.is_forward:
        return lambda: function(x)
    leaf = x.detach().requires_grad_()
    y = function(leaf)
    return lambda: torch.autograd.grad(y, leaf, gradient, retain_graph=True)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--elements", type=int, default=1 << 27, help="per tensor; keep it far above L2")
    parser.add_argument("--backward", action="store_true", help="time the gradients instead")
    options = parser.parse_args()
    if options.elements < 1:
        parser.error("--elements must be positive")
    try:
        gpu = Device()
    except GraphoptError as error:
        parser.exit(error.exit_code, f"cannot run the benchmark: {error}\n")
    if not torch.cuda.is_available():
        parser.exit(3, "cannot run the benchmark: this PyTorch has no CUDA support\n")

    print(f"{gpu.name}, PyTorch {torch.__version__}, {options.elements:,} elements\n")
    print("| Kernel | GB/s | Of a copy | Against PyTorch | Missed |\n|---|--:|--:|--:|---|")
    kernels = [k for k in KERNELS if k.direction == ("backward" if options.backward else "forward")]
    missed = False
    with gpu.current():
        for row in measure(kernels, options.elements, "cuda", gpu.launch, cuda_seconds):
            missed |= bool(row.misses)
            figures = f"{row.gigabytes_per_second:.0f} | {row.copy_share:.0%} | {row.speedup:.2f}x"
            print(f"| {row.kernel.symbol} | {figures} | {', '.join(row.misses)} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
