"""Tell the differences that rounding can explain from those that it cannot.

Each side runs again and again with every rounded step moved by a few ULP. A step that underflowed is moved by
the smallest normal number, and one that overflowed is replaced outright. How far an element of the result
then wanders is what rounding can do to it, whatever its size and however ill-conditioned it is.
"""

import math
from functools import partial

import numpy as np

from graphopt.graph.dtypes import FLOATS, HALVES, LARGEST, PRECISION, Array, DType
from graphopt.graph.ir import Model, Node
from graphopt.graph.properties import Kind, Trait
from graphopt.graph.records import EXACT, having, record_of
from graphopt.graph.tensor import Tensor
from graphopt.parity.difference import ELEMENTWISE
from graphopt.proofs.stepping import Arrays, Feed, Stepper
from graphopt.runtimes.instrument import FOURIER
from graphopt.runtimes.session import RunError

#: Elements within this share of their own size are close, and need no further runs.
_CLOSE = ELEMENTWISE | {DType.FLOAT32: 2.0**-18}
#: A step that rounding pushed over an edge, as in Floor, goes back in almost every second run.
_RUNS = 32
#: A difference counts if it is this many times what the runs showed.
_MARGIN = 3

_ELEMENTWISE = having(Kind.UNARY, Kind.PARAMETRIC, Kind.BROADCASTING)
_NEVER_ROUNDS = (
    EXACT
    | having(Trait.STEPPED, Trait.DROPS_NAN, Trait.READS_SHAPE, Trait.READS_BITS, Trait.COUNTS)
    | having(Kind.COMPARISON, Kind.CONTAINER)
    | {"ConstantOfShape", "Dropout", "Hardmax", "IsInf", "IsNaN", "Mod", "NonZero", "ThresholdedRelu"}
)
#: Their kernels are accurate to a few ULP of 1, and not of a small result.
_ABSOLUTE = frozenset(
    {"Acosh", "Celu", "Cos", "Elu", "Erf", "HardSigmoid", "LogSoftmax", "ReduceLogSumExp", "Selu", "Sigmoid"}
    | {"Sin", "Softplus", "Tanh"}
)
#: They multiply their operand by such a function.
_GATED = frozenset({"Gelu", "HardSwish", "Mish", "Swish"})
#: They multiply no two operands, so only a sum can overflow inside them.
_SUMS = having(Trait.ADDITIVE) | {"AveragePool", "CumSum", "ReduceL1"}
_SHIFTED_EXPONENTIALS = frozenset({"LogSoftmax", "ReduceLogSumExp", "Softmax"})
_CENTRING = frozenset({"GroupNormalization", "InstanceNormalization", "LayerNormalization"})
_FACTORS = ("alpha", "beta", "scale")


def is_float(array: object) -> bool:
    return isinstance(array, np.ndarray) and DType.of(array) in FLOATS


def narrowest_float(model: Model) -> DType:
    """The least precise type of an inferred model."""
    types = {v.dtype for node in model.graph.nodes for v in (*node.inputs, *node.outputs) if v}
    return min(types & FLOATS, key=PRECISION.__getitem__, default=DType.FLOAT64)


def apart(want: Array, got: Array, narrowest: DType, slack: Array | float = 0.0) -> Array:
    """Where only one is finite, or they are further apart than the last digits and `slack`."""
    if want.dtype.kind != "f":
        return np.asarray((want != got) & np.equal(slack, 0))
    a, b = want.astype(np.float64), got.astype(np.float64)
    far = np.abs(a - b) > _CLOSE[narrowest] * np.abs(a) + slack
    differs = np.where(np.isfinite(a) & np.isfinite(b), far, np.isfinite(a) != np.isfinite(b))
    return np.asarray(differs & np.isfinite(slack))


