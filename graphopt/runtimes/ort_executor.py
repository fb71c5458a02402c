"""The executor for onnxruntime."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, NATIVE, Array, DType
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.tensor import Tensor
from graphopt.runtimes import instrument
from graphopt.runtimes.executor import Executor, Part, Runner, Steps, T, key
from graphopt.runtimes.session import Program, Session
from graphopt.runtimes.settings import Feed
from graphopt.runtimes.stepper import Stepper, extract, prepared
from graphopt.runtimes.worker import Worker, thread_count

#: The bytes of weights above which a model is run in pieces.
HUGE = 3 << 28


@dataclass(eq=False)
class OrtExecutor(Executor):
    name = "onnxruntime"
    has_traps = True

    #: Whether each half-precision node rounds its result.
    rounded: bool = True
    _program: Program | None = field(default=None, init=False)

    def run(self, feed: Feed) -> dict[str, Any]:
        if self._in_pieces:
            return dict(self._run_in_pieces(feed, (), np.asarray)[0])
        self._program = self._program or self.runtime.compile(self.model, rounded=self.rounded)
        return self.runtime.run(self._program, feed, [port.name for port, _ in self.outputs])

    def observe(self, feed: Feed, names: Sequence[str], reduce: Callable[[Array], Any]) -> tuple[Feed, Feed]:
        if self._in_pieces:
            return self._run_in_pieces(feed, names, reduce)
        # Later runs use this program too, which spares loading the model twice.
        self._program = self.runtime.compile(self.model, names, rounded=self.rounded)
        self.runtime.load(self._program)
        outputs = [port.name for port, _ in self.outputs]
        return self.runtime.call(_run_and_reduce, dict(feed), outputs, names, reduce)

    @cached_property
    def _in_pieces(self) -> bool:
        return is_huge(self.model)

    def _run_in_pieces(
        self, feed: Feed, names: Sequence[str], reduce: Callable[[Array], Any]
    ) -> tuple[Feed, Feed]:
        self.runtime.runs += 1
        model = prepared(self.model, feed)
        ports = {
            port.name: value
            for port, value in zip(model.graph.output_ports, model.graph.outputs, strict=True)
        }
        for name, value in ports.items():  # an output that is a constant needs a node to compute it
            if value.const is not None:
                ports[name] = model.graph.add("Identity", [value]).output
        inner = {v.name: v for node in model.graph.nodes for v in node.outputs if v.name in names}
        stepper = Stepper(model, [feed], self.runtime, rounded=self.rounded)
        for _ in stepper.steps({*ports.values(), *inner.values()}):
            if stepper.broken:
                raise next(iter(stepper.broken.values()))
        outputs, observed = ({name: key(value) for name, value in found.items()} for found in (ports, inner))
        return self.runtime.call(_fetch, outputs, observed, reduce)

    def steps(self, model: Model, feeds: Sequence[Feed], stub: bool) -> Steps:
        return Stepper(model, feeds, self.runtime, stub)

    def part(
        self,
        model: Model,
        nodes: Sequence[Node],
        results: Sequence[Value],
        sources: Mapping[Value, Port],
        noisy_except: Container[Value] | None = None,
        trap: Graph | None = None,
    ) -> Part:
        # After a conversion, one operand may be read in two types.
        typed = {value: replace(port, name=f"{port.name} {port.dtype}") for value, port in sources.items()}
        copies: dict[Value, Value] = {}
        laid = (
            trap.add("Gather", [constant(Tensor.of([0], DType.INT64)), constant(Tensor.of(9, DType.INT64))])
            if trap
            else None
        )
        if laid:
            laid.name = "graphopt trap"
        piece = extract(model, nodes, results, typed, copies)
        if laid:
            laid.graph.remove(laid)
        if noisy_except is not None:
            instrument.infer_types(piece)
            instrument.add_noise(piece, {copy for value, copy in copies.items() if value in noisy_except})
        inputs = {port.name: (port.name.partition(" ")[0], port.dtype) for port in piece.graph.input_ports}
        return partial(
            _open_part,
            self.runtime.compile(piece, rounded=self.rounded),
            inputs,
            self.runtime.settings.provider,
            self.runtime.settings.custom_ops,
        )

    def capture(self, feed: Feed, values: Sequence[Value], reduce: Callable[[Array], T]) -> list[T]:
        """Run a copy of the model that stops at the values, so they need no names."""
        copies: dict[Value, Value] = {}
        part = self.model.clone(copies)
        names = [f"graphopt captured {index}" for index in range(len(values))]
        part.graph.set_outputs([(copies[v], Port(n, v.dtype)) for v, n in zip(values, names, strict=True)])
        for node in reversed([*part.graph.nodes]):
            if not any(value.uses for value in node.outputs):
                part.graph.remove(node)
        try:
            self.runtime.load(self.runtime.compile(part))
            return [*self.runtime.call(_run_and_reduce, dict(feed), [], names, reduce)[1].values()]
        finally:
            self.runtime.unload()

    def measure(
        self, feeds: Sequence[Feed], reduce: Callable[[Array], T], partial: bool = False
    ) -> tuple[Model, dict[Value, list[T]]]:
        model = prepared(self.model, feeds[0])
        count, found = Stepper(model, feeds, self.runtime).feeds_at_once(), defaultdict[Value, list[T]](list)
        for start in range(0, len(feeds), count):
            for value, each in self._reduced(model, feeds[start : start + count], reduce, partial).items():
                found[value] += each
        return model, {value: each for value, each in found.items() if len(each) == len(feeds)}

    def _reduced(
        self, model: Model, feeds: Sequence[Feed], reduce: Callable[[Array], T], partial: bool
    ) -> dict[Value, list[T]]:
        stepper, fresh = Stepper(model, feeds, self.runtime), [*model.graph.inputs]
        wanted = {*fresh, *(value for node in model.graph.nodes for value in node.outputs)}
        found: dict[Value, list[T]] = {}
        for nodes in stepper.steps(wanted):
            fresh += [value for node in nodes for value in node.outputs]
            reduced = self.runtime.call(_reduce_kept, [*map(key, fresh)], reduce)
            found |= {value: each for value, each in zip(fresh, reduced, strict=True) if each}
            wanted.difference_update(fresh)
            fresh = []
        if stepper.broken and not partial:
            raise next(iter(stepper.broken.values()))
        return found

    def perturbed(self, seed: int, exact: Collection[str]) -> Executor:
        return replace(self, model=instrument.perturbed(self.model, seed, exact))

    def unrounded(self) -> Executor:
        return replace(self, rounded=False)


def is_huge(model: Model) -> bool:
    """Whether the model is run in pieces, so that only some of its weights are in memory at a time."""
    defaults = (port.default.nbytes for port in model.graph.input_ports if port.default)
    return sum(value.const.nbytes for value in model.constants() if value.const) + sum(defaults) > HUGE


def _open_part(
    program: Program, inputs: dict[str, tuple[str, DType]], provider: str | None, custom_ops: tuple[Path, ...]
) -> Runner:
    session = Session(program, provider, custom_ops, thread_count())

    def run(values: Feed) -> dict[str, Any]:
        with np.errstate(over="ignore"):
            return session.run(
                {
                    name: values[source].astype(dtype.numpy, copy=False)
                    if dtype in FLOATS & NATIVE
                    else values[source]
                    for name, (source, dtype) in inputs.items()
                    if source in values
                }
            )

    return run


def _fetch(
    worker: Worker, outputs: dict[str, str], inner: dict[str, str], reduce: Callable[[Array], Any]
) -> tuple[Feed, Feed]:
    values = worker.values.pop()
    return {name: values.get(k) for name, k in outputs.items()}, {
        n: reduce(values[k]) for n, k in inner.items()
    }


def _run_and_reduce(
    worker: Worker, feed: Feed, outputs: Sequence[str], names: Sequence[str], reduce: Callable[[Array], Any]
) -> tuple[Feed, Feed]:
    results = worker.run(feed, [*outputs, *names])
    return {name: results[name] for name in outputs}, {name: reduce(results[name]) for name in names}


def _reduce_kept(worker: Worker, names: list[str], reduce: Callable[[Array], Any]) -> list[list[Any]]:
    def is_real(array: object) -> bool:
        return isinstance(array, np.ndarray) and array.dtype.kind not in "OSUc"

    kept = ([values.get(name) for values in worker.values] for name in names)
    return [[*map(reduce, arrays)] if all(map(is_real, arrays)) else [] for arrays in kept]  # type: ignore[arg-type]


EXECUTOR = OrtExecutor
