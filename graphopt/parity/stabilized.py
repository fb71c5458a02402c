"""Compare a stabilized result with its original, which counts only where it is finite and accurate."""

from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.parity.difference import Difference, Tolerance, difference
from graphopt.parity.inputs.probes import Kind

#: A stable result may be this many times as far from the exact one as the original is.
_MARGIN = 2
#: Even in float64, `log(1 + x)` gives 0 for an `x` of less than about this size.
_LOST = 2.0**-48


def stable_difference(
    plain: Any, stable: Any, exact: Any, tolerance: Tolerance, kind: Kind
) -> Difference | None:
    """`exact` is the original's result in float64, if known. Returns None for what is no pair of tensors."""
    results = (plain, stable, plain if exact is None else exact)
    if not all(isinstance(x, np.ndarray) and x.shape == plain.shape for x in results):
        return None
    if plain.dtype.kind != "f" or stable.dtype.kind != "f":
        return difference(np.where(stable == results[2], stable, plain), stable, tolerance, kind)
    a, b, c = (x.astype(np.float64) for x in results)
    with np.errstate(all="ignore"):
        is_unknown = ~np.isfinite(a) | (np.isnan(c) & (np.isfinite(b) | (kind is Kind.NON_FINITE)))
        is_better = np.isfinite(b) & (abs(b - c) <= _MARGIN * abs(a - c))
        is_better |= (a == 0) & (c == 0) & (abs(b) < _LOST)
        nearest = np.where(abs(b - c) < abs(b - a), results[2], plain)
    found = difference(np.where(is_unknown | is_better, stable, nearest), stable, tolerance, kind)
    return replace(found, conclusive=found.conclusive and not is_unknown.all())
