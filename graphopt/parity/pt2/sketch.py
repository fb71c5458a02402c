"""A program in ONNX's words, for the analyses that read those: roles, activations and births.

A sketch is never run or written. Values keep their names, and what is written to memory is disregarded.
"""

from graphopt.formats.pt2.calls import arguments, is_tensor
from graphopt.formats.pt2.operators import out_of_place
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.schema import CPU
from graphopt.graph.dtypes import FLOATS, LARGEST
from graphopt.graph.ir import Graph, Model, Node, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten.memory import family
from graphopt.rewrites.aten.translate import Translation

#: For a call that the table does not raise, the operator that treats its operands most like it.
_LIKENESSES = {
    "Gather": "embedding embedding_bag gather index index_select take",
    "ScatterElements": "scatter scatter_add index_add index_copy index_put",
    "Identity": "contiguous detach flatten repeat reshape select slice squeeze to unsqueeze view",
    "Split": "chunk split split_with_sizes unbind",
    "OneHot": "one_hot",
    "Attention": "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu",
    "MaxPool": "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices",
    "ReduceMax": "amax amin argmax argmin clamp clamp_max clamp_min logsumexp max min sort topk",
    "Softmax": "_safe_softmax cross_entropy_loss",
    "Trilu": "isfinite isneginf isposinf masked_fill nan_to_num ne tril triu where",
}
_LIKE = {name: op for op, names in _LIKENESSES.items() for name in names.split()}


def sketch(model: Model) -> Model:
    model = model.clone()
    for graph in [*model.graph.graphs()]:
        translation = Translation(graph, program_of(model).symbols, CPU)
        for node in [*graph.nodes]:
            node.op = out_of_place(node.op) or node.op
            if node.outputs and not node.subgraphs() and not translation.lift(node):
                _liken(graph, node)
    model.graph.sort()
    return model


def _liken(graph: Graph, node: Node) -> None:
    name, given, x = family(node), arguments(node), node.input(0)
    before = x.producer if x else None
    if name == "nan_to_num" and before and before.op == "Relu" and node.output.dtype in FLOATS:
        _spell_guard(graph, node, before)
    elif name == "softplus" and given.get("beta", 1) == 1:
        _relabel(node, "Softplus", {})
    elif name in ("softshrink", "prelu"):
        bound = given.get("lambd", 0.5)
        _relabel(node, *(("PRelu", {}) if name == "prelu" else ("Shrink", {"lambd": bound, "bias": bound})))
    elif name in _LIKE:
        axis, count = given.get("dim", 0), given.get("num_classes")
        _relabel(node, _LIKE[name], {"axis": axis if isinstance(axis, int) else 0})
        if isinstance(count, int):
            node.set_input(1, constant(Tensor.of(count)))
        node.set_inputs(v for k, v in enumerate(node.inputs) if k == 0 or is_tensor(v))


def _relabel(node: Node, op: str, attrs: dict[str, object]) -> None:
    node.op, node.domain, node.attrs = op, "", attrs


def _spell_guard(graph: Graph, guard: Node, relu: Node) -> None:
    """relu and nan_to_num are one activation, with a kernel of its own."""
    x, dtype = relu.inputs[0], guard.output.dtype
    zero, largest = (constant(Tensor.of(number, dtype)) for number in (0, LARGEST[dtype]))
    parts: list[Value] = []
    for op, inputs in (("IsNaN", [x]), ("Clip", [x, zero, largest])):
        part = graph.add(op, inputs, near=relu)
        part.name, part.output.dtype, part.output.shape = relu.name, dtype, guard.output.shape
        parts.append(part.output)
    _relabel(guard, "Where", {})
    guard.set_inputs([parts[0], zero, parts[1]])
    if not relu.output.uses:
        graph.remove(relu)
