"""Which ATen calls mean the same as which operators of the rule language.

A call goes up by the first row of its overload that fits. A node that a rule built comes down by the first
row of its operator that fits. Both directions also check types, as ONNX constrains them, so a row describes
only calls whose operands have been promoted.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphopt.formats.pt2.calls import Tagged
from graphopt.formats.pt2.schema import STRIDED
from graphopt.graph import dims
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import at, only, rank_of, require, shape_of
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten.codecs import (
    Codec,
    Form,
    absent,
    attribute,
    attribute_of,
    axis,
    derived,
    exact,
    fixed,
    ignored,
    integers,
    integers_of,
    list_of,
    need,
    number,
    sizes,
    tensor,
    tensors,
    window,
)


@dataclass(frozen=True, slots=True)
class Row:
    op: str
    aten: str
    #: In the order of the ATen schema.
    arguments: dict[str, Codec]
    #: The attributes that the operator has for every such call.
    attrs: dict[str, Any] = field(default_factory=dict)


def row(op: str, aten: str, attrs: Any = (), /, **arguments: Codec) -> Row:
    return Row(op, aten if "." in aten else f"{aten}.default", arguments, dict(attrs))


def _swap_axes(form: Form) -> None:
    order = [*range(len(form.shape))]
    a, b = (at(order, k) for k in list_of([form.arguments.get("dim0", 0), form.arguments.get("dim1", -1)]))
    order[a], order[b] = order[b], order[a]
    form.attrs["perm"] = tuple(order)


def _permutation(form: Form, given: list[int]) -> None:
    form.attrs["perm"] = tuple(at(range(len(form.shape)), k) for k in need(given, list_of(given)))


def _result_shape(form: Form) -> None:
    shape = [size if isinstance(size, int) else -1 for size in need(form.result.shape)]
    form.inputs[1] = Tensor.of(need(shape, shape.count(-1) < 2 and 0 not in shape), DType.INT64)


def _result_type(form: Form) -> None:
    form.attrs["to"] = int(form.result.dtype)


def _squeezed(form: Form) -> None:
    """torch leaves an axis alone unless its size is 1."""
    given = form.arguments.get("dim")
    axes = list_of([given] if isinstance(given, int) else given)
    form.inputs[1] = Tensor.of(need(axes, axes and all(at(form.shape, k) == 1 for k in axes)), DType.INT64)


def _bound(index: int, default: int) -> Codec:
    """One of Slice's four vectors. Both sides clamp the same way, as long as the step is positive."""

    def up(form: Form, given: Any) -> None:
        given = default if given is None else given
        form.inputs[index] = Tensor.of(list_of([given]), DType.INT64)

    def down(node: Node) -> int:
        listed = integers_of(node, index) if node.input(index) else [default]
        return need(only(listed), index != 4 or only(listed) > 0)

    return Codec(up, down, (index,))


def _statistic(index: int, fill: float | None) -> Codec:
    """A norm's scale or bias, which torch lets a call leave out. Where ONNX does not, `fill` stands in."""
    given = tensor(index, optional=True)

    def up(form: Form, value: Any) -> None:
        if value is not None or fill is None:
            return given.up(form, value)
        shape = form.arguments.get("normalized_shape") or [*need(dims.static(form.shape[1:2]))]
        require(
            all(0 <= size <= 1 << 20 for size in list_of(shape)) and np.prod(shape, dtype=float) <= 1 << 20
        )
        form.inputs[index] = Tensor.of(np.full(shape, fill), form.result.dtype)

    def down(node: Node) -> Any:
        if node.op != "BatchNormalization" and node.input(index):  # only ONNX broadcasts them
            require(shape_of(node.input(index)) == shape_of(node.input(0))[attribute_of(node, "axis") :])
        return node.input(index)

    return Codec(up, down, (index,))


def _pads_up(form: Form, given: list[int]) -> None:
    """torch lists both ends of each axis from the last; ONNX lists all beginnings, then all ends."""
    require(list_of(given) and len(given) % 2 == 0 and len(given) <= 2 * len(form.shape))
    whole = given + [0] * (2 * len(form.shape) - len(given))
    form.inputs[1] = Tensor.of(whole[-2::-2] + whole[::-2], DType.INT64)


