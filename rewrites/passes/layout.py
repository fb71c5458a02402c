"""Choose between channels first and channels last for each region, so that the least data is transposed.

A region is connected by values, through the nodes that can work in either order of the axes. A value costs
one Transpose for each order in which it is needed, besides the one in which it is made.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.helpers.shapes import compose
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.passes.min_cut import best_choice
from graphopt.rewrites.passes.permuting import Perm, Permuted, origin, perm_of, permuted
from graphopt.rewrites.phases import Phase

#: For signals, images and volumes: the Transposes to channels first, and back.
_MOVES = [((0, r - 1, *range(1, r - 1)), (0, *range(2, r), 1)) for r in (3, 4, 5)]
#: What a dynamic size counts as, where tensors are compared.
_NOMINAL = 16


@dataclass(frozen=True, slots=True)
class _Need:
    """A node makes or reads a value in this order. `node` is None if it cannot work in another."""

    order: Perm
    node: Node | None


def _choose_layouts(editor: Editor) -> None:
    for graph in [*editor.model.graph.graphs()]:
        transposes = [node for node in graph.nodes if node.op == "Transpose"]
        for move in _MOVES:
            seeds = [node.output for node in transposes if perm_of(node) in move]
            for perm in dict.fromkeys(move) if len(seeds) > 1 else ():
                _Choice(editor, graph, perm).make(seeds)


class _Choice:
    """Which nodes of a graph are to work on data that is transposed by `perm`."""

    def __init__(self, editor: Editor, graph: Graph, perm: Perm) -> None:
        self._editor, self._graph, self._perm = editor, graph, perm
        self._forms: dict[Node, Permuted | None] = {}
        self._seen: set[Value] = set()

    def make(self, seeds: list[Value]) -> None:
        moved = set[Node]()
        for seed in seeds:
            if seed.uses and seed.shape is not None and len(seed.shape) == len(self._perm):
                moved |= self._best(self._region(origin(seed)[0]))
        if not moved:
            return
        self._graph.sort()
        touched = set[Value]()
        for node in [node for node in self._graph.nodes if node in moved]:
            _, results = permuted(draft := Draft(node, self._editor.opset), self._perm)
            pairs = [(old, new) for old, new in zip(node.outputs, results, strict=True) if old.uses]
            touched.update(
                origin(v)[0] for n in draft.nodes for v in (*n.inputs, *n.outputs) if v and v.shape
            )
            self._editor.commit(CHOOSE_LAYOUT.name, [node], pairs, draft)
        self._merge_transposes(touched)

    def _merge_transposes(self, sources: set[Value]) -> None:
        """Leave one Transpose for each order, as was counted. A rule would move a node back between two."""
        self._graph.sort()
        known = {(source, tuple(range(len(self._perm)))): source for source in sources}
        for node in [*self._graph.nodes]:
            if not (node.alive and perm_of(node) and (key := origin(node.output))[0] in sources):
                continue
            draft, new = Draft(node, self._editor.opset), known.get(key)
            if new is None or (new.producer and not new.producer.alive):
                is_direct = node.input(0) is key[0]
                new = known[key] = node.output if is_direct else draft.add("Transpose", key[0], perm=key[1])
            if new is not node.output:
                self._editor.commit(CHOOSE_LAYOUT.name, [node], [(node.output, new)], draft)

    def _form(self, node: Node | None) -> Permuted | None:
        """How the node would work in the other order, if it can. This is found by a trial."""
        if node is None or node.graph is not self._graph or not node.op or node.pinned:
            return None
        if node not in self._forms:
            editor, draft = self._editor, Draft(node, self._editor.opset)
            try:
                form, _ = permuted(draft, self._perm)
                require(not editor.must_stay_exact([node]) and not any(v.pinned for v in node.outputs))
                require(any(v.uses for v in node.outputs) and editor.can_build(draft.nodes, [node]))
                require(not form.carries or all(v.shape is not None for v in node.outputs))
                require(editor.affords([v.const for v in draft.constants if v.const and v.uses], [node]))
                self._forms[node] = form
            except UnknownError:
                self._forms[node] = None
            draft.discard()
        return self._forms[node]

    def _region(self, start: Value) -> dict[Value, list[_Need]]:
        """Its values, without the results of Transposes."""
        region, pending, visited = dict[Value, list[_Need]](), [start], set[Node]()
        for value in pending:
            if value in self._seen:
                continue
            self._seen.add(value)
            region[value] = [*self._needs(value)]
            for node in (need.node for need in region[value]):
                if node and node not in visited and (form := self._forms[node]):
                    visited.add(node)
                    pending += [origin(v)[0] for k in form.data if (v := node.inputs[k])]
                    pending += node.outputs if form.carries else []
        return region

    def _needs(self, source: Value) -> Iterator[_Need]:
        form, same = self._form(source.producer), tuple(range(len(self._perm)))
        yield _Need(same, source.producer if form and form.carries else None)
        pending = [(source, same)]
        for value, order in pending:
            for reader in [*value.uses]:
                if (perm := perm_of(reader)) and len(perm) == len(order):
                    pending.append((reader.output, compose(order, perm)))
                else:
                    yield _Need(order, reader if self._form(reader) else None)

    def _best(self, region: dict[Value, list[_Need]]) -> set[Node]:
        gains, costs = [], []
        for value, needs in region.items():
            fixed, now, then = {n.order for n in needs if not n.node}, defaultdict(list), defaultdict(list)
            for need in needs:
                if need.node:
                    now[need.order].append(need.node)
                    then[compose(need.order, self._perm)].append(need.node)
            gains += [(_size(value), nodes) for order, nodes in now.items() if order not in fixed]
            costs += [(_size(value), nodes) for order, nodes in then.items() if order not in fixed]
        moved = best_choice(gains, costs)
        (count, size), (count_before, size_before) = self._cost(region, moved), self._cost(region, ())
        return moved if count < count_before and size <= size_before else set()

    def _cost(self, region: dict[Value, list[_Need]], moved: Collection[Node]) -> tuple[int, int]:
        """How many Transposes the region needs, and their size."""
        counts = {
            value: len({compose(n.order, self._perm) if n.node in moved else n.order for n in needs}) - 1
            for value, needs in region.items()
        }
        return sum(counts.values()), sum(_size(value) * count for value, count in counts.items())


def _size(value: Value) -> int:
    sizes = (size if isinstance(size, int) else _NOMINAL for size in value.shape or ())
    return max(math.prod(sizes) * value.dtype.bits, 1)


CHOOSE_LAYOUT = ModelPass(
    "choose-layout",
    "layout",
    "Let each region work with channels first or last, whichever needs fewer Transposes.",
    _choose_layouts,
    # A fusion's pattern may hold Transposes, and a bias can go into a Conv only once they are gone.
    phase=Phase.FOLD_WEIGHTS,
    tags=frozenset({"rounding"}),
)
