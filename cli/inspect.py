"""`graphopt inspect`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

import click

from graphopt.cli import flags, terminal
from graphopt.errors import first_few

if TYPE_CHECKING:
    from graphopt.inspection import Declared, Inspection, InTarget

_ROWS = 20


@click.command()
@click.argument("model", type=flags.FILE)
@flags.target("List what this runtime would refuse or get wrong.")
@flags.as_json
@click.option("-v", "--verbose", is_flag=True, help="List every input, output and operator.")
def inspect(model: str, target: str | None, as_json: bool, verbose: bool) -> None:
    """Describe a model: its interface, operators, weights and type faults."""
    from graphopt.inspection import inspect_file

    found = inspect_file(model, target)
    if as_json:
        click.echo(json.dumps(found.to_dict()))
    else:
        _show(found, limit := None if verbose else _ROWS)
        if found.target:
            _show_target(found.target, limit)
            for note in found.target.notes:
                _line(note, "cyan")


def _line(text: str, style: str = "") -> None:
    from rich.text import Text

    terminal.console(stderr=False).print(Text(terminal.printable(text), style), soft_wrap=True)


def _show_target(found: InTarget, limit: int | None) -> None:
    """Nodes with the same obstacle share a line."""
    from graphopt.cli.summary import counted

    name = f"{found.name.partition(':')[0]} {found.table}"
    if not found.obstacles:
        return _line(f"{name}: its table has nothing against this model", "green")
    mendable = sum(obstacle.mendable for obstacle in found.obstacles)
    _line(
        f"{name}: {counted(len(found.obstacles), 'obstacle')}; `graphopt rewrite --target {found.name}` "
        f"can mend {mendable:,}",
        "bold red",
    )
    groups: dict[tuple[str, str], list[str]] = {}
    for obstacle in sorted(found.obstacles, key=lambda obstacle: obstacle.mendable):
        left = "cannot be mended" if obstacle.certain else "has no safer form, so a run must tell"
        nodes = groups.setdefault((obstacle.reason, "can be mended" if obstacle.mendable else left), [])
        if obstacle.node:
            nodes.append(repr(obstacle.node))
    for (reason, outlook), nodes in groups.items():
        _line(f"  {reason}")
        _line(
            f"    {outlook}; at {first_few(nodes, 3 if limit else len(nodes))}"
            if nodes
            else f"    {outlook}",
            "dim",
        )
    return _line(found.advice) if found.advice else None


def _show(found: Inspection, limit: int | None) -> None:
    from graphopt.cli.summary import counted, size_text, table

    facts = [counted(found.nodes, "node"), size_text(found.bytes)]
    facts += [counted(found.functions, "function")] * bool(found.functions)
    _line(f"{found.model}: {', '.join(facts)}", "bold")
    kind = "exported program" if found.ir_version is None else f"ONNX, IR version {found.ir_version}"
    _line(f"{kind}; opsets: {', '.join(f'{domain} {version}' for domain, version in found.opsets.items())}")
    if found.rewritten_with:
        _line(f"rewritten with: {', '.join(found.rewritten_with)}")
    for name, (low, high) in found.ranges.items():
        _line(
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
            terminal.show_table(listing)
    click.echo()
    faults = found.type_faults
    if not faults:
        return _line("no type faults", "green")
    mendable = sum(fault.remedy is not None for fault in faults)
    _line(f"{counted(len(faults), 'type fault')}; `graphopt rewrite` can mend {mendable:,}", "bold red")
    for fault in faults:
        _line(f"  {fault}")
        _line(f"    {fault.remedy or 'no cast mends it'}", "dim")
    return None


def _row(port: Declared) -> tuple[str, str, str]:
    sizes = ", ".join("?" if size is None else str(size) for size in port.shape or ())
    shape = "any" if port.shape is None else f"[{sizes}]"
    return port.name, port.dtype or "undeclared", shape + " (optional)" * port.has_default
