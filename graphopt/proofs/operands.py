"""Random operands and attributes that suit an operator, for the parts of a rule that no example gives."""

import math
from collections.abc import Callable
from random import Random
from typing import Any

from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.records import REDUCTIONS
from graphopt.graph.shapes.facts import at, require
from graphopt.rewrites.language.syntax import TensorExample

END = 2**63 - 1
DTYPES = (
    *(DType.FLOAT32, DType.FLOAT16, DType.FLOAT64, DType.BFLOAT16),
    *(DType.INT64, DType.INT32, DType.INT8, DType.UINT8, DType.BOOL),
)
ALL_DTYPES = (*DTYPES, DType.INT16, DType.UINT16, DType.UINT32, DType.UINT64)

#: From the shape of the first input: values by attribute or input name. A list of sizes stands for a tensor.
Proposal = Callable[[Shape, Random], dict[str, Any]]


def shaped(*sizes: Any) -> TensorExample:
    """A tensor of the first input's type."""
    return TensorExample(DType.UNKNOWN, sizes)


def companion(shape: Shape, rng: Random) -> Shape:
    """A shape that broadcasts with this one. Now and then it is the larger of the two."""
    roll = rng.random()
    if roll < 0.5:
        return shape
    if roll < 0.6:
        return (rng.choice((1, 2)), *(3 if d == 1 else d for d in shape))
    return tuple(d if rng.random() < 0.6 else 1 for d in shape[rng.randint(0, len(shape)) :])


def _axis(rank: int, rng: Random) -> int:
    require(rank)
    return rng.randrange(-rank, rank)


def _axes(candidates: list[int], rank: int, rng: Random) -> tuple[int, ...]:
    require(candidates)
    chosen = rng.sample(candidates, rng.randint(1, min(len(candidates), 2)))
    return tuple(axis - rank * (rng.random() < 0.3) for axis in chosen)


def _size(dim: Any) -> int:
    return dim if isinstance(dim, int) else 1


def _reshape(shape: Shape, rng: Random) -> dict[str, Any]:
    keep = rng.randint(0, len(shape))
    lead = [d if isinstance(d, int) and rng.random() < 0.5 else 0 for d in shape[:keep]]
    rest, sizes = math.prod(map(_size, shape[keep:])), []
    for _ in range(rng.randint(0, 2)):
        sizes.append(rng.choice([d for d in (1, 2, 3, 4) if rest % d == 0]))
        rest //= sizes[-1]
    known = all(isinstance(d, int) for d in shape[keep:])
    last = (
        [] if known and rest == 1 and rng.random() < 0.5 else [rest if known and rng.random() < 0.7 else -1]
    )
    target = (*lead, *rng.sample(sizes + last, len(sizes + last)))
    return {"shape": target, "allowzero": int(0 not in target and rng.random() < 0.3)}


def _slice(shape: Shape, rng: Random) -> dict[str, Any]:
    axes = _axes([*range(len(shape))], len(shape), rng)
    steps = tuple(rng.choice((1, 1, 1, 2, -1, -2)) for _ in axes)
    starts = tuple(rng.choice((0, 0, 1, -2, -9) if step > 0 else (-1, -1, 2, END, -9)) for step in steps)
    ends = tuple(rng.choice((END, END, 2, -1, 1) if step > 0 else (-END, -END, 0, -3)) for step in steps)
    return {
        "starts": starts,
        "ends": ends,
        "axes": axes,
        "steps": None if set(steps) == {1} and rng.random() < 0.5 else steps,
    }


def _gather(shape: Shape, rng: Random) -> dict[str, Any]:
    axis = _axis(len(shape), rng)
    require(size := _size(shape[axis]))
    picks = tuple(rng.randrange(-size, size) for _ in range(rng.randint(1, 3)))
    return {"axis": axis, "indices": rng.choice((picks[0], picks, tuple(range(min(size, 16)))))}


def _split(shape: Shape, rng: Random) -> dict[str, Any]:
    require(axes := [k for k, d in enumerate(shape) if isinstance(d, int) and d > 1])
    axis = rng.choice(axes)
    first = rng.randrange(1, _size(shape[axis]))
    return {"axis": axis, "split": (first, _size(shape[axis]) - first)}


def _window(shape: Shape, rng: Random) -> dict[str, Any]:
    require(0 not in shape[2:])
    kernel = tuple(rng.randint(1, min(_size(d), 2)) for d in shape[2:])
    return {
        "kernel_shape": kernel,
        "strides": tuple(rng.choice((1, 1, 2)) for _ in kernel),
        "pads": tuple(rng.randrange(k) for k in kernel * 2),
        "count_include_pad": rng.randint(0, 1),
    }


