"""Input sets for an exported program: its own samples, and generated ones within its declared ranges."""

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from graphopt.errors import CannotVerifyError, UsageError
from graphopt.formats.pt2.calls import described, is_tensor, names_in
from graphopt.formats.pt2.program import program_of
from graphopt.formats.pt2.samples import sample_inputs
from graphopt.formats.pt2.symbols import declared
from graphopt.graph import dims
from graphopt.graph.dims import Atom, Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Model, Port, Value
from graphopt.parity.inputs.generator import MAX_BYTES, Generator, Recipe
from graphopt.parity.inputs.given import given_feed
from graphopt.parity.inputs.sizes import evaluate
from graphopt.parity.inputs.values import Draw, values_for
from graphopt.parity.verdict import Feed

#: The sizes that the program was exported with.
AS_EXPORTED = Recipe(batch=-1, length=-1)


def user_inputs(model: Model) -> list[Value]:
    """The tensors and sizes that a caller passes, in order."""
    specs = program_of(model).specs("input")
    names = {name for kind, spec in specs if kind == "user_input" for name in names_in(spec)}
    return [value for value in model.graph.inputs if value.name in names]


def user_ports(model: Model) -> list[Port]:
    return [Port(value.name, value.dtype, declared(value.shape)) for value in user_inputs(model)]


def user_feed(source: Path | Feed, model: Model) -> Feed:
    """The user's input set, in the program's order. Raises `UsageError` if it does not fit.

    torch makes up many input names, so a set that uses none of them is taken in its own order.
    """
    ports = user_ports(model)
    names = [*source] if isinstance(source, Mapping) else []
    if not isinstance(source, Mapping):
        with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(source) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    by_position = len({*names}) == len(names) == len(ports) and not {*names} & {port.name for port in ports}
    expected = [replace(p, name=name) for p, name in zip(ports, names, strict=True)] if by_position else ports
    given = given_feed(source, expected)
    return {port.name: given[known.name] for port, known in zip(ports, expected, strict=True)}


def sample_feed(model: Model) -> Feed | None:
    kinds = [kind for kind, _ in program_of(model).specs("input") if kind in ("user_input", "constant_input")]
    samples, ports = sample_inputs(program_of(model)), user_ports(model)
    if samples is None or len(samples) != len(kinds) or kinds.count("user_input") != len(ports):
        return None
    passed = (sample for kind, sample in zip(kinds, samples, strict=True) if kind == "user_input")
    try:
        return given_feed({port.name: sample for port, sample in zip(ports, passed, strict=True)}, ports)
    except UsageError:
        return None


class ProgramInputs(Generator):
    """Sizes move by their values at export, so that those which were equal then stay equal."""

    def __init__(self, model: Model, outline: Model, seed: int, also: Sequence[Port] = ()) -> None:
        """`outline` is the model's sketch, and `also` are a second model's inputs, in the same order."""
        super().__init__(outline, seed)
        program = program_of(model)
        self._inputs, self._hints = user_inputs(model), program.symbols.hints
        self._ranges = program.document["range_constraints"]
        self._shapes: dict[str, Shape] = {value.name: value.shape or () for value in self._inputs}
        self._numbers = {
            value.name: program.symbols.read(found.json)
            for value in self._inputs
            if value.dtype is DType.INT64 and not is_tensor(value) and (found := described(value))
        }
        every = [*(size for shape in self._shapes.values() for size in shape), *self._numbers.values()]
        self._atoms = sorted(dims.atoms(every), key=lambda atom: str(atom.args))
        self._batches = {
            self._hint(a) for s in self._shapes.values() if len(s) > 1 for a in dims.atoms(s[:1])
        }
        self._fixed = {
            self._hint(size.atom): other
            for value, port in zip(self._inputs, also, strict=False)
            for size, other in zip(value.shape or (), port.shape or (), strict=False)
            if isinstance(size, dims.Sym) and size.atom and isinstance(other, int) and other > 0
        }

    @property
    def is_dynamic(self) -> bool:
        return any(self._hint(atom) not in self._fixed for atom in self._atoms)

    def other_sizes(self) -> Iterator[Feed]:
        """Candidates for a second size. Guards may rule some out, which only a run shows."""
        for scale in ((1, 1, 1, 3), (1, 1, 2, 0), (1, 1, 1, 0), (2, 0, 2, 0), (1, 0, 2, 0), (1, -1, 1, -1)):
            sizes = {}
            for atom in self._atoms:
                factor, step = scale[:2] if self._hint(atom) in self._batches else scale[2:]
                sizes[atom] = max(2, self._hint(atom) * factor + step)
            try:
                yield self._feed(sizes, 1, False)
            except CannotVerifyError:
                continue

    def feed(self, recipe: Recipe, turn: int, loose: bool = False) -> Feed:
        sizes = {atom: self._hint(atom) for atom in self._atoms}
        if recipe.batch == 0:
            raise CannotVerifyError("an exported program assumes that no dynamic size is 0")
        if recipe.batch > 0:
            wanted = {True: recipe.batch, False: recipe.length}
            sizes = {atom: max(2, wanted[hint in self._batches]) for atom, hint in sizes.items()}
        return self._feed(sizes, turn, recipe.timid)

    def _hint(self, atom: Atom) -> int:
        return self._hints.get(str(atom.args[0]), 2) if atom.args else 2

    def _feed(self, wished: dict[Atom, int], turn: int, timid: bool) -> Feed:
        sizes = {}
        for atom, size in wished.items():
            bounds = self._ranges.get(str(atom.args[0]), {}) if atom.args else {}
            low, high = bounds.get("min_val") or 0, bounds.get("max_val")
            sizes[atom] = self._fixed.get(
                self._hint(atom), max(low, size if high is None else min(size, high))
            )
        draw = Draw(np.random.default_rng([abs(self.seed), turn]), sizes, turn, timid, self.large, None)
        feed, total = {}, 0.0
        for value in self._inputs:
            shape = [evaluate(size, sizes) for size in self._shapes[value.name]]
            total += math.prod(size or 1 for size in shape) * max(value.dtype.bits // 8, 4)
            if not value.dtype or not total <= MAX_BYTES or len(shape) > 32 or min(shape, default=0) < 0:
                raise CannotVerifyError(
                    f"the input {value.name!r} cannot be made up within the limit of {MAX_BYTES >> 30} GiB"
                )
            if value.name in self._numbers:
                feed[value.name] = np.array(evaluate(self._numbers[value.name], sizes)).astype(np.int64)
            else:
                feed[value.name] = values_for(value.dtype, (*map(int, shape),), self.role(value.name), draw)
        return feed
