"""Tell a run that fails on every input from one that fails on the inputs that were tried.

ONNX's checker overlooks many operands of the wrong shape, such as a Conv's bias, and onnxruntime finds them
only when it runs the node. Apart from convolutions, nothing here counts unless such a run has failed.
"""

import re

from graphopt.formats.onnx.functions import inline_functions
from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import record_of
from graphopt.parity.onnx.as_file import is_limitation
from graphopt.parity.onnx.validity import Complaint
from graphopt.runtimes.stepper import prepared

_FAILED_NODE = re.compile(r"in the (\w+) node\. Name:'(.*?)':")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "FusedConv")
#: Whether these fail can depend on the values of a float operand, and not only on its shape.
_READ_FLOATS = {"Dropout", "NonMaxSuppression", "OneHot", "Range", "Resize", "RoiAlign", "Upsample"}


def certain_failure(model: Model, error: Exception) -> Complaint | None:
    """Why the node that `error` names fails whatever the inputs are; None if other inputs may do."""
    if not (failed := _FAILED_NODE.findall(str(error))) or is_limitation(str(error)):
        return None
    op, name = failed[-1]  # the nodes before it hold the subgraph that it is in
    model = model.clone()
    inline_functions(model)
    nodes = [
        node
        for node in prepared(model, {p.name for p in model.graph.input_ports}).graph.walk()
        if node.op == op
    ]
    named = [node for node in nodes if node.name == name]
    for node in named or nodes:  # onnxruntime has names of its own for a function's nodes
        if problem := _wrong_rank(node) or _wrong_size(node):
            return Complaint("fault", f"at {node}, {problem}", node.name)
    if named and _is_input_independent(named[0]):
        return Complaint("fault", f"whatever the inputs are, onnxruntime fails {error}", name)
    return None


def misshapen_convolution(model: Model) -> Complaint | None:
    """Before 1.30 onnxruntime runs a convolution whose bias does not fit, and may read past its end."""
    if any(node.op in _CONVOLUTIONS for node in model.graph.nodes):
        for node in prepared(model, {p.name for p in model.graph.input_ports}).graph.nodes:
            is_standard = node.op in _CONVOLUTIONS and not node.domain
            if is_standard and (problem := _wrong_rank(node) or _wrong_size(node)):
                return Complaint("fault", f"at {node}, {problem}", node.name)
    return None


def _wrong_rank(node: Node) -> str:
    if node.op == "BatchNormalization" and node.attrs.get("spatial") == 0:
        return ""
    for index, ranks in record_of(node).ranks.items():
        if (value := node.input(index)) and value.shape is not None and len(value.shape) not in ranks:
            allowed = " or ".join(map(str, ranks))
            return f"{value.name!r} has {len(value.shape)} dimensions, and must have {allowed}"
    return ""


def _wrong_size(node: Node) -> str:
    """A weight that does not fit the fixed number of channels or features that it is applied to."""
    x, w = (value.shape if value else None for value in (node.input(0), node.input(1)))
    groups = node.attrs.get("group", 1)
    # An operand's position, its axis, and the sizes that it may have there.
    demands: list[tuple[int, int, tuple[dims.Dim, ...]]] = []
    if node.op in _CONVOLUTIONS and w and len(w) > 1 and type(groups) is int:
        taken, given = (w[0], w[1] * groups) if node.op == "ConvTranspose" else (w[1] * groups, w[0])
        demands = [(0, 1, (taken,)), (2, 0, (given,))]
    elif node.op in ("BatchNormalization", "InstanceNormalization") and x and len(x) > 1:
        demands = [(index, 0, (x[1],)) for index in range(1, len(node.inputs))]
    elif node.op == "Gemm" and w and len(w) == 2:
        demands = [(2, -1, (w[0] if node.attrs.get("transB") else w[1], 1))]
    elif node.op in ("BiasGelu", "FastGelu") and x:
        demands = [(1, 0, (x[-1],))]
    elif node.op in ("LayerNormalization", "RMSNormalization") and x:
        demands = [(index, -1, (x[-1], 1)) for index in (1, 2)]
    elif node.op == "PRelu" and x:
        demands = [(1, -k, (size, 1)) for k, size in enumerate(reversed(x), 1)]
    for index, axis, sizes in demands:
        if (value := node.input(index)) and value.shape and -len(value.shape) <= axis < len(value.shape):
            size = value.shape[axis]
            if all(isinstance(d, int) for d in (size, *sizes)) and size not in sizes:
                where = f"axis {axis % len(value.shape)} of {value.name!r}"
                return f"{where} has size {size}, and must have {sizes[0]}"
    return ""


def _is_input_independent(node: Node) -> bool:
    """Whether the node fails on every run if it fails on one."""
    if node.domain or node.subgraphs():
        return False
    return all(
        value.const is not None
        or (value.dtype in FLOATS and node.op not in _READ_FLOATS and dims.static(value.shape) is not None)
        for value in filter(None, node.inputs)
    )
