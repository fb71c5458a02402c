"""Find the guards of a program that the user's ranges prove idle."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from graphopt.formats.meaning import Ranges
from graphopt.formats.pt2.calls import set_call
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.symbols import InexpressibleError
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Graph, Model, Node, Value
from graphopt.graph.properties import Special
from graphopt.graph.ranges.analysis import Analysis
from graphopt.rewrites import idle_guards
from graphopt.rewrites.aten import layout
from graphopt.rewrites.aten.guards import apply_guards, is_guarded
from graphopt.rewrites.aten.memory import Memory, family
from graphopt.rewrites.aten.shadow import shadow
from graphopt.rewrites.aten.transform import plain_graphs, raised
from graphopt.rewrites.editor import Log
from graphopt.rewrites.language.syntax import Rule

_RELUS = ("relu.default", "relu_.default")
_GUARDS = ("nan_to_num.default", "nan_to_num_.default")
_TESTS = ("isinf", "isnan")
_RULE = "idle-nan-guard"


def idle_relus(model: Model, ranges: Ranges, rules: Sequence[Rule]) -> set[Node]:
    """The calls that would get a guard, and give only finite numbers once all the others have theirs."""
    relus = [n for n in model.graph.walk() if n.op in _RELUS and len(n.outputs) == 1 and not is_guarded(n)]
    if not relus:
        return set()
    copy = model.clone(copies := dict[Value, Value]())
    for graph in [*copy.graph.graphs()]:
        apply_guards(graph, rules, Log())
        layout.describe_new(graph, program_of(copy))
    absent = _absent(copy, ranges)
    return {node for node in relus if absent(copies[node.output]) is Special.ANY}


def remove_idle_guards(model: Model, ranges: Ranges, log: Log) -> list[str]:
    """Returns a note if any went."""
    ops = {family(node).removesuffix("_") for node in model.graph.walk()}
    before = len(log.places)
    if "nan_to_num" in ops:
        absent = _absent(model, ranges)
        for graph in [*model.graph.graphs()]:
            _remove_calls(graph, Memory(graph, program_of(model)), absent, log)
    if ops.intersection(_TESTS):
        with suppress(InexpressibleError):  # the guards then stay, which is safe
            _remove_steps(model, ranges, log)
    count = len(log.places) - before
    calls = "1 call that guards" if count == 1 else f"{count} calls that guard"
    return [f"Removed {calls} against NaN or Inf, since --range proves that there is none."] * bool(count)


def _absent(model: Model, ranges: Ranges) -> Callable[[Value], Special]:
    """What a float value never is when its call returns."""
    stand_in, twins = shadow(model)
    analysis = Analysis(stand_in, ranges)
    return lambda x: (
        idle_guards.absent(analysis.of(twins[x])) if x in twins and x.dtype in FLOATS else Special.NONE
    )


def _remove_calls(graph: Graph, memory: Memory, absent: Callable[[Value], Special], log: Log) -> None:
    nodes = [*graph.nodes]
    for previous, node in zip([None, *nodes], nodes, strict=False):
        x = node.input(0) if node.op in _GUARDS and len(node.outputs) == 1 and not node.pinned else None
        if x is None or absent(x) is not Special.ANY:
            continue
        # A write after the operand's own call may have put a NaN there.
        if memory.is_volatile(x) and (previous is None or x.producer is not previous):
            continue
        log.add(_RULE, [node])
        # Its result has memory of its own, or else the operand's. Simplification drops the copy where it can.
        set_call(node, "clone.default" if family(node) == "nan_to_num" else "alias.default", {"self": x})


def _remove_steps(model: Model, ranges: Ranges, log: Log) -> None:
    """The guards that are written out with `isnan` or `isinf` go by the rules."""
    copy, own = model.clone(), Log()
    absent = _absent(copy, ranges)
    for graph in reversed(plain_graphs(copy)):
        tested = {x: absent(x) for node in graph.nodes if family(node) in _TESTS for x in node.inputs if x}
        with raised(copy, graph) as target:
            idle_guards.remove_idle_guards(replace(copy, graph=graph), tested, own, target)
    if own.places:
        model.graph = copy.graph
        log.extend(own)
