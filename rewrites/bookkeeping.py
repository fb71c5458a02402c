"""Find the float arithmetic whose last digit decides a size, an index or a comparison.

`ceil(n * 3 / 5)` and `ceil(n * 0.6)` differ for many whole `n`, because such arithmetic lands exactly on the
step. So no rule that rounds differently may touch it. Values that have passed through a layer's weights
are left out: they land on a step only by chance, and their last digits already depend on the runtime.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.properties import Trait
from graphopt.graph.records import COMPARISONS, HEAVY, having
from graphopt.graph.tensor import LARGE
from graphopt.graph.traversal import reachable

#: Geometry is done with matrices of up to 4 by 4. A larger constant that a layer reads is taken for weights.
_SMALL = 16
_DECODING_STEPS = 5
_ALL = slice(None)
#: The operands whose last digit can change the result by a whole step, or change its size.
_DECIDING = {
    **dict.fromkeys(COMPARISONS | {"Ceil", "Floor", "Mod", "NonZero", "Range", "Round", "Sign"}, _ALL),
    **dict.fromkeys(("Resize", "Upsample"), slice(1, None)),
    **dict.fromkeys(("Shrink", "ThresholdedRelu"), _ALL),
    "OneHot": slice(2),
    # At a position or time step of 100,000, the last digit of an angle is a hundredth of a radian.
    **dict.fromkeys(having(Trait.PERIODIC), _ALL),
}
#: These meet exact ties only in sizes and integers, so other float inputs are not kept exact for them.
_DECIDING_FOR_COUNTS = {"ArgMax", "ArgMin", "Hardmax", "TopK", "Unique"}
_COUNTING = COMPARISONS | {"ArgMax", "ArgMin", "Ceil", "Floor", "NonMaxSuppression", "NonZero", "Round"}

_Flows = dict[Value, list[Value]]


def bookkeeping(graph: Graph) -> set[Value]:
    """The values, in nested graphs too, that must keep their last digit."""
    nodes = [*graph.walk()]
    deciding = [value for node in nodes for value in _deciding_operands(node)]
    # An operator of another domain may round or compare inside.
    for_counts = [v for n in nodes if n.domain or n.op in _DECIDING_FOR_COUNTS for v in n.inputs if v]
    if not any(value.const is None and may_round(value) for value in (*deciding, *for_counts)):
        return set()
    forward: _Flows = {}
    backward: _Flows = {}
    for node in nodes:
        for source, result in _flows(node):
            forward.setdefault(source, []).append(result)
            backward.setdefault(result, []).append(source)
    learned = _reach(
        (v for node in nodes if _is_layer(node) for v in node.outputs), forward, _carries_rounding
    )
    inputs = (v for v in forward if v.producer is None and v.const is None and v not in backward)
    data = _reach(filter(may_round, inputs), forward, _carries_rounding)
    seeds = (*deciding, *(value for value in for_counts if value not in data))
    return _reach(filter(may_round, seeds), backward, lambda value: value not in learned)


def may_round(value: Value) -> bool:
    return value.dtype in FLOATS or not value.dtype


def _carries_rounding(value: Value) -> bool:
    """False for a whole number or a truth value, which is exact whatever it was computed from.

    The operator decides, since types may not be inferred yet, and a quantized layer gives integers too.
    """
    node = value.producer
    if node is None or node.domain:
        return True
    if node.op == "Cast":
        return node.attrs.get("to") not in (DType.BOOL, DType.INT32, DType.INT64)
    return node.op not in _COUNTING and (node.op != "TopK" or value is node.output)


def _deciding_operands(node: Node) -> list[Value]:
    if node.domain or not node.outputs:
        return []
    if node.op in ("Cast", "CastLike"):
        whole = node.attrs.get("to", node.output.dtype) not in FLOATS
        return [value for value in node.inputs[:1] if value and whole]
    if node.op == "ThresholdedRelu" and node.attrs.get("alpha") == 0:  # a relu, which has no step
        return []
    return [value for value in node.inputs[_DECIDING.get(node.op, slice(0))] if value]


def _is_layer(node: Node) -> bool:
    if node.op == "Gather" and not node.domain:
        table = node.input(0)
        return table is not None and _is_embedding(table) and _holds_weights(table, as_input=True)
    if node.op in HEAVY or node.domain:
        return any(v is not None and _holds_weights(v, as_input=k > 0) for k, v in enumerate(node.inputs))
    return False


def _is_embedding(table: Value) -> bool:
    """Whether a gathered table holds learned vectors. A table of sizes has short rows or whole numbers."""
    if len(shape := table.shape or ()) < 2 or shape[-1] in (1, 2):
        return False
    if table.const is not None and table.dtype in FLOATS and table.const.nbytes < LARGE:
        return bool((table.const.array() % 1).any())
    return may_round(table) or table.dtype.bits <= 8


def _holds_weights(value: Value, as_input: bool) -> bool:
    """Whether it is large and stored, as it is or decoded. Weights may also come as a float input."""
    source = value
    for _ in range(_DECODING_STEPS):
        if source.producer and source.producer.op != "Shape":
            source = source.producer.input(0) or source
    size = max(math.prod(dims.static(v.shape) or ()) for v in (value, source))
    is_stored = source.const is not None or (as_input and source.producer is None and may_round(source))
    return is_stored and size > _SMALL


def _flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of an operand and a result that the operand's rounding error can reach."""
    if node.op in ("Shape", "Size"):
        return
    if not (bodies := node.subgraphs()):
        operands = node.inputs[: 1 if node.op == "CastLike" else None]
        yield from ((source, result) for source in operands if source for result in node.outputs)
    for body in bodies:
        skip = node.op == "Loop"  # its body gets the turn's number first, and gives the condition first
        yield from ((outer, inner) for outer, inner in zip(node.inputs, body.inputs, strict=False) if outer)
        yield from zip(body.outputs[skip:], node.outputs, strict=False)
        yield from zip(body.outputs, body.inputs[skip:], strict=False)


def _reach(start: Iterable[Value], flows: _Flows, passes: Callable[[Value], bool]) -> set[Value]:
    return reachable(filter(passes, start), lambda value: filter(passes, flows.get(value, ())))
