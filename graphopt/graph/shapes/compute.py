"""Output shapes of the operators that compute."""

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.ir import Node
from graphopt.graph.properties import ShapeFunction
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    attribute,
    axis_of,
    broadcast,
    flag,
    ints_of,
    normal_axes,
    paired,
    require,
    shape_of,
    unknown_shape,
    with_dim,
)


def broadcast_shape(node: Node) -> Shape:
    if node.attrs.get("broadcast"):  # before opset 7, only the second operand grows
        return shape_of(node.input(0))
    return broadcast(*map(shape_of, node.inputs))


def reduced_axes(node: Node) -> tuple[int, ...]:
    if node.domain:  # it may name its axes in any way, so its record needs a shape function
        raise UnknownError
    rank = len(shape_of(node.input(0)))
    axes = normal_axes(ints_of(node.input(1)), rank) if node.input(1) else ()
    return axes or (() if flag(node, "noop_with_empty_axes") else tuple(range(rank)))


def _reduced(node: Node, axes: tuple[int, ...]) -> Shape:
    shape = shape_of(node.input(0))
    if flag(node, "keepdims", 1):
        return tuple(1 if k in axes else d for k, d in enumerate(shape))
    return tuple(d for k, d in enumerate(shape) if k not in axes)


def _matmul(a: Shape, b: Shape) -> Shape:
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def gemm_shape(node: Node) -> Shape:
    a, b = (unknown_shape(2) if v is None or v.shape is None else v.shape for v in map(node.input, (0, 1)))
    if len(a) != 2 or len(b) != 2:
        raise UnknownError
    return a[flag(node, "transA")], b[not flag(node, "transB")]


def _gemm_of_any_rank(node: Node) -> Shape:
    a, b = shape_of(node.input(0)), node.input(1)
    columns = dims.fresh() if b is None or b.shape is None else at(b.shape, not flag(node, "transB"))
    return (*a[:-2], a[-1], columns) if len(a) > 1 and flag(node, "transA") else (*a[:-1], columns)


def prelu_shape(node: Node) -> Shape:
    """ONNX lets only the slope grow, and onnxruntime the input too."""
    shape, slope = shape_of(node.input(0)), node.input(1)
    return shape if slope is None or slope.shape is None else broadcast(shape, slope.shape)


def _windows(node: Node, sizes: Shape, kernel: Shape) -> list[tuple[Dim, Dim, int, int, int]]:
    """For each spatial axis: its size, the window's reach, the stride and the two pads."""
    count = len(sizes)
    pads = node.attrs.get("pads") or (0,) * 2 * count
    if node.attrs.get("auto_pad") == "VALID":
        pads = (0,) * 2 * count
    strides, dilations = (node.attrs.get(name) or (1,) * count for name in ("strides", "dilations"))
    reaches = [(k - 1) * d + 1 for k, d in paired(kernel, dilations)]
    require(all(stride > 0 for stride in strides))
    return paired(sizes, reaches, strides, pads[:count], pads[count:])


def _window_counts(node: Node, sizes: Shape, kernel: Shape) -> Shape:
    result: list[Dim] = []
    for size, reach, stride, before, after in _windows(node, sizes, kernel):
        room = size + before + after - reach
        if node.attrs.get("auto_pad", "").startswith("SAME"):
            # onnxruntime's pools leave dilation out of the padding that they add.
            dilated = "Pool" in node.op and max(node.attrs.get("dilations") or (1,)) > 1
            result.append(dims.fresh() if dilated else dims.floor_divide(size + (stride - 1), stride))
        elif isinstance(room, int) and room < 0:
            result.append(dims.fresh())
        elif not flag(node, "ceil_mode"):
            # Where the input is smaller than the window, a Conv fails. onnxruntime's pools go on and round
            # toward zero, so they may give one window where ONNX gives none. No pool takes an empty axis.
            fits = dims.at_most(0, room) or dims.at_most(reach, 1 + before + after)
            agreed = "Pool" not in node.op or fits or dims.exact_quotient(room, stride) is not None
            result.append(
                dims.floor_divide(room, stride) + 1 if agreed else dims.symbol("pooled", room, stride)
            )
        else:
            # Runtimes and opsets disagree on a last window that starts in the padding.
            last = dims.floor_divide(room + (stride - 1), stride)
            result.append(last + 1 if dims.at_most(last * stride + 1, size + before) else dims.fresh())
    return tuple(result)


def conv_shape(node: Node, weights: int = 1) -> Shape:
    kernel, data = shape_of(node.input(weights)), node.input(0)
    shape = unknown_shape(len(kernel)) if data is None or data.shape is None else data.shape
    return at(shape, 0), at(kernel, 0), *_window_counts(node, shape[2:], kernel[2:])


def pool_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    return *shape[:2], *_window_counts(node, shape[2:], attribute(node, "kernel_shape"))


def global_pool_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    return shape[:2] + (1,) * len(shape[2:])


def conv_transpose_shape(node: Node) -> Shape:
    shape, kernel = shape_of(node.input(0)), shape_of(node.input(1))
    lead, count = (at(shape, 0), at(kernel, 1) * node.attrs.get("group", 1)), len(shape) - 2
    if "output_shape" in node.attrs:
        return *lead, *node.attrs["output_shape"][-count:]
    if node.attrs.get("auto_pad", "").startswith("SAME"):
        return *lead, *unknown_shape(count)
    windows = paired(_windows(node, shape[2:], kernel[2:]), node.attrs.get("output_padding") or (0,) * count)
    return *lead, *(
        (size - 1) * stride + reach + extra - a - b for (size, reach, stride, a, b), extra in windows
    )


