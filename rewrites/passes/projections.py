"""Do the linear layers that read one tensor in one product.

This is no rule, since it replaces several nodes.
"""

import math
from collections import Counter
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import UnknownError, numbers, shape_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase

#: The merged weights are in memory while they are written, so they stay below this many bytes.
_MOST_BYTES = 1 << 27
_MOST_ROWS = 64


@dataclass(frozen=True, slots=True)
class _Projection:
    #: A MatMul or Gemm, and the Add of a MatMul's bias.
    nodes: tuple[Node, ...]
    weights: Value
    bias: Value | None
    #: The axis of the weights along which the outputs lie.
    axis: int

    @property
    def width(self) -> int:
        return numbers(shape_of(self.weights))[self.axis]


def _projection(node: Node) -> _Projection | None:
    if node.qualified not in ("MatMul", "Gemm") or node.malformed or node.pinned or node.output.pinned:
        return None
    data, weights, bias = node.input(0), node.input(1), node.input(2)
    if not (
        data and node.output.shape and data.const is None and weights and weights.const and weights.const.size
    ):
        return None
    if (
        len(weights.const.shape) != 2
        or weights.dtype not in FLOATS
        or node.attrs.get("transB", 0) not in (0, 1)
    ):
        return None
    axis = 1 - node.attrs.get("transB", 0)
    row = (weights.const.shape[axis],)
    if node.op == "Gemm":
        return (
            _Projection((node,), weights, bias, axis)
            if not bias or (bias.const and bias.shape == row)
            else None
        )
    if add := node.only_reader():
        bias = next((v for v in add.inputs if v and v.const and v.shape == row), None)
        is_free = not (add.pinned or add.malformed)
        if add.qualified == "Add" and bias and is_free and not add.output.pinned:
            return _Projection((node, add), weights, bias, axis)
    return _Projection((node,), weights, None, axis)


def _merge_projections(editor: Editor) -> None:
    siblings: dict[object, list[_Projection]] = {}
    for node in editor.model.graph.walk():
        if found := _projection(node):
            key = node.graph, node.inputs[0], node.op, found.weights.dtype, *sorted(node.attrs.items())
            siblings.setdefault((*key, shape_of(found.weights)[1 - found.axis]), []).append(found)
    # Branches of an If may share their weights, and must then share the merged ones.
    alike: dict[object, list[list[_Projection]]] = {}
    for group in filter(_gains, siblings.values()):
        alike.setdefault(frozenset((p.weights, p.axis) for p in group), []).append(group)
    for groups in alike.values():
        reads = Counter(p.weights for group in groups for p in group)
        if all(len(weights.uses) == count == len(groups) for weights, count in reads.items()):
            order = {p.weights: k for k, p in enumerate(groups[0])}
            merged = None
            for group in groups:
                merged = _merge(editor, sorted(group, key=lambda p: order[p.weights]), merged)


def _gains(group: list[_Projection]) -> bool:
    """The Split copies every result. That costs more than the calls that it saves if the rows are many."""
    rows = math.prod(size for size in shape_of(group[0].nodes[0].output)[:-1] if isinstance(size, int))
    size = sum(p.weights.const.nbytes for p in group if p.weights.const)
    removed, added = sum(len(p.nodes) for p in group), 1 + max(len(p.nodes) for p in group)
    return removed > added and rows <= _MOST_ROWS and size <= _MOST_BYTES


def _merge(editor: Editor, group: list[_Projection], weights: Value | None) -> Value | None:
    """Returns the merged weights, which it is given if another group has made them."""
    old = [node for p in group for node in p.nodes]
    first = min((p.nodes[0] for p in group), key=lambda node: node.rank)
    draft, dtype = Draft(first, editor.opset), group[0].weights.dtype
    try:
        weights = weights or draft.add("Concat", *(p.weights for p in group), axis=group[0].axis)
        bias = None
        if any(p.bias for p in group):  # adding -0 changes no number
            parts = [p.bias or draft.constant((-0.0,) * p.width, dtype) for p in group]
            bias = draft.add("Concat", *parts, axis=0)
        if first.op == "Gemm":
            whole = draft.add("Gemm", first.inputs[0], weights, bias, **first.attrs)
        else:
            whole = draft.add("MatMul", first.inputs[0], weights)
            whole = draft.add("Add", whole, bias) if bias else whole
        split = draft.add_node("Split", [whole, tuple(p.width for p in group)], {"axis": -1}, len(group))
        if editor.can_build(draft.nodes, old) and not editor.must_stay_exact(old):
            pairs = zip((p.nodes[-1].output for p in group), split.outputs, strict=True)
            editor.commit(MERGE_PROJECTIONS.name, old, pairs, draft)
            return weights
    except UnknownError:
        pass
    draft.discard()
    return None


MERGE_PROJECTIONS = ModelPass(
    "merge-projections",
    "linear",
    "Replace the linear layers that read one tensor, such as an attention's three, with one and a Split.",
    _merge_projections,
    phase=Phase.SHARE,
    tags=frozenset({"rounding"}),
)
