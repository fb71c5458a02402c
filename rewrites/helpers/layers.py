"""Helpers that write a layer as a convolution or a matrix product with fixed weights."""

import math

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import at, normal_axis, numbers, paired, rank_of, require, shape_of
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.language.values import Ints

#: The most elements of a weight that these helpers make.
_MAX_WEIGHTS = 1 << 24


def unpooled_sizes(draft: Draft, x: Value, kernel: Ints, strides: Ints | None, pads: Ints | None) -> Value:
    """The shape that a MaxUnpool gives if it is not told one."""
    count = len(kernel)
    strides, pads = strides or (1,) * count, pads or (0,) * 2 * count
    extra = tuple(k - s - a - b for k, s, a, b in paired(kernel, strides, pads[:count], pads[count:]))
    return draft.add("Add", draft.add("Mul", draft.add("Shape", x), (1, 1, *strides)), (0, 0, *extra))


def folded_columns(
    draft: Draft,
    x: Value,
    image: Ints,
    block: Ints,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Value:
    """What a Col2Im makes of `x`."""
    count, area = len(block), math.prod(block)
    dilations, strides, pads = dilations or (1,) * count, strides or (1,) * count, pads or (0,) * 2 * count
    require(min((*block, *strides), default=0) > 0)
    channels, rest = divmod(numbers(shape_of(x, 3)[1:2])[0], area)
    require(channels and not rest and channels * area**2 <= _MAX_WEIGHTS)
    spans = [
        divmod(size + before + after - (k - 1) * d - 1, s)
        for size, k, d, s, before, after in paired(
            image, block, dilations, strides, pads[:count], pads[count:]
        )
    ]
    require(all(steps >= 0 for steps, _ in spans))
    grid = draft.add("Reshape", x, (0, 0, *(steps + 1 for steps, _ in spans)))
    ones = Tensor.of(np.tile(np.eye(area), (channels, 1)).reshape(-1, 1, *block), x.dtype)
    settings = {
        "group": channels,
        "dilations": dilations,
        "strides": strides,
        "pads": pads,
        "kernel_shape": block,
    }
    return draft.add(
        "ConvTranspose",
        grid,
        draft.constant(ones),
        output_padding=tuple(left for _, left in spans),
        **settings,
    )


def _waves(length: int, is_onesided: int) -> Array:
    """The Fourier matrix, with a row for each sample and a column for each frequency."""
    require(0 < 4 * length**2 <= _MAX_WEIGHTS)
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if is_onesided else length)) % length
    found: Array = np.exp(-2j * np.pi * turns / length)
    return found


def fourier_transform(
    draft: Draft, x: Value, length: int | None, axis: int, is_inverse: int, is_onesided: int
) -> Value:
    """What a DFT makes of `x`, whose last axis has the real and perhaps the imaginary part."""
    rank, axis = rank_of(x), normal_axis(axis, rank_of(x))
    size, parts = numbers((at(shape_of(x), axis), at(shape_of(x), -1)))
    require(size and parts in (1, 2) and axis < rank - 1 and not (is_onesided and (is_inverse or parts == 2)))
    waves = _waves(length := size if length is None else length, is_onesided)
    waves = np.pad(waves.conj() / length if is_inverse else waves, ((0, max(size - length, 0)), (0, 0)))[
        :size
    ]
    by_part = np.stack([waves, 1j * waves][:parts], 1)
    matrix = np.stack([by_part.real, by_part.imag], -1).reshape(size * parts, -1)
    order = [*range(rank)]
    order[axis], order[-2] = order[-2], order[axis]
    lead = (0,) * (rank - 2)
    rows = draft.add("Reshape", draft.add("Transpose", x, perm=tuple(order)), (*lead, size * parts))
    product = draft.add("MatMul", rows, draft.constant(Tensor.of(matrix, x.dtype)))
    return draft.add(
        "Transpose", draft.add("Reshape", product, (*lead, waves.shape[1], 2)), perm=tuple(order)
    )


def short_time_transform(
    draft: Draft, x: Value, step: int, window: Tensor | None, length: int | None, is_onesided: int
) -> Value:
    """What an STFT makes of the real signal `x`."""
    length = length or (window.size if window else 0)
    require(step > 0 and shape_of(x, 3)[2] == 1 and (window is None or window.shape == (length,)))
    waves = _waves(length, is_onesided) * (
        1 if window is None else window.array().astype(np.float64)[:, None]
    )
    weights = np.stack([waves.real, waves.imag], -1).reshape(length, 1, -1).T
    signal = draft.add("Transpose", x, perm=(0, 2, 1))
    frames = draft.add(
        "Conv", signal, draft.constant(Tensor.of(weights, x.dtype)), strides=(step,), kernel_shape=(length,)
    )
    return draft.add("Reshape", draft.add("Transpose", frames, perm=(0, 2, 1)), (0, 0, waves.shape[1], 2))


def unsigned(draft: Draft, x: Value) -> Value:
    """An int8 tensor plus 128, as uint8. A uint8 tensor stays as it is."""
    if x.dtype is DType.UINT8:
        return x
    require(x.dtype is DType.INT8)
    return draft.add("Cast", draft.add("Add", draft.add("Cast", x, to=DType.INT32), 128), to=DType.UINT8)
