"""Test and prove the built-in rules, and write their standings to rewrites/rules/standings.jsonl."""

import argparse
import ast
import inspect
import json
import sys
import time
from collections import Counter
from contextlib import closing
from functools import cache
from importlib import import_module

from graphopt.proofs.firing import promotes
from graphopt.proofs.workers import INSTALL_SOLVER, THOROUGH_SECONDS, examine_rules, has_solver
from graphopt.rewrites import catalog, helpers, standings
from graphopt.rewrites.fingerprints import digest, fingerprint
from graphopt.rewrites.language.syntax import Guarded, Rule, parts
from graphopt.rewrites.language.terms import Call, subterms
from graphopt.rewrites.promotion import lattice
from graphopt.rewrites.standings import LEVELS, Line, parse_lines

SLOWEST = 8


def built_in_rules():
    return [rule for rule in catalog.everything() if isinstance(rule, Rule)]


def module_source(module):
    return inspect.getsource(import_module(module))


@cache
def definitions(module):
    """For each global name of a module of helpers: its code, and the names that the code reads."""
    source, found = module_source(module), {}
    lines = source.split("\n")
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{helpers.__name__}."):
            found |= {alias.asname or alias.name: ("", {(node.module, alias.name)}) for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
            stored = [name.id for name in names if isinstance(name.ctx, ast.Store)]
            entry = code_of(node, lines), {(module, name.id) for name in names}
            found |= dict.fromkeys([node.name] if hasattr(node, "name") else stored, entry)
    return found


def code_of(node, lines):
    """The text without docstring and comment lines. A dump of the tree would vary with Python's version."""
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    numbers = set(range(first, node.end_lineno + 1))
    if hasattr(node, "body") and ast.get_docstring(node):
        numbers -= set(range(node.body[0].lineno, node.body[0].end_lineno + 1))
    return "\n".join(lines[k - 1] for k in sorted(numbers) if lines[k - 1].strip()[:1] not in ("", "#"))


def helpers_digest(rule):
    """It covers the helpers that the rule calls, and whatever they use in rewrites/helpers/."""
    guards = [part.guard for part in parts(rule.pattern) if isinstance(part, Guarded)]
    terms = [rule.replacement, *(term for _, term in rule.clauses), *guards]
    called = {part.helper for term in terms for part in subterms(term) if isinstance(part, Call)}
    functions = [helpers.HELPERS[name].function for name in called]
    pending, code = [(function.__module__, function.__name__) for function in functions], {}
    for module, name in pending:
        if (module, name) not in code and name in definitions(module):
            code[module, name], read = definitions(module)[name]
            pending += read
    if promotes(rule):  # the first of these rules that fits wins, so each depends on the others
        code["rules"] = "".join(map(fingerprint, catalog.topic_rules(rule.topic)))
        code["lattice"] = "\n".join(text for text, _ in definitions(lattice.__name__).values())
    return digest("\n".join(sorted(code.values()))) if code else ""


def read_lines():
    return {line.name: line for line in parse_lines(standings.FILE.read_text("utf-8"))}


def write_lines(rules, lines):
    """In the order of the rules, and without the lines of rules that are gone."""
    text = "".join(json.dumps(vars(lines[rule.name])) + "\n" for rule in rules if rule.name in lines)
    standings.FILE.write_text(text, "utf-8", newline="\n")


def is_current(rule, lines):
    line = lines.get(rule.name)
    return line is not None and (line.fingerprint, line.helpers) == (fingerprint(rule), helpers_digest(rule))


def parse_arguments(arguments, rules):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these rules or topics")
    parser.add_argument("--changed", action="store_true", help="only the rules whose line is stale")
    parser.add_argument("--seconds", type=float, default=THOROUGH_SECONDS, help="the solver's time a rule")
    parser.add_argument("--workers", type=int, help="how many processes; by default one a core")
    options = parser.parse_args(arguments)
    if unknown := sorted({*options.names} - {word for rule in rules for word in (rule.name, rule.topic)}):
        parser.error(f"there is no rule or topic called {unknown[0]!r}")
    if not 0 < options.seconds < 1e6 or (options.workers is not None and options.workers < 1):
        parser.error("--seconds and --workers take a positive number")
    if not has_solver():
        parser.error(f"the solver z3 is missing; install it with: {INSTALL_SOLVER}")
    return options


def summarize(rules, lines, outcomes, seconds):
    counts = Counter(lines[rule.name].level if is_current(rule, lines) else "stale" for rule in rules)
    shown = ", ".join(f"{counts[level]} {level}" for level in (*LEVELS, "stale") if counts[level])
    slowest = sorted(outcomes, key=lambda outcome: -outcome.seconds)[:SLOWEST]
    print(f"\n{len(rules)} rules: {shown}")
    print("slowest:", ", ".join(f"{o.rule.name} {o.seconds:.1f} s" for o in slowest) or "none")
    print(f"{len(outcomes)} rules took {seconds:.0f} s. Now run scripts/write_rule_reference.py.")
    for outcome in outcomes:
        if outcome.failure:
            print(f"\n{outcome.rule.location}: {outcome.rule.name}: {outcome.failure}")


def main(arguments=None):
    rules, lines, start = built_in_rules(), read_lines(), time.monotonic()
    options = parse_arguments(arguments, rules)
    chosen = [rule for rule in rules if not options.names or {rule.name, rule.topic} & {*options.names}]
    chosen = [rule for rule in chosen if not (options.changed and is_current(rule, lines))]
    # These are taken first, so that a helper which is edited during the run leaves its rules stale.
    digests = {rule: (fingerprint(rule), helpers_digest(rule)) for rule in chosen}
    outcomes = []
    try:
        with closing(examine_rules(chosen, seconds=options.seconds, workers=options.workers)) as each:
            for outcome in each:
                rule, standing = outcome.rule, outcome.standing
                lines[rule.name] = Line(rule.name, standing.level, standing.detail, *digests[rule])
                outcomes.append(outcome)
                print(f"{rule.name:34} {outcome.seconds:5.1f} s  {standing}", flush=True)
    finally:  # after Ctrl-C, `--changed` goes on from here
        write_lines(rules, lines)
    summarize(rules, lines, outcomes, time.monotonic() - start)
    return int(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
