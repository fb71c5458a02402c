"""Standard error: messages and progress. Text from a model is shown, never interpreted."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_SILENT_SECONDS = 30


def printable(text: str, lines: bool = False) -> str:
    """The text with control characters escaped, line breaks too unless it has `lines` of its own."""
    return "".join(c if c.isprintable() or (lines and c == "\n") else repr(c)[1:-1] for c in text)


def console(stderr: bool = True) -> Console:
    from rich.console import Console

    class Piped(Console):
        def on_broken_pipe(self) -> None:  # rich would exit with 1, which here means a mismatch
            raise BrokenPipeError

    stream = sys.stderr if stderr else sys.stdout
    # A log file has no width, so nothing is folded for it.
    width = None if stream.isatty() else 10_000
    return Piped(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def show_table(table: Table) -> None:
    """On standard output, after an empty line, and without spaces at the ends of its lines."""
    from rich.text import Text

    out = console(stderr=False)
    out.print()
    for segments in out.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        out.print(text)


def show_error(message: str) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable(message, lines=True)}", err=True)


def print_error_json(reason: str, exit_code: int, model: str | None = None) -> None:
    status = {1: "mismatch", 3: "unverified"}.get(exit_code, "error")
    click.echo(json.dumps({"status": status, "reason": reason} | ({"model": model} if model else {})))


@contextmanager
def progress(quiet: bool, verbose: bool) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal.

    Elsewhere, long work gets a line now and then, and all steps when asked for.
    """
    if verbose and not quiet:
        yield lambda step: click.echo(printable(step), err=True)
    elif quiet:
        yield lambda step: None
    elif not sys.stderr.isatty():
        last = time.monotonic()

        def now_and_then(step: str) -> None:
            nonlocal last
            if time.monotonic() - last > _SILENT_SECONDS:
                last = time.monotonic()
                click.echo(printable(step), err=True)

        yield now_and_then
    else:
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("dots")
        with Live(spinner, console=console(), transient=True, redirect_stdout=False, refresh_per_second=8):
            yield lambda step: spinner.update(text=Text(printable(step)))
