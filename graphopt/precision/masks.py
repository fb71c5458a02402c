"""Attention masks, whose huge negative numbers no half-precision type holds.

A mask that is added before a Softmax stays in float32 with it. Only there does the number swallow the score,
which makes a fully masked row uniform. A fused Attention needs its mask in its own type.
"""

from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import EXACT, having
from graphopt.precision.operands import downstream, floats_read, operator, stored, upstream
from graphopt.precision.ranges import Ranges
from graphopt.rewrites.draft import Draft

_CARRIERS = EXACT | {"Add", "Cast", "CastLike", "Div", "Mul", "Sub", "Sum"}
_SOFTMAXES = having(Trait.MASKABLE) & having(Kind.NORMALIZATION)
_READERS = having(Trait.MASKABLE)
#: Older models mask with -10000, next to which float16 keeps nothing of a score.
_SMALLEST_FILL = 1e4
_MASK = 3


def mask_values(model: Model, ranges: Ranges) -> set[Value]:
    """The values on the way from a huge constant, or from an input that may be a mask, to a softmax."""

    def leading_to(ops: frozenset[str]) -> set[Value]:
        ends = [v for node in model.graph.walk() if operator(node) in ops for v in floats_read(node)]
        return upstream([*ends, *fused_masks(model).values()], _carried)

    before, scores = leading_to(_READERS), leading_to(_SOFTMAXES)
    ports = zip(model.graph.inputs, model.graph.input_ports, strict=True)
    given = (
        downstream((value for value, port in ports if port.default is None and value in scores), _carried)
        & scores
    )
    return given | (downstream(_fills(before, ranges), _carried) & before)


def fused_masks(model: Model) -> dict[Node, Value]:
    nodes = (node for node in model.graph.walk() if operator(node) == "Attention")
    return {node: mask for node in nodes if (mask := node.input(_MASK)) and mask.dtype is DType.FLOAT32}


def fit_fused_masks(model: Model, narrow: set[Node], ranges: Ranges) -> set[Node]:
    """Give these Attention nodes masks that survive a cast. Returns the new nodes, which need float32."""
    fitted: dict[tuple[Value, object], Value] = {}
    masks, added = mask_values(model, ranges), set()
    for node, mask in fused_masks(model).items():
        if node not in narrow or mask not in masks:
            continue
        draft, place = Draft(node, model.opset), node.graph
        fills = [span.peak for v in _fills(upstream([mask], _carried), ranges) if (span := ranges.of(v))]
        # onnxruntime reads float32's lowest number as -Inf, and gives zeros for a row of those.
        finite = any(fill < LARGEST[DType.FLOAT32] for fill in fills)
        floor = -LARGEST[ranges.half] / 2
        if (mask, place) not in fitted:
            fitted[mask, place] = raised = draft.add("Max", mask, floor)
            if not finite:
                present = draft.add("Greater", mask, -LARGEST[DType.FLOAT32])
                fitted[mask, place] = draft.add("Where", present, raised, -float("inf"))
        node.set_input(_MASK, fitted[mask, place])
        added.update(draft.nodes)
        if max(fills, default=0) > 1e8 and finite and ranges.half is DType.FLOAT16:
            _flatten_masked_rows(draft, mask, floor, fitted)
            added.update(draft.nodes[:-1] if draft.nodes and draft.nodes[-1].op == "Mul" else draft.nodes)
    return added


def _flatten_masked_rows(
    draft: Draft, mask: Value, floor: float, made: dict[tuple[Value, object], Value]
) -> None:
    """float16's floor cannot swallow a score, so a fully masked row gets a query of zeros instead."""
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
    if operator(node) == "Gemm":
        return floats_read(node)[2:]
    return floats_read(node) if operator(node) in _CARRIERS else []


def _fills(values: set[Value], ranges: Ranges) -> list[Value]:
    return [v for v in values if stored(v) and (span := ranges.of(v)) and span.peak >= _SMALLEST_FILL]
