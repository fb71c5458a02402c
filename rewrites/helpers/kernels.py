"""Helpers for nodes that onnxruntime has no kernel for."""

from typing import Any

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.signatures import signature
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.rewrites.promotion import missing_kernels

# They only move, add or multiply, so int64 has the same bits as uint64.
_SIGN_BLIND = frozenset({"DepthToSpace", "SpaceToDepth", "Trilu", "Where", "CumSum", "Einsum"})


def lacks_kernel(draft: Draft) -> bool:
    """Whether onnxruntime has no CPU kernel for the rule's root. float16 and bfloat16 never lack one."""
    return missing_kernels.lacks_kernel(draft.root, draft.opset)


def kernel_type(draft: Draft) -> DType:
    """The narrowest type that the root has a kernel for, and that holds every value of its own."""
    op, dtype = draft.root.op, missing_kernels.data_type(draft.root, draft.opset)
    if (schema := signature(op, draft.opset)) is None:
        raise UnknownError
    have = schema.types[missing_kernels.data_variable(schema)] - missing_kernels.missing_types(
        op, draft.opset
    )
    for wider in (DType.INT32, DType.INT64, DType.FLOAT32, DType.FLOAT64):
        same_bits = (dtype, wider) == (DType.UINT64, DType.INT64) and op in _SIGN_BLIND
        rounds = wider in FLOATS and op in ("CumSum", "Einsum")
        if wider in have and (lossless(dtype, wider) or same_bits) and not rounds:
            return wider
    raise UnknownError


def cast_all(draft: Draft, xs: tuple[Any, ...], to: DType) -> tuple[Value | None, ...]:
    """Each of these values, cast. One that is left out stays so."""
    return tuple(x and draft.add("Cast", x, to=to) for x in xs)
