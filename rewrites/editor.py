"""Judge and commit a replacement: keep names, outputs and captured values, and log what was done."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from graphopt.graph.dims import Sym
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.properties import Kind
from graphopt.graph.records import HEAVY, UNKNOWN, is_random, record_of
from graphopt.graph.signatures import NEWEST_OPSET, signature_of, versions
from graphopt.graph.tensor import LARGE, Deferred, Tensor
from graphopt.graph.vendors import lacks_vendor_kernel
from graphopt.rewrites.bookkeeping import may_round
from graphopt.rewrites.draft import Draft
from graphopt.runtimes.support import ONNXRUNTIME

if TYPE_CHECKING:
    from graphopt.runtimes.targets.table import Target

#: How much one rewrite, and how much all of them together, may add to the constants.
MAX_GROWTH_EACH = 256 * 1024
MAX_GROWTH = 768 * 1024


@dataclass(frozen=True, slots=True)
class Constraints:
    """What a rewrite may produce, where a file format, a target or a mend differs from the usual."""

    #: Whether a new node can be written. By default it must also keep the model loadable in onnxruntime.
    buildable: Callable[[Node], bool] | None = None
    #: Whether a node of another domain depends on its inputs alone and has no effects.
    pure: Callable[[Node], bool] = lambda node: False
    #: Whether a rule may add nodes beside those that other readers keep alive. A mend is worth that.
    may_add_work: bool = False
    #: Whether a rule may add constants of any size, and nodes that onnxruntime runs only by ONNX's
    #: definition.
    is_lowering: bool = False
    #: Whether the model's target may fail on a node.
    avoids: Callable[[Node], bool] = lambda node: False

    @staticmethod
    def for_target(target: "Target | None", model: Model) -> "Constraints":
        return (
            Constraints(avoids=lambda node: bool(target.fault_of(node, model.opset)))
            if target
            else Constraints()
        )


@dataclass(slots=True)
class Log:
    fired: Counter[str] = field(default_factory=Counter)
    #: Each rewrite in order: the rule, and the names of the nodes that it matched, the root first.
    places: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    #: How many nodes each rule or pass removed, less those that it added.
    saved: Counter[str] = field(default_factory=Counter)
    #: For each rule that a later opset would let fire: that opset.
    later: dict[str, int] = field(default_factory=dict)
    #: The opt-in rules that would have fired.
    declined: set[str] = field(default_factory=set)
    #: Sentences for the report.
    notes: list[str] = field(default_factory=list)

    def extend(self, other: "Log") -> None:
        self.fired.update(other.fired)
        self.saved.update(other.saved)
        self.places += other.places
        self.declined |= other.declined
        self.notes += other.notes

    def add(self, rule: str, nodes: Iterable[Node] = (), saved: int = 0) -> None:
        self.fired[rule] += 1
        self.saved[rule] += saved
        self.places.append((rule, tuple(node.name for node in nodes)))


class Editor:
    def __init__(
        self, model: Model, constraints: Constraints, log: Log, share_constants: bool = False
    ) -> None:
        self.model, self.opset, self.constraints, self.log = model, model.opset, constraints, log
        #: Bytes that the file has grown by.
        self.growth = 0
        #: New nodes, which the caller takes and visits.
        self.created: list[Node] = []
        #: Whether something was refused that may be allowed once other nodes have gone.
        self.postponed = False
        #: The values that must keep their last digit. What replaces one of them is added.
        self.exact: set[Value] = set()
        self._share_constants = share_constants
        self._by_head: dict[object, list[Value] | dict[bytes, Value]] = {}
        self._canonical: dict[Value, Value] = {}

    def is_pure(self, node: Node) -> bool:
        """Whether running the node twice, or not at all, would go unnoticed."""
        if signature_of(node, self.opset) is None and not _is_only_recorded(node):
            return not node.pinned and self.constraints.pure(node)
        inner = (n for graph in node.subgraphs() for n in graph.nodes)
        return not node.pinned and not is_random(node) and all(map(self.is_pure, inner))

    def canonical(self, value: Value, readers: Iterable[Node] = ()) -> Value:
        """The first constant with these bits. A weight is read in full only if its start equals another's.

        `readers` are the nodes that will read a new constant.
        """
        tensor = value.const
        if tensor is None or not self._share_constants or isinstance(tensor.data, Deferred):
            return value
        if (found := self._canonical.get(value)) is None:
            found, head = value, tensor.head()
            key = tensor.dtype, tensor.shape, head, _sharing_scope(value, [*readers, *value.uses])
            alike = self._by_head.setdefault(key, [value])
            if isinstance(alike, list) and (first := alike[0]) is not value and first.const is not None:
                if len(head) == tensor.nbytes < LARGE:
                    found = first
                else:
                    alike = self._by_head[key] = {first.const.digest(): first}
            if isinstance(alike, dict):
                found = alike.setdefault(tensor.digest(), value)
            self._canonical[value] = found
        return found

    def allows(
        self, draft: Draft, matched: Sequence[Node], pairs: dict[Value, Value], same_shape: bool
    ) -> bool:
        """Whether each new value may replace its old one, with no more work and no much larger file."""
        for old, new in pairs.items():
            if new in pairs or old.pinned or (old.dtype and new.dtype and old.dtype is not new.dtype):
                return False
            if not (old.dtype and new.dtype) and not _share_type(
                old, new, [*matched, *draft.nodes], self.opset
            ):
                return False
            is_needed = draft.root.qualified == "Identity" and needs_identity(old, new)
            if is_needed or not _shapes_agree(old, new, same_shape):
                return False
        dead, news = _dying(matched, pairs), set(pairs.values())
        if not self.can_build(draft.nodes, matched):
            return False
        if len(dead) < len(set(matched)) and not self.constraints.may_add_work:
            heavier = sum(n.op in HEAVY for n in draft.nodes) > sum(n.op in HEAVY for n in dead)
            if heavier or len(draft.nodes) > len(dead):
                self.postponed = True
                return False
        return self.affords([v.const for v in draft.constants if v.const and (v.uses or v in news)], dead)

    def must_stay_exact(self, nodes: Iterable[Node]) -> bool:
        """Whether these nodes compute a size or an index in floats, which no rule may round differently."""
        return any(v in self.exact and may_round(v) for node in nodes for v in node.outputs)

    def affords(self, added: Iterable[Tensor], dead: Iterable[Node]) -> bool:
        """Whether constants may be added as nodes go. A weight that several folds share counts in part."""
        dead, freed = set(dead), 0.0
        for value in {v for node in dead for v in node.inputs if v is not None}:
            if value.const is not None and len(value.uses) < (64 if value.const.nbytes >= LARGE else 2):
                rest = [user for user in value.uses if user not in dead]
                if all(user.op and all(v is None or v.const for v in user.inputs) for user in rest):
                    freed += value.const.nbytes / (1 + len(rest))
        growth = sum(tensor.nbytes for tensor in added) - freed
        return (
            self.constraints.is_lowering
            or growth <= 256
            or (growth <= MAX_GROWTH_EACH and self.growth + growth <= MAX_GROWTH)
        )

    def can_build(self, nodes: Iterable[Node], replaced: Sequence[Node]) -> bool:
        """Whether the model can still be written, and loaded wherever it could be, with these new nodes."""
        return all(self._buildable(node, replaced) for node in nodes)

    def _buildable(self, node: Node, matched: Sequence[Node]) -> bool:
        avoids = self.constraints.avoids
        if avoids(node) and not any(m.op == node.op and avoids(m) for m in matched):
            return False
        if node.domain or not versions(node.op):
            # Nothing says which opset brought a standard operator that the signature table lacks.
            exists = node.domain or self.opset > NEWEST_OPSET or any(m.op == node.op for m in matched)
            return bool(exists) and self.constraints.buildable is None and not lacks_vendor_kernel(node)
        if self.constraints.buildable is not None:
            return self.constraints.buildable(node)
        types = [v and v.dtype for v in node.inputs[:1]], node.output.dtype
        return (
            ONNXRUNTIME.accepts(node, self.opset, fallbacks=self.constraints.is_lowering)
            or any(
                m.op == node.op and ([v and v.dtype for v in m.inputs[:1]], m.output.dtype) == types
                for m in matched
            )
            or (
                all(v.dtype for v in node.inputs if v)
                and any(
                    m.output.dtype.name == "BFLOAT16" and not ONNXRUNTIME.accepts(m, self.opset)
                    for m in matched
                )
            )
        )

    def commit(
        self,
        rule: str,
        matched: Sequence[Node],
        pairs: Iterable[tuple[Value, Value]],
        draft: Draft | None = None,
    ) -> None:
        """Replace each old value with its new one, and remove what that leaves unused."""
        root, olds, added = matched[0], [], list(draft.nodes if draft else ())
        fresh = set(added)
        for node in added:
            node.set_inputs([v and self._adopt(v) for v in node.inputs])
            if node.domain:
                self.model.opsets.setdefault(node.domain, 1)
        for old, new in pairs:
            olds.append(old)
            if new.const is not None and not new.name and not new.uses:
                new.name = old.name
            new = self._adopt(new, old.uses)
            if new.producer in fresh and not new.name and (before := old.producer):
                new.name, new.source = old.name, old.source
                if not new.producer.name:
                    new.producer.name, new.producer.source = before.name, before.source
            added += self._redirect(old, new)
        for node in added:
            node.name = node.name or f"{root.name.removesuffix('/' + node.op)}/{node.op}"
        # A copied subgraph may compute sizes in floats. All of it stays exact until the next sweep looks.
        if self.exact and (root.subgraphs() or any(v in self.exact for n in matched for v in n.outputs)):
            inner = (n for node in added for graph in node.subgraphs() for n in graph.walk())
            self.exact.update(value for node in (*added, *inner) for value in node.outputs)
        removed = self.release([*olds, *(v for node in added for v in node.outputs[:1])], matched)
        self.created += [node for node in added if node.alive]
        self.log.add(rule, matched, removed - len(added))

    def _adopt(self, value: Value, readers: Iterable[Node] = ()) -> Value:
        if value.const is not None:
            value = self.canonical(value, readers)
            if not value.uses and value.const is not None:
                self.growth += value.const.nbytes
        return value

    def _redirect(self, old: Value, new: Value) -> list[Node]:
        """Make the readers of `old` read `new`. Return the Identity that a graph output needs, if it does."""
        node = old.producer
        assert node is not None
        sink, extra = node.graph.sink, []
        if sink in old.uses and (
            needs_identity(old, new) or (new.const is not None and new.const.nbytes < LARGE)
        ):
            if new.const is not None and new.const.nbytes < LARGE:
                output = constant(new.const, old.name)
            else:
                extra = [node.graph.add("Identity", [new], near=node)]
                output = extra[0].output
                extra[0].name, output.name = node.name, old.name
                output.dtype, output.shape = old.dtype, old.shape
            sink.replace_input(old, output)
        old.replace_with(new)
        return extra

    def release(self, values: Iterable[Value], matched: Collection[Node] = ()) -> int:
        """Remove the nodes that only these values kept alive, and return how many.

        An unknown operator may have effects, so it stays unless it is among those that a rule has `matched`.
        """
        pending, count = list(values), 0
        while pending:
            node = pending.pop().producer
            if node is None or any(v.uses for v in node.outputs) or not node.alive:
                continue
            if not self._removable(node) and not (node.domain and node in matched):
                continue
            reads = node.reads()
            node.graph.remove(node)
            count += 1
            pending += reads
            self.growth -= sum(v.const.nbytes for v in set(reads) if v.const is not None and not v.uses)
        return count

    def _removable(self, node: Node) -> bool:
        if signature_of(node, self.opset) is None:
            return self.is_pure(node)
        return not node.pinned and all(self._removable(n) for graph in node.subgraphs() for n in graph.nodes)


def _is_only_recorded(node: Node) -> bool:
    """Whether the operator has a record, and no signature in any opset. A torch call may have effects."""
    return node.domain != "aten" and record_of(node) is not UNKNOWN and not versions(node.qualified)


def _sharing_scope(value: Value, readers: Iterable[Node]) -> object:
    """Equal constants are merged only if this is the same for both.

    onnxruntime fuses quantizers with the nodes around them. It refuses a model in which their constants lie
    in an outer graph, and it leaves quantized weights unfused if two of them share a scale.
    """
    for node in readers:
        if node.op == "DequantizeLinear" and (data := node.input(0)) and not data.producer:
            return value
        if "Quant" in node.op or node.op.startswith("QLinear"):
            return node.graph
    return None


def needs_identity(old: Value, new: Value) -> bool:
    """Whether `old` is a graph's output, and `new` cannot take its name."""
    if old.producer is None or (sink := old.producer.graph.sink) not in old.uses:
        return False
    if new.const is not None:
        return new.const.nbytes >= LARGE and (sink in new.uses or sink.graph.parent is not None)
    return new.producer is None or new.producer.graph is not sink.graph or sink in new.uses


