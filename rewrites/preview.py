"""Evaluate a rule's right side without editing the graph.

The editor commits only well-typed nodes without effects. Type promotion and the guards of a torch program
work on other nodes too, so they read the tree that a rule gives, and make the edit themselves.
"""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from typing import Any

from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import UnknownError, require
from graphopt.graph.signatures import NEWEST_OPSET
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.engine import right_side
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.match import Matcher


def view_of(node: Node, op: str, operands: Sequence[Value | None]) -> Node:
    """A stand-in for a node, as this operator on these operands. No graph holds it, and no value lists it."""
    view = Node(node.graph, op, "", {}, node.rank)
    view.inputs, view.outputs = [*operands], [Value("", view)]
    view.output.uses, view.output.source = node.output.uses, node.output.source
    return view


class _Preview(Draft):
    def __init__(self, root: Node, known: Container[str] | None) -> None:
        super().__init__(root, NEWEST_OPSET)
        self._known = known

    def add(self, op: str, /, *operands: Any, **keywords: Any) -> Value:
        require(self._known is None or op in self._known)
        result = view_of(self.root, op, operands).output
        result.dtype = keywords.get("to", DType.UNKNOWN)
        return result


def preview(
    rules: Iterable[Rule], view: Node, known: Container[str] | None = None, stated: DType = DType.UNKNOWN
) -> tuple[Rule, Value] | None:
    """The first rule that fits and needs only `known` operators, and its right side."""
    draft = _Preview(view, known)
    draft.stated_type = stated
    for rule in rules:
        for bound in Matcher(draft, False).value(rule.pattern, view.output, view, {}):
            with suppress(UnknownError):
                return rule, right_side(rule, dict(bound), draft)
    return None
