"""Read a rule's left side, expanding named sub-patterns, and tell what follows from its form.

`deferred.py` skims the same forms, and must learn each new one.
"""

import ast
from dataclasses import dataclass, field, replace

from graphopt.graph.records import BROADCASTING
from graphopt.rewrites.language.expressions import Scope
from graphopt.rewrites.language.syntax import (
    Constant,
    Either,
    Guarded,
    Literal,
    Name,
    Operator,
    Optional,
    Pattern,
    Variadic,
    children,
    parts,
)
from graphopt.rewrites.language.terms import Term, Type, Variable, subterms
from graphopt.rewrites.language.vocabulary import (
    CONSTANTS,
    NOT_LITERAL,
    check_call,
    check_operator,
    fault,
    literal,
    operator_name,
    suggestion,
)

#: The most parts that a left side may have once its sub-patterns are expanded.
MAX_PARTS = 5000
FORMS = ("const", "scalar", "optional", "maybe", "near")
_ATTRIBUTE = Type.NUMBER | Type.LIST | Type.STRING | Type.TENSOR_ATTRIBUTE | Type.NONE
_GROWING = BROADCASTING | {"Expand"}


@dataclass(frozen=True, slots=True)
class SubPattern:
    parameters: tuple[str, ...]
    body: ast.expr
    guards: tuple[ast.expr, ...]
    operators: dict[str, frozenset[str]]


@dataclass(slots=True)
class PatternReader:
    """Reads one rule's left side, or one use of a sub-pattern in it."""

    subpatterns: dict[str, SubPattern]
    scope: Scope
    #: What each of the sub-pattern's parameters stands for.
    arguments: dict[str, Pattern] = field(default_factory=dict)
    #: Sets a sub-pattern's own names apart from those of its other uses.
    suffix: str = ""
    #: The count of parts so far, shared with the readers of sub-patterns.
    size: list[int] = field(default_factory=lambda: [0])

    def read(self, node: ast.expr) -> Pattern:
        self._grow(1, node)
        if (value := literal(node)) is not NOT_LITERAL:
            return Literal(value)
        match node:
            case ast.Name(name) if name in self.arguments:
                self._grow(len(parts(self.arguments[name])), node)
                return self.arguments[name]
            case ast.Name():
                return Name(self._bind(node))
            case ast.NamedExpr(target, inner):
                return Name(self._bind(target), self.read(inner))
            case ast.BinOp(left, ast.BitOr(), right):
                return Either((self.read(left), self.read(right)))
            case ast.Subscript(ast.Call() as call, ast.Constant(int(index))):
                if isinstance(operator := self.read(call), Operator):
                    return replace(operator, output=index)
            case ast.Call(function) if op := operator_name(function):
                return self._operator(op, node)
            case ast.Call(ast.Name(name), arguments, []) if name in self.subpatterns:
                return self._expand(name, arguments, node)
            case ast.Call(ast.Name(name), [argument], []) if name in FORMS:
                return self._form(name, self.read(argument), node)
            case ast.Call(ast.Name(name)):
                hint = suggestion(name, [*FORMS, *self.subpatterns, name.capitalize()])
                raise fault(f"{name}(...) is no operator, sub-pattern or form of one argument{hint}", node)
        raise fault("a left side holds only operators, names, constants, `|` and sub-patterns", node)

    def _grow(self, count: int, node: ast.expr) -> None:
        self.size[0] += count
        if self.size[0] > MAX_PARTS:
            raise fault(f"the left side expands to more than {MAX_PARTS} parts", node)

    def _bind(self, node: ast.expr) -> str | None:
        if not isinstance(node, ast.Name) or node.id in CONSTANTS:
            raise fault("expected a name of your own here", node)
        return None if node.id == "_" else self.scope.names.setdefault(node.id, node.id + self.suffix)

    def _operator(self, name: str, call: ast.Call) -> Operator:
        variable = None
        if name in self.scope.operators:
            ops, variable = self.scope.operators[name], self._bind(call.func)
        else:
            check_operator(name, call)
            ops = frozenset((name,))
        check_call(ops, call)
        inputs = [
            Variadic(self._bind(a.value)) if isinstance(a, ast.Starred) else self.read(a) for a in call.args
        ]
        keywords = {k.arg: self.read(k.value) for k in call.keywords if k.arg}
        rest = next((self._bind(k.value) or "_" for k in call.keywords if not k.arg), None)
        return Operator(ops, variable, tuple(inputs), keywords, rest)

    def _form(self, form: str, inner: Pattern, node: ast.expr) -> Pattern:
        if form == "near":
            if not isinstance(inner, Literal) or not isinstance(inner.value, int | float):
                raise fault("near takes a number", node)
            return Literal(inner.value, exact=False)
        if form == "maybe":
            if not isinstance(inner, Operator) or not inner.inputs or isinstance(inner.inputs[0], Variadic):
                raise fault("maybe takes an operator, and stands for it or for its first input", node)
            self._grow(len(parts(inner)), node)
            return Either((inner, inner.inputs[0]))
        return Optional(inner) if form == "optional" else Constant(inner, scalar=form == "scalar")

    def _expand(self, name: str, arguments: list[ast.expr], node: ast.expr) -> Pattern:
        definition = self.subpatterns[name]
        if len(arguments) != len(definition.parameters):
            raise fault(f"{name} takes {len(definition.parameters)} arguments", node)
        suffix = f".{self.size[0]}"
        # A sub-pattern sees only those defined before it, so none can expand for ever.
        earlier = dict([*self.subpatterns.items()][: [*self.subpatterns].index(name)])
        inner = PatternReader(
            earlier, Scope({}, definition.operators, self.scope.faults), {}, suffix, self.size
        )
        for parameter, argument in zip(definition.parameters, map(self.read, arguments), strict=True):
            if not isinstance(argument, Name) or argument.name is None:
                argument = Name(parameter + suffix, argument)  # so that each mention is the same value
            inner.arguments[parameter], inner.scope.names[parameter] = argument, str(argument.name)
        pattern = inner.read(definition.body)
        inner.scope.types = name_types(pattern) if definition.guards else {}
        for guard in definition.guards:
            pattern = Guarded(pattern, inner.scope.read(guard))
        return pattern