class Rounding:
    """What rounding can do to the two sides of a rule."""

    def __init__(self, left: Stepper, right: Stepper, narrowest: DType) -> None:
        self.sides, self.narrowest = (left, right), narrowest
        own = [v.const for v in left.model.constants() if v.const and v.dtype in FLOATS]
        #: The constants that the rule computed, if it computed them from ones that can overflow or underflow.
        self.folded: set[Tensor | None] = set()
        if any(_is_extreme(tensor.array(), tensor.dtype) for tensor in own):
            self.folded = {v.const for v in right.model.constants()} - {*own}

    def unexplained(self, feed: Feed, want: list[Array], got: list[Array]) -> list[Array]:
        """For each result, where the sides differ by more than rounding."""
        rng = np.random.default_rng(0)
        spreads = [[np.zeros(array.shape) for array in want] for _ in self.sides]
        wrong = [apart(a, b, self.narrowest) for a, b in zip(want, got, strict=True)]
        for turn in range(_RUNS):
            for side, plain, spread in zip(self.sides, (want, got), spreads, strict=True):
                if not any(mask.any() for mask in wrong):
                    return wrong
                try:
                    moved = flattened(side.run(feed, partial(self._step, side, rng, turn)))
                except RunError:
                    moved = []
                if [a.shape for a in moved] != [
                    a.shape for a in plain
                ]:  # rounding decides a size or an index
                    return [np.zeros(array.shape, bool) for array in want]
                spread[:] = map(np.maximum, spread, map(_distance, plain, moved))
                wrong = [
                    apart(a, b, self.narrowest, _MARGIN * (one + other))
                    for a, b, one, other in zip(want, got, *spreads, strict=True)
                ]
        return wrong

    def _step(self, side: Stepper, rng: np.random.Generator, turn: int, node: Node, exact: Arrays) -> Arrays:
        if not _rounds(node):
            return side.compute(node, exact)
        operands = [*exact]
        for k, (value, array) in enumerate(zip(node.inputs, exact, strict=True)):
            if value and is_float(array) and _is_inexact_operand(node, k, array):
                operands[k] = self._moved(array, np.abs(array.astype(np.float64)), rng)
                if value.const in self.folded:
                    operands[k] = _out_of_range(operands[k], np.isinf(array), np.True_, turn)
        results = [*side.compute(node, operands)]
        floats = [array.astype(np.float64) for array in operands if is_float(array)]
        for k, result in enumerate(results):
            if is_float(result):
                moved = self._moved(result, _error_scale(node, floats, result), rng)
                overflow = _overflows(node, operands, floats, result)
                results[k] = _out_of_range(moved, overflow, _may_underflow(node, floats), turn)
        return results

    def _moved(self, array: Array, scale: Array, rng: np.random.Generator) -> Array:
        """Each finite element, moved by a few ULP of `scale`."""
        dtype = DType.of(array)
        # A right side that computes in a narrower type than any of the left side's is not excused by it.
        digits = max(PRECISION[dtype], PRECISION[self.narrowest])
        reach = (3 if digits < PRECISION[DType.FLOAT32] else 8) * 2.0**-digits
        wide = array.astype(np.float64)
        moved = np.clip(
            wide + scale * rng.uniform(-reach, reach, array.shape), -LARGEST[dtype], LARGEST[dtype]
        )
        return np.asarray(np.where(np.isfinite(wide) & (scale > 0), moved, wide)).astype(array.dtype)


def flattened(results: Arrays) -> list[Array]:
    """The tensors among some results, those in sequences included."""
    return [np.asarray(a) for result in results for a in (result if isinstance(result, list) else [result])]


def _distance(plain: Array, moved: Array) -> Array:
    """Infinite where the change is no matter of degree."""
    if plain.dtype.kind != "f":
        return np.asarray(np.where(plain == moved, 0.0, np.inf))
    a, b = plain.astype(np.float64), moved.astype(np.float64)
    by_kind = np.where(np.isfinite(a) == np.isfinite(b), 0.0, np.inf)
    return np.asarray(np.where(np.isfinite(a) & np.isfinite(b), np.abs(a - b), by_kind))


def _rounds(node: Node) -> bool:
    if Trait.CONVERTS in record_of(node).traits and (source := node.input(0)):
        if source.dtype in FLOATS and node.output.dtype in FLOATS:
            return not (source.dtype is node.output.dtype or source.dtype.bits < node.output.dtype.bits)
        return node.output.dtype in FLOATS and source.dtype.bits > PRECISION[node.output.dtype]
    return node.qualified not in _NEVER_ROUNDS


def _is_inexact_operand(node: Node, index: int, array: Array) -> bool:
    if node.qualified == "Pow" and index:  # a negative base needs its exponent whole
        return not (array == np.round(array)).all()
    return not index or Trait.COORDINATES not in record_of(node).traits


