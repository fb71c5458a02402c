"""What every runtime is given: its settings, and the values of a model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

#: Values by name: an array for a tensor, a list for a sequence, None for an empty optional.
Feed: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class RunSettings:
    seed: int = 0
    provider: str | None = None
    custom_ops: tuple[Path, ...] = ()
    #: Whether a model may run that could call any code.
    trust: bool = False
    #: Seconds that a runtime may take to load a model or to run it once.
    time_limit: float = 600.0
