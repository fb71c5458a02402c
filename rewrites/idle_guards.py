"""Find the guards that the user's ranges prove idle, and take them out."""

import math
from collections.abc import Callable

from graphopt.formats.meaning import Ranges
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.nonfinite import Excluded, ruling_out
from graphopt.graph.properties import Special
from graphopt.graph.ranges.analysis import Analysis
from graphopt.graph.ranges.interval import Range
from graphopt.rewrites.catalog import topic_rules
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import RuleIndex, try_rules

_UNGUARDED = Special.NAN | Special.POSINF
#: A Where goes before its test is folded, which would leave it a condition of any shape.
_ROOTS = (("Clip", "Where"), ("IsInf", "IsNaN"))


def absent(x: Range) -> Special:
    """What a value in this range never is."""
    held = (
        (x.may_be_nan, Special.NAN),
        (x.highest == math.inf, Special.POSINF),
        (x.lowest == -math.inf, Special.NEGINF),
    )
    return Special(sum(special.value for is_held, special in held if not is_held))


def ruled_out(model: Model, ranges: Ranges, sanitizes: bool = False) -> Excluded:
    """What each float value never is, for `ruling_out`. The model has ONNX's operators and no functions.

    With `sanitizes`, nothing is claimed after a Relu that needs a guard, since the guard changes its values.
    """
    infer(model)
    analysis, changed = Analysis(model, ranges), set[Value]()
    found = {x: absent(analysis.of(x)) for x in model.graph.inputs if x.dtype in FLOATS}
    for node in model.graph.nodes:
        inner = [node, *(n for graph in node.subgraphs() for n in graph.walk())]
        values = [x for n in inner for x in n.outputs]
        if not changed.isdisjoint(node.reads()) or (
            sanitizes and any(_needs_guard(n, analysis) for n in inner)
        ):
            changed.update(values)
        else:
            found |= {x: absent(analysis.of(x)) for x in values if x.dtype in FLOATS and _is_asked(x)}
    return found


def remove_idle_guards(
    model: Model, excluded: Excluded, log: Log, constraints: Constraints | None = None
) -> list[str]:
    """The rules keep every bit, so what is ruled out for a value stays so. Returns a note if one fired."""
    constraints = constraints or Constraints()
    editor = Editor(model, Constraints(constraints.buildable, constraints.pure, may_add_work=True), log)
    index, before = RuleIndex(topic_rules("range")), len(log.places)

    def at(ops: tuple[str, ...]) -> Callable[[Node], bool]:
        return lambda node: node.op in ops and try_rules(editor, index, node)

    with ruling_out(excluded):
        for ops in _ROOTS:
            infer(model, at(ops))
    count = len(log.places) - before
    steps = "1 step that guards" if count == 1 else f"{count} steps that guard"
    return [f"Removed {steps} against NaN or Inf, since --range proves that there is none."] * bool(count)


def _needs_guard(node: Node, analysis: Analysis) -> bool:
    x = node.input(0) if node.qualified == "Relu" else None
    return x is not None and _UNGUARDED not in absent(analysis.of(x))


def _is_asked(x: Value) -> bool:
    """Finding the range of a converted weight would read that weight again."""
    return any(user.op in ("Clip", "Greater", "IsInf", "IsNaN", "Less", "Relu", "Where") for user in x.uses)
