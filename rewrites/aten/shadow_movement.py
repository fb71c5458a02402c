"""What stands for the torch calls that move, cut or make data, in the range analysis."""

from functools import partial
from itertools import accumulate
from typing import Any

from graphopt.graph.dtypes import FLOATS, HALVES, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import numbers, rank_of, require, shape_of
from graphopt.rewrites.aten.sketch import Lowerings, Operand, Sketch, axis_of, integers

MOVEMENT = Lowerings()
_of = MOVEMENT.of


def _values(arguments: dict[str, Any]) -> list[Value]:
    listed = (x for given in arguments.values() for x in (given if isinstance(given, list) else [given]))
    return [x for x in listed if isinstance(x, Value)]


@_of("_local_scalar_dense _to_copy alias clone contiguous detach item lift_fresh lift_fresh_copy to type_as")
def _same(s: Sketch, self: Value, **_: Any) -> Value:
    """A float64 reaches a half by way of float32, which rounding outward allows for."""
    return self


@_of("_unsafe_view flatten ravel reshape reshape_as squeeze unflatten view.default view_as view_copy.default")
def _view(s: Sketch, self: Value, **_: Any) -> Value:
    return s.shaped("Reshape", self, s.shape)


@_of("unsqueeze")
def _unsqueeze(s: Sketch, self: Value, dim: int) -> Value:
    return s.op("Unsqueeze", self, integers([dim]), shape=s.shape)


@_of("broadcast_to expand expand_as")
def _expand(s: Sketch, self: Value, **_: Any) -> Value:
    return s.shaped("Expand", self, s.shape)


@_of("permute")
def _permute(s: Sketch, self: Value, dims: list[int]) -> Value:
    return s.op("Transpose", self, perm=tuple(axis_of(self, k) for k in dims)) if self.shape else self


@_of("t transpose")
def _transpose(s: Sketch, self: Value, dim0: int = 0, dim1: int = -1) -> Value:
    order = [*range(rank_of(self))]
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(s, self, order)


_of("mT")(partial(_transpose, dim0=-2))


@_of("numpy_T")
def _reversed(s: Sketch, self: Value) -> Value:
    return _permute(s, self, [*reversed(range(rank_of(self)))])


@_of(
    """_unsafe_index adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d channel_shuffle diagonal flip
    gather index index_select masked_select moveaxis movedim narrow pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave.self_int
    repeat_interleave.self_Tensor replication_pad1d replication_pad2d replication_pad3d roll swapaxes swapdims
    take take_along_dim tile unfold upsample_nearest1d upsample_nearest2d upsample_nearest3d"""
)
def _some(s: Sketch, **arguments: Any) -> Value:
    x = arguments.pop("self" if "self" in arguments else "input")
    return s.some(x, s.shape, *_values(arguments))


@_of("sort topk")
def _sorted(s: Sketch, self: Value, dim: int = -1, **_: Any) -> list[Value]:
    places = s.op("ArgMax", self, axis=axis_of(self, dim), shape=s.shape, dtype=DType.INT64)
    return [s.some(self, s.shape), places]


@_of("select")
def _select(s: Sketch, self: Value, dim: int, index: int | Value) -> Value:
    return s.op("Gather", self, s.cast(index, DType.INT64), axis=axis_of(self, dim), shape=s.shape)


@_of("embedding")
def _embedding(s: Sketch, weight: Value, indices: Value, **_: Any) -> Value:
    return s.op("Gather", weight, indices, axis=0, shape=s.shape)


