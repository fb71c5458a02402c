"""Spell out the casts that torch makes silently, so that the tensor operands of a call share one type."""

from collections.abc import Iterator
from enum import Enum
from functools import reduce
from typing import Any

from graphopt.formats.pt2.calls import add_call, arguments, edit_call, is_tensor, succeed
from graphopt.formats.pt2.operators import effects_of, out_of_place
from graphopt.graph.dtypes import HALVES, DType
from graphopt.graph.ir import Graph, Node, Value
from graphopt.rewrites.aten.memory import family
from graphopt.rewrites.catalog import PROMOTE_TYPES
from graphopt.rewrites.editor import Log
from graphopt.rewrites.promotion.lattice import DEFAULT_FLOAT, NoCommonTypeError, Priority, result_type
from graphopt.rewrites.promotion.plan import promoted


class Kind(Enum):
    """What a call computes in."""

    #: The type of its result, which the program states. That settles integers that become floats, bools
    #: that become int64, and division by its rounding mode, whatever the default type was at export.
    RESULT = "result"
    #: The same, for its first operand only.
    FIRST = "first"
    #: The common type of its operands, since its result is a bool, or the real part of that type.
    COMMON = "common"


_FAMILIES = {
    Kind.RESULT: """
        __and__ __or__ __xor__ __lshift__ __rshift__ add addcdiv addcmul addr atan2 arctan2 bitwise_and
        bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor cat clamp clamp_max clamp_min clip
        column_stack concat concatenate copysign div divide dot dstack fill float_power floor_divide fmax fmin
        fmod gcd heaviside hstack huber_loss hypot igamma igammac kron lcm lerp logaddexp logaddexp2
        masked_fill max maximum min minimum mul multiply nextafter normal outer poisson_nll_loss pow prelu
        remainder rsub special_xlog1py special_xlogy special_zeta stack sub subtract true_divide vdot vstack
        where xlogy
    """,
    Kind.FIRST: """
        acos acosh asin asinh atan atanh bitwise_not cauchy ceil celu cos cosh deg2rad digamma elu erf erfc
        erfinv exp exp2 expm1 exponential floor frac gelu geometric glu hardtanh i0 leaky_relu lgamma log
        log10 log1p log2 log_normal logit mish neg nll_loss pdist rad2deg reciprocal relu round rsqrt selu
        sgn sigmoid sign sin sinc sinh softplus special_expit special_i1 special_ndtr sqrt square tan tanh
        threshold trunc

        all amax amin any cumprod cumsum log_softmax logsumexp mean nansum prod softmax sum
    """,
    Kind.COMMON: """
        abs eq ge greater greater_equal gt isfinite isinf isnan isneginf isposinf isreal l1_loss le less
        less_equal logical_and logical_not logical_or logical_xor lt mse_loss ne not_equal signbit
        smooth_l1_loss std std_mean var var_mean
    """,
}
KINDS = {name: kind for kind, names in _FAMILIES.items() for name in names.split()}
#: A right operand of one element is not rounded to a half-precision type: these compute with it as float32.
KEEPS_FACTOR_WIDE = frozenset({"mul", "multiply", "div", "divide", "true_divide", "floor_divide"})
_NOT_PROMOTED = ("condition", "mask")
_NUMBERS = ("self", "other", "exponent", "min", "max")
_PYTHON_TYPES = {bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT64, complex: DType.COMPLEX128}


def promote(graph: Graph, log: Log) -> None:
    """Python numbers stay as they are, and so keep the precision that torch gives them."""
    for node in [*graph.nodes]:
        if (dtype := computed_in(node)) and _promote(node, dtype):
            log.add(PROMOTE_TYPES.name, [node])


def operands(node: Node) -> dict[str, Any]:
    """The arguments that take part in promotion: tensors, lists of them, and numbers."""
    given = {name: a for name, a in arguments(node).items() if name not in _NOT_PROMOTED}
    found = {name: a for name, a in given.items() if name in _NUMBERS or any(map(is_tensor, _items(a)))}
    return dict([*found.items()][:1]) if KINDS.get(_functional(node)) is Kind.FIRST else found