def _pads_down(node: Node) -> list[int]:
    listed, rank = integers_of(node, 1), rank_of(node.input(0))
    return [at(listed, end * rank + axis) for axis in reversed(range(rank)) for end in (0, 1)]


def _last_axes(form: Form, given: list[int]) -> None:
    form.attrs["axis"] = -len(need(given, list_of(given, int | Value)))


def _fill(value: float | None) -> Codec:
    def enter(form: Form) -> None:
        given = form.arguments.get("fill_value", form.arguments.get("s")) if value is None else value
        form.inputs[0] = exact(given, form.result.dtype)
        form.inputs[1] = Tensor.of(need(dims.static(form.result.shape)), DType.INT64)

    return derived(enter)


def _count(form: Form) -> None:
    bounds = form.arguments.get("start", 0), form.arguments.get("end"), form.arguments.get("step", 1)
    require(list_of([*bounds]) and form.result.dtype is DType.INT64)
    form.inputs |= {k: Tensor.of(bound, DType.INT64) for k, bound in enumerate(bounds)}


X, A, B = tensor(0), tensor(0), tensor(1)
#: On integers, torch and ONNX give different types or results.
FLOATS_ONLY = frozenset({"Div", "Pow"})
PRESERVE_FORMAT = Tagged("as_memory_format", 4)
UP_ONLY = derived(lambda form: None)
#: Where a tensor lies is checked apart: a call goes up only if all its tensors are on one device.
_PLACEMENT = {
    "dtype": ignored(),
    "layout": absent(None, Tagged("as_layout", STRIDED)),
    "device": ignored(),
    "pin_memory": absent(None, False),
    "non_blocking": ignored(),
    "memory_format": absent(None, PRESERVE_FORMAT),
}
_CAST = _PLACEMENT | {"copy": ignored(), "other": ignored(), "": derived(_result_type)}
_TO = Codec(
    lambda form, _: _result_type(form), lambda node: node.output.dtype, ("to", "saturate"), keyword=True
)
_CONVOLUTION = {"stride": window("strides", 1), "padding": window("pads", 0)}
_DILATION, _GROUPS = window("dilations", 1), attribute("group", int, 1)
_NORMALIZED = Codec(
    _last_axes,
    lambda node: [*need(dims.static(shape_of(node.input(0))[attribute_of(node, "axis") :]))],
    ("axis",),
)
_NORM = {"input": X, "weight": _statistic(1, 1), "bias": _statistic(2, 0)}
_NORM |= {"running_mean": tensor(3), "running_var": tensor(4)}
_REDUCTION = {"self": X, "dim": integers(1), "keepdim": attribute("keepdims", bool, False), "dtype": absent()}
_PERMUTATION = Codec(_permutation, lambda node: [*need(node.attrs.get("perm"))], ("perm",))
_PADS = Codec(_pads_up, _pads_down, (1,))
_PAD_VALUE = Codec(
    lambda form, given: number(2).up(form, 0 if given is None else given),
    lambda node: need(number(2).down)(node) if node.input(2) else 0,
    (2,),
)
_BOUNDS = {"self": X, "min": number(1), "max": number(2)}

UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan",
    "Atanh": "atanh", "BitwiseNot": "bitwise_not", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Erf": "erf",
    "Exp": "exp", "Floor": "floor", "HardSwish": "hardswish", "IsInf": "isinf", "IsNaN": "isnan",
    "Log": "log", "Mish": "mish", "Neg": "neg", "Not": "logical_not", "Reciprocal": "reciprocal",
    "Relu": "relu", "Round": "round", "Selu": "selu", "Sigmoid": "sigmoid", "Sin": "sin", "Sinh": "sinh",
    "Sqrt": "sqrt", "Swish": "silu", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_BINARY = {
    "And": "logical_and bitwise_and.Tensor __and__.Tensor",
    "Or": "logical_or bitwise_or.Tensor __or__.Tensor",
    "Xor": "logical_xor bitwise_xor.Tensor",
    "Max": "maximum max.other", "Min": "minimum min.other",
    "BitwiseAnd": "bitwise_and.Tensor", "BitwiseOr": "bitwise_or.Tensor", "MatMul": "matmul",
}  # fmt: skip
COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
_REDUCTIONS = {
    "ReduceSum": "sum.dim_IntList", "ReduceMean": "mean.dim", "ReduceMax": "amax", "ReduceMin": "amin"
}  # fmt: skip

