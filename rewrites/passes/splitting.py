"""Turn Slices that divide a tensor between them into one Split."""

from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import UnknownError, numbers, only, shape_of
from graphopt.graph.shapes.layout import slice_axes, slice_range
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase


def _merge_slices(editor: Editor) -> None:
    groups: dict[tuple[Value, int, int, object], dict[int, tuple[range, Node]]] = {}
    for node in editor.model.graph.walk():
        if node.qualified == "Slice" and not node.pinned and not node.malformed:
            try:
                (axis, start, end, step), data = only(slice_axes(node)), node.input(0)
                size, start, end = numbers((shape_of(data)[axis], start, end))
                taken = slice_range(size, start, end, step)
                if data and data.const is None and step == 1 and taken and not node.output.pinned:
                    groups.setdefault((data, axis, size, node.graph), {})[taken.start] = taken, node
            except UnknownError:
                continue
    for (_, axis, size, _), starts in groups.items():
        pieces, at = [], 0
        while at in starts:
            pieces.append(starts[at])
            at = starts[at][0].stop
        if at == size and len(pieces) > 1:
            _split(editor, [node for _, node in pieces], tuple(len(taken) for taken, _ in pieces), axis)


def _split(editor: Editor, slices: list[Node], sizes: tuple[int, ...], axis: int) -> None:
    draft = Draft(min(slices, key=lambda node: node.rank), editor.opset)
    try:
        split = draft.add_node("Split", [slices[0].inputs[0], sizes], {"axis": axis}, outputs=len(sizes))
    except UnknownError:
        return
    if editor.can_build([split], slices):
        pairs = zip([node.output for node in slices], split.outputs, strict=True)
        editor.commit(SLICES_TO_SPLIT.name, slices, pairs, draft)
    else:
        draft.discard()


SLICES_TO_SPLIT = ModelPass(
    "slices-to-split",
    "slices",
    "Replace Slices that together cover one axis of a tensor with one Split.",
    _merge_slices,
    phase=Phase.FOLD_WEIGHTS,  # a fusion may take some of the Slices
)
