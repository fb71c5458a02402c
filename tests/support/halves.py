"""Convert tiny models, and run them with every half-precision node really rounding."""

import numpy as np
import onnx
from models import session, write

import graphopt
from graphopt.formats.onnx.load import load
from graphopt.runtimes.program import compile_model
from graphopt.runtimes.session import Session

F32, F16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


class Converted:
    """A rewritten model, which has passed ONNX's checker and kept its interface."""

    def __init__(self, folder, original, **options):
        self.source, self.path = write(folder, original), folder / "out.onnx"
        self.report = graphopt.rewrite(self.source, self.path, backend="auto", **{"verify": False} | options)
        assert self.report.status != "mismatch", self.report.reason
        onnx.checker.check_model(self.path, full_check=True)
        self.model = onnx.shape_inference.infer_shapes(onnx.load(self.path))
        graph = self.model.graph
        assert [*graph.input] == [*original.graph.input]
        assert [(v.name, v.type.tensor_type.elem_type) for v in graph.output] == [
            (v.name, v.type.tensor_type.elem_type) for v in original.graph.output
        ]
        self.notes = " ".join(self.report.notes)
        self.nodes, self.types, graphs = [], {}, [graph]
        for graph in graphs:
            self.nodes += graph.node
            graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
            self.types |= {t.name: t.data_type for t in graph.initializer}
            self.types |= {
                v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info, *graph.output)
            }
        if BF16 not in self.types.values() and not any(node.domain for node in self.nodes):
            session(self.path)

    def types_of(self, *ops):
        """The result type of each node of these operators."""
        return [self.types[node.output[0]] for node in self.nodes if node.op_type in ops]

    def count(self, op):
        return sum(node.op_type == op for node in self.nodes)

    def error(self, **feed):
        want, got = (run_rounding(path, **feed).astype(np.float64) for path in (self.source, self.path))
        return np.linalg.norm(got - want) / np.linalg.norm(want)


def run_rounding(model, **feed):
    """The first output of a model in memory, or in a file."""
    model = model if hasattr(model, "graph") else load(model)
    return next(iter(Session(compile_model(model)).run(feed).values()))
