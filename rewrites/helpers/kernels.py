"""Helpers for nodes that onnxruntime has no kernel for."""

from typing import Any

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.signatures import data_type, data_variable, signature
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.runtimes.support import ONNXRUNTIME

# These operators only move, add or multiply, so int64 has the same bits as uint64.
_SIGN_BLIND = frozenset({"DepthToSpace", "SpaceToDepth", "Trilu", "Where", "CumSum", "Einsum"})


def lacks_kernel(draft: Draft) -> bool:
    """Whether onnxruntime has no CPU kernel for the rule's root. float16 and bfloat16 never lack one."""
    exponent = draft.root.input(1) if draft.root.op == "Pow" else None
    if exponent and exponent.dtype is DType.UINT64:  # no type with a kernel holds it, so no rule can help
        return False
    return ONNXRUNTIME.lacks_kernel(draft.root, draft.opset, fallbacks=False)


def kernel_type(draft: Draft) -> DType:
    """The narrowest type that the root has a kernel for, and that holds every value of its own."""
    op, dtype = draft.root.op, data_type(draft.root, draft.opset)
    if (schema := signature(op, draft.opset)) is None:
        raise UnknownError
    have = schema.types[data_variable(schema)] - ONNXRUNTIME.missing_types(op, draft.opset)
    for wider in (DType.INT32, DType.INT64, DType.FLOAT32, DType.FLOAT64):
        same_bits = (dtype, wider) == (DType.UINT64, DType.INT64) and op in _SIGN_BLIND
        rounds = wider in FLOATS and op in ("CumSum", "Einsum")
        if wider in have and (lossless(dtype, wider) or same_bits) and not rounds:
            return wider
    raise UnknownError


def cast_all(draft: Draft, xs: tuple[Any, ...], to: DType) -> tuple[Value | None, ...]:
    """Each of these values, cast. One that is left out stays so."""
    return tuple(x and draft.add("Cast", x, to=to) for x in xs)
