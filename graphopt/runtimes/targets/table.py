"""What a target runtime takes. The answers come from its table, so the runtime need not be installed.

A table is the file `NAME.jsonl` beside this one. Its first line describes the runtime, with the fields of
`Limits`. Each further line is an operator that the runtime has, with the faults that it has there:

    ["Pad",[{"when":["mode=wrap"],"is":"refused","failed":31,"of":31}]]

A node has a fault if it has all the features under `when`; `features.py` finds them. Of the probes with those
features, `failed` failed. An operator without a line is refused.
"""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from graphopt.errors import UsageError
from graphopt.graph.ir import Node
from graphopt.runtimes.targets.features import features_of

FOLDER = Path(__file__).parent
#: A fault is certain if all its probes failed, and they are at least so many for each of its features.
_PROBES_A_FEATURE = 4


@dataclass(frozen=True, slots=True)
class Limits:
    release: str
    #: The first and the last opset that it loads.
    opsets: tuple[int, int]
    #: The newest IR version that it loads.
    ir_version: int
    #: Whether it refuses a model whose declared names of dimensions differ from those that it infers.
    checks_declarations: bool = False
    #: Whether it keeps sizes and casts to int64 in a type of its own, which it cannot give as an output.
    hides_sizes: bool = False
    #: The types that it takes, but computes in a narrower one without saying so.
    narrows: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Fault:
    #: The features of the nodes that have it.
    when: frozenset[str] = frozenset()
    #: Whether the runtime runs such a node and gives a wrong result. Otherwise it refuses it, or crashes.
    is_silent: bool = False
    #: The chance that such a node fails.
    risk: float = 1.0
    #: Whether a run showed it, and not the table. Its features are then all those of one node.
    is_learned: bool = False

    @property
    def is_certain(self) -> bool:
        return self.risk == 1

    def phrase(self, op: str) -> str:
        """Fit to follow the runtime's name."""
        form = f"{op} with {' and '.join(sorted(self.when))}" if self.when and not self.is_learned else op
        if self.is_silent:
            return f"gets {form} wrong" if self.is_certain else f"may get {form} wrong"
        if not self.is_certain:
            return f"may refuse {form}"
        return f"refuses {form}" if self.when or self.is_learned else f"has no {op}"


@dataclass(frozen=True, eq=False)
class Target:
    #: As `--target` spells it.
    name: str
    limits: Limits
    faults: dict[str, list[Fault]]

    def __str__(self) -> str:
        return f"{self.runtime} {self.limits.release}"

    @property
    def runtime(self) -> str:
        return self.name.partition(":")[0]

    def fault_of(self, node: Node, opset: int) -> Fault | None:
        """The likeliest fault of an inferred node."""
        listed = self.faults.get(node.qualified, [Fault()])
        features = features_of(node, opset) if listed else frozenset()
        return max(
            (f for f in listed if f.when <= features), key=lambda f: (f.risk, -len(f.when)), default=None
        )

    def knowing(self, node: Node, opset: int, is_silent: bool) -> "Target":
        """With one more fault, which a run has shown at this node and at those exactly like it."""
        fault = Fault(features_of(node, opset), is_silent, is_learned=True)
        return replace(
            self, faults=self.faults | {node.qualified: [*self.faults.get(node.qualified, ()), fault]}
        )


def target_names() -> list[str]:
    """A runtime's name alone stands for its newest table."""
    return sorted(path.stem.replace("-", ":") for path in FOLDER.glob("*.jsonl"))


@cache
def target_named(given: str) -> Target:
    """`onnxruntime:1.17.3` is the table of 1.17, and any later release than the tables know is the newest."""
    runtime, colon, release = given.strip().lower().partition(":")
    names = target_names()
    runtimes = [name for name in names if ":" not in name]
    if runtime not in runtimes:
        raise UsageError(f"--target is one of {', '.join(runtimes)}, or like onnxruntime:1.17, not {given!r}")
    newest, wanted = _read(runtime), release_of(release)
    if not colon or wanted >= release_of(newest.limits.release):
        return newest
    if (name := f"{runtime}:{'.'.join(map(str, wanted))}") not in names:
        older = [name.partition(":")[2] for name in names if name.startswith(f"{runtime}:")]
        known = f"{older[0]} to " if older else ""
        raise UsageError(
            f"--target {given}: there are tables for {runtime} {known}{newest.limits.release} only"
        )
    return _read(name)


def release_of(text: str) -> tuple[int, ...]:
    """The first two numbers of a release; none if it is written in another way."""
    parts = text.split(".")[:2]
    return tuple(map(int, parts)) if all(part.isdecimal() and len(part) < 9 for part in parts) else ()


def _read(name: str) -> Target:
    lines = (FOLDER / f"{name.replace(':', '-')}.jsonl").read_text("utf-8").splitlines()
    header, *rows = map(json.loads, lines)
    faults = {
        op: [Fault(frozenset(row["when"]), row["is"] == "wrong", _risk(row)) for row in listed]
        for op, listed in rows
    }
    return Target(name, Limits(**header | {"opsets": tuple(header["opsets"])}), faults)


def _risk(row: dict[str, Any]) -> float:
    """A fault without counts is a documented one.

    Few probes may be a coincidence, unless a type is refused.
    """
    failed, probes = row.get("failed", 0), row.get("of", 0)
    is_type = row["is"] == "refused" and all(
        re.match(r"[A-Z]\w*=|.*opset", feature) for feature in row["when"]
    )
    is_certain = failed == probes and (
        failed >= _PROBES_A_FEATURE * len(row["when"]) or not probes or is_type
    )
    return 1.0 if is_certain else failed / (probes + 1 + len(row["when"]))
