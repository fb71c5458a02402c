"""The ranges of a model's inputs: those that the user gave, and those that follow from a role."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, INTEGERS, LARGEST, DType
from graphopt.graph.ir import Model, Port
from graphopt.graph.ranges.interval import SMALLEST
from graphopt.parity.inputs.roles import Role, role_of
from graphopt.parity.verdict import Feed

Span = tuple[float, float]


@dataclass(frozen=True, slots=True)
class InputBounds:
    #: By the input's name.
    spans: dict[str, Span]
    #: A phrase for each of those, and for what else a proof takes for granted.
    assumed: tuple[str, ...]
    #: The inputs that may hold NaN, since nothing bounds them. With one, no proof is claimed.
    missing: tuple[str, ...]


def input_bounds(model: Model, given: Mapping[str, Span]) -> InputBounds:
    """The model is inferred."""
    from graphopt.graph.ranges.sizes import MAX_INPUT_SIZE

    spans, assumed, missing, has_defaults = {}, [], [], False
    for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True):
        if port.name in given:
            spans[port.name] = given[port.name]
            assumed.append(phrase(port.name, given[port.name]))
        elif port.default is not None:
            has_defaults = True
        elif found := _of_role(role_of(value, model), value.dtype):
            spans[port.name] = found[0]
            assumed.append(f"{phrase(port.name, found[0])}, as {found[1]}")
        elif value.uses and (port.item or value.dtype) not in INTEGERS | {DType.BOOL, DType.STRING}:
            missing.append(port.name)
    assumed += ["the defaults of the inputs that have one"] * has_defaults
    if any(dims.static(value.shape) is None for value in model.graph.inputs):
        assumed.append(f"dynamic sizes from 1 to {MAX_INPUT_SIZE:,}")
    return InputBounds(spans, tuple(assumed), tuple(missing))


def _of_role(role: Role, dtype: DType) -> tuple[Span, str] | None:
    rows = [size for size in role.tables if isinstance(size, int)]
    if "mask" in role.uses and dtype in FLOATS | INTEGERS:
        return (0, 1), "a mask"
    if "index" in role.uses and dtype in INTEGERS and min(rows, default=0) > 1:
        return (0, min(min(rows) - 1, int(np.iinfo(dtype.numpy).max))), "indices"
    return None


def phrase(name: str, span: Span) -> str:
    low, high = map(number_text, span)
    if math.isinf(span[0]):
        return f"{name!r} finite" + f" and at most {high}" * math.isfinite(span[1])
    return f"{name!r} finite and at least {low}" if math.isinf(span[1]) else f"{name!r} from {low} to {high}"


def flags_text(ranges: Mapping[str, Span]) -> str:
    """As the command line takes them."""
    return " ".join(f"--range {name}={','.join(map(number_text, span))}" for name, span in ranges.items())


def number_text(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def check_ranges(ranges: Mapping[str, Span], ports: Sequence[Port]) -> None:
    """Raises `UsageError` for a range that fits no input."""
    by_name = {port.name: port for port in ports}
    for name, (low, high) in ranges.items():
        if (port := by_name.get(name)) is None:
            names = [port.name for port in ports if port.default is None]
            close = difflib.get_close_matches(name, [*by_name], 1)
            listed = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8) or "nothing"
            advice = f"did you mean {close[0]!r}?" if close else f"it takes {listed}"
            raise UsageError(f"--range: the model has no input {name!r}; {advice}")
        lead = flags_text({name: (low, high)})
        if port.dtype not in FLOATS | INTEGERS | {DType.BOOL}:
            held = "a sequence" if port.item else port.dtype or "no tensor"
            raise UsageError(f"{lead}: that input is {held}, and only real numbers have a range")
        least, most = _limits(port.dtype)
        if any(math.isfinite(end) and not float(least) <= end <= float(most) for end in (low, high)):
            raise UsageError(f"{lead}: that input is {port.dtype}, which holds {least:.6g} to {most:.6g}")
        if port.dtype in FLOATS and (low > 0 or high < 0) and max(-low, high) < SMALLEST[port.dtype]:
            raise UsageError(f"{lead}: that input is {port.dtype}, which holds no number so near 0")
        if port.dtype not in FLOATS and np.ceil(max(low, float(least))) > np.floor(min(high, float(most))):
            raise UsageError(f"{lead}: that input is {port.dtype}, and the range holds no whole number")


def _limits(dtype: DType) -> Span:
    if dtype in FLOATS:
        return -LARGEST[dtype], LARGEST[dtype]
    return (0, 1) if dtype is DType.BOOL else (np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max)


def check_feed(feed: Feed, ranges: Mapping[str, Span], where: object) -> None:
    """Raises `UsageError` if the user's inputs contradict their ranges."""
    for name, span in ranges.items():
        if isinstance(array := feed.get(name), np.ndarray):
            # An end such as 0.1 counts as the number that the type makes of it.
            ends: Any = np.array(span, array.dtype if array.dtype.kind == "f" else np.float64)
            outside = ~((array >= ends[0]) & (array <= ends[1]) & np.isfinite(array))
            if outside.any():
                raise UsageError(
                    f"{where}: {name!r} holds {array[outside].flat[0]}, "
                    f"which lies outside {flags_text({name: span})}"
                )
