"""Put each local function's body in the place of its calls."""

from typing import Any

from graphopt.errors import ModelError
from graphopt.formats.onnx.read import constant_tensor, name_nodes
from graphopt.graph.ir import Function, Model, Node, Value, constant
from graphopt.graph.signatures import schema
from graphopt.graph.traversal import reachable

#: A few nested functions can stand for billions of nodes.
MAX_INLINED_NODES = 500_000


def is_too_large_to_inline(model: Model) -> bool:
    return bool(model.functions) and model.operator_counts().total() > MAX_INLINED_NODES + len(
        model.graph.nodes
    )


def inline_functions(model: Model, required: bool = False) -> list[Node]:
    """Inline what can be, and drop the functions that nothing calls any more. Returns the inlined calls."""
    if not model.functions:
        return []
    if is_too_large_to_inline(model):
        if required:
            count = model.operator_counts().total()
            raise ModelError(f"its functions expand to {count:,} nodes; the limit is {MAX_INLINED_NODES:,}")
        return []
    pending, calls = [*model.graph.walk()], []
    for node in pending:
        if (function := model.function_of(node)) is None:
            continue
        if not _fits(model, node, function):
            if required:
                raise ModelError(f"{node} calls a function that cannot be inlined, which these options need")
            continue
        pending += inline_call(node, function)
        model.opsets = model.opsets | {d: v for d, v in function.opsets.items() if d not in model.opsets}
        calls.append(node)
        if len(calls) > 2 * MAX_INLINED_NODES:  # an empty function adds no nodes, but takes time
            raise ModelError(f"its functions make more than {2 * MAX_INLINED_NODES:,} calls")
    bodies = reachable(
        [model.graph], lambda body: (f.body for n in body.walk() if (f := model.function_of(n)))
    )
    gone = {key[0] for key, function in model.functions.items() if function.body not in bodies}
    model.functions = {key: function for key, function in model.functions.items() if function.body in bodies}
    for domain in gone - {node.domain for body in bodies for node in body.walk()} - {""}:
        model.opsets.pop(domain, None)
    name_nodes(model.graph)
    return calls


def _fits(model: Model, call: Node, function: Function) -> bool:
    """Whether every operator in the body means the same under the model's opsets."""
    body = function.body
    if call.pinned or call.subgraphs() or any(value.pinned for value in call.outputs):
        return False
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        return False
    for node in body.walk():
        own = function.opsets.get(node.domain, 0)
        outer = model.opsets.get(node.domain, own)
        if own != outer and not model.function_of(node):
            same = not node.domain and schema(node.op, own) is schema(node.op, outer)
            if not same:
                return False
    return True


def inline_call(call: Node, function: Function) -> list[Node]:
    """Returns the new nodes, those in their subgraphs too."""
    graph, body, given = call.graph, function.body, function.defaults | call.attrs

    def substitute(attrs: dict[str, Any]) -> dict[str, Any]:
        found = {
            k: given.get(a.ref_attr_name) if getattr(a, "ref_attr_name", "") else a for k, a in attrs.items()
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    absent = Value()
    copies = {formal: call.input(k) or absent for k, formal in enumerate(body.inputs)}
    added = graph.copy_nodes(body.nodes, copies, call, substitute)
    for user in [*absent.uses]:
        user.set_inputs(None if v is absent else v for v in user.inputs)
    for node in added:
        node.name = f"{call.name}/{node.name or node.op}"
        for value in node.outputs:
            value.name = value.name and f"{call.name}/{value.name}"
    for old, inner in zip(call.outputs, body.outputs, strict=False):
        new = constant(inner.const) if inner.const is not None else copies[inner]
        if new is absent:
            raise ModelError(f"{call} leaves out an input that its function returns")
        if new.producer in added and old.name:
            new.name, new.source = old.name, old.source
        old.replace_with(new)
    graph.remove(call)
    nodes = [n for top in added for n in (top, *(i for g in top.subgraphs() for i in g.walk()))]
    for node in nodes:
        if (node.op, node.domain, len(node.attrs), len(node.outputs)) == ("Constant", "", 1, 1) and (
            tensor := constant_tensor(*next(iter(node.attrs.items())))
        ):
            node.output.replace_with(constant(tensor, node.output.name))
            node.graph.remove(node)
    return [node for node in nodes if node.alive]
