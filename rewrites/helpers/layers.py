"""Helpers that write a layer as a convolution or a matrix product with fixed weights."""

import math

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import at, normal_axis, numbers, paired, rank_of, require, shape_of
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft, all_finite
from graphopt.rewrites.helpers.places import MAX_AXES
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
    require(0 < count <= MAX_AXES and min((*block, *strides, *dilations)) > 0 and min(pads) >= 0)
    channels, rest = divmod(numbers(shape_of(x, 3)[1:2])[0], area)
    require(channels > 0 and not rest and channels * area**2 <= _MAX_WEIGHTS)
    spans = [
        divmod(size + before + after - (k - 1) * d - 1, s)
        for size, k, d, s, before, after in paired(
            image, block, dilations, strides, pads[:count], pads[count:]
        )
    ]
    require(all(steps >= 0 for steps, _ in spans))
    grid = draft.add("Reshape", x, (0, 0, *(steps + 1 for steps, _ in spans)))
    ones = _weight(draft, np.tile(np.eye(area), (channels, 1)).reshape(-1, 1, *map(int, block)), x)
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
        ones,
        output_padding=tuple(left for _, left in spans),
        **settings,
    )


def _waves(samples: int, length: int, frequencies: int) -> Array:
    """Part of a Fourier matrix, with a row for each sample and a column for each frequency."""
    require(min(samples, length, frequencies) > 0 and 4 * samples * frequencies <= _MAX_WEIGHTS)
    turns = np.outer(np.arange(samples), np.arange(frequencies)) % length
    found: Array = np.exp(-2j * np.pi * turns / length)
    return found


def _as_reals(waves: Array, given: int, wanted: int = 2) -> Array:
    """Each complex factor as a real matrix, with the axes sample, part, frequency and part."""
    by_part = np.stack([waves, 1j * waves][:given], 1)
    return np.stack([by_part.real, by_part.imag][:wanted], -1)


def _weight(draft: Draft, numbers: Array, like: Value) -> Value:
    require(like.dtype in FLOATS)
    return draft.constant(Tensor.of(numbers, like.dtype))


def fourier_transform(
    draft: Draft, x: Value, length: int | None, axis: int, is_inverse: int, is_onesided: int
) -> Value:
    """What a DFT makes of `x`, whose last axis has the real and perhaps the imaginary part."""
    rank, axis = rank_of(x), normal_axis(axis, rank_of(x))
    size, parts = numbers((at(shape_of(x), axis), at(shape_of(x), -1)))
    gives_real = bool(is_onesided and is_inverse)
    require(axis < rank - 1 and parts in ((1 + gives_real,) if is_onesided else (1, 2)))
    if length is None:
        length = 2 * (size - 1) if gives_real else size
    waves = _waves(size, length, length // 2 + 1 if is_onesided and not is_inverse else length)
    # A sample beyond the length is left out. In half a spectrum, one may count for its mirror image too.
    k = np.arange(size)[:, None]
    waves = waves * (np.where(k == 0, 1, np.sign(length - 2 * k) + 1) if gives_real else k < length)
    matrix = _as_reals(waves.conj() / length if is_inverse else waves, parts, 2 - gives_real)
    order, lead = [*range(rank)], (0,) * (rank - 2)
    order[axis], order[-2] = order[-2], order[axis]
    rows = draft.add("Reshape", draft.add("Transpose", x, perm=tuple(order)), (*lead, size * parts))
    product = draft.add("MatMul", rows, _weight(draft, matrix.reshape(size * parts, -1), x))
    return draft.add("Transpose", draft.add("Reshape", product, lead + matrix.shape[2:]), perm=tuple(order))


def short_time_transform(
    draft: Draft, x: Value, step: int, window: Tensor | None, length: int | None, is_onesided: int
) -> Value:
    """What an STFT makes of the signal `x`."""
    if length is None:
        length = window.size if window else 0
    (parts,) = numbers(shape_of(x, 3)[2:])
    require(step > 0 and parts in ((1,) if is_onesided else (1, 2)))
    waves = _waves(length, length, length // 2 + 1 if is_onesided else length)
    if window is not None:
        require(window.shape == (length,) and window.dtype is x.dtype and all_finite(window))
        waves = waves * window.array().astype(np.float64)[:, None]
    weights = _weight(draft, _as_reals(waves, parts).reshape(length, parts, -1).T, x)
    signal = draft.add("Transpose", x, perm=(0, 2, 1))
    frames = draft.add("Conv", signal, weights, strides=(step,), kernel_shape=(length,))
    return draft.add("Reshape", draft.add("Transpose", frames, perm=(0, 2, 1)), (0, 0, waves.shape[1], 2))


def unsigned(draft: Draft, x: Value) -> Value:
    """An int8 tensor plus 128, as uint8. A uint8 tensor stays as it is."""
    if x.dtype is DType.UINT8:
        return x
    require(x.dtype is DType.INT8)
    return draft.add("Cast", draft.add("Add", draft.add("Cast", x, to=DType.INT32), 128), to=DType.UINT8)
