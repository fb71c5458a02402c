"""Compute a node on operands whose axes are in another order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import REDUCTIONS, record_of
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    axis_of,
    ints_of,
    normal_axes,
    numbers,
    rank_of,
    require,
    shape_of,
)
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers.shapes import compose
from graphopt.rewrites.helpers.views import with_rank

Perm = tuple[int, ...]
_ELEMENTWISE = (Kind.UNARY, Kind.PARAMETRIC, Kind.BROADCASTING, Kind.COMPARISON)


@dataclass(slots=True)
class Permuted:
    """What a node becomes if its data is transposed by `perm`."""

    draft: Draft
    perm: Perm
    inputs: list[Value | None]
    attrs: dict[str, Any]
    #: The positions of the inputs that are transposed, besides constants.
    data: list[int]
    #: Whether the results come out transposed too. Those of a reduction that drops its axes do not.
    carries: bool = True

    @property
    def node(self) -> Node:
        return self.draft.root

    def places(self, axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(self.perm.index, normal_axes(axes, len(self.perm))))

    def reorder(self, index: int, runs: int = 1) -> None:
        """Reorder an input that has a number for each axis, or several runs of such numbers."""
        rank = len(self.perm)
        order = tuple(run * rank + axis for run in range(runs) for axis in self.perm)
        self.inputs[index] = self.draft.add("Gather", self.node.input(index), order)

    def rename_axes(self, index: int, default: tuple[int, ...] = ()) -> None:
        axes = ints_of(given) if (given := self.node.input(index)) else default
        like = self.node.input(1) if self.node.op == "Slice" else given  # a Slice's lists share a type
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = self.draft.constant(self.places(axes), like.dtype if like else DType.INT64)


def permuted(draft: Draft, perm: Perm) -> tuple[Permuted, list[Value]]:
    """The draft's root in the other order, and the values that replace its outputs. Raises `UnknownError`."""
    node = draft.root
    form = _elementwise if record_of(node).kind in _ELEMENTWISE else _FORMS.get(node.qualified)
    if form is None or node.domain or node.malformed:
        raise UnknownError
    form(new := Permuted(draft, perm, [*node.inputs], dict(node.attrs), data=[0]))
    require(new.data)
    for k in new.data:
        value = node.inputs[k]
        require(value and value.const is None and rank_of(value) == len(perm))
        new.inputs[k] = value and _transposed(draft, value, perm)
    twin = draft.adopt(node.graph.add(node.op, new.inputs, new.attrs, outputs=len(node.outputs), near=node))
    twin.name, twin.source = node.name, node.source
    if node.op == "Shape":
        axes = range(len(perm))[node.attrs.get("start") : node.attrs.get("end")]
        results = [draft.add("Gather", twin.output, new.places(tuple(axes)))]
    elif new.carries:
        results = [
            draft.add("Transpose", value, perm=new.places(tuple(range(len(perm))))) for value in twin.outputs
        ]
    else:
        results = twin.outputs
    for added in draft.nodes:
        added.name = added.name or f"{node.name}/{added.op}"
    return new, results


def perm_of(node: Node | None) -> Perm | None:
    """The permutation, if this is a Transpose that may go."""
    if node is None or node.qualified != "Transpose" or node.pinned or node.malformed or node.output.pinned:
        return None
    axes = tuple(range(len(node.output.shape or ())))
    perm: Perm = node.attrs.get("perm") or axes[::-1]
    return perm if tuple(sorted(perm)) == axes else None


def origin(value: Value) -> tuple[Value, Perm]:
    """The value before any Transposes, and what they do to it together."""
    total = tuple(range(rank_of(value)))
    while (node := value.producer) and (perm := perm_of(node)) and (before := node.input(0)):
        if len(perm) != len(total) or before.shape is None:
            break
        value, total = before, compose(perm, total)
    return value, total


def _transposed(draft: Draft, value: Value, perm: Perm) -> Value:
    source, before = origin(value)
    total = compose(before, perm)
    return source if [*total] == sorted(total) else draft.add("Transpose", source, perm=total)


