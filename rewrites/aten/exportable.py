"""Respell the promoted calls that torch's ONNX exporter would get wrong, or refuse."""

import math
from dataclasses import replace

import numpy as np

from graphopt.errors import UsageError
from graphopt.formats.pt2.calls import add_call, arguments, edit_call, is_tensor, set_call, succeed
from graphopt.formats.pt2.operators import out_of_place
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.schema import CPU
from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.ir import Model, Node, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.aten import layout, promotion
from graphopt.rewrites.aten.memory import Memory, family
from graphopt.rewrites.aten.transform import plain_graphs
from graphopt.rewrites.aten.translate import filled

#: ONNX has no arithmetic on bools.
_ON_BOOLS = dict.fromkeys(("add", "max", "maximum"), "logical_or") | dict.fromkeys(
    ("mul", "min", "minimum"), "logical_and"
)
#: The overload that takes a tensor where this one takes a Python number.
_WITH_TENSORS = {
    f"{name}{suffix}.{overload}": f"{name}{suffix}.Tensor"
    for name in "add sub rsub mul div eq ne lt le gt ge remainder fmod masked_fill".split()  # noqa: SIM905
    for suffix in ("", "_")
    for overload in ("Tensor", "Scalar")
} | {
    "div.Tensor_mode": "div.Tensor_mode",
    "div.Scalar_mode": "div.Tensor_mode",
    "floor_divide.default": "floor_divide.default",
    "pow.Tensor_Scalar": "pow.Tensor_Tensor",
    "pow.Scalar": "pow.Tensor_Tensor",
    "clamp.default": "clamp.Tensor",
    "clamp_min.default": "clamp_min.Tensor",
    "clamp_max.default": "clamp_max.Tensor",
    "where.Scalar": "where.self",
    "where.ScalarSelf": "where.self",
    "where.ScalarOther": "where.self",
}
_NARROW = (DType.BOOL, DType.INT8, DType.INT16)
_SELECTING = ("clamp", "clamp_max", "clamp_min", "masked_fill", "max", "maximum", "min", "minimum", "where")
_NUMBERS = ("self", "other", "exponent", "min", "max", "value")
#: What each does when it has no axis to work on.
_IDLE = dict.fromkeys(("squeeze", "squeeze_"), "alias.default") | dict.fromkeys(
    ("flip", "squeeze_copy"), "clone.default"
)
#: torch lets these reduce axis 0 of a 0-dim tensor, and the exporter passes that axis on to ONNX.
_REDUCING = {"all", "amax", "amin", "any", "count_nonzero", "linalg_vector_norm", "nansum", "norm", "prod"}
_REDUCING |= {"aminmax", "std", "std_mean", "var", "var_mean"}


def make_exportable(model: Model) -> None:
    """The model's types are promoted already. Its gradients become plain outputs."""
    _refuse_updates(model)
    program = program_of(model)
    for graph in model.graph.graphs():
        for node in [*graph.nodes]:
            _mend_axes(node)
        layout.describe_new(graph, program)
    for graph in plain_graphs(model):
        memory = Memory(graph, program)
        for node in [*graph.nodes]:
            if node.op == "view.default" and not memory.is_volatile(node.output):
                # The exporter's decompositions change strides, and then fail at a view.
                given = arguments(node)
                set_call(node, "reshape.default", {"self": given["self"], "shape": given["size"]})
            elif node.op == "scaled_dot_product_attention.default":
                _clear_masked_rows(node)
            elif dtype := promotion.computed_in(node):
                _respell(node, dtype)
                _widen(node, dtype)
        layout.describe_new(graph, program)
    module = program.document["graph_module"]
    outputs = [{"user_output": {"arg": output}} for output in module["graph"]["outputs"]]
    module = module | {"signature": module["signature"] | {"output_specs": outputs}}
    model.source = replace(program, document=program.document | {"graph_module": module})


def _refuse_updates(model: Model) -> None:
    program = program_of(model)
    updated = [value.name for value in Memory(model.graph, program).updated]
    updated += [spec["arg"]["name"] for kind, spec in program.specs("output") if kind.endswith("mutation")]
    if updated:
        raise UsageError(
            f"the program updates {updated[0]!r} in place, and an ONNX model would lose that; "
            "export it in eval mode, or have it return the new value"
        )


