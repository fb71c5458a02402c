"""Steps for the operators that resize, sample and pool."""

from typing import NamedTuple

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Dim
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.shapes.facts import normal_axes
from graphopt.rewrites.opsets.move import Move, require

_COORDINATES = "coordinate_transformation_mode"
_ROI, _SCALES, _SIZES = 1, 2, 3


def upsample_by_scales(move: Move) -> None:
    attrs = move.node.attrs
    attrs["scales"] = (1.0, 1.0, attrs.pop("height_scale"), attrs.pop("width_scale"))
    if attrs.get("mode") == "bilinear":
        attrs["mode"] = "linear"


def scales_as_input(move: Move) -> None:
    move.put(1, move.node.attrs.pop("scales"), DType.FLOAT32)


def scales_as_attribute(move: Move) -> None:
    move.node.attrs["scales"] = tuple(map(float, move.array(1)))
    move.keep_inputs(1)


def resize_as_upsample(move: Move) -> None:
    scales = move.known(1)
    require(scales is not None and scales.min() >= 1, "it may shrink its input, and Upsample only enlarges")
    move.node.op = "Upsample"


def _nearest_modes(scales: Array) -> list[str]:
    """The modes that act as Resize-10, which rounds down where it enlarges and up where it shrinks."""
    inexact = scales[np.mod(1, scales.astype(np.float64)) != 0]  # elsewhere every coordinate is whole
    return [mode for mode, fits in (("floor", inexact > 1), ("ceil", inexact < 1)) if fits.all()]


def resize_with_modes(move: Move) -> None:
    node = move.node
    node.attrs[_COORDINATES] = "asymmetric"
    if node.attrs.get("mode", "nearest") == "nearest":
        scales = move.known(1)
        modes = ["floor"] if move.op == "Upsample" else [] if scales is None else _nearest_modes(scales)
        which = "are computed at run time" if scales is None else "do both"
        require(modes, f"it rounds down where it enlarges and up where it shrinks, and its scales {which}")
        node.attrs["nearest_mode"] = modes[0]
    node.set_inputs([node.inputs[0], move.draft.constant((), DType.FLOAT32), node.inputs[1]])


def _has_sizes(move: Move) -> bool:
    sizes = move.node.input(_SIZES)
    return sizes is not None and sizes.shape != (0,)


def _scales_for_sizes(move: Move) -> Array:
    """Runtimes multiply in float32 or float64, so a scale must give the size exactly in both."""
    sizes, shape = move.array(_SIZES), dims.static(move.shape())
    require(shape, "it is given sizes, and its input's are dynamic, so no constant scales give them")
    scales: Array = (sizes / np.array(shape)).astype(np.float32)
    exact = (scales.astype(np.float64) * np.array(shape) == sizes).all()
    require(exact, "no float32 scales give its sizes exactly")
    return scales


def resize_without_modes(move: Move) -> None:
    node = move.node
    mode, coordinates = node.attrs.get("mode", "nearest"), node.attrs.get(_COORDINATES, "half_pixel")
    rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
    require(mode != "cubic", "mode=cubic came with opset 11")
    lacking = f"{_COORDINATES}={coordinates} came with opset 11"
    centered = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    require(coordinates == "asymmetric" or (mode == "nearest" and centered), lacking)
    if _has_sizes(move):
        move.put(_SCALES, _scales_for_sizes(move), DType.FLOAT32)
    if mode == "nearest":
        scales = move.array(_SCALES)
        if centered:  # a whole scale repeats each element, whichever way the coordinates are counted
            require((scales % 1 == 0).all(), lacking)
        else:
            fits = rounding in _nearest_modes(scales) or len(_nearest_modes(scales)) == 2
            require(fits, f"nearest_mode={rounding} came with opset 11")
    move.become("Resize", node.inputs[0], node.inputs[_SCALES], mode=mode)


def resize_leaves_inputs_out(move: Move) -> None:
    """Until opset 13 an input that is not wanted is empty, and from then on it is left out."""
    node = move.node
    if node.attrs.get(_COORDINATES) == "tf_half_pixel_for_nn":
        # This mode's coordinates are half_pixel's plus one half.
        rounding = node.attrs.get("mode", "nearest"), node.attrs.get("nearest_mode")
        require(rounding == ("nearest", "floor"), f"{_COORDINATES}=tf_half_pixel_for_nn ended with opset 12")
        node.attrs |= {_COORDINATES: "half_pixel", "nearest_mode": "round_prefer_ceil"}
    for k, value in enumerate(node.inputs):
        if k and value and value.shape == (0,):
            node.set_input(k, None)
    if (sizes := node.input(_SIZES)) and sizes.shape and isinstance(sizes.shape[0], int):
        node.set_input(_SCALES, None)


def resize_takes_empty_inputs(move: Move) -> None:
    for k in (_ROI, _SCALES):
        if move.node.input(k) is None:
            move.put(k, (), DType.FLOAT32)


def resize_every_axis(move: Move) -> None:
    node = move.node
    if not _has_sizes(move):
        node.attrs.pop("keep_aspect_ratio_policy", None)
    if "axes" not in node.attrs:
        return
    shape = move.shape()
    if (axes := normal_axes(node.attrs.pop("axes"), len(shape))) == tuple(range(len(shape))):
        return
    if _has_sizes(move):
        given = dict(zip(axes, move.ints(_SIZES), strict=True))
        sizes = dims.static(given.get(k, size) for k, size in enumerate(shape))
        require(sizes, "it gives sizes for some axes, and another axis is dynamic")
        move.put(_SIZES, sizes)
    else:
        scales = np.ones(len(shape))
        scales[[*axes]] = move.array(_SCALES)
        move.put(_SCALES, scales, DType.FLOAT32)
    if node.attrs.get(_COORDINATES) == "tf_crop_and_resize":
        roi = np.array([[0.0], [1.0]]).repeat(len(shape), axis=1)
        roi[:, axes] = move.array(_ROI).reshape(2, -1)
        move.put(_ROI, roi.ravel(), move.dtype(_ROI))
    else:
        node.set_input(_ROI, None)


