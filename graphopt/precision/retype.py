"""Change the type that some nodes work in, with one cast for each value that crosses the border."""

from collections.abc import Callable, Mapping

from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.precision.operands import Slots, constant_of, standard_op, takes_any_type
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
    # A widened formula must still round its result once, even where a Cast reads that result.
    rounds = target not in HALVES and not grow
    graphs = [*model.graph.graphs()]
    graph_of_input = {value: graph for graph in graphs for value in graph.inputs}
    reads = [
        (node, index, value, target if node in plan and index in plan[node].inputs else source)
        for graph in graphs
        for node in (*graph.nodes, graph.sink)
        for index, value in enumerate(node.inputs)
        if value is not None and value.dtype is source
        if not takes_any_type(node, index) or (rounds and node.op.startswith("Cast"))
    ]
    for node, slots in plan.items():
        _retype_results(node, slots, target)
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
        graph = producer.graph if producer else graph_of_input.get(value, model.graph)
        readers = (node for node in value.uses if node.graph is graph and node.op)
        first = producer or min(readers, key=lambda node: node.rank, default=None)
        cast = graph.add("Cast", [value], {"to": int(dtype)}, near=first)
        cast.name = cast.output.name = f"{value.name or 'value'}_{dtype}"
        cast.output.dtype, cast.output.shape = dtype, value.shape
        return cast.output

    for node, index, value, dtype in sorted(reads, key=lambda read: read[3] is source):
        # A large weight is stored once, in the half type, and cast back for the nodes that keep float32.
        retyped = made.get((value, target))
        if dtype is source and retyped and retyped.const and target in HALVES and _is_large(retyped.const):
            value = retyped
        if (new := version(value, dtype)) is not node.inputs[index]:
            node.set_input(index, new)
    _remove_noop_casts(model)


def _is_large(tensor: Tensor) -> bool:
    return tensor.size * 2 > MAX_GROWTH_EACH


def _retype_results(node: Node, slots: Slots, target: DType) -> None:
    if node.op == "Cast":
        node.attrs["to"] = int(target)
    elif node.op == "ConstantOfShape":
        node.attrs["value"] = converted(constant_of(node.output) or Tensor.of([0], DType.FLOAT32), target)
    for index in slots.outputs:
        node.outputs[index].dtype = target


def _passes_through(node: Node, dtype: DType) -> bool:
    """Whether casting this Cast's result to `dtype` is the same as casting its operand."""
    widens = standard_op(node) == "Cast" and not node.pinned and node.output.dtype is DType.FLOAT32
    return widens and dtype in HALVES and node.inputs[0] is not None and bool(node.inputs[0].dtype)


def _remove_noop_casts(model: Model) -> None:
    for node in reversed([*model.graph.walk()]):
        if (
            standard_op(node) == "Cast"
            and not node.pinned
            and not node.output.pinned
            and (x := node.input(0))
        ):
            if x.dtype is node.output.dtype and x.dtype:
                node.output.replace_with(x)
            if not node.output.uses:
                node.graph.remove(node)
