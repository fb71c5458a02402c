"""The outcome of checking native kernels, alone or on a model's activations."""

from dataclasses import dataclass

from graphopt.kernels.choice import require_backend

__all__ = ["NO_ACTIVATIONS", "KernelReport", "require_backend"]

NO_ACTIVATIONS = "the model has no activations with a kernel"


@dataclass(frozen=True)
class KernelReport:
    backend: str
    """`cuda`, `metal`, `host`, or `none` if no kernel ran."""
    checked: int = 0
    """How many kernels, or how many of a model's activations, were compared."""
    worst_ulp: float = 0.0
    """The largest distance from the rounded reference, in steps of the dtype. Always finite."""
    failures: tuple[str, ...] = ()
    node: str | None = None
    """The first node whose kernel disagrees."""
    note: str = ""
    """The device or compiler that was used, or why none was."""
