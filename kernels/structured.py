"""The kernels as functions on numpy arrays.

`declare` validates a call and settles its output, and `fill` computes it. The functional, `out=` and
in-place forms are those two steps with different outputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphopt.errors import UsageError
from graphopt.kernels.backend import Backend, Bytes, Job
from graphopt.kernels.choice import on_backend
from graphopt.kernels.table import ACTIVATIONS, FORMATS, Activation, Direction, FloatFormat, Kernel

__all__ = ["backward", "forward", "forward_"]

Array = NDArray[Any]


@dataclass(frozen=True)
class Call:
    """A call that is known to be valid."""

    kernel: Kernel
    parameters: tuple[float, ...]
    x: Array
    gradient: Array | None
    out: Array


def forward(
    name: str, x: Array, *, out: Array | None = None, backend: str | Backend = "auto", **parameters: float
) -> Array:
    """The activation of `x`, in `out` or in a new array."""
    return fill(declare(name, "forward", x, None, out, parameters), backend)


def forward_(name: str, x: Array, *, backend: str | Backend = "auto", **parameters: float) -> Array:
    """Overwrite `x` with its activation."""
    return fill(declare(name, "forward", x, None, x, parameters), backend)


def backward(
    name: str,
    gradient: Array,
    x: Array,
    *,
    from_result: bool = False,
    out: Array | None = None,
    backend: str | Backend = "auto",
    **parameters: float,
) -> Array:
    """`gradient`, taken back through the activation at `x`.

    With `from_result`, `x` is the activation's result, as an in-place call leaves it.
    """
    direction: Direction = "from_result" if from_result else "backward"
    return fill(declare(name, direction, x, gradient, out, parameters), backend)


def declare(
    name: str,
    direction: Direction,
    x: Array,
    gradient: Array | None,
    out: Array | None,
    parameters: Mapping[str, float],
) -> Call:
    """Validate a call, and allocate its output unless one is given. Raises UsageError and writes nothing."""
    if name not in ACTIVATIONS:
        raise UsageError(f"there is no activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    row = ACTIVATIONS[name]
    if direction not in row.directions:
        raise UsageError(f"{name}: the gradient needs the input, so use the out-of-place form and keep it")
    if not isinstance(x, np.ndarray) or x.dtype.name not in FORMATS or not x.dtype.isnative:
        raise UsageError(f"{name}: x must be a numpy array of {' or '.join(FORMATS)}, not {_describe(x)}")
    kernel = Kernel(name, direction, FORMATS[x.dtype.name])
    values = resolve_parameters(row, kernel.dtype, parameters)
    if direction == "from_result" and any(value < 0 for value in values):
        raise UsageError(
            f"{name}: with a negative coefficient the result does not tell the input's sign, "
            "so use the out-of-place form and keep the input"
        )
    inputs = {"x": x}
    if direction != "forward":
        inputs["gradient"] = _like(x, gradient, f"{name}: gradient")
    if out is None:
        out = np.empty_like(x, subok=False)
    else:
        _check_writable(_like(x, out, f"{name}: out"), inputs, name)
    return Call(kernel, values, x, inputs.get("gradient"), out)


def fill(call: Call, backend: str | Backend) -> Array:
    """Compute a declared call. Kernels see flat memory, so other layouts are staged through a copy."""
    if isinstance(backend, str):
        backend = on_backend(backend, lambda chosen: chosen)
    # With the axes in the output's memory order, a transposed or channels-last array needs no copy.
    axes = sorted(range(call.out.ndim), key=lambda axis: -abs(call.out.strides[axis]))
    out = call.out.transpose(axes)
    staged = out if out.flags.c_contiguous and out.flags.aligned else np.empty(out.shape, out.dtype)
    gradient = None if call.gradient is None else _flat(call.gradient.transpose(axes))
    a, b, *_ = (*call.parameters, 0.0, 0.0)
    job = Job(call.kernel, _flat(staged), _flat(call.x.transpose(axes)), gradient, (a, b))
    if job.count:
        backend.run(job)
    if staged is not out:
        out[...] = staged
    return call.out


def resolve_parameters(row: Activation, dtype: FloatFormat, given: Mapping[str, float]) -> tuple[float, ...]:
    """Every parameter in the row's order, rounded to float32 whatever the dtype."""
    if unknown := sorted(given.keys() - row.parameters.keys()):
        raise UsageError(
            f"{row.name} has no parameter {unknown[0]!r}; it takes {', '.join(row.parameters) or 'none'}"
        )
    values = []
    for name, parameter in row.parameters.items():
        value = given.get(name, parameter.default)
        if not parameter.domain.admits(rounded := _as_float32(value), dtype):
            raise UsageError(f"{row.name}: {name} must be {parameter.domain.wording}, not {value!r}")
        values.append(rounded)
    if row.ascending and values != sorted(values):
        raise UsageError(f"{row.name}: {' must not exceed '.join(row.parameters)}, and they are {values}")
    return tuple(values)


def _as_float32(value: object) -> float:
    """NaN, which no parameter admits, for what is not a real number."""
    if not isinstance(value, Real):
        return np.nan
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(float(value)))
    except OverflowError:
        return np.nan


def _like(x: Array, other: object, role: str) -> Array:
    if not isinstance(other, np.ndarray) or (other.dtype, other.shape) != (x.dtype, x.shape):
        raise UsageError(f"{role} must be {_describe(x)} like x, not {_describe(other)}")
    return other


def _describe(value: object) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__


def _check_writable(out: Array, inputs: Mapping[str, Array], name: str) -> None:
    if _overlaps_itself(out):
        raise UsageError(f"{name}: several elements of the output share memory; write to a copy")
    if not out.flags.writeable:
        raise UsageError(f"{name}: the output is read-only")
    for role, array in inputs.items():
        same = out.ctypes.data == array.ctypes.data and _steps(out) == _steps(array)
        if not same and np.shares_memory(out, array):
            raise UsageError(f"{name}: out partly overlaps {role}; pass {role} itself, or a separate array")


def _steps(array: Array) -> list[tuple[int, int]]:
    """Stride and length of each axis that moves through memory."""
    return [(stride, size) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]


def _overlaps_itself(array: Array) -> bool:
    """Strides are the same everywhere, so it is enough to compare each axis's first slice with the rest."""
    parts = (array[(0,) * axis] for axis in range(array.ndim))
    return array.size > 0 and any(np.shares_memory(part[:1], part[1:]) for part in parts)


def _flat(array: Array) -> Bytes:
    flat: Bytes = np.require(array, requirements=("C", "A", "E")).reshape(-1).view(np.uint8)
    return flat
