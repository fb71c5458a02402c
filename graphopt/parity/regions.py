"""Check each region in which two models differ by itself, on the values that the first model gives it.

No error passes from one region to the next, so this holds where a model amplifies rounding, and it finds
the first place where two models part.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, LARGEST, NATIVE, Array, DType
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.records import HEAVY, is_random
from graphopt.parity.difference import Difference, Tolerance, difference
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import working_types
from graphopt.parity.pairing import Pairing, cone, pair
from graphopt.parity.verdict import Feed, Settings
from graphopt.runtimes.executor import Executor
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.stepper import Stepper, extract, key, prepared
from graphopt.runtimes.worker import Worker

#: A region of more nodes than this may amplify rounding so much that a fault could hide in it.
SMALL_REGION = 64
#: A difference must last this many nodes past a failed pair to count as a fault.
_LOOKAHEAD = 6
#: A difference is noise if it is at most this many times what one of so many perturbed runs makes.
NOISE_MARGIN, PERTURBATIONS = 4, 3
#: The most ulps by which a region's operands are perturbed.
_ULPS = 4
#: A region with one of these may overflow in other places once it is reordered.
_ARITHMETIC = HEAVY | {"Add", "Sub", "Mul", "Div", "Pow", "BatchNormalization", "LayerNormalization", "Gelu"}


@dataclass(frozen=True, slots=True)
class Region:
    #: Its result in the second model, and the value of the first that this should equal.
    value: Value
    partner: Value
    #: The second model's nodes. There are none if its value is a constant or a paired one.
    nodes: list[Node]
    #: None if it could not be checked.
    difference: Difference | None = None

    @property
    def failed(self) -> bool:
        return bool(self.difference and self.difference.fault)


@dataclass(frozen=True, slots=True)
class RegionResults:
    regions: list[Region]
    #: The first region whose difference does not vanish again a few nodes on.
    first_fault: Region | None

    @property
    def complete(self) -> bool:
        return all(region.difference is not None for region in self.regions)


def check_regions(
    first: Executor, second: Executor, sets: Sequence[tuple[Kind, Feed]], settings: Settings, stub: bool
) -> RegionResults:
    """With `stub`, nodes of the first model that cannot run get made-up results. Raises `CrashError`."""
    a, b, runtime = first.model, second.model, first.runtime
    defaults = {port.name for port in a.graph.input_ports if port.default is not None}
    sets = [(kind, feed) for kind, feed in sets if defaults & feed.keys() == defaults & sets[0][1].keys()]
    a, b = prepared(a, sets[0][1]), prepared(b, sets[0][1])
    checker = _RegionChecker(a, b, sets, settings, runtime, stub)
    regions = checker.check(pair(a, b), ())
    if not (failed := [region for region in regions if region.failed]):
        return RegionResults(regions, None)
    # Two values may share a name and yet differ, as when a scale has moved past them.
    refused = _downstream({region.value for region in failed})
    wider = checker.check(pair(a, b, refused), regions)
    if not (lasting := [region for region in wider if region.failed]):
        # If a wider region could not be checked, the difference may last, so the first failure stands.
        return RegionResults(wider, None if RegionResults(wider, None).complete or stub else failed[0])
    suspects = {node for region in lasting for node in region.nodes} | {r.value for r in lasting}
    earliest = next((r for r in failed if {r.value, r.value.producer} & suspects), failed[0])
    return RegionResults(regions, earliest)


def _downstream(values: set[Value]) -> set[Value]:
    found, front = set(values), values
    for _ in range(_LOOKAHEAD):
        front = {result for value in front for node in value.uses for result in node.outputs} - found
        found |= front
    return found


@dataclass(frozen=True, slots=True)
class _Check:
    got: str
    want: str
    tolerance: Tolerance
    #: Whether a difference may be put down to the region's sensitivity to rounding.
    excusable: bool
    #: Its float operands, each with a size from which its arithmetic may overflow.
    limits: dict[str, float]


@dataclass(slots=True)
class _RegionChecker:
    a: Model
    b: Model
    sets: Sequence[tuple[Kind, Feed]]
    settings: Settings
    runtime: Runtime
    stub: bool

    def check(self, pairing: Pairing, earlier: Sequence[Region]) -> list[Region]:
        """Check the claims. A region that is just as it was earlier keeps its result."""
        known = {(region.value, region.partner, *region.nodes): region for region in earlier}
        claimed = {value for value, _ in pairing.claims if value.producer}
        pending: list[tuple[Region, set[Value]]] = []
        done: dict[int, Region] = {}
        for index, (value, partner) in enumerate(pairing.claims):
            region = Region(value, partner, pairing.region(value) if value in claimed else [])
            reads = [v for node in region.nodes for v in node.reads()] if region.nodes else [value]
            needs = {pairing.partners[v] for v in reads if v in pairing.partners}
            if same := known.get((value, partner, *region.nodes)):
                done[index] = same
            pending.append(
                (region, set() if same else needs | ({partner} if partner.const is None else set()))
            )
        waiting = Counter(value for _, needs in pending for value in needs)
        wanted = set(waiting)
        stepper = Stepper(self.a, [feed for _, feed in self.sets], self.runtime, self.stub)
        types = working_types(self.a) | working_types(self.b)
        paired = set(pairing.partners.values())
        for nodes in stepper.steps(wanted) if len(done) < len(pending) else ():
            reached = nodes[-1].rank if nodes else math.inf
            due = {
                k: region
                for k, (region, needs) in enumerate(pending)
                if k not in done and all(v.producer is None or v.producer.rank <= reached for v in needs)
            }
            done |= due
            ready = {
                k: region
                for k, region in due.items()
                if pending[k][1] <= stepper.ready.keys()
                and not (stepper.broken and stepper.broken.keys() & cone(region.partner, paired))
            }
            done |= zip(ready, self._compare([*ready.values()], pairing, stepper, types), strict=True)
            waiting.subtract(value for k in due for value in pending[k][1])
            wanted -= {value for k in due for value in pending[k][1] if not waiting[value]}
            if len(done) == len(pending):
                break
        self.runtime.unload()
        return [done.get(k, region) for k, (region, _) in enumerate(pending)]

    def _compare(
        self, regions: list[Region], pairing: Pairing, stepper: Stepper, types: dict[Value, DType]
    ) -> list[Region]:
        """Run the regions side by side in one model, or apart if that fails."""
        nodes = sorted({node for region in regions for node in region.nodes}, key=lambda node: node.rank)
        sources, inputs = {}, {}
        for value in (v for node in nodes for v in node.reads() if v in pairing.partners):
            port = stepper.ready[pairing.partners[value]]
            dtype = value.dtype if {value.dtype, port.dtype} <= FLOATS else port.dtype
            sources[value] = replace(port, name=f"{port.name} {dtype}", dtype=dtype)
            inputs[sources[value].name] = port.name, dtype
        results = {region.value: None for region in regions if region.nodes or region.value.const is not None}
        results |= {region.partner: None for region in regions if region.partner.const is not None}
        steady = not any(is_random(n) for node in nodes for n in (node, *_nested(node)))
        checks = [
            _Check(
                key(
                    region.value
                    if region.value in results
                    else pairing.partners.get(region.value, region.value)
                ),
                key(region.partner),
                Tolerance.fit_for(types[region.partner], types[region.value], self.settings),
                steady and len(region.nodes) <= SMALL_REGION and not self.settings.sets_tolerance,
                {
                    sources[v].name: LARGEST[v.dtype] ** 0.75
                    for v in (v for node in region.nodes for v in node.reads())
                    if v in sources and v.dtype in FLOATS and any(n.op in _ARITHMETIC for n in region.nodes)
                },
            )
            for region in regions
        ]
        try:
            if results:
                self.runtime.load(self.runtime.compile(extract(self.b, nodes, results, sources)))
            kinds = [kind for kind, _ in self.sets]
            found = (
                self.runtime.call(_run_regions, inputs if results else None, checks, kinds) if regions else []
            )
        except CrashError:
            raise
        except RunError as error:
            if len(regions) > 1:
                halves = regions[: len(regions) // 2], regions[len(regions) // 2 :]
                return [region for half in halves for region in self._compare(half, pairing, stepper, types)]
            if self.stub:  # made-up values need not be valid
                return regions
            found = [Difference(math.inf, 0, f"it cannot be computed: {error}", True)]
        return [replace(region, difference=d) for region, d in zip(regions, found, strict=True)]


def _nested(node: Node) -> list[Node]:
    return [inner for graph in node.subgraphs() for inner in graph.walk()]


def _run_regions(
    worker: Worker, inputs: dict[str, tuple[str, DType]] | None, checks: list[_Check], kinds: list[Kind]
) -> list[Difference]:
    totals = [Difference()] * len(checks)
    for values, kind in zip(worker.values, kinds, strict=True):
        with np.errstate(over="ignore"):
            feed = {
                name: values[source].astype(dtype.numpy, copy=False)
                if dtype in FLOATS & NATIVE
                else values[source]
                for name, (source, dtype) in (inputs or {}).items()
                if source in values
            }
        results = values | (worker.run(feed) if inputs is not None else {})
        others: list[dict[str, Any]] = []
        for index, check in enumerate(checks):
            want, got = results.get(check.want), results.get(check.got)
            found = difference(want, got, check.tolerance, kind)
            if found.fault and kind is Kind.NON_FINITE and _saturated(feed, check.limits):
                found = Difference(saturated=True)
            if found.fault and check.excusable and inputs and not found.inexcusable:
                others = others or _perturbed_runs(
                    worker, feed, {name for name in feed if inputs[name][1] in FLOATS}
                )
                if _within_noise(want, got, [other.get(check.got) for other in others]):
                    found = Difference(0, found.tolerance, conclusive=True)
            totals[index] |= found
    return totals


def _saturated(feed: dict[str, Any], limits: dict[str, float]) -> bool:
    """Whether an operand holds numbers near the largest, which is what nan_to_num makes of Inf."""
    sizes = ((abs(feed[name]), limit) for name, limit in limits.items() if name in feed)
    return any(((size > limit) & np.isfinite(size)).any() for size, limit in sizes)


def _perturbed_runs(worker: Worker, feed: dict[str, Any], floats: set[str]) -> list[dict[str, Any]]:
    rng = np.random.default_rng(0)

    def perturb(array: Array) -> Array:
        steps = rng.integers(-_ULPS, _ULPS + 1, array.shape, np.int8)
        with np.errstate(all="ignore"):  # whole numbers were never rounded
            moved = np.where(array == np.rint(array), array, array + steps * np.spacing(array))
        return np.asarray(moved, array.dtype)

    try:
        return [
            worker.run(feed | {name: perturb(feed[name]) for name in sorted(floats)})
            for _ in range(PERTURBATIONS)
        ]
    except RunError:
        return [{}]


def _within_noise(want: Any, got: Any, others: list[Any]) -> bool:
    """Whether the last bits of a region's operands move its result as far as the two models are apart."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (want, got, *others)):
        return False
    if any(other.shape != got.shape for other in (want, *others)):
        return False

    def distances(other: Array) -> Array:
        with np.errstate(invalid="ignore"):
            gap = np.nan_to_num(abs(other.astype(np.float64) - got), posinf=0)
        return np.array([gap.max(), np.linalg.norm(gap.ravel())])

    return bool((distances(want) <= NOISE_MARGIN * np.max([distances(o) for o in others], axis=0)).all())
