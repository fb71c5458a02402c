"""Error and value range along a graph, drawn as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from graphopt.cli.terminal import printable
from graphopt.graph.dtypes import LARGEST, DType

if TYPE_CHECKING:  # a rewrite without a check does not import the check
    from graphopt.parity.verdict import TracePoint

_LEFT, _WIDTH, _PANEL, _GAP = 64, 960, 110, 34
#: Past this many nodes, neighbours share a column and the worst of them stands for it.
_COLUMNS = 480
# Masks hold numbers near 1e38, and would flatten everything else.
_DECADES = {"error": (-10, 1), "range": (-3, 7)}


@dataclass(frozen=True, slots=True)
class _Axis:
    """A logarithmic scale over one panel. What lies beyond it is drawn at its edge."""

    top: float
    low: int
    high: int

    @staticmethod
    def fitted(top: float, values: Sequence[float], limits: tuple[int, int]) -> _Axis:
        powers = [min(max(math.log10(v), limits[0]), limits[1]) for v in values if 0 < v < math.inf]
        low = math.ceil(min(powers, default=-7)) - 1
        return _Axis(top, low, max(math.ceil(max(powers, default=-5)), low + 2))

    def y(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low) if value > 0 else 0
        return round(self.top + _PANEL * (1 - min(max(share, 0), 1)), 1)

    def frame(self, title: str) -> list[str]:
        shapes = [f'<text x="{_LEFT}" y="{self.top - 10}">{title}</text>']
        for power in range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 5)):
            y = self.y(10.0**power)
            shapes.append(f'<path class="grid" d="M{_LEFT} {y}h{_WIDTH}"/>')
            shapes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">1e{power}</text>')
        return shapes


def plot(points: Sequence[TracePoint], fault: str | None) -> str:
    """One column a node, in order of execution. Pointing at a column names its node."""
    size = math.ceil(len(points) / _COLUMNS)
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    step = _WIDTH / len(groups)
    errors = [point.error for point in points if point.error is not None]
    error_axis = _Axis.fitted(_GAP - 10, errors, _DECADES["error"])
    top = error_axis.top + (_PANEL + _GAP) * bool(errors)
    bounds = _bounds(points)
    range_axis = _Axis.fitted(top, [*map(_magnitude, points), *bounds], _DECADES["range"])
    bottom = top + _PANEL
    shapes = error_axis.frame("Relative L2 error of the second model (0 lies on the floor)") if errors else []
    dashes = "; a green dash: the proved bound; an amber one: no finite bound" * bool(bounds)
    shapes += range_axis.frame(f"Largest finite magnitude (a red mark: NaN or Inf{dashes})")
    if range_axis.high > math.log10(limit := LARGEST[DType.FLOAT16]) > range_axis.low:
        y = range_axis.y(limit)
        shapes.append(f'<path class="fault" d="M{_LEFT} {y}h{_WIDTH}"/>')
        shapes.append(
            f'<text x="{_LEFT + _WIDTH}" y="{top - 10}" text-anchor="end">dashed: float16 limit</text>'
        )
    for index, group in enumerate(groups):
        x = round(_LEFT + (index + 0.5) * step, 1)
        y = range_axis.y(max(map(_magnitude, group)))
        shapes.append(f'<path class="range" stroke-width="{min(step * 0.7, 12):.1f}" d="M{x} {bottom}V{y}"/>')
        if proved := _bounds(group):
            kind, width = "open" if math.isinf(max(proved)) else "proved", min(step, 20)
            place = f"M{x - width / 2:.1f} {range_axis.y(max(proved))}h{width:.1f}"
            shapes.append(f'<path class="{kind}" d="{place}"/>')
        if any(point.non_finite for point in group):
            shapes.append(f'<circle class="bad" cx="{x}" cy="{top}" r="3"/>')
        worst = max(group, key=lambda p: (p.node == fault, p.non_finite > 0, p.error or 0, _magnitude(p)))
        if known := [point.error for point in group if point.error is not None]:
            kind = "bad" if math.isinf(max(known)) else "error"
            shapes.append(f'<circle class="{kind}" cx="{x}" cy="{error_axis.y(max(known))}" r="2"/>')
        if worst.node == fault:
            shapes.append(f'<path class="fault" d="M{x} {error_axis.top}V{bottom}"/>')
        box = f'x="{x - step / 2:.1f}" y="0" width="{step:.1f}" height="{bottom}"'
        shapes.append(f'<rect class="hit" {box}><title>{escape(printable(_label(worst)))}</title></rect>')
    caption = f"{len(points):,} nodes with float results, in order of execution"
    shapes.append(f'<text x="{_LEFT + _WIDTH / 2}" y="{bottom + 20}" text-anchor="middle">{caption}</text>')
    view = f"0 0 {_LEFT + _WIDTH + 8} {bottom + 28}"
    return f'<svg viewBox="{view}" role="img" aria-label="Error and range by node">{"".join(shapes)}</svg>'


def _magnitude(point: TracePoint) -> float:
    return 0.0 if math.isnan(point.low) else max(abs(point.low), abs(point.high))


def _bounds(points: Sequence[TracePoint]) -> list[float]:
    return [max(map(abs, point.proved)) for point in points if point.proved]


def _label(point: TracePoint) -> str:
    parts = [] if math.isnan(point.low) else [f"{point.low:.4g} to {point.high:.4g}"]
    parts += [f"{point.non_finite:,} NaN or Inf"] if point.non_finite else []
    parts += [f"proved {point.proved[0]:.4g} to {point.proved[1]:.4g}"] if point.proved else []
    parts += [] if point.error is None else [f"error {point.error:.2g}"]
    return f"{point.node} ({point.op}): {', '.join(parts) or 'empty'}"


def trade_off(trials: Sequence[Mapping[str, Any]], budget: float) -> str:
    """Each quantization that was tried, at the size of its weights and its error."""
    axis = _Axis.fitted(_GAP - 10, [budget, *(trial["error"] for trial in trials)], _DECADES["error"])
    largest, bottom = max(trial["weight_bytes"] for trial in trials), axis.top + _PANEL
    shapes = axis.frame("Error on the inputs held out (dashed: the budget; the large mark: what was chosen)")
    shapes.append(f'<path class="fault" d="M{_LEFT} {axis.y(budget)}h{_WIDTH}"/>')
    for share in (0, 0.25, 0.5, 0.75, 1):
        place = f'x="{_LEFT + share * _WIDTH / 1.05:.0f}" y="{bottom + 18}"'
        shapes.append(f'<text {place} text-anchor="middle">{share * largest / 2**20:,.1f} MiB</text>')
    for trial in trials:
        x, kind = (
            _LEFT + trial["weight_bytes"] / largest * _WIDTH / 1.05,
            "bad" if trial["error"] > budget else "error",
        )
        place = f'cx="{x:.1f}" cy="{axis.y(trial["error"])}" r="{7 if trial["chosen"] else 3}"'
        title = f"{trial['weight_bytes']:,} bytes, error {trial['error']:.2g}"
        shapes.append(f'<circle class="{kind}" {place}><title>{title}</title></circle>')
    box = f"0 0 {_LEFT + _WIDTH + 8} {bottom + 28}"
    return f'<svg id="trade-off" viewBox="{box}" role="img">{"".join(shapes)}</svg>'
