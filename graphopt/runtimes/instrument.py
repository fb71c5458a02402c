"""Edits that make a copy of a model fit for checking: half rounding, seeds, noise and a plain interface."""

import random
import zlib
from collections.abc import Collection, Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, NATIVE, PRECISION, DType
from graphopt.graph.inference import infer
from graphopt.graph.ir import Graph, Model, Node, Port, Value, constant
from graphopt.graph.properties import Kind, Promotion, Trait
from graphopt.graph.records import EXACT, having, is_random, record_of
from graphopt.graph.signatures import signature_of
from graphopt.graph.tensor import Tensor

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
#: Their error follows the largest element, since their sines and cosines are rounded.
FOURIER = frozenset({"DFT", "STFT"})
#: The operators that round their results.
_ROUNDING = (
    (
        having(Kind.UNARY, Kind.BROADCASTING, Kind.REDUCTION, Kind.NORMALIZATION, Kind.HEAVY, Kind.POOL)
        | having(Promotion.NORMALIZING, Trait.ACCUMULATES)
    )
    - EXACT
    - having(Trait.STEPPED, Trait.ANY_TYPE, Trait.DROPS_NAN, Trait.COORDINATES, Trait.ABSORBS_NAN)
) | FOURIER
#: A constant of more elements than this is taken for a weight.
_WEIGHT = 64
#: The largest error that `add_noise` makes, in half ulps.
_ULPS = 4


def all_nodes(model: Model) -> Iterator[Node]:
    """Every node, those in subgraphs and functions included."""
    for graph in (model.graph, *(function.body for function in model.functions.values())):
        yield from graph.walk()


def types_named(model: Model) -> set[DType]:
    """The types that inputs, constants and attributes bring into a model. This needs no inference."""
    found = {port.dtype or port.item for port in (*model.graph.input_ports, *model.graph.output_ports)}
    for node in all_nodes(model):
        found.update(value.dtype for value in node.inputs if value and value.const is not None)
        for name, attribute in node.attrs.items():
            if isinstance(attribute, Tensor):
                found.add(attribute.dtype)
            elif name in _TYPE_ATTRIBUTES and isinstance(attribute, int):
                found.add(DType.from_code(attribute))
    return found


def infer_types(model: Model) -> None:
    """Infer, and forget the shapes: the runtime must find them for itself, or it would share our errors."""
    infer(model)
    for node in model.graph.walk():
        for value in node.outputs:
            value.shape = None


def round_halves(model: Model, rounded: bool = True) -> None:
    """Make each half-precision node compute in float32 and round its result, as an unfused GPU kernel does.

    Left alone, onnxruntime's CPU provider keeps float32 between nodes, which hides overflow. With `rounded`
    off, results pass from one such node to the next unrounded. The model's types must be inferred.
    """
    for graph in [*model.graph.graphs()]:
        wide: dict[Value, Value] = {}
        for node in [*graph.nodes]:
            if not rounded and node.qualified == "Cast" and node.output.dtype is DType.FLOAT32:
                node.set_inputs([value and wide.get(value, value) for value in node.inputs])
            if not _computes_in_half(node, model.opset) or (rounded and rounds_inside(node)):
                continue
            for index, value in enumerate(node.inputs):
                if value is not None and value.dtype in HALVES:
                    if value not in wide and value.const is not None and value.const.size == 1:
                        # Old opsets take a Clip's bounds as attributes, which only constants can be.
                        wide[value] = constant(Tensor.of(value.const.array(), DType.FLOAT32))
                    elif value not in wide:
                        wide[value] = _cast(graph, value, DType.FLOAT32, node)
                    node.set_input(index, wide[value])
            for name, attribute in node.attrs.items():
                if name in _TYPE_ATTRIBUTES and attribute in HALVES:
                    node.attrs[name] = int(DType.FLOAT32)
                elif isinstance(attribute, Tensor) and attribute.dtype in HALVES:
                    node.attrs[name] = Tensor.of(attribute.array(), DType.FLOAT32)
            for index, value in enumerate(node.outputs):
                if value.dtype in HALVES and index not in node.omitted:
                    exact = node.outputs[index] = Value("", node)
                    value.producer = graph.add("Cast", [exact], {"to": int(value.dtype)}, near=node)
                    value.producer.outputs = [value]
                    if not rounded:
                        wide[value] = exact


def rounds_inside(node: Node) -> bool:
    """Whether it is an Attention that adds a float16 mask. How that rounds decides a fully masked row."""
    mask = node.input(3) if node.qualified == "Attention" else None
    return mask is not None and mask.dtype is node.output.dtype is DType.FLOAT16


def _computes_in_half(node: Node, opset: int) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    if not any(value.dtype in HALVES for value in values) or signature_of(node, opset) is None:
        return False
    if node.op == "Gather" and values[0].const is not None:  # widening a table is slow and needless
        return False
    # The others round by themselves, look only at bits or shapes, or pass values on whole.
    record = record_of(node)
    return not (
        record.kind in (Kind.CONTROL, Kind.CONTAINER) or record.traits & (Trait.ANY_TYPE | Trait.READS_BITS)
    )


def _cast(graph: Graph, value: Value, to: DType, near: Node | None = None) -> Value:
    return graph.add("Cast", [value], {"to": int(to)}, near=near).output


def random_nodes(model: Model) -> list[Node]:
    return [node for node in all_nodes(model) if is_random(node)]