def _share_type(old: Value, new: Value, nodes: Sequence[Node], opset: int) -> bool:
    """Whether two values have one type, though one's is not known, by the signatures of the nodes between."""
    groups: list[set[Value]] = []
    for node in nodes:
        schema = signature_of(node, opset)
        if schema is None or record_of(node).kind is Kind.CONTAINER:  # the rule's word must do
            return True
        pairs = [*schema.pairs(node)]
        groups += [{value for formal, value in pairs if formal.type == name} for name in schema.types]
    alike = {old}
    while more := [group for group in groups if group & alike and not group <= alike]:
        alike.update(*more)
    return new in alike or any(value.dtype is new.dtype for value in alike if value.dtype)


def _shapes_agree(old: Value, new: Value, proven: bool) -> bool:
    if old.shape is None or new.shape is None:
        return not proven
    return len(old.shape) == len(new.shape) and all(
        a == b or (not proven and (isinstance(a, Sym) or isinstance(b, Sym)))
        for a, b in zip(old.shape, new.shape, strict=True)
    )


def _dying(matched: Sequence[Node], pairs: dict[Value, Value]) -> set[Node]:
    """The matched nodes that nothing reads once the old values are replaced."""
    dead, news = set[Node](), set(pairs.values())
    while more := [
        node
        for node in matched
        if node not in dead
        and all(v in pairs or (v not in news and dead.issuperset(v.uses)) for v in node.outputs)
    ]:
        dead.update(more)
    return dead