def computed_in(node: Node) -> DType | None:
    """None for a call that does not promote."""
    kind, effects = KINDS.get(_functional(node)), effects_of(node.op)
    in_place = out_of_place(node.op) is not None
    if kind is None or effects is None or (effects.writes and not in_place) or len(node.outputs) != 1:
        return None
    if node.pinned or not is_tensor(node.output) or not all(value.dtype for value in node.inputs if value):
        return None
    if kind is Kind.FIRST or _functional(node) in ("masked_fill", "fill"):
        # A reduction that is asked for a narrower float may still accumulate in the wider one.
        first = node.input(0)
        narrows = (
            first and node.output.dtype in HALVES and first.dtype.bits > 16 and "FLOAT" in first.dtype.name
        )
        return None if narrows else node.output.dtype
    if kind is Kind.RESULT and not in_place:
        return node.output.dtype
    try:
        return result_type(_ranked(operands(node)))
    except (NoCommonTypeError, LookupError, TypeError):  # torch refuses such a call too
        return None


def _functional(node: Node) -> str:
    return (out_of_place(node.op) or family(node)).partition(".")[0]


def _items(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _ranked(given: dict[str, Any]) -> Iterator[tuple[DType, Priority]]:
    for item in (item for argument in given.values() for item in _items(argument)):
        if is_tensor(item):
            yield item.dtype, Priority.DIMENSIONED if item.shape else Priority.ZERO_DIM
        elif item is not None:
            yield item.dtype if isinstance(item, Value) else _PYTHON_TYPES[type(item)], Priority.PYTHON_SCALAR


def cast(value: Any, dtype: DType, near: Node) -> Any:
    if isinstance(value, list):
        return [cast(item, dtype, near) for item in value]
    if not is_tensor(value) or value.dtype is dtype:
        return value
    return add_call(near, "_to_copy.default", {"self": value}, {"dtype": dtype}, like=value, dtype=dtype)


def _promote(node: Node, dtype: DType) -> bool:
    given = operands(node)
    tensors = [item for argument in given.values() for item in _items(argument) if is_tensor(item)]
    if all(tensor.dtype is dtype for tensor in tensors):
        return False
    # The rules see the call as an operator that promotes as it does.
    op = "Mul" if _functional(node) in KEEPS_FACTOR_WIDE else "Concat"
    _, _, routes, result = promoted(node, op, tensors, dtype)

    def routed(item: Any) -> Any:
        if isinstance(item, list):
            return [*map(routed, item)]
        return reduce(lambda v, step: cast(v, step, node), routes[item], item) if is_tensor(item) else item

    changes = {name: routed(argument) for name, argument in given.items()}
    if result:
        compute_apart(node, changes, routes[tensors[0]][-1])
    elif out_of_place(node.op) and changes.get("self") is not given.get("self"):
        compute_apart(node, changes, DType.BOOL if KINDS[_functional(node)] is Kind.COMMON else dtype)
    else:
        edit_call(node, node.op, changes)
    return True


def compute_wide(node: Node, dtype: DType) -> None:
    """Round the left operand to the half-precision type, compute in float32, and round once more."""
    given = arguments(node)
    left = cast(cast(given["self"], dtype, node), DEFAULT_FLOAT, node)
    compute_apart(node, {"self": left, "other": cast(given["other"], DEFAULT_FLOAT, node)}, DEFAULT_FLOAT)


def compute_apart(node: Node, changes: dict[str, Any], dtype: DType) -> None:
    """Let the call give another type, and then convert its result, or copy it to where it was to go."""
    result, target, twin = node.output, node.inputs[0], out_of_place(node.op)
    edit_call(node, twin or node.op, changes)
    wanted, result.dtype = result.dtype, dtype
    if twin:
        final = add_call(node, "copy_.default", {"self": target, "src": result}, like=result, dtype=wanted)
    else:
        final = cast(result, wanted, node)
    succeed(result, final)
