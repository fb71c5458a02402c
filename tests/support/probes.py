"""The small models that a target is asked to run, and how its answers are judged.

Each holds one node of interest. The nodes are drawn, or are ONNX's node tests with their opsets, types and attributes
varied. In turn each operand is a constant, an input, or computed from a shape, and sizes are fixed or dynamic.
"""

import itertools
import random
import warnings
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
import onnxruntime
from drawn_nodes import Node, in_file
from onnx import helper, numpy_helper
from probe_draws import DRAWS, Draw

from graphopt.formats.onnx.read import from_proto
from graphopt.graph.dtypes import DType
from graphopt.graph.inference import infer
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import BROADCASTING, RECORDS, UNKNOWN, is_random
from graphopt.graph.signatures import NUMBERS, data_variable, operator_names, schema, versions
from graphopt.runtimes.support import ONNXRUNTIME
from graphopt.runtimes.targets.features import features_of

OPSETS = ONNXRUNTIME.opsets
#: How many nodes are drawn for an operator in its usual types, and at least for each version in each other type.
USUAL, RARE = 48, 3
#: How many of them are tried again on the result of a Conv.
CONVOLVED = 12
#: These operators have many forms, and get so many times more.
_MANY = dict.fromkeys(
    ("AveragePool", "MaxPool", "Conv", "ConvTranspose", "Pad", "Slice", "Cast", "Attention"), 7
)
_MANY |= dict.fromkeys(("GRU", "LSTM", "RNN", "Einsum", "GridSample", "Gather", "Gemm", "MatMul", "LpPool", "Split"), 3)  # fmt: skip
_MANY |= {"Resize": 25}
_FLAGS = [
    "align_corners",
    "antialias",
    "ceil_mode",
    "count_include_pad",
    "exclude_outside",
    "exclusive",
    "is_causal",
    "keepdims",
    "largest",
    "linear_before_reset",
    "noop_with_empty_axes",
    "reverse",
    "select_last_index",
    "storage_order",
    "upper",
]
#: A runtime's result may differ from onnxruntime's by this share of the largest element.
_CLOSE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-3}


class _Convolved(Node):
    """Its first operand comes through a Conv that changes nothing."""


@dataclass(frozen=True)
class Probe:
    op: str
    opset: int
    model: bytes
    outputs: list
    features: frozenset
    feeds: list
    #: onnxruntime's results for each feed. None if it lacks the kernel; then the node only has to run.
    wanted: list | None
    is_random: bool
    node: Node

    def agrees(self, results):
        pairs = (pair for want, got in zip(self.wanted or (), results, strict=False) for pair in itertools.zip_longest(want, got))  # fmt: skip
        return all(_agrees(want, got, self.is_random) for want, got in pairs)


def _agrees(want, got, is_random):
    """Runtimes differ in how they hand back scalars and truth values, and in what they make of NaN and Inf."""
    if not isinstance(want, np.ndarray) or want.dtype.kind not in "biuf":
        return True
    got = np.asarray(got)
    if np.squeeze(want).shape != np.squeeze(got).shape or (want.ndim > 1 and want.shape != got.shape):
        return False
    a, b = want.astype(np.float64).ravel(), got.astype(np.float64).ravel()
    known = np.isfinite(a)
    slack = _CLOSE.get(want.dtype.name, 0) * abs(a[known]).max(initial=1e-2)
    return is_random or bool((abs(a[known] - b[known]) <= slack).all())


def operators():
    standard = [op for op in operator_names() if versions(op)[0].since <= OPSETS[-1] and op != "Constant"]
    return [*standard, *(op for op in _node_tests() if op.startswith("ai.onnx.ml."))]


