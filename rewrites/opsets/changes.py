"""ONNX's changelog as a table: each version of an operator that changed more than its signature shows.

A new type, or a new attribute or input whose default keeps the old meaning, needs no entry: `signatures`
refuses a node that uses it.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from graphopt.graph.dtypes import DType
from graphopt.graph.records import REDUCTIONS
from graphopt.rewrites.opsets import arithmetic, axes, control, images
from graphopt.rewrites.opsets.move import Move, NoEquivalentError, Step, require


@dataclass(frozen=True, slots=True)
class Change:
    #: The opset that brought the change.
    version: int
    #: Operators, with spaces between them.
    ops: str
    #: Takes a node from the opset before `version` to `version`.
    up: Step | None = None
    #: Takes it back.
    down: Step | None = None


def _refuse(reason: str) -> Step:
    def step(move: Move) -> None:
        raise NoEquivalentError(reason)

    return step


def _rename(op: str) -> Step:
    def step(move: Move) -> None:
        move.node.op = op

    return step


def _drop(*names: str) -> Step:
    """Attributes that have no effect on the types that the other opset takes."""

    def step(move: Move) -> None:
        for name in names:
            move.node.attrs.pop(name, None)

    return step


def _spell_out(**defaults: Any) -> Step:
    """Write down defaults that the other opset does not share."""

    def step(move: Move) -> None:
        move.node.attrs = defaults | move.node.attrs

    return step


def _replace(name: str, **words: str) -> Step:
    def step(move: Move) -> None:
        if move.node.attrs.get(name) in words:
            move.node.attrs[name] = words[move.node.attrs[name]]

    return step


def _new_values(version: int, ops: str, name: str, *values: str) -> Change:
    """An attribute gained these values."""

    def down(move: Move) -> None:
        given = move.node.attrs.get(name)
        require(given not in values, f"{name}={given} came with opset {version}")

    return Change(version, ops, down=down)


def _new_attribute(version: int, ops: str, name: str, before: float | str) -> Change:
    """A new attribute whose default is not what the operator did `before`."""

    def down(move: Move) -> None:
        same = move.node.attrs.pop(name, None) == before
        require(same, f"before opset {version} it acts as with {name}={before}")

    return Change(version, ops, _spell_out(**{name: before}), down)


_OLD_BROADCAST = "Add And Div Equal Gemm Greater Less Mul Or Pow Sub Xor"
_SOFTMAXES = "Hardmax LogSoftmax Softmax"
_REDUCTIONS = " ".join(REDUCTIONS)
_QUANTIZERS = "DequantizeLinear QuantizeLinear"
_SCATTERS = "ScatterElements ScatterND"
_SEQUENCES = control.refuse_values(
    "sequence", "SequenceConstruct SequenceEmpty SequenceInsert SplitToSequence"
)
_OPTIONALS = control.refuse_values("optional", "Optional")
_SCAN_BATCHES = _refuse("Scan has a batch axis in opset 8, and none after it")

#: Where an operator has several entries for one version, they apply in this order.
CHANGES = (
    # No model moves below opset 7, so these have no way down.
    Change(2, "GlobalLpPool LpPool", up=images.whole_p),
    Change(4, "Concat", up=_spell_out(axis=1)),
    Change(6, "Cast", up=arithmetic.cast_to_number),
    Change(6, "Selu", up=_spell_out(alpha=1.6732, gamma=1.0507)),
    Change(6, "Tile", up=_refuse("Tile has other inputs from opset 6 on")),
    Change(7, _OLD_BROADCAST, up=arithmetic.align_at_the_end),
    Change(7, "BatchNormalization", up=arithmetic.batch_norm_for_inference),
    Change(7, "Dropout", up=arithmetic.dropout_without_mask),
    Change(7, "PRelu", up=arithmetic.slope_for_each_channel),
    Change(7, "Upsample", up=images.upsample_by_scales),
    # Opsets 8 to 10.
    Change(8, "Max Mean Min Sum", down=arithmetic.without_broadcasting),
    Change(8, "MaxPool", down=_drop("storage_order")),
    Change(9, "Scan", _SCAN_BATCHES, _SCAN_BATCHES),
    Change(9, "Upsample", images.scales_as_input, images.scales_as_attribute),
    Change(10, "AveragePool MaxPool", down=images.pool_in_floor_mode),
    Change(10, "Dropout", arithmetic.dropout_without_mask, arithmetic.dropout_without_mask),
    Change(10, "Resize", down=images.resize_as_upsample),
    Change(10, "Slice", down=axes.unit_steps),
    Change(10, "Upsample", up=_rename("Resize")),
    # Opset 11, which brought negative axes and indices.
    Change(11, f"ArgMax ArgMin Compress Concat Flatten Split {_SOFTMAXES}", down=axes.positive_axis),
    Change(11, f"Slice Squeeze Unsqueeze {_REDUCTIONS}", down=axes.positive_axes),
    Change(11, "Clip", arithmetic.clip_with_bounds, arithmetic.clip_with_bounds),
    Change(11, "Clip", down=arithmetic.ordered_bounds),
    Change(11, "Gather ScatterElements", down=axes.positive_indices),
    Change(11, "Gemm", down=arithmetic.gemm_with_bias),
    Change(11, "If", down=control.branches_of_one_shape),
    Change(11, "Loop", down=control.loop_with_state),
    Change(11, "OneHot", down=axes.one_hot),
    Change(11, "Resize", images.resize_with_modes, images.resize_without_modes),
    Change(11, "Scan", down=axes.positive_scan_axes),
    Change(11, "Scatter", up=_rename("ScatterElements")),
    Change(11, "ScatterElements", down=_rename("Scatter")),
    Change(11, "TopK", down=axes.last_axis_by_default),
    # Opsets 12 to 17.
    Change(12, "Celu", down=arithmetic.celu_as_elu),
    Change(12, "Clip", down=arithmetic.half_clip_with_bounds),
    Change(12, "Dropout", arithmetic.dropout_without_mask, arithmetic.dropout_for_inference),
    Change(12, "Pow", down=arithmetic.retyped(1)),
    Change(13, _QUANTIZERS, down=arithmetic.quantize_whole_tensor),
    Change(13, _SOFTMAXES, axes.softmax_of_one_axis, axes.softmax_of_trailing_axes),
    Change(13, "If Loop", down=_SEQUENCES),
    Change(13, "ReduceSum", down=axes.reduction_axes),
    Change(13, "Resize", images.resize_leaves_inputs_out, images.resize_takes_empty_inputs),
    Change(
        14, "BatchNormalization", arithmetic.batch_norm_for_inference, arithmetic.batch_norm_for_inference
    ),
    Change(14, "BatchNormalization", down=arithmetic.retyped(3, 4)),
    Change(14, "Identity", down=_SEQUENCES),
    Change(14, "Reshape", down=axes.reshape_without_allowzero),
    Change(15, "BatchNormalization", down=arithmetic.retyped(1, 2)),
    Change(15, "CastLike", down=arithmetic.cast_like_as_cast),
    Change(15, "Shape", down=axes.whole_shape),
    Change(16, "Identity If Loop", down=_OPTIONALS),
    _new_attribute(16, "RoiAlign", "coordinate_transformation_mode", "output_half_pixel"),
    # Opsets 18 to 22.
    Change(18, " ".join(REDUCTIONS - {"ReduceSum"}), down=axes.reduction_axes),
    Change(18, "LpPool", down=images.pool_in_floor_mode),
    Change(18, "OptionalGetElement OptionalHasElement", down=control.optional_operand),
    Change(18, "Pad", down=axes.pad_every_axis),
    Change(18, "Resize", down=images.resize_every_axis),
    _new_values(18, _SCATTERS, "reduction", "max", "min"),
    Change(18, "Split", axes.count_outputs, axes.split_sizes),
    Change(19, "AveragePool", down=images.pool_without_negative_padding),
    Change(19, "Cast CastLike QuantizeLinear", down=_drop("saturate")),
    _new_values(19, "Pad", "mode", "wrap"),
    Change(19, "Resize", down=images.resize_without_symmetry),
    Change(20, "DFT", axes.dft_axis_as_input, axes.dft_axis_as_attribute),
    Change(
        20, "GridSample", _replace("mode", bilinear="linear", bicubic="cubic"), images.grid_sample_of_images
    ),
    Change(20, "GridSample", down=_replace("mode", linear="bilinear", cubic="bicubic")),
    Change(
        21, "GroupNormalization", arithmetic.group_norm_by_channel, arithmetic.group_norm_as_instance_norm
    ),
    Change(21, "QuantizeLinear", down=arithmetic.quantize_by_zero_point),
    Change(22, "AveragePool LpPool MaxPool", images.pool_with_fewer_windows, images.pool_with_fewer_windows),
    # Opset 23 and later.
    Change(23, "DequantizeLinear", down=arithmetic.as_type_of_scale("output_dtype")),
    Change(23, "QuantizeLinear", down=arithmetic.as_type_of_scale("precision")),
    Change(24, "Attention", arithmetic.attention_with_whole_mask, arithmetic.attention_with_whole_mask),
    Change(24, "Cast CastLike", down=_drop("round_mode")),
    Change(27, "Range", down=_drop("stash_type")),
    Change(29, "GatherND ScatterND", down=arithmetic.retyped(1, to=DType.INT64)),
    Change(29, "Gemm", down=arithmetic.gemm_of_matrices),
    _new_attribute(29, "HammingWindow", "alpha", float(np.float32(25 / 46))),
    _new_attribute(29, "HammingWindow", "beta", float(np.float32(21 / 46))),
    # ONNX's checker cannot expand the older definitions unless the axes are given.
    Change(29, "MeanVarianceNormalization", down=_spell_out(axes=(0, 2, 3))),
    _new_values(29, _SCATTERS, "reduction", "mean"),
)


@cache
def steps_for(op: str, version: int, up: bool) -> tuple[Step, ...]:
    changes = (change for change in CHANGES if change.version == version and op in change.ops.split())
    return tuple(step for change in changes if (step := change.up if up else change.down))
