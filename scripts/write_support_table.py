"""Write graphopt/runtimes/support_onnxruntime.jsonl: what the installed onnxruntime runs on a CPU.

Its list of kernels is not the whole answer: it also runs an operator that ONNX defines as a function, in the
opsets for which ONNX wrote that function. So each such operator is loaded, in each opset and type.
"""

import itertools
import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import _pybind_state as registry

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.signatures import NEWEST_OPSET, data_variable, operator_names, schema

TABLE = Path(__file__).parent.parent / "graphopt" / "runtimes" / "support_onnxruntime.jsonl"
OLDEST_OPSET = 7
VENDOR_DOMAINS = ("ai.onnx.ml", "com.microsoft")
#: The shapes and attributes of a valid node, for the functions whose bodies depend on them.
EXAMPLES = {
    "AffineGrid": ([(1, 2, 3), (4,)], {}),
    "Attention": ([(1, 2, 3, 4)] * 3, {}),
    "CausalConvWithState": ([(1, 2, 4), (2, 1, 3)], {}),
    "CenterCropPad": ([(4, 4), (2,)], {}),
    "Clip": ([(2, 2), (), ()], {}),
    "DepthToSpace": ([(1, 4, 2, 2)], {"blocksize": 2}),
    "GroupNormalization": ([(1, 2, 4), (2,), (2,)], {"num_groups": 2}),
    "LinearAttention": ([(1, 2, 4)] * 3, {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}),
    "MeanVarianceNormalization": ([(2, 2, 2, 2)], {}),
    "NegativeLogLikelihoodLoss": ([(2, 3), (2,)], {}),
    "Range": ([()] * 3, {}),
    "RotaryEmbedding": ([(1, 2, 3, 4), (1, 3, 2), (1, 3, 2)], {}),
    "SoftmaxCrossEntropyLoss": ([(2, 3), (2,)], {}),
    "SpaceToDepth": ([(1, 4, 2, 2)], {"blocksize": 2}),
} | {f"{name}Window": ([()], {}) for name in ("Blackman", "Hamming", "Hann")}
#: onnxruntime takes these in every opset, and neither as a kernel nor as a function that loads alone.
BUILT_IN = ("Constant", "SequenceMap")


def load(op, opset, dtypes):
    """A session for one node with inputs of these types, or None if onnxruntime refuses it."""
    shapes, attrs = EXAMPLES.get(op, ([(2, 2)] * len(dtypes), {}))
    inputs = [helper.make_tensor_value_info(f"x{k}", t, shapes[k]) for k, t in enumerate(dtypes)]
    outputs = [f"y{k}" for k, formal in enumerate(schema(op, opset).outputs) if formal.option != "?"]
    node = helper.make_node(op, [value.name for value in inputs], outputs, **attrs)
    graph = helper.make_graph([node], op, inputs, [onnx.ValueInfoProto(name=name) for name in outputs])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:  # onnxruntime's errors share no other base class
        return None


@cache
def kernels():
    found = defaultdict(list)
    for kernel in registry.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            found[kernel.domain, kernel.op_name].append(kernel)
    return dict(found)


def kernel_types(some_kernels):
    """For each type variable, the types that one of these kernels takes."""
    found = defaultdict(set)
    for kernel in some_kernels:
        for variable, names in kernel.type_constraints.items():
            codes = (name[7:-1].upper() for name in names if name.startswith("tensor("))
            found[variable] |= {DType(onnx.TensorProto.DataType.Value(code)) for code in codes}
    return found


def serves(kernel, since):
    """A kernel with an open range serves only the version of the operator that it starts at."""
    first, last = kernel.version_range
    return first == since or first <= since <= last < 2**31 - 1


def example_inputs(signature):
    if signature.op in EXAMPLES:
        return signature.inputs[: len(EXAMPLES[signature.op][0])]
    return [formal for formal in signature.inputs if formal.option != "?"]


def function_types(signature, opset):
    """For each type variable of the inputs, the types with which a node loads."""
    variables = [formal.type for formal in example_inputs(signature)]
    found = defaultdict(set)
    for variable in dict.fromkeys(variables):
        for dtype in signature.types[variable]:
            for choices in ((dtype, DType.FLOAT32, DType.INT64), (DType.FLOAT32, DType.INT64)):
                others = {v: min(signature.types[v], key=lambda t: [*choices, t].index(t)) for v in variables}
                if load(signature.op, opset, [(others | {variable: dtype})[v] for v in variables]):
                    found[variable].add(dtype)
    return found


def forms(op, opset):
    """The forms in which onnxruntime runs a standard operator in one opset."""
    if (signature := schema(op, opset)) is None:
        return []
    serving = [kernel for kernel in kernels().get(("", op), ()) if serves(kernel, signature.since)]
    types, definition = kernel_types(serving), onnx.defs.get_schema(op, opset)
    is_function = definition.has_function or definition.has_context_dependent_function
    expanded = function_types(signature, opset) if is_function and op not in BUILT_IN else {}
    if not (serving or expanded or op in BUILT_IN):
        return []
    if expanded and not serving:  # the constants in a function's body are float32, and so suit only that type
        types = expanded | {data_variable(signature): {DType.FLOAT32}}
    for dtypes in types.values():
        if DType.FLOAT32 in dtypes:  # onnxruntime casts float16 to it
            dtypes.add(DType.FLOAT16)

    def form(types):
        open_ = {v: allowed for v, allowed in signature.types.items() if v in types and len(allowed) > 1}
        return {"types": named({v: types[v] & allowed for v, allowed in open_.items()})}

    if op == "Mod" and opset < 28:  # until then, a float Mod must have the sign of its dividend
        return [form({"T": types["T"] - FLOATS}), form({"T": types["T"] & FLOATS}) | {"attrs": {"fmod": [1]}}]
    usual, widest = form(types), form({v: dtypes | expanded.get(v, set()) for v, dtypes in types.items()})
    return [usual] if widest == usual else [usual, widest | {"fallback": True}]


def named(types):
    return {variable: " ".join(map(str, sorted(types[variable]))) for variable in sorted(types)}


def table():
    newest = max(k for k in range(OLDEST_OPSET, NEWEST_OPSET + 1) if load("Relu", k, [DType.FLOAT32]))
    release = [*map(int, onnxruntime.__version__.split(".")[:2])]
    rows = {"": {"release": release, "opsets": [OLDEST_OPSET, newest]}}
    for op in operator_names():
        by_opset = {opset: forms(op, opset) for opset in range(OLDEST_OPSET, newest + 1)}
        for same, group in itertools.groupby(by_opset, by_opset.get):
            opsets = [*group]
            if schema(op, opsets[-1]):
                rows.setdefault(op, []).extend({"opsets": [opsets[0], opsets[-1]]} | form for form in same)
    for (domain, op), own in sorted(kernels().items()):
        if domain in VENDOR_DOMAINS or (domain, op) == ("", "SimplifiedLayerNormalization"):
            rows[f"{domain}.{op}" if domain else op] = [{"types": named(kernel_types(own))}]
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows.items())


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    TABLE.write_text(table())
