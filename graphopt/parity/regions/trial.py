"""Test one region in the worker: on the first model's own values, and then on made-up ones."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.parity.difference import Difference, Tolerance, difference
from graphopt.parity.inputs.generator import elements_in
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.regions.limits import Limits
from graphopt.parity.regions.variants import Aim, count_aimed, kind_of, variants
from graphopt.runtimes.executor import Part, Runner
from graphopt.runtimes.session import RunError
from graphopt.runtimes.worker import Worker

#: A difference is rounding if it is at most this many times what the perturbed runs make.
_MARGIN = 4
#: Perturbed runs are added in these steps, for as long as some element is unexplained.
_PERTURBED = (2, 4, 10)
#: Made-up sets stop at about this many elements in all, though never before the first three.
_BUDGET = 1 << 19
#: A table is read this many rows at a time if the region takes that, and in at most this many runs.
_ROWS, _ROW_RUNS = 4096, 8192


@dataclass(frozen=True, slots=True)
class Side:
    """How one value is computed. Without a part it is an operand."""

    part: Part | None
    result: str


@dataclass(frozen=True, slots=True)
class Test:
    first: Side
    second: Side
    operands: list[str]
    tolerance: Tolerance
    #: What each real input set holds.
    kinds: Sequence[Kind]
    #: Computes the sides' operands from those above.
    context: Part | None = None
    #: For the operands that may be made up, and the most sets of those.
    aims: Mapping[str, Aim] = field(default_factory=dict)
    count: int = 0
    #: What those operands can be, where the inputs have ranges.
    ranges: Mapping[str, Limits] = field(default_factory=dict)
    seed: int = 0
    #: How many elements its constants have, which adds to the cost of a run.
    weights: int = 0
    #: The sizes of their axes, which an operand must keep.
    weight_sizes: frozenset[int] = frozenset()
    #: Whether it treats every position alike, having no slice or reshape.
    may_crop: bool = False
    #: Whether to try NaN and Inf, and whether a result counts where only the first side is not finite.
    non_finite: bool = False
    lenient: bool = False
    assumes_finite: bool = False
    #: Whether the first side alone fills in NaN or Inf on purpose, which is then no overflow.
    fills: bool = False
    #: One side with errors of a few ulps at each node, and the first side without rounding to half.
    noisy: Side | None = None
    noisy_context: Part | None = None
    noisy_is_second: bool = False
    unrounded: Side | None = None
    #: The second side likewise, if it has a float16 Attention. Large scores overflow or tie in their own way
    #: there.
    unrounded_second: Side | None = None
    #: For each changed branch, a side that fails if that branch is taken.
    traps: Mapping[str, Part] = field(default_factory=dict)
    #: For each float operand, a size so large that only nan_to_num can have made it, from an infinity.
    limits: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Outcome:
    difference: Difference = field(default_factory=Difference)
    #: Whether the fault showed on the first model's own values.
    is_real: bool = False
    #: If it did not: the made-up operands that showed it.
    operands: Mapping[str, Any] = field(default_factory=dict)
    #: Phrases for what no set reached.
    unreached: tuple[str, ...] = ()
    #: The same for the first model's own values alone.
    unreached_by_real: tuple[str, ...] = ()


def run_test(worker: Worker, test: Test) -> Outcome:
    """Raises `RunError` if the first side takes no operands."""
    return _Run(test, worker).outcome()


class _Run:
    def __init__(self, test: Test, worker: Worker) -> None:
        self.test, self.rng, self._runners = test, np.random.default_rng(test.seed), dict[int, Runner]()
        sets = zip(test.kinds, worker.values, strict=True)
        self.real = [(kind, {k: values[k] for k in test.operands if k in values}) for kind, values in sets]
        self.result_size = 0
        self.refusal: RunError | None = None
        self.traps, self.unreached = dict(test.traps), list[str]()

    def outcome(self) -> Outcome:
        total, seen = Difference(), set()
        is_data = all(self.test.aims.keys() == feed.keys() for _, feed in self.real)
        if (
            self.test.may_crop
            and is_data
            and len(self.real) == 1
            and elements_in(self.real[0][1]) > _BUDGET // 8
        ):
            # The outputs were compared at full size, so a crop of large operands will do.
            self.real = [(kind, self._resized(feed)) for kind, feed in self.real]
        for kind, feed in (
            sorted(self.real, key=lambda each: elements_in(each[1])) if self.test.count else self.real
        ):
            # Another set of real data adds nothing to the made-up ones, unless a size or a mask is new.
            mark = [
                getattr(x, "shape", id(x)) if k in self.test.aims else _contents(x) for k, x in feed.items()
            ]
            if self.test.weights > _BUDGET // 32 < elements_in(feed) and self.test.aims.keys() == feed.keys():
                mark = []  # a large layer is costly, and the outputs are compared at its other sizes
            if self.test.count and repr(mark) in seen:
                continue
            seen.add(repr(mark))
            if (total := total | (self._compare(kind, feed) or Difference())).fault:
                return Outcome(total, is_real=True)
        tables = any(aim.every_row for aim in self.test.aims.values())
        by_real = (*self.traps, *["every row of its table"] * tables)
        for kind, feed in map(self._in_range, self._made_up()) if self.test.count else ():
            if (total := total | (self._compare(kind, feed) or Difference())).fault:
                return Outcome(total, operands=self._narrowed(kind, feed))
        if self.refusal and not total.conclusive:
            raise self.refusal
        return Outcome(total, unreached=(*self.unreached, *self.traps), unreached_by_real=by_real)

    def _in_range(self, each: tuple[Kind, dict[str, Any]]) -> tuple[Kind, dict[str, Any]]:
        kind, feed = each
        names = [k for k in self.test.ranges if k in self.test.aims and isinstance(feed.get(k), np.ndarray)]
        moved = {name: self.test.ranges[name].confined(feed[name], self.rng) for name in names}
        if all(moved[name] is feed[name] for name in names):
            return kind, feed
        feed = feed | moved
        kind = kind_of(feed[name] for name in self.test.aims if name in feed)
        # These numbers can occur however large they are, so a NaN in the second side alone counts.
        return Kind.LARGE if kind is Kind.THRESHOLD else kind, feed

    def _made_up(self) -> Iterator[tuple[Kind, dict[str, Any]]]:
        test = self.test
        # A size of 1 would hide a wrong axis, so the base is the smallest set that has fewest of those.
        feeds = [feed for _, feed in self.real]
        if (
            base := min(feeds, key=lambda feed: (*_degenerate(feed), elements_in(feed)), default=None)
        ) is None:
            return
        base = self._resized(base)
        count = min(
            test.count, max(3, _BUDGET // max(elements_in(base) + self.result_size + test.weights // 16, 1))
        ) + min(count_aimed(base, test.aims), 400)
        yield from itertools.islice(variants(base, test.aims, self.rng, test.non_finite), count)
        if (
            elements_in(longest := max(feeds, key=elements_in)) > 16 * elements_in(base)
            and test.weights < _BUDGET
        ):
            # The largest or smallest element must come last once, in case a side stops reading before it.
            floats = [
                k
                for k in test.aims
                if isinstance(longest.get(k), np.ndarray) and longest[k].dtype.kind == "f"
            ]
            for sign in (1, -1) if floats else ():
                ramps = {k: np.linspace(-sign, sign, longest[k].size, dtype=longest[k].dtype) for k in floats}
                yield Kind.LARGE, longest | {k: ramp.reshape(longest[k].shape) for k, ramp in ramps.items()}
        for name, aim in test.aims.items():
            if aim.every_row and aim.rows and isinstance(base[name], np.ndarray):
                yield from ((Kind.UNUSUAL, feed) for feed in self._rows(base, name, aim.rows))

    def _resized(self, base: dict[str, Any]) -> dict[str, Any]:
        """Cut the long axes of large operands, and fill empty ones, if both sides agree on that."""
        arrays = {name: x for name, x in base.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"}
        sizes = {size for x in arrays.values() for size in x.shape}
        long = sorted(size for size in sizes if size > 8 and size not in self.test.weight_sizes)
        new = {0: 2} | (
            dict(zip(long, itertools.cycle((5, 6, 7, 8)))) if elements_in(base) > _BUDGET // 32 else {}
        )
        if sizes.isdisjoint(new):
            return base
        feed = base | {
            name: _refilled(x, [new.get(size, size) for size in x.shape]) for name, x in arrays.items()
        }
        result_size, refusal = self.result_size, self.refusal
        if (found := self._compare(Kind.UNUSUAL, feed)) and found.conclusive and not found.fault:
            return feed
        self.result_size, self.refusal = result_size, refusal
        return base

    def _rows(self, base: dict[str, Any], name: str, rows: int) -> Iterator[dict[str, Any]]:
        like = base[name]
        wide = np.zeros((*[1] * (like.ndim - 1), min(rows, _ROWS)), like.dtype)
        if like.ndim and self._first(base | {name: wide}) is not None:
            like = wide
        if rows > like.size * _ROW_RUNS:
            self.unreached.append("some rows of its table")
        for start in range(0, min(rows, like.size * _ROW_RUNS), like.size):
            indices = np.minimum(np.arange(start, start + like.size), rows - 1)
            yield base | {name: indices.reshape(like.shape).astype(like.dtype)}

    def _narrowed(self, kind: Kind, feed: dict[str, Any]) -> dict[str, Any]:
        """Find the row or setting at fault, by halving the distinct numbers of each integer operand."""
        for name in self.test.aims:
            while (
                isinstance(x := feed.get(name), np.ndarray)
                and x.dtype.kind in "iu"
                and len(held := np.unique(x)) > 1
            ):
                halves = (feed | {name: np.resize(half, x.shape)} for half in np.array_split(held, 2))
                if (
                    found := next((f for f in halves if (d := self._compare(kind, f)) and d.fault), None)
                ) is None:
                    break
                feed = found
        return {name: feed[name] for name in self.test.aims if name in feed}

    def _runner(self, part: Part) -> Runner:
        if id(part) not in self._runners:
            self._runners[id(part)] = part()
        return self._runners[id(part)]

    def _run(self, side: Side, feed: dict[str, Any]) -> Any:
        return (self._runner(side.part)(feed) if side.part else feed).get(side.result)

    def _first(self, feed: dict[str, Any]) -> tuple[dict[str, Any], Any] | None:
        """The sides' operands and the first side's result, or None if it refuses them."""
        parts = self.test.context, self.test.first.part
        context, _ = (part and self._runner(part) for part in parts)
        try:
            feed = feed | context(feed) if context else feed
            return feed, self._run(self.test.first, feed)
        except RunError as error:
            self.refusal = self.refusal or error
            return None

    def _compare(self, kind: Kind, given: dict[str, Any]) -> Difference | None:
        if (first := self._first(given)) is None:
            return None
        (feed, want), test = first, self.test
        if test.assumes_finite and any(_has_nan(feed[name]) for name in feed.keys() - given.keys()):
            return None  # the nodes before the region made it, and nothing is promised of NaN
        self.result_size = getattr(want, "size", 0)
        kind = (
            Kind.LARGE
            if test.lenient and kind is not Kind.NON_FINITE and kind is not Kind.THRESHOLD
            else kind
        )
        if test.fills and kind in (Kind.LARGE, Kind.UNUSUAL):
            kind = Kind.ORDINARY
        try:
            got = self._run(test.second, feed)
        except RunError as error:
            return Difference(math.inf, 0, f"it cannot be computed: {error}", True)
        for label, part in [*self.traps.items()]:
            try:
                self._runner(part)(feed)
            except RunError as error:
                if "graphopt trap" in str(error):
                    del self.traps[label]
        found = difference(want, got, test.tolerance, kind)
        if not (found.fault or self.result_size):  # of an empty result there is only the shape to compare
            return replace(found, conclusive=True)
        if found.fault and kind is Kind.NON_FINITE and _saturated(feed, test.limits):
            return Difference(saturated=True)
        return self._less_rounding(found, want, got, kind, feed) if found.fault else found

    def _less_rounding(
        self, found: Difference, want: Any, got: Any, kind: Kind, feed: dict[str, Any]
    ) -> Difference:
        """Allow each element what a few ulps at each of the region's own nodes do to it."""
        test, slack = self.test, np.zeros(())
        if (
            not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (want, got))
            or want.shape != got.shape
        ):
            return found
        try:
            if test.unrounded:  # a fused node skips the roundings between its steps, and any overflow in them
                exact = self._run(test.unrounded, feed)
                if not (closer := difference(exact, got, test.tolerance, kind)).fault:
                    return replace(closer, rounds=True)
                if test.unrounded_second and kind is not Kind.ORDINARY and not found.inexcusable:
                    other = self._run(test.unrounded_second, feed)
                    if not (closer := difference(exact, other, test.tolerance, kind)).fault:
                        return replace(closer, rounds=True)
                slack = _moved(want, exact) / _MARGIN * 1.5
            for count in _PERTURBED if test.noisy and not found.inexcusable else ():
                assert test.noisy is not None
                still = got if test.noisy_is_second else want
                for _ in range(count):
                    moved = feed | self._runner(test.noisy_context)(feed) if test.noisy_context else feed
                    slack = np.maximum(slack, _moved(still, self._run(test.noisy, moved)))
                if not (rest := difference(want, got, test.tolerance, kind, _MARGIN * _pooled(slack))).fault:
                    return replace(rest, rounds=True)
        except RunError:
            pass
        return found


