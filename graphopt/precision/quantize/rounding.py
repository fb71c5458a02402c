"""Round a matrix of weights to integers. Its rows are a layer's inputs, and its columns the outputs."""

from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import Array

#: Rounding is compensated within this many rows at a time, and across them by one product.
_STRIDE = 64
#: Above this many inputs the matrix of their products would take over 1 GiB.
_MOST_INPUTS = 1 << 14
#: That matrix is factored this many columns at a time.
_PANEL = 256
#: Columns are rounded about this many weights at a time.
_CHUNK = 1 << 22
#: Without VNNI, x86 adds the products of two neighbouring weights with inputs up to 255 in 16 bits, and
#: saturates.
_PAIR = 128


@dataclass(frozen=True, slots=True)
class Rounded:
    #: int8, in the shape of the weights.
    codes: Array
    #: For each block of rows and each column.
    scales: Array

    def weights(self, columns: slice = slice(None)) -> Array:
        codes, scales = self.codes[:, columns], self.scales[:, columns]
        return np.asarray(codes.reshape(len(scales), -1, codes.shape[1]) * scales[:, None]).reshape(
            codes.shape
        )


def feedback_for(rows: Array) -> Array | None:
    """How much of each input's rounding error a later input should make up for, from typical input rows.

    With the products of the inputs factored as U D U^T, adding the errors times U keeps the outputs' error
    least. This is the method of GPTQ, in the form that needs no inverse.
    """
    count, width = rows.shape
    if width > _MOST_INPUTS or not count or not (largest := float(abs(rows).max())):
        return None
    rows = rows / largest
    products = rows.T @ rows
    # Few rows show only some directions, and other inputs would get the error that is pushed out of those.
    damping, diagonal = min(max(0.25 * width / count, 0.02), 1), products.diagonal()
    products[np.diag_indices(width)] += damping * diagonal + 0.01 * diagonal.mean()
    _factor(products)
    products /= products.diagonal().copy()
    return np.asarray(products)


def _factor(matrix: Array) -> None:
    """Overwrite it with the upper triangle U for which it is U U^T.

    NumPy's Cholesky of the whole would hold three copies in float64.
    """
    for stop in range(len(matrix), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        panel = matrix[:, start:stop]
        panel[:stop] -= matrix[:stop, stop:] @ matrix[start:stop, stop:].T
        corner = np.linalg.cholesky(panel[start:stop][::-1, ::-1])[::-1, ::-1]
        panel[:start] = panel[:start] @ np.linalg.inv(corner).T
        panel[start:stop], panel[stop:] = corner, 0


def in_blocks(weights: Array, bits: int, block: int, feedback: Array | None = None) -> Rounded:
    """With a scale for each `block` rows of a column. The largest weight of a block gets the lowest code."""
    return _rounded(weights, bits, block, feedback, in_pairs=False)


def for_products(weights: Array, feedback: Array | None = None) -> Rounded:
    """To 8 bits with a positive scale for each column, so that no integer product saturates."""
    return _rounded(weights, 8, len(weights), feedback, in_pairs=True)


def _rounded(weights: Array, bits: int, block: int, feedback: Array | None, in_pairs: bool) -> Rounded:
    (depth, width), half = weights.shape, 2 ** (bits - 1)
    found = Rounded(np.empty(weights.shape, np.int8), np.empty((depth // block, width), np.float32))
    step = max(_CHUNK // depth, 1)
    for columns in (slice(start, start + step) for start in range(0, width, step)):
        part = np.ascontiguousarray(weights[:, columns], np.float32)
        scales = (
            _pair_scales(part) if in_pairs else _block_scales(part.reshape(-1, block, part.shape[1]), half)
        )
        found.scales[:, columns] = scales = np.where(
            abs(scales) < np.finfo(np.float32).tiny, np.float32(1), scales
        )
        found.codes[:, columns] = _codes(part, scales, (in_pairs - half, half - 1), feedback, in_pairs)
    return found


def _pair_scales(weights: Array) -> Array:
    sums = abs(weights[:-1:2] + weights[1::2]).max(0, initial=0)
    return np.asarray(np.maximum(sums, abs(weights).max(0))[None] / (_PAIR - 1))


def _block_scales(blocks: Array, half: int) -> Array:
    high, low = blocks.max(1), blocks.min(1)
    best = widest = np.where(high > -low, high, low) / np.float32(-half)
    least = np.full_like(widest, np.inf)
    # With few codes it can pay to clip the largest weight, or to leave room for one of the other sign.
    for factor in (1.0, 0.94, 0.88, 0.82, 1.08) if half < 128 else ():
        scales = np.where(widest == 0, 1, widest * np.float32(factor))[:, None]
        error = np.square(np.clip(np.rint(blocks / scales), -half, half - 1) * scales - blocks).sum(1)
        best, least = np.where(error < least, scales[:, 0], best), np.minimum(error, least)
    return np.asarray(best)


def _codes(
    weights: Array, scales: Array, limits: tuple[int, int], feedback: Array | None, in_pairs: bool
) -> Array:
    depth, block = len(weights), len(weights) // len(scales)
    if feedback is None:
        plain = np.rint(weights.reshape(len(scales), block, -1) / scales[:, None])
        return np.asarray(np.clip(plain, *limits)).reshape(weights.shape)
    codes, errors = np.empty_like(weights), np.empty_like(weights)
    for start in range(0, depth, _STRIDE):
        wanted = (
            weights[start : start + _STRIDE] + feedback[:start, start : start + _STRIDE].T @ errors[:start]
        )
        for k, row in enumerate(wanted, start):
            scale = scales[k // block]
            codes[k] = np.rint((row + feedback[start:k, k] @ errors[start:k]) / scale).clip(*limits)
            if in_pairs and k % 2:
                codes[k] = codes[k].clip(-_PAIR - codes[k - 1], _PAIR - codes[k - 1])
            errors[k] = weights[k] - codes[k] * scale
    return codes
