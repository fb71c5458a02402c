"""The meanings of Attention and RotaryEmbedding."""

from collections.abc import Callable
from dataclasses import dataclass

from graphopt.graph.dtypes import FLOATS, DType
from graphopt.graph.meanings.call import Call, Input, Meaning, Output
from graphopt.graph.meanings.elements import Element, apply, cast, choose, constant, function
from graphopt.graph.meanings.elementwise import exp, require_fit
from graphopt.graph.meanings.sizes import Dim, Index, Truth, both, either, equal
from graphopt.graph.meanings.sums import total, without_nan


@dataclass(frozen=True, slots=True)
class _Heads:
    """A tensor by batch, head, position and feature, however it is stored."""

    shape: Index
    at: Callable[[Index], Element]

    def stored_like(self, x: Input) -> Output:
        if len(x.shape) == 4:
            return Output(self.shape, self.at)
        batch, heads, length, width = self.shape
        return Output(
            (batch, length, heads * width), lambda i: self.at((i[0], i[2] // width, i[1], i[2] % width))
        )


def _heads(call: Call, x: Input, count: str) -> _Heads:
    call.require(either(x.rank == 3, x.rank == 4))
    if len(x.shape) == 4:
        return _Heads(x.shape, x.at)
    (batch, length, whole), heads = x.shape, call.optional_integer(count) or 0
    call.require(heads > 0)
    width = call.exact_quotient(whole, heads)
    call.require(heads * width == whole)
    return _Heads((batch, heads, length, width), lambda i: x.at((i[0], i[2], i[1] * width + i[3])))


def _after(call: Call, past: Input | None, new: _Heads) -> _Heads:
    if past is None:
        return new
    call.require(past.rank == 4)
    batch, heads, old, width = past.shape
    call.require(equal((batch, heads, width), (*new.shape[:2], new.shape[3])))

    def at(i: Index) -> Element:
        return call.select(i[2] < old, lambda: past.at(i), lambda: new.at((i[0], i[1], i[2] - old, i[3])))

    return _Heads((batch, heads, old + new.shape[2], width), at)


def _bias(call: Call, sizes: Index, past: Dim) -> Callable[[Index], Element]:
    """What is added to the score of a batch, head, query and key."""
    mask, is_causal, dtype = call.optional(3), call.flag("is_causal"), call[0].type
    left, right = (call.optional_integer(f"{side}_window_size") for side in ("left", "right"))
    if mask:
        call.require(call.is_among(mask, FLOATS | {DType.BOOL}))
        require_fit(call, mask, sizes, 4)

    if lengths := call.optional(6):
        call.require(both(not call.optional(4), lengths.rank == 1))
        call.require(lengths.shape[0] == sizes[0])
        call.require_everywhere(lengths, lambda length: both(length >= 0, length <= sizes[3]))

    def is_seen(batch: Dim, query: Dim, key: Dim) -> Truth:
        length = call.as_size(lengths.at([batch])) if lengths else sizes[3]
        ahead = key - query - (length - sizes[2] if lengths else past)
        return both(
            key < length,
            not is_causal or ahead <= 0,
            left is None or either(left < 0, -ahead <= left),
            right is None or either(right < 0, ahead <= right),
        )

    def given(index: Index) -> Element:
        if mask and call.is_among(mask, FLOATS):
            return cast(mask.spread(index), dtype)
        zero = constant(0, dtype)
        return choose(mask.spread(index), zero, "bottom") if mask else zero

    return lambda i: call.select(
        is_seen(i[0], i[2], i[3]), lambda: given(i), lambda: constant("bottom", dtype)
    )


def _attention(call: Call) -> list[Output]:
    call.require(both(call[0].rank == call[1].rank, call[0].rank == call[2].rank))
    call.require(bool(call.optional(4)) == bool(call.optional(5)))
    q, dtype = _heads(call, call[0], "q_num_heads"), call[0].type
    new = [_heads(call, call[k], "kv_num_heads") for k in (1, 2)]
    keys, values = (_after(call, call.optional(k), each) for k, each in zip((4, 5), new, strict=True))
    (batch, heads, queries, width), (_, groups, count, _) = q.shape, keys.shape
    call.require(
        both(equal(keys.shape, (batch, groups, count, width)), equal(values.shape[:3], keys.shape[:3]))
    )
    call.require(groups > 0)
    each = call.exact_quotient(heads, groups)
    call.require(each * groups == heads)
    bias = _bias(call, (batch, heads, queries, count), count - new[0].shape[2])
    scale = call.optional_number("scale")
    scale = 1 / apply("Sqrt", call.as_element(width, dtype)) if scale is None else cast(scale, dtype)
    cap = cast(call.number("softcap"), dtype)

    def at(index: Index) -> Element:
        b, h, s, d = index

        def score(t: Index) -> Element:
            found = (
                total(call, [width], lambda k: q.at((b, h, s, *k)) * keys.at((b, h // each, *t, *k))) * scale
            )
            return choose(cap > 0, function("Tanh", found / cap) * cap, found) + bias((b, h, s, *t))

        top = call.fold("max", [count], without_nan(score), constant("bottom", dtype))
        whole = total(call, [count], lambda t: exp(score(t) - top))
        shows = call.fold(
            "max", [count], lambda t: ~(bias((b, h, s, *t)) <= "lowest"), constant(False, DType.BOOL)
        )
        return total(
            call,
            [count],
            lambda t: choose(shows, exp(score(t) - top) / whole, 0) * values.at((b, h // each, *t, d)),
        )

    result = _Heads((batch, heads, queries, values.shape[3]), at).stored_like(call[0])
    return [result, Output(keys.shape, keys.at), Output(values.shape, values.at)]


def _rotary(call: Call) -> Output:
    x, tables, positions = _heads(call, call[0], "num_heads"), (call[1], call[2]), call.optional(3)
    batch, _, length, width = x.shape
    stated, is_interleaved = call.integer("rotary_embedding_dim"), call.flag("interleaved")
    turned = stated or width
    half = call.exact_quotient(turned, 2)
    call.require(both(2 * half == turned, turned >= 0, turned <= width))
    call.require(both(*(table.rank == (2 if positions else 3) for table in tables)))
    if positions:
        call.require(positions.rank == 2)
        call.require(equal(positions.shape, (batch, length)))
        call.require_everywhere(positions, lambda row: both(row >= 0, row < call[1].shape[0]))
    rows = call[1].shape[:1] if positions else (batch, length)
    call.require(both(*(equal(table.shape, (*rows, half)) for table in tables)))

    def turn(b: Dim, h: Dim, s: Dim, d: Dim) -> Element:
        is_first = d % 2 == 0 if is_interleaved else d < half
        step = 1 if is_interleaved else half
        row = [call.as_size(positions.at((b, s)))] if positions else [b, s]

        def mixed(other: Dim, pair: Dim, sign: int) -> Element:
            cos, sin = (table.at((*row, d // 2 if is_interleaved else pair)) for table in tables)
            return x.at((b, h, s, d)) * cos + x.at((b, h, s, other)) * sign * sin

        return call.select(is_first, lambda: mixed(d + step, d, -1), lambda: mixed(d - step, d - half, 1))

    return _Heads(
        x.shape, lambda i: call.select(i[3] < turned, lambda: turn(*i), lambda: x.at(i))
    ).stored_like(call[0])


ATTENTION = Meaning(_attention, exact=False)
ROTARY_EMBEDDING = Meaning(_rotary, exact=False)
