"""`graphopt bench`."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from graphopt.cli import flags, terminal
from graphopt.errors import first_few
from graphopt.options import Options

if TYPE_CHECKING:
    from graphopt.timing.figures import Figures
    from graphopt.timing.race import Race

_OPERATORS = 6


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=flags.FILE)
@flags.target("Time the models in this runtime, and not in onnxruntime.")
@click.option("--inputs", type=flags.FILE, multiple=True, metavar="FILE.npz", help="Time these inputs.")
@flags.sizes("The shape of a generated input.", "The size of a named dimension in generated inputs.")
@click.option("--threads", type=click.IntRange(1, 1024), metavar="N", help="By default the runtime chooses.")
@click.option(
    "--seconds", type=click.IntRange(0, 3600), default=3, metavar="S", help="Time each model so long."
)
@flags.providing
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="Print every step and operator.")
def bench(
    models: tuple[str, ...], threads: int | None, seconds: int, as_json: bool, verbose: bool, **given: Any
) -> None:
    """Time models side by side: latency, memory and the slowest operators.

    Each is compared with the first. A difference within the noise is called that.
    """
    from graphopt.timing.race import race

    with terminal.progress(False, verbose) as progress:
        found = race(models, Options(**given), threads or 0, seconds, progress)
    if as_json:
        click.echo(json.dumps(asdict(found)))
    else:
        _show(found, None if verbose else _OPERATORS)


def _show(found: Race, limit: int | None) -> None:
    from graphopt.cli.summary import counted, size_text, table

    threads = f", {counted(found.threads, 'thread')}" * bool(found.threads)
    inputs = first_few([f"{name} {[*shape]}" for name, shape in found.shapes[0].items()]) or "none"
    more = f", and {counted(len(found.shapes) - 1, 'more set')}" * (len(found.shapes) > 1)
    origin = "given inputs" if found.are_inputs_given else "generated inputs (--dim sets their sizes)"
    click.echo(terminal.printable(f"{found.runtime} {found.release}{threads}; {origin}: {inputs}{more}"))
    rows = [
        (
            each.model,
            _time_text(each.seconds),
            f"{_time_text(each.low)} to {_time_text(each.high)}",
            _time_text(each.load_seconds),
            size_text(each.peak_bytes) if each.peak_bytes else "unknown",
        )
        for each in found.models
    ]
    terminal.show_table(
        table(("model", "median", "80% of the runs", "load and first run", "peak memory"), rows)
    )
    ops = {
        op: max(_spent(each, op) for each in found.models) for each in found.models for op in each.operators
    }
    if ops:
        shares = (
            (op, *(_share_text(each, op) for each in found.models))
            for op in sorted(ops, key=lambda op: -ops[op])
        )
        terminal.show_table(table(("operator", *(each.model for each in found.models)), shares, limit))
    for k, each in enumerate(found.models):
        if versus := each.comparison:
            figure = f"{versus.speed:.2f} times the speed of {found.models[0].model}"
            line = f"{each.model}: {versus.verdict}; {figure} ({versus.low:.2f} to {versus.high:.2f})"
            click.echo("\n" * (k == 1) + terminal.printable(line))


def _spent(figures: Figures, op: str) -> float:
    return figures.operators.get(op, 0) * figures.seconds


def _share_text(figures: Figures, op: str) -> str:
    return (
        f"{figures.operators[op]:.0%}, {_time_text(_spent(figures, op))}" if op in figures.operators else ""
    )


def _time_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"
