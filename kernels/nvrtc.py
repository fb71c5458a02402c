"""Compiles the CUDA source with NVRTC, which needs neither a GPU nor a driver."""

from pathlib import Path
from typing import Any

from graphopt.errors import CannotVerifyError
from graphopt.kernels.cache import load_compiled
from graphopt.kernels.source import program_source
from graphopt.kernels.table import Kernel

INSTALL_HINT = "install it with: pip install 'graphopt[cuda]'"

# Each fused multiply-add is explicit, so with contraction off a device rounds as the host build does.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true")


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    """The compute capabilities that this NVRTC knows, such as 75 and 90, in ascending order."""
    return sorted(_call("nvrtcGetSupportedArchs")[0])


def target_for(capability: int) -> str:
    """Machine code for a GPU that NVRTC knows, and PTX, which the driver finishes, for a newer one."""
    known = architectures()
    if capability < known[0]:
        raise CannotVerifyError(
            f"the GPU has compute capability {capability / 10}, and NVRTC needs {known[0] / 10} or later"
        )
    if capability in known:
        return f"sm_{capability}"
    return f"compute_{max(each for each in known if each < capability)}"


def compiled(kernels: tuple[Kernel, ...], target: str) -> bytes:
    """The cubin for an `sm_` target, or the PTX for a `compute_` one, from the cache if it is there."""
    source = program_source("cuda", kernels)
    options = (*_OPTIONS, f"--gpu-architecture={target}")
    product = "CUBIN" if target.startswith("sm_") else "PTX"

    def build(path: Path) -> None:
        path.write_bytes(_compile(source, options, product))

    return load_compiled((str(version()), *options, source), f".{product.lower()}", build, Path.read_bytes)


def _compile(source: str, options: tuple[str, ...], product: str) -> bytes:
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"activations.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        return _fetch(program, product)
    except CannotVerifyError as error:
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
        raise CannotVerifyError(f"{error}: {log}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(program: object, product: str) -> bytes:
    (size,) = _call(f"nvrtcGet{product}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{product}", program, buffer)
    return bytes(buffer)


def _call(function: str, *arguments: object) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (ImportError, RuntimeError) as error:
        raise CannotVerifyError(f"NVRTC cannot be loaded; {INSTALL_HINT}") from error
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CannotVerifyError(f"{function} failed with {status.name}")
    return list(results)
