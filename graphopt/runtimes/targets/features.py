"""Describe a node by its features: the short phrases that a target's table states its faults in.

The tables hold these phrases as text. After changing one, write the tables again.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from graphopt.graph import dims
from graphopt.graph.attributes import default_of, is_default
from graphopt.graph.dtypes import FLOATS, INTEGERS, NATIVE
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import BROADCASTING, record_of
from graphopt.graph.signatures import Schema, signature_of, versions
from graphopt.graph.vendors import vendor_schema

MAX_RANK = 5
#: Constants up to this size are read, since they may be axes, sizes or indices. Larger ones are weights.
_SMALL = 64
#: How many nodes are searched for an input of the model, before a value is taken to depend on one.
_SEARCHED = 200
#: Their float constants set what is computed. Those of other operators are data.
_PARAMETERS = {"scales", "roi", "min", "max", "constant_value", "ratio", "depth", "delta"}


def features_of(node: Node, opset: int) -> frozenset[str]:
    """The node must be inferred. What is not known of it gives no feature."""
    schema = signature_of(node, opset) or vendor_schema(node.domain, node.op)
    if schema is None or node.malformed:
        return frozenset()
    found = {*_opsets(node, opset), *_attributes(node, schema), *_operands(node, schema)}
    found |= {f"{formal.type}={value.dtype}" for formal, value in schema.pairs(node) if value.dtype}
    found |= {f"{formal.type} is {kind}" for formal, v in schema.pairs(node) for kind in _kinds(v)}
    for k, formal in enumerate(schema.outputs):
        if formal.option == "?":
            is_there = k < len(node.outputs) and k not in node.omitted
            found.add(f"{'the' if is_there else 'no'} output {formal.name}")
    if _follows_convolution(node.input(0)):
        found.add("an input from a Conv")
    if node.op in BROADCASTING or node.op in ("MatMul", "PRelu"):
        found.update(_broadcasting(node))
    if particular := _PARTICULAR.get(node.qualified):
        with suppress(
            ArithmeticError, LookupError, TypeError, ValueError
        ):  # an invalid node's operands may not fit
            found.update(phrase for phrase, holds in particular(node).items() if holds)
    return frozenset(found)


def depends_on_data(value: Value) -> bool:
    """Whether a value depends on the elements of an input, and not only on constants and shapes."""
    pending, seen = [value], {value}
    for value in pending:
        if value.const is not None:
            continue
        node = value.producer
        if node is None or node.subgraphs() or len(seen) > _SEARCHED:
            return True
        if Trait.READS_SHAPE not in record_of(node).traits:
            fresh = [v for v in dict.fromkeys(node.inputs) if v and v not in seen]
            pending += fresh
            seen.update(fresh)
    return False


def _follows_convolution(value: Value | None) -> bool:
    """Runtimes keep such a value in a layout of their own, also through activations, sums and pools."""
    for _ in range(8):
        if value is None or (node := value.producer) is None:
            break
        if node.op == "Conv":
            return True
        is_kept = node.op in BROADCASTING or record_of(node).kind in (
            Kind.UNARY,
            Kind.PARAMETRIC,
            Kind.POOL,
            Kind.NORMALIZATION,
        )
        value = next((v for v in node.inputs if v and v.const is None), None) if is_kept else None
    return False


def _kinds(value: Value) -> list[str]:
    if value.item:
        return ["a sequence"]
    return ["a float" if value.dtype in FLOATS else "no float" if value.dtype else "of unknown type"]


def _opsets(node: Node, opset: int) -> Iterator[str]:
    for schema in versions(node.qualified)[1:]:
        yield f"opset {schema.since} or later" if opset >= schema.since else f"an opset before {schema.since}"


def _attributes(node: Node, schema: Schema) -> Iterator[str]:
    later = (
        name for version in versions(node.qualified) if version.since > schema.since for name in version.attrs
    )
    for name in {*node.attrs, *schema.attrs, *later} - {"to", "equation"}:
        given = node.attrs.get(name, default_of(schema, name))
        yield f"{name} {'given' if name in node.attrs else 'left out'}"
        if name in node.attrs and not is_default(schema, name, given):
            yield f"{name} not at its default"
        if isinstance(given, str):
            yield f"{name}={given}"
        elif name == "axis" and isinstance(given, int):
            yield from _axes(name, [given], node)
        elif isinstance(given, int) and 0 <= given <= 3 and "size" not in name and "num" not in name:
            yield f"{name}={given}"
        elif isinstance(given, int | float | tuple) and not isinstance((*np.ravel([given]), 0)[0], str):
            yield from _numbers(name, np.ravel([given]).tolist(), node)


def _operands(node: Node, schema: Schema) -> Iterator[str]:
    if schema.inputs and schema.inputs[-1].option == "*":
        yield ("one input", "two inputs", "more than two inputs")[min(max(len(node.inputs), 1), 3) - 1]
    if all(value is None or value.const is not None for value in node.inputs):
        yield "only constant inputs"
    for k, formal in enumerate(schema.inputs):
        if formal.option == "?":
            yield f"{formal.name} {'given' if node.input(k) else 'left out'}"
        for value in node.inputs[k:] if formal.option == "*" else [node.input(k)]:
            if value is not None:
                yield from _operand(formal.name, value, node, is_data=k == 0)


def _operand(name: str, value: Value, node: Node, is_data: bool) -> Iterator[str]:
    yield f"{name} {'computed' if value.const is None else 'constant'}"
    if value.const is None and depends_on_data(value):
        yield f"{name} dependent on data"
    if (shape := value.shape) is not None:
        yield f"{name} of rank {min(len(shape), MAX_RANK + 1)}"
        for rank in range(1, MAX_RANK + 1):
            yield f"{name} of rank {rank} or more" if len(shape) >= rank else f"{name} of rank below {rank}"
        if (sizes := dims.static(shape)) is None:
            yield f"{name} of dynamic shape"
        elif (size := math.prod(sizes)) < 2:
            yield f"{name} {'with one element' if size else 'empty'}"
        if dims.product(shape) not in (0, 1):
            yield f"{name} with several elements"
    tensor = value.const
    if (
        tensor is None
        or is_data
        or node.op in BROADCASTING
        or not 0 < tensor.size <= _SMALL
        or tensor.dtype not in NATIVE
    ):
        return
    if tensor.dtype in INTEGERS or (tensor.dtype in FLOATS and name in _PARAMETERS):
        yield from _numbers(name, tensor.array().ravel().tolist(), node)


def _numbers(name: str, numbers: list[Any], node: Node) -> Iterator[str]:
    if name in ("axis", "axes"):
        yield from _axes(name, numbers, node)
        return
    half = len(numbers) // 2
    tests = {
        "negative": any(x < 0 for x in numbers),
        "zero": 0 in numbers,
        "nonzero": any(numbers),
        "above 1": any(x > 1 for x in numbers),
        "between 0 and 1": any(0 < x < 1 for x in numbers),
        "fractional": any(math.isfinite(x) and x % 1 for x in numbers),
        "beyond int32": any(not -(2**31) <= x < 2**31 for x in numbers),
        "unequal at the two ends": name == "pads" and numbers[:half] != numbers[half:],
        "unequal": len({*numbers}) > 1,
    }
    yield from (f"{name} {phrase}" for phrase, holds in tests.items() if holds)


def _axes(name: str, axes: list[int], node: Node) -> Iterator[str]:
    if any(axis < 0 for axis in axes):
        yield f"{name} negative"
    if len(axes) > 1:
        yield f"several {name}"
    if (first := node.input(0)) and first.shape:
        rank = len(first.shape)
        placed = [axis + rank * (axis < 0) for axis in axes]
        yield f"{name} {'with' if rank - 1 in placed else 'without'} the last"
        yield f"{name} {'with' if 0 in placed else 'without'} the first"
        if placed != sorted(placed):
            yield f"{name} unsorted"


def _broadcasting(node: Node) -> Iterator[str]:
    shapes = [value.shape for value in node.inputs if value and value.shape is not None]
    if len({*map(len, shapes)}) > 1:
        yield "inputs of different ranks"
    if node.op == "MatMul":
        shapes = [shape[:-2] for shape in shapes]
    if len({*shapes}) > 1:
        yield "broadcasting"
        if node.op != "MatMul" and node.output.shape is not None and node.output.shape not in shapes:
            yield "broadcasting both ways"


def _constant(node: Node, index: int) -> list[Any]:
    tensor = value.const if (value := node.input(index)) else None
    return tensor.array().ravel().tolist() if tensor and tensor.size <= _SMALL else []


def _static(node: Node, index: int) -> list[int]:
    """An operand's shape, with 0 for each size that is not a number."""
    value = node.input(index)
    return [size if isinstance(size, int) else 0 for size in (value and value.shape) or ()]


