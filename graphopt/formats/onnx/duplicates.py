"""Decide whether two definitions of one name give the same value, so that either may stand for both."""

from functools import partial
from typing import Any

from graphopt.graph.ir import Graph, Node, Value
from graphopt.graph.records import is_random
from graphopt.graph.tensor import Tensor
from graphopt.graph.traversal import find_root


def first_conflict(pairs: list[tuple[Value, Value]], graph: Graph) -> Value | None:
    """The first value whose second definition may give something else than its first.

    Only the nodes of `graph` are looked into: those around it may not have been read yet.
    """
    # Values that were found or assumed equal are merged, so that no two are compared twice.
    merged: dict[Value, Value] = {}
    leader = partial(find_root, merged)

    for pair in pairs:
        pending = [pair]
        while pending:
            a, b = map(leader, pending.pop())
            if a is b:
                continue
            if not _copied_from(a, graph) and _copied_from(b, graph):
                a, b = b, a
            if source := _copied_from(a, graph):
                if leader(source) is a:  # a copy of itself and of nothing else
                    return pair[0]
                merged[a] = leader(source)
                pending.append((a, b))
                continue
            if not _alike(a, b, graph):
                return pair[0]
            merged[b] = a
            if a.producer and b.producer:
                pending += [
                    (x, y) for x, y in zip(a.producer.inputs, b.producer.inputs, strict=True) if x and y
                ]
                for x, y in zip(a.producer.outputs, b.producer.outputs, strict=True):
                    if leader(x) is not leader(y):
                        merged[leader(y)] = leader(x)
    return None


def _copied_from(value: Value, graph: Graph) -> Value | None:
    node = value.producer
    return (
        node.input(0) if node and node.graph is graph and node.op == "Identity" and not node.domain else None
    )


def _alike(a: Value, b: Value, graph: Graph) -> bool:
    """Whether the two are equal, provided that the operands of their nodes are."""
    if a.const is not None or b.const is not None:
        return _equal(a.const, b.const)
    m, n = a.producer, b.producer
    if m is None or n is None or not (m.graph is n.graph is graph) or _is_random(m) or _is_random(n):
        return False
    return (
        _outline(m, a) == _outline(n, b)
        and m.attrs.keys() == n.attrs.keys()
        and all(_equal(attribute, n.attrs[name]) for name, attribute in m.attrs.items())
    )


def _outline(node: Node, result: Value) -> tuple[object, ...]:
    given = [value is not None for value in node.inputs]
    return node.domain, node.op, node.source.overload, given, len(node.outputs), node.outputs.index(result)


def _is_random(node: Node) -> bool:
    return is_random(node) or any(is_random(inner) for graph in node.subgraphs() for inner in graph.walk())


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.shape) == (b.dtype, b.shape) and a.digest() == b.digest()
    if isinstance(a, Graph) and isinstance(b, Graph):
        return bool(a.source == b.source)
    return type(a) is type(b) and repr(a) == repr(b)  # the text tells -0 from 0, and finds NaN equal
