"""Spell a node in another way, with the same operator.

Most of these steps also take nodes to older opsets.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from graphopt.graph import dims
from graphopt.graph.attributes import is_default
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node
from graphopt.graph.records import REDUCTIONS
from graphopt.graph.shapes.facts import UnknownError, numbers
from graphopt.graph.signatures import MOVED, signature_of, versions
from graphopt.graph.tensor import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.lowering.candidate import Candidate, Way
from graphopt.rewrites.opsets import axes, images
from graphopt.rewrites.opsets.constants import Constants
from graphopt.rewrites.opsets.move import Move, NoEquivalentError, Step, require
from graphopt.rewrites.passes.lowering import PLAIN_FORM

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_WINDOWED = (*_POOLS, "Conv", "ConvInteger", "ConvTranspose", "QLinearConv")


def plain_forms(node: Node) -> Iterator[Way]:
    """Runtimes differ in whether they want defaults left out or written out."""
    if not node.malformed and versions(node.qualified):
        yield partial(_respell, (*_steps(node), _without_defaults))
        yield partial(_respell, (*_steps(node), _without_defaults, _with_defaults))


def _steps(node: Node) -> Iterator[Step]:
    op = node.op
    yield _without_unused_outputs
    if "axis" in node.attrs and op not in ("OneHot", "DFT", "Flatten"):
        yield axes.positive_axis
    if op in REDUCTIONS:
        yield from (axes.reduction_axes, _every_axis)
    if "axes" in MOVED.get(op, (0, {}))[1]:
        yield axes.positive_axes
    if op in _WINDOWED:
        yield _explicit_pads
    if op in _POOLS:
        yield images.pool_in_floor_mode
    yield from _PARTICULAR.get(op, ())


def _respell(steps: tuple[Step, ...], candidate: Candidate) -> bool:
    node, opset = candidate.node, candidate.model.opset

    def spelling() -> object:
        return node.op, dict(node.attrs), [*node.inputs], len(node.outputs)

    before = spelling()
    for step in steps:
        # A step that fails may have done half of its work.
        op, attrs, inputs = node.op, dict(node.attrs), [*node.inputs]
        try:
            step(Move(node, Draft(node, opset), Constants([], opset), node.op, opset, opset))
        except (NoEquivalentError, UnknownError, LookupError, TypeError, ValueError):
            node.op, node.attrs = op, attrs
            node.set_inputs(inputs)
    candidate.log.add(PLAIN_FORM.name, [node])
    return spelling() != before


def _without_unused_outputs(move: Move) -> None:
    schema, node = move.draft.schema(move.op), move.node
    count = len(node.outputs)
    while (
        count > 1
        and not node.outputs[count - 1].uses
        and schema.outputs[min(count, len(schema.outputs)) - 1].option == "?"
    ):
        count -= 1
    # The outputs of a BatchNormalization say that it trains, and those of an Attention come in pairs.
    if node.op != "BatchNormalization" and (count == 1 or node.op != "Attention"):
        move.drop_unused_outputs(count)


def _without_defaults(move: Move) -> None:
    if schema := signature_of(node := move.node, move.source):
        for name, attribute in schema.attrs.items():
            is_implied = (
                name in node.attrs and name != "kernel_shape" and is_default(schema, name, node.attrs[name])
            )
            if is_implied and not attribute.required:
                del node.attrs[name]


def _with_defaults(move: Move) -> None:
    if schema := signature_of(node := move.node, move.source):
        for name, attribute in schema.attrs.items():
            # Some defaults hold for only one direction, or make other attributes invalid.
            if attribute.default is not None and name not in (
                "activations",
                "auto_pad",
                "keep_aspect_ratio_policy",
            ):
                node.attrs.setdefault(name, attribute.default)
        if "Conv" in node.op and "kernel_shape" in schema.attrs:
            with suppress(NoEquivalentError):
                node.attrs["kernel_shape"] = _kernel(move)


def _every_axis(move: Move) -> None:
    if move.node.op in REDUCTIONS and move.node.input(1) is None and move.shape():
        move.put(1, [*range(len(move.shape()))])


def _unit_axes(move: Move) -> None:
    if move.node.input(1) is None:
        require(all(isinstance(size, int) for size in move.shape()), "a dynamic size may be 1")
        if ones := [axis for axis, size in enumerate(move.shape()) if size == 1]:
            move.put(1, ones)


def _kernel(move: Move) -> tuple[int, ...]:
    kernel = move.node.attrs.get("kernel_shape") or move.shape(3 if move.op == "QLinearConv" else 1)[2:]
    return numbers(kernel)


def _explicit_pads(move: Move) -> None:
    """`auto_pad`, or a ConvTranspose's `output_shape`, as the amounts that it stands for."""
    attrs, sizes = move.node.attrs, move.shape()[2:]
    mode, wanted = attrs.pop("auto_pad", "NOTSET"), attrs.pop("output_shape", ())[-len(sizes) :]
    if mode == "VALID":
        attrs.pop("pads", None)
    if not (mode.startswith("SAME") or wanted):
        return
    strides, dilations = (attrs.get(name) or (1,) * len(sizes) for name in ("strides", "dilations"))
    totals = []
    for k, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        window = (_kernel(move)[k] - 1) * dilations[k] + 1
        if move.op == "ConvTranspose":
            extra = window + attrs.get("output_padding", (0,) * len(sizes))[k]
            total = stride * (size - 1) + extra - wanted[k] if wanted else extra - stride
        else:
            require(stride == 1 or isinstance(size, int), "the padding depends on a dynamic size")
            total = window - ((size % stride or stride) if isinstance(size, int) else 1)
        # onnxruntime shifts the windows of a pool whose padding comes out negative, and ignores its
        # dilations.
        is_plain = move.op not in _POOLS or dilations[k] == 1
        require(
            isinstance(total, int)
            and is_plain
            and (total >= 0 or (total == -1 and "Transpose" not in move.op)),
            "no amounts are the same",
        )
        totals.append(max(total, 0))
    before = [total // 2 if mode == "SAME_UPPER" else total - total // 2 for total in totals]
    attrs["pads"] = (*before, *(total - first for total, first in zip(totals, before, strict=True)))
    if move.op in _POOLS:
        attrs.pop("ceil_mode", None)


def _split_sizes(move: Move) -> None:
    """From opset 18 on, a Split needs its sizes or their number."""
    axes.split_sizes(move)
    if move.node.input(1) is None:
        size, parts = move.shape()[move.node.attrs.get("axis", 0)], len(move.node.outputs)
        move.put(1, [numbers([size])[0] // parts] * parts)


def _resize_every_axis(move: Move) -> None:
    """A policy for the aspect ratio would reach the other axes too, once they are listed."""
    node = move.node
    if node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        images.resize_every_axis(move)


def _without_unused_fill(move: Move) -> None:
    if move.node.attrs.get("mode", "constant") != "constant" and not move.node.input(3):
        move.keep_inputs(2)


def _with_fill(move: Move) -> None:
    move.node.attrs.setdefault("value", Tensor.of([0], DType.FLOAT32))


def _with_result_type(move: Move) -> None:
    move.node.attrs.setdefault("dtype", int(move.dtype()))


def _positive_places(move: Move) -> None:
    if (places := move.array(1)).min(initial=0) < 0:
        sizes = dims.static(move.shape()[: places.shape[-1]])
        require(sizes, "an indexed axis has a dynamic size")
        move.put(1, places + (places < 0) * np.array(sizes), move.dtype(1))


def _without_full_lengths(move: Move) -> None:
    if move.node.input(4) and not move.node.attrs.get("layout") and {*move.ints(4)} == {move.shape()[0]}:
        move.node.set_input(4, None)


_PARTICULAR: dict[str, tuple[Step, ...]] = {
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (_without_full_lengths,)),
    **dict.fromkeys(("Gather", "GatherElements", "ScatterElements"), (axes.positive_indices,)),
    **dict.fromkeys(("RandomNormalLike", "RandomUniformLike"), (_with_result_type,)),
    "ConstantOfShape": (_with_fill,),
    "Pad": (axes.pad_every_axis, _without_unused_fill),
    "Reshape": (axes.reshape_without_allowzero,),
    "Resize": (_resize_every_axis, images.resize_without_symmetry),
    "ScatterND": (_positive_places,),
    "Split": (_split_sizes,),
    "Squeeze": (_unit_axes,),
}
