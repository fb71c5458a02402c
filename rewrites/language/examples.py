"""Read a `given` clause, which tells a rule's test what to build."""

import ast
from typing import Any

from graphopt.rewrites.language.expressions import Scope
from graphopt.rewrites.language.syntax import RANDOM, RuleSyntaxError, TensorExample
from graphopt.rewrites.language.vocabulary import (
    DTYPES,
    NOT_LITERAL,
    check_operator,
    fault,
    literal,
    operator_name,
    suggestion,
)

MAX_EXAMPLE_SIZE = 1 << 20
_USAGE = "write `given x: f32[2, 3], w: f32[2] = [1, 2], axis = 1`"


def read_example(text: str, line: int, names: set[str]) -> dict[str, Any]:
    """Each name's `TensorExample`, literal, or expression. The clause reads as a function's parameters."""
    try:
        body: Any = ast.parse(f"def f(*,\n{text}): 0").body
        (definition,) = body
        arguments = [*zip(definition.args.kwonlyargs, definition.args.kw_defaults, strict=True)]
        used = set()
        for node in ast.walk(definition):
            if hasattr(node, "lineno"):
                node.lineno += line - 2
            if type(node) is ast.Name:
                used.add(node.id)
        scope = Scope({argument.arg: argument.arg for argument, _ in arguments})
        return {
            a.arg: _entry(a, default, names | used | {"opset", "left", "outputs", "reader"}, scope)
            for a, default in arguments
        }
    except (SyntaxError, RecursionError, MemoryError, ValueError):
        raise RuleSyntaxError(_USAGE, line, len(text) - len(text.lstrip()) + 1) from None


def _entry(argument: ast.arg, default: ast.expr | None, names: set[str], scope: Scope) -> Any:
    if argument.arg not in names:
        raise fault(
            f"{argument.arg} is not bound by the left side{suggestion(argument.arg, names)}", argument
        )
    value = None if default is None else literal(default)
    if argument.annotation is not None:
        if isinstance(default, ast.Name) and default.id == "random":
            value = RANDOM
        if value is not NOT_LITERAL:
            return _tensor(argument.annotation, value)
    elif isinstance(default, ast.Name | ast.Attribute) and (op := operator_name(default)) not in (
        None,
        *scope.names,
    ):
        check_operator(str(op), default)
        return op
    elif default is not None:
        return scope.read(default) if value is NOT_LITERAL else value
    raise fault(_USAGE, argument)


def _tensor(node: ast.expr, values: Any) -> TensorExample:
    match node:
        case ast.Name(name) if name in DTYPES:
            return TensorExample(DTYPES[name], None, values)
        case ast.Subscript(ast.Name(name), sizes) if name in DTYPES:
            items = sizes.elts if isinstance(sizes, ast.Tuple) else [sizes]
            shape = tuple(item.id if isinstance(item, ast.Name) else literal(item) for item in items)
            room = MAX_EXAMPLE_SIZE
            for size in shape:
                if not (isinstance(size, str) or (type(size) is int and size >= 0)):
                    raise fault("a dimension is a size or a name", node)
                room //= max(size if isinstance(size, int) else 4, 1)
            if not room or len(shape) > 8:
                raise fault(f"an example has at most 8 dimensions and {MAX_EXAMPLE_SIZE:,} elements", node)
            return TensorExample(DTYPES[name], shape, values)
    raise fault("expected a type, as in `f32[2, 3]`", node)
