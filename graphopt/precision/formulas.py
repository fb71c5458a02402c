"""Find formulas: activations and norms that are spelled out in several nodes, as a function of one tensor."""

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import BROADCASTING, EXACT, REARRANGING, REDUCTIONS, UNARY, having
from graphopt.precision.operands import READS_SHAPE, float_outputs, standard_op

_FUSED = having(Kind.PARAMETRIC, Kind.NORMALIZATION) | {"GlobalAveragePool"}
_STEPS = (UNARY | BROADCASTING | REDUCTIONS | REARRANGING | _FUSED) - {"Cast"}
_LINEAR = REARRANGING | having(Trait.ADDITIVE)


def formulas(model: Model) -> list[list[Node]]:
    """The formulas of a sorted model. Each has a node that is not linear, and two or more that round."""
    fixed = _independent_of_data(model)
    origin: dict[Value, Value] = {}
    groups: dict[Node, list[Node]] = {}
    for node in model.graph.walk():
        data = [value for value in node.inputs if value is not None and value not in fixed]
        origins = {origin.get(value, value) for value in data}
        if standard_op(node) not in _STEPS or len(origins) != 1 or next(iter(origins)).dtype not in FLOATS:
            continue
        if data[0] not in origin and (node.op in REARRANGING or _adds_bias(node, fixed)):
            continue  # a reshape or a bias at the start belongs to the layer before
        origin |= dict.fromkeys(node.outputs, origins.pop())
        group = groups[node] = [node]
        for value in data:
            other = groups.get(value.producer) if value.producer and value in origin else None
            if other is not None and other is not group:
                group, other = (other, group) if len(other) > len(group) else (group, other)
                group += other
                groups |= dict.fromkeys(other, group)
    distinct = {id(group): group for group in groups.values()}.values()
    return [
        _without_last_views(group)
        for group in distinct
        if sum(n.op not in EXACT and bool(float_outputs(n)) for n in group) > 1
        and not all(_is_linear(node, fixed) for node in group)
    ]


def _independent_of_data(model: Model) -> set[Value]:
    inputs = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    fixed = {*model.constants(), *(value for value, port in inputs if port.default is not None)}
    for node in model.graph.walk():
        reads = node.reads()
        if standard_op(node) in READS_SHAPE or (reads and all(value in fixed for value in reads)):
            fixed.update(node.outputs)
    return fixed


def _adds_bias(node: Node, fixed: set[Value]) -> bool:
    sizes = (size for value in node.inputs if value and value in fixed for size in value.shape or ())
    return node.op == "Add" and any(size != 1 for size in sizes)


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