def resize_without_symmetry(move: Move) -> None:
    """half_pixel_symmetric differs from half_pixel only where the output's size was rounded."""
    attrs = move.node.attrs
    if attrs.get(_COORDINATES) != "half_pixel_symmetric":
        return
    scales = None if _has_sizes(move) else move.known(_SCALES)
    whole = scales is not None and (scales % 1 == 0).all()
    require(whole, f"{_COORDINATES}=half_pixel_symmetric came with opset 19")
    attrs[_COORDINATES] = "half_pixel"


def grid_sample_of_images(move: Move) -> None:
    grid = move.node.input(1)
    rank = len(move.shape(1 if grid and grid.shape is not None else 0))
    require(rank == 4, f"its input has rank {rank}, and GridSample takes only rank 4 before opset 20")


def pool_in_floor_mode(move: Move) -> None:
    """Replace `ceil_mode`, which the older opset lacks, with padding at the end."""
    if move.node.attrs.get("ceil_mode"):
        reason = "ceil_mode is missing there, and no padding gives the same windows"
        require(_pad_instead_of_ceil(move), reason)


def pool_with_fewer_windows(move: Move) -> None:
    """With `ceil_mode`, opset 22 leaves out a last window that would start in the padding.

    onnxruntime does so in every opset, but ONNX's shape inference counts that window in the older ones.
    """
    if not move.node.attrs.get("ceil_mode") or not any(axis.may_start_in_padding for axis in _axes(move)):
        return
    done = _pad_instead_of_ceil(move) or _trim_padding(move)
    require(done or move.up, "with ceil_mode, its last window may start in the padding, which counts there")


class _Axis(NamedTuple):
    """One spatial axis of a pool with `ceil_mode`."""

    #: None if it is dynamic.
    size: int | None
    #: The extent of a window, dilation included.
    window: int
    stride: int
    before: int
    after: int

    def last_start(self, size: int) -> int:
        """Where the last window starts in the padded input, before opset 22."""
        return -(-(size + self.before + self.after - self.window) // self.stride) * self.stride

    @property
    def may_start_in_padding(self) -> bool:
        if self.size is None:
            return self.after + self.stride > self.window
        return self.last_start(self.size) >= self.size + self.before

    @property
    def needed_after(self) -> int:
        """The end padding that the last window reaches; the most that it may be if the size is dynamic."""
        if self.size is None:
            return min(self.after + self.stride, self.window) - 1
        start = self.last_start(self.size) - self.stride * self.may_start_in_padding
        return start + self.window - self.size - self.before


def _axes(move: Move) -> list[_Axis]:
    attrs, data = move.node.attrs, move.node.input(0)
    count = len(kernel := attrs["kernel_shape"])
    shape: tuple[Dim | None, ...] = data.shape[2:] if data and data.shape else (None,) * count
    sizes = [size if isinstance(size, int) else None for size in shape]
    pads = (attrs.get("auto_pad", "NOTSET") == "NOTSET" and attrs.get("pads")) or (0,) * 2 * count
    strides, dilations = (attrs.get(name) or (1,) * count for name in ("strides", "dilations"))
    windows = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return [_Axis(*axis) for axis in zip(sizes, windows, strides, pads[:count], pads[count:], strict=True)]


def _pad_instead_of_ceil(move: Move) -> bool:
    attrs, axes = move.node.attrs, _axes(move)
    if not attrs.get("auto_pad", "").startswith("SAME"):  # its padding ends with a window in either mode
        new = [max(axis.needed_after, axis.after) for axis in axes]
        if new != [axis.after for axis in axes]:
            # An average counts the padding that it was given, and not what ceil_mode reaches beyond that.
            counted = attrs.get("count_include_pad") and any(axis.before or axis.after for axis in axes)
            # onnxruntime refuses padding as wide as the kernel.
            if counted or any(pad >= k for pad, k in zip(new, attrs["kernel_shape"], strict=True)):
                return False
            attrs.pop("count_include_pad", None)
            _set_end_pads(move, axes, new)
    del attrs["ceil_mode"]
    return True


def _trim_padding(move: Move) -> bool:
    """Keep `ceil_mode`, and cut off the padding in which a window would start."""
    axes = _axes(move)
    pads = [axis.needed_after if axis.may_start_in_padding else axis.after for axis in axes]
    if min(pads) < 0 or any(axis.size is None and axis.may_start_in_padding for axis in axes):
        return False
    _set_end_pads(move, axes, pads)
    return True


def _set_end_pads(move: Move, axes: list[_Axis], pads: list[int]) -> None:
    move.node.attrs.pop("auto_pad", None)
    move.node.attrs["pads"] = (*(axis.before for axis in axes), *pads)


def whole_p(move: Move) -> None:
    p = move.node.attrs.get("p", 2)
    require(float(p).is_integer(), f"p={p} must be a whole number there")
    move.node.attrs["p"] = int(p)


def pool_without_negative_padding(move: Move) -> None:
    """A stride longer than the window makes SAME padding negative, which onnxruntime takes from opset 19."""
    attrs = move.node.attrs
    if attrs.get("auto_pad", "").startswith("SAME"):
        pairs = zip(attrs.get("strides", ()), attrs["kernel_shape"], strict=False)
        reason = "onnxruntime cannot run SAME padding there with a stride longer than the window"
        require(all(stride <= size for stride, size in pairs), reason)
