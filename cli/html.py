"""A report as one web page that needs no script, no other file and no network."""

from collections.abc import Iterable, Sequence
from html import escape

from graphopt.cli.html_plot import plot, trade_off
from graphopt.cli.summary import (
    counted,
    coverage_text,
    finite_text,
    nodes_text,
    proofs_text,
    quantization_lines,
    size_text,
    standing_rows,
    target_text,
)
from graphopt.cli.terminal import printable
from graphopt.formats.files import publish, staging
from graphopt.options import PathLike
from graphopt.report import Report, RewriteReport, SelfTestReport

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #667085; --line: #d9dee7; --page: #fff;
  --before: #b4bccb; --after: #2f6fde; --verified: #157f4a; --unverified: #a16207; --mismatch: #c62f2f }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #98a2b3; --line: #343b48;
  --page: #14181f; --before: #566074; --after: #6ea0ff; --verified: #4cc38a; --unverified: #e5b454;
  --mismatch: #ff7a7a } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1040px; margin: 24px auto; padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 } h2 { font-size: 16px; margin: 22px 0 6px } p { margin: 6px 0 }
.verified { color: var(--verified) } .unverified { color: var(--unverified) }
.mismatch { color: var(--mismatch) } .note, dt, th { color: var(--soft); font-weight: normal }
dl { display: flex; flex-wrap: wrap; gap: 8px 40px; margin: 14px 0 } dd { margin: 0; font-size: 19px }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr));
  gap: 0 40px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 2px 10px 2px 0; text-align: left; border-bottom: 1px solid var(--line) }
.number { text-align: right; white-space: nowrap } .bars { width: 24% }
.bars div { height: 6px; margin: 1px 0; background: var(--after) }
.bars div:first-child:not(:last-child) { background: var(--before) }
svg { width: 100%; font-size: 12px } svg text { fill: var(--soft) } .grid { stroke: var(--line) }
.range { stroke: var(--before) } .error { fill: var(--after) } .bad { fill: var(--mismatch) }
.proved { stroke: var(--verified); stroke-width: 2 } .open { stroke: var(--unverified); stroke-width: 2 }
.fault { stroke: var(--mismatch); stroke-dasharray: 4 3 } .hit { fill: transparent }
.hit:hover { fill: var(--after); opacity: .25 }
"""


def write_page(report: Report, path: PathLike | None) -> None:
    if path is not None:
        with staging(path) as staged:
            staged.write_text(render_html(report), "utf-8", "replace")
            publish(staged, path)


def render_html(report: Report) -> str:
    name = _text(report.model or "graphopt")
    parts = [f'<h1>{name}: <span class="{_text(report.status)}">{_text(report.status)}</span></h1>']
    parts += [f'<p id="reason">{_text(report.reason)}</p>'] if report.reason else []
    parts += [f'<p class="note">{_text(note)}</p>' for note in report.notes]
    parts += [f'<p id="covered">Covered: {_text(coverage_text(report))}.</p>'] if report.regions else []
    parts += [f'<p id="finite">Finite: {_text(finite_text(report))}.</p>'] if report.finite else []
    parts += [f'<p class="unverified">Unchecked: {_text(place)}.</p>' for place in report.unchecked]
    parts += [f'<p id="target">Target: {_text(text)}.</p>'] if (text := target_text(report)) else []
    parts += [f'<p id="proofs">Proofs: {_text(text)}.</p>'] if (text := proofs_text(report)) else []
    facts = (f"<div><dt>{label}</dt><dd>{_text(fact)}</dd></div>" for label, fact in _facts(report))
    parts.append(f"<dl>{''.join(facts)}</dl>")
    if isinstance(report, RewriteReport) and (found := report.quantization):
        parts += ["<h2>Error against size</h2>", trade_off(found["trials"], found["budget"])]
        parts += [
            f"<p>{label.capitalize()}: {_text(text)}.</p>" for label, text in quantization_lines(report, None)
        ]
    if report._trace:
        parts += ["<h2>Along the graph</h2>", plot(report._trace, report.node)]
    if isinstance(report, RewriteReport):
        parts.append(f'<div class="columns">{_operators(report)}{_rules(report)}</div>')
    if isinstance(report, SelfTestReport):
        parts += [f"<h2>{_text(rule)}</h2><pre>{_text(why)}</pre>" for rule, why in report.failures.items()]
        parts.append(_standings(report))
    parts += [
        f'<p class="mismatch">{_text(fault)}</p>'
        for fault in (report.kernels.failures if report.kernels else ())
    ]
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: {_text(report.status)}</title><style>{_STYLE}</style></head>
<body>
{body}
</body></html>
"""


