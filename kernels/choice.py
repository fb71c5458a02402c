"""Chooses the backend that a `--backend` value names."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from graphopt.errors import CannotVerifyError, UsageError

if TYPE_CHECKING:
    from graphopt.kernels.backend import Backend

BACKENDS = ("cuda", "metal", "host")
"""In the order that `auto` tries them. Each is a module of this package with an `open_backend`."""

Result = TypeVar("Result")


def on_backend(name: str, work: Callable[["Backend"], Result]) -> Result:
    """Do `work` on the named backend. For `auto`, that is the first one that is there and does not break."""
    if name != "auto" and name not in BACKENDS:
        raise UsageError(f"there is no backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    reasons = []
    for candidate in BACKENDS if name == "auto" else (name,):
        try:
            return work(import_module(f"graphopt.kernels.{candidate}").open_backend())
        except CannotVerifyError as error:
            reasons.append(str(error))
    subject = "no backend can" if name == "auto" else f"the {name} backend cannot"
    raise CannotVerifyError(f"{subject} run the native kernels: {'; '.join(reasons)}")


def require_backend(backend: str) -> None:
    """Raise CannotVerifyError, saying what is missing, if a named backend is not there. Compiles nothing."""
    if backend != "auto":
        on_backend(backend, lambda _: None)
