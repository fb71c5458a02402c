"""Put a difference between two models into words."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.parity.difference import Difference
from graphopt.parity.inputs import Trial
from graphopt.parity.regions.checker import Finding
from graphopt.parity.verdict import Status, Verdict


@dataclass(frozen=True, slots=True)
class Outcome:
    """One output on one input set."""

    trial: Trial
    output: str
    difference: Difference
    #: The second model's result, if it differs.
    got: Any

    def __str__(self) -> str:
        given = [f"{name} {_brief(value)}" for name, value in self.trial.feed.items()]
        where = (
            f"{self.trial.kind.value} ({', '.join(given[:4])}{', ...' * (len(given) > 4)})"
            if given
            else "every run"
        )
        return f"The output {self.output!r} differs on {where}: {self.difference.fault}."


def verdict_on(status: Status, reason: str, found: Difference | None) -> Verdict:
    if found is None or math.isinf(found.error):
        return Verdict(status, reason)
    return Verdict(status, reason, max_error=found.error, tolerance=found.tolerance)


def mismatch_at(finding: Finding, lead: str, found: Difference | None) -> Verdict:
    region = finding.region
    if (node := region.partner.producer) is None:
        return verdict_on("mismatch", lead.strip() or f"The value {region.partner.name!r} differs.", found)
    reason = f"{lead}The models first part at {node}: given the same operands, {finding.difference.fault}."
    return replace(verdict_on("mismatch", reason, found), node=node.name, suspects=(node, *region.theirs))


def size_of(found: Difference) -> str:
    return "a whole step, in an index or a size" if math.isinf(found.error) else f"{found.error:.2g}"


def _brief(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return "= ..."
    return f"of shape {list(value.shape)}" if value.ndim else f"= {value.item()!r}"
