"""The contents of the small integer tensors that exporters compute from shapes."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from graphopt.graph import dims
from graphopt.graph.dims import Dim, Shape
from graphopt.graph.dtypes import Array, DType
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import VIEWS
from graphopt.graph.shapes.facts import (
    UnknownError,
    at,
    attribute,
    axis_of,
    elements_of,
    ints_of,
    numbers,
    require,
    shape_of,
    with_dim,
)
from graphopt.graph.shapes.layout import shape_slice, slice_axes, slice_range

_SMALL = 2**31


def _array(value: Value | None) -> Array:
    return np.array(elements_of(value), object).reshape(numbers(shape_of(value)))


def _flat(array: object) -> Shape:
    return tuple(np.asarray(array, object).ravel().tolist())


def _spread(value: Value | None, node: Node) -> Shape:
    """An operand's contents, broadcast to the node's result."""
    if value is not None and value.shape == node.output.shape:
        return elements_of(value)
    own, shape = numbers(shape_of(value)), numbers(shape_of(node.output))
    require(
        len(own) <= len(shape)
        and all(size in (1, whole) for size, whole in zip(own[::-1], shape[::-1], strict=False))
    )
    return _flat(np.broadcast_to(_array(value), shape))


def _elementwise(function: Callable[..., Dim], arithmetic: bool = True) -> Callable[[Node], Shape]:
    def apply(*operands: Dim) -> Dim:
        # Sizes are small. On anything else the machine's integers might wrap where polynomials do not.
        if any(
            dims.is_datum(d) or (arithmetic and isinstance(d, int) and abs(d) >= _SMALL) for d in operands
        ):
            raise UnknownError
        return function(*operands)

    return lambda node: tuple(map(apply, *(_spread(v, node) for v in node.inputs if v)))


def _divide(a: Dim, b: Dim) -> Dim:
    """Div truncates, which is the floor for what is not negative."""
    if (quotient := dims.exact_quotient(a, b)) is not None:
        return quotient
    if dims.lowest(a) >= 0 and dims.lowest(b) >= 0 and b != 0:
        return dims.floor_divide(a, b)
    return dims.symbol("div", a, b, low=-np.inf)


def _modulo(a: Dim, b: Dim) -> Dim:
    if dims.lowest(a) < 0 or dims.lowest(b) <= 0:
        raise UnknownError
    return a - dims.floor_divide(a, b) * b


def _less(a: Dim, b: Dim) -> int:
    if dims.at_most(b, a):
        return 0
    if dims.lowest(b - a) >= 1:
        return 1
    raise UnknownError


def _equal(a: Dim, b: Dim) -> int:
    if a == b:
        return 1
    if dims.lowest(a - b) >= 1 or dims.lowest(b - a) >= 1:
        return 0
    raise UnknownError


def _where(node: Node) -> Shape:
    condition, a, b = (_spread(v, node) for v in node.inputs[:3])
    return tuple(x if c else y for c, x, y in zip(numbers(condition), a, b, strict=True))


def _cast(node: Node) -> Shape:
    contents = elements_of(node.input(0))
    if node.output.dtype is DType.BOOL:
        return tuple(1 - _equal(d, 0) for d in contents)
    if node.output.dtype is DType.INT32:
        return _elementwise(lambda d: d)(node)
    return contents


def _gather(node: Node) -> Shape:
    if len(shape_of(node.input(0))) == 1:
        contents = elements_of(node.input(0))
        return tuple(at(contents, k) for k in ints_of(node.input(1)))
    size = numbers(shape_of(node.input(0)))[axis_of(node)]
    require(all(-size <= k < size for k in ints_of(node.input(1))))
    return _flat(np.take(_array(node.input(0)), np.array(ints_of(node.input(1)), int), axis_of(node)))


def _slice(node: Node) -> Shape:
    array = _array(node.input(0))
    for axis, start, end, step in slice_axes(node):
        first, last = numbers((start, end))
        array = np.take(array, np.array(slice_range(array.shape[axis], first, last, step), int), axis)
    return _flat(array)


def _concat(node: Node) -> Shape:
    if axis_of(node) == 0:
        return tuple(d for value in node.inputs for d in elements_of(value))
    require(len({with_dim(shape_of(v), axis_of(node), 0) for v in node.inputs}) == 1)
    return _flat(np.concatenate([_array(v) for v in node.inputs], axis_of(node)))


def _filled(node: Node) -> Shape:
    fill = attribute(node, "value")
    require(fill.size == 1)
    return (int(fill.array().item()),) * math.prod(numbers(shape_of(node.output)))


def _product(node: Node) -> Shape:
    contents = elements_of(node.input(0))
    if dims.product(shape_of(node.output)) != 1 or any(map(dims.is_datum, contents)):
        raise UnknownError
    total = dims.product(contents)
    if isinstance(total, int) and abs(total) > 2**53:  # onnxruntime multiplies in float64
        raise UnknownError
    return (total,)


#: Each gives the contents of a node's only output, whose type is tracked and whose shape is small and known.
CONTENTS: dict[str, Callable[[Node], Shape]] = {
    **dict.fromkeys(VIEWS | {"Identity"}, lambda n: elements_of(n.input(0))),
    "Abs": _elementwise(lambda d: dims.maximum(d, -d)),
    "Add": _elementwise(operator.add),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Div": _elementwise(_divide),
    "Equal": _elementwise(_equal),
    "Expand": lambda n: _spread(n.input(0), n),
    "Gather": _gather,
    "Greater": _elementwise(lambda a, b: _less(b, a)),
    "GreaterOrEqual": _elementwise(lambda a, b: 1 - _less(a, b)),
    "Less": _elementwise(_less),
    "LessOrEqual": _elementwise(lambda a, b: 1 - _less(b, a)),
    "Max": _elementwise(lambda *sizes: reduce(dims.maximum, sizes), arithmetic=False),
    "Min": _elementwise(lambda *sizes: reduce(dims.minimum, sizes), arithmetic=False),
    "Mod": _elementwise(_modulo),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "ReduceProd": _product,
    "Shape": lambda n: shape_of(n.input(0))[shape_slice(n)],
    "Size": lambda n: (dims.product(shape_of(n.input(0))),),
    "Slice": _slice,
    "Sub": _elementwise(operator.sub),
    "Transpose": lambda n: _flat(_array(n.input(0)).transpose(n.attrs["perm"])),
    "Where": _where,
}
