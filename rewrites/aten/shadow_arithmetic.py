"""What stands for torch's elementwise calls in the range analysis."""

import math
from functools import partial

from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, DType
from graphopt.graph.ir import Value
from graphopt.graph.shapes.facts import require
from graphopt.rewrites.aten.sketch import Lowerings, Operand, Sketch
from graphopt.rewrites.aten.table import COMPARISONS, UNARY

ARITHMETIC = Lowerings()
_of = ARITHMETIC.of


def _unary(op: str, s: Sketch, self: Value) -> Value:
    return s.op(op, s.cast(self))


def _binary(op: str, s: Sketch, self: Operand, other: Operand) -> Value:
    return s.op(op, s.cast(self), s.cast(other))


def _logical(op: str, s: Sketch, self: Operand, other: Operand | None = None) -> Value:
    return s.op(op, *(s.cast(x, DType.BOOL) for x in (self, other) if x is not None))


def _bitwise(op: str, s: Sketch, self: Operand, other: Operand | None = None) -> Value:
    require(s.dtype is DType.BOOL)
    return _logical(op, s, self, other)


def _python(op: str, s: Sketch, a: Operand, b: Operand | None = None) -> Value:
    require(s.dtype is DType.FLOAT64)
    return s.op(op, *(s.cast(x) for x in (a, b) if x is not None))


# The entries below this table replace those of its operators that are not quite torch's.
_UNARY = {name: op for op, name in UNARY.items()} | {"expm1": "Expm1", "log1p": "Log1p"}
_BINARY = {name: op for op, name in COMPARISONS.items()} | {
    "maximum": "Max", "max.other": "Max", "minimum": "Min", "min.other": "Min",
    "mul": "Mul", "multiply": "Mul",
}  # fmt: skip
_PYTHON = {
    "_operator.add": "Add", "_operator.sub": "Sub", "_operator.mul": "Mul", "_operator.truediv": "Div",
    "_operator.pow": "Pow", "torch.sym_float": "Identity",
    "torch.sym_sqrt": "Sqrt", "torch._sym_sqrt": "Sqrt",
}  # fmt: skip
ARITHMETIC |= {name: partial(_unary, op) for name, op in _UNARY.items()}
ARITHMETIC |= {name: partial(_binary, op) for name, op in _BINARY.items()}
ARITHMETIC |= {f"::{name}": partial(_python, op) for name, op in _PYTHON.items()}
for _op in ("And", "Or", "Xor", "Not"):
    ARITHMETIC[f"logical_{_op.lower()}"] = partial(_logical, _op)
    _of(f"bitwise_{_op.lower()} __{_op.lower()}__")(partial(_bitwise, _op))


def _sum(op: str, s: Sketch, self: Operand, other: Operand, alpha: Operand = 1) -> Value:
    if alpha == 1:
        return _binary(op, s, self, other)
    # The kernel may fuse the product with the sum.
    return s.rounded(s.op(op, s.cast(self), _binary("Mul", s, other, alpha)))


_of("add")(partial(_sum, "Add"))
_of("sub subtract")(partial(_sum, "Sub"))


@_of("rsub")
def _rsub(s: Sketch, self: Operand, other: Operand, alpha: Operand = 1) -> Value:
    return _sum("Sub", s, other, self, alpha)


@_of("ne")
def _ne(s: Sketch, self: Operand, other: Operand) -> Value:
    """Core ATen tests for NaN with `x != x`."""
    if self is other and s.dtype in FLOATS:
        return s.op("IsNaN", s.cast(self))
    return s.op("Not", _binary("Equal", s, self, other))


