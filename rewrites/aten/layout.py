"""Keep what the rule language cannot see: strides, and which outputs are tensors of their own.

A rule may hand a reader the same elements in another order in memory. `view` then fails, and a caller who
writes to an output could overwrite a weight.
"""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from graphopt.formats.pt2.calls import Described, Tagged, add_call, arguments, described, is_tensor, set_call
from graphopt.formats.pt2.operators import effects_of
from graphopt.formats.pt2.program import Program
from graphopt.formats.pt2.save import contiguous_strides, tensor_meta
from graphopt.formats.pt2.schema import CPU, Json
from graphopt.formats.pt2.symbols import InexpressibleError, declared
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.ir import Graph, Node, Port, Value
from graphopt.graph.shapes.facts import UnknownError, at, require
from graphopt.rewrites.aten.codecs import list_of
from graphopt.rewrites.aten.memory import Memory, family
from graphopt.rewrites.aten.promotion import KINDS
from graphopt.rewrites.aten.table import PRESERVE_FORMAT, ROWS

_VIEWS = {"view.default", "_unsafe_view.default"}
_READS_STRIDES = ("as_strided", "view", "sym_stride", "sym_is_contiguous", "is_contiguous", "_reshape_alias")
_KEEPS_ORDER = {"to", "_to_copy", "clone", "nan_to_num", "isnan", "relu"}
_CONTIGUOUS_FORMAT = Tagged("as_memory_format", 1)
_CHANGES_LAYOUT = ("as_strided", "resize", "set_", "swap", "t_", "transpose_")
_ALWAYS_CONTIGUOUS = {"addmm", "bmm", "contiguous", "embedding", "linear", "mm"}
_ALWAYS_CONTIGUOUS |= {
    "layer_norm",
    "native_layer_norm",
    "_log_softmax",
    "_softmax",
    "log_softmax",
    "softmax",
}
#: From contiguous operands they make a contiguous result.
_KEEPS_CONTIGUITY = (
    {row.aten.partition(".")[0] for row in ROWS}
    | set(KINDS)
    | {"max_pool2d", "repeat", "roll", "tril", "triu"}
) - {"expand", "permute", "slice", "t", "transpose"}


@dataclass(frozen=True, slots=True)
class Layout:
    """How a graph stood before it was rewritten."""

    #: Each call's operator, and shallow copies of its inputs, which keep the layouts that they had.
    calls: dict[Node, tuple[str, list[Value | None]]]
    #: For each output: its storage, or None if that is an input's or a weight's.
    storages: list[Value | None]


def survey(graph: Graph, program: Program) -> Layout:
    memory = Memory(graph, program)
    storages = [None if s in memory.external else s for s in map(memory.storage, graph.outputs)]
    return Layout({n: (n.op, [*map(copy, n.inputs)]) for n in (*graph.nodes, graph.sink)}, storages)


def _layout(value: Value | None) -> tuple[Shape, Shape] | None:
    """The sizes and strides, where they are known. An axis of size 1 gets stride 0, as any will do."""
    found = described(value) if value else None
    if found is None or found.shape is None or found.strides is None:
        return None
    return found.shape, tuple(0 if n == 1 else s for n, s in zip(found.shape, found.strides, strict=True))


def _is_contiguous(value: Value | None) -> bool:
    if (layout := _layout(value)) is None:
        return False
    return all(n == 1 or a == b for n, a, b in zip(*layout, contiguous_strides(layout[0]), strict=True))


def _memory_order(shape: Shape, strides: Shape) -> list[int] | None:
    """The order of the axes in which the tensor is contiguous, if there is one."""
    order = [axis for axis, size in enumerate(shape) if size == 1]
    axes = {strides[axis]: axis for axis in range(len(shape)) if axis not in order}
    step: Dim = 1
    while len(order) < len(shape):
        if step not in axes:
            return None
        order.insert(0, axes.pop(step))
        step = step * shape[order[0]]
    return order


def _same(old: Value | None, new: Value | None) -> bool:
    if old is None or new is None or not is_tensor(new):
        return True
    if old.source is new.source or (_is_contiguous(old) and _is_contiguous(new)):
        return True
    return _layout(old) is not None and _layout(old) == _layout(new)


def _strides_of(node: Node, result: Value) -> Shape | None:
    """The strides of a call's result, where they follow from those of its operands."""
    operands = [value for value in node.inputs if is_tensor(value)]
    name, given, effects = family(node), arguments(node), effects_of(node.op)
    if result.shape is None:
        return None
    if (wanted := given.get("memory_format")) not in (None, PRESERVE_FORMAT):
        return contiguous_strides(result.shape) if wanted == _CONTIGUOUS_FORMAT and name == "clone" else None
    if first := _layout(operands[0]) if operands else None:
        if name in _REORDERS:
            with suppress(UnknownError):
                return _REORDERS[name]([*first[1]], given, result.shape)
        in_place = (
            effects is not None and effects.writes == ("self",) and not name.startswith(_CHANGES_LAYOUT)
        )
        unary = name in _KEEPS_ORDER and _memory_order(*first) is not None
        if first[0] == result.shape and (in_place or unary):
            return first[1]
    plain = name in _ALWAYS_CONTIGUOUS or (name in _KEEPS_CONTIGUITY and all(map(_is_contiguous, operands)))
    return contiguous_strides(result.shape) if plain else None


def _transposed(strides: list[Dim], given: dict[str, Any], _: Shape) -> Shape:
    a, b = list_of([given.get("dim0", 0), given.get("dim1", -1)])
    strides[a], strides[b] = at(strides, b), at(strides, a)
    return tuple(strides)


