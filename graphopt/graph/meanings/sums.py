"""The meanings of reductions, matrix products and normalizations."""

from collections.abc import Callable, Sequence

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.call import Body, Call, Input, Meaning, Output
from graphopt.graph.meanings.elements import (
    Element,
    apply,
    cast,
    choose,
    constant,
    equals,
    function,
    is_nan,
    variable,
)
from graphopt.graph.meanings.elementwise import broadcast, exp, require_fit, require_single
from graphopt.graph.meanings.movement import axes_of, axis_of, from_front, replaced
from graphopt.graph.meanings.sizes import Dim, Index, NoMeaningError, both, either, equal, pick

#: Folds a body over every index below some sizes.
Reducer = Callable[[Call, Index, Body], Element]
#: Some of onnxruntime's pools start from the lowest finite value, and so never give -Inf.
POOL_STAYS_FINITE = variable("MaxPool never gives -Inf", DType.BOOL)


def total(call: Call, sizes: Index, body: Body) -> Element:
    return call.fold("sum", sizes, body, constant(0, call[0].type))


def mean(call: Call, sizes: Index, body: Body) -> Element:
    if either(*(size == 0 for size in sizes)):  # ONNX leaves it open, and onnxruntime gives 0
        return constant(0, call[0].type)
    return total(call, sizes, body) / total(call, sizes, lambda _: constant(1, call[0].type))


def meets_nan(call: Call, sizes: Index, body: Body) -> Element:
    return call.fold("max", sizes, lambda k: is_nan(body(k)), constant(False, DType.BOOL))


def without_nan(body: Body, least: bool = False) -> Body:
    return lambda k: choose(is_nan(body(k)), "top" if least else "bottom", body(k))


def extreme(call: Call, sizes: Index, body: Body, least: bool = False) -> Element:
    """onnxruntime may keep or drop a NaN, depending on where it is. With --propagate-nan it is kept."""
    x = call[0]
    worst = constant("top" if least else "bottom", x.type)
    if not call.is_among(x, FLOATS):
        return call.fold("min" if least else "max", sizes, body, worst)
    found = call.fold("min" if least else "max", sizes, without_nan(body, least), worst)
    if "propagate-nan" in call.options:
        return choose(meets_nan(call, sizes, body), "nan", found)
    return choose(meets_nan(call, sizes, body), call.fold(call.identity(), sizes, body, worst), found)


def pooled_maximum(call: Call, sizes: Index, body: Body) -> Element:
    found = extreme(call, sizes, body)
    return choose((found < "lowest") & POOL_STAYS_FINITE, "lowest", found)


def along(x: Input, axes: Sequence[int], index: Index) -> tuple[Index, Body]:
    """The sizes of some axes, and the elements along them at an index whose other entries count."""
    return [x.shape[axis] for axis in axes], lambda k: x.at(merged(index, axes, k))


def merged(index: Index, axes: Sequence[int], entries: Index) -> list[Dim]:
    return [entries[axes.index(axis)] if axis in axes else i for axis, i in enumerate(index)]


def _reduced(x: Input, axes: Sequence[int], keep: bool, fold: Callable[[Index, Body], Element]) -> Output:
    def at(index: Index) -> Element:
        full = [*index]
        for axis in () if keep else axes:
            full.insert(axis, 0)
        return fold(*along(x, axes, full))

    return Output([1 if k in axes else size for k, size in enumerate(x.shape) if keep or k not in axes], at)


def reduction(reducer: Reducer, exact: bool = False) -> Meaning:
    def compute(call: Call) -> Output:
        x, listed = call[0], call.optional(1)
        named, idle = call.items(listed) if listed else (), call.flag("noop_with_empty_axes")
        axes = axes_of(call, named, len(x.shape), may_repeat=True) if named or idle else range(len(x.shape))

        def fold(sizes: Index, body: Body) -> Element:
            if exact or call.is_among(x, FLOATS):
                return reducer(call, sizes, body)
            # onnxruntime adds integers up in float64 and saturates, where other runtimes wrap around.
            return call.fold(
                f"{call.op} of integers", sizes, body, function(f"empty {call.op}", constant(0, x.type))
            )

        return _reduced(x, axes, call.flag("keepdims"), fold)

    return Meaning(compute, exact)


