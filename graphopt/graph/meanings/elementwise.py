"""The meanings of the operators that work element by element."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, INTEGERS, DType
from graphopt.graph.meanings.call import Call, Input, Meaning, Output
from graphopt.graph.meanings.elements import (
    Element,
    apply,
    cast,
    choose,
    constant,
    equals,
    function,
    is_nan,
    like,
    variable,
)
from graphopt.graph.meanings.sizes import (
    Dim,
    Index,
    NoMeaningError,
    both,
    either,
    equal,
    larger,
    pick,
    product,
    widened,
)

#: Reads a call's attributes, and gives the function of its operands' elements.
Formula = Callable[[Call], Callable[..., Element]]
#: onnxruntime's Where turns a -0 of its first branch into +0, and ONNX's does not. A proof holds for both.
WHERE_DROPS_SIGN = variable("Where drops the sign of zero", DType.BOOL)
#: Before opset 12 onnxruntime clips a half in float32, whose largest value rounds back to Inf.
CLIP_KEEPS_INF = variable("Clip of a half keeps Inf", DType.BOOL)
#: onnxruntime's Sign gives 0 for a NaN in float16, and keeps it in float32.
SIGN_KEEPS_NAN = variable("Sign keeps NaN", DType.BOOL)
_NARROW_FLOATS = frozenset(dtype for dtype in DType if dtype.name.startswith("FLOAT8"))


def broadcast(call: Call, *shapes: Index) -> tuple[Dim, ...]:
    def merged(a: Dim, b: Dim) -> Dim:
        call.require(either(a == b, a == 1, b == 1))
        return a if (b == 1) is True else pick(a == 1, b, a)

    length = max(map(len, shapes))
    return tuple(
        reduce(merged, sizes) for sizes in zip(*(widened(s, length, 1) for s in shapes), strict=True)
    )


def require_fit(call: Call, x: Input, sizes: Index, rank: Dim) -> None:
    """`x` must broadcast to these sizes without making them larger."""
    pairs = zip(x.dims, widened(sizes, len(x.dims), 1), strict=True)
    call.require(both(x.rank <= rank, *(either(a == b, a == 1) for a, b in pairs)))


def require_single(call: Call, x: Input) -> None:
    """`x` must be a scalar, or a vector of one element."""
    call.require(both(x.rank <= 1, equal(x.dims, (1,) * len(x.dims))))


def mapped(operands: Sequence[Input], sizes: Index, rank: Dim, formula: Callable[..., Element]) -> Output:
    def viewed(index: Index, shape: Index) -> Element:
        return formula(*(x.viewed(index, shape) if x in large else x.at(()) for x in operands))

    large = [x for x in operands if x.dims]
    return Output(
        sizes,
        lambda index: formula(*(x.at(index) if large == [x] else x.spread(index) for x in operands)),
        rank,
        viewed if len(large) == 1 else None,
    )


def elementwise(formula: Formula, exact: bool = True) -> Meaning:
    def compute(call: Call) -> Output:
        sizes = broadcast(call, *(x.dims for x in call.inputs))
        return mapped(call.inputs, sizes, reduce(larger, [x.rank for x in call.inputs]), formula(call))

    return Meaning(compute, exact)


def variadic(meaning: Meaning) -> Meaning:
    """Max, Mean, Min and Sum broadcast only from opset 8."""

    def compute(call: Call) -> Output | list[Output]:
        first, *others = call.inputs
        if others and call.before(8):
            for x in others:
                length = max(len(x.dims), len(first.dims))
                sizes = (widened(operand.dims, length, 1) for operand in (x, first))
                call.require(both(x.rank == first.rank, equal(*sizes)))
        return meaning.compute(call)

    return Meaning(compute, meaning.exact)


def plain(formula: Callable[..., Element], exact: bool = True) -> Meaning:
    """For an operator without attributes."""
    return elementwise(lambda _: formula, exact)


def primitive(op: str) -> Meaning:
    return plain(lambda *operands: apply(op, *operands))


def named(name: str) -> Meaning:
    """A function that a proof knows by its name."""
    return plain(lambda *operands: function(name, *operands), exact=False)


def activation(formula: Callable[..., Element], *attributes: str) -> Meaning:
    """The formula takes the input's element and then these float attributes."""

    def read(call: Call) -> Callable[[Element], Element]:
        numbers = [*map(call.number, attributes)]
        return lambda x: formula(x, *numbers)

    return elementwise(read, exact=False)


