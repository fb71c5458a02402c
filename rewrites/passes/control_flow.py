"""Inline an If whose condition is known, and unroll a Loop whose trip count is."""

from collections.abc import Sequence

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.shapes.facts import UnknownError, ints_of, only, require
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor
from graphopt.rewrites.passes import NodePass, Sweep

MAX_TRIPS = 64
MAX_UNROLLED_NODES = 2000


def splice(draft: Draft, body: Graph, inputs: Sequence[Value]) -> list[Value]:
    """Copy a subgraph's nodes beside the draft's root, and return its results."""
    copies = dict(zip(body.inputs, inputs, strict=True))
    body.sort()
    draft.nodes += draft.root.graph.copy_nodes(body.nodes, copies, draft.root)
    return [copies.get(value, value) for value in body.outputs]


def _movable(node: Node) -> bool:
    """Whether the node may go and its subgraphs be copied: nothing in or of it is pinned."""
    graphs = [graph for subgraph in node.subgraphs() for graph in subgraph.graphs()]
    unpinned = all(len(graph.sink.inputs) == len(graph.output_ports) for graph in graphs)
    return unpinned and not node.pinned and not any(value.pinned for value in node.outputs)


def _replace(editor: Editor, name: str, draft: Draft, results: Sequence[Value]) -> bool:
    node = draft.root
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=True) if old.uses]
    editor.commit(name, [node], pairs, draft)
    if node.alive:  # it holds unknown operators, which live on in the copy or would never have run
        reads = node.reads()
        node.graph.remove(node)
        editor.release(reads)
    return True


def _take_branch(sweep: Sweep, node: Node) -> bool:
    try:
        require(sweep.editor.opset > 0 and not node.malformed)
        condition = only(ints_of(node.input(0)))
        branch = node.attrs["then_branch" if condition else "else_branch"]
        if branch.inputs or len(branch.outputs) != len(node.outputs) or not _movable(node):
            return False
    except UnknownError:
        return False
    draft = Draft(node, sweep.editor.opset)
    return _replace(sweep.editor, CONSTANT_IF.name, draft, splice(draft, branch, ()))


def trips_of(node: Node) -> int | None:
    """How often a Loop runs, if only its count decides that."""
    body, start = node.attrs["body"], node.input(1)
    carried = len(node.inputs[2:])
    require(len(body.inputs) == 2 + carried and len(body.outputs) == 1 + len(node.outputs) > carried)
    if start is not None and ints_of(start) == (0,):
        return 0
    going = body.outputs[0]
    while going.producer and going.producer.qualified == "Identity" and not going.producer.malformed:
        going = going.producer.inputs[0]
    return max(only(ints_of(node.input(0))), 0) if going is body.inputs[1] or ints_of(going) == (1,) else None


def unrolled_loop(draft: Draft, trips: int) -> list[Value]:
    """The results of the draft's root, through so many copies of its body."""
    node, body = draft.root, draft.root.attrs["body"]
    state = [value for value in node.inputs[2:] if value is not None]
    scans: list[list[Value]] = [[] for _ in node.outputs[len(state) :]]
    require((trips or not scans) and not any(port.shape for port in body.input_ports[:2]))
    for turn in range(trips):
        counters = draft.constant(turn, DType.INT64), draft.constant(True, DType.BOOL)
        results = splice(draft, body, [*counters, *state])[1:]
        state = results[: len(state)]
        for scan, value in zip(scans, results[len(state) :], strict=True):
            scan.append(draft.add("Unsqueeze", value, (0,)))
    return state + [draft.add("Concat", *scan, axis=0) for scan in scans]


def _unroll(sweep: Sweep, node: Node) -> bool:
    editor, draft = sweep.editor, Draft(node, sweep.editor.opset)
    try:
        require(editor.opset > 0 and not node.malformed)
        trips, body = trips_of(node), node.attrs["body"]
        if trips is None or not _movable(node) or not editor.is_pure(node):
            return False
        constant = all(value.const is not None for value in node.reads())
        if trips > 1 and not (
            constant and trips <= MAX_TRIPS and trips * len([*body.walk()]) <= MAX_UNROLLED_NODES
        ):
            return False
        results = unrolled_loop(draft, trips)
    except UnknownError:
        draft.discard()
        return False
    return _replace(editor, CONSTANT_LOOP.name, draft, results)


CONSTANT_IF = NodePass(
    "constant-if",
    "control",
    "Replace an If whose condition is known with the branch that it takes.",
    _take_branch,
    frozenset({"If"}),
)
CONSTANT_LOOP = NodePass(
    "constant-loop",
    "control",
    f"Unroll a Loop that runs at most once, or that reads only constants and runs at most {MAX_TRIPS} times.",
    _unroll,
    frozenset({"Loop"}),
)
