"""Rewrites that are not patterns."""

from collections.abc import Callable
from dataclasses import dataclass

from graphopt.graph.ir import Node
from graphopt.rewrites.editor import Editor


@dataclass(frozen=True, slots=True, eq=False)
class Pass:
    name: str
    topic: str
    doc: str
    #: Tries one node, of these operators or of any if there are none, and says whether it changed the graph.
    at_node: Callable[["Sweep", Node], bool] | None = None
    ops: frozenset[str] = frozenset()
    #: Runs between sweeps, on an inferred model.
    between: Callable[[Editor], None] | None = None
    tags: frozenset[str] = frozenset()
    #: Whether it runs only when it is selected by name.
    opt_in: bool = False


@dataclass(frozen=True, slots=True)
class Sweep:
    """One visit to every node, in dependency order."""

    editor: Editor
    #: What passes have met so far, under keys of their own. Nothing met depends on what comes later.
    seen: dict[object, Node]

    def earlier(self, node: Node, key: object) -> Node | None:
        """A node in scope that was met under this key. If there is none, `node` is from now on."""
        graph = node.graph
        while True:
            found = self.seen.get((graph, key))
            if found is not None and found is not node and found.alive:
                return found
            if graph.parent is None:
                self.seen[node.graph, key] = node
                return None
            graph = graph.parent.graph
