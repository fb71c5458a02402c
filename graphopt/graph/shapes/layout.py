"""Output shapes of the operators that move, cut or make data."""

import math
from typing import Any

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.dtypes import DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    attribute,
    axis_of,
    broadcast,
    elements_of,
    flag,
    ints_of,
    normal_axes,
    normal_axis,
    numbers,
    only,
    paired,
    rank_of,
    require,
    shape_of,
    sizes_of,
    unknown_shape,
    with_dim,
)


def resolved_target(source: Shape | None, target: Shape, allowzero: bool) -> Shape:
    """The shape that Reshape gives, with 0 and -1 worked out."""
    sizes = list(target)
    for k, size in enumerate(target):
        copied = source[k] if source is not None and k < len(source) else None
        if size == 0 and not allowzero:
            sizes[k] = dims.fresh() if copied is None else copied
        elif dims.is_datum(size):
            sizes[k] = dims.fresh()
        elif isinstance(size, dims.Sym) and not _is_literal_size(k, target, source, allowzero):
            sizes[k] = dims.fresh() if source is None else dims.symbol("reshaped", source, target, k)
    if -1 in sizes:
        k = sizes.index(-1)
        rest = dims.product(sizes[:k] + sizes[k + 1 :])
        if source is None or rest == 0:
            sizes[k] = dims.fresh()
        else:
            sizes[k] = dims.floor_divide(dims.product(source), rest)
    if source is not None and dims.static((*source, *sizes)) and dims.product(source) != dims.product(sizes):
        raise UnknownError  # it fails if it is ever run
    return tuple(sizes)


def _is_literal_size(k: int, target: Shape, source: Shape | None, allowzero: bool) -> bool:
    """Whether a computed entry of a Reshape target is the result's size. A 0 would copy the input's."""
    size = target[k]
    if dims.lowest(size) >= (0 if allowzero else 1) or (source is not None and source[k : k + 1] == (size,)):
        return True
    if source is None or dims.lowest(size) < 0:
        return False
    if k >= len(source) or _empties(size, source[k : k + 1]):  # a 0 has nothing to copy, or copies a 0
        return True
    # Otherwise a 0 asks an empty input for a result that is not empty, and the Reshape fails.
    others = target[:k] + target[k + 1 : len(source)]  # a later 0 has nothing to copy, and fails
    return _empties(size, source) and -1 not in target and dims.atoms(others).isdisjoint(dims.atoms([size]))


def _empties(size: Dim, shape: Shape) -> bool:
    """Whether a tensor of this shape is empty whenever `size` is 0."""
    if any(dim != 0 and dims.exact_quotient(dim, size) is not None for dim in shape):
        return True
    return len(dims.terms_of(size)) == 1 and dims.atoms([size]) <= _factors(shape)


def _factors(shape: Shape) -> set[dims.Atom]:
    found = dims.atoms(d for d in shape if isinstance(d, dims.Sym) and len(d.terms) == 1)
    for atom in [*found]:
        if atom.op == "broadcast":  # it is 0 when any operand is
            operands: Any = atom.args[0]
            found |= _factors(tuple(operands))
    return found


def reshape_shape(node: Node) -> Shape:
    data, target = node.input(0), node.input(1)
    try:
        wanted = elements_of(target)
    except UnknownError:
        return unknown_shape(*numbers(shape_of(target, 1)))
    return resolved_target(data.shape if data else None, wanted, flag(node, "allowzero"))


def flatten_shape(node: Node) -> Shape:
    if (data := node.input(0)) is None or data.shape is None:
        return unknown_shape(2)
    axis = node.attrs.get("axis", 1)
    return dims.product(data.shape[:axis]), dims.product(data.shape[axis:])


def squeeze_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    if node.input(1) is None:
        return tuple(d for d in numbers(shape) if d != 1)
    if not (axes := normal_axes(ints_of(node.input(1)), len(shape))):
        raise UnknownError  # runtimes disagree on what no axes means
    return tuple(d for k, d in enumerate(shape) if k not in axes)


