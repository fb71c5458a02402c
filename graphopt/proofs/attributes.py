"""Other values for a node's attributes, the unusual ones above all."""

from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from graphopt.graph.dtypes import LARGEST, DType
from graphopt.graph.ir import Node
from graphopt.graph.shapes.facts import UnknownError
from graphopt.graph.tensor import Tensor
from graphopt.proofs.numbers import other_array, other_float
from graphopt.proofs.operands import ALL_DTYPES

_FLAG = (0, 1)
#: By "Operator.attribute", or by the attribute's name alone.
_CHOICES: dict[str, Sequence[Any]] = {
    **dict.fromkeys(("align_corners", "allowzero", "antialias", "ceil_mode", "count_include_pad"), _FLAG),
    **dict.fromkeys(("detect_negative", "detect_positive", "exclude_outside", "exclusive", "fmod"), _FLAG),
    **dict.fromkeys(("interleaved", "is_causal", "keepdims", "largest", "new_axis", "reverse"), _FLAG),
    **dict.fromkeys(("noop_with_empty_axes", "saturate", "select_last_index", "transA", "transB"), _FLAG),
    "upper": _FLAG,
    **dict.fromkeys(
        ("blocksize", "group", "kv_num_heads", "num_groups", "num_heads", "q_num_heads"), (1, 2, 3, 4)
    ),
    "approximate": ("none", "tanh"),
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "batch_dims": (0, 1),
    "coordinate_transformation_mode": ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"),
    "epsilon": (0.0, 1e-12, 1e-6, 1e-5, 1e-3, 0.1, 2.0),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "p": (1, 2),
    "padding_mode": ("zeros", "border", "reflection"),
    "rotary_embedding_dim": (0, 2),
    "size": (1, 3, 5),
    "softcap": (0.0, 0.5, 30.0),
    "to": tuple(map(int, ALL_DTYPES)),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "GridSample.mode": ("linear", "nearest", "cubic"),
    "Pad.mode": ("constant", "reflect", "edge", "wrap"),
    "Resize.mode": ("nearest", "linear", "cubic"),
    "ScatterElements.reduction": ("none", "add", "mul", "max", "min"),
    "ScatterND.reduction": ("none", "add", "mul", "max", "min"),
}
#: A number for each spatial axis, or for `pads` two.
_PER_AXIS = {
    "dilations": (1, 2, 2, 3),
    "kernel_shape": (1, 2, 3, 3),
    "output_padding": (0, 1),
    "pads": (0, 0, 1, 1, 2),
    "strides": (1, 2, 2, 3),
}


def other_attribute(node: Node, name: str, kind: str, numbers: Sequence[float], rng: Random) -> Any:
    """A value for the attribute of an inferred node. Raises `UnknownError` if none is known to be valid."""
    now, first = node.attrs.get(name), node.input(0)
    rank = len(first.shape) if first and first.shape is not None else rng.randint(1, 4)
    if choices := _CHOICES.get(f"{node.op}.{name}", _CHOICES.get(name)):
        if name == "epsilon" and rng.random() < 0.4:
            return abs(_float32(other_float(now or 1e-5, numbers, rng, finite=True)))
        choice = rng.choice([choice for choice in choices if choice != now])
        return _float32(choice) if kind == "FLOAT" else choice
    if name in _PER_AXIS and rank > 2:
        count = (rank - 2) * (2 if name == "pads" else 1)
        if rng.random() < 0.4:
            return (rng.choice(_PER_AXIS[name]),) * count
        return tuple(rng.choice(_PER_AXIS[name]) for _ in range(count))
    if name == "perm":
        return tuple(rng.sample(range(rank), rank))
    if name == "axis" and rank:
        return rng.randrange(-rank, rank + (node.op == "Flatten"))
    if name in ("start", "end"):
        return rng.randint(-rank - 1, rank + 1)
    if kind == "FLOAT":
        return _float32(other_float(now or 1.0, numbers, rng, finite=True))
    if isinstance(now, Tensor):
        return Tensor.of(other_array(now.array(), numbers, rng), now.dtype)
    raise UnknownError


def _float32(number: float) -> float:
    """An attribute has float32's digits."""
    limit = LARGEST[DType.FLOAT32]
    return float(np.float32(min(max(number, -limit), limit)))