def _sum_of(term: Callable[[Element], Element], then: Callable[[Element], Element] = lambda x: x) -> Meaning:
    return reduction(lambda call, sizes, body: then(total(call, sizes, lambda k: term(body(k)))))


def _position(least: bool) -> Meaning:
    def compute(call: Call) -> Output:
        x, last = call[0], call.flag("select_last_index")
        axis = axis_of(call, len(x.shape))
        call.require(either(x.shape[axis] > 0, *(size == 0 for size in replaced(x.shape, axis))))

        def fold(sizes: Index, body: Body) -> Element:
            if not call.is_among(x, FLOATS):
                return call.as_element(call.best(sizes, body, least, last)[0])
            found = call.as_element(call.best(sizes, without_nan(body, least), least, last)[0])
            if "propagate-nan" in call.options:
                other = call.as_element(call.best(sizes, lambda k: is_nan(body(k)), False, last)[0])
            else:
                other = call.fold(f"{call.identity()} {last}", sizes, body, found)
            return choose(meets_nan(call, sizes, body), other, found)

        return _reduced(x, [axis], call.flag("keepdims"), fold)

    return Meaning(compute)


def require_poolable(call: Call) -> None:
    """A pool takes an empty tensor only if its batch is empty."""
    call.require(call[0].rank >= 3)
    batch, *others = call[0].shape
    call.require(either(batch == 0, both(*(size > 0 for size in others))))


def _global_pool(reducer: Reducer, exact: bool = False) -> Meaning:
    def compute(call: Call) -> Output:
        require_poolable(call)
        return _reduced(call[0], range(2, len(call[0].shape)), True, lambda *terms: reducer(call, *terms))

    return Meaning(compute, exact)


def _global_lp_pool(call: Call) -> Output:
    call.require(call.integer("p") >= 1)
    power = call.pinned("p")

    def norm(sizes: Index, body: Body) -> Element:
        whole = total(call, sizes, lambda k: apply("Pow", abs(body(k)), constant(power, DType.FLOAT64)))
        return apply("Pow", whole, constant(1 / power, DType.FLOAT64))

    require_poolable(call)
    return _reduced(call[0], range(2, len(call[0].shape)), True, norm)


def _cumulative_sum(call: Call) -> Output:
    x, shift, backwards = call[0], call.flag("exclusive"), call.flag("reverse")
    require_single(call, call[1])
    axis = int(from_front(call, call.as_size(call[1].at(())), len(x.shape)))

    def at(index: Index) -> Element:
        sizes, body = along(x, [axis], index)

        def term(k: Index) -> Element:
            counts = k[0] >= index[axis] + shift if backwards else k[0] <= index[axis] - shift
            return call.select(counts, lambda: body(k), lambda: constant(0, x.type))

        return total(call, sizes, term)

    return Output(x.shape, at)


def _matmul(call: Call) -> Output:
    a, b = call[0], call[1]
    call.require(both(a.rank >= 1, b.rank >= 1))
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    call.require(a.shape[-1] == b.shape[-1 - len(columns)])
    batch = broadcast(call, a.shape[:-2], b.shape[:-2])

    def at(index: Index) -> Element:
        left, right = (
            [
                pick(size == 1, 0, i)
                for size, i in zip(x.shape[-3::-1], index[: len(batch)][::-1], strict=False)
            ][::-1]
            for x in (a, b)
        )
        row, column = index[len(batch) :][: len(rows)], index[len(batch) + len(rows) :]
        return total(call, a.shape[-1:], lambda k: a.at((*left, *row, *k)) * b.at((*right, *k, *column)))

    return Output((*batch, *rows, *columns), at)


