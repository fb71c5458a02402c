"""Which tensors of a graph may share memory, and which memory is written to."""

from collections.abc import Iterable
from typing import Any

from graphopt.formats.pt2.calls import arguments, is_tensor
from graphopt.formats.pt2.operators import LOOPS, SYMBOLIC, WRAPPERS, effects_of
from graphopt.formats.pt2.program import Program
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.traversal import find_root

#: While this argument is true they update their running statistics, which their schemas do not say.
_TRACKS_STATISTICS = {"instance_norm": "use_input_stats"} | dict.fromkeys(
    ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_impl_index"),
    "training",
)
#: They see the memory around their operand, and not only its elements.
_READS_STORAGE = ("as_strided", "sym_storage_offset", "set_", "resize", "_reshape_alias")
_CASTS = ("to", "type_as")


def family(node: Node) -> str:
    """The operator without its overload."""
    return node.op.partition(".")[0]


def _tensors(given: Iterable[Any]) -> list[Value]:
    return [v for item in given for v in (item if isinstance(item, list) else [item]) if is_tensor(v)]


def is_random(node: Node) -> bool:
    effects = effects_of(node.op)
    if effects is None or not effects.random:
        return False
    given = arguments(node)
    if "scaled_dot_product" in node.op:
        return bool(given.get("dropout_p", 0))
    return given.get("train", given.get("training")) is not False


def switches_mode(node: Node) -> bool:
    """Whether the call turns autocast or gradients on or off for the calls after it."""
    return (
        node.op.startswith("::torch.") and not node.op.startswith("::torch.ops.") and node.op not in SYMBOLIC
    )


class Memory:
    """Values are grouped into storages. Two values of different storages never overlap."""

    def __init__(self, graph: Graph, program: Program) -> None:
        self.graph, self.program = graph, program
        self._parents: dict[Value, Value] = {}
        constants = {v: None for n in (*graph.nodes, graph.sink) for v in n.inputs if v and v.const}
        given = [*graph.inputs, *constants]
        files: dict[str, Value] = {}
        for value in given if graph.parent is None else ():
            if weight := program.weights.get(value.name):
                self._join([value, files.setdefault(weight.entry, value)])
        changed: list[Value] = []
        #: The inputs and weights that a known operator may write to.
        self.updated: list[Value] = []
        for node in graph.nodes:
            written, shared = self.touches(node)
            changed += written
            if written and (effects_of(node.op) or node.subgraphs()):
                storages = {*map(self.storage, written)}
                self.updated += [value for value in given if self.storage(value) in storages]
            if shared:
                self._join([*shared, *filter(is_tensor, node.outputs)])
        if graph.parent and {*map(self.storage, changed)} & {*map(self.storage, given)}:
            self._join(graph.inputs)  # the caller may pass one tensor twice
        exposed = [v for n in graph.nodes if n.op.startswith(_READS_STORAGE) for v in _tensors(n.inputs)]
        self.written = {*map(self.storage, changed)}
        #: The storages whose every reader and writer must stay as it is, and where it is.
        self.volatile = self.written | {*map(self.storage, exposed)}
        #: The storages that outlive the call: those of inputs and weights.
        self.external = {*map(self.storage, given)}
        self.returned = {*map(self.storage, graph.outputs)}

    def storage(self, value: Value) -> Value:
        """The value that stands for all that may overlap with this one."""
        return find_root(self._parents, value)

    def is_volatile(self, value: Value | None) -> bool:
        return value is not None and self.storage(value) in self.volatile

    def _join(self, values: list[Value]) -> None:
        for value in values[1:]:
            if (root := self.storage(value)) is not (first := self.storage(values[0])):
                self._parents[root] = first

    def touches(self, node: Node) -> tuple[list[Value], list[Value]]:
        """The operands that a call may write to, and those that its results may overlap with."""
        operands = _tensors(node.inputs)
        if (effects := effects_of(node.op)) is None:
            if node.op in WRAPPERS | LOOPS:
                return self._nested(node)
            return [] if self.program.is_functional else operands, operands
        name = family(node)
        if not effects.writes and not effects.shares and name not in _TRACKS_STATISTICS:
            return [], []
        given = arguments(node)
        writes = [] if name == "detach_" else [*effects.writes]  # it changes no element
        if name in _TRACKS_STATISTICS and given.get(_TRACKS_STATISTICS[name]) is not False:
            writes += ["running_mean", "running_var"]
        shared = operands if effects.shares == ("*",) else _tensors(map(given.get, effects.shares))
        if name in _CASTS:
            shared = [v for v in shared[:1] if any(v.dtype is result.dtype for result in node.outputs)]
        return _tensors(map(given.get, writes)), operands if name == "set_" else shared

    def _nested(self, node: Node) -> tuple[list[Value], list[Value]]:
        written: list[Value] = []
        shared: list[Value] = []
        for graph in node.subgraphs():
            inner = Memory(graph, self.program)
            passed = node.inputs[len(node.inputs) - len(graph.inputs) :]
            in_order = node.op in WRAPPERS and len(passed) == len(graph.inputs)
            for index, value in enumerate(graph.inputs):
                outer = _tensors([passed[index]] if in_order else node.inputs)
                written += outer if inner.storage(value) in inner.written else []
                # A loop that takes no turn returns its operands.
                shared += outer if inner.storage(value) in inner.returned or node.op in LOOPS else []
            if len(inner.returned) < len(graph.outputs):
                shared += _tensors(node.outputs)
        return written, shared

    def unobserved_writes(self, candidates: Iterable[Node]) -> list[Node]:
        """The calls whose first operand, and all that overlaps with it, nothing reads afterwards."""
        wanted, found = set(candidates), []
        order = {node: index for index, node in enumerate((*self.graph.nodes, self.graph.sink))}
        last_read: dict[Value, int] = {}
        for node in self.graph.nodes:
            if node in wanted and node.inputs and (target := node.inputs[0]):
                storage = self.storage(target)
                others = {*map(self.storage, _tensors(node.inputs[1:]))}
                if storage not in self.external | others and last_read.get(storage, 0) <= order[node]:
                    found.append(node)
            for value in node.outputs:
                storage = self.storage(value)
                last_read[storage] = max(last_read.get(storage, 0), 0, *map(order.__getitem__, value.uses))
        return found
