"""Test and prove many rules at once, in processes of their own, so that a crash or a hang costs one rule."""

import os
import subprocess
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue

from graphopt.errors import GraphoptError
from graphopt.proofs import UntestedError, find_fault
from graphopt.proofs.counterexample import Counterexample
from graphopt.rewrites.catalog import stabilizes
from graphopt.rewrites.folder import is_built_in
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.standings import Standing
from graphopt.runtimes.runtime import CrashError, HangError, Runtime
from graphopt.runtimes.worker import Worker

INSTALL_SOLVER = "pip install 'graphopt[prove]'"
#: The solver's time for one rule, where proofs are the purpose of the run.
THOROUGH_SECONDS = 30.0
#: The rules of --stabilize get this share of it. Those on sums of exponentials or squares would use it all.
_STABILIZE_SHARE = 1 / 6
_MAX_WORKERS = 8
# Starting a worker takes as long as testing this many rules.
_RULES_EACH = 8
# A user's rules are few, and nothing else has tried them.
_USERS_EFFORT = 4
# z3 can overrun its timeout. Its worker is stopped after twice the time, and this much for starting.
_GRACE_SECONDS = 15.0

#: A rule's file as text, and its name, topic and location. A deep tree would overflow pickle's stack.
_Packed = tuple[str, str, str, str]


@dataclass(frozen=True, slots=True)
class Outcome:
    rule: Rule
    #: None if the rule passed its test and the solver was not asked.
    standing: Standing | None = None
    #: Why the rule fails, and why the installed onnxruntime cannot test it.
    failure: str = ""
    untested: str = ""
    counterexample: Counterexample | None = None
    seconds: float = 0.0


class _SingleUseRuntime(Runtime):
    """It starts no worker after its exit, when a thread may still be using it."""

    _is_over = False

    def __exit__(self, *details: object) -> None:
        self._is_over = True
        super().__exit__(*details)

    def _start(self) -> subprocess.Popen[bytes]:
        if self._is_over:
            raise CrashError("the run was stopped")
        return super()._start()


def has_solver() -> bool:
    return find_spec("z3") is not None


def examine_rules(
    rules: Sequence[Rule],
    seed: int = 0,
    custom_ops: tuple[Path, ...] = (),
    seconds: float | None = None,
    workers: int | None = None,
) -> Generator[Outcome, None, None]:
    """Test each rule, and with `seconds`, give the solver that long for it. Outcomes come in order."""
    idle: SimpleQueue[Runtime] = SimpleQueue()

    def examine(rule: Rule) -> Outcome:
        runtime, start = idle.get(), time.monotonic()
        try:
            outcome = _tested(runtime, rule, seed, custom_ops)
            if seconds and not outcome.counterexample and not rule.is_dead:
                share = _STABILIZE_SHARE if stabilizes(rule) else 1
                outcome = _with_proof(outcome, _proof(runtime, rule, seconds * share))
            return replace(outcome, seconds=time.monotonic() - start)
        finally:
            idle.put(runtime)

    useful = len(rules) if seconds else 1 + len(rules) // _RULES_EACH
    count = max(min(workers or min(_cores(), _MAX_WORKERS), useful), 1)
    with ExitStack() as stack:
        # The workers end before the pool is waited for, so that Ctrl-C does not wait for the solver.
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        for _ in range(count):
            idle.put(stack.enter_context(_SingleUseRuntime()))
        yield from pool.map(examine, rules)


def _cores() -> int:
    """The solver's time is by the clock, so two workers must not share a core."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _tested(runtime: Runtime, rule: Rule, seed: int, custom_ops: tuple[Path, ...]) -> Outcome:
    packed, effort = _pack(rule), 1 if is_built_in(rule) else _USERS_EFFORT
    try:
        try:
            fault = runtime.call(_test, packed, seed, True, custom_ops, effort)
        except CrashError:  # some kernels crash on an empty tensor, whatever the rule did
            fault = runtime.call(_test, packed, seed, False, custom_ops, effort)
    except CrashError as error:
        fault = str(error)
    except UntestedError as error:
        standing = Standing("tested", f"nothing is known, since it cannot be tested here: {error}")
        return Outcome(rule, standing, untested=str(error))
    if isinstance(fault, Counterexample):
        return _refuted(rule, fault)
    if fault:
        standing = Standing("tested", f"nothing is known, since its test fails: {fault.splitlines()[0]}")
        return Outcome(rule, standing, failure=fault)
    return Outcome(rule)


def _proof(runtime: Runtime, rule: Rule, seconds: float) -> Standing | Counterexample:
    # A user's file may be called `types.rules`, which gives its rules no other meaning.
    packed = _pack(rule if is_built_in(rule) else replace(rule, topic="user"))
    usual = runtime.engine, runtime.time_limit
    runtime.engine, runtime.time_limit = "the solver", 2 * seconds + _GRACE_SECONDS
    try:
        return runtime.call(_prove, packed, seconds)
    except HangError:
        return Standing("tested", "the solver overran its time, and was stopped")
    except GraphoptError as error:
        return Standing("tested", str(error).partition("\n")[0])
    finally:
        runtime.engine, runtime.time_limit = usual


def _with_proof(outcome: Outcome, found: Standing | Counterexample) -> Outcome:
    """The solver can refute a rule that the test could not judge. A proof of one is not trusted alone."""
    if isinstance(found, Counterexample):
        return _refuted(outcome.rule, found)
    if found.level == "refuted":
        return Outcome(outcome.rule, found, failure=found.detail)
    return replace(outcome, standing=outcome.standing or found)


def _refuted(rule: Rule, found: Counterexample) -> Outcome:
    standing = Standing("refuted", found.text.partition("\n")[0])
    return Outcome(rule, standing, failure=found.text, counterexample=found)


def _pack(rule: Rule) -> _Packed:
    return rule.file_text, rule.name, rule.topic, rule.location


@cache
def _parsed(text: str) -> dict[str, Rule]:
    return {rule.name: rule for rule in parse_rules(text)}


def _unpack(packed: _Packed) -> Rule:
    text, name, topic, location = packed
    return replace(_parsed(text)[name], topic=topic, location=location)


def _test(
    worker: Worker, packed: _Packed, seed: int, empty: bool, custom_ops: tuple[Path, ...], effort: int
) -> Counterexample | str | None:
    return find_fault(_unpack(packed), seed, empty, custom_ops, effort=effort)


def _prove(worker: Worker, packed: _Packed, seconds: float) -> Standing | Counterexample:
    from graphopt.proofs.solver import prove  # z3 is an extra

    return prove(_unpack(packed), seconds)
