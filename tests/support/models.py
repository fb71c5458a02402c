"""Tiny models for tests, and a way to run them that does not go through graphopt."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def parse(text, opset=18, ir=8, domains=(), **initializers):
    """A ModelProto from `(inputs) => (outputs) {nodes}` in ONNX's text form; keywords are initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in initializers.items())
    return model


def write(folder, model, name="model.onnx"):
    onnx.save(model, folder / name)
    return folder / name


def session(model, level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL):
    """A session for a ModelProto or a path, with onnxruntime's own optimizations off."""
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def default_session(model):
    return session(model, ort.GraphOptimizationLevel.ORT_ENABLE_ALL)


def run(model, **feed):
    return session(model).run(None, feed)


def ops(model):
    """The operators of the main graph, in order."""
    return [node.op_type for node in model.graph.node]