def _error_scale(node: Node, operands: list[Array], result: Array) -> Array:
    """The size whose last digits a kernel may get wrong."""
    scale = np.abs(result.astype(np.float64))
    if node.qualified in _ABSOLUTE:
        return np.asarray(scale + 1)
    if (node.qualified in _GATED or node.domain) and operands and operands[0].shape == result.shape:
        return np.asarray(scale + np.abs(operands[0]))
    if node.qualified in _CENTRING and operands[0].shape == result.shape and result.size:
        return np.asarray(
            scale + _centring_error(node, operands) / (2**13 if DType.of(result) in HALVES else 1)
        )
    if node.qualified in FOURIER:
        return np.asarray(scale + _signal_size(node, operands))
    if node.qualified in _ELEMENTWISE or DType.of(result) in HALVES or not operands:
        return np.asarray(scale)
    # The error of a sum grows with its length. Halves are summed in float32.
    terms = max(operands[0].size // max(result.size, 1), *operands[0].shape, 1)
    return np.asarray(scale * max(math.sqrt(terms) / 2, terms / 32, 1))


def _signal_size(node: Node, operands: list[Array]) -> float:
    """The most that the terms of one frequency can add up to, if their errors are independent."""
    signal, *window = operands
    length = window[0].size if window else max(signal.shape[1:], default=1)
    terms = 1 / length if node.attrs.get("inverse") else length
    return math.sqrt(terms) * math.prod(float(_sizes(array).max(initial=0)) for array in operands)


def _centring_error(node: Node, operands: list[Array]) -> Array:
    """A kernel may subtract the mean after it has scaled or squared, which loses what the mean outweighs."""
    x = operands[0]
    lead = node.attrs.get("axis", -1) % x.ndim if node.op == "LayerNormalization" else 2
    count = (
        x.shape[0] * node.attrs["num_groups"]
        if node.op == "GroupNormalization"
        else math.prod(x.shape[:lead])
    )
    rows = x.reshape(count, -1)
    mean = rows.mean(axis=1, keepdims=True)
    spread = np.sqrt(rows.var(axis=1, keepdims=True) + node.attrs.get("epsilon", 1e-5))
    ratio = np.abs(mean) / spread
    error = (ratio + ratio**2 * np.abs(rows - mean) / spread) * _sizes(operands[1]).max(initial=0)
    return np.asarray(np.nan_to_num(error, nan=0, posinf=1e300).reshape(x.shape))


def _smallest_normal(dtype: DType) -> float:
    return math.ldexp(1, 2 - math.frexp(LARGEST[dtype])[1])


def _sizes(array: Array) -> Array:
    """The magnitudes of the elements that are finite and not zero."""
    sizes = np.abs(array.astype(np.float64)).ravel()
    return sizes[np.isfinite(sizes) & (sizes > 0)]


def _is_extreme(array: Array, dtype: DType) -> bool:
    """Whether a product of three such elements can leave the type's range."""
    sizes = _sizes(array)
    return bool(((sizes > LARGEST[dtype] ** (1 / 3)) | (sizes < _smallest_normal(dtype) ** (1 / 3))).any())


def _overflows(node: Node, given: Arrays, operands: list[Array], result: Array) -> Array:
    """Where the result overflowed, or a step inside the kernel may have left the range."""
    op, dtype = node.qualified, DType.of(result)
    inner = DType.FLOAT32 if dtype in HALVES else dtype
    if op in _ELEMENTWISE or op == "CastLike":
        found = np.isinf(result) & (op != "Atanh")
        if op in _GATED | _ABSOLUTE:
            found = ~np.isfinite(result)
        for operand in operands[: 1 if op == "CastLike" else None]:
            found = found & np.isfinite(operand)
            if op in ("Div", "Log", "Pow", "Reciprocal"):  # an infinity at a pole is exact
                found = found & (operand != 0)
        return np.asarray(found)
    if op in _SUMS or op in _SHIFTED_EXPONENTIALS:
        hidden = op in _SUMS and any(_sizes(a).sum() > LARGEST[inner] / 2 for a in operands)
    else:
        # Attention's mask is added and not multiplied.
        factors = [a for k, a in enumerate(given) if is_float(a) and (op, k) != ("Attention", 3)]
        factors += [np.asarray(node.attrs[name]) for name in _FACTORS if name in node.attrs]
        if record_of(node).kind is Kind.HEAVY:  # a small term does not matter beside a larger one
            factors = [np.asarray(_sizes(array).max(initial=0)) for array in factors]
        hidden = any(_is_extreme(array, inner) for array in factors)
    from_finite = dtype in HALVES or all(np.isfinite(operand).all() for operand in operands)
    return np.asarray(hidden | (np.isinf(result) & from_finite))


def _may_underflow(node: Node, operands: list[Array]) -> Array:
    """Where a result below the smallest normal number may have lost digits."""
    if node.qualified in ("Add", "Sub", "Sum", "ReduceSum", "CumSum"):
        return np.asarray(False)
    if node.qualified not in _ELEMENTWISE:
        return np.asarray(all(operand.any() for operand in operands[:1]))
    found = np.asarray(True)
    for operand in operands:
        found = found & (operand != 0) & np.isfinite(operand)
    return found


def _out_of_range(array: Array, overflow: Array | np.bool_, underflow: Array | np.bool_, turn: int) -> Array:
    """What overflowed could be any number, and what underflowed any up to the smallest normal one."""
    dtype, wide = DType.of(array), array.astype(np.float64)
    least, most = _smallest_normal(dtype), LARGEST[dtype]
    wide = np.where(underflow & (np.abs(wide) < least), np.copysign((least, 0, least)[turn % 3], wide), wide)
    return np.asarray(np.where(overflow, (np.nan, 0, most, -most, 1)[turn % 5], wide)).astype(array.dtype)