def _conv(shape: Shape, rng: Random, transposed: bool = False) -> dict[str, Any]:
    window, channels = _window(shape, rng), _size(at(shape, 1))
    require(channels)
    group = rng.choice((1, 1, channels))
    width = group * rng.randint(1, 3)
    lead = (channels, width // group) if transposed else (width, channels // group)
    return window | {"W": shaped(*lead, *window["kernel_shape"]), "B": shaped(width), "group": group}


def _gemm(shape: Shape, rng: Random) -> dict[str, Any]:
    flip_a, flip_b, width = rng.randint(0, 1), rng.randint(0, 1), rng.randint(1, 4)
    sizes = (at(shape, 1 - flip_a), width)[:: -1 if flip_b else 1]
    scales = {name: rng.choice((1.0, 1.0, 0.5)) for name in ("alpha", "beta")}
    return scales | {"transA": flip_a, "transB": flip_b, "B": shaped(*sizes), "C": shaped(width)}


def _channel_norm(shape: Shape, rng: Random) -> dict[str, Any]:
    channels = _size(at(shape, 1))
    variance = TensorExample(DType.UNKNOWN, (channels,), [rng.uniform(0.5, 2) for _ in range(channels)])
    others = dict.fromkeys(("scale", "B", "mean", "input_mean"), shaped(shape[1]))
    return others | {"var": variance, "input_var": variance, "epsilon": rng.choice((1e-5, 0.1))}


def _layer_norm(shape: Shape, rng: Random) -> dict[str, Any]:
    axis = rng.choice((-1, -1, _axis(len(shape), rng)))
    return {"axis": axis} | dict.fromkeys(("Scale", "scale", "B"), shaped(*shape[axis:]))


PROPOSALS: dict[str, Proposal] = {
    **dict.fromkeys(
        REDUCTIONS, lambda s, r: {"axes": _axes([*range(len(s))], len(s), r), "keepdims": r.randint(0, 1)}
    ),
    **dict.fromkeys(
        ("ArgMax", "ArgMin"), lambda s, r: {"axis": _axis(len(s), r), "keepdims": r.randint(0, 1)}
    ),
    **dict.fromkeys(("AveragePool", "MaxPool"), _window),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), _channel_norm),
    **dict.fromkeys(("Concat", "Flatten", "LogSoftmax", "Softmax"), lambda s, r: {"axis": _axis(len(s), r)}),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("Elu", "HardSigmoid", "LeakyRelu"), lambda s, r: {"alpha": r.choice((0.1, 0.5, 2.0))}),
    "Cast": lambda s, r: {"to": r.choice(DTYPES)},
    "Clip": lambda s, r: {name: r.choice((None, -1, 0, 0, 1, 2, 6)) for name in ("min", "max")},
    "ConcatFromSequence": lambda s, r: {"axis": 0},
    "Conv": _conv,
    "ConvTranspose": lambda s, r: _conv(s, r, transposed=True),
    "CumSum": lambda s, r: {"axis": _axis(len(s), r)},
    "Dropout": lambda s, r: {"ratio": r.choice((None, 0.5))},
    "Expand": lambda s, r: {"shape": tuple(map(_size, companion(s, r)))},
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": lambda s, r: {"B": shaped(at(s, -1), r.randint(1, 4))},
    "Pad": lambda s, r: {
        "pads": tuple(r.choice((0, 1, 2)) * (k % len(s) > 1 or r.random() < 0.2) for k in range(2 * len(s))),
        "constant_value": r.choice((None, None, 0, 1)),
    },
    "Reshape": _reshape,
    "Shape": lambda s, r: {"start": r.choice((0, 0, 1, -1)), "end": r.choice((None, None, -1, 2))},
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda s, r: {"axes": _axes([k for k, d in enumerate(s) if d == 1], len(s), r)},
    "Tile": lambda s, r: {"repeats": tuple(r.choice((1, 1, 2)) for _ in s)},
    "TopK": lambda s, r: {"axis": (axis := _axis(len(s), r)), "K": (min(_size(s[axis]), 2),)},
    "Transpose": lambda s, r: {"perm": tuple(r.sample(range(len(s)), len(s)))},
    "Unsqueeze": lambda s, r: {"axes": (_axis(len(s) + 1, r),)},
}
