"""Find decomposed activations and norms, by their one common trait: each is a function of a single tensor."""

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import BROADCASTING, EXACT, REARRANGING, REDUCTIONS, UNARY, having
from graphopt.precision.operands import floats_made, operator

_FUSED = having(Kind.PARAMETRIC, Kind.NORMALIZATION) | {"GlobalAveragePool"}
_STEPS = (UNARY | BROADCASTING | REDUCTIONS | REARRANGING | _FUSED) - {"Cast"}
_LINEAR = REARRANGING | having(Trait.ADDITIVE)


def formulas(model: Model) -> list[list[Node]]:
    """In a sorted model, connected steps on one tensor, of which one is not linear and two or more round."""
    fixed = _independent_of_data(model)
    origin: dict[Value, Value] = {}
    groups: dict[Node, list[Node]] = {}
    for node in model.graph.walk():
        data = [value for value in node.inputs if value is not None and value not in fixed]
        origins = {origin.get(value, value) for value in data}
        if operator(node) not in _STEPS or len(origins) != 1 or next(iter(origins)).dtype not in FLOATS:
            continue
        if data[0] not in origin and (node.op in REARRANGING or _adds_bias(node, fixed)):
            continue  # it belongs to what came before
        origin |= dict.fromkeys(node.outputs, origins.pop())
        group = groups[node] = [node]
        for value in data:
            if (
                value.producer in groups
                and value in origin
                and (other := groups[value.producer]) is not group
            ):
                group, other = (other, group) if len(other) > len(group) else (group, other)
                group += other
                groups |= dict.fromkeys(other, group)
    distinct = {id(group): group for group in groups.values()}.values()
    return [
        _without_last_views(group)
        for group in distinct
        if sum(n.op not in EXACT and bool(floats_made(n)) for n in group) > 1
        and not all(_is_linear(node, fixed) for node in group)
    ]


def _independent_of_data(model: Model) -> set[Value]:
    fixed = set(model.constants())
    graph = model.graph
    fixed.update(
        v for v, port in zip(graph.inputs, graph.input_ports, strict=True) if port.default is not None
    )
    for node in graph.walk():
        reads = node.reads()
        if operator(node) in ("Shape", "Size") or (reads and all(value in fixed for value in reads)):
            fixed.update(node.outputs)
    return fixed


def _adds_bias(node: Node, fixed: set[Value]) -> bool:
    return node.op == "Add" and any(
        v in fixed and any(d != 1 for d in v.shape or ()) for v in node.inputs if v
    )


def _is_linear(node: Node, fixed: set[Value]) -> bool:
    if node.op == "Mul":
        return any(value in fixed for value in node.inputs)
    return node.op in _LINEAR or (node.op == "Div" and node.input(1) in fixed)


def _without_last_views(group: list[Node]) -> list[Node]:
    kept: dict[Node, None] = {}
    for node in sorted(group, key=lambda node: -node.rank):
        if node.op not in REARRANGING or any(user in kept for user in node.output.uses):
            kept[node] = None
    return [*reversed(kept)]
