"""Rewrites that are not patterns."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from graphopt.graph.ir import Node
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.phases import Phase


@dataclass(frozen=True, eq=False)
class Pass:
    """What a user sees of a pass, and when it runs."""

    name: str
    topic: str
    doc: str
    _: KW_ONLY
    phase: Phase = Phase.SIMPLIFY
    tags: frozenset[str] = frozenset()
    #: Whether it runs only when it is selected by name.
    opt_in: bool = False


@dataclass(frozen=True, eq=False)
class ModelPass(Pass):
    """Edits the whole model. In a phase of sweeps it runs after each sweep."""

    run: Callable[[Editor], None]


@dataclass(frozen=True, eq=False)
class NodePass(Pass):
    """A rule written in Python: a sweep tries it at each node, and it says whether it replaced the node."""

    run: Callable[["Sweep", Node], bool]
    #: With none, it is tried at every operator.
    ops: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Sweep:
    """One visit to every node, in dependency order."""

    editor: Editor
    #: The nodes visited so far, under keys that the passes choose. None depends on a later node.
    seen: dict[object, Node]

    def earlier(self, node: Node, key: object) -> Node | None:
        """An earlier node in scope with this key. If there is none, `node` is recorded under the key."""
        graph = node.graph
        while True:
            found = self.seen.get((graph, key))
            if found is not None and found is not node and found.alive:
                return found
            if graph.parent is None:
                self.seen[node.graph, key] = node
                return None
            graph = graph.parent.graph
