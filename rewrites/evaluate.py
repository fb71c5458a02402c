"""Compute a node whose inputs are all constant: with numpy where that is exact, else with onnxruntime."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphopt.errors import ModelError
from graphopt.formats.onnx.write import to_proto
from graphopt.graph import dims
from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, NATIVE, Array, DType
from graphopt.graph.ir import Graph, Model, Node, Port, constant
from graphopt.graph.properties import Trait
from graphopt.graph.records import BROADCASTING, INT64_ORDERING, REDUCTIONS, UNARY, VIEWS, having
from graphopt.graph.shapes.facts import UndefinedError, UnknownError, axis_of, numbers, require, shape_of
from graphopt.graph.shapes.layout import slice_axes, slice_range
from graphopt.graph.signatures import schema
from graphopt.graph.tensor import Deferred, Tensor

#: No result above this size is computed, however large its inputs are.
MAX_BYTES = 2**31
_DEFER_FROM = 1 << 16
_MAX_DEFERRED_STEPS = 12
# onnxruntime computes at once and in memory, so it gets only small tensors.
_MAX_RUNTIME_ELEMENTS = 1 << 22
_RUNTIME = (UNARY | BROADCASTING | REDUCTIONS | having(Trait.FOLDS)) - {"Cast", "Div"}

#: Takes the input arrays and gives one output's.
Kernel = Callable[..., Any]


def evaluate(node: Node, opset: int) -> list[Tensor] | None:
    """The outputs of an inferred node, or None if they cannot be had safely. Large ones are deferred."""
    try:
        require(not node.malformed and node.input(0))
        inputs = [v.const for v in node.inputs if v is not None and v.const is not None]
        if node.op == "NonZero" and inputs[0].shape and inputs[0].size <= _DEFER_FROM:
            return [Tensor.of(np.nonzero(inputs[0].array()), DType.INT64)]
        wanted = [Tensor(v.dtype, numbers(shape_of(v)), b"") for v in node.outputs]
        if any(not t.dtype or t.size * max(t.dtype.bits // 8, 1) > MAX_BYTES for t in wanted):
            return None
        if node.op in VIEWS or node.op == "Identity":
            return [_view(inputs[0], wanted[0].shape)]
        if any(t.dtype is DType.STRING for t in wanted) and wanted[0].size > _DEFER_FROM:
            return None
        kernels = _kernels(node)
        if kernels is None:
            return _with_runtime(node, opset, wanted)
        return [_apply(kernel, inputs, like, str(node)) for kernel, like in zip(kernels, wanted, strict=True)]
    except UnknownError:
        return None


def _view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if dims.product(shape) != tensor.size:
        raise UnknownError
    data = tensor.data
    return Tensor(tensor.dtype, shape, data.reshape(shape) if isinstance(data, np.ndarray) else data)


def _apply(kernel: Kernel, inputs: Sequence[Tensor], like: Tensor, name: str) -> Tensor:
    def compute() -> Array:
        arrays = [tensor.array() for tensor in inputs]
        try:
            with np.errstate(all="ignore"):
                result = np.asarray(kernel(*arrays), like.dtype.numpy)
        except (IndexError, TypeError, ValueError) as error:  # numpy refuses the operands
            raise UndefinedError(error) from None
        if result.shape != like.shape:
            raise UndefinedError("its operands' shapes do not fit")
        return result

    def compute_late() -> Array:
        try:
            return compute()
        except UndefinedError as error:
            raise ModelError(f"the model is invalid: {name} cannot be computed: {error}") from None

    steps = 1 + sum(t.data.steps for t in inputs if isinstance(t.data, Deferred))
    if like.dtype is not DType.STRING and like.nbytes >= _DEFER_FROM and steps <= _MAX_DEFERRED_STEPS:
        return Tensor(like.dtype, like.shape, Deferred(compute_late, steps))
    # A copy, since a view would keep the whole of a weight in memory.
    return Tensor(like.dtype, like.shape, compute().copy())


def _kernels(node: Node) -> list[Kernel] | None:
    """One kernel for each output. No kernel reads the graph, which may change before a deferred one runs."""
    op, first, result = node.op, node.inputs[0], node.output
    assert first is not None
    shape = numbers(shape_of(result))
    if op in _PLAIN and "broadcast" not in node.attrs:
        operands = {v.dtype for v in node.inputs[op == "Where" :] if v}
        if len(operands) > 1:
            raise UnknownError
        return [_PLAIN[op]] if operands <= FLOATS | INTEGERS | {DType.BOOL} else None
    match op:
        case "Cast":
            return [_cast(first.dtype, result.dtype, first.const)]
        case "Concat":
            axis = axis_of(node)
            return [lambda *arrays: np.concatenate(arrays, axis)]
        case "ConstantOfShape":
            fill = node.attrs["value"].array() if "value" in node.attrs else np.zeros(())
            return [lambda _: np.broadcast_to(fill.reshape(()), shape)]
        case "Div" if first.dtype in FLOATS:
            return [np.divide]
        case "Div" | "Mod" if first.dtype in INTEGERS:
            divisor = node.inputs[1].const if node.inputs[1] else None
            if divisor is None or divisor.dtype is DType.STRING or not divisor.array().all():
                raise UnknownError
            remainder = np.fmod if op == "Div" or node.attrs.get("fmod") else np.mod
            return [remainder if op == "Mod" else lambda a, b: (a - np.fmod(a, b)) // b]
        case "Expand":
            return [lambda x, _: np.broadcast_to(x, shape)]
        case "Gather":
            axis = axis_of(node)
            return [lambda x, indices: np.take(x, indices, axis)]
        case "Range" if first.dtype in INTEGERS:
            return [lambda start, _, step: start + step * np.arange(shape[0], dtype=start.dtype)]
        case "Slice":
            cuts = [slice(None)] * len(shape)
            for axis, start, end, step in slice_axes(node):
                size, start, end = numbers((shape_of(first)[axis], start, end))
                taken = slice_range(size, start, end, step)
                cuts[axis] = (
                    slice(taken.start, taken.stop if taken.stop >= 0 else None, step) if taken else slice(0)
                )
            return [lambda x, *_: x[tuple(cuts)]]
        case "Split":
            axis = axis_of(node)
            ends = np.cumsum([shape_of(v)[axis] for v in node.outputs])[:-1]
            return [lambda x, *_, k=k: np.split(x, ends, axis)[k] for k in range(len(node.outputs))]
        case "Tile":
            return [np.tile]
        case "Transpose":
            perm = node.attrs["perm"]
            return [lambda x: x.transpose(perm)]
    return None


def _cast(source: DType, target: DType, tensor: Tensor | None) -> Kernel:
    if not {source, target} <= FLOATS | INTEGERS | {DType.BOOL} or tensor is None:
        raise UnknownError
    if source in FLOATS and target in INTEGERS:  # out of range, the result is not defined
        limits, wide = np.iinfo(target.numpy), tensor.array().astype(np.float64)
        if not ((wide > limits.min - 1) & (wide < limits.max)).all():
            raise UnknownError
    if {source, target} & HALVES:  # runtimes go through float32, which can round twice
        return lambda x: x.astype(np.float32).astype(target.numpy)
    return lambda x: x.astype(target.numpy)


def _with_runtime(node: Node, opset: int, wanted: list[Tensor]) -> list[Tensor] | None:
    tensors = [v.const if v else None for v in node.inputs]
    present = [t for t in (*tensors, *wanted) if t is not None]
    if node.op not in _RUNTIME or any(t.size > _MAX_RUNTIME_ELEMENTS or t.size == 0 for t in present):
        return None
    if not {t.dtype for t in present} <= NATIVE | HALVES:
        return None
    # The result must not depend on the release: older ones misorder wide integers, and refuse opsets over 23.
    ordered = (t.array() for t in tensors if t and t.dtype is DType.INT64 and node.op in INT64_ORDERING)
    if any((array != array.astype(np.int32)).any() for array in ordered):
        return None
    if opset > 23 and (found := schema(node.op, opset)):
        opset = 23 if node.op in ("Pad", "TopK") else max(found.since, 23)  # those two only gained types
    import onnxruntime

    graph = Graph()
    # Halves compute in float32 and round once, as on a GPU.
    widened = [Tensor.of(t.array(), DType.FLOAT32) if t and t.dtype in HALVES else t for t in tensors]
    twin = graph.add(
        node.op, [constant(t) if t else None for t in widened], dict(node.attrs), outputs=len(wanted)
    )
    for k, value in enumerate(twin.outputs):
        graph.add_output(value, Port(f"output{k}"))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    model = to_proto(Model(graph, {"": opset}, 8)).SerializeToString()
    try:
        session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], enable_fallback=False
        )
        arrays = session.run(None, {})
    except Exception:  # its errors share no base class
        return None
    with np.errstate(over="ignore"):
        results = [Tensor.of(array, like.dtype) for array, like in zip(arrays, wanted, strict=True)]
    return results if [t.shape for t in results] == [t.shape for t in wanted] else None


# IEEE 754 and two's complement fix the results of these, so numpy gives the bits that any runtime does.
_PLAIN: dict[str, Kernel] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
}