def name_types(pattern: Pattern) -> dict[str, Type]:
    """What each name of a left side may be bound to."""
    bindings: set[tuple[str | None, Type]] = set()
    pending, absent = [(pattern, Type.TENSOR)], Type.NEVER
    for part, place in pending:
        if type(part) is Operator:
            bindings |= {(part.variable, Type.STRING), (part.rest, Type.SET_OF_ATTRIBUTES)}
            pending += [(operand, Type.TENSOR) for operand in part.inputs]
            pending += [(keyword, _ATTRIBUTE) for keyword in part.keywords.values()]
            continue
        if isinstance(part, (Name, Variadic)):
            bindings.add((part.name, place if type(part) is Name else Type.LIST))
        elif type(part) in (Either, Optional):
            absent = Type.NONE
        pending += [(inner, place) for inner in children(part)]
    types: dict[str, Type] = {}
    for name, found in bindings:
        if name is not None:
            types[name] = types.get(name, absent) | found
    return types


def drops_operand(left: list[Pattern], right: list[Term]) -> bool:
    """Whether a rule may lose its root's shape by dropping an operand that was broadcast.

    `left` holds every part of the left side, and `right` the right side and its `let` clauses.
    """
    # A name that only a helper reads does not pass its shape on to the result.
    kept = {t.name for term in right for t in subterms(term, in_helpers=False) if isinstance(t, Variable)}
    left = [*dict.fromkeys(left)]  # a sub-pattern's argument is there once for each mention
    for part in left:
        if isinstance(part, Name) and part.name in kept and part.inner is not None:
            kept |= {inner.name for inner in parts(part.inner) if isinstance(inner, Name) and inner.name}
    growing = (part for part in left if isinstance(part, Operator) and part.ops & _GROWING)
    return any(_lost(operand, kept) for part in growing for operand in part.inputs)


def _lost(operand: Pattern, kept: set[str]) -> bool:
    match operand:
        case Name(name) | Variadic(name) if name in kept:
            return False
        case Name(_, None) | Variadic():
            return True
        case Name(_, inner) | Constant(inner, False) | Optional(inner) | Guarded(inner) if inner is not None:
            return _lost(inner, kept)
        case Either(options):
            return any(_lost(option, kept) for option in options)
        case Operator(ops, _, (first, *_)):  # `drops_operand` checks a broadcasting one separately
            return ops.isdisjoint(BROADCASTING) and _lost(first, kept)
    return False  # a literal or a scalar matches only where it does not broadcast