def _text(content: str) -> str:
    """Names come from the model, which is untrusted."""
    return escape(printable(content, True))


def _facts(report: Report) -> Iterable[tuple[str, str]]:
    if isinstance(report, RewriteReport):
        yield "Nodes", nodes_text(report, "→").removesuffix(" nodes" * (not report._converted))
        yield "Size", f"{size_text(report.bytes_before)} → {size_text(report.bytes_after)}"
    if isinstance(report, SelfTestReport):
        yield "Rules tested", f"{report.rules_checked:,}"
    if report.max_error is not None:
        yield "Largest error at the outputs", f"{report.max_error:.2g}"
    if report.region_error is not None:
        yield "Largest error in a region", f"{report.region_error:.2g}"
    if report.tolerance:
        yield "Tolerance", f"{report.tolerance:.2g}"
    if report.input_sets:
        yield "Checked on", counted(report.input_sets, "input set")
    if report.kernels and report.kernels.checked:
        yield "Activation kernels checked", f"{report.kernels.checked:,} on {report.kernels.backend}"
    if report.node is not None:
        yield "First node at fault" if report.status == "mismatch" else "First unchecked node", report.node


def _operators(report: RewriteReport) -> str:
    before, after = report.operators_before, report.operators_after
    if report._converted:
        return _table(
            "Operators", ("Operator", "Count"), sorted(after.items(), key=lambda row: -row[1]), bars=1
        )
    rows = [(op, before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})]
    rows.sort(key=lambda row: -max(row[1:]))
    return _table("Operators", ("Operator", "Before", "After"), rows, bars=2)


def _rules(report: RewriteReport) -> str:
    rows = [(rule, count, report._saved.get(rule, 0)) for rule, count in report.rules.items()]
    rows.sort(key=lambda row: -row[2])
    return _table("Rules", ("Rule", "Fired", "Nodes removed"), rows, bars=1)


def _standings(report: SelfTestReport) -> str:
    head = "<tr><th>Rule</th><th>Standing</th><th>Detail</th></tr>"
    rows = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in standing_rows(report))
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<section id="standings"><h2>Standings</h2><table>{head}{body}</table></section>'


def _table(
    title: str, headers: Sequence[str], rows: Sequence[tuple[str, *tuple[int, ...]]], bars: int
) -> str:
    """The last `bars` numbers of each row are drawn too."""
    longest = max((count for _, *counts in rows for count in counts[-bars:]), default=0)
    lines = []
    for name, *counts in rows:
        numbers = "".join(f'<td class="number">{count:,}</td>' for count in counts)
        drawn = "".join(
            f'<div style="width:{max(n, 0) / max(longest, 1):.1%}"></div>' for n in counts[-bars:]
        )
        lines.append(f'<tr><td>{_text(name)}</td>{numbers}<td class="bars">{drawn}</td></tr>')
    head = f"<th>{headers[0]}</th>" + "".join(f'<th class="number">{h}</th>' for h in headers[1:])
    content = f"<table><tr>{head}<th></th></tr>{''.join(lines)}</table>" if rows else "<p>None.</p>"
    return f'<section id="{title.lower()}"><h2>{title}</h2>{content}</section>'
