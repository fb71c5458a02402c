"""Show from a value's formula that it lies in a function's domain over the reals, whatever the inputs are."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from graphopt.graph.dtypes import FLOATS, PRECISION, Array
from graphopt.graph.ir import Node, Value
from graphopt.graph.records import VIEWS, record_of
from graphopt.graph.shapes.facts import UnknownError, ints_of, rank_of, require, shape_of

#: How many nodes back a formula is followed.
_DEPTH = 8
#: A constant that was computed, such as a unit vector, may be off by this many of its last digits.
_ROUNDING_STEPS = 8
_BOUNDED = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh"})
_NONNEGATIVE = frozenset({"Abs", "Exp", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu", "Sqrt"})

#: A value with its factor in a sum. A number stands alone, without a value.
_Term = tuple[float, Value | None]


@dataclass(frozen=True, slots=True)
class _Vectors:
    """The vectors along one axis of a value. The axis counts from the end."""

    value: Value
    axis: int


def is_nonnegative(x: Value) -> bool:
    """For sums of squares, `1 - c * c` or `2 - 2 * c` of a cosine, and `|a|^2 + |b|^2 - 2 a.b`."""
    with suppress(UnknownError):
        terms = _terms(x, 1.0, _DEPTH)
        for term in [*terms]:
            if term in terms and (value := term[1]) and not is_within_one(value):
                terms = _without_square(terms, term[0], value)
        floor = sum(k if v is None else _least(k, v) for k, v in terms)
        return x.dtype in FLOATS and floor >= 0
    return False


def is_within_one(x: Value, depth: int = _DEPTH) -> bool:
    """For a cosine of two vectors, and for what only moves, averages or multiplies such numbers."""
    if x.dtype not in FLOATS or not depth:
        return False
    if x.const is not None:
        return bool((abs(_numbers(x)) <= 1).all())
    if (node := _maker(x)) is None:
        return False
    floats = [operand for operand in node.inputs if operand and operand.dtype in FLOATS]
    keeps = record_of(node).moves or node.op in ("Abs", "Cast", "Max", "Min", "Mul", "Neg", "ReduceMax")
    if (keeps or node.op in ("ReduceMean", "ReduceMin")) and floats and "reduction" not in node.attrs:
        return all(is_within_one(operand, depth - 1) for operand in floats)
    if base := _squared(x):
        return is_within_one(base, depth - 1)
    with suppress(UnknownError):
        if node.op == "Div":
            return _is_cosine(*floats)
        return node.op in _BOUNDED or (all(map(_is_unit, _dot(x))) and not _scales(node))
    return False


def _maker(x: Value) -> Node | None:
    node = x.producer
    return node if node and not node.domain and not node.malformed and node.input(0) else None


def _operand(node: Node, index: int = 0) -> Value:
    if (value := node.input(index)) is None:
        raise UnknownError
    return value


def _numbers(x: Value) -> Array:
    if x.const is None:
        raise UnknownError
    return x.const.array().astype(np.float64)


def _number(x: Value | None) -> float | None:
    return float(_numbers(x).item()) if x and x.const is not None and x.const.size == 1 else None


def _slack(x: Value) -> float:
    return _ROUNDING_STEPS * 2.0 ** -PRECISION.get(x.dtype, 53)


def _squared(x: Value) -> Value | None:
    node = _maker(x)
    is_square = node and (
        (node.op == "Mul" and node.input(0) is node.input(1))
        or (node.op == "Pow" and _number(node.input(1)) == 2)
    )
    return node.input(0) if node and is_square else None


def _scales(node: Node) -> bool:
    return node.op == "Gemm" and (node.attrs.get("alpha", 1) != 1 or node.input(2) is not None)


def _unscaled(x: Value) -> tuple[float, Value]:
    if node := _maker(x):
        first, number = _operand(node), _number(node.input(1))
        if node.op == "Neg":
            return -1.0, first
        if node.op in ("Div", "Mul") and number:
            return number if node.op == "Mul" else 1 / number, first
        if node.op == "Mul" and (number := _number(first)):
            return number, _operand(node, 1)
    return 1.0, x


def _terms(x: Value, factor: float, depth: int) -> list[_Term]:
    """A sum, taken apart."""
    if (number := _number(x)) is not None:
        return [(factor * number, None)]
    if (node := _maker(x)) and depth:
        if node.op in ("Add", "Sub"):
            sign = 1 if node.op == "Add" else -1
            a, b = _operand(node), _operand(node, 1)
            return [*_terms(a, factor, depth - 1), *_terms(b, sign * factor, depth - 1)]
        if (scaled := _unscaled(x))[1] is not x:
            return _terms(scaled[1], factor * scaled[0], depth - 1)
    return [(factor, x)]


def _least(factor: float, x: Value) -> float:
    if factor >= 0 and _has_no_sign(x, _DEPTH):
        return 0.0
    return -abs(factor) if is_within_one(x) else -math.inf


def _has_no_sign(x: Value, depth: int) -> bool:
    if x.const is not None:
        return bool((_numbers(x) >= 0).all())
    if (node := _maker(x)) is None or not depth:
        return False
    if node.op in VIEWS or node.op in ("ReduceMean", "ReduceSum", "Transpose"):
        return _has_no_sign(_operand(node), depth - 1)
    return node.op in _NONNEGATIVE or _squared(x) is not None


def _axis(x: Value, axis: int) -> int:
    return axis - rank_of(x) if axis >= 0 else axis


def _reduced(node: Node) -> int:
    """The one axis of a reduction."""
    x = _operand(node)
    axes = ints_of(node.input(1)) if node.input(1) else range(rank_of(x))
    require(len(axes) == 1 and not node.attrs.get("noop_with_empty_axes"))
    return _axis(x, axes[0])


def _dot(x: Value) -> tuple[_Vectors, _Vectors]:
    """The vectors whose inner products a value holds."""
    if (node := _maker(x)) is None:
        raise UnknownError
    if node.op == "ReduceSum" and (product := _maker(_operand(node))) and product.op == "Mul":
        a, b, axis = _operand(product), _operand(product, 1), _reduced(node)
        require(min(rank_of(a), rank_of(b)) >= -axis and shape_of(a)[axis] == shape_of(b)[axis])
        return _Vectors(a, axis), _Vectors(b, axis)
    require(node.op in ("Gemm", "MatMul") and not node.attrs.get("transA"))
    a, b = _operand(node), _operand(node, 1)
    return _Vectors(a, -1), _Vectors(b, -1 if node.attrs.get("transB") or rank_of(b) == 1 else -2)


def _untransposed(vectors: _Vectors) -> _Vectors:
    """Through a Transpose of the last two axes."""
    if (node := _maker(vectors.value)) and node.op == "Transpose" and vectors.axis >= -2:
        rank = rank_of(vectors.value)
        if [*(node.attrs.get("perm") or reversed(range(rank)))] == [*range(rank - 2), rank - 1, rank - 2]:
            return _Vectors(_operand(node), -3 - vectors.axis)
    return vectors


def _without_square(terms: list[_Term], factor: float, product: Value) -> list[_Term]:
    """Take `p |a|^2 + q |b|^2 + k a.b` out of a sum, if `k^2 <= 4pq`, since that is never negative."""
    with suppress(UnknownError):
        node, rest, weights = _maker(product), [*terms], []
        if node is None:
            return terms
        rest.remove((factor, product))
        if node.op == "Gemm" and (bias := node.input(2)):
            rest += _terms(bias, factor * node.attrs.get("beta", 1), _DEPTH)
        factor *= node.attrs.get("alpha", 1)
        for side, vectors in enumerate(_dot(product)):
            place = _place(product, vectors, side)
            scale, plain = _unscaled(vectors.value)
            vectors = _untransposed(_Vectors(plain, vectors.axis))
            found = [(k, v) for k, v in rest if v and k > 0 and _is_length(v, vectors, place)]
            require(found)
            rest.remove(found[0])
            weights.append(found[0][0])
            factor *= scale
        if factor * factor <= 4 * weights[0] * weights[1]:
            return rest
    return terms


def _place(product: Value, vectors: _Vectors, side: int) -> tuple[object, ...]:
    """The shape in which one side's lengths line up with the inner products."""
    node, shape = _maker(product), [*shape_of(vectors.value)]
    del shape[vectors.axis]
    if node and node.op == "ReduceSum":
        at = len(shape) + 1 + vectors.axis
        return _trimmed((*shape[:at], *[1] * node.attrs.get("keepdims", 1), *shape[at:]))
    require(node and all(rank_of(_operand(node, k)) > 1 for k in (0, 1)))
    return _trimmed((*shape[:-1], 1, shape[-1]) if side else (*shape, 1))


