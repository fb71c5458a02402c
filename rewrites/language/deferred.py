"""Read a built-in rule only when a node may match it. A model meets few of them, and a plain run is short."""

import ast
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from graphopt.rewrites.language.patterns import SubPattern
from graphopt.rewrites.language.syntax import CONSTANT, Rule, Start
from graphopt.rewrites.language.vocabulary import NOT_LITERAL, literal, operator_name


class DeferredRule(Rule):
    """It has the fields that choosing and indexing need, and reads the others when one is asked for."""

    __slots__ = ("_read", "starts")
    _read: Callable[[], Rule]
    starts: list[Start]

    @staticmethod
    def of(read: Callable[[], Rule], **known: Any) -> Rule:
        rule = object.__new__(DeferredRule)
        for name, value in {"_read": read, **known}.items():
            object.__setattr__(rule, name, value)
        return rule

    def __getattr__(self, name: str) -> Any:
        if name in Rule.__slots__:
            whole = self._read()
            for each in Rule.__slots__:
                object.__setattr__(self, each, getattr(whole, each))
        return object.__getattribute__(self, name)


class Text(NamedTuple):
    """A part of a left side as it is written, with what its names stand for."""

    node: ast.expr
    subpatterns: Mapping[str, SubPattern]
    operators: Mapping[str, frozenset[str]]
    arguments: Mapping[str, "Text"]

    def starts(self) -> list[Start]:
        """What `syntax.starts` gives for the pattern, without expanding its sub-patterns in full."""
        found = []
        for root, output in self._roots():
            if isinstance(call := root.node, ast.Call) and (ops := root._ops()):
                needs = [kinds for operand in call.args if (kinds := root._at(operand)._kinds())]
                found.append(Start(ops, output, needs))
        return found

    def _at(self, node: ast.expr) -> "Text":
        return Text(node, *self[1:])

    def _roots(self) -> Iterator[tuple["Text", int]]:
        match self.node:
            case ast.Name(name) if name in self.arguments:
                yield from self.arguments[name]._roots()
            case ast.NamedExpr(_, inner):
                yield from self._at(inner)._roots()
            case ast.BinOp(left, ast.BitOr(), right):
                yield from (*self._at(left)._roots(), *self._at(right)._roots())
            case ast.Subscript(call, ast.Constant(int(output))):
                yield self._at(call), output
            case ast.Call(ast.Name("maybe"), [ast.Call(_, [first, *_]) as call]):
                yield from (*self._at(call)._roots(), *self._at(first)._roots())
            case ast.Call(ast.Name(name), given) if used := self.subpatterns.get(name):
                arguments = dict(zip(used.parameters, map(self._at, given), strict=True))
                yield from Text(used.body, self.subpatterns, used.operators, arguments)._roots()
            case _:
                yield self, 0

    def _ops(self) -> frozenset[str]:
        name = operator_name(self.node.func) if isinstance(self.node, ast.Call) else None
        return self.operators.get(name, frozenset([name])) if name else frozenset()

    def _kinds(self) -> frozenset[str]:
        kinds = [root._ops() or frozenset([CONSTANT] * _is_constant(root.node)) for root, _ in self._roots()]
        return frozenset().union(*kinds) if all(kinds) else frozenset()


def _is_constant(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in ("const", "scalar", "near")
    return literal(node) not in (NOT_LITERAL, None)
