"""`graphopt inspect`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

from graphopt.cli import flags, terminal

if TYPE_CHECKING:
    from graphopt.inspection import Declared, Inspection

_ROWS = 20


@click.command()
@click.argument("model", type=flags.FILE)
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="List every input, output and operator.")
def inspect(model: str, as_json: bool, verbose: bool) -> None:
    """Describe a model: its interface, operators, weights and type faults."""
    from graphopt.inspection import inspect_file

    found = inspect_file(model)
    if as_json:
        click.echo(json.dumps(found.to_dict()))
    else:
        _show(found, None if verbose else _ROWS)


def _show(found: Inspection, limit: int | None) -> None:
    from rich.text import Text

    from graphopt.cli.summary import counted, size_text, table

    out = terminal.console(stderr=False)

    def line(text: str, style: str = "") -> None:
        out.print(Text(terminal.printable(text), style), soft_wrap=True)

    facts = [counted(found.nodes, "node"), size_text(found.bytes)]
    facts += [counted(found.functions, "function")] * bool(found.functions)
    line(f"{found.model}: {', '.join(facts)}", "bold")
    kind = "exported program" if found.ir_version is None else f"ONNX, IR version {found.ir_version}"
    line(f"{kind}; opsets: {', '.join(f'{domain} {version}' for domain, version in found.opsets.items())}")
    if found.rewritten_with:
        line(f"rewritten with: {', '.join(found.rewritten_with)}")
    for name, (low, high) in found.ranges.items():
        line(
            f"written for: --range {name}={'-inf' if low is None else low},{'inf' if high is None else high}"
        )
    weights = [(name, w.tensors, w.elements, size_text(w.bytes)) for name, w in found.weights.items()]
    for listing in (
        table(("input", "type", "shape"), map(_row, found.inputs), limit),
        table(("output", "type", "shape"), map(_row, found.outputs), limit),
        table(("operator", "count"), found.operators.items(), limit),
        table(("weights", "tensors", "elements", "size"), weights),
    ):
        if listing.row_count:
            out.print()
            for segments in out.render_lines(listing, pad=False):
                text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
                text.rstrip()
                out.print(text)
    out.print()
    faults = found.type_faults
    if not faults:
        return line("no type faults", "green")
    mendable = sum(fault.remedy is not None for fault in faults)
    line(f"{counted(len(faults), 'type fault')}; `graphopt rewrite` can mend {mendable:,}", "bold red")
    for fault in faults:
        line(f"  {fault}")
        line(f"    {fault.remedy or 'no cast mends it'}", "dim")
    return None


def _row(port: Declared) -> tuple[str, str, str]:
    sizes = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    shape = "any" if port.shape is None else f"[{sizes}]"
    return port.name, port.dtype or "undeclared", shape + " (optional)" * port.has_default
