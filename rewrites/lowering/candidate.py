"""A copy of one node in a graph of its own, where a lowering can be tried and thrown away."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from graphopt.graph.ir import Graph, Model, Node, Port, Value
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Constraints, Editor, Log

_FREE = Constraints(may_add_work=True, is_lowering=True)


class Candidate:
    """Like a subgraph, the copy reads the values of the real graph, so all that is known of them holds."""

    def __init__(self, node: Node, model: Model) -> None:
        self.original, self.log, graph = node, Log(), Graph()
        self.model = replace(model, graph=graph, opsets=dict(model.opsets), functions={})
        self.node = graph.copy_nodes([node], {})[0]
        self._replaced = [old for old in node.outputs if old.uses]
        for old, new in zip(node.outputs, self.node.outputs, strict=True):
            new.pinned = False
            if old.uses:
                graph.add_output(new, Port(old.name, old.dtype))
        self.editor = Editor(self.model, _FREE, self.log)

    def replace(self, name: str, draft: Draft, results: Sequence[Value]) -> bool:
        """Put a draft's results in the place of the copy's outputs."""
        pairs = [(old, results[k]) for k, old in enumerate(self.node.outputs) if old.uses]
        self.editor.commit(name, [self.node], pairs, draft)
        if self.node.alive:  # the editor keeps what may have effects
            self.model.graph.remove(self.node)
        return True

    def accept(self, model: Model, log: Log) -> None:
        """Put what the copy has become in the place of the original."""
        old, graph, copies = self.original, self.model.graph, dict[Value, Value]()
        graph.sort()
        draft = Draft(old, model.opset)
        draft.nodes = old.graph.copy_nodes(graph.nodes, copies, near=old)
        pairs = [*zip(self._replaced, (copies.get(v, v) for v in graph.outputs), strict=True)]
        self.discard()
        for before, after in pairs:
            if after.producer in draft.nodes:
                after.name, after.pinned, after.source = before.name, before.pinned, before.source
                # Inference may know less of the new nodes, and their readers rely on what it knew.
                after.shape = before.shape if before.shape is not None else after.shape
        editor = Editor(model, _FREE, Log())
        editor.commit("", [old], pairs, draft)
        if old.alive:
            old.graph.remove(old)
        log.extend(self.log)

    def discard(self) -> None:
        abandon(self.model.graph)


def abandon(graph: Graph) -> None:
    """Empty a graph, so that the outer values which it read no longer count it among their readers."""
    graph.sink.set_inputs(())
    for node in [*graph.nodes]:
        graph.remove(node)


#: Edits a candidate, and says whether it applied. It may also raise `UnknownError`.
Way = Callable[[Candidate], bool]
