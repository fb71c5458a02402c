"""Run a model a chunk of nodes at a time, with its values kept in the worker.

That reaches every value in bounded memory, and gets past a node that onnxruntime cannot run.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.graph.dims import Sym
from graphopt.graph.dtypes import NATIVE, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.shapes.evaluation import evaluate
from graphopt.runtimes.executor import key
from graphopt.runtimes.runtime import CrashError, Runtime
from graphopt.runtimes.session import RunError
from graphopt.runtimes.settings import Feed
from graphopt.runtimes.worker import Worker

#: The most nodes in a chunk, and the most bytes of weights and kept values.
_CHUNK_NODES, _CHUNK_BYTES = 400, 256 << 20
#: The bytes that a value is assumed to take when its shape depends on data.
_UNKNOWN_BYTES = 2 << 20


def prepared(model: Model, fed: Container[str]) -> Model:
    """An inferred copy, in which each default that is not overridden is a constant."""
    infer(model := with_defaults(model, fed))
    return model


def with_defaults(model: Model, fed: Container[str]) -> Model:
    model = model.clone()
    for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True):
        if port.default is not None and port.name not in fed:
            value.replace_with(constant(port.default, port.name))
    return model


def extract(
    model: Model,
    nodes: Iterable[Node],
    results: Iterable[Value],
    sources: Mapping[Value, Port],
    copies: dict[Value, Value] | None = None,
) -> Model:
    """A model of sorted nodes, which read each value in `sources` from that input even if they compute it."""
    graph, copies = Graph(), {} if copies is None else copies
    graph.source = model.graph.source
    inputs: dict[str, Value] = {}
    computed: dict[Value, Value] = {}
    for node in nodes:
        for value in node.reads():
            if port := sources.get(value):
                copies[value] = inputs.get(port.name) or inputs.setdefault(port.name, graph.add_input(port))
            elif value not in copies and _is_sparse(value, model):
                graph.pin(copies.setdefault(value, Value(value.name)))
        computed |= zip(node.outputs, graph.copy_nodes([node], copies)[0].outputs, strict=True)
    for value in results:
        graph.add_output(computed[value] if value.const is None else constant(value.const), Port(key(value)))
    return replace(model, graph=graph)


class Stepper:
    """`model` comes from `prepared`. With `stub`, a node that cannot run gets made-up results."""

    def __init__(
        self, model: Model, feeds: Sequence[Feed], runtime: Runtime, stub: bool = False, rounded: bool = True
    ) -> None:
        self.rounded = rounded
        self.model, self.feeds, self.runtime, self.stub = model, feeds, runtime, stub
        #: The values that have been computed, each declared with its type.
        self.ready: dict[Value, Port] = {}
        #: The nodes that could not run, and why.
        self.broken: dict[Node, RunError] = {}
        self._sizes: dict[Any, int] = {}
        for value, port in zip(model.graph.inputs, model.graph.input_ports, strict=True):
            if port.default is None or port.name in feeds[0]:
                self.ready[value] = replace(port, name=key(value), default=None)
            for feed in feeds if port.dtype else ():
                for dim, size in zip(value.shape or (), np.shape(feed.get(port.name, ())), strict=False):
                    if isinstance(dim, Sym):
                        self._sizes[dim.atom] = max(size, self._sizes.get(dim.atom, 0))

    def steps(self, wanted: set[Value]) -> Iterator[list[Node]]:
        """Run and yield each chunk. A value stays in the worker for as long as it is in `wanted`."""
        nodes, needed = [], {*wanted}
        for node in reversed(self.model.graph.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(node.reads())
        nodes.reverse()
        last_read = {value: k for k, node in enumerate(nodes) for value in node.reads()}
        live = {*self.ready}
        inputs = self.model.graph.inputs
        self.runtime.call(_start, [{key(v): f[v.name] for v in inputs if v.name in f} for f in self.feeds])
        start = 0
        while start < max(len(nodes), 1):
            end, room = start, float(_CHUNK_BYTES)
            while end < min(len(nodes), start + _CHUNK_NODES) and room > 0:
                room -= sum(self._bytes(value) for value in nodes[end].outputs if value in wanted)
                # A weight counts twice, since a node may cast or transpose it.
                room -= 2 * sum(value.const.nbytes for value in nodes[end].reads() if value.const)
                end += 1
            made = [value for node in nodes[start:end] for value in node.outputs]
            self._run(nodes[start:end], wanted, {value for value in made if last_read.get(value, -1) >= end})
            self.runtime.unload()
            yield nodes[start:end]
            live = {value for value in (*live, *made) if value in wanted or last_read.get(value, -1) >= end}
            self.runtime.call(_retain, {*map(key, live)})
            start = max(end, 1)
        self.runtime.unload()

    def feeds_at_once(self) -> int:
        """How many of the feeds can go together, so that no one value fills a chunk."""
        values = (value for node in self.model.graph.nodes for value in node.outputs)
        largest = max(map(self._bytes, values), default=0) / len(self.feeds)
        return max(int(_CHUNK_BYTES / 2 / max(largest, 1)), 1)

    def _bytes(self, value: Value) -> float:
        count = math.nan if value.shape is None else math.prod(evaluate(d, self._sizes) for d in value.shape)
        return len(self.feeds) * (count * 4 if count >= 0 else _UNKNOWN_BYTES)

    def _run(self, nodes: list[Node], wanted: set[Value], read_later: set[Value]) -> None:
        made: dict[Value, None] = {}
        runnable = []
        for node in nodes:
            if all(
                v in self.ready or v in made or v.const is not None or _is_sparse(v, self.model)
                for v in node.reads()
            ):
                runnable.append(node)
                made |= {v: None for k, v in enumerate(node.outputs) if k not in node.omitted}
        results = [value for value in made if value in wanted or value in read_later]
        if not results:
            return
        part = extract(self.model, runnable, results, self.ready)
        try:
            self.runtime.load(self.runtime.compile(part, rounded=self.rounded))
            types = self.runtime.call(advance, [port.name for port in part.graph.input_ports])
        except CrashError:
            raise
        except RunError as error:
            if len(runnable) > 1:
                first, second = runnable[: len(runnable) // 2], runnable[len(runnable) // 2 :]
                self._run(first, wanted, read_later | {value for node in second for value in node.reads()})
                self._run(second, wanted, read_later)
                return
            self.broken[runnable[0]] = error
            types = self._stubs(runnable[0], results) if self.stub else {}
        for value in results:
            dtype, item = types.get(key(value), (DType.UNKNOWN, DType.UNKNOWN))
            if dtype or value.item or item:
                narrow = value.dtype and value.dtype not in NATIVE
                self.ready[value] = Port(
                    key(value), value.dtype if narrow else dtype, item=item or value.item
                )

    def _stubs(self, node: Node, results: list[Value]) -> dict[str, tuple[DType, DType]]:
        like = next((key(value) for value in node.reads() if value in self.ready), "")
        plans = []
        for value in results:
            shape = value.source.shape if value.source and value.source.shape is not None else value.shape
            plans.append(
                (key(value), value.dtype, shape and [d if isinstance(d, int) else -1 for d in shape])
            )
        return self.runtime.call(_make_up, like, plans)


def _is_sparse(value: Value, model: Model) -> bool:
    return value.pinned and not (value.producer or value.const) and value not in model.graph.inputs


def _start(worker: Worker, feeds: list[dict[str, Any]]) -> None:
    worker.values = feeds


def _retain(worker: Worker, live: set[str]) -> None:
    worker.values = [{k: _own(v) for k, v in values.items() if k in live} for values in worker.values]


def _own(value: Any) -> Any:
    """A result lies in its session's arena, and would keep all of that alive."""
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.owndata else value


