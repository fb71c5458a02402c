"""Choose the nodes to convert, as a minimum cut: each value that both types need costs one cast."""

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY, MOVING
from graphopt.precision.operands import Slots, is_indifferent

# Costs, of a cast and of leaving things in float32. A cast is a pass over a tensor, of which a step in
# float32 wastes only a part.
_CAST, _STEP, _MOVE, _NEVER = 64, 8, 1, 1 << 40
_BYTES_PER_POINT = 128
_WIDE, _NARROW = "wide", "narrow"


def place(model: Model, free: Mapping[Node, Slots]) -> dict[Node, Slots]:
    """The `free` nodes that should be narrow: every heavy one, and in a model with none, all arithmetic."""
    layered = any(node.op in HEAVY for node in model.graph.walk())
    anchors = HEAVY if layered else {node.op for node in free} - MOVING - {"Cast"}
    side: dict[Node, Hashable] = {node: _NARROW if node.op in anchors else node for node in free}
    ends: dict[Value, set[Hashable]] = defaultdict(set)
    for graph in model.graph.graphs():
        for node in (*graph.nodes, graph.sink):
            slots = free.get(node, Slots((), ()))
            for places, values in ((slots.inputs, node.inputs), (slots.outputs, node.outputs)):
                for index, value in enumerate(values):
                    if value is None or value.dtype is not DType.FLOAT32 or value.const is not None:
                        continue
                    if values is node.outputs or not is_indifferent(node, index):
                        ends[value].add(side[node] if index in places else _WIDE)
                    if value.producer is None:
                        ends[value].add(_WIDE)
    room: dict[Hashable, dict[Hashable, int]] = defaultdict(lambda: defaultdict(int))
    for node in free:
        if side[node] is node:
            room[node][_NARROW] = (_MOVE if node.op in MOVING else _STEP) + _weight(node) // _BYTES_PER_POINT
    for value, members in ends.items():
        if len(members) > 1 and not {_WIDE, _NARROW} <= members:
            room[value, "in"][value, "out"] = _CAST
            for member in members:
                room[member][value, "in"] = room[value, "out"][member] = _NEVER
    wide = _source_side(room)
    return {node: slots for node, slots in free.items() if node not in wide}


def _weight(node: Node) -> int:
    return sum(
        v.const.nbytes for v in node.inputs if v and v.const and v.dtype is DType.FLOAT32 and v.const.size > 1
    )


def _source_side(room: dict[Hashable, dict[Hashable, int]]) -> set[Hashable]:
    """Saturate the network. What the wide end then still reaches is the same for every maximum flow."""
    stuck: set[Hashable] = {_WIDE}
    for start in [*room[_WIDE]]:
        while start not in stuck:
            came: dict[Hashable, Hashable] = {start: _WIDE}
            queue = deque([start])
            while queue and _NARROW not in came:
                here = queue.popleft()
                for there, left in room[here].items():
                    if left and there not in came and there not in stuck:
                        came[there] = here
                        queue.append(there)
            if _NARROW not in came:
                stuck.update(came)
                break
            path: list[Hashable] = [_NARROW]
            while path[-1] != _WIDE:
                path.append(came[path[-1]])
            edges = [*zip(path[1:], path, strict=False)]
            flow = min(room[a][b] for a, b in edges)
            for a, b in edges:
                room[a][b] -= flow
                room[b][a] += flow
    return stuck