def _mend_axes(node: Node) -> None:
    """Respell a call that names an axis which torch ignores, and which the ONNX operator would refuse."""
    name = family(node)
    if name not in _IDLE and name not in _REDUCING:
        return
    given = arguments(node)
    data = given["self"]
    if name in _IDLE:
        if data.shape == () or (name != "flip" and _squeezes_nothing(data, given.get("dim"))):
            set_call(node, _IDLE[name], {"self": data})
    elif data.shape == ():
        vector = add_call(node, "unsqueeze.default", {"self": data, "dim": 0}, like=data)
        vector.shape = (1,)
        edit_call(node, node.op, {"self": vector} | ({"keepdim": False} if "keepdim" in given else {}))


def _squeezes_nothing(data: Value, given: int | list[int] | None) -> bool:
    """Whether no named axis has size 1. A dynamic axis stays, as in the shapes that the program states."""
    if given is None or data.shape is None:
        return False
    axes, rank = given if isinstance(given, list) else [given], len(data.shape)
    return not any(size == 1 for k, size in enumerate(data.shape) if k in axes or k - rank in axes)


def _respell(node: Node, dtype: DType) -> None:
    name, given = (out_of_place(node.op) or family(node)).partition(".")[0], arguments(node)
    numbers = {key: given[key] for key in _NUMBERS if type(given.get(key)) in (bool, int, float)}
    factor = given.get("other")
    if name in ("amax", "amin") and not given.get("dim"):  # the exporter does not know the default
        axes = [*range(len(given["self"].shape))]
        set_call(node, node.op, {"self": given["self"], "dim": axes, "keepdim": given.get("keepdim", False)})
    if dtype in HALVES and given.get("alpha", 1) != 1 and is_tensor(factor):  # torch rounds only once
        promotion.compute_wide(node, dtype)
    elif dtype in HALVES and name in promotion.KEEPS_FACTOR_WIDE and not is_tensor(factor):
        promotion.compute_wide(node, dtype)
        dtype = DType.FLOAT32
    if node.op in _WITH_TENSORS and numbers and dtype in FLOATS | INTEGERS | {DType.BOOL}:
        # The exporter rounds a number through float32, and may give it another type than its neighbour's.
        edit_call(node, _WITH_TENSORS[node.op], {key: _tensor(n, dtype, node) for key, n in numbers.items()})
    given = arguments(node)
    if (
        dtype is DType.BOOL
        and name in _ON_BOOLS
        and is_tensor(given.get("other"))
        and given.get("alpha", 1) == 1
    ):
        op = _ON_BOOLS[name] + "_" * bool(out_of_place(node.op))
        set_call(node, f"{op}.default", {"self": given["self"], "other": given["other"]})
    elif node.op == "rsub.Tensor":
        keywords = {"alpha": given["alpha"]} if "alpha" in given else {}
        set_call(node, "sub.Tensor", {"self": given["other"], "other": given["self"]}, keywords)
    given = arguments(node)
    other, alpha = given.get("other"), given.get("alpha")
    if (
        dtype is DType.FLOAT64
        and name in ("add", "sub")
        and isinstance(other, Value)
        and type(alpha) is float
    ):
        scaled = add_call(
            node, "mul.Tensor", {"self": other, "other": _tensor(alpha, dtype, node)}, like=other
        )
        set_call(node, node.op, {"self": given["self"], "other": scaled})


def _clear_masked_rows(node: Node) -> None:
    """A query that may attend to nothing, as under left padding, gives zeros in torch only."""
    mask, result = arguments(node).get("attn_mask"), node.output
    if not isinstance(mask, Value) or not mask.shape:
        return
    if mask.dtype is not DType.BOOL:
        mask = add_call(node, "ne.Scalar", {"self": mask, "other": -math.inf}, like=mask, dtype=DType.BOOL)
    seen = add_call(node, "any.dim", {"self": mask, "dim": -1, "keepdim": True}, like=mask)
    seen.shape = (*(mask.shape or ())[:-1], 1)
    zero = _tensor(0, result.dtype, node)
    succeed(
        result, add_call(node, "where.self", {"condition": seen, "self": result, "other": zero}, like=result)
    )


def _widen(node: Node, dtype: DType) -> None:
    """onnxruntime selects among few narrow integers, and int32 holds them all."""
    if dtype in _NARROW and family(node) in _SELECTING:
        given = promotion.operands(node)
        changes = {name: promotion.cast(operand, DType.INT32, node) for name, operand in given.items()}
        promotion.compute_apart(node, changes, DType.INT32)


def _tensor(number: float, dtype: DType, near: Node) -> Value:
    with np.errstate(all="ignore"):
        value = constant(Tensor.of(np.array(number).astype(dtype.numpy)))
    return filled(value, near, CPU) if near.graph.parent else value
