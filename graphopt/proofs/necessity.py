"""Find out whether a rule is wrong without one of its conditions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from graphopt.errors import GraphoptError
from graphopt.formats.onnx.read import from_proto
from graphopt.proofs import drawing, feeds, landmarks
from graphopt.proofs.conditions import Condition, Deletion
from graphopt.proofs.confirming import confirm, fires
from graphopt.proofs.counterexample import Counterexample
from graphopt.proofs.search import find_fault
from graphopt.rewrites.language.examples import read_example
from graphopt.rewrites.standings import Standing
from graphopt.runtimes.runtime import Runtime
from graphopt.runtimes.worker import Worker

#: What can refute a weakened rule.
MEANS = ("drawn tests", "solver", "near miss")
#: An example leaves types, the opset and some operands to chance.
_ATTEMPTS = 24
#: A worker is stopped after this long, beyond twice the solver's time.
_GRACE_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Finding:
    #: One of `MEANS`, or empty if the weakened rule survives.
    refuted_by: str
    #: The counterexample, or what the search had to say instead.
    detail: str


def try_deleting(
    runtime: Runtime, condition: Condition, effort: int, seconds: float, near_miss: str = ""
) -> Finding:
    """`effort` is that of the drawn tests and `seconds` the solver's time. 0 leaves either out.

    `near_miss` is a `given` clause. It comes first, since it is quick and is there for what the others miss.
    """
    trials = (
        ("near miss", _near_miss, near_miss),
        ("drawn tests", _draw, effort),
        ("solver", _prove, seconds),
    )
    runtime.time_limit, remarks = 2 * seconds + _GRACE_SECONDS, []
    for means, function, setting in trials:
        for deletion in condition.deletions if setting else ():
            found = _called(runtime, function, deletion, setting)
            if isinstance(found, Counterexample):
                return Finding(means, found.text)
            remarks += [f"{means}: {found}".partition("\n")[0]] * bool(found)
    return Finding("", "; ".join(dict.fromkeys(remarks)))


def standings_without(runtime: Runtime, condition: Condition, seconds: float) -> list[Standing]:
    """What the solver alone says of each weakened rule."""
    runtime.time_limit = 2 * seconds + _GRACE_SECONDS
    found = [_called(runtime, _prove, deletion, seconds) for deletion in condition.deletions]
    return [
        Standing("refuted", one.text) if isinstance(one, Counterexample) else
        one if isinstance(one, Standing) else Standing("tested", str(one))
        for one in found
    ]  # fmt: skip


def _called(runtime: Runtime, function: Callable[..., object], deletion: Deletion, setting: Any) -> object:
    """A crash or a hang is no counterexample, since the left side may have caused it."""
    try:
        return runtime.call(function, deletion, setting)
    except GraphoptError as error:
        return str(error)


def _draw(worker: Worker, deletion: Deletion, effort: int) -> Counterexample | str | None:
    found = find_fault(deletion.weakened, effort=effort, beyond=deletion.original)
    return _own(deletion, found) if isinstance(found, Counterexample) else found


def _prove(worker: Worker, deletion: Deletion, seconds: float) -> Standing | Counterexample | str:
    from graphopt.proofs.solver import prove  # z3 is an extra

    found = prove(deletion.weakened, seconds)
    return _own(deletion, found) if isinstance(found, Counterexample) else found


def _own(deletion: Deletion, found: Counterexample) -> Counterexample | str:
    """A counterexample says nothing for a condition if the rule is wrong on it with the condition too."""
    import onnx  # takes a second

    if confirm(deletion.original, from_proto(onnx.load_from_string(found.left)), [found.feed]):
        return f"the rule itself is wrong: {found.text}"
    return found


def _near_miss(worker: Worker, deletion: Deletion, given: str) -> Counterexample | str:
    rule, rng, remark = deletion.weakened, Random(0), "the weakened rule does not fire on it"
    example = read_example(given, 1, {*re.findall(r"\w+", given)})
    for attempt in range(_ATTEMPTS):
        case = drawing.usual(rule, example, attempt, rng)
        if case is None or not fires(rule, case.model):
            continue
        if fires(deletion.original, case.model):
            remark = "the rule fires on it with the condition too"
            continue
        inputs = feeds.drawn(case, rule.tags, landmarks.of_rule(rule), np.random.default_rng(attempt), True)
        if found := confirm(rule, case.model, [*inputs]):
            return found
        remark = "both sides agree on it"
    return remark
