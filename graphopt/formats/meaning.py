"""The changes of meaning that a model was rewritten with, as its metadata records them."""

import json
from dataclasses import asdict, dataclass, fields

from graphopt.errors import ModelError
from graphopt.graph.ir import Model

KEY = "graphopt"
FORMAT = 1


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

    def __or__(self, other: "Meaning") -> "Meaning":
        return Meaning(**dict.fromkeys((*self.names(), *other.names()), True))

    def names(self) -> list[str]:
        return [name for name, on in asdict(self).items() if on]

    def options(self) -> list[str]:
        """The names as the command line spells them, once each."""
        return [*dict.fromkeys(name.removesuffix("_ties").replace("_", "-") for name in self.names())]


def recorded(model: Model) -> Meaning:
    if KEY not in model.metadata:
        return Meaning()
    try:
        record = json.loads(model.metadata[KEY])
        if record["format"] > FORMAT:
            raise ModelError("the model was written by a newer graphopt; upgrade to read it")
        return Meaning(**{f.name: record.get(f.name) is True for f in fields(Meaning)})
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ModelError(f"the model's {KEY!r} metadata is damaged; remove that entry") from None


def record(model: Model, meaning: Meaning) -> None:
    """Add to what the model records. A model whose meaning never changed gets no entry."""
    if names := (recorded(model) | meaning).names():
        model.metadata[KEY] = json.dumps({"format": FORMAT} | dict.fromkeys(names, True))
