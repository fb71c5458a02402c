"""The changes of meaning that a model was rewritten with, as its metadata records them."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from graphopt.errors import ModelError, UsageError
from graphopt.graph.ir import Model

KEY = "graphopt"
FORMAT = 1
_DAMAGED = f"the model's {KEY!r} metadata is damaged; remove that entry"

#: The least and the greatest value of some inputs, by name.
Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Meaning:
    """Flags only: a file can say what to compare it with, never how closely."""

    sanitize_relu: bool = False
    propagate_nan: bool = False
    compute_at_float: bool = False
    #: A rule tagged `unsafe` or `changes-nan` fired, so results on NaN, Inf and zeros are not promised.
    edge_values_change: bool = False
    #: Every mask of ties is mended. Files with `propagate_nan` alone have only some: in ONNX those of `max`
    #: and `median`, in a program those of `amax`. The option sets both flags.
    propagate_nan_ties: bool = False
    #: A rule of the topic `stabilize` fired, so results may differ where they were not finite or accurate.
    stabilize: bool = False
    #: A default rule tagged `changes-nan` fired, so results are promised for finite inputs alone.
    assumes_finite: bool = False

    def __or__(self, other: "Meaning") -> "Meaning":
        return Meaning(**dict.fromkeys((*self.names(), *other.names()), True))

    def names(self) -> list[str]:
        return [name for name, on in asdict(self).items() if on]

    def options(self) -> list[str]:
        """The names as the command line spells them, once each."""
        return [*dict.fromkeys(name.removesuffix("_ties").replace("_", "-") for name in self.names())]


def recorded(model: Model) -> Meaning:
    entry = _entry(model)
    return Meaning(**{f.name: entry.get(f.name) is True for f in fields(Meaning)})


def recorded_ranges(model: Model) -> dict[str, tuple[float, float]]:
    """The ranges that a rewrite relied on. Outside them the model may lack a guard that it once had."""
    try:
        return {name: _span(*ends) for name, ends in _entry(model).get("ranges", {}).items()}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise ModelError(_DAMAGED) from None


def record(model: Model, meaning: Meaning) -> None:
    """Add to what the model records. A model whose meaning never changed gets no entry."""
    _write(model, recorded(model) | meaning, recorded_ranges(model))


def record_ranges(model: Model, ranges: Ranges) -> None:
    """Add ranges that a rewrite relied on. Earlier rewrites still rely on theirs, so a range only narrows."""
    known = recorded_ranges(model)
    for name, (low, high) in ranges.items():
        least, most = known.get(name, (low, high))
        if low > most or high < least:
            raise UsageError(
                f"the model was written for {name!r} in {least:g} to {most:g}, and --range is outside that; "
                "start from the original model"
            )
        known[name] = max(low, least), min(high, most)
    _write(model, recorded(model), known)


def _entry(model: Model) -> dict[str, Any]:
    if KEY not in model.metadata:
        return {}
    try:
        entry: dict[str, Any] = json.loads(model.metadata[KEY])
        if entry["format"] > FORMAT:
            raise ModelError("the model was written by a newer graphopt; upgrade to read it")
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ModelError(_DAMAGED) from None
    return entry


def _span(low: Any, high: Any) -> tuple[float, float]:
    """JSON has no infinity, so an open end is null."""
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not ({type(low), type(high)} <= {int, float} and float(low) <= float(high)):
        raise ValueError
    return low, high


def _write(model: Model, meaning: Meaning, ranges: Ranges) -> None:
    entry: dict[str, Any] = dict.fromkeys(meaning.names(), True)
    if ranges:
        entry["ranges"] = {
            name: [end if math.isfinite(end) else None for end in ranges[name]] for name in sorted(ranges)
        }
    if entry:
        model.metadata[KEY] = json.dumps({"format": FORMAT} | entry)
