"""The flags that several commands share."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from graphopt.options import BACKENDS, METRICS

Command = TypeVar("Command", bound=Callable[..., Any])
#: A path that shells complete. Whether it can be read is for the code that reads it to say.
FILE = click.Path(readable=False, allow_dash=True)


def stack(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _writable(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    """Fail before the work is done, and not after."""
    if path is not None and (
        path == "-" or os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or ".")
    ):
        raise click.BadParameter(f"{path} is no file in a folder that exists")
    return path


def _ranges(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """`name=-3,3` to a mapping. The name may hold `=` itself."""
    found: dict[str, Any] = {}
    for item in given:
        name, _, text = item.rpartition("=")
        try:
            low, high = map(float, text.strip("[]() ").split(","))
        except ValueError:
            name = ""
        if not name:
            raise click.BadParameter(f"expected {parameter.metavar}, as in x=-3,3, and got {item!r}")
        if name in found:
            raise click.BadParameter(f"{name!r} is given twice")
        found[name] = low, high
    return found


def _sizes(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """`name=1,3` to a mapping. The name may hold `=` and `:` itself."""
    found: dict[str, Any] = {}
    for item in given:
        name, _, text = item.rpartition("=")
        try:
            sizes = [int(part) for part in text.strip("[]() ").replace("x", ",").split(",") if part.strip()]
        except ValueError:
            name = ""
        if not name or (parameter.name == "dim" and len(sizes) != 1):
            raise click.BadParameter(f"expected {parameter.metavar}, and got {item!r}")
        found[name] = sizes[0] if parameter.name == "dim" else sizes
    return found


def sizes(for_shape: str, for_dim: str) -> Callable[[Command], Command]:
    return stack(
        click.option("--shape", multiple=True, callback=_sizes, metavar="INPUT=1,3,224,224", help=for_shape),
        click.option("--dim", multiple=True, callback=_sizes, metavar="NAME=1", help=for_dim),
    )


def complete_rule(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from graphopt.rewrites.catalog import KINDS, everything

    words = {"all", "default", *KINDS, *(w for r in everything() for w in (r.name, r.topic, *r.tags))}
    earlier, comma, last = start.rpartition(",")
    return sorted(earlier + comma + word for word in words if word.startswith(last))


def _complete_target(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from graphopt.runtimes.targets.table import target_names

    return [name for name in target_names() if name.startswith(start)]


def target(purpose: str) -> Callable[[Command], Command]:
    names = "onnxruntime, onnxruntime:1.17 and the like, openvino, tract, opencv or tensorrt"
    return click.option(
        "--target", metavar="NAME", shell_complete=_complete_target, help=f"{purpose} NAME is {names}."
    )


def budget(purpose: str) -> Callable[[Command], Command]:
    measures = "l2 (the default) of each output, kl of the first one's softmax, or the share of top1 changes."
    return stack(
        click.option("--max-error", type=float, metavar="E", help=purpose),
        click.option("--metric", type=click.Choice(METRICS), help=f"What --max-error measures: {measures}"),
    )


rule_files = click.option("--rules", type=FILE, multiple=True, metavar="FILE", help="Add your own rule file.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")

providing = stack(
    click.option("--provider", metavar="NAME", help="Run on this onnxruntime execution provider."),
    click.option(
        "--custom-ops",
        type=FILE,
        multiple=True,
        metavar="LIBRARY",
        help="Load custom operators into onnxruntime.",
    ),
)
checking = stack(
    click.option("--inputs", type=FILE, multiple=True, metavar="FILE.npz", help="Check on these inputs."),
    click.option(
        "--range",
        multiple=True,
        callback=_ranges,
        metavar="INPUT=LO,HI",
        help="What an input can be; may be repeated.",
    ),
    click.option("--rtol", type=float, help="Relative tolerance of the check."),
    click.option("--atol", type=float, help="Absolute tolerance of the check."),
    click.option("--seed", type=int, default=0, help="Seed for generated inputs."),
    click.option(
        "--save-inputs",
        type=FILE,
        callback=_writable,
        metavar="FILE.npz",
        help="Save the inputs that show a mismatch.",
    ),
    click.option("--backend", type=click.Choice(BACKENDS), default="auto", help="Where native kernels run."),
    providing,
    click.option(
        "--trust", is_flag=True, help="Let PyTorch load a .pt2 as it is, which can run code from it."
    ),
)
reporting = stack(
    as_json,
    click.option(
        "--html", type=FILE, callback=_writable, metavar="FILE", help="Write a report as one web page."
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors."),
    click.option("-v", "--verbose", is_flag=True, help="Print every step, operator and rule."),
)
