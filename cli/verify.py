"""`graphopt verify`."""

from typing import Any

import click

from graphopt.cli import flags, terminal
from graphopt.options import Options


@click.command()
@click.argument("a", type=flags.FILE, required=False)
@click.argument("b", type=flags.FILE, required=False)
@flags.rule_files
@flags.checking
@flags.reporting
def verify(a: str | None, b: str | None, as_json: bool, quiet: bool, verbose: bool, **given: Any) -> int:
    """Check two models, one model, or graphopt itself.

    \b
    verify A B    do the two agree, and if not, where do they part?
    verify A      is it valid, and which node first gives a NaN or Inf?
    verify        test every kernel, and every rule or those of --rules
    """
    from graphopt.cli.html import write_page
    from graphopt.cli.summary import show
    from graphopt.commands import self_test, verify_files

    options = Options(**given)
    with terminal.progress(quiet, verbose) as progress:
        report = self_test(options, progress) if a is None else verify_files(a, b, options, progress)
    write_page(report, options.html)
    show(report, as_json, quiet, verbose)
    return {"verified": 0, "mismatch": 1, "unverified": 3}[report.status]
