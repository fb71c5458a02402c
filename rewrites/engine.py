"""Apply rules at one node."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from graphopt.errors import RuleError
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.shapes.facts import UnknownError, at, numbers, require, shape_of
from graphopt.graph.signatures import versions
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.language.interpreter import holds, value_of
from graphopt.rewrites.language.syntax import CONSTANT, Bindings, Rule, starts
from graphopt.rewrites.match import NODES, Matcher


class RuleIndex:
    """Rules by the operator at their root, narrowed by what produces its inputs."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_op: dict[str, list[tuple[Rule, int, list[frozenset[str]]]]] = {}
        self._cache: dict[tuple[str, frozenset[str]], list[tuple[Rule, int]]] = {}
        for rule in rules:
            for ops, output, needs in getattr(rule, "starts", None) or starts(rule.pattern):
                for op in ops:
                    self._by_op.setdefault(op, []).append((rule, output, needs))

    def candidates(self, node: Node) -> list[tuple[Rule, int]]:
        """The rules that may match, in the order of their files, each with the output that it replaces."""
        if (op := node.qualified) not in self._by_op:
            return []
        kinds = frozenset([v.producer.qualified if v.producer else CONSTANT for v in node.inputs if v])
        if (found := self._cache.get((op, kinds))) is None:
            fitting = ((r, k) for r, k, needs in self._by_op[op] if all(kinds & need for need in needs))
            found = self._cache[op, kinds] = [*dict.fromkeys(fitting)]
        return found


def try_rule(editor: Editor, rule: Rule, node: Node, output: int, fire: bool = True) -> bool:
    """Replace one output of `node`, or all, at the first match that the guards and the editor allow."""
    olds = node.outputs if rule.replaces_all else node.outputs[output : output + 1]
    if not any(old.uses for old in olds):
        return False
    if rule.fault and (note := _fault_note(rule)) not in editor.log.notes:
        editor.log.notes.append(note)
    draft = Draft(node, editor.opset)
    try:
        found = _first_match(editor, rule, draft, olds)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        failure = f"the rule {rule.name} failed at {node} ({error!r}); --ignore {rule.name} skips it"
        raise RuleError(f"{rule.location}: {failure}") from error
    if found and fire:
        editor.commit(rule.name, found[0], found[1].items(), draft)
    else:
        draft.discard()
    return found is not None


def try_rules(editor: Editor, index: RuleIndex, node: Node, fire: bool = True) -> bool:
    """Apply the first of the rules that fits."""
    return any(try_rule(editor, rule, node, output, fire) for rule, output in index.candidates(node))


def _fault_note(rule: Rule) -> str:
    outcome = "can never fire" if rule.is_dead else "has a branch that can never hold"
    return f"The rule {rule.name} {outcome}: {rule.fault.splitlines()[0]}."


def _first_match(
    editor: Editor, rule: Rule, draft: Draft, olds: list[Value]
) -> tuple[tuple[Node, ...], dict[Value, Value]] | None:
    """The matched nodes, and the new value for each old one."""
    for bound in Matcher(draft, rule.replaces_all).value(rule.pattern, olds[0], draft.root, {}):
        matched = bound.get(NODES, ())
        barred = "rounding" in rule.tags and editor.must_stay_exact(matched)
        try:
            pairs = _build(rule, dict(bound), draft, olds) if matched and not barred else None
        except UnknownError:
            pairs = None
        if pairs and editor.allows(draft, matched, pairs, rule.drops_operand):
            if any(value in pairs for node in draft.nodes for value in node.inputs):
                raise RuleError(
                    f"{rule.location}: the right side of {rule.name} reads the value that it replaces"
                )
            return matched, pairs
        draft.discard()
        if draft.later_opset:
            editor.log.later[rule.name] = draft.later_opset
    return None


def right_side(rule: Rule, bound: Bindings, draft: Draft) -> Any:
    """Evaluate the clauses and then the right side. Raises `UnknownError` if a guard fails."""
    for name, term in rule.clauses:
        if name is not None:
            bound[name] = value_of(term, bound, draft)
        elif not holds(term, bound, draft):
            raise UnknownError
    return value_of(rule.replacement, bound, draft)


def _build(rule: Rule, bound: Bindings, draft: Draft, olds: list[Value]) -> dict[Value, Value]:
    result = right_side(rule, bound, draft)
    results = result if rule.replaces_all else [_as_value(result, olds[0], draft)]
    pairs = {old: at(results, k) for k, old in enumerate(olds) if old.uses}
    require(all(isinstance(new, Value) for new in pairs.values()))
    for old, new in pairs.items():  # an operator without a signature is taken to give what it replaces
        if (node := new.producer) and not versions(node.qualified) and node in draft.nodes:
            new.dtype = new.dtype or old.dtype
            if new.shape is None:
                new.shape = new.stated_shape = old.shape
    # The nodes of a `let` that the right side did not use must not count as a cost.
    news = set(pairs.values())
    for node in reversed(draft.nodes.copy()):
        if not any(value in news or value.uses for value in node.outputs):
            draft.nodes.remove(node)
            node.graph.remove(node)
    return pairs


def _as_value(result: Any, old: Value, draft: Draft) -> Value:
    """A bare number fills the shape of the value that it replaces."""
    if isinstance(result, Value):
        return result
    require(isinstance(result, int | float))
    shape, fill = numbers(shape_of(old)), draft.constant(result, old.dtype)
    return draft.add("Expand", fill, shape) if shape else fill


def apply_once(model: Model, rules: Iterable[Rule], log: Log, constraints: Constraints | None = None) -> None:
    """Try the rules on each node that is there now, and on none that they add.

    This is for rules that change meaning, whose right side often holds their left.
    """
    index, editor = RuleIndex(rules), Editor(model, constraints or Constraints(), log)
    infer(model, partial(try_rules, editor, index))
