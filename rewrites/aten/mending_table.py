"""The further rows that --stabilize needs, to see a formula whole and to write its stable form.

Some hold only up to rounding or the sign of a zero, which is too little for the other rules.
"""

from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Node
from graphopt.graph.shapes.facts import at, numbers, only, require
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten.codecs import (
    Codec,
    Form,
    absent,
    attribute,
    derived,
    ignored,
    integers,
    list_of,
    need,
    number,
    tensor,
)
from graphopt.rewrites.aten.table import UP_ONLY, row

X = tensor(0)
_MAX_ROLL = 1 << 16


def _threshold(dtype: DType) -> int:
    """Above it torch's softplus gives its operand, which is then the result to the last digit."""
    return 40 if dtype is DType.FLOAT64 else 20


def _threshold_down(node: Node) -> int:
    return _threshold(node.output.dtype)


def _all_axes(form: Form) -> None:
    form.inputs[1] = Tensor.of(need([*range(len(form.shape))], form.shape), DType.INT64)


def _squares(form: Form) -> None:
    form.inputs[1] = Tensor.of(2, form.result.dtype)


def _result_shape(form: Form) -> None:
    """To Expand, a 1 keeps the operand's size."""
    shape = need(form.result.shape)
    own = (1,) * (len(shape) - len(form.shape)) + form.shape
    sizes = [1 if old == new else new for old, new in zip(own, shape, strict=False)]
    form.inputs[1] = Tensor.of(need(dims.static(sizes)), DType.INT64)


def _reversed_axes(form: Form) -> None:
    form.attrs["perm"] = need(tuple(reversed(range(len(form.shape)))), form.shape)


def _swapped_axes(form: Form) -> None:
    rank = need(len(form.shape), len(form.shape) > 1)
    form.attrs["perm"] = (*range(rank - 2), rank - 1, rank - 2)


def _rolled(form: Form) -> None:
    shift, axis = (only(list_of(form.arguments.get(name))) for name in ("shifts", "dims"))
    (size,) = numbers([at(form.shape, axis)])
    require(0 < size <= _MAX_ROLL)
    form.inputs[1], form.attrs["axis"] = Tensor.of(np.roll(np.arange(size), shift), DType.INT64), axis


def _rounded(form: Form, given: Any) -> None:
    """A Python number beside halves, if they hold it to within their rounding."""
    require(form.result.dtype in HALVES and type(given) in (int, float) and 1e-7 < abs(given) < 65504)
    form.inputs[1] = Tensor.of(given, form.result.dtype)


_THRESHOLD = Codec(
    lambda form, given: require(given == _threshold(form.result.dtype)), _threshold_down, default=20
)
_BETA = Codec(lambda _, given: require(given == 1), lambda _: 1, default=1)
_KEEPDIM = attribute("keepdims", bool, False)
_ROUNDED = Codec(_rounded, UP_ONLY.down)

# fmt: off
MENDING_ROWS = (
    row("Softplus", "softplus", self=X, beta=_BETA, threshold=_THRESHOLD),
    row("ReduceLogSumExp", "logsumexp", self=X, dim=integers(1), keepdim=_KEEPDIM),
    row("Max", "clamp_min", self=X, min=number(1)),
    row("Max", "clamp", self=X, min=number(1), max=absent()),
    row("Min", "clamp_max", self=X, max=number(1)),
    row("Min", "clamp", self=X, min=absent(), max=number(1), _=UP_ONLY),
    row("Sub", "sub.Tensor", self=number(0), other=tensor(1), alpha=absent(1), _=UP_ONLY),
    row("Pow", "square", self=X, _=derived(_squares)),
    row("Add", "add.Tensor", self=X, other=_ROUNDED, alpha=absent(1)),
    row("Div", "div.Tensor", self=X, other=_ROUNDED),
    row("Expand", "expand_as", self=X, other=derived(_result_shape)),
    row("Transpose", "numpy_T", self=X, _=derived(_reversed_axes)),
    row("Transpose", "mT", self=X, _=derived(_swapped_axes)),
    row("Gather", "roll", self=X, shifts=derived(_rolled), dims=ignored()),
    row("ReduceMax", "max.dim", self=X, dim=integers(1, single=True), keepdim=_KEEPDIM, _=UP_ONLY),
    row("ReduceSum", "sum", {"keepdims": 0}, self=X, dtype=absent(), _=derived(_all_axes)),
    row("ReduceMean", "mean", {"keepdims": 0}, self=X, dtype=absent(), _=derived(_all_axes)),
    row(
        "ReduceL2", "linalg_vector_norm", self=X, ord=absent(2), dim=integers(1), keepdim=_KEEPDIM,
        dtype=absent(), _=UP_ONLY,
    ),
)
# fmt: on
