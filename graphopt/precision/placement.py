"""Choose the nodes to convert, as a minimum cut: each value that both types need costs one cast."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY, MOVING
from graphopt.precision.operands import Slots, takes_any_type

# The costs of a cast, and of leaving arithmetic or a data movement in float32. A cast is a whole pass over a
# tensor, and a node in float32 wastes only part of one.
_CAST, _ARITHMETIC, _MOVE, _INFINITE = 64, 8, 1, 1 << 40
#: Leaving this many bytes of weights in float32 costs 1.
_BYTES_PER_COST = 128
_WIDE, _NARROW = "wide", "narrow"


def place(model: Model, free: Mapping[Node, Slots]) -> dict[Node, Slots]:
    """Those of the `free` nodes to convert. Every heavy one is, and in a model with none, all arithmetic."""
    has_heavy = any(node.op in HEAVY for node in model.graph.walk())
    always_narrow = HEAVY if has_heavy else {node.op for node in free} - MOVING - {"Cast"}
    side: dict[Node, Hashable] = {node: _NARROW if node.op in always_narrow else node for node in free}
    ends: dict[Value, set[Hashable]] = defaultdict(set)
    for graph in model.graph.graphs():
        for node in (*graph.nodes, graph.sink):
            slots = free.get(node, Slots((), ()))
            for places, values in ((slots.inputs, node.inputs), (slots.outputs, node.outputs)):
                for index, value in enumerate(values):
                    if value is None or value.dtype is not DType.FLOAT32 or value.const is not None:
                        continue
                    if values is node.outputs or not takes_any_type(node, index):
                        ends[value].add(side[node] if index in places else _WIDE)
                    if value.producer is None:
                        ends[value].add(_WIDE)
    capacity: dict[Hashable, dict[Hashable, int]] = defaultdict(lambda: defaultdict(int))
    for node in free:
        if side[node] is node:
            work = _MOVE if node.op in MOVING else _ARITHMETIC
            capacity[node][_NARROW] = work + _weight_bytes(node) // _BYTES_PER_COST
    for value, members in ends.items():
        if len(members) > 1 and not {_WIDE, _NARROW} <= members:
            capacity[value, "in"][value, "out"] = _CAST
            for member in members:
                capacity[member][value, "in"] = capacity[value, "out"][member] = _INFINITE
    wide = _source_side(capacity)
    return {node: slots for node, slots in free.items() if node not in wide}


def _weight_bytes(node: Node) -> int:
    weights = (value.const for value in node.inputs if value and value.dtype is DType.FLOAT32)
    return sum(tensor.nbytes for tensor in weights if tensor and tensor.size > 1)


def _source_side(capacity: dict[Hashable, dict[Hashable, int]]) -> set[Hashable]:
    """The source's side of a minimum cut: what it reaches in the residual network of a maximum flow."""
    reached: set[Hashable] = {_WIDE}
    for start in [*capacity[_WIDE]]:
        while start not in reached:
            parents: dict[Hashable, Hashable] = {start: _WIDE}
            queue = deque([start])
            while queue and _NARROW not in parents:
                here = queue.popleft()
                for there, left in capacity[here].items():
                    if left and there not in parents and there not in reached:
                        parents[there] = here
                        queue.append(there)
            if _NARROW not in parents:
                reached.update(parents)
                break
            path: list[Hashable] = [_NARROW]
            while path[-1] != _WIDE:
                path.append(parents[path[-1]])
            edges = [*zip(path[1:], path, strict=False)]
            flow = min(capacity[a][b] for a, b in edges)
            for a, b in edges:
                capacity[a][b] -= flow
                capacity[b][a] += flow
    return reached
