"""Run a model one node at a time, so that its intermediates can be seen and changed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphopt.graph.dtypes import FLOATS, Array, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.signatures import MOVED
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.session import RunError, Session

Feed: TypeAlias = dict[str, Array]
#: An array for each input or output of a node; a list for a sequence, and None for one that is left out.
Arrays: TypeAlias = list[Any]
#: Gives a node's results from its operands, usually by way of `Stepper.compute`.
Step: TypeAlias = Callable[[Node, Arrays], Arrays]


class Stepper:
    """A flat model, with a session for each of its nodes."""

    def __init__(self, model: Model, custom_ops: tuple[Path, ...] = ()) -> None:
        self.model, self.custom_ops = model.clone(), custom_ops
        infer(self.model)
        self._sessions: dict[Node, tuple[Session, list[int]]] = {}

    def run(self, feed: Feed, step: Step) -> Arrays:
        """The model's outputs. Raises `RunError`."""
        graph = self.model.graph
        known = {value: feed[port.name] for value, port in zip(graph.inputs, graph.input_ports, strict=True)}

        def read(value: Value | None) -> Any:
            return value and (known[value] if value.const is None else value.const.array())

        for node in graph.nodes:
            known.update(zip(node.outputs, step(node, [*map(read, node.inputs)]), strict=True))
        return [*map(read, graph.outputs)]

    def compute(self, node: Node, operands: Arrays) -> Arrays:
        if node.qualified == "Identity":
            return operands
        if node not in self._sessions:
            self._sessions[node] = self._load(node, operands)
        session, fed = self._sessions[node]
        results = session.run({f"in{k}": operands[k] for k in fed})
        found = [results.get(f"out{k}") for k in range(len(node.outputs))]
        return [
            array.astype(value.dtype.numpy) if value.dtype is DType.BFLOAT16 and array is not None else array
            for value, array in zip(node.outputs, found, strict=True)
        ]

    def meets(self, feed: Feed, test: Callable[[Node, Arrays], bool]) -> bool:
        """Whether the test holds for the operands of some node. That node is not run."""
        met = []

        def step(node: Node, operands: Arrays) -> Arrays:
            if test(node, operands):
                met.append(node)
                raise RunError("the run ends here")
            return self.compute(node, operands)

        with suppress(RunError):
            self.run(feed, step)
        return bool(met)

    def _load(self, node: Node, operands: Arrays) -> tuple[Session, list[int]]:
        """A session for the node alone, and the positions of the operands that it is fed."""
        if node.subgraphs():
            raise RunError("a node with a subgraph cannot run alone")
        graph, fed = Graph(), []
        inputs: list[Value | None] = []
        for k, value in enumerate(node.inputs):
            if value is None:
                inputs.append(None)
            elif value.const is not None and (value.dtype not in FLOATS or node.qualified in MOVED):
                inputs.append(constant(value.const))  # an old opset may want it as an attribute
            else:
                dtype = DType.of(operands[k]) if isinstance(operands[k], np.ndarray) else DType.UNKNOWN
                inputs.append(graph.add_input(Port(f"in{k}", dtype, item=value.item)))
                fed.append(k)
        twin = graph.add(node.op, inputs, dict(node.attrs), outputs=len(node.outputs), domain=node.domain)
        twin.omitted = node.omitted
        for k, value in enumerate(node.outputs):
            if k not in node.omitted:
                graph.add_output(twin.outputs[k], Port(f"out{k}", value.dtype, item=value.item))
        return Session(compile_model(Model(graph, self.model.opsets)), custom_ops=self.custom_ops), fed
