"""The executor for onnxruntime."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import Array
from graphopt.graph.ir import Model, Port, Value
from graphopt.runtimes import instrument
from graphopt.runtimes.executor import Executor, T
from graphopt.runtimes.session import Program
from graphopt.runtimes.settings import Feed
from graphopt.runtimes.stepper import Stepper, key, prepared
from graphopt.runtimes.worker import Worker


@dataclass(eq=False)
class OrtExecutor(Executor):
    name = "onnxruntime"

    #: Whether each half-precision node rounds its result.
    rounded: bool = True
    _program: Program | None = field(default=None, init=False)

    def run(self, feed: Feed) -> dict[str, Any]:
        self._program = self._program or self.runtime.compile(self.model, rounded=self.rounded)
        return self.runtime.run(self._program, feed, [port.name for port, _ in self.outputs])

    def observe(self, feed: Feed, names: Sequence[str], reduce: Callable[[Array], Any]) -> tuple[Feed, Feed]:
        # Later runs use this program too, which spares loading the model twice.
        self._program = self.runtime.compile(self.model, names, rounded=self.rounded)
        self.runtime.load(self._program)
        outputs = [port.name for port, _ in self.outputs]
        return self.runtime.call(_run_and_reduce, dict(feed), outputs, names, reduce)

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
        return model, found

    def perturbed(self, seed: int, exact: Collection[str]) -> Executor:
        return replace(self, model=instrument.perturbed(self.model, seed, exact))

    def unrounded(self) -> Executor:
        return replace(self, rounded=False)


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
