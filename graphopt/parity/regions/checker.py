"""Run the first model once, and test each region as its operands come by.

No error passes from one region to the next, so this holds where a model amplifies rounding, and it finds
the first place where two models part.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, PRECISION, DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value
from graphopt.graph.properties import Kind as Operators
from graphopt.graph.properties import Trait
from graphopt.graph.records import is_random, record_of
from graphopt.parity.difference import Difference, Tolerance
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.noise import working_types
from graphopt.parity.proved import Proved
from graphopt.parity.regions.aims import Aims, sizing
from graphopt.parity.regions.kinds import computes, decides, is_heavy, only_moves, with_nested
from graphopt.parity.regions.limits import Limits, hull
from graphopt.parity.regions.pairing import describer
from graphopt.parity.regions.structure import Region, Structure
from graphopt.parity.regions.trial import Outcome, Side, Test, run_test
from graphopt.parity.verdict import Feed, Settings
from graphopt.runtimes.executor import Executor, Part, Steps, key
from graphopt.runtimes.instrument import rounds_inside
from graphopt.runtimes.runtime import CrashError
from graphopt.runtimes.session import RunError

#: A region that rounds at more nodes than this may amplify rounding so much that a fault could hide in it.
SMALL_REGION = 64
#: The most sets of made-up operands for a region that only moves elements, computes, or decides.
_MOVING, _COMPUTING, _DECIDING = 1, 12, 48
#: Where rounding can be measured, elements down to this share of the typical size get their own scale.
_LEAST = 1e-6

Sets = Sequence[tuple[Kind, Feed]]


@dataclass(frozen=True, slots=True)
class Finding:
    region: Region
    outcome: Outcome = field(default_factory=Outcome)
    #: Why the region could not be run, as a phrase.
    obstacle: str = ""

    @property
    def difference(self) -> Difference:
        return self.outcome.difference

    @property
    def failed(self) -> bool:
        return bool(self.difference.fault)


@dataclass(eq=False)
class Checker:
    first: Executor
    second: Executor
    structure: Structure
    settings: Settings
    #: Whether the second model is the first in half precision.
    is_conversion: bool
    #: Whether an opt-in rule has changed what the models do with NaN and Inf.
    lenient: bool
    #: Whether the nodes of the first model that cannot run get made-up results.
    stub: bool = False
    #: If the user gave ranges: those that follow for the first model's values. Made-up operands keep to them.
    proved: Proved | None = None

    def __post_init__(self) -> None:
        self._types = working_types(self.structure.a) | working_types(self.structure.b)
        self._limits: dict[Region, dict[str, Limits]] = {}

    def alike(self, regions: Sequence[Region], vary: bool) -> list[list[Region]]:
        """Groups whose first region is tested for all, on operands that any of them may get."""
        groups = self.structure.alike(regions)
        if not (proved := self.proved) or not vary:
            return groups
        limits = {r: [Limits.of(proved.of(v)) if _is_data(v) else None for v in r.operands] for r in regions}
        split: dict[Hashable, list[Region]] = {}
        for number, group in enumerate(groups):
            for region in group:
                split.setdefault((number, *(x and x.sort for x in limits[region])), []).append(region)
        for group in split.values():
            columns = zip(group[0].operands, *(limits[region] for region in group), strict=True)
            self._limits[group[0]] = {key(value): hull(found) for value, *found in columns if found[0]}
        return [*split.values()]

    def check(self, regions: Sequence[Region], sets: Sets, vary: bool) -> list[Finding]:
        """With `vary`, operands are made up too. Without it, a region must agree to within its rounding."""
        done: dict[Region, Finding] = {}
        while pending := [region for region in regions if region not in done]:
            self._pass(pending, sets, vary, done)
        return [done[region] for region in regions]

    def _pass(self, regions: list[Region], sets: Sets, vary: bool, done: dict[Region, Finding]) -> None:
        """It ends early if a region kills the worker, which holds the operands."""
        waiting = Counter(value for region in regions for value in region.operands)
        wanted, pending = set(waiting), sorted(regions, key=_last_operand, reverse=True)
        steps = self.first.steps(self.structure.a, [feed for _, feed in sets], self.stub)
        for nodes in steps.steps(wanted):
            while pending and _last_operand(pending[-1]) <= (nodes[-1].rank if nodes else math.inf):
                region = pending.pop()
                try:
                    done[region] = self._finding(region, steps, [kind for kind, _ in sets], vary)
                except CrashError as error:
                    done[region] = Finding(region, obstacle=str(error))
                    return
                waiting.subtract(region.operands)
                wanted -= {value for value in region.operands if not waiting[value]}
            if not pending:
                break
        done |= {region: Finding(region, obstacle="its operands could not be computed") for region in pending}
        self.first.runtime.unload()

    def _finding(self, region: Region, steps: Steps, kinds: list[Kind], vary: bool) -> Finding:
        if not steps.ready.keys() >= {*region.operands}:
            return Finding(region, obstacle="its operands could not be computed")
        runtime, ports = self.first.runtime, _Ports(region, steps)
        try:
            test = self._test(region, ports, kinds, vary)
            outcome = runtime.call(run_test, test)
            if outcome.difference.fault and (again := self._with_rounding(test, region, ports)):
                outcome = runtime.call(run_test, again)
        except CrashError:
            raise
        except RunError as error:
            return Finding(region, obstacle=str(error))
        if self.stub and "cannot be computed" in outcome.difference.fault:  # made-up values need not be valid
            return Finding(region, obstacle=outcome.difference.fault)
        return Finding(region, outcome)

    def _test(self, region: Region, ports: "_Ports", kinds: list[Kind], vary: bool) -> Test:
        structure, nodes = self.structure, region.nodes
        dtype = self._types.get(
            region.partner, region.partner.dtype if region.partner.dtype in FLOATS else DType.FLOAT32
        )
        other = self._types.get(region.value, dtype) if self.is_conversion else dtype
        tolerance = Tolerance.fit_for(dtype, other, self.settings)
        if vary:  # the user's tolerance is about outputs, and not about operands of any magnitude
            tolerance = Tolerance.fit_for(dtype, other, Settings())
            tolerance = replace(tolerance, relative=max(tolerance.relative, self.settings.rtol or 0))
        if not (vary or tolerance.whole or self.settings.sets_tolerance):
            tolerance = replace(tolerance, relative=min(tolerance.relative, _rounding_bound(region, dtype)))
        if vary and _may_round(region) and dtype not in HALVES:
            tolerance = replace(tolerance, least=_LEAST, fewest=1)
        does_arithmetic = any(computes(node) and not decides(node) for node in nodes)
        first, second = (self._side(*side, ports) for side in self._sides(region))
        test = Test(
            first,
            second,
            [*map(key, region.operands)],
            tolerance,
            kinds,
            self._context(region, ports),
            seed=abs(self.settings.seed),
            lenient=self.lenient,
            assumes_finite=self.settings.assumes_finite,
            fills=_fills(region),
            limits={
                key(v): LARGEST[v.dtype] ** 0.75
                for v in region.sources.values()
                if v.dtype in FLOATS and does_arithmetic
            },
        )
        if not vary:
            return test
        aims, frozen = Aims(structure).add(region), sizing(region)
        readers = {v: [u for u, source in region.sources.items() if source is v] for v in region.operands}
        found = {key(v): aims.of(v, readers[v]) for v in region.operands if v not in frozen}
        weights = {value.const for node in nodes for value in node.inputs if value and value.const}
        deciding = any(map(decides, nodes))
        return replace(
            test,
            aims={name: aim for name, aim in found.items() if aim},
            ranges=self._limits.get(region, {}),
            count=_DECIDING if deciding else _MOVING if all(map(only_moves, nodes)) else _COMPUTING,
            non_finite=deciding and not self.lenient and not any(map(_mixes, nodes)),
            weights=sum(tensor.size for tensor in weights),
            weight_sizes=frozenset(size for tensor in weights for size in tensor.shape),
            may_crop=not any(record_of(node).kind in (Operators.SELECTION, Operators.VIEW) for node in nodes),
            traps=dict(self._traps(region, ports)),
        )

    def _sides(self, region: Region) -> list[tuple[Executor, Model, list[Node], Value]]:
        return [
            (self.first, self.structure.a, region.ours, region.partner),
            (self.second, self.structure.b, region.theirs, region.value),
        ]

    def _context(
        self, region: Region, ports: "_Ports", noisy_except: set[Value] | None = None
    ) -> Part | None:
        inner = [value for value in dict.fromkeys(region.sources.values()) if value not in region.operands]
        return (
            self.first.part(self.structure.a, region.context, inner, ports.given, noisy_except)
            if inner
            else None
        )

    def _side(
        self,
        executor: Executor,
        model: Model,
        nodes: list[Node],
        result: Value,
        ports: "_Ports",
        **how: object,
    ) -> Side:
        if not nodes and result.const is None:
            return Side(None, key(ports.region.sources[result]))
        return Side(executor.part(model, nodes, [result], ports.sources, **how), key(result))  # type: ignore[arg-type]

    def _with_rounding(self, test: Test, region: Region, ports: "_Ports") -> Test | None:
        """The test with the means to tell rounding from a fault, which are too costly to prepare for all."""
        structure = self.structure
        is_allowed = _may_round(region) and (test.count or not self.settings.sets_tolerance)
        if not is_allowed or not any(map(computes, (*region.context, *region.nodes))):
            return None
        sides = self._sides(region)
        has_halves = any(v.dtype in HALVES for node in with_nested(region.ours) for v in node.outputs)
        return replace(
            test,
            noisy=self._side(*sides[self.is_conversion], ports, noisy_except=structure.exact),
            noisy_context=self._context(region, ports, structure.exact),
            noisy_is_second=self.is_conversion,
            unrounded=self._side(unrounded, *sides[0][1:], ports)
            if has_halves and (unrounded := self.first.unrounded())
            else None,
            unrounded_second=self._side(exact, *sides[1][1:], ports)
            if any(map(rounds_inside, with_nested(region.theirs))) and (exact := self.second.unrounded())
            else None,
        )

    def _traps(self, region: Region, ports: "_Ports") -> Iterable[tuple[str, Part]]:
        sides = self._sides(region)
        branches = [_branches(model, nodes, region) for _, model, nodes, _ in sides]
        for (executor, model, nodes, result), own, others in zip(
            sides, branches, branches[::-1], strict=True
        ):
            changed = [
                graph for graph, text in own.items() if text not in others.values() and not _is_settled(graph)
            ]
            for graph in changed if executor.has_traps else ():
                assert graph.parent is not None
                name = next(name for name, found in graph.parent.attrs.items() if found is graph)
                yield (
                    f"the {name} of {graph.parent}",
                    executor.part(model, nodes, [result], ports.sources, trap=graph),
                )


def _fills(region: Region) -> bool:
    """Whether a Where of the first side has a NaN or an infinity that the second lacks, as a mask does."""
    fills = {v for node in region.ours if node.op == "Where" for v in node.inputs[1:] if v and v.const}
    fills = {v for v in fills if v.const and v.dtype in FLOATS and not np.isfinite(v.const.array()).all()}
    return bool(fills and fills & region.unshared()) and region.value.dtype not in HALVES


def _is_data(value: Value) -> bool:
    """Indices inside a model keep their own limits, which reach the rows that a table has."""
    return value.dtype in FLOATS or value.producer is None


def _is_settled(graph: Graph) -> bool:
    """Whether constants, or facts that hold at every size, decide if this subgraph runs."""
    while node := graph.parent:
        deciding = [value for value in node.inputs[: 2 if node.op == "Loop" else 1] if value]
        if all(v.const is not None or (v.elements and dims.static(v.elements)) for v in deciding):
            return True
        graph = node.graph
    return False


class _Ports:
    """How a region's parts take their operands."""

    def __init__(self, region: Region, steps: Steps) -> None:
        self.region = region
        self.given = {value: _shapeless(steps.ready[value]) for value in region.operands}
        self.sources = {}
        for value, source in region.sources.items():
            port = self.given.get(source) or Port(key(source), source.dtype, item=source.item)
            self.sources[value] = (
                replace(port, dtype=value.dtype) if {value.dtype, port.dtype} <= FLOATS else port
            )


