"""The two changes of meaning, on torch calls.

They do not go through the rule engine, which never sees memory that is written to, or code under autocast.
"""

from graphopt.formats.pt2.calls import add_call, arguments, succeed
from graphopt.graph.dtypes import FLOATS
from graphopt.graph.ir import Graph, Node, Value
from graphopt.rewrites.aten.memory import family
from graphopt.rewrites.editor import Log

#: An in-place relu needs an in-place guard, or an earlier view of its operand would still hold the NaN.
_GUARDS = {
    "relu.default": ("nan_to_num.default", "nan_to_num_.default"),
    "relu_.default": ("nan_to_num_.default",),
}
_RESHAPES = {"alias", "detach", "view", "_unsafe_view", "reshape", "unsqueeze", "expand", "clone"}
_CASTS = {"_to_copy", "to"}


def sanitize_relu(graph: Graph, log: Log) -> None:
    for node in [*graph.nodes]:
        if node.op in _GUARDS and len(node.outputs) == 1 and node.output.dtype in FLOATS:
            guards, result = _GUARDS[node.op], node.output
            is_dead = not result.uses and node.op == "relu.default"
            if not is_dead and not (result.uses and all(_is_guard(reader, guards) for reader in result.uses)):
                succeed(result, add_call(node, guards[0], {"self": result}, like=result))
                log.add("sanitize-relu", [node], -1)


def _is_guard(node: Node, guards: tuple[str, ...]) -> bool:
    return node.op in guards and all(
        given is None for name, given in arguments(node).items() if name != "self"
    )


def propagate_nan(graph: Graph, log: Log) -> None:
    """In the gradient of amax and amin, let a NaN result tie with the NaN elements.

    That gradient divides by the count of the mask `result == x`, and multiplies by the mask.
    """
    for node in [*graph.nodes]:
        if node.op != "eq.Tensor" or len(node.inputs) != 2 or len(node.outputs) != 1:
            continue
        a, b, mask = *node.inputs, node.output
        if a and b and a.dtype in FLOATS and (_is_extreme(a, b) or _is_extreme(b, a)) and _is_counted(mask):
            left, right = (
                add_call(node, "isnan.default", {"self": v}, like=v, dtype=mask.dtype) for v in (a, b)
            )
            both = add_call(node, "logical_and.default", {"self": left, "other": right}, like=mask)
            succeed(mask, add_call(node, "logical_or.default", {"self": mask, "other": both}, like=mask))
            log.add("propagate-nan-ties", [node], -4)


def _unwrapped(value: Value | None) -> Value | None:
    while value and value.producer and family(value.producer) in _RESHAPES:
        value = value.producer.input(0)
    return value


def _is_extreme(result: Value, x: Value) -> bool:
    source = _unwrapped(result)
    node = source.producer if source else None
    return (
        node is not None and family(node) in ("amax", "amin") and _unwrapped(node.input(0)) is _unwrapped(x)
    )


def _readers(value: Value) -> list[Node]:
    """Casts are looked through, since an earlier rewrite may have spelled them out."""
    casts = [node for node in value.uses if family(node) in _CASTS and node.outputs]
    return [*value.uses, *(reader for node in casts for reader in node.output.uses)]


def _is_counted(mask: Value) -> bool:
    sums = [node.output for node in _readers(mask) if family(node) == "sum" and node.outputs]
    return any(family(node) == "div" for count in sums for node in _readers(count))