def _elementwise(new: Permuted) -> None:
    new.data, rank = [], rank_of(new.node.output)
    require(rank == len(new.perm))
    for k, value in enumerate(new.node.inputs):
        if value is None:
            continue
        if value.const is None and rank_of(value) == rank:
            new.data.append(k)
        elif any(size != 1 for size in shape_of(value)):
            require(value.const is not None)
            new.inputs[k] = new.draft.add("Transpose", with_rank(new.draft, value, rank), perm=new.perm)


def _along_axis(new: Permuted, default: int = 0) -> None:
    (new.attrs["axis"],) = new.places((axis_of(new.node, default),))


def _concat(new: Permuted) -> None:
    _along_axis(new)
    new.data = [k for k, value in enumerate(new.inputs) if value and value.const is None]
    for k, value in enumerate(new.node.inputs):
        if value and value.const is not None:
            new.inputs[k] = new.draft.add("Transpose", value, perm=new.perm)


def _gather(new: Permuted) -> None:
    require(rank_of(new.node.input(1)) == 1)
    _along_axis(new)


def _normalization(new: Permuted) -> None:
    """Along the last axis is where runtimes do it fastest. The float64 LogSoftmax treats NaN by its place."""
    require(new.node.op == "LpNormalization" or new.draft.opset >= 13)
    require(axis_of(new.node, -1) != len(new.perm) - 1 and new.node.output.dtype is not DType.FLOAT64)
    _along_axis(new, -1)


def _quantizer(new: Permuted) -> None:
    require(not new.attrs.get("block_size"))
    if shape_of(new.node.input(1)) not in ((), (1,)):
        _along_axis(new, 1)


def _reduction(new: Permuted) -> None:
    """One along the last axis alone stays, since it may be part of a layer norm that a runtime fuses."""
    require(Trait.DROPS_NAN not in record_of(new.node).traits or new.node.output.dtype not in FLOATS)
    axes = normal_axes(ints_of(new.node.input(1)), len(new.perm))
    require(axes and axes != (len(new.perm) - 1,))
    new.inputs[1] = new.draft.constant(tuple(sorted(new.places(axes))), DType.INT64)
    new.carries = bool(new.attrs.get("keepdims", 1))
    rest = [axis for axis in new.perm if axis not in axes]
    require(new.carries or rest == sorted(rest))


def _pad(new: Permuted) -> None:
    if new.node.input(3):
        new.rename_axes(3)
    else:
        new.reorder(1, runs=2)


def _resize(new: Permuted) -> None:
    """Only channels first is implemented in every mode, and integers are interpolated otherwise there."""
    node = new.node
    if node.attrs.get("mode", "nearest") != "nearest":
        # If axis 1 keeps its size, onnxruntime takes it for the channels, and spreads a NaN along the last.
        require(
            node.output.dtype in FLOATS and at(shape_of(node.output), 1) != at(shape_of(node.input(0)), 1)
        )
    require(node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    if axes := node.attrs.get("axes"):
        new.attrs["axes"] = new.places(axes)
        require(min(new.attrs["axes"]) >= 2)
        return
    for k, value in enumerate(node.inputs):
        if k and value and shape_of(value) == (len(new.perm),):
            new.reorder(k)
            if value.dtype in FLOATS:
                require(value.const is not None and (value.const.array()[[*new.perm[:2]]] == 1).all())
            else:
                require(all(shape_of(node.output)[a] == shape_of(node.input(0))[a] for a in new.perm[:2]))
        elif k and value:
            require(shape_of(value) in ((0,), (2 * len(new.perm),)))


def _shape(new: Permuted) -> None:
    new.attrs, new.carries = {}, False


def _slice(new: Permuted) -> None:
    (count,) = numbers(shape_of(new.node.input(1), 1))
    new.rename_axes(3, tuple(range(count)))


_FORMS: dict[str, Callable[[Permuted], None]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear"), _quantizer),
    **dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax"), _normalization),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Concat": _concat,
    "Gather": _gather,
    "Pad": _pad,
    "Shape": _shape,
    "Slice": _slice,
    "Split": _along_axis,
    "Tile": lambda new: new.reorder(1),
}
