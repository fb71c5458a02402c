"""`graphopt verify`."""

from typing import Any

import click

from graphopt.cli import flags, terminal
from graphopt.options import Options
from graphopt.report import Report


@click.command()
@click.argument("a", type=flags.FILE, required=False)
@click.argument("b", type=flags.FILE, required=False)
@flags.rule_files
@click.option("--prove", is_flag=True, help="Prove the built-in rules again, or give yours more time.")
@click.option(
    "--save-counterexamples",
    type=flags.FILE,
    metavar="DIR",
    help="Save two models and their inputs for each refuted rule.",
)
@flags.budget("Judge B by this error at its outputs.")
@flags.target("Run the model, or B, in this runtime too.")
@flags.checking
@flags.reporting
def verify(a: str | None, b: str | None, as_json: bool, quiet: bool, verbose: bool, **given: Any) -> int:
    """Check two models, one model, or graphopt itself.

    \b
    verify A B    do the two agree, and if not, where do they part?
    verify A      is it valid, and can it give a NaN or Inf? --range allows a proof
    verify        test every kernel and rule; with --rules, test and prove yours
    """
    from graphopt.cli.html import write_page
    from graphopt.cli.summary import show
    from graphopt.commands import verify_files

    options = Options(**given)
    with terminal.progress(quiet, verbose) as progress:
        if a is None:
            from graphopt.self_test import self_test

            report: Report = self_test(options, progress)
        else:
            report = verify_files(a, b, options, progress)
    write_page(report, options.html)
    show(report, as_json, quiet, verbose)
    return {"verified": 0, "mismatch": 1, "unverified": 3}[report.status]
