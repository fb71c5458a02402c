"""Apply rules at one node."""

from collections.abc import Iterable

from graphopt.graph import dims
from graphopt.graph.inference import MALFORMED, infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.language.syntax import (
    Bindings,
    Constant,
    Literal,
    Operator,
    Pattern,
    Rule,
    roots,
)
from graphopt.rewrites.match import NODES, Matcher

_CONSTANT = "<constant>"


class RuleIndex:
    """Rules by the operator at their root, narrowed by what produces its inputs."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_op: dict[str, list[tuple[Rule, int, list[frozenset[str]]]]] = {}
        self._cache: dict[tuple[str, frozenset[str]], list[tuple[Rule, int]]] = {}
        for rule in rules:
            for root in roots(rule.pattern):
                if isinstance(root, Operator):
                    needs = [kinds for operand in root.inputs if (kinds := _kinds(operand))]
                    for op in root.ops:
                        self._by_op.setdefault(op, []).append((rule, root.output or 0, needs))

    def candidates(self, node: Node) -> list[tuple[Rule, int]]:
        """The rules that may match, in the order of their files, each with the output that it replaces."""
        if node.op not in self._by_op or node.domain:
            return []
        kinds = frozenset([v.producer.op if v.producer else _CONSTANT for v in node.inputs if v])
        if (found := self._cache.get((node.op, kinds))) is None:
            fitting = ((r, k) for r, k, needs in self._by_op[node.op] if all(kinds & need for need in needs))
            found = self._cache[node.op, kinds] = [*dict.fromkeys(fitting)]
        return found


def _kinds(pattern: Pattern) -> frozenset[str]:
    """What must produce an input for it to match; nothing if anything may."""
    found: set[str] = set()
    for root in roots(pattern):
        if isinstance(root, Operator):
            found |= root.ops
        elif isinstance(root, Constant) or (isinstance(root, Literal) and root.value is not None):
            found.add(_CONSTANT)
        else:
            return frozenset()
    return frozenset(found)


def try_rule(editor: Editor, rule: Rule, node: Node, output: int, fire: bool = True) -> bool:
    """Replace one output of `node` at the first match that the rule's guards and the editor allow."""
    if output >= len(node.outputs) or not (old := node.outputs[output]).uses:
        return False
    draft = Draft(node, editor.opset)
    for bound in Matcher(draft).value(rule.pattern, old, node, {}):
        matched = bound.get(NODES, ())
        barred = "rounding" in rule.tags and editor.must_stay_exact(matched)
        new = _build(rule, dict(bound), draft, old) if matched and not barred else None
        if new is not None and editor.allows(draft, matched, old, new, rule.drops_operand):
            if fire:
                editor.commit(rule.name, matched, [(old, new)], draft)
            else:
                draft.discard()
            return True
        draft.discard()
        if draft.later_opset:
            editor.log.later[rule.name] = draft.later_opset
    draft.discard()
    return False


def _build(rule: Rule, bound: Bindings, draft: Draft, old: Value) -> Value | None:
    try:
        for name, expression in rule.clauses:
            result = expression(bound, draft)
            if name is not None:
                bound[name] = result
            elif not result:
                return None
        new = rule.replacement(bound, draft)
        if not isinstance(new, Value):  # a bare number fills the root's shape
            if (shape := dims.static(old.shape)) is None or not isinstance(new, int | float):
                raise UnknownError
            new = (
                draft.add("Expand", draft.constant(new, old.dtype), shape)
                if shape
                else draft.constant(new, old.dtype)
            )
    except MALFORMED:
        return None
    # A `let` that the right side did not use is no cost.
    for node in reversed(draft.nodes.copy()):
        if not any(value is new or value.uses for value in node.outputs):
            draft.nodes.remove(node)
            node.graph.remove(node)
    assert isinstance(new, Value)
    return new


def apply_once(model: Model, rules: Iterable[Rule], log: Log, target: Target | None = None) -> None:
    """Try the rules on each node that is there now, and on none that they add.

    This is for rules that change meaning, whose right side often holds their left.
    """
    index, editor = RuleIndex(rules), Editor(model, target or Target(), log)

    def visit(node: Node) -> None:
        for rule, output in index.candidates(node):
            if try_rule(editor, rule, node, output):
                break

    infer(model, visit)
