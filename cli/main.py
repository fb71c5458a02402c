"""The `graphopt` command: its subcommands, and how a run ends. Nothing heavy is imported before one runs."""

import gc
import os
import signal
import sys
from types import FrameType

import click

from graphopt import __version__
from graphopt.cli.completion import completion
from graphopt.cli.inspect import inspect
from graphopt.cli.rewrite import rewrite
from graphopt.cli.rules import rules
from graphopt.cli.terminal import show_error
from graphopt.cli.verify import verify
from graphopt.errors import GraphoptError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            code = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError:  # click would exit with 1, which here means a mismatch
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains when it flushes at exit
            return 141  # as if SIGPIPE had ended it
        return code


@click.group(
    cls=_Commands,
    commands=[rewrite, verify, inspect, rules, completion],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 success, 1 a mismatch or a finding, 2 bad usage or a bad file, 3 not checked.",
)
@click.version_option(__version__, "--version", prog_name="graphopt")
def cli() -> None:
    """Simplify ONNX and PyTorch exported graphs, mend their types, and check the result."""


def run(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit code."""
    try:
        code: int = cli.main(arguments, "graphopt", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except GraphoptError as error:
        show_error(str(error))
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except MemoryError:
        show_error("out of memory")
        return 2
    except OSError as error:
        show_error(f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error))
        return 2
    except Exception as error:
        if os.environ.get("GRAPHOPT_TRACEBACK"):
            raise
        show_error(
            f"a fault in graphopt: {error!r}. Set GRAPHOPT_TRACEBACK=1 for details, and please report it."
        )
        return 2
    return code


def _terminate(number: int, frame: FrameType | None) -> None:
    raise SystemExit(128 + number)  # which unwinds, and so removes temporary files


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), _terminate)
    # A graph is many small objects that all stay alive, which the collector would scan again and again.
    gc.set_threshold(200_000, 50, 100)
    sys.exit(run())