def _bit_shift(node: Node) -> dict[str, bool]:
    amounts = _constant(node, 1)
    is_within = bool(amounts) and all(0 <= amount < node.output.dtype.bits for amount in amounts)
    return {"a shift that may exceed the width": not is_within}


def _clip(node: Node) -> dict[str, bool]:
    return {"min above max": any(a > b for a, b in zip(_constant(node, 1), _constant(node, 2), strict=False))}


def _einsum(node: Node) -> dict[str, bool]:
    equation = str(node.attrs.get("equation", "")).replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.replace("...", "").split(",")
    return {
        "an ellipsis": "..." in equation,
        "an implicit result": not arrow,
        "a scalar result": bool(arrow) and not right,
        "a diagonal": any(len({*term}) < len(term) for term in terms),
        "a sum within one operand": bool(arrow) and any(equation.count(c) == 1 for c in "".join(terms)),
        "capital letters": bool(re.search("[A-Z]", equation)),
    }


def _gather_elements(node: Node) -> dict[str, bool]:
    data, indices = ([*((value and value.shape) or ())] for value in node.inputs)
    others = [k for k in range(len(data)) if k != node.attrs.get("axis", 0) % len(data)]
    return {"indices that may not span the data": any(data[k : k + 1] != indices[k : k + 1] for k in others)}


