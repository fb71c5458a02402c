"""Assembles a compiler's input: an entry file with its headers inlined, and one line for each kernel."""

import functools
import re
from importlib.resources import files
from typing import Literal

from graphopt.kernels.table import ACTIVATIONS, KERNELS, Kernel

Language = Literal["cuda", "metal"]

_ENTRY_FILES = {"cuda": "activations.cu", "metal": "activations.metal"}
_LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@functools.cache
def native_text(name: str) -> str:
    """A file of native/ with its own includes inlined, since Metal's run-time compiler reads no files."""
    text = (files("graphopt.kernels") / "native" / name).read_text(encoding="utf-8")
    return _LOCAL_INCLUDE.sub(lambda match: native_text(match[1]), text)


@functools.cache
def program_of(kernel: Kernel) -> tuple[Kernel, ...]:
    """The kernels that are compiled with this one. Checking a float32 model then builds one small program."""
    return tuple(k for k in KERNELS if (k.dtype, k.is_forward) == (kernel.dtype, kernel.is_forward))


def program_source(language: Language, kernels: tuple[Kernel, ...]) -> str:
    return native_text(_ENTRY_FILES[language]) + "".join(map(_definition, kernels))


def _definition(kernel: Kernel) -> str:
    row = ACTIVATIONS[kernel.activation]
    formula = row.name if kernel.is_forward else f"{row.name}_{kernel.direction}"
    arguments = ["x"] if kernel.is_forward else ["g", "x"]
    arguments += ["a", "b"][: len(row.parameters)]
    if row.takes_largest:
        arguments.append(f"{kernel.dtype.largest!r}f")
    reads_gradient = "false" if kernel.is_forward else "true"
    call = f"{formula}({', '.join(arguments)})"
    return f"KERNEL({kernel.symbol}, {kernel.dtype.name.capitalize()}, {reads_gradient}, {call})\n"