def _gemm(call: Call) -> Output:
    a, b, c = call[0], call[1], call.optional(2)
    call.require(both(a.rank == 2, b.rank == 2))
    order_a, order_b = (-1 if call.flag(name) else 1 for name in ("transA", "transB"))
    (rows, depth), (same_depth, columns) = a.shape[::order_a], b.shape[::order_b]
    alpha, beta = call.number("alpha"), call.number("beta")
    call.require(depth == same_depth)
    if c:
        require_fit(call, c, (rows, columns), 2)

    def at(index: Index) -> Element:
        i, j = index
        found = total(call, [depth], lambda k: a.at((i, *k)[::order_a]) * b.at((*k, j)[::order_b]))
        found = _times(call, found, alpha)
        # With a beta of 0 the third input is not read, so a NaN in it has no effect.
        return choose(equals(beta, 0), found, found + _times(call, c.spread(index), beta)) if c else found

    return Output((rows, columns), at)


def _times(call: Call, x: Element, factor: Element) -> Element:
    return x * (factor if call.is_among(call[0], FLOATS) else cast(factor, x.type))


def _softmax_axes(call: Call) -> Sequence[int]:
    axis = axis_of(call, rank := len(call[0].shape))
    return range(axis, rank) if call.before(13) else [axis]


def _softmax(then: Callable[[Call, Element, Element], Element]) -> Meaning:
    """`then` takes an element less the largest, and the sum of the exponentials of those."""

    def compute(call: Call) -> Output:
        x = call[0]
        axes = _softmax_axes(call)

        def at(index: Index) -> Element:
            sizes, body = along(x, axes, index)
            # One NaN makes the whole sum NaN, so it does not matter whether the maximum keeps it.
            top = call.fold("max", sizes, without_nan(body), constant("bottom", x.type))
            return then(call, x.at(index) - top, total(call, sizes, lambda k: exp(body(k) - top)))

        return Output(x.shape, at)

    return Meaning(compute, exact=False)


def _log_share(call: Call, x: Element, whole: Element) -> Element:
    found = x - function("Log", whole)
    if call.is_among(call[0], {DType.FLOAT64}):  # onnxruntime's kernel for it drops a NaN of the sum
        return choose(is_nan(whole), function("LogSoftmax beside a NaN", x), found)
    return found


def _hardmax(call: Call) -> Output:
    x = call[0]
    axes = _softmax_axes(call)

    def at(index: Index) -> Element:
        sizes, body = along(x, axes, index)
        first = call.best(sizes, without_nan(body), least=False, last=False)
        found = call.select(
            equal(first, [index[axis] for axis in axes]),
            lambda: constant(1, x.type),
            lambda: constant(0, x.type),
        )
        return choose(meets_nan(call, sizes, body), call.anything(x.type), found)

    return Output(x.shape, at)


def _normalized(call: Call, axes: Sequence[int], centred: bool) -> Body:
    x, epsilon = call[0], call.number("epsilon")

    def at(index: Index) -> Element:
        sizes, body = along(x, axes, index)
        centre = mean(call, sizes, body) if centred else None

        def moved(element: Element) -> Element:
            return element - centre if centre else element

        spread = mean(call, sizes, lambda k: moved(body(k)) * moved(body(k)))
        return moved(x.at(index)) / apply("Sqrt", spread + epsilon)

    return at


def _layer_norm(centred: bool) -> Meaning:
    def compute(call: Call) -> list[Output]:
        x, scale, bias = call[0], call[1], call.optional(2)
        axis = axis_of(call, len(x.shape))
        normal = _normalized(call, range(axis, len(x.shape)), centred)
        call.require(both(*(size > 0 for size in x.shape[axis:])))
        for operand in call.inputs[1:]:
            require_fit(call, operand, x.dims, x.rank)

        def at(index: Index) -> Element:
            found = cast(normal(index), call.type) * scale.spread(index)
            return found + bias.spread(index) if bias else found

        return [Output(x.shape, at)]

    return Meaning(compute, exact=False)


