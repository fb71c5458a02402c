"""Find the nodes that make NaN or Inf from finite operands, and tell whether that does harm."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, LARGEST
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait, Use
from graphopt.graph.records import record_of
from graphopt.parity.mends import plain_name, suggestion
from graphopt.parity.summary import Summary, summary_of

_EXPONENTIALS = ("cosh", "exp", "exp2", "expm1", "sinh")
_COMPRESSING = ("acosh", "asinh", "log", "log10", "log1p", "log2")


@dataclass(frozen=True, slots=True)
class NanSource:
    node: Node
    harmful: bool
    sentence: str
    #: A further sentence on what may mend it, with its leading space, or nothing.
    advice: str = ""


def find_nan_sources(nodes: list[Node], summaries: Mapping[Value, Summary]) -> list[NanSource]:
    """Return the nodes that make NaN or Inf from finite operands, stopping at the first that does harm."""
    found = []
    #: The values that carry a NaN or Inf which the caller put in.
    given = {value for value, summary in summaries.items() if value.producer is None and summary.non_finite}
    for node in nodes:
        bad = [value for value in node.outputs if value in summaries and summaries[value].non_finite]
        if not bad or given.intersection(node.reads()):
            given.update(bad)
            continue
        operands = {value: summary for value in node.reads() if (summary := _summary(value, summaries))}
        # A constant of one NaN is a deliberate fill value, but a weight that holds NaN is damaged.
        inherited = [s for v, s in operands.items() if v.const is None or v.const.size == 1 or not s.nan]
        new_nan = any(summaries[value].nan for value in bad) and not any(s.nan for s in inherited)
        if new_nan or not any(summary.non_finite for summary in inherited):
            harmful, at_relu = _follow(node, bad, summaries)
            result = summaries[bad[0]]
            sentence = _describe(node, bad[0], operands, result)
            found.append(NanSource(node, harmful, sentence, _advice(node, bad[0], result, at_relu)))
            if harmful:
                break
    return found


def _summary(value: Value, summaries: Mapping[Value, Summary]) -> Summary | None:
    if value.const is not None and value.dtype in FLOATS | INTEGERS:
        return summary_of(value.const.array())
    return summaries.get(value)


def _follow(origin: Node, bad: list[Value], summaries: Mapping[Value, Summary]) -> tuple[bool, bool]:
    """Return whether the values reach an output or become a wrong number, and whether they reach a relu."""
    harmful, at_relu, seen, pending = False, False, set(bad), [*bad]
    #: The values whose Inf stands for an exponentially large number.
    huge = set(bad) if _is_exponential(origin) else set()
    while pending:
        value = pending.pop()
        for node in value.uses:
            record = record_of(node)
            at_relu |= Trait.RECTIFIES in record.traits
            onward = [v for v in node.outputs if v in summaries and summaries[v].non_finite]
            converted = node.outputs if Trait.CONVERTS in record.traits else []
            if node is node.graph.sink:
                harmful |= value in node.graph.outputs
            elif any(v.dtype in INTEGERS for v in (value, *converted)):
                # An integer made from Inf is garbage that cannot be seen, until a Where picks another.
                discards = Trait.READS_SHAPE in record.traits or record.use(0) is Use.CONDITION
                onward = [] if discards else node.outputs
            elif not onward and record.kind is not Kind.COMPARISON and Trait.ABSORBS_NAN not in record.traits:
                # 1 / (1 + exp(-x)) has the right limit too; x / sqrt(mean(x * x)) does not.
                divides = record.function in (np.divide, np.reciprocal)
                has_limit = Trait.LIMIT_AT_INF in record.traits or (value in huge and divides)
                harmful |= not has_limit or bool(summaries[value].nan)
            if value in huge and plain_name(node) not in _COMPRESSING:
                huge.update(onward)
            pending += [v for v in onward if v not in seen]
            seen.update(onward)
    return harmful, at_relu


def _is_exponential(node: Node) -> bool:
    base = node.input(0)
    return plain_name(node) in _EXPONENTIALS or (plain_name(node) == "pow" and bool(base and base.const))


def _describe(node: Node, value: Value, operands: dict[Value, Summary], result: Summary) -> str:
    what = "NaN" if result.nan else "Inf" if result.plus_inf else "-Inf"
    ranges = "; ".join(f"{v.name or 'a constant'!r} {_range(s)}" for v, s in [*operands.items()][:4])
    sentence = f"{what} arises at {node}, in {result.non_finite:,} of its {value.dtype} results"
    sentence += f" ({ranges})." if ranges else "."
    # An Inf from a pole, such as a division by 0, is no overflow.
    record = record_of(node)
    has_pole = record.kind in (Kind.UNARY, Kind.BROADCASTING) and Use.POSITIVE in record.uses.values()
    singular = has_pole and any(s.low <= 0 for s in operands.values())
    if value.dtype in HALVES and not result.nan and not singular:
        sentence += (
            f" The results pass {LARGEST[value.dtype]:.5g}, which onnxruntime's CPU provider may hide."
        )
    return sentence


def _advice(node: Node, value: Value, result: Summary, at_relu: bool) -> str:
    if value.dtype in HALVES:
        return suggestion(node, overflows=False) + " Try `graphopt rewrite --compute-at-float`."
    return suggestion(node, not result.nan) + " Try `graphopt rewrite --sanitize-relu`." * at_relu


def _range(summary: Summary) -> str:
    parts = [f"is {summary.low:.6g}"] if summary.low == summary.high else []
    parts += [f"spans {summary.low:.6g} to {summary.high:.6g}"] if summary.low < summary.high else []
    counts = {"NaN": summary.nan, "Inf": summary.plus_inf, "-Inf": summary.minus_inf}
    return " and ".join(parts + [f"holds {name}" for name, count in counts.items() if count]) or "is empty"
