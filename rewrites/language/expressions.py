"""Read guards, `let`s and right sides into trees, and check their types."""

import ast
from dataclasses import dataclass, field, replace

from graphopt.rewrites.helpers import HELPERS, type_of
from graphopt.rewrites.language.syntax import RuleSyntaxError
from graphopt.rewrites.language.terms import Apply, Build, Call, Fixed, Term, Type, Variable
from graphopt.rewrites.language.vocabulary import (
    NOT_LITERAL,
    check_call,
    check_operator,
    fault,
    literal,
    operator_name,
    suggestion,
)

_ARITHMETIC = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}
#: Each comparison's symbol, and what it takes on its left and on its right.
_COMPARISONS: dict[type, tuple[str, Type, Type]] = {
    ast.Eq: ("==", Type.ANY, Type.ANY),
    ast.NotEq: ("!=", Type.ANY, Type.ANY),
    ast.Is: ("is", Type.ANY, Type.ANY),
    ast.IsNot: ("is not", Type.ANY, Type.ANY),
    ast.In: ("in", Type.ANY, Type.AS_LIST),
    ast.NotIn: ("not in", Type.ANY, Type.AS_LIST),
    ast.Lt: ("<", Type.AS_NUMBER, Type.AS_NUMBER),
    ast.LtE: ("<=", Type.AS_NUMBER, Type.AS_NUMBER),
    ast.Gt: (">", Type.AS_NUMBER, Type.AS_NUMBER),
    ast.GtE: (">=", Type.AS_NUMBER, Type.AS_NUMBER),
}


