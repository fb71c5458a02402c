"""A model computed in float64, which shows where its own results are accurate. It knows no stable form."""

from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph.dtypes import FLOATS, PRECISION, DType
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import is_random
from graphopt.graph.signatures import data_variable, signature_of
from graphopt.parity.reference.graft import Graft
from graphopt.rewrites.promotion.validity import input_groups
from graphopt.runtimes.support import ONNXRUNTIME

#: A layer with a larger weight keeps its type, so that the copy fits in memory.
_MAX_WEIGHT = 1 << 22
#: Their types are their purpose. onnxruntime's float64 LogSoftmax underflows where the float32 one does not.
_KEPT = frozenset({"BitCast", "Cast", "CastLike", "LogSoftmax", "Range"})


def in_float64(model: Model) -> Model:
    """A copy in which every value keeps its name and type, and nodes read each other's unrounded results.

    A logarithm or exponential that is infinite even so gives NaN: nothing is known of what follows from it.
    """
    model = model.clone()
    inline_functions(model)
    infer(model)
    unrounded: dict[Value, Value] = {}
    for node in [*model.graph.walk()]:
        if node.qualified == "Cast" and (x := node.input(0)) in unrounded and x:
            if PRECISION.get(node.output.dtype, 0) >= PRECISION[x.dtype]:
                node.set_input(0, unrounded[x])
                unrounded[node.output] = unrounded[x]
        elif not (node.domain or node.op in _KEPT or node.subgraphs() or is_random(node)):
            any(_widen(node, dtype, unrounded, model.opset) for dtype in (DType.FLOAT64, DType.FLOAT32))
    model.graph.sort()
    return model


def _widen(node: Node, dtype: DType, unrounded: dict[Value, Value], opset: int) -> bool:
    """Whether the node can compute in this type."""
    if (schema := signature_of(node, opset)) is None or len(node.outputs) != 1 or not schema.inputs:
        return False
    data, result = input_groups(node, schema).get(data_variable(schema), {}), node.output
    if not data or not result.dtype or any(x.dtype not in FLOATS for x in data.values()):
        return False
    if any(
        PRECISION[x.dtype] > PRECISION[dtype] or (x.const and x.const.size > _MAX_WEIGHT)
        for x in data.values()
    ):
        return False
    op, before = Graft(node, opset), result.dtype
    for index, x in data.items():
        node.set_input(index, op.cast(unrounded.get(x, x), dtype))
    infer_node(node, opset)
    if not ONNXRUNTIME.accepts(node, opset):
        for index, x in data.items():
            node.set_input(index, x)
        infer_node(node, opset)
        return False

    def rounded(wide: Value) -> Value:
        unrounded[result] = op("Add", wide, op("Sub", wide, wide)) if node.op in ("Exp", "Log") else wide
        return op("Cast", unrounded[result], to=int(before))

    if before in FLOATS:
        op.finish(0, rounded)
    return True
