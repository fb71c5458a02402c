"""Find and clamp attention masks, whose huge negative numbers no half-precision type holds.

A mask that is added before a Softmax stays in float32 with it: only there does adding the huge number round
the score away, so that a fully masked row comes out uniform. A fused Attention needs its mask in its type.
"""

from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import EXACT, having
from graphopt.precision.operands import constant_of, downstream, float_inputs, standard_op, upstream
from graphopt.precision.ranges import Ranges
from graphopt.rewrites.draft import Draft

#: A mask that goes through these operators is still a mask.
_CARRIERS = EXACT | {"Add", "Cast", "CastLike", "Div", "Mul", "Sub", "Sum"}
SOFTMAXES = having(Trait.MASKABLE) & having(Kind.NORMALIZATION)
_READERS = having(Trait.MASKABLE)
#: Older models mask with -10000, next to which float16 keeps nothing of a score.
_SMALLEST_FILL = 1e4
#: Adding a number above this rounds any score away in float32.
_ABSORBING_FILL = 1e8
#: The position of Attention's mask among its inputs.
_MASK = 3


def mask_values(model: Model, ranges: Ranges) -> set[Value]:
    """The values on the way from a huge constant, or from an input that may be a mask, to a softmax."""

    def leading_to(ops: frozenset[str]) -> set[Value]:
        ends = [v for node in model.graph.walk() if standard_op(node) in ops for v in float_inputs(node)]
        return upstream([*ends, *fused_masks(model).values()], _carried)

    before, scores = leading_to(_READERS), leading_to(SOFTMAXES)
    ports = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    fed = (value for value, port in ports if port.default is None and value in scores)
    given = downstream(fed, _carried) & scores
    return given | (downstream(_fills(before, ranges), _carried) & before)


def fused_masks(model: Model) -> dict[Node, Value]:
    nodes = (node for node in model.graph.walk() if standard_op(node) == "Attention")
    return {node: mask for node in nodes if (mask := node.input(_MASK)) and mask.dtype is DType.FLOAT32}


def clamp_fused_masks(model: Model, narrow: set[Node], ranges: Ranges) -> set[Node]:
    """Clamp these Attention nodes' masks to the half type. Returns the new nodes that need float32."""
    made: dict[tuple[Value, object], Value] = {}
    masks, added = mask_values(model, ranges), set()
    for node, mask in fused_masks(model).items():
        if node not in narrow or mask not in masks:
            continue
        draft, place = Draft(node, model.opset), node.graph
        fills = [*map(ranges.absmax, _fills(upstream([mask], _carried), ranges))]
        # onnxruntime reads float32's lowest number as -Inf, and gives zeros for a row of those.
        finite = any(fill < LARGEST[DType.FLOAT32] for fill in fills)
        floor = -LARGEST[ranges.half] / 2
        if (mask, place) not in made:
            made[mask, place] = raised = draft.add("Max", mask, floor)
            if not finite:
                present = draft.add("Greater", mask, -LARGEST[DType.FLOAT32])
                made[mask, place] = draft.add("Where", present, raised, -float("inf"))
        node.set_input(_MASK, made[mask, place])
        added.update(draft.nodes)
        if max(fills, default=0) > _ABSORBING_FILL and finite and ranges.half is DType.FLOAT16:
            _zero_masked_queries(draft, mask, floor, made)
            added.update(draft.nodes[:-1] if draft.nodes and draft.nodes[-1].op == "Mul" else draft.nodes)
    return added


def _zero_masked_queries(
    draft: Draft, mask: Value, floor: float, made: dict[tuple[Value, object], Value]
) -> None:
    """Zero the query of a fully masked row, since float16's lowest number does not round a score away."""
    node = draft.root
    query = node.inputs[0]
    if query is None or query.shape is None or mask.shape is None or len(mask.shape) < 2:
        return
    key = mask, (node.graph, len(query.shape))
    if key not in made:
        best = draft.add("ReduceMax", mask, axes=(-1,))
        if len(query.shape) == 3 and len(mask.shape) > 2:
            best = draft.add("ReduceMax", best, axes=(-3,), keepdims=0)
        made[key] = draft.add("Cast", draft.add("Greater", best, floor), to=int(DType.FLOAT32))
    node.set_input(0, draft.add("Mul", query, made[key]))


def _carried(node: Node) -> list[Value]:
    """The operands that can bring a mask into a node's result."""
    if standard_op(node) == "Gemm":
        return float_inputs(node)[2:]
    return float_inputs(node) if standard_op(node) in _CARRIERS else []


def _fills(values: set[Value], ranges: Ranges) -> list[Value]:
    """The constants among these values that are large enough to mask a score."""
    return [value for value in values if constant_of(value) and ranges.absmax(value) >= _SMALLEST_FILL]
