"""Helpers for type promotion."""

import numpy as np

from graphopt.graph.dtypes import INTEGERS, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.dtypes import lossless
from graphopt.rewrites.promotion.lattice import NoCommonTypeError, tensors_type


def common_type(draft: Draft, xs: tuple[Value, ...]) -> DType:
    """The type that PyTorch computes in for these operands. An exported program states it for each call."""
    try:
        return draft.stated_type or tensors_type(xs)
    except NoCommonTypeError:
        raise UnknownError from None


def declared_type(x: Value) -> DType:
    """The type that the file declares for `x`, which may be stale."""
    return x.source.dtype if x.source else DType.UNKNOWN


def is_whole(x: DType) -> bool:
    """Whether a value or type is an integer or bool."""
    return x in INTEGERS or x is DType.BOOL


def all_of_type(xs: tuple[Value, ...], wanted: DType) -> bool:
    """Whether there are values, and each has this type."""
    return {x.dtype for x in xs} == {wanted}


def stays_wide(draft: Draft, factor: Value, half: DType) -> bool:
    """Whether PyTorch would compute with this one number in float32, though the result has a half type."""
    if draft.stated_type:  # a program keeps the order of operands, and torch treats only the right one so
        return factor is draft.root.inputs[-1] and {*(factor.shape or ())} <= {1} and factor.dtype is not half
    if factor.shape != () or lossless(factor.dtype, half) or factor.const is None:
        return factor.shape == () and not lossless(factor.dtype, half)
    with np.errstate(all="ignore"):
        wide = Tensor.of(factor.const.array(), DType.FLOAT32).array()
        return bool(wide.astype(half.numpy).astype(np.float32) != wide)
