"""Choose the set of items with the largest gain, as the minimum cut of a flow network."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TypeVar

_T = TypeVar("_T")
#: How much more may flow along each edge.
_Room = dict[object, dict[object, float]]


def best_choice(
    gains: Sequence[tuple[int, Collection[_T]]], costs: Sequence[tuple[int, Collection[_T]]]
) -> set[_T]:
    """The smallest of the best sets. A gain needs all its items, and any one item of a cost incurs it."""
    room: _Room = defaultdict(lambda: defaultdict(int))
    spare: dict[object, float] = {("cost", k): weight for k, (weight, _) in enumerate(costs)}
    for k, (_, items) in enumerate(gains):
        room["gain", k].update(dict.fromkeys(items, math.inf))
    for k, (_, items) in enumerate(costs):
        for item in items:
            room[item]["cost", k] = math.inf
    chosen = set[object]()
    for k, (weight, _) in enumerate(gains):
        left: float = weight
        while left and (path := _path(("gain", k), room, spare, chosen)):
            edges = [*zip(path[1:], path, strict=False)]
            flow = min(left, spare[path[0]], *(room[a][b] for a, b in edges))
            left, spare[path[0]] = left - flow, spare[path[0]] - flow
            for a, b in edges:
                room[a][b] -= flow
                room[b][a] += flow
    return {item for _, items in gains for item in items if item in chosen}


def _path(start: object, room: _Room, spare: dict[object, float], chosen: set[object]) -> list[object]:
    """The shortest way back from a cost that is not yet paid. With none, all that was reached is chosen."""
    pending, before = [start], dict[object, object]({start: None})
    for vertex in pending:
        if spare.get(vertex):
            path = [vertex]
            while (vertex := before[vertex]) is not None:
                path.append(vertex)
            return path
        ahead = [v for v, free in room[vertex].items() if free and v not in before and v not in chosen]
        before.update(dict.fromkeys(ahead, vertex))
        pending += ahead
    chosen.update(pending)
    return []
