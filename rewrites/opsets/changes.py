"""ONNX's changelog as a table: each version of an operator that changed more than its signature shows.

A new type, or a new attribute or input whose default keeps the old meaning, needs no entry: `signatures`
refuses a node that uses it.
"""

from dataclasses import dataclass
from functools import cache, partial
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
    #: Serves in either direction.
    both: Step | None = None


def _refuse(move: Move, reason: str) -> None:
    raise NoEquivalentError(reason)


def _rename(move: Move, op: str) -> None:
    move.node.op = op


def _drop(move: Move, name: str) -> None:
    """Remove an attribute that has no effect on the types that the other opset takes."""
    move.node.attrs.pop(name, None)


def _spell_out(move: Move, **defaults: Any) -> None:
    """Write down defaults that the other opset does not share."""
    move.node.attrs = defaults | move.node.attrs


def _rename_mode(move: Move, **names: str) -> None:
    if (mode := move.node.attrs.get("mode")) in names:
        move.node.attrs["mode"] = names[mode]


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

    return Change(version, ops, lambda move: _spell_out(move, **{name: before}), down)


_OLD_BROADCAST = "Add And Div Equal Gemm Greater Less Mul Or Pow Sub Xor"
_SOFTMAXES = "Hardmax LogSoftmax Softmax"
_REDUCTIONS = " ".join(REDUCTIONS)
_QUANTIZERS = "DequantizeLinear QuantizeLinear"
_SCATTERS = "ScatterElements ScatterND"
_SEQUENCES = partial(control.refuse_values, kind="sequence")
_OPTIONALS = partial(control.refuse_values, kind="optional")

