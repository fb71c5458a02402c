"""Compile guards and right sides to closures over the few forms that the language has."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphopt.graph.shapes.facts import UnknownError
from graphopt.rewrites.helpers import HELPERS
from graphopt.rewrites.language import values
from graphopt.rewrites.language.syntax import Bindings, Expression
from graphopt.rewrites.language.vocabulary import (
    NOT_LITERAL,
    check_call,
    check_operator,
    fault,
    literal,
    suggestion,
)

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: values.equal,
    ast.NotEq: lambda a, b: not values.equal(a, b),
    ast.LtE: values.at_most,
    ast.GtE: lambda a, b: values.at_most(b, a),
    ast.Lt: values.less,
    ast.Gt: lambda a, b: values.less(b, a),
    ast.In: values.among,
    ast.NotIn: lambda a, b: not values.among(a, b),
    ast.Is: lambda a, b: values.stated(a) is values.stated(b),
    ast.IsNot: lambda a, b: values.stated(a) is not values.stated(b),
}


@dataclass(slots=True)
class Scope:
    #: Each name as it is written, and as it is bound.
    names: dict[str, str]
    #: The operators that each `for` variable may be.
    operators: dict[str, frozenset[str]] = field(default_factory=dict)


def compile_expression(node: ast.expr, scope: Scope) -> Expression:
    def sub(part: ast.expr) -> Expression:
        return compile_expression(part, scope)

    if (value := literal(node)) is not NOT_LITERAL:
        return lambda bound, draft: value
    match node:
        case ast.Name(name) if name in scope.names:
            key = scope.names[name]
            return lambda bound, draft: bound.get(key)  # None if only another alternative binds it
        case ast.Name(name):
            raise fault(f"{name} is not bound by the left side{suggestion(name, scope.names)}", node)
        case ast.List(items) | ast.Tuple(items):
            return _sequence(items, scope)
        case ast.Call(ast.Name(name)):
            return _operator(name, node, scope) if name[0].isupper() else _helper(name, node, scope)
        case ast.UnaryOp(ast.Not(), operand):
            inner = compile_condition(operand, scope)
            return lambda bound, draft: not inner(bound, draft)
        case ast.UnaryOp(ast.USub(), operand):
            inner = sub(operand)
            return lambda bound, draft: -values.number(inner(bound, draft))
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            a, b, apply = sub(left), sub(right), _ARITHMETIC[type(op)]
            return lambda bound, draft: apply(values.number(a(bound, draft)), values.number(b(bound, draft)))
        case ast.BoolOp(op, operands):
            return _logic([compile_condition(o, scope) for o in operands], decisive=isinstance(op, ast.Or))
        case ast.Compare(first, ops, rest):
            terms = [*map(sub, [first, *rest])]
            pairs = zip(ops, terms, terms[1:], strict=False)
            return _logic([_call(_COMPARISONS[type(op)], a, b) for op, a, b in pairs], decisive=False)
        case ast.IfExp(test, body, orelse):
            condition, a, b = compile_condition(test, scope), sub(body), sub(orelse)
            return lambda bound, draft: (a if condition(bound, draft) else b)(bound, draft)
        case ast.Subscript(whole, ast.Slice(lower, upper, None)):
            limits = (sub(limit or ast.Constant(None)) for limit in (lower, upper))
            return _call(lambda items, a, b: values.items(items)[a:b], sub(whole), *limits)
        case ast.Subscript(whole, index) if not isinstance(index, ast.Slice):
            return _call(lambda items, k: values.items(items)[values.number(k)], sub(whole), sub(index))
    raise fault("rules have no such expression", node)


def compile_condition(node: ast.expr, scope: Scope) -> Expression:
    term = compile_expression(node, scope)
    return lambda bound, draft: values.truth(term(bound, draft))


def _call(function: Callable[..., Any], *arguments: Expression) -> Expression:
    return lambda bound, draft: function(*[argument(bound, draft) for argument in arguments])


def _logic(terms: list[Expression], decisive: bool) -> Expression:
    """`and` or `or`, where a term that decides outweighs one that is unknown."""

    def evaluate(bound: Bindings, draft: Any) -> bool:
        unknown = False
        for term in terms:
            try:
                if bool(term(bound, draft)) is decisive:
                    return decisive
            except UnknownError:
                unknown = True
        if unknown:
            raise UnknownError
        return not decisive

    return terms[0] if len(terms) == 1 else evaluate


def _sequence(nodes: list[ast.expr], scope: Scope) -> Expression:
    terms = [
        (True, compile_expression(n.value, scope))
        if isinstance(n, ast.Starred)
        else (False, compile_expression(n, scope))
        for n in nodes
    ]

    def evaluate(bound: Bindings, draft: Any) -> tuple[Any, ...]:
        found: list[Any] = []
        for starred, term in terms:
            found += values.items(term(bound, draft)) if starred else [term(bound, draft)]
        return tuple(found)

    return evaluate


def _operator(name: str, call: ast.Call, scope: Scope) -> Expression:
    variable = scope.names.get(name) if name in scope.operators else None
    if variable is None:
        check_operator(name, call)
    check_call(scope.operators.get(name, (name,)), call)
    inputs = _sequence(call.args, scope)
    keywords = {k.arg: compile_expression(k.value, scope) for k in call.keywords if k.arg}
    rests = [compile_expression(k.value, scope) for k in call.keywords if not k.arg]

    def build(bound: Bindings, draft: Any) -> Any:
        operands = [*map(values.stated, inputs(bound, draft))]
        attrs = {key: value for rest in rests for key, value in (rest(bound, draft) or {}).items()}
        attrs |= {key: term(bound, draft) for key, term in keywords.items()}
        attrs = {key: values.stated(value) for key, value in attrs.items()}
        return draft.add(bound[variable] if variable else name, *operands, **attrs)

    return build


def _helper(name: str, call: ast.Call, scope: Scope) -> Expression:
    if name not in HELPERS:
        raise fault(f"unknown helper {name}{suggestion(name, [*HELPERS, name.capitalize()])}", call)
    helper = HELPERS[name]
    if (
        call.keywords
        or len(call.args) != len(helper.coercions)
        or any(isinstance(a, ast.Starred) for a in call.args)
    ):
        raise fault(f"{name} is called as {helper.signature}", call)
    terms = [*zip(helper.coercions, (compile_expression(a, scope) for a in call.args), strict=True)]
    function, wants_draft = helper.function, helper.wants_draft

    def evaluate(bound: Bindings, draft: Any) -> Any:
        arguments = [coerce(term(bound, draft)) for coerce, term in terms]
        return function(draft, *arguments) if wants_draft else function(*arguments)

    return evaluate
