"""Run the chosen rules and passes until none applies."""

from collections import deque
from collections.abc import Sequence

from graphopt.errors import RuleError
from graphopt.graph.inference import infer, infer_node
from graphopt.graph.ir import Model, Node
from graphopt.rewrites.bookkeeping import bookkeeping
from graphopt.rewrites.catalog import Rewrite, Selection, phase_of
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import RuleIndex, try_rule, try_rules
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.passes import ModelPass, NodePass, Sweep, redundancy
from graphopt.rewrites.phases import SWEEPS, Phase

#: Each sweep takes time in proportion to the nodes, and a real model needs fewer than ten.
MAX_SWEEPS = 24
#: How many rewrites one node may set off, besides one for each node of the graph.
FIRING_BUDGET = 500


def simplify(
    model: Model, selection: Selection, constraints: Constraints | None = None, log: Log | None = None
) -> Log:
    """Rewrite the model in place, and leave it inferred."""
    log = log or Log()
    editor = Editor(
        model, constraints or Constraints(), log, share_constants=redundancy.DUPLICATE_WEIGHTS in selection
    )
    for chosen in selection.model_passes(Phase.PRUNE):
        chosen.run(editor)
    phases = [(rewrite, phase) for rewrite in selection.chosen if (phase := phase_of(rewrite)) in SWEEPS]
    current, last = SWEEPS[0], max((phase for _, phase in phases), default=SWEEPS[0])
    idle = set[Rewrite]()  # these have found nothing to do in the graph as it is
    for sweep in range(MAX_SWEEPS):
        active = [rewrite for rewrite, phase in phases if phase <= current]
        offered = selection.offered if current is last else ()
        before, editor.postponed = len(log.places), False
        if not idle or _may_fire(editor, [rewrite for rewrite in active if rewrite not in idle], offered):
            log.later.clear()
            log.declined.clear()
            _sweep(editor, active, offered)
        swept = len(log.places)
        for rewrite in active:
            if isinstance(rewrite, ModelPass) and (len(log.places) > before or rewrite not in idle):
                rewrite.run(editor)
        editor.created.clear()
        idle = {*active} if len(log.places) == before else set()
        if current is last and len(log.places) == before:
            return log
        # One sweep does all that its rules can, unless a pass after it or a refusal left more to do.
        again = len(log.places) > swept or (editor.postponed and swept > before)
        if current < last and (not again or sweep >= MAX_SWEEPS // 2):
            current = Phase(current + 1)
    log.notes.append(unsettled(f"{MAX_SWEEPS} sweeps", log.places[before:]))
    infer(model)
    return log


def unsettled(limit: str, places: Sequence[tuple[str, object]]) -> str:
    """The note for a limit that ended the work while rules still fired, at these places."""
    names = ", ".join(sorted({name for name, _ in places}))
    return f"Simplification stopped at its limit of {limit}, while these still fired: {names}."


def apply_rules(model: Model, rules: Sequence[Rewrite]) -> Log:
    """One sweep, which may leave more to do."""
    swept = [rule for rule in rules if phase_of(rule) in SWEEPS]
    _sweep(editor := Editor(model, Constraints(), Log(), share_constants=True), swept, ())
    return editor.log


def _may_fire(editor: Editor, rewrites: Sequence[Rewrite], offered: Sequence[Rule]) -> bool:
    """Whether a sweep has work for these, in a graph that is inferred. Asking is far quicker than a sweep."""
    if any(isinstance(rewrite, NodePass) for rewrite in rewrites):
        return True
    index, offers = RuleIndex(r for r in rewrites if isinstance(r, Rule)), RuleIndex(offered)
    for node in [*editor.model.graph.walk()]:
        if try_rules(editor, index, node, fire=False):
            return True
        _note_offers(editor, offers, node)
    return False


def _note_offers(editor: Editor, offers: RuleIndex, node: Node) -> None:
    for rule, output in offers.candidates(node):
        if rule.name not in editor.log.declined and try_rule(editor, rule, node, output, fire=False):
            editor.log.declined.add(rule.name)


def _sweep(editor: Editor, active: Sequence[Rewrite], offered: Sequence[Rule]) -> None:
    """Visit every node in dependency order. What a rewrite adds goes on a worklist, and is visited next."""
    index, offers = RuleIndex(r for r in active if isinstance(r, Rule)), RuleIndex(offered)
    passes = [(r.ops, r.run) for r in active if isinstance(r, NodePass)]
    sweep, log = Sweep(editor, {}), editor.log
    editor.exact = bookkeeping(editor.model.graph)
    budget = FIRING_BUDGET + len(editor.model.graph.nodes)

    def rewrite(node: Node) -> None:
        for ops, at_node in passes:
            if (not ops or (node.op in ops and not node.domain)) and at_node(sweep, node):
                return
        if not try_rules(editor, index, node) and offered:
            _note_offers(editor, offers, node)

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
