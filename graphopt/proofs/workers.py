"""Test many rules at once, in processes of their own, so that a crash in onnxruntime fails one rule."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import SimpleQueue

from graphopt.proofs import UntestedError, check_rule
from graphopt.rewrites.language.parse import parse_rules
from graphopt.rewrites.language.syntax import Rule
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.worker import Worker

_MAX_WORKERS = 8
# Starting a worker takes as long as testing this many rules.
_RULES_EACH = 8


def check_rules(
    rules: Sequence[Rule], seed: int, progress: Callable[[str], None], custom_ops: tuple[Path, ...] = ()
) -> tuple[dict[str, str], dict[str, str]]:
    """Why each rule that fails does, and why each that the installed onnxruntime cannot test is untested."""
    idle: SimpleQueue[Runtime] = SimpleQueue()
    untested: dict[str, str] = {}

    def check(rule: Rule) -> str | None:
        runtime, where = idle.get(), (rule.file_text, rule.name, rule.topic, rule.location)
        try:
            try:
                return runtime.call(_check, *where, seed, True, custom_ops)
            except CrashError:  # some kernels crash on an empty tensor, whatever the rule did
                return runtime.call(_check, *where, seed, False, custom_ops)
        except CrashError as error:
            return str(error)
        except UntestedError as error:
            untested[rule.name] = str(error)
            return None
        finally:
            idle.put(runtime)

    count = min(os.cpu_count() or 1, _MAX_WORKERS, 1 + len(rules) // _RULES_EACH)
    failures = {}
    with ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Runtime()))
        pool = ThreadPoolExecutor(count)
        stack.callback(pool.shutdown, cancel_futures=True)
        for number, (rule, failure) in enumerate(zip(rules, pool.map(check, rules), strict=True), 1):
            progress(f"Tested rule {number} of {len(rules)}: {rule.name}")
            if failure:
                failures[rule.name] = f"{rule.location}: {failure}"
    return failures, dict(sorted(untested.items()))


@cache
def _parsed(text: str) -> dict[str, Rule]:
    return {rule.name: rule for rule in parse_rules(text)}


def _check(
    worker: Worker,
    text: str,
    name: str,
    topic: str,
    location: str,
    seed: int,
    empty: bool,
    custom_ops: tuple[Path, ...],
) -> str | None:
    """A rule travels as text, since a deep tree would overflow pickle's stack."""
    return check_rule(replace(_parsed(text)[name], topic=topic, location=location), seed, empty, custom_ops)