def _lp_norm(call: Call) -> Output:
    x, power = call[0], call.integer("p")
    axis = axis_of(call, len(x.shape))
    call.require(either(power == 1, power == 2))
    squares = bool(power == 2)

    def at(index: Index) -> Element:
        sizes, body = along(x, [axis], index)
        whole = total(call, sizes, lambda k: body(k) * body(k) if squares else abs(body(k)))
        norm = apply("Sqrt", whole) if squares else whole
        return choose(equals(norm, 0), 0, x.at(index) / norm)

    return Output(x.shape, at)


def _require_channels(call: Call, least_rank: int) -> None:
    call.require(call[0].rank >= least_rank)
    call.require(both(*(operand.rank == 1 for operand in call.inputs[1:])))
    channels = (*call[0].shape, 1)[1]  # a vector is one channel
    call.require(both(*(operand.shape[0] == channels for operand in call.inputs[1:])))


def _instance_norm(call: Call) -> Output:
    _require_channels(call, 3)
    normal = _normalized(call, range(2, len(call[0].shape)), centred=True)
    return Output(call[0].shape, lambda i: normal(i) * call[1].at(i[1:2]) + call[2].at(i[1:2]))


def _batch_norm(call: Call) -> list[Output]:
    if call.flag("training_mode") or call.has_more_outputs() or not call.flag("spatial"):
        raise NoMeaningError("BatchNormalization has a meaning only for inference")
    _require_channels(call, 1)
    x, epsilon = call[0], call.number("epsilon")

    def at(index: Index) -> Element:
        scale, offset, centre, variance = (
            cast(operand.at(index[1:2]), x.type) for operand in call.inputs[1:]
        )
        return (x.at(index) - centre) * (scale / apply("Sqrt", variance + epsilon)) + offset

    return [Output(x.shape, at)]


ARG_MAX = _position(least=False)
ARG_MIN = _position(least=True)
BATCH_NORM = Meaning(_batch_norm, exact=False)
CUMULATIVE_SUM = Meaning(_cumulative_sum, exact=False)
GEMM = Meaning(_gemm, exact=False)
GLOBAL_AVERAGE_POOL = _global_pool(mean)
GLOBAL_LP_POOL = Meaning(_global_lp_pool, exact=False)
GLOBAL_MAX_POOL = _global_pool(pooled_maximum, exact=True)
HARDMAX = Meaning(_hardmax)
INSTANCE_NORM = Meaning(_instance_norm, exact=False)
LAYER_NORM = _layer_norm(centred=True)
LOG_SOFTMAX = _softmax(_log_share)
LP_NORM = Meaning(_lp_norm, exact=False)
MATMUL = Meaning(_matmul, exact=False)
REDUCE_L1 = _sum_of(abs)
REDUCE_L2 = _sum_of(lambda x: x * x, lambda x: apply("Sqrt", x))
REDUCE_LOG_SUM = _sum_of(lambda x: x, lambda x: function("Log", x))
REDUCE_LOG_SUM_EXP = _sum_of(exp, lambda x: function("Log", x))
REDUCE_MAX = reduction(extreme, exact=True)
REDUCE_MEAN = reduction(mean)
REDUCE_MIN = reduction(lambda call, sizes, body: extreme(call, sizes, body, least=True), exact=True)
REDUCE_PROD = reduction(
    lambda call, sizes, body: call.fold("product", sizes, body, constant(1, call[0].type))
)
REDUCE_SUM = reduction(total)
REDUCE_SUM_SQUARE = _sum_of(lambda x: x * x)
RMS_NORM = _layer_norm(centred=False)
SOFTMAX = _softmax(lambda _, x, whole: exp(x) / whole)
