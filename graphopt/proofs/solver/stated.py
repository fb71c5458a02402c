"""The meanings of the helpers that cannot run on tensors of any size.

Each says what holds whenever the helper answers, and may allow more answers than the helper gives. A helper
that answers from what the engine happens to know is followed both ways, and "no" then says nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any, Protocol

from graphopt.graph.dtypes import FLOATS, INTEGERS, DType
from graphopt.graph.meanings.call import Output
from graphopt.graph.meanings.elements import Element, apply, equals, is_finite, is_nan
from graphopt.graph.meanings.movement import reshaped
from graphopt.graph.meanings.sizes import (
    NoMeaningError,
    both,
    distinct,
    either,
    equal,
    larger,
    pick,
    product,
    smaller,
    widened,
)
from graphopt.graph.shapes.facts import UnknownError, at, paired, require
from graphopt.graph.signatures import versions
from graphopt.proofs.solver.calls import Call, Case, InvalidError
from graphopt.proofs.solver.numbers import Number
from graphopt.proofs.solver.paths import Choice, Path
from graphopt.proofs.solver.stubs import stub_of
from graphopt.proofs.solver.tensors import Tensor
from graphopt.rewrites.draft import Draft
from graphopt.rewrites.helpers import HELPERS
from graphopt.rewrites.language import values


class Evaluation(Protocol):
    """The rule that is being evaluated."""

    case: Case
    path: Path

    @property
    def root_call(self) -> Call: ...

    def number(self, given: Any) -> Any: ...

    def plain(self, given: Any) -> Any: ...

    def equal(self, a: Any, b: Any) -> bool: ...

    def constant_of(self, given: Any, type: Choice) -> Tensor: ...

    def run_helper(self, name: str, *arguments: Any) -> Any: ...


def _tensor(given: Any) -> Tensor:
    if not isinstance(given, Tensor):
        raise UnknownError
    return given


def _type(rule: Evaluation, given: Any) -> Choice:
    if isinstance(given, Tensor | Choice):
        return given.choice if isinstance(given, Tensor) else given
    return rule.case.fixed(rule.run_helper("dtype", given))


def _any_answer(rule: Evaluation, *_: Any) -> bool:
    return rule.path.choose((True, False))


def _known(name: str) -> Callable[..., bool]:
    """For a helper that says yes only if the engine can show it, which dynamic sizes may prevent."""
    return lambda rule, *arguments: _any_answer(rule) and bool(rule.run_helper(name, *arguments))


def _shape(rule: Evaluation, x: Any) -> Any:
    rule.case.store.shaped.add(_tensor(x))
    return x.shape


def _rank(rule: Evaluation, x: Any) -> Any:
    rule.case.store.shaped.add(_tensor(x))
    return x.rank


def _is_const(rule: Evaluation, x: Any) -> bool:
    if x is not None and _tensor(x).is_constant is None:
        if x.source is None:
            x.is_constant = _any_answer(rule)
        else:  # the engine computes a new node of constants at once
            x.is_constant = not x.source.is_left and all(_is_const(rule, y) for y in x.source.inputs)
    return x is None or bool(x.is_constant)


def _same(rule: Evaluation, a: Any, b: Any) -> bool:
    try:
        return _any_answer(rule) and rule.equal(a, b)
    except UnknownError:
        return False


def _axes(rule: Evaluation, x: Any, listed: Any) -> tuple[int, ...]:
    """As the helper, with a case for each set of axes and not for each order."""
    rank, named = len(_shape(rule, x)), rule.plain(listed)
    if not named or not isinstance(named, tuple) or not both(*(both(k >= -rank, k < rank) for k in named)):
        return tuple(rule.run_helper("axes", x, named))
    if not distinct(axes := [pick(k < 0, k + rank, k) for k in named]):
        return tuple(rule.run_helper("axes", x, named))
    return tuple(k for k in range(rank) if either(*(axis == k for axis in axes)))


def _all(
    test: Callable[[Element], Element], types: frozenset[DType], answer: bool = True
) -> Callable[..., bool]:
    """For a helper that gives `answer` only if the test holds of every element."""

    def helper(rule: Evaluation, x: Any) -> bool:
        if not rule.path.split(types.__contains__, _tensor(x).choice):
            return not answer
        if answer and not x.is_constant and not _is_const(rule, x):
            raise UnknownError
        if not _any_answer(rule):
            return not answer
        x.assume_everywhere(lambda index: test(x.at(index)))
        return answer

    return helper


def _may_be(special: str) -> Callable[..., bool]:
    absent = _all(lambda x: ~is_nan(x) if special == "nan" else ~equals(x, special), FLOATS, answer=False)
    return lambda rule, x: (
        absent(rule, x) if rule.path.split(FLOATS.__contains__, _tensor(x).choice) else _any_answer(rule)
    )


def _really(test: Callable[[Element], Element]) -> Callable[..., bool]:
    """For a helper that speaks of the reals, and so says nothing of an exact rule's bits."""

    def helper(rule: Evaluation, x: Any) -> bool:
        if not _any_answer(rule):
            return False
        if not rule.case.is_exact:
            _tensor(x).assume_everywhere(lambda index: test(x.at(index)))
        return True

    return helper