def probes_of(op, with_node_tests=True, seed=0):
    """The tables are written from the seed 0."""
    rng = random.Random(op + "+" * seed)
    nodes = [(node, False) for node in _drawn(op, rng, seed)]
    for node in _node_tests().get(op, ()) if with_node_tests else ():
        count = max(3, USUAL // len(_node_tests()[op])) if op not in DRAWS else 1
        nodes += [(node, True), *((_varied(node, _node_tests()[op], rng), False) for _ in range(count))]
    probes = [probe for node, plain in nodes if (probe := _probe(node, rng, plain))]
    images = [
        p.node
        for p in probes
        if (x := p.node.input(0)) is not None and x.dtype == np.float32 and 2 < x.ndim < 6
    ]
    convolved = (_Convolved(**vars(node)) for node in rng.sample(images, min(len(images), CONVOLVED)))
    return probes + [probe for node in convolved if (probe := _probe(node, rng, plain=True))]


def neighbours(probe, others, count):
    """Probes that differ from this one in a few ways, which shows the ways that do not matter."""
    rng, nodes = random.Random(probe.model), [other.node for other in others]
    found = (_probe(_varied(probe.node, nodes, rng), rng, rng.random() < 0.3) for _ in range(count))
    return [*filter(None, found)]


def _opsets_by_version(op):
    found = defaultdict(list)
    for opset in OPSETS:
        if signature := schema(op, opset):
            found[signature.since].append(opset)
    return [*found.values()]


def _drawn(op, rng, seed):
    for opsets in _opsets_by_version(op) if op in DRAWS else ():
        signature = schema(op, opsets[0])
        allowed = sorted(signature.types[data_variable(signature)] & NUMBERS) if signature.inputs else [DType.FLOAT32]  # fmt: skip
        usual = USUAL * _MANY.get(op, 1) // len(_opsets_by_version(op))
        counts = {DType.INT64: usual // 3, DType.FLOAT32: usual} if DType.FLOAT32 in allowed else {}
        for dtype in allowed:
            for k in range(max(counts.get(dtype, 0 if counts else usual // len(allowed)), RARE)):
                node = DRAWS[op](
                    Draw(op, rng.choice((opsets[0], rng.choice(opsets))), dtype, k + 100_000 * seed)
                )
                inputs, attrs = in_file(node)
                if not inputs or inputs[0].size:
                    yield replace(
                        node, inputs=[x if x is None else np.asarray(x) for x in inputs], attrs=attrs
                    )


@cache
def _node_tests():
    """By operator. `options` holds the outputs that are left out."""
    from onnx.backend.test.case import node as cases

    with warnings.catch_warnings(action="ignore"):
        tests = cases.collect_testcases(None)
    found = defaultdict(list)
    for test in tests:
        graph = test.model.graph
        given = dict(zip((port.name for port in graph.input), test.data_sets[0][0], strict=False))
        is_plain = (
            all(port.type.HasField("tensor_type") for port in graph.output)
            or graph.node[0].op_type == "SplitToSequence"
        )
        if len(graph.node) != 1 or "training" in test.name or not is_plain:
            continue
        node = graph.node[0]
        inputs = [given.get(name) for name in node.input]
        inputs = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs]
        if all(
            isinstance(x, np.ndarray | np.generic) or not name
            for name, x in zip(node.input, inputs, strict=True)
        ):
            op = f"{node.domain}.{node.op_type}".lstrip(".")
            opset = next(entry.version for entry in test.model.opset_import if entry.domain == node.domain)
            attrs = {attribute.name: attribute for attribute in node.attribute}
            omitted = tuple(k for k, name in enumerate(node.output) if not name)
            inputs = [x if x is None else np.asarray(x) for x in inputs]
            found[op].append(Node(op, min(opset, OPSETS[-1]), inputs, attrs, len(node.output), omitted))
    return dict(found)


def _varied(node, others, rng):
    """In another opset or float type, or with an attribute dropped or taken from another. It may then be invalid."""
    if rng.random() < 0.4 and "." not in node.op:
        node = replace(node, opset=rng.choice(rng.choice(_opsets_by_version(node.op))))
    if rng.random() < 0.2:
        dtype = rng.choice((np.float16, np.float32, np.float32, np.float64))
        like = node.input(0).dtype if node.input(0) is not None and node.input(0).dtype.kind == "f" else None
        node = replace(node, inputs=[x.astype(dtype) if x is not None and like and x.dtype == like else x for x in node.inputs])  # fmt: skip
    attrs = dict(node.attrs)
    if attrs and rng.random() < 0.4:
        del attrs[rng.choice(sorted(attrs))]
    borrowed, signature = rng.choice(others).attrs, schema(node.op, node.opset)
    # Sizes and axes must fit the operands, and onnxruntime may crash where they do not.
    settings = {name: a for name, a in (signature.attrs if signature else {}).items() if name in _FLAGS or a.kind in ("STRING", "FLOAT")}  # fmt: skip
    for name in sorted(settings.keys() - {"equation", "direction"}):
        if rng.random() < 0.2 and (given := borrowed.get(name, settings[name].default)) is not None:
            attrs[name] = given
    if node.opset < 19 and attrs.get("mode") == "wrap":  # onnxruntime takes it earlier than ONNX does
        del attrs["mode"]
    return replace(
        node, attrs={name: a for name, a in attrs.items() if not signature or name in signature.attrs}
    )


def _name(op):
    """tract reads the kind of a random node from its name, which a rewrite for it therefore sets."""
    return f"probe/{op}" if op.startswith("Random") else "probe"


def _wrapped(node, rng, plain):
    """A model around the node, and its feed. In a plain one the first operand is an input, and the others constants."""
    domain, _, op = node.op.rpartition(".")
    nodes, ports, weights, feed, names = [], [], [], {}, []
    is_dynamic, share = not plain and rng.random() < 0.35, 0 if plain else rng.choice((0, 0, 0.5, 1))
    formals = (
        [formal.name for formal in signature.inputs] if (signature := schema(node.op, node.opset)) else []
    )
    record = RECORDS.get(op, UNKNOWN)
    is_layer = bool(record.traits & (Trait.WEIGHTED | Trait.WINDOWED)) and op != "MatMul"

    def add_input(name, x, dynamic):
        """Real models leave open the batch, and some other sizes of their data. Channels are fixed."""
        fixed = {1 + (op in ("GRU", "LSTM", "RNN"))} if is_layer else {x.ndim - 1} if x.ndim > 2 else ()
        is_open = [dynamic and k not in fixed and (k == 0 or rng.random() < 0.4) for k in range(x.ndim)]
        sizes = [f"n{size}" if size > 1 and is_open[k] else size for k, size in enumerate(x.shape)]
        ports.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), sizes))
        feed[name] = x

    for k, x in enumerate(node.inputs):
        names.append("" if x is None else f"x{k}")
        if x is None:
            continue
        is_sizes = (
            x.dtype == np.int64 and x.ndim < 2 and 0 < x.size <= 10 and abs(x.astype(float)).max() < 1e6
        )
        is_setting = formals[k : k + 1] in (["axes"], ["axis"], ["steps"]) and rng.random() < 0.7
        is_open = is_dynamic and (not k or op in BROADCASTING or (x.ndim > 1 and not is_layer))
        if (rng.random() >= share if k else not plain and rng.random() < 0.12) or is_setting or not x.size:
            weights.append(numpy_helper.from_array(x, names[k]))
        elif (
            is_sizes
            and not plain
            and rng.random() < (0.6 if k or op in ("ConstantOfShape", "Range") else 0.3)
        ):
            add_input(f"z{k}", np.zeros(3, np.float32), True)
            weights += [numpy_helper.from_array(np.asarray(y), f"{name}{k}") for name, y in (("less", x - 3), ("zero", np.int64(0)))]  # fmt: skip
            nodes += [
                helper.make_node("Shape", [f"z{k}"], [f"shape{k}"]),
                helper.make_node("Gather", [f"shape{k}", f"zero{k}"], [f"size{k}"]),
                helper.make_node("Add", [f"size{k}", f"less{k}"], [names[k]]),
            ]
        elif isinstance(node, _Convolved) and not k:
            add_input("image", x, False)
            kernel = np.eye(x.shape[1], dtype=x.dtype).reshape(x.shape[1], -1, *[1] * (x.ndim - 2))
            weights.append(numpy_helper.from_array(kernel, "kernel"))
            nodes.append(
                helper.make_node("Conv", ["image", "kernel"], [names[k]], kernel_shape=[1] * (x.ndim - 2))
            )
        elif x.dtype.isbuiltin == 2:  # numpy cannot hand such a type to a runtime
            add_input(f"wide{k}", x.astype(np.float32), is_open)
            nodes.append(helper.make_node("Cast", [f"wide{k}"], [names[k]], to=int(DType.of(x))))
        else:
            add_input(names[k], x, is_open and op != "ConstantOfShape")
    outputs = ["" if k in node.options else f"y{k}" for k in range(node.count)]
    nodes.append(main := helper.make_node(op, names, outputs, name=_name(op), domain=domain))
    for name, given in node.attrs.items():
        if not isinstance(given, onnx.AttributeProto):
            given = numpy_helper.from_array(given) if isinstance(given, np.ndarray) else given
            given = helper.make_attribute(name, given, attr_type=onnx.AttributeProto.INTS if isinstance(given, list | tuple) and not given else None)  # fmt: skip
        main.attribute.append(given)
    imports = [helper.make_opsetid("", 17 if domain else node.opset), *[helper.make_opsetid(domain, node.opset)] * bool(domain)]  # fmt: skip
    graph = helper.make_graph(nodes, "probe", ports, [onnx.ValueInfoProto(name=name) for name in outputs if name], weights)  # fmt: skip
    model = helper.make_model(graph, opset_imports=imports)
    model.ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)
    return _declared(model, feed)


