"""Evaluate the tree of a guard or a right side. An operator in it adds a node to the draft."""

from typing import Any

from graphopt.graph.shapes.facts import UndefinedError, UnknownError, require
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers import HELPERS
from graphopt.rewrites.language import values
from graphopt.rewrites.language.terms import Apply, Build, Call, Fixed, Term, Variable


def value_of(term: Term, bound: Any, draft: Draft) -> Any:
    """`bound.get` gives each name's value. Raises `UnknownError` where the rule does not apply."""
    if type(term) is Variable:
        return bound.get(term.name)  # None if only another alternative binds it
    if type(term) is Fixed:
        return term.value
    if type(term) is Call:
        helper = HELPERS[term.helper]
        pairs = zip(helper.parameters, term.operands, strict=True)
        arguments = [parameter.read(value_of(operand, bound, draft)) for parameter, operand in pairs]
        return helper.function(draft, *arguments) if helper.wants_draft else helper.function(*arguments)
    if type(term) is Build:
        op, inputs, keywords = _node(term, bound, draft)
        return draft.add(op, *inputs, **keywords)
    assert type(term) is Apply
    match term.symbol:
        case "and" | "or":
            return _logic(term, bound, draft)
        case "if":
            condition, then, otherwise = term.operands
            return value_of(then if holds(condition, bound, draft) else otherwise, bound, draft)
        case "list":
            return _items(term, bound, draft)
        case "outputs":
            return _outputs(term, bound, draft)
    return values.OPERATIONS[term.symbol](*[value_of(operand, bound, draft) for operand in term.operands])


def holds(condition: Term, bound: Any, draft: Draft) -> bool:
    return values.truth(value_of(condition, bound, draft))


def _logic(term: Apply, bound: Any, draft: Draft) -> bool:
    """An operand that decides the result outweighs one that is unknown."""
    decisive, unknown = term.symbol == "or", False
    for operand in term.operands:
        try:
            if holds(operand, bound, draft) is decisive:
                return decisive
        except UndefinedError:
            raise
        except UnknownError:
            unknown = True
    if unknown:
        raise UnknownError
    return not decisive


def _items(term: Term, bound: Any, draft: Draft) -> tuple[Any, ...]:
    found: list[Any] = []
    for item in term.operands:
        if type(item) is Apply and item.symbol == "spread":
            found += values.items(value_of(item.operands[0], bound, draft))
        else:
            found.append(value_of(item, bound, draft))
    return tuple(found)


def _node(term: Build, bound: Any, draft: Draft) -> tuple[str, list[Any], dict[str, Any]]:
    inputs = [*map(values.stated, _items(term, bound, draft))]
    keywords: dict[str, Any] = {}
    for name, operand in term.keywords:
        given = value_of(operand, bound, draft)
        require(name or not given or isinstance(given, dict))
        keywords |= {name: given} if name else given or {}
    op = bound.get(term.op) if term.is_variable else term.op
    require(isinstance(op, str))
    return op, inputs, {name: values.stated(given) for name, given in keywords.items()}


def _outputs(term: Apply, bound: Any, draft: Draft) -> tuple[Any, ...]:
    build, *given = term.operands
    assert type(build) is Build
    count = values.number(value_of(given[0], bound, draft)) if given else len(draft.root.outputs)
    require(isinstance(count, int) and 0 < count <= max(values.MAX_LIST, len(draft.root.outputs)))
    return tuple(draft.add_node(*_node(build, bound, draft), count).outputs)