def clipped(x: Element, low: Element | float | str, high: Element | float | str) -> Element:
    """It keeps a NaN of `x`, and ignores a bound that is NaN."""
    raised = choose(x < low, low, x)
    return choose(raised > high, high, raised)


def exp(x: Element) -> Element:
    return function("Exp", x)


def _wide(x: Element) -> Element:
    return cast(x, DType.FLOAT64)


def _softplus(x: Element) -> Element:
    return function("Log", exp(x) + 1)


def _sigmoid(x: Element) -> Element:
    return 1 / (exp(-x) + 1)


def _elu(x: Element, alpha: Element) -> Element:
    return choose(x < 0, (exp(x) - 1) * alpha, x)


def _celu(x: Element, alpha: Element) -> Element:
    """A zero goes through the formula, which decides its sign. An alpha of 0 makes a positive number NaN."""
    return choose((x > 0) & ~equals(alpha, 0), x, (exp(x / alpha) - 1) * alpha)


def _shrink(call: Call) -> Callable[[Element], Element]:
    bias, lambd, is_float = call.number("bias"), call.number("lambd"), call.is_among(call[0], FLOATS)

    def moved(x: Element, step: Element) -> Element:
        """An integer goes through a float and back."""
        return x + step if is_float else function("Shrink", x, step)

    limit = _wide(lambd)
    return lambda x: choose(_wide(x) < -limit, moved(x, bias), choose(_wide(x) > limit, moved(x, -bias), 0))


def _nan_to_num(x: Element) -> Element:
    return choose(is_nan(x), 0, clipped(x, "lowest", "largest"))


def _relu(call: Call) -> Callable[[Element], Element]:
    if "sanitize-relu" in call.options:
        return lambda x: _nan_to_num(choose(x < 0, 0, x))
    return lambda x: choose(x < 0, 0, x)


def _equal(call: Call) -> Callable[[Element, Element], Element]:
    if "propagate-nan" in call.options:
        return lambda a, b: equals(a, b) | (is_nan(a) & is_nan(b))
    return equals


def _extreme(least: bool) -> Meaning:
    def read(call: Call) -> Callable[..., Element]:
        def better(a: Element, b: Element) -> Element:
            tie = call.anything(DType.BOOL)  # of two zeros, either may come out
            first = (a < b if least else a > b) | is_nan(a) | (equals(a, b) & tie)
            return choose(first, a, b)

        return lambda *operands: reduce(better, operands)

    return variadic(elementwise(read))


def _is_inf(call: Call) -> Callable[[Element], Element]:
    signs = [
        top for top, name in (("top", "detect_positive"), ("bottom", "detect_negative")) if call.flag(name)
    ]
    return lambda x: reduce(Element.__or__, [equals(x, top) for top in signs] or [x < x])


def _erf_gelu(x: Element) -> Element:
    return x * 0.5 * (function("Erf", x * math.sqrt(0.5)) + 1)


def _bias_gelu(call: Call) -> Callable[[Element, Element], Element]:
    call.require(both(call[0].rank >= 1, call[1].rank == 1))
    call.require(call[0].shape[-1] == call[1].shape[0])
    return lambda x, bias: _erf_gelu(x + bias)