def _declared(model, feed):
    """With outputs that numpy can take, and that depend on an input. None for an invalid model."""
    try:
        inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None
    graph = model.graph
    is_constant = not feed
    if is_constant:
        graph.input.append(helper.make_tensor_value_info("zero", DType.FLOAT32, [1]))
        feed["zero"] = np.zeros(1, np.float32)
    for port, found in zip(graph.output, inferred.graph.output, strict=True):
        port.type.CopyFrom(found.type)
        tensor = found.type.tensor_type
        if tensor.elem_type and (is_constant or DType(tensor.elem_type).numpy.isbuiltin == 2):
            graph.node.append(helper.make_node("Cast", [port.name], [f"{port.name}f"], to=DType.FLOAT32))
            graph.node.extend(
                [helper.make_node("Add", [f"{port.name}f", "zero"], [f"{port.name}fs"])] * is_constant
            )
            port.name, port.type.tensor_type.elem_type = graph.node[-1].output[0], DType.FLOAT32
            if is_constant and not tensor.shape.dim:
                port.type.tensor_type.ClearField("shape")
        elif tensor.elem_type == DType.INT64:  # whether a runtime can hand back a size is asked apart
            graph.node.append(helper.make_node("Cast", [port.name], [f"{port.name}i"], to=DType.INT32))
            port.name, port.type.tensor_type.elem_type = f"{port.name}i", DType.INT32
        for size in port.type.tensor_type.shape.dim:
            if size.dim_param:
                size.ClearField("dim_param")
    return model, feed


