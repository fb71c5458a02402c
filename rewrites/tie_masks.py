"""In the gradient of max, min or median, make the mask of ties count NaN as equal to NaN.

This is no rule, since only the nodes that read an Equal tell that it is such a mask.
"""

from collections.abc import Iterator

from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor, Log, Target

NAME = "propagate-nan-ties"


def share_between_nans(model: Model, log: Log) -> None:
    editor = Editor(model, Target(), log)

    def visit(node: Node) -> None:
        if _is_tie_mask(node):
            draft = Draft(node, model.opset)
            both = draft.add("And", *(draft.add("IsNaN", value) for value in node.inputs))
            tied = draft.add("Or", draft.add("Equal", *node.inputs), both)
            editor.commit(NAME, [node], [(node.output, tied)], draft)

    infer(model, visit)


def _is_tie_mask(node: Node) -> bool:
    """Whether it compares a tensor with one number, and something is divided by the count of hits."""
    if (node.op, node.domain, len(node.inputs), len(node.outputs)) != ("Equal", "", 2, 1):
        return False
    operands = [v for v in node.inputs if v and v.dtype in FLOATS and v.const is None]
    if len(operands) < 2 or len({v.dtype for v in operands}) > 1 or not any(map(_is_one_number, operands)):
        return False
    return any(
        user.op == "Div" and user.input(1) is count
        for total, _ in _readers(node.output)
        # amax and amin count along given axes and keep them. Their mask stays plain, as in PyTorch.
        if total.op == "ReduceSum" and not (total.attrs.get("keepdims", 1) and _has_axes(total))
        for user, count in _readers(total.output)
    )


def _is_one_number(value: Value) -> bool:
    while value.producer and value.producer.op == "Expand" and (source := value.producer.input(0)):
        value = source
    if value.shape is None:
        node = value.producer
        return node is not None and node.op in ("ReduceMax", "ReduceMin") and not _has_axes(node)
    return dims.product(value.shape) == 1


def _has_axes(reduction: Node) -> bool:
    return (axes := reduction.input(1)) is not None and axes.shape != (0,)


def _readers(value: Value) -> Iterator[tuple[Node, Value]]:
    """The nodes that read a value or a cast of it, each with what it reads."""
    pending = [value]
    for read in pending:
        for user in read.uses:
            if user.domain or not user.outputs:
                continue
            if user.op in ("Cast", "CastLike", "Identity") and user.input(0) is read:
                pending.append(user.output)
            else:
                yield user, read
