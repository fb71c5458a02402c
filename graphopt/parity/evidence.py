"""Gather evidence on each region in which two models differ, and say which regions have none."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from graphopt.graph.dims import Sym
from graphopt.graph.dtypes import FLOATS, INTEGERS
from graphopt.graph.inference import declared_shape
from graphopt.graph.ir import Node, Port, Value
from graphopt.parity.formats import checks_for
from graphopt.parity.inputs import Inputs, Trial
from graphopt.parity.inputs.aimed import Pins, aimed_sets, is_mask, sized
from graphopt.parity.inputs.generator import elements_in
from graphopt.parity.inputs.probes import Kind
from graphopt.parity.interface import Interface
from graphopt.parity.proved import Proved
from graphopt.parity.regions import sweep, variants
from graphopt.parity.regions.aims import Aims
from graphopt.parity.regions.checker import Checker, Finding, Sets
from graphopt.parity.regions.edits import edits, swapped_in_body
from graphopt.parity.regions.kinds import computes, decides, is_opaque, with_nested
from graphopt.parity.regions.search import RegionResults, check_regions
from graphopt.parity.regions.structure import Region, Structure
from graphopt.parity.regions.sweep import Sizes, Sweep
from graphopt.parity.regions.variants import Aim
from graphopt.parity.verdict import Coverage, Feed, Settings
from graphopt.runtimes.executor import Executor, key

#: The most sizes that are run, for a large model and for a small one.
_SIZES = 8, 32
#: The lengths at which a small model runs if a region rounds positions that it computes in floats.
_LENGTHS = (*range(2, 41), 49, 75, 100, 127, 255, 1000)
#: The most input sets in the search for one that shows a fault, for a large model and for a small one.
_WITNESSES = 24, 1500
#: Its batches, and the cost in input elements at which it stops. Each node counts for some elements.
_BATCHES, _SEARCH_COST, _NODE_COST = (24, 72, *[200] * 7), 1 << 24, 40
#: It aims at this many regions, and varies this many sets.
_SUSPECTS, _BASES = 16, 8
#: The most nodes after a region whose thresholds that search aims at.
_DOWNSTREAM = 400


@dataclass(eq=False)
class Evidence:
    first: Executor
    second: Executor
    interface: Interface
    settings: Settings
    inputs: Inputs
    is_conversion: bool
    lenient: bool
    #: For each region without evidence, a phrase on why.
    gaps: dict[Region, str] = field(default_factory=dict)
    _structures: dict[frozenset[str], Structure] = field(default_factory=dict)
    _proved: dict[frozenset[str], Proved] = field(default_factory=dict)

    @cached_property
    def structure(self) -> Structure:
        return self._structure_for(self.inputs.untried()[0] if self.settings.inputs else {})

    @property
    def is_costly(self) -> bool:
        """Whether to spare runs of a costly model. Sets that the user gave are all run."""
        return not self.settings.inputs and self.inputs.generator.is_costly

    def _structure_for(self, feed: Feed) -> Structure:
        """An input's default is a constant, unless the set overrides it."""
        fed = self._overridden(feed)
        if fed not in self._structures:
            self.settings.progress("Finding where the models differ")
            a, b = checks_for(self.first.model).aligned(
                self.first.model, self.second.model, fed, self.first.runtime
            )
            names = {other.name: one.name for one, other in self.interface.inputs}
            ours = {value.name: value for value in a.graph.inputs}
            inputs = {v: ours[name] for v in b.graph.inputs if (name := names.get(v.name, v.name)) in ours}
            roles = self.inputs.generator.roles
            controls = {name for name, role in roles.items() if role.uses & {"mask", "size", "length"}}
            self._structures[fed] = Structure(a, b, inputs, controls)
            if self.settings.ranges:
                self._proved[fed] = Proved(a, self.settings.ranges)
        return self._structures[fed]

    def _overridden(self, feed: Feed) -> frozenset[str]:
        return frozenset(p.name for p in self.first.inputs if p.default is not None and p.name in feed)

    def regions(self, sets: Sets, vary: bool = False, stub: bool = False) -> RegionResults:
        """Test the regions on the values that these input sets give them. Raises `CrashError`."""
        structure, fed = self._structure_for(sets[0][1]), self._overridden(sets[0][1])
        checker = Checker(
            self.first,
            self.second,
            structure,
            self.settings,
            self.is_conversion,
            self.lenient,
            stub,
            self._proved.get(fed),
        )
        return check_regions(checker, [each for each in sets if self._overridden(each[1]) == fed], vary)

    @cached_property
    def _aims(self) -> dict[Region, Aims]:
        return {
            group[0]: Aims(self.structure).add(group[0])
            for group in self.structure.alike(self.structure.regions)
        }

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep(self.structure, {number for aims in self._aims.values() for _, number in aims.sizes})

    def aimed(self, trials: Sequence[Trial]) -> list[Trial]:
        """Run the first model on the masks, flags, settings and sizes that the regions depend on."""
        generator, recipe = self.inputs.generator, self.inputs.recipe
        if not self.structure.regions or recipe is None:
            return []
        marks = {
            value.name: [mark for aims in self._aims.values() for mark in aims.marks.get(value, ())]
            for value in self.structure.a.graph.inputs
        }
        feeds = [*aimed_sets(generator, recipe, _base(trials), marks)]
        if self.settings.atol is not None:  # an absolute tolerance is meant for ordinary magnitudes
            feeds = [each for each in feeds if each[0] is not Kind.LARGE]
        feeds += [(Kind.UNUSUAL, feed) for pins in self._sizes() if (feed := sized(generator, recipe, pins))]
        return self.inputs.that_run(feeds)

    def _sizes(self) -> list[Pins]:
        found = [
            each for region, aims in self._aims.items() for each in self._sweep.sizes_for(region, aims.sizes)
        ]
        is_cheap, chosen = self.inputs.generator.cheap, dict[Pins, None]()
        for each in sorted(found, key=lambda each: not each.need):
            if each.pins in chosen or not (each.need or is_cheap):
                continue
            if each.pins and each.fits and len(chosen) < _SIZES[is_cheap]:
                chosen[each.pins] = None
            elif each.need:
                self.gaps.setdefault(each.region, _not_run(each))
        exact = self.structure.exact
        if is_cheap and any(
            computes(n) and n.output in exact for r in self._aims for n in with_nested(r.ours)
        ):
            chosen |= dict.fromkeys(self._sweep.together(length) for length in _LENGTHS)
        return [pins for pins in chosen if pins]

    def survey(self, trials: Sequence[Trial], is_accepted: bool) -> RegionResults:
        """Test each region on real and on made-up operands, and fill in `gaps`.

        With `is_accepted`, the outputs visibly differ, within a tolerance that the user set.
        """
        if not self.structure.regions:
            found = RegionResults([], [], [])
        else:
            self.settings.progress("Testing each changed region")
            plain = (Kind.ORDINARY, Kind.UNUSUAL, Kind.LARGE, Kind.ENDS)
            if self.is_costly:
                # The outputs were compared on every set. A region needs one: that with the larger batch.
                ordinary = [trial for trial in trials if trial.kind is Kind.ORDINARY]
                trials = [ordinary[-1], *(trial for trial in trials if trial.kind is not Kind.ORDINARY)]
            found = self.regions([(t.kind, t.feed) for t in trials if t.kind in plain], vary=True)
        for finding in found.faults:
            if not (is_accepted and finding.outcome.is_real):
                fault = finding.difference.fault
                self.gaps[finding.region] = (
                    f"by itself it differs ({fault}), and no input showed that at an output"
                )
        named = {finding.region.value.producer for finding in found.faults}
        for finding in found.findings:
            if (
                not finding.failed
                and named.isdisjoint(finding.region.theirs)
                and (why := self._gap(finding, is_accepted))
            ):
                self.gaps.setdefault(finding.region, why)
        return found

    def _gap(self, finding: Finding, is_accepted: bool) -> str:
        region = finding.region
        if finding.obstacle:
            return f"it could not be run by itself: {finding.obstacle}"
        if not finding.difference.conclusive and not self.structure.fixed.issuperset(region.operands):
            return "its result was never finite"
        given = finding.outcome.unreached_by_real if self.settings.inputs else finding.outcome.unreached
        if given:
            return f"no input reached {given[0]}"
        # Tests are aimed at a threshold that reads an operand, and two changed factors may undo each other.
        changed = [edit.node for edit in edits(region, self.structure) if not _is_aimed_at(edit.node, region)]
        is_suspect = len(changed) == 1 or any(map(decides, changed)) or any(map(is_opaque, changed))
        if is_suspect and not is_accepted:
            return f"a constant or attribute of {changed[0]} differs, and no input showed what that does"
        if node := swapped_in_body(region):
            return f"{node} has another operator, and no input showed what that does"
        return ""

    def witnesses(self, found: RegionResults, trials: Sequence[Trial]) -> Iterator[Sets]:
        """Yield ever larger batches of input sets that may bring a region's difference to an output."""
        generator, recipe = self.inputs.generator, self.inputs.recipe
        doubtful = [*found.faults, *(f for f in found.findings if f.region in self.gaps and not f.obstacle)]
        count = _WITNESSES[generator.cheap] if doubtful else _BATCHES[0] * 2 * generator.cheap
        if not (doubtful := [*doubtful, *found.cleared][:_SUSPECTS]) or not count or recipe is None:
            return
        aims, direct = self._aims_at(doubtful)
        base = _base(trials)
        sweeper = Sweep(self.structure, {number for _, number in aims.sizes})
        sizes = (each for f in doubtful[:2] for each in sweeper.sizes_for(f.region, aims.sizes))
        pins = [*dict.fromkeys(each.pins for each in sizes if each.pins and each.fits)][
            : _SIZES[generator.cheap]
        ]
        longer = [feed for each in pins if (feed := sized(generator, recipe, each))]
        bases = [trial.feed for trial in trials if trial.kind is not Kind.EMPTY]
        first: list[Feed] = [{**feed, **given} for given in direct for feed in bases if _takes(feed, given)]
        del first[_BASES:]
        # An operand may come from a set of other sizes, and inputs that share a size must keep to one.
        mixed, ports = ({**base, **given} for given in direct), self.first.inputs
        first += [feed for feed in mixed if _count_of_sizes(feed, ports) <= _count_of_sizes(base, ports)]
        # A setting and a size may have to come together.
        marks = {value.name: [*aims.marks.get(value, ())] for value in self.structure.a.graph.inputs}
        for feed in (base, *longer[-_BASES:]) if generator.cheap else ():
            first += [each for _, each in aimed_sets(generator, recipe, feed, marks)]
        yield [(variants.kind_of(feed.values()), feed) for feed in (*first, *longer)]
        rng, wanted = np.random.default_rng(abs(self.settings.seed)), self._input_aims(aims, base)
        others = [feed for feed in (*longer, *bases) if feed is not base][:_BASES]
        streams = [
            variants.variants(feed, wanted, rng, not (self.lenient or self.settings.assumes_finite))
            for feed in (base, *others)
        ]
        # Most sets vary the small base, and every fourth one of the other sizes.
        turns = (s for other in itertools.cycle(streams) for s in (*[streams[0]] * 3, other))
        drawn = itertools.takewhile(bool, (next(stream, None) for stream in turns))
        cost = sum(map(np.size, base.values())) + _NODE_COST * len(self.first.model.graph.nodes)
        count = min(count, max(_BATCHES[0], _SEARCH_COST // cost))
        for size in _BATCHES:
            if batch := [*filter(None, itertools.islice(drawn, min(size, max(count, 0))))]:
                yield batch
            count -= size

    def _aims_at(self, doubtful: list[Finding]) -> tuple[Aims, list[Feed]]:
        """Aim at the regions, at what failed in them, and at what may discard their results afterwards."""
        aims, direct, inputs = Aims(self.structure), list[Feed](), {*self.structure.a.graph.inputs}
        for finding in doubtful:
            failing = {
                v: x
                for v in finding.region.operands
                if (x := finding.outcome.operands.get(key(v))) is not None
            }
            for value, array in failing.items():
                if array.dtype.kind in "iu" or (array.dtype.kind == "f" and array.size <= 64):
                    aims.follow([value], np.unique(array).astype(float).tolist()[:8], is_shared=False)
            direct += filter(None, [{v.name: x for v, x in failing.items() if v in inputs}])
            aims.add(finding.region)
        aims.add_after(_after([finding.region.partner for finding in doubtful]))
        return aims, direct

    def _input_aims(self, aims: Aims, base: Feed) -> dict[str, Aim]:
        generator, found = self.inputs.generator, {}
        for value in self.structure.a.graph.inputs:
            array = base.get(value.name)
            if not isinstance(array, np.ndarray) or "sizing" in generator.role(value.name).uses:
                continue
            if is_mask(generator, value.name, array):
                found[value.name] = Aim(is_mask=True)
            elif "index" in (role := generator.role(value.name)).uses and value.dtype in FLOATS | INTEGERS:
                rows = min(role.tables, default=0) if all(type(n) is int for n in role.tables) else 0  # type: ignore[type-var]
                found[value.name] = Aim(tuple(aims.marks.get(value, ())), max(int(rows), 0))  # type: ignore[arg-type]
            elif aim := aims.of(value):
                found[value.name] = aim
        return found

    def unchecked(self) -> tuple[str, ...]:
        structure = self.structure
        strays = checks_for(structure.a).stray_effects(structure)
        return (
            *(f"{region}: {why}" for region, why in self.gaps.items()),
            *(f"{node}: it writes to memory in only one of the models" for node in strays),
        )

    def coverage(self, found: RegionResults, trials: Sequence[Trial]) -> Coverage:
        unchecked = self.unchecked()
        total = len(found.findings)
        assumed = [] if not total else self._assumed(trials)
        return Coverage(self.structure.identical, max(total - len(self.gaps), 0), unchecked, tuple(assumed))

    def _assumed(self, trials: Sequence[Trial]) -> Iterator[str]:
        if self.settings.inputs:
            yield "inputs like the given ones"
            return
        floats = (
            f"floats of magnitudes from {variants.SMALLEST:g} to {variants.LARGEST:,g}, and near thresholds"
        )
        proved = self._proved.get(frozenset())
        if proved:
            yield from proved.bounds.assumed
        if not proved or proved.bounds.missing:
            yield "other " * bool(proved) + floats
        if self.inputs.generator.is_dynamic:
            shapes = (getattr(x, "shape", ()) for trial in trials for x in trial.feed.values())
            longest = max((size for shape in shapes for size in shape), default=1)
            yield f"axes up to {longest:,} long in runs, and up to {sweep.DENSE:,} in arithmetic on sizes"


def _is_aimed_at(node: Node, region: Region) -> bool:
    return node.op in ("Clip", "clamp.default") and node.input(0) in region.operands and not node.graph.parent


def _base(trials: Sequence[Trial]) -> Feed:
    """The smallest ordinary set."""
    feeds = [trial.feed for trial in trials if trial.kind is Kind.ORDINARY]
    return min(feeds, key=elements_in)


def _takes(feed: Feed, given: Feed) -> bool:
    return all(getattr(feed.get(name), "shape", None) == array.shape for name, array in given.items())


def _count_of_sizes(feed: Feed, ports: Sequence[Port]) -> int:
    """How many sizes the named dimensions take in this set. Each should take one."""
    shapes = ((declared_shape(port) or (), getattr(feed.get(port.name), "shape", ())) for port in ports)
    pairs = (pair for both in shapes for pair in zip(*both, strict=False))
    return len({(dim, size) for dim, size in pairs if isinstance(dim, Sym) and dim.name})


def _not_run(sizes: Sizes) -> str:
    if not sizes.pins:
        return f"{sizes.need} at a size that follows from data"
    name, axis, size = sizes.pins[0]
    return f"{sizes.need} where axis {axis} of {name!r} is {size:,}, which was too costly to run"


def _after(values: list[Value]) -> list[Node]:
    found = {node: None for value in values for node in value.uses}
    pending = [*found]
    for node in pending:
        readers = [n for value in node.outputs for n in value.uses] + [node.graph.parent] * bool(
            node.graph.parent
        )
        pending += (
            new := [n for n in dict.fromkeys(readers) if n and n not in found and len(found) < _DOWNSTREAM]
        )
        found |= dict.fromkeys(new)
    return [node for node in found if node.outputs]
