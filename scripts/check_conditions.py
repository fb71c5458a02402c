"""Delete each condition of the built-in rules in turn. The rule must then be refuted, unless the condition is
marked with cost(...), and then it must not be. The result is written to tests/proofs/conditions.jsonl."""

import argparse
import json
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path

from graphopt.proofs.conditions import conditions_of
from graphopt.proofs.necessity import MEANS, standings_without, try_deleting
from graphopt.proofs.workers import INSTALL_SOLVER, has_solver
from graphopt.rewrites import catalog
from graphopt.rewrites.fingerprints import digest
from graphopt.rewrites.language.syntax import Rule
from graphopt.runtimes.runtime import Runtime

FOLDER = Path(__file__).parents[1] / "tests" / "proofs"
RESULTS, NOTES = FOLDER / "conditions.jsonl", FOLDER / "conditions.toml"
PASSING, FAILING = (*MEANS, "marked", "not showable"), ("survives", "false mark", "needless excuse")
EFFORT, SECONDS = 4, 8.0
#: A condition that should survive gets this share of the effort and the time, since it uses all of them.
QUICK = 0.25


def built_in_conditions():
    return conditions_of([rule for rule in catalog.everything() if isinstance(rule, Rule)])


def key(condition):
    return condition.owner, condition.text


def read_notes():
    """For each condition that has one: {"given": a near miss} or {"not_showable": the reason}."""
    tables = tomllib.loads(NOTES.read_text("utf-8"))
    return {(owner, text): note for owner, table in tables.items() for text, note in table.items()}


def read_results():
    """For each condition, its verdict and the stamp of what was judged."""
    lines = map(json.loads, RESULTS.read_text("utf-8").splitlines())
    return {(owner, text): (verdict, judged) for owner, text, verdict, judged in lines}


def write_results(conditions, results):
    lines = (json.dumps([*key(one), *results[key(one)]]) + "\n" for one in conditions if key(one) in results)
    RESULTS.write_text("".join(lines), "utf-8", newline="\n")


def stamp(condition, notes):
    return digest(condition.fingerprint + json.dumps(notes.get(key(condition))))[:12]


def verdict_of(condition, results, notes):
    verdict, judged = results.get(key(condition), ("", ""))
    return verdict if judged == stamp(condition, notes) else "stale"


def judge(runtime, condition, notes, effort=EFFORT, seconds=SECONDS):
    """One of `PASSING` or `FAILING`, and the counterexample or the reason why there is none."""
    note = notes.get(key(condition), {})
    if condition.is_marked or "not_showable" in note:
        effort, seconds = round(effort * QUICK), seconds * QUICK
    found = try_deleting(runtime, condition, effort, seconds, note.get("given", ""))
    if condition.is_marked:
        return "false mark" if found.refuted_by else "marked", found.detail
    if "not_showable" in note:
        return "needless excuse" if found.refuted_by else "not showable", found.detail
    return found.refuted_by or "survives", found.detail


def false_proof(runtime, condition, seconds):
    """The solver's claim, if it finds every rule right without a condition that one of them needs."""
    found = standings_without(runtime, condition, seconds)
    return str(found[0]) if all(standing.level in ("proved", "bounded") for standing in found) else ""


def names_of(condition):
    return {condition.owner, *(word for one in condition.deletions for word in (one.name, one.topic))}


def parse_arguments(arguments, conditions):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these rules or topics")
    parser.add_argument("--changed", action="store_true", help="only what is stale or has failed")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the solver's time a condition")
    parser.add_argument(
        "--test-solver", action="store_true", help="fail if the solver proves what other means refute"
    )
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.names}.difference(*map(names_of, conditions))):
        parser.error(f"no rule or topic called {unknown[0]!r} has a condition")
    if not 0 < options.seconds < 1e6:
        parser.error("--seconds takes a positive number")
    if not has_solver():
        parser.error(f"the solver z3 is missing; install it with: {INSTALL_SOLVER}")
    return options


def main(arguments=None):
    conditions, notes, results, start = built_in_conditions(), read_notes(), read_results(), time.monotonic()
    options, failures = parse_arguments(arguments, conditions), []
    chosen = [one for one in conditions if not options.names or names_of(one) & {*options.names}]
    chosen = [one for one in chosen if not (options.changed and verdict_of(one, results, notes) in PASSING)]
    try:
        with Runtime() as runtime:
            for condition in chosen:
                verdict, detail = judge(runtime, condition, notes, seconds=options.seconds)
                results[key(condition)] = verdict, stamp(condition, notes)
                print(f"{verdict:15} {condition}", flush=True)
                if verdict in FAILING:
                    failures.append(f"{verdict}: {condition}\n  {detail}".rstrip())
                is_test = options.test_solver and verdict in MEANS and verdict != "solver"
                if is_test and (claim := false_proof(runtime, condition, options.seconds)):
                    failures.append(f"the solver says {claim} without {condition}\n  {detail}")
    finally:  # after Ctrl-C, `--changed` goes on from here
        write_results(conditions, results)
    counts = Counter(verdict_of(one, results, notes) for one in conditions)
    print("", *failures, sep="\n")
    shown = ", ".join(f"{word} {counts[word]}" for word in (*PASSING, *FAILING, "stale") if counts[word])
    print(f"{len(conditions)} conditions: {shown}\n{len(chosen)} took {time.monotonic() - start:.0f} s.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
