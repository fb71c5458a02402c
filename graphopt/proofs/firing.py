"""Let the engine fire a rule on a model, and load both sides."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from graphopt.errors import CannotVerifyError
from graphopt.formats.meaning import Meaning
from graphopt.graph.inference import infer
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.signatures import schema
from graphopt.parity.reference import reference_model
from graphopt.parity.reference.nan import nan_to_num
from graphopt.parity.releases import installed
from graphopt.proofs.judging import Pair, foreign_refusal
from graphopt.rewrites.catalog import phase_of, stabilizes
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.editor import Constraints, Editor, Log
from graphopt.rewrites.engine import try_rule
from graphopt.rewrites.language.syntax import Rule
from graphopt.rewrites.phases import Phase
from graphopt.rewrites.promotion.mend import mend
from graphopt.rewrites.promotion.plan import rules_with
from graphopt.runtimes.session import LoadError, RunError
from graphopt.runtimes.support import ONNXRUNTIME

#: The newest opset that a built-in rule needs.
USUAL_OPSET = 24
# These topics change the meaning, or mend what cannot run. Their right sides are compared with a reference.
_MEANINGS = {
    "sanitize-relu": Meaning(sanitize_relu=True),
    "propagate-nan": Meaning(propagate_nan=True, propagate_nan_ties=True),
    "kernels": Meaning(),
}


class UntestedError(CannotVerifyError):
    """The installed onnxruntime cannot test a rule. The message is a phrase that names the release."""


def promotes(rule: Rule) -> bool:
    """Whether the rule mends types, so that its left side is ill-typed."""
    return phase_of(rule) is Phase.PROMOTE_TYPES


def lowers(rule: Rule) -> bool:
    """Whether the rule replaces what a target will not take, so that its left side may lack a kernel."""
    return phase_of(rule) is Phase.LOWER


@dataclass(frozen=True, slots=True)
class Firing:
    #: A copy of the model in which the rule has fired; None if it has not.
    right: Model | None
    #: Whether the rule matched and its guards held, but the editor refused a right side.
    refused: bool = False


def fire(rule: Rule, left: Model) -> Firing:
    """Try the rule at the node that gives the model's first output. Raises `RuleError`."""
    right = left.clone()
    try:
        infer(right)
    except UnknownError:
        return Firing(None)
    if promotes(rule):
        return Firing(right if rule.name in mend(right, rules_with(rule)).rules else None)
    editor = _TorchEditor(right, Constraints(may_add_work=lowers(rule), is_lowering=lowers(rule)), Log())
    return Firing(right if _fires(rule, editor) else None, editor.refused)


def pair_of(rule: Rule, left: Model, right: Model, custom_ops: tuple[Path, ...] = ()) -> Pair | None:
    """Both sides, if onnxruntime loads the inferred left one. Raises `UntestedError`."""
    release, nodes = installed(), [*left.graph.walk()]
    if fault := next((fault for fault in release.faults(nodes, {}) if fault.invalid), None):
        raise UntestedError(release.phrase(fault))
    try:
        meaning = Meaning() if promotes(rule) or _gains_kernels(rule, right) else _MEANINGS.get(rule.topic)
        reference = reference_model(left, meaning) if meaning else left
        return _loaded(rule, left, reference, right, custom_ops)
    except RunError as error:
        if phrase := release.explain_error(str(error), nodes, left.opset, {}) or foreign_refusal(error, left):
            raise UntestedError(phrase) from None
        return None


def _gains_kernels(rule: Rule, right: Model) -> bool:
    """A lowering may keep an operator that has no kernel, and then there is nothing to compare."""
    return lowers(rule) and not any(ONNXRUNTIME.lacks_kernel(node, right.opset) for node in right.graph.nodes)


class _TorchEditor(Editor):
    """It also builds NanToNum, which only a program can hold, and remembers a refusal."""

    refused = False

    def allows(
        self, draft: Draft, matched: Sequence[Node], pairs: dict[Value, Value], same_shape: bool
    ) -> bool:
        allowed = super().allows(draft, matched, pairs, same_shape)
        self.refused |= not allowed
        return allowed

    def can_build(self, nodes: Iterable[Node], replaced: Sequence[Node]) -> bool:
        return super().can_build([node for node in nodes if node.qualified != "NanToNum"], replaced)


def _fires(rule: Rule, editor: Editor) -> bool:
    model = editor.model
    old = model.graph.outputs[0]
    if old.producer is None:
        return False
    # Readers after the root, since a node that writes a graph's output cannot simply go.
    outputs = [model.graph.add("Identity", [v]).output if v.dtype else v for v in model.graph.outputs]
    model.graph.sink.set_inputs(outputs)
    fired = try_rule(editor, rule, old.producer, old.producer.outputs.index(old))
    for node in [node for node in model.graph.nodes if node.qualified == "NanToNum"]:
        node.op = "Identity"
        nan_to_num(node, model.opset)
    return fired


def _loaded(rule: Rule, left: Model, reference: Model, right: Model, custom_ops: tuple[Path, ...]) -> Pair:
    """In a release that lacks their opset, the models run in the one before, if that has their operators."""
    try:
        return Pair(left, reference, right, rule.tags, custom_ops, stabilizes(rule))
    except LoadError as error:
        if not error.too_new:
            raise
    opset, models = left.opset, (left, reference, right)
    if opset > USUAL_OPSET or not all(_fits(n, opset - 1) for model in models for n in model.graph.walk()):
        raise UntestedError(f"{installed()} does not know opset {opset}")
    for model in models:
        model.opsets[""] = opset - 1
    return Pair(left, reference, right, rule.tags, custom_ops, stabilizes(rule))


def _fits(node: Node, opset: int) -> bool:
    found = schema(node.op, opset)
    if node.domain or found is None or not node.attrs.keys() <= found.attrs.keys():
        return bool(node.domain)
    return all(found.formal(k) for k, value in enumerate(node.inputs) if value)
