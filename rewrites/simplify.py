"""Run the chosen rules and passes until none applies."""

from collections import deque
from collections.abc import Sequence

from graphopt.errors import RuleError
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Model, Node
from graphopt.rewrites.bookkeeping import bookkeeping
from graphopt.rewrites.catalog import Rewrite, Selection
from graphopt.rewrites.editor import Editor, Log, Target
from graphopt.rewrites.engine import RuleIndex, try_rule
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.passes import Pass, Sweep, redundancy

# Fusions wait until the graph is in its simplest form, and what would hide their parts waits for them.
_STAGES = {"fusion": 1, "attention": 1, "linear": 2}
#: Each sweep takes time in proportion to the nodes, and a real model needs fewer than ten.
MAX_SWEEPS = 24
#: How many rewrites one node may set off, besides one for each node of the graph.
FIRING_BUDGET = 500


def simplify(model: Model, selection: Selection, target: Target | None = None, log: Log | None = None) -> Log:
    """Rewrite the model in place, and leave it inferred."""
    log = log or Log()
    editor = Editor(model, target or Target(), log, share_constants=redundancy.DUPLICATE_WEIGHTS in selection)
    if redundancy.DEAD_CODE in selection:
        redundancy.remove_dead_code(editor)
    last = max((_STAGES.get(r.topic, 0) for r in selection.chosen), default=0)
    stage = 0
    for sweep in range(MAX_SWEEPS):
        active = [r for r in selection.chosen if _STAGES.get(r.topic, 0) <= stage]
        before, editor.postponed = len(log.places), False
        log.later.clear()
        log.declined.clear()
        _sweep(editor, active, selection.offered if stage == last else ())
        swept = len(log.places)
        for rewrite in active:
            if isinstance(rewrite, Pass) and rewrite.between:
                rewrite.between(editor)
        editor.created.clear()
        if stage == last and len(log.places) == before:
            return log
        again = len(log.places) > swept or (editor.postponed and swept > before)
        if stage < last and (not again or sweep >= MAX_SWEEPS // 2):
            stage += 1
    infer(model)
    return log


def apply_rules(model: Model, rules: Sequence[Rewrite]) -> Log:
    """One sweep, which may leave more to do."""
    _sweep(editor := Editor(model, Target(), Log(), share_constants=True), rules, ())
    return editor.log


def _sweep(editor: Editor, active: Sequence[Rewrite], offered: Sequence[Rule]) -> None:
    """Visit every node in dependency order. What a rewrite adds goes on a worklist, and is visited next."""
    index, offers = RuleIndex(r for r in active if isinstance(r, Rule)), RuleIndex(offered)
    passes = [(r.ops, r.at_node) for r in active if isinstance(r, Pass) and r.at_node]
    sweep, log = Sweep(editor, {}), editor.log
    editor.exact = bookkeeping(editor.model.graph)
    budget = FIRING_BUDGET + len(editor.model.graph.nodes)

    def rewrite(node: Node) -> None:
        for ops, at_node in passes:
            if (not ops or (node.op in ops and not node.domain)) and at_node(sweep, node):
                return
        for rule, output in index.candidates(node):
            if try_rule(editor, rule, node, output):
                return
        for rule, output in offers.candidates(node):
            if rule.name not in log.declined and try_rule(editor, rule, node, output, fire=False):
                log.declined.add(rule.name)

    def visit(node: Node) -> None:
        rewrite(node)
        if not editor.created:
            return
        worklist, limit = deque[Node](), len(log.places) + budget
        while editor.created or worklist:
            worklist.extendleft(reversed(editor.created))
            editor.created.clear()
            if (new := worklist.popleft()).alive:
                infer_node(new, editor.opset)
                rewrite(new)
            if len(log.places) > limit:
                names = ", ".join(sorted({name for name, _ in log.places[-FIRING_BUDGET // 2 :]}))
                raise RuleError(f"these rules keep firing at {node} and never settle: {names}")

    infer(editor.model, visit)
