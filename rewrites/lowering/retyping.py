"""Compute a node in another type than its own, between casts."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, PRECISION, SIGNED, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Promotion, Trait
from graphopt.graph.records import EXACT, REDUCTIONS, record_of
from graphopt.graph.shapes.facts import require
from graphopt.graph.signatures import signature_of
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import cast_late, largest, lossless, lowest
from graphopt.rewrites.lowering.candidate import Candidate, Way
from graphopt.rewrites.passes.lowering import CHANGE_TYPE, NARROW_TYPE

if TYPE_CHECKING:
    from graphopt.graph.ranges.analysis import Analysis

_CANDIDATES = (DType.INT32, DType.INT64, DType.FLOAT32, DType.INT8, DType.UINT8, DType.FLOAT64)
#: Besides those that only hand on elements, these operators give the same in any type that holds their
#: operands.
_ORDERING = frozenset({"ArgMax", "ArgMin", "NonZero", "OneHot", "TopK", "Shape", "Size", "Unique"})
#: An integer's bits are these operators' subject, so no float can stand in for it.
_BITWISE = frozenset({"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"})


class Retyping:
    """`ranges` are the user's bounds on the inputs.

    Without `narrows`, a type must hold all of the node's own.
    """

    def __init__(self, model: Model, ranges: Mapping[str, tuple[float, float]], narrows: bool) -> None:
        self._model, self._ranges, self._narrows = model, ranges, narrows

    def exact(self, node: Node) -> Iterator[Way]:
        for variable, own, other in self._choices(node):
            if _is_exact(node, own, other):
                yield partial(_retype, CHANGE_TYPE.name, variable, other)
        for variable, own, other in self._choices(node) if self._narrows else ():
            if own in INTEGERS and not _is_exact(node, own, other):
                yield partial(self._retype_if_held, node, variable, other)

    def lossy(self, node: Node) -> Iterator[Way]:
        for variable, own, other in self._choices(node) if self._narrows else ():
            if other.bits == 32 and (own in INTEGERS or other in FLOATS) and not _is_exact(node, own, other):
                yield partial(_retype, NARROW_TYPE.name, variable, other)

    def _choices(self, node: Node) -> Iterator[tuple[str, DType, DType]]:
        """Each type variable of the inputs, with its type and one that it could have."""
        schema, record = signature_of(node, self._model.opset), record_of(node)
        is_tied = record.kind in (Kind.CONTROL, Kind.CONTAINER) or record.traits & (
            Trait.READS_BITS | Trait.CONVERTS
        )
        if schema is None or node.malformed or is_tied:
            return
        results = {formal.type for formal in schema.outputs}
        inputs = {
            formal.type: value.dtype
            for k, value in enumerate(node.inputs)
            if value and (formal := schema.formal(k))
        }
        for variable, own in inputs.items():
            # A quantizer's result takes its range from its type, and a random operator draws other numbers.
            if (
                variable in results
                and own not in FLOATS
                and record.promotion is Promotion.ARGUMENTS
                and node.op != "Range"
            ):
                continue
            for other in _CANDIDATES:
                is_allowed = (
                    other in schema.types[variable]
                    and other is not own
                    and (own not in FLOATS or other in FLOATS)
                )
                if (
                    own
                    and is_allowed
                    and (other.bits >= 32 or own.bits <= 8)
                    and not (other in FLOATS and node.op in _BITWISE)
                ):
                    yield variable, own, other

    def _retype_if_held(self, node: Node, variable: str, other: DType, candidate: Candidate) -> bool:
        """The ranges are those of the model, so they are asked of the original node."""
        schema = signature_of(node, self._model.opset)
        assert schema is not None
        values = [value for formal, value in schema.pairs(node) if formal.type == variable]
        # A sum's terms may cancel, so its result says nothing of the steps between.
        is_stepwise = other in FLOATS and record_of(node).kind is Kind.HEAVY
        return (
            not is_stepwise
            and all(self._holds(other, v) for v in values)
            and _retype(CHANGE_TYPE.name, variable, other, candidate)
        )

    def _holds(self, dtype: DType, value: Value) -> bool:
        """Whether a type holds an integer value on every run."""
        if dtype.bits < 32:
            return False
        found = self._analysis.of(value)
        limit: int = 2 ** (PRECISION[dtype] if dtype in FLOATS else dtype.bits - (dtype in SIGNED))
        return -limit <= found.lowest and found.highest < limit

    @cached_property
    def _analysis(self) -> "Analysis":
        from graphopt.graph.ranges.analysis import Analysis

        self._model.graph.sort()
        return Analysis(self._model, self._ranges)


def _is_exact(node: Node, own: DType, other: DType) -> bool:
    """An integer that overflows a narrower type wraps in the same way on the way back.

    A float does not wrap.
    """
    if own.bits < 8:  # packed integers, as quantized weights are
        return other is (DType.UINT8 if own.name.startswith("U") else DType.INT8) and own.name.endswith(
            ("INT4", "INT2")
        )
    if not lossless(own, other):
        return False
    only_picks = (
        node.op in EXACT - {"ScatterElements", "ScatterND"} | _ORDERING
        or record_of(node).kind is Kind.COMPARISON
    )
    if own in FLOATS:
        return own in HALVES and other is DType.FLOAT32
    return (
        only_picks
        or ("reduction" not in node.attrs and node.op.startswith("Scatter"))
        or (own in INTEGERS and other in INTEGERS)
    )


def _retype(name: str, variable: str, dtype: DType, candidate: Candidate) -> bool:
    node, draft = candidate.node, Draft(candidate.node, candidate.model.opset)
    schema = draft.schema(node.op)
    inputs = [
        cast_late(draft, value, dtype)
        if value and (formal := schema.formal(k)) and formal.type == variable
        else value
        for k, value in enumerate(node.inputs)
    ]
    twin = node.graph.add(node.op, inputs, dict(node.attrs), outputs=len(node.outputs), near=node)
    twin.omitted = node.omitted
    draft.adopt(twin)
    results = [
        _cast_back(draft, new, old.dtype) if old.uses and new.dtype is not old.dtype else new
        for old, new in zip(node.outputs, twin.outputs, strict=True)
    ]
    require(candidate.editor.can_build(draft.nodes, [node]))
    return candidate.replace(name, draft, results)


def _cast_back(draft: Draft, value: Value, dtype: DType) -> Value:
    """onnxruntime's integer reductions stop at the ends of their type, where its other kernels wrap."""
    if draft.root.op in REDUCTIONS - EXACT and dtype in INTEGERS and lossless(dtype, value.dtype):
        value = draft.add("Clip", value, lowest(dtype), largest(dtype))
    return cast_late(draft, value, dtype)