def _shapeless(port: Port) -> Port:
    return Port(port.name, port.dtype) if port.dtype else port


def _branches(model: Model, nodes: list[Node], region: Region) -> dict[Graph, object]:
    describe = describer(model, region.sources)
    found: dict[Graph, object] = {}
    for graph in (graph for node in with_nested(nodes) for graph in node.subgraphs()):
        holder = Node(graph, "", "", {"graph": graph}, 0)
        found[graph] = describe(holder)
    return found


def _last_operand(region: Region) -> float:
    return max((value.producer.rank for value in region.operands if value.producer), default=-1)


def _mixes(node: Node) -> bool:
    """Whether it adds up many operands. What Inf then gives depends on their order."""
    return (is_heavy(node) and not node.subgraphs()) or Trait.WEIGHTED in record_of(node).traits


def _may_round(region: Region) -> bool:
    """Whether a difference may be put down to the region's own rounding."""
    return not (is_large(region) or any(map(is_random, region.nodes)))


def is_large(region: Region) -> bool:
    return sum(map(computes, with_nested(region.ours))) > SMALL_REGION


def _rounding_bound(region: Region, dtype: DType) -> float:
    """A few half ulps for each node, and for a sum of n terms the root of n."""
    nodes = [node for node in region.nodes if computes(node)]
    shapes = (
        v.shape or ()
        for node in nodes
        if _mixes(node) or node.op.startswith("Reduce")
        for v in node.inputs
        if v
    )
    terms = max((size for shape in shapes for size in shape if isinstance(size, int)), default=1)
    return (32 + 4 * len(nodes) + 4 * math.sqrt(terms)) * 2.0 ** -PRECISION[dtype]
