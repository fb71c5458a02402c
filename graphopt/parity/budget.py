"""The error that a user can bear, and how it is measured on a model's outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphopt.errors import UsageError
from graphopt.graph.dtypes import Array, DType
from graphopt.runtimes.settings import Feed

#: Rows are measured about this many elements at a time.
_CHUNK = 1 << 20
#: The error on other inputs may be this share higher than on one set. More sets narrow that. An L2 distance
#: leaps where rounding tips one row of a model into another state, which few sets seldom show.
_L2_SPREAD, _KL_SPREAD = 0.6, 0.3
#: A few rows' divergence scatters far more than their mean, and a step of a chat model has few rows.
_FEW_ROWS = 1.5
#: A negative number is taken for a mask if it is this large, and so many times the numbers above that.
_MASK, _APART = 9000.0, 30


@dataclass(frozen=True, slots=True)
class Error:
    value: float
    #: What it may be on inputs that were not seen.
    bound: float


@dataclass(frozen=True, slots=True)
class Budget:
    limit: float
    #: "l2", "kl" or "top1".
    metric: str = "l2"

    def error(self, wanted: Sequence[Feed], got: Sequence[Feed]) -> Error:
        """Each list has the outputs by name for each input set.

        Raises `UsageError` if none can be measured.
        """
        pairs = [(_tensors(want), _tensors(have)) for want, have in zip(wanted, got, strict=True)]
        if not all(
            want.keys() <= have.keys() and all(_fits(want[n], have[n]) for n in want) for want, have in pairs
        ):
            return Error(math.inf, math.inf)
        margin = 1 + (_L2_SPREAD if self.metric == "l2" else _KL_SPREAD) / math.sqrt(len(pairs))
        if self.metric == "l2":
            worst = max(_worst_distance(want, have) for want, have in pairs)
            return Error(worst, worst * margin)
        measure = _divergences if self.metric == "kl" else _changed_winners
        rows = np.concatenate(
            [measure(*part) for want, have in pairs for part in self._rows(want, have)] or [np.zeros(0)]
        )
        if not rows.size:
            raise UsageError(f"--metric {self.metric} found no rows of numbers in the first output")
        mean, total = float(rows.mean()), float(rows.sum())
        if self.metric == "kl":
            return Error(mean, mean * margin**2 * _FEW_ROWS)
        return Error(mean, (total + math.sqrt(total) + 1) / rows.size)

    def damage(self, wanted: Sequence[Feed], got: Sequence[Feed]) -> float:
        """A measure that adds up over independent small changes, as the metric itself may not."""
        if self.metric == "l2":
            return float(np.mean([self.error([w], [g]).value ** 2 for w, g in zip(wanted, got, strict=True)]))
        return Budget(self.limit, "kl").error(wanted, got).value

    def note_on_others(self, wanted: Sequence[Feed], got: Sequence[Feed]) -> list[str]:
        """A sentence on the outputs that the metric leaves out, if they differ."""
        shares: dict[str, list[float]] = {}
        for want, have in zip(map(_tensors, wanted), map(_tensors, got), strict=True):
            for k, (name, x) in enumerate(want.items()):
                if not (_is_float(x) and (self.metric == "l2" or k == 0)) and x.size and name in have:
                    change = (
                        _distance(x.ravel(), have[name].ravel()) if _is_float(x) else np.mean(x != have[name])
                    )
                    shares.setdefault(name, []).append(float(change))
        if not (changed := {name: float(np.mean(each)) for name, each in shares.items() if any(each)}):
            return []
        name, first = max(changed, key=changed.__getitem__), _tensors(wanted[0])
        how = (
            f"has an l2 error of {changed[name]:.2g}"
            if _is_float(first.get(name))
            else f"differs in {changed[name]:.1%} of its elements"
        )
        count = f"{len(changed)} outputs that differ. Of those," if len(changed) > 1 else "one output:"
        return [f"The {self.metric} error leaves out {count} {name!r} {how}."]

    def _rows(self, want: Feed, have: Feed) -> Iterator[tuple[Array, Array]]:
        """The first output along its last axis, without the rows that are not numbers in the reference."""
        name, first = next(iter(want.items()), ("", np.zeros(1)))
        if not _is_float(first) or first.shape[-1:] < (2,):
            raise UsageError(
                f"--metric {self.metric} takes the first output for scores along its last axis, "
                f"and {name!r} is not that; use --metric l2"
            )
        a, b = (x.reshape(-1, first.shape[-1]) for x in (first, have[name]))
        step = max(_CHUNK // a.shape[1], 1)
        for start in range(0, len(a), step):
            usable = np.isfinite(a[start : start + step].max(1))
            x, y = (each[start : start + step][usable].astype(np.float64) for each in (a, b))
            # A model that ends in a Softmax gives the probabilities themselves.
            if x.min(initial=0) >= 0 and np.allclose(x.sum(1), 1, atol=1e-2):
                x, y = (np.log(np.maximum(each, 1e-40)) for each in (x, y))
            yield x, y


def has_numbers(results: Sequence[Feed]) -> bool:
    return any(_is_float(x) and np.isfinite(x).any() for each in results for x in _tensors(each).values())


def _tensors(outputs: Feed) -> dict[str, Array]:
    """With the tensors of a sequence under names of their own, and its length. bfloat16 is widened."""
    found: dict[str, Array] = {}
    for name, x in outputs.items():
        if isinstance(x, list) and all(isinstance(item, np.ndarray) for item in x):
            found |= {f"{name}[{k}]": item for k, item in enumerate(x)}
            found[f"{name}[:]"] = np.zeros((len(x), 0), bool)
        elif isinstance(x, np.ndarray):
            found[name] = x
    return {name: x.astype(np.float32) if x.dtype == DType.BFLOAT16.numpy else x for name, x in found.items()}


def _is_float(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def _fits(want: Array, have: Array) -> bool:
    """Whatever the metric, an output must keep its shape, and gain no NaN or Inf."""
    if have.shape != want.shape:
        return False
    return not _is_float(have) or bool(
        np.isfinite(have).all() or (np.isfinite(have) | ~(abs(want) < 1e30)).all()
    )


def _worst_distance(want: Feed, have: Feed) -> float:
    found = [_distance(x.ravel(), have[name].ravel()) for name, x in want.items() if _is_float(x)]
    if not found:
        raise UsageError("the model has no float output on which to measure an error")
    return max(found)


def _distance(want: Array, have: Array) -> float:
    """NaN and Inf must stay as they are. They and a mask's huge numbers do not count towards the norm."""
    usual = (want > -_MASK) & (want < 1e30)
    top = max(float(want.max(where=usual, initial=0)), -float(want.min(where=usual, initial=0)))
    gap, norm, mask = 0.0, 0.0, -max(_MASK, _APART * top) if top else -1e30
    for start in range(0, len(want), _CHUNK):
        a, b = (x[start : start + _CHUNK].astype(np.float64) for x in (want, have))
        same = (a == b) | (np.isnan(a) & np.isnan(b)) | ((a <= mask) & (b <= mask))
        with np.errstate(all="ignore"):
            gap += float(np.square(np.where(same, 0, b - a)).sum())
            norm += float(np.square(np.where((a > mask) & np.isfinite(a) & ~(same & (a > 1e30)), a, 0)).sum())
    return 0.0 if gap == 0 else math.sqrt(gap / norm) if norm and math.isfinite(gap) else math.inf


def _divergences(want: Array, have: Array) -> Array:
    with np.errstate(all="ignore"):
        p, q = map(_log_softmax, (want, have))
        found = np.where(np.isneginf(p), 0, np.exp(p) * (p - q)).sum(1)
    return np.where(np.isnan(found), np.inf, np.maximum(found, 0))


def _log_softmax(x: Array) -> Array:
    x = x - x.max(1, keepdims=True)
    return np.asarray(x - np.log(np.exp(x).sum(1, keepdims=True)))


def _changed_winners(want: Array, have: Array) -> Array:
    return np.asarray((want.argmax(1) != have.argmax(1)) | np.isnan(have).any(1), np.float64)