def _filler(rule: Evaluation, value: Any) -> Tensor:
    return rule.constant_of((0,), rule.case.fixed(DType.FLOAT32)) if value is None else _tensor(value)


def _view(rule: Evaluation, x: Any, sizes: Any) -> Any:
    """Whatever nodes it takes, the result has these sizes and the elements in order, or a node fails."""
    sizes = tuple(map(rule.number, values.items(rule.plain(sizes))))
    if not both(product(sizes) == _tensor(x).size, *(size >= 0 for size in sizes)):
        raise InvalidError
    made = Tensor(rule.case.store, x.choice, reshaped(x, sizes))
    made.is_constant = x.is_constant
    rule.case.store.shaped.add(made)
    return made


def _along(rule: Evaluation, vector: Any, x: Any, axis: Any) -> Any:
    """The engine may or may not know that a vector has one element."""
    require(len(_shape(rule, vector)) <= 1)
    if not vector.shape or (_any_answer(rule) and vector.size == 1):
        return _view(rule, vector, ())
    after = len(_shape(rule, x)) - 1 - int(rule.run_helper("axis", x, axis))
    return _view(rule, vector, (vector.size, *(1,) * after))


def _positions(rule: Evaluation, x: Any, axis: Any) -> Tensor:
    store, size = rule.case.store, at(_tensor(x).shape, int(rule.number(axis)))
    counting = Output([size], lambda index: store.as_element(index[0], DType.INT64))
    return Tensor(store, rule.case.fixed(DType.INT64), counting)


def _diagonals(rule: Evaluation, x: Any) -> Tensor:
    store, sizes = rule.case.store, [at(_tensor(x).shape, axis) for axis in (-2, -1)]
    offsets = Output(sizes, lambda index: store.as_element(index[1] - index[0], DType.INT64))
    return Tensor(store, rule.case.fixed(DType.INT64), offsets)


def _cast_late(rule: Evaluation, x: Any, to: Any) -> Tensor:
    """When the cast is computed does not change its result."""
    return Call(rule.case, "Cast", [_tensor(x)], {"to": _type(rule, to)}, False).run()[0]


def _with_unit_axes(rule: Evaluation, x: Any, sizes: Any) -> Any:
    require(product(map(rule.number, values.items(rule.plain(sizes)))) == _tensor(x).size)
    return _view(rule, x, sizes)


def _growth(rule: Evaluation, x: Any, sizes: Any) -> Any:
    """Where the sizes are equal, the engine may or may not know it."""
    own, sizes = _shape(rule, x), values.items(rule.plain(sizes))
    require(len(own) <= len(sizes))
    found = [rule.path.size("growth") for _ in sizes]
    for entry, have, want in zip(found, widened(own, len(sizes), 1), sizes, strict=True):
        rule.path.assume(either(entry == want, both(entry == 1, have == want)))
    return tuple(found)


def _piece(rule: Evaluation, pieces: Any, axis: Any, start: Any, end: Any) -> Tensor:
    axis, start, end = map(rule.number, (axis, start, end))
    require(
        isinstance(pieces, tuple) and all(-len(x.shape) <= axis < len(x.shape) for x in map(_tensor, pieces))
    )
    rule.case.store.shaped.update(pieces)
    edges = [0, *accumulate(x.shape[axis] for x in pieces)]
    bounds = [smaller(larger(pick(i < 0, i + edges[-1], i), 0), edges[-1]) for i in (start, end)]
    number = rule.path.choose(range(len(pieces)))
    require(equal(bounds, edges[number : number + 2]))
    return _tensor(pieces[number])


def _fills_window(rule: Evaluation, x: Any, pads: Any, kernel: Any) -> bool:
    pads, kernel = (values.items(rule.plain(given)) for given in (pads, kernel))
    ends = paired(_shape(rule, x)[2:], pads[: len(kernel)], pads[len(kernel) :], kernel)
    fills = (
        both(either(size >= 1, a + b == 0), larger(size, 1) + a + b >= window) for size, a, b, window in ends
    )
    return _any_answer(rule) and bool(both(*fills))


