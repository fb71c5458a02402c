"""Take in-place calls out of place while the rules run, wherever nothing could tell the difference."""

from graphopt.formats.pt2.calls import is_tensor
from graphopt.formats.pt2.operators import out_of_place
from graphopt.formats.pt2.program import Program
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Graph, Node
from graphopt.rewrites.aten.memory import Memory, family, is_random

#: On operands of one type, the out-of-place form gives the type and the values that the in-place one does.
_REVERSIBLE = frozenset(
    """abs_ add_ celu_ clamp_ clamp_max_ clamp_min_ copy_ detach_ div_ dropout_ elu_ exp_ fill_ gelu_
    hardsigmoid_ hardswish_ hardtanh_ leaky_relu_ log_ masked_fill_ mish_ mul_ nan_to_num_ neg_ relu6_ relu_
    rsqrt_ selu_ sigmoid_ silu_ sqrt_ sub_ tanh_ threshold_ zero_""".split()  # noqa: SIM905
)
#: For each call that was taken out of place: its in-place operator, and the name of what it overwrote.
Undone = dict[Node, tuple[str, str]]


def take_out_of_place(graph: Graph, program: Program) -> Undone:
    candidates = [node for node in graph.nodes if _is_reversible(node)]
    undone = {}
    for node in Memory(graph, program).unobserved_writes(candidates) if candidates else ():
        assert node.inputs[0] is not None
        undone[node] = node.op, node.inputs[0].name
        node.op = out_of_place(node.op) or node.op
    return undone


def put_back_in_place(graph: Graph, program: Program, undone: Undone) -> None:
    """A call stays out of place if its operand is now another tensor, or has gained a later reader."""
    graph.sort()
    candidates = [
        node
        for node, (op, name) in undone.items()
        if node.alive and node.op == out_of_place(op) and node.output.uses and _operand(node) == name
    ]
    for node in candidates:
        node.op = undone[node][0]
    safe = set(Memory(graph, program).unobserved_writes(candidates) if candidates else ())
    for node in candidates:
        node.op = node.op if node in safe else out_of_place(node.op) or node.op


def _operand(node: Node) -> str | None:
    return target.name if (target := node.input(0)) else None


def _is_reversible(node: Node) -> bool:
    if family(node) not in _REVERSIBLE or not out_of_place(node.op) or len(node.outputs) != 1:
        return False
    types = {value.dtype for value in node.inputs if value and is_tensor(value)}
    return types <= {node.output.dtype, DType.BOOL} and not is_random(node)