@_of("div divide true_divide")
def _div(s: Sketch, self: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    a, b = s.cast(self), s.cast(other)
    quotient = s.op("Div", a, b)
    if rounding_mode is None or (rounding_mode == "trunc" and s.dtype not in FLOATS):
        return quotient
    if rounding_mode == "trunc":
        return _trunc(s, quotient)
    if s.dtype in FLOATS:  # the kernel takes the remainder off first, so it may land on a neighbour
        whole = s.op("Floor", s.rounded(quotient))
        return s.unless_infinite(s.either(whole, s.apply("Sub", whole, 1)), quotient)
    is_plain = s.op("And", s.apply("GreaterOrEqual", a, 0), s.apply("GreaterOrEqual", b, 0))
    return s.op("Where", is_plain, quotient, s.either(quotient, s.apply("Sub", quotient, 1)))


_of("floor_divide")(partial(_div, rounding_mode="floor"))


def _mod(fmod: int, s: Sketch, self: Operand, other: Operand) -> Value:
    """The vector kernel gives NaN where the quotient overflows."""
    a, b = s.cast(self), s.cast(other)
    result = s.op("Mod", a, b, fmod=fmod)
    return s.unless_infinite(result, s.op("Div", s.widened(a), s.widened(b))) if s.dtype in FLOATS else result


_of("fmod")(partial(_mod, 1))
_of("remainder")(partial(_mod, 0))


@_of("trunc fix")
def _trunc(s: Sketch, self: Value) -> Value:
    return s.op("Where", s.apply("Less", self, 0), s.op("Ceil", self), s.op("Floor", self))


@_of("sign sgn")
def _sign(s: Sketch, self: Value) -> Value:
    """torch gives 0 for NaN."""
    return s.op("Where", s.op("IsNaN", self), s.cast(0), s.op("Sign", self))


@_of("sqrt")
def _sqrt(s: Sketch, self: Value) -> Value:
    """The vector kernel may be off in the last digit, for which only float64's bounds have no room."""
    root = s.op("Sqrt", s.cast(self))
    return s.rounded(root) if s.dtype is DType.FLOAT64 else root


@_of("pow")
def _pow(s: Sketch, self: Operand, exponent: Operand) -> Value:
    """Some exponents have kernels of their own, which differ at -0 and in what they round."""
    x = s.cast(self)
    if exponent in (0.5, -0.5, -2) and s.dtype in FLOATS:
        inner = s.op("Mul", x, x) if exponent == -2 else _sqrt(s, x)
        return inner if exponent == 0.5 else s.op("Reciprocal", inner)
    result = s.op("Pow", x, s.cast(exponent))
    return s.rounded(result) if s.dtype in HALVES and exponent == 3 else result


_of("square")(partial(_pow, exponent=2))
_of("rsqrt")(partial(_pow, exponent=-0.5))


def _log(base: float, s: Sketch, self: Value) -> Value:
    return s.rounded(s.apply("Div", s.op("Log", s.widened(self)), math.log(base)))


_of("log2")(partial(_log, 2))
_of("log10")(partial(_log, 10))


@_of("exp2")
def _exp2(s: Sketch, self: Value) -> Value:
    return _pow(s, 2, self)


@_of("isfinite")
def _isfinite(s: Sketch, self: Value) -> Value:
    return s.op("And", s.op("Not", s.op("IsNaN", self)), s.op("Not", s.op("IsInf", self)))


@_of("clamp clip clamp_min clamp_max")
def _clamp(s: Sketch, self: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x, low, high = (None if given is None else s.cast(given) for given in (self, min, max))
    if not any(isinstance(bound, Value) or bound != bound for bound in (min, max)):
        return s.op("Clip", x, low, high)
    for op, bound in (("Max", low), ("Min", high)):
        x = s.op(op, x, bound) if bound else x
    assert x is not None
    return x


@_of("hardtanh")
def _hardtanh(s: Sketch, self: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return _clamp(s, self, min_val, max_val)


_of("relu6")(partial(_hardtanh, min_val=0, max_val=6))


@_of("where")
def _where(s: Sketch, condition: Value, self: Operand, other: Operand) -> Value:
    return s.op("Where", s.cast(condition, DType.BOOL), s.cast(self), s.cast(other))


@_of("masked_fill")
def _masked_fill(s: Sketch, self: Value, mask: Value, value: Operand) -> Value:
    return _where(s, mask, value, self)


@_of("threshold")
def _threshold(s: Sketch, self: Value, threshold: float, value: float) -> Value:
    require(s.dtype not in HALVES)
    return _where(s, s.apply("LessOrEqual", self, threshold), value, self)


@_of("nan_to_num")
def _nan_to_num(
    s: Sketch, self: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if s.dtype not in FLOATS:
        return self
    if nan in (None, 0) and posinf is neginf is None:
        return s.op("NanToNum", self)
    result, largest = _where(s, s.op("IsNaN", self), nan or 0, self), LARGEST[s.dtype]
    for sign, fill in ((1, posinf), (-1, neginf)):
        is_infinite = s.op("IsInf", result, detect_positive=int(sign > 0), detect_negative=int(sign < 0))
        result = _where(s, is_infinite, sign * largest if fill is None else fill, result)
    return result


@_of("gelu")
def _gelu(s: Sketch, self: Value, approximate: str = "none") -> Value:
    """One kernel doubles its operand before it halves it."""
    return s.unless_infinite(s.op("Gelu", self), s.apply("Mul", s.widened(self), 2))


@_of("hardswish")
def _hardswish(s: Sketch, self: Value) -> Value:
    return s.unless_infinite(s.op("HardSwish", self), s.apply("Mul", s.widened(self), 6))


@_of("hardsigmoid")
def _hardsigmoid(s: Sketch, self: Value) -> Value:
    return s.op("HardSigmoid", self, alpha=1 / 6, beta=0.5)


@_of("leaky_relu")
def _leaky_relu(s: Sketch, self: Value, negative_slope: float = 0.01) -> Value:
    return s.op("LeakyRelu", self, alpha=float(negative_slope))


@_of("elu")
def _elu(s: Sketch, self: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    require(input_scale == 1)
    return s.op("Selu", self, alpha=float(alpha), gamma=float(scale))


@_of("celu")
def _celu(s: Sketch, self: Value, alpha: float = 1) -> Value:
    require(alpha > 0)
    return s.op("Celu", self, alpha=float(alpha))


@_of("prelu")
def _prelu(s: Sketch, self: Value, weight: Value) -> Value:
    return s.op("PRelu", self, s.some(s.cast(weight)))


@_of("softplus")
def _softplus(s: Sketch, self: Value, beta: float = 1, threshold: float = 20) -> Value:
    x = s.widened(self)
    scaled = x if beta == 1 else s.apply("Mul", x, beta)
    curved = s.apply("Div", s.op("Log1p", s.op("Exp", scaled)), beta)
    return s.op("Where", s.apply("Greater", scaled, threshold), x, curved)


def _log1p_exp(s: Sketch, x: Value) -> Value:
    return s.op("Log1p", s.op("Exp", s.op("Neg", s.op("Abs", x))))


@_of("log_sigmoid log_sigmoid_forward")
def _log_sigmoid(s: Sketch, self: Value) -> Value:
    x = s.widened(self)
    return s.op("Sub", s.apply("Min", x, 0), _log1p_exp(s, x))


@_of("logaddexp")
def _logaddexp(s: Sketch, self: Value, other: Value) -> Value:
    a, b = s.widened(self), s.widened(other)
    return s.op("Add", s.op("Max", a, b), _log1p_exp(s, s.op("Sub", a, b)))


@_of("glu")
def _glu(s: Sketch, self: Value, dim: int = -1) -> Value:
    return s.rounded(s.op("Mul", s.some(self, s.shape), s.op("Sigmoid", s.some(self))))


@_of("dropout feature_dropout")
def _dropout(s: Sketch, input: Value, p: float, train: bool) -> Value:
    if train is False or p == 0:
        return input
    factor = s.rounded(s.cast(1 / (1 - p) if p < 1 else 0))
    return s.op("Mul", input, s.either(factor, 0))


@_of("alpha_dropout feature_alpha_dropout")
def _alpha_dropout(s: Sketch, input: Value, p: float, train: bool) -> Value:
    require(train is False)
    return input


@_of("native_dropout")
def _native_dropout(s: Sketch, input: Value, p: float, train: bool | None) -> Value:
    return _dropout(s, input, p, train is not False)