def _gelu(call: Call) -> Callable[[Element], Element]:
    if call.word("approximate", "none", "tanh") == "none":
        return _erf_gelu
    return lambda x: x * 0.5 * (function("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


def _mod(call: Call) -> Callable[[Element, Element], Element]:
    def like_divisor(a: Element, b: Element) -> Element:
        rest = apply("Mod", a, b)
        return choose(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)

    return (lambda a, b: apply("Mod", a, b)) if call.flag("fmod") else like_divisor


def _bit_shift(call: Call) -> Callable[[Element, Element], Element]:
    direction = call.word("direction", "LEFT", "RIGHT")
    return lambda x, count: choose(equals(count, 0), x, function(f"Shift {direction}", x, count))


def _cast(call: Call) -> Callable[[Element], Element]:
    """Only the 8-bit floats have more than one way to round."""
    if not call.gives(_NARROW_FLOATS):
        return lambda x: cast(x, call.type)
    way = f"Cast {call.flag('saturate')} {call.word('round_mode', 'up', 'down', 'nearest')}"
    if call.keeps_type():
        return lambda x: x
    return lambda x: Element.of("Function", call.type, (x,), way)


def _same_shape(formula: Formula) -> Meaning:
    """For an operator that takes its shape from its first input, and needs no other one's elements."""
    return Meaning(lambda call: mapped([call[0]], call[0].dims, call[0].rank, formula(call)))


def _clip(call: Call) -> Callable[[Element], Element]:
    low, high = call.optional(1), call.optional(2)
    for bound in filter(None, (low, high)):
        require_single(call, bound)
    lowest, largest = (constant(name, call[0].type) for name in ("lowest", "largest"))
    if not (low and high) and call.is_among(call[0], HALVES) and call.before(12):
        lowest, largest = choose(CLIP_KEEPS_INF, "bottom", lowest), choose(CLIP_KEEPS_INF, "top", largest)
    return lambda x: clipped(x, low.at(()) if low else lowest, high.at(()) if high else largest)


def _dropout(call: Call) -> list[Output]:
    x, training = call[0], call.optional(2)

    def kept(element: Element) -> Element:
        return choose(training.at(()), call.anything(x.type), element) if training else element

    def mask(_: Index) -> Element:
        """Before opset 12, ONNX does not say what it holds outside training."""
        unknown, true = call.anything(DType.BOOL), constant(True, DType.BOOL)
        return unknown if call.before(12) else choose(training.at(()), unknown, true) if training else true

    return [mapped([x], x.dims, x.rank, kept), Output(x.dims, mask, x.rank)]


def _prelu(call: Call) -> Output:
    x, slope = call[0], call[1]
    require_fit(call, slope, x.dims, x.rank)
    return Output(x.dims, lambda i: choose(x.at(i) < 0, x.at(i) * slope.spread(i), x.at(i)), x.rank)


def _where(call: Call) -> Callable[[Element, Element, Element], Element]:
    return lambda test, a, b: choose(
        call.decided(test), Element.of("Unsigned", a.type, (a, WHERE_DROPS_SIGN)), b
    )


def _per_channel(call: Call) -> Callable[[Input, Index], Element]:
    """Reads a quantizer's scale or zero point at an index of its data."""
    x, scale, zero = call[0], call[1], call.optional(2)
    if call.integer("block_size") != 0:
        raise NoMeaningError(f"{call.op} has no meaning in blocks")
    call.require(both(*(operand.rank <= 1 for operand in call.inputs[1:])))
    length, axis = product(scale.dims), call.integer("axis")
    if zero:
        call.require(product(zero.dims) == length)
    if length == 1:
        return lambda operand, _: operand.at(())
    call.require(both(axis >= -len(x.shape), axis < len(x.shape)))
    place = int(axis)
    call.require(x.shape[place] == length)
    return lambda operand, index: operand.at([index[place]])


def _dequantize(call: Call) -> Output:
    x, zero, read = call[0], call.optional(2), _per_channel(call)

    def at(index: Index) -> Element:
        whole = cast(x.at(index), call.type)
        return (whole - cast(read(zero, index), call.type) if zero else whole) * read(call[1], index)

    return Output(x.shape, at)


def _quantize(call: Call) -> Output:
    """Only from float32 to integers of 8 or 16 bits is anything said of the elements."""
    x, zero, read = call[0], call.optional(2), _per_channel(call)
    is_single = all(call.is_among(operand, {DType.FLOAT32}) for operand in call.inputs[:2])
    if call.integer("precision") != 0 or not is_single or not call.gives(INTEGERS):
        return Output(x.shape, lambda _: call.anything(call.type))
    limits = next(np.iinfo(dtype.numpy) for dtype in sorted(INTEGERS) if call.gives({dtype}))

    def at(index: Index) -> Element:
        steps = apply("Round", x.at(index) / read(call[1], index))
        moved = steps + cast(read(zero, index), x.type) if zero else steps
        return cast(clipped(moved, limits.min, limits.max), call.type)

    return Output(x.shape, at)


ABS = plain(abs)
ADD = primitive("Add")
AND = primitive("And")
BIT_SHIFT = elementwise(_bit_shift)
BIAS_GELU = elementwise(_bias_gelu, exact=False)
CAST = _same_shape(_cast)
CELU = activation(_celu, "alpha")
CLIP = _same_shape(_clip)
DEQUANTIZE = Meaning(_dequantize, exact=False)
DIV = primitive("Div")
DROPOUT = Meaning(_dropout)
ELU = activation(_elu, "alpha")
EQUAL = elementwise(_equal)
ERF_GELU = plain(_erf_gelu, exact=False)
GELU = elementwise(_gelu, exact=False)
GREATER = plain(lambda a, b: a > b)
GREATER_OR_EQUAL = plain(lambda a, b: a >= b)
HARD_SIGMOID = activation(lambda x, alpha, beta: clipped(x * alpha + beta, 0, 1), "alpha", "beta")
HARD_SWISH = activation(lambda x: x * clipped(x / 6 + 0.5, 0, 1))
IDENTITY = plain(lambda x: x)
IS_INF = elementwise(_is_inf)
LEAKY_RELU = activation(lambda x, alpha: choose(x < 0, x * alpha, x), "alpha")
MAX = _extreme(least=False)
MEAN = variadic(plain(lambda *xs: reduce(Element.__add__, xs) / len(xs) if xs[1:] else xs[0], exact=False))
MIN = _extreme(least=True)
MISH = activation(lambda x: x * function("Tanh", _softplus(x)))
MOD = elementwise(_mod)
MUL = primitive("Mul")
NAN_TO_NUM = plain(_nan_to_num)
OR = plain(Element.__or__)
POW = plain(lambda x, exponent: apply("Pow", x, _wide(exponent)), exact=False)
PRELU = Meaning(_prelu, exact=False)
QUANTIZE = Meaning(_quantize)
RECIPROCAL = plain(lambda x: 1 / x)
RELU = elementwise(_relu)
SELU = activation(lambda x, alpha, gamma: _elu(x, alpha) * gamma, "alpha", "gamma")
SHRINK = elementwise(_shrink, exact=False)
SIGMOID = activation(_sigmoid)
SIGN = plain(lambda x: choose(x > 0, 1, choose(x < 0, -like(x, 1), choose(is_nan(x) & SIGN_KEEPS_NAN, x, 0))))
SOFTPLUS = activation(_softplus)
SOFTSIGN = activation(lambda x: x / (abs(x) + 1))
SUB = plain(Element.__sub__)
SUM = variadic(plain(lambda *xs: reduce(Element.__add__, xs), exact=False))
SWISH = activation(lambda x, alpha: x * _sigmoid(x * alpha), "alpha")
THRESHOLDED_RELU = activation(lambda x, alpha: choose(_wide(x) > _wide(alpha), x, 0), "alpha")
WHERE = elementwise(_where)
XOR = plain(lambda a, b: ~equals(a, b))
