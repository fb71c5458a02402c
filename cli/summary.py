"""Show a report: a summary on standard error, JSON on standard output."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from graphopt.cli.terminal import console, printable
from graphopt.kernels.report import NO_ACTIVATIONS, KernelReport
from graphopt.report import Report, RewriteReport, SelfTestReport

_COLOURS = {"verified": "green", "unverified": "yellow", "mismatch": "red"}
_LEVEL_COLOURS = {
    "proved": "green",
    "bounded": "green",
    "tested": "yellow",
    "untested": "yellow",
    "unknown": "yellow",
    "failed": "red",
    "refuted": "red",
}
_ROWS, _WIDER = 10, 3


def show(report: Report, as_json: bool, quiet: bool, verbose: bool, warn: bool = True) -> None:
    """When quiet, only what is not `verified` is shown, and only if it deserves a warning."""
    if as_json:
        click.echo(json.dumps(report.to_dict()))
    out = console()
    if quiet:
        if report.status != "verified" and warn:
            _verdict(out, report)
        return
    if isinstance(report, RewriteReport):
        _changes(out, report, None if verbose else _ROWS)
    if isinstance(report, SelfTestReport) and (report._own or verbose):
        _standings(out, report)
    _verdict(out, report)
    if isinstance(report, RewriteReport) and report.quantization:
        for label, text in quantization_lines(report, None if verbose else _WIDER):
            _line(out, label, "bold", text)
    if report.regions:
        _line(out, "covered", "bold", coverage_text(report))
    elif report.assumed and not report.finite:
        _line(out, "assumed", "bold", "; ".join(report.assumed))
    if report.finite:
        _line(out, "finite", f"bold {_LEVEL_COLOURS[report.finite]}", finite_text(report))
    for place in report.unchecked[: None if verbose else _ROWS]:
        _line(out, "unchecked", "yellow", place)
    if text := target_text(report):
        _line(out, "target", "bold", text)
    if text := proofs_text(report):
        _line(out, "proofs", "bold", text)
    if report.kernels and (text := _kernels_text(report.kernels, isinstance(report, SelfTestReport))):
        _line(out, "kernels", "bold", text)
    for note in report.notes:
        _line(out, "note", "cyan", note)
    if isinstance(report, RewriteReport):
        where = "standard output" if report.output == "-" else report.output
        _line(out, "wrote", "bold", where or "nothing")


def _kernels_text(kernels: KernelReport, self_test: bool) -> str:
    if not kernels.checked:
        is_worth_saying = kernels.backend == "none" and kernels.note != NO_ACTIVATIONS
        return f"graphopt's own activation kernels were not run: {kernels.note}" * is_worth_saying
    place = {"host": "the CPU", "cuda": "the GPU (CUDA)", "metal": "the GPU (Metal)"}[kernels.backend]
    what = (
        f"{counted(kernels.checked, 'activation kernel')} of graphopt's own ran"
        if self_test
        else f"{counted(kernels.checked, 'activation')} of this model also ran in graphopt's own kernels"
    )
    return f"{what} on {place}, at most {kernels.worst_ulp:.3g} rounding steps from the exact result"


def coverage_text(report: Report) -> str:
    counts = report.regions or {}
    parts = [
        f"{counted(counts['identical'], 'node')} identical",
        f"{counted(counts['tested'], 'region')} tested",
    ]
    parts += [f"{counts['unchecked']:,} unchecked"] * bool(counts["unchecked"])
    return ", ".join(parts) + f"; for {'; '.join(report.assumed)}" * bool(report.assumed)


def quantization_lines(report: RewriteReport, most: int | None) -> list[tuple[str, str]]:
    """Each with its label. `most` limits the layers that are named."""
    found = report.quantization or {}
    sets = counted(found["held_out_sets"], "held-out set" if found["calibration_sets"] else "generated set")
    parts = [
        f"{found['metric']} error {found['error']:.2g} on {sets}, {found['bound']:.2g} with its margin",
        f"{report.bytes_after / report.bytes_before:.2f} of the size",
        f"{found['speed']:.2f} times as fast on one thread" if found["speed"] else "not timed",
    ]
    wider = [f"{each['layer']!r} stays {each['form']}: {each['why']}" for each in found["wider"][:most]]
    wider += [f"{left:,} more (-v)"] if (left := len(found["wider"]) - len(wider)) else []
    forms = "; ".join(f"{form}: {count:,}" for form, count in found["layers"].items())
    return [("quantized", "; ".join(parts)), ("layers", forms), *(("wider", text) for text in wider)]


def finite_text(report: Report) -> str:
    scope = f" for {'; '.join(report.assumed)}" if report.assumed else ""
    return f"{report.finite}{scope}" + (f": {report.doubt}" if report.doubt else "")


def target_text(report: Report) -> str:
    if not (target := report.target):
        return ""
    name = target["name"].partition(":")[0]
    if not target["ran"]:
        return f"{name} {target['table']}, not run"
    error = f", largest error {target['max_error']:.2g}" if "max_error" in target else ""
    sets = counted(target["input_sets"], "input set")
    return f"{name} {target['release']}, {target['status']} on {sets}{error}"


def proofs_text(report: Report) -> str:
    if isinstance(report, SelfTestReport):
        counts = Counter(level for _, level, _ in standing_rows(report))
        return ", ".join(f"{counts[level]:,} {level}" for level in _LEVEL_COLOURS if counts[level])
    if isinstance(report, RewriteReport) and report.rules:
        firings = counted(sum(report.rules.values()), "firing")
        return f"{report.proved_firings:,} of {firings} by proved rules; passes count as not proved"
    return ""


def standing_rows(report: SelfTestReport) -> list[tuple[str, str, str]]:
    """Each rule's name, standing and detail. A rule that did not pass its test is never shown as `tested`."""
    rows = []
    for name, level in report.proofs.items():
        if level == "refuted":  # the counterexample is shown with the failures
            rows.append((name, level, ""))
        elif name in report.failures:
            rows.append((name, "failed", ""))
        elif name in report.untested:
            rows.append((name, "untested", report.untested[name]))
        else:
            rows.append((name, level, report.proof_details[name]))
    return rows


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def nodes_text(report: RewriteReport, arrow: str) -> str:
    if report._converted:
        before, after = counted(report.nodes_before, "PyTorch call"), counted(report.nodes_after, "ONNX node")
        return f"{before} converted to {after}"
    return f"{report.nodes_before:,} {arrow} {counted(report.nodes_after, 'node')}"