def _gather_nd(node: Node) -> dict[str, bool]:
    return {"indices that may be negative": min(_constant(node, 1), default=-1) < 0}


def _trilu(node: Node) -> dict[str, bool]:
    rows, columns = ((node.output.shape or ()) or (1, 0))[-2:]
    return {"a matrix that may be taller than wide": not dims.at_most(rows, columns)}


def _split(node: Node) -> dict[str, bool]:
    sizes = {value.shape for value in node.outputs}
    return {"parts that may be unequal": len(sizes) > 1 or None in sizes}


def _resize(node: Node) -> dict[str, bool]:
    before, after = (node.input(0) or node.output).shape or (), node.output.shape or ()
    pairs = [(a, b) for a, b in zip(before, after, strict=False) if isinstance(a, int) and isinstance(b, int)]
    scales = _constant(node, min(2, len(node.inputs) - 1)) or [b / a for a, b in pairs if a]
    return {
        "an axis that shrinks": any(scale < 1 for scale in scales),
        "a factor that is not whole": any(scale % 1 for scale in scales),
        "a result of size 1": any(b == 1 < a for a, b in pairs),
        "a resized batch or channel axis": any(
            a != b for a, b in zip(before[:2], after, strict=False) if isinstance(b, int)
        ),
    }


def _pad(node: Node) -> dict[str, bool]:
    pads, shape = _constant(node, 1), _static(node, 0)
    if node.input(3) or len(pads) != 2 * len(shape):
        return {}
    return {
        "pads as long as their axis": any(0 < size <= pad for size, pad in zip(shape * 2, pads, strict=True)),
        "a padded batch or channel axis": any(pads[:2] + pads[len(shape) :][:2]),
    }


def _pool(node: Node) -> dict[str, bool]:
    """With `ceil_mode`, the last window along an axis may not fit."""
    attrs, count = node.attrs, len(node.attrs["kernel_shape"])
    if not attrs.get("ceil_mode"):
        return {}
    strides, dilations = (attrs.get(name) or (1,) * count for name in ("strides", "dilations"))
    pads, sizes, overhangs, starts = attrs.get("pads") or (0,) * 2 * count, _static(node, 0)[2:], False, False
    for k, size in enumerate(sizes or [0] * count):
        window = (attrs["kernel_shape"][k] - 1) * dilations[k] + 1
        beyond = -(size + pads[k] + pads[count + k] - window) % strides[k] if size else strides[k] - 1
        overhangs |= beyond > 0
        starts |= beyond + pads[count + k] >= window
    return {"a window that may overhang": overhangs, "a window that may start in the padding": starts}


def _attention(node: Node) -> dict[str, bool]:
    q, k = _static(node, 0), _static(node, 1)
    heads = (q[1], k[1]) if len(q) == len(k) == 4 else map(node.attrs.get, ("q_num_heads", "kv_num_heads"))
    return {"grouped heads": len({*heads}) > 1}


#: The features that only one operator has.
_PARTICULAR: dict[str, Callable[[Node], dict[str, bool]]] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "Attention": _attention,
    "BitShift": _bit_shift,
    "Clip": _clip,
    "Einsum": _einsum,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Resize": _resize,
    "Split": _split,
    "Trilu": _trilu,
}