def _feeds(op, feed):
    """Also large numbers and zeros where formulas tend to break on them, and NaN and Inf where they are the point."""
    name = "image" if "image" in feed else "x0"
    record, x = RECORDS.get(op, UNKNOWN), feed.get(name)
    if x is None or x.dtype != np.float32:
        return [feed]
    if (op in ("IsNaN", "IsInf") or record.kind is Kind.COMPARISON) and name == "x0":
        return [
            feed,
            feed | {name: np.resize(np.array([np.nan, np.inf, 1, -np.inf, 3e38], x.dtype), x.shape)},
        ]
    is_formula = record.kind in (Kind.UNARY, Kind.REDUCTION, Kind.NORMALIZATION, Kind.QUANTIZER)
    if (is_formula or "Softmax" in op) and op != "Cast" and Trait.PERIODIC not in record.traits:
        large = np.resize(np.array([110, -120, 95, -90, 130], x.dtype), x.shape) + x
        zeros = [feed | {name: np.zeros_like(x)}] * (
            op != "DynamicQuantizeLinear"
        )  # any scale serves for zeros
        return [feed, feed | {name: np.asarray(large)}, *zeros]
    return [feed]


def _probe(given, rng, plain):
    """None if the model is invalid, or its result is empty."""
    if (wrapped := _wrapped(given, rng, plain)) is None:
        return None
    op, (model, feed) = given.op, wrapped
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    infer(own := from_proto(model))
    node = next(node for node in own.graph.nodes if node.name == _name(node.op))
    if node.malformed or (op in ("Div", "Mod") and 0 in feed.get("x1", ())):
        return None
    feeds = _feeds(op, feed)
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        wanted = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # onnxruntime's errors share no other base class
        if "Could not find an implementation" not in str(error):
            return None
        wanted = None
    for port, result in zip(model.graph.output, wanted[0] if wanted else (), strict=False):
        if isinstance(result, np.ndarray):
            if not result.size:
                return None
            shape = port.type.tensor_type.shape
            if len(shape.dim) != result.ndim or any(d.dim_value not in (0, n) for d, n in zip(shape.dim, result.shape, strict=True)):  # fmt: skip
                shape.CopyFrom(onnx.TensorShapeProto(dim=[{}] * result.ndim))
    outputs, features = [port.name for port in model.graph.output], features_of(node, own.opset)
    return Probe(
        op, own.opset, model.SerializeToString(), outputs, features, feeds, wanted, is_random(node), given
    )