def advance(worker: Worker, inputs: list[str]) -> dict[str, tuple[DType, DType]]:
    """Run the loaded chunk on each input set and keep its results. Gives their types."""
    for values in worker.values:
        results = worker.run({name: values[name] for name in inputs if name in values})
        values.update(results)
    return {name: _type_of(result) for name, result in results.items()}


def _type_of(result: Any) -> tuple[DType, DType]:
    if isinstance(result, list) and result:
        return DType.UNKNOWN, _type_of(result[0])[0]
    return DType.of(result) if isinstance(result, np.ndarray) else DType.UNKNOWN, DType.UNKNOWN


def _make_up(
    worker: Worker, like: str, plans: list[tuple[str, DType, Any]]
) -> dict[str, tuple[DType, DType]]:
    """Where a result's type or size is not declared, guess that of the node's first operand."""
    rng, types = np.random.default_rng(0), {}
    for values in worker.values:
        model = values[like] if isinstance(values.get(like), np.ndarray) else np.zeros(2, np.float32)
        for name, dtype, declared in plans:
            sizes = [*model.shape, *[1] * len(declared or ())]
            shape = (
                model.shape
                if declared is None
                else [d if d > 0 else sizes[k] for k, d in enumerate(declared)]
            )
            kind = dtype.numpy if dtype in NATIVE else np.dtype(np.float32) if dtype else model.dtype
            if math.prod(shape) > _CHUNK_BYTES // 8 or kind.kind == "O":
                return {}
            drawn = rng.standard_normal(shape) if kind.kind == "f" else rng.integers(0, 2, shape)
            values[name] = np.asarray(drawn, kind)
            types[name] = _type_of(values[name])
    return types
