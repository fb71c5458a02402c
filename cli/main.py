"""The `graphopt` command: its subcommands, and how a run ends. Nothing heavy is imported before one runs."""

import contextlib
import gc
import os
import signal
import sys
from itertools import takewhile
from types import FrameType

import click

from graphopt import __version__
from graphopt.cli.bench import bench
from graphopt.cli.completion import completion
from graphopt.cli.inspect import inspect
from graphopt.cli.rewrite import rewrite
from graphopt.cli.rules import rules
from graphopt.cli.streams import dependable_streams
from graphopt.cli.terminal import print_error_json, show_error
from graphopt.cli.verify import verify
from graphopt.errors import GraphoptError

# As if SIGPIPE had ended the process.
_CLOSED_PIPE = 141


class _Commands(click.Group):
    """click exits with 1 on a closed pipe, which here means a mismatch, so it must not see the error."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BrokenPipeError:
            raise click.exceptions.Exit(_CLOSED_PIPE) from None

    def invoke(self, ctx: click.Context) -> object:
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:
            return _CLOSED_PIPE
        return code


@click.group(
    cls=_Commands,
    commands=[rewrite, verify, inspect, bench, rules, completion],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 1 a mismatch or a finding, 2 bad usage or a bad file, 3 not checked.",
)
@click.version_option(__version__, "--version", prog_name="graphopt")
def cli() -> None:
    """Simplify ONNX and PyTorch exported graphs, mend their types, and check the result."""


def run(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    try:
        return int(cli.main(arguments, "graphopt", standalone_mode=False) or 0)
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except Exception as error:
        reason, code = _explained(error)
        with contextlib.suppress(OSError):  # the exit code still tells
            error.show() if isinstance(error, click.ClickException) else show_error(reason)
        with contextlib.suppress(OSError):
            if "--json" in takewhile("--".__ne__, sys.argv[1:] if arguments is None else arguments):
                print_error_json(reason, code)
        return code


def _explained(error: Exception) -> tuple[str, int]:
    """What to tell the user, and the exit code."""
    if isinstance(error, click.ClickException):
        return error.format_message(), error.exit_code
    if isinstance(error, GraphoptError):
        return str(error), error.exit_code
    if isinstance(error, MemoryError):
        return "out of memory", 2
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error), 2
    if os.environ.get("GRAPHOPT_TRACEBACK"):
        raise error
    return f"a fault in graphopt: {error!r}. Set GRAPHOPT_TRACEBACK=1 for details, and please report it.", 2


def _terminate(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)  # which unwinds, and so removes temporary files


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), _terminate)
    # A graph is many small objects that all stay alive, which the collector would scan again and again.
    gc.set_threshold(200_000, 50, 100)
    with dependable_streams():
        code = run()
    gc.freeze()  # or Python scans them all once more as it exits
    sys.exit(code)
