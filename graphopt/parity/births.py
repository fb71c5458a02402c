"""Find the first node that makes NaN or Inf out of good numbers, where that does harm."""

from collections.abc import Mapping
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, LARGEST
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Operator, Trait
from graphopt.graph.records import (
    record_of,
)
from graphopt.parity.summary import Summary, summary_of


@dataclass(frozen=True, slots=True)
class Birth:
    node: Node
    harmful: bool
    sentence: str


def births(nodes: list[Node], summaries: Mapping[Value, Summary]) -> list[Birth]:
    """The births on one input set, up to the first that reaches an output or turns into a wrong number."""
    found = []
    #: The values that carry a NaN or Inf which the caller put in.
    given = {value for value, summary in summaries.items() if value.producer is None and summary.non_finite}
    for node in nodes:
        bad = [value for value in node.outputs if value in summaries and summaries[value].non_finite]
        if not bad or given.intersection(node.reads()):
            given.update(bad)
            continue
        operands = {value: summary for value in node.reads() if (summary := _summary(value, summaries))}
        # One NaN or Inf is a fill value; a weight that holds NaN is damaged.
        inherited = [s for v, s in operands.items() if v.const is None or v.const.size == 1 or not s.nan]
        new_nan = any(summaries[value].nan for value in bad) and not any(s.nan for s in inherited)
        if new_nan or not any(summary.non_finite for summary in inherited):
            harmful, reached = _fate(node, bad, summaries)
            found.append(Birth(node, harmful, _describe(node, bad[0], operands, summaries[bad[0]], reached)))
            if harmful:
                break
    return found


def _absorbs_nan(record: Operator) -> bool:
    return record.kind is Kind.COMPARISON or Trait.ABSORBS_NAN in record.traits


def _summary(value: Value, summaries: Mapping[Value, Summary]) -> Summary | None:
    if value.const is not None and value.dtype in FLOATS | INTEGERS:
        return summary_of(value.const.array())
    return summaries.get(value)


def _fate(origin: Node, bad: list[Value], summaries: Mapping[Value, Summary]) -> tuple[bool, set[str]]:
    """Whether the values do harm, and the operators that they reach."""
    harmful, reached, seen, pending = False, set(), set(bad), [*bad]
    while pending:
        value = pending.pop()
        for node in value.uses:
            reached.add(node.op)
            onward = [v for v in node.outputs if v in summaries and summaries[v].non_finite]
            if node is node.graph.sink:
                harmful |= value in node.graph.outputs
            elif value.dtype in INTEGERS or (node.op == "Cast" and node.output.dtype in INTEGERS):
                # An integer made from Inf is garbage that cannot be seen, until a Where picks another.
                onward = [] if node.op in ("Shape", "Size", "Where") else node.outputs
            elif not onward and not _absorbs_nan(record_of(node)):
                # 1 / (1 + exp(-x)) has the right limit too; x / sqrt(mean(x * x)) does not.
                limit = Trait.LIMIT_AT_INF in record_of(node).traits or (
                    origin.op == "Exp" and node.op in ("Div", "Reciprocal")
                )
                harmful |= not limit or bool(summaries[value].nan)
            pending += [v for v in onward if v not in seen]
            seen.update(onward)
    return harmful, reached


def _describe(
    node: Node, value: Value, operands: dict[Value, Summary], result: Summary, reached: set[str]
) -> str:
    what = "NaN" if result.nan else "Inf" if result.plus_inf else "-Inf"
    ranges = "; ".join(f"{v.name or 'a constant'!r} {_range(s)}" for v, s in [*operands.items()][:4])
    sentence = f"{what} is born at {node}, in {result.non_finite:,} of its {value.dtype} results"
    sentence += f" ({ranges})." if ranges else "."
    singular = node.op in ("Div", "Log", "Reciprocal", "Sqrt") and any(s.low <= 0 for s in operands.values())
    if value.dtype in HALVES and not result.nan and not singular:
        sentence += (
            f" The results pass {LARGEST[value.dtype]:.5g}, which onnxruntime's CPU provider may hide."
        )
    if value.dtype in HALVES:
        return f"{sentence} Try `graphopt rewrite --compute-at-float`."
    return f"{sentence} Try `graphopt rewrite --sanitize-relu`." if "Relu" in reached else sentence


def _range(summary: Summary) -> str:
    parts = [f"is {summary.low:.6g}"] if summary.low == summary.high else []
    parts += [f"spans {summary.low:.6g} to {summary.high:.6g}"] if summary.low < summary.high else []
    counts = {"NaN": summary.nan, "Inf": summary.plus_inf, "-Inf": summary.minus_inf}
    return " and ".join(parts + [f"holds {name}" for name, count in counts.items() if count]) or "is empty"