def size_text(size: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**power:
            return f"{size / 2**power:.1f} {unit}"
    return f"{size} B"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], limit: int | None = None) -> Table:
    """Numbers go to the right, and rows past `limit` are counted."""
    rows = [*rows]
    found = Table(box=None, pad_edge=False, header_style="dim")
    for k, header in enumerate(headers):
        numeric = bool(rows) and isinstance(rows[0][k], int)
        found.add_column(printable(header), justify="right" if numeric else "left", overflow="fold")
    for row in rows[:limit]:
        found.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else printable(str(cell))) for cell in row))
    if limit is not None and len(rows) > limit:
        found.add_row(Text(f"{len(rows) - limit} more (-v)", "dim"))
    return found


def _line(out: Console, label: str, style: str, text: str, lines: bool = False) -> None:
    out.print(Text.assemble((f"{label}:", style), " ", printable(text, lines)), soft_wrap=True)


def _changes(out: Console, report: RewriteReport, limit: int | None) -> None:
    before, after = report.operators_before, report.operators_after
    sizes = f"{size_text(report.bytes_before)} -> {size_text(report.bytes_after)}"
    _line(out, printable(report.model or "model"), "bold", f"{nodes_text(report, '->')}, {sizes}")
    if not report.rules:
        return
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    changed = sorted((row for row in counts if row[1] != row[2]), key=lambda row: -abs(row[1] - row[2]))
    tables = (
        [table(("operator", "before", "after"), changed, limit)] if changed and not report._converted else []
    )
    grid = Table.grid(padding=(0, 4))
    grid.add_row(*tables, table(("rule", "fired"), report.rules.items(), limit))
    out.print()
    for line in out.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        out.print(text)
    out.print()


def _standings(out: Console, report: SelfTestReport) -> None:
    width = min(max(map(len, report.proofs), default=0), 40)
    for name, level, detail in standing_rows(report):
        line = Text.assemble(
            f"{printable(name):{width}}  ", (f"{level:8}", _LEVEL_COLOURS[level]), f"  {printable(detail)}"
        )
        line.rstrip()
        out.print(line, soft_wrap=True)
    out.print()


def _verdict(out: Console, report: Report) -> None:
    if isinstance(report, SelfTestReport):
        for name, failure in report.failures.items():
            _line(out, name, "bold red", failure, lines=True)
    for failure in report.kernels.failures if report.kernels else ():
        _line(out, "kernel", "bold red", failure)
    text = report.reason
    if report.status == "verified" and isinstance(report, SelfTestReport):
        text = f"all {report.rules_checked} rules pass their tests"
    elif report.status == "verified" and report.reason and report.tolerance and not report.regions:
        # The result was held to a budget.
        sets = counted(report.input_sets, "set")
        text = f"{report.reason.removesuffix('.')} ({sets}, budget {report.tolerance:g})"
    elif report.status == "verified" and (error := _error_text(report)):
        text = f"{error} on {counted(report.input_sets, 'input set')}"
        text += "" if report.tolerance is None else f" (tolerance {report.tolerance:.2g})"
    elif report.status == "verified":
        text = report.reason.removesuffix(".")
        text += f" ({counted(report.input_sets, 'input set')})" * bool(report.input_sets)
    _line(out, report.status, f"bold {_COLOURS[report.status]}", text)


def _error_text(report: Report) -> str:
    if report.region_error is not None:
        return f"region by region, not at the outputs; largest error in a region {report.region_error:.2g}"
    if report.max_error is not None and report.max_error > (report.tolerance or 0):
        return f"region by region, not at the outputs; their largest error is {report.max_error:.2g}"
    return "" if report.max_error is None else f"largest error {report.max_error:.2g}"