def _trimmed(shape: tuple[object, ...]) -> tuple[object, ...]:
    return _trimmed(shape[1:]) if shape[:1] == (1,) else shape


def _unviewed(x: Value) -> Value:
    """Through the steps that keep the elements in their order."""
    while (node := _maker(x)) and (node.op in VIEWS or node.op == "Transpose"):
        if node.op == "Transpose":
            shape = shape_of(_operand(node))
            order = [k for k in node.attrs.get("perm") or reversed(range(len(shape))) if shape[k] != 1]
            if order != sorted(order):
                break
        x = _operand(node)
    return x


def _is_length(x: Value, vectors: _Vectors, place: tuple[object, ...]) -> bool:
    """Whether a value holds the squared lengths of these vectors, in this shape."""
    if _trimmed(shape_of(x)) != place:
        return False
    if x.const is not None and vectors.value.const is not None:
        lengths = np.square(_numbers(vectors.value)).sum(vectors.axis).ravel()
        return bool((_numbers(x).ravel() >= lengths * (1 - _slack(x))).all())
    return _bounds_length(_unviewed(x), vectors, is_squared=True)


def _bounds_length(x: Value, vectors: _Vectors, is_squared: bool = False, depth: int = _DEPTH) -> bool:
    """Whether a value is a reduction of these vectors that is no less than their length, or its square."""
    if (node := _maker(x)) is None or not depth:
        return False
    first, second = _operand(node), node.input(1)
    if node.op == ("ReduceSumSquare" if is_squared else "ReduceL2"):
        return _Vectors(first, _reduced(node)) == vectors
    if node.op == "ReduceSum" and is_squared and (base := _squared(first)):
        inner = _maker(base)
        bases = [base, *([_operand(inner)] if inner and inner.op == "Abs" else [])]
        return vectors.value in bases and _reduced(node) == vectors.axis
    if not is_squared and (node.op == "Sqrt" or (node.op == "Pow" and _number(second) == 0.5)):
        return _bounds_length(first, vectors, True, depth - 1)
    if is_squared and (base := _squared(x)):
        return _bounds_length(base, vectors, False, depth - 1)
    raises = (
        node.op == "Max"
        or (node.op == "Clip" and node.input(2) is None and "max" not in node.attrs)
        or (node.op == "Add" and (_number(second) or -1) > 0)
    )
    return raises and _bounds_length(first, vectors, is_squared, depth - 1)