def _moved(still: Array, other: Any) -> Array:
    if not isinstance(other, np.ndarray) or other.shape != still.shape:
        return np.zeros(())
    with np.errstate(all="ignore"):
        # A finite element that a few ulps make NaN or Inf lies at the edge of a domain, so is not known.
        moved = abs(np.subtract(other, still, dtype=np.float64))
        return np.where(np.isfinite(still), np.where(np.isnan(moved), np.inf, moved), 0)


def _pooled(moved: Array) -> Array:
    """A few runs may by chance not move an element, so each gets at least the usual move of its slices."""
    floor: Any = np.inf if moved.ndim else 0
    for axis in range(moved.ndim):
        others = tuple(k for k in range(moved.ndim) if k != axis)
        floor = np.minimum(
            floor,
            np.median(moved, others or None, keepdims=True) if moved.shape[axis] > 1 else np.median(moved),
        )
    return np.asarray(np.maximum(moved, floor))


def _saturated(feed: dict[str, Any], limits: Mapping[str, float]) -> bool:
    """Whether an operand holds numbers near the largest, which is what nan_to_num makes of Inf."""
    sizes = ((abs(feed[name]), limit) for name, limit in limits.items() if name in feed)
    return any(((size > limit) & np.isfinite(size)).any() for size, limit in sizes)


def _has_nan(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())


def _contents(value: Any) -> object:
    return (value.shape, hash(value.tobytes())) if isinstance(value, np.ndarray) else id(value)


def _degenerate(feed: dict[str, Any]) -> tuple[int, int]:
    """How many axes are empty, and how many besides the first have size 1."""
    shapes = [x.shape for x in feed.values() if isinstance(x, np.ndarray)]
    return sum(shape.count(0) for shape in shapes), sum(shape[1:].count(1) for shape in shapes)


def _refilled(array: Array, shape: list[int]) -> Array:
    return np.array(array[tuple(map(slice, shape))]) if array.size else np.zeros(shape, array.dtype)