def recurrent_shape(node: Node) -> list[Shape]:
    # onnxruntime's quantized LSTM holds its weights transposed.
    (steps, batch, _), hidden = (
        shape_of(node.input(0), 3),
        at(shape_of(node.input(2)), 1 if node.domain else 2),
    )
    ways = 2 if node.attrs.get("direction") == "bidirectional" else 1
    if node.attrs.get("layout"):
        return [(steps, batch, ways, hidden), *[(steps, ways, hidden)] * 2]
    return [(steps, ways, batch, hidden), *[(ways, batch, hidden)] * 2]


def einsum_shape(node: Node) -> Shape:
    terms, arrow, result = attribute(node, "equation").replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for term, value in paired(terms.split(","), node.inputs):
        shape = shape_of(value)
        for letter in term:
            width = len(shape) - len(term[term.index(".") + 1 :]) if letter == "." else 1
            sizes[letter], shape = broadcast(shape[:width], sizes.get(letter, ())), shape[width:]
    if not arrow:
        result = "".join(sorted(c for c in sizes if c == "." or terms.count(c) == 1))
    require(sizes.keys() >= set(result))
    return tuple(d for letter in result for d in sizes[letter])


def attention_shape(node: Node) -> list[Shape]:
    query, value = shape_of(node.input(0)), shape_of(node.input(2))
    if len(query) == 4:
        return [(*query[:3], at(value, 3)), *_cache_shapes(node, 4, at(value, 2))]
    width = dims.floor_divide(at(value, 2), attribute(node, "kv_num_heads"))
    return [(*query[:2], width * attribute(node, "q_num_heads")), *_cache_shapes(node, 4, at(value, 1))]


def multi_head_attention_shape(node: Node) -> list[Shape]:
    """For separate queries, keys and values."""
    query, value = shape_of(node.input(0), 3), shape_of(node.input(2))
    if len(value) == 4:
        return [(*query[:2], value[1] * value[3])]
    require(node.input(8) is None)  # else the cache is a buffer of fixed size
    return [(*query[:2], at(value, 2)), *_cache_shapes(node, 6, at(value, 1))]


def _cache_shapes(node: Node, place: int, added: Dim) -> list[Shape]:
    """The keys and values of the cache at this place among the inputs, with some more positions."""
    shapes = [past.shape for past in node.inputs[place : place + 2] if past and past.shape]
    return [with_dim(shape, 2, at(shape, 2) + added) for shape in shapes if len(shapes) == 2]


def grid_sample_shape(node: Node) -> Shape:
    return shape_of(node.input(0))[:2] + shape_of(node.input(1))[1:-1]


def roi_align_shape(node: Node) -> Shape:
    size = (node.attrs.get(name, 1) for name in ("output_height", "output_width"))
    return at(shape_of(node.input(1)), 0), at(shape_of(node.input(0)), 1), *size


def stft_shape(node: Node) -> Shape:
    batch, length = (at(shape_of(node.input(0)), axis) for axis in (0, 1))
    frame = at(ints_of(node.input(3)) if node.input(3) else shape_of(node.input(2)), 0)
    if not isinstance(frame, int):
        raise UnknownError
    frames = dims.floor_divide(length - frame, at(ints_of(node.input(1)), 0)) + 1
    return batch, frames, frame // 2 + 1 if node.attrs.get("onesided", 1) else frame, 2


def same_shape(node: Node) -> Shape:
    return shape_of(node.input(0))


def reduction_shape(node: Node) -> Shape:
    return _reduced(node, reduced_axes(node))


def arg_reduction_shape(node: Node) -> Shape:
    return _reduced(node, (axis_of(node),))


def first_output_shape(node: Node) -> list[Shape]:
    return [shape_of(node.input(0))]


def layer_norm_shape(node: Node) -> list[Shape]:
    """The mean and the inverse deviation have size 1 from `axis` on."""
    shape, axis = shape_of(node.input(0)), node.attrs.get("axis", -1)
    kept = shape[:axis]
    return [shape, *[kept + (1,) * (len(shape) - len(kept))] * 2]


def matmul_shape(node: Node) -> Shape:
    return _matmul(shape_of(node.input(0)), shape_of(node.input(1)))


def det_shape(node: Node) -> Shape:
    return shape_of(node.input(0))[:-2]


def dynamic_quantize_linear_shape(node: Node) -> list[Shape]:
    return [shape_of(node.input(0)), (), ()]


def multinomial_shape(node: Node) -> Shape:
    return with_dim(shape_of(node.input(0)), 1, node.attrs.get("sample_size", 1))


def qlinear_conv_shape(node: Node) -> Shape:
    return conv_shape(node, 3)


def qlinear_matmul_shape(node: Node) -> Shape:
    return _matmul(shape_of(node.input(0)), shape_of(node.input(3)))


#: By operator and the opset of its version, those that take the place of the record's function.
VERSIONED: dict[tuple[str, int], ShapeFunction] = {("Gemm", 29): _gemm_of_any_rank}