def unsqueeze_shape(node: Node) -> Shape:
    shape, axes = list(shape_of(node.input(0))), ints_of(node.input(1))
    for axis in sorted(normal_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return tuple(shape)


def transpose_shape(node: Node) -> Shape:
    perm, data = attribute(node, "perm"), node.input(0)
    shape = data.shape if data is not None and data.shape is not None else unknown_shape(len(perm))
    if sorted(perm) != [*range(len(shape))]:
        raise UnknownError
    return tuple(shape[k] for k in perm)


def concat_shape(node: Node) -> Shape:
    shapes = [shape_of(v) for v in node.inputs]
    axis = axis_of(node)
    # Runtimes skip an empty operand whatever its other dimensions are.
    solid = [s for s in shapes if 0 not in s] or shapes
    merged = tuple(next((d for d in ds if isinstance(d, int)), ds[0]) for ds in paired(*solid))
    return with_dim(merged, axis, sum(at(s, axis) for s in shapes))


def split_shape(node: Node) -> list[Shape]:
    shape, axis, parts = shape_of(node.input(0)), axis_of(node), len(node.outputs)
    sizes: Shape
    if (split := node.input(1)) is not None:
        sizes = sizes_of(split) if split.const is None else ints_of(split)
    elif (even := dims.exact_quotient(shape[axis], parts)) is not None:
        sizes = (even,) * parts
    else:
        most = dims.floor_divide(shape[axis] + (parts - 1), parts)
        sizes = (*[most] * (parts - 1), shape[axis] - most * (parts - 1))
    return [with_dim(shape, axis, size) for size in sizes]


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The indices that Slice takes from an axis. Unlike Python, it clamps a start that is too far back."""
    require(size < 2**63)  # Python cannot measure a longer range
    if step == 0 or (step < 0 and end >= 2**31 - 1):  # onnxruntime reads the largest end as "to the start"
        raise UnknownError
    start, end = (i + size if i < 0 else i for i in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def slice_bound(size: Dim, index: Dim) -> Dim:
    """Where a forward Slice's start or end falls on an axis."""
    if dims.lowest(index) >= 0:
        return dims.minimum(index, size)
    if isinstance(index, int):
        return 0 if index <= -dims.HUGE else dims.maximum(size + index, 0)
    return size if index == size else 0 if index == -size else dims.symbol("bound", size, index)


def _slice_length(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(slice_range(size, start, end, step))
    if step <= 0:
        whole = step == start == -1 and isinstance(end, int) and end <= -dims.HUGE
        return size if whole else dims.symbol("sliced", size, start, end, step)
    first, last = slice_bound(size, start), slice_bound(size, end)
    if step == 1 and last == size and isinstance(start, int) and start < 0:
        return dims.minimum(size, -start)
    if first == 0 or last == size:
        length = last - first
    elif isinstance(start, dims.Sym) and dims.lowest(start) >= 0 and dims.at_most(start, end):
        length = dims.minimum(end - start, dims.maximum(size - start, 0))  # plainly at most end - start
    else:
        length = dims.maximum(last - first, 0)
    return dims.floor_divide(length + (step - 1), step)


def slice_axes(node: Node) -> list[tuple[int, Dim, Dim, int]]:
    """A Slice's (axis, start, end, step) for each axis that it names."""
    starts, ends = elements_of(node.input(1)), elements_of(node.input(2))
    axes = ints_of(node.input(3)) if node.input(3) else range(len(starts))
    steps = ints_of(node.input(4)) if node.input(4) else (1,) * len(starts)
    return paired(normal_axes(axes, rank_of(node.input(0))), starts, ends, steps)


def slice_shape(node: Node) -> Shape:
    shape = list(shape_of(node.input(0)))
    try:
        for axis, start, end, step in slice_axes(node):
            shape[axis] = _slice_length(shape[axis], start, end, step)
    except UnknownError:
        return unknown_shape(len(shape))
    return tuple(shape)


def gather_nd_shape(node: Node) -> Shape:
    data, indices = shape_of(node.input(0)), shape_of(node.input(1))
    return indices[:-1] + data[node.attrs.get("batch_dims", 0) + only(numbers(indices[-1:])) :]


def _given_sizes(value: Value | None) -> Shape:
    try:
        return sizes_of(value)
    except UnknownError:
        return unknown_shape(*numbers(shape_of(value, 1)))


def tile_shape(node: Node) -> Shape:
    return tuple(d * n for d, n in paired(shape_of(node.input(0)), _given_sizes(node.input(1))))


def pad_shape(node: Node) -> Shape:
    shape = list(shape_of(node.input(0)))
    try:
        pads = elements_of(node.input(1))
        axes = normal_axes(ints_of(node.input(3)), len(shape)) if node.input(3) else range(len(shape))
    except UnknownError:
        return unknown_shape(len(shape))
    for axis, before, after in paired(axes, pads[: len(axes)], pads[len(axes) :]):
        known = not dims.is_datum(before) and not dims.is_datum(after)
        shape[axis] = shape[axis] + before + after if known else dims.fresh()
    return tuple(shape)


def range_shape(node: Node) -> Shape:
    try:
        start, limit = (only(elements_of(node.input(k))) for k in (0, 1))
        step = only(ints_of(node.input(2)))
    except UnknownError:
        return unknown_shape(1)
    if dims.is_datum(start) or dims.is_datum(limit) or step == 0:
        return (dims.symbol("range", start, limit, step),)
    span = limit - start if step > 0 else start - limit
    return (dims.maximum(dims.floor_divide(span + (abs(step) - 1), abs(step)), 0),)


def shape_slice(node: Node) -> slice:
    """The axes that a Shape node reads."""
    return slice(node.attrs.get("start", 0), node.attrs.get("end"))


def shape_shape(node: Node) -> Shape:
    data = node.input(0)
    return (dims.fresh() if data is None or data.shape is None else len(data.shape[shape_slice(node)]),)


def resize_shape(node: Node) -> Shape:
    shape = list(shape_of(node.input(0)))
    axes = normal_axes(node.attrs.get("axes", range(len(shape))), len(shape))
    scales = node.input(1) if len(node.inputs) == 2 else node.input(2)
    cropped = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    sizes = unknown_shape(len(axes))
    if (given := node.input(3)) is not None and given.shape != (0,):
        if node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            sizes = _given_sizes(given)
    elif scales is not None and scales.const is not None and scales.dtype is DType.FLOAT32 and not cropped:
        sizes = tuple(map(_scaled, [shape[axis] for axis in axes], scales.const.array().ravel().tolist()))
    for axis, size in paired(axes, sizes):
        shape[axis] = size
    return tuple(shape)


def _scaled(size: Dim, scale: float) -> Dim:
    """Runtimes multiply in float32 or float64, so only a product that is exact in both is known."""
    if scale.is_integer():
        return size * int(scale)
    if isinstance(size, int) and (scale * 256).is_integer():
        return math.floor(size * scale)
    return dims.symbol("scaled", size, scale)


def depth_to_space_shape(node: Node) -> Shape:
    (n, c, h, w), block = shape_of(node.input(0), 4), attribute(node, "blocksize")
    return n, dims.floor_divide(c, block * block), h * block, w * block


def space_to_depth_shape(node: Node) -> Shape:
    (n, c, h, w), block = shape_of(node.input(0), 4), attribute(node, "blocksize")
    return n, c * block * block, dims.floor_divide(h, block), dims.floor_divide(w, block)


def one_hot_shape(node: Node) -> Shape:
    shape, depth = shape_of(node.input(0)), node.input(1)
    axis = normal_axis(node.attrs.get("axis", -1), len(shape) + 1)
    known = depth is not None and depth.dtype is DType.INT64
    return (*shape[:axis], at(_given_sizes(depth), 0) if known else dims.fresh(), *shape[axis:])


def compress_shape(node: Node) -> Shape:
    if "axis" not in node.attrs:
        return unknown_shape(1)
    return with_dim(shape_of(node.input(0)), axis_of(node), dims.fresh())


def constant_of_shape_shape(node: Node) -> Shape:
    return _given_sizes(node.input(0))


def expand_shape(node: Node) -> Shape:
    return broadcast(shape_of(node.input(0)), _given_sizes(node.input(1)))


def gather_shape(node: Node) -> Shape:
    return with_dim(shape_of(node.input(0)), axis_of(node), *shape_of(node.input(1)))


def gather_elements_shape(node: Node) -> Shape:
    return shape_of(node.input(1))


def non_max_suppression_shape(node: Node) -> Shape:
    return (dims.fresh(), 3)


def non_zero_shape(node: Node) -> Shape:
    return (rank_of(node.input(0)) or dims.fresh(), dims.fresh())


def scalar_shape(node: Node) -> Shape:
    return ()


def stated_shape(node: Node) -> Shape:
    return tuple(attribute(node, "shape"))


def top_k_shape(node: Node) -> Shape:
    return with_dim(shape_of(node.input(0)), axis_of(node, -1), at(_given_sizes(node.input(1)), 0))
