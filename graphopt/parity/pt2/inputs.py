"""Input sets for an exported program: its own samples, and generated ones within its declared ranges."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.formats.pt2.calls import described, is_tensor
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.samples import sample_inputs
from graphopt.graph import dims
from graphopt.graph.dims import Atom
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Port
from graphopt.graph.shapes.evaluation import evaluate
from graphopt.parity.inputs.generator import MAX_BYTES, Generator, Recipe, shapes_of
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.inputs.ranged import Span
from graphopt.parity.inputs.values import Draw
from graphopt.parity.verdict import Feed
from graphopt.runtimes.executor import Executor

#: The sizes that the program was exported with.
AS_EXPORTED = Recipe(batch=-1, length=-1)
#: Candidates for a second size: a factor and an increment for batches, and the same for other dimensions.
_OTHER_SIZES = (1, 1, 1, 3), (1, 1, 2, 0), (1, 1, 1, 0), (2, 0, 2, 0), (1, 0, 2, 0), (1, -1, 1, -1)


class ProgramInputs(Generator):
    """Sizes move by their values at export, so that those which were equal then stay equal."""

    def __init__(
        self, executor: Executor, seed: int, also: Sequence[Port], ranges: Mapping[str, Span]
    ) -> None:
        super().__init__(executor, seed, (), ranges)
        program = self._program = program_of(executor.model)
        self._ports, self._also = executor.inputs, also
        names = {port.name for port in self._ports}
        self._inputs = [value for value in executor.model.graph.inputs if value.name in names]
        shapes = [value.shape or () for value in self._inputs]
        #: The inputs that are sizes themselves.
        self._numbers = {
            value.name: program.symbols.read(found.json)
            for value in self._inputs
            if value.dtype is DType.INT64 and not is_tensor(value) and (found := described(value))
        }
        every = [*(size for shape in shapes for size in shape), *self._numbers.values()]
        self._atoms = sorted(dims.atoms(every), key=lambda atom: str(atom.args))
        self._batches = {self._hint(a) for shape in shapes if len(shape) > 1 for a in dims.atoms(shape[:1])}
        self._fixed = {
            self._hint(size.atom): other
            for shape, port in zip(shapes, also, strict=False)
            for size, other in zip(shape, port.shape or (), strict=False)
            if isinstance(size, dims.Sym) and size.atom and isinstance(other, int) and other > 0
        }

    def samples(self) -> list[Feed]:
        kinds = [kind for kind, _ in self._program.specs("input") if kind in ("user_input", "constant_input")]
        samples, names = sample_inputs(self._program), [port.name for port in self._ports]
        if samples is None or len(samples) != len(kinds) or kinds.count("user_input") != len(names):
            return []
        passed = (sample for kind, sample in zip(kinds, samples, strict=True) if kind == "user_input")
        try:
            feed = given_feed(dict(zip(names, passed, strict=True)), self._ports)
            for port, array in zip(self._also, feed.values(), strict=False):
                given_feed({port.name: array}, [port])  # the second model may fix other sizes
        except UsageError:
            return []
        return [feed]

    @property
    def is_dynamic(self) -> bool:
        return any(self._hint(atom) not in self._fixed for atom in self._atoms)

    def sizes_of(self, feed: Feed) -> object:
        return shapes_of(feed), *(int(feed[name]) for name in self._numbers)

    def attempts(
        self, recipe: Recipe, turn: int, first: Recipe | None = None
    ) -> Iterator[tuple[Recipe, Feed]]:
        """The first set has the exported sizes. Guards may rule out other sizes, which only a run shows."""
        if first is None:
            yield AS_EXPORTED, self.feed(AS_EXPORTED, turn)
            # Labelled as the plain recipe, these are tried only after an error, and so never hide a NaN.
            yield AS_EXPORTED, self.feed(replace(AS_EXPORTED, conservative=True), turn)
        for scale in _OTHER_SIZES if first and self.is_dynamic else ():
            sizes = {}
            for atom in self._atoms:
                factor, step = scale[:2] if self._hint(atom) in self._batches else scale[2:]
                sizes[atom] = max(2, self._hint(atom) * factor + step)
            with suppress(CannotVerifyError):
                yield AS_EXPORTED, self._feed(sizes, turn, False)

    def feed(self, recipe: Recipe, turn: int, loose: bool = False) -> Feed:
        sizes = {atom: self._hint(atom) for atom in self._atoms}
        if recipe.batch == 0:
            raise CannotVerifyError("an exported program assumes that no dynamic size is 0")
        if recipe.batch > 0:
            wanted = {True: recipe.batch, False: recipe.length}
            sizes = {atom: max(2, wanted[hint in self._batches]) for atom, hint in sizes.items()}
        return self._feed(sizes | self.atoms_of(recipe, self._inputs), turn, recipe.conservative)

    def _hint(self, atom: Atom) -> int:
        """Return the size that a symbol had at export."""
        return self._program.symbols.hints.get(str(atom.args[0]), 2) if atom.args else 2

    def _feed(self, wished: dict[Atom, int], turn: int, conservative: bool) -> Feed:
        sizes = {}
        for atom, size in wished.items():
            bounds = (
                self._program.document["range_constraints"].get(str(atom.args[0]), {}) if atom.args else {}
            )
            low, high = bounds.get("min_val") or 0, bounds.get("max_val")
            sizes[atom] = self._fixed.get(
                self._hint(atom), max(low, size if high is None else min(size, high))
            )
        draw = Draw(
            np.random.default_rng([abs(self.seed), turn]), sizes, turn, conservative, self.large, None
        )
        feed, total = {}, 0.0
        for value in self._inputs:
            shape = [evaluate(size, sizes) for size in value.shape or ()]
            total += math.prod(size or 1 for size in shape) * max(value.dtype.bits // 8, 4)
            if not value.dtype or not total <= MAX_BYTES or len(shape) > 32 or min(shape, default=0) < 0:
                raise CannotVerifyError(
                    f"the input {value.name!r} cannot be made up within the limit of {MAX_BYTES >> 30} GiB"
                )
            if value.name in self._numbers:
                feed[value.name] = np.array(evaluate(self._numbers[value.name], sizes)).astype(np.int64)
            else:
                feed[value.name] = self._values(value.name, value.dtype, (*map(int, shape),), draw)
        return feed
