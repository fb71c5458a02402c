"""`graphopt rewrite`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from graphopt.cli import flags, terminal
from graphopt.errors import GraphoptError, UsageError
from graphopt.options import FLOAT_TYPES, QUANTIZED_TYPES, Options
from graphopt.report import Report


def _rule_names(flag: str, purpose: str) -> Callable[[flags.Command], flags.Command]:
    return click.option(
        flag, multiple=True, metavar="NAMES", shell_complete=flags.complete_rule, help=purpose
    )


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=flags.FILE)
@click.option(
    "-o", "--output", type=flags.FILE, metavar="OUT", help="Where to write; a folder for several models."
)
@click.option("--sanitize-relu", is_flag=True, help="Make every Relu nan_to_num(relu(x)).")
@click.option("--propagate-nan", is_flag=True, help="Make max and min reductions treat NaN as PyTorch does.")
@click.option(
    "--stabilize", is_flag=True, help="Replace formulas that can give NaN or Inf with stable forms."
)
@click.option(
    "--dtype", type=click.Choice(FLOAT_TYPES), help="Convert; a half type keeps float32 where it would fail."
)
@click.option("--io-dtype", type=click.Choice(FLOAT_TYPES), help="The type of the float inputs and outputs.")
@click.option(
    "--quantize", type=click.Choice([*QUANTIZED_TYPES]), help="Quantize as far as --max-error allows."
)
@flags.budget("The error that --quantize or --dtype may cause.")
@flags.target("Fit the model to this runtime, and check it there.")
@click.option(
    "--compute-at-float", is_flag=True, help="Compute a half model's activations and norms in float32."
)
@click.option(
    "--opset",
    type=click.IntRange(min=1),
    metavar="N",
    help="Move to this opset, and use its fused operators.",
)
@flags.sizes("Pin an input's shape.", "Pin a named dimension.")
@click.option(
    "--outputs", multiple=True, metavar="VALUE", help="Cut the model to this output; may be repeated."
)
@_rule_names("--select", "Run only these rules, topics, tags or standings; `default` is the usual set.")
@_rule_names("--ignore", "Leave out these rules, topics, tags or standings.")
@flags.rule_files
@click.option("--keep", multiple=True, metavar="NAME", help="Leave this node or value untouched.")
@click.option(
    "--external-data/--no-external-data", default=None, help="Store weights in OUT.data, or embed them."
)
@click.option("--dry-run", is_flag=True, help="Rewrite and check, but write no model.")
@click.option("--verify/--no-verify", default=True, help="Check the result with the original (the default).")
@click.option(
    "--require-verify", is_flag=True, help="Exit 3, and write nothing, if the check cannot be done."
)
@flags.checking
@flags.reporting
def rewrite(
    models: tuple[str, ...], output: str | None, as_json: bool, quiet: bool, verbose: bool, **given: Any
) -> int:
    """Optimize a model, check the result, and write it.

    MODEL is an ONNX or .pt2 file, an exported folder, or - for standard input. OUT is MODEL.opt.onnx,
    MODEL.opt.pt2 or FOLDER.opt unless -o says otherwise. On a mismatch nothing is written.
    """
    options = Options(**given)
    if folder := next(filter(os.path.isdir, {*models} - {"-"}), None):
        if len(models) > 1:
            raise UsageError(f"{folder} is a folder, which is rewritten by itself")
        return _rewrite_folder(folder, output, options, as_json, quiet, verbose)
    outputs = _destinations(models, output, options)
    if not options.dry_run and any((out or model) == "-" for model, out in zip(models, outputs, strict=True)):
        if as_json:
            raise UsageError("standard output cannot carry both the model and --json; name a file with -o")
        if sys.stdout.isatty():
            raise UsageError("standard output is a terminal; redirect it, or name a file with -o")

    from graphopt.cli.html import write_page
    from graphopt.cli.summary import show
    from graphopt.commands import rewrite_file
    from graphopt.overwriting import refuse_crossed_outputs, weight_files_of

    if not options.dry_run:
        refuse_crossed_outputs(models, outputs)
    weights = {model: weight_files_of(model) for model in models} if len(models) > 1 else {}
    codes = []
    for model, destination in zip(models, outputs, strict=True):
        try:
            with terminal.progress(quiet, verbose) as progress:
                spared = frozenset(path for other in weights.keys() - {model} for path in weights[other])
                report = rewrite_file(model, destination, options, progress, spared)
        except GraphoptError as error:  # one bad model does not stop the others
            reason = str(error) if len(models) == 1 or model in str(error) else f"{model}: {error}"
            terminal.show_error(reason)
            if as_json:
                terminal.print_error_json(reason, error.exit_code, model)
            codes.append(error.exit_code)
            continue
        write_page(report, options.html)
        show(report, as_json, quiet, verbose, warn=options.verify)
        codes.append(_exit_code(report, options))
    return min(filter(None, codes), default=0)


def _rewrite_folder(
    folder: str, output: str | None, options: Options, as_json: bool, quiet: bool, verbose: bool
) -> int:
    from graphopt.cli.html import write_page
    from graphopt.cli.summary import show
    from graphopt.folders import rewrite_models_in

    with terminal.progress(quiet, verbose) as progress:
        reports = rewrite_models_in(folder, output, options, progress)
    for report in reports:
        write_page(report, options.html)
        show(report, as_json, quiet, verbose, warn=options.verify)
    return _exit_code(reports[-1], options)


def _exit_code(report: Report, options: Options) -> int:
    return {"mismatch": 1, "unverified": 3 * options.require_verify}.get(report.status, 0)


def _destinations(models: tuple[str, ...], output: str | None, options: Options) -> list[str | None]:
    if len(models) == 2 and output is None and os.path.exists(models[0]) and not os.path.exists(models[1]):
        raise UsageError(f"there is no file {models[1]}; to write to it, put -o before it")
    if len(models) > 1 and ("-" in (*models, output) or options.html or options.save_inputs):
        raise UsageError("-, --html and --save-inputs take one model at a time")
    if output is None or not (len(models) > 1 or os.path.isdir(output) or output.endswith(("/", os.sep))):
        return [output] * len(models)
    if "-" in models:
        raise UsageError("a model from standard input has no name; give -o a file, not a folder")
    if not os.path.isdir(output) and (os.path.exists(output) or output.lower().endswith((".onnx", ".pt2"))):
        raise UsageError(f"with several models -o names a folder, and {output} is not one")
    names = [Path(model).name for model in models]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"two models are called {repeated[0]}, and one would overwrite the other in {output}"
        )
    if not options.dry_run:
        os.makedirs(output, exist_ok=True)
    return [os.path.join(output, name) for name in names]
