"""Whether a second model can stand in for the first, and which of its inputs and outputs are which."""

from dataclasses import dataclass, replace
from typing import Any

from graphopt.graph.ir import Port
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.verdict import Feed
from graphopt.runtimes.executor import Executor


class InterfaceError(Exception):
    """The models take or give different things. The message is a sentence."""


@dataclass(frozen=True, slots=True)
class Interface:
    """Each port of the first model, with its counterpart in the second."""

    inputs: list[tuple[Port, Port]]
    outputs: list[tuple[Port, Port]]
    #: Whether the second model was exported from the first, and has names of its own.
    renamed: bool = False
    #: The first model's constant outputs that an exporter has left out.
    dropped: tuple[str, ...] = ()

    def feed(self, feed: Feed) -> Feed:
        """Translate the first model's inputs for the second. Raises `UsageError` if they do not fit."""
        if not self.renamed:
            return feed
        return given_feed({b.name: feed[a.name] for a, b in self.inputs}, [b for _, b in self.inputs])

    def results(self, results: Feed) -> dict[str, Any]:
        """Give the second model's results the first one's names."""
        names = {b.name: a.name for a, b in self.outputs if self.renamed}
        return {names.get(name, name): result for name, result in results.items()}

    def pinned(self) -> list[str]:
        """Describe the inputs that have a fixed size in the second model where the first leaves it open."""
        return [
            f"{one.name!r} is {_declaration(other)}"
            for one, other in self.inputs
            if one.shape != ()
            and sum(map(_is_fixed, other.shape or ())) > sum(map(_is_fixed, one.shape or ()))
        ]


def match_interfaces(first: Executor, second: Executor) -> Interface:
    """Raises `InterfaceError` if they differ by more than pinned sizes."""
    names = {port.name for port in first.inputs}
    # A caller of the first model does not miss a new input that has a default.
    inputs = (
        first.inputs,
        [p for p in second.inputs if p.default is None or (p.name in names and not first.positional)],
    )
    outputs = [port for port, _ in first.outputs], [port for port, _ in second.outputs]
    if first.positional:
        found = _by_position(inputs, outputs, renamed=not second.positional)
    else:
        found = Interface(_by_name("input", *inputs), _by_name("output", *outputs))
    for what, pairs in (("input", found.inputs), ("output", found.outputs)):
        for one, other in pairs:
            # An exporter may pass a Python number as a tensor of one element.
            is_boxed = first.positional and (one.shape, other.shape) == ((), (1,))
            if not _compatible(one, replace(other, shape=()) if is_boxed else other, what == "input"):
                raise InterfaceError(
                    f"The {what} {one.name!r} is {_declaration(one)} in the first model "
                    f"and {_declaration(other)} in the second."
                )
    return found


def _by_name(what: str, ours: list[Port], theirs: list[Port]) -> list[tuple[Port, Port]]:
    first, second = ({port.name: port for port in ports} for ports in (ours, theirs))
    for name in (*first, *second):
        if name not in first or name not in second:
            raise InterfaceError(
                f"Only the {'first' if name in first else 'second'} model has the {what} {name!r}."
            )
    if [*first] != [*second]:
        raise InterfaceError(f"The {what}s are in different orders: {[*first]} and {[*second]}.")
    return [(port, second[name]) for name, port in first.items()]


def _by_position(
    inputs: tuple[list[Port], list[Port]], outputs: tuple[list[Port], list[Port]], renamed: bool
) -> Interface:
    takes, by_name = inputs[1], {port.name: port for port in inputs[1]}
    if renamed and by_name.keys() == {port.name for port in inputs[0]}:
        takes = [by_name[port.name] for port in inputs[0]]
    if len(inputs[0]) != len(takes):
        raise InterfaceError(f"The first model takes {len(inputs[0])} inputs, and the second {len(takes)}.")
    tensors = [port for port in outputs[0] if port.dtype]
    gives = [port for port in outputs[1] if renamed or port.dtype]
    # An exporter may keep the outputs that are Python numbers. It always drops None.
    ours = tensors if len(tensors) == len(gives) else [port for port in outputs[0] if port.shape is not None]
    if len(ours) != len(gives):
        raise InterfaceError(f"The first model gives {len(tensors)} outputs, and the second {len(gives)}.")
    dropped = tuple(port.name for port in outputs[0] if renamed and port not in ours)
    # Shapes are left out: their symbols are made up, and a run shows them.
    ours, gives = ([replace(port, shape=None) for port in ports] for ports in (ours, gives))
    return Interface(
        [*zip(inputs[0], takes, strict=True)], [*zip(ours, gives, strict=True)], renamed, dropped
    )


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


def _compatible(one: Port, other: Port, is_input: bool) -> bool:
    types = [(port.dtype, port.item) for port in (one, other) if port.dtype or port.item]
    if len(set(types)) > 1 or (one.default is not None and other.default is None):
        return False
    # An output's shape shows when it is computed.
    if not is_input or one.shape is None or other.shape is None:
        return True
    fixed = [(m, n) for m, n in zip(one.shape, other.shape, strict=False) if _is_fixed(m) and _is_fixed(n)]
    return len(one.shape) == len(other.shape) and all(m == n for m, n in fixed)


def _declaration(port: Port) -> str:
    shape = "" if port.shape is None else f"[{', '.join('?' if d is None else str(d) for d in port.shape)}]"
    kind = f"a sequence of {port.item}" if port.item else f"{port.dtype}{shape}"
    return kind + " with a default" * (port.default is not None)