def _without_empty(rule: Evaluation, pieces: Any, axis: Any) -> tuple[Tensor, ...]:
    def is_dropped(x: Tensor) -> bool:
        return _is_const(rule, x) and bool(at(x.shape, rule.number(axis)) == 0)

    return tuple(x for x in map(_tensor, values.items(rule.plain(pieces))) if not is_dropped(x))


def _is_negative_zero(rule: Evaluation, number: Any) -> bool:
    if number is None or not isinstance(found := rule.number(number), Number):
        return bool(rule.run_helper("is_negative_zero", number))
    if not rule.case.is_exact:  # a real zero has no sign
        return _any_answer(rule) and found == 0
    return found.is_float and rule.path.holds(apply("Same", found.element, -0.0))


def _of_root(name: str) -> Callable[..., Any]:
    """For a helper that asks onnxruntime's table about the root, with its types, in each opset."""

    def helper(rule: Evaluation) -> Any:
        call = rule.root_call
        types = {x.choice.name: rule.path.fix(x.choice) for x in (*call.inputs, *call.outputs)}

        def answer(opset: int) -> Any:
            try:
                return HELPERS[name].function(Draft(stub_of(call, types), opset))
            except UnknownError:
                return None

        if (found := rule.path.split(answer, rule.case.opset)) is None:
            raise UnknownError
        return found

    return helper


def _available(rule: Evaluation, op: Any) -> bool:
    require(isinstance(op, str) and versions(op))
    if rule.path.split(lambda opset: opset < versions(op)[0].since, rule.case.opset):
        raise UnknownError
    return True


def _missing(name: str) -> Callable[..., Any]:
    def helper(*_: Any) -> Any:
        raise NoMeaningError(f"the helper {name} has no meaning")

    return helper


STATED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ("becomes_angle", "drops_nan", "made_by", "marks_ties", "static", "used_once"), _any_answer
    ),
    **dict.fromkeys(("feeds_layer_norm", "follows_weights", "read_by", "shows_width"), _any_answer),
    **dict.fromkeys(("is_shifted", "makes_no_nan", "may_be_negative", "may_exceed_one"), _any_answer),
    **dict.fromkeys(("may_mask_row", "may_overflow", "may_vanish"), _any_answer),
    **{name: _known(name) for name in ("fits", "keeps_order", "never_empty")},
    **{name: _of_root(name) for name in ("kernel_type", "lacks_kernel")},
    # These treat a dynamic size otherwise than a fixed one, which running them on numbers would not show.
    **{
        name: _missing(name)
        for name in ("allowzero_for", "constant_target", "piece_bounds", "slice_of_slice")
    },
    **{name: _missing(name) for name in ("flat_places", "gathered_rows", "padded_from_itself", "size_of")},
    "all_equal": lambda rule, x, item: all(rule.equal(element, item) for element in rule.plain(x) or ()),
    "along": _along,
    "available": _available,
    "axes": _axes,
    "cast_late": _cast_late,
    "cost": lambda rule, condition: bool(condition),
    "default": lambda rule, given, fallback: fallback if given is None else given,
    "diagonals": _diagonals,
    "dtype": _type,
    "filler": _filler,
    "fills_window": _fills_window,
    "is_negative_zero": _is_negative_zero,
    "without_empty": _without_empty,
    "finite": _all(is_finite, FLOATS | INTEGERS),
    "growth": _growth,
    "is_const": _is_const,
    "is_really_nonnegative": _really(lambda x: ~(x < 0)),
    "is_really_within_one": _really(lambda x: ~(abs(x) > 1)),
    "like": lambda rule, x, number: rule.constant_of(rule.number(number), _type(rule, x)),
    "may_be_nan": _may_be("nan"),
    "may_be_neginf": _may_be("bottom"),
    "may_be_posinf": _may_be("top"),
    "number": lambda rule, x: rule.number(x),
    "opset": lambda rule: rule.case.opset,
    "ordinary": _all(lambda x: is_finite(x) & ~equals(x, 0), FLOATS),
    "output_count": lambda rule: rule.root_call.count,
    "piece": _piece,
    "positions": _positions,
    "rank": _rank,
    "root": lambda rule: rule.root_call.outputs[0],
    "same": _same,
    "shape": _shape,
    "size": lambda rule, x: _tensor(x).size,
    "view": _view,
    "with_unit_axes": _with_unit_axes,
}
