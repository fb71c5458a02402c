"""`verify` without a model: test every native kernel, and test and prove rules."""

import shlex
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from graphopt.errors import UsageError
from graphopt.job import Progress
from graphopt.kernels.report import require_backend
from graphopt.kernels.selftest import check_kernels
from graphopt.options import Options
from graphopt.overwriting import refuse_overwriting
from graphopt.proofs.workers import INSTALL_SOLVER, THOROUGH_SECONDS, Outcome, examine_rules, has_solver
from graphopt.report import SelfTestReport
from graphopt.rewrites import catalog
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.standings import Standing, standing_of
from graphopt.saving_counterexamples import prepare_folder, save_counterexample

#: The solver's time for one of the user's rules, without --prove.
_QUICK_SECONDS = 7.0


def self_test(options: Options, progress: Progress) -> SelfTestReport:
    """The rules are the user's, or else the built-in ones."""
    if options.target is not None:
        raise UsageError("--target needs a model to run there")
    rules = [rule for rule in catalog.everything(options.rules) if isinstance(rule, Rule)]
    if options.rules and not (rules := [*filter(catalog.is_users, rules)]):
        raise UsageError(f"there is no rule in {', '.join(map(str, options.rules))}")
    if options.prove and not has_solver():
        raise UsageError(f"--prove needs the solver z3; install it with: {INSTALL_SOLVER}")
    refuse_overwriting(options)
    require_backend(options.backend)
    if (folder := options.save_counterexamples) is not None:
        prepare_folder(folder)
    with ThreadPoolExecutor(1) as pool:  # the rules run in other processes meanwhile
        testing = pool.submit(check_kernels, options.backend)
        outcomes = _examine(rules, options, progress)
        progress("Testing the native kernels")
        kernels = testing.result()

    failures = {o.rule.name: f"{o.rule.location}: {o.failure}" for o in outcomes if o.failure}
    untested = dict(sorted((o.rule.name, o.untested) for o in outcomes if o.untested))
    standings = {o.rule.name: o.standing for o in outcomes if o.standing}
    saved = {
        o.rule.name: save_counterexample(o.rule.name, o.counterexample, folder)
        for o in outcomes
        if o.counterexample and folder is not None
    }
    faults = [f"{len(failures)} of {len(rules)} rules fail their test."] if failures else []
    faults += (
        [f"{len(kernels.failures)} native kernels disagree with their reference."] if kernels.failures else []
    )
    gaps = [f"{len(untested)} of {len(rules)} rules cannot be tested with this onnxruntime."] * bool(untested)
    notes = [f"The rule {name} is not tested here: {why}." for name, why in untested.items()]
    if options.rules and not has_solver():
        notes.append(f"No rule was proved, since the solver is missing; install it with: {INSTALL_SOLVER}")
    if not (options.rules or options.prove):
        notes.append("The proofs are those that graphopt ships; `graphopt verify --prove` makes them again.")
    return SelfTestReport(
        status="mismatch" if faults else "unverified" if untested else "verified",
        reason=" ".join(faults + gaps),
        notes=(*notes, *_replay_notes(saved, failures)),
        kernels=kernels,
        rules_checked=len(rules) - len(untested),
        failures=failures,
        untested=untested,
        proofs={name: standing.level for name, standing in standings.items()},
        proof_details={name: standing.detail for name, standing in standings.items()},
        counterexamples=None if folder is None else saved,
        _own=bool(options.rules),
    )


def _examine(rules: list[Rule], options: Options, progress: Progress) -> list[Outcome]:
    """Each outcome has a standing."""
    seconds = THOROUGH_SECONDS if options.prove else _QUICK_SECONDS if options.rules else None
    libraries = tuple(map(Path, options.custom_ops))
    found = []
    progress("Testing the rules")
    with closing(examine_rules(rules, options.seed, libraries, seconds if has_solver() else None)) as each:
        for number, outcome in enumerate(each, 1):
            progress(f"Tested rule {number} of {len(rules)}: {outcome.rule.name}")
            found.append(outcome if outcome.standing else _without_solver(outcome))
    return found


def _without_solver(outcome: Outcome) -> Outcome:
    if catalog.is_users(outcome.rule):
        return replace(outcome, standing=Standing("tested", "the solver is not installed"))
    shipped = standing_of(outcome.rule)
    return replace(outcome, standing=shipped, failure=shipped.detail * (shipped.level == "refuted"))


def _replay_notes(saved: Mapping[str, Mapping[str, str]], failures: Mapping[str, str]) -> list[str]:
    """A rule can be wrong in the last digit alone, which the usual tolerance would let pass."""
    notes = []
    for name, paths in saved.items():
        files = shlex.join([paths["left"], paths["right"], "--inputs", paths["inputs"]])
        notes.append(f"To replay the counterexample to {name}: graphopt verify {files} --rtol 0 --atol 0")
    if any("-0.0 on the" in failures[name] for name in saved):
        notes.append(
            "`graphopt verify` takes -0.0 for 0.0. To see such a difference, compare the outputs' bits."
        )
    return notes