#: Where an operator has several entries for one version, they apply in this order.
CHANGES = (
    # No model moves below opset 7, so these have no way down.
    Change(2, "GlobalLpPool LpPool", up=images.whole_p),
    Change(4, "Concat", up=partial(_spell_out, axis=1)),
    Change(6, "Cast", up=arithmetic.cast_to_number),
    Change(6, "Selu", up=partial(_spell_out, alpha=1.6732, gamma=1.0507)),
    Change(6, "Tile", up=partial(_refuse, reason="Tile has other inputs from opset 6 on")),
    Change(7, _OLD_BROADCAST, up=arithmetic.align_at_the_end),
    Change(7, "BatchNormalization", up=arithmetic.batch_norm_for_inference),
    Change(7, "Dropout", up=arithmetic.dropout_without_mask),
    Change(7, "PRelu", up=arithmetic.slope_for_each_channel),
    Change(7, "Upsample", up=images.upsample_by_scales),
    # Opsets 8 to 10.
    Change(8, "Max Mean Min Sum", down=arithmetic.without_broadcasting),
    Change(8, "MaxPool", down=partial(_drop, name="storage_order")),
    Change(9, "Scan", both=partial(_refuse, reason="Scan has a batch axis in opset 8, and none after it")),
    Change(9, "Upsample", images.scales_as_input, images.scales_as_attribute),
    Change(10, "AveragePool MaxPool", down=images.pool_in_floor_mode),
    Change(10, "Dropout", both=arithmetic.dropout_without_mask),
    Change(10, "Resize", down=images.resize_as_upsample),
    Change(10, "Slice", down=axes.unit_steps),
    Change(10, "Upsample", up=partial(_rename, op="Resize")),
    # Opset 11, which brought negative axes and indices.
    Change(11, f"ArgMax ArgMin Compress Concat Flatten Split {_SOFTMAXES}", down=axes.positive_axis),
    Change(11, f"Slice Squeeze Unsqueeze {_REDUCTIONS}", down=axes.positive_axes),
    Change(11, "Clip", both=arithmetic.clip_with_bounds),
    Change(11, "Clip", down=arithmetic.ordered_bounds),
    Change(11, "Gather ScatterElements", down=axes.positive_indices),
    Change(11, "Gemm", down=arithmetic.gemm_with_bias),
    Change(11, "If", down=control.branches_of_one_shape),
    Change(11, "Loop", down=control.loop_with_state),
    Change(11, "OneHot", down=axes.one_hot),
    Change(11, "Resize", images.resize_with_modes, images.resize_without_modes),
    Change(11, "Scan", down=axes.positive_scan_axes),
    Change(11, "Scatter", up=partial(_rename, op="ScatterElements")),
    Change(11, "ScatterElements", down=partial(_rename, op="Scatter")),
    Change(11, "TopK", down=axes.last_axis_by_default),
    # Opsets 12 to 17.
    Change(12, "Celu", down=arithmetic.celu_as_elu),
    Change(12, "Clip", down=arithmetic.half_clip_with_bounds),
    Change(12, "Dropout", arithmetic.dropout_without_mask, arithmetic.dropout_for_inference),
    Change(12, "Pow", down=partial(arithmetic.retype, indices=[1])),
    Change(13, _QUANTIZERS, down=arithmetic.quantize_whole_tensor),
    Change(13, _SOFTMAXES, axes.softmax_of_one_axis, axes.softmax_of_trailing_axes),
    Change(13, "If Loop", down=_SEQUENCES),
    Change(13, "ReduceSum", down=axes.reduction_axes),
    Change(13, "Resize", images.resize_leaves_inputs_out, images.resize_takes_empty_inputs),
    Change(14, "BatchNormalization", both=arithmetic.batch_norm_for_inference),
    Change(14, "BatchNormalization", down=partial(arithmetic.retype, indices=[3, 4])),
    Change(14, "Identity", down=_SEQUENCES),
    Change(14, "Reshape", down=axes.reshape_without_allowzero),
    Change(15, "BatchNormalization", down=partial(arithmetic.retype, indices=[1, 2])),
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
    Change(19, "Cast CastLike QuantizeLinear", down=partial(_drop, name="saturate")),
    _new_values(19, "Pad", "mode", "wrap"),
    Change(19, "Resize", down=images.resize_without_symmetry),
    Change(20, "DFT", axes.dft_axis_as_input, axes.dft_axis_as_attribute),
    Change(20, "GridSample", up=partial(_rename_mode, bilinear="linear", bicubic="cubic")),
    Change(20, "GridSample", down=images.grid_sample_of_images),
    Change(20, "GridSample", down=partial(_rename_mode, linear="bilinear", cubic="bicubic")),
    Change(21, "GroupNormalization", up=arithmetic.group_norm_by_channel),
    Change(21, "GroupNormalization", down=arithmetic.group_norm_as_instance_norm),
    Change(21, "QuantizeLinear", down=arithmetic.quantize_by_zero_point),
    Change(22, "AveragePool LpPool MaxPool", both=images.pool_with_fewer_windows),
    # Opset 23 and later.
    Change(23, "DequantizeLinear", down=partial(arithmetic.as_type_of_scale, attribute="output_dtype")),
    Change(23, "QuantizeLinear", down=partial(arithmetic.as_type_of_scale, attribute="precision")),
    Change(24, "Attention", both=arithmetic.attention_with_whole_mask),
    Change(24, "Cast CastLike", down=partial(_drop, name="round_mode")),
    Change(27, "Range", down=partial(_drop, name="stash_type")),
    Change(29, "GatherND ScatterND", down=partial(arithmetic.retype, indices=[1], to=DType.INT64)),
    Change(29, "Gemm", down=arithmetic.gemm_of_matrices),
    _new_attribute(29, "HammingWindow", "alpha", float(np.float32(25 / 46))),
    _new_attribute(29, "HammingWindow", "beta", float(np.float32(21 / 46))),
    # ONNX's checker cannot expand the older definitions unless the axes are given.
    Change(29, "MeanVarianceNormalization", down=partial(_spell_out, axes=(0, 2, 3))),
    _new_values(29, _SCATTERS, "reduction", "mean"),
)


@cache
def steps_for(op: str, version: int, up: bool) -> tuple[Step, ...]:
    changes = (change for change in CHANGES if change.version == version and op in change.ops.split())
    return tuple(step for change in changes if (step := change.both or (change.up if up else change.down)))
