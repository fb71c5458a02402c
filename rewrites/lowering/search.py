"""For each node that will not do, find a replacement all of whose nodes will."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from graphopt.errors import UsageError
from graphopt.graph.dtypes import HALVES
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.records import EXACT
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import LARGE
from graphopt.rewrites.catalog import Rewrite, Selection, phase_of
from graphopt.rewrites.editor import Log
from graphopt.rewrites.engine import RuleIndex, try_rule
from graphopt.rewrites.language.syntax import OPT_IN, Rule
from graphopt.rewrites.lowering.bodies import expand_function, pass_for
from graphopt.rewrites.lowering.candidate import Candidate, Way
from graphopt.rewrites.lowering.plain_forms import plain_forms
from graphopt.rewrites.lowering.retyping import Retyping
from graphopt.rewrites.lowering.unrolling import unroll
from graphopt.rewrites.passes.lowering import CHANGE_TYPE, NARROW_TYPE, PLAIN_FORM, UNROLL
from graphopt.rewrites.phases import Phase
from graphopt.runtimes.targets.features import features_of

#: Gives the nodes of an inferred model that may fail, in order, each with the chance that it does.
Judge = Callable[[Model], Mapping[Node, float]]
#: The rewrites that led to a node, each with the operator that it replaced and its number of inputs. None is
#: taken twice.
Path = frozenset[tuple[Rewrite, str, int]]
#: How many replacements may be tried for one node of the model, those for the replacements' own nodes
#: included.
MAX_CANDIDATES = 600
#: How many lowerings may follow one another.
MAX_DEPTH = 24
#: A smaller risk than this is not worth another treatment of NaN and Inf.
_LIKELY = 0.3


@dataclass(frozen=True, slots=True)
class _Option:
    rewrite: Rewrite
    way: Way
    #: Whether the nodes that it gives may be lowered in turn.
    goes_on: bool = True


class Search:
    def __init__(self, judge: Judge, selection: Selection, retyping: Retyping) -> None:
        self._judge, self._selection, self._retyping, self._tried = judge, selection, retyping, 0
        self._chosen = {rewrite for rewrite in selection.chosen if phase_of(rewrite) is Phase.LOWER}
        self._index = RuleIndex(r for r in selection.chosen if isinstance(r, Rule) and r in self._chosen)

    def lower(self, model: Model, log: Log) -> None:
        """Edit an inferred model. A node for which nothing safer is found stays."""
        hopeless = set()  # a model repeats its layers, and a search that fails is a long one
        for node, risk in self._judge(model).items():
            if node.alive and (form := _form_of(node, model.opset)) not in hopeless:
                self._tried = 0
                if self._replace(node, risk, model, log, frozenset()) and node.alive and not node.subgraphs():
                    hopeless.add(form)

    def _replace(self, node: Node, risk: float, model: Model, log: Log, path: Path) -> float:
        """Take the first replacement that is safe, or else the safest. Returns the risk that is left."""
        if node.pinned or not node.alive or not any(value.uses for value in node.outputs):
            return risk if node.alive else 0
        best, own = None, risk
        for option in self._options(node, risk == 1):
            is_barred = option.rewrite not in self._chosen or (option.rewrite.tags & OPT_IN and own < _LIKELY)
            if is_barred or (step := (option.rewrite, node.op, len(node.inputs))) in path:
                continue
            candidate = Candidate(node, model)
            if (found := self._risk_after(option, candidate, path | {step})) < risk:
                if best:
                    best.discard()
                best, risk = candidate, found
            else:
                candidate.discard()
            if not risk or self._tried >= MAX_CANDIDATES:
                break
        if best:
            best.accept(model, log)
        return risk

    def _risk_after(self, option: _Option, candidate: Candidate, path: Path) -> float:
        self._tried += 1
        with suppress(UnknownError, UsageError):
            if option.way(candidate):
                infer(candidate.model)
                left: list[float] = []
                for node, risk in self._judge(candidate.model).items():
                    if option.goes_on and len(path) < MAX_DEPTH and 1 not in left:
                        risk = self._replace(node, risk, candidate.model, candidate.log, path)
                    left.append(risk)
                return 1 - math.prod(1 - risk for risk in left)
        return 1

    def _options(self, node: Node, is_certain: bool) -> Iterator[_Option]:
        """What keeps the operator is cheapest, and what may change the meaning comes last.

        Where a fault is not certain, its features may not be its cause, and a node that merely avoids them
        may fail all the same. Then the rules go first.
        """
        respelled = [_Option(PLAIN_FORM, way) for way in plain_forms(node)]
        retyped = [_Option(CHANGE_TYPE, way) for way in self._retyping.exact(node)]
        rules = [
            _Option(rule, partial(_apply, rule, output)) for rule, output in self._index.candidates(node)
        ]
        keeping = [replace(option, goes_on=False) for option in (*respelled, *retyped)]
        yield from keeping if is_certain else ()
        if node.op not in EXACT and any(value.dtype in HALVES for value in node.outputs):
            yield from retyped  # taken apart in half precision, the operator would round at each step
        yield from (option for option in rules if not option.rewrite.tags & OPT_IN)
        yield from [_Option(UNROLL, unroll)] * bool(node.subgraphs())
        yield _Option(pass_for(node), partial(expand_function, self._selection))
        liberties = [option for option in rules if option.rewrite.tags & OPT_IN]
        yield from (
            (*respelled, *retyped, *liberties) if is_certain else (*liberties, *keeping, *respelled, *retyped)
        )
        yield from (_Option(NARROW_TYPE, way) for way in self._retyping.lossy(node) if is_certain)


def _form_of(node: Node, opset: int) -> object:
    """The same for two nodes that every lowering treats alike."""
    operands = [v and (v.shape, v.const and v.const.nbytes < LARGE and v.const.digest()) for v in node.inputs]
    return (
        node.qualified,
        repr(node.attrs),
        features_of(node, opset),
        *operands,
        *(bool(v.uses) for v in node.outputs),
    )


def _apply(rule: Rule, output: int, candidate: Candidate) -> bool:
    return try_rule(candidate.editor, rule, candidate.node, output)