@_of("slice")
def _slice(s: Sketch, self: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    bounds = [start or 0, 2**63 - 1 if end is None else end, axis_of(self, dim), step]
    if bounds[:2] == [0, 2**63 - 1] and step == 1:
        return self
    if any(isinstance(bound, Value) for bound in bounds):
        return s.some(self, s.shape)
    return s.op("Slice", self, *(integers([bound]) for bound in bounds), shape=s.shape)


@_of("chunk split split_with_sizes tensor_split.sections unsafe_chunk unsafe_split")
def _split(s: Sketch, self: Value, dim: int = 0, **_: Any) -> list[Value]:
    shapes = [*map(shape_of, s.call.outputs)]
    if not all(isinstance(shape[dim], int) for shape in shapes):
        return [s.some(self, shape) for shape in shapes]
    ends = [0, *accumulate(numbers(shape[dim] for shape in shapes))]
    return [
        s.op("Slice", self, *(integers([n]) for n in (ends[k], ends[k + 1], dim)), shape=shape)
        for k, shape in enumerate(shapes)
    ]


@_of("unbind")
def _unbind(s: Sketch, self: Value, dim: int = 0) -> list[Value]:
    return [_select(s, self, dim, k) for k in range(len(s.call.outputs))]


@_of("cat concat concatenate")
def _cat(s: Sketch, tensors: list[Value], dim: int = 0) -> Value:
    """torch skips an empty vector among matrices."""
    return s.op("Concat", *(s.cast(x) for x in tensors if 0 not in shape_of(x)), axis=dim, shape=s.shape)


@_of("stack")
def _stack(s: Sketch, tensors: list[Value], dim: int = 0) -> Value:
    return _cat(s, [s.op("Unsqueeze", x, integers([dim])) for x in tensors], dim)


@_of("constant_pad_nd pad")
def _pad(s: Sketch, self: Value, pad: Any, mode: str = "constant", value: float | None = None) -> Value:
    kept = s.some(self, s.shape)
    return s.either(kept, value or 0) if mode == "constant" else kept


def _triangle(upper: int, s: Sketch, self: Value, diagonal: int | Value = 0) -> Value:
    return s.op("Trilu", self, s.cast(diagonal, DType.INT64), upper=upper, shape=s.shape)


_of("tril")(partial(_triangle, 0))
_of("triu")(partial(_triangle, 1))


@_of("copy")
def _copy(s: Sketch, self: Value, src: Value) -> Value:
    return src


@_of("diagonal_scatter index_copy index_fill index_put masked_scatter scatter select_scatter slice_scatter")
def _overwritten(
    s: Sketch, self: Value, accumulate: bool = False, reduce: Any = None, **others: Any
) -> Value:
    require(accumulate is False and reduce is None)
    (new,) = (others.pop(name) for name in ("source", "src", "value", "values") if name in others)
    return s.either(self, s.some(s.cast(new), (), *_values(others)))


@_of("scatter_add index_add")
def _scatter_add(
    s: Sketch, self: Value, dim: int, index: Value, src: Value | None = None, source: Value | None = None
) -> Value:
    require(s.dtype not in HALVES)  # they are rounded after each term
    return s.op("ScatterElements", self, index, src or source, reduction="add", shape=s.shape)


@_of("fill full full_like new_full scalar_tensor")
def _full(sketch: Sketch, /, **arguments: Any) -> Value:
    (fill,) = (arguments[name] for name in ("fill_value", "value", "s") if name in arguments)
    return sketch.cast(fill)


_of("new_zeros zero zeros zeros_like")(partial(_full, value=0))
_of("new_ones ones ones_like")(partial(_full, value=1))


@_of("eye one_hot")
def _zero_or_one(s: Sketch, **arguments: Any) -> Value:
    return s.op("EyeLike", *_values(arguments), shape=s.shape, dtype=s.dtype)


@_of("rand rand_like")
def _rand(s: Sketch, **_: Any) -> Value:
    return s.between(0, 1, s.dtype, s.shape)


@_of("arange")
def _arange(s: Sketch, end: Operand, start: Operand = 0, step: Operand = 1) -> Value:
    require(s.dtype not in HALVES)
    result = s.op("Range", *map(s.cast, (start, end, step)), shape=s.shape)
    return s.rounded(result) if s.dtype in FLOATS else result


@_of("upsample_bilinear2d upsample_linear1d upsample_trilinear3d")
def _interpolated(s: Sketch, **arguments: Any) -> Value:
    return s.rounded(
        s.op("Resize", arguments.get("self") or arguments["input"], mode="linear", shape=s.shape), 8
    )