def _unsqueezed(strides: list[Dim], given: dict[str, Any], shape: Shape) -> Shape:
    require(shape and list_of([given.get("dim")]))
    strides.insert(given["dim"] % len(shape), 1)
    return tuple(strides)


_REORDERS: dict[str, Callable[[list[Dim], dict[str, Any], Shape], Shape]] = {
    "permute": lambda strides, given, _: tuple(at(strides, axis) for axis in list_of(given.get("dims"))),
    "transpose": _transposed,
    "t": _transposed,
    "unsqueeze": _unsqueezed,
}


def device_of(value: Value | None) -> Json | None:
    found = described(value) if value else None
    device: Json | None = found.json.get("device") if found else None
    return device


def _describe(value: Value, strides: Shape | None, device: Json, program: Program) -> None:
    before = described(value)
    if strides and value.shape and 0 in strides:  # `_layout` hides the strides of unit axes
        strides = tuple(
            1 if size == 1 and step == 0 else step for size, step in zip(value.shape, strides, strict=True)
        )
    meta = tensor_meta(value, strides, device, program.symbols)
    if before:  # the file's own spelling of the sizes, with their hints
        meta = before.json | ({"strides": meta["strides"]} if strides else {})
    description = Described("tensor_values", meta, value.shape, strides)
    value.source = Port(value.name, value.dtype, declared(value.shape), source=description)


def _nearby_device(node: Node) -> Json:
    """A 0-dim tensor on the CPU may mix with tensors on any device, and the result is on that one."""
    devices = [device for value in (*node.outputs, *node.inputs) if (device := device_of(value))]
    return next((device for device in devices if device["type"] != "cpu"), CPU)


def describe_new(graph: Graph, program: Program) -> None:
    """Give each new tensor the description that an exported program must hold."""
    graph.sort()
    for node in (*graph.nodes, graph.sink):
        _describe_constants(node, _nearby_device(node), program)
        for value in node.outputs:
            if value.source is None:
                _describe(value, _strides_of(node, value), _nearby_device(node), program)


def _describe_constants(node: Node, device: Json, program: Program) -> None:
    for value in node.inputs:
        if value and value.const and value.source is None:
            _describe(value, contiguous_strides(value.const.shape), device, program)


def mend(graph: Graph, program: Program, before: Layout, frozen: set[Node], device: Json) -> None:
    """Describe what is new, and see that each call and the caller still get what they rely on.

    `frozen` holds the calls that touch memory which is written to.
    """
    _separate_outputs(graph, program, before)
    graph.sort()
    for node in [*graph.nodes, graph.sink]:
        _describe_constants(node, device, program)
        op, inputs = before.calls.get(node, ("", []))
        survives = op == node.op and len(inputs) == len(node.inputs)
        moved = [k for k, old in enumerate(inputs) if not _same(old, node.inputs[k])] if survives else []
        if survives and not moved:
            continue
        if node in frozen or (node.op not in _VIEWS and _reads_strides(node)):
            for index in moved:
                _restore_layout(node, index, inputs[index], program)
            if survives:
                continue
        elif node.op in _VIEWS and not _is_contiguous(node.inputs[0]):
            given = arguments(node)
            set_call(node, "reshape.default", {"self": given["self"], "shape": given["size"]})
        for value in filter(is_tensor, node.outputs):
            _describe(value, _strides_of(node, value), device_of(value) or device, program)


def _reads_strides(node: Node) -> bool:
    """So may any operator that is not known, a nested graph, and the graph's caller."""
    return node.op.startswith(_READS_STRIDES) or effects_of(node.op) is None


def _restore_layout(node: Node, index: int, old: Value | None, program: Program) -> None:
    """Copy an operand into the order that the call was traced with."""
    value, layout = node.inputs[index], _layout(old)
    assert value is not None
    order = layout and _memory_order(*layout)
    if node is node.graph.sink and (value.pinned or not _is_contiguous(old)):
        return  # a caller can expect nothing of an output that was not contiguous
    if layout is None or order is None:
        raise InexpressibleError(f"{node.name!r} depends on strides that would change")
    if _is_contiguous(old):
        packed = add_call(node, "contiguous.default", {"self": value}, like=value)
    else:
        packed = _permuted(node, value, order, program)
        packed = add_call(node, "contiguous.default", {"self": packed}, like=packed)
        _describe(packed, contiguous_strides(packed.shape or ()), device_of(value) or CPU, program)
        packed = _permuted(node, packed, [*map(order.index, range(len(order)))], program)
    _describe(packed, layout[1], device_of(value) or CPU, program)
    node.set_input(index, packed)


def _permuted(near: Node, value: Value, order: list[int], program: Program) -> Value:
    result = add_call(near, "permute.default", {"self": value, "dims": order}, like=value)
    result.shape = tuple((value.shape or ())[axis] for axis in order)
    _describe(result, None, device_of(value) or CPU, program)
    return result


def _separate_outputs(graph: Graph, program: Program, before: Layout) -> None:
    """Copy an output that has come to share memory with an input, a weight or another output."""
    graph.sort()
    memory = Memory(graph, program)
    owners: dict[Value, Value | None] = dict.fromkeys(memory.external)
    for index, (value, was) in enumerate(zip(graph.outputs, before.storages, strict=True)):
        if is_tensor(value) and was is not None and owners.setdefault(memory.storage(value), was) is not was:
            graph.sink.set_input(index, add_call(graph.sink, "clone.default", {"self": value}, like=value))
