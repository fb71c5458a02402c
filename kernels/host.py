"""Builds the CUDA and the Metal source with the system's C++ compiler, and runs them on the CPU."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from graphopt.errors import CannotVerifyError
from graphopt.kernels.backend import THREADS, Backend, Job, cuda_blocks, metal_groups, metal_pieces
from graphopt.kernels.cache import load_compiled
from graphopt.kernels.source import Language, native_text, program_of, program_source
from graphopt.kernels.table import Kernel

# The arrays are small, so compile time counts for more than speed.
_FLAGS = (
    "-std=c++14",
    "-O0",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-Werror=attributes",
    "-Werror=double-promotion",
)
_COMPILERS = ("c++", "g++", "clang++")
_COMPILE_SECONDS = 300


class Launch(ctypes.Structure):
    """host::Launch of native/host.h."""

    _fields_ = (
        *((name, ctypes.c_uint) for name in ("first", "last", "blocks", "threads")),
        *((name, ctypes.c_void_p) for name in ("out", "xs", "gs")),
        ("count", ctypes.c_ulonglong),
        *((name, ctypes.c_float) for name in ("a", "b")),
    )


def open_backend(language: Language = "cuda") -> Backend:
    """The host build of one of the two sources. Nothing is compiled until a kernel runs."""
    compiler = find_compiler()
    source = {"cuda": "CUDA", "metal": "Metal"}[language]

    def run(job: Job) -> None:
        built = build_library(compiler, host_source(language, program_of(job.kernel)))
        if language == "cuda":
            _launch(built, job, cuda_blocks(job.count, job.kernel.dtype))
        else:
            for piece in metal_pieces(job):
                _launch(built, piece, metal_groups(piece.count, THREADS))

    return Backend("host", f"the {source} source, built for the CPU by {Path(compiler[0]).name}", run)


def find_compiler() -> tuple[str, ...]:
    """The command in CXX, or else the first C++ compiler on the path."""
    chosen = os.environ.get("CXX", "").strip()
    try:
        commands = [shlex.split(chosen, posix=os.name == "posix")] if chosen else [[n] for n in _COMPILERS]
    except ValueError as error:
        raise CannotVerifyError(f"CXX is not a command ({error}); set it to a C++ compiler") from error
    for program, *arguments in commands:
        if (path := shutil.which(program)) and not _is_installer_stub(path):
            return (path, *arguments)
    sought = f"CXX names {chosen!r}" if chosen else f"looked for {', '.join(_COMPILERS)}"
    raise CannotVerifyError(f"no C++ compiler ({sought}); install one, or set CXX")


@functools.cache
def host_source(language: Language, kernels: tuple[Kernel, ...]) -> str:
    source = program_source(language, kernels).replace("#include <metal_stdlib>", "")
    return native_text(f"host_{language}.h") + source


@functools.cache
def build_library(compiler: tuple[str, ...], source: str) -> ctypes.CDLL:
    def build(target: Path) -> None:
        command = [*compiler, *_FLAGS, "-x", "c++", "-", "-o", str(target)]
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=_COMPILE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CannotVerifyError(f"cannot run the C++ compiler {compiler[0]}: {error}") from error
        if done.returncode:
            lines = done.stderr.decode(errors="replace").splitlines()
            reason = next((line for line in lines if "error" in line), f"exit status {done.returncode}")
            raise CannotVerifyError(f"{compiler[0]} cannot build the kernels: {reason}")

    # A home folder may be shared by machines with different processors and compilers.
    machine = (sys.platform, platform.machine(), str(os.stat(compiler[0]).st_mtime_ns))
    key = (*machine, *compiler, *_FLAGS, source)
    return load_compiled(key, ".so", build, lambda path: ctypes.CDLL(str(path)))


def _is_installer_stub(path: str) -> bool:
    """Without the developer tools, the compilers in macOS's /usr/bin only open an installation dialog."""
    if platform.system() != "Darwin" or not path.startswith("/usr/bin/"):
        return False
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode != 0


def _launch(library: ctypes.CDLL, job: Job, blocks: int) -> None:
    gradient = job.x if job.gradient is None else job.gradient
    addresses = (array.ctypes.data for array in (job.out, job.x, gradient))
    launch = Launch(0, blocks, blocks, THREADS, *addresses, job.count, *job.parameters)
    library.launch(getattr(library, job.kernel.symbol), ctypes.byref(launch))
