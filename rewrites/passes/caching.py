"""Let Attention append to its cache of keys and values.

This is no rule, since it replaces three nodes' results.
"""

from graphopt.graph import dims
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.shapes.facts import UnknownError, axis_of, require, shape_of
from graphopt.graph.shapes.layout import shape_slice
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import ModelPass
from graphopt.rewrites.phases import Phase

#: With these the positions of the queries count, and a cache would shift them.
_POSITIONAL = {"is_causal": 0, "left_window_size": -1, "right_window_size": -1}


def _draw_in_caches(editor: Editor) -> None:
    nodes = [node for node in editor.model.graph.walk() if node.qualified == "Attention"]
    if nodes:
        editor.model.graph.sort()
    for node in nodes:
        draft = Draft(node, editor.opset)
        try:
            _draw_in(editor, draft, node)
        except UnknownError:
            draft.discard()


def _draw_in(editor: Editor, draft: Draft, node: Node) -> None:
    require(editor.is_pure(node) and not node.malformed and len(node.inputs) <= 4 and len(node.outputs) == 1)
    require(all(node.attrs.get(name, usual) == usual for name, usual in _POSITIONAL.items()))
    query, mask = node.inputs[0], node.input(3)
    keys, values = _appending(node, 1), _appending(node, 2)
    (past_keys, new_keys), (past_values, new_values) = keys.inputs, values.inputs
    # onnxruntime refuses to append nothing.
    added = shape_of(new_keys, 4)[2]
    require(
        added == shape_of(new_values, 4)[2] and (added == shape_of(query, 4)[2] or dims.lowest(added) > 0)
    )
    needed = _ancestors([query, mask, *keys.inputs, *values.inputs], min(keys.rank, values.rank), node.graph)
    readers = [user for concat in (keys, values) for user in concat.output.uses if user in needed]
    require(keys is not values and all(user.qualified == "Shape" and not user.pinned for user in readers))
    require(not any(user.output.pinned or user.malformed for user in readers))
    require(not any(user.subgraphs() and {keys.output, values.output} & {*user.reads()} for user in needed))
    require(not {query, mask, *keys.inputs, *values.inputs} & {keys.output, values.output})
    lengths = [(user.output, _shape_without(draft, user)) for user in readers]
    operands = [query, new_keys, new_values, mask, past_keys, past_values]
    fused = draft.add_node("Attention", operands, node.attrs, outputs=3)
    matched = [node, keys, values]
    require(editor.can_build([fused], []) and not any(old.output.pinned for old in matched))
    pairs = [*lengths, *zip((old.output for old in matched), fused.outputs, strict=True)]
    editor.commit(ATTENTION_CACHE.name, matched, pairs, draft)


def _appending(node: Node, place: int) -> Node:
    """The Concat that puts new positions after old ones for this input."""
    concat = (value := node.input(place)) and value.producer
    if not concat or concat.qualified != "Concat" or concat.pinned or concat.graph is not node.graph:
        raise UnknownError
    require(len(concat.inputs) == 2 and axis_of(concat) == 2)
    require(all(len(shape_of(v)) == 4 and 0 not in shape_of(v) for v in concat.inputs))
    return concat


def _ancestors(values: list[Value | None], earliest: float, graph: Graph) -> set[Node]:
    """The nodes of this graph, from a rank on, that the values are computed from."""
    found = set[Node]()
    for value in values:
        node = value.producer if value else None
        if node and node not in found and node.graph is graph and node.rank >= earliest:
            found.add(node)
            values += node.reads()
    return found


def _shape_without(draft: Draft, reader: Node) -> Value:
    """What a Shape of the longer cache gives, from its two parts. A mask is often made to that length."""
    concat = reader.inputs[0] and reader.inputs[0].producer
    assert isinstance(concat, Node)
    past, new = (draft.add("Shape", part, **reader.attrs) for part in concat.inputs)
    is_length = tuple(int(axis == 2) for axis in range(4)[shape_slice(reader)])
    return draft.add("Add", past, new if is_length == (1,) else draft.add("Mul", new, is_length))


ATTENTION_CACHE = ModelPass(
    "attention-cache",
    "attention",
    "Replace the Concats that append to a cache of keys and values with Attention's `past_key` and "
    "`past_value`.",
    _draw_in_caches,
    phase=Phase.FUSE,
)
