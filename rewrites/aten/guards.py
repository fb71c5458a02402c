"""Apply the rules that change meaning to torch calls, also where memory is written to, and under autocast."""

from collections.abc import Container, Sequence

from graphopt.formats.pt2.calls import add_call, arguments, succeed
from graphopt.graph.ir import Graph, Node, Value
from graphopt.rewrites.editor import Log
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.preview import preview, view_of

_OPERATORS = {"relu.default": "Relu", "relu_.default": "Relu", "eq.Tensor": "Equal"}
_CALLS = {"And": "logical_and", "IsNaN": "isnan", "NanToNum": "nan_to_num", "Or": "logical_or"}


def apply_guards(graph: Graph, rules: Sequence[Rule], log: Log, idle: Container[Node] = ()) -> None:
    """These rules only wrap the matched call, so it stays, and the new calls read its result."""
    for node in [*graph.nodes]:
        if node.op not in _OPERATORS or len(node.outputs) != 1 or node in idle or is_guarded(node):
            continue
        view, count = view_of(node, _OPERATORS[node.op], node.inputs), len(graph.nodes)
        if found := preview(rules, view, {*_CALLS, view.op}):
            succeed(node.output, _spelled(found[1], node))
            log.add(found[0].name, [node], count - len(graph.nodes))


def _spelled(value: Value, call: Node) -> Value:
    step = value.producer
    if step is None or step.alive:
        return value
    if step.op == _OPERATORS[call.op]:
        return call.output
    operands = dict(zip(("self", "other"), (_spelled(v, call) for v in step.inputs if v), strict=False))
    op = f"{_CALLS[step.op]}{'_' * _is_in_place(call)}.default"
    like = operands["self"] if len(operands) == 1 else call.output
    return add_call(call, op, operands, like=like, dtype=call.output.dtype)


def _is_in_place(node: Node) -> bool:
    """Such a call needs an in-place guard, or an earlier view of its operand would still hold the NaN."""
    return node.op.endswith("_.default")


def is_guarded(node: Node) -> bool:
    guards = ("nan_to_num_.default", *["nan_to_num.default"] * (not _is_in_place(node)))
    return (bool(node.output.uses) or not _is_in_place(node)) and all(
        reader.op in guards and all(a is None for name, a in arguments(reader).items() if name != "self")
        for reader in node.output.uses
    )
