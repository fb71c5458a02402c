"""Apply --stabilize where the ranges leave a hazard open, and suggest the mends that are a choice."""

from collections.abc import Callable

from graphopt.formats.meaning import Ranges
from graphopt.graph.dtypes import FLOATS, LARGEST, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.ranges.analysis import Analysis
from graphopt.rewrites.bounds import Lookup, consulting
from graphopt.rewrites.catalog import Selection, topic_rules
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import RuleIndex, try_rules
from graphopt.rewrites.simplify import apply_rules

#: One mend can uncover another, as in the logarithm of a softmax that is written by hand.
ROUNDS = 3
#: These take an exporter's idle steps and repeated constants out of a formula, and change no value.
_TIDYING = ("common-subexpressions", "duplicate-weights", "fold-constants", "noop")
_MAX_SUGGESTIONS = 3


def stabilize(model: Model, ranges: Ranges, selection: Selection, log: Log) -> list[str]:
    """Rewrite a model of ONNX's operators that has no functions. Returns notes for the report."""
    tidying = [r for r in selection.chosen if not r.tags and {r.name, r.topic}.intersection(_TIDYING)]
    log.extend(apply_rules(model, tidying))
    for turn in range(ROUNDS + 1):
        infer(model)
        analysis = Analysis(model, assumed(model, ranges))
        if turn == ROUNDS or not apply_stable_forms(model, analysis.of, log):
            break
    return [*changes(log), *suggestions(analysis)]


def assumed(model: Model, ranges: Ranges) -> Ranges:
    """A float input without a range is taken to be any finite number."""
    inputs = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    floats = {port.name: LARGEST[x.dtype] for x, port in inputs if x.dtype in FLOATS and not port.default}
    return {name: (-largest, largest) for name, largest in floats.items()} | {**ranges}


def apply_stable_forms(
    model: Model, lookup: Lookup, log: Log, constraints: Constraints | None = None
) -> bool:
    """One round on an inferred model, from the outputs back, so that the largest formula is met first.

    `lookup` gives the ranges of its values. Returns whether a rule fired.
    """
    constraints = constraints or Constraints()
    editor = Editor(model, Constraints(constraints.buildable, constraints.pure, may_add_work=True), log)
    index, before = RuleIndex(topic_rules("stabilize")), len(log.places)
    with consulting(lookup):
        for node in reversed([*model.graph.walk()]):
            if node.alive:
                try_rules(editor, index, node)
    return len(log.places) > before


def changes(log: Log) -> list[str]:
    """A note on what the rules changed, or that they changed nothing."""
    found: dict[str, list[str]] = {}
    for rule, nodes in _places(log):
        found.setdefault(rule, []).append(nodes[0])
    if not found:
        return ["--stabilize changed nothing: no formula that it knows is at risk."]
    parts = [
        f"{rule} at {first!r}" + f" and {len(more)} more" * bool(more)
        for rule, (first, *more) in found.items()
    ]
    zeros = " A row that is wholly masked now gives zeros." * ("stable-masked-row" in found)
    return [f"--stabilize applied {', '.join(parts)}.{zeros}"]


def suggestions(analysis: Analysis) -> list[str]:
    """Notes on the hazards that are left, whose mend is a choice for the model's author."""
    found = [(node, advice) for node in analysis.model.graph.walk() if (advice := _advice(analysis, node))]
    notes = [
        f"--stabilize left {node} as it is, since the mend is a choice: {advice}."
        for node, advice in found[:_MAX_SUGGESTIONS]
    ]
    more = len(found) - _MAX_SUGGESTIONS
    return notes + [f"--stabilize left {more} more such node{'s' * (more > 1)}."] * (more > 0)


def _places(log: Log) -> list[tuple[str, tuple[str, ...]]]:
    names = {rule.name for rule in topic_rules("stabilize")}
    return [(rule, nodes) for rule, nodes in log.places if rule in names]


#: By operator: the operand at risk, a test of its least and greatest value and its least size, and the mend.
_CHOICES: dict[str, tuple[int, Callable[[float, float, float], bool], str]] = {
    "Acos": (0, lambda low, high, _: max(-low, high) > 1, "clamp its operand to -1 to 1"),
    "Asin": (0, lambda low, high, _: max(-low, high) > 1, "clamp its operand to -1 to 1"),
    "Div": (1, lambda _, __, size: size <= 0, "keep its divisor from 0 with an epsilon or a clamp"),
    "Log": (0, lambda low, _, __: low <= 0, "add an epsilon to its operand, or clamp that from below"),
    "Reciprocal": (0, lambda _, __, size: size <= 0, "keep its operand from 0 with an epsilon or a clamp"),
    "Sqrt": (0, lambda low, _, __: low < 0, "clamp its operand at 0, if a negative one is no error"),
}


def _advice(analysis: Analysis, node: Node) -> str:
    """Only where the hazard starts: an operand that is not finite has its own cause."""
    if node.domain or len(node.outputs) != 1 or node.output.dtype not in FLOATS:
        return ""
    if not any(node in analysis.of(value).causes for value in analysis.model.graph.outputs):
        return ""
    if node.op in _CHOICES:
        position, is_at_risk, advice = _CHOICES[node.op]
        x = analysis.of(operand) if (operand := node.input(position)) else None
        return advice if x and is_at_risk(x.lowest, x.highest, float(x.distance.min())) else ""
    if node.op == "Exp":
        return "clamp its operand from above"
    if node.op == "Pow" and analysis.of(node.output).may_be_nan:
        return "clamp its base at 0, if a negative one is no error"
    is_half_sum = node.output.dtype is DType.FLOAT16 and node.op.startswith("Reduce")
    return "keep its result in float32" if is_half_sum else ""