@dataclass(slots=True)
class Scope:
    """Reads the expressions of one rule, or of one use of a sub-pattern.

    A wrong type is noted in `faults` and not raised, since the rule may have another branch that works.
    """

    #: Each name as it is written, and as it is bound.
    names: dict[str, str]
    #: The operators that each `for` variable may be.
    operators: dict[str, frozenset[str]] = field(default_factory=dict)
    faults: list[RuleSyntaxError] = field(default_factory=list)
    #: By the name as it is bound.
    types: dict[str, Type] = field(default_factory=dict)

    def read(self, node: ast.expr, wanted: Type = Type.ANY, user: str = "") -> Term:
        return self.check(self._term(node), node, wanted, user)

    def check(self, term: Term, node: ast.expr, wanted: Type, user: str) -> Term:
        """`user` names what needs a term of the type `wanted`, for the message."""
        if wanted is Type.ANY or not term.type or term.type & wanted:
            return term
        found = " or ".join(f"a {t.name}".lower().replace("_", " ") for t in term.type if t is not Type.NONE)
        self.faults.append(fault(f"{user} cannot take {ast.unparse(node)}, which is {found or None}", node))
        return replace(term, type=Type.NEVER)

    def _term(self, node: ast.expr) -> Term:
        if (value := literal(node)) is not NOT_LITERAL:
            return Fixed(type_of(type(value)), (), value)
        match node:
            case ast.Name(name) if name in self.names:
                return Variable(self.types.get(self.names[name], Type.ANY), (), self.names[name])
            case ast.Name(name):
                raise fault(f"{name} is not bound by the left side{suggestion(name, self.names)}", node)
            case ast.Call(function) if op := operator_name(function):
                return self._operator(op, node)
            case ast.Call(ast.Name("outputs")):
                return self._outputs(node)
            case ast.Call(ast.Name(name)):
                return self._helper(name, node)
            case ast.List(items) | ast.Tuple(items):
                return _apply("list", Type.LIST, *self._items(items, Type.ANY, "a list"))
            case ast.UnaryOp(ast.Not(), operand):
                return _apply("not", Type.NUMBER, self.read(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return _apply("negative", Type.NUMBER, self.read(operand, Type.AS_NUMBER, "`-`"))
            case ast.BinOp(left, op, right) if symbol := _ARITHMETIC.get(type(op)):
                sides = (self.read(side, Type.AS_NUMBER, f"`{symbol}`") for side in (left, right))
                return _apply(symbol, Type.NUMBER, *sides)
            case ast.BoolOp(op, operands):
                return _logic("or" if isinstance(op, ast.Or) else "and", [*map(self.read, operands)])
            case ast.Compare(first, ops, rest):
                terms = [(self.read(side), side) for side in (first, *rest)]
                return _logic("and", [*map(self._comparison, terms, ops, terms[1:])])
            case ast.IfExp(test, body, orelse):
                condition, a, b = map(self.read, (test, body, orelse))
                return Apply(condition.type and a.type | b.type, (condition, a, b), "if")
            case ast.Subscript(whole, ast.Slice(lower, upper, None)):
                listed = self.read(whole, Type.AS_LIST, "slicing")
                limits = (limit or ast.Constant(None) for limit in (lower, upper))
                bounds = (self.read(limit, Type.NUMBER | Type.NONE, "a slice") for limit in limits)
                return _apply("slice", Type.LIST, listed, *bounds)
            case ast.Subscript(whole, index) if not isinstance(index, ast.Slice):
                listed = self.read(whole, Type.AS_LIST, "indexing")
                return _apply("index", Type.ANY, listed, self.read(index, Type.AS_NUMBER, "an index"))
        raise fault("rules have no such expression", node)

    def _comparison(self, left: tuple[Term, ast.expr], op: ast.cmpop, right: tuple[Term, ast.expr]) -> Term:
        symbol, first, second = _COMPARISONS[type(op)]
        user = f"`{symbol}`"
        return _apply(symbol, Type.NUMBER, self.check(*left, first, user), self.check(*right, second, user))

    def _items(self, nodes: list[ast.expr], wanted: Type, user: str) -> tuple[Term, ...]:
        return tuple(
            _apply("spread", Type.LIST, self.read(node.value, Type.AS_LIST, "`*`"))
            if isinstance(node, ast.Starred)
            else self.read(node, wanted, user)
            for node in nodes
        )

    def _operator(self, name: str, call: ast.Call) -> Term:
        variable = self.names.get(name) if name in self.operators else None
        if variable is None:
            check_operator(name, call)
        check_call(self.operators.get(name, (name,)), call)
        inputs = self._items(call.args, Type.AS_NUMBER | Type.NONE, name)
        keywords: list[tuple[str | None, Term]] = []
        keywords += [(None, self.read(k.value, ~Type.TENSOR, "`**`")) for k in call.keywords if not k.arg]
        keywords += [(k.arg, self.read(k.value)) for k in call.keywords if k.arg]
        result = _strict(Type.TENSOR, *inputs, *(term for _, term in keywords))
        return Build(result, inputs, variable or name, variable is not None, tuple(keywords))

    def _outputs(self, call: ast.Call) -> Term:
        terms = [self.read(a, Type.AS_NUMBER, "outputs") for a in call.args]
        if call.keywords or len(terms) not in (1, 2) or not isinstance(terms[0], Build):
            raise fault("write `outputs(TopK(x, k))`, or with a count `outputs(TopK(x, k), 2)`", call)
        return _apply("outputs", Type.LIST, *terms)

    def _helper(self, name: str, call: ast.Call) -> Term:
        if (helper := HELPERS.get(name)) is None:
            raise fault(f"unknown helper {name}{suggestion(name, [*HELPERS, name.capitalize()])}", call)
        starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        if call.keywords or starred or len(call.args) != len(helper.parameters):
            raise fault(f"{name} is called as {helper.signature}", call)
        pairs = zip(call.args, helper.parameters, strict=True)
        arguments = tuple(self.read(node, parameter.takes, helper.signature) for node, parameter in pairs)
        return Call(_strict(helper.result, *arguments), arguments, name)


def may_hold(condition: Term) -> bool:
    """False if the types alone show that a guard never holds."""
    if isinstance(condition, Apply) and condition.symbol in ("and", "or"):
        return (all if condition.symbol == "and" else any)(map(may_hold, condition.operands))
    return bool(condition.type)


def _strict(result: Type, *operands: Term) -> Type:
    """The type of a term that needs the value of every operand."""
    return Type.NEVER if Type.NEVER in [operand.type for operand in operands] else result


def _apply(symbol: str, result: Type, *operands: Term) -> Term:
    return Apply(_strict(result, *operands), operands, symbol)


def _logic(symbol: str, operands: list[Term]) -> Term:
    result = Type.NUMBER if any(operand.type for operand in operands) else Type.NEVER
    return operands[0] if len(operands) == 1 else Apply(result, tuple(operands), symbol)
