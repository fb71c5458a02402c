"""Compute each size once, from the earliest tensor that has it."""

from dataclasses import dataclass, field

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape, Sym
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.shapes.contents import CONTENTS
from graphopt.rewrites.draft import OLDEST_OPSET, Draft
from graphopt.rewrites.editor import Editor, needs_identity
from graphopt.rewrites.passes import ModelPass, NodePass, Sweep

_READERS = ("Shape", "Size")
_FUSIBLE = ("Add", "BatchNormalization", "Div", "Mul")


def _share(sweep: Sweep, node: Node) -> bool:
    if not node.outputs or (old := node.output).elements is None or node.pinned:
        return False
    twin = sweep.earlier(node, (old.elements, old.shape, old.dtype))
    if twin is None or old.pinned or not old.uses or needs_identity(old, twin.output):
        return False
    sweep.editor.commit(SHARE_SHAPES.name, [node], [(old, twin.output)])
    return True


@dataclass(frozen=True, slots=True)
class _Source:
    """Where sizes can be read: from a value's shape, or from its contents."""

    value: Value
    sizes: Shape
    is_shape: bool


@dataclass(slots=True)
class _Program:
    """The few nodes that gather sizes into the vectors and scalars that a graph needs."""

    draft: Draft
    sources: dict[Dim, _Source]
    built: dict[object, Value] = field(default_factory=dict)

    def tensor(self, sizes: Shape, scalar: bool) -> Value:
        if (sizes, scalar) not in self.built:
            self.built[sizes, scalar] = self._scalar(sizes[0]) if scalar else self._vector(sizes)
        return self.built[sizes, scalar]

    def _scalar(self, size: Dim) -> Value:
        source = self.sources[size]
        if not source.is_shape and source.value.shape == ():
            return source.value
        return self.draft.add("Gather", self._whole(source), source.sizes.index(size))

    def _vector(self, sizes: Shape) -> Value:
        runs: list[tuple[_Source | None, list[Dim]]] = []
        for size in sizes:
            source = runs[-1][0] if runs else None
            if runs and (size in source.sizes if source else isinstance(size, int)):
                runs[-1][1].append(size)
            else:
                runs.append((self.sources.get(size), [size]))
        holder = next((source for source, _ in runs if source and set(sizes) <= set(source.sizes)), None)
        if holder is not None:
            return self._pick(holder, sizes)
        # A number at the end of a run costs nothing as a constant, and leaves a piece that others can share.
        pieces: list[Value] = []
        for source, run in runs:
            count = max((k + 1 for k, size in enumerate(run) if isinstance(size, Sym)), default=0)
            pieces += [self.tensor(tuple(run[:count]), False)] if source else []
            pieces += [self.draft.constant(tuple(run[count:]), DType.INT64)] if run[count:] else []
        return self.draft.add("Concat", *pieces, axis=0)

    def _whole(self, source: _Source) -> Value:
        if source not in self.built:
            value = source.value
            if source.is_shape:
                value = self.draft.add("Shape", value)
            self.built[source] = value if value.shape else self.draft.add("Unsqueeze", value, (0,))
        return self.built[source]

    def _pick(self, source: _Source, sizes: Shape) -> Value:
        if sizes == source.sizes:
            return self._whole(source)
        start = source.sizes.index(sizes[0])
        if source.is_shape and self.draft.opset >= 15 and source.sizes[start : start + len(sizes)] == sizes:
            return self.draft.add("Shape", source.value, start=start, end=start + len(sizes))
        return self.draft.add("Gather", self._whole(source), tuple(map(source.sizes.index, sizes)))


def _survey(graph: Graph) -> tuple[dict[Dim, _Source], dict[Node, None]]:
    """The first source of each size, and the nodes that only rearrange sizes which have one."""
    sources: dict[Dim, _Source] = {}
    assemblers: dict[Node, None] = {}
    scores = _attention_scores(graph)

    def offer(value: Value, sizes: Shape | None, is_shape: bool) -> None:
        for size in sizes or ():
            if isinstance(size, Sym) and size not in sources and value not in scores:
                sources[size] = _Source(_past_constants(value) if is_shape else value, sizes or (), is_shape)

    for value in graph.inputs:
        offer(value, value.shape, True)
    for node in graph.nodes:
        for value in node.outputs:
            # `shape-of-cast` would move a Shape off a Cast again.
            offer((node.input(0) if node.qualified == "Cast" else None) or value, value.shape, True)
            sizes = value.elements
            if (
                not sizes
                or value.dtype is not DType.INT64
                or len(value.shape or ()) > 1
                or dims.static(sizes)
            ):
                continue
            known = all(isinstance(size, int) or size in sources for size in sizes)
            if known and not node.domain and not node.pinned and not value.pinned and node.op in CONTENTS:
                assemblers[node] = None
            else:
                offer(value, sizes, False)
    return sources, assemblers


def _attention_scores(graph: Graph) -> set[Value]:
    """The values around the Softmax of an attention.

    A reader of their shape would keep it from being fused.
    """
    found = [
        node.output for node in graph.nodes if node.op == "Softmax" and len(node.output.shape or ()) == 4
    ]
    seen = {*found}
    for value in found:
        node = value.producer
        if node and node.op in ("Softmax", "Add", "Where", "Cast"):
            before = {v for v in node.inputs if v and v.shape == value.shape and v.producer} - seen
            seen |= before
            found += before
    return seen


def _past_constants(value: Value) -> Value:
    """The value after the steps that only apply constants to this one. A reader in between blocks fusion."""
    for _ in range(8):
        users = [user for user in value.uses if user.op not in _READERS]
        if value.producer is None or len(users) != 1 or users[0].graph is not value.producer.graph:
            break
        alone = all(v is None or v is value or v.const is not None for v in users[0].inputs)
        if not alone or users[0].op not in _FUSIBLE or users[0].output.shape != value.shape:
            break
        value = users[0].output
    return value


def _needless_readers(nodes: list[Node], sources: dict[Dim, _Source]) -> int:
    """How many nodes read a size that another tensor already gives. Such a reader can block a fusion."""
    chosen = {source.value for source in sources.values()}
    return sum(node.op in _READERS and node.inputs[0] not in chosen for node in nodes)


def _rebuild(editor: Editor) -> None:
    for graph in [*editor.model.graph.graphs()] if editor.opset >= OLDEST_OPSET else ():
        graph.sort()
        sources, assemblers = _survey(graph)
        needed = [node.output for node in assemblers if not assemblers.keys() >= node.output.uses.keys()]
        if not needed:
            continue
        program = _Program(Draft(next(iter(assemblers)), editor.opset), sources)
        pairs = [(old, program.tensor(old.elements or (), old.shape == ())) for old in needed]
        new = program.draft.nodes
        outputs = [value for old, value in pairs if graph.sink in old.uses]
        identities = len(outputs) - len({value.producer for value in outputs}.intersection(new))
        better = (len(new) + identities, 0) < (len(assemblers), _needless_readers([*assemblers], sources))
        if better and editor.can_build(new, [*assemblers]):
            editor.commit(SHAPE_ARITHMETIC.name, [*assemblers], pairs, program.draft)
        else:
            program.draft.discard()


SHARE_SHAPES = NodePass(
    "share-shapes",
    "shapes",
    "Merge integer tensors that hold the same sizes on every run, however each was computed.",
    _share,
    frozenset(CONTENTS),
)
SHAPE_ARITHMETIC = ModelPass(
    "shape-arithmetic",
    "shapes",
    "Rebuild the Shape, Gather, Unsqueeze and Concat nodes that assemble sizes, when fewer will do.",
    _rebuild,
)
