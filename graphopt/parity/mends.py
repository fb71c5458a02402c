"""Suggest what would keep a node finite. Each of these takes a choice, so graphopt does not make it."""

from graphopt.graph.ir import Node

_DIVISOR = "add an epsilon to the divisor, or clamp it away from 0"
_EXPONENT = "clamp the exponent from above"
#: By the operator's name in lower case, which ONNX and PyTorch mostly share.
_MENDS = {
    **dict.fromkeys(("div", "reciprocal", "mod", "fmod", "remainder"), _DIVISOR),
    **dict.fromkeys(("log", "log2", "log10", "rsqrt"), "clamp the operand to a small positive number"),
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), _EXPONENT),
    **dict.fromkeys(("acos", "asin"), "clamp the operand to between -1 and 1"),
    **dict.fromkeys(("softmax", "logsoftmax"), "mask with a large finite number, and not with -Inf"),
    "sqrt": "clamp the operand at 0",
    "log1p": "clamp the operand to just above -1",
    "logit": "clamp the operand to just inside 0 and 1",
    "atanh": "clamp the operand to just inside -1 and 1",
    "acosh": "clamp the operand at 1",
    "pow": "clamp the base, so that it is positive and the power stays finite",
}


def plain_name(node: Node) -> str:
    return node.op.partition(".")[0].replace("_", "").lower()


def suggestion(node: Node, overflows: bool) -> str:
    """A sentence, or nothing. `overflows` says that the node made Inf and no NaN."""
    name, base = plain_name(node), node.input(0)
    if name == "pow" and overflows and base and base.const:
        name = "exp"
    mend = _MENDS.get(name) or "scale or clamp the operands, or compute in a wider type" * overflows
    return f" To mend it, {mend}." if mend else ""