def _is_unit(vectors: _Vectors, depth: int = _DEPTH) -> bool:
    """Whether no vector is longer than 1."""
    x, axis = vectors.value, vectors.axis
    if x.const is not None:
        return bool((np.square(_numbers(x)).sum(axis) <= 1 + _slack(x)).all())
    if (node := _maker(x)) is None or not depth:
        return False
    first = _operand(node)
    if (scaled := _unscaled(x))[1] is not x:
        keeps_axis = rank_of(scaled[1]) >= -axis
        return abs(scaled[0]) <= 1 and keeps_axis and _is_unit(_Vectors(scaled[1], axis), depth - 1)
    match node.op:
        case "LpNormalization":
            return _axis(x, node.attrs.get("axis", -1)) == axis
        case "Transpose":
            order = node.attrs.get("perm") or range(rank_of(x))[::-1]
            return _is_unit(_Vectors(first, _axis(x, order[axis])), depth - 1)
        case "Identity" | "Slice":
            return _is_unit(_Vectors(first, axis), depth - 1)
        case "Unsqueeze" | "Gather":
            changed = ints_of(node.input(1)) if node.op == "Unsqueeze" else [node.attrs.get("axis", 0)]
            is_before = all(_axis(x if node.op == "Unsqueeze" else first, k) < axis for k in changed)
            return is_before and _is_unit(_Vectors(first, axis), depth - 1)
        case "Concat" if _axis(x, node.attrs["axis"]) != axis:
            return all(_is_unit(_Vectors(part, axis), depth - 1) for part in node.inputs if part)
        case "Div":
            return _divides_by_length(first, _operand(node, 1), x, axis)
        case "Mul":
            pairs = ((first, _maker(_operand(node, 1))), (_operand(node, 1), _maker(first)))
            return any(
                inverse and inverse.op == "Reciprocal" and _divides_by_length(a, _operand(inverse), x, axis)
                for a, inverse in pairs
            )
    return False


def _divides_by_length(x: Value, divisor: Value, result: Value, axis: int) -> bool:
    if (node := _maker(divisor)) and node.op == "Expand":
        divisor = _operand(node)
    if rank_of(x) < -axis or shape_of(x)[axis] != shape_of(result)[axis]:
        return False
    place = [*shape_of(x)]
    place[axis] = 1
    is_lined_up = _trimmed(shape_of(divisor)) == _trimmed((*place,))
    return is_lined_up and _bounds_length(_unviewed(divisor), _Vectors(x, axis))


def _is_cosine(product: Value, divisor: Value) -> bool:
    """Whether it is `a.b / (|a| |b|)`, perhaps with a floor or an epsilon."""
    node = _maker(divisor)
    if node and (
        (node.op in ("Clip", "Max") and node.input(2) is None and "max" not in node.attrs)
        or (node.op == "Add" and (_number(node.input(1)) or -1) > 0)
    ):
        node = _maker(_operand(node))
    if is_squared := node is not None and node.op == "Sqrt":
        node = node and _maker(_operand(node))
    if node is None or node.op != "Mul" or (maker := _maker(product)) is None or _scales(maker):
        return False
    sides, norms = _dot(product), [_operand(node), _operand(node, 1)]
    return any(
        all(
            _trimmed(shape_of(norm)) == _place(product, vectors, side)
            and _bounds_length(_unviewed(norm), _untransposed(vectors), is_squared)
            for side, (vectors, norm) in enumerate(zip(sides, order, strict=True))
        )
        for order in (norms, norms[::-1])
    )
