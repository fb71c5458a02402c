"""Write out a Loop or a Scan, for a target that has none."""

from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import at, numbers, require, shape_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.lowering.candidate import Candidate
from graphopt.rewrites.passes.control_flow import splice, trips_of, unrolled_loop
from graphopt.rewrites.passes.lowering import UNROLL

MAX_UNROLLED_NODES = 20_000


def unroll(candidate: Candidate) -> bool:
    node, draft = candidate.node, Draft(candidate.node, candidate.model.opset)
    require(node.qualified in ("Loop", "Scan") and not node.malformed and candidate.editor.is_pure(node))
    turns = trips_of(node) if node.op == "Loop" else _length(node, draft.opset)
    require(turns is not None and turns * len([*node.attrs["body"].walk()]) <= MAX_UNROLLED_NODES)
    assert turns is not None
    return candidate.replace(
        UNROLL.name, draft, (unrolled_loop if node.op == "Loop" else _unrolled_scan)(draft, turns)
    )


def _setting(node: Node, name: str, index: int) -> int:
    return int(at(node.attrs[name], index)) if name in node.attrs else 0


def _length(node: Node, opset: int) -> int:
    require(opset > 8)  # until then, Scan has a batch axis too
    first = node.input(len(node.inputs) - node.attrs["num_scan_inputs"])
    return numbers([at(shape_of(first), _setting(node, "scan_input_axes", 0))])[0]


def _unrolled_scan(draft: Draft, turns: int) -> list[Value]:
    node, operands = draft.root, [value for value in draft.root.inputs if value]
    count = len(node.inputs) - node.attrs["num_scan_inputs"]
    state, scanned, each = operands[:count], operands[count:], []
    require(turns and len(node.attrs["body"].inputs) == len(operands))
    for turn in range(turns):
        items = [
            draft.add(
                "Gather",
                x,
                turns - 1 - turn if _setting(node, "scan_input_directions", k) else turn,
                axis=_setting(node, "scan_input_axes", k),
            )
            for k, x in enumerate(scanned)
        ]
        results = splice(draft, node.attrs["body"], [*state, *items])
        state = results[:count]
        each.append(results[count:])
    for k, pieces in enumerate(zip(*each, strict=True)):
        axis, step = (
            _setting(node, "scan_output_axes", k),
            -1 if _setting(node, "scan_output_directions", k) else 1,
        )
        state.append(
            draft.add("Concat", *(draft.add("Unsqueeze", x, (axis,)) for x in pieces[::step]), axis=axis)
        )
    return state