# fmt: off
ROWS = (
    # Elementwise. A row with a Python number comes before the one that would need a constant tensor.
    *(row(op, aten, self=X) for op, aten in UNARY.items()),
    row("Not", "bitwise_not", self=X),
    row("Gelu", "gelu", self=X, approximate=attribute("approximate", str, "none", keyword=True)),
    row("LeakyRelu", "leaky_relu", self=X, negative_slope=attribute("alpha", float, 0.01)),
    row("Elu", "elu", self=X, alpha=attribute("alpha", float, 1), scale=absent(1), input_scale=absent(1)),
    row("Celu", "celu", self=X, alpha=attribute("alpha", float, 1)),
    row("HardSigmoid", "hardsigmoid", {"alpha": 1 / 6, "beta": 0.5}, self=X),
    # With one bound, ONNX also clips the other side's infinity.
    row("Clip", "clamp", **_BOUNDS),
    row("Clip", "hardtanh", self=X, min_val=number(1, default=-1), max_val=number(2, default=1)),
    row("Clip", "relu6", self=X, _min=number(1, default=0), _max=number(2, default=6), _=UP_ONLY),
    *(
        row(op, f"{name}.{overload}", self=A, other=number(1), **alpha)
        for op, name in (("Add", "add"), ("Sub", "sub"), ("Mul", "mul"), ("Div", "div"))
        for alpha in [{"alpha": absent(1)} if op in ("Add", "Sub") else {}]
        for overload in ("Tensor", "Scalar")
    ),
    row("Add", "add.Tensor", self=B, other=number(0), alpha=absent(1)),
    row("Mul", "mul.Tensor", self=B, other=number(0)),
    row("Sub", "rsub.Scalar", self=B, other=number(0), alpha=absent(1)),
    row("Add", "add.Tensor", self=A, other=B, alpha=absent(1)),
    row("Sub", "sub.Tensor", self=A, other=B, alpha=absent(1)),
    row("Mul", "mul.Tensor", self=A, other=B),
    row("Div", "div.Tensor", self=A, other=B),
    row("Pow", "pow.Tensor_Scalar", self=A, exponent=number(1)),
    row("Pow", "pow.Tensor_Tensor", self=A, exponent=B),
    *(row(op, f"{name}.Scalar", self=A, other=number(1, like=0)) for op, name in COMPARISONS.items()),
    *(row(op, f"{name}.Tensor", self=A, other=B) for op, name in COMPARISONS.items()),
    *(row(op, aten, self=A, other=B) for op, names in _BINARY.items() for aten in names.split()),
    row("Where", "masked_fill.Scalar", self=tensor(2), mask=A, value=number(1), _=UP_ONLY),
    row("Where", "where.ScalarOther", condition=A, self=B, other=number(2)),
    row("Where", "where.ScalarSelf", condition=A, self=number(1), other=tensor(2)),
    row("Where", "where.self", condition=A, self=B, other=tensor(2)),

    # Casts, and calls that do nothing
    row("Cast", "_to_copy", self=X, **_PLACEMENT | {"dtype": _TO}),
    *(row("Cast", aten, self=X, **_CAST) for aten in ("to.dtype", "to.dtype_layout", "to.device", "type_as")),
    *(row("Identity", aten, self=X) for aten in ("alias", "lift_fresh_copy")),
    row("Identity", "clone", self=X, memory_format=_PLACEMENT["memory_format"]),
    *(
        row("Identity", f"{kind}dropout", input=X, p=ignored(0.0), train=fixed(False))
        for kind in ("", "alpha_", "feature_", "feature_alpha_")
    ),

    # Layout. A new `view` becomes `reshape` unless its operand is known to be contiguous.
    row("Reshape", "view", self=X, size=sizes(1)),
    row("Reshape", "reshape", self=X, shape=sizes(1)),
    row("Reshape", "_unsafe_view", self=X, size=sizes(1)),
    row("Reshape", "flatten.using_ints", self=X, start_dim=derived(_result_shape), end_dim=ignored()),
    row("Reshape", "unflatten.int", self=X, dim=derived(_result_shape), sizes=ignored()),
    row("Expand", "expand", self=X, size=sizes(1), implicit=absent(False)),
    row("Unsqueeze", "unsqueeze", self=X, dim=integers(1, single=True)),
    row("Squeeze", "squeeze.dims", self=X, dim=Codec(lambda f, _: _squeezed(f), integers(1).down, (1,))),
    row("Squeeze", "squeeze.dim", self=X, dim=derived(_squeezed)),
    row("Transpose", "permute", self=X, dims=_PERMUTATION),
    row("Transpose", "transpose.int", self=X, dim0=derived(_swap_axes), dim1=ignored()),
    row("Transpose", "t", self=X, _=derived(_swap_axes)),
    row("Pad", "constant_pad_nd", self=X, pad=_PADS, value=_PAD_VALUE),
    row("Pad", "pad", self=X, pad=_PADS, mode=absent("constant"), value=_PAD_VALUE, _=UP_ONLY),
    row("Concat", "cat", tensors=tensors(), dim=axis("axis", 0)),
    row(
        "Slice", "slice.Tensor",
        self=X, dim=_bound(3, 0), start=_bound(1, 0), end=_bound(2, 2**63 - 1), step=_bound(4, 1),
    ),

    # Constants
    *(row("Expand", aten, size=_fill(k), **_PLACEMENT) for aten, k in (("zeros", 0), ("ones", 1))),
    row("Expand", "full", size=_fill(None), fill_value=ignored(), **_PLACEMENT),
    row("Expand", "scalar_tensor", s=_fill(None), **_PLACEMENT),
    *(
        row("Range", f"arange.{overload}", start=ignored(), end=derived(_count), step=ignored(), **_PLACEMENT)
        for overload in ("default", "start", "start_step")
    ),

    # Reductions and norms
    *(row(op, aten, **_REDUCTION) for op, aten in _REDUCTIONS.items()),
    *(
        entry
        for op, name in (("Softmax", "softmax"), ("LogSoftmax", "log_softmax"))
        for entry in (
            row(op, f"_{name}", self=X, dim=axis("axis"), half_to_float=fixed(False)),
            row(op, f"{name}.int", self=X, dim=axis("axis"), dtype=ignored()),
        )
    ),
    row(
        "BatchNormalization", "batch_norm", **_NORM, training=fixed(False), momentum=ignored(0.1),
        eps=attribute("epsilon", float), cudnn_enabled=ignored(True),
    ),
    row(
        "BatchNormalization", "_native_batch_norm_legit_no_training", **_NORM, momentum=UP_ONLY,
        eps=attribute("epsilon", float),
    ),
    row(
        "LayerNormalization", "layer_norm", input=X, normalized_shape=_NORMALIZED, weight=_statistic(1, 1),
        bias=_statistic(2, None),
        eps=attribute("epsilon", float, 1e-5), cudnn_enable=ignored(),
    ),
    row(
        "RMSNormalization", "rms_norm", input=X, normalized_shape=_NORMALIZED, weight=_statistic(1, 1),
        eps=attribute("epsilon", float),
    ),

    # Products
    row("MatMul", "mm", self=tensor(0, 2), mat2=tensor(1, 2)),
    row("MatMul", "bmm", self=tensor(0, 3), mat2=tensor(1, 3), _=UP_ONLY),
    row("Gemm", "linear", {"transB": 1}, input=tensor(0, 2), weight=tensor(1, 2), bias=tensor(2, 1, True)),
    row("Gemm", "addmm", self=tensor(2), mat1=A, mat2=B, beta=absent(1), alpha=absent(1)),
    *(
        row(
            "Conv", f"conv{n}d", input=tensor(0, n + 2), weight=B, bias=tensor(2, optional=True),
            **_CONVOLUTION, dilation=_DILATION, groups=_GROUPS,
        )
        for n in (1, 2, 3)
    ),
    *(
        row(
            "ConvTranspose", aten, input=tensor(0, n + 2), weight=B, bias=tensor(2, optional=True),
            **_CONVOLUTION, output_padding=window("output_padding", 0), groups=_GROUPS, dilation=_DILATION,
        )
        for n, aten in enumerate(("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"), 1)
    ),
    *(
        row(
            op, "convolution", input=X, weight=B, bias=tensor(2, optional=True), **_CONVOLUTION,
            dilation=_DILATION, transposed=fixed(op != "Conv"), output_padding=padding, groups=_GROUPS,
        )
        for op, padding in (("Conv", ignored([0])), ("ConvTranspose", window("output_padding", 0)))
    ),
)
# fmt: on
