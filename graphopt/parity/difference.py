"""How far two results are apart, and how far they may be."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array, DType
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.verdict import Feed, Settings

#: By the narrowest type that a value was computed in: a share of each element's size plus the typical size.
ELEMENTWISE = {DType.FLOAT64: 1e-9, DType.FLOAT32: 1e-4, DType.FLOAT16: 4e-3, DType.BFLOAT16: 3.2e-2}
#: For a model that was converted to the type: a share of the whole tensor's L2 norm.
CONVERTED = {DType.FLOAT16: 3e-2, DType.BFLOAT16: 1.5e-1}
#: Below this share of an output's typical size, the tolerance would be less than a deep model's rounding.
_LEAST = {DType.FLOAT64: 0.1, DType.FLOAT32: 0.1}
_SAMPLE, _FEW = 1 << 14, 64
# Masks hold the lowest number of their type, which says nothing of how large the other elements are.
_MASKED = 6e4


@dataclass(frozen=True, slots=True)
class Tolerance:
    relative: float
    #: None takes `relative` times the typical size of the elements.
    absolute: float | None = None
    #: Whether the whole tensor is judged, by its L2 norm, instead of each element.
    whole: bool = False
    #: The least that an element counts for in that norm: a lone score may be near 0 by chance.
    floor: float = 0.0
    #: An element is judged by the size of its own row or column, down to this share of the typical size.
    least: float = 1.0
    #: The fewest elements that a row or column needs for that.
    fewest: int = 8

    def with_floor(self, results: Sequence[Any]) -> "Tolerance":
        """Set `floor` to the root mean square of a small output's values on several input sets."""
        floats = [x.ravel() for x in results if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
        if not (self.whole and floats) or max(x.size for x in floats) > _FEW:
            return self
        values = np.concatenate(floats)
        values = values[abs(values) < _MASKED]
        return replace(self, floor=_norm(values) / math.sqrt(max(values.size, 1)))

    def closer(self) -> "Tolerance":
        """Judge even a lone element on its own scale, with a wider share to make up for that."""
        if self.least == 1:
            return self
        return replace(self, relative=10 * self.relative, least=self.least / 100, fewest=1)

    @staticmethod
    def fit_for(reference: DType, other: DType, settings: Settings) -> "Tolerance":
        """For two values that were computed in these types."""
        default = ELEMENTWISE[reference]
        converted = other in CONVERTED and ELEMENTWISE[other] > ELEMENTWISE[reference]
        if settings.atol is not None:
            return Tolerance(default if settings.rtol is None else settings.rtol, settings.atol)
        if settings.rtol is not None:
            return Tolerance(settings.rtol, whole=converted)
        return (
            Tolerance(CONVERTED[other], whole=True)
            if converted
            else Tolerance(default, least=_LEAST.get(reference, 1))
        )


@dataclass(frozen=True, slots=True)
class Difference:
    #: On the scale of `tolerance`; infinite where no number describes it.
    error: float = 0.0
    tolerance: float = 0.0
    #: What differs, as a phrase. Empty if the results agree.
    fault: str = ""
    #: Whether any number was compared.
    conclusive: bool = False
    #: Whether no rounding can account for the fault, such as a NaN or Inf on one side only.
    inexcusable: bool = False
    #: Whether a difference was let pass because a guard had turned Inf into numbers that overflow.
    saturated: bool = False
    #: Whether the results differ by what a region's own rounding explains.
    rounds: bool = False

    def __or__(self, other: "Difference") -> "Difference":
        worse = max(self, other, key=lambda d: (bool(d.fault), d.error / (d.tolerance or 1), d.tolerance))
        return replace(
            worse,
            conclusive=self.conclusive or other.conclusive,
            saturated=self.saturated or other.saturated,
            rounds=self.rounds or other.rounds,
        )


def difference(
    want: Any, got: Any, tolerance: Tolerance, kind: Kind = Kind.ORDINARY, slack: Array | None = None
) -> Difference:
    """Compare tensors, or sequences, maps and optionals of them. `slack` is allowed for each element."""
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = np.array([*want.values()]), np.array([got[key] for key in want])
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return _unmeasurable(f"it has {len(got)} items instead of {len(want)}", tolerance)
        total = Difference(conclusive=not want)
        for a, b in zip(want, got, strict=True):
            total |= difference(a, b, tolerance, kind)
        return total
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return (
            Difference(conclusive=True)
            if want is got
            else _unmeasurable("it is another kind of value", tolerance)
        )
    if want.shape != got.shape:
        return _unmeasurable(f"its shape is {list(got.shape)} instead of {list(want.shape)}", tolerance)
    floats = want.dtype.kind in "fc" and got.dtype.kind in "fc"
    if not want.size or kind is Kind.EMPTY or (kind is Kind.HUGE and floats):
        return Difference()
    if kind is Kind.ENDS and tolerance.whole:
        return _lost_finiteness(want, got, tolerance) if floats else Difference()
    kind = Kind.LARGE if kind is Kind.ENDS else kind
    if floats:
        with np.errstate(all="ignore"):
            return _float_difference(want, got, tolerance, kind, slack)
    unequal = np.asarray(want != got if slack is None else abs(want.astype(float) - got) > slack)
    if unequal.any():
        share = float(unequal.mean())
        if not (tolerance.whole and share <= tolerance.relative):
            return _unmeasurable(_example(want, got, int(unequal.argmax())), tolerance)
    return Difference(conclusive=True)


def differences(
    want: Feed, got: Feed, tolerance: Callable[[str], Tolerance], kind: Kind
) -> dict[str, Difference]:
    """Compare two runs' results by name. Only one of them may have changed some state."""
    return {
        name: difference(want[name], got[name], tolerance(name), kind)
        if name in want and name in got
        else replace(
            _unmeasurable(f"only the {'first' if name in want else 'second'} gives {name}", tolerance(name)),
            inexcusable=True,
        )
        for name in {**want, **got}
    }


def _lost_finiteness(want: Array, got: Array, tolerance: Tolerance) -> Difference:
    """A mask's lowest number may become an infinity in a narrower type."""
    lost = (abs(want.astype(np.complex128)) <= 1e30) & ~np.isfinite(got)
    if not lost.any():
        return Difference()
    return replace(_unmeasurable(_example(want, got, int(lost.argmax())), tolerance), inexcusable=True)


def _float_difference(
    want: Array, got: Array, tolerance: Tolerance, kind: Kind, slack: Array | None
) -> Difference:
    a, b = want.ravel(), got.ravel()
    if np.array_equal(a, b) and np.isfinite(a[:_SAMPLE]).any():
        return Difference(0.0, tolerance.relative, conclusive=True)
    finite = np.isfinite(a)
    # Infinities of both signs still say something; NaN throughout does not.
    conclusive = bool(finite.any() or (kind is not Kind.NON_FINITE and np.inf in a and -np.inf in a))
    wide = np.promote_types(np.promote_types(a.dtype, b.dtype), np.float32)
    a, b = a.astype(wide, copy=False), b.astype(wide, copy=False)
    if tolerance.whole:  # a narrower type has its own lowest number, or an infinity, in a mask
        masked = (abs(a) > 1e30) & (abs(b) >= _MASKED) & (np.sign(a) == np.sign(b))
        a, b, finite = np.where(masked, 0, a), np.where(masked, 0, b), finite | masked
    both = finite & np.isfinite(b)
    if not both.all():
        if kind is Kind.NON_FINITE:
            odd = finite != np.isfinite(b)
        else:
            odd = ~both & (finite if kind is Kind.LARGE else (a != b) & ~(np.isnan(a) & np.isnan(b)))
        if kind is Kind.UNUSUAL:  # a rewrite may avoid an overflow
            odd &= ~(np.isinf(a) & np.isfinite(b))
        if odd.any() and kind is not Kind.THRESHOLD:
            return replace(_unmeasurable(_example(want, got, int(odd.argmax())), tolerance), inexcusable=True)
        a, b = np.where(both, a, 0), np.where(both, b, 0)
    gap = abs(a - b)
    if slack is not None:
        gap = np.maximum(gap - np.broadcast_to(slack, want.shape).ravel(), 0)
    errors: Array
    if tolerance.whole:
        error = _norm(gap) / (max(_norm(a), tolerance.floor * math.sqrt(a.size)) or _norm(b) or 1)
        fault = f"its relative L2 error is {error:.2g}" if error > tolerance.relative else ""
        return Difference(error, tolerance.relative, fault, conclusive)
    if tolerance.absolute is None:
        # The terms are halved, since the sum of two mask values would overflow and hide any gap.
        sizes = abs(a)
        scale = _own_scale(sizes.reshape(want.shape), typical(a) or typical(b) or 1, tolerance)
        limit, errors = tolerance.relative, gap / (sizes / 2 + scale / 2) / 2
    elif tolerance.relative:
        limit, errors = tolerance.relative, gap / (abs(a) + tolerance.absolute / tolerance.relative)
    else:
        limit, errors = tolerance.absolute, gap
    if np.isnan(errors[worst := int(errors.argmax())]):
        errors = np.where(gap == 0, 0, np.where(np.isnan(errors), np.inf, errors))
        worst = int(errors.argmax())
    error = float(errors[worst]) if gap[worst] else 0.0
    return Difference(error, limit, _example(want, got, worst) if error > limit else "", conclusive)


def _own_scale(sizes: Array, usual: float, tolerance: Tolerance) -> Any:
    """For each element, the largest size in its smallest slice: scores beside coordinates get their own."""
    scale: Any = np.asarray(usual, sizes.dtype)
    for axis, length in enumerate(sizes.shape if tolerance.least < 1 else ()):
        if length > 1 and sizes.size >= length * tolerance.fewest:
            rows = sizes.reshape(math.prod(sizes.shape[:axis]), -1).max(0).reshape(length, -1)
            if (tops := rows.max(1).reshape(-1, *[1] * (sizes.ndim - axis - 1))).min() < usual:
                scale = np.minimum(
                    scale, np.maximum(tops, max(usual * tolerance.least, np.finfo(sizes.dtype).tiny))
                )
    return np.broadcast_to(scale, sizes.shape).ravel() if scale.ndim else scale


def typical(values: Array) -> float:
    """The size of the larger elements, which sets how much rounding noise the small ones carry."""
    sizes = abs(values[:: values.size // _SAMPLE | 1])
    sizes = sizes[sizes > 0] if sizes.any() else abs(values[values != 0])
    usual = sizes[sizes < _MASKED]
    chosen = usual if usual.size else sizes
    return float(np.quantile(chosen, 0.9, method="lower")) if chosen.size else 0.0


def _norm(values: Array) -> float:
    return math.sqrt(np.square(abs(values), dtype=np.float64).sum())


def _unmeasurable(fault: str, tolerance: Tolerance) -> Difference:
    return Difference(math.inf, tolerance.relative, fault, True)


def _example(want: Array, got: Array, index: int) -> str:
    where = f"element {[int(k) for k in np.unravel_index(index, want.shape)]}" if want.ndim else "it"
    a, b = (f"{x:.7g}" if isinstance(x, float) else repr(x)[:60] for x in (want.item(index), got.item(index)))
    return f"{where} is {b} instead of {a}"
