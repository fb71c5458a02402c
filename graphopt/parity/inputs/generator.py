"""Propose input sets for a model, the most revealing first. Only a run shows which of them are valid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphopt.errors import CannotVerifyError
from graphopt.graph.dims import Atom, Sym, atoms
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Port, Value
from graphopt.parity.inputs.given import is_optional
from graphopt.parity.inputs.ranged import Span, clipped, spread
from graphopt.parity.inputs.roles import Role, role_of
from graphopt.parity.inputs.sizes import Sizes, dimensions_of
from graphopt.parity.inputs.values import Draw, values_for
from graphopt.parity.verdict import Feed
from graphopt.runtimes.executor import Executor

#: The most bytes in one generated input set.
MAX_BYTES = 1 << 30
#: A signal gets more than a few frames only while it stays this short.
_SAMPLES = 1024
# Up to these, a run costs so little that many more input sets are tried.
_SMALL_WEIGHTS, _SMALL_NODES, _SMALL_INPUTS = 8 << 20, 1500, 1 << 17


@dataclass(frozen=True, slots=True)
class Recipe:
    batch: int
    length: int
    #: What each further length or batch adds, so that two dimensions are not equal by chance.
    spread: int = 2
    batch_spread: int = 0
    #: The size of dimensions that windows slide along, if not a few strides.
    extent: int | None = None
    #: Give token inputs one step, as a decoder with a cache takes them.
    one_step: bool = False
    #: Make a mask as long as the tokens and the cache together.
    long_mask: bool = False
    #: Keep to values that nearly any model takes: small, positive and unpadded.
    conservative: bool = False
    #: The rank of an input that declares none.
    rank: int = 2
    #: Take a declared size of 0 at its word.
    zeros: bool = False
    #: Sizes that must hold: an input's name, an axis and its size.
    pins: tuple[tuple[str, int, int], ...] = ()


#: What to change, in this order, when a model refuses its inputs. Many exporters declare a size as dynamic
#: that the graph then fixes in ways that inference cannot see, so the usual sizes of images, spectrograms and
#: seconds of audio come last.
_FALLBACKS: tuple[dict[str, int], ...] = (
    {},
    {"long_mask": True},
    {"spread": 0},
    {"one_step": True, "long_mask": True},
    {"one_step": True, "spread": 0},
    {"zeros": True},
    {"batch": 1},
    {"batch": 1, "one_step": True, "long_mask": True},
    {"batch": 1, "spread": 0, "conservative": True},
    *({"spread": 0, "length": n, "extent": n} for n in (16, 64, 224, 256, 384, 512)),
    *({"spread": 0, "rank": rank} for rank in (1, 3, 4, 0)),
    *(
        {"batch": 1, "spread": 0, "length": n, "extent": n, "conservative": True}
        for n in (1, 2, 3, 4, 128, 640)
    ),
    *({"batch": 1, "extent": n} for n in (1024, 3000, 16000)),
)


class Generator:
    """`also` are the same ports in a second model, whose static sizes the inputs must have too."""

    def __init__(
        self, executor: Executor, seed: int, also: Sequence[Port], ranges: Mapping[str, Span]
    ) -> None:
        infer(model := executor.model.clone())
        self.seed, self.ranges = seed, ranges
        self.ports = dict(zip(model.graph.inputs, model.graph.input_ports, strict=True))
        self.fed = [value for value, port in self.ports.items() if port.default is None]
        self.roles = {value.name: role_of(value, model) for value in self.fed}
        self.dimensions = dimensions_of(model)
        self.pinned: dict[Atom, int] = {}
        shapes = {port.name: port.shape for port in also}
        for value in self.fed:
            for dim, size in zip(value.shape or (), shapes.get(value.name) or (), strict=False):
                if isinstance(dim, Sym) and dim.atom and isinstance(size, int) and size > 0:
                    self.pinned[dim.atom] = size
        self._other_shapes = shapes
        weights = sum(value.const.nbytes for value in model.constants() if value.const)
        weights += sum(port.default.nbytes for port in self.ports.values() if port.default)
        static = sum(math.prod(d for d in v.shape or () if isinstance(d, int)) for v in self.fed)
        self.large = weights > _SMALL_WEIGHTS or len(model.graph.nodes) > _SMALL_NODES
        self._static = static
        self.cheap = not self.large and static <= _SMALL_INPUTS

    @property
    def is_costly(self) -> bool:
        """Whether a run takes long even at the smallest sizes, as that of an image or audio model does."""
        return self.large and (self.dimensions.stride > 1 or self._static > _SMALL_INPUTS)

    def samples(self) -> list[Feed]:
        """Return the input sets that the file itself holds."""
        return []

    @property
    def is_dynamic(self) -> bool:
        return bool(self.dimensions.kinds.keys() - self.pinned.keys())

    def sizes_of(self, feed: Feed) -> object:
        """Return something that is equal for two input sets only if they have the same sizes."""
        return shapes_of(feed)

    def attempts(
        self, recipe: Recipe, turn: int, first: Recipe | None = None
    ) -> Iterator[tuple[Recipe, Feed]]:
        """Yield the recipe and its fallbacks, without repeats; or, given a `first` that ran, ones like it."""
        recipes = [replace(recipe, **changes) for changes in _FALLBACKS]  # type: ignore[arg-type]
        if first is not None:
            alike = replace(first, batch=recipe.batch, length=recipe.length)
            recipes = [alike, replace(alike, length=first.length), replace(alike, batch=first.batch)]
            recipes += [replace(first, length=2 * first.length), first]
        seen = set()
        for index, candidate in enumerate(recipes):
            try:
                feed = self.feed(candidate, turn)
            except CannotVerifyError:
                if index == 0 and first is None:
                    raise
                continue
            if (key := (candidate.conservative, shapes_of(feed))) not in seen:
                seen.add(key)
                yield candidate, feed

    def feed(self, recipe: Recipe, turn: int, loose: bool = False) -> Feed:
        """With `loose`, the recipe's sizes stand even where the graph seems to ask for others."""
        sizes = self._sizes(recipe, turn, loose)
        lengths = [size for atom, size in sizes.items() if self.dimensions.kinds[atom] != "batch"]
        rng = np.random.default_rng([abs(self.seed), turn])
        draw = Draw(rng, sizes, turn, recipe.conservative, self.large, min(lengths, default=None))
        feed, total = {}, 0
        for value in self.fed:
            port = _held(self.ports[value])
            dtype = port.dtype or port.item
            if is_optional(self.ports[value]) and (turn % 2 or not dtype):
                continue
            if not dtype:
                raise CannotVerifyError(f"graphopt cannot make up a value for the input {port.name!r}")
            declared = port.shape if port.shape is not None else self._other_shapes.get(port.name)
            if value.shape is not None and declared is not None:
                shape = tuple(
                    0 if d == 0 and recipe.zeros else sizes[s.atom] if isinstance(s, Sym) and s.atom else d
                    for d, s in zip(declared, value.shape, strict=True)
                )
            else:
                free = (None,) * recipe.rank if declared is None else declared
                shape = tuple(d if isinstance(d, int) and d > 0 else recipe.length for d in free)
            concrete = tuple(int(d or 0) for d in shape)
            total += math.prod(d or 1 for d in concrete) * max(dtype.bits // 8, 4)
            if total > MAX_BYTES or len(concrete) > 32:
                raise CannotVerifyError(
                    f"the input {port.name!r} of shape {list(concrete)} passes the limit of "
                    f"{MAX_BYTES >> 30} GiB for generated inputs"
                )
            made = [self._values(value.name, dtype, concrete, draw) for _ in range(3 if port.item else 1)]
            feed[port.name] = made if port.item else made[0]
        return feed

    def _values(self, name: str, dtype: DType, shape: tuple[int, ...], draw: Draw) -> Array:
        values = values_for(dtype, shape, self.role(name), draw)
        if name not in self.ranges:
            return values
        if draw.conservative or name not in self.free_ranges or "mask" in self.role(name).uses:
            return clipped(values, self.ranges[name], values.dtype)
        return spread(values, self.ranges[name], draw.turn, draw.rng)

    @property
    def free_ranges(self) -> dict[str, Span]:
        """The ranges of the inputs that decide no size, and so can take any of their values at no cost."""
        deciding = {"size", "sizing", "length"}
        return {name: span for name, span in self.ranges.items() if not self.role(name).uses & deciding}

    def _sizes(self, recipe: Recipe, turn: int, loose: bool) -> Sizes:
        kinds, stride = self.dimensions.kinds, self.dimensions.stride
        sizes: Sizes = {}
        for kind, start, step in (
            ("batch", recipe.batch, recipe.batch_spread),
            ("length", recipe.length, recipe.spread),
            # Whole strides, so that a decoder's steps up meet its encoder's steps down.
            ("extent", recipe.extent or stride * (max(2, 16 // stride) + turn % 3), 0),
        ):
            members = [atom for atom in kinds if kinds[atom] == kind]
            sizes |= {atom: max(start + step * (k % 4), min(start, 1)) for k, atom in enumerate(members)}
        if not recipe.extent and recipe.spread:  # height and width differ
            for value in self.fed:
                extents = [d.atom for d in value.shape or () if isinstance(d, Sym) and d.atom in sizes]
                if (
                    len(extents) > 1
                    and extents[-1]
                    and [kinds[a] for a in extents[-2:] if a] == ["extent"] * 2
                ):
                    sizes[extents[-1]] = stride * (max(2, 16 // stride) + turn % 3 + 1)
                elif extents and extents[-1] and kinds[extents[-1]] == "extent":  # a signal needs more frames
                    sizes[extents[-1]] = stride * min(
                        recipe.length + 1, max(2 + turn % 3, _SAMPLES // stride)
                    )
        tokens, masks = self._lengths("index"), self._lengths("mask")
        fixed = dict.fromkeys(tokens, 1) if recipe.one_step else {}
        if recipe.long_mask and (
            caches := [a for a in sizes if kinds[a] == "length" and a not in tokens | masks]
        ):
            step = min(((sizes | fixed)[atom] for atom in tokens), default=1)
            sizes |= dict.fromkeys(caches, recipe.length + recipe.spread)
            sizes |= dict.fromkeys(masks - tokens, recipe.length + recipe.spread + step)
        pinned = self.atoms_of(recipe, self.fed)
        if recipe.long_mask and 0 in pinned.values():  # with an empty cache, a mask covers the tokens alone
            sizes |= dict.fromkeys(masks - tokens, min(((sizes | fixed)[atom] for atom in tokens), default=1))
        if loose:
            return sizes | self.pinned
        return self.dimensions.solve(sizes, fixed | pinned | self.pinned, masks - tokens)

    @staticmethod
    def atoms_of(recipe: Recipe, inputs: Sequence[Value]) -> Sizes:
        """The recipe's pins, by the symbols of these inputs."""
        shapes = {value.name: value.shape or () for value in inputs}
        found = ((d, size) for name, axis, size in recipe.pins for d in shapes.get(name, ())[axis : axis + 1])
        return {dim.atom: size for dim, size in found if isinstance(dim, Sym) and dim.atom}

    def _lengths(self, use: str) -> set[Atom]:
        found = atoms(d for v in self.fed if use in self.roles[v.name].uses for d in v.shape or ())
        return {atom for atom in found if self.dimensions.kinds.get(atom) != "batch"}

    def role(self, name: str) -> Role:
        return self.roles.get(name) or Role()


def elements_in(feed: Feed) -> int:
    return sum(value.size for value in feed.values() if isinstance(value, np.ndarray))


def shapes_of(feed: Feed) -> tuple[tuple[int, ...], ...]:
    return tuple(np.shape(value) for value in feed.values())


def _held(port: Port) -> Port:
    """The port with the type and shape of the tensors that an optional or a sequence holds."""
    kind = getattr(port.source, "type", None)
    if port.dtype or kind is None:
        return port
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if listed := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    tensor = kind.tensor_type
    shape = tuple(d.dim_value or None for d in tensor.shape.dim) if tensor.HasField("shape") else None
    dtype = DType.from_code(tensor.elem_type)
    return Port(port.name, shape=shape, item=dtype) if listed else Port(port.name, dtype, shape)
