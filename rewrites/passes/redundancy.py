"""Remove what is unused, and merge what is there twice."""

from typing import Any

from graphopt.graph.ir import Node
from graphopt.graph.records import COMMUTATIVE
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.editor import Editor, needs_identity
from graphopt.rewrites.passes import ModelPass, NodePass, Sweep
from graphopt.rewrites.phases import Phase

# Max and Min may give either of two zeros.
_SYMMETRIC = COMMUTATIVE - {"Max", "Min"}


def remove_dead_code(editor: Editor) -> None:
    for node in reversed([*editor.model.graph.walk()]):
        if node.alive and (count := editor.release(node.outputs[:1])):
            editor.log.add(DEAD_CODE.name, [node], count)


def _share_weights(sweep: Sweep, node: Node) -> bool:
    editor = sweep.editor
    for value in node.inputs:
        if value is None or value.const is None or (first := editor.canonical(value)) is value:
            continue
        if value.uses and all(user.op for user in value.uses):  # no graph's output, and not pinned
            editor.growth -= value.const.nbytes if first.uses else 0
            # A constant without a name was an attribute in the file, and an output needs one of its own.
            if value.name and first.name and any(user.op for user in first.uses):
                editor.log.add(DUPLICATE_WEIGHTS.name)
            first.name = first.name or value.name
            value.replace_with(first)
    return False  # the node itself is still there


def _attribute_key(given: Any) -> object:
    if isinstance(given, int | str):
        return given
    if isinstance(given, Tensor):
        return given.dtype, given.shape, given.digest()
    if isinstance(given, float | tuple):
        return repr(given)  # which tells 0.0 from -0.0
    return id(given)


def _merge_twin(sweep: Sweep, node: Node) -> bool:
    inputs = frozenset(node.inputs) if node.op in _SYMMETRIC and len(node.inputs) == 2 else tuple(node.inputs)
    attrs = frozenset([(name, _attribute_key(given)) for name, given in node.attrs.items()])
    twin = sweep.earlier(node, (node.op, node.domain, inputs, attrs, len(node.outputs), node.omitted))
    if twin is None or not sweep.editor.is_pure(node) or not sweep.editor.is_pure(twin):
        return False
    pairs = [(old, new) for old, new in zip(node.outputs, twin.outputs, strict=True) if old.uses]
    identities = sum(needs_identity(old, new) for old, new in pairs)
    if not pairs or any(old.pinned for old, _ in pairs) or identities > (node.op != "Identity"):
        return False
    sweep.editor.commit(COMMON_SUBEXPRESSIONS.name, [node], pairs)
    return True


DEAD_CODE = ModelPass(
    "dead-code",
    "redundancy",
    "Remove nodes that no output depends on. Unknown operators stay.",
    remove_dead_code,
    phase=Phase.PRUNE,
)
DUPLICATE_WEIGHTS = NodePass(
    "duplicate-weights",
    "redundancy",
    "Store constants with the same type, shape and bits once.",
    _share_weights,
)
COMMON_SUBEXPRESSIONS = NodePass(
    "common-subexpressions",
    "redundancy",
    "Merge nodes with the same operator, inputs and attributes. Random and unknown operators stay apart.",
    _merge_twin,
)
