"""One record for each ATen operator that the check knows. It serves all overloads, and the in-place form.

An exported program states every type and shape, so these records have no promotion and no shape function.
"""

import math
from typing import Any

import numpy as np

from graphopt.graph.properties import Kind as K
from graphopt.graph.properties import Operator
from graphopt.graph.properties import Trait as T
from graphopt.graph.properties import Use as U

ATEN_RECORDS: dict[str, Operator] = {}
_CARRIES = {0: U.CARRIED, 1: U.CARRIED}
_CHOOSES = {0: U.CONDITION, 1: U.CARRIED, 2: U.CARRIED}


def _add(names: str, kind: K, traits: T = T.NONE, arguments: str = "self other", **fields: Any) -> None:
    record = Operator(kind, traits=traits, arguments=(*arguments.split(),), **fields)
    ATEN_RECORDS.update({spelling: record for name in names.split() for spelling in (name, f"{name}_")})


def _activation(
    name: str, traits: T = T.NONE, kernel: str = "", depth: int | None = None, **known: float
) -> None:
    """The kernels name their parameters as torch does. `known` has the values that a call may leave out."""

    def form(given: dict[str, Any]) -> tuple[str, dict[str, float]]:
        return kernel or name, {key: float(given.get(key, default)) for key, default in known.items()}

    _add(name, K.UNARY, traits, "self", activation=form, depth=depth)


# fmt: off
_add("add", K.BROADCASTING, function=np.add)
_add("sub", K.BROADCASTING, function=np.subtract)
_add("rsub", K.BROADCASTING, arguments="other self", function=np.subtract)
_add("mul", K.BROADCASTING, function=np.multiply)
_add("div", K.BROADCASTING, function=np.divide, uses={1: U.POSITIVE})
_add("pow", K.BROADCASTING, arguments="self exponent", function=np.power)
_add("maximum max", K.BROADCASTING, T.LIMIT_AT_INF, function=np.maximum, uses=_CARRIES)
_add("minimum min", K.BROADCASTING, T.LIMIT_AT_INF, function=np.minimum, uses=_CARRIES)
_add("logical_and __and__", K.BROADCASTING, function=np.logical_and)
_add("logical_or __or__", K.BROADCASTING, function=np.logical_or)
_add("where", K.BROADCASTING, T.ABSORBS_NAN, "condition self other", function=np.where, uses=_CHOOSES)
_add("masked_fill", K.BROADCASTING, T.ABSORBS_NAN, "mask value self", function=np.where, uses=_CHOOSES)
for _name, _function in {"eq": np.equal, "ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal,
                         "lt": np.less, "le": np.less_equal}.items():
    _add(_name, K.COMPARISON, function=_function)

_add("neg", K.UNARY, function=np.negative)
_add("logical_not", K.UNARY, function=np.logical_not)
_add("exp", K.UNARY, T.LIMIT_AT_INF, function=np.exp, depth=0)
_add("erf", K.UNARY, T.LIMIT_AT_INF, function=np.vectorize(math.erf), depth=2)
_add("log", K.UNARY, function=np.log, uses={0: U.POSITIVE})
_add("sqrt", K.UNARY, function=np.sqrt, uses={0: U.POSITIVE})
_add("reciprocal", K.UNARY, function=np.reciprocal, uses={0: U.POSITIVE})
_add("acos asin atanh rsqrt", K.UNARY, uses={0: U.POSITIVE})
_add("atan", K.UNARY, T.LIMIT_AT_INF)
_add("isnan", K.UNARY, T.ABSORBS_NAN, function=np.isnan, depth=0)
_add("isfinite isinf isneginf isposinf", K.UNARY, T.ABSORBS_NAN)
_add("nan_to_num", K.UNARY, T.MOVES | T.ABSORBS_NAN, function=np.nan_to_num)
_add("_to_copy to type_as", K.UNARY, T.CONVERTS, "self", uses={0: U.CARRIED})
_add("alias clone contiguous detach lift_fresh_copy", K.UNARY, T.MOVES, function=np.positive)
_add("dropout alpha_dropout feature_dropout feature_alpha_dropout", K.UNARY, T.MOVES, "input")

_activation("relu", T.LIMIT_AT_INF | T.RECTIFIES, depth=1)
_activation("relu6", T.LIMIT_AT_INF, "hardtanh", depth=2, min_val=0, max_val=6)
_activation("hardtanh", T.LIMIT_AT_INF, depth=2, min_val=-1, max_val=1)
_activation("leaky_relu", negative_slope=0.01)
_activation("elu", T.LIMIT_AT_INF, alpha=1)
_activation("celu", alpha=1)
_activation("softplus", T.LIMIT_AT_INF, depth=0, beta=1, threshold=20)
_activation("softshrink", lambd=0.5)
_activation("sigmoid", T.LIMIT_AT_INF, depth=0)
_activation("hardsigmoid", T.LIMIT_AT_INF, depth=0)
_activation("tanh", T.LIMIT_AT_INF, depth=6)
for _name in ("hardswish", "mish", "selu", "silu"):
    _activation(_name)
_add("gelu", K.UNARY, activation=lambda a: ("gelu_tanh" if a.get("approximate") == "tanh" else "gelu", {}))
_add("prelu", K.PARAMETRIC, arguments="self weight",
     activation=lambda _, slope: ("leaky_relu", {"negative_slope": slope}))
_add("clamp clamp_max clamp_min", K.PARAMETRIC, T.LIMIT_AT_INF, "self min max", uses={0: U.CARRIED}, depth=2,
     activation=lambda _, low, high: ("hardtanh", {"min_val": low, "max_val": high}))

_add("_unsafe_view flatten reshape squeeze unflatten unsqueeze view", K.VIEW)
_add("expand permute repeat t transpose", K.REARRANGEMENT)
_add("constant_pad_nd pad select", K.SELECTION)
_add("cat", K.SELECTION, arguments="tensors", uses={1: U.CARRIED, 2: U.CARRIED, 3: U.CARRIED})
_add("chunk slice split split_with_sizes tril triu unbind", K.SELECTION, T.ABSORBS_NAN)
_add("embedding embedding_bag", K.SELECTION, T.ABSORBS_NAN, "weight indices", indices={1: 0})
_add("gather index index_select take", K.SELECTION, T.ABSORBS_NAN, "self index indices", indices={1: 0})
_add("index_add index_copy index_put scatter scatter_add", K.SELECTION, T.NONE, "self index indices",
     indices={1: 0})
_add("one_hot", K.OTHER, arguments="self num_classes", uses={0: U.CLASS})
_add("arange", K.OTHER, T.COUNTS)
_add("sym_size sym_numel", K.OTHER, T.ABSORBS_NAN | T.READS_SHAPE)
_add("_assert_tensor_metadata", K.OTHER, T.ABSORBS_NAN)
_add("full_like new_full new_ones new_zeros ones_like zeros_like", K.OTHER, T.ABSORBS_NAN)

_add("amax amin argmax argmin logsumexp sort topk", K.REDUCTION, T.LIMIT_AT_INF, uses={0: U.CARRIED})
_add("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices", K.POOL, T.LIMIT_AT_INF)
_add("_safe_softmax _softmax cross_entropy_loss softmax", K.NORMALIZATION, T.LIMIT_AT_INF)
_add("batch_norm _native_batch_norm_legit_no_training", K.OTHER, T.NONE, "running_var", uses={0: U.POSITIVE})
_add("scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu", K.HEAVY, T.LIMIT_AT_INF)
# fmt: on
