"""Cut two models into the parts that are identical and the regions that are not.

Every value of the second model either follows from the same operator on paired operands, or is the result of
a region. So if each region gives its partner's value, the models agree, and nothing else needs a run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Shape
from graphopt.graph.dtypes import FLOATS, INTEGERS
from graphopt.graph.inference import infer_node
from graphopt.graph.ir import Model, Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import is_random, record_of
from graphopt.graph.shapes.facts import MAX_ELEMENTS
from graphopt.graph.tensor import Tensor
from graphopt.parity.regions.kinds import accumulates, is_heavy, with_nested
from graphopt.parity.regions.pairing import cone, constant_key, describer, pair
from graphopt.rewrites.bookkeeping import bookkeeping
from graphopt.runtimes.instrument import inexact_nodes

#: The most nodes that are put before a region to give it operands that can really occur.
_CONTEXT = 48
#: The most nodes that are searched for a way from one operand to another.
_LINKS = 12
#: A rewrite may rely on the signs of a constant up to this size, such as a scale that it moves past a Relu.
_SIGNED = 1 << 14


@dataclass(frozen=True, slots=True, eq=False)
class Region:
    #: A value of the first model, and the value of the second that should equal it.
    partner: Value
    value: Value
    #: The first model's nodes, and the second's. There are none where its value is a constant or an operand.
    ours: list[Node]
    theirs: list[Node]
    #: For each paired value that either side reads, the value of the first model that it stands for.
    sources: dict[Value, Value]
    #: The values of the first model that a test supplies: those in `sources`, or what `context` reads.
    operands: list[Value]
    #: Nodes of the first model that compute the sources from the operands.
    context: list[Node] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return with_nested((*self.ours, *self.theirs))

    @property
    def identity(self) -> Hashable:
        return self.partner, self.value, *self.ours, *self.theirs

    def __str__(self) -> str:
        node = self.partner.producer or self.value.producer
        return str(node) if node else f"the value {self.value.name!r}"

    def read_by(self, side: list[Node]) -> set[Value]:
        return {self.sources[v] for node in side for v in node.reads() if v in self.sources}

    def behind(self, nodes: Iterable[Node]) -> Region:
        """The region with these nodes of the first model as its context."""
        read, context = dict.fromkeys(self.sources.values()), list[Node]()
        for node in sorted(nodes, key=lambda node: -node.rank):
            if not read.keys().isdisjoint(node.outputs):
                context.insert(0, node)
                read |= dict.fromkeys(node.reads())
        operands = [v for v in read if v.const is None and v.producer not in context]
        return replace(self, operands=operands, context=context) if context else self

    def unshared(self) -> set[Value]:
        """The constants that only one of the two sides has."""
        ours, theirs = _constants(self.ours, self.partner), _constants(self.theirs, self.value)
        common = {*ours.values()} & {*theirs.values()}
        return {value for value, key in (ours | theirs).items() if key not in common}


def _constants(nodes: list[Node], result: Value) -> dict[Value, Hashable]:
    values = (result, *(value for node in nodes for value in node.reads()))
    return {value: constant_key(value.const) for value in values if value.const is not None}


@dataclass(frozen=True, slots=True)
class _Without:
    """The values of a boundary, less those that equal one of a few. A copy for each region would be slow."""

    boundary: set[Value]
    removed: set[Value | None]
    first: Mapping[Value, Value]

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value in self.boundary and self.first[value] not in self.removed


@dataclass(eq=False)
class Structure:
    """Both models are sorted and inferred, and their inputs have the same names for the same sizes."""

    a: Model
    b: Model
    #: The first model's input for each of the second's.
    inputs: Mapping[Value, Value]
    #: The names of the inputs that are masks, sizes or lengths, which no test makes up for a region.
    controls: Collection[str]
    #: Values of the second model that were wrongly taken for a partner's.
    refused: frozenset[Value] = frozenset()
    #: The shape that each region's own nodes give its value, from the first model's shapes of its operands.
    own_shapes: dict[Value, Shape | None] = field(default_factory=dict, init=False)
    _keys: dict[Region, Hashable] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # A size is judged by what is done with it: two Reshape targets may differ and mean the same.
        sizes = {v for v in _not_from(self.b, self.b.graph.inputs) if _count(v) <= MAX_ELEMENTS}
        self.pairing = pair(self.a, self.b, self.inputs, sizes | self._exact(self.b) | self.refused)
        paired = {*self.pairing.partners.values()}
        boundary = {value for value, first in self.pairing.first.items() if first in paired}
        self.regions = [self._region(value, partner, boundary) for value, partner in self.pairing.claims]
        self._share_shapes()

    @cached_property
    def fixed(self) -> set[Value]:
        """The first model's values that follow from sizes and masks alone."""
        free = [value for value in self.a.graph.inputs if value.name not in self.controls]
        return _not_from(self.a, free)

    @cached_property
    def exact(self) -> set[Value]:
        """The first model's floats that decide a size or an index, and so may not round in another way."""
        return self._exact(self.a)

    @property
    def identical(self) -> int:
        """How many nodes of the second model lie in no region."""
        return len(self.b.graph.nodes) - len({node for region in self.regions for node in region.theirs})

    def _exact(self, model: Model) -> set[Value]:
        found = bookkeeping(model.graph) if not any(n.domain == "aten" for n in model.graph.nodes) else set()
        return found and found - {
            value
            for node in with_nested(inexact_nodes(model, self.controls))
            for value in node.outputs
            if Trait.READS_SHAPE not in record_of(node).traits
        }

    def _region(self, value: Value, partner: Value, boundary: set[Value]) -> Region:
        partners, first = self.pairing.partners, self.pairing.first
        is_own = value.producer and (value not in partners or partners[value] is first.get(partner))
        theirs = cone(value, partners) if is_own else []
        reads = [v for node in theirs for v in node.reads()] if theirs else [value]
        sources = {v: partners[v] for v in reads if v in partners}
        # What the second side computes on its way, as Attention does its cache, the first must compute too.
        own = {partners.get(v) for node in theirs for v in node.outputs} - {*sources.values()}
        ends = _Without(boundary, own, first)
        ours = [] if first.get(partner) in sources.values() else cone(partner, ends)
        reads = [v for node in ours for v in node.reads()] if ours else [partner]
        sources |= {v: first[v] for v in reads if v in ends or (v in first and not v.producer)}
        region = Region(partner, value, ours, theirs, sources, [*dict.fromkeys(sources.values())])
        return self._with_links(region, boundary)

    def _with_links(self, region: Region, boundary: set[Value]) -> Region:
        """One side may read a value that the other computes for itself. Such an operand is not made up."""
        free = {value for value in region.operands if value not in self.fixed}
        ours, theirs = region.read_by(region.ours), region.read_by(region.theirs)
        found: dict[Node, None] = {}
        pending = [
            value for value in region.operands if value in free and (value in ours) != (value in theirs)
        ]
        start = len(pending)
        for index, value in enumerate(pending if len(free) > 1 else ()):
            node = value.producer
            if node and node not in found and len(found) < _LINKS and (index < start or value not in free):
                found[node] = None
                pending += [v for v in node.reads() if v.const is None and v not in self.fixed]
        links = []
        for node in sorted(found, key=lambda node: node.rank):
            if not free.isdisjoint(node.reads()) and not is_random(node) and not is_heavy(node):
                links.append(node)
                free.update(node.outputs)
        # Where the second model has dropped a step that changes nothing, it reads what that step read.
        for value in pending[:start]:
            if value in theirs and not {*region.ours}.isdisjoint(before := cone(value, boundary)):
                links += [node for node in before if node not in links]
        return region.behind(links)

    def _share_shapes(self) -> None:
        """Give each paired value its partner's shape, so that the sizes in a region can be compared."""
        changed = {node for region in self.regions for node in region.theirs}
        for node in self.b.graph.nodes:
            if node in changed:
                infer_node(node, self.b.opset)
            for value in node.outputs:
                if node in changed:
                    self.own_shapes[value] = value.shape
                if (partner := self.pairing.partners.get(value)) and partner.shape is not None:
                    value.shape, value.elements = partner.shape, partner.elements

    def with_context(self, region: Region) -> Region | None:
        """The region behind the cheap nodes that compute its operands, which keep the facts about them."""
        ours, theirs = region.read_by(region.ours), region.read_by(region.theirs)
        context = dict.fromkeys(region.context)
        pending = [*region.operands]
        for value in pending:
            node = value.producer
            if node is None or node in context or len(context) >= _CONTEXT or is_random(node):
                continue
            if value in self.fixed and value.dtype in INTEGERS:  # it keeps its real contents anyway
                continue
            # Tests may never reach a comparison's other side or a long sum's range, so those prove nothing.
            compares = record_of(node).kind is Kind.COMPARISON and value not in self.fixed
            if not (is_heavy(node) or compares or accumulates(node)) or (value in ours) != (value in theirs):
                context[node] = None
                pending += [v for v in node.reads() if v.const is None]
        return region.behind(context) if context.keys() - {*region.context} else None

    def alike(self, regions: Iterable[Region]) -> list[list[Region]]:
        """Group the regions that differ only in their data and in weights that both sides share."""
        groups: dict[Hashable, list[Region]] = {}
        for region in regions:
            if region not in self._keys:
                self._keys[region] = self._key(region)
            groups.setdefault(self._keys[region], []).append(region)
        return [*groups.values()]

    def _key(self, region: Region) -> Hashable:
        own = {value.const for value in region.unshared()}
        weights: dict[Hashable, int] = {}

        def constant(tensor: Tensor) -> Hashable:
            if tensor in own or tensor.size <= (4 if tensor.dtype in FLOATS else MAX_ELEMENTS):
                return constant_key(tensor)
            number = weights.setdefault(constant_key(tensor), len(weights))
            return number, tensor.dtype, tensor.shape, _signs(tensor)

        known: dict[Value, Hashable] = {
            v: v if v in self.fixed or v.shape is None else ("operand", k, v.dtype, v.shape)
            for k, v in enumerate(region.operands)
        }
        found: list[Hashable] = []
        for model, nodes, result in (
            (self.a, region.context, None),
            (self.a, region.ours, region.partner),
            (self.b, region.theirs, region.value),
        ):
            if result is not None:
                known |= {value: known[source] for value, source in region.sources.items()}
            describe = describer(model, known, constant)
            for node in nodes:
                found.append(describe(node))
                known |= {v: (len(found), k) for k, v in enumerate(node.outputs) if v not in known}
            found.append(result and (constant_key(result.const) if result.const else known.get(result)))
        return tuple(found)


def _signs(tensor: Tensor) -> Hashable:
    if tensor.size > _SIGNED or tensor.dtype not in FLOATS:
        return None
    array = tensor.array().astype(np.float64)
    return bool((array < 0).any()), bool(array.all()), bool(np.isfinite(array).all())


def _count(value: Value) -> float:
    sizes = dims.static(value.shape) if value.shape is not None else None
    return math.inf if sizes is None else math.prod(sizes)


def _not_from(model: Model, inputs: Iterable[Value]) -> set[Value]:
    """The values that do not depend on the elements of these inputs, nor on chance."""
    reached, found = {*inputs}, set[Value]()
    for node in model.graph.nodes:
        traits = record_of(node).traits
        reads = node.reads()[: 0 if Trait.READS_SHAPE in traits else 1 if Trait.CONVERTS in traits else None]
        (found if reached.isdisjoint(reads) and not is_random(node) else reached).update(node.outputs)
    return found | {*model.graph.inputs} - reached
