"""Change the type that some nodes work in, with one cast for each value that crosses the border."""

from collections.abc import Callable, Mapping

from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.precision.operands import Slots, is_indifferent, operator, stored
from graphopt.precision.weights import converted
from graphopt.rewrites.editor import MAX_GROWTH_EACH

#: Gives a constant in another type.
Convert = Callable[[Tensor, DType], Tensor]


def retype(
    model: Model,
    plan: Mapping[Node, Slots],
    source: DType,
    target: DType,
    grow: bool = False,
    convert: Convert = converted,
) -> None:
    """Edit an inferred model. Large weights are stored in the narrower type, unless it may `grow`."""
    rounds = target not in HALVES and not grow  # a widened formula still owes its one rounding
    graphs = [*model.graph.graphs()]
    homes = {value: graph for graph in graphs for value in graph.inputs}
    reads = [
        (node, index, value, target if node in plan and index in plan[node].inputs else source)
        for graph in graphs
        for node in (*graph.nodes, graph.sink)
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype is source
        if not is_indifferent(node, index) or (rounds and node.op.startswith("Cast"))
    ]
    for node, slots in plan.items():
        _retype_results(node, slots, target)
    # Storing a large weight in both types would make the file grow.
    needed = {value for node, _, value, dtype in reads if dtype is source}
    exact = {value for node, _, value, _ in reads if value.pinned or not node.op or node.pinned}
    made: dict[tuple[Value, DType], Value] = {}

    def version(value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        if (value, dtype) not in made:
            made[value, dtype] = make(value, dtype)
        return made[value, dtype]

    def make(value: Value, dtype: DType) -> Value:
        tensor, producer = value.const, value.producer
        if tensor is not None and (grow or not _is_large(tensor) or (dtype in HALVES and value not in exact)):
            return constant(
                convert(tensor, dtype), f"{value.name}_{dtype}" if value in needed else value.name
            )
        if producer and _passes_through(producer, dtype) and (before := producer.inputs[0]):
            return version(before, dtype)
        graph = producer.graph if producer else homes.get(value, model.graph)
        first = producer or min((n for n in value.uses if n.graph is graph and n.op), key=_rank, default=None)
        cast = graph.add("Cast", [value], {"to": int(dtype)}, near=first)
        cast.name = cast.output.name = f"{value.name or 'value'}_{dtype}"
        cast.output.dtype, cast.output.shape = dtype, value.shape
        return cast.output

    for node, index, value, dtype in sorted(reads, key=lambda read: read[3] is source):
        twin = made.get((value, target))
        if dtype is source and twin and twin.const and target in HALVES and _is_large(twin.const):
            value = twin
        if (new := version(value, dtype)) is not node.inputs[index]:
            node.set_input(index, new)
    _drop_idle_casts(model)


def _rank(node: Node) -> float:
    return node.rank


def _is_large(tensor: Tensor) -> bool:
    return tensor.size * 2 > MAX_GROWTH_EACH


def _retype_results(node: Node, slots: Slots, target: DType) -> None:
    if node.op == "Cast":
        node.attrs["to"] = int(target)
    elif node.op == "ConstantOfShape":
        node.attrs["value"] = converted(stored(node.output) or Tensor.of([0], DType.FLOAT32), target)
    for index in slots.outputs:
        node.outputs[index].dtype = target


def _passes_through(node: Node, dtype: DType) -> bool:
    """Whether casting this Cast's result to `dtype` is the same as casting its operand."""
    widens = operator(node) == "Cast" and not node.pinned and node.output.dtype is DType.FLOAT32
    return widens and dtype in HALVES and node.inputs[0] is not None and bool(node.inputs[0].dtype)


def _drop_idle_casts(model: Model) -> None:
    for node in reversed([*model.graph.walk()]):
        if operator(node) == "Cast" and not node.pinned and not node.output.pinned and (x := node.input(0)):
            if x.dtype is node.output.dtype and x.dtype:
                node.output.replace_with(x)
            if not node.output.uses:
                node.graph.remove(node)
