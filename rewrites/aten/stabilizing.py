"""Apply the rules of --stabilize to a program, by the ranges of its stand-in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from graphopt.errors import UsageError
from graphopt.formats.meaning import Ranges
from graphopt.formats.pt2.calls import add_call, set_call
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.symbols import InexpressibleError
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Value
from graphopt.graph.ranges.analysis import Analysis
from graphopt.graph.ranges.interval import Range
from graphopt.rewrites.aten import layout
from graphopt.rewrites.aten.memory import Memory
from graphopt.rewrites.aten.mending_table import MENDING_ROWS
from graphopt.rewrites.aten.shadow import shadow
from graphopt.rewrites.aten.transform import plain_graphs, raised, simplify_program
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Log
from graphopt.rewrites.stabilizing import ROUNDS, apply_stable_forms, assumed, changes, suggestions

#: These take idle and repeated calls out of a formula, and change no value.
_TIDYING = {"common-subexpressions", "dead-code", "noop"}


def stabilize(model: Model, ranges: Ranges, selection: Selection, log: Log) -> list[str]:
    """Rewrite the program in place. Returns notes for the report."""
    if not plain_graphs(model):
        raise UsageError(
            "--stabilize cannot rewrite a program that switches autocast or gradients on and off; "
            "export it again with torch.export.export"
        )
    others = [r.name for r in selection.chosen if r.tags or not _TIDYING & {r.name, r.topic}]
    simplify_program(model, selection.without(*others), log)
    log.declined.clear()  # the formulas that opt-in rules would take may be gone after this
    for turn in range(ROUNDS + 1):
        copy, own = model.clone(), Log()
        stand_in, twins = shadow(copy)
        analysis = Analysis(stand_in, assumed(stand_in, ranges))
        if turn == ROUNDS:
            break
        try:
            for graph in reversed(plain_graphs(copy)):
                _one_round(copy, graph, analysis, twins, own)
        except InexpressibleError as error:
            raise UsageError(f"--stabilize cannot rewrite this program, because {error}") from None
        if not own.places:
            break
        model.graph = copy.graph
        log.extend(own)
    return [*changes(log), *_out_of_reach(model, analysis), *suggestions(analysis)]


def _one_round(model: Model, graph: Graph, analysis: Analysis, twins: dict[Value, Value], log: Log) -> None:
    def lookup(value: Value) -> Range | None:
        twin = twins.get(value) or (value if value.const else None)
        return analysis.of(twin) if twin else None

    with _log1p_spelled_out(model, graph), raised(model, graph, MENDING_ROWS) as target:
        infer(alone := replace(model, graph=graph))
        apply_stable_forms(alone, lookup, log, target)


@contextmanager
def _log1p_spelled_out(model: Model, graph: Graph) -> Iterator[None]:
    """The rules know it as the logarithm of a sum. Where none takes that, the call comes back."""
    sums = {}
    for node in [*graph.nodes]:
        x = node.input(0) if node.op == "log1p.default" and len(node.outputs) == 1 else None
        if x and x.dtype in FLOATS:
            sums[node] = add_call(node, "add.Tensor", {"self": x, "other": 1}, like=x)
            set_call(node, "log.default", {"self": sums[node]})
    layout.describe_new(graph, program_of(model))
    yield
    for node, total in sums.items():
        if node.alive and total.producer:
            set_call(node, "log1p.default", {"self": total.producer.inputs[0]})
            graph.remove(total.producer)


def _out_of_reach(model: Model, analysis: Analysis) -> list[str]:
    """A note on the calls in doubt that no rule may touch."""
    plain, doubts = plain_graphs(model), {node.name for node in analysis.doubts()}
    memories = {graph: Memory(graph, program_of(model)) for graph in plain}
    names = [
        node.name
        for graph, memory in memories.items()
        for node in graph.nodes
        if node.name in doubts
        and (
            any(map(memory.is_volatile, (*node.inputs, *node.outputs)))
            or any(body not in plain for body in node.subgraphs())
        )
    ]
    more = f" and {len(names) - 1} more" * (len(names) > 1)
    why = "it does not rewrite calls under autocast, or on memory that is written to in place"
    return [f"--stabilize cannot reach {name!r}{more}: {why}." for name in names[:1]]