def seed_random(model: Model, seed: int) -> None:
    """Give each unseeded random node a seed that follows from its name, so that two copies draw alike."""
    for key, function in model.functions.items():
        if any(map(is_random, function.body.walk())):  # bodies are shared between clones
            model.functions[key] = replace(function, body=function.body.clone())
    for node in random_nodes(model):
        number = zlib.crc32(f"{seed} {node.name}".encode()) % 2**24  # a float attribute holds 24 bits
        node.attrs.setdefault("seed", number if node.op == "Dropout" else float(number))


def perturbed(model: Model, seed: int, exact: Collection[str]) -> Model:
    """A copy in which each inexact result is an ulp or two off, as another order of operations leaves it."""
    infer_types(model := model.clone())
    rng = random.Random(seed)
    for node in inexact_nodes(model, exact):
        rounds = node.op in _ROUNDING or node.domain or node.subgraphs()
        for value in [v for v in node.outputs if rounds and v.uses and v.dtype in FLOATS]:
            # The factor is below 1, so that a mask at the lowest number does not overflow.
            factor = Tensor.of(1 - rng.randint(1, 3) * 2.0 ** -PRECISION[value.dtype], value.dtype)
            product = model.graph.add("Mul", near=node)
            value.replace_with(product.output)
            product.set_inputs([value, constant(factor)])
    return model


def add_noise(model: Model, exact: Container[Value]) -> None:
    """Move the operands and the result of each node that rounds by a few random ulps, anew on each run."""
    for node in [*model.graph.walk()]:
        if (node.op not in _ROUNDING and not node.domain) or node.output in exact:
            continue
        for index, value in enumerate(node.inputs):
            # Moving one operand of a large product does as much as moving both. An exponent is exact.
            is_spared = value and value.const and (value.const.size > 1 << 16 or node.op == "Pow")
            if value and value.dtype in FLOATS and not is_spared:
                node.set_input(index, _noisy(value, node, 0))
        if (result := node.output).dtype in FLOATS and result.uses:
            # Tanh and its like are computed to an absolute error, and not to one in proportion.
            is_bounded = record_of(node).kind is Kind.UNARY and record_of(node).activation is not None
            readers = [*result.uses]
            noisy = _noisy(result, node, float(is_bounded or node.op in ("Erf", "Sin", "Cos")))
            for reader in readers:
                reader.replace_input(result, noisy)


def _noisy(value: Value, near: Node, least: float) -> Value:
    wide = DType.FLOAT64 if value.dtype is DType.FLOAT64 else DType.FLOAT32

    def add(op: str, *inputs: Value | float, **attrs: Any) -> Value:
        given = [x if isinstance(x, Value) else constant(Tensor.of(x, wide)) for x in inputs]
        node = near.graph.add(op, given, attrs, near=near)
        node.name = f"noise {len(near.graph.nodes)} {near.name}"
        return node.output

    x, step = add("Cast", value, to=int(wide)), _ULPS * 2.0 ** -PRECISION[value.dtype]
    # A mask's huge number is exact, and moving it would wipe out what it was added to.
    mask = -min(5e8, LARGEST[value.dtype] * 0.9)
    size = add("Mul", add("Max", x, mask), add("Cast", add("Greater", x, mask), to=int(wide)))
    # Below the smallest normal number a half keeps its last step, and a wider type may be flushed to 0.
    least = max(least, 2.0**-14 if value.dtype is DType.FLOAT16 else float(np.finfo(wide.numpy).tiny) / step)
    size = add("Abs", size)
    if near.op in FOURIER and value.producer is near:
        size = add("ReduceMax", size)
    error = add("Mul", add("Add", size, least), add("RandomUniformLike", x, low=-step, high=step))
    noisy = add("Cast", add("Add", x, error), to=int(value.dtype))
    noisy.dtype = value.dtype
    return noisy


def inexact_nodes(model: Model, exact: Collection[str]) -> list[Node]:
    """The nodes that weights or float inputs flow into. Sizes and the `exact` inputs were never rounded."""
    inexact = {v for v in model.graph.inputs if v.dtype in FLOATS and v.name not in exact}
    found = []
    for node in model.graph.nodes:
        record = record_of(node)
        reads = node.reads()[: 1 if Trait.CONVERTS in record.traits else None]
        if any(v in inexact or (v.const is not None and v.const.size > _WEIGHT) for v in reads):
            found.append(node)
            # Integers count too: quantized weights are integers, and become floats a step later.
            is_exact = Trait.READS_SHAPE in record.traits or record.kind is Kind.COMPARISON
            inexact.update(() if is_exact else node.outputs)
    return found


def open_interface(graph: Graph) -> None:
    """Pass the types that numpy lacks as float32, and read a declared size of 0 or less as "any"."""
    for index, (value, port) in enumerate(zip(graph.inputs, graph.input_ports, strict=True)):
        graph.input_ports[index] = port = _any_size(port)
        if port.dtype and port.dtype not in NATIVE:
            if port.default is not None:
                value.replace_with(constant(port.default))
            else:
                narrow = graph.add("Cast", [], {"to": int(port.dtype)})
                value.replace_with(narrow.output)
                narrow.set_inputs([value])
            default = port.default and Tensor.of(port.default.array(), DType.FLOAT32)
            graph.input_ports[index] = Port(port.name, DType.FLOAT32, port.shape, default=default)
    outputs = []
    for value, port in zip(graph.outputs, graph.output_ports, strict=True):
        dtype = port.dtype or value.dtype
        if dtype and dtype not in NATIVE:
            outputs.append((_cast(graph, value, DType.FLOAT32), Port(port.name, DType.FLOAT32)))
        else:
            outputs.append((value, _any_size(port)))
    graph.set_outputs(outputs)


def _any_size(port: Port) -> Port:
    shape = port.shape and tuple(None if isinstance(d, int) and d <= 0 else d for d in port.shape)
    return replace(port, shape=shape)
