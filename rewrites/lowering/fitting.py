"""Fit a model to a target: its opset, its nodes and its declarations."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from graphopt.errors import UsageError
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node
from graphopt.graph.vendors import ML
from graphopt.rewrites.catalog import Selection
from graphopt.rewrites.editor import Constraints, Log
from graphopt.rewrites.engine import apply_once
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.lowering import quirks
from graphopt.rewrites.lowering.older_opset import lower_opset
from graphopt.rewrites.lowering.retyping import Retyping
from graphopt.rewrites.lowering.search import Search
from graphopt.rewrites.opsets import convert_opset, lower_ir_version, newest_ml_opset
from graphopt.rewrites.simplify import simplify
from graphopt.runtimes.targets.table import Fault, Target

#: If nodes are left that will not do, the model is tried in these opsets. Most exporters write one of them.
_OTHER_OPSETS = (13, 18, 21)
#: The one lowering whose pattern has several nodes, none of which is at fault by itself.
_SECOND_COUNT = "lower-second-count"


def faults_in(model: Model, target: Target) -> dict[Node, Fault]:
    """The likeliest fault of each node that has one. A node that the user keeps is the user's concern."""
    return {
        n: fault for n in model.graph.walk() if not n.pinned and (fault := target.fault_of(n, model.opset))
    }


def limits_passed(model: Model, target: Target) -> list[str]:
    """Phrases on what the target refuses in a model as a whole."""
    (first, last), newest, found = target.limits.opsets, target.limits.ir_version, []
    if model.opset and not first <= model.opset <= last:
        found.append(f"it has opset {model.opset}, and {target} loads {first} to {last}")
    if model.ir_version > newest:
        found.append(f"it has IR version {model.ir_version}, and {target} loads at most {newest}")
    return found


def declare_for(target: Target, model: Model) -> None:
    """Leave out the declarations that the target cannot use."""
    used, newest = {"", *(node.domain for node in model.graph.walk())}, target.limits.ir_version
    model.opsets = {domain: version for domain, version in model.opsets.items() if domain in used}
    if ML in used:  # its later opsets only add operators and types, which the table speaks of
        model.opsets[ML] = min(model.opsets.get(ML, 1), newest_ml_opset(newest))
    if model.ir_version > newest:
        lower_ir_version(model)
        model.ir_version = min(model.ir_version, newest)
    if target.limits.checks_declarations:
        quirks.drop_dimension_names(model)


@dataclass(frozen=True, slots=True)
class Fitting:
    target: Target
    selection: Selection
    #: The user's bounds on the inputs.
    ranges: Mapping[str, tuple[float, float]]
    #: Whether the user named an opset, which then stays.
    opset_is_fixed: bool

    def fit(self, model: Model, log: Log) -> None:
        """Edit an inferred model, which has no functions."""
        hides_sizes = self.target.limits.hides_sizes
        if hides_sizes:
            rules = [r for r in self.selection.chosen if isinstance(r, Rule) and r.name == _SECOND_COUNT]
            apply_once(model, rules, log)
            infer(model)
        self._lower(model, log)
        for opset in () if self.opset_is_fixed else _OTHER_OPSETS:
            if opset != model.opset and opset <= self.target.limits.opsets[1] and self._refusals(model):
                self._try_in(opset, model, log)
        is_too_old = model.opset < quirks.CAST_LIKE_FROM and not self.opset_is_fixed
        if hides_sizes and is_too_old and quirks.symbolic_outputs(model):
            self._try_in(quirks.CAST_LIKE_FROM, model, log)
        if hides_sizes and model.opset >= quirks.CAST_LIKE_FROM:
            quirks.give_plain_integers(model)
        if self.target.runtime != "onnxruntime":
            quirks.put_side_inputs_first(model)
            quirks.set_outputs_apart(model)
            quirks.name_random_nodes(model)

    def _lower(self, model: Model, log: Log) -> None:
        """Twice, since simplifying what was lowered can change the operands of other nodes."""
        for is_last in (False, True):
            fired = len(log.places)
            retyping = Retyping(model, self.ranges, narrows=True)
            Search(partial(_risks, self.target), self.selection, retyping).lower(model, log)
            if len(log.places) == fired:
                return
            infer(model)
            if not is_last:
                simplify(model, self.selection, Constraints.for_target(self.target, model), log)

    def _refusals(self, model: Model) -> int:
        return sum(fault.is_certain for fault in faults_in(model, self.target).values())

    def _try_in(self, opset: int, model: Model, log: Log) -> None:
        moved, steps = model.clone(), Log()
        with suppress(UsageError):
            if opset < moved.opset:
                lower_opset(moved, opset, self.selection, steps)
            else:
                convert_opset(moved, opset, steps)
            simplify(moved, self.selection, Constraints.for_target(self.target, moved), steps)
            self._lower(moved, steps)
            if not self._refusals(moved):
                steps.notes.append(
                    f"The opset went from {model.opset} to {opset}, in which {self.target} takes the model."
                )
                model.graph, model.opsets, model.ir_version = moved.graph, moved.opsets, moved.ir_version
                log.extend(steps)


def _risks(target: Target, model: Model) -> dict[Node, float]:
    return {node: fault.risk for node, fault in faults_in(model, target).items()}
